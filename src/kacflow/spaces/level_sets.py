"""Where a level changes sign, even in a stretch that is far narrower than any probe."""

from collections.abc import Callable, Mapping

import numpy as np
import scipy.ndimage
from sympy import Expr

from kacflow.problem.domain import Interval
from kacflow.spaces.evaluate import Evaluator

Function = Callable[..., np.ndarray]  # of a share of each span

_PROBE_SIZES = {1: 2**16 + 1, 2: 701, 3: 96, 4: 32}
_MAX_ZEROS, _MAX_DIPS = 256, 16


def _on_unit_box(level: Expr, spans: Mapping[str, Interval]) -> Function:
    def values(*phases: np.ndarray) -> np.ndarray:
        pairs = zip(spans.items(), phases, strict=True)
        places = {name: span.low + span.length * p for (name, span), p in pairs}
        return np.broadcast_to(
            Evaluator(places)(level), np.broadcast_shapes(*map(np.shape, phases))
        )

    return values


def hidden_sign_changes(level: Expr, spans: Mapping[str, Interval]) -> np.ndarray:
    """(places, axes), as shares of the spans: where it dips to the other sign between probes."""
    return _find_dips(_on_unit_box(level, spans), len(spans), _MAX_DIPS)


def _find_dips(function: Function, count: int, most_dips: int) -> np.ndarray:
    size = _PROBE_SIZES[count]
    values = np.nan_to_num(
        function(*np.ix_(*[np.linspace(0, 1, size)] * count)), posinf=1e99, neginf=-1e99
    )
    least, most = (
        f(values, 3, mode="nearest")
        for f in (scipy.ndimage.minimum_filter, scipy.ndimage.maximum_filter)
    )
    nearest = np.where(values > 0, least, most)
    dips = np.argwhere(
        (values == nearest) & (np.abs(values) < 2 * (most - least)) & ((least > 0) | (most <= 0))
    )
    offsets, found = np.indices((7,) * count).reshape(count, -1).T / 3 - 1, []
    for dip in dips[:: 1 + len(dips) // most_dips]:
        sign, place = (1 if values[tuple(dip)] > 0 else -1), dip / (size - 1)
        for zoom in range(22):
            tried = np.clip(place + offsets / (size - 1) / 3**zoom, 0, 1)
            heights = sign * np.nan_to_num(function(*tried.T))
            place = tried[heights.argmin()]
        if heights.min() < -1e-9 * (most - least)[tuple(dip)] ** 2 / np.abs(values).max():
            found.append(place)
    for side in (
        (values > 0, values < 0) if count > 1 else ()
    ):  # or that one or two just happen to hit
        patches, _ = scipy.ndimage.label(side, np.ones((3,) * count))
        specks = (
            side
            & (np.bincount(patches.ravel())[patches] <= 2)
            & (values == np.where(values > 0, most, least))
        )
        found += [
            place / (size - 1)
            for place in np.argwhere(specks)
            if 0 < place.min() <= place.max() < size - 1
        ]
    return np.reshape(found, (-1, count))


def zeros_along(level: Expr, axis: str, span: Interval) -> list[float]:
    """Of a level that depends on one coordinate, as shares of its span."""
    return list(crossings(_on_unit_box(level, {axis: span}), np.zeros(1))[:_MAX_ZEROS])


def crossings(function: Function, values: np.ndarray) -> np.ndarray:
    """Where a function on [0, 1] passes any of the increasing values, found by bisection."""
    if 1 < len(values) <= _MAX_DIPS:  # it may pass several between two probes
        return np.concatenate([crossings(function, value) for value in values[:, None]])
    probe = np.linspace(0, 1, _PROBE_SIZES[1])
    if len(values) == 1:
        probe = np.union1d(probe, _find_dips(lambda at: function(at) - values[0], 1, _MAX_ZEROS))

    def passed(phases: np.ndarray) -> np.ndarray:
        return np.searchsorted(values, np.nan_to_num(function(phases)))

    crossed = np.flatnonzero(np.diff(passed(probe)))
    low, high = probe[crossed], probe[crossed + 1]
    before = passed(low)
    for _ in range(40):
        middle = (low + high) / 2
        same = passed(middle) == before
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    return high
