"""Random points in a domain, on its walls and on its interfaces, with no mesh."""

from collections.abc import Mapping

import numpy as np
import shapely
from sympy import Expr

from kacflow.problem.domain import Domain
from kacflow.problem.problem import Problem
from kacflow.problem.shapes import Curve
from kacflow.problem.symbolic import normal, symbol
from kacflow.space.evaluate import Evaluator
from kacflow.space.walls import conditions_at, has_axis, is_wall

Places = dict[str, np.ndarray]  # coordinates by name, and on a surface its normal

_BESIDE = 1e-10  # of a span: how far to either side of an interface its two values are taken


def count_of(places: Places) -> int:
    return len(next(iter(places.values())))


def chosen(places: Places, rows: np.ndarray | slice) -> Places:
    return {name: values[rows] for name, values in places.items()}


def joined(*parts: Places) -> Places:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def is_inside(domain: Domain, places: Places) -> np.ndarray:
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


def in_box(domain: Domain, count: int, rng: np.random.Generator) -> Places:
    return {name: rng.uniform(span.low, span.high, count) for name, span in domain.spans.items()}


def filling(domain: Domain) -> float:
    """The share of its box that the domain fills."""
    return domain.region.area.area / float(np.prod(domain.lengths)) if domain.region else 1.0


def in_domain(domain: Domain, count: int, rng: np.random.Generator) -> Places:
    places = in_box(domain, int((1.1 * count + 100) / filling(domain)), rng)
    return chosen(places, np.flatnonzero(is_inside(domain, places))[:count])


def on_walls(domain: Domain, count: int, rng: np.random.Generator) -> Places:
    """About so many, with a fair share on every side and edge however short it is."""
    if domain.region is None:
        sides = [
            (axis, sign) for axis in domain.axes if axis not in domain.periodic for sign in (-1, 1)
        ]
        sides = [side for side in sides if side != ("x", -1) or not has_axis(domain)]
        return joined(
            *(on_side(domain, *side, in_box(domain, count // len(sides), rng)) for side in sides)
        )
    walls = [curve for curve in domain.region.curves if is_wall(curve, domain)]
    lengths = np.array([curve.line.length for curve in walls])
    counts = 2 + count * (lengths / lengths.sum() + 1 / len(walls)) / 2
    parts = [_on_curve(domain, c, rng.random(int(n))) for c, n in zip(walls, counts, strict=True)]
    places = joined(*parts)
    return in_box(domain, count_of(places), rng) | places


def on_side(domain: Domain, axis: str, sign: int, places: Places) -> Places:
    span, count = domain.space[axis], count_of(places)
    normals = {normal(a).name: np.full(count, float(sign * (a == axis))) for a in domain.axes}
    return places | normals | {axis: np.full(count, span.high if sign > 0 else span.low)}


def _on_curve(domain: Domain, curve: Curve, shares: np.ndarray) -> Places:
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


def listed(places: Places, axes: tuple[str, ...]) -> np.ndarray:
    return np.stack([places[axis] for axis in axes], axis=1)


def by_condition(problem: Problem, places: Places) -> dict[str, Places]:
    """Points on the walls, under each key of `[boundary]` that has any."""
    named = conditions_at(problem, listed(places, problem.domain.axes))[1]
    return {name: chosen(places, mask) for name, mask in named.items() if mask.any()}


def on_level(domain: Domain, level: Expr, count: int, rng: np.random.Generator) -> Places:
    """Up to so many points inside where the level is zero, with its unit gradient as the normal."""

    def positive(places: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.asarray(Evaluator(places)(level) > 0)

    pool = in_box(domain, 50 * count, rng)
    sides = [np.flatnonzero(positive(pool) == side) for side in (False, True)]
    low, high = (chosen(pool, rng.choice(side, count * all(map(len, sides)))) for side in sides)
    for _ in range(55):
        middle = {name: (low[name] + high[name]) / 2 for name in low}
        above = positive(middle)
        low = {name: np.where(above, low[name], middle[name]) for name in low}
        high = {name: np.where(above, middle[name], high[name]) for name in low}
    fresh = in_box(domain, count_of(high), rng)
    places = {name: high[name] if level.has(symbol(name)) else fresh[name] for name in high}
    evaluate = Evaluator(places)
    slopes = {name: evaluate(level.diff(symbol(name))) + 0 * places[name] for name in places}
    size = np.linalg.norm(list(slopes.values()), axis=0)
    places |= {normal(name).name: slope / (size + 1e-300) for name, slope in slopes.items()}
    sides_inside = [is_inside(domain, side) for side in either_side(domain, places, 1e3)]
    return chosen(places, np.all(sides_inside, axis=0) & (size > 0))


def either_side(domain: Domain, places: Places, further: float = 1.0) -> list[Places]:
    steps = {
        n: further * _BESIDE * max(s.length, 1e-4 * abs(s.low)) * np.sign(places[normal(n).name])
        for n, s in domain.spans.items()
    }
    return [places | {n: places[n] + sign * step for n, step in steps.items()} for sign in (1, -1)]


def with_normals(domain: Domain, places: Places) -> Places:
    """With the normal of the wall that each point is on, or NaN where it is on none."""
    normals = np.full((count_of(places), len(domain.axes)), np.nan)
    if domain.region is None:
        for index, (axis, span) in enumerate(domain.space.items()):
            for sign, end in ((-1, span.low), (1, span.high)) * (axis not in domain.periodic):
                normals[np.abs(places[axis] - end) <= 1e-4 * span.length] = (
                    sign * np.eye(len(domain.axes))[index]
                )
    else:
        points = shapely.points(listed(places, domain.axes))
        for curve in domain.region.curves:
            if (near := shapely.dwithin(curve.line, points, 1e-4 * max(domain.lengths))).any():
                shares = shapely.line_locate_point(curve.line, points[near], normalized=True)
                found = _on_curve(
                    domain, curve, np.append(shares, np.linspace(0.1, 0.9, 2 * len(shares) + 1))
                )
                normals[near] = listed(found, tuple(normal(a).name for a in "xy"))[: len(shares)]
    return places | {normal(axis).name: normals[:, i] for i, axis in enumerate(domain.axes)}
