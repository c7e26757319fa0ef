"""Random points in a domain, on its walls and on its interfaces, with no mesh."""

from collections.abc import Mapping

import numpy as np
import shapely
from sympy import Expr

from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import normal, symbol
from kacflow.problem.problem import Problem
from kacflow.problem.shapes import Curve
from kacflow.spaces.boundary import condition_masks, has_symmetry_axis, is_boundary_curve
from kacflow.spaces.evaluate import Evaluator

PointSet = dict[str, np.ndarray]  # coordinates by name, and on a surface its normal

_INTERFACE_OFFSET = (
    1e-10  # of a span: how far to either side of an interface its two values are taken
)


def count_points(places: PointSet) -> int:
    return len(next(iter(places.values())))


def select_points(places: PointSet, rows: np.ndarray | slice) -> PointSet:
    return {name: values[rows] for name, values in places.items()}


def concat_points(*parts: PointSet) -> PointSet:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def is_inside(domain: Domain, places: PointSet) -> np.ndarray:
    within = np.all(
        [
            (s.low < places[n]) & (places[n] < s.high)
            for n, s in domain.spans.items()
            if n in places
        ],
        axis=0,
    )
    if domain.region is None:
        return np.asarray(within)
    return np.asarray(within & shapely.contains_xy(domain.region.area, places["x"], places["y"]))


def sample_box(domain: Domain, count: int, rng: np.random.Generator) -> PointSet:
    return {name: rng.uniform(span.low, span.high, count) for name, span in domain.spans.items()}


def volume_fraction(domain: Domain) -> float:
    """The share of its box that the domain fills."""
    return domain.region.area.area / float(np.prod(domain.lengths)) if domain.region else 1.0


def sample_interior(domain: Domain, count: int, rng: np.random.Generator) -> PointSet:
    places = sample_box(domain, int((1.1 * count + 100) / volume_fraction(domain)), rng)
    return select_points(places, np.flatnonzero(is_inside(domain, places))[:count])


def sample_boundary(domain: Domain, count: int, rng: np.random.Generator) -> PointSet:
    """About so many, with a fair share on every side and edge however short it is."""
    if domain.region is None:
        sides = [
            (axis, sign) for axis in domain.axes if axis not in domain.periodic for sign in (-1, 1)
        ]
        sides = [side for side in sides if side != ("x", -1) or not has_symmetry_axis(domain)]
        return concat_points(
            *(
                project_to_side(domain, *side, sample_box(domain, count // len(sides), rng))
                for side in sides
            )
        )
    walls = [curve for curve in domain.region.curves if is_boundary_curve(curve, domain)]
    lengths = np.array([curve.line.length for curve in walls])
    counts = 2 + count * (lengths / lengths.sum() + 1 / len(walls)) / 2
    parts = [
        _points_on_curve(domain, c, rng.random(int(n))) for c, n in zip(walls, counts, strict=True)
    ]
    places = concat_points(*parts)
    return sample_box(domain, count_points(places), rng) | places


def project_to_side(domain: Domain, axis: str, sign: int, places: PointSet) -> PointSet:
    span, count = domain.intervals[axis], count_points(places)
    normals = {normal(a).name: np.full(count, float(sign * (a == axis))) for a in domain.axes}
    return places | normals | {axis: np.full(count, span.high if sign > 0 else span.low)}


def _points_on_curve(domain: Domain, curve: Curve, shares: np.ndarray) -> PointSet:
    assert domain.region is not None
    points = shapely.get_coordinates(
        shapely.line_interpolate_point(curve.line, shares, normalized=True)
    )
    if curve.centre is None:
        along = curve.points[-1] - curve.points[0]
        normals = np.tile(np.array([along[1], -along[0]]) / np.linalg.norm(along), (len(points), 1))
    else:
        normals = (points - curve.centre) / np.linalg.norm(points - curve.centre, axis=1)[:, None]
    inward = shapely.contains_xy(domain.region.area, points + 1e-7 * max(domain.lengths) * normals)
    if curve.centre is not None:
        points = curve.centre + np.linalg.norm(curve.points - curve.centre, axis=1).max() * normals
    normals *= -1 if inward.mean() > 0.5 else 1
    return dict(
        zip(("x", "y", normal("x").name, normal("y").name), (*points.T, *normals.T), strict=True)
    )


def stack_points(places: PointSet, axes: tuple[str, ...]) -> np.ndarray:
    return np.stack([places[axis] for axis in axes], axis=1)


def split_by_condition(problem: Problem, places: PointSet) -> dict[str, PointSet]:
    """Points on the walls, under each key of `[boundary]` that has any."""
    named = condition_masks(problem, stack_points(places, problem.domain.axes))[1]
    return {name: select_points(places, mask) for name, mask in named.items() if mask.any()}


def sample_level_set(domain: Domain, level: Expr, count: int, rng: np.random.Generator) -> PointSet:
    """Up to so many points inside where the level is zero, with its unit gradient as the normal."""

    def positive(places: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.asarray(Evaluator(places)(level) > 0)

    pool = sample_box(domain, 50 * count, rng)
    sides = [np.flatnonzero(positive(pool) == side) for side in (False, True)]
    low, high = (
        select_points(pool, rng.choice(side, count * all(map(len, sides)))) for side in sides
    )
    for _ in range(55):
        middle = {name: (low[name] + high[name]) / 2 for name in low}
        above = positive(middle)
        low = {name: np.where(above, low[name], middle[name]) for name in low}
        high = {name: np.where(above, middle[name], high[name]) for name in low}
    fresh = sample_box(domain, count_points(high), rng)
    places = {name: high[name] if level.has(symbol(name)) else fresh[name] for name in high}
    evaluate = Evaluator(places)
    slopes = {name: evaluate(level.diff(symbol(name))) + 0 * places[name] for name in places}
    size = np.linalg.norm(list(slopes.values()), axis=0)
    places |= {normal(name).name: slope / (size + 1e-300) for name, slope in slopes.items()}
    sides_inside = [is_inside(domain, side) for side in offset_both_sides(domain, places, 1e3)]
    return select_points(places, np.all(sides_inside, axis=0) & (size > 0))


def offset_both_sides(domain: Domain, places: PointSet, further: float = 1.0) -> list[PointSet]:
    steps = {
        n: further
        * _INTERFACE_OFFSET
        * max(s.length, 1e-4 * abs(s.low))
        * np.sign(places[normal(n).name])
        for n, s in domain.spans.items()
    }
    return [places | {n: places[n] + sign * step for n, step in steps.items()} for sign in (1, -1)]


def with_normals(domain: Domain, places: PointSet) -> PointSet:
    """With the normal of the wall that each point is on, or NaN where it is on none."""
    normals = np.full((count_points(places), len(domain.axes)), np.nan)
    if domain.region is None:
        for index, (axis, span) in enumerate(domain.intervals.items()):
            for sign, end in ((-1, span.low), (1, span.high)) * (axis not in domain.periodic):
                normals[np.abs(places[axis] - end) <= 1e-4 * span.length] = (
                    sign * np.eye(len(domain.axes))[index]
                )
    else:
        points = shapely.points(stack_points(places, domain.axes))
        for curve in domain.region.curves:
            if (near := shapely.dwithin(curve.line, points, 1e-4 * max(domain.lengths))).any():
                shares = shapely.line_locate_point(curve.line, points[near], normalized=True)
                found = _points_on_curve(
                    domain, curve, np.append(shares, np.linspace(0.1, 0.9, 2 * len(shares) + 1))
                )
                normals[near] = stack_points(found, tuple(normal(a).name for a in "xy"))[
                    : len(shares)
                ]
    return places | {normal(axis).name: normals[:, i] for i, axis in enumerate(domain.axes)}
