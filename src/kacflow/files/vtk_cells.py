"""VTK's cells of any order, and where their nodes lie in the unit simplex or cube."""

from dataclasses import dataclass, field
from itertools import product

import numpy as np

from kacflow.files.mesh_formats import listing

_SHAPES = {
    shape.name: shape
    for shape in (listing.TRIANGLE, listing.QUADRILATERAL, listing.TETRAHEDRON, listing.HEXAHEDRON)
}
# meshio's names at order 1 and 2. More programs read those than VTK's Lagrange cells.
_KINDS = {
    "triangle": ("triangle", "triangle6"),
    "quadrilateral": ("quad", "quad9"),
    "tetrahedron": ("tetra", "tetra10"),
    "hexahedron": ("hexahedron", "hexahedron27"),
}
_SQUARE = [(0, 0), (1, 0), (1, 1), (0, 1)]
# The edges and faces of Lagrange cells, each as a first corner and those next to it. meshio writes
# a version of the format in which a hexahedron's last two edges come in this order.
_LAGRANGE_PARTS = {
    "triangle": "01 12 20 012",
    "quadrilateral": "01 12 32 03 013",
    "tetrahedron": "01 12 20 03 13 23 013 231 032 021 0123",
    "hexahedron": "01 12 32 03 45 56 76 47 04 15 37 26 034 125 014 327 013 457 0134",
}


@dataclass(frozen=True, eq=False)
class Cells:
    """Cells of one kind between points, with any arrays (cells,) on them."""

    kind: str  # as meshio names it
    nodes: np.ndarray  # (cells, cell nodes), in VTK's order
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


def vtk_kind(cell_type: str, order: int) -> str:
    """Return meshio's name for a triangle, quadrilateral, tetrahedron or hexahedron."""
    return _KINDS[cell_type][order - 1] if order <= 2 else f"VTK_LAGRANGE_{cell_type.upper()}"


def vtk_nodes(cell_type: str, order: int) -> np.ndarray:
    """Return (cell nodes, dimension): the reference coordinates of the nodes, in VTK's order."""
    shape = _SHAPES[cell_type]
    if shape.corners == shape.dimension + 1:
        corners = np.eye(shape.corners)[:, 1:]
    else:
        layers = [(*corner, z) for z in (0, 1) for corner in _SQUARE]
        corners = np.array(layers, float)[: shape.corners, : shape.dimension]
    if order == 2:
        middles = listing.corner_sets(listing.VTK_MIDDLES[shape])
        return np.vstack([corners, *(corners[list(around)].mean(axis=0) for around in middles)])
    return _lagrange_nodes(cell_type, corners, order)


def _lagrange_nodes(cell_type: str, corners: np.ndarray, order: int) -> np.ndarray:
    if order <= 0:
        return corners[: int(order == 0)]
    nodes, is_simplex = [corners], cell_type in ("triangle", "tetrahedron")
    for part in listing.corner_sets(_LAGRANGE_PARTS[cell_type]):
        own = corners[list(part)]
        if is_simplex and len(part) > 2:
            # What is within a simplex is a smaller one, of a lower order.
            inner = own + (own.sum(axis=0) - len(own) * own) / order
            kind = "triangle" if len(own) == 3 else "tetrahedron"
            nodes.append(_lagrange_nodes(kind, inner, order - len(own)))
        else:
            steps = np.array([*product(range(1, order), repeat=len(own) - 1)]) / order
            nodes.append(own[0] + steps.reshape(-1, len(own) - 1)[:, ::-1] @ (own[1:] - own[0]))
    return np.vstack(nodes)
