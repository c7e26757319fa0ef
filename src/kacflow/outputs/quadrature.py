"""The points and weights of a reduction: an integral, a mean, a maximum or a point value."""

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

# By the power of the radius in the volume element: planar, cylindrical and spherical symmetry.
_SOLID_ANGLE = {0: 1.0, 1: 2 * math.pi, 2: 4 * math.pi}


def quadrature_for(
    reduction: Expr, problem: Problem, elements: FiniteElements
) -> tuple[Quadrature, np.ndarray]:
    """Return the cells or facets that a reduction is over, and the weights of their points.

    The weights (points,) sum to the measure of the whole solid under a symmetry, or to 1 for a
    mean. Raises `InputError` if the reduction names a piece of boundary that has no facet.
    """
    quadrature = elements.interior
    if piece := boundary_name_of(reduction):
        centres = elements.boundary.centres()
        masks = boundary_masks(problem.domain, centres)[1] | condition_masks(problem, centres)[1]
        if piece not in masks or not masks[piece].any():
            raise InputError(
                f"An output names '{piece}', which matches no stretch of the boundary."
            )
        quadrature = elements.boundary[masks[piece]]
    weights = quadrature.weights.ravel() * _SOLID_ANGLE[problem.domain.radial_power]
    return quadrature, weights / weights.sum() if isinstance(reduction, Mean) else weights


def point_of(reduction: Expr, domain: Domain) -> PointSet:
    """Return the one point of `at(...)`, or raise `InputError` if it lies outside the domain."""
    coordinates = zip(domain.axes, reduction.args[1:], strict=True)
    point = {axis: np.array([float(x)]) for axis, x in coordinates}
    read_points(point, domain, scattered=True)
    return with_normals_if_needed(reduction.args[0], domain, point)


def uses_normal(expression: Expr, domain: Domain) -> bool:
    """Return whether an expression has `dn` outside its reductions, and so needs a boundary."""
    normals = {normal(axis).name for axis in domain.axes}
    return bool(names_in(mask_reductions(expression)) & normals)


def with_normals_if_needed(expression: Expr, domain: Domain, points: PointSet) -> PointSet:
    """Return the points, with the boundary's normal at each if the expression uses `dn`.

    Raises `InputError` if it does, and a point is not on the boundary.
    """
    if not uses_normal(expression, domain):
        return points
    points = with_normals(domain, points)
    if (inside := np.isnan(points[normal(domain.axes[0]).name])).any():
        point = ", ".join(f"{axis} = {points[axis][inside.argmax()]:g}" for axis in domain.axes)
        raise InputError(
            f"dn is the derivative across a boundary, and the point {point} is on none."
        )
    return points


def meshfree_quadrature(
    reduction: Expr, problem: Problem, elements: FiniteElements
) -> tuple[PointSet, np.ndarray]:
    """Return a reduction's points and weights, for a function that can be evaluated anywhere."""
    if isinstance(reduction, At):
        return point_of(reduction, problem.domain), np.ones(1)
    quadrature, weights = quadrature_for(reduction, problem, elements)
    points = {name: values.ravel() for name, values in quadrature.points.items()}
    if isinstance(reduction, Maximum) and not boundary_name_of(reduction):
        # A maximum is often on the boundary, where the cells have nodes and no quadrature points.
        listed = np.vstack([stack_points(points, problem.domain.axes), elements.nodes])
        return dict(zip(problem.domain.axes, listed.T, strict=True)), np.ones(len(listed))
    return points, weights
