"""The common zeros of some functions in a mesh's cells, as small simplices with a quadrature.

The zeros are traced by cutting simplices, in each cell's reference coordinates. The quadrature's
points are then moved onto the true zeros, so neither a curved cell nor a curved set costs accuracy.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from kacflow.geometry.bricks import kuhn_simplices
from kacflow.geometry.mesh import Mesh, left_inverse, stretch
from kacflow.numerics.reference_elements import SIMPLICES, reference_element

# From points (..., axes), to some functions' values (..., functions).
Functions = Callable[[np.ndarray], np.ndarray]

_NEWTON_STEPS = 4
_STEP = 1e-3  # of a simplex's edge, for the central differences of its image


class Simplices(NamedTuple):
    """Simplices within cells."""

    cells: np.ndarray  # (simplices,)
    corners: np.ndarray  # (simplices, corners, dimension), in their cells' reference coordinates

    def at(self, mesh: Mesh, weights: np.ndarray) -> np.ndarray:
        """Return (simplices, points, axes): the places with these weights (points, corners)."""
        local = (weights @ self.corners).reshape(-1, self.corners.shape[2])
        places = mesh.map_each(local, self.cells.repeat(len(weights)))[0] if len(local) else local
        return places.reshape(len(self.cells), len(weights), mesh.points.shape[1])

    def vertices(self, mesh: Mesh) -> np.ndarray:
        """Return the corners' places, (simplices, corners, axes)."""
        return self.at(mesh, np.eye(self.corners.shape[1]))


def trace_zeros(mesh: Mesh, levels: Functions, lattice: int = 1) -> Simplices:
    """Return the zeros of the levels' linear interpolants, on a lattice of this order in each cell.

    They have one dimension less than the cells for each level. None may pass through a vertex.
    """
    element = reference_element(mesh.cell_type, lattice)
    values = levels(mesh.map(element.nodes))
    (cells,) = np.nonzero(((values.min(axis=1) <= 0) & (values.max(axis=1) > 0)).all(axis=1))
    pieces = element.linear_cells
    if not element.is_simplex:  # Kuhn's simplices in each small square or cube
        pieces = pieces[:, kuhn_simplices(element.dimension)].reshape(-1, element.dimension + 1)
    nodes = np.broadcast_to(element.nodes, (len(cells), *element.nodes.shape))
    data = np.concatenate([nodes, values[cells]], axis=-1)[:, pieces]
    cells, data = cells.repeat(len(pieces)), data.reshape(-1, *data.shape[2:])
    for column in range(element.dimension, data.shape[-1]):
        rows, data = _section(data, data[..., column])
        cells = cells[rows]
    return Simplices(cells, data[..., : element.dimension])


def _sorted_crossings(
    data: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray, int, int], np.ndarray]]:
    """Sort each simplex's corners by value. Also count those up to 0, and find the edges' zeros."""
    order = np.argsort(values, axis=1)
    data, values = np.take_along_axis(data, order[..., None], 1), np.sort(values, axis=1)

    def crossing(rows: np.ndarray, low: int, high: int) -> np.ndarray:
        along = values[rows, low] / (values[rows, low] - values[rows, high])
        return np.asarray(data[rows, low] + along[:, None] * (data[rows, high] - data[rows, low]))

    return data, (values <= 0).sum(axis=1), crossing


def _section(data: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut simplices (simplices, corners, any) where values (simplices, corners) pass zero.

    Returns the row of each new simplex, and its data. A section's corners are on the edges from a
    negative corner to a positive one, and each staircase through those pairs is one simplex.
    """
    size, (_, below, crossing) = data.shape[1], _sorted_crossings(data, values)
    found_rows, found = [], []
    for count in range(1, size):
        rows = np.flatnonzero(below == count)
        for downs in combinations(range(size - 2), count - 1):
            lows = np.cumsum([0, *np.isin(range(size - 2), downs)])
            edges = ((int(low), int(count + step - low)) for step, low in enumerate(lows))
            found_rows.append(rows)
            found.append(np.stack([crossing(rows, *edge) for edge in edges], axis=1))
    return np.concatenate(found_rows), np.concatenate(found)


def split_at(mesh: Mesh, simplices: Simplices, levels: Sequence[Functions]) -> Simplices:
    """Divide segments or triangles along the zeros of each level, so that none straddles a jump."""
    for level in levels if simplices.corners.shape[1] > 1 else ():
        values = level(simplices.vertices(mesh))[..., 0]
        corners, below, crossing = _sorted_crossings(simplices.corners, values)
        size, cells = corners.shape[1], simplices.cells
        is_whole = np.minimum(-values.min(axis=1), values.max(axis=1)) <= 1e-6 * np.ptp(values, 1)
        parts = [(cells[is_whole], corners[is_whole])]
        for count in range(1, size):
            rows = np.flatnonzero((below == count) & ~is_whole)
            lone, *others = range(size) if count == 1 else reversed(range(size))
            apex, far = corners[rows, lone], [corners[rows, other] for other in others]
            cuts = [crossing(rows, lone, other) for other in others]
            pieces = [[apex, *cuts], *([*cuts[i:], *far[: i + 1]] for i in range(size - 1))]
            parts += [(cells[rows], np.stack(piece, axis=1)) for piece in pieces]
        simplices = Simplices(*map(np.concatenate, zip(*parts, strict=True)))
    return simplices


def delta_quadrature(
    mesh: Mesh, simplices: Simplices, levels: Functions, slopes: Functions, degree: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return points (simplices, points, axes) and weights for ∫f·Πδ(level) over the cells.

    `slopes` gives the levels' gradients, (..., levels, axes).
    """
    dimension = simplices.corners.shape[1] - 1
    element = reference_element(SIMPLICES[dimension], 1)
    local, weights = element.quadrature(degree)
    centres = np.repeat(mesh.element.centre, len(simplices.cells), axis=0)
    is_surface = mesh.element.dimension < mesh.points.shape[1]

    def gradients(points: np.ndarray) -> np.ndarray:
        """Return (simplices, points, axes, levels), along the cells where those are facets."""
        if not is_surface:
            return np.asarray(slopes(points).mT)
        flat, cells = points.reshape(-1, points.shape[2]), simplices.cells.repeat(len(local))
        found = mesh.pair(flat, np.arange(len(flat)), cells)
        tangents = mesh.map_each(found.local, cells)[1].reshape(*points.shape, centres.shape[1])
        return np.asarray(tangents @ left_inverse(tangents) @ slopes(points).mT)

    def place(local: np.ndarray) -> np.ndarray:
        points = simplices.at(mesh, element.values(local))
        for _ in range(_NEWTON_STEPS):
            steps = np.einsum("spla,spl->spa", left_inverse(gradients(points)), levels(points))
            points = points - steps
            if np.abs(steps).max() <= 1e-10 * np.abs(points).max():
                break
        return points

    points, steps = place(local), _STEP * np.eye(dimension)
    edges = [(place(local + step) - place(local - step)) / (2 * _STEP) for step in steps]
    measures = stretch(np.stack(edges, axis=-1)) if edges else 1.0
    with np.errstate(all="ignore"):
        return points, weights * measures / stretch(gradients(points))
