"""Divisors that a field can bring to zero, as in the uptake u/(K + u).

The equations have a false solution beyond such a pole, and Newton's method jumps to it. So each
divisor is kept on the side on which it starts, and a state that lies beyond it is not accepted.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.breaks import break_points
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import ZERO, Larger, order, quantities, symbol
from kacflow.space.evaluate import Evaluator, is_reciprocal

_NEAREST = 1e-6  # of a divisor's size at the start, or where the fields are zero


class Pole(NamedTuple):
    divisor: Expr
    constant: Expr  # the divisor where the fields are zero
    side: Expr  # a symbol: 1 or -1, or 0 if the divisor starts with both signs
    least: Expr  # a symbol: the least size that it may have

    @property
    def overshoot(self) -> Expr:
        return Larger(self.least - self.side * self.divisor, ZERO)


@lru_cache(maxsize=32)
def poles(problem: Problem) -> list[Pole]:
    unknowns = list(map(problem.unknown, problem.fields))
    found, cancelled = set(), set()
    for term in problem.terms:
        found |= {power.base for power in term.atoms(sympy.Pow) if is_reciprocal(power)}
        cancelled |= {d for product in term.atoms(sympy.Mul) for d in _cancelled(product, unknowns)}
    result: list[Pole] = []
    for divisor in sorted(found - cancelled, key=sympy.default_sort_key):
        constant = divisor.xreplace(dict.fromkeys(unknowns, ZERO))
        is_polynomial = divisor.atoms(sympy.Function) <= quantities(divisor)
        has_constant = constant not in (divisor, ZERO) and not constant.has(sympy.zoo, sympy.nan)
        if is_polynomial and has_constant and order(divisor, set(problem.fields)) == 0:
            names = f"side {len(result)}", f"least {len(result)}"
            result.append(Pole(divisor, constant, *map(symbol, names)))
    return result


def _cancelled(product: Expr, unknowns: list[Expr]) -> set[Expr]:
    """The divisors whose zero the numerator shares."""
    above = sympy.Mul(*(factor for factor in product.args if not is_reciprocal(factor)))
    return {
        factor.base
        for factor in filter(is_reciprocal, product.args)
        for unknown in unknowns
        for root in break_points(factor.base, unknown)
        if above.xreplace({unknown: root}).is_zero
    }


def with_guarded_poles(expression: Expr, problem: Problem) -> Expr:
    kept = {pole.divisor: pole.divisor + pole.side * pole.overshoot for pole in poles(problem)}
    return expression.replace(
        lambda part: is_reciprocal(part) and part.base in kept,
        lambda power: kept[power.base] ** power.exp,
    )


def starting_sides(problem: Problem, start: Evaluator | None) -> dict[str, np.ndarray]:
    """The values (N or 1,) of each pole's symbols. With no starting state, nothing is guarded."""
    values: dict[str, np.ndarray] = {}
    for pole in poles(problem):
        side = least = np.zeros(1)
        if start is not None:
            divisor, constant = np.broadcast_arrays(start(pole.divisor), start(pole.constant))
            side = np.trunc(np.sign(np.nan_to_num(divisor)).mean(axis=0))
            least = _NEAREST * np.abs(side) * np.fmin(np.abs(divisor), np.abs(constant)).min(axis=0)
        values |= {pole.side.name: side, pole.least.name: least}
    return values
