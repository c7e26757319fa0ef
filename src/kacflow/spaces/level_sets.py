"""Where a level-set function changes sign, even between the points of a probe grid."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.ndimage
from sympy import Expr

from kacflow.defaults import spaces as defaults
from kacflow.numerics.namespace import as_array, namespace_of, repeat, searchsorted
from kacflow.problem.domain import Interval
from kacflow.problem.evaluate import Evaluator

UnitFunction = Callable[..., np.ndarray]  # of one coordinate in [0, 1] for each axis


def _on_unit_box(level: Expr, spans: Mapping[str, Interval]) -> UnitFunction:
    def values(*fractions: np.ndarray) -> np.ndarray:
        pairs = zip(spans.items(), fractions, strict=True)
        points = {name: span.low + span.length * along for (name, span), along in pairs}
        shape = np.broadcast_shapes(*map(np.shape, fractions))
        return np.broadcast_to(Evaluator(points)(level), shape)

    return values


def hidden_sign_changes(level: Expr, spans: Mapping[str, Interval]) -> np.ndarray:
    """Return where the level has the other sign in a patch too small for the probe grid.

    The result is (patches, axes), as fractions of the spans.
    """
    return _find_dips(_on_unit_box(level, spans), len(spans), defaults.MAX_DIPS)


def _find_dips(function: UnitFunction, ndim: int, max_dips: int) -> np.ndarray:
    """Return (dips, ndim): points of the other sign, by zooming in on extrema that are near 0."""
    size = defaults.LEVEL_PROBE_SIZES[ndim]
    probe = np.ix_(*[np.linspace(0, 1, size)] * ndim)
    values = np.nan_to_num(function(*probe), posinf=1e99, neginf=-1e99)
    low = scipy.ndimage.minimum_filter(values, 3, mode="nearest")
    high = scipy.ndimage.maximum_filter(values, 3, mode="nearest")
    is_nearest_zero = values == np.where(values > 0, low, high)
    has_one_sign = (low > 0) | (high <= 0)
    dips = np.argwhere(is_nearest_zero & has_one_sign & (np.abs(values) < 2 * (high - low)))
    offsets = np.indices((7,) * ndim).reshape(ndim, -1).T / 3 - 1
    found = []
    for dip in dips[:: 1 + len(dips) // max_dips]:
        sign = 1 if values[tuple(dip)] > 0 else -1
        point = dip / (size - 1)
        for zoom in range(22):
            tried = np.clip(point + offsets / (size - 1) / 3**zoom, 0, 1)
            heights = sign * np.nan_to_num(function(*tried.T))
            point = tried[heights.argmin()]
        if heights.min() < -1e-9 * (high - low)[tuple(dip)] ** 2 / np.abs(values).max():
            found.append(point)
    if ndim > 1:
        found += _specks(values, is_peak=values == np.where(values > 0, high, low))
    return np.reshape(found, (-1, ndim))


def _specks(values: np.ndarray, is_peak: np.ndarray) -> list[np.ndarray]:
    """Return the interior patches that only one or two probe points happen to hit."""
    last, found = len(values) - 1, []
    for side in (values > 0, values < 0):
        patches, _ = scipy.ndimage.label(side, np.ones((3,) * values.ndim))
        is_small = np.bincount(patches.ravel())[patches] <= 2
        indices = np.argwhere(side & is_small & is_peak)
        found += [index / last for index in indices if 0 < index.min() <= index.max() < last]
    return found


def zeros_along(level: Expr, axis: str, span: Interval) -> list[float]:
    """Return where a level of one coordinate changes sign, as fractions of its span."""
    return list(crossings(_on_unit_box(level, {axis: span}), np.zeros(1))[: defaults.MAX_ZEROS])


def crossings(function: UnitFunction, values: np.ndarray) -> np.ndarray:
    """Return where a function on [0, 1] passes any of the increasing values, by bisection."""
    if 1 < len(values) <= defaults.MAX_DIPS:  # it may pass several between two probes
        return np.concatenate([crossings(function, value) for value in values[:, None]])
    probe = np.linspace(0, 1, defaults.LEVEL_PROBE_SIZES[1])
    if len(values) == 1:
        probe = np.union1d(
            probe, _find_dips(lambda at: function(at) - values[0], 1, defaults.MAX_ZEROS)
        )

    crossed = np.flatnonzero(np.diff(_passed(function, values, probe)))
    return _bisect(function, values, probe[crossed], probe[crossed + 1])


def crossings_around(function: UnitFunction, values: np.ndarray, point: Any) -> np.ndarray:
    """Return the two `crossings` that are nearest to a traced point, with NaN for any that is not.

    It probes more coarsely, and most finely beside the point. So it may miss a close pair of them.
    """
    xp = namespace_of(point)
    offsets = np.linspace(0, 1, defaults.TRACED_PROBE_SIZE) ** 2 * np.array([[-1], [1]])
    probes = xp.clip(point + offsets, 0, 1)
    counts = _passed(function, values, probes)
    is_beyond = counts != counts[:, :1]
    rising = np.array([[0, -1], [-1, 0]])  # so that the search is that of `crossings`
    index = xp.maximum(is_beyond.argmax(axis=1, keepdims=True), 1) + rising
    found = _bisect(function, values, *xp.take_along_axis(probes, index, axis=1).T)
    return as_array(xp.where(is_beyond.any(axis=1), found, np.nan))


def _passed(function: UnitFunction, values: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return how many of the values the function is above, at each point."""
    heights = function(fractions)
    return searchsorted(values, namespace_of(heights).nan_to_num(heights))


def _bisect(
    function: UnitFunction, values: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> np.ndarray:
    """Return a point just past where the function passes a value, from each start to its stop."""
    xp, before = namespace_of(start), _passed(function, values, start)

    def halve(_: int, ends: tuple[Any, Any]) -> tuple[Any, Any]:
        middle = (ends[0] + ends[1]) / 2
        same = _passed(function, values, middle) == before
        return xp.where(same, middle, ends[0]), xp.where(same, ends[1], middle)

    return as_array(repeat(halve, 40, (start, stop))[1])
