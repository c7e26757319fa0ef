"""The affine maps between physical units and encoded values, which are of order one."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import knot_times
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.problem.families import Normal, Uniform
from kacflow.spaces.distributions import loc_and_scale


@dataclass(frozen=True)
class ParameterScale:
    """The map from a parameter, or from its logarithm, to a value of order one."""

    centre: float
    scale: float
    logarithmic: bool

    def encode(self, value: Any, xp: Any = np) -> Any:
        """Return (value - centre)/scale, of the logarithm if it is `logarithmic`."""
        return ((xp.log(value) if self.logarithmic else value) - self.centre) / self.scale

    def decode(self, encoded: Any, xp: Any = np) -> Any:
        """Return the value in physical units."""
        value = self.centre + self.scale * encoded
        return xp.exp(value) if self.logarithmic else value


@dataclass(frozen=True)
class Scales:
    """The shifts and scales of an operator's channels, parameters and time.

    They are Python floats, applied in the caller's precision. Networks train in float32, which
    would otherwise lose a millikelvin beside 300 K.

    Attributes:
        shifts: One for each channel, of which the first `num_fields` are the fields.
        magnitudes: Likewise. A channel is encoded as (value - shift)/magnitude.
        histories: The scale of each input that is a function of time.
        num_knots: The number of evenly spaced times at which each history is given.
        history_degree: That of the polynomials that take a user's history to those times.
    """

    shifts: tuple[float, ...]
    magnitudes: tuple[float, ...]
    num_fields: int
    parameters: tuple[ParameterScale, ...]
    start_time: float
    duration: float
    histories: tuple[ParameterScale, ...]
    num_knots: int
    history_degree: int = 3

    @classmethod
    def fit(cls, inputs: Inputs, channels: np.ndarray, solutions: np.ndarray) -> "Scales":
        """Fit scales to channels (N, channels, *grid) and solutions (N, times, fields, *grid)."""
        problem, count = inputs.problem, len(inputs.problem.fields)
        samples = [solutions[:, :, index] for index in range(count)]
        samples += [channels[:, index] for index in range(count, channels.shape[1])]
        means, deviations = ([float(of(s)) for s in samples] for of in (np.mean, np.std))
        # A shift is left out where it gains little, so that zero stays zero in linear problems.
        shifts = [m if abs(m) > d else 0.0 for m, d in zip(means, deviations, strict=True)]
        sizes = [max(d, 1e-9 * abs(m)) or 1.0 for m, d in zip(means, deviations, strict=True)]
        families = [problem.random[name].family for name in problem.scalar_inputs]
        numbers = tuple(
            ParameterScale(*loc_and_scale(family), family.logarithmic)
            for family in families
            if isinstance(family, Uniform | Normal)
        )
        span = problem.domain.time
        histories = tuple(
            ParameterScale(float(h.values.mean()), float(h.values.std()) or 1.0, False)
            for h in inputs.histories.values()
        )
        knots = len(knot_times(problem)) * bool(histories)
        return cls(
            tuple(shifts), tuple(sizes), count, numbers, span.low, span.length, histories, knots
        )

    @property
    def knot_times(self) -> np.ndarray:
        """The physical times at which histories are given."""
        return self.start_time + self.duration * np.linspace(0, 1, self.num_knots)

    def parameter_matrix(self, inputs: Inputs) -> np.ndarray:
        """Return (N, parameters + histories·knots), in physical units."""
        knots = self.knot_times
        histories = (each.on(knots, self.history_degree) for each in inputs.histories.values())
        columns = [inputs.scalar_parameters(), *histories]
        return as_array(namespace_of(*columns).hstack(columns))

    def encode(self, values: Any, dimensions: int) -> Any:
        """Encode (..., channels or fields, *grid), where the grid has so many `dimensions`."""
        shifts, sizes = self._shift_and_scale(values.shape[-dimensions - 1], dimensions)
        return (values - shifts) / sizes

    def decode(self, values: Any, dimensions: int, shifted: bool = True) -> Any:
        """Map encoded fields (..., fields, *grid) to physical units.

        A difference or a derivative of fields is not `shifted`.
        """
        shifts, sizes = self._shift_and_scale(self.num_fields, dimensions)
        return values * sizes + shifts * shifted

    def encode_parameters(self, numbers: Any, xp: Any = np) -> Any:
        """Encode a `parameter_matrix`."""
        ends = np.cumsum([0, *[1] * len(self.parameters), *[self.num_knots] * len(self.histories)])
        parts = zip(self.parameters + self.histories, pairwise(ends), strict=True)
        return xp.hstack(
            [numbers[:, :0], *(scale.encode(numbers[:, a:b], xp) for scale, (a, b) in parts)]
        )

    def encode_times(self, times: Any) -> Any:
        """Map physical times to fractions of the span of time."""
        return (times - self.start_time) / self.duration

    def _shift_and_scale(self, count: int, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
        shape = (count, *[1] * dimensions)
        return np.reshape(self.shifts[:count], shape), np.reshape(self.magnitudes[:count], shape)
