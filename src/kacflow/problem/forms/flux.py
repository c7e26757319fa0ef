"""Equations as a balance of fluxes, which is the form that elements and particles take."""

from dataclasses import dataclass
from functools import lru_cache

import sympy
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.errors import InputError
from kacflow.problem.language.expressions import Equation
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    ZERO,
    FracLaplace,
    affine_parts,
    base_operand,
    derivative_order,
    format_expr,
    jumps_along,
    names_in,
    symbol,
)
from kacflow.problem.problem import Problem

Vector = tuple[Expr, ...]


@dataclass(frozen=True)
class FluxForm:
    """capacity·u_t = div(conductivity·∇u + carried) + source + Σ weight·(-Δ)^(alpha/2) u.

    The source may use every field's gradient. Nothing else uses any.
    """

    field: str
    location: str
    capacity: Expr
    conductivity: tuple[Vector, ...]
    advective_flux: Vector
    source: Expr
    fractional_terms: tuple[tuple[Expr, Expr], ...]  # weight and alpha


@lru_cache(maxsize=32)
def flux_forms(problem: Problem) -> tuple[FluxForm, ...]:
    """One form for each field, in the fields' order."""
    forms: dict[str, FluxForm] = {}
    for equation in problem.equations:
        form = _flux_form(equation, problem)
        if form.field in forms:
            raise InputError(f"{form.location} is a second equation for {form.field}.")
        forms[form.field] = form
    return tuple(forms[field] for field in problem.fields)


def _form_error(equation: Equation, text: str, reason: str) -> InputError:
    return InputError(
        f"{equation.source.location}: the term '{text}' is not of Feynman-Kac form: {reason}. The "
        "form is capacity*u_t = div(conductivity*grad(u)) + drift·grad(u) + source."
    )


def _is_unevaluated(quantity: Expr) -> bool:
    """The parser leaves the derivative of a value that jumps as it was written."""
    return isinstance(quantity, Derivative) and not isinstance(quantity.expr, AppliedUndef)


def _leading_parts(
    equation: Equation, problem: Problem
) -> tuple[dict[Expr, Expr], dict[Expr, str]]:
    """The weight of each rate, second derivative and jump, with the rest under 1; and its text."""
    fields = set(problem.fields)

    def leading(quantity: Expr) -> bool:
        in_time = isinstance(quantity, Derivative) and TIME in quantity.variables
        nonlocal_ = bool(quantity.atoms(FracLaplace))
        return (
            in_time
            or nonlocal_
            or _is_unevaluated(quantity)
            or derivative_order(quantity, fields) > 1
        )

    weights, texts = {ONE: ZERO}, {}
    for term in equation.terms:
        if problem.domain.has_boundary and term.value.atoms(FracLaplace):
            raise InputError(
                f"{equation.source.location}: the term '{term.text}' uses frac_laplace or "
                "inv_laplace, which need a periodic domain. Between walls they have no one meaning."
            )
        if (parts := affine_parts(term.value, leading)) is None:
            raise _form_error(equation, term.text, "it is not linear in its highest derivative")
        for quantity, weight in parts.items():
            if quantity != ONE and derivative_order(weight, fields) > 0:
                raise _form_error(equation, term.text, "its coefficient depends on a gradient")
            weights[quantity] = weights.get(quantity, ZERO) + weight
            texts[quantity] = term.text
    return {q: weight for q, weight in weights.items() if weight != 0 or q == ONE}, texts


def _equation_field(equation: Equation, weights: dict[Expr, Expr], problem: Problem) -> str:
    if problem.domain.steady:
        diffused = [f for f in problem.fields if any(derivative_order(q, {f}) > 1 for q in weights)]
        return diffused[0] if diffused else problem.fields[problem.equations.index(equation)]
    for quantity in weights:
        if isinstance(quantity, Derivative) and TIME in quantity.variables:
            return min(names_in(quantity) & set(problem.fields), default=problem.fields[0])
    raise InputError(
        f"{equation.source.location} has no time derivative. For a steady problem, leave out domain.t."
    )


def _flux_form(equation: Equation, problem: Problem) -> FluxForm:
    weights, texts = _leading_parts(equation, problem)
    field = _equation_field(equation, weights, problem)
    unknown, slopes = problem.field_function(field), problem.gradient(field)
    axes = [symbol(axis) for axis in problem.domain.axes]
    # A capacity that jumps, written as a divisor of the flux's divergence, goes back to u_t.
    divisor = next(
        (w for q, w in weights.items() if _is_unevaluated(q) and jumps_along(w, q.variables[0])),
        ONE,
    )
    rate = None if problem.domain.steady else unknown.diff(TIME)
    signed = (
        weights.get(rate, ONE) if rate else -next((w for q, w in weights.items() if q != ONE), ONE)
    )
    divisor *= ONE if (signed / divisor).could_extract_minus_sign() else -ONE
    weights = {
        q: sympy.Add(*(t / divisor for t in sympy.Add.make_args(w))) for q, w in weights.items()
    }
    capacity, source = -weights.pop(rate, ZERO), weights.pop(ONE)
    flux, jumps = [ZERO] * len(axes), []
    for quantity, weight in weights.items():
        if isinstance(quantity, FracLaplace) and quantity.args[0] == unknown:
            jumps.append((weight, quantity.args[1]))
            continue
        for axis, inside in _as_divergence(quantity, unknown, equation, texts[quantity]):
            if jumps_along(weight, axis):
                raise InputError(
                    f"{equation.source.location}: the coefficient of '{texts[quantity]}' jumps. To "
                    f"keep the flux continuous, write it as div(k*grad({field})), with any "
                    f"capacity on {field}_t."
                )
            flux[axes.index(axis)] += weight * inside
            source -= weight.diff(axis) * inside
    if power := problem.domain.radial_power:
        source -= sympy.Add(*(power * term / axes[0] for term in sympy.Add.make_args(flux[0])))
    rows = [affine_parts(component, slopes.__contains__) for component in flux]
    if any(
        row is None or any(derivative_order(p, set(problem.fields)) > 0 for p in row.values())
        for row in rows
    ):
        text = next(texts[q] for q in weights if _is_unevaluated(q))
        raise _form_error(
            equation, text, f"its flux is not linear in the gradient of {field} alone"
        )
    conductivity = tuple(tuple(row.get(slope, ZERO) for slope in slopes) for row in rows if row)
    carried = tuple(row.get(ONE, ZERO) for row in rows if row)
    return FluxForm(
        field, equation.source.location, capacity, conductivity, carried, source, tuple(jumps)
    )


def _as_divergence(
    quantity: Expr, unknown: Expr, equation: Equation, text: str
) -> list[tuple[Expr, Expr]]:
    """Pairs of an axis and a value, whose derivatives along those axes sum to the quantity."""
    in_space = isinstance(quantity, Derivative) and TIME not in quantity.variables
    if in_space and _is_unevaluated(quantity) and quantity.derivative_count == 1:
        return [(quantity.variables[0], quantity.expr)]
    if in_space and quantity.expr == unknown and quantity.derivative_count == 2:
        first, second = quantity.variables
        return [(first, unknown.diff(second) / 2), (second, unknown.diff(first) / 2)]
    if base_operand(quantity) != unknown and not _is_unevaluated(quantity):
        raise _form_error(
            equation, text, f"{format_expr(quantity)} is not a derivative of {format_expr(unknown)}"
        )
    raise _form_error(equation, text, "it is above first order in time, or second order in space")


def without_gradients(expression: Expr, problem: Problem) -> Expr:
    """Its value where every field is flat."""
    slopes = (slope for field in problem.fields for slope in problem.gradient(field))
    return expression.xreplace(dict.fromkeys(slopes, ZERO))
