"""Quadratic isoparametric elements, on ever finer triangulations of a plane region."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from threading import RLock

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from sympy import Expr

from kacflow import limits
from kacflow.defaults import spaces as defaults
from kacflow.errors import InputError
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.geometry.plane import Curve, PlaneRegion
from kacflow.problem.domain import Domain
from kacflow.spaces.discretisation import Discretisation, MeshLayout
from kacflow.spaces.elements import FiniteElements
from kacflow.spaces.grid import Shape
from kacflow.spaces.lagrange.constraints import MeshGeometry
from kacflow.spaces.lagrange.discretisation import (
    LagrangeDiscretisation,
    apply_sparse,
    stencil_matrix,
)
from kacflow.spaces.lagrange.meshing import TRIANGLE_EDGES, Mesh, coarsest_spacing, triangulate
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.points import Points

# The diagonal of a cell's mass matrix, scaled to sum to 1: three corners, and three midpoints.
_LUMPED_WEIGHTS = np.repeat([1 / 19, 16 / 57], 3)


@dataclass(frozen=True, eq=False)
class _Triangulation:
    """One mesh, with its nodes numbered and its matrices cached."""

    domain: Domain
    mesh: Mesh

    @cached_property
    def node_of(self) -> np.ndarray:
        """The node at each of the mesh's points. Those on opposite periodic sides share one."""
        if not self.domain.periodic:
            return np.arange(len(self.mesh.points))
        unit_points = self.to_unit_box(self.mesh.points)
        wraps = np.isin(self.domain.axes, self.domain.periodic)
        far = wraps & (unit_points > 1 - COORDINATE_RTOL)
        distance, image = KDTree(unit_points).query(unit_points - far)
        near_side = (wraps & (unit_points < COORDINATE_RTOL)).sum(axis=0)
        if distance.max() > COORDINATE_RTOL or (far.sum(axis=0) != near_side).any():
            raise InputError(
                "A hole or a jump that meets one periodic side must meet the other alike."
            )
        return np.unique(image, return_inverse=True)[1]

    @cached_property
    def nodes(self) -> np.ndarray:
        return self.mesh.points[np.unique(self.node_of, return_index=True)[1]]

    def to_unit_box(self, points: np.ndarray) -> np.ndarray:
        return np.asarray((points - self.domain.origins) / self.domain.lengths)

    @cached_property
    def weights(self) -> np.ndarray:
        corners = self.mesh.points[self.mesh.cells[:, :3]]
        areas = np.abs(np.linalg.det(corners[:, 1:] - corners[:, :1]))
        cell_weights = np.outer(areas / areas.sum(), _LUMPED_WEIGHTS)
        return np.bincount(self.node_of[self.mesh.cells].ravel(), cell_weights.ravel())

    @cached_property
    def second_differences(self) -> sparse.csr_array:
        cells, size = self.node_of[self.mesh.cells], len(self.nodes)
        columns, weights = np.zeros((size, 3), int), np.zeros((size, 3))
        for middle, side in enumerate(TRIANGLE_EDGES, 3):
            columns[cells[:, middle]] = cells[:, [middle, *side]]
            weights[cells[:, middle]] = -2, 1, 1
        return stencil_matrix(columns, weights, size)

    @cached_property
    def elements(self) -> FiniteElements:
        import skfem

        unit = self.to_unit_box(self.mesh.points)
        mesh = skfem.MeshTri2(np.ascontiguousarray(unit.T), np.ascontiguousarray(self.mesh.cells.T))
        tree = KDTree(unit)
        return FiniteElements.from_mesh(
            self.domain,
            mesh,
            skfem.ElementTriP2(),
            self.nodes,
            lambda p: self.node_of[tree.query(p)[1]],
        )

    def interpolation_matrix(self, points: np.ndarray) -> sparse.csr_array:
        """Return the matrix from nodes to points. One just outside takes the nearest cell's."""
        cells, local = self.locate(points)
        geometry = self.mesh.points[self.mesh.cells[cells]]
        for _ in range(4):  # Newton's method, for cells with a curved side
            values, gradients = _shape_functions(local)
            misfit = points - np.einsum("pk,pkd->pd", values, geometry)
            step = np.linalg.solve(
                np.einsum("pkr,pkd->pdr", gradients, geometry), misfit[..., None]
            )
            local = local + np.clip(step[..., 0], -0.5, 0.5)
        columns = self.node_of[self.mesh.cells[cells]]
        return stencil_matrix(columns, _shape_functions(local)[0], len(self.nodes))

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the straight cell that each point is deepest in, and its coordinates there."""
        corners = self.mesh.points[self.mesh.cells[:, :3]]
        inverses = np.linalg.inv(corners[:, 1:] - corners[:, :1])
        tree = KDTree(corners.mean(axis=1))
        cells, local = np.zeros(len(points), int), np.zeros((len(points), 2))
        rows = np.arange(len(points))
        for candidates in (3, 12, 48):
            near = tree.query(points[rows], [*range(1, 1 + min(candidates, len(corners)))])[1]
            tried = np.einsum(
                "pcd,pcdr->pcr", points[rows, None] - corners[near, 0], inverses[near]
            )
            depth = np.minimum(tried.min(axis=-1), 1 - tried.sum(axis=-1))
            best = np.arange(len(rows)), depth.argmax(axis=1)
            cells[rows], local[rows] = near[best], tried[best]
            rows = rows[depth[best] < -1e-9]
        return cells, local


def _shape_functions(local: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values (points, 6) and gradients (points, 6, 2), on the reference triangle."""
    bary = np.c_[1 - local.sum(axis=1), local]  # barycentric coordinates
    grads = np.array([[-1, -1], [1, 0], [0, 1]])
    first, second = np.transpose(TRIANGLE_EDGES)
    values = np.c_[bary * (2 * bary - 1), 4 * bary[:, first] * bary[:, second]]
    middles = bary[:, first, None] * grads[second] + bary[:, second, None] * grads[first]
    return values, np.concatenate([(4 * bary - 1)[..., None] * grads, 4 * middles], axis=1)


@lru_cache(maxsize=32)
def _transfer_matrix(source: _Triangulation, target: "_Triangulation | Points") -> sparse.csr_array:
    return source.interpolation_matrix(
        target.to_array() if isinstance(target, Points) else target.nodes
    )


class TriangleDiscretisation(LagrangeDiscretisation):
    """Triangle meshes of a region, each made when it is first needed and named by `(nodes,)`.

    The meshes are not nested. Edges follow the zeros of `jumps`, and the boundary has a node on
    those of `changes`. A constant function may have the shape (1,).
    """

    def __init__(
        self, domain: Domain, region: PlaneRegion, jumps: list[Expr], changes: list[Expr]
    ) -> None:
        self.domain, self.ndim, self.region = domain, 1, region
        self._geometry = MeshGeometry.from_region(region, jumps, changes)
        self.aligned_level_sets = self._geometry.aligned_level_sets
        self._by_size: dict[int, _Triangulation] = {}
        self._sizes: dict[int, int] = {}
        self._lock = RLock()

    def _size_of(self, refinements: int) -> int:
        """Return the number of nodes after so many refinements, and make that mesh if it is new."""
        with self._lock:
            if refinements not in self._sizes:
                factor = defaults.MESH_SPACING_RATIO**-refinements
                mesh = triangulate(self.domain, self.region, self._geometry, factor)
                triangulation = _Triangulation(self.domain, mesh)
                self._sizes[refinements] = len(triangulation.nodes)
                self._by_size.setdefault(len(triangulation.nodes), triangulation)
            return self._sizes[refinements]

    def _hierarchy_sizes(self) -> Iterator[int]:
        return map(self._size_of, count())

    def _mesh(self, shape: Shape) -> _Triangulation:
        return self._by_size[shape[0]]

    def boundary_curves(self) -> Sequence[Curve]:
        """Return the boundary, cut where a condition changes or an interface meets it."""
        return self._geometry.boundary

    def points(self, shape: Shape) -> Points:
        """Return the cells' corners and the midpoints of their edges, as scattered points."""
        return Points.from_array(self.domain, self._mesh(shape).nodes)

    def weights(self, shape: Shape) -> np.ndarray:
        """Return the lumped mass of the straight cells, which is a rule of second order."""
        return np.ones(1) if shape == (1,) else self._mesh(shape).weights

    def resize(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Interpolate at the other mesh's nodes."""
        if values.shape[-1] in (1, shape[0]):
            return np.broadcast_to(values, (*values.shape[:-1], *shape))
        matrix = _transfer_matrix(self._mesh(values.shape[-1:]), self._mesh(shape))
        return apply_sparse(matrix, values)

    def interpolation_matrix(self, shape: Shape, points: Points) -> sparse.csr_array:
        """Return the matrix (points, nodes) that evaluates a function of this level."""
        return _transfer_matrix(self._mesh(shape), points)

    def cells(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's nodes (cells, 6), and their positions in that cell (cells, 6, 2)."""
        level = self._mesh(shape)
        return level.node_of[level.mesh.cells], level.mesh.points[level.mesh.cells]

    def locate(self, shape: Shape, points: np.ndarray) -> np.ndarray:
        """Return the cell that each of (points, 2) is in, or a near one if it is outside."""
        return self._mesh(shape).locate(points)[0]

    def interpolate(self, values: np.ndarray, points: Points) -> np.ndarray:
        """Evaluate each cell's polynomial. A point just outside takes the nearest cell's."""
        flat = apply_sparse(self.interpolation_matrix(values.shape[-1:], points), values)
        return flat.reshape(*values.shape[:-1], *points.shape)

    def second_differences(self, values: np.ndarray) -> np.ndarray:
        """Return the second difference along each edge at its midpoint, and 0 at corners."""
        return apply_sparse(self._mesh(values.shape[-1:]).second_differences, values)

    def fit_shape(self, shape: Shape, max_points: float = math.inf) -> Shape:
        """Return the first mesh with this many nodes, making each coarser one on the way."""
        if shape[0] in self._by_size and shape[0] <= max_points:
            return shape
        sizes = self._hierarchy_sizes()
        size = next(sizes)
        while size < shape[0] and (following := next(sizes)) <= max_points:
            size = following
        return (size,)

    def scaled_shape(self, shape: Shape, factor: float) -> Shape:
        """Return a finer or coarser mesh. Past the limit on nodes, return only a count of them."""
        nodes = math.ceil(shape[0] * factor**defaults.NODE_GROWTH_EXPONENT)
        return (nodes,) if nodes > limits.ELEMENT_NODES[2] else self.fit_shape((nodes,))

    def shape_for_counts(self, counts: Shape) -> Shape:
        """Return a mesh as fine as the finer axis asks. Raise `InputError` if it is too large."""
        spacing = 2 * min(np.divide(self.domain.lengths, counts)) / defaults.NODES_PER_GRID_POINT
        if 5 * self.region.area.area / spacing**2 > limits.ELEMENT_NODES[2] / 2:
            raise InputError(
                f"The problem has a feature of about {spacing:.2g} across, too narrow for the "
                f"limit of {limits.ELEMENT_NODES[2]} nodes. Widen it, or shrink the domain."
            )
        refinements = math.log(coarsest_spacing(self.region) / spacing, defaults.MESH_SPACING_RATIO)
        return (self._size_of(max(0, math.ceil(refinements))),)

    def _refine_for(self, shape: Shape, values: np.ndarray) -> Shape:
        return self.scaled_shape(shape, defaults.TRIANGLE_SEARCH_FACTOR)

    def elements(self, shape: Shape) -> FiniteElements:
        """Return the elements, whose edges curve along the boundary and the interfaces."""
        return self._mesh(shape).elements

    def subspace(self, axes: tuple[str, ...]) -> Discretisation:
        """Return uniform elements on the region's extent along one axis, or these for both."""
        if axes == self.domain.axes:
            return self
        return TensorProductDiscretisation(self.domain.sub_box(axes), [])

    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        """Evaluate functions of one axis at the nodes of a mesh that is finer than `shape`."""
        if (subspace := self.subspace(axes)) is self:
            return values
        nodes = self.points(self.oversampled_shape(shape))
        return subspace.interpolate(values, nodes.with_domain(subspace.domain))

    def layout(self, shape: Shape) -> MeshLayout:
        """Return the mesh's points (points, 2) and cells (cells, 6)."""
        mesh = self._mesh(shape).mesh
        return mesh.points, mesh.cells

    def restore_layout(self, layout: MeshLayout) -> None:
        """Add the stored mesh as a level, in place of any with as many nodes."""
        stored = _Triangulation(self.domain, Mesh(*layout))
        self._by_size[len(stored.nodes)] = stored
