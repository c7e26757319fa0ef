"""The boundary of a two-dimensional Gmsh mesh, with its physical groups."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.gmsh import GmshMesh, read_gmsh
from kacflow.files.text import read_bytes

# The nodes in order around each kind of cell, and along each kind of line.
_CELL_NODE_ORDER = {
    "triangle": (0, 1, 2, 0),
    "quad": (0, 1, 2, 3, 0),
    "triangle6": (0, 3, 1, 4, 2, 5, 0),
    "quad8": (0, 4, 1, 5, 2, 6, 3, 7, 0),
    "quad9": (0, 4, 1, 5, 2, 6, 3, 7, 0),
}
_LINE_NODE_ORDER = {"line": (0, 1), "line3": (0, 2, 1)}

Edge = tuple[int, int]


@dataclass(frozen=True, eq=False)
class MeshBoundary:
    """The edges that only one cell of a plane mesh has, as pairs of indices into `points`."""

    points: np.ndarray  # (nodes, 2)
    edges: dict[Edge, frozenset[str]]  # each with the groups that it is in
    groups: tuple[str, ...]
    group_errors: dict[str, str]  # why a group cannot stand for a piece of the boundary
    content: bytes  # the file, for a run to keep


def read_mesh_boundary(path: Path) -> MeshBoundary:
    """Read a plane Gmsh mesh of order 1 or 2. Any other file raises `InputError`."""
    content = read_bytes(path, limits.MESH_FILE_BYTES)
    try:
        return _boundary(read_gmsh(content), path, content)
    except InputError:
        raise
    except Exception as fault:  # meshio raises whatever its parsing happens to meet
        cause = fault if type(fault) is ValueError else repr(fault)
        raise InputError(f"{path} is broken, or is not a Gmsh mesh: {cause}.") from fault


def _boundary(mesh: GmshMesh, path: Path, content: bytes) -> MeshBoundary:
    supported = {"vertex", *_CELL_NODE_ORDER, *_LINE_NODE_ORDER}
    if others := {block.type for block in mesh.blocks} - supported:
        raise InputError(f"{path} has {min(others)} cells. Only plane meshes of order 1 or 2 work.")
    # A cell in two physical groups is listed twice.
    cells = {
        tuple(cell)
        for block in mesh.blocks
        if block.type in _CELL_NODE_ORDER
        for cell in block.data[:, _CELL_NODE_ORDER[block.type]].tolist()
    }
    if not cells:
        raise InputError(f"{path} has no triangles or quadrilaterals. Is the surface in a group?")
    if min(map(min, cells)) < 0 or not np.isfinite(mesh.points).all():
        raise InputError(f"{path} is broken: a cell names a node that is missing or not finite.")
    if np.ptp(mesh.points[:, 2:], axis=0).sum() > 1e-9 * np.ptp(mesh.points[:, :2], axis=0).max():
        raise InputError(f"{path} does not lie in a plane of constant z.")
    uses = Counter(edge for cell in cells for edge in _edges(cell))
    if max(uses.values()) > 2:
        raise InputError(f"{path} is broken: its cells overlap.")
    groups = {
        name: {
            edge
            for kind, lines in parts
            for line in lines[:, _LINE_NODE_ORDER[kind]].tolist()
            for edge in _edges(line)
        }
        for name, parts in mesh.curves.items()
    }
    edges = {
        edge: frozenset(name for name, group_edges in groups.items() if edge in group_edges)
        for edge, count in uses.items()
        if count == 1
    }
    # Format 2.2 gives the tag 0 to cells that are in no group.
    faults = {
        name: f"The physical curve '{name}' in {path} {fault}"
        for name, group_edges in groups.items()
        if name != "0" and (fault := _group_error(group_edges, set(edges), mesh.points))
    }
    return MeshBoundary(
        mesh.points[:, :2], edges, tuple(filter(groups.get, groups)), faults, content
    )


def _edges(nodes: tuple[int, ...]) -> list[Edge]:
    return [(min(pair), max(pair)) for pair in pairwise(nodes)]


def _group_error(group_edges: set[Edge], boundary: set[Edge], points: np.ndarray) -> str:
    """Return why a physical curve cannot name a piece of the boundary, or "" if it can."""
    if not group_edges:
        return (
            "has no cells. In format 2.2, Mesh.SaveAll drops the groups: save without it, or in "
            "format 4.1."
        )
    if inner := group_edges - boundary:
        x, y = points[list(min(inner)), :2].mean(axis=0)
        return (
            f"has {len(inner)} edges that are not on the boundary, as at x = {x:.4g}, y = {y:.4g}. "
            "Conditions and integrals apply only on the boundary, so take them out of the group."
        )
    return ""
