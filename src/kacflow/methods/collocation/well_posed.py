"""Counting a problem's conditions against the order of its equations."""

from functools import lru_cache

import numpy as np

from kacflow.errors import InputError
from kacflow.inputs.length_scales import check_jumps_resolvable
from kacflow.outputs.quadrature import with_normals_if_needed
from kacflow.problem.forms.poisson import reject_hypercube
from kacflow.problem.forms.strong import (
    check_pointwise,
    lacks_initial_condition,
    nullspace_fields,
    residual,
    space_order,
)
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import derivative_order, names_in, normal
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import boundary_facets
from kacflow.spaces.choice import discretise
from kacflow.spaces.points import check_times, read_points
from kacflow.spaces.sampling import sample_boundary, split_by_condition


def check_well_posed(problem: Problem) -> None:
    reject_hypercube(problem)
    if problem.random:
        raise InputError(
            f"It finds one solution, and {next(iter(problem.random.values())).location} is random. "
            "Give it a value, or train an operator."
        )
    check_pointwise(problem)
    check_jumps_resolvable(problem)
    for field in problem.fields:
        if not any(field in names_in(residual(equation)) for equation in problem.equations):
            raise InputError(f"The field {field} appears in no equation.")
        if (field, 0) in problem.initial_conditions and not time_order(field, problem.equations):
            raise InputError(f"initial.{field} would do nothing: no equation has {field}_t.")
    if problem.domain.has_boundary:
        discretisation = discretise(problem)
        boundary_facets(problem, discretisation.elements(discretisation.coarsest_shape))
    for field in nullspace_fields(problem):
        if space_order(problem, field) > 1 or len(problem.fields) == 1:
            raise InputError(
                f"{field} is fixed only up to a constant. Hold its value on some piece of the "
                "boundary."
            )
    if lacks_initial_condition(problem) and not problem.observations:
        raise InputError('An initial value is "none", and no [observations] stand in for it.')
    is_determined(problem)
    _check_observation_points(problem)


@lru_cache(maxsize=8)
def is_determined(problem: Problem) -> bool:
    """Whether the conditions alone settle the solution, in a way that is stable."""
    domain = problem.domain
    if not domain.has_boundary:
        return not lacks_initial_condition(problem)
    pieces = split_by_condition(problem, sample_boundary(domain, 4000, np.random.default_rng(0)))
    short, over = [], []
    for name, places in pieces.items():
        across = tuple(axis for axis in domain.axes if places[normal(axis).name].any())
        orders = [space_order(problem, field, across) for field in problem.fields]
        least = sum(n // 2 for n in orders)
        most = sum(-(-n // 2) for n in orders)
        given = len(problem.boundary[name])
        needs = least if least == most else f"{least} to {most}"
        message = (
            f"boundary.{name} has {given} condition(s), and the order of the equations needs "
            f"{needs}."
        )
        short += [(message, given)] * (given < least)
        over += [message] * (given > most)
        for equation in problem.boundary[name]:
            if not names_in(residual(equation)) & set(problem.fields):
                raise InputError(
                    f"boundary.{name}: '{equation.source.text}' is a condition on no field."
                )
            for field, own in zip(problem.fields, orders, strict=True):
                if derivative_order(residual(equation), {field}, domain.axes) >= max(own, 1) + (
                    len(orders) > 1
                ):
                    raise InputError(
                        f"boundary.{name}: '{equation.source.text}' must be of lower order than "
                        "the equation."
                    )
    if len(domain.axes) == 1 and not domain.radial_power:
        ends = sum(
            len(problem.boundary[n]) * len(np.unique(p[domain.axes[0]])) for n, p in pieces.items()
        )
        orders = [space_order(problem, field) for field in problem.fields]
        if ends == sum(orders) and domain.steady:
            return True
        if len(orders) == 1 and ends != orders[0] and not short and not over:
            message = (
                f"[boundary] has {ends} condition(s) on its two ends, and the equation needs "
                f"{orders[0]}."
            )
            short, over = ([(message, 0)], []) if ends < orders[0] else ([], [message])
    blank = all(given == 0 for _, given in short)
    if short and not (problem.observations or (over and blank)):
        raise InputError(
            f"Too few conditions: {short[0][0]} Add one, or [observations] to stand in."
        )
    if over and not (short or lacks_initial_condition(problem)):
        advice = " Put further measurements under [observations]."
        raise InputError(f"Too many conditions: {over[0]}{advice}")
    return not short and not lacks_initial_condition(problem)


def _check_observation_points(problem: Problem) -> None:
    domain = problem.domain
    for series in problem.observations:
        try:
            axes = tuple(axis for axis in domain.axes if axis in series.coordinates)
            if axes:
                read_points(
                    series.coordinates,
                    domain if axes == domain.axes else domain.sub_box(axes),
                    scattered=True,
                )
            with_normals_if_needed(series.expression, domain, series.coordinates)
            check_times(series.coordinates.get("t"), domain)
        except InputError as fault:
            raise InputError(f"Observations of '{series.name}': {fault}") from None
