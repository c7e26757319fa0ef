"""Small meshes of a bar made of two blocks, as Gmsh files."""

import itertools

import meshio
import numpy as np


def write_bar(path, dimension, split=0.5):
    """Fill the unit square or cube: `left` up to x = split, and `right` beyond."""
    lines = [[0, split, 1], *[[0, 0.5, 1]] * (dimension - 1)]
    points = np.array(list(itertools.product(*lines)))
    number = np.arange(len(points)).reshape((3,) * dimension)
    # Kuhn's simplices: each walks from one corner of a cube to the opposite one.
    steps = np.eye(dimension, dtype=int)[list(itertools.permutations(range(dimension)))]
    paths = np.pad(steps.cumsum(axis=1), [(0, 0), (1, 0), (0, 0)])
    origins = np.array(list(itertools.product([0, 1], repeat=dimension)))
    cells = number[tuple((origins[:, None, None] + paths).T)].T.reshape(-1, dimension + 1)
    is_mirrored = np.linalg.det(points[cells[:, 1:]] - points[cells[:, :1]]) < 0
    cells[is_mirrored, :2] = cells[is_mirrored, 1::-1]
    tags = [1 + (points[cells, 0].mean(axis=1) > split)]
    mesh = meshio.Mesh(
        np.pad(points, [(0, 0), (0, 3 - dimension)]),
        [("triangle" if dimension == 2 else "tetra", cells)],
        cell_data={"gmsh:physical": tags, "gmsh:geometrical": tags},
        field_data={"left": np.array([1, dimension]), "right": np.array([2, dimension])},
    )
    meshio.write(path, mesh, "gmsh22", binary=False)
    return {"mesh": str(path), "parts": {"hot": "x == 0", "cold": "x == 1"}}
