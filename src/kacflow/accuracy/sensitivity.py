"""How much of an error in the input is still there at a later time."""

from dataclasses import dataclass, replace

import numpy as np

from kacflow.model.scales import Scales
from kacflow.solvers.survey import Survey
from kacflow.space.grid import Shape, largest
from kacflow.space.history import History
from kacflow.space.inputs import Inputs
from kacflow.space.measures import profile_at

_NUDGE, _SMALL_NUDGE = 1e-3, 1e-7
_LINEAR = 0.3  # of a field's size: the largest response that is still in proportion to its cause
_SAFETY = 1.5
_ORDINARY, _AMPLIFYING = 10.0, 100.0  # gains, from an error in the input to one in the solution


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Each field's error (times, fields), in its units, for an encoded input error of one."""

    times: np.ndarray
    to_broad: np.ndarray  # an error in the longest waves, which last longest
    to_white: np.ndarray  # one at every scale that the model holds
    to_fine: np.ndarray  # one just beyond those, which diffusion soon removes
    to_history: np.ndarray  # one of interpolating the functions of time

    @classmethod
    def measure(cls, survey: Survey, scales: Scales, rng: np.random.Generator) -> "Sensitivity":
        """Nudge the survey's members, and solve again."""
        space, solves = survey.space, survey.best.ladder.finite()
        beyond = space.scaled(survey.shape, 1.25)
        fine_enough = [r for r in solves if largest(r.shape, beyond) == r.shape]
        resolution = min(fine_enough or solves, key=lambda r: (r.shape, -r.steps))
        channels = survey.inputs.channels(resolution.shape)
        column = (..., *[None] * space.dimensions)
        at_start = np.array([scales.sizes[: scales.fields]])

        def noise(shape: Shape) -> np.ndarray:
            return space.resize(
                rng.standard_normal((*channels.shape[:2], *shape)), resolution.shape
            )

        def response(nudge: np.ndarray, size: float = _NUDGE) -> np.ndarray:
            sized = nudge * (size * np.array(scales.sizes) / (space.rms(nudge) + 1e-150))[column]
            change = to(survey.inputs.with_channels(channels + sized), size)
            saturates = size == _NUDGE and np.any(size * change > _LINEAR * at_start)
            return response(nudge, _SMALL_NUDGE) if saturates else change

        def to(inputs: Inputs, size: float = _NUDGE) -> np.ndarray:
            nudged = survey.solver.march(inputs, survey.times, resolution)
            change = space.rms(nudged.values - solves[resolution]).max(axis=0) / size
            change = np.where(np.isfinite(change), np.minimum(change, at_start / size), at_start)
            return _SAFETY * np.vstack([at_start, change])

        broad = np.maximum(response(noise(space.coarsest)), _SAFETY * at_start)
        # What a grid loses lies where a function bends, and not in an empty, unstable stretch.
        amplifies = np.any(broad > _AMPLIFYING * at_start)
        where = np.abs(space.bends(channels)) ** 0.5 if amplifies else 1
        white = fine = response(where * noise(survey.shape))
        if fine_enough:
            rough = noise(beyond)
            held = space.resize(space.resize(rough, survey.shape), resolution.shape)
            fine = response(where * (rough - held))
        histories = {}
        for (name, history), scale in zip(
            survey.inputs.histories.items(), scales.histories, strict=True
        ):
            bends = np.gradient(np.gradient(history.values, axis=1), axis=1)
            histories[name] = History(
                history.times, history.values + _NUDGE * scale.spread * bends / (bends.std() or 1)
            )
        in_time = to(replace(survey.inputs, histories=histories)) if histories else 0 * broad
        in_time[0] = in_time[1]
        return cls(np.append(scales.start, survey.times), broad, white, fine, in_time)

    def amplification(self, scales: Scales) -> float:
        """How many times more closely than usual an input must match its family: at least 1."""
        gain = np.max(self.to_broad / np.array(scales.sizes[: scales.fields]))
        return float(gain / _ORDINARY if gain > _AMPLIFYING else 1)

    def error(
        self, times: np.ndarray, broad: np.ndarray, white: np.ndarray, fine: np.ndarray
    ) -> np.ndarray:
        """(N, times, fields), for encoded input errors (N,) of each kind."""
        kinds = zip((broad, white, fine), (self.to_broad, self.to_white, self.to_fine), strict=True)
        parts = [size[:, None, None] * profile_at(times, self.times, to) for size, to in kinds]
        return np.asarray(np.linalg.norm(parts, axis=0))
