"""The part of the weak form that is a weighted sum of fixed matrices and load vectors.

A *weight* depends only on the scalar inputs, on time and on inputs that are functions of it. Where
one multiplies a fixed function of position, as with materials by region, the integral is taken
once. The residual is then Σ w·K u + Σ w·M u_t + Σ w·f, plus the integrals of a remainder.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import product

import sympy
from sympy import Expr

from kacflow.defaults import fem as defaults
from kacflow.problem.forms.weak import Integrand
from kacflow.problem.language.symbolic import (
    ONE,
    ZERO,
    Reduction,
    Where,
    function,
    names_in,
    normal,
)
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.terms import JacobianTerm, derivatives, integrands, rate_name

# A sum of products weight·unknown·factor, as the factor by (weight, unknown). The unknown is a
# field's value, a component of its gradient, its rate, or 1. The factor depends on position alone.
_Products = dict[tuple[Expr, Expr], Expr]


@dataclass(frozen=True, eq=False)
class AffineForm:
    """A problem's integrands, split. But for the remainder, each value depends on position only.

    Attributes:
        stiffness: The terms of each K, by its weight.
        mass: The terms of each M, by its weight.
        load: The terms of each f, by its weight.
        remainder: The integrands that do not split.
        remainder_terms: Their derivatives.
    """

    stiffness: dict[Expr, list[JacobianTerm]]
    mass: dict[Expr, list[JacobianTerm]]
    load: dict[Expr, list[Integrand]]
    remainder: tuple[Integrand, ...]
    remainder_terms: tuple[JacobianTerm, ...]


@lru_cache(maxsize=32)
def affine_form(problem: Problem) -> AffineForm:
    """Split each summand of the regularised weak form that can be split."""
    splitter, remainder = _Splitter(problem), []
    stiffness, mass, load = defaultdict(list), defaultdict(list), defaultdict(list)
    for integrand in integrands(problem):
        splits = {part: splitter(part) for part in sympy.Add.make_args(integrand.value)}
        if others := [part for part, split in splits.items() if split is None]:
            remainder.append(replace(integrand, value=sympy.Add(*others)))
        for (weight, unknown), factor in _sum([s for s in splits.values() if s]).items():
            if unknown == ONE:
                load[weight].append(replace(integrand, value=factor))
            else:
                term = JacobianTerm(integrand, *splitter.unknowns[unknown], factor)
                (mass if term.wrt_rate else stiffness)[weight].append(term)
    terms = derivatives(remainder, problem)
    return AffineForm(dict(stiffness), dict(mass), dict(load), tuple(remainder), terms)


def separate(expression: Expr, problem: Problem) -> dict[Expr, Expr] | None:
    """Write an expression with no fields as Σ weight·factor. Return the factors by their weights.

    Each factor depends on position alone. Return None if there is no such sum.
    """
    products = _Splitter(problem)(expression)
    if products is None or any(unknown != ONE for _, unknown in products):
        return None
    return {weight: factor for (weight, _), factor in products.items()}


class _Splitter:
    """Writes an expression as `_Products`, or gives None."""

    def __init__(self, problem: Problem) -> None:
        axes = problem.domain.axes
        self.position = {*axes, *(normal(axis).name for axis in axes)}
        self.uniform = {"t", *problem.scalar_inputs, *problem.time_inputs}
        self.unknowns: dict[Expr, tuple[int, int, bool]] = {}
        for index, field in enumerate(problem.fields):
            trials = enumerate((problem.field_function(field), *problem.gradient(field)))
            self.unknowns |= {unknown: (index, trial, False) for trial, unknown in trials}
            self.unknowns[function(rate_name(field), axes)] = index, 0, True

    def __call__(self, expression: Expr) -> _Products | None:
        if expression in self.unknowns:
            return {(ONE, expression): ONE}
        if expression.has(Reduction, sympy.zoo, sympy.nan):
            return None
        if names_in(expression) <= self.position:
            return {(ONE, ONE): expression}
        if names_in(expression) <= self.uniform:
            number, weight = expression.as_coeff_Mul()
            return {(weight, ONE): number}
        if isinstance(expression, Where):
            return self._where(*expression.args)
        if not isinstance(expression, sympy.Add | sympy.Mul):
            return self._by_cases(expression)
        parts = [split for part in expression.args if (split := self(part)) is not None]
        if len(parts) < len(expression.args):
            return None
        if isinstance(expression, sympy.Add):
            return _sum(parts)
        return reduce(_multiply, parts[1:], parts[0])

    def _where(self, condition: Expr, chosen: Expr, otherwise: Expr) -> _Products | None:
        first, second = self(chosen), self(otherwise)
        if first is None or second is None:
            return None
        if names_in(condition) <= self.position:
            return {
                key: Where(condition, first.get(key, ZERO), second.get(key, ZERO))
                for key in first | second
            }
        if not names_in(condition) <= self.uniform:
            return None
        on = {(Where(condition, w, ZERO), u): factor for (w, u), factor in first.items()}
        off = {(Where(condition, ZERO, w), u): factor for (w, u), factor in second.items()}
        return _sum([on, off])

    def _by_cases(self, expression: Expr) -> _Products | None:
        """Split a function of values by region, such as 1/k, by taking it in each region."""
        if not names_in(expression) <= self.position | self.uniform:
            return None
        choices = [
            part
            for part in sympy.preorder_traversal(expression)
            if isinstance(part, Where) and names_in(part.args[0]) <= self.position
        ]
        if not 0 < len({choice.args[0] for choice in choices}) <= defaults.MAX_AFFINE_CASES:
            return None
        condition = choices[0].args[0]

        def branch(index: int) -> Expr:
            return expression.replace(
                lambda part: isinstance(part, Where) and part.args[0] == condition,
                lambda part: part.args[index],
            )

        return self._where(condition, branch(1), branch(2))


def _sum(parts: list[_Products]) -> _Products:
    keys = dict.fromkeys(key for part in parts for key in part)
    totals = {key: sympy.Add(*(part.get(key, ZERO) for part in parts)) for key in keys}
    return {key: factor for key, factor in totals.items() if factor != 0}


def _multiply(left: _Products | None, right: _Products) -> _Products | None:
    """Return the product, or None if it is not linear in the unknowns or has too many terms."""
    if left is None or len(left) * len(right) > defaults.MAX_AFFINE_TERMS:
        return None
    pairs = list(product(left, right))
    if any(ONE not in (u, v) for (_, u), (_, v) in pairs):
        return None
    return _sum([{(a * b, u * v): left[a, u] * right[b, v]} for (a, u), (b, v) in pairs])
