"""Quadratic elements on a box, with nodes that form a tensor grid."""

import math
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache, reduce
from itertools import chain

import numpy as np
from scipy import sparse
from sympy import Expr

from kacflow.defaults import spaces as defaults
from kacflow.geometry.bricks import box_mesh
from kacflow.numerics.namespace import as_array
from kacflow.numerics.reference_elements import CUBES, reference_element
from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import names_in
from kacflow.spaces.discretisation import Discretisation, MeshLayout
from kacflow.spaces.elements import FiniteElements, stencil_matrix
from kacflow.spaces.field import Field
from kacflow.spaces.grid import Shape, fast_fft_size, max_shape
from kacflow.spaces.lagrange.discretisation import LagrangeDiscretisation, apply_sparse
from kacflow.spaces.level_sets import zeros_along
from kacflow.spaces.points import Points

MIN_CELL_WIDTH = 1e-11  # as a fraction of an axis; breakpoints that are closer become one


class IntervalMesh:
    """Meshes of [0, 1] at every fineness, with a cell edge at each of the `breaks`.

    A mesh is named by its `size`, the number of nodes: cell edges and midpoints in turn.
    """

    def __init__(self, breaks: Iterable[float], periodic: bool) -> None:
        inner = np.array(sorted(b for b in breaks if MIN_CELL_WIDTH < b < 1 - MIN_CELL_WIDTH))
        self.breaks = np.array([0, *inner[np.diff(inner, prepend=0) > MIN_CELL_WIDTH], 1])
        self.periodic = periodic
        self.restored_edges: dict[int, np.ndarray] = {}

    def fit_size(self, size: float) -> int:
        """Return a valid size at least this large: two nodes a cell, and one at a far boundary."""
        min_size = max(size - (not self.periodic), 2 * defaults.MIN_CELLS * (len(self.breaks) - 1))
        return fast_fft_size(min_size) + (not self.periodic)

    def cell_edges(self, size: int) -> np.ndarray:
        """Return (cells + 1,) edges. A thin segment gets more than its proportion of cells."""
        if size in self.restored_edges:
            return self.restored_edges[size]
        lengths, cells = np.diff(self.breaks), size // 2
        weight = defaults.EQUAL_CELL_WEIGHT
        cumulative = np.cumsum(lengths + weight / len(lengths)) / (1 + weight)
        counts = 1 + np.diff(np.rint(cumulative * (cells - len(lengths))), prepend=0).astype(int)
        return np.interp(np.arange(cells + 1), np.append(0, counts.cumsum()), self.breaks)

    def nodes(self, size: int) -> np.ndarray:
        """Return the nodes, (size,)."""
        edges = self.cell_edges(size)
        return np.interp(np.arange(size) / 2, np.arange(len(edges)), edges)

    def weights(self, size: int) -> np.ndarray:
        """Return the weights of Simpson's rule, (size,)."""
        lengths = np.diff(self.cell_edges(size))
        return np.bincount(
            self._cell_nodes(np.arange(len(lengths)), size).ravel(),
            np.outer(lengths, [1, 4, 1]).ravel() / 6,
        )

    def stencils(self, size: int, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes that each point's value comes from, and their weights, (points, 3)."""
        edges = self.cell_edges(size)
        fractions = fractions % 1 if self.periodic else fractions
        cells = np.clip(np.searchsorted(edges, fractions) - 1, 0, len(edges) - 2)
        s = (fractions - edges[cells]) / np.diff(edges)[cells]
        weights = np.stack([(1 - s) * (1 - 2 * s), 4 * s * (1 - s), s * (2 * s - 1)], axis=1)
        return self._cell_nodes(cells, size), weights

    def interpolation_matrix(self, size: int, fractions: np.ndarray) -> sparse.csr_array:
        """Return (points, size): the matrix from nodal values to those at points of [0, 1]."""
        return stencil_matrix(*self.stencils(size, fractions), size)

    def resize(self, values: np.ndarray, axis: int, size: int) -> np.ndarray:
        """Interpolate one axis of an array at another mesh's nodes. One value is a constant."""
        if values.shape[axis] == 1:
            return values.repeat(size, axis)
        if values.shape[axis] == size:
            return values
        return apply_sparse(_transfer_matrix(self, values.shape[axis], size), values, axis)

    def second_differences(self, size: int) -> sparse.csr_array:
        """Return the matrix of u[i-1] - 2·u[i] + u[i+1] at midpoints, and of 0 at cell edges."""
        middle = np.arange(size) % 2
        return stencil_matrix(
            self._cell_nodes(np.arange(size) // 2, size), np.outer(middle, [1.0, -2, 1]), size
        )

    def _cell_nodes(self, cells: np.ndarray, size: int) -> np.ndarray:
        return (2 * cells[:, None] + np.arange(3)) % size


@lru_cache(maxsize=64)
def _transfer_matrix(line: IntervalMesh, old: int, new: int) -> sparse.csr_array:
    return line.interpolation_matrix(old, line.nodes(new))


class TensorProductDiscretisation(LagrangeDiscretisation):
    """Products of an `IntervalMesh` along each axis of a box.

    Cells end wherever one of the `levels` that depends on a single axis is zero. They also end at
    each axis's `grading`, which is in fractions of its span.
    """

    def __init__(
        self, domain: Domain, levels: list[Expr], grading: Mapping[str, list[float]] | None = None
    ) -> None:
        self.domain, self.ndim, self.level_sets = domain, len(domain.axes), levels
        self.grading = grading or {}
        zeros = {
            axis: {
                level: zeros_along(level, axis, span)
                for level in levels
                if names_in(level) == {axis}
            }
            for axis, span in domain.intervals.items()
        }
        self.lines = [
            IntervalMesh(chain(self.grading.get(a, ()), *zeros[a].values()), a in domain.periodic)
            for a in domain.axes
        ]
        self.aligned_level_sets = frozenset(
            lv for found in zeros.values() for lv in found if found[lv]
        )
        self._elements = lru_cache(6)(self._build_elements)
        self._weights = cache(self._product_weights)

    def points(self, shape: Shape) -> Points:
        """Return the tensor grid of cell edges and midpoints."""
        parts = zip(self.domain.intervals.items(), self.lines, shape, strict=True)
        return Points(
            self.domain, {a: span.low + span.length * line.nodes(n) for (a, span), line, n in parts}
        )

    def weights(self, shape: Shape) -> np.ndarray:
        """Return the product of Simpson's rules."""
        return self._weights(shape)

    def _product_weights(self, shape: Shape) -> np.ndarray:
        factors = (
            line.weights(n) if n > 1 else np.ones(1)
            for line, n in zip(self.lines, shape, strict=True)
        )
        weights = np.asarray(reduce(np.multiply.outer, factors))
        return self._without_cores(weights) if min(shape) > 1 else weights

    def resize(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Interpolate at the other level's nodes, one axis at a time."""
        for axis, line in enumerate(self.lines, -self.ndim):
            values = line.resize(values, axis, shape[axis])
        return values

    def interpolate(self, values: np.ndarray, points: Points) -> np.ndarray:
        """Evaluate each cell's polynomial. A point outside takes the nearest cell's."""
        shape, fractions = self.shape_of(values), points.unit_coordinates()
        if not points.scattered:
            for axis, line in enumerate(self.lines, -self.ndim):
                matrix = line.interpolation_matrix(shape[axis], fractions[axis])
                values = apply_sparse(matrix, values, axis)
            return values
        columns = np.zeros((*points.shape, 1), int)
        weights = np.ones((*points.shape, 1))
        for line, size, along in zip(self.lines, shape, fractions, strict=True):
            nodes, factors = line.stencils(size, along)
            columns = (columns[..., None] * size + nodes[:, None]).reshape(len(along), -1)
            weights = (weights[..., None] * factors[:, None]).reshape(len(along), -1)
        flat = values.reshape(*values.shape[: -self.ndim], -1)
        return apply_sparse(stencil_matrix(columns, weights, flat.shape[-1]), flat)

    def second_differences(self, values: np.ndarray) -> np.ndarray:
        """Return the sum over the axes of the second differences within cells."""
        along_axes = (
            apply_sparse(line.second_differences(values.shape[axis]), values, axis)
            for axis, line in enumerate(self.lines, -self.ndim)
        )
        return as_array(sum(along_axes))

    def fit_shape(self, shape: Shape, max_points: float = math.inf) -> Shape:
        """Round each size up to a valid one, and shrink the largest until there are few enough."""
        target = np.array(shape, float)
        while True:
            sizes = tuple(
                line.fit_size(size) for line, size in zip(self.lines, target, strict=True)
            )
            if math.prod(sizes) <= max_points or target.max() < 2:
                return sizes
            target[target > 0.7 * target.max()] *= 0.95

    def scaled_shape(self, shape: Shape, factor: float) -> Shape:
        """Scale the number of cells along each axis."""
        return self.fit_shape(tuple(math.ceil(size // 2 * 2 * factor) for size in shape))

    def shape_for_counts(self, counts: Shape) -> Shape:
        """Return somewhat more nodes than the counts, since the elements are only quadratic."""
        return tuple(math.ceil(defaults.NODES_PER_GRID_POINT * count) for count in counts)

    def _refine_for(self, shape: Shape, values: np.ndarray) -> Shape:
        """Refine only the axes along which most is lost."""
        field = Field.from_array(self, values)
        losses = np.zeros(self.ndim)
        for axis, line in enumerate(self.lines, -self.ndim):
            coarse = Field.from_array(self, line.resize(values, axis, shape[axis]))
            losses[axis] = np.linalg.norm(field.distance(coarse))
        scaled = np.minimum(self.scaled_shape(shape, defaults.TENSOR_SEARCH_FACTOR), field.shape)
        finer = np.where(losses >= losses.max() / 2, scaled, shape)
        return field.shape if tuple(finer) == shape else tuple(finer.tolist())

    def elements(self, shape: Shape) -> FiniteElements:
        """Return the elements on intervals, rectangles or bricks. The last few are cached."""
        return self._elements(shape)

    def _build_elements(self, shape: Shape) -> FiniteElements:
        spans = self.domain.intervals.values()
        edges = [
            span.low + span.length * line.cell_edges(size)
            for span, line, size in zip(spans, self.lines, shape, strict=True)
        ]
        mesh, element = box_mesh(edges), reference_element(CUBES[self.ndim], 2)
        origins = np.indices([len(each) - 1 for each in edges]).reshape(self.ndim, -1, 1)
        halves = 2 * origins + np.rint(2 * element.nodes.T[:, None]).astype(int)
        nodes = np.ravel_multi_index(tuple(halves), shape, mode="wrap")
        return FiniteElements(self.domain, mesh, 2, np.asarray(nodes))

    def subspace(self, axes: tuple[str, ...]) -> Discretisation:
        """Return the meshes of these axes, with the same breakpoints."""
        if axes == self.domain.axes:
            return self
        return TensorProductDiscretisation(self.domain.sub_box(axes), self.level_sets, self.grading)

    @property
    def min_layer_width(self) -> float:
        """The least distance between two breakpoints, as a fraction of their axis."""
        return min(float(np.diff(line.breaks).min()) for line in self.lines)

    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        """Repeat the functions along the other axes, on a level at least as fine as `shape`."""
        ignored = [index for index, axis in enumerate(self.domain.axes, 1) if axis not in axes]
        values = np.expand_dims(values, tuple(ignored))
        return self.resize(values, max_shape(self.shape_of(values), shape))

    def layout(self, shape: Shape) -> MeshLayout:
        """Return the cell edges along each axis, as fractions of it."""
        return tuple(line.cell_edges(size) for line, size in zip(self.lines, shape, strict=True))

    def restore_layout(self, layout: MeshLayout) -> None:
        """Use these cell edges for the sizes that they have."""
        for line, edges in zip(self.lines, layout, strict=True):
            line.restored_edges[2 * len(edges) - 1 - line.periodic] = edges
