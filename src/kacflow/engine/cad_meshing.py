"""Filling joined solids with curved tetrahedra, by Netgen."""

from dataclasses import replace
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.defaults import cad as defaults
from kacflow.engine.cad_shapes import Shape, size_of, volume_of
from kacflow.engine.loading import load
from kacflow.errors import InputError
from kacflow.geometry.mesh import Mesh, corner_keys
from kacflow.numerics.reference_elements import reference_element

_CORNERS = [3, 0, 1, 2]  # Netgen's reference tetrahedron has its last corner at the origin
_UNNAMED = ("", "default")
_STRAIGHT = 1e-8  # in working units: a node that curving moves less stays where it was
_CELLS_PER_CUBE = 5  # Netgen's tetrahedra in a cube of their size, at least


def tetrahedralise(solids: list[Shape], mesh_size: float | None, source: str) -> Mesh | None:
    """Return the coarsest valid mesh of those that are tried, or None. It is in working units."""
    occ = load("netgen.occ")
    whole = occ.Compound(solids)
    largest = mesh_size or size_of(whole) / defaults.CELLS_ACROSS
    volume = volume_of(whole)
    _check_count(_CELLS_PER_CUBE * volume / largest**3, source)
    for refinement in defaults.REFINEMENTS:
        try:
            generated = occ.OCCGeometry(whole).GenerateMesh(
                maxh=largest / refinement,
                grading=defaults.GRADING / refinement,
                segmentsperedge=defaults.CELLS_PER_EDGE * refinement,
                curvaturesafety=defaults.CELLS_PER_RADIUS * refinement,
                closeedgefac=None if refinement == 1 else refinement / 4,
                parallel_meshing=False,
            )
        except Exception:  # Netgen and Open CASCADE raise several types of their own
            continue
        _check_count(generated.ne, source)
        if len(np.unique(generated.Elements3D().NumPy()["index"])) < len(solids):
            continue
        mesh = _curved(_straight(generated), generated)
        if _is_valid(mesh) and abs(mesh.measures.sum() / volume - 1) < defaults.VOLUME_RTOL:
            return mesh
    return None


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


def _is_valid(mesh: Mesh) -> bool:
    """Return whether every cell's Jacobian is clearly positive throughout it."""
    if np.linalg.det(mesh.jacobians(mesh.element.centre)).min() <= 0:
        return False
    local = reference_element("tetrahedron", mesh.order + 2).nodes
    curved = np.flatnonzero(~mesh.is_affine)
    for cells in np.split(curved, range(4096, len(curved), 4096)) if len(curved) else ():
        volumes = np.linalg.det(mesh.jacobians(local, cells))
        if (volumes.min(axis=1) <= defaults.LEAST_JACOBIAN_RATIO * volumes.max(axis=1)).any():
            return False
    return True
