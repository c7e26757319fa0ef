"""Histories that arrive a step at a time, and records of them that do not grow with time.

Everything is in JAX, for H histories. Times are in spans, from the start.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import streams as defaults
from kacflow.defaults.histories import BAND_WINDOWS
from kacflow.inputs.bands import amplitudes_of_means

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(4)
_POWERS = np.arange(4)


class Piece(NamedTuple):
    """The histories over one step, as cubics in the time since `origin`."""

    coefficients: Array  # (4, H), by rising power
    origin: Array

    @classmethod
    def held(cls, values: Array) -> "Piece":
        """Return constant histories, with these values (H,)."""
        return cls(values * (_POWERS == 0)[:, None], jnp.zeros(()))

    def at(self, times: Array) -> Array:
        """Return their values, (H, *times.shape)."""
        return _horner(self.coefficients, times - self.origin)

    def extremes(self, begin: Array, end: Array) -> Array:
        """Return their lowest and highest values (2, H) at a few times over a step."""
        values = self.at(begin + (end - begin) * np.linspace(0, 1, 5))
        return jnp.stack([values.min(axis=1), values.max(axis=1)])

    def integral(self, times: Array) -> Array:
        """Return their integrals from the origin, (H, *times.shape)."""
        since = times - self.origin
        return since * _horner(self.coefficients / (1 + _POWERS[:, None]), since)


def _horner(coefficients: Array, x: Array) -> Array:
    columns = coefficients.reshape(*coefficients.shape, *[1] * x.ndim)
    return columns[0] + x * (columns[1] + x * (columns[2] + x * columns[3]))


@dataclass(frozen=True, eq=False)
class WindowMeter:
    """Follows the histories' means over the latest windows of each length in `lags`, (bands,).

    Its record (H, bands, points) has their integrals up to now, from the latest points of an even
    grid for each band. A history counts as zero before the start.
    """

    lags: np.ndarray

    def begin(self, count: int) -> Array:
        """Return the record of so many histories at the start."""
        points = (BAND_WINDOWS + 1) * defaults.POINTS_PER_WINDOW + 1
        return jnp.zeros((count, len(self.lags), points))

    def advance(self, record: Array, piece: Piece, begin: Array, end: Array) -> Array:
        """Return the record at the `end` of a step."""
        back, spacings = np.arange(record.shape[-1]), self._spacings
        old, new = jnp.floor(begin / spacings), jnp.floor(end / spacings)
        kept = jnp.maximum(back - (new - old), 0).astype(int) + len(back) * self._bands
        before = record.reshape(len(record), -1)[:, kept]
        is_new = back < new - old
        since = jnp.where(is_new, (new - back) * spacings, begin)
        added = piece.integral(end)[:, None, None] - piece.integral(since)
        return jnp.where(is_new, 0, before) + added

    def amplitudes(self, record: Array, present: Array, time: Array) -> Array:
        """Return (H, bands): how much each has lately changed, as `band_amplitudes` does.

        The first band includes how far the `present` values (H,) are from its latest mean.
        """
        count, part = defaults.POINTS_PER_WINDOW, time / self._spacings
        earlier, later = record[..., count::count], record[..., count - 1 :: count]
        integrals = earlier + (part - jnp.floor(part)) * (later - earlier)
        means = jnp.diff(integrals, prepend=0) / self.lags[:, None]
        faster = (present[:, None] - means[:, :1, 0]) * (self._bands.T == 0) * (time > 0)
        return jnp.hypot(amplitudes_of_means(means, self.lags, time), faster)

    @property
    def _spacings(self) -> np.ndarray:
        return self.lags[:, None] / defaults.POINTS_PER_WINDOW

    @property
    def _bands(self) -> np.ndarray:
        return np.arange(len(self.lags))[:, None]


class KnotRecord(NamedTuple):
    """The histories at even knots over the span, and what those knots miss of them.

    No step may pass over a knot. Past the span, it stays as it is.

    Attributes:
        values: (H, knots). Those that are still to come have the present value.
        moments: (6, H): over the present interval, the integrals of a history times the powers of
            the fraction of that interval, then of its square, and then of 1.
        missed: (H,): the integral of the squared gap to the knots' cubics, up to that interval.
    """

    values: Array
    moments: Array
    missed: Array

    @classmethod
    def begin(cls, values: Array, knots: int) -> "KnotRecord":
        """Return the record of histories that start at these values (H,)."""
        return cls(jnp.tile(values[:, None], knots), jnp.zeros((6, len(values))), 0 * values)

    def advance(self, piece: Piece, begin: Array, end: Array) -> "KnotRecord":
        """Return the record at the `end` of a step."""
        count = self.values.shape[1] - 1
        knots, tolerance = np.arange(count + 1) / count, defaults.TIME_TOLERANCE
        # A history that jumps at a knot has its later value there, as a user's sample would be.
        ahead = piece.at(jnp.clip(knots, begin, end))
        values = jnp.where(knots >= begin - tolerance, ahead, self.values)
        first, is_within = jnp.floor((begin + tolerance) * count), begin < 1 - tolerance
        is_new = is_within & (begin < first / count + tolerance)  # the last interval is then whole
        missed = jnp.where(is_new, self.all_missed(piece.at(begin), first / count), self.missed)
        times = begin + (end - begin) * (_NODES + 1) / 2
        samples, fractions = piece.at(times), times * count - first
        tests = jnp.stack(
            [*(samples * fractions**power for power in range(4)), samples**2, samples**0]
        )
        added = is_within * (end - begin) / 2 * (tests @ _WEIGHTS)
        return KnotRecord(values, jnp.where(is_new, 0, self.moments) + added, missed)

    def all_missed(self, present: Array, time: Array) -> Array:
        """Return `missed` up to this time, at which the histories have the `present` values."""
        count = self.values.shape[1] - 1
        _, length, cubic = self._last_cubic(present, time)
        squares = _horner(cubic, length * (_NODES + 1) / 2) ** 2 @ _WEIGHTS * length / (2 * count)
        gap = self.moments[4] - 2 * jnp.sum(cubic * self.moments[:4], axis=0) + squares
        return self.missed + jnp.where(self.moments[5] > 0, jnp.maximum(gap, 0), 0)

    def continued(self, present: Array, time: Array) -> Array:
        """Return values (H, knots) whose interpolant passes through the present ones.

        It reads up to three knots ahead, and those continue the cubic through the latest values.
        """
        first, _, cubic = self._last_cubic(present, time)
        ahead = np.arange(self.values.shape[1]) - first
        return jnp.where(ahead > 0, _horner(cubic, jnp.minimum(ahead, 3)), self.values)

    def _last_cubic(self, present: Array, time: Array) -> tuple[Array, Array, Array]:
        """Return the last knot's index, the spacings since, and the cubic (4, H) in those.

        It passes through the present and through three knots, or as many as there have been.
        """
        count = self.values.shape[1] - 1
        position = jnp.minimum(time, 1) * count
        first = jnp.maximum(jnp.ceil(position - defaults.MIN_KNOT_GAP) - 1, 0)
        length = jnp.maximum(position - first, defaults.MIN_KNOT_GAP)
        last, second, third = self.values[:, jnp.maximum(first - np.arange(3), 0).astype(int)].T
        slope, bend = last - second, (first > 1) * (last - 2 * second + third) / 2
        through_knots = jnp.stack([last, slope + bend, bend, 0 * last])
        zeros_at_knots = jnp.array([[0.0, 1, 0, 0], [0, 1, 1, 0], [0, 2, 3, 1]])
        vanishing = zeros_at_knots[jnp.minimum(first, 2).astype(int)][:, None]
        gap = (present - _horner(through_knots, length)) / _horner(vanishing, length)
        return first, length, through_knots + gap * vanishing
