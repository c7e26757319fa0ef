"""Meshes of a box, from the edges of its cells along each axis."""

from collections.abc import Sequence

import numpy as np

from kacflow.geometry.mesh import Mesh
from kacflow.numerics.reference_elements import CUBES, reference_element


def box_mesh(edges: Sequence[np.ndarray]) -> Mesh:
    """Return the intervals, rectangles or bricks between these edges along each axis."""
    counts, element = np.array(list(map(len, edges))), reference_element(CUBES[len(edges)], 1)
    points = np.stack(np.meshgrid(*edges, indexing="ij"), axis=-1).reshape(-1, len(edges))
    origins = np.indices(counts - 1).reshape(len(edges), -1, 1)
    corners = origins + element.nodes.T[:, None].astype(int)
    return Mesh(element.cell_type, 1, points, np.ravel_multi_index(tuple(corners), counts))


def kuhn_simplices(dimension: int) -> np.ndarray:
    """Return the corners (simplices, dimension + 1) that fill a cube, and match its neighbours'."""
    paths = [[0]]
    for _ in range(dimension):
        steps = [1 << axis for axis in range(dimension)]
        paths = [[*path, path[-1] + s] for path in paths for s in steps if not path[-1] & s]
    return np.array(paths)


def box_tetrahedra(edges: Sequence[np.ndarray]) -> Mesh:
    """Return `box_mesh` in 3D, with each brick as six tetrahedra."""
    bricks = box_mesh(edges)
    cells = bricks.cells[:, kuhn_simplices(3)].reshape(-1, 4)
    corners = bricks.points[cells]
    is_mirrored = np.linalg.det(corners[:, 1:] - corners[:, :1]) < 0
    cells[is_mirrored, :2] = cells[is_mirrored, 1::-1]
    return Mesh("tetrahedron", 1, bricks.points, cells)
