"""Plane regions: an outline with holes, or what a mesh covers, with a name for each edge."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import shapely

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.meshes import read_mesh_boundary
from kacflow.problem.data import READING_KEYS, DataFiles
from kacflow.problem.entries import Table

_CIRCLE_POINTS = 1024  # the polygon is within five millionths of a radius of the circle
_GEOMETRY_RTOL = 1e-8  # of the region's size


@dataclass(frozen=True, eq=False)
class Curve:
    """A straight edge, or a smooth curve as a fine line of points."""

    points: np.ndarray  # (n, 2)
    names: frozenset[str] = frozenset()
    centre: tuple[float, float] | None = None  # if it is part of a circle

    @cached_property
    def line(self) -> shapely.LineString:
        return shapely.LineString(self.points)


@dataclass(frozen=True, eq=False)
class Region:
    area: shapely.Geometry
    curves: tuple[Curve, ...]
    names: tuple[str, ...]
    group_errors: dict[str, str] = field(default_factory=dict)  # why a mesh's group cannot be used

    def __post_init__(self) -> None:
        shapely.prepare(self.area)

    @property
    def bounds(self) -> np.ndarray:
        """(axes, ends)."""
        return shapely.bounds(self.area).reshape(2, 2).T


@dataclass(frozen=True, eq=False)
class PlaneShape:
    """A circle or a polygon."""

    area: shapely.Polygon
    curves: tuple[Curve, ...]


def box_shape(bounds: np.ndarray) -> PlaneShape:
    (left, right), (bottom, top) = bounds
    corners = np.array([[left, bottom], [right, bottom], [right, top], [left, top]])
    sides = zip(_edges(corners), ("y_min", "x_max", "y_max", "x_min"), strict=True)
    curves = tuple(Curve(edge, frozenset({side, "outline"})) for edge, side in sides)
    return PlaneShape(shapely.Polygon(corners), curves)


def box_region(bounds: np.ndarray) -> Region:
    return cut_holes(box_shape(bounds), {})


def read_shape(table: Table, name: str, data: DataFiles) -> PlaneShape:
    names = frozenset({name})
    in_a_file = isinstance(table.entries.get("polygon"), str)
    table.check_keys(
        ["polygon", *READING_KEYS * in_a_file]
        if "polygon" in table
        else ["center", "radius", "polygon"]
    )
    if "polygon" not in table:
        x, y = _read_point(table, "center")
        angles = np.append(2 * np.pi * np.arange(_CIRCLE_POINTS) / _CIRCLE_POINTS, 0)
        points = [x, y] + table.positive("radius") * np.c_[np.cos(angles), np.sin(angles)]
        return PlaneShape(shapely.Polygon(points), (Curve(points, names, (x, y)),))
    corners = _read_corners(table, data)
    steps = np.linalg.norm(corners - np.roll(corners, 1, axis=0), axis=1)
    corners = corners[steps > _GEOMETRY_RTOL * steps.max(initial=0)]
    if len(corners) < 3:
        raise table.error("polygon", "needs at least three different points.")
    if not (area := shapely.Polygon(corners)).is_valid:
        raise table.error("polygon", f"crosses itself: {shapely.is_valid_reason(area)}.")
    # One order for either way round and any first point, so that each gives the same mesh.
    corners = shapely.get_coordinates(shapely.normalize(area))[:-1]
    return PlaneShape(area, tuple(Curve(edge, names) for edge in _edges(corners)))


def _read_corners(table: Table, data: DataFiles) -> np.ndarray:
    if isinstance(points := table["polygon"], str):
        columns = data.columns(table, "xy", "polygon")
        names = columns.names if columns.names == ["1", "2"] else list(map(columns.find, "xy"))
        columns = data.convert_units(table, columns, dict(zip(names, "xy", strict=True)))
        lines = dict(zip("xy", (columns.read_finite(name).ravel() for name in names), strict=True))
        data.embed(table, lines, "polygon")
        points = list(map(list, zip(*(line.tolist() for line in lines.values()), strict=False)))
    if not isinstance(points, list) or len(points) > limits.EDGES:
        raise table.error("polygon", f"must list points [x, y], up to the limit of {limits.EDGES}.")
    listed = Table(
        {str(i): p for i, p in enumerate(points)}, table.location_of("polygon"), table.scope
    )
    return np.array([_read_point(listed, index) for index in listed.entries]).reshape(-1, 2)


def cut_holes(outline: PlaneShape, holes: dict[str, PlaneShape]) -> Region:
    """A hole may cut into the outline, or into another hole."""
    for name, hole in holes.items():
        if hole.area.intersection(outline.area).area <= _GEOMETRY_RTOL * hole.area.area:
            raise InputError(f"domain.holes.{name} lies outside the outline.")
    area = outline.area.difference(shapely.union_all([hole.area for hole in holes.values()]))
    if area.is_empty:
        raise InputError("domain.holes leave nothing of the domain.")
    drawn = [curve for figure in (outline, *holes.values()) for curve in figure.curves]
    lines, edge = [curve.line for curve in drawn], area.boundary
    tree, curves = shapely.STRtree(lines), []
    for piece in shapely.get_parts(shapely.union_all(lines)):
        middle = piece.interpolate(0.5, normalized=True)
        if edge.distance(middle) <= _GEOMETRY_RTOL * area.area**0.5:
            curves.append(
                replace(drawn[tree.nearest(middle)], points=shapely.get_coordinates(piece))
            )
    names = sorted(set().union(*(curve.names for curve in drawn)))
    return Region(area, tuple(curves), tuple(names))


def read_mesh_region(table: Table, data: DataFiles) -> Region:
    """Only the mesh's shape and names are used. Straight runs of edges become one."""
    mesh = read_mesh_boundary(path := data.path(table, "mesh"))
    data.embed(table, mesh.content, "mesh")
    by_names = defaultdict(list)
    for edge, names in mesh.edges.items():
        by_names[names].append(mesh.points[list(edge)])
    size, curves = np.ptp(mesh.points, axis=0).max(), []
    for names, edges in by_names.items():
        for run in shapely.get_parts(shapely.line_merge(shapely.MultiLineString(edges))):
            corners = shapely.get_coordinates(run.simplify(_GEOMETRY_RTOL * size))
            curves += [Curve(edge, names) for edge in _edges(corners)[:-1]]
    if len(curves) > limits.EDGES:
        raise InputError(f"The boundary of {path} has more edges than the limit of {limits.EDGES}.")
    lines = shapely.MultiLineString([curve.points for curve in curves])
    if not lines.is_simple or (area := shapely.build_area(lines)).is_empty:
        raise InputError(
            f"{path} is broken: its boundary crosses itself, or its cells do not join."
        )
    if "outline" not in mesh.groups:
        rim = shapely.union_all([part.exterior for part in shapely.get_parts(area)])
        curves = [
            replace(c, names=c.names | {"outline"}) if rim.covers(c.line) else c for c in curves
        ]
    return Region(
        area, tuple(curves), tuple(dict.fromkeys([*mesh.groups, "outline"])), mesh.group_errors
    )


def _edges(corners: np.ndarray) -> np.ndarray:
    """(corners, ends, 2): from each corner to the next, and from the last to the first."""
    return np.stack([corners, np.roll(corners, -1, axis=0)], axis=1)


def _read_point(table: Table, key: str) -> tuple[float, float]:
    if not isinstance(table[key], list):
        raise table.error(key, f"must be a point such as [0, 1], and is {table[key]!r}.")
    point = table.per_label(key, ("x", "y"))
    return point.number("x"), point.number("y")
