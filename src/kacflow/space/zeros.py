"""Where a level changes sign, even in a stretch that is far narrower than any probe."""

from collections.abc import Mapping

import numpy as np
import scipy.ndimage
from sympy import Expr

from kacflow.problem.domain import Interval
from kacflow.space.evaluate import Evaluator

_PROBE_SIZES = {1: 2**16 + 1, 2: 701, 3: 96, 4: 32}
_MOST_ZEROS, _MOST_DIPS = 256, 16


def _values(level: Expr, spans: Mapping[str, Interval], phases: list[np.ndarray]) -> np.ndarray:
    places = {
        name: span.low + span.length * p
        for (name, span), p in zip(spans.items(), phases, strict=True)
    }
    return np.broadcast_to(
        np.nan_to_num(Evaluator(places)(level)), np.broadcast_shapes(*map(np.shape, phases))
    )


def hidden_places(level: Expr, spans: Mapping[str, Interval]) -> np.ndarray:
    """(places, axes), as shares of the spans: where it dips to the other sign between probes."""
    count, size = len(spans), _PROBE_SIZES[len(spans)]
    values = _values(level, spans, list(np.ix_(*[np.linspace(0, 1, size)] * count)))
    least, most = (
        f(values, 3, mode="nearest")
        for f in (scipy.ndimage.minimum_filter, scipy.ndimage.maximum_filter)
    )
    nearest = np.where(values > 0, least, most)
    dips = np.argwhere(
        (values == nearest) & (np.abs(values) < 2 * (most - least)) & ((least > 0) | (most <= 0))
    )
    offsets, found = np.indices((7,) * count).reshape(count, -1).T / 3 - 1, []
    for dip in dips[:: 1 + len(dips) // _MOST_DIPS]:
        sign, place = (1 if values[tuple(dip)] > 0 else -1), dip / (size - 1)
        for zoom in range(22):
            tried = np.clip(place + offsets / (size - 1) / 3**zoom, 0, 1)
            heights = sign * _values(level, spans, list(tried.T))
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

    def positive(phases: np.ndarray) -> np.ndarray:
        return np.asarray(_values(level, {axis: span}, [phases]) > 0)

    probe = np.union1d(np.linspace(0, 1, _PROBE_SIZES[1]), hidden_places(level, {axis: span}))
    crossed = np.flatnonzero(np.diff(positive(probe)))[:_MOST_ZEROS]
    low, high = probe[crossed], probe[crossed + 1]
    for _ in range(40):
        middle = (low + high) / 2
        same = positive(middle) == positive(low)
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    return list(high)
