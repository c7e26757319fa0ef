"""Functions on a plane region: quadratic elements on ever finer triangulations of it."""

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

_REFINEMENT_RATIO = 1.25  # the ratio of one mesh's spacing to the next's
_LUMPED_WEIGHTS = np.repeat([1 / 19, 16 / 57], 3)  # of a cell: the diagonal of its mass matrix


@dataclass(frozen=True, eq=False)
class _Triangulation:
    domain: Domain
    mesh: Mesh

    @cached_property
    def node_of(self) -> np.ndarray:
        """For each of the mesh's points. Those on opposite periodic sides share a node."""
        if not self.domain.periodic:
            return np.arange(len(self.mesh.points))
        phases = self.to_unit_box(self.mesh.points)
        wraps = np.isin(self.domain.axes, self.domain.periodic)
        far = wraps & (phases > 1 - COORDINATE_RTOL)
        distance, image = KDTree(phases).query(phases - far)
        near_side = (wraps & (phases < COORDINATE_RTOL)).sum(axis=0)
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
        shares = np.outer(areas / areas.sum(), _LUMPED_WEIGHTS)
        return np.bincount(self.node_of[self.mesh.cells].ravel(), shares.ravel())

    @cached_property
    def second_differences(self) -> sparse.csr_array:
        cells, size = self.node_of[self.mesh.cells], len(self.nodes)
        columns, weights = np.zeros((size, 3), int), np.zeros((size, 3))
        for middle, side in enumerate(TRIANGLE_EDGES, 3):
            columns[cells[:, middle]], weights[cells[:, middle]] = (
                cells[:, [middle, *side]],
                (-2, 1, 1),
            )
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
        """From nodes to these points. One just outside takes the nearest cell's polynomial."""
        cells, local = self._locate(points)
        geometry = self.mesh.points[self.mesh.cells[cells]]
        for _ in range(4):  # Newton's method, for cells with a curved side
            values, slopes = _shape_functions(local)
            misfit = points - np.einsum("pk,pkd->pd", values, geometry)
            step = np.linalg.solve(np.einsum("pkr,pkd->pdr", slopes, geometry), misfit[..., None])
            local = local + np.clip(step[..., 0], -0.5, 0.5)
        return stencil_matrix(
            self.node_of[self.mesh.cells[cells]], _shape_functions(local)[0], len(self.nodes)
        )

    def _locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The straight cell that each point is deepest in, and its coordinates there."""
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
    """(points, 6) and (points, 6, 2)."""
    shares = np.c_[1 - local.sum(axis=1), local]
    slopes = np.array([[-1, -1], [1, 0], [0, 1]])
    first, second = np.transpose(TRIANGLE_EDGES)
    values = np.c_[shares * (2 * shares - 1), 4 * shares[:, first] * shares[:, second]]
    middles = shares[:, first, None] * slopes[second] + shares[:, second, None] * slopes[first]
    return values, np.concatenate([(4 * shares - 1)[..., None] * slopes, 4 * middles], axis=1)


@lru_cache(maxsize=32)
def _transfer_matrix(source: _Triangulation, target: "_Triangulation | Points") -> sparse.csr_array:
    return source.interpolation_matrix(
        target.to_array() if isinstance(target, Points) else target.nodes
    )


class TriangleDiscretisation(LagrangeDiscretisation):
    """A ladder of meshes, each made when it is first needed and known by its count of nodes."""

    def __init__(
        self, domain: Domain, region: PlaneRegion, jumps: list[Expr], changes: list[Expr]
    ) -> None:
        self.domain, self.ndim, self.region = domain, 1, region
        self.lines = MeshGeometry.from_region(region, jumps, changes)
        self.aligned_level_sets = self.lines.aligned_level_sets
        self._by_size: dict[int, _Triangulation] = {}
        self._sizes: dict[int, int] = {}
        self._lock = RLock()

    def _size_of(self, rung: int) -> int:
        with self._lock:
            if rung not in self._sizes:
                made = _Triangulation(
                    self.domain,
                    triangulate(self.domain, self.region, self.lines, _REFINEMENT_RATIO**-rung),
                )
                self._sizes[rung] = len(made.nodes)
                self._by_size.setdefault(len(made.nodes), made)
            return self._sizes[rung]

    def _hierarchy_sizes(self) -> Iterator[int]:
        return map(self._size_of, count())

    def _mesh(self, shape: Shape) -> _Triangulation:
        return self._by_size[shape[0]]

    def boundary_curves(self) -> Sequence[Curve]:
        return self.lines.walls

    def points(self, shape: Shape) -> Points:
        return Points.from_array(self.domain, self._mesh(shape).nodes)

    def weights(self, shape: Shape) -> np.ndarray:
        return np.ones(1) if shape == (1,) else self._mesh(shape).weights

    def resize(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        if values.shape[-1] in (1, shape[0]):
            return np.broadcast_to(values, (*values.shape[:-1], *shape))
        return apply_sparse(
            _transfer_matrix(self._mesh(values.shape[-1:]), self._mesh(shape)), values
        )

    def interpolate(self, values: np.ndarray, points: Points) -> np.ndarray:
        flat = apply_sparse(_transfer_matrix(self._mesh(values.shape[-1:]), points), values)
        return flat.reshape(*values.shape[:-1], *points.shape)

    def second_differences(self, values: np.ndarray) -> np.ndarray:
        return apply_sparse(self._mesh(values.shape[-1:]).second_differences, values)

    def fit_shape(self, shape: Shape, most_points: float = math.inf) -> Shape:
        if shape[0] in self._by_size and shape[0] <= most_points:
            return shape
        ladder = self._hierarchy_sizes()
        size = next(ladder)
        while size < shape[0] and (following := next(ladder)) <= most_points:
            size = following
        return (size,)

    def scaled_shape(self, shape: Shape, factor: float) -> Shape:
        wanted = math.ceil(shape[0] * factor**1.5)  # nodes near features grow more slowly
        return (wanted,) if wanted > limits.ELEMENT_NODES[2] else self.fit_shape((wanted,))

    def shape_for_counts(self, counts: Shape) -> Shape:
        spacing = 2 * min(np.divide(self.domain.lengths, counts)) / 1.5
        if 5 * self.region.area.area / spacing**2 > limits.ELEMENT_NODES[2] / 2:
            raise InputError(
                f"The problem has a feature of about {spacing:.2g} across, too narrow for the "
                f"limit of {limits.ELEMENT_NODES[2]} nodes. Widen it, or shrink the domain."
            )
        return (
            self._size_of(
                max(
                    0,
                    math.ceil(math.log(coarsest_spacing(self.region) / spacing, _REFINEMENT_RATIO)),
                )
            ),
        )

    def _refine_for(self, shape: Shape, values: np.ndarray) -> Shape:
        return self.scaled_shape(shape, 1.1)

    def elements(self, shape: Shape) -> FiniteElements:
        return self._mesh(shape).elements

    def subspace(self, axes: tuple[str, ...]) -> Discretisation:
        return (
            self
            if axes == self.domain.axes
            else TensorProductDiscretisation(self.domain.sub_box(axes), [])
        )

    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        if (own := self.subspace(axes)) is self:
            return values
        return own.interpolate(
            values, self.points(self.oversampled_shape(shape)).with_domain(own.domain)
        )

    def layout(self, shape: Shape) -> MeshLayout:
        mesh = self._mesh(shape).mesh
        return mesh.points, mesh.cells

    def restore_layout(self, layout: MeshLayout) -> None:
        stored = _Triangulation(self.domain, Mesh(*layout))
        self._by_size[len(stored.nodes)] = stored
