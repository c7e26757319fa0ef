"""The named solids of a STEP, IGES or BREP file."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.defaults import cad as defaults
from kacflow.engine.cad_shapes import Frame, NamedShape, Shape, bounds_of, size_of, volume_of
from kacflow.engine.loading import load
from kacflow.errors import InputError

# What exporters write where the user gave no name.
_NO_NAME = re.compile(r"none|solid|compound|shell|open_cascade.*|_*", re.IGNORECASE)


def read_bodies(file: Path, scale: float, source: str) -> tuple[Frame, list[NamedShape]]:
    """Return the file's solids in working coordinates. One with no name is `solid_1`, and so on."""
    occ = load("netgen.occ")
    try:
        geometry = occ.OCCGeometry(str(file))
        shape = geometry.shape
        faces = shape.faces
    except Exception as fault:  # its readers raise several types of their own
        raise InputError(
            f"{source} is broken, or is not a {file.suffix} file: it cannot be read."
        ) from fault
    if not len(faces):
        raise InputError(f"{source} has no solids and no faces. Is it complete?")
    if len(faces) > limits.CAD_FACES or len(shape.solids) > limits.SOLID_COPIES:
        raise InputError(
            f"{source} has {len(shape.solids)} solids and {len(faces)} faces, past the limit of "
            f"{limits.SOLID_COPIES} or {limits.CAD_FACES}. Remove small details."
        )
    for name, solid in _products(geometry.GetAssemblyTree()):
        solid.name = _identifier(solid.name) or name
    for face in faces:
        face.name = _identifier(face.name)
    frame = Frame.around([bounds_of(shape) * scale])
    shape = shape.Scale((0, 0, 0), scale * frame.factor).Move(tuple(frame.shift))
    solids = list(shape.solids)
    bounding = {face for solid in solids for face in solid.faces}
    if loose := [face for face in shape.faces if face not in bounding]:
        solids += _sew(loose, source)
    names = [_identifier(solid.name) or f"solid_{n}" for n, solid in enumerate(solids, 1)]
    return frame, [
        NamedShape(name, f"'{name}' in {source}", [solid if solid.mass > 0 else solid.Reversed()])
        for name, solid in zip(names, solids, strict=True)
    ]


def _identifier(name: str | None) -> str:
    """Return a name that an expression can use, or "" for none."""
    word = re.sub(r"\W+", "_", name or "").strip("_")
    if _NO_NAME.fullmatch(word):
        return ""
    return f"_{word}" if word[0].isdigit() or word == "rest" else word


def _products(node: Any) -> Iterator[tuple[str, Shape]]:
    """Yield each solid of an assembly, after the name of the part that it is in."""
    if node is not None and node.children:
        for child in node.children:
            yield from _products(child)
    elif node is not None and node.shape is not None:
        yield from ((_identifier(node.name), solid) for solid in node.shape.solids)


def _sew(faces: list[Shape], source: str) -> list[Shape]:
    """Return the solids that loose faces enclose. A shell inside another is a cavity."""
    occ = load("netgen.occ")
    sheet = occ.Compound(faces)
    sewn = occ.Sew(faces, defaults.SEWING_RTOL * size_of(sheet))
    shells = list(sewn.shells) or list(sewn.faces)
    if sum(len(shell.faces) for shell in shells) < len(sewn.faces) or not all(
        map(_is_closed, shells)
    ):
        is_flat = np.ptp(bounds_of(sheet), axis=0).min() < defaults.SEWING_RTOL * size_of(sheet)
        advice = (
            "For a shape in the plane, give a mesh of it, or domain.outline."
            if is_flat
            else "Export it as solids, without any other surfaces."
        )
        raise InputError(f"{source} has faces that enclose no solid. {advice}")
    enclosed = [occ.Solid(shell) for shell in shells]
    enclosed = [solid if solid.mass > 0 else solid.Reversed() for solid in enclosed]
    solids: list[Shape] = []
    for solid in sorted(enclosed, key=lambda solid: -solid.mass):
        around = (i for i, outer in enumerate(solids) if volume_of(outer * solid) > solid.mass / 2)
        if (index := next(around, None)) is None:
            solids.append(solid)
        else:
            solids[index] = (solids[index] - solid).solids[0]
    return solids


def _is_closed(shell: Shape) -> bool:
    """Return whether a shell has no rim: each edge has two faces, or is a face's own seam."""
    uses = Counter(edge for face in shell.faces for edge in face.edges)
    for face in shell.faces:
        # Going round a face passes a seam twice, and so counts its length twice.
        seams = sum(wire.mass for wire in face.wires) - sum(edge.mass for edge in face.edges)
        lone = sum(edge.mass for edge in face.edges if uses[edge] == 1)
        if lone - seams > defaults.SEWING_RTOL * size_of(shell):
            return False
    return True
