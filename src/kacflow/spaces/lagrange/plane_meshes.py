"""A Delaunay mesher for plane regions: finer near small features, with curved edges.

Nodes are spaced along the boundary and the interfaces by a size field, and the interior is filled
from hexagonal lattices. An edge on a curve that the triangulation misses is split until it appears,
which makes this a conforming Delaunay triangulation. Interior nodes are then smoothed.
"""

import math
from itertools import pairwise

import numpy as np
import shapely
from scipy.spatial import Delaunay, KDTree

from kacflow.defaults import spaces as defaults
from kacflow.errors import InputError
from kacflow.geometry.mesh import Mesh
from kacflow.geometry.plane import Curve, PlaneRegion
from kacflow.problem.domain import Domain
from kacflow.spaces.lagrange.constraints import SNAP_RTOL, MeshGeometry

_MIN_EDGE_LENGTH = 1.5e-6  # of the region's size; Delaunay's test fails on shorter edges
_HEXAGONAL = np.array([[1, 0], [0.5, math.sqrt(3) / 2]])
TRIANGLE_EDGES = [[1, 2], [0, 2], [0, 1]]


def coarsest_spacing(region: PlaneRegion) -> float:
    """Return the coarsest mesh's edge length, far from any feature."""
    return math.sqrt(region.area.area) / defaults.COARSEST_EDGES_ACROSS


def triangulate(domain: Domain, region: PlaneRegion, geometry: MeshGeometry, factor: float) -> Mesh:
    """Return a mesh with edges of `factor` times the coarsest spacing, or less near features.

    Raises:
        InputError: Two curves all but touch, or a hole is too small beside the region.
    """
    sizes = _SizeField(region, geometry, factor)
    arclengths = [_node_arclengths(curve, sizes, domain) for curve in geometry.curves]
    snap = 3 * SNAP_RTOL * max(domain.lengths)
    fixed, edges, middles = _curve_nodes(geometry, arclengths, snap)
    free = _interior_nodes(region, sizes, KDTree(np.vstack([fixed, middles])))
    max_edges = defaults.MAX_SPLIT_FACTOR * len(edges)
    for attempt in range(defaults.SMOOTHING_STEPS + defaults.MAX_REPAIRS):
        if len(edges) > max_edges:
            break
        points = np.vstack([fixed, free])
        triangles = _delaunay(points)
        missing = ~np.isin(_edge_keys(edges), _edge_keys(triangles[:, TRIANGLE_EDGES]))
        if missing.any():
            # Clear each missing edge's diametral circle of interior nodes, and halve the edge.
            radii = np.linalg.norm(fixed[edges[missing, 0]] - middles[missing], axis=1)
            distance, nearest = KDTree(middles[missing]).query(free)
            free = free[distance > radii[nearest]]
            splits = np.split(missing, np.cumsum([len(along) - 1 for along in arclengths])[:-1])
            arclengths = [
                np.union1d(s, (s[1:] + s[:-1])[at] / 2)
                for s, at in zip(arclengths, splits, strict=True)
            ]
            fixed, edges, middles = _curve_nodes(geometry, arclengths, snap)
            continue
        triangles = triangles[shapely.contains_xy(region.area, points[triangles].mean(axis=1))]
        if attempt >= defaults.SMOOTHING_STEPS:
            return _with_midpoints(points, triangles, edges, middles)
        free = _laplacian_smooth(points, triangles)[len(fixed) :]
    raise InputError(
        "The domain cannot be meshed: two edges, or two jumps in its equations, all but touch."
    )


class _SizeField:
    """The edge length to aim for at each point: that of a feature, plus growth with distance."""

    def __init__(self, region: PlaneRegion, geometry: MeshGeometry, factor: float) -> None:
        self.factor, self.max_size = factor, factor * coarsest_spacing(region)
        min_radius = min(map(_curvature_radius, geometry.curves))
        has_tiny = min_radius < defaults.TINY_FEATURE * coarsest_spacing(region)
        self.tiny_size = has_tiny * defaults.TINY_FEATURE * self.max_size
        sources = self._sources(geometry)
        sources[:, 2] = np.maximum(sources[:, 2], _min_edge_length(region, geometry))
        # Among sources of about one size, only the nearest matters.
        bands = np.floor(2 * np.log2(sources[:, 2]))
        self.groups = [
            (KDTree(sources[bands == b, :2]), sources[bands == b, 2]) for b in np.unique(bands)
        ]

    def _sources(self, geometry: MeshGeometry) -> np.ndarray:
        """Return (sources, 3): x, y and the edge length, at corners, on curves and in gaps."""
        corners = geometry.singular_points
        corner_size = self.max_size * self.factor * defaults.SINGULAR_SIZE_FACTOR
        sources = [np.c_[corners, np.full(len(corners), corner_size)]]
        for curve in geometry.curves:
            size = min(
                defaults.BOUNDARY_SIZE_FACTOR * self.max_size,
                curve.line.length,
                self.factor * _curvature_radius(curve),
            )
            along = np.linspace(0, curve.line.length, 2 + int(2 * curve.line.length / size))
            sources.append(np.c_[_points_along(curve, along), np.full(len(along), size)])
        return np.vstack([*sources, _narrow_gaps(geometry.curves, self.max_size)])

    def __call__(self, points: np.ndarray) -> np.ndarray:
        result = np.full(len(points), self.max_size)
        for tree, sizes in self.groups:
            distance, nearest = tree.query(points)
            # Around a tiny hole most of the error is where cells grow, so that is refined too.
            growth = defaults.SIZE_GROWTH_RATE * (self.factor if sizes[0] <= self.tiny_size else 1)
            result = np.minimum(result, sizes[nearest] + growth * distance)
        return result


def _min_edge_length(region: PlaneRegion, geometry: MeshGeometry) -> float:
    """Return the shortest edge allowed. Raise `InputError` if a circle needs shorter ones."""
    # The ends of interfaces may be moved by snapping, so their edges must be longer than that.
    fraction = 6 * SNAP_RTOL if geometry.interfaces else _MIN_EDGE_LENGTH
    length = float(fraction * np.ptp(region.bounds, axis=1).max())
    for curve in geometry.boundary:
        if curve.centre and curve.line.is_closed and curve.line.length < 12 * length:
            raise InputError(
                f"The circle '{min(curve.names)}' is too small beside the domain to be meshed. "
                f"Give it a radius of at least {2 * length:.2g}, or shrink the domain."
            )
    return length


def _curvature_radius(curve: Curve) -> float:
    """Return a little less than the curve's mean radius of curvature, as an edge length for it."""
    steps = np.diff(curve.points, axis=0)
    turning = np.abs(np.diff(np.unwrap(np.arctan2(steps[:, 1], steps[:, 0])))).sum()
    if turning > 1e-9:
        return float(defaults.CURVATURE_SIZE_FACTOR * curve.line.length / turning)
    return math.inf


def _narrow_gaps(curves: list[Curve], spacing: float) -> np.ndarray:
    """Return (gaps, 3): where two curves come close without meeting, and an edge length there."""
    lines = np.array([curve.line for curve in curves])
    radii = np.minimum(spacing, shapely.length(lines)) / 3
    first, second = shapely.STRtree(lines).query(lines, "dwithin", radii)
    bridges = shapely.shortest_line(lines[first], lines[second])
    bridges = bridges[shapely.length(bridges) > 1e-3 * radii[first]]
    middles = shapely.get_coordinates(shapely.centroid(bridges))
    return np.c_[middles, defaults.GAP_SIZE_FACTOR * shapely.length(bridges)]


def _points_along(curve: Curve, distances: np.ndarray) -> np.ndarray:
    covered = np.append(0, np.linalg.norm(np.diff(curve.points, axis=0), axis=1).cumsum())
    return np.stack([np.interp(distances, covered, values) for values in curve.points.T], axis=1)


def _node_arclengths(curve: Curve, sizes: _SizeField, domain: Domain) -> np.ndarray:
    """Return the distances along a curve at which to put nodes. Opposite periodic sides agree."""
    count = 200 + int(20 * curve.line.length / sizes.max_size)
    probe = curve.line.length * (1 - np.cos(np.linspace(0, np.pi, count))) / 2
    points = _points_along(curve, probe)
    lengths = sizes(points)
    for index, (axis, span) in enumerate(domain.intervals.items()):
        if axis in domain.periodic and {f"{axis}_min", f"{axis}_max"} & curve.names:
            points[:, index] = span.low + span.high - points[:, index]
            lengths = np.minimum(lengths, sizes(points))
    cells = np.append(0, np.cumsum(2 * np.diff(probe) / (lengths[1:] + lengths[:-1])))
    # The number of edges is rounded up, unless it is within a fifth of a whole number.
    if cells[-1] > 1.2:
        return np.interp(np.linspace(0, cells[-1], 1 + math.ceil(cells[-1] - 0.2)), cells, probe)
    return probe[[0, -1]]


def _curve_nodes(
    geometry: MeshGeometry, arclengths: list[np.ndarray], snap: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the nodes on the curves, the edges (edges, 2), and each edge's middle on its curve."""
    curves = list(zip(geometry.curves, arclengths, strict=True))
    points = np.vstack([_points_along(curve, along) for curve, along in curves])
    starts = np.cumsum([0, *map(len, arclengths)])
    ends = np.sort(np.append(starts[:-1], starts[1:] - 1))
    number = np.arange(len(points))
    # The boundary comes first, so an interface's end moves onto it, and its own ends stay put.
    radii = np.where(np.arange(len(ends)) < 2 * len(geometry.boundary), 1e-4 * snap, snap)
    neighbours = KDTree(points[ends]).query_ball_point(points[ends], radii)
    for end, near in zip(ends, neighbours, strict=True):
        number[end] = number[ends[min(near)]]
    kept, number = np.unique(number, return_inverse=True)
    edges = np.vstack([np.c_[number[a : b - 1], number[a + 1 : b]] for a, b in pairwise(starts)])
    middles = [_points_along(curve, (along[1:] + along[:-1]) / 2) for curve, along in curves]
    return points[kept], edges, np.vstack(middles)


def _interior_nodes(region: PlaneRegion, sizes: _SizeField, curve_nodes: KDTree) -> np.ndarray:
    """Return nodes of nested hexagonal lattices, each used where its spacing suits the sizes."""
    spacing, halving = sizes.max_size, defaults.LATTICE_HALVING_FRACTION
    origin, (width, height) = region.bounds[:, 0], np.ptp(region.bounds, axis=1)
    row_count, column_count = height / spacing / _HEXAGONAL[1, 1] + 2, width / spacing + 2
    rows, columns = np.mgrid[-1:row_count, -1:column_count].reshape(2, -1)
    indices = np.c_[columns - rows // 2, rows]
    chosen = [origin + spacing * indices @ _HEXAGONAL]
    neighbours = np.array([[1, 0], [0, 1], [-1, 1], [-1, 0], [0, -1], [1, -1]])
    while True:
        # Keep the nodes within half a spacing of which a finer lattice may be needed.
        threshold = (halving + defaults.SIZE_GROWTH_RATE / 2) * spacing
        indices = indices[sizes(origin + spacing * indices @ _HEXAGONAL) < threshold]
        if not len(indices):
            break
        between = np.unique((2 * indices[:, None] + neighbours).reshape(-1, 2), axis=0)
        candidates = origin + spacing / 2 * between @ _HEXAGONAL
        chosen.append(candidates[sizes(candidates) < halving * spacing])
        indices, spacing = np.vstack([2 * indices, between]), spacing / 2
    points = np.vstack(chosen)
    points = points[shapely.contains_xy(region.area, points)]
    return points[curve_nodes.query(points)[0] > defaults.CURVE_CLEARANCE * sizes(points)]


def _delaunay(points: np.ndarray) -> np.ndarray:
    """Return the Delaunay triangles, (triangles, 3).

    Four far points keep straight edges off the convex hull, where they would make flat cells.
    """
    unit = (points - points.mean(axis=0)) / np.ptp(points, axis=0).max()
    triangles = Delaunay(np.vstack([unit, [[-3, -3], [3, -3], [3, 3], [-3, 3]]])).simplices
    return np.asarray(triangles[(triangles < len(points)).all(axis=1)], dtype=int)


def _edge_keys(edges: np.ndarray) -> np.ndarray:
    """Return one integer for each pair of nodes (..., 2), whichever comes first."""
    return np.asarray(edges.min(axis=-1) * 2**31 + edges.max(axis=-1))


def _laplacian_smooth(points: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """Move each point to the mean of its cells' centres."""
    sums = np.zeros((len(points), 3))
    centres = points[triangles].mean(axis=1)
    np.add.at(sums, triangles, np.c_[centres, np.ones(len(triangles))][:, None])
    return np.divide(sums[:, :2], sums[:, 2:], out=points.copy(), where=sums[:, 2:] > 0)


def _with_midpoints(
    points: np.ndarray, triangles: np.ndarray, edges: np.ndarray, middles: np.ndarray
) -> Mesh:
    """Add a node to each edge: one of `middles` on a curve's `edges`, or else its centre."""
    triangles = np.sort(triangles, axis=1)
    keys, sides = np.unique(_edge_keys(triangles[:, TRIANGLE_EDGES]), return_inverse=True)
    centres = (points[keys // 2**31] + points[keys % 2**31]) / 2
    used = np.isin(_edge_keys(edges), keys)
    centres[np.searchsorted(keys, _edge_keys(edges[used]))] = middles[used]
    corners, triangles = np.unique(triangles, return_inverse=True)
    cells = np.c_[triangles, len(corners) + sides]
    return Mesh("triangle", 2, np.vstack([points[corners], centres]), cells)
