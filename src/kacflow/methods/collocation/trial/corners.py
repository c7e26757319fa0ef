"""Closed forms with the singularities that solutions have at corners and around holes."""

import math
from collections.abc import Iterator

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.geometry.construction import box_region
from kacflow.geometry.plane import PlaneRegion
from kacflow.problem.forms.conditions import DirichletBC, boundary_conditions
from kacflow.problem.forms.strong import pressure_fields
from kacflow.problem.language.symbolic import ONE, names_in, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import condition_masks
from kacflow.spaces.choice import discretise
from kacflow.spaces.evaluate import Evaluator

X, Y = symbol("x"), symbol("y")
_MAX_CORNERS, _MAX_HOLES = 10, 10
_UNIT_CIRCLE = np.exp(2j * np.pi * (np.arange(720) + 0.5) / 720)


def corner_features(problem: Problem) -> list[Expr]:
    domain = problem.domain
    if domain.axes != ("x", "y") or not domain.has_boundary:
        return []
    region = domain.region or box_region(domain.bounds)
    size, found = max(domain.lengths), _singular_corners(problem, 0)
    features = [
        part
        for power, *place in sorted(found, key=lambda f: f[0])[:_MAX_CORNERS]
        for part in _wedge_functions(region, power, *place)
    ]
    circles = {
        curve.centre: math.dist(curve.centre, curve.points[0])
        for curve in region.curves
        if curve.centre
    }
    holes = [
        (c, r) for c, r in circles.items() if not region.intersects(np.array(c)) and r < size / 3
    ]
    return features + [
        sympy.log(((X - x) ** 2 + (Y - y) ** 2) / r**2) / 4 for (x, y), r in holes[:_MAX_HOLES]
    ]


def velocity_jump_features(problem: Problem) -> tuple[list[Expr], Expr]:
    """Where a held velocity jumps, as under a sliding lid, the pressure goes as 1/distance.

    Returns the angles around such corners, and a factor for the pressure that grows so.
    """
    domain = problem.domain
    if domain.axes != ("x", "y") or not domain.has_boundary or not pressure_fields(problem):
        return [], ONE
    region, size = domain.region or box_region(domain.bounds), max(domain.lengths)
    jumps = {
        corner: inward
        for field in range(len(problem.fields))
        for power, corner, inward in _singular_corners(problem, field)[:_MAX_CORNERS]
        if power == 0
    }
    angles = [angle for place in jumps.items() for angle in _wedge_functions(region, 0.0, *place)]
    poles = [corner - 1e-9 * size * inward for corner, inward in jumps.items()]
    squares = [(X - float(pole.real)) ** 2 + (Y - float(pole.imag)) ** 2 for pole in poles]
    return angles, sympy.Add(ONE, *(size / 4 / sympy.sqrt(square) for square in squares))


def _singular_corners(problem: Problem, field: int) -> list[tuple[float, complex, complex]]:
    """For each: the power of the distance in this field, its place, and a way into the domain."""
    domain, found = problem.domain, []
    region = domain.region or box_region(domain.bounds)
    for corner in _junctions(problem):
        ring = corner + 2e-4 * max(domain.lengths) * _UNIT_CIRCLE
        within = region.contains(np.c_[ring.real, ring.imag])
        edges, angle = ring[within != np.roll(within, 1)], 2 * np.pi * within.mean()
        if (
            len(edges) == 2
            and (power := _singular_exponent(problem, field, region, edges, angle)) < 0.9
        ):
            found.append((power, corner, _UNIT_CIRCLE[within].mean()))
    return found


def _junctions(problem: Problem) -> list[complex]:
    """Where curves meet, or a part of the boundary ends."""
    curves = discretise(problem).boundary_curves()
    return list(np.unique([complex(*curve.points[end]) for curve in curves for end in (0, -1)]))


def _singular_exponent(
    problem: Problem, field: int, region: PlaneRegion, edges: np.ndarray, angle: float
) -> float:
    """Of the distance, in the leading term at a corner. It is 0 where a held value jumps."""
    points = region.project_to_edge(np.c_[edges.real, edges.imag])
    named = condition_masks(problem, points)[1]
    keys = [next((name for name, mask in named.items() if mask[side]), None) for side in (0, 1)]
    if None in keys:
        return math.inf
    try:
        sides = [boundary_conditions(problem)[str(key)][field] for key in keys]
    except InputError:  # conditions of another kind than those of a diffusing field
        return math.pi / angle
    held = [side.value for side in sides if isinstance(side, DirichletBC)]
    if len(held) == 2 and all(names_in(value) <= set(problem.domain.coordinates) for value in held):
        times = np.linspace(problem.domain.time.low, problem.domain.time.high, 7)
        middle = dict(zip("xy", points.mean(axis=0), strict=True)) | {"t": times}
        first, second = (Evaluator(middle)(value) for value in held)
        across = {
            a: np.linspace(s.low, s.high, 50)[:, None] for a, s in problem.domain.intervals.items()
        }
        varies = np.ptp(
            np.concatenate(
                [np.nan_to_num(np.ravel(Evaluator(middle | across)(value))) for value in held]
            )
        )
        if np.max(np.abs(first - second)) > 0.02 * varies > 0:
            return 0.0
    return math.pi / angle / (2 if len(held) == 1 else 1)


def _wedge_functions(
    region: PlaneRegion, power: float, corner: complex, inward: complex
) -> Iterator[Expr]:
    """Harmonic functions of w = (z - corner)/(z - pole), whose cut lies outside the domain."""
    outward, size = -inward / abs(inward), np.ptp(region.bounds, axis=1).max()
    ray = corner + outward * size * np.geomspace(1e-3, 2, 200)
    blocked = region.intersects(np.c_[ray.real, ray.imag])
    pole = (corner + ray[blocked.argmax() if blocked.any() else -1]) / 2
    corner += 1e-9 * size * outward  # so that no point of the domain is singular
    (a, b), (c, d) = ((X - float(z.real), Y - float(z.imag)) for z in (corner, pole))
    angle = sympy.atan2(b * c - a * d, a * c + b * d)
    if power == 0:
        yield angle
        return
    radius = ((a**2 + b**2) / (c**2 + d**2)) ** (power / 2)
    yield radius * sympy.cos(power * angle)
    yield radius * sympy.sin(power * angle)
