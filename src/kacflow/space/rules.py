"""Where an integral, a mean, a maximum or a point value looks, and with what weights."""

import math

import numpy as np
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.domain import Domain
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import (
    At,
    Maximum,
    Mean,
    names_in,
    normal,
    outside_reductions,
    piece_of,
)
from kacflow.space.elements import Elements, Quadrature
from kacflow.space.places import Places, listed, with_normals
from kacflow.space.points import read_points
from kacflow.space.walls import conditions_at, pieces_at

_ROUND_THE_AXIS = {0: 1.0, 1: 2 * math.pi, 2: 4 * math.pi}


def quadrature_for(
    reduction: Expr, problem: Problem, elements: Elements
) -> tuple[Quadrature, np.ndarray]:
    """The cells or facets, and the weight of each of their points."""
    part = elements.interior
    if piece := piece_of(reduction):
        centres = elements.boundary.centres()
        mask = (pieces_at(problem.domain, centres)[1] | conditions_at(problem, centres)[1]).get(
            piece
        )
        if mask is None or not mask.any():
            raise InputError(
                f"An output names '{piece}', which matches no stretch of the boundary."
            )
        part = elements.boundary[mask]
    weights = part.weights.ravel() * _ROUND_THE_AXIS[problem.domain.radial_power]
    return part, weights / weights.sum() if isinstance(reduction, Mean) else weights


def point_of(reduction: Expr, domain: Domain) -> Places:
    place = {
        axis: np.array([float(x)]) for axis, x in zip(domain.axes, reduction.args[1:], strict=True)
    }
    read_points(place, domain, scattered=True)
    return on_walls_if_needed(reduction.args[0], domain, place)


def on_walls_if_needed(expression: Expr, domain: Domain, places: Places) -> Places:
    """With normals, if the expression uses `dn`."""
    name = normal(domain.axes[0]).name
    if not names_in(outside_reductions(expression)) & {normal(axis).name for axis in domain.axes}:
        return places
    places = with_normals(domain, places)
    if (off := np.isnan(places[name])).any():
        point = ", ".join(f"{axis} = {places[axis][off.argmax()]:g}" for axis in domain.axes)
        raise InputError(f"dn is the derivative across a wall, and the point {point} is on none.")
    return places


def rule_for(reduction: Expr, problem: Problem, elements: Elements) -> tuple[Places, np.ndarray]:
    """For a function that can be evaluated anywhere."""
    if isinstance(reduction, At):
        return point_of(reduction, problem.domain), np.ones(1)
    part, weights = quadrature_for(reduction, problem, elements)
    places = {name: values.ravel() for name, values in part.places.items()}
    if isinstance(reduction, Maximum) and not piece_of(reduction):  # it is often on a wall
        points = np.vstack([listed(places, problem.domain.axes), elements.nodes])
        return dict(zip(problem.domain.axes, points.T, strict=True)), np.ones(len(points))
    return places, weights
