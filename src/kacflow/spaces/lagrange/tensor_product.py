"""Functions on a box with walls: quadratic elements whose nodes form a tensor grid."""

import math
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache, reduce
from itertools import chain

import numpy as np
from scipy import sparse
from sympy import Expr

from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import names_in
from kacflow.spaces.discretisation import Discretisation, MeshLayout
from kacflow.spaces.elements import FiniteElements
from kacflow.spaces.field import Field
from kacflow.spaces.fourier import interpolation
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.lagrange.discretisation import (
    LagrangeDiscretisation,
    apply_sparse,
    stencil_matrix,
)
from kacflow.spaces.level_sets import zeros_along
from kacflow.spaces.points import Points

MIN_CELL_WIDTH = 1e-11  # as a share of an axis; breaks that are closer than this are one
_MIN_CELLS = 2


class IntervalMesh:
    """One axis, from 0 to 1, with a cell's end at each of the `breaks`."""

    def __init__(self, breaks: Iterable[float], periodic: bool) -> None:
        inner = np.array(sorted(b for b in breaks if MIN_CELL_WIDTH < b < 1 - MIN_CELL_WIDTH))
        self.breaks = np.array([0, *inner[np.diff(inner, prepend=0) > MIN_CELL_WIDTH], 1])
        self.periodic = periodic
        self.restored_edges: dict[int, np.ndarray] = {}

    def fit_size(self, size: float) -> int:
        """Two points for each cell, and one more at a far wall."""
        least = max(size - (not self.periodic), 2 * _MIN_CELLS * (len(self.breaks) - 1))
        return interpolation.fast_fft_size(least) + (not self.periodic)

    def cell_edges(self, size: int) -> np.ndarray:
        """Of the cells. A thin layer gets more than its share."""
        if size in self.restored_edges:
            return self.restored_edges[size]
        lengths, cells = np.diff(self.breaks), size // 2
        shares = np.cumsum(lengths + 0.3 / len(lengths)) / 1.3
        counts = 1 + np.diff(np.rint(shares * (cells - len(lengths))), prepend=0).astype(int)
        return np.interp(np.arange(cells + 1), np.append(0, counts.cumsum()), self.breaks)

    def nodes(self, size: int) -> np.ndarray:
        ends = self.cell_edges(size)
        return np.interp(np.arange(size) / 2, np.arange(len(ends)), ends)

    def weights(self, size: int) -> np.ndarray:
        """Simpson's rule."""
        lengths = np.diff(self.cell_edges(size))
        return np.bincount(
            self._cell_nodes(np.arange(len(lengths)), size).ravel(),
            np.outer(lengths, [1, 4, 1]).ravel() / 6,
        )

    def stencils(self, size: int, phases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(points, 3): the nodes that each point's value comes from, and their weights."""
        ends, phases = self.cell_edges(size), phases % 1 if self.periodic else phases
        cells = np.clip(np.searchsorted(ends, phases) - 1, 0, len(ends) - 2)
        s = (phases - ends[cells]) / np.diff(ends)[cells]
        return self._cell_nodes(cells, size), np.stack(
            [(1 - s) * (1 - 2 * s), 4 * s * (1 - s), s * (2 * s - 1)], axis=1
        )

    def interpolation_matrix(self, size: int, phases: np.ndarray) -> sparse.csr_array:
        return stencil_matrix(*self.stencils(size, phases), size)

    def resize(self, values: np.ndarray, axis: int, size: int) -> np.ndarray:
        if values.shape[axis] == 1:
            return values.repeat(size, axis)
        if values.shape[axis] == size:
            return values
        return apply_sparse(_transfer_matrix(self, values.shape[axis], size), values, axis)

    def second_differences(self, size: int) -> sparse.csr_array:
        """At each cell's middle node, and nothing at its ends."""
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
    """Cells end wherever one of the `levels` that depends on a single axis is zero.

    They also end at each axis's `grading`, which is in shares of its span.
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
        parts = zip(self.domain.intervals.items(), self.lines, shape, strict=True)
        return Points(
            self.domain, {a: span.low + span.length * line.nodes(n) for (a, span), line, n in parts}
        )

    def weights(self, shape: Shape) -> np.ndarray:
        return self._weights(shape)

    def _product_weights(self, shape: Shape) -> np.ndarray:
        each = (
            line.weights(n) if n > 1 else np.ones(1)
            for line, n in zip(self.lines, shape, strict=True)
        )
        return np.asarray(reduce(np.multiply.outer, each))

    def resize(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        for axis, line in enumerate(self.lines, -self.ndim):
            values = line.resize(values, axis, shape[axis])
        return values

    def interpolate(self, values: np.ndarray, points: Points) -> np.ndarray:
        shape, phases = self.shape_of(values), points.unit_coordinates()
        if not points.scattered:
            for axis, line in enumerate(self.lines, -self.ndim):
                values = apply_sparse(
                    line.interpolation_matrix(shape[axis], phases[axis]), values, axis
                )
            return values
        columns = np.zeros((*points.shape, 1), int)
        weights = np.ones((*points.shape, 1))
        for line, size, along in zip(self.lines, shape, phases, strict=True):
            nodes, factors = line.stencils(size, along)
            columns = (columns[..., None] * size + nodes[:, None]).reshape(len(along), -1)
            weights = (weights[..., None] * factors[:, None]).reshape(len(along), -1)
        flat = values.reshape(*values.shape[: -self.ndim], -1)
        return apply_sparse(stencil_matrix(columns, weights, flat.shape[-1]), flat)

    def second_differences(self, values: np.ndarray) -> np.ndarray:
        lines = enumerate(self.lines, -self.ndim)
        return np.asarray(
            sum(
                apply_sparse(line.second_differences(values.shape[a]), values, a)
                for a, line in lines
            )
        )

    def fit_shape(self, shape: Shape, most_points: float = math.inf) -> Shape:
        wanted = np.array(shape, float)
        while True:
            sizes = tuple(
                line.fit_size(size) for line, size in zip(self.lines, wanted, strict=True)
            )
            if math.prod(sizes) <= most_points or wanted.max() < 2:
                return sizes
            wanted[wanted > 0.7 * wanted.max()] *= 0.95

    def scaled_shape(self, shape: Shape, factor: float) -> Shape:
        return self.fit_shape(tuple(math.ceil(size // 2 * 2 * factor) for size in shape))

    def shape_for_counts(self, counts: Shape) -> Shape:
        return tuple(math.ceil(1.5 * count) for count in counts)

    def _refine_for(self, shape: Shape, values: np.ndarray) -> Shape:
        field = Field.from_array(self, values)
        whole = field.shape
        losses = np.array(
            [
                np.linalg.norm(
                    field.distance(Field.from_array(self, line.resize(values, axis, shape[axis])))
                )
                for axis, line in enumerate(self.lines, -self.ndim)
            ]
        )
        finer = np.where(
            losses >= losses.max() / 2, np.minimum(self.scaled_shape(shape, 1.25), whole), shape
        )
        return whole if tuple(finer) == shape else tuple(finer.tolist())

    def elements(self, shape: Shape) -> FiniteElements:
        return self._elements(shape)

    def _build_elements(self, shape: Shape) -> FiniteElements:
        import skfem

        ends = [line.cell_edges(size) for line, size in zip(self.lines, shape, strict=True)]
        kind = (skfem.MeshLine1, skfem.MeshQuad1, skfem.MeshHex1)[self.ndim - 1]
        element = (skfem.ElementLineP2, skfem.ElementQuad2, skfem.ElementHex2)[self.ndim - 1]

        def node_at(points: np.ndarray) -> np.ndarray:
            halves = [
                np.interp(p, e, 2 * np.arange(len(e))) for p, e in zip(points.T, ends, strict=True)
            ]
            return np.asarray(np.ravel_multi_index(np.rint(halves).astype(int), shape, mode="wrap"))

        return FiniteElements.from_mesh(
            self.domain, kind.init_tensor(*ends), element(), self.points(shape).to_array(), node_at
        )

    def subspace(self, axes: tuple[str, ...]) -> Discretisation:
        if axes == self.domain.axes:
            return self
        return TensorProductDiscretisation(self.domain.sub_box(axes), self.level_sets, self.grading)

    @property
    def min_layer_width(self) -> float:
        return min(float(np.diff(line.breaks).min()) for line in self.lines)

    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        ignored = [index for index, axis in enumerate(self.domain.axes, 1) if axis not in axes]
        values = np.expand_dims(values, tuple(ignored))
        return self.resize(values, max_shape(self.shape_of(values), shape))

    def layout(self, shape: Shape) -> MeshLayout:
        return tuple(line.cell_edges(size) for line, size in zip(self.lines, shape, strict=True))

    def restore_layout(self, layout: MeshLayout) -> None:
        for line, ends in zip(self.lines, layout, strict=True):
            line.restored_edges[2 * len(ends) - 1 - line.periodic] = ends
