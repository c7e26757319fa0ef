"""Triangulating a region: finer near small features, with edges that curve along its lines."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import shapely
from scipy.spatial import Delaunay, KDTree

from kacflow.errors import InputError
from kacflow.geometry.plane import Curve, PlaneRegion
from kacflow.problem.domain import Domain
from kacflow.spaces.lagrange.constraints import SNAP_RTOL, MeshGeometry

_GROWTH_RATE = 0.45  # of an edge's length, with the distance from a feature
_MIN_EDGE_LENGTH = 1.5e-6  # of the region's size; Delaunay's test fails on shorter edges
_TINY_FEATURE = 0.03  # of the spacing
_BOUNDARY_SIZE_FACTOR = 0.7  # of the spacing, since layers form there
_SMOOTHING_STEPS, _MAX_REPAIRS = 4, 20
_MAX_SPLIT_FACTOR = 50  # times the edges that were planned
_HEXAGONAL = np.array([[1, 0], [0.5, math.sqrt(3) / 2]])
TRIANGLE_EDGES = [[0, 1], [1, 2], [0, 2]]  # in the order of scikit-fem's middle nodes


@dataclass(frozen=True, eq=False)
class Mesh:
    points: np.ndarray  # (points, 2): corners, and then the middles of edges
    cells: np.ndarray  # (cells, 6): three corners, and the middle of each of the SIDES


def coarsest_spacing(region: PlaneRegion) -> float:
    return math.sqrt(region.area.area) / 3


def triangulate(domain: Domain, region: PlaneRegion, lines: MeshGeometry, factor: float) -> Mesh:
    """With edges of `factor` times the coarsest spacing, and shorter ones near features."""
    sizes = _SizeField(region, lines, factor)
    stations = [_node_arclengths(curve, sizes, domain) for curve in lines.curves]
    close = 3 * SNAP_RTOL * max(domain.lengths)
    fixed, edges, middles = _curve_nodes(lines, stations, close)
    free = _interior_nodes(region, sizes, KDTree(np.vstack([fixed, middles])))
    most_edges = _MAX_SPLIT_FACTOR * len(edges)
    for attempt in range(_SMOOTHING_STEPS + _MAX_REPAIRS):
        if len(edges) > most_edges:
            break
        points = np.vstack([fixed, free])
        triangles = _delaunay(points)
        missing = ~np.isin(_edge_keys(edges), _edge_keys(triangles[:, TRIANGLE_EDGES]))
        if missing.any():
            reach = np.linalg.norm(fixed[edges[missing, 0]] - middles[missing], axis=1)
            distance, nearest = KDTree(middles[missing]).query(free)
            free = free[distance > reach[nearest]]
            splits = np.split(missing, np.cumsum([len(along) - 1 for along in stations])[:-1])
            stations = [
                np.union1d(s, (s[1:] + s[:-1])[at] / 2)
                for s, at in zip(stations, splits, strict=True)
            ]
            fixed, edges, middles = _curve_nodes(lines, stations, close)
            continue
        triangles = triangles[shapely.contains_xy(region.area, points[triangles].mean(axis=1))]
        if attempt >= _SMOOTHING_STEPS:
            return _with_midpoints(points, triangles, edges, middles)
        free = _laplacian_smooth(points, triangles)[len(fixed) :]
    raise InputError(
        "The domain cannot be meshed: two edges, or two jumps in its equations, all but touch."
    )


class _SizeField:
    """The length that an edge should have at each place."""

    def __init__(self, region: PlaneRegion, lines: MeshGeometry, factor: float) -> None:
        self.factor, self.max_size = factor, factor * coarsest_spacing(region)
        curves = lines.curves
        has_tiny = min(map(_curvature_radius, curves)) < _TINY_FEATURE * coarsest_spacing(region)
        self.tiny_size = has_tiny * _TINY_FEATURE * self.max_size
        sources = [
            np.c_[
                lines.singular_points,
                np.full(len(lines.singular_points), self.max_size * factor / 4),
            ]
        ]
        for curve in curves:
            size = min(
                _BOUNDARY_SIZE_FACTOR * self.max_size,
                curve.line.length,
                factor * _curvature_radius(curve),
            )
            along = np.linspace(0, curve.line.length, 2 + int(2 * curve.line.length / size))
            sources.append(np.c_[_points_along(curve, along), np.full(len(along), size)])
        listed = np.vstack([*sources, _narrow_gaps(curves, self.max_size)])
        least = (
            6 * SNAP_RTOL if lines.interfaces else _MIN_EDGE_LENGTH
        )  # the ends of interfaces may be moved
        least *= np.ptp(region.bounds, axis=1).max()
        for wall in lines.walls:
            if wall.centre and wall.line.is_closed and wall.line.length < 12 * least:
                raise InputError(
                    f"The circle '{min(wall.names)}' is too small beside the domain to be meshed. "
                    f"Give it a radius of at least {2 * least:.2g}, or shrink the domain."
                )
        listed[:, 2] = np.maximum(listed[:, 2], least)
        octaves = np.floor(2 * np.log2(listed[:, 2]))
        self.groups = [
            (KDTree(listed[octaves == o, :2]), listed[octaves == o, 2]) for o in np.unique(octaves)
        ]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        result = np.full(len(points), self.max_size)
        for tree, sizes in self.groups:
            distance, nearest = tree.query(points)
            # Around a tiny hole most of the error is where cells grow, so that is refined too.
            growth = _GROWTH_RATE * (self.factor if sizes[0] <= self.tiny_size else 1)
            result = np.minimum(result, sizes[nearest] + growth * distance)
        return result


def _curvature_radius(curve: Curve) -> float:
    steps = np.diff(curve.points, axis=0)
    turning = np.abs(np.diff(np.unwrap(np.arctan2(steps[:, 1], steps[:, 0])))).sum()
    return float(0.8 * curve.line.length / turning) if turning > 1e-9 else math.inf


def _narrow_gaps(curves: list[Curve], spacing: float) -> np.ndarray:
    """(gaps, 3): where two curves come close without meeting, and a size that fits between."""
    lines = np.array([curve.line for curve in curves])
    reach = np.minimum(spacing, shapely.length(lines)) / 3
    first, second = shapely.STRtree(lines).query(lines, "dwithin", reach)
    bridges = shapely.shortest_line(lines[first], lines[second])
    bridges = bridges[shapely.length(bridges) > 1e-3 * reach[first]]
    return np.c_[shapely.get_coordinates(shapely.centroid(bridges)), 3 * shapely.length(bridges)]


def _points_along(curve: Curve, distances: np.ndarray) -> np.ndarray:
    covered = np.append(0, np.linalg.norm(np.diff(curve.points, axis=0), axis=1).cumsum())
    return np.stack([np.interp(distances, covered, values) for values in curve.points.T], axis=1)


def _node_arclengths(curve: Curve, sizes: _SizeField, domain: Domain) -> np.ndarray:
    """Distances along the curve at which to put nodes. Opposite periodic sides get the same."""
    count = 200 + int(20 * curve.line.length / sizes.max_size)
    probe = curve.line.length * (1 - np.cos(np.linspace(0, np.pi, count))) / 2
    places = _points_along(curve, probe)
    wanted = sizes(places)
    for index, (axis, span) in enumerate(domain.intervals.items()):
        if axis in domain.periodic and {f"{axis}_min", f"{axis}_max"} & curve.names:
            places[:, index] = span.low + span.high - places[:, index]
            wanted = np.minimum(wanted, sizes(places))
    cells = np.append(0, np.cumsum(2 * np.diff(probe) / (wanted[1:] + wanted[:-1])))
    return (
        np.interp(np.linspace(0, cells[-1], 1 + math.ceil(cells[-1] - 0.2)), cells, probe)
        if cells[-1] > 1.2
        else probe[[0, -1]]
    )


def _curve_nodes(
    lines: MeshGeometry, stations: list[np.ndarray], close: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes, the edges (edges, 2) between them, and the middle of each edge on its curve."""
    curves = lines.curves
    points = np.vstack(
        [_points_along(curve, along) for curve, along in zip(curves, stations, strict=True)]
    )
    starts = np.cumsum([0, *map(len, stations)])
    ends = np.sort(np.append(starts[:-1], starts[1:] - 1))
    number = np.arange(len(points))
    # Walls come first, so an interface's end moves onto the wall, and no wall's end moves at all.
    reach = np.where(np.arange(len(ends)) < 2 * len(lines.walls), 1e-4 * close, close)
    for end, near in zip(
        ends, KDTree(points[ends]).query_ball_point(points[ends], reach), strict=True
    ):
        number[end] = number[ends[min(near)]]
    kept, number = np.unique(number, return_inverse=True)
    edges = np.vstack([np.c_[number[a : b - 1], number[a + 1 : b]] for a, b in pairwise(starts)])
    middles = [
        _points_along(c, (s[1:] + s[:-1]) / 2) for c, s in zip(curves, stations, strict=True)
    ]
    return points[kept], edges, np.vstack(middles)


def _interior_nodes(region: PlaneRegion, sizes: _SizeField, lines: KDTree) -> np.ndarray:
    """Nodes of nested hexagonal lattices, each used where its spacing is the one wanted."""
    spacing = sizes.max_size
    origin, extent = (region.bounds[:, 0], np.ptp(region.bounds, axis=1))
    rows, columns = np.mgrid[
        -1 : extent[1] / spacing / _HEXAGONAL[1, 1] + 2, -1 : extent[0] / spacing + 2
    ].reshape(2, -1)
    indices = np.c_[columns - rows // 2, rows]
    chosen = [origin + spacing * indices @ _HEXAGONAL]
    neighbours = np.array([[1, 0], [0, 1], [-1, 1], [-1, 0], [0, -1], [1, -1]])
    while len(
        indices := indices[
            sizes(origin + spacing * indices @ _HEXAGONAL) < (0.67 + _GROWTH_RATE / 2) * spacing
        ]
    ):
        between = np.unique((2 * indices[:, None] + neighbours).reshape(-1, 2), axis=0)
        places = origin + spacing / 2 * between @ _HEXAGONAL
        chosen.append(places[sizes(places) < 0.67 * spacing])
        indices, spacing = np.vstack([2 * indices, between]), spacing / 2
    points = np.vstack(chosen)
    points = points[shapely.contains_xy(region.area, points)]
    return points[lines.query(points)[0] > 0.6 * sizes(points)]


def _delaunay(points: np.ndarray) -> np.ndarray:
    """A far frame keeps straight walls off the convex hull, where they would make flat cells."""
    unit = (points - points.mean(axis=0)) / np.ptp(points, axis=0).max()
    triangles = Delaunay(np.vstack([unit, [[-3, -3], [3, -3], [3, 3], [-3, 3]]])).simplices
    return np.asarray(triangles[(triangles < len(points)).all(axis=1)], dtype=int)


def _edge_keys(edges: np.ndarray) -> np.ndarray:
    return np.asarray(edges.min(axis=-1) * 2**31 + edges.max(axis=-1))


def _laplacian_smooth(points: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """Each point at the mean of its cells' centres."""
    sums = np.zeros((len(points), 3))
    np.add.at(
        sums, triangles, np.c_[points[triangles].mean(axis=1), np.ones(len(triangles))][:, None]
    )
    return np.divide(sums[:, :2], sums[:, 2:], out=points.copy(), where=sums[:, 2:] > 0)


def _with_midpoints(
    points: np.ndarray, triangles: np.ndarray, edges: np.ndarray, middles: np.ndarray
) -> Mesh:
    triangles = np.sort(triangles, axis=1)
    keys, sides = np.unique(_edge_keys(triangles[:, TRIANGLE_EDGES]), return_inverse=True)
    centres = (points[keys // 2**31] + points[keys % 2**31]) / 2
    used = np.isin(_edge_keys(edges), keys)
    centres[np.searchsorted(keys, _edge_keys(edges[used]))] = middles[used]
    corners, triangles = np.unique(triangles, return_inverse=True)
    return Mesh(np.vstack([points[corners], centres]), np.c_[triangles, len(corners) + sides])
