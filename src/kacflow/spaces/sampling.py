"""Random points in a domain, on its walls and on its interfaces, with no mesh."""

from collections.abc import Mapping

import numpy as np
from sympy import Expr

from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import normal, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import condition_masks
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
    """Return (points,): whether each lies strictly inside, in space and in any time it has."""
    spans = ((span, places[name]) for name, span in domain.spans.items() if name in places)
    within = np.all([(s.low < values) & (values < s.high) for s, values in spans], axis=0)
    return np.asarray(within & domain.geometry.contains(stack_points(places, domain.axes)))


def sample_box(domain: Domain, count: int, rng: np.random.Generator) -> PointSet:
    return {name: rng.uniform(span.low, span.high, count) for name, span in domain.spans.items()}


def volume_fraction(domain: Domain) -> float:
    """The share of its box that the domain fills."""
    return domain.geometry.volume_fraction(domain.bounds)


def sample_interior(domain: Domain, count: int, rng: np.random.Generator) -> PointSet:
    places = sample_box(domain, int((1.1 * count + 100) / volume_fraction(domain)), rng)
    return select_points(places, np.flatnonzero(is_inside(domain, places))[:count])


def sample_boundary(domain: Domain, count: int, rng: np.random.Generator) -> PointSet:
    """Return about `count` random points on the boundary, with normals and any random times."""
    points, normals = domain.geometry.sample_boundary(count, rng)
    places = sample_box(domain, len(points), rng) | dict(zip(domain.axes, points.T, strict=True))
    return places | _by_normal_name(domain, normals)


def _by_normal_name(domain: Domain, normals: np.ndarray) -> PointSet:
    return {normal(axis).name: along for axis, along in zip(domain.axes, normals.T, strict=True)}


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
    normals = domain.geometry.normals_at(stack_points(places, domain.axes))
    return places | _by_normal_name(domain, normals)
