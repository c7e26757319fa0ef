"""Where an integral, a mean, a maximum or a point value looks, and with what weights."""

import math

import numpy as np
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import (
    At,
    Maximum,
    Mean,
    boundary_name_of,
    mask_reductions,
    names_in,
    normal,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import boundary_masks, condition_masks
from kacflow.spaces.elements import FiniteElements, Quadrature
from kacflow.spaces.points import read_points
from kacflow.spaces.sampling import PointSet, stack_points, with_normals

_SOLID_ANGLE = {0: 1.0, 1: 2 * math.pi, 2: 4 * math.pi}


def quadrature_for(
    reduction: Expr, problem: Problem, elements: FiniteElements
) -> tuple[Quadrature, np.ndarray]:
    """The cells or facets, and the weight of each of their points."""
    part = elements.interior
    if piece := boundary_name_of(reduction):
        centres = elements.boundary.centres()
        mask = (
            boundary_masks(problem.domain, centres)[1] | condition_masks(problem, centres)[1]
        ).get(piece)
        if mask is None or not mask.any():
            raise InputError(
                f"An output names '{piece}', which matches no stretch of the boundary."
            )
        part = elements.boundary[mask]
    weights = part.weights.ravel() * _SOLID_ANGLE[problem.domain.radial_power]
    return part, weights / weights.sum() if isinstance(reduction, Mean) else weights


def point_of(reduction: Expr, domain: Domain) -> PointSet:
    place = {
        axis: np.array([float(x)]) for axis, x in zip(domain.axes, reduction.args[1:], strict=True)
    }
    read_points(place, domain, scattered=True)
    return with_normals_if_needed(reduction.args[0], domain, place)


def with_normals_if_needed(expression: Expr, domain: Domain, places: PointSet) -> PointSet:
    """With normals, if the expression uses `dn`."""
    name = normal(domain.axes[0]).name
    if not names_in(mask_reductions(expression)) & {normal(axis).name for axis in domain.axes}:
        return places
    places = with_normals(domain, places)
    if (off := np.isnan(places[name])).any():
        point = ", ".join(f"{axis} = {places[axis][off.argmax()]:g}" for axis in domain.axes)
        raise InputError(f"dn is the derivative across a wall, and the point {point} is on none.")
    return places


def meshfree_quadrature(
    reduction: Expr, problem: Problem, elements: FiniteElements
) -> tuple[PointSet, np.ndarray]:
    """For a function that can be evaluated anywhere."""
    if isinstance(reduction, At):
        return point_of(reduction, problem.domain), np.ones(1)
    part, weights = quadrature_for(reduction, problem, elements)
    places = {name: values.ravel() for name, values in part.points.items()}
    if isinstance(reduction, Maximum) and not boundary_name_of(reduction):  # it is often on a wall
        points = np.vstack([stack_points(places, problem.domain.axes), elements.nodes])
        return dict(zip(problem.domain.axes, points.T, strict=True)), np.ones(len(points))
    return places, weights
