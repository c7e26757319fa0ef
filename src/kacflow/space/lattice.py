"""Functions on a box with walls: quadratic elements whose nodes form a tensor grid."""

import math
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache, reduce
from itertools import chain

import numpy as np
from scipy import sparse
from sympy import Expr

from kacflow.problem.domain import Domain
from kacflow.problem.symbolic import names_in
from kacflow.space import fourier
from kacflow.space.base import Layout, Space
from kacflow.space.elements import Elements
from kacflow.space.grid import Shape, largest
from kacflow.space.nodal import Nodal, apply, rows_matrix
from kacflow.space.points import Points
from kacflow.space.zeros import zeros_along

THINNEST = 1e-11  # as a share of an axis; breaks that are closer than this are one
_FEWEST_CELLS = 2


class Line:
    """One axis, from 0 to 1, with a cell's end at each of the `breaks`."""

    def __init__(self, breaks: Iterable[float], periodic: bool) -> None:
        inner = np.array(sorted(b for b in breaks if THINNEST < b < 1 - THINNEST))
        self.breaks = np.array([0, *inner[np.diff(inner, prepend=0) > THINNEST], 1])
        self.periodic = periodic
        self.adopted: dict[int, np.ndarray] = {}

    def fit(self, size: float) -> int:
        """Two points for each cell, and one more at a far wall."""
        least = max(size - (not self.periodic), 2 * _FEWEST_CELLS * (len(self.breaks) - 1))
        return fourier.quick_size(least) + (not self.periodic)

    def ends(self, size: int) -> np.ndarray:
        """Of the cells. A thin layer gets more than its share."""
        if size in self.adopted:
            return self.adopted[size]
        lengths, cells = np.diff(self.breaks), size // 2
        shares = np.cumsum(lengths + 0.3 / len(lengths)) / 1.3
        counts = 1 + np.diff(np.rint(shares * (cells - len(lengths))), prepend=0).astype(int)
        return np.interp(np.arange(cells + 1), np.append(0, counts.cumsum()), self.breaks)

    def nodes(self, size: int) -> np.ndarray:
        ends = self.ends(size)
        return np.interp(np.arange(size) / 2, np.arange(len(ends)), ends)

    def weights(self, size: int) -> np.ndarray:
        """Simpson's rule."""
        lengths = np.diff(self.ends(size))
        return np.bincount(
            self._corners(np.arange(len(lengths)), size).ravel(),
            np.outer(lengths, [1, 4, 1]).ravel() / 6,
        )

    def stencils(self, size: int, phases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(points, 3): the nodes that each point's value comes from, and their weights."""
        ends, phases = self.ends(size), phases % 1 if self.periodic else phases
        cells = np.clip(np.searchsorted(ends, phases) - 1, 0, len(ends) - 2)
        s = (phases - ends[cells]) / np.diff(ends)[cells]
        return self._corners(cells, size), np.stack(
            [(1 - s) * (1 - 2 * s), 4 * s * (1 - s), s * (2 * s - 1)], axis=1
        )

    def matrix(self, size: int, phases: np.ndarray) -> sparse.csr_array:
        return rows_matrix(*self.stencils(size, phases), size)

    def resize(self, values: np.ndarray, axis: int, size: int) -> np.ndarray:
        if values.shape[axis] == 1:
            return values.repeat(size, axis)
        if values.shape[axis] == size:
            return values
        return apply(_between(self, values.shape[axis], size), values, axis)

    def bends(self, size: int) -> sparse.csr_array:
        """At each cell's middle node, and nothing at its ends."""
        middle = np.arange(size) % 2
        return rows_matrix(
            self._corners(np.arange(size) // 2, size), np.outer(middle, [1.0, -2, 1]), size
        )

    def _corners(self, cells: np.ndarray, size: int) -> np.ndarray:
        return (2 * cells[:, None] + np.arange(3)) % size


@lru_cache(maxsize=64)
def _between(line: Line, old: int, new: int) -> sparse.csr_array:
    return line.matrix(old, line.nodes(new))


class Lattices(Nodal):
    """Cells end wherever one of the `levels` that depends on a single axis is zero.

    They also end at each axis's `grading`, which is in shares of its span.
    """

    def __init__(
        self, domain: Domain, levels: list[Expr], grading: Mapping[str, list[float]] | None = None
    ) -> None:
        self.domain, self.dimensions, self.levels = domain, len(domain.axes), levels
        self.grading = grading or {}
        zeros = {
            axis: {
                level: zeros_along(level, axis, span)
                for level in levels
                if names_in(level) == {axis}
            }
            for axis, span in domain.space.items()
        }
        self.lines = [
            Line(chain(self.grading.get(a, ()), *zeros[a].values()), a in domain.periodic)
            for a in domain.axes
        ]
        self.aligned = frozenset(lv for found in zeros.values() for lv in found if found[lv])
        self._elements = lru_cache(6)(self._build)
        self._weights = cache(self._product_weights)

    def points(self, shape: Shape) -> Points:
        parts = zip(self.domain.space.items(), self.lines, shape, strict=True)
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
        for axis, line in enumerate(self.lines, -self.dimensions):
            values = line.resize(values, axis, shape[axis])
        return values

    def at(self, values: np.ndarray, points: Points) -> np.ndarray:
        shape, phases = self.shape_of(values), points.phases()
        if not points.scattered:
            for axis, line in enumerate(self.lines, -self.dimensions):
                values = apply(line.matrix(shape[axis], phases[axis]), values, axis)
            return values
        columns = np.zeros((*points.shape, 1), int)
        weights = np.ones((*points.shape, 1))
        for line, size, along in zip(self.lines, shape, phases, strict=True):
            nodes, factors = line.stencils(size, along)
            columns = (columns[..., None] * size + nodes[:, None]).reshape(len(along), -1)
            weights = (weights[..., None] * factors[:, None]).reshape(len(along), -1)
        flat = values.reshape(*values.shape[: -self.dimensions], -1)
        return apply(rows_matrix(columns, weights, flat.shape[-1]), flat)

    def bends(self, values: np.ndarray) -> np.ndarray:
        lines = enumerate(self.lines, -self.dimensions)
        return np.asarray(sum(apply(line.bends(values.shape[a]), values, a) for a, line in lines))

    def fit(self, shape: Shape, most_points: float = math.inf) -> Shape:
        wanted = np.array(shape, float)
        while True:
            sizes = tuple(line.fit(size) for line, size in zip(self.lines, wanted, strict=True))
            if math.prod(sizes) <= most_points or wanted.max() < 2:
                return sizes
            wanted[wanted > 0.7 * wanted.max()] *= 0.95

    def scaled(self, shape: Shape, factor: float) -> Shape:
        return self.fit(tuple(math.ceil(size // 2 * 2 * factor) for size in shape))

    def noticing(self, counts: Shape) -> Shape:
        return tuple(math.ceil(1.5 * count) for count in counts)

    def _next_towards(self, shape: Shape, values: np.ndarray) -> Shape:
        whole = self.shape_of(values)
        losses = np.array(
            [
                np.linalg.norm(self.distance(values, line.resize(values, axis, shape[axis])))
                for axis, line in enumerate(self.lines, -self.dimensions)
            ]
        )
        finer = np.where(
            losses >= losses.max() / 2, np.minimum(self.scaled(shape, 1.25), whole), shape
        )
        return whole if tuple(finer) == shape else tuple(finer.tolist())

    def elements(self, shape: Shape) -> Elements:
        return self._elements(shape)

    def _build(self, shape: Shape) -> Elements:
        import skfem

        ends = [line.ends(size) for line, size in zip(self.lines, shape, strict=True)]
        kind = (skfem.MeshLine1, skfem.MeshQuad1, skfem.MeshHex1)[self.dimensions - 1]
        element = (skfem.ElementLineP2, skfem.ElementQuad2, skfem.ElementHex2)[self.dimensions - 1]

        def node_at(points: np.ndarray) -> np.ndarray:
            halves = [
                np.interp(p, e, 2 * np.arange(len(e))) for p, e in zip(points.T, ends, strict=True)
            ]
            return np.asarray(np.ravel_multi_index(np.rint(halves).astype(int), shape, mode="wrap"))

        return Elements.on(
            self.domain, kind.init_tensor(*ends), element(), self.points(shape).listed(), node_at
        )

    def along(self, axes: tuple[str, ...]) -> Space:
        if axes == self.domain.axes:
            return self
        return Lattices(self.domain.box_along(axes), self.levels, self.grading)

    @property
    def thinnest(self) -> float:
        return min(float(np.diff(line.breaks).min()) for line in self.lines)

    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        ignored = [index for index, axis in enumerate(self.domain.axes, 1) if axis not in axes]
        values = np.expand_dims(values, tuple(ignored))
        return self.resize(values, largest(self.shape_of(values), shape))

    def layout(self, shape: Shape) -> Layout:
        return tuple(line.ends(size) for line, size in zip(self.lines, shape, strict=True))

    def adopt(self, layout: Layout) -> None:
        for line, ends in zip(self.lines, layout, strict=True):
            line.adopted[2 * len(ends) - 1 - line.periodic] = ends
