"""Properties of a problem, such as linearity, from which solvers and methods are chosen."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

import sympy
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.errors import InputError
from kacflow.problem.forms.flux import FluxForm, flux_forms, is_coupled
from kacflow.problem.forms.matching import rate_fields
from kacflow.problem.forms.semilinear import explicit_rhs, feynman_kac_forms, semilinear_forms
from kacflow.problem.language.symbolic import (
    ONE,
    ZERO,
    affine_parts,
    base_operand,
    level_sets_in,
    names_in,
    partial_derivative,
    quantities,
)
from kacflow.problem.problem import Problem
from kacflow.problem.tabulated import Tabulated


@lru_cache(maxsize=32)
def needs_flux_form(problem: Problem) -> bool:
    """Return whether Fourier modes cannot solve the problem, so that it needs its flux form.

    That is so with a boundary, a steady state, a random function of time, or a diffusivity that
    varies.
    """
    if problem.domain.has_boundary or problem.domain.steady or problem.time_inputs:
        return True
    try:
        explicit_rhs(problem)
    except InputError:
        try:
            return not any(form.fractional_terms for form in flux_forms(problem))
        except InputError:
            return False
    return False


def is_affine(expression: Expr, names: Collection[str]) -> bool:
    """Return whether it is affine in the named functions and their derivatives together."""
    parts = affine_parts(expression, lambda quantity: bool(names_in(quantity) & set(names)))
    nested = [base_operand(part) for part in parts or () if part != ONE]
    inner = [part for part in nested if not isinstance(part, AppliedUndef)]
    return parts is not None and all(is_affine(part, names) for part in inner)


def is_linear(problem: Problem) -> bool:
    """Return whether solutions are affine in the initial fields and random functions together."""
    return all(
        is_affine(term, (*problem.fields, *problem.coefficients, *problem.time_inputs))
        for term in problem.terms
    )


def algebraic_fields(problem: Problem) -> list[int]:
    """Return the indices of the fields, in time, whose equations lack their time derivatives."""
    forms = flux_forms(problem) if not problem.domain.steady and is_coupled(problem) else ()
    paired = {index for pair in rate_fields(problem).items() for index in pair} if forms else ()
    return [i for i, form in enumerate(forms) if form.capacity == 0 and i not in paired]


def has_source(problem: Problem) -> bool:
    """Return whether a linear problem's solution can be nonzero when its inputs are zero."""
    names = {*problem.fields, *problem.coefficients}
    return any(
        term.xreplace({part: ZERO for part in quantities(term) if names_in(part) & names}) != 0
        for term in problem.terms
    )


def has_constant_coefficients(problem: Problem) -> bool:
    """Return whether the problem is linear, and each Fourier mode evolves by itself."""
    if needs_flux_form(problem):
        return False
    names = {*problem.fields, *problem.coefficients}
    for form in semilinear_forms(problem):
        parts = affine_parts(form.remainder_rhs, lambda part: bool(names_in(part) & names))
        if parts is None or any(
            names_in(factor) - set(problem.scalar_inputs)
            or not isinstance(base_operand(part), AppliedUndef)
            for part, factor in parts.items()
            if part != ONE
        ):
            return False
    return True


def is_closed_form(expression: Expr, problem: Problem) -> bool:
    """Return whether it is an elementary function of the coordinates alone."""
    of_coordinates = names_in(expression) <= set(problem.domain.coordinates)
    return of_coordinates and not expression.has(Tabulated, Derivative)


def static_level_sets(expressions: Collection[Expr], axes: tuple[str, ...]) -> list[Expr]:
    """Return the functions of `axes` alone at whose zeros these expressions switch.

    Each comes with one sign only, and their order is reproducible.
    """
    levels = set().union(*map(level_sets_in, expressions))
    fixed = {-level if level.could_extract_minus_sign() else level for level in levels}
    usable = [
        level for level in fixed if names_in(level) <= set(axes) and not level.has(Derivative)
    ]
    return sorted(usable, key=sympy.default_sort_key)


@dataclass(frozen=True)
class TransportTerms:
    """The terms of u_t = drift·∇u + source + diffusion. `advection` is drift·∇u."""

    drift: tuple[Expr, ...]
    source: Expr
    advection: Expr


def _drift_and_source(form: FluxForm, gradient: tuple[Expr, ...]) -> tuple[list[Expr], Expr]:
    capacity = form.capacity or 1
    drift = [partial_derivative(form.source, derivative) / capacity for derivative in gradient]
    return drift, form.source.xreplace(dict.fromkeys(gradient, ZERO)) / capacity


@lru_cache(maxsize=32)
def transport_terms(problem: Problem) -> tuple[TransportTerms, ...]:
    """Return what moves and feeds each field, apart from diffusion and the boundary."""
    gradients = list(map(problem.gradient, problem.fields))
    if needs_flux_form(problem):
        parts = list(map(_drift_and_source, flux_forms(problem), gradients))
    else:
        pairs = zip(feynman_kac_forms(problem), gradients, strict=True)
        parts = [(form.total_drift(gradient), form.source) for form, gradient in pairs]
    return tuple(
        TransportTerms(tuple(drift), source, sympy.Add(*map(sympy.Mul, drift, gradient)))
        for (drift, source), gradient in zip(parts, gradients, strict=True)
    )
