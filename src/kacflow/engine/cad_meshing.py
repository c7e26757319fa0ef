"""Filling joined solids with curved tetrahedra, by Netgen."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.defaults import cad as defaults
from kacflow.engine.cad import GeneratedMesh
from kacflow.engine.cad_shapes import Shape, size_of, volume_of
from kacflow.engine.loading import load
from kacflow.errors import InputError
from kacflow.geometry.mesh import Mesh, corner_keys
from kacflow.geometry.untangling import facets_of, jacobian_ratios, places_to_split, untangled
from kacflow.numerics.reference_elements import reference_element

_CORNERS = [3, 0, 1, 2]  # Netgen's reference tetrahedron has its last corner at the origin
_UNNAMED = ("", "default")
_STRAIGHT = 1e-8  # in working units: a node that curving moves less stays where it was
_CELLS_PER_CUBE = 5  # Netgen's tetrahedra in a cube of their size, at least


def tetrahedralise(
    solids: list[Shape], mesh_size: float | None, source: str
) -> GeneratedMesh | None:
    """Return the coarsest valid and accurate mesh of those tried, in working units, or None."""
    whole = load("netgen.occ").Compound(solids)
    largest, volume = mesh_size or size_of(whole) / defaults.CELLS_ACROSS, volume_of(whole)
    _check_count(_CELLS_PER_CUBE * volume / largest**3, source)
    best, best_ratio = None, -np.inf
    for refinement in defaults.REFINEMENTS:
        geometry = load("netgen.occ").OCCGeometry(whole)
        if (generated := _generate(geometry, largest, refinement)) is None:
            continue
        _check_count(generated.ne, source)
        mesh = _mended(generated)
        ratio, off_corners = jacobian_ratios(mesh).min(axis=0)
        # Where two faces are tangent, a corner's Jacobian is zero on every mesh.
        is_usable = off_corners > 0 and ratio > -defaults.CUSP_JACOBIAN_RATIO
        if is_usable and abs(mesh.measures.sum() / volume - 1) < defaults.VOLUME_RTOL:
            error, is_valid = (
                _shape_error(mesh, generated, geometry),
                ratio > defaults.LEAST_JACOBIAN_RATIO,
            )
            if (
                best
                and (is_valid <= (best_ratio > defaults.LEAST_JACOBIAN_RATIO))
                and error > best.shape_error / 2
            ):
                break  # what is left is a cusp, or the error of Open CASCADE's own areas
            best, best_ratio = GeneratedMesh(mesh, error), ratio
            is_dear = len(mesh.cells) > defaults.CELLS_WORTH_REFINING
            if (is_valid and error < defaults.SHAPE_RTOL) or is_dear:
                break
        if generated.ne > limits.MESHED_CELLS / 3:
            break
    return best


def _generate(geometry: Any, largest: float, refinement: float) -> Any:
    """Return Netgen's mesh, or None if it leaves any solid empty."""
    try:
        generated = geometry.GenerateMesh(
            maxh=largest,
            grading=defaults.GRADING / refinement**0.25,
            segmentsperedge=defaults.CELLS_PER_EDGE * refinement**0.5,
            curvaturesafety=defaults.CELLS_PER_RADIUS * refinement,
            closeedgefac=None,  # or a thin layer gets cells as small as it is thin
            parallel_meshing=False,
        )
    except Exception:  # Netgen and Open CASCADE raise several types of their own
        return None
    is_full = len(np.unique(generated.Elements3D().NumPy()["index"])) == len(geometry.solids)
    return generated if is_full else None


def _shape_error(mesh: Mesh, generated: Any, geometry: Any) -> float:
    """Return the largest relative error in a face's area. A small face counts for less."""
    if mesh.order == 1:
        return 0.0
    triangles, faces = _triangles(generated)
    surface, areas = (
        mesh.facet_mesh(facets_of(mesh, triangles)),
        np.array([f.mass for f in geometry.faces]),
    )
    numbers = np.array([each.surfnr for each in generated.FaceDescriptors()])[faces - 1] - 1
    errors = np.abs(np.bincount(numbers, surface.measures, len(areas)) - areas)
    # Many small faces may add up, as the pins of a heat sink do.
    each = errors / np.maximum(areas, defaults.SMALL_FACE_SHARE * areas.sum())
    return float(max(each.max(), errors.sum() / areas.sum()))


def _triangles(generated: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the surface triangles' corners, as a curved mesh numbers them, and their faces."""
    used, surface = (
        np.unique(_nodes(generated.Elements3D().NumPy())),
        generated.Elements2D().NumPy(),
    )
    return np.searchsorted(used, _nodes(surface)[:, :3]), np.array(surface["index"])


def _check_count(cells: float, source: str) -> None:
    if cells > limits.MESHED_CELLS:
        raise InputError(
            f"{source} needs about {cells:.2g} cells, past the limit of {limits.MESHED_CELLS}. "
            "Remove small details, or raise any domain.mesh_size."
        )


def _straight(generated: Any) -> Mesh:
    """Return the cells, with the regions, and with what is on the boundary of each named face."""
    cells, triangles = generated.Elements3D().NumPy(), generated.Elements2D().NumPy()
    mesh = Mesh("tetrahedron", 1, np.array(generated.Coordinates()), _nodes(cells)[:, _CORNERS])
    materials = np.array([generated.GetMaterial(n + 1) for n in range(cells["index"].max())])
    for name in dict.fromkeys(materials.tolist()):
        mesh.regions[name] = np.flatnonzero((materials == name)[cells["index"] - 1])
    names = np.array([face.bcname for face in generated.FaceDescriptors()])
    corners = _nodes(triangles)[:, :3]
    is_outer = np.isin(corner_keys(corners), mesh.facet_keys[mesh.boundary_facets])
    for name in sorted(set(names.tolist()).difference(_UNNAMED)):
        if (chosen := is_outer & (names == name)[triangles["index"] - 1]).any():
            mesh.surfaces[name] = corners[chosen]
    return mesh


def _nodes(elements: np.ndarray) -> np.ndarray:
    return np.asarray(elements["nodes"].astype(int) - 1)


def _curved(straight: Mesh, generated: Any) -> Mesh:
    """Return the mesh with its nodes on the true faces, or of order 1 if those are all flat."""
    generated.Curve(defaults.CURVED_ORDER)
    local = reference_element("tetrahedron", defaults.CURVED_ORDER).nodes
    mapped = np.empty((len(straight.cells), len(local), 3))
    generated.CalcElementMapping(np.ascontiguousarray(local), mapped)
    is_moved = np.abs(mapped - straight.map(local)).max(axis=2) > _STRAIGHT
    if not is_moved.any():
        return straight.with_order(1)
    mesh = straight.with_order(defaults.CURVED_ORDER)
    points = mesh.points.copy()
    points[mesh.cells[is_moved]] = mapped[is_moved]
    return replace(mesh, points=points)


def _mended(generated: Any) -> Mesh:
    """Return the curved mesh, with as few poor cells as splitting and bending can leave."""
    mesh = _curved(_straight(generated), generated)
    if mesh.order == 1:
        return mesh
    triangles, faces = _triangles(generated)
    for attempt in range(defaults.SPLITTING_ROUNDS):
        if places := places_to_split(mesh, triangles):
            points = np.array(generated.Coordinates())
            used = np.unique(_nodes(generated.Elements3D().NumPy()))
            for corners in places:
                _split(generated, used[corners] + 1, points[used[corners]].mean(axis=0))
            generated.UpdateTopology()
            mesh = _curved(_straight(generated), generated)
        elif attempt:
            break
        mesh = untangled(mesh, triangles, faces)
    return mesh


def _split(generated: Any, corners: np.ndarray, centre: np.ndarray) -> None:
    """Split an inner edge or face, and each cell around it. Netgen then curves the pieces."""
    meshing, cells = load("netgen.meshing"), generated.Elements3D().NumPy()
    rows = np.flatnonzero(cells["nodes"].ravel() == corners[0]) // 4
    rows = rows[np.isin(cells["nodes"][rows], corners).sum(axis=1) == len(corners)]
    around = cells[rows]  # a copy, since adding a cell moves Netgen's array
    added = generated.Add(meshing.MeshPoint(meshing.Pnt(*centre))).nr
    cells["nodes"][rows] = np.where(around["nodes"] == corners[0], added, around["nodes"])
    for cell, corner in product(around, corners[1:]):
        piece = np.where(cell["nodes"] == corner, added, cell["nodes"])
        generated.Add(meshing.Element3D(int(cell["index"]), piece.tolist()))
