"""Keeping a solve off the far side of a pole, as that of the uptake u/(K + u).

The equations have a false solution beyond such a pole, and Newton's method jumps to it. So each
divisor is kept on the side on which it starts, and a state that lies beyond it is not accepted.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from sympy import Expr

from kacflow.problem.forms.divisors import simplify_divisors, singular_divisors
from kacflow.problem.language.symbolic import ZERO, Larger, is_reciprocal, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.evaluate import Evaluator

_UNDERSHOOT = 0.4  # of a jump in the initial value: more than its projection overshoots by
_MIN_DIVISOR_RATIO = 1e-6  # of a divisor's size at the start, or where the fields are zero


class Pole(NamedTuple):
    divisor: Expr
    constant: Expr  # the divisor where the fields are zero
    sign: Expr  # a symbol: 1 or -1, or 0 if the divisor starts with both signs
    min_magnitude: Expr  # a symbol: the least size that it may have

    @property
    def overshoot(self) -> Expr:
        return Larger(self.min_magnitude - self.sign * self.divisor, ZERO)


@lru_cache(maxsize=32)
def poles(problem: Problem) -> list[Pole]:
    return [
        Pole(divisor, constant, symbol(f"side {index}"), symbol(f"least {index}"))
        for index, (divisor, constant) in enumerate(singular_divisors(problem).items())
    ]


def with_guarded_poles(expression: Expr, problem: Problem) -> Expr:
    kept = {pole.divisor: pole.divisor + pole.sign * pole.overshoot for pole in poles(problem)}
    return simplify_divisors(expression, problem).replace(
        lambda part: is_reciprocal(part) and part.base in kept,
        lambda power: kept[power.base] ** power.exp,
    )


def pole_guard_values(problem: Problem, start: Evaluator | None) -> dict[str, np.ndarray]:
    """The values (N or 1,) of each pole's symbols. With no starting state, nothing is guarded."""
    values: dict[str, np.ndarray] = {}
    for pole in poles(problem):
        side = least = np.zeros(1)
        if start is not None:
            divisor, constant = np.broadcast_arrays(start(pole.divisor), start(pole.constant))
            above, below = (np.nan_to_num(s * divisor).max(axis=0) for s in (1, -1))
            side = 1.0 * (below < _UNDERSHOOT * above) - (above < _UNDERSHOOT * below)
            least = (
                _MIN_DIVISOR_RATIO
                * np.abs(side)
                * np.fmin(np.abs(divisor), np.abs(constant)).min(axis=0)
            )
        values |= {pole.sign.name: side, pole.min_magnitude.name: least}
    return values
