"""Splitting solids along the planes, cylinders and spheres on which cells are to end."""

from typing import Any

import numpy as np

from kacflow.defaults import cad as defaults
from kacflow.engine.cad_recipe import Primitive
from kacflow.engine.cad_shapes import (
    TOLERANCE,
    Shape,
    bounds_of,
    point_of,
    size_of,
    solid_of,
    surface_points,
    volume_of,
)
from kacflow.engine.loading import load


def imprint(solids: list[Shape], cuts: list[Primitive]) -> list[Shape] | None:
    """Return the solids split along these surfaces, or None if that splits none, or fails."""
    occ = load("netgen.occ")
    whole = occ.Compound(solids)
    sheets = [sheet for cut in _distinct(cuts, whole) for sheet in _sheets(cut, whole)]
    if not sheets:
        return None
    try:
        pieces = list(occ.Glue([*solids, *sheets]).solids)
    except (RuntimeError, occ.OCCException):
        return None
    is_whole = np.isclose(sum(piece.mass for piece in pieces), volume_of(whole), rtol=1e-6)
    return pieces if is_whole and len(pieces) > len(solids) else None


def _distinct(cuts: list[Primitive], whole: Shape) -> list[Primitive]:
    """Return the cuts, without the slivers that one would leave beside another or a round face."""
    kept: dict[Primitive, np.ndarray] = {}
    reach = defaults.SLIT_RTOL * size_of(whole)
    for cut in (each if each.kind == "plane" else _onto_face(each, whole) for each in cuts):
        numbers = np.array([*cut.first, *cut.second, cut.radius])
        gaps = [
            np.abs(numbers - own).max() for other, own in kept.items() if other.kind == cut.kind
        ]
        if min(gaps, default=np.inf) > reach:
            kept[cut] = numbers
    return list(kept)


def _onto_face(cut: Primitive, whole: Shape) -> Primitive:
    """Give a cylinder or a sphere the radius of any face that it runs just beside."""
    axis = np.subtract(cut.second, cut.first)
    axis /= np.linalg.norm(axis) or 1
    for face in whole.faces:
        offsets = surface_points(face) - cut.first
        radii = np.linalg.norm(offsets - np.outer(offsets @ axis, axis), axis=1)
        if np.ptp(radii) < TOLERANCE and abs(radii[0] / cut.radius - 1) < defaults.PICKING_RTOL:
            return cut._replace(radius=float(radii[0]))
    return cut


def _sheets(cut: Primitive, whole: Shape) -> list[Shape]:
    """Return faces that lie in the surface of a cut, and reach across the whole part."""
    occ, bounds = load("netgen.occ"), bounds_of(whole)
    if cut.kind == "sphere":
        return list(solid_of(cut).faces)
    size, start = size_of(whole), np.array(cut.first)
    axis = (cut.second - start) / np.linalg.norm(cut.second - start)
    middle = bounds.mean(axis=0)
    if cut.kind == "cylinder":
        ends = start + np.outer((middle - start) @ axis + np.array([-size, size]), axis)
        return list(
            solid_of(Primitive("cylinder", tuple(ends[0]), tuple(ends[1]), cut.radius)).faces
        )
    heights = np.array([point_of(vertex.p) for vertex in whole.vertices] or [start]) @ axis
    height, nearest = start @ axis, heights[np.abs(heights - start @ axis).argmin()]
    height = nearest if abs(nearest - height) < defaults.SNAP_RTOL * size else height
    if abs(height - middle @ axis) > np.ptp(bounds, axis=0) @ np.abs(axis) / 2 - TOLERANCE:
        return []
    centre = middle + (height - middle @ axis) * axis
    plane = occ.WorkPlane(occ.Axes(tuple(centre), n=occ.Dir(*axis), h=_across(axis)))
    return [plane.RectangleC(2 * size, 2 * size).Face()]


def _across(axis: np.ndarray) -> Any:
    return load("netgen.occ").Dir(*np.cross(axis, np.eye(3)[np.abs(axis).argmin()]))
