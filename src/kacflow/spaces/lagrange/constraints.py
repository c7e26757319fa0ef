"""The lines that a mesh must follow: the boundary, and the places where a coefficient jumps."""

from dataclasses import dataclass, replace
from itertools import pairwise

import contourpy
import numpy as np
import shapely
from shapely.ops import substring
from sympy import Expr

from kacflow.geometry.plane import Curve, PlaneRegion
from kacflow.spaces.evaluate import Evaluator

SNAP_RTOL = 1e-4  # of the region's size; ends that are nearer than this become one
_PROBE_SIZE, _MIN_CHORDS = 701, 600
_CORNER_COSINE = np.cos(np.radians(30))


@dataclass(frozen=True, eq=False)
class MeshGeometry:
    """Curves that meet only at their ends."""

    walls: list[Curve]
    interfaces: list[Curve]
    singular_points: (
        np.ndarray
    )  # (points, 2): corners that point inward, and where a condition changes
    aligned_level_sets: frozenset[Expr]

    @property
    def curves(self) -> list[Curve]:
        return [*self.walls, *self.interfaces]

    @classmethod
    def from_region(
        cls, region: PlaneRegion, jumps: list[Expr], changes: list[Expr]
    ) -> "MeshGeometry":
        """The zeros of `jumps` cross the region. Those of `changes` only cut its boundary."""
        close = SNAP_RTOL * np.ptp(region.bounds, axis=1).max()
        contours = {level: _zero_contours(level, region, close) for level in (*jumps, *changes)}
        crossing = [curve for level in jumps for curve in contours[level]]
        cutting = [curve for level in changes for curve in contours[level]]
        walls = [part for wall in region.curves for part in _split(wall, crossing + cutting, close)]
        pieces = [
            part for curve in crossing for part in _split(curve, [*region.curves, *crossing], close)
        ]
        inner, interfaces = region.area.buffer(-close), list[Curve]()
        for piece in pieces:
            middle = piece.line.interpolate(0.5, normalized=True)
            if inner.contains(middle) and all(o.line.distance(middle) > close for o in interfaces):
                interfaces.append(piece)
        ends = np.unique([wall.points[end] for wall in walls for end in (0, -1)], axis=0)
        lines = shapely.MultiLineString([curve.points for curve in cutting])
        singular = _is_reentrant(ends, region, close) | shapely.dwithin(
            lines, shapely.points(ends), close
        )
        return cls(walls, interfaces, ends[singular], frozenset(lv for lv in jumps if contours[lv]))


def _zero_contours(level: Expr, region: PlaneRegion, close: float) -> list[Curve]:
    # Irrational margins keep the probe off round numbers.
    x, y = (
        np.linspace(a - (b - a) / np.pi**4, b + (b - a) / np.e**4, _PROBE_SIZE)
        for a, b in region.bounds
    )
    values = np.broadcast_to(
        Evaluator({"x": x, "y": y[:, None]})(level), (_PROBE_SIZE, _PROBE_SIZE)
    )
    curves, boundary = [], region.area.boundary
    for found in contourpy.contour_generator(x, y, values, line_type="Separate").lines(0):
        line = shapely.LineString(found)
        if 0 < line.length < _MIN_CHORDS * (x[1] - x[0]):
            line = _project_to_contour(
                line.segmentize(line.length / _MIN_CHORDS), level, x[1] - x[0]
            )
        points = shapely.get_coordinates(line.simplify(min(close, SNAP_RTOL * line.length) / 100))
        if (
            len(points) > 8
            and shapely.dwithin(boundary, shapely.points(points), close).mean() > 0.9
        ):
            continue
        steps = np.diff(points, axis=0)
        steps /= np.linalg.norm(steps, axis=1, keepdims=True) + 1e-300
        corners = 1 + np.flatnonzero(np.sum(steps[1:] * steps[:-1], axis=1) < _CORNER_COSINE)
        curves += [Curve(points[a : b + 1]) for a, b in pairwise([0, *corners, len(points) - 1])]
    return [curve for curve in curves if curve.line.length > close]


def _project_to_contour(line: shapely.LineString, level: Expr, reach: float) -> shapely.LineString:
    """By Newton's method. A small patch's chords cut off an area that no finer mesh gives back."""
    start = points = shapely.get_coordinates(line)
    nudges = 1e-4 * reach * np.array([[0, 0], [1, 0], [0, 1]])
    for _ in range(4):
        x, y = np.moveaxis(points + nudges[:, None], -1, 0)
        values = np.broadcast_to(Evaluator({"x": x, "y": y})(level), x.shape)
        slopes = (values[1:] - values[0]) / nudges[1, 0]
        points = points - (slopes * values[0] / (np.sum(slopes**2, axis=0) + 1e-300)).T
    near = np.linalg.norm(points - start, axis=1, keepdims=True) < reach
    return shapely.LineString(np.where(near, points, start))


def _split(curve: Curve, others: list[Curve], close: float) -> list[Curve]:
    line, places = curve.line, list[float]()
    for other in others:
        if other is not curve and line.dwithin(other.line, close):
            met = shapely.points(
                [*shapely.get_coordinates(line & other.line), *other.points[[0, -1]]]
            )
            places += list(shapely.line_locate_point(line, met[shapely.dwithin(line, met, close)]))
    cuts = [0.0]
    for place in sorted(places):
        if cuts[-1] + 2 * close < place < line.length - 2 * close:
            cuts.append(place)
    if len(cuts) == 1:
        return [curve]
    parts = (substring(line, *ends) for ends in pairwise([*cuts, line.length]))
    return [replace(curve, points=shapely.get_coordinates(part)) for part in parts]


def _is_reentrant(corners: np.ndarray, region: PlaneRegion, close: float) -> np.ndarray:
    angles = 2 * np.pi * (np.arange(32) + 0.5) / 32
    around = corners[:, None] + close * np.c_[np.cos(angles), np.sin(angles)]
    return np.asarray(
        shapely.contains_xy(region.area, around[..., 0], around[..., 1]).mean(axis=1) > 0.6
    )
