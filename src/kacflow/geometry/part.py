"""A solid in three dimensions, as its mesh describes it."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kacflow.errors import InputError
from kacflow.geometry.base import NEAR_BOUNDARY_RTOL, BoundaryPrimitive, Geometry
from kacflow.geometry.mesh import Location, Mesh

_ROUNDING_RTOL = 1e-9  # of the part's size
_LAYER_RTOL = 1e-3  # of the thinnest cell at the boundary: what is deeper than this is inside
_SMOOTH_ANGLE = np.radians(50)  # flat facets that meet at less may stand for a curved surface
_CURVED_ERROR = 0.2  # of a facet's bulge, over its order squared; a parabola on 90° leaves 0.04


@dataclass(frozen=True, eq=False)
class Part(Geometry):
    """What a three-dimensional mesh fills.

    Attributes:
        mesh: Its surfaces name pieces of the boundary.
        holes: Those of its surfaces that are no part of the `outline`.
        is_generated: Whether it was meshed from solids or a CAD file. In a user's own mesh, flat
            facets may stand for a curved surface.
        group_errors: Why a mesh's surface is unusable.
        selections: More pieces of the boundary, as masks of the cells of `surface`.
        shape_error: The largest relative error in the area of a curved face that was meshed. No
            refinement removes it. A user's own mesh is taken to be the part, and has none.
    """

    mesh: Mesh
    holes: tuple[str, ...] = ()
    is_generated: bool = False
    group_errors: dict[str, str] = field(default_factory=dict)
    selections: dict[str, np.ndarray] = field(default_factory=dict)
    shape_error: float = 0.0

    @cached_property
    def surface(self) -> Mesh:
        """The boundary's facets as cells, in the order of `mesh.boundary_facets`."""
        return self.mesh.facet_mesh(self.mesh.boundary_facets)

    @property
    def pieces(self) -> dict[str, np.ndarray]:
        """A mask of the cells of `surface` for each named piece of the boundary."""
        return self._own_pieces | self.selections

    @property
    def names(self) -> tuple[str, ...]:
        """The surfaces, the `outline`, and those sides of the box in which a flat face lies."""
        return tuple(self._own_pieces)

    @cached_property
    def _own_pieces(self) -> dict[str, np.ndarray]:
        surface = self.surface
        named = {name: surface.in_region(name) for name in surface.regions}
        outline = np.ones(len(surface.cells), bool)
        for hole in self.holes:
            outline &= ~named[hole]
        implied = {"outline": outline}
        nodes = surface.points[surface.cells]
        for index, (axis, ends) in enumerate(zip("xyz", self.mesh.bounds, strict=True)):
            for side, end in zip(("min", "max"), ends, strict=True):
                gaps = np.abs(nodes[..., index] - end).max(axis=1)
                implied[f"{axis}_{side}"] = outline & (gaps <= self._tolerance(1e-6))
        taken = {*self.mesh.surfaces, *self.mesh.regions}
        named |= {name: mask for name, mask in implied.items() if name not in taken}
        return {name: mask for name, mask in named.items() if mask.any()}

    def volume_fraction(self, bounds: np.ndarray) -> float:
        """Return the part's volume over that of the box."""
        return float(self.mesh.measures.sum() / np.prod(np.ptp(bounds, axis=1)))

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return whether each point lies in a cell, and not on the boundary."""
        inside = self._is_in_cell(points)
        rows = np.flatnonzero(inside)
        inside[rows[self.surface.cells_near(points[rows], self._tolerance(0)).rows]] = False
        return inside

    def covers(self, points: np.ndarray) -> np.ndarray:
        """Return whether each point lies in a cell, or on the surface that the mesh stands for."""
        covered = self._is_in_cell(points)
        others = np.flatnonzero(~covered)
        covered[others[self._near_surface(points[others]).rows]] = True
        return covered

    def boundary_masks(
        self, points: np.ndarray, depth: float
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return masks of the points within `depth` of a facet, or less beside a thin layer."""
        near = self.surface.cells_near(points, self._tolerance(depth))

        def mask_of(rows: np.ndarray) -> np.ndarray:
            mask = np.zeros(len(points), bool)
            mask[rows] = True
            return mask

        masks = {name: mask_of(near.rows[cells[near.cells]]) for name, cells in self.pieces.items()}
        return mask_of(near.rows), masks

    def sample_boundary(
        self, bounds: np.ndarray, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Divide half of the points by area, and half equally among the sets of names."""
        areas = self.surface.measures
        kinds = np.unique(np.array([*self.pieces.values()]).T, axis=0, return_inverse=True)[1]
        totals = np.bincount(kinds, areas)
        counts = 2 + count * (totals / totals.sum() + 1 / len(totals)) / 2
        facets = np.concatenate(
            [
                rng.choice(len(areas), int(each), p=areas * (kinds == kind) / totals[kind])
                for kind, each in enumerate(counts)
            ]
        )
        local = rng.random((len(facets), 2))
        is_outside = self.surface.element.depth(local) < 0  # the other half of a triangle's square
        local[is_outside] = 1 - local[is_outside]
        points = rng.uniform(bounds[:, :1], bounds[:, 1:], (len(bounds), len(facets))).T
        points[:, :3] = self.surface.map_each(local, facets)[0]
        return points, self.facet_normals(local, facets)

    def normals_at(self, points: np.ndarray) -> np.ndarray:
        """Return the normal of the nearest facet. On an edge it is that of either face."""
        near = self._near_surface(points)
        order = np.lexsort([near.distance, near.rows])
        best = order[np.diff(near.rows[order], prepend=-1) > 0]
        normals = np.full(points.shape, np.nan)
        if len(best):
            local = self.surface.element.clamp(near.local[best])
            normals[near.rows[best]] = self.facet_normals(local, near.cells[best])
        return normals

    def boundary_primitives(self) -> list[BoundaryPrimitive]:
        """Raise `InputError`, since the distance to a mesh has no closed form."""
        raise InputError(
            "Particles need a box or a shape in the plane, and this domain is a 3D part. Leave "
            "training.method out, so that elements solve it."
        )

    def facet_normals(self, local: np.ndarray, facets: np.ndarray) -> np.ndarray:
        """Return (points, 3): the outward unit normal at one reference point of each facet."""
        tangents = self.surface.map_each(local, facets)[1]
        normals = np.cross(tangents[..., 0], tangents[..., 1]) * self._orientations[facets, None]
        return np.asarray(normals / np.linalg.norm(normals, axis=1, keepdims=True))

    @cached_property
    def _orientations(self) -> np.ndarray:
        """1 for each facet whose tangents' cross product points out, and otherwise -1."""
        element, centre = self.mesh.element, self.surface.element.centre
        cells, sides = self.mesh.cell_and_side(self.mesh.boundary_facets)
        local = element.on_facets(centre)[sides, 0]
        jacobians = self.mesh.map_each(local, cells)[1]
        outward = np.einsum("pad,pd->pa", jacobians, local - element.centre)
        tangents = self.surface.jacobians(centre)[:, 0]
        return np.asarray(np.sign(np.linalg.det(np.dstack([tangents, outward]))))

    @cached_property
    def _size(self) -> float:
        return float(np.ptp(self.mesh.bounds, axis=1).max())

    @cached_property
    def thinnest_layer(self) -> float:
        """A little less than the least height of a cell over its facet on the boundary."""
        cells = self.mesh.cell_and_side(self.mesh.boundary_facets)[0]
        return float((self.mesh.measures[cells] / self.surface.measures).min())

    def _tolerance(self, depth: float) -> float:
        """Return a distance of `depth` sizes, kept above rounding and well within every layer."""
        wanted = min(depth * self._size, _LAYER_RTOL * self.thinnest_layer)
        return max(wanted, _ROUNDING_RTOL * self._size)

    def _is_in_cell(self, points: np.ndarray) -> np.ndarray:
        inside = np.zeros(len(points), bool)
        inside[self.mesh.cells_near(points, self._tolerance(0)).rows] = True
        return inside

    @property
    def cell_reaches(self) -> np.ndarray:
        """How far outside each cell a point is still covered, (cells,)."""
        errors = np.zeros(len(self.mesh.cells))
        cells = self.mesh.cell_and_side(self.mesh.boundary_facets)[0]
        np.maximum.at(errors, cells, self.surface_errors)
        return NEAR_BOUNDARY_RTOL * self._size + errors

    def _near_surface(self, points: np.ndarray) -> Location:
        """Pair points with the facets that they lie on, up to a user's rounding and the mesh's."""
        reach = NEAR_BOUNDARY_RTOL * self._size + self.surface_errors
        near = self.surface.cells_near(points, float(reach.max()))
        return Location(*(column[near.distance <= reach[near.cells]] for column in near))

    @cached_property
    def surface_errors(self) -> np.ndarray:
        """How far each facet may be from the surface that it stands for."""
        surface = self.surface
        nodes, corners = surface.points[surface.cells], surface.points[surface.corners]
        flat = surface.element.linear.values(surface.element.nodes) @ corners
        bulges = np.linalg.norm(nodes - flat, axis=2).max(axis=1)
        if self.is_generated or bulges.max() > self._tolerance(1e-6):
            return np.asarray(bulges * _CURVED_ERROR / surface.order**2)
        # A chord's sagitta is a fraction of its length times the angle to the next chord.
        count = len(surface.cells)
        normals = self.facet_normals(surface.element.centre.repeat(count, 0), np.arange(count))
        edges = np.diff(corners[:, surface.element.facet_corners], axis=2)[:, :, 0]
        widths = 2 * surface.measures[:, None] / np.linalg.norm(edges, axis=2)
        across = surface.opposite_facets.reshape(widths.shape)
        cosines = np.einsum("fa,fea->fe", normals, normals[surface.cell_and_side(across)[0]])
        angles = np.arccos(cosines.clip(-1, 1))
        sagittas = angles * np.minimum(widths, widths.ravel()[across]) / 2
        return np.asarray((sagittas * (angles < _SMOOTH_ANGLE) * (across >= 0)).max(axis=1))
