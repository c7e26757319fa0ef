"""Meshes that are graded towards *poles*: the fixed sources at which a field is infinite."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree
from sympy import Expr

from kacflow.defaults import sources as defaults
from kacflow.engine.bisection import bisect
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.geometry.bricks import box_mesh, box_tetrahedra
from kacflow.geometry.mesh import Mesh
from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.sources import Support
from kacflow.spaces.level_sets import zeros_along
from kacflow.spaces.sources import PlacedSupport

_NEAREST_SEGMENTS = 4


@dataclass(frozen=True, eq=False)
class Poles:
    """The points and lines among a problem's sources."""

    domain: Domain
    supports: tuple[Support, ...]

    def _segments(self, support: Support, mesh: Mesh) -> np.ndarray:
        """Return (segments, 2, axes). A point's two ends are the same."""
        facets = None
        if support.piece:
            sides = mesh.facet_mesh(facets := mesh.boundary_facets)
            centres = sides.map(sides.element.centre)[:, 0]
            # A piece that the geometry does not name may be anywhere on the boundary.
            named = self.domain.geometry.boundary_masks(centres, COORDINATE_RTOL)[1]
            facets = facets[named.get(support.piece, np.s_[:])]
        return PlacedSupport(support, self.domain, mesh, {}, facets).vertices[:, [0, -1]]

    def locate(self, mesh: Mesh) -> "PoleLocus":
        """Find them in a mesh of the domain."""
        return PoleLocus(self.domain, [self._segments(each, mesh) for each in self.supports])

    @cached_property
    def in_box(self) -> "PoleLocus":
        """Where they are, if the domain is a box."""
        count = round(4096 ** (1 / max(2, len(self.domain.axes))))
        return self.locate(
            box_mesh([np.linspace(low, high, count) for low, high in self.domain.bounds])
        )

    def grading(self) -> dict[str, list[float]]:
        """Return the edges that grade a box's tensor mesh, as fractions of each axis."""
        return self.in_box.edges(defaults.TENSOR_GRADING[len(self.domain.axes)])

    def tetrahedra(self, jumps: Sequence[Expr]) -> Mesh:
        """Return a 3D box's first mesh. It follows the jumps and the lines along its axes."""
        domain, lines = self.domain, []
        graded = self.in_box.edges(defaults.LINE_GRADING, lines_only=True)
        for axis, span in domain.intervals.items():
            levels = (level for level in jumps if names_in(level) == {axis})
            inner = [*graded[axis], *(z for lv in levels for z in zeros_along(lv, axis, span))]
            breaks = np.unique(np.clip(np.round([0, *inner, 1], 11), 0, 1))
            cells = max(2, defaults.BOX_CELLS * span.length / max(domain.lengths))
            counts = np.append(0, np.ceil(np.diff(breaks) * cells - 1e-6).clip(1).cumsum())
            fractions = np.interp(np.arange(counts[-1] + 1), counts, breaks)
            lines.append(span.low + span.length * fractions)
        return box_tetrahedra(lines)


@dataclass(frozen=True, eq=False)
class PoleLocus:
    """Each pole's segments, (segments, 2, axes)."""

    domain: Domain
    poles: list[np.ndarray]

    def distances(self, points: np.ndarray) -> np.ndarray:
        """Return (points,): that to the nearest pole, as a fraction of the domain's size."""
        domain, nearest = self.domain, np.full(len(points), np.inf)
        periods = np.where(np.isin(domain.axes, domain.periodic), domain.lengths, 0)
        for segments in (each for each in self.poles if len(each)):
            few = [*range(1, 1 + min(_NEAREST_SEGMENTS, len(segments)))]
            near = segments[KDTree(segments.mean(axis=1)).query(points, few)[1]]
            spans, offsets = near[:, :, 1] - near[:, :, 0], points[:, None] - near[:, :, 0]
            along = np.sum(spans * offsets, axis=2) / (np.sum(spans**2, axis=2) + 1e-300)
            gaps = offsets - along.clip(0, 1)[..., None] * spans
            gaps -= periods * np.rint(gaps / domain.lengths)
            nearest = np.minimum(nearest, np.linalg.norm(gaps, axis=2).min(axis=1))
        return np.asarray(nearest / max(domain.lengths))

    def importance(self, mesh: Mesh) -> np.ndarray:
        """Return (cells,): how much an error in the gradient there changes the field's values.

        A gradient's error has no bound at a pole, and hardly spreads from there.
        """
        distances = self.distances(mesh.map(mesh.element.centre)[:, 0])
        relative = np.minimum(1, distances / defaults.GRADED_EXTENT)
        return np.asarray(relative**2 * (distances > defaults.CORE_RADIUS[mesh.points.shape[1]]))

    def edges(self, grading: defaults.Grading, lines_only: bool = False) -> dict[str, list[float]]:
        """Return cell edges that close in on each pole, as fractions of each axis across it."""
        domain, (smallest, ratio, most) = self.domain, grading
        centres: dict[str, set[float]] = {axis: set() for axis in domain.axes}
        for segments in (each for each in self.poles if len(each)):
            is_across = _fixed_axes(segments, domain)
            is_line = is_across.sum() == 2 < len(domain.axes)
            if is_line or (is_across.all() and not lines_only):
                fractions = np.round((segments[0, 0] - domain.origins) / domain.lengths, 8)
                for index in np.flatnonzero(is_across):
                    centres[domain.axes[index]].add(fractions[index])
        wanted, edges = math.ceil(math.log(defaults.GRADED_EXTENT / smallest, ratio)), {}
        for axis, span in domain.intervals.items():
            count = min(wanted, max(1, most // (2 * len(centres[axis]) or 1)))
            # Where many poles share the edges, each gets fewer and wider cells.
            first, step = smallest * (wanted / count) ** 1.2, ratio ** ((wanted / count) ** 0.4)
            offsets = first * step ** np.arange(count) * max(domain.lengths) / span.length
            found = np.add.outer(sorted(centres[axis]), np.r_[offsets, -offsets]).ravel()
            edges[axis] = (found % 1 if axis in domain.periodic else found).tolist()
        return edges

    def graded(self, mesh: Mesh) -> Mesh:
        """Halve the simplices at the poles until they are small, or there are too many.

        The lines along a box's axes have long thin cells already.
        """
        domain, count, axes = self.domain, len(mesh.cells), len(self.domain.axes)
        poles = [each for each in self.poles if len(each)]
        if domain.is_box and axes == 3:
            poles = [each for each in poles if _fixed_axes(each, domain).sum() != 2]
        ends = np.array([segment[0] for each in poles for segment in each])
        while len(ends) and mesh.element.is_simplex:
            vertices = mesh.points[mesh.corners]
            centres = vertices.mean(axis=1)
            radii = np.linalg.norm(vertices - centres[:, None], axis=2).max(axis=1)
            radii /= max(domain.lengths)
            marked = PoleLocus(domain, poles).distances(centres) < defaults.REACH[axes] * radii
            marked[mesh.cells_near(ends, defaults.ON_SOURCE * max(domain.lengths)).cells] = True
            marked &= 2 * radii > defaults.POLE_CELL[axes]
            added = len(mesh.cells) - count + 3**axes * marked.sum()
            if not marked.any() or added > defaults.MAX_ADDED_CELLS[axes]:
                break
            mesh = bisect(mesh, marked)
        return mesh


def _fixed_axes(segments: np.ndarray, domain: Domain) -> np.ndarray:
    """Return (axes,): whether all of a pole has one coordinate along each."""
    return np.asarray(np.ptp(segments, axis=(0, 1)) < defaults.ON_SOURCE * max(domain.lengths))
