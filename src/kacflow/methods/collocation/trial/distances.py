"""Closed forms that are positive inside a domain, and vanish on chosen walls.

An edge is trimmed to its ends, and edges are joined, by Rvachev's R-functions.
"""

import math
from collections.abc import Collection, Iterator

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.geometry.plane import Curve
from kacflow.problem.language.symbolic import ONE, normal, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import condition_masks
from kacflow.spaces.choice import discretise
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.sampling import PointSet, sample_interior

X, Y = symbol("x"), symbol("y")
_MAX_CURVES = 64
_OUTWARD_OFFSET = (
    1e-13  # each zero lies this far out, so that a slope on the wall is the one from inside
)


def approximate_distance(
    problem: Problem, walls: dict[str, PointSet], keys: Collection[str]
) -> Expr:
    """On the walls under these keys of `[boundary]`, and on no others. It is at most about 1."""
    domain = problem.domain
    inside = sample_interior(problem.domain, 4000, np.random.default_rng(0))
    if domain.region is None and not domain.parts:
        whole = sympy.Mul(*_side_distances(problem, [walls[key] for key in keys]))
    else:
        others = [places for key, places in walls.items() if key not in keys]
        whole = _distance_to_curves(
            _boundary_curves(problem, keys), max(domain.lengths), [inside, *others]
        )
    return whole / float(np.max(Evaluator(inside)(whole)))


def _side_distances(problem: Problem, walls: list[PointSet]) -> Iterator[Expr]:
    for axis, span in problem.domain.intervals.items():
        for sign, end in ((-1, span.low), (1, span.high)):
            if any((places[normal(axis).name] == sign).any() for places in walls):
                yield sign * (end - symbol(axis)) / span.length + _OUTWARD_OFFSET


def _boundary_curves(problem: Problem, keys: Collection[str]) -> list[Curve]:
    domain = problem.domain
    if domain.axes != ("x", "y"):
        raise InputError("Named parts of a boundary can be built in only in a plane.")
    curves = discretise(problem).boundary_curves()
    middles = np.array([curve.midpoint for curve in curves])
    named = condition_masks(problem, middles)[1]
    chosen = [curve for i, curve in enumerate(curves) if any(named[key][i] for key in keys)]
    bent = any(
        not c.centre and c.length > (1 + 1e-9) * math.dist(*c.points[[0, -1]]) for c in chosen
    )
    if bent or len(chosen) > _MAX_CURVES:
        raise InputError(
            f"Values can be built in only on circles and on up to {_MAX_CURVES} straight edges."
        )
    return chosen


def _distance_to_curves(curves: list[Curve], size: float, elsewhere: list[PointSet]) -> Expr:
    """A line or circle that the domain lies to one side of needs no trimming, and stays smooth."""
    smooth, trimmed = dict[Expr, Expr](), []
    for curve in curves:
        level, within = (part / size for part in _level_set_and_trim(curve))
        values = [Evaluator(places)(level) for places in elsewhere]
        sign, clear = np.sign(np.mean(values[0])), np.concatenate(values)
        if np.all(sign * clear > 1e-9):
            smooth[level] = sympy.tanh(
                (float(sign) * level + _OUTWARD_OFFSET) / np.abs(clear).max()
            )
        else:
            level = _orient_inward(level, curve, elsewhere[0])
            beyond = (sympy.sqrt(within**2 + level**4) - within) / 2
            trimmed.append(sympy.sqrt(level**2 + beyond**2))
    joined = 1 / sympy.Add(*(1 / part for part in trimmed)) if trimmed else ONE
    return sympy.Mul(*smooth.values()) * joined


def _level_set_and_trim(curve: Curve) -> tuple[Expr, Expr]:
    """A distance from the whole line or circle; and one that is positive along the curve alone."""
    (a, b), (c, d) = curve.points[[0, -1]].tolist()
    length = math.hypot(c - a, d - b)
    chord = ((X - a) * (d - b) - (Y - b) * (c - a)) / (length or 1)
    if curve.centre is None:
        return chord, (length**2 / 4 - (X - (a + c) / 2) ** 2 - (Y - (b + d) / 2) ** 2) / length
    radius = float(np.linalg.norm(curve.points - curve.centre, axis=1).max())
    squared = (X - curve.centre[0]) ** 2 + (Y - curve.centre[1]) ** 2
    side = np.sign(Evaluator(dict(zip("xy", curve.points.mean(axis=0), strict=True)))(chord))
    return (squared - radius**2) / (2 * radius), float(side) * chord if length else radius * ONE


def _orient_inward(level: Expr, curve: Curve, inside: PointSet) -> Expr:
    middle = curve.midpoint
    nearest = np.hypot(inside["x"] - middle[0], inside["y"] - middle[1]).argmin()
    return float(np.sign(Evaluator(inside)(level)[nearest])) * level + _OUTWARD_OFFSET
