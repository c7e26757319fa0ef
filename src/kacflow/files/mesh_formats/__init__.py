"""Reading mesh files. The format is told from the content, so a run's copy may have any name."""

import re
from codecs import BOM_UTF8
from functools import partial
from pathlib import Path

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.mesh_formats.abaqus import read_abaqus
from kacflow.files.mesh_formats.gmsh import read_gmsh
from kacflow.files.mesh_formats.listing import Listing
from kacflow.files.mesh_formats.vtk import read_vtk
from kacflow.files.text import read_bytes

_ABAQUS_KEYWORD = re.compile(rb"(?:^|[\r\n])[ \t]*\*(?:\*|heading|node|part|include)", re.I)
_START_BYTES = 2**16


def read_listing(path: Path) -> Listing:
    """Read a Gmsh, Abaqus or VTK file. Any other raises `InputError`."""
    content = read_bytes(path, limits.MESH_FILE_BYTES).removeprefix(BOM_UTF8)
    start = content[:_START_BYTES].lstrip()
    if not start:
        raise InputError(f"{path} is broken: it is empty.")
    if start.startswith(b"# vtk") or b"<VTKFile" in start:
        kind, read = "a VTK", partial(read_vtk, content.lstrip())
    elif not start.startswith(b"$") and _ABAQUS_KEYWORD.search(start):
        kind, read = "an Abaqus", partial(read_abaqus, content, path)
    elif start.startswith(b"$") or b"$MeshFormat" in start:
        kind, read = "a Gmsh", partial(read_gmsh, content)
    else:
        advice = " Save it as UTF-8." if start.startswith((b"\xff\xfe", b"\xfe\xff")) else ""
        raise InputError(
            f"{path} is broken, or is not a Gmsh mesh, an Abaqus input file or a VTK grid.{advice}"
        )
    try:
        with np.errstate(all="ignore"):  # points that are not finite are refused later
            return read()
    except InputError:
        raise
    except ValueError as fault:
        raise InputError(f"{path} is broken, or is not {kind} mesh: {fault}.") from fault
