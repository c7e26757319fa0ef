"""A mesh as its file lists it: nodes, and blocks of cells of any shape, in named groups."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

LABELS = 2**32  # a file's own numbers are below this, and the higher bits can tell parts apart
_MAX_GROUPS = 5000  # each takes a pass over the cells


class Shape(NamedTuple):
    """A kind of cell. Gmsh, Abaqus and VTK all number the corners in one way."""

    name: str
    dimension: int
    corners: int
    # Each facet's corners, anticlockwise as seen from outside. The facets are in Abaqus's order.
    facets: tuple[tuple[int, ...], ...] = ()


def corner_sets(text: str) -> tuple[tuple[int, ...], ...]:
    """Turn text such as "01 12" into ((0, 1), (1, 2))."""
    return tuple(tuple(map(int, word)) for word in text.split())


POINT = Shape("point", 0, 1)
LINE = Shape("interval", 1, 2)
TRIANGLE = Shape("triangle", 2, 3, corner_sets("01 12 20"))
QUADRILATERAL = Shape("quadrilateral", 2, 4, corner_sets("01 12 23 30"))
TETRAHEDRON = Shape("tetrahedron", 3, 4, corner_sets("021 013 123 203"))
PYRAMID = Shape("pyramid", 3, 5, corner_sets("0321 014 124 234 304"))
WEDGE = Shape("wedge", 3, 6, corner_sets("021 345 0143 1254 2035"))
HEXAHEDRON = Shape("hexahedron", 3, 8, corner_sets("0321 4567 0154 1265 2376 3047"))

# What each node after the corners is the middle of, in VTK. Abaqus has the same edges.
VTK_MIDDLES = {
    POINT: "",
    LINE: "01",
    TRIANGLE: "01 12 20",
    QUADRILATERAL: "01 12 23 30 0123",
    TETRAHEDRON: "01 12 20 03 13 23",
    PYRAMID: "01 12 23 30 04 14 24 34",
    WEDGE: "01 12 20 34 45 53 03 14 25 0143 1254 2035",
    HEXAHEDRON: "01 12 23 30 45 56 67 74 04 15 26 37 0374 1265 0154 3267 0123 4567 01234567",
}


@dataclass(frozen=True, eq=False)
class Block:
    """Cells of one shape and one number of nodes.

    Attributes:
        nodes: (cells, cell nodes), as indices into the points. The corners come first.
        labels: (cells,): the number by which the file knows each.
        groups: The rows of each named group.
        middles: For each node after the corners, the corners that it is the middle of, as
            `corner_sets` reads them. Those past the last node are ignored.
    """

    shape: Shape
    nodes: np.ndarray
    labels: np.ndarray
    groups: dict[str, np.ndarray]
    middles: str = ""

    @property
    def corners(self) -> np.ndarray:
        """Each cell's corners, (cells, corners)."""
        return self.nodes[:, : self.shape.corners]

    @property
    def columns(self) -> dict[tuple[int, ...], int]:
        """The column of each node after the corners, by the sorted corners around it."""
        columns = range(self.shape.corners, self.nodes.shape[1])
        pairs = zip(corner_sets(self.middles), columns, strict=False)
        return {tuple(sorted(around)): column for around, column in pairs}


@dataclass(frozen=True, eq=False)
class Listing:
    """What a mesh file holds. The cells of the highest dimension are the mesh.

    Attributes:
        points: (nodes, 3), in the file's order.
        content: The file, with any that it includes, for a run to keep.
        declared: The names of groups by their dimension, even of those that have no cells.
        node_sets: Named nodes, which stand for the boundary facets that they cover.
        outer: The groups of which only the facets on the boundary are meant.
        group_words: What the format calls a group of each dimension.
    """

    points: np.ndarray
    blocks: list[Block]
    content: bytes
    declared: dict[int, list[str]] = field(default_factory=dict)
    node_sets: dict[str, np.ndarray] = field(default_factory=dict)
    outer: frozenset[str] = frozenset()
    group_words: tuple[str, ...] = ("set", "surface", "surface", "region")


def check_group_count(count: int) -> None:
    """Raise `ValueError` if a file has so many names that reading them would be slow."""
    if count > _MAX_GROUPS:
        raise ValueError(f"it has more groups than the limit of {_MAX_GROUPS}")


def rows_of(labels: np.ndarray, wanted: np.ndarray, what: str = "node") -> np.ndarray:
    """Return where each of `wanted` (...) is in `labels`, which must all differ."""
    order = np.argsort(labels, kind="stable")
    rising = labels[order]
    if len(twice := rising[1:][np.diff(rising) == 0]):
        raise ValueError(f"it has the {what} {twice[0] % LABELS} twice")
    if not len(labels):
        raise ValueError(f"it has no {what}s")
    if int(rising[-1]) - int(rising[0]) == len(rising) - 1:
        places = wanted - rising[0]
    else:
        places = np.searchsorted(rising, wanted)
    places = places.clip(0, len(rising) - 1)
    if len(missing := wanted[rising[places] != wanted]):
        raise ValueError(f"it names the {what} {missing[0] % LABELS}, which is missing")
    return np.asarray(order[places])
