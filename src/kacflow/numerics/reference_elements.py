"""Lagrange shape functions and quadrature on the reference cells. Basix supplies both.

A reference cell is the unit simplex or the unit cube. Its nodes are evenly spaced, and are in
Basix's order: the corners, and then those within each edge, each face and the cell.
"""

import atexit
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import permutations, product
from typing import Any

import basix
import numpy as np

from kacflow.numerics.namespace import as_array

CUBES = ("point", "interval", "quadrilateral", "hexahedron")  # by their dimension
SIMPLICES = ("point", "interval", "triangle", "tetrahedron")


@dataclass(frozen=True, eq=False)
class ReferenceElement:
    """The polynomials of one order on one kind of cell. Get one from `reference_element`."""

    cell_type: str  # one of `CUBES` or `SIMPLICES`
    order: int

    @property
    def is_simplex(self) -> bool:
        """Whether a cell with straight edges is an affine image of this one."""
        return self.cell_type in SIMPLICES

    @property
    def dimension(self) -> int:
        """The number of reference coordinates."""
        return (SIMPLICES if self.is_simplex else CUBES).index(self.cell_type)

    @cached_property
    def nodes(self) -> np.ndarray:
        """The reference coordinates of the nodes, (nodes, dimension)."""
        return np.array(_basix_element(self).points) if self.dimension else np.zeros((1, 0))

    @property
    def linear(self) -> "ReferenceElement":
        """The element of order 1, whose nodes are the corners."""
        return reference_element(self.cell_type, 1)

    @property
    def centre(self) -> np.ndarray:
        """The mean of the corners, (1, dimension)."""
        return np.asarray(self.linear.nodes.mean(axis=0, keepdims=True))

    @property
    def facet(self) -> "ReferenceElement":
        """The element of the same order on each facet."""
        kinds = SIMPLICES if self.is_simplex else CUBES
        return reference_element(kinds[self.dimension - 1], self.order)

    @cached_property
    def facet_corners(self) -> np.ndarray:
        """The corners of each facet, (facets, facet corners)."""
        return np.array(basix.topology(basix.CellType[self.cell_type])[self.dimension - 1])

    @cached_property
    def facet_nodes(self) -> np.ndarray:
        """The nodes of each facet, (facets, facet nodes), in the order of `facet`."""
        return self.nodes_at(self.on_facets(self.facet.nodes))

    @cached_property
    def facet_normals(self) -> np.ndarray:
        """A vector that points out through each facet, (facets, dimension)."""
        if self.dimension == 1:
            return np.array([[-1.0], [1.0]])
        return np.array(basix.cell.facet_outward_normals(basix.CellType[self.cell_type]))

    def on_facets(self, points: np.ndarray) -> np.ndarray:
        """Map a facet's reference points onto each facet, as (facets, points, dimension)."""
        return np.asarray(self.facet.linear.values(points) @ self.linear.nodes[self.facet_corners])

    def nodes_at(self, points: np.ndarray) -> np.ndarray:
        """Return (...): the node that is nearest to each of the points (..., dimension)."""
        return np.asarray(np.abs(points[..., None, :] - self.nodes).sum(axis=-1).argmin(axis=-1))

    def values(self, points: np.ndarray) -> np.ndarray:
        """Return the shape functions at points (points, dimension), as (points, nodes)."""
        return self._tabulate(0, points)[0]

    def tabulate(self, points: np.ndarray) -> np.ndarray:
        """Return (1 + dimension, points, nodes): the values, and then each derivative."""
        return self._tabulate(1, points)

    def _tabulate(self, derivatives: int, points: np.ndarray) -> np.ndarray:
        if not self.dimension:
            return np.ones((1, len(points), 1))
        table = _basix_element(self).tabulate(derivatives, np.array(points, float))
        return np.asarray(table[..., 0])

    def quadrature(self, degree: int) -> tuple[np.ndarray, np.ndarray]:
        """Return points (points, dimension) and positive weights, exact up to this degree."""
        if not self.dimension:
            return np.zeros((1, 0)), np.ones(1)
        rules, is_tabulated = basix.QuadratureType, self.is_simplex and self.dimension > 1
        rule = rules.xiao_gimbutas if is_tabulated else rules.gauss_jacobi
        points, weights = basix.make_quadrature(basix.CellType[self.cell_type], degree, rule)
        return np.asarray(points), np.asarray(weights)

    def depth(self, points: np.ndarray) -> np.ndarray:
        """Return (...): how far points (..., dimension) lie inside. It is negative outside."""
        far = points.sum(axis=-1) if self.is_simplex else points.max(axis=-1)
        return np.asarray(np.minimum(points.min(axis=-1), 1 - far))

    def clamp(self, points: np.ndarray) -> np.ndarray:
        """Move any points (..., dimension) that are outside onto the cell's boundary."""
        inside = points.clip(0, None if self.is_simplex else 1)
        if self.is_simplex:
            inside = inside / inside.sum(axis=-1, keepdims=True).clip(1)
        return as_array(inside)

    @cached_property
    def linear_cells(self) -> np.ndarray:
        """Cells of order 1 that fill this one, (order ** dimension, corners), by their nodes."""
        dimension, order = self.dimension, self.order
        origins = np.array(list(product(range(order), repeat=dimension)))[:, None]
        if not self.is_simplex:
            return self.nodes_at((origins + self.linear.nodes) / order)
        # Kuhn's simplices of a lattice fill the simplex 1 ≥ x ≥ y ≥ z ≥ 0, which is then sheared.
        steps = np.eye(dimension)[list(permutations(range(dimension)))]
        paths = np.pad(steps.cumsum(axis=1), [(0, 0), (1, 0), (0, 0)])
        kuhn = (origins[:, None] + paths).reshape(-1, dimension + 1, dimension) / order
        corners = -np.diff(kuhn, axis=-1, append=0)
        corners = corners[self.depth(corners.mean(axis=1)) > 0]
        is_mirrored = np.linalg.det(corners[:, 1:] - corners[:, :1]) < 0
        corners[is_mirrored, :2] = corners[is_mirrored, 1::-1]
        return self.nodes_at(corners)


reference_element = cache(ReferenceElement)


@cache
def _basix_element(element: ReferenceElement) -> Any:
    cell, variant = basix.CellType[element.cell_type], basix.LagrangeVariant.equispaced
    return basix.create_element(basix.ElementFamily.P, cell, element.order, variant)


# Basix prints a list of any of its objects that are alive when Python exits.
atexit.register(_basix_element.cache_clear)


def order_with(cell_type: str, nodes: int) -> int:
    """Return the order of the element that has so many nodes. Raise `ValueError` if none has."""
    return 1 + [len(reference_element(cell_type, order).nodes) for order in range(1, 7)].index(
        nodes
    )
