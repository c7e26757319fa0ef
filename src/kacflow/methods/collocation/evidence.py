"""Weighing observations against the equations, and an unknown function's roughness against both."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from kacflow.methods.collocation.rows import Collocation, Rows
from kacflow.methods.collocation.statement import Statement
from kacflow.problem.problem import Problem
from kacflow.training.squares import gram_of

_STIFFEST = 1000.0  # how much more the equations weigh than the observations, in the end
_STIFFENING = 0.6  # the share of the budget over which they come to
_WEIGHT_SPREAD = 2.0  # of the prior on a network's weights, where only observations settle them


class Evidence(NamedTuple):
    noise: np.ndarray  # of each series
    smoothing: np.ndarray  # the weight of each unknown's roughness
    weight: np.ndarray  # of a misfit as large as its noise

    @classmethod
    def first(cls, statement: Statement) -> "Evidence":
        return cls(
            observed_sizes(statement), np.full(len(statement.problem.unknowns), 1e3), np.array(0.0)
        )

    def weighed(
        self, statement: Statement, misfits: list[np.ndarray], progress: float
    ) -> "Evidence":
        """Early on the observations lead, so that a poor guess is soon left behind."""
        sizes = observed_sizes(statement)
        noise = np.maximum(noise_levels(statement.problem, misfits), 1e-9 * sizes)
        stiffness = _STIFFEST ** min(1, progress / _STIFFENING)
        weight = np.exp(np.mean(np.log(noise / sizes))) / math.sqrt(
            stiffness * sum(map(np.size, misfits))
        )
        return self._replace(noise=noise, weight=np.array(weight))

    def rows(self, statement: Statement, jitter: np.random.Generator | None) -> list[Rows]:
        """With `jitter`, the readings get as much noise again."""
        result = []
        for series, noise in zip(statement.problem.observations, self.noise, strict=True):
            extra = noise * jitter.standard_normal(len(series.values)) if jitter else 0
            result.append(
                replace(
                    statement.observed(series),
                    scale=self.weight / noise,
                    target=series.values + extra,
                )
            )
        return result

    def prior(self, statement: Statement, weights: int) -> np.ndarray:
        """Rows on the network's weights and the latent values."""
        decays = bool(statement.problem.observations) and not statement.determined
        parts = (
            np.eye(weights * decays, weights) / _WEIGHT_SPREAD,
            statement.language.latents.penalty(self.smoothing),
        )
        return np.asarray(self.weight * scipy.linalg.block_diag(*parts))

    def smoothed(
        self, statement: Statement, jacobian: np.ndarray, latent: np.ndarray
    ) -> "Evidence":
        """MacKay's step towards the smoothing that makes the observations most likely."""
        gram, count = gram_of(jacobian), len(latent)
        gram[np.diag_indices(len(gram))] += 1e-14 * np.trace(gram)
        covariance = self.weight**2 * np.linalg.solve(gram, np.eye(len(gram))[:, -count:])[-count:]
        smoothing = self.smoothing.copy()
        for index, unknown in enumerate(statement.language.latents.each.values()):
            if unknown.of:
                rough, part = unknown.roughness(), unknown.part
                settled = np.linalg.matrix_rank(rough) - smoothing[index] * np.sum(
                    rough @ covariance[part, part] * rough
                )
                wanted = max(settled, 0.5) / (np.sum((rough @ latent[part]) ** 2) + 1e-12)
                smoothing[index] = min(
                    np.clip(wanted, smoothing[index] / 4, 2 * smoothing[index]), 1e8
                )
        return self._replace(smoothing=smoothing)


class Fitted(NamedTuple):
    """What training one solution gives."""

    vectors: np.ndarray  # (phases, weights + latent values)
    evidence: Evidence
    figures: dict[str, float]  # that the method itself has to report


def observed_sizes(statement: Statement) -> np.ndarray:
    """How much each series would change with a typical change in the fields."""
    sizes, series = statement.sizes, statement.problem.observations
    if not series:
        return np.zeros(0)
    collocation = Collocation(sizes.language, map(statement.observed, series))
    changes = sizes.of_rows(
        collocation, np.zeros(sizes.language.latents.count), sizes.typical_jets()[None]
    )
    return np.array(
        [
            part.mean() or np.abs(one.values).mean() or 1
            for part, one in zip(collocation.split(changes), series, strict=True)
        ]
    )


def scatter(problem: Problem, misfits: list[np.ndarray]) -> np.ndarray:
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
            scatter(problem, misfits), [series.noise or 0 for series in problem.observations]
        )
    )
