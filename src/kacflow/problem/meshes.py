"""Reading a `domain.mesh` that is a file of cells, in two dimensions or three."""

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from kacflow.files.mesh_formats import whole_content
from kacflow.geometry.construction import mesh_region
from kacflow.geometry.mesh import Mesh
from kacflow.geometry.mesh_file import MeshFile, read_mesh
from kacflow.geometry.part import Part
from kacflow.geometry.plane import PlaneRegion
from kacflow.problem.data import DataFiles
from kacflow.problem.entries import Table

_RUN_COPY = re.compile(r"embedded-\d+\.msh")  # it was checked before its run was trained
_LARGEST_SCALE = 1e20  # products of several lengths must not overflow


def mesh_axes(table: Table, data: DataFiles) -> tuple[str, ...]:
    """Return the axes that the mesh file spans."""
    return tuple("xyz"[: _mesh_file(data.path(table, "mesh")).mesh.points.shape[1]])


def read_cells(table: Table, data: DataFiles) -> tuple[Mesh, PlaneRegion | Part]:
    """Return the file's cells in the problem's units, and the shape that they fill."""
    file = _mesh_file(path := data.path(table, "mesh"))
    data.embed(table, file.content, "mesh")
    return _shape_of(file, read_scale(table), str(path))


def read_scale(table: Table) -> float:
    """Return what multiplies the coordinates of a mesh, a CAD file or solids."""
    scale = table.positive("scale") if "scale" in table else 1.0
    if not 1 / _LARGEST_SCALE <= scale <= _LARGEST_SCALE:
        raise table.error("scale", f"must be from {1 / _LARGEST_SCALE:g} to {_LARGEST_SCALE:g}.")
    return scale


def _mesh_file(path: Path) -> MeshFile:
    return _parsed(path, whole_content(path))


@lru_cache(maxsize=2)
def _parsed(path: Path, content: bytes) -> MeshFile:
    """Read a file once for each content that it has, however often its problem is changed."""
    return read_mesh(path, is_checked=bool(_RUN_COPY.fullmatch(path.name)))


@lru_cache(maxsize=2)
def _shape_of(file: MeshFile, scale: float, source: str) -> tuple[Mesh, PlaneRegion | Part]:
    mesh = replace(file.mesh, points=file.mesh.points * scale)
    if mesh.points.shape[1] == 3:
        return mesh, Part(mesh, group_errors=file.group_errors)
    return mesh, mesh_region(replace(file.boundary, points=mesh.points), source)
