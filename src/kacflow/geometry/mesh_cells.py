"""From a file's blocks of cells to cells of one kind and one order, in Basix's node order.

Mixed cells are split into simplices with no new corners. Each face is cut from its lowest-numbered
corner, and each cell is joined to its own, so two neighbours cut the face between them alike.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from kacflow.files.mesh_formats import listing
from kacflow.files.mesh_formats.listing import Block, Shape
from kacflow.geometry.mesh import Mesh, corner_keys
from kacflow.numerics.reference_elements import SIMPLICES, reference_element

# Files go around a square, and Basix goes row by row. The same exchange leads back.
_BASIX_CORNERS = {"quadrilateral": [0, 1, 3, 2], "hexahedron": [0, 1, 3, 2, 4, 5, 7, 6]}
_HEXAHEDRON_DIAGONALS = listing.corner_sets("06 17 24 35")


class UniformCells(NamedTuple):
    """A mesh with no names yet, whose points are the file's, followed by any new ones."""

    mesh: Mesh
    sources: np.ndarray  # (cells,): the listed cell that each is from, counting through the blocks


def uniform_cells(points: np.ndarray, blocks: list[Block]) -> UniformCells:
    """Return the cells of blocks of one dimension, which are split only if their shapes differ."""
    shape = blocks[0].shape
    order = 2 if any(block.columns for block in blocks) else 1
    if shape in (listing.WEDGE, listing.PYRAMID) or any(
        block.shape != shape or _is_collapsed(block) for block in blocks
    ):
        cell_type, starts = SIMPLICES[shape.dimension], np.cumsum([len(b.nodes) for b in blocks])
        parts = [split(block.shape, block.corners) for block in blocks]
        corners = np.concatenate([simplices for simplices, _ in parts])
        sources = np.concatenate(
            [start + rows for start, (_, rows) in zip([0, *starts], parts, strict=False)]
        )
    else:
        cell_type = shape.name
        corners = in_basix_order(shape, np.concatenate([block.corners for block in blocks]))
        sources = np.arange(len(corners))
        if order == 2 and (cells := _complete_cells(blocks)) is not None:
            return UniformCells(Mesh(cell_type, order, points, cells), sources)
    if order == 1:
        return UniformCells(Mesh(cell_type, order, points, corners), sources)
    middles = _Middles(points, blocks)
    for block in blocks:
        middles.complete(block)
    columns = [middles.find(corners[:, around]) for around in _around_middles(cell_type)]
    cells = np.column_stack([corners, *columns])
    return UniformCells(Mesh(cell_type, order, middles.points, cells), sources)


def region_index(mesh: Mesh) -> np.ndarray:
    """Return (cells,): the place among the regions of the smallest that has each, or else -1."""
    index = np.full(len(mesh.cells), -1, np.int32)
    for place, cells in sorted(enumerate(mesh.regions.values()), key=lambda p: (-len(p[1]), -p[0])):
        index[cells] = place
    return index


def in_basix_order(shape: Shape, corners: np.ndarray) -> np.ndarray:
    """Reorder corners (cells, corners) from a file's order."""
    return corners[:, _BASIX_CORNERS[shape.name]] if shape.name in _BASIX_CORNERS else corners


def split(shape: Shape, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return simplices (simplices, dimension + 1) that fill the cells, and the cell of each."""
    if shape.name in SIMPLICES:
        return corners, np.arange(len(corners))
    lowest, simplices, rows = corners.min(axis=1), [], []
    for facet in shape.facets:
        far = np.flatnonzero((corners[:, facet] != lowest[:, None]).all(axis=1))
        bases, own = corners[far][:, facet], np.arange(len(far))
        if len(facet) == 4:
            bases, own = split(listing.QUADRILATERAL, bases)
        # A collapsed cell, such as a hexahedron that stands for a wedge, has facets of no size.
        is_kept = ~_repeats(bases)
        simplices.append(np.c_[lowest[far[own]], bases][is_kept])
        rows.append(far[own][is_kept])
    order = np.argsort(np.concatenate(rows), kind="stable")
    return np.concatenate(simplices)[order], np.concatenate(rows)[order]


def _repeats(corners: np.ndarray) -> np.ndarray:
    return np.asarray((np.diff(np.sort(corners, axis=1), axis=1) == 0).any(axis=1))


def _is_collapsed(block: Block) -> bool:
    return block.shape.name not in SIMPLICES and bool(_repeats(block.corners).any())


def _around_middles(cell_type: str) -> list[np.ndarray]:
    """Return the corners around each of the other nodes of order 2, both in Basix's order."""
    element = reference_element(cell_type, 2)
    weights = element.linear.values(element.nodes[len(element.linear.nodes) :])
    return [np.flatnonzero(row > 1e-9) for row in weights]


def _complete_cells(blocks: list[Block]) -> np.ndarray | None:
    """Return the nodes of order 2 in Basix's order, if the file lists them all."""
    shape = blocks[0].shape
    corners = in_basix_order(shape, np.arange(shape.corners)[None])[0]
    wanted = [tuple(sorted(corners[around].tolist())) for around in _around_middles(shape.name)]
    if any(len(block.columns) < len(wanted) for block in blocks):
        return None
    return np.concatenate([b.nodes[:, [*corners, *(b.columns[w] for w in wanted)]] for b in blocks])


class _Middles:
    """The node at the middle of each edge, face and cell. One that the file lacks is added."""

    def __init__(self, points: np.ndarray, blocks: list[Block]) -> None:
        self.points = points
        listed = [(b, around, column) for b in blocks for around, column in b.columns.items()]
        keys = np.concatenate([corner_keys(b.corners[:, around]) for b, around, _ in listed])
        self._keys, first = np.unique(keys, return_index=True)
        self._nodes = np.concatenate([b.nodes[:, column] for b, _, column in listed])[first]

    def complete(self, block: Block) -> None:
        """Add the middles of faces and cells, where the serendipity element maps them.

        Each is also the middle of the diagonals, which become edges if the cell is split.
        """
        shape, corners = block.shape, block.corners
        squares = [(0, 1, 2, 3)] if shape is listing.QUADRILATERAL else shape.facets
        for square in (facet for facet in squares if len(facet) == 4):
            edges = list(zip(square, np.roll(square, 1), strict=True))
            self._add_centres(corners, square, edges, 1 / 2, [square[::2], square[1::2]])
        if shape is listing.HEXAHEDRON:
            edges = [
                pair
                for pair in combinations(range(8), 2)
                if sum(set(pair) <= set(facet) for facet in shape.facets) == 2
            ]
            self._add_centres(corners, tuple(range(8)), edges, 1 / 4, list(_HEXAHEDRON_DIAGONALS))

    def _add_centres(
        self,
        corners: np.ndarray,
        around: tuple[int, ...],
        edges: list[tuple[int, int]],
        edge_weight: float,
        diagonals: list[tuple[int, ...]],
    ) -> None:
        on_edges = self.find(corners[:, edges].reshape(-1, 2)).reshape(len(corners), -1)
        places = edge_weight * self.points[on_edges].sum(axis=1)
        places -= self.points[corners[:, around]].sum(axis=1) / 4
        centres = self.find(corners[:, around], places)
        for diagonal in diagonals:
            keys = corner_keys(corners[:, diagonal])
            new = self._unknown(keys)
            self._insert(keys[new], centres[new])

    def find(self, corners: np.ndarray, places: np.ndarray | None = None) -> np.ndarray:
        """Return the middle of each set of corners. New nodes go at `places`, or at the mean."""
        keys = corner_keys(corners)
        new = self._unknown(keys)
        added = self.points[corners[new]].mean(axis=1) if places is None else places[new]
        self._insert(keys[new], len(self.points) + np.arange(len(new)))
        self.points = np.concatenate([self.points, added])
        return np.asarray(self._nodes[np.searchsorted(self._keys, keys)])

    def _unknown(self, keys: np.ndarray) -> np.ndarray:
        """Return a row for each different key that has no node yet, in the order of the keys."""
        different, rows = np.unique(keys, return_index=True)
        places = np.searchsorted(self._keys, different).clip(max=len(self._keys) - 1)
        return np.asarray(rows[self._keys[places] != different])

    def _insert(self, keys: np.ndarray, nodes: np.ndarray) -> None:
        places = np.searchsorted(self._keys, keys)
        self._keys = np.insert(self._keys, places, keys)
        self._nodes = np.insert(self._nodes, places, nodes)
