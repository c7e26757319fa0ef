"""How much of an error in the input is still there at a later time."""

from dataclasses import dataclass, replace

import numpy as np

from kacflow.data.pilot import PilotStudy
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.models.scales import Scales
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.norms import interpolate_profile

_PERTURBATION, _SMALL_PERTURBATION = 1e-3, 1e-7
_LINEAR_LIMIT = (
    0.3  # of a field's size: the largest response that is still in proportion to its cause
)
_SAFETY_FACTOR = 1.5
_TYPICAL_GAIN, _HIGH_GAIN = 10.0, 100.0  # gains, from an error in the input to one in the solution


@dataclass(frozen=True, eq=False)
class ErrorAmplification:
    """Each field's error (times, fields), in its units, for an encoded input error of one."""

    times: np.ndarray
    long_wave_gain: np.ndarray  # an error in the longest waves, which last longest
    white_noise_gain: np.ndarray  # one at every scale that the model holds
    subgrid_gain: np.ndarray  # one just beyond those, which diffusion soon removes
    history_gain: np.ndarray  # one of interpolating the functions of time

    @classmethod
    def measure(
        cls, survey: PilotStudy, scales: Scales, rng: np.random.Generator
    ) -> "ErrorAmplification":
        """Nudge the survey's members, and solve again."""
        discretisation, solves = survey.discretisation, survey.reference.hierarchy.finite_solves()
        beyond = discretisation.scaled_shape(survey.shape, 1.25)
        fine_enough = [r for r in solves if max_shape(r.shape, beyond) == r.shape]
        resolution = min(fine_enough or solves, key=lambda r: (r.shape, -r.steps))
        channels = survey.inputs.channels(resolution.shape)
        space = Space(discretisation, resolution.shape)
        column = (..., *[None] * discretisation.ndim)
        at_start = np.array([scales.magnitudes[: scales.num_fields]])

        def noise(shape: Shape) -> np.ndarray:
            return discretisation.resize(
                rng.standard_normal((*channels.shape[:2], *shape)), resolution.shape
            )

        def response(nudge: np.ndarray, size: float = _PERTURBATION) -> np.ndarray:
            sized = (
                nudge
                * (size * np.array(scales.magnitudes) / (Field(space, nudge).rms() + 1e-150))[
                    column
                ]
            )
            change = to(survey.inputs.with_channels(channels + sized), size)
            saturates = size == _PERTURBATION and np.any(size * change > _LINEAR_LIMIT * at_start)
            return response(nudge, _SMALL_PERTURBATION) if saturates else change

        def to(inputs: Inputs, size: float = _PERTURBATION) -> np.ndarray:
            nudged = survey.solver.march(inputs, survey.times, resolution)
            change = nudged.solution.distance(solves[resolution]).max(axis=0) / size
            change = np.where(np.isfinite(change), np.minimum(change, at_start / size), at_start)
            return _SAFETY_FACTOR * np.vstack([at_start, change])

        broad = np.maximum(
            response(noise(discretisation.coarsest_shape)), _SAFETY_FACTOR * at_start
        )
        # What a grid loses lies where a function bends, and not in an empty, unstable stretch.
        amplifies = np.any(broad > _HIGH_GAIN * at_start)
        where = np.abs(discretisation.second_differences(channels)) ** 0.5 if amplifies else 1
        white = fine = response(where * noise(survey.shape))
        if fine_enough:
            rough = noise(beyond)
            held = discretisation.resize(
                discretisation.resize(rough, survey.shape), resolution.shape
            )
            fine = response(where * (rough - held))
        histories = {}
        for (name, history), scale in zip(
            survey.inputs.histories.items(), scales.histories, strict=True
        ):
            bends = np.gradient(np.gradient(history.values, axis=1), axis=1)
            histories[name] = TimeSeries(
                history.times,
                history.values + _PERTURBATION * scale.scale * bends / (bends.std() or 1),
            )
        in_time = to(replace(survey.inputs, histories=histories)) if histories else 0 * broad
        in_time[0] = in_time[1]
        return cls(np.append(scales.start_time, survey.times), broad, white, fine, in_time)

    def excess_gain(self, scales: Scales) -> float:
        """How many times more closely than usual an input must match its family: at least 1."""
        gain = np.max(self.long_wave_gain / np.array(scales.magnitudes[: scales.num_fields]))
        return float(gain / _TYPICAL_GAIN if gain > _HIGH_GAIN else 1)

    def propagate(
        self, times: np.ndarray, broad: np.ndarray, white: np.ndarray, fine: np.ndarray
    ) -> np.ndarray:
        """(N, times, fields), for encoded input errors (N,) of each kind."""
        kinds = zip(
            (broad, white, fine),
            (self.long_wave_gain, self.white_noise_gain, self.subgrid_gain),
            strict=True,
        )
        parts = [
            size[:, None, None] * interpolate_profile(times, self.times, to) for size, to in kinds
        ]
        return np.asarray(np.linalg.norm(parts, axis=0))
