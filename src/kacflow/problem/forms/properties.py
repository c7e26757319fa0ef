"""Properties of a problem that defaults follow from."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

import sympy
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.errors import InputError
from kacflow.problem.forms.flux import flux_forms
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
    """Whether Fourier modes will not do: walls, a steady state, histories, varying diffusion."""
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
    parts = affine_parts(expression, lambda quantity: bool(names_in(quantity) & set(names)))
    nested = [base_operand(part) for part in parts or () if part != ONE]
    inner = [part for part in nested if not isinstance(part, AppliedUndef)]
    return parts is not None and all(is_affine(part, names) for part in inner)


def is_linear(problem: Problem) -> bool:
    """Whether solutions are affine in the initial fields and the random functions together."""
    return all(
        is_affine(term, (*problem.fields, *problem.coefficients, *problem.time_inputs))
        for term in problem.terms
    )


def has_source(problem: Problem) -> bool:
    """For a linear problem: whether the solution can be anything but zero when its inputs are."""
    names = {*problem.fields, *problem.coefficients}
    return any(
        term.xreplace({part: ZERO for part in quantities(term) if names_in(part) & names}) != 0
        for term in problem.terms
    )


def has_constant_coefficients(problem: Problem) -> bool:
    """Whether the problem is linear, and each Fourier mode evolves by itself."""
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
    """Whether it is an elementary function of the coordinates alone."""
    return names_in(expression) <= set(problem.domain.coordinates) and not expression.has(
        Tabulated, Derivative
    )


def static_level_sets(expressions: Collection[Expr], axes: tuple[str, ...]) -> list[Expr]:
    """Functions of place alone, at whose zeros these expressions switch."""
    levels = set().union(*map(level_sets_in, expressions))
    fixed = {-level if level.could_extract_minus_sign() else level for level in levels}
    usable = [
        level for level in fixed if names_in(level) <= set(axes) and not level.has(Derivative)
    ]
    return sorted(usable, key=sympy.default_sort_key)


@dataclass(frozen=True)
class TransportTerms:
    """u_t = drift·∇u + source + diffusion."""

    drift: tuple[Expr, ...]
    source: Expr
    advection: Expr  # drift·∇u


@lru_cache(maxsize=32)
def transport_terms(problem: Problem) -> tuple[TransportTerms, ...]:
    """What moves and feeds each field, apart from diffusion and the walls."""
    gradients = list(map(problem.gradient, problem.fields))
    if needs_flux_form(problem):
        parts = [
            (
                [partial_derivative(form.source, slope) / (form.capacity or 1) for slope in slopes],
                form.source.xreplace(dict.fromkeys(slopes, ZERO)) / (form.capacity or 1),
            )
            for form, slopes in zip(flux_forms(problem), gradients, strict=True)
        ]
    else:
        pairs = zip(feynman_kac_forms(problem), gradients, strict=True)
        parts = [(form.total_drift(slopes), form.source) for form, slopes in pairs]
    return tuple(
        TransportTerms(tuple(drift), source, sympy.Add(*map(sympy.Mul, drift, slopes)))
        for (drift, source), slopes in zip(parts, gradients, strict=True)
    )
