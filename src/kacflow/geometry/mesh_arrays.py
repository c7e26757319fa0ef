"""A mesh as a flat dictionary of arrays, which a file can hold."""

import json
from collections.abc import Mapping

import numpy as np

from kacflow.geometry.mesh import Mesh
from kacflow.numerics.reference_elements import order_with


def mesh_to_arrays(mesh: Mesh) -> dict[str, np.ndarray]:
    """Return contiguous arrays. The names of regions and surfaces are in the JSON of `header`."""
    header = json.dumps([mesh.cell_type, mesh.order, [*mesh.regions], [*mesh.surfaces]])
    indices = {"cells": mesh.cells}
    for kind, groups in (("region", mesh.regions), ("surface", mesh.surfaces)):
        indices |= {f"{kind} {index}": each for index, each in enumerate(groups.values())}
    return {
        "header": np.frombuffer(header.encode(), np.uint8),
        "points": np.ascontiguousarray(mesh.points),
        **{name: np.ascontiguousarray(each, np.int32) for name, each in indices.items()},
    }


def mesh_from_arrays(arrays: Mapping[str, np.ndarray]) -> Mesh:
    """Return the mesh that `mesh_to_arrays` was given. Other arrays may raise `ValueError`."""
    cell_type, order, *names = json.loads(arrays["header"].tobytes())
    regions, surfaces = (
        {name: arrays[f"{kind} {index}"].astype(int) for index, name in enumerate(each)}
        for kind, each in zip(("region", "surface"), names, strict=True)
    )
    points, cells = np.array(arrays["points"]), arrays["cells"].astype(int)
    if order != order_with(cell_type, cells.shape[1]) or not np.isfinite(points).all():
        raise ValueError("the mesh's cells are not of its order, or a point is not finite")
    limited = [(each, len(cells)) for each in regions.values()]
    limited += [(each, len(points)) for each in (cells, *surfaces.values())]
    if not all(((each >= 0) & (each < count)).all() for each, count in limited):
        raise ValueError("the mesh names a point or a cell that it does not have")
    return Mesh(cell_type, order, points, cells, regions, surfaces)
