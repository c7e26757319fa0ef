"""Equations as they hold at each point: their residuals, and what must not jump."""

from functools import lru_cache

import sympy
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.errors import InputError
from kacflow.problem.expressions import Equation
from kacflow.problem.initial import time_order
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import (
    TIME,
    ZERO,
    Called,
    FracLaplace,
    jumps_along,
    levels_in,
    names_in,
    normal,
    order,
    partial,
    quantities,
    show,
)


def residual(equation: Equation) -> Expr:
    return sympy.Add(*(term.value for term in equation.terms))


def space_order(problem: Problem, field: str, axes: tuple[str, ...] | None = None) -> int:
    along = axes or problem.domain.axes
    return int(max(0, *(order(residual(e), {field}, along) for e in problem.equations)))


def start_residuals(problem: Problem) -> dict[tuple[str, int], Expr]:
    return {
        (f, n): problem.unknown(f).diff(TIME, n) - value for (f, n), value in problem.starts.items()
    }


def floating_fields(problem: Problem) -> list[str]:
    """Those that only ever appear differentiated in space, as a pressure does."""
    parts = [
        *problem.terms,
        *start_residuals(problem).values(),
        *(s.expression for s in problem.observations),
    ]
    seen = set().union(*(_undifferentiated(part, problem) for part in parts))
    return [field for field in problem.fields if field not in seen]


def pressure_fields(problem: Problem) -> list[str]:
    """Those of first order in space and none in time, beside fields of a higher order."""
    orders = {field: space_order(problem, field) for field in problem.fields}
    return [
        field
        for field, own in orders.items()
        if own == 1 < max(orders.values()) and not time_order(field, problem.equations)
    ]


def _undifferentiated(expression: Expr, problem: Problem) -> set[str]:
    if isinstance(expression, AppliedUndef):
        return {expression.name}
    if isinstance(expression, Derivative) and isinstance(expression.expr, AppliedUndef):
        return {expression.expr.name} if set(expression.variables) == {TIME} else set()
    return set().union(*(_undifferentiated(part, problem) for part in expression.args))


@lru_cache(maxsize=32)
def continuous_terms(problem: Problem) -> tuple[Expr, ...]:
    """What has one value on both sides of a jump: each flux, and the derivatives below it."""
    terms = []
    for equation in problem.equations:
        total, flux = residual(equation), ZERO
        for quantity in sorted(quantities(total), key=sympy.default_sort_key):
            if isinstance(quantity, Derivative) and (
                _is_lazy(quantity) or order(quantity, set(problem.fields)) > 1
            ):
                *first, last = quantity.variables
                inner = Derivative(quantity.expr, *first) if first else quantity.expr
                flux += partial(total, quantity) * normal(last.name) * inner
                terms += _below(inner, problem)
        terms.append(flux)
    return tuple(term for term in dict.fromkeys(terms) if term != 0)


def _below(expression: Expr, problem: Problem) -> list[Expr]:
    """Whatever is differentiated within it, apart from the fields, which a network keeps whole."""
    result = []
    for quantity in sorted(quantities(expression), key=sympy.default_sort_key):
        if isinstance(quantity, Derivative) and names_in(quantity) & set(problem.fields):
            *first, last = quantity.variables
            if first or _is_lazy(quantity):
                inner = Derivative(quantity.expr, *first) if first else quantity.expr
                result += [normal(last.name) * inner, *_below(inner, problem)]
    return result


def _is_lazy(derivative: Expr) -> bool:
    return not isinstance(derivative.expr, AppliedUndef)


def check_pointwise(problem: Problem) -> None:
    """Refuse a term that has no right value at single points."""
    coordinates, fields = set(problem.domain.coordinates), set(problem.fields)
    for equation in sum(problem.boundary.values(), problem.equations):
        for term in equation.terms:
            if reason := _objection(
                term.value, problem, coordinates, fields, equation in problem.equations
            ):
                raise InputError(f"{equation.source.place}: the term '{term.text}' {reason}.")


def _objection(
    term: Expr, problem: Problem, coordinates: set[str], fields: set[str], inside: bool
) -> str | None:
    if term.has(FracLaplace):
        return "is nonlocal. Give what it stands for a field and an equation of its own"
    if any(names_in(call.args[1]) - coordinates for call in term.atoms(Called)):
        return "calls an unknown function of more than the coordinates"
    for derivative in term.atoms(Derivative) if inside else ():
        if moving := [level for level in levels_in(derivative) if names_in(level) - coordinates]:
            return f"differentiates a jump that moves with {show(moving[0])}. Smooth it with tanh"
        if _is_lazy(derivative) and any(space_order(problem, field) < 2 for field in fields):
            return "differentiates a jump, across which a field of first order would jump too"
        weight = partial(term, derivative)
        if order(derivative, fields, problem.domain.axes) > 1 and any(
            jumps_along(weight, axis) for axis in derivative.variables
        ):
            return (
                "has a coefficient that jumps. To keep the flux continuous, write it as "
                "div(k*grad(u)), with any capacity on the time derivative"
            )
    return None


def lacks_a_start(problem: Problem) -> bool:
    orders = {field: time_order(field, problem.equations) for field in problem.fields}
    return any((field, n) not in problem.starts for field in orders for n in range(orders[field]))
