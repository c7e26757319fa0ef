"""Keeping a solve off the far side of a pole, such as that of the uptake u/(K + u).

The equations have a false solution beyond such a pole, and Newton's method jumps to it. So each
divisor is kept on the side on which it starts, and a state that lies beyond it is not accepted.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from sympy import Expr

from kacflow.defaults import fem as defaults
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.divisors import simplify_divisors, singular_divisors
from kacflow.problem.language.symbolic import ZERO, Larger, is_reciprocal, symbol
from kacflow.problem.problem import Problem


class Pole(NamedTuple):
    """A divisor that a field can bring to zero, and the symbols that guard it.

    Attributes:
        divisor: The expression that vanishes at the pole.
        constant: Its value where the fields are zero.
        sign: A symbol for its side: 1 or -1, or 0 if it starts with both signs and is not guarded.
        min_magnitude: A symbol for the smallest magnitude that it may have.
    """

    divisor: Expr
    constant: Expr
    sign: Expr
    min_magnitude: Expr

    @property
    def overshoot(self) -> Expr:
        """Return how far the divisor has gone past its bound, or zero."""
        return Larger(self.min_magnitude - self.sign * self.divisor, ZERO)


@lru_cache(maxsize=32)
def poles(problem: Problem) -> list[Pole]:
    """Return a `Pole` for each of the problem's singular divisors."""
    return [
        Pole(divisor, constant, symbol(f"side {index}"), symbol(f"least {index}"))
        for index, (divisor, constant) in enumerate(singular_divisors(problem).items())
    ]


def with_guarded_poles(expression: Expr, problem: Problem) -> Expr:
    """Return the expression with each singular divisor clipped at its bound."""
    clipped = {pole.divisor: pole.divisor + pole.sign * pole.overshoot for pole in poles(problem)}
    return simplify_divisors(expression, problem).replace(
        lambda part: is_reciprocal(part) and part.base in clipped,
        lambda power: clipped[power.base] ** power.exp,
    )


def pole_guard_values(problem: Problem, start: Evaluator | None) -> dict[str, np.ndarray]:
    """Return the values (N or 1,) of each pole's symbols. With no `start`, nothing is guarded."""
    values: dict[str, np.ndarray] = {}
    for pole in poles(problem):
        sign = min_magnitude = np.zeros(1)
        if start is not None:
            divisor, constant = np.broadcast_arrays(start(pole.divisor), start(pole.constant))
            above, below = (np.nan_to_num(side * divisor).max(axis=0) for side in (1, -1))
            is_positive = below < defaults.POLE_UNDERSHOOT * above
            is_negative = above < defaults.POLE_UNDERSHOOT * below
            sign = 1.0 * is_positive - is_negative
            magnitude = np.fmin(np.abs(divisor), np.abs(constant)).min(axis=0)
            min_magnitude = defaults.MIN_DIVISOR_RATIO * np.abs(sign) * magnitude
        values |= {pole.sign.name: sign, pole.min_magnitude.name: min_magnitude}
    return values
