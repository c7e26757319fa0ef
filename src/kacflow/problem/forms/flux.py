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
    """One field's equation as a balance of fluxes.

        capacity·u_t = div(conductivity·∇u + advective_flux) + source + Σ weight·(-Δ)^(alpha/2) u

    The source may use every field's gradient. Nothing else uses any.

    Attributes:
        location: Where the equation stands in the problem file, for messages.
        conductivity: The rows of a matrix (axes, axes).
        fractional_terms: The weight and alpha of each fractional Laplacian.
    """

    field: str
    location: str
    capacity: Expr
    conductivity: tuple[Vector, ...]
    advective_flux: Vector
    source: Expr
    fractional_terms: tuple[tuple[Expr, Expr], ...]


@lru_cache(maxsize=32)
def flux_forms(problem: Problem) -> tuple[FluxForm, ...]:
    """Return each field's flux form, in the fields' order.

    Raises:
        InputError: If an equation cannot be put in that form, or two are for the same field.
    """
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
    """Return whether it is the derivative of a value that jumps, which the parser leaves as is."""
    return isinstance(quantity, Derivative) and not isinstance(quantity.expr, AppliedUndef)


def _leading_parts(
    equation: Equation, problem: Problem
) -> tuple[dict[Expr, Expr], dict[Expr, str]]:
    """Return the weight of each time derivative, second derivative and nonlocal term.

    The rest of the equation is under the key 1. The second result is each one's source text.
    """
    fields = set(problem.fields)

    def leading(quantity: Expr) -> bool:
        in_time = isinstance(quantity, Derivative) and TIME in quantity.variables
        is_nonlocal = bool(quantity.atoms(FracLaplace))
        is_divergence = _is_unevaluated(quantity) or derivative_order(quantity, fields) > 1
        return in_time or is_nonlocal or is_divergence

    weights, texts = {ONE: ZERO}, {}
    for term in equation.terms:
        if problem.domain.has_boundary and term.value.atoms(FracLaplace):
            raise InputError(
                f"{equation.source.location}: the term '{term.text}' uses frac_laplace or "
                "inv_laplace, which need a periodic domain. With a boundary they have no one "
                "meaning."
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
    """Return the field under the time derivative, or in a steady problem the one that diffuses."""
    if problem.domain.steady:
        diffused = [f for f in problem.fields if any(derivative_order(q, {f}) > 1 for q in weights)]
        return diffused[0] if diffused else problem.fields[problem.equations.index(equation)]
    for quantity in weights:
        if isinstance(quantity, Derivative) and TIME in quantity.variables:
            return min(names_in(quantity) & set(problem.fields), default=problem.fields[0])
    raise InputError(
        f"{equation.source.location} has no time derivative. For a steady problem, leave out "
        "domain.t."
    )


def _normalise(weights: dict[Expr, Expr], rate: Expr | None) -> dict[Expr, Expr]:
    """Return the weights divided so that the equation reads 0 = -capacity·u_t + div(flux) + ...

    The factor on the time derivative `rate`, or in a steady problem on the first leading term,
    decides the sign.
    """
    # A capacity that jumps, written as a divisor of the flux's divergence, goes back to u_t.
    divergences = {q: w for q, w in weights.items() if _is_unevaluated(q)}
    divisor = next((w for q, w in divergences.items() if jumps_along(w, q.variables[0])), ONE)
    if rate is None:
        should_be_negative = -next((w for q, w in weights.items() if q != ONE), ONE)
    else:
        should_be_negative = weights.get(rate, ONE)
    divisor *= ONE if (should_be_negative / divisor).could_extract_minus_sign() else -ONE
    return {
        quantity: sympy.Add(*(term / divisor for term in sympy.Add.make_args(weight)))
        for quantity, weight in weights.items()
    }


def _flux_form(equation: Equation, problem: Problem) -> FluxForm:
    """Move each leading term's weight inside its derivative, by w·∂f = ∂(w·f) - ∂w·f."""
    location = equation.source.location
    weights, texts = _leading_parts(equation, problem)
    field = _equation_field(equation, weights, problem)
    unknown = problem.field_function(field)
    axes = [symbol(axis) for axis in problem.domain.axes]
    rate = None if problem.domain.steady else unknown.diff(TIME)
    weights = _normalise(weights, rate)
    capacity, source = -weights.pop(rate, ZERO), weights.pop(ONE)
    flux, fractional = [ZERO] * len(axes), []
    for quantity, weight in weights.items():
        if isinstance(quantity, FracLaplace) and quantity.args[0] == unknown:
            fractional.append((weight, quantity.args[1]))
            continue
        for axis, operand in _as_divergence(quantity, unknown, equation, texts[quantity]):
            if jumps_along(weight, axis):
                raise InputError(
                    f"{location}: the coefficient of '{texts[quantity]}' jumps. To keep the flux "
                    f"continuous, write it as div(k*grad({field})), with any capacity on {field}_t."
                )
            flux[axes.index(axis)] += weight * operand
            source -= weight.diff(axis) * operand
    if power := problem.domain.radial_power:
        # The divergence in curved coordinates holds this term already.
        source -= sympy.Add(*(power * term / axes[0] for term in sympy.Add.make_args(flux[0])))
    if (split := _split_flux(flux, field, problem)) is None:
        text = next(texts[q] for q in weights if _is_unevaluated(q))
        reason = f"its flux is not linear in the gradient of {field} alone"
        raise _form_error(equation, text, reason)
    conductivity, advective = split
    return FluxForm(field, location, capacity, conductivity, advective, source, tuple(fractional))


def _split_flux(
    flux: list[Expr], field: str, problem: Problem
) -> tuple[tuple[Vector, ...], Vector] | None:
    """Return K and c with flux = K∇u + c, or None if either would hold a gradient."""
    gradient, fields = problem.gradient(field), set(problem.fields)
    rows = []
    for component in flux:
        row = affine_parts(component, gradient.__contains__)
        if row is None or any(derivative_order(part, fields) > 0 for part in row.values()):
            return None
        rows.append(row)
    conductivity = tuple(tuple(row.get(part, ZERO) for part in gradient) for row in rows)
    return conductivity, tuple(row.get(ONE, ZERO) for row in rows)


def _as_divergence(
    quantity: Expr, unknown: Expr, equation: Equation, text: str
) -> list[tuple[Expr, Expr]]:
    """Return pairs (axis, value) whose derivatives along those axes sum to the quantity."""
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
    """Return the expression with every field's gradient set to zero."""
    derivatives = (part for field in problem.fields for part in problem.gradient(field))
    return expression.xreplace(dict.fromkeys(derivatives, ZERO))
