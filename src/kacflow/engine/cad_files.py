"""The named solids of a STEP, IGES or BREP file."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from kacflow import limits
from kacflow.defaults import cad as defaults
from kacflow.engine.cad_shapes import (
    Frame,
    NamedShape,
    Shape,
    bounds_of,
    point_of,
    size_of,
    surface_points,
    volume_of,
)
from kacflow.engine.loading import load
from kacflow.errors import InputError

# What exporters write where the user gave no name.
_NO_NAME = re.compile(r"none|solid|compound|shell|open_cascade.*|_*", re.IGNORECASE)
# Open CASCADE would open the files that these entities name, and pass over any that is missing.
_OTHER_FILE = re.compile(rb"\b(DOCUMENT_FILE|PRODUCT_DEFINITION_WITH_ASSOCIATED_DOCUMENTS)\b", re.I)
_ENTITY = re.compile(
    r"#(\d+)\s*=\s*(PRODUCT\w*|NEXT_ASSEMBLY_USAGE_OCCURRENCE)\s*\(([^;]{0,4000});"
)


def read_bodies(file: Path, scale: float, source: str) -> tuple[Frame, list[NamedShape]]:
    """Return the file's solids in working coordinates. One with no name is `solid_1`, and so on."""
    occ, content = load("netgen.occ"), file.read_bytes()
    if file.suffix == ".step" and _OTHER_FILE.search(content):
        raise InputError(
            f"{source} refers to other files, which are not read. Export the whole assembly as one "
            "file, with no external references."
        )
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
    _name_by_parts(geometry.GetAssemblyTree(), content)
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
        NamedShape(name, f"'{name}' in {source}", [_outward(solid)])
        for name, solid in zip(names, solids, strict=True)
    ]


def _identifier(name: str | None) -> str:
    """Return a name that an expression can use, or "" for none."""
    word = re.sub(r"\W+", "_", name or "").strip("_")
    if _NO_NAME.fullmatch(word):
        return ""
    return f"_{word}" if word[0].isdigit() or word == "rest" else word


def _name_by_parts(tree: Any, content: bytes) -> None:
    """Give its part's name to each solid that has none, or that shares one with another part's."""
    products = products_by_instance(content.decode("utf-8", "replace"))
    parts = [
        (_identifier(products.get(n.name, n.name)), list(n.shape.solids)) for n in _leaves(tree)
    ]
    owners = defaultdict(set)
    for part, solids in parts:
        for solid in solids:
            owners[_identifier(solid.name)].add(part)
    for part, solids in parts:
        for number, solid in enumerate(solids, 1):
            if part and (not (own := _identifier(solid.name)) or len(owners[own]) > 1):
                solid.name = f"{part}_{number}" if len(solids) > 1 else part


def _leaves(node: Any) -> Iterator[Any]:
    for child in node.children if node else ():
        yield from _leaves(child)
    if node and not node.children and node.shape is not None:
        yield node


def products_by_instance(text: str) -> dict[str, str]:
    """Return the name of a STEP assembly's part for each label of its uses, such as NAUO1."""
    entities = {}
    for number, kind, body in _ENTITY.findall(text):
        entities[number] = kind, re.findall("'([^']*)'", body), re.findall(r"#(\d+)", body)
    products: dict[str, str] = {}
    for kind, labels, links in entities.values():
        if kind == "NEXT_ASSEMBLY_USAGE_OCCURRENCE":
            with suppress(LookupError):  # to the definition, its formation, and then the product
                product = entities[entities[entities[links[1]][2][0]][2][0]]
                products |= dict.fromkeys(filter(str.strip, labels), product[1][0])
    return products


def _bodies(faces: list[Shape], reach: float) -> list[list[Shape]]:
    """Split faces into those of each body, if some edge has more than two, as where bodies touch.

    A file lists one body after another, so a body ends where all its edges have found a partner.
    """
    marks = [[(*point_of(edge.center), edge.mass) for edge in face.edges] for face in faces]
    labels = _clusters(np.array([mark for each in marks for mark in each]), reach)
    uses = np.bincount(labels)
    if uses.max() <= 2:
        return [faces]
    bodies: list[list[Shape]] = []
    unpaired: set[int] = set()
    for face, own in zip(faces, np.split(labels, np.cumsum([*map(len, marks)])), strict=False):
        bodies += [] if unpaired else [[]]
        bodies[-1].append(face)
        unpaired ^= set(own[uses[own] > 1].tolist())
    return bodies


def _clusters(points: np.ndarray, reach: float) -> np.ndarray:
    """Return (points,): a number that those within reach of one another share."""
    tree = KDTree(points)
    near = tree.query_pairs(reach, output_type="ndarray")
    links = coo_array((np.ones(len(near)), tuple(near.T)), shape=(len(points),) * 2)
    return np.asarray(connected_components(links, directed=False)[1])


def _sew(faces: list[Shape], source: str) -> list[Shape]:
    """Return the solids that loose faces enclose. A shell inside another is a cavity."""
    occ = load("netgen.occ")
    sheet = occ.Compound(faces)
    reach, enclosed = defaults.SEWING_RTOL * size_of(sheet), []
    for body in _bodies(faces, reach):
        sewn = occ.Sew(body, reach)
        joined = {face for shell in sewn.shells for face in shell.faces}
        shells = [*sewn.shells, *(face for face in sewn.faces if face not in joined)]
        if any(map(_has_rim, shells)):
            advice = (
                "For a shape in the plane, give a mesh of it, or domain.outline."
                if np.ptp(bounds_of(sheet), axis=0).min() < reach
                else "Export it as solids, without any other surfaces, or as STEP."
            )
            raise InputError(f"{source} has faces that enclose no solid. {advice}")
        enclosed += [_outward(occ.Solid(shell)) for shell in shells]
    solids, boxes = dict(enumerate(enclosed)), [*map(bounds_of, enclosed)]
    for inner, outer in permutations(sorted(solids, key=lambda i: -enclosed[i].mass), 2):
        is_within = ((boxes[inner] - boxes[outer]) * [[1], [-1]]).min() > reach
        if is_within and {inner, outer} <= solids.keys() and _holds(solids[outer], solids[inner]):
            solids[outer] = (solids[outer] - solids.pop(inner)).solids[0]
    return list(solids.values())


def _outward(solid: Shape) -> Shape:
    return solid if solid.mass > 0 else solid.Reversed()


def _holds(outer: Shape, inner: Shape) -> bool:
    return bool(volume_of(outer * inner) > 0.999 * inner.mass)


def _has_rim(shell: Shape) -> bool:
    """Return whether a flat face has an edge of its own. On a curved one, that may be a seam."""
    uses = Counter(edge for face in shell.faces for edge in face.edges)
    for face in shell.faces:
        if any(uses[edge] == 1 for edge in face.edges):
            points = surface_points(face)
            widths = np.linalg.svd(points - points[0], compute_uv=False)
            if widths[2] <= 1e-9 * widths[0]:
                return True
    return False
