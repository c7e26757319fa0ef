"""Gmsh files: meshio reads the nodes and the cells, and the physical curves are read here.

meshio keeps one group for each name, and one signed tag for each entity. It also refuses a file
in which only some entities are in groups.
"""

import contextlib
import io
import re
import tempfile
from codecs import BOM_UTF8
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_FORMAT = re.compile(rb"\$MeshFormat\s+(\S+)\s+([01])\s+([48])")
_NAME = re.compile(rb'^ *1[ \t]+-?(\d+)[ \t]+"?(.*?)"?[ \r]*$', re.MULTILINE)


@dataclass(frozen=True, eq=False)
class GmshMesh:
    """A mesh's nodes and cells, and its physical curves."""

    points: np.ndarray  # (nodes, 3)
    blocks: list[Any]  # meshio's, each with a `type` and the `data` (cells, nodes)
    curves: dict[str, list[tuple[str, np.ndarray]]]  # each group's cells, with their type


def read_gmsh(content: bytes) -> GmshMesh:
    """Parse version 2.2, 4.0 or 4.1, text or binary. A group with no name goes by its number."""
    import meshio  # slow to import, and seldom needed

    # Gmsh writes version 4.0 as 4, which meshio takes for 4.1.
    content = re.sub(rb"^(\$MeshFormat\s+)4 ", rb"\g<1>4.0 ", content.removeprefix(BOM_UTF8))
    if not (header := _FORMAT.search(content)):
        raise ValueError("it has no $MeshFormat")
    if b"$PartitionedEntities" in content:
        raise ValueError("it is partitioned. Save it in one piece")
    listed, content = _split_section(b"PhysicalNames", content)
    entities, content = _split_section(b"Entities", content)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        (rest := Path(folder, "rest.msh")).write_bytes(content)
        mesh = meshio.gmsh.read(rest)  # meshio.read would exit the process
    names = {int(tag): name.decode() for tag, name in _NAME.findall(listed)}
    groups = _groups_of_curves(entities, *header.groups()) if entities else None
    key = "gmsh:physical" if groups is None else "gmsh:geometrical"
    curves: dict[str, list[tuple[str, np.ndarray]]] = {}
    for block, tags in zip(mesh.cells, mesh.cell_data.get(key, ()), strict=False):
        for tag in np.unique(tags).tolist() if block.dim == 1 else ():
            # A minus sign only says that the curve runs the other way in its group.
            for group in map(abs, [tag] if groups is None else groups.get(tag, ())):
                cells = block.type, block.data[tags == tag]
                curves.setdefault(names.get(group, str(group)), []).append(cells)
    return GmshMesh(
        mesh.points, mesh.cells, curves | {n: [] for n in names.values() if n not in curves}
    )


def _split_section(section: bytes, content: bytes) -> tuple[bytes, bytes]:
    """Return a section's body, and the file without that section."""
    before, found, after = content.partition(b"$" + section)
    body, closed, after = after.partition(b"$End" + section)
    if found and not closed:
        raise ValueError(f"its ${section.decode()} does not end")
    return body.partition(b"\n")[2], before + after.lstrip(b" \r\n")


def _groups_of_curves(
    entities: bytes, version: bytes, binary: bytes, size_bytes: bytes
) -> dict[int, list[int]]:
    """Return the physical tags of each curve, from $Entities, which lists the points first."""
    take = _reader(entities, binary == b"1")
    size = f"u{int(size_bytes)}"
    points, curves, _, _ = take(size, 4)
    for _ in range(points):
        take("i4", 1)  # its tag
        take("f8", 6 if version == b"4.0" else 3)  # its position
        take("i4", *take(size, 1))  # its groups
    groups = {}
    for _ in range(curves):
        (tag,) = take("i4", 1)
        take("f8", 6)  # its bounding box
        groups[tag] = take("i4", *take(size, 1))
        take("i4", *take(size, 1))  # its ends
    return groups


def _reader(content: bytes, binary: bool) -> Callable[..., list[Any]]:
    """Return a function that takes the next `count` numbers of a `dtype` from a section."""
    stream = io.BytesIO(content)
    words = iter(() if binary else content.split())

    def take(dtype: str, count: int) -> list[Any]:
        if binary:
            return list(np.frombuffer(stream.read(count * int(dtype[1])), dtype, count).tolist())
        return [(float if dtype == "f8" else int)(next(words)) for _ in range(count)]

    return take
