"""The Pareto front of two objectives.

Each point minimises the larger of its two distances from a point on the line between the ends.
Unlike a weighted sum, that reaches where the front is not convex.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kacflow.defaults import optimize as defaults
from kacflow.studies.optimize.landscape import Correction, Landscape
from kacflow.studies.optimize.search import Aim, Optimum, Search, best_of
from kacflow.studies.optimize.verification import Check, Verifier

_EFFORT = defaults.WORTHWHILE_GAIN_ON_FRONT, defaults.ROUGH_SECONDS


class FrontPoint(NamedTuple):
    """A vector on the front, and its solve if it was verified."""

    vector: np.ndarray
    check: Check | None


def trace_front(
    landscape: Landscape, first_end: np.ndarray, known: Correction
) -> tuple[list[FrontPoint], int]:
    """Return the front from the first objective's best to the second's, and its compromise's index.

    Its ends and the compromise are verified. `first_end` is the first objective's optimum, on the
    surrogate as `known` corrects it.
    """
    first, second = (Search(landscape, Aim.of(landscape, index), known) for index in (0, 1))
    second_end = _optimum(second, [*second.starts(), first_end]).vector
    ends = [_end(first, second, first_end), _end(second, first, second_end)]
    corners = np.array([landscape.excesses(end, known) for end in ends])
    lengths = np.abs(corners[1] - corners[0])[:2]
    if lengths.min() < defaults.FRONT_RESOLUTION:  # one design is as good as any in both
        index = int(lengths.argmax())
        return [_verified(landscape, Aim.of(landscape, index), ends[index])], 0
    weights = np.zeros(len(landscape.goals))
    weights[:2] = 1 / lengths
    origins = np.linspace(corners[0], corners[1], defaults.FRONT_POINTS)
    aims = [replace(first.aim, weights=weights, origins=origin) for origin in origins]
    vectors = [ends[0]]
    for search in (replace(first, aim=aim) for aim in aims[1:-1]):
        others = search.starts()[1 : defaults.STARTS_ON_FRONT] if landscape.is_small else ()
        vectors.append(_optimum(search, [vectors[-1], *others]).vector)
    vectors.append(ends[1])
    places = np.array([landscape.excesses(each, known)[:2] for each in vectors])
    places = (places - corners[:, :2].min(axis=0)) / lengths
    kept = _undominated(places)
    middle = min(kept, key=lambda index: places[index].max())
    points = [
        _verified(landscape, aims[index], vectors[index])
        if index in (kept[0], middle, kept[-1])
        else FrontPoint(vectors[index], None)
        for index in kept
    ]
    return points, kept.index(middle)


def _optimum(search: Search, starts: list[np.ndarray]) -> Optimum:
    verifier, margins = Verifier(search.landscape, search.aim), np.zeros(len(search.aim.caps))
    return best_of(verifier.search(search.correction, starts, margins))


def _end(own: Search, other: Search, optimum: np.ndarray) -> np.ndarray:
    """Return the best in the other objective, of the designs that are the best in its own."""
    cap = own.assess(optimum).merit + defaults.END_ALLOWANCE
    aim = replace(other.aim, caps=np.where(own.aim.weights, cap, other.aim.caps))
    moved = _optimum(replace(other, aim=aim), [optimum])
    # A smaller gain comes from the allowance alone, and would only blur a corner of the ranges.
    is_better = moved.merit < other.assess(optimum).merit - defaults.END_GAIN
    return moved.vector if moved.is_feasible and is_better else optimum


def _undominated(places: np.ndarray) -> list[int]:
    """Return the indices of the points (points, 2) that no other beats or repeats, in order."""
    kept: list[int] = []
    for index in np.lexsort(places.T[::-1]).tolist():
        if kept and places[index, 1] > places[kept[-1], 1] - defaults.FRONT_RESOLUTION:
            continue
        if kept and places[index, 0] < places[kept[-1], 0] + defaults.TIE:
            kept.pop()
        kept.append(index)
    return kept


def _verified(landscape: Landscape, aim: Aim, vector: np.ndarray) -> FrontPoint:
    check = Verifier(landscape, aim, *_EFFORT).corrected(vector)
    return FrontPoint(check.vector, check)
