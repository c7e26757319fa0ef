"""The coarsest mesh of a nested hierarchy, and the corners at which its solutions are singular."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sympy import Expr

from kacflow.defaults import spaces as defaults
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.geometry.construction import box_region
from kacflow.geometry.corner_grading import grade_towards, singular_corners
from kacflow.geometry.mesh import Mesh
from kacflow.geometry.plane import PlaneRegion
from kacflow.problem.curved_meshes import curved_mesh
from kacflow.problem.domain import Domain
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.plane_curves import MeshGeometry
from kacflow.spaces.lagrange.poles import Poles


@dataclass(frozen=True, eq=False)
class FirstMesh:
    """Makes the coarsest mesh when it is first asked for, so that a saved run needs no mesher.

    Attributes:
        domain: Its shape, and any mesh of its own.
        jumps: Level-set functions whose zeros the cells should follow.
        changes: Level-set functions on whose zeros a part of the boundary ends.
        conditions: The pieces of the boundary that have conditions of their own.
        is_generated: Whether to triangulate the domain's shape, and not use its own mesh.
        is_graded: Whether triangles shrink towards the singular corners.
        poles: The sources towards which its cells shrink.
    """

    domain: Domain
    jumps: Sequence[Expr] = ()
    changes: Sequence[Expr] = ()
    conditions: Collection[str] = ()
    is_generated: bool = False
    is_graded: bool = False
    poles: Poles | None = None

    @cached_property
    def ungraded(self) -> Mesh:
        """The mesh from which every level's cells are split."""
        if self._is_solid_box:
            assert self.poles
            return self.poles.tetrahedra([*self.jumps, *self.changes])
        if self.is_generated:
            return curved_mesh(self._region, self.jumps, self.changes)
        assert self.domain.mesh is not None
        return self.domain.mesh

    @property
    def _is_solid_box(self) -> bool:
        return self.is_generated and len(self.domain.axes) == 3

    @property
    def _region(self) -> PlaneRegion:
        return self.domain.region or box_region(self.domain.bounds)

    @cached_property
    def traced_jumps(self) -> frozenset[Expr]:
        """Those of the jumps that a generated mesh follows."""
        if self._is_solid_box:
            return frozenset(level for level in self.jumps if len(names_in(level)) == 1)
        return MeshGeometry.from_region(self._region, list(self.jumps), []).aligned_level_sets

    @cached_property
    def mesh(self) -> Mesh:
        """The cells of the coarsest level."""
        mesh = self.ungraded
        if self.is_graded and len(self.corners):
            size = defaults.CORNER_SIZE_FACTOR * np.sqrt(mesh.measures.sum())
            size = max(size, defaults.MIN_CORNER_EDGE * max(self.domain.lengths))
            mesh = grade_towards(mesh, self.corners, defaults.CORNER_GRADING_RATIO, size)
        return self.poles.locate(mesh).graded(mesh) if self.poles else mesh

    @cached_property
    def corners(self) -> np.ndarray:
        """(corners, axes): where triangles have a re-entrant corner, or a condition changes."""
        mesh, domain = self.ungraded, self.domain
        if mesh.cell_type != "triangle":
            return np.empty((0, len(domain.axes)))
        facets = mesh.facet_mesh(mesh.boundary_facets)
        centres = facets.map(facets.element.centre)[:, 0]
        on_boundary, named = domain.geometry.boundary_masks(centres, COORDINATE_RTOL)
        labels = [on_boundary, *(named[name] for name in self.conditions if name in named)]
        evaluate = Evaluator(dict(zip(domain.axes, centres.T, strict=True)))
        for level in (*self.jumps, *self.changes):
            values = np.broadcast_to(evaluate(level), len(centres))
            rounding = COORDINATE_RTOL * np.ptp(values)
            labels += [values > rounding, values < -rounding]
        return singular_corners(mesh, np.transpose(labels))

    def is_too_small(self, mesh: Mesh) -> np.ndarray:
        """Return (cells,): those beside a corner that must not be split.

        Their children's sides would lie within rounding of both pieces of the boundary there.
        """
        least = defaults.MIN_CORNER_EDGE * max(self.domain.lengths)
        vertices, found = mesh.points[mesh.corners], np.zeros(len(mesh.cells), bool)
        for corner in self.corners:
            distances = np.linalg.norm(vertices - corner, axis=2)
            found |= np.sort(distances, axis=1)[:, 1] < least
        return found
