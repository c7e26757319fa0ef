"""Which facets of a boundary a condition on position, from `domain.parts`, picks out."""

from dataclasses import replace

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults.cad import PICKING_RTOL
from kacflow.errors import InputError
from kacflow.geometry.mesh import Mesh
from kacflow.geometry.mesh_checks import describe_point
from kacflow.geometry.part import Part
from kacflow.geometry.plane import CURVE_RTOL
from kacflow.numerics.reference_elements import reference_element
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import Step, symbol

_ROUNDING_RTOL = 1e-12  # of the largest coordinate


def with_parts(part: Part, conditions: dict[str, Expr]) -> Part:
    """Return the part with the facets of each condition, which must take them whole."""
    surface = part.surface
    lattice = reference_element(surface.cell_type, 4).nodes
    # A side may be a chord of a condition's curve, so no point within one is tested.
    inner = lattice[surface.element.depth(lattice) > 0.1]
    points = surface.map(np.vstack([inner, surface.element.linear.nodes]))
    slack = np.full(points.shape[:2], CURVE_RTOL * np.ptp(surface.bounds, axis=1).max())
    slack = np.minimum(slack, part.thinnest_layer / 10)
    slack[:, : len(inner)] += part.surface_errors[:, None]
    selections, rounding = {}, _ROUNDING_RTOL * np.abs(surface.bounds).max()
    for name, condition in conditions.items():
        holds = np.any([_holds(condition, points, slack, r) for r in (rounding, np.inf)], axis=0)
        if (is_cut := holds.any(axis=1) != holds.all(axis=1)).any():
            where = describe_point(points[is_cut.argmax()].mean(axis=0))
            raise InputError(
                f"domain.parts.{name} ends within {is_cut.sum()} faces of the mesh's cells, as at "
                f"{where}, and a condition must take each whole. {_advice(part)}"
            )
        if not holds.any():
            raise InputError(
                f"domain.parts.{name} matches no stretch of the boundary, or none as large as a "
                f"cell's face. The part spans {_describe_box(part.mesh)}."
            )
        selections[name] = holds[:, 0]
    return replace(part, selections=selections)


def _advice(part: Part) -> str:
    if part.is_generated:
        return (
            "Cells are made to end on planes, cylinders and spheres, unless one all but meets "
            "another or a face. So bound it by those, and make near ones equal, or use "
            "where(...) within the condition under [boundary]."
        )
    return (
        "Name that surface in the mesh, or move the part's edge to where cells end, or use "
        "where(...) within the condition under [boundary]."
    )


def _describe_box(mesh: Mesh) -> str:
    ranges = zip("xyz", mesh.bounds, strict=True)
    return ", ".join(f"{axis} = {low:g} to {high:g}" for axis, (low, high) in ranges)


def _holds(condition: Expr, points: np.ndarray, slack: np.ndarray, rounding: float) -> np.ndarray:
    """Return (facets, points). A point that is level with a switch takes its facet's side.

    A facet that is wholly level with it has a side only if its last point is further than
    `rounding`, as the face x = 1 is for x > 1 - 1e-9.
    """
    steps = {}
    for step in condition.atoms(Step):
        distances = signed_distances(step.args[0], points)
        last = np.where(np.abs(distances[:, -1:]) > rounding, distances[:, -1:], 0)
        is_level = (np.abs(distances) <= slack) | _on_rims(distances, points, slack)
        distances = np.where(is_level, 0, distances)
        furthest = np.take_along_axis(distances, np.abs(distances).argmax(axis=1)[:, None], 1)
        furthest = np.where(furthest == 0, last, furthest)
        steps[step] = 1.0 * (np.where(distances == 0, furthest, distances) > 0)
    values = Evaluator(coordinates_of(points) | steps)(condition)
    return np.broadcast_to(values != 0, points.shape[:2])


def _on_rims(distances: np.ndarray, points: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """Return (facets, points): where other facets meet a face that a switch runs just beside.

    So z < 0.001 picks the face z = 0, and none of the sliver of its neighbours.
    """
    offsets = distances[:, -1:]  # at a corner, which is on the true surface
    is_parallel = (np.abs(distances - offsets) <= slack).all(axis=1, keepdims=True)
    reach = PICKING_RTOL * np.ptp(points, axis=(0, 1)).max()
    beside = offsets[is_parallel & (np.abs(offsets) <= reach)]
    if not len(beside):
        return np.zeros(distances.shape, bool)
    return np.asarray(~is_parallel & (np.abs(distances - min(beside, key=abs)) <= slack))


def coordinates_of(
    points: np.ndarray, axes: str | tuple[str, ...] = "xyz"
) -> dict[Expr, np.ndarray]:
    """Return the components of points (..., axes), as an evaluator takes them."""
    return dict(zip(axes, np.moveaxis(points, -1, 0), strict=True))


def signed_distances(
    level: Expr, points: np.ndarray, axes: str | tuple[str, ...] = "xyz"
) -> np.ndarray:
    """Return (...): to first order, how far points (..., axes) are from a function's zeros."""
    evaluate = Evaluator(coordinates_of(points, axes))
    slope = np.sqrt(evaluate(sympy.Add(*(level.diff(symbol(axis)) ** 2 for axis in axes))))
    values = np.broadcast_to(evaluate(level), points.shape[:-1])
    with np.errstate(all="ignore"):
        return np.where(values == 0, 0, values / np.nan_to_num(slope))
