"""Weighing observations against the equations, and an unknown function's roughness against both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from kacflow.defaults import collocation as defaults
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.models.unknowns import UnknownsLayout
from kacflow.problem.observations import ObservationSeries
from kacflow.problem.problem import Problem
from kacflow.training.block_jacobian import BlockJacobian


@dataclass(frozen=True, eq=False)
class Readings:
    """All the series of a fit, from one experiment or from several.

    Attributes:
        series: In the order of the experiments.
        scales: (series,), how much each would change with a typical change in the fields.
        owners: (series,), the index of each one's experiment.
        groups: (series,), a label that is the same for those that have the same noise.
    """

    series: tuple[ObservationSeries, ...]
    scales: np.ndarray
    owners: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(cls, formulations: Sequence[CollocationProblem]) -> "Readings":
        """Gather the series. Those of one kind in an experiment have the same noise.

        Where they are too few to show it, it is the same as in other such experiments.
        """
        series, owners, groups, labels = list[ObservationSeries](), [], [], dict[object, int]()
        for owner, formulation in enumerate(formulations):
            observations = formulation.problem.observations
            for one in observations:
                kind = one.expression, one.noise
                alike = [other for other in observations if (other.expression, other.noise) == kind]
                label: object = owner, kind
                if sum(len(other.values) for other in alike) < defaults.MIN_NOISE_READINGS:
                    # With its parameters written out, an expression may differ between them.
                    is_field = getattr(one.expression, "name", "") in formulation.problem.fields
                    label = kind if is_field else (alike[0].name, one.noise)
                series.append(one)
                owners.append(owner)
                groups.append(labels.setdefault(label, len(labels)))
        scales = np.concatenate(list(map(observation_scales, formulations)))
        return cls(tuple(series), scales, np.array(owners, int), np.array(groups, int))

    @property
    def counts(self) -> np.ndarray:
        """The number of readings in each series."""
        return np.array([len(one.values) for one in self.series])

    @property
    def stated_noise(self) -> np.ndarray:
        """Each series' standard deviation as it is given, or else zero."""
        return np.array([one.noise or 0.0 for one in self.series])

    def group_sums(self, values: np.ndarray) -> np.ndarray:
        """Return, for each series, the sum of the values (series,) over its group."""
        return np.asarray(np.bincount(self.groups, values)[self.groups])

    def pooled_rms(self, misfits: Sequence[np.ndarray]) -> np.ndarray:
        """Return each series' root mean square misfit, pooled over its group."""
        squares = np.array([np.sum(misfit**2) for misfit in misfits])
        return np.asarray(np.sqrt(self.group_sums(squares) / self.group_sums(self.counts)))


class Hyperparameters(NamedTuple):
    """The weights of an inverse problem's data and priors, which training estimates as it goes."""

    noise: np.ndarray  # the standard deviation of each series, in its units
    smoothing: np.ndarray  # the weight of each unknown's squared second differences
    data_weight: np.ndarray  # the row that a misfit as large as its noise gives

    @classmethod
    def initial(cls, formulation: CollocationProblem) -> "Hyperparameters":
        """Return those from which the fit of one problem starts."""
        return cls.from_scales(observation_scales(formulation), formulation.problem)

    @classmethod
    def from_scales(cls, scales: np.ndarray, problem: Problem) -> "Hyperparameters":
        """Start with noise as large as each series' signal, and with strong smoothing."""
        smoothing = np.full(len(problem.unknowns), defaults.INITIAL_SMOOTHING)
        return cls(scales, smoothing, np.array(0.0))

    def update_noise(self, readings: Readings, misfits: list[np.ndarray]) -> "Hyperparameters":
        """Estimate the noise from each series' misfits. It is at least what is stated."""
        noise = np.maximum(readings.pooled_rms(misfits), readings.stated_noise)
        return self._replace(noise=np.maximum(noise, 1e-9 * readings.scales))

    def update_weight(self, readings: Readings, progress: float, loss: float) -> "Hyperparameters":
        """Set the data's weight, for this `progress` and mean square residual of the equations.

        Early on the observations lead, so that a poor guess is soon left behind. They lead again
        whenever the residual is large, or the unknowns would drift to where it is easier to lower.
        Experiments share one weight, or the fit would not be the likeliest. It is the least that
        any would have.
        """
        physics = defaults.MAX_PHYSICS_WEIGHT ** min(1, progress / defaults.PHYSICS_RAMP_FRACTION)
        physics = min(physics, max(1, defaults.MAX_WEIGHTED_LOSS / (loss + 1e-300)))
        weight = min(
            np.exp(np.mean(np.log(self.noise / readings.scales)[own]))
            / math.sqrt(physics * readings.counts[own].sum())
            for own in readings.owners == np.unique(readings.owners)[:, None]
        )
        return self._replace(data_weight=np.array(weight))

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
        self, layout: UnknownsLayout, jacobian: BlockJacobian, latent: np.ndarray
    ) -> "Hyperparameters":
        """Take MacKay's step towards the smoothing that makes the observations most likely.

        For a weight λ on ‖Dz‖² and a posterior covariance C, it is λ ← (rank D - λ·tr DCDᵀ)/‖Dz‖².
        `jacobian` is that of all the rows, with the `latent` values z as its border.
        """
        covariance = self.data_weight**2 * jacobian.shared_covariance()
        smoothing = self.smoothing.copy()
        for index, unknown in enumerate(layout.by_name.values()):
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
