"""How much of an error in the input is still there at a later time."""

from dataclasses import dataclass, replace

import numpy as np

from kacflow.data.pilot import PilotStudy
from kacflow.data.sizing import has_dear_solves
from kacflow.defaults import estimators as defaults
from kacflow.estimators.operators.ood import has_fixed_channels
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.models.scales import Scales
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.problem.forms.matching import has_waves
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.norms import interpolate_profile


@dataclass(frozen=True, eq=False)
class ErrorAmplification:
    """Gains from an error in the input to the error in the solution, for four kinds of error.

    Each is (times, fields), in the fields' units, for an encoded input error of one.
    """

    times: np.ndarray  # the initial time, and then the pilot study's
    long_wave_gain: np.ndarray  # for an error in the longest waves, which last longest
    white_noise_gain: np.ndarray  # for one at every scale that the model holds
    subgrid_gain: np.ndarray  # for one just beyond those, which diffusion soon removes
    history_gain: np.ndarray  # for one of interpolating the functions of time

    @classmethod
    def measure(
        cls, pilot: PilotStudy, scales: Scales, rng: np.random.Generator
    ) -> "ErrorAmplification":
        """Measure the gains by finite differences: perturb the pilot samples, and solve again."""
        discretisation = pilot.discretisation
        problem = pilot.problem
        takes_functions = problem.coefficients or any(map(problem.initial_inputs, problem.fields))
        if has_fixed_channels(problem) or (discretisation.is_nested and not takes_functions):
            return cls._without_channels(pilot, scales)
        subgrid_shape = discretisation.scaled_shape(pilot.shape, defaults.SUBGRID_REFINEMENT)
        solves = _PerturbedSolves(
            pilot, scales, pilot.shape if has_waves(problem) else subgrid_shape
        )
        shape, magnitudes = solves.resolution.shape, solves.magnitudes

        def noise(level: Shape) -> np.ndarray:
            values = rng.standard_normal((*solves.channels.shape[:2], *level))
            return discretisation.resize(values, shape)

        long_wave = np.maximum(
            solves.channel_gain(noise(discretisation.coarsest_shape)),
            defaults.GAIN_SAFETY_FACTOR * magnitudes,
        )
        times = np.append(scales.start_time, pilot.times)
        if has_waves(problem):  # they carry an error of any length along
            history = solves.history_gain() if pilot.inputs.histories else 0 * long_wave
            return cls(times, long_wave, long_wave, long_wave, history)
        envelope: np.ndarray | float = 1.0
        if np.any(long_wave > defaults.HIGH_GAIN * magnitudes):
            # What a grid loses lies where a function curves, not in an empty, unstable stretch.
            envelope = np.abs(discretisation.second_differences(solves.channels)) ** 0.5
        white = subgrid = solves.channel_gain(envelope * noise(pilot.shape))
        if max_shape(shape, subgrid_shape) == shape:
            rough = noise(subgrid_shape)
            resolved = discretisation.resize(discretisation.resize(rough, pilot.shape), shape)
            subgrid = solves.channel_gain(envelope * (rough - resolved))
        history = solves.history_gain() if pilot.inputs.histories else 0 * long_wave
        return cls(times, long_wave, white, subgrid, history)

    @classmethod
    def _without_channels(cls, pilot: PilotStudy, scales: Scales) -> "ErrorAmplification":
        """Return the gains where no channel can be in error, so only histories need solves.

        The long waves' gain still says whether the equation is unstable, so it is theirs.
        """
        times = np.append(scales.start_time, pilot.times)
        neutral = np.tile(scales.magnitudes[: scales.num_fields], (len(times), 1))
        neutral, history = defaults.GAIN_SAFETY_FACTOR * neutral, 0 * neutral
        if pilot.inputs.histories:
            coarsest = pilot.discretisation.coarsest_shape
            history = _PerturbedSolves(pilot, scales, coarsest).history_gain()
        return cls(times, np.maximum(neutral, history), neutral, 0 * neutral, history)

    def excess_gain(self, scales: Scales) -> float:
        """Return how many times more closely than usual an input must match its family.

        It is 1 unless the equation amplifies errors strongly.
        """
        gain = np.max(self.long_wave_gain / np.array(scales.magnitudes[: scales.num_fields]))
        return float(gain / defaults.TYPICAL_GAIN if gain > defaults.HIGH_GAIN else 1)

    def propagate(
        self, times: np.ndarray, long_wave: np.ndarray, white: np.ndarray, subgrid: np.ndarray
    ) -> np.ndarray:
        """Return the solution's error (N, times, fields), for encoded input errors (N,).

        The three kinds are taken to be independent, so their squares add.
        """
        kinds = (
            (long_wave, self.long_wave_gain),
            (white, self.white_noise_gain),
            (subgrid, self.subgrid_gain),
        )
        parts = [
            size[:, None, None] * interpolate_profile(times, self.times, gain)
            for size, gain in kinds
        ]
        return as_array(namespace_of(*parts).sqrt(sum(part**2 for part in parts)))


class _PerturbedSolves:
    """Solves of the perturbed pilot samples, at a resolution that the pilot study already has.

    It is the coarsest that holds `min_shape`, or the coarsest of all if none does.
    """

    def __init__(self, pilot: PilotStudy, scales: Scales, min_shape: Shape) -> None:
        self.pilot, self.scales = pilot, scales
        solves = pilot.reference.hierarchy.finite_solves()
        fine_enough = [r for r in solves if max_shape(r.shape, min_shape) == r.shape]
        sign = 1 if has_dear_solves(pilot.problem) else -1  # the most steps, unless they are dear
        self.resolution = min(fine_enough or solves, key=lambda r: (r.shape, sign * r.steps))
        self.solver, self.unperturbed = pilot.solver, solves[self.resolution]
        if has_waves(pilot.problem):  # controlled steps would follow every period of the noise
            self.solver = replace(pilot.solver, rtol=None)
            self.unperturbed = self.solver.march(
                pilot.inputs, pilot.times, self.resolution
            ).solution
        self.channels = pilot.inputs.channels(self.resolution.shape)
        self.magnitudes = np.array([scales.magnitudes[: scales.num_fields]])  # (1, fields)

    def channel_gain(
        self, direction: np.ndarray, size: float = defaults.PERTURBATION
    ) -> np.ndarray:
        """Return the gain for a perturbation of the channels, scaled to this encoded size."""
        discretisation = self.pilot.discretisation
        rms = Field(Space(discretisation, self.resolution.shape), direction).rms()
        factors = size * np.array(self.scales.magnitudes) / (rms + 1e-150)
        perturbation = direction * factors[(..., *[None] * discretisation.ndim)]
        gain = self._gain(self.pilot.inputs.with_channels(self.channels + perturbation), size)
        saturates = np.any(size * gain > defaults.LINEAR_RESPONSE_LIMIT * self.magnitudes)
        if saturates and size == defaults.PERTURBATION:
            return self.channel_gain(direction, defaults.SMALL_PERTURBATION)
        return gain

    def history_gain(self) -> np.ndarray:
        """Return the gain for histories perturbed by their second differences.

        An error of interpolation has that shape.
        """
        inputs, size = self.pilot.inputs, defaults.PERTURBATION
        histories = {}
        pairs = zip(inputs.histories.items(), self.scales.histories, strict=True)
        for (name, history), scale in pairs:
            curvature = np.gradient(np.gradient(history.values, axis=1), axis=1)
            perturbation = size * scale.scale * curvature / (curvature.std() or 1)
            histories[name] = TimeSeries(history.times, history.values + perturbation)
        gain = self._gain(replace(inputs, histories=histories), size)
        gain[0] = gain[1]  # a history does not perturb the initial values
        return gain

    def _gain(self, perturbed: Inputs, size: float) -> np.ndarray:
        """Return the worst sample's response over `size`, (1 + times, fields), with a margin."""
        solution = self.solver.march(perturbed, self.pilot.times, self.resolution).solution
        gain = solution.distance(self.unperturbed).max(axis=0) / size
        capped = np.minimum(gain, self.magnitudes / size)
        gain = np.where(np.isfinite(gain), capped, self.magnitudes)
        return defaults.GAIN_SAFETY_FACTOR * np.vstack([self.magnitudes, gain])
