"""A history's amplitude at each time scale, and a sweep that has each time scale in turn.

A linear equation answers each band apart from the others. So its surrogate's error under a sweep
says what the error is under any history.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow.defaults import histories as defaults
from kacflow.inputs.history import TimeSeries
from kacflow.numerics.namespace import as_array, namespace_of, searchsorted, take
from kacflow.problem.domain import Interval


@dataclass(frozen=True, eq=False)
class Sweep:
    """A history of amplitude 1 that is zero at first, and then changes ever more slowly.

    Attributes:
        lags: Each band's time scale, which is the spacing of its knots, (bands,).
        series: The sweep, as a batch of one.
        times: Those at which each band's error is measured, (bands, few).
    """

    lags: np.ndarray
    series: TimeSeries
    times: np.ndarray

    @classmethod
    def over(cls, span: Interval, knot_count: int, reach: float) -> "Sweep":
        """Return one that starts below the spacing of so many knots, and lasts `reach` spans."""
        ratio, pattern = defaults.BAND_RATIO, defaults.SWEEP_PATTERN
        slowest = (reach - defaults.SWEEP_DELAY) * (1 - 1 / ratio) / len(pattern)
        count = 1 + defaults.FINER_BANDS + round(math.log(slowest * knot_count, ratio))
        lags = span.length * slowest / float(ratio) ** np.arange(count)[::-1]
        start = span.low + defaults.SWEEP_DELAY * span.length
        knots = start + lags.repeat(len(pattern)).cumsum()
        values = np.append([0, 0], np.tile(pattern, count))
        series = TimeSeries(np.append([span.low, start], knots), values[None])
        return cls(lags, series, knots.reshape(count, -1)[:, 1::2])


def band_amplitudes(
    deviation: TimeSeries, start: float, lags: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Return (N, times, bands): how much a series has lately changed at each time scale.

    That is the root mean square difference between its means over successive windows of each
    length, which end at the time. It counts as zero before the `start`. The first band includes
    all that is faster, and a band far slower than the time since the start is zero.
    """
    xp = namespace_of(deviation.values, times)
    edges = times[:, None, None] - lags[:, None] * np.arange(defaults.BAND_WINDOWS + 2)
    means = -xp.diff(_integrals(deviation, xp.maximum(edges, start)), axis=-1) / lags[:, None]
    middles = edges[:, 0, 1:] + lags[0] / 2
    faster = (deviation.at(middles, 1) - means[:, :, 0]) * (edges[:, 0, 1:] >= start)
    extra = xp.mean(faster**2, axis=-1, keepdims=True) * (np.arange(len(lags)) == 0)
    return amplitudes_of_means(means, lags, times[:, None] - start, extra)


def amplitudes_of_means(means: Any, lags: np.ndarray, elapsed: Any, extra: Any = 0) -> np.ndarray:
    """Return (..., bands), from means over windows (..., bands, windows) and `extra` squares."""
    xp = namespace_of(means)
    squares = xp.mean(xp.diff(means, axis=-1) ** 2, axis=-1) / 2 + extra
    return as_array(xp.sqrt(squares) * (lags <= defaults.BAND_RATIO * elapsed))


def _integrals(series: TimeSeries, times: np.ndarray) -> np.ndarray:
    """Return (N, *times.shape): the integral of its straight interpolant from the first knot."""
    knots, values = series.times, series.values
    lengths = np.diff(knots)
    areas = lengths * (values[:, 1:] + values[:, :-1]) / 2
    index = (searchsorted(knots, times) - 1).clip(0, len(lengths) - 1)
    first, last, since = values[:, index], values[:, index + 1], times - take(knots, index)
    before = (areas.cumsum(axis=1) - areas)[:, index]
    return as_array(before + since * (first + (last - first) * since / (2 * take(lengths, index))))
