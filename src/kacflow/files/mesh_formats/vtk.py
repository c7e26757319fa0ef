"""VTK's unstructured grids, as `.vtk` or `.vtu`, through meshio.

The format has no names. Each value of each array of whole numbers on the cells is a group, which
is called ARRAY_VALUE.
"""

import contextlib
import io
import lzma
import re
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.mesh_formats import listing
from kacflow.files.mesh_formats.listing import VTK_MIDDLES, Block, Listing

_MAX_VALUES = 256  # an array with more of them numbers the cells, and does not group them
_SHAPES = {
    "vertex": listing.POINT,
    "line": listing.LINE,
    "triangle": listing.TRIANGLE,
    "quad": listing.QUADRILATERAL,
    "tetra": listing.TETRAHEDRON,
    "pyramid": listing.PYRAMID,
    "wedge": listing.WEDGE,
    "hexahedron": listing.HEXAHEDRON,
}


def read_vtk(content: bytes) -> Listing:
    """Parse a file in the legacy or the XML format, or raise `ValueError`."""
    mesh = _parse(content.lstrip())
    points = np.pad(np.asarray(mesh.points, float), [(0, 0), (0, 3 - mesh.points.shape[1])])
    ends = np.cumsum([0] + [len(block.data) for block in mesh.cells])
    arrays = {
        re.sub(r"\W+", "_", name.replace("%20", " ")): values.ravel()
        for name, parts in mesh.cell_data.items()
        if parts and not name.startswith("vtk")
        if (values := np.concatenate(parts)).dtype.kind in "iu" and values.size == ends[-1]
        if len(np.unique(values)) <= _MAX_VALUES
    }
    listing.check_group_count(sum(len(np.unique(values)) for values in arrays.values()))
    by_kind, blocks = defaultdict(list), []
    for block, start, stop in zip(mesh.cells, ends, ends[1:], strict=False):
        by_kind[block.type].append((block.data, np.arange(start, stop)))
    for kind, parts in by_kind.items():
        if (shape := _SHAPES.get(kind.rstrip("0123456789"))) is None:
            raise ValueError(f"its {kind} cells do not work")
        nodes, labels = (np.concatenate(each).astype(int) for each in zip(*parts, strict=True))
        if nodes.shape[1] > shape.corners + len(VTK_MIDDLES[shape].split()):
            raise ValueError(f"its {kind} cells are not of order 1 or 2")
        nodes = listing.rows_of(np.arange(len(points)), nodes)
        groups = {
            f"{name}_{value}": np.flatnonzero(values[labels] == value)
            for name, values in arrays.items()
            for value in np.unique(values[labels]).tolist()
            if value >= 0  # Gmsh gives -1 to cells that are in no group
        }
        if shape is listing.WEDGE:
            nodes = _upright_wedges(points, nodes)
        blocks.append(Block(shape, nodes, labels, groups, VTK_MIDDLES[shape]))
    return Listing(points, blocks, content)


class _Unpacker:
    """Stands in for `zlib` and `lzma` in meshio, which would unpack a file of any size."""

    def __init__(self) -> None:
        self.left = limits.MESH_FILE_BYTES

    def decompress(self, block: bytes) -> bytes:
        stream = lzma.LZMADecompressor() if block.startswith(b"\xfd7zXZ") else zlib.decompressobj()
        data = stream.decompress(block, self.left + 1)
        self.left -= len(data)
        if self.left < 0:
            raise InputError(
                f"Unpacked, the .vtu file is past the limit of {limits.MESH_FILE_BYTES // 2**20} "
                "MiB. Save the mesh without its results, or use a coarser one."
            )
        if not stream.eof:
            raise ValueError("a compressed block is cut short")
        return data


def _parse(content: bytes) -> Any:
    # Both are slow to import, and seldom needed.
    from unittest.mock import patch

    import meshio

    is_legacy = content.startswith(b"#")
    if len(re.findall(rb"<Piece\b", content)) > 1:
        raise ValueError("it has several pieces. Merge them")
    unpacker = _Unpacker()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(io.StringIO()) as said,
        patch.multiple("meshio.vtu._vtu", zlib=unpacker, lzma=unpacker),
    ):
        (copy := Path(folder, "mesh")).write_bytes(content + b"\n")  # Gmsh leaves it out
        try:  # meshio.read would exit the process
            mesh = (meshio.vtk if is_legacy else meshio.vtu).read(copy)
        except InputError:
            raise
        except Exception as fault:  # meshio raises whatever its parsing happens to meet
            if isinstance(fault, KeyError) and re.match("'(wedge|pyramid)", str(fault)):
                raise ValueError(f"its {fault} cells work only in Gmsh and Abaqus files") from None
            cause = str(fault).rstrip(".") or "it is cut short, or has an unusual kind of cell"
            raise ValueError(cause) from fault
    if dropped := re.search(r"cannot\s+handle\s+\(type\s+(\d+)", said.getvalue()):
        raise ValueError(f"its cells of type {dropped[1]} do not work. Tetrahedralise them")
    return mesh


def _upright_wedges(points: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Writers disagree on which way a wedge's first triangle faces, so go by most of the cells."""
    edges = points[nodes[:, 1:4]] - points[nodes[:, :1]]
    if not (np.linalg.det(edges) < 0).mean() > 0.5:
        return nodes
    mirror = [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8, *range(12, 18)]
    return nodes[:, mirror[: nodes.shape[1]]]
