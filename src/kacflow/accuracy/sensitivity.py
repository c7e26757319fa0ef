"""How much of an error in the input is still there at a later time."""

from dataclasses import dataclass

import numpy as np

from kacflow.model.scales import Scales
from kacflow.solvers.survey import Survey
from kacflow.space import fourier
from kacflow.space.grid import Shape, largest
from kacflow.space.measures import profile_at

_NUDGE = 1e-3
_SAFETY = 1.5


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Each field's error (times, fields), in its units, for an encoded input error of one."""

    times: np.ndarray
    to_broad: np.ndarray  # an error in the longest waves, which last longest
    to_fine: np.ndarray  # one just beyond the model's grid, which diffusion soon removes

    @classmethod
    def measure(cls, survey: Survey, scales: Scales, rng: np.random.Generator) -> "Sensitivity":
        """Nudge the survey's members, and solve again."""
        dimensions, solves = len(survey.shape), survey.best.solves
        beyond = tuple(size + max(2, size // 4) for size in survey.shape)
        fine_enough = [r for r in solves if largest(r.shape, beyond) == r.shape]
        resolution = min(fine_enough or solves, key=lambda r: (-r.steps, r.shape))
        channels = survey.inputs.channels(resolution.shape)
        sizes = np.reshape(scales.sizes, (-1, *[1] * dimensions))
        at_start = np.array([scales.sizes[: scales.fields]])

        def noise(shape: Shape) -> np.ndarray:
            return fourier.resize(
                rng.standard_normal((*channels.shape[:2], *shape)), resolution.shape
            )

        def response(nudge: np.ndarray) -> np.ndarray:
            unit = nudge / spread_over_space(nudge)
            nudged = survey.inputs.with_channels(channels + _NUDGE * sizes * unit)
            change = (
                survey.solver.march(nudged, survey.times, resolution).values - solves[resolution]
            )
            return np.vstack([at_start, fourier.rms(change, dimensions).max(axis=0) / _NUDGE])

        def spread_over_space(values: np.ndarray) -> np.ndarray:
            return fourier.rms(values, dimensions).reshape(*values.shape[:2], *[1] * dimensions)

        broad = np.maximum(response(noise((5,) * dimensions)), at_start)
        fine = broad
        if fine_enough:
            white = noise(beyond)
            fine = response(
                white - fourier.resize(fourier.resize(white, survey.shape), resolution.shape)
            )
        return cls(np.append(scales.start, survey.times), _SAFETY * broad, _SAFETY * fine)

    def error(self, times: np.ndarray, broad: np.ndarray, fine: np.ndarray) -> np.ndarray:
        """(N, times, fields), for encoded input errors (N,) of each kind."""
        return np.hypot(
            broad[:, None, None] * profile_at(times, self.times, self.to_broad),
            fine[:, None, None] * profile_at(times, self.times, self.to_fine),
        )
