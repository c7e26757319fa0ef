"""A three-dimensional domain as straight simplices, few enough to draw, and fields on them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.files.mesh_formats.listing import HEXAHEDRON, QUADRILATERAL
from kacflow.geometry.mesh import Mesh
from kacflow.geometry.mesh_cells import in_basix_order, split
from kacflow.numerics.reference_elements import ReferenceElement, reference_element
from kacflow.problem.domain import Domain
from kacflow.problem.problem import Problem
from kacflow.spaces.lagrange.numbering import numbered_elements
from kacflow.spaces.points import Points

_MAX_SIMPLICES = 100_000  # of each dimension: about 1 MB of a page, and a cut in a few milliseconds
_MAX_ORDER = 4
_BOX_CELLS = 24  # along each axis
_NUDGE = 1e-5  # of the way to a cell's centre, which tells the two sides of a contact apart


@dataclass(frozen=True, eq=False)
class Solid:
    """Nodes at which fields are sampled, with the triangles and the tetrahedra between them.

    Attributes:
        points: The nodes. Those of a box are a grid.
        triangles: (triangles, 3): the boundary.
        cells: (cells, cell nodes).
        pattern: (tetrahedra, 4): those that fill a cell, by its columns.
    """

    points: Points
    triangles: np.ndarray
    cells: np.ndarray
    pattern: np.ndarray

    @cached_property
    def nodes(self) -> np.ndarray:
        """The positions of the nodes, (nodes, 3)."""
        return self.points.to_array()

    @property
    def tetrahedra(self) -> np.ndarray:
        """All the tetrahedra, (tetrahedra, 4)."""
        return self.cells[:, self.pattern].reshape(-1, 4)


@dataclass(frozen=True, eq=False)
class SolidAnimation:
    """Snapshots of a prediction and its reference on a solid, each (times, fields, nodes)."""

    title: str
    solid: Solid
    times: np.ndarray
    prediction: np.ndarray
    reference: np.ndarray

    def views(self, field: int) -> np.ndarray:
        """Return one field's prediction, reference and difference, (3, times, nodes)."""
        pair = self.prediction[:, field], self.reference[:, field]
        views = np.array([*pair, pair[0] - pair[1]])
        views[~(np.abs(views) < 1e100)] = np.nan
        return views


def solid_of(problem: Problem, at_most: int | None = None) -> Solid:
    """Return a box as a grid, and a mesh at the highest order that has `at_most` tetrahedra.

    A mesh with more keeps its own cells, unless they are too many for any page.
    """
    domain, at_most = problem.domain, at_most or _MAX_SIMPLICES
    if domain.mesh is None:
        return grid_solid(box_grid(domain, _BOX_CELLS)[0])
    linear = len(domain.mesh.cells) * _count(domain.mesh)
    order = int((at_most / linear) ** (1 / 3))
    elements = numbered_elements(
        domain, domain.mesh, min(max(order, 1), _MAX_ORDER), problem.contacts
    )
    mesh, nodes = elements.nodal, elements.nodes
    if problem.contacts:
        nodes = nodes + _NUDGE * (mesh.map(mesh.element.centre)[elements.owners[0], 0] - nodes)
    triangles, cells, pattern = _boundary(mesh), mesh.cells, simplices_of(mesh.element)
    if linear > _MAX_SIMPLICES:
        cells = _thinned(nodes, cells[:, pattern].reshape(-1, 4), np.unique(triangles))
        triangles, pattern = _thinned(nodes, triangles, np.zeros(0, int)), np.arange(4)[None]
        used = np.union1d(triangles, cells)
        nodes, triangles, cells = nodes[used], *(used.searchsorted(a) for a in (triangles, cells))
    return Solid(Points.from_array(domain, nodes), triangles, cells, pattern)


def box_grid(domain: Domain, count: int) -> tuple[Points, Mesh]:
    """Return an even grid over a box of three axes, and the hexahedra between its points."""
    lines = {axis: np.linspace(s.low, s.high, count + 1) for axis, s in domain.intervals.items()}
    points = Points(domain, lines)
    return points, _hexahedra(points)


def grid_solid(points: Points) -> Solid:
    """Return the solid between the lines of any grid of three axes."""
    mesh = _hexahedra(points)
    return Solid(points, _boundary(mesh), mesh.cells, simplices_of(mesh.element))


def _hexahedra(points: Points) -> Mesh:
    numbers = np.arange(np.prod(points.shape)).reshape(points.shape)
    offsets = numbers[*reference_element("hexahedron", 1).nodes.T.astype(int)]
    cells = numbers[:-1, :-1, :-1].reshape(-1, 1) + offsets
    return Mesh("hexahedron", 1, points.to_array(), cells)


def simplices_of(element: ReferenceElement) -> np.ndarray:
    """Return straight simplices that fill an element, (simplices, corners), by its nodes."""
    if element.is_simplex:
        return element.linear_cells
    shape = HEXAHEDRON if element.dimension == 3 else QUADRILATERAL
    return split(shape, in_basix_order(shape, element.linear_cells))[0]


def _count(mesh: Mesh) -> int:
    return len(simplices_of(mesh.element.linear))


def _boundary(mesh: Mesh) -> np.ndarray:
    surface = mesh.facet_mesh(mesh.boundary_facets)
    return surface.cells[:, simplices_of(surface.element)].reshape(-1, 3)


def _thinned(nodes: np.ndarray, simplices: np.ndarray, preferred: np.ndarray) -> np.ndarray:
    """Merge the nodes in each cube of a lattice, as fine as the limit on simplices allows.

    A `preferred` node stands for its cube, so that a cut still reaches the boundary.
    """
    candidates = np.concatenate([preferred, np.unique(simplices)])
    spacing, kept = np.ptp(nodes, axis=0).max() / 512, simplices
    while len(kept) > _MAX_SIMPLICES:
        cubes = ((nodes[candidates] - nodes.min(axis=0)) // spacing).astype(int) @ (1, 2**10, 2**20)
        _, first, cube = np.unique(cubes, return_index=True, return_inverse=True)
        merged = np.zeros(len(nodes), int)
        merged[candidates] = candidates[first[cube]]
        spacing *= 1.2
        # There are several simplices for each node, so a finer lattice need not be tried.
        if len(first) * (simplices.shape[1] - 1) <= 2 * _MAX_SIMPLICES:
            kept = np.sort(merged[simplices], axis=1)
            kept = kept[(np.diff(kept, axis=1) > 0).all(axis=1)]
    return kept
