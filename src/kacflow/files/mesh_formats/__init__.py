"""Reading mesh files. The format is told from the content, so a run's copy may have any name."""

from pathlib import Path

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.mesh_formats.gmsh import read_gmsh
from kacflow.files.mesh_formats.listing import Listing
from kacflow.files.text import read_bytes


def read_listing(path: Path) -> Listing:
    """Read a Gmsh file. Any other raises `InputError`."""
    content = read_bytes(path, limits.MESH_FILE_BYTES)
    try:
        return read_gmsh(content)
    except ValueError as fault:
        raise InputError(f"{path} is broken, or is not a Gmsh mesh: {fault}.") from fault
