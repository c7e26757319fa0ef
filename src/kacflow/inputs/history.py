"""Inputs that are functions of time, interpolated so that no knot beyond the next one matters."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from kacflow import limits
from kacflow.defaults import inputs as defaults
from kacflow.defaults.histories import CENTRED_FACTOR, ROUGHNESS_POWER, STRAIGHT_FACTOR
from kacflow.errors import InputError
from kacflow.numerics.namespace import as_array, namespace_of, tiny
from kacflow.problem.domain import Domain, Interval
from kacflow.problem.families import EmpiricalFamily, GaussianField, SineSeries
from kacflow.problem.problem import Problem

# The ways to read a history between its knots. Answers take the first. The second has one knot more
# of the future, and the third is straight. How far they move an answer is what samples leave open.
CAUSAL, CENTRED, STRAIGHT = range(3)
OTHER_READINGS = (CENTRED, STRAIGHT)

_NOISE_RATIO = 70 / 6  # white noise's mean square of fourth differences, over that of second ones
_GAUSS_POINTS, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(3)
# From a cubic's first three moments and its last value to its coefficients.
_FROM_MOMENTS = np.linalg.inv([[1 / (p + 1), 1 / (p + 2), 1 / (p + 3), 1] for p in range(4)])


@dataclass(frozen=True, eq=False)
class TimeSeries:
    """N functions of time, by their values at shared, increasing knots. They may be traced."""

    times: np.ndarray
    values: np.ndarray  # (N, times)
    STENCIL: ClassVar[int] = 4  # the knots of the cubic between two of them

    @classmethod
    def read(cls, times: np.ndarray, values: np.ndarray, name: str, span: Interval) -> "TimeSeries":
        """Sort a user's series. Raise `InputError` if it is malformed, or starts too late."""
        order = np.argsort(times)
        times = times[order]
        if not 2 <= len(times) <= limits.HISTORY_SAMPLES or np.diff(times).min() <= 0:
            raise InputError(
                f"'{name}' needs from 2 to {limits.HISTORY_SAMPLES} times, each different."
            )
        if times[0] - (times[1] - times[0]) / 2 > span.low:
            raise InputError(
                f"'{name}' starts at t = {times[0]:g}, after the problem does, at {span.low:g}."
            )
        return cls(times, values[:, order])

    def check_covers(self, time: float, name: str, domain: Domain | None = None) -> None:
        """Raise `InputError` if the series ends more than half a spacing before this time.

        Give the `domain` if the times are those of its equations, and not the user's.
        """
        if time > (3 * (end := self.times[-1]) - self.times[-2]) / 2:
            gap = f"ends at t = {end:g}, and is needed up to {time:g}"
            if domain and domain.is_backward:
                first, needed = map(domain.clock, (end, time))
                gap = f"starts at t = {first:g}, and is needed back to {needed:g}"
            raise InputError(f"'{name}' {gap}. Is t in the problem's units?")

    def __getitem__(self, rows: slice | np.ndarray) -> "TimeSeries":
        return TimeSeries(self.times, self.values[rows])

    def at(self, times: np.ndarray, degree: int = 3, reading: int = CAUSAL) -> np.ndarray:
        """Return the values at these times, (N, times), by piecewise polynomials of this degree."""
        xp = namespace_of(self.times, times)
        columns, weights = lagrange_stencils(self.times, times, degree, xp, reading)
        return as_array((self.values[:, columns] * weights).sum(axis=-1))

    def on(self, knots: np.ndarray, degree: int, reading: int = CAUSAL) -> np.ndarray:
        """Return `at` other knots, which costs nothing if they are the first of its own."""
        if np.array_equal(self.times[: len(knots)], knots):
            return self.values[:, : len(knots)]
        return self.at(knots, degree, reading)

    def over_step(self, start: float, stop: float) -> np.ndarray:
        """Return (N, 4): a cubic in the fraction of a time step, by its rising powers.

        It has the series' last value and first three moments. So a step that passes over knots
        gets the right load, where its stages would otherwise alias them.
        """
        inside = self.times[slice(*np.searchsorted(self.times, [start, stop]))]
        ends = np.concatenate([[0], (inside - start) / (stop - start), [1]])
        lengths = np.diff(ends)[:, None]
        points = np.append(ends[:-1, None] + lengths * (_GAUSS_POINTS + 1) / 2, 1)
        tests = np.zeros((len(points), 4))
        tests[:-1, :3] = np.vander(points[:-1], 3, increasing=True)
        tests[:-1] *= (lengths * _GAUSS_WEIGHTS / 2).reshape(-1, 1)
        tests[-1, 3] = 1
        return np.asarray(self.at(start + (stop - start) * points) @ tests @ _FROM_MOMENTS)

    def at_other_degree(self, times: np.ndarray) -> np.ndarray:
        """Return the values by a degree other than 3, to estimate the error of `at`."""
        return self.at(times, 4 if len(self.times) > 4 else 1)

    def interpolation_error(self, span: Interval) -> np.ndarray:
        """Return (N,): the likely root mean square error of `at`, within the span."""
        middles = (self.times[1:] + self.times[:-1]) / 2
        middles = middles[(span.low < middles) & (middles < span.high)]
        squares = ((self.at(middles) - self.at_other_degree(middles)) ** 2).sum(axis=1)
        # The error is zero at the knots, so its mean square is about half that between them.
        return as_array(namespace_of(squares).sqrt(squares / (2 * len(middles) or 1)))

    def relative_interpolation_error(self, span: Interval) -> np.ndarray:
        """Return (N,): `interpolation_error` over the standard deviation of the values."""
        values = self.values
        scale = values.std(axis=1) + 1e-9 * abs(values).max() + tiny(values)
        return as_array(self.interpolation_error(span) / scale)


@dataclass(frozen=True, eq=False)
class RereadSeries(TimeSeries):
    """Samples that are always interpolated by one of the `OTHER_READINGS`."""

    reading: int

    def __getitem__(self, rows: slice | np.ndarray) -> "RereadSeries":
        return RereadSeries(self.times, self.values[rows], self.reading)

    def at(self, times: np.ndarray, degree: int = 3, reading: int = CAUSAL) -> np.ndarray:
        """Return the values at these times, (N, times), by its own reading."""
        return super().at(times, degree, self.reading)


def reading_error(histories: Iterable[TimeSeries], moved: Sequence[np.ndarray]) -> np.ndarray:
    """Return the error (N, ...) that samples leave, from the change under `OTHER_READINGS`.

    Straight lines are a fair reading only of rough samples, whose differences do not fall with
    their order.
    """
    roughness, xp = np.zeros(1), namespace_of(*moved)
    for history in (each for each in histories if len(each.times) > TimeSeries.STENCIL):
        second, fourth = (xp.sum(xp.diff(history.values, n) ** 2, axis=1) for n in (2, 4))
        roughness = xp.maximum(roughness, fourth / (_NOISE_RATIO * second + tiny(second)))
    centred, straight = moved
    weights = STRAIGHT_FACTOR * xp.minimum(roughness, 1) ** ROUGHNESS_POWER
    weights = weights.reshape(-1, *[1] * (straight.ndim - 1))
    return as_array(xp.hypot(CENTRED_FACTOR * centred, weights * straight))


def lagrange_stencils(
    knots: Any, times: Any, degree: int = 3, xp: Any = np, reading: Any = CAUSAL
) -> tuple[Any, Any]:
    """Return the indices of the knots that give each time's value, and their weights.

    Both are (*times, degree + 1). The polynomial passes through the next knot and those before it,
    or through the first few knots at the start. Among very uneven knots it is a straight line.
    That is the `CAUSAL` reading. `reading` may be traced, so that the others need no compiling.
    """
    degree, knots = min(degree, len(knots) - 1), xp.asarray(knots)
    times = xp.minimum(times, (3 * knots[-1] - knots[-2]) / 2)
    following = xp.clip(xp.searchsorted(knots, times), 1, len(knots) - 1)
    ahead = reading == CENTRED
    last = xp.clip(following + ahead, degree + (ahead & (following > 1)), len(knots) - 1)
    columns = last[..., None] + np.arange(-degree, 1)
    nodes, others = knots[columns], ~np.eye(degree + 1, dtype=bool)
    spans = xp.where(others, nodes[..., :, None] - nodes[..., None, :], 1)
    curved = xp.prod(xp.where(others, (times[..., None] - nodes)[..., None, :] / spans, 1), axis=-1)

    start, end = knots[following - 1], knots[following]
    fraction = ((times - start) / (end - start))[..., None]
    is_start, is_end = columns == following[..., None] - 1, columns == following[..., None]
    straight = fraction * is_end + (1 - fraction) * is_start

    steps = xp.diff(nodes, axis=-1)
    is_even = steps.max(axis=-1) <= defaults.MAX_SPACING_RATIO * steps.min(axis=-1)
    is_even &= (reading == CAUSAL) | (ahead & (len(knots) > degree + 1))
    return columns, xp.where(is_even[..., None], curved, straight)


def history_clock(times: np.ndarray, problem: Problem) -> np.ndarray:
    """Return the times of a user's histories as the equations have them, in the same order.

    With `[final]` they must cover the span, which is checked while they are still the user's.
    """
    if not problem.is_backward:
        return times
    span, name = problem.domain.time, problem.time_inputs[0]
    TimeSeries.read(times, times[None], name, span).check_covers(span.high, name)
    return np.asarray(problem.domain.clock(times))


def subdivided(ends: np.ndarray, longest: np.ndarray | float) -> np.ndarray:
    """Return the increasing ends of intervals, each cut evenly into parts no longer than this."""
    counts = np.maximum(1, np.ceil(np.diff(ends) / longest - 1e-3)).astype(int)
    positions = np.append(0, counts.cumsum())
    return np.asarray(np.interp(np.arange(positions[-1] + 1), positions, ends))


def knot_times(problem: Problem) -> np.ndarray:
    """Return uniform times that resolve every family of time series in the problem."""
    span = problem.domain.time
    counts: list[float] = [defaults.MIN_KNOT_INTERVALS]
    for name in problem.time_inputs:
        match family := problem.random[name].family:
            case GaussianField(smoothness=None):
                counts.append(defaults.KNOTS_PER_SMOOTH_LENGTH * span.length / family.lengths["t"])
            case GaussianField():
                counts.append(defaults.KNOTS_PER_MATERN_LENGTH * span.length / family.lengths["t"])
            case SineSeries():
                counts.append(defaults.KNOTS_PER_PERIOD * family.modes)
            case EmpiricalFamily():
                counts.append(round(span.length / np.diff(np.sort(family.coordinates["t"])).mean()))
    return np.linspace(span.low, span.high, 1 + int(min(max(counts), defaults.MAX_KNOT_INTERVALS)))
