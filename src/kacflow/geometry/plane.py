"""A region of the plane, bounded by straight edges and circular arcs. Shapely holds its area."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import shapely

from kacflow.geometry.base import NEAR_BOUNDARY_RTOL, BoundaryPrimitive, Geometry
from kacflow.geometry.mesh import Mesh

CURVE_RTOL = 1e-5  # of the region's size; a circle is held as a polygon that is closer than this


@dataclass(frozen=True, eq=False)
class Curve:
    """A straight edge, or a smooth curve as a fine line of points."""

    points: np.ndarray  # (n, 2)
    names: frozenset[str] = frozenset()
    centre: tuple[float, float] | None = None  # if it is part of a circle
    radius: float = 0.0  # of that circle

    @cached_property
    def line(self) -> shapely.LineString:
        """The curve as Shapely holds it, for this package and the mesher."""
        return shapely.LineString(self.points)

    @property
    def length(self) -> float:
        """The length along the curve."""
        return float(self.line.length)

    @property
    def area_error(self) -> float:
        """The share of a circle's area that its polygon leaves out, or 0 for a straight edge."""
        if self.centre is None:
            return 0.0
        chord = np.linalg.norm(np.diff(self.points, axis=0), axis=1).max()
        return float((chord / np.linalg.norm(self.points - self.centre, axis=1).max()) ** 2 / 6)

    @cached_property
    def sagitta(self) -> float:
        """The furthest that the true circle is from its polygon, or 0 for any other curve."""
        return self.radius - self.line.distance(shapely.Point(self.centre)) if self.centre else 0.0

    @property
    def midpoint(self) -> np.ndarray:
        """The point halfway along the curve, (2,)."""
        return self.interpolate(np.array([0.5]))[0]

    def interpolate(self, fractions: np.ndarray) -> np.ndarray:
        """Return the points (n, 2) at these fractions of the length."""
        points = shapely.line_interpolate_point(self.line, fractions, normalized=True)
        return np.asarray(shapely.get_coordinates(points))


@dataclass(frozen=True, eq=False)
class PlaneRegion(Geometry):
    """An area, and the named curves around it. A curve that is among `open_curves` is open."""

    area: shapely.Geometry
    curves: tuple[Curve, ...]
    names: tuple[str, ...]
    group_errors: dict[str, str] = field(default_factory=dict)  # why a mesh's group is unusable
    open_curves: frozenset[Curve] = frozenset()

    def __post_init__(self) -> None:
        shapely.prepare(self.area)

    @property
    def bounds(self) -> np.ndarray:
        """The bounding box, (2, 2): each axis's low and high end."""
        return np.asarray(shapely.bounds(self.area).reshape(2, 2).T)

    @property
    def shape_error(self) -> float:
        """The largest relative error in the area of any circle, which is held as a polygon."""
        return max(curve.area_error for curve in self.curves)

    def volume_fraction(self, bounds: np.ndarray) -> float:
        """Return the region's area over that of the box."""
        return float(self.area.area / np.prod(np.ptp(bounds, axis=1)))

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return (...,): whether points (..., 2) lie strictly inside. Circles are polygons."""
        return np.asarray(shapely.contains_xy(self.area, points[..., 0], points[..., 1]))

    def intersects(self, points: np.ndarray) -> np.ndarray:
        """Return (...,): whether points (..., 2) lie inside or exactly on the edge."""
        return np.asarray(shapely.intersects_xy(self.area, points[..., 0], points[..., 1]))

    def covers(self, points: np.ndarray) -> np.ndarray:
        """Return whether each point lies inside, or within `NEAR_BOUNDARY_RTOL` of the region."""
        result = self.intersects(points)
        others = shapely.points(points[~result])
        result[~result] = shapely.dwithin(self.area, others, NEAR_BOUNDARY_RTOL * self._size)
        return result

    @property
    def covering_edges(self) -> np.ndarray:
        """The edges of a polygon just within all that it `covers`, (2 ends, 2 axes, edges)."""
        margin = NEAR_BOUNDARY_RTOL * self._size
        grown = shapely.simplify(self.area.buffer(0.8 * margin, quad_segs=2), 0.15 * margin)
        rings = map(shapely.get_coordinates, shapely.get_rings(shapely.get_parts(grown)))
        return np.concatenate([[ring[:-1].T, ring[1:].T] for ring in rings], axis=2)

    def project_to_edge(self, points: np.ndarray) -> np.ndarray:
        """Return the nearest point on any curve, (points, 2)."""
        lines = shapely.shortest_line(self.area.boundary, shapely.points(points))
        return np.asarray(shapely.get_coordinates(lines)[::2])

    def triangles(self) -> Mesh:
        """Return triangles of any shape that fill the region, to integrate over."""
        cells = shapely.get_parts(shapely.constrained_delaunay_triangles(self.area))
        points = shapely.get_coordinates(cells).reshape(-1, 4, 2)[:, :3].reshape(-1, 2)
        for curve in (curve for curve in self.curves if curve.centre):
            # A circle's polygon is grown until it has the circle's area.
            on_arc = np.isin(points @ (1, 1j), curve.points @ (1, 1j))
            points[on_arc] += (points[on_arc] - curve.centre) * curve.area_error / 2
        return Mesh("triangle", 1, points, np.arange(len(points)).reshape(-1, 3))

    def segments(self) -> Mesh:
        """Return the curves as cells of order 2, to integrate along."""
        rows = []
        for curve in self.curves:
            first, last = curve.points[:-1], curve.points[1:]
            middles = (first + last) / 2
            if curve.centre:
                radius = np.linalg.norm(curve.points - curve.centre, axis=1).max()
                radial = middles - curve.centre
                middles = curve.centre + radial * radius / np.linalg.norm(radial, axis=1)[:, None]
            rows.append(np.stack([first, last, middles], axis=1))
        points = np.concatenate(rows).reshape(-1, 2)
        return Mesh("interval", 2, points, np.arange(len(points)).reshape(-1, 3))

    def boundary_masks(
        self, points: np.ndarray, depth: float
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return masks of the points within `CURVE_RTOL` of a curve. `depth` is not used."""
        curves, tolerance = self._boundary_curves, CURVE_RTOL * self._size
        tree = shapely.STRtree([curve.line for curve in curves])
        # Beside a tiny hole, that tolerance would reach far into the region.
        tolerances = np.array(
            [min(tolerance, 1e-3 * c.length) if c.line.is_closed else tolerance for c in curves]
        )
        # A circle that is far larger than the region is further than that from its polygon.
        tolerances = np.maximum(tolerances, [2 * curve.sagitta for curve in curves])
        rows, near = tree.query(shapely.points(points), "dwithin", tolerances.max(initial=0))
        located = shapely.points(points[rows])
        close = shapely.dwithin(tree.geometries[near], located, tolerances[near])
        rows, near = rows[close], near[close]
        masks = {name: np.zeros(len(points), bool) for name in self.names}
        for name, mask in masks.items():
            mask[rows[np.array([name in curve.names for curve in curves], bool)[near]]] = True
        return np.isin(np.arange(len(points)), rows), masks

    def sample_boundary(
        self, bounds: np.ndarray, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Divide half of the points among the curves by length, and half equally."""
        curves = self._boundary_curves
        lengths = np.array([curve.length for curve in curves])
        counts = 2 + count * (lengths / lengths.sum() + 1 / len(curves)) / 2
        parts = [self._on_curve(c, rng.random(int(n))) for c, n in zip(curves, counts, strict=True)]
        in_plane, normals = map(np.concatenate, zip(*parts, strict=True))
        points = rng.uniform(bounds[:, :1], bounds[:, 1:], (len(bounds), len(in_plane))).T
        points[:, :2] = in_plane
        return points, normals

    def normals_at(self, points: np.ndarray) -> np.ndarray:
        """Return each point's normal, on open curves too. At a corner it is the last curve's."""
        normals, located = np.full(points.shape, np.nan), shapely.points(points)
        for curve in self.curves:
            near = shapely.dwithin(curve.line, located, NEAR_BOUNDARY_RTOL * self._size)
            if count := int(near.sum()):
                located_at = shapely.line_locate_point(curve.line, located[near], normalized=True)
                # Points at a corner cannot tell which side is inside, so others outvote them.
                fractions = np.append(located_at, np.linspace(0.1, 0.9, 2 * count + 1))
                normals[near] = self._on_curve(curve, fractions)[1][:count]
        return normals

    def boundary_primitives(self) -> list[BoundaryPrimitive]:
        """Return an arc or a straight edge for each curve that is not open."""
        return [self._arc(c) if c.centre else self._edge(c) for c in self._boundary_curves]

    @property
    def _size(self) -> float:
        return float(np.ptp(self.bounds, axis=1).max())

    @property
    def _boundary_curves(self) -> list[Curve]:
        return [curve for curve in self.curves if curve not in self.open_curves]

    def _on_curve(self, curve: Curve, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points at these fractions of a curve, and their outward normals."""
        points = curve.interpolate(fractions)
        if curve.centre is None:
            along = curve.points[-1] - curve.points[0]
            across = np.array([along[1], -along[0]]) / np.linalg.norm(along)
            normals = np.tile(across, (len(points), 1))
        else:
            radial = points - curve.centre
            normals = radial / np.linalg.norm(radial, axis=1)[:, None]
        inward = self.contains(points + 1e-7 * self._size * normals)
        if curve.centre is not None:
            radius = np.linalg.norm(curve.points - curve.centre, axis=1).max()
            points = curve.centre + radius * normals
        return points, -normals if inward.mean() > 0.5 else normals

    def _probe_distance(self, curve: Curve) -> float:
        """Return a step off the curve that is short enough to tell which side is inside."""
        return 1e-4 * min(curve.length, math.sqrt(self.area.area))

    def _arc(self, curve: Curve) -> BoundaryPrimitive:
        centre, middle = np.array(curve.centre), curve.midpoint
        radius = float(np.linalg.norm(curve.points[0] - centre))
        outward = (middle - centre) / np.linalg.norm(middle - centre)
        is_hole = self.contains(middle + self._probe_distance(curve) * outward)
        cosine = -2.0 if curve.line.is_closed else math.cos(curve.length / radius / 2)
        return BoundaryPrimitive(
            anchor=centre,
            inward_normal=outward,
            tangent=np.zeros(2),
            radius=-radius if is_hole else radius,
            extent=(cosine, cosine),
            overhangs=(False, False),
            names=curve.names,
        )

    def _edge(self, curve: Curve) -> BoundaryPrimitive:
        (first, last), step = curve.points[[0, -1]], self._probe_distance(curve)
        tangent = (last - first) / curve.length
        left = np.array([-tangent[1], tangent[0]])
        beyond = shapely.points([first - step * tangent, last + step * tangent])
        return BoundaryPrimitive(
            anchor=first,
            inward_normal=left if self.contains(curve.midpoint + step * left) else -left,
            tangent=tangent,
            radius=0.0,
            extent=(0.0, curve.length),
            overhangs=tuple(shapely.distance(self.area, beyond) > step / 100),
            names=curve.names,
        )
