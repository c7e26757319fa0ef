"""Weighing observations against the equations, and an unknown function's roughness against both."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from kacflow.defaults import collocation as defaults
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.problem.problem import Problem
from kacflow.training.least_squares import gram_matrix


class Hyperparameters(NamedTuple):
    """The weights of an inverse problem's data and priors, which training estimates as it goes."""

    noise: np.ndarray  # the standard deviation of each series, in its units
    smoothing: np.ndarray  # the weight of each unknown's squared second differences
    data_weight: np.ndarray  # the row that a misfit as large as its noise gives

    @classmethod
    def initial(cls, formulation: CollocationProblem) -> "Hyperparameters":
        """Start with noise as large as the signal, and with strong smoothing."""
        smoothing = np.full(len(formulation.problem.unknowns), defaults.INITIAL_SMOOTHING)
        return cls(observation_scales(formulation), smoothing, np.array(0.0))

    def update_noise(
        self, formulation: CollocationProblem, misfits: list[np.ndarray], progress: float
    ) -> "Hyperparameters":
        """Estimate the noise from each series' misfits, and set the data's weight for `progress`.

        Early on the observations lead, so that a poor guess is soon left behind.
        """
        sizes = observation_scales(formulation)
        noise = np.maximum(noise_levels(formulation.problem, misfits), 1e-9 * sizes)
        ramp = min(1, progress / defaults.PHYSICS_RAMP_FRACTION)
        relative_noise = np.exp(np.mean(np.log(noise / sizes)))
        readings = sum(map(np.size, misfits))
        weight = relative_noise / math.sqrt(defaults.MAX_PHYSICS_WEIGHT**ramp * readings)
        return self._replace(noise=noise, data_weight=np.array(weight))

    def data_rows(
        self, formulation: CollocationProblem, jitter: np.random.Generator | None
    ) -> list[ResidualRows]:
        """Return a weighted block for each series. `jitter` adds as much noise again to it."""
        blocks = []
        for series, noise in zip(formulation.problem.observations, self.noise, strict=True):
            extra = noise * jitter.standard_normal(len(series.values)) if jitter else 0
            rows = formulation.observation_rows(series)
            blocks.append(replace(rows, scale=self.data_weight / noise, target=rows.target + extra))
        return blocks

    def prior_rows(self, formulation: CollocationProblem, num_weights: int) -> np.ndarray:
        """Return linear rows (rows, weights + latent values) whose squares are the priors.

        The network's weights have one only where observations stand in for conditions.
        """
        has_decay = bool(formulation.problem.observations) and not formulation.determined
        decay = np.eye(num_weights * has_decay, num_weights) / defaults.WEIGHT_PRIOR_STD
        roughness = formulation.context.latents.penalty_matrix(self.smoothing)
        return np.asarray(self.data_weight * scipy.linalg.block_diag(decay, roughness))

    def update_smoothing(
        self, formulation: CollocationProblem, jacobian: np.ndarray, latent: np.ndarray
    ) -> "Hyperparameters":
        """Take MacKay's step towards the smoothing that makes the observations most likely.

        For a weight λ on ‖Dz‖² and a posterior covariance C, it is λ ← (rank D - λ·tr DCDᵀ)/‖Dz‖².
        `jacobian` is that of all the rows, with the `latent` values z as its last columns.
        """
        gram, count = gram_matrix(jacobian), len(latent)
        gram[np.diag_indices(len(gram))] += 1e-14 * np.trace(gram)
        inverse = np.linalg.solve(gram, np.eye(len(gram))[:, -count:])[-count:]
        covariance = self.data_weight**2 * inverse
        smoothing = self.smoothing.copy()
        for index, unknown in enumerate(formulation.context.latents.by_name.values()):
            if not unknown.coordinates:
                continue
            differences, part = unknown.difference_matrix(), unknown.indices
            trace = np.sum(differences @ covariance[part, part] * differences)
            well_determined = np.linalg.matrix_rank(differences) - smoothing[index] * trace
            roughness = np.sum((differences @ latent[part]) ** 2) + 1e-12
            target = max(well_determined, defaults.MIN_EFFECTIVE_PARAMETERS) / roughness
            low, high = (factor * smoothing[index] for factor in defaults.SMOOTHING_STEP_FACTORS)
            smoothing[index] = min(np.clip(target, low, high), defaults.MAX_SMOOTHING)
        return self._replace(smoothing=smoothing)


class SolutionFit(NamedTuple):
    """What training one solution gives."""

    vectors: np.ndarray  # (phases, weights + latent values)
    hyperparameters: Hyperparameters
    metrics: dict[str, float]  # that the method itself has to report


def observation_scales(formulation: CollocationProblem) -> np.ndarray:
    """Return how much each series would change with a typical change in the fields."""
    scales, observations = formulation.scales, formulation.problem.observations
    if not observations:
        return np.zeros(0)
    system = CollocationSystem(scales.context, map(formulation.observation_rows, observations))
    latent = np.zeros(scales.context.latents.size)
    responses = system.split(scales.row_scales(system, latent, scales.typical_jets()[None]))
    return np.array(
        [
            response.mean() or np.abs(series.values).mean() or 1
            for response, series in zip(responses, observations, strict=True)
        ]
    )


def pooled_rms_misfit(problem: Problem, misfits: list[np.ndarray]) -> np.ndarray:
    """Return each series' root mean square misfit, pooled with others of the same kind."""
    kinds = [(series.expression, series.noise) for series in problem.observations]

    def pooled(kind: object) -> np.ndarray:
        return np.concatenate([m.ravel() for m, k in zip(misfits, kinds, strict=True) if k == kind])

    return np.array([np.sqrt(np.mean(pooled(kind) ** 2)) for kind in kinds])


def noise_levels(problem: Problem, misfits: list[np.ndarray]) -> np.ndarray:
    """Return each series' stated noise, or its pooled misfit if that is larger."""
    stated = [series.noise or 0 for series in problem.observations]
    return np.asarray(np.maximum(pooled_rms_misfit(problem, misfits), stated))
