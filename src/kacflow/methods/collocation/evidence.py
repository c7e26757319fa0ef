"""Weighing observations against the equations, and an unknown function's roughness against both."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.problem.problem import Problem
from kacflow.training.least_squares import gram_matrix

_MAX_PHYSICS_WEIGHT = 1000.0  # how much more the equations weigh than the observations, in the end
_RAMP_FRACTION = 0.6  # the share of the budget over which they come to
_WEIGHT_PRIOR_STD = 2.0  # of the prior on a network's weights, where only observations settle them


class Hyperparameters(NamedTuple):
    noise: np.ndarray  # of each series
    smoothing: np.ndarray  # the weight of each unknown's roughness
    data_weight: np.ndarray  # of a misfit as large as its noise

    @classmethod
    def initial(cls, statement: CollocationProblem) -> "Hyperparameters":
        return cls(
            observation_scales(statement),
            np.full(len(statement.problem.unknowns), 1e3),
            np.array(0.0),
        )

    def update_noise(
        self, statement: CollocationProblem, misfits: list[np.ndarray], progress: float
    ) -> "Hyperparameters":
        """Early on the observations lead, so that a poor guess is soon left behind."""
        sizes = observation_scales(statement)
        noise = np.maximum(noise_levels(statement.problem, misfits), 1e-9 * sizes)
        stiffness = _MAX_PHYSICS_WEIGHT ** min(1, progress / _RAMP_FRACTION)
        weight = np.exp(np.mean(np.log(noise / sizes))) / math.sqrt(
            stiffness * sum(map(np.size, misfits))
        )
        return self._replace(noise=noise, data_weight=np.array(weight))

    def data_rows(
        self, statement: CollocationProblem, jitter: np.random.Generator | None
    ) -> list[ResidualRows]:
        """With `jitter`, the readings get as much noise again."""
        result = []
        for series, noise in zip(statement.problem.observations, self.noise, strict=True):
            extra = noise * jitter.standard_normal(len(series.values)) if jitter else 0
            result.append(
                replace(
                    statement.observation_rows(series),
                    scale=self.data_weight / noise,
                    target=series.values + extra,
                )
            )
        return result

    def prior_rows(self, statement: CollocationProblem, weights: int) -> np.ndarray:
        """Rows on the network's weights and the latent values."""
        decays = bool(statement.problem.observations) and not statement.determined
        parts = (
            np.eye(weights * decays, weights) / _WEIGHT_PRIOR_STD,
            statement.context.latents.penalty_matrix(self.smoothing),
        )
        return np.asarray(self.data_weight * scipy.linalg.block_diag(*parts))

    def update_smoothing(
        self, statement: CollocationProblem, jacobian: np.ndarray, latent: np.ndarray
    ) -> "Hyperparameters":
        """MacKay's step towards the smoothing that makes the observations most likely."""
        gram, count = gram_matrix(jacobian), len(latent)
        gram[np.diag_indices(len(gram))] += 1e-14 * np.trace(gram)
        covariance = (
            self.data_weight**2 * np.linalg.solve(gram, np.eye(len(gram))[:, -count:])[-count:]
        )
        smoothing = self.smoothing.copy()
        for index, unknown in enumerate(statement.context.latents.by_name.values()):
            if unknown.coordinates:
                rough, part = unknown.difference_matrix(), unknown.indices
                settled = np.linalg.matrix_rank(rough) - smoothing[index] * np.sum(
                    rough @ covariance[part, part] * rough
                )
                wanted = max(settled, 0.5) / (np.sum((rough @ latent[part]) ** 2) + 1e-12)
                smoothing[index] = min(
                    np.clip(wanted, smoothing[index] / 4, 2 * smoothing[index]), 1e8
                )
        return self._replace(smoothing=smoothing)


class SolutionFit(NamedTuple):
    """What training one solution gives."""

    vectors: np.ndarray  # (phases, weights + latent values)
    hyperparameters: Hyperparameters
    metrics: dict[str, float]  # that the method itself has to report


def observation_scales(statement: CollocationProblem) -> np.ndarray:
    """How much each series would change with a typical change in the fields."""
    sizes, series = statement.scales, statement.problem.observations
    if not series:
        return np.zeros(0)
    collocation = CollocationSystem(sizes.context, map(statement.observation_rows, series))
    changes = sizes.row_scales(
        collocation, np.zeros(sizes.context.latents.size), sizes.typical_jets()[None]
    )
    return np.array(
        [
            part.mean() or np.abs(one.values).mean() or 1
            for part, one in zip(collocation.split(changes), series, strict=True)
        ]
    )


def pooled_rms_misfit(problem: Problem, misfits: list[np.ndarray]) -> np.ndarray:
    """The root mean square misfit of each series, pooled with others of the same kind."""
    kinds = [(series.expression, series.noise) for series in problem.observations]
    pooled = [
        np.concatenate(
            [m.ravel() for m, other in zip(misfits, kinds, strict=True) if other == kind]
        )
        for kind in kinds
    ]
    return np.array([np.sqrt(np.mean(values**2)) for values in pooled])


def noise_levels(problem: Problem, misfits: list[np.ndarray]) -> np.ndarray:
    """As given, unless the misfit is larger."""
    return np.asarray(
        np.maximum(
            pooled_rms_misfit(problem, misfits),
            [series.noise or 0 for series in problem.observations],
        )
    )
