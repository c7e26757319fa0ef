"""Finding points that stay in place in a mesh that moves, and evaluating there.

The cells that can ever hold each point are listed once for the family. What is left is arithmetic
of a fixed size, which JAX can trace and differentiate.
"""

from collections.abc import Mapping
from functools import lru_cache, reduce
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sympy import Expr

from kacflow.defaults import moving as defaults
from kacflow.geometry.base import NEAR_BOUNDARY_RTOL
from kacflow.geometry.mesh import Mesh
from kacflow.numerics.box_tree import BoxTree
from kacflow.numerics.cofactors import cofactors
from kacflow.numerics.jax_sparse import constant
from kacflow.numerics.lagrange_basis import barycentric, tabulate
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.problem import Problem
from kacflow.problem.regions import InRegion
from kacflow.spaces.distributions import sample_scalars
from kacflow.spaces.elements import FiniteElements
from kacflow.spaces.moving.evaluator import MovedEvaluator
from kacflow.spaces.points import Points


class Located(NamedTuple):
    """P points in each of N shapes."""

    cells: Any  # (N, P)
    local: Any  # (N, P, dimension): the reference coordinates
    inverse_jacobians: Any  # (N, P, axes, dimension): the derivatives of those by position
    inside: Any  # (N, P): whether each is in the shape, or nearly on its boundary


@lru_cache(maxsize=8)
def extreme_shapes(problem: Problem) -> dict[str, np.ndarray]:
    """Return values (S,) of the shape's inputs: corners of their ranges, and then some draws."""
    assert problem.deformation
    names, rng = problem.deformation.names, np.random.default_rng(0)
    declared = (problem.random[name].family for name in names)
    families = [each for each in declared if isinstance(each, Uniform | Normal)]
    if 2 ** len(names) <= defaults.SWEPT_CORNERS:
        is_high = np.array(list(product((0, 1), repeat=len(names)))).T
    else:
        is_high = rng.integers(2, size=(len(names), defaults.SWEPT_CORNERS))
    return {
        name: np.append(
            np.take(family.bounds, row), sample_scalars(family, defaults.SWEPT_DRAWS, rng)
        )
        for name, family, row in zip(names, families, is_high, strict=True)
    }


@lru_cache(maxsize=4)
def _swept_boxes(problem: Problem, mesh: Mesh) -> BoxTree:
    """Return the boxes within which each cell stays, over the family."""
    assert problem.deformation
    low, high = (np.full(mesh.cell_bounds[0].shape, end) for end in (np.inf, -np.inf))
    motions = problem.deformation.motions(mesh)
    for weights in problem.deformation.weights(extreme_shapes(problem), np).T:
        nodes = (mesh.points + np.tensordot(weights, motions, 1))[mesh.cells.T]
        first, last = nodes.min(axis=0), nodes.max(axis=0)
        margin = defaults.SWEPT_MARGIN * (last - first)
        low, high = np.minimum(low, first - margin), np.maximum(high, last + margin)
    return BoxTree(low, high)


class PointSearch:
    """Finds fixed points in any of a family's shapes. Outside the ranges, it may miss some."""

    def __init__(self, problem: Problem, mesh: Mesh, points: Points) -> None:
        assert problem.deformation
        self.mesh, self.targets = mesh, points.to_array()
        self._motions = problem.deformation.motions(mesh)
        self._tolerance = NEAR_BOUNDARY_RTOL * max(problem.domain.lengths)
        tree, self._chunks = _swept_boxes(problem, mesh), []
        for first in range(0, len(self.targets), defaults.SEARCHED_POINTS):
            targets = self.targets[first : first + defaults.SEARCHED_POINTS]
            rows, cells = tree.query(targets, self._tolerance)
            self._chunks.append((targets, _padded(rows, cells, len(targets))))

    def __call__(self, weights: Any, xp: Any) -> Located:
        """Locate the points in the N shapes whose motions have these `weights` (K, N)."""
        size = max(1, defaults.SEARCHED_POINTS // max(len(self.targets), len(self.mesh.cells)))
        size = size if xp is np else weights.shape[1]
        starts = range(0, weights.shape[1], size)
        parts = [self._locate(weights[:, first : first + size], xp) for first in starts]
        return Located(*(xp.concatenate(each) for each in zip(*parts, strict=True)))

    def _locate(self, weights: Any, xp: Any) -> Located:
        """Search the shapes' meshes as one, in which cell c of shape n is n·cells + c."""
        mesh, element, count = self.mesh, self.mesh.element, weights.shape[1]
        points = constant(mesh.points) + xp.tensordot(weights.T, constant(self._motions), 1)
        nodes = points[:, constant(mesh.cells)].reshape(-1, *mesh.cells.shape[1:], points.shape[-1])
        still = nodes if xp is np else jax.lax.stop_gradient(nodes)
        centres, inverses = _map(mesh, still, xp.asarray(constant(element.centre), still.dtype), xp)
        # Column by column, since gathering is most of the work.
        columns = [centres[:, a] for a in range(centres.shape[1])]
        offsets, found = len(mesh.cells) * np.arange(count)[:, None, None], []
        for targets, candidates in self._chunks:
            every = np.where(candidates < 0, -1, candidates + offsets).reshape(
                -1, len(candidates.T)
            )
            parts = self._search(still, columns, inverses, np.tile(targets, (count, 1)), every, xp)
            found.append([part.reshape(count, -1, *part.shape[1:]) for part in parts])
        cells, local, inside = (xp.concatenate(each, axis=1) for each in zip(*found, strict=True))
        # One more step of Newton's method gives the derivative, by the implicit function theorem.
        local, _ = _newton_step(mesh, nodes[cells], local, constant(self.targets), xp)
        local = xp.where(inside[..., None], local, constant(element.centre))
        inverses = _map(mesh, nodes[cells], local, xp)[1]
        return Located(cells % len(mesh.cells), local, inverses, inside)

    def _search(
        self,
        nodes: Any,
        centres: list[Any],
        inverses: Any,
        targets: np.ndarray,
        candidates: np.ndarray,
        xp: Any,
    ) -> tuple[Any, Any, Any]:
        """Rank the candidates by their linearisations, and try the best by Newton's method."""
        mesh, element = self.mesh, self.mesh.element
        gaps = [along[:, None] - c[candidates] for along, c in zip(targets.T, centres, strict=True)]
        moves = [
            sum(gap * inverses[:, a, d][candidates] for a, gap in enumerate(gaps))
            for d in range(element.dimension)
        ]
        local = xp.stack(moves, axis=-1) + constant(element.centre)
        depths = xp.where(candidates < 0, -np.inf, _least(barycentric(element, local, xp), xp))
        rows, count = np.arange(len(targets))[:, None], defaults.TRIED_CELLS[element.dimension]
        best = xp.argsort(-depths, axis=1)[:, :count]
        cells, local = xp.asarray(candidates)[rows, best], local[rows, best]
        if xp is not np:
            found = _deepest(mesh, nodes, inverses, targets, cells, local, xp)
        else:  # the first holds most points, and NumPy can try the others on the rest alone
            found = _deepest(mesh, nodes, inverses, targets, cells[:, :1], local[:, :1], np)
            rest = found[2] < 0
            again = _deepest(mesh, nodes, inverses, targets[rest], cells[rest], local[rest], np)
            for whole, part in zip(found, again, strict=True):
                whole[rest] = part
        cells, local, heights = found
        inside = heights >= -self._tolerance
        return cells, xp.where(inside[:, None], local, constant(element.centre)), inside


def nearest_cell(mesh: Mesh, point: Array) -> tuple[Array, Array]:
    """Return the cell of a fixed mesh that a traced point is in or near, and its distance from it.

    Every cell is a candidate. The distance is to a point of the cell, so it is never too small.
    """
    element, cells = mesh.element, jnp.array(mesh.cells)
    centres, inverses = _map(mesh, mesh.points[mesh.cells], element.centre, np)
    local = ((point - centres)[..., None] * inverses).sum(axis=1) + element.centre
    count = min(defaults.TRIED_CELLS_IN_PART, len(cells))
    best = jax.lax.top_k(_least(barycentric(element, local, jnp), jnp), count)[1]
    nodes, slopes = jnp.array(mesh.points)[cells[best]], jnp.asarray(inverses)[best]
    target: Any = point[None]
    tried, starts = jnp.arange(count)[None], local[best][None]
    (index,), found, _ = _deepest(mesh, nodes, slopes, target, tried, starts, jnp)
    nearest = _map(mesh, nodes[index], element.clamp(found[0]), jnp)[0]
    return best[index], jnp.linalg.norm(point - nearest)


def _deepest(
    mesh: Mesh, nodes: Any, inverses: Any, targets: np.ndarray, cells: Any, local: Any, xp: Any
) -> tuple[Any, Any, Any]:
    """Return the one of each target's `cells` (P, tried) that it is deepest in, where, and how far.

    `local` (P, tried, dimension) is where Newton's method starts.
    """
    element, tried, misses = mesh.element, nodes[cells], 0.0
    for _ in range(0 if element.is_simplex and element.order == 1 else defaults.NEWTON_STEPS):
        local = xp.clip(local, -defaults.NEWTON_REACH, 1 + defaults.NEWTON_REACH)
        local, misses = _newton_step(mesh, tried, local, targets[:, None], xp)
    # The heights above the facets, to first order.
    slopes = xp.asarray(inverses)[cells]
    far = slopes.sum(axis=-1, keepdims=True) if element.is_simplex else slopes
    steepness = xp.sqrt((xp.concatenate([slopes, far], axis=-1) ** 2).sum(axis=-2))
    heights = _least(barycentric(element, local, xp) / steepness, xp) - misses
    heights = xp.where((cells < 0) | xp.isnan(heights), -np.inf, heights)
    pick = np.arange(len(targets)), heights.argmax(axis=1)
    return cells[pick], local[pick], heights[pick]


def _least(values: Any, xp: Any) -> Any:
    """Return the minimum along a short last axis, which NumPy's own reduction is slow at."""
    return reduce(xp.minimum, xp.moveaxis(values, -1, 0))


point_search = lru_cache(maxsize=16)(PointSearch)


def _padded(rows: np.ndarray, cells: np.ndarray, count: int) -> np.ndarray:
    """Return (count, most): each row's cells, and then -1. The rows are in order."""
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    padded = np.full((count, columns.max(initial=0) + 1), -1, np.int32)
    padded[rows, columns] = cells
    return padded


def _map(mesh: Mesh, nodes: Any, local: Any, xp: Any) -> tuple[Any, Any]:
    """Map points (..., dimension) by cells (..., nodes, axes). Also return the inverse's slopes."""
    origins = nodes[..., 0, :]
    table = xp.stack(tabulate(mesh.element, local, xp), axis=-2)
    mapped = table @ (nodes - origins[..., None, :])
    size = mesh.element.dimension
    signed, determinant = cofactors(
        [[mapped[..., 1 + d, a] for d in range(size)] for a in range(size)]
    )
    inverses = [xp.stack([entry / determinant for entry in row], axis=-1) for row in signed]
    return origins + mapped[..., 0, :], xp.stack(inverses, axis=-2)


def _newton_step(mesh: Mesh, nodes: Any, local: Any, targets: Any, xp: Any) -> tuple[Any, Any]:
    """Return better reference coordinates, and how far the old ones were from the targets."""
    with np.errstate(all="ignore"):
        mapped, inverses = _map(mesh, nodes, local, xp)
        gaps = targets - mapped
        return local + xp.einsum("...a,...ad->...d", gaps, inverses), -_least(-xp.abs(gaps), xp)


class PointEvaluator(MovedEvaluator):
    """Evaluates at fixed points of several shapes, each of which has equally many snapshots.

    `functions` holds nodal values (snapshots, nodes) by name, and `values` everything else.
    """

    def __init__(
        self,
        elements: FiniteElements,
        located: Located,
        values: Mapping[Any, Any],
        functions: Mapping[str, Any],
        xp: Any,
    ) -> None:
        super().__init__(values, xp)
        self._elements, self._located, self._functions = elements, located, functions
        self._nodes = xp.asarray(constant(elements.cell_nodes))[located.cells]
        self._snapshots = len(next(iter(functions.values()))) // len(located.cells)
        self._table = tabulate(elements.element, located.local, xp)

    def _combined(self, function: Expr, weights: Any) -> Any:
        nodal, shapes = self._functions[function.name], np.arange(len(weights))[:, None, None]
        # (shapes, points, cell nodes, snapshots on each shape)
        around = nodal.reshape(len(weights), -1, nodal.shape[-1])[shapes, :, self._nodes]
        return self._by_point((weights[..., None, :] @ around)[:, :, 0])

    def _by_point(self, values: Any) -> Any:
        """Return values (shapes, points, snapshots on each shape, or 1) as (points, snapshots)."""
        spread = self.xp.broadcast_to(values, (*values.shape[:2], self._snapshots))
        return spread.swapaxes(0, 1).reshape(values.shape[1], -1)

    def _value(self, function: Expr) -> Any:
        return self._combined(function, self._table[0])

    def _slope(self, function: Expr, axis: str) -> Any:
        factors = self._located.inverse_jacobians[:, :, self._elements.domain.axes.index(axis)]
        weights = sum(factors[..., d, None] * slopes for d, slopes in enumerate(self._table[1:]))
        return self._combined(function, weights)

    def _in_region(self, indicator: InRegion) -> Any:
        inside = self.xp.asarray(1.0 * self._elements.in_region(indicator.region))
        return self._by_point(inside[self._located.cells, None])

    def assume(self, by_cell: Mapping[Expr, np.ndarray]) -> None:
        """Take these expressions to have their cells' values, (cells, 1)."""
        for expression, values in by_cell.items():
            self._values[expression] = self._by_point(self.xp.asarray(values)[self._located.cells])

    def within_shapes(self, expression: Expr) -> Any:
        """Return (points, snapshots), with NaN where a point is outside its shape."""
        inside = self._by_point(self._located.inside[..., None])
        return self.xp.where(inside, self(expression), np.nan)
