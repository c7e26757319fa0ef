"""Where a level-set function changes sign, even between the points of a probe grid."""

from collections.abc import Callable, Mapping

import numpy as np
import scipy.ndimage
from sympy import Expr

from kacflow.defaults import spaces as defaults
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

    def passed(fractions: np.ndarray) -> np.ndarray:
        return np.searchsorted(values, np.nan_to_num(function(fractions)))

    crossed = np.flatnonzero(np.diff(passed(probe)))
    low, high = probe[crossed], probe[crossed + 1]
    before = passed(low)
    for _ in range(40):
        middle = (low + high) / 2
        same = passed(middle) == before
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    return high
