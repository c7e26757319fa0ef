"""How much of an error in the input is still there at a later time."""

from dataclasses import dataclass, replace

import numpy as np

from kacflow.model.scales import Scales
from kacflow.solvers.survey import Survey
from kacflow.space.grid import Shape, largest
from kacflow.space.history import History
from kacflow.space.inputs import Inputs
from kacflow.space.measures import profile_at

_NUDGE = 1e-3
_SAFETY = 1.5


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

        def response(nudge: np.ndarray) -> np.ndarray:
            sized = nudge * (_NUDGE * np.array(scales.sizes) / (space.rms(nudge) + 1e-150))[column]
            return to(survey.inputs.with_channels(channels + sized))

        def to(inputs: Inputs) -> np.ndarray:
            nudged = survey.solver.march(inputs, survey.times, resolution)
            change = space.rms(nudged.values - solves[resolution]).max(axis=0) / _NUDGE
            return _SAFETY * np.vstack([at_start, np.where(np.isfinite(change), change, at_start)])

        broad = np.maximum(response(noise(space.coarsest)), _SAFETY * at_start)
        white = fine = response(noise(survey.shape))
        if fine_enough:
            rough = noise(beyond)
            fine = response(
                rough - space.resize(space.resize(rough, survey.shape), resolution.shape)
            )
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

    def error(
        self, times: np.ndarray, broad: np.ndarray, white: np.ndarray, fine: np.ndarray
    ) -> np.ndarray:
        """(N, times, fields), for encoded input errors (N,) of each kind."""
        kinds = zip((broad, white, fine), (self.to_broad, self.to_white, self.to_fine), strict=True)
        parts = [size[:, None, None] * profile_at(times, self.times, to) for size, to in kinds]
        return np.asarray(np.linalg.norm(parts, axis=0))
