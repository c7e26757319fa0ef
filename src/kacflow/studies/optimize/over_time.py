"""Expressions of numbers that change in time: their values, their errors and their branches.

A *reading* is a result of the model that is one number at each time. In a goal, each reading stands
within a `TimeReduction`, so the whole is one number. A steady problem has one nominal time.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.evaluate import Evaluator, key_of
from kacflow.problem.language.symbolic import Larger

_MAX_BRANCHES = 16


class TimeReduction(sympy.Function):
    """One number, from its first argument's values at every time."""


class AtTime(TimeReduction):
    """The value at the time that the second argument gives."""


class Peak(TimeReduction):
    """The largest value."""


class TimeIntegral(TimeReduction):
    """The integral, by the trapezoidal rule."""


@dataclass(frozen=True, eq=False)
class Series:
    """One case: its readings (times,) at the user's increasing `times`, and its input numbers.

    `errors` has those readings whose error is known.
    """

    times: np.ndarray
    values: Mapping[str, Any]
    errors: Mapping[str, np.ndarray]

    def value(self, expression: Expr) -> float:
        """Return the value of a goal's expression."""
        return float(SeriesEvaluator(self.values, self.times)(expression))

    def at_every_time(self, expression: Expr) -> np.ndarray:
        """Return (times,): an expression of readings that is not yet reduced over time."""
        values = SeriesEvaluator(self.values, self.times)(expression)
        return np.broadcast_to(values, self.times.shape)

    def error(self, expression: Expr) -> float:
        """Return how far the readings' errors can move it, or NaN if one of them is unknown."""
        with np.errstate(all="ignore"):
            return float(self._error(expression))

    def spacing_error(self, expression: Expr) -> float:
        """Return what its peaks and integrals may miss between the times."""
        if not expression.has(Peak, TimeIntegral):
            return 0.0
        named = [float(part.args[1]) for part in expression.atoms(AtTime)]
        kept = np.isin(self.times, [*named, *self.times[[0, -1]]])
        halves = (self[kept | (np.arange(len(kept)) % 2 == parity)] for parity in (0, 1))
        # Both rules are of second order, so doubling the spacing triples their error.
        return max(abs(half.value(expression) - self.value(expression)) for half in halves) / 3

    def __getitem__(self, rows: np.ndarray) -> "Series":
        values, errors = (
            {name: each[rows] if np.ndim(each) else each for name, each in arrays.items()}
            for arrays in (self.values, self.errors)
        )
        return Series(self.times[rows], values, errors)

    def _error(self, expression: Expr) -> Any:
        evaluate = SeriesEvaluator(self.values, self.times)
        if isinstance(expression, sympy.Symbol):
            is_exact = expression.name == "t" or not np.ndim(evaluate(expression))
            return 0.0 if is_exact else self.errors.get(expression.name, np.nan)
        if isinstance(expression, TimeReduction):
            operand = expression.args[0]
            raised = evaluate.reduce(expression, evaluate(operand) + self._error(operand))
            return raised - evaluate(expression)
        total = 0.0
        for leaf in _leaves(expression):
            error, centre = self._error(leaf), evaluate(leaf)
            moved = ({**self.values, key_of(leaf): centre + sign * error} for sign in (1, -1))
            ends = [SeriesEvaluator(each, self.times)(expression) for each in moved]
            total += np.fmax(*(np.abs(end - evaluate(expression)) for end in ends)) + 0 * error
        return total


class SeriesEvaluator(Evaluator):
    """Evaluates expressions of readings (times,) and of numbers, in NumPy or in JAX."""

    def __init__(self, values: Mapping[Any, Any], times: np.ndarray, xp: Any = np) -> None:
        super().__init__({"t": times, **values}, xp)
        self._times = times

    def reduce(self, reduction: Expr, values: Any) -> Any:
        """Apply a `TimeReduction` to these values, in place of its operand's."""
        values = self.xp.broadcast_to(values, self._times.shape)
        if isinstance(reduction, AtTime):
            return values[np.abs(self._times - float(reduction.args[1])).argmin()]
        if isinstance(reduction, Peak):
            return values.max()
        return (np.diff(self._times) * (values[1:] + values[:-1])).sum() / 2

    def _compute(self, expression: Expr) -> Any:
        if isinstance(expression, TimeReduction):
            return self.reduce(expression, self(expression.args[0]))
        return super()._compute(expression)


def _leaves(expression: Expr) -> set[Expr]:
    if isinstance(expression, sympy.Symbol | TimeReduction):
        return {expression}
    return set().union(*map(_leaves, expression.args))


def at_time(expression: Expr, readings: set[str], time: Expr) -> Expr:
    """Take `t`, and each reading that is in no `TimeReduction`, at this time."""
    leaves = _leaves(expression)
    changes = {leaf: leaf for leaf in leaves}  # so that no reduction is entered
    for leaf in (leaf for leaf in leaves if isinstance(leaf, sympy.Symbol)):
        if leaf.name in (*readings, "t"):
            changes[leaf] = AtTime(leaf, time)
    return expression.xreplace(changes)


def branches(expression: Expr) -> list[Expr]:
    """Return smoother expressions, each a number or (times,), whose largest value is this one's.

    A search stalls at the kink of a maximum, and not where several constraints meet.
    """
    if isinstance(expression, Peak | Larger):
        return [branch for argument in expression.args for branch in branches(argument)]
    factor, rest = expression.as_coeff_Mul()
    if factor > 0 and factor != 1:
        return [factor * branch for branch in branches(rest)]
    if not isinstance(expression, sympy.Add):
        return [expression]
    sums, has_peak = [sympy.Integer(0)], False
    for term in expression.args:
        # Two peaks may come at different times, so only one can be written out.
        split = [term] if has_peak and term.has(Peak) else branches(term)
        split = split if len(split) * len(sums) <= _MAX_BRANCHES else [term]
        has_peak |= split != [term] and term.has(Peak)
        sums = [total + branch for total in sums for branch in split]
    return sums
