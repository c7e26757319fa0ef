"""Equations as they hold at each point: their residuals, and what must not jump."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import sympy
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.errors import InputError
from kacflow.problem.initial import time_order
from kacflow.problem.language.expressions import Equation
from kacflow.problem.language.symbolic import (
    TIME,
    Called,
    FracLaplace,
    derivative_order,
    expand_derivatives,
    format_expr,
    jumps_along,
    level_sets_in,
    names_in,
    normal,
    partial_derivative,
    quantities,
)
from kacflow.problem.problem import Problem


def residual(equation: Equation) -> Expr:
    """Return the sum of an equation's terms, which is zero where it holds."""
    return sympy.Add(*(term.value for term in equation.terms))


def space_order(problem: Problem, field: str, axes: tuple[str, ...] | None = None) -> int:
    """Return the highest order of a field's derivatives in the equations, along these axes.

    By default they are all the axes of space.
    """
    along = axes or problem.domain.axes
    return int(max(0, *(derivative_order(residual(e), {field}, along) for e in problem.equations)))


def initial_residuals(problem: Problem) -> dict[tuple[str, int], Expr]:
    """Return each initial condition's residual, by its field and its order in time."""
    return {
        (field, order): problem.field_function(field).diff(TIME, order) - value
        for (field, order), value in problem.initial_conditions.items()
    }


def nullspace_fields(problem: Problem) -> list[str]:
    """Return the fields that appear only differentiated in space, as a pressure does."""
    observed = (observation.expression for observation in problem.observations)
    parts = [*problem.terms, *initial_residuals(problem).values(), *observed]
    anchored = set().union(*(_undifferentiated_fields(part, problem) for part in parts))
    # Under a symmetry, the divergence of p·eye has two terms in p/x, which cancel.
    for field in pressure_fields(problem) if problem.domain.radial_power else ():
        unknown = problem.field_function(field)
        if all(partial_derivative(expand_derivatives(part), unknown) == 0 for part in parts):
            anchored.discard(field)
    return [field for field in problem.fields if field not in anchored]


def pressure_fields(problem: Problem) -> list[str]:
    """Return the fields of first order in space and none in time, beside ones of higher order."""
    orders = {field: space_order(problem, field) for field in problem.fields}
    return [
        field
        for field, order in orders.items()
        if order == 1 < max(orders.values()) and not time_order(field, problem.equations)
    ]


def _undifferentiated_fields(expression: Expr, problem: Problem) -> set[str]:
    """Return the names of the functions that appear with no derivative in space."""
    if isinstance(expression, AppliedUndef):
        return {expression.name}
    if isinstance(expression, Derivative) and isinstance(expression.expr, AppliedUndef):
        return {expression.expr.name} if set(expression.variables) == {TIME} else set()
    return set().union(*(_undifferentiated_fields(part, problem) for part in expression.args))


def _divergence_parts(equation: Equation, problem: Problem) -> Iterator[tuple[Expr, Expr]]:
    """Yield what each leading term differentiates last, after its factor in the normal flux."""
    total = residual(equation)
    for quantity in sorted(quantities(total), key=sympy.default_sort_key):
        if isinstance(quantity, Derivative) and (
            _is_unevaluated(quantity) or derivative_order(quantity, set(problem.fields)) > 1
        ):
            *first, last = quantity.variables
            inner = Derivative(quantity.expr, *first) if first else quantity.expr
            yield partial_derivative(total, quantity) * normal(last.name), inner


def flux_across(equation: Equation, problem: Problem) -> Expr:
    """Return the normal component of the flux whose divergence is an equation's leading terms."""
    return sympy.Add(*(factor * inner for factor, inner in _divergence_parts(equation, problem)))


@lru_cache(maxsize=32)
def interface_terms(
    problem: Problem, flux: Callable[[Equation, Problem], Expr] = flux_across
) -> tuple[Expr, ...]:
    """Return what is continuous across an interface: each flux, and the derivatives below it."""
    terms = []
    for equation in problem.equations:
        for _, inner in _divergence_parts(equation, problem):
            terms += _lower_order_terms(inner, problem)
        terms.append(flux(equation, problem))
    return tuple(term for term in dict.fromkeys(terms) if term != 0)


def _lower_order_terms(expression: Expr, problem: Problem) -> list[Expr]:
    """Return what is differentiated within it, apart from the fields, which are continuous."""
    result = []
    for quantity in sorted(quantities(expression), key=sympy.default_sort_key):
        if isinstance(quantity, Derivative) and names_in(quantity) & set(problem.fields):
            *first, last = quantity.variables
            if first or _is_unevaluated(quantity):
                inner = Derivative(quantity.expr, *first) if first else quantity.expr
                result += [normal(last.name) * inner, *_lower_order_terms(inner, problem)]
    return result


def _is_unevaluated(derivative: Expr) -> bool:
    return not isinstance(derivative.expr, AppliedUndef)


def check_pointwise(problem: Problem) -> None:
    """Raise `InputError` for a term that cannot be imposed at single points, as a PINN does."""
    for equation in sum(problem.boundary.values(), problem.equations):
        for term in equation.terms:
            if reason := _unsupported_reason(term.value, problem, equation in problem.equations):
                raise InputError(f"{equation.source.location}: the term '{term.text}' {reason}.")


def check_local_outputs(problem: Problem) -> None:
    """Raise `InputError` for an output or a reading that needs the field on a whole grid."""
    derived = {f"outputs.{name}": output for name, output in problem.outputs.items()}
    derived |= {f"The column '{one.name}'": one.expression for one in problem.observations}
    for location, expression in derived.items():
        if expression.has(FracLaplace):
            raise InputError(
                f"{location} is nonlocal, and one solution is known only point by point. Remove "
                "it, or use `kacflow simulate`."
            )


def _unsupported_reason(term: Expr, problem: Problem, in_interior: bool) -> str | None:
    """Return why a term has no meaning at single points, as a sentence's end, or None."""
    coordinates, fields = set(problem.domain.coordinates), set(problem.fields)
    if term.has(FracLaplace):
        return "is nonlocal. Give what it stands for a field and an equation of its own"
    if any(names_in(call.args[1]) - coordinates for call in term.atoms(Called)):
        return "calls an unknown function of more than the coordinates"
    for derivative in term.atoms(Derivative) if in_interior else ():
        moving = [level for level in level_sets_in(derivative) if names_in(level) - coordinates]
        if moving:
            level = format_expr(moving[0])
            return f"differentiates a jump that moves with {level}. Smooth it with tanh"
        if _is_unevaluated(derivative) and any(space_order(problem, field) < 2 for field in fields):
            return "differentiates a jump, across which a field of first order would jump too"
        weight = partial_derivative(term, derivative)
        order = derivative_order(derivative, fields, problem.domain.axes)
        if order > 1 and any(jumps_along(weight, axis) for axis in derivative.variables):
            return (
                "has a coefficient that jumps. To keep the flux continuous, write it as "
                "div(k*grad(u)), with any capacity on the time derivative"
            )
    return None


def lacks_initial_condition(problem: Problem) -> bool:
    """Return whether any field has fewer initial conditions than its order in time."""
    orders = {field: time_order(field, problem.equations) for field in problem.fields}
    return any(
        (field, n) not in problem.initial_conditions
        for field in orders
        for n in range(orders[field])
    )
