"""The boundary of a two-dimensional Gmsh mesh, with its physical groups."""

import contextlib
import io
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.errors import InputError

# The nodes in order around each kind of cell, and along each kind of line.
_AROUND = {
    "triangle": (0, 1, 2, 0),
    "quad": (0, 1, 2, 3, 0),
    "triangle6": (0, 3, 1, 4, 2, 5, 0),
    "quad8": (0, 4, 1, 5, 2, 6, 3, 7, 0),
    "quad9": (0, 4, 1, 5, 2, 6, 3, 7, 0),
}
_ALONG = {"line": (0, 1), "line3": (0, 2, 1)}

Edge = tuple[int, int]


@dataclass(frozen=True, eq=False)
class MeshBoundary:
    points: np.ndarray  # (nodes, 2)
    edges: dict[Edge, frozenset[str]]  # each with the groups that it is in
    groups: tuple[str, ...]
    content: bytes  # the file, for a run to keep


def read_mesh_boundary(path: Path) -> MeshBoundary:
    import meshio  # slow to import, and seldom needed

    try:
        if path.stat().st_size > limits.MESH_FILE_BYTES:
            raise InputError(f"{path} is past the limit of {limits.MESH_FILE_BYTES // 2**20} MiB.")
        with contextlib.redirect_stderr(io.StringIO()):
            mesh = meshio.gmsh.read(path)  # meshio.read would exit the process
        return _boundary(mesh, path)
    except InputError:
        raise
    except OSError as fault:
        raise InputError(f"Cannot read the mesh {path}: {fault.strerror}.") from fault
    except Exception as fault:  # meshio raises whatever its parsing happens to meet
        raise InputError(f"{path} is broken, or is not a Gmsh mesh: {fault!r}.") from fault


def _boundary(mesh: Any, path: Path) -> MeshBoundary:
    if others := {block.type for block in mesh.cells} - {"vertex", *_AROUND, *_ALONG}:
        raise InputError(f"{path} has {min(others)} cells. Only plane meshes of order 1 or 2 work.")
    # A cell in two physical groups is listed twice.
    cells = {
        tuple(cell)
        for block in mesh.cells
        if block.type in _AROUND
        for cell in block.data[:, _AROUND[block.type]].tolist()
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
    groups = _groups(mesh)
    edges = {
        edge: frozenset(name for name, members in groups.items() if edge in members)
        for edge, count in uses.items()
        if count == 1
    }
    return MeshBoundary(mesh.points[:, :2], edges, tuple(groups), path.read_bytes())


def _edges(nodes: tuple[int, ...]) -> list[Edge]:
    return [(min(pair), max(pair)) for pair in pairwise(nodes)]


def _groups(mesh: Any) -> dict[str, set[Edge]]:
    """The edges of each physical curve. One that has no name goes by its number."""
    names = {tag: name for name, (tag, dimension) in mesh.field_data.items() if dimension == 1}
    groups: dict[str, set[Edge]] = defaultdict(set)
    for index, block in enumerate(mesh.cells):
        if block.type in _ALONG and "gmsh:physical" in mesh.cell_data:
            lines, tags = block.data[:, _ALONG[block.type]], mesh.cell_data["gmsh:physical"][index]
            members = {names.get(tag, str(tag)): tags == tag for tag in np.unique(tags)}
            # Version 4 gives a line only its first tag, and lists every group apart.
            members |= {n: mesh.cell_sets[n][index] for n in names.values() if n in mesh.cell_sets}
            for name, rows in members.items():
                groups[name].update(edge for line in lines[rows].tolist() for edge in _edges(line))
    return groups
