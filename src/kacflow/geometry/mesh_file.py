"""A mesh file as a checked `Mesh`, with its named regions and surfaces."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.mesh_formats import read_listing
from kacflow.files.mesh_formats.listing import Block, Listing
from kacflow.geometry.mesh import Mesh, corner_keys
from kacflow.geometry.mesh_cells import in_basix_order, split, uniform_cells
from kacflow.geometry.mesh_checks import check_mesh, describe_point, oriented

_PLANE_RTOL = 1e-9  # of the mesh's width
_LARGEST_COORDINATE = 1e30  # products of several must not overflow
_NO_CELLS = (
    "has no cells. In format 2.2, Mesh.SaveAll drops the groups: save without it, or in format 4.1."
)


@dataclass(frozen=True, eq=False)
class MeshBoundary:
    """The edges that only one cell of a plane mesh has, as pairs of indices into `points`."""

    points: np.ndarray  # (nodes, 2)
    edges: dict[tuple[int, int], frozenset[str]]  # each with the groups that it is in
    groups: tuple[str, ...]
    group_errors: dict[str, str]


@dataclass(frozen=True, eq=False)
class MeshFile:
    """What a mesh file describes.

    Attributes:
        mesh: In the file's units, with no cell mirrored. Its points are the nodes that the cells
            use, in the file's order, and then any that complete cells of order 2.
        content: The file, for a run to keep.
        group_errors: Why a name in the file cannot be used.
    """

    mesh: Mesh
    content: bytes
    group_errors: dict[str, str]

    @property
    def boundary(self) -> MeshBoundary:
        """The boundary of a plane mesh. A curved edge becomes two straight ones."""
        rim = self.mesh.facet_mesh(self.mesh.boundary_facets)
        members = {name: rim.in_region(name) for name in rim.regions}
        lines = rim.cells[:, np.argsort(rim.element.nodes[:, 0])].tolist()
        edges = {
            (min(pair), max(pair)): frozenset(name for name in members if members[name][row])
            for row, line in enumerate(lines)
            for pair in pairwise(line)
        }
        return MeshBoundary(rim.points, edges, tuple(rim.regions), self.group_errors)


def read_mesh(path: Path, *, is_checked: bool = False) -> MeshFile:
    """Read a mesh of order 1 or 2, in two or three dimensions, or raise `InputError`.

    With `is_checked`, as for a run's own copy, faults of the cells are not looked for again.
    """
    listing = read_listing(path)
    blocks = [block for block in listing.blocks if len(block.nodes)]
    dimension = max((block.shape.dimension for block in blocks), default=0)
    blocks = [_without_repeats(block) for block in blocks if block.shape.dimension == dimension]
    if dimension < 2:
        raise InputError(
            f"{path} has no triangles or quadrilaterals, and no solid cells. Is the surface or "
            "the volume in a group?"
        )
    # A larger plane mesh may still give its outline.
    if dimension == 3 and (count := sum(len(b.nodes) for b in blocks)) > limits.ELEMENT_NODES[3]:
        raise InputError(
            f"{path} has {count:,} cells, and so more nodes at order 2 than the limit of "
            f"{limits.ELEMENT_NODES[3]:,}. Use a coarser mesh: the solver refines it."
        )
    mesh, sources = uniform_cells(_points(listing, blocks, path), blocks)
    labels = np.concatenate([block.labels for block in blocks])
    if len(lost := np.flatnonzero(np.bincount(sources, minlength=len(labels)) == 0)):
        raise InputError(f"{path} is broken: element {labels[lost[0]]} is flat.")
    mesh, is_mirrored = oriented(mesh)
    if not is_checked:
        check_mesh(mesh, is_mirrored, labels[sources], str(path))
    regions = _regions(blocks, sources)
    surfaces, errors = _surfaces(listing, mesh, path)
    for name in listing.declared.get(dimension, ()):
        if name not in regions and name not in surfaces:
            word = listing.group_words[dimension]
            errors.setdefault(name, f"The {word} '{name}' in {path} {_NO_CELLS}")
    named = _without_spare_points(mesh, regions, surfaces)
    return MeshFile(named, listing.content, errors)


def _points(listing: Listing, blocks: list[Block], path: Path) -> np.ndarray:
    """Return the nodes, with as many axes as the cells have dimensions."""
    is_used = np.zeros(len(listing.points), bool)
    for block in blocks:
        is_used[block.nodes] = True
    used = listing.points[is_used]
    if not (np.abs(used) < _LARGEST_COORDINATE).all():
        raise InputError(f"{path} is broken: a cell names a node that is missing or not finite.")
    dimension, widths = blocks[0].shape.dimension, np.ptp(used, axis=0)
    if dimension == 2 and widths[2] > _PLANE_RTOL * widths.max():
        raise InputError(
            f"{path} has no solid cells, and does not lie in a plane of constant z. Mesh the "
            "volume, and put it in a group. Shells do not work."
        )
    return listing.points[:, :dimension]


def _without_repeats(block: Block) -> Block:
    """List each cell once. Gmsh 2.2 lists it for each of its groups."""
    columns = np.arange(block.shape.corners, dtype=np.uint64)
    keys = corner_keys(block.corners[..., None]) @ (2 * columns + 1) ** 13
    _, first, numbers = np.unique(keys, return_index=True, return_inverse=True)
    if len(first) == len(keys):
        return block
    kept = np.sort(first)
    rows = np.searchsorted(kept, first)[numbers]
    groups = {name: rows[members] for name, members in block.groups.items()}
    return replace(block, nodes=block.nodes[kept], labels=block.labels[kept], groups=groups)


def _regions(blocks: list[Block], sources: np.ndarray) -> dict[str, np.ndarray]:
    start, members = 0, defaultdict(list)
    for block in blocks:
        for name, rows in block.groups.items():
            members[name].append(start + rows)
        start += len(block.nodes)
    regions = {n: np.flatnonzero(np.isin(sources, np.concatenate(r))) for n, r in members.items()}
    return {name: cells for name, cells in regions.items() if len(cells)}


def _surfaces(
    listing: Listing, mesh: Mesh, path: Path
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return each surface's facets, and why any cannot name a piece of the boundary."""
    dimension, element = mesh.element.dimension, mesh.element
    word, rim = listing.group_words[dimension - 1], mesh.facet_mesh(mesh.boundary_facets)
    rim_keys, parts, errors = corner_keys(rim.corners), defaultdict(list), {}
    for block in listing.blocks:
        for name, rows in block.groups.items() if block.shape.dimension == dimension - 1 else ():
            if element.is_simplex:
                parts[name].append(split(block.shape, block.corners[rows])[0])
            elif block.shape.name == element.facet.cell_type:
                parts[name].append(in_basix_order(block.shape, block.corners[rows]))
            else:
                errors[name] = f"The {word} '{name}' in {path} has triangles, and no cell has."
    for name, nodes in listing.node_sets.items():
        is_in = np.isin(rim.cells, nodes)
        # Corners alone may cover a facet that only spans a bend of the surface. Middles tell.
        is_asked = (rim.cells < len(listing.points)) & is_in[:, rim.corners.shape[1] :].any()
        is_asked[:, : rim.corners.shape[1]] = True
        if name not in parts and (is_covered := (is_in | ~is_asked).all(axis=1)).any():
            parts[name].append(rim.corners[is_covered])
    surfaces = {}
    for name, listed in parts.items():
        facets = np.concatenate(listed)
        keys, first = np.unique(corner_keys(facets), return_index=True)
        facets, is_inner = facets[first], ~np.isin(keys, rim_keys)
        surfaces[name] = facets[~is_inner]
        # Gmsh 2.2 calls the curves that are in no group 0.
        if is_inner.any() and name not in {"0", *listing.outer}:
            surfaces[name] = facets[np.isin(keys, mesh.facet_keys)]
            where = describe_point(listing.points[facets[is_inner][0], :dimension].mean(axis=0))
            errors[name] = (
                f"The {word} '{name}' in {path} has {is_inner.sum()} "
                f"{'edges' if dimension == 2 else 'faces'} that are not on the boundary, as at "
                f"{where}. Conditions and integrals apply only on the boundary, so take them out "
                "of the group."
            )
    for name in listing.declared.get(dimension - 1, ()):
        if name not in surfaces:
            errors.setdefault(name, f"The {word} '{name}' in {path} {_NO_CELLS}")
    return surfaces, errors


def _without_spare_points(
    mesh: Mesh, regions: dict[str, np.ndarray], surfaces: dict[str, np.ndarray]
) -> Mesh:
    """Name the mesh's parts, and drop nodes such as a circle's centre, which may be outside."""
    is_used = np.bincount(mesh.cells.ravel(), minlength=len(mesh.points)) > 0
    numbers = np.cumsum(is_used) - 1
    surfaces = {name: numbers[facets] for name, facets in surfaces.items()}
    points, cells = mesh.points[is_used], numbers[mesh.cells]
    return Mesh(mesh.cell_type, mesh.order, points, cells, regions, surfaces)
