"""The forms that Fourier solvers take an equation in, derived from its one parsed tree."""

from dataclasses import dataclass
from functools import lru_cache

import sympy
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.errors import InputError
from kacflow.problem.language.expressions import Equation, Term
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    ZERO,
    affine_parts,
    base_operand,
    derivative_order,
    format_expr,
    names_in,
    quantities,
)
from kacflow.problem.problem import Problem


@dataclass(frozen=True)
class LinearTerm:
    """A constant times the field itself, a derivative of it, or a power of -Δ on it."""

    text: str
    coefficient: Expr
    quantity: Expr


@dataclass(frozen=True)
class SemilinearForm:
    """u_t = the linear terms, which are diagonal in Fourier modes, + the remainder."""

    field: str
    location: str
    linear: tuple[LinearTerm, ...]
    remainder: tuple[Term, ...]

    @property
    def linear_rhs(self) -> Expr:
        """Return the sum of the linear terms."""
        return sympy.Add(*(term.coefficient * term.quantity for term in self.linear))

    @property
    def remainder_rhs(self) -> Expr:
        """Return the sum of the other terms."""
        return sympy.Add(*(term.value for term in self.remainder))


@dataclass(frozen=True)
class FeynmanKacForm:
    """u_t = the generator of a Lévy process, on u, + drift·∇u + source.

    The process has constant diffusion, jumps, velocity and rate of killing. The drift and the
    source may depend on position, time and the fields.
    """

    process: SemilinearForm
    drift: tuple[Expr, ...]
    source: Expr

    def total_drift(self, gradient: tuple[Expr, ...]) -> list[Expr]:
        """Return the drift along each axis, with the process's constant velocity added."""
        linear = self.process.linear
        return [
            sum((term.coefficient for term in linear if term.quantity == derivative), drift)
            for derivative, drift in zip(gradient, self.drift, strict=True)
        ]


@lru_cache(maxsize=32)
def semilinear_forms(problem: Problem) -> tuple[SemilinearForm, ...]:
    """Return each field's semilinear form, in the fields' order.

    Raises:
        InputError: Unless the box is periodic, and each equation gives one field's first time
            derivative.
    """
    if problem.domain.has_boundary or problem.domain.steady:
        raise InputError("It needs a box that is periodic along every axis, and a span of time.")
    if problem.time_inputs:
        raise InputError("It takes no random function of time.")
    if problem.sources:
        raise InputError("It takes no source with delta. The finite element solver does.")
    forms: dict[str, SemilinearForm] = {}
    for equation in problem.equations:
        field, rate = _isolate_time_derivative(equation, problem)
        if field in forms:
            raise InputError(f"{equation.source.location} is a second equation for {field}_t.")
        forms[field] = _split_linear(field, equation.source.location, rate, problem)
    return tuple(forms[field] for field in problem.fields)


@lru_cache(maxsize=32)
def feynman_kac_forms(problem: Problem) -> tuple[FeynmanKacForm, ...]:
    """Return each field's Feynman-Kac form, in the fields' order.

    Raises:
        InputError: If there is no semilinear form, or a term does not fit, with the reason.
    """
    return tuple(_feynman_kac_form(form, problem) for form in semilinear_forms(problem))


def explicit_rhs(problem: Problem) -> list[Expr]:
    """Return each semilinear form's remainder, which a spectral solver steps explicitly.

    Raises:
        InputError: If a remainder is too stiff for that: of second order or more, and of no lower
            order than the linear terms.
    """
    fields = set(problem.fields)
    for form in semilinear_forms(problem):
        leading = max(2, derivative_order(form.linear_rhs, fields))
        for term in form.remainder:
            if derivative_order(term.value, fields) >= leading:
                raise InputError(
                    f"{form.location}: the spectral solver cannot take the term '{term.text}'. The "
                    "highest derivatives must be of the equation's own field, times constants."
                )
    return [form.remainder_rhs for form in semilinear_forms(problem)]


def _has_time_derivative(quantity: Expr) -> bool:
    return any(TIME in derivative.variables for derivative in quantity.atoms(Derivative))


def _isolate_time_derivative(equation: Equation, problem: Problem) -> tuple[str, list[Term]]:
    """Return the field whose time derivative the equation gives, and the terms that sum to it."""
    location = equation.source.location
    rates = {problem.field_function(field).diff(TIME): field for field in problem.fields}
    weights: dict[Expr, Expr] = {}
    rest = []
    for term in equation.terms:
        if any(not isinstance(d.expr, AppliedUndef) for d in term.value.atoms(Derivative)):
            raise InputError(
                f"{location}: the term '{term.text}' differentiates a value that jumps, which "
                "Fourier modes cannot do."
            )
        parts = affine_parts(term.value, _has_time_derivative) or {term.value: ONE}
        rest.append(Term(term.text, parts.pop(ONE, ZERO)))
        for quantity, weight in parts.items():
            weights[quantity] = weights.get(quantity, ZERO) + weight
            if (
                quantity not in rates
                or len(weights) > 1
                or derivative_order(weight, set(problem.fields)) > 0
            ):
                raise InputError(
                    f"{location}: the term '{term.text}' is not of Feynman-Kac form. Each equation "
                    "must give the first time derivative of one field, as in u_t = ..."
                )
    if not any(weight != 0 for weight in weights.values()):
        raise InputError(
            f"{location} has no time derivative, so it is not of Feynman-Kac form. Write a "
            'constraint as a parameter, as in psi = "-inv_laplace(w)".'
        )
    ((quantity, weight),) = weights.items()
    return rates[quantity], [Term(term.text, -term.value / weight) for term in rest]


def _split_linear(field: str, location: str, rate: list[Term], problem: Problem) -> SemilinearForm:
    """Separate the terms that are linear in the field, with constant factors, from the rest."""
    unknown = problem.field_function(field)
    linear, remainder = [], []
    for term in rate:
        rest = term.value
        for quantity in sorted(quantities(rest), key=sympy.default_sort_key):
            if base_operand(quantity) != unknown:
                continue
            parts = affine_parts(rest, quantity.__eq__) or {}
            if quantity in parts and names_in(parts[quantity]) <= set(problem.scalar_inputs):
                linear.append(LinearTerm(term.text, parts[quantity], quantity))
                rest = parts.get(ONE, ZERO)
        if rest != 0:
            remainder.append(Term(term.text, rest))
    return SemilinearForm(field, location, tuple(linear), tuple(remainder))


def _feynman_kac_form(form: SemilinearForm, problem: Problem) -> FeynmanKacForm:
    """Split a semilinear form's remainder into drift·∇u and a source."""
    this_field, all_fields = {form.field}, set(problem.fields)
    gradient = problem.gradient(form.field)

    def refuse(text: str, reason: str) -> InputError:
        return InputError(
            f"{form.location}: the term '{text}' is not of Feynman-Kac form: {reason}. The form is "
            f"{form.field}_t = drift·grad({form.field}) + diffusion + source, where the "
            "diffusivity is constant, and drift and source depend on position, time and the fields."
        )

    for linear in form.linear:
        if derivative_order(linear.quantity, this_field) > 2:
            raise refuse(linear.text, f"{format_expr(linear.quantity)} is above second order")
    drift, source = [ZERO] * len(gradient), ZERO
    for term in form.remainder:
        parts = affine_parts(term.value, gradient.__contains__)
        if parts is None:
            raise refuse(term.text, f"it is not linear in the gradient of {form.field}")
        for part in parts.values():
            if derivative_order(part, this_field) > 0:
                raise refuse(term.text, "its diffusivity varies")
            if derivative_order(part, all_fields) > 1:
                raise refuse(term.text, "it diffuses another field")
        for axis, derivative in enumerate(gradient):
            drift[axis] += parts.get(derivative, ZERO)
        source += parts.get(ONE, ZERO)
    return FeynmanKacForm(form, tuple(drift), source)
