"""Reading mesh files. The format is told from the content, so a run's copy may have any name."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.mesh_formats.abaqus import read_abaqus
from kacflow.files.mesh_formats.abaqus_cards import with_included_files
from kacflow.files.mesh_formats.gmsh import read_gmsh
from kacflow.files.mesh_formats.listing import Listing
from kacflow.files.mesh_formats.vtk import read_vtk
from kacflow.files.text import read_bytes

_ABAQUS_KEYWORD = re.compile(rb"(?:^|[\r\n])[ \t]*\*(?:\*|heading|node|part|include)", re.I)
_START_BYTES = 2**16
_READERS = {"a Gmsh": read_gmsh, "an Abaqus": read_abaqus, "a VTK": read_vtk}


def whole_content(path: Path) -> bytes:
    """Return a mesh file with any that it includes, without parsing it."""
    content = read_bytes(path, limits.MESH_FILE_BYTES).removeprefix(BOM_UTF8)
    with _reading(path, kind := _format_of(content, path)):
        return with_included_files(content, path) if _READERS[kind] is read_abaqus else content


def read_listing(path: Path) -> Listing:
    """Read a Gmsh, Abaqus or VTK file. Any other raises `InputError`."""
    content = whole_content(path)
    # Points that are not finite are refused later.
    with _reading(path, kind := _format_of(content, path)), np.errstate(all="ignore"):
        return _READERS[kind](content)


def _format_of(content: bytes, path: Path) -> str:
    start = content[:_START_BYTES].lstrip()
    if not start:
        raise InputError(f"{path} is broken: it is empty.")
    if start.startswith(b"# vtk") or b"<VTKFile" in start:
        return "a VTK"
    if not start.startswith(b"$") and _ABAQUS_KEYWORD.search(start):
        return "an Abaqus"
    if start.startswith(b"$") or b"$MeshFormat" in start:
        return "a Gmsh"
    advice = " Save it as UTF-8." if start.startswith((b"\xff\xfe", b"\xfe\xff")) else ""
    raise InputError(
        f"{path} is broken, or is not a Gmsh mesh, an Abaqus input file or a VTK grid.{advice}"
    )


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ValueError as fault:
        raise InputError(f"{path} is broken, or is not {kind} mesh: {fault}.") from fault
