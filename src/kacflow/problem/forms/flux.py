"""Equations as a balance of fluxes, which is the form that elements and particles take."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import sympy
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.errors import InputError
from kacflow.problem.forms.conditions import boundary_conditions
from kacflow.problem.forms.matching import auxiliary_fields, constrained_fields, matched_equations
from kacflow.problem.forms.probes import Probes
from kacflow.problem.hidden import hidden_fields
from kacflow.problem.language.expressions import Equation, Term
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
    partial_derivative,
    symbol,
)
from kacflow.problem.problem import Problem

Vector = tuple[Expr, ...]


@dataclass(frozen=True)
class FluxForm:
    """One field's equation as a balance of fluxes.

        capacity·u_t = div(conductivity·∇u + advective_flux) + source + Σ weight·(-Δ)^(alpha/2) u

    The source may use every field's gradient. Nothing else uses any, unless the problem
    `is_coupled`. The advective flux is then all that is not linear in the field's own gradient, the
    capacity may be zero, and the source and the flux may use the other time derivatives.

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

    def flux(self, problem: Problem) -> Vector:
        """Return conductivity·∇u + advective_flux."""
        gradient = problem.gradient(self.field)
        return tuple(
            sympy.Add(*map(sympy.Mul, row, gradient), advected)
            for row, advected in zip(self.conductivity, self.advective_flux, strict=True)
        )


def flux_forms(problem: Problem) -> tuple[FluxForm, ...]:
    """Return each field's flux form, in the fields' order.

    Raises:
        InputError: If an equation cannot be put in that form.
    """
    return _forms(problem)[0]


def is_coupled(problem: Problem) -> bool:
    """Return whether the problem has flux forms, but not each with its own linear flux.

    That is so with a flux or a condition that has another field's gradient or is nonlinear in one,
    a constraint, or a field with no time derivative beside others with one. Only the finite
    element solver takes such forms.
    """
    try:
        return _forms(problem)[1]
    except InputError:
        return False


def multipliers(problem: Problem) -> tuple[int, ...]:
    """Return the indices of the fields that enforce a constraint, as a pressure does."""
    return tuple(constrained_fields(problem)) if is_coupled(problem) else ()


def check_uncoupled(problem: Problem, method: str) -> None:
    """Raise `InputError` if the problem `is_coupled`, in the name of a method that needs more."""
    if is_coupled(problem):
        raise InputError(
            f"{method} needs equations of Feynman-Kac form: each field's flux linear in its own "
            "gradient alone, a condition for each field by itself, and no constraint. The finite "
            "element solver takes this problem."
        )


@lru_cache(maxsize=32)
def _forms(problem: Problem) -> tuple[tuple[FluxForm, ...], bool]:
    """Return the forms, and whether they are coupled."""
    is_system = len(problem.fields) > 1
    try:
        forms = _uncoupled_forms(problem)
        if is_system:
            boundary_conditions(problem)
        is_paired = is_system and (auxiliary_fields(problem) or hidden_fields(problem))
        if not (is_paired or (is_system and constrained_fields(problem))):
            return forms, False
    except InputError:
        is_held = any(term.held is not None for term in problem.equations[0].terms)
        if not (is_system or is_held):
            raise
    return _coupled_forms(problem), True


def _uncoupled_forms(problem: Problem) -> tuple[FluxForm, ...]:
    forms: dict[str, FluxForm] = {}
    for equation in problem.equations:
        form = _flux_form(equation, problem)
        if form.field in forms:
            raise InputError(f"{form.location} is a second equation for {form.field}.")
        forms[form.field] = form
    return tuple(forms[field] for field in problem.fields)


def _coupled_forms(problem: Problem) -> tuple[FluxForm, ...]:
    """Return forms whose fluxes are as they were written, with each multiplier's gradient too."""
    fields, constraints = set(problem.fields), constrained_fields(problem)
    stated = [term.value for equation in problem.equations for term in equation.terms]
    if not problem.domain.steady and all(derivative_order(t, fields, "t") < 1 for t in stated):
        raise _no_rate_error(problem.equations[0])
    forms = []
    for index, equation in enumerate(matched_equations(problem)):
        terms = (Term(t.text, t.value if t.held is None else t.held) for t in equation.terms)
        pressures = {problem.fields[q] for q, held in constraints.items() if index in held}
        written = replace(equation, terms=tuple(terms))
        forms.append(_flux_form(written, problem, problem.fields[index], pressures))
    # These signs make the matrix of an elastic body definite, and that of a Stokes flow symmetric.
    probes = Probes(problem)
    for index, form in enumerate(forms):
        trace = sympy.Add(
            *map(partial_derivative, form.flux(problem), problem.gradient(form.field))
        )
        if form.capacity == 0 and np.sum(probes(trace) < 0) > np.sum(probes(trace) > 0):
            forms[index] = _negated(form)
    for index, (first, *_) in constraints.items():
        form, gradient = forms[index], problem.gradient(problem.fields[first])
        unknown = problem.field_function(form.field)
        agreement = sum(
            probes(partial_derivative(flux, unknown) * partial_derivative(form.source, derivative))
            for flux, derivative in zip(forms[first].flux(problem), gradient, strict=True)
        )
        if form.capacity == 0 and np.any(agreement > 0):
            forms[index] = _negated(form)
    return tuple(forms)


def _negated(form: FluxForm) -> FluxForm:
    return replace(
        form,
        conductivity=tuple(tuple(-k for k in row) for row in form.conductivity),
        advective_flux=tuple(-component for component in form.advective_flux),
        source=-form.source,
        fractional_terms=tuple((-weight, alpha) for weight, alpha in form.fractional_terms),
    )


def _form_error(equation: Equation, text: str, reason: str) -> InputError:
    return InputError(
        f"{equation.source.location}: the term '{text}' is not of Feynman-Kac form: {reason}. The "
        "form is capacity*u_t = div(conductivity*grad(u)) + drift·grad(u) + source."
    )


def _is_unevaluated(quantity: Expr) -> bool:
    """Return whether it is the derivative of a value that jumps, which the parser leaves as is."""
    return isinstance(quantity, Derivative) and not isinstance(quantity.expr, AppliedUndef)


def _leading_parts(
    equation: Equation, problem: Problem, field: str | None, pressures: Collection[str]
) -> tuple[dict[Expr, Expr], dict[Expr, str]]:
    """Return the weight of each time derivative, second derivative and nonlocal term.

    The rest of the equation is under the key 1. The second result is each one's source text.
    """
    fields = set(problem.fields)

    def leading(quantity: Expr) -> bool:
        if field and isinstance(quantity, Derivative) and not _is_unevaluated(quantity):
            in_space, in_time = (derivative_order(quantity, fields, a) for a in ("xyz", "t"))
            is_own_rate = quantity.expr.name == field and not in_space
            is_pressure = quantity.expr.name in pressures and not in_time
            return max(in_space, in_time) > 1 or is_own_rate or is_pressure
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
                raise InputError(
                    f"{equation.source.location}: in the term '{term.text}', the coefficient "
                    "depends on a gradient. Write the term as the divergence of a flux, as "
                    "diff(u_x + u_x^3/3, x) is for (1 + u_x^2)*u_xx."
                )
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
    raise _no_rate_error(equation)


def _no_rate_error(equation: Equation) -> InputError:
    return InputError(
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


def _flux_form(
    equation: Equation, problem: Problem, field: str | None = None, pressures: Collection[str] = ()
) -> FluxForm:
    """Move each leading term's weight inside its derivative, by w·∂f = ∂(w·f) - ∂w·f.

    If the `field` is given, the form may be coupled, and the `pressures`' gradients lead too.
    """
    location, coupled = equation.source.location, field is not None
    weights, texts = _leading_parts(equation, problem, field, pressures)
    field = field or _equation_field(equation, weights, problem)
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
        operands = _coupled_operands(quantity, problem) if coupled else []
        is_first_order = derivative_order(quantity, set(problem.fields), "xyz") == 1
        is_pressure = operands and is_first_order and not _is_unevaluated(quantity)
        if is_pressure and jumps_along(weight, operands[0][0]):  # differentiating would lose that
            source += weight * quantity
            continue
        for axis, operand in operands or _as_divergence(
            quantity, unknown, equation, texts[quantity]
        ):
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
    if (split := _split_flux(flux, field, problem, coupled)) is None:
        text = next(texts[q] for q in weights if _is_unevaluated(q))
        reason = f"its flux is not linear in the gradient of {field} alone"
        raise _form_error(equation, text, reason)
    conductivity, advective = split
    return FluxForm(field, location, capacity, conductivity, advective, source, tuple(fractional))


def _split_flux(
    flux: list[Expr], field: str, problem: Problem, coupled: bool
) -> tuple[tuple[Vector, ...], Vector] | None:
    """Return K and c with flux = K∇u + c, or None if they would hold a gradient.

    If the flux may be `coupled`, c takes whatever K cannot.
    """
    gradient, fields = problem.gradient(field), set(problem.fields)
    rows = []
    for component in flux:
        row = affine_parts(component, gradient.__contains__)
        if row is None or any(derivative_order(part, fields) > 0 for part in row.values()):
            if not coupled:
                return None
            if not row or any(derivative_order(row.get(g, ZERO), fields) > 0 for g in gradient):
                row = {ONE: component}
        rows.append(row)
    conductivity = tuple(tuple(row.get(part, ZERO) for part in gradient) for row in rows)
    return conductivity, tuple(row.get(ONE, ZERO) for row in rows)


def _coupled_operands(quantity: Expr, problem: Problem) -> list[tuple[Expr, Expr]]:
    """Return `_as_divergence` for a derivative of any field or its rate, or else no pairs."""
    fields = set(problem.fields)
    if not isinstance(quantity, Derivative):
        return []
    axes = [axis for axis in quantity.variables if axis != TIME]
    if derivative_order(quantity, fields, "xyz") > 2 or derivative_order(quantity, fields, "t") > 1:
        return []
    if _is_unevaluated(quantity):
        return [(axes[0], quantity.expr)] if len(axes) == quantity.derivative_count == 1 else []
    operand = quantity.expr.diff(TIME) if TIME in quantity.variables else quantity.expr
    if len(axes) == 2:
        return [(axes[0], operand.diff(axes[1]) / 2), (axes[1], operand.diff(axes[0]) / 2)]
    return [(axis, operand) for axis in axes]


def _as_divergence(
    quantity: Expr, unknown: Expr, equation: Equation, text: str
) -> list[tuple[Expr, Expr]]:
    """Return pairs (axis, value) whose derivatives along those axes sum to the quantity."""
    in_space = isinstance(quantity, Derivative) and TIME not in quantity.variables
    is_first = in_space and _is_unevaluated(quantity) and quantity.derivative_count == 1
    if is_first and all(d.derivative_count < 2 for d in quantity.expr.atoms(Derivative)):
        return [(quantity.variables[0], quantity.expr)]
    if in_space and quantity.expr == unknown and quantity.derivative_count == 2:
        first, second = quantity.variables
        return [(first, unknown.diff(second) / 2), (second, unknown.diff(first) / 2)]
    if base_operand(quantity) != unknown and not _is_unevaluated(quantity):
        raise _form_error(
            equation, text, f"{format_expr(quantity)} is not a derivative of {format_expr(unknown)}"
        )
    name, reason = unknown.name, "it is above first order in time, or second order in space"
    if in_space:
        reason = (
            f"above second order in space, it may hold only laplace({name}) and its derivatives, "
            f"up to laplace(laplace({name}))"
        )
    raise _form_error(equation, text, reason)


def without_gradients(expression: Expr, problem: Problem) -> Expr:
    """Return the expression with every field's gradient set to zero."""
    derivatives = (part for field in problem.fields for part in problem.gradient(field))
    return expression.xreplace(dict.fromkeys(derivatives, ZERO))
