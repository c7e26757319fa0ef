"""Random points in a domain, on its boundary and on its interfaces, with no mesh."""

from collections.abc import Mapping

import numpy as np
from sympy import Expr

from kacflow.geometry.mesh import Mesh
from kacflow.problem.domain import Domain
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import normal, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import condition_masks

# Vectors (points,) by name: the coordinates, and on a surface the components of its normal.
PointSet = dict[str, np.ndarray]

# How far to either side of an interface its two values are taken, as a fraction of a span.
_INTERFACE_OFFSET = 1e-10
_CHUNK_POINTS = 2**14


def count_points(points: PointSet) -> int:
    """Return the number of points."""
    return len(next(iter(points.values())))


def select_points(points: PointSet, rows: np.ndarray | slice) -> PointSet:
    """Return the points at these indices, or under this mask."""
    return {name: values[rows] for name, values in points.items()}


def concat_points(*parts: PointSet) -> PointSet:
    """Join sets of points that have the same names."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def is_inside(domain: Domain, points: PointSet) -> np.ndarray:
    """Return (points,): whether each lies strictly inside, in space and in any time it has."""
    spans = ((span, points[name]) for name, span in domain.spans.items() if name in points)
    within = np.all([(s.low < values) & (values < s.high) for s, values in spans], axis=0)
    return np.asarray(within & domain.geometry.contains(stack_points(points, domain.axes)))


def sample_box(domain: Domain, count: int, rng: np.random.Generator) -> PointSet:
    """Return uniform random points in the domain's bounding box, and in any span of time."""
    return {name: rng.uniform(span.low, span.high, count) for name, span in domain.spans.items()}


def volume_fraction(domain: Domain) -> float:
    """Return the fraction of its bounding box that the domain fills."""
    return domain.geometry.volume_fraction(domain.bounds)


def sample_interior(domain: Domain, count: int, rng: np.random.Generator) -> PointSet:
    """Return up to `count` uniform random points inside the domain."""
    if domain.part:  # it may fill little of its box, and finding a point in it is slow
        in_cells = _sample_cells(domain.part.mesh, count, rng)
        return sample_box(domain, count, rng) | dict(zip(domain.axes, in_cells.T, strict=True))
    points = sample_box(domain, int((1.1 * count + 100) / volume_fraction(domain)), rng)
    return select_points(points, np.flatnonzero(is_inside(domain, points))[:count])


def _sample_cells(mesh: Mesh, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (count, axes): random points, which are uniform but for the warp of a curved cell."""
    cells = rng.choice(len(mesh.cells), count, p=mesh.measures / mesh.measures.sum())
    local = rng.random((count, mesh.element.dimension))
    if mesh.element.is_simplex:  # the gaps between sorted numbers are uniform on the simplex
        local = np.diff(np.sort(local), prepend=0)
    chunks = [slice(first, first + _CHUNK_POINTS) for first in range(0, count, _CHUNK_POINTS)]
    return np.concatenate([mesh.map_each(local[chunk], cells[chunk])[0] for chunk in chunks])


def sample_boundary(domain: Domain, count: int, rng: np.random.Generator) -> PointSet:
    """Return about `count` random points on the boundary, with normals and any random times."""
    bounds = np.array(list(domain.ranges.values()))
    rows, normals = domain.geometry.sample_boundary(bounds, count, rng)
    return dict(zip(domain.coordinates, rows.T, strict=True)) | _by_normal_name(domain, normals)


def _by_normal_name(domain: Domain, normals: np.ndarray) -> PointSet:
    return {normal(axis).name: along for axis, along in zip(domain.axes, normals.T, strict=True)}


def stack_points(points: PointSet, axes: tuple[str, ...]) -> np.ndarray:
    """Return the coordinates along these axes as rows, (points, axes)."""
    return np.stack([points[axis] for axis in axes], axis=1)


def split_by_condition(problem: Problem, points: PointSet) -> dict[str, PointSet]:
    """Group points on the boundary by the key of `[boundary]` that they lie under."""
    rows = stack_points(points, problem.domain.axes)
    # With the usual tolerance, a point beside an edge would bring its normal to the other face.
    found, named = condition_masks(problem, rows, tightening=1e3)
    if not found.all():
        for name, mask in condition_masks(problem, rows[~found])[1].items():
            named[name] = named[name].copy()
            named[name][~found] = mask
    return {name: select_points(points, mask) for name, mask in named.items() if mask.any()}


def sample_level_set(domain: Domain, level: Expr, count: int, rng: np.random.Generator) -> PointSet:
    """Return up to `count` interior points on the level's zeros, with its unit gradient as normal.

    Each is found by bisection between two random points of opposite sign, so they are not uniform.
    """

    def positive(points: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.asarray(Evaluator(points)(level) > 0)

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
    points = {name: high[name] if level.has(symbol(name)) else fresh[name] for name in high}
    evaluate = Evaluator(points)
    gradient = {name: evaluate(level.diff(symbol(name))) + 0 * points[name] for name in points}
    size = np.linalg.norm(list(gradient.values()), axis=0)
    points |= {normal(name).name: along / (size + 1e-300) for name, along in gradient.items()}
    sides_inside = [is_inside(domain, side) for side in offset_both_sides(domain, points, 1e3)]
    return select_points(points, np.all(sides_inside, axis=0) & (size > 0))


def offset_both_sides(domain: Domain, points: PointSet, factor: float = 1.0) -> list[PointSet]:
    """Return points on an interface, moved just to the side of its normal and just to the other.

    `factor` multiplies the distance.
    """
    steps = {}
    for name, span in domain.spans.items():
        # Far from the origin, a smaller step would be lost in rounding.
        scale = max(span.length, 1e-4 * abs(span.low))
        steps[name] = factor * _INTERFACE_OFFSET * scale * np.sign(points[normal(name).name])
    return [points | {n: points[n] + sign * step for n, step in steps.items()} for sign in (1, -1)]


def with_normals(domain: Domain, points: PointSet) -> PointSet:
    """Return the points with the boundary's outward normal, which is NaN for those not on it."""
    normals = domain.geometry.normals_at(stack_points(points, domain.axes))
    return points | _by_normal_name(domain, normals)
