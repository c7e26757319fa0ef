"""Divisors that a field can bring to zero, as in the uptake u/(K + u)."""

from functools import lru_cache

import sympy
from sympy import Expr

from kacflow.problem.forms.breakpoints import break_points
from kacflow.problem.language.symbolic import (
    ZERO,
    Step,
    derivative_order,
    is_reciprocal,
    quantities,
)
from kacflow.problem.problem import Problem
from kacflow.problem.tabulated import Tabulated

# How far to each side of a divisor's zero a switch is tested.
_POLE_OFFSET = 1e-12


@lru_cache(maxsize=32)
def singular_divisors(problem: Problem) -> dict[Expr, Expr]:
    """Return each divisor whose zero is a pole, with its value where the fields are zero.

    It leaves out a divisor that the numerator cancels, that a `where` drops, that holds a gradient,
    or that vanishes with the fields.
    """
    unknowns = list(map(problem.field_function, problem.fields))
    # A table refuses to be read outside its range, as at a pole or at zero.
    tables = {t: sympy.Dummy() for term in problem.terms for t in term.atoms(Tabulated)}
    found, harmless = set(), set()
    for term in problem.terms:
        term = simplify_divisors(term, problem).xreplace(tables)
        divisors = _divisors_in(term)
        found |= divisors
        harmless |= {divisor for divisor in divisors if _is_guarded(divisor, term, unknowns)}
        for product in term.atoms(sympy.Mul):
            harmless |= _removable_divisors(product, unknowns)
    restored = {dummy: table for table, dummy in tables.items()}
    result = {}
    for divisor in found - harmless:
        functions = divisor.atoms(sympy.Function) - quantities(divisor)
        plain = [u for u in unknowns if not any(function.has(u) for function in functions)]
        constant = divisor.xreplace(dict.fromkeys(plain, ZERO))
        has_constant = constant not in (divisor, ZERO) and not constant.has(sympy.zoo, sympy.nan)
        if has_constant and derivative_order(divisor, set(problem.fields)) == 0:
            result[divisor.xreplace(restored)] = constant.xreplace(restored)
    return {divisor: result[divisor] for divisor in sorted(result, key=sympy.default_sort_key)}


def simplify_divisors(expression: Expr, problem: Problem) -> Expr:
    """Return the expression with each 1/(1 + K/u) written as u/(u + K)."""
    unknowns = set(map(problem.field_function, problem.fields))

    def is_nested(part: Expr) -> bool:
        if not is_reciprocal(part) or part.exp != -1 or not isinstance(part.base, sympy.Add):
            return False
        return any(sympy.denom(term) in unknowns for term in part.base.args)

    def cleared(part: Expr) -> Expr:
        factor = sympy.Mul(*(unknowns & set(map(sympy.denom, part.base.args))))
        return factor / sympy.Add(*(factor * term for term in part.base.args))

    return expression.replace(is_nested, cleared)


def _divisors_in(expression: Expr) -> set[Expr]:
    return {power.base for power in expression.atoms(sympy.Pow) if is_reciprocal(power)}


def _zeros(divisor: Expr, unknowns: list[Expr]) -> list[dict[Expr, Expr]]:
    """Return the substitutions that make a divisor zero, where it is affine in a field."""
    return [{u: root} for u in unknowns for root in break_points(divisor, u)]


def _removable_divisors(product: Expr, unknowns: list[Expr]) -> set[Expr]:
    """Return the divisors in a product whose zero the numerator shares."""
    numerator = sympy.Mul(*(factor for factor in product.args if not is_reciprocal(factor)))
    return {
        factor.base
        for factor in filter(is_reciprocal, product.args)
        if any(numerator.xreplace(zero).is_zero for zero in _zeros(factor.base, unknowns))
    }


def _is_guarded(divisor: Expr, term: Expr, unknowns: list[Expr]) -> bool:
    """Return whether a `where` drops the divisor on at least one side of its zero."""
    for zero in _zeros(divisor, unknowns):
        levels = {test: test.args[0].xreplace(zero) for test in term.atoms(Step)}
        for side in (-_POLE_OFFSET, _POLE_OFFSET):
            tested = {
                test: Step(at + side)
                for test, at in levels.items()
                if at.is_Number and at.is_finite
            }
            if divisor not in _divisors_in(term.xreplace(tested)):
                return True
    return False
