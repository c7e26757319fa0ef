"""Filling a polygon with triangles, by Netgen's advancing front."""

import numpy as np
from scipy.spatial import KDTree

from kacflow.defaults import triangulation as defaults
from kacflow.engine.loading import MESHER_LOCK, load

_MIN_CLEARANCE = 3e-4  # of the local edge length; Netgen merges points within a third of this


def fill_polygon(
    points: np.ndarray,
    boundary: np.ndarray,
    interfaces: np.ndarray,
    max_size: float,
    sizes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return points (points, 2) and anticlockwise triangles (triangles, 3), or None on failure.

    The given points come first, unchanged. Netgen may split an edge that is much longer than its
    neighbours. Edges must not cross and the boundary must close, or Netgen may never return.

    Args:
        points: (points, 2).
        boundary: Edges (edges, 2), each with the polygon on its left.
        interfaces: Edges (edges, 2) inside it. They may end anywhere.
        max_size: The length of the triangles' edges, far from any shorter given one.
        sizes: Shorter lengths to aim for, (places, 3): x, y and the length.
    """
    origin, scale = points.min(axis=0), np.ptp(points, axis=0).max()
    unit = (points - origin) / scale  # some of Netgen's tolerances are absolute
    meshing = load("netgen.meshing")
    geometry = load("netgen.geom2d").SplineGeometry()
    clearances = KDTree(unit).query(unit, [2])[0]
    for x, y, length in np.c_[unit, clearances / _MIN_CLEARANCE].tolist():
        geometry.AppendPoint(x, y, maxh=length)
    for edges, right in (boundary, 0), (interfaces, 1):
        for edge in edges.tolist():
            geometry.Append(["line", *edge], leftdomain=1, rightdomain=right)
    options = meshing.MeshingParameters(
        maxh=max_size / scale,
        grading=defaults.NETGEN_GRADING,
        segmentsperedge=0.01,  # so that a given edge is not split for being next to a short one
        delaunay2d=False,  # its triangles are worse, and it can loop for ever
        parallel_meshing=False,  # the same polygon must give the same triangles
    )
    for x, y, length in ((sizes - [*origin, 0]) / scale).tolist():
        options.RestrictH(x, y, 0, length)
    with MESHER_LOCK:
        meshing.SetMessageImportance(0)
        try:
            mesh = geometry.GenerateMesh(options)
        except meshing.NgException:
            return None
    made = np.array(mesh.Coordinates())
    triangles = mesh.Elements2D().NumPy()["nodes"][:, :3].astype(int) - 1
    given = KDTree(made).query(unit)[1]
    added = np.delete(np.arange(len(made)), given)
    if len(given) + len(added) > len(made):  # it has merged two points
        return None
    numbers = np.append(given, added).argsort()
    return np.vstack([points, origin + scale * made[added]]), numbers[triangles]
