"""The integral and the largest value of a function over a mesh's cells, by splitting them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kacflow.geometry.mesh import Mesh, stretch
from kacflow.numerics.reference_elements import reference_element

_DEGREE = 5
_RTOL = 1e-9  # of the integral of the function's size
_FIRST_PATCHES = 500  # at least, so that a narrow peak is seen
_MOST_PATCHES = 2**17  # at one depth, which takes about a second
_MOST_SPLITS = 40
_BEST_PATCHES = 64  # that are searched for a maximum
_CHUNK_PATCHES = 2**11

# Takes points (patches, points, axes), and the cell (patches,) of each row.
PointFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _Patches(NamedTuple):
    """Small copies of the reference cell, within the reference coordinates of cells."""

    cells: np.ndarray  # (patches,)
    corners: np.ndarray  # (patches, corners, dimension)

    @classmethod
    def fill(cls, mesh: Mesh, cells: np.ndarray) -> "_Patches":
        patches = cls(cells, np.tile(mesh.element.linear.nodes, (len(cells), 1, 1)))
        while len(patches.cells) < _FIRST_PATCHES and mesh.element.dimension:
            patches = patches.split(mesh)
        return patches

    def take(self, rows: np.ndarray | slice) -> "_Patches":
        return _Patches(self.cells[rows], self.corners[rows])

    def split(self, mesh: Mesh) -> "_Patches":
        quadratic = reference_element(mesh.cell_type, 2)
        nodes = quadratic.linear.values(quadratic.nodes) @ self.corners
        corners = nodes[:, quadratic.linear_cells].reshape(-1, *self.corners.shape[1:])
        return _Patches(self.cells.repeat(len(quadratic.linear_cells)), corners)

    def evaluate(
        self, mesh: Mesh, function: PointFunction, local: np.ndarray, as_density: bool = False
    ) -> np.ndarray:
        """Return a function of each patch's points. A density is times the cell's stretch."""
        parts = []
        for start in range(0, len(self.cells), _CHUNK_PATCHES):
            cells, corners = self.take(np.s_[start : start + _CHUNK_PATCHES])
            within = mesh.element.linear.values(local) @ corners
            table = mesh.element.tabulate(within.reshape(len(cells) * len(local), -1))
            mapped = (
                table.reshape(len(table), len(cells), len(local), -1)
                @ mesh.points[mesh.cells[cells]]
            )
            values = function(mapped[0], cells)
            if as_density:
                width = 1 if mesh.is_affine[cells].all() else None
                values = values * stretch(np.moveaxis(mapped[1:, :, :width], 0, -1))
            parts.append(values)
        return np.concatenate(parts)


def integrate(
    mesh: Mesh, cells: np.ndarray, function: PointFunction, may_jump: PointFunction
) -> tuple[float, float]:
    """Return the integral over some cells, and its error as a share of that of the size.

    `may_jump` is given each patch's nodes, and says (patches,) whether a jump may pass through it.
    """
    local, weights = mesh.element.quadrature(_DEGREE)
    patches, children = _Patches.fill(mesh, cells), 2**mesh.element.dimension
    weights = weights * len(cells) / len(patches.cells)
    coarse = patches.evaluate(mesh, function, local, as_density=True) @ weights
    if children == 1:
        return float(coarse.sum()), 0.0
    nodes = reference_element(mesh.cell_type, 2).nodes
    total = size = 0.0
    for _ in range(_MOST_SPLITS):
        smaller, weights = patches.split(mesh), weights / children
        values = smaller.evaluate(mesh, function, local, as_density=True)
        fine, sizes = ((each @ weights).reshape(-1, children) for each in (values, np.abs(values)))
        changes, scale = fine.sum(axis=1) - coarse, size + sizes.sum()
        is_open = np.abs(changes) > _RTOL * scale / np.sqrt(len(changes))
        is_open |= patches.evaluate(mesh, may_jump, nodes)
        total, size = total + fine[~is_open].sum(), size + sizes[~is_open].sum()
        patches, coarse = smaller.take(is_open.repeat(children)), fine[is_open].ravel()
        if not 0 < len(coarse) * children <= _MOST_PATCHES:
            break
    error = abs(changes.sum()) + np.linalg.norm(changes)
    return float(total + coarse.sum()), float(error / (scale or 1))


def maximise(mesh: Mesh, cells: np.ndarray, function: PointFunction) -> float:
    """Return the largest value over some cells."""
    patches, nodes = _Patches.fill(mesh, cells), reference_element(mesh.cell_type, 3).nodes
    largest = -np.inf
    for _ in range(_MOST_SPLITS if mesh.element.dimension else 1):
        values = patches.evaluate(mesh, function, nodes).max(axis=1)
        largest = np.maximum(largest, values.max())
        if mesh.element.dimension:
            patches = patches.take(np.argsort(values)[-_BEST_PATCHES:]).split(mesh)
    return float(largest)
