"""The jets of a closed form, by Taylor-mode differentiation of its tree.

Symbolic derivatives of high order would grow without bound.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from kacflow.networks.jets import Jet, MultiIndexSet, add_jets
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import Larger, Step, Where, symbol

_ARGUMENT = symbol("z")


def expression_jets(
    expressions: Sequence[Expr],
    points: Mapping[str, np.ndarray],
    coordinates: tuple[str, ...],
    orders: MultiIndexSet,
) -> np.ndarray:
    """Return the derivatives (points, orders, expressions) of closed forms in the coordinates.

    At a jump or a kink they are those of one side.
    """
    expand = _TaylorExpander(points, coordinates, orders)
    result = np.zeros((len(points[coordinates[0]]), len(orders), len(expressions)))
    with np.errstate(all="ignore"):
        for column, expression in enumerate(expressions):
            for row, derivative in enumerate(expand(expression)):
                result[:, row, column] = 0 if derivative is None else derivative
    return result


@lru_cache(maxsize=256)
def _derivatives(function: Expr, degree: int) -> list[Expr]:
    """Return a function of z, and its derivatives up to this degree."""
    return [function.diff(_ARGUMENT, k) for k in range(degree + 1)]


class _TaylorExpander:
    """Computes the jet of each distinct part of an expression once."""

    def __init__(
        self, points: Mapping[str, np.ndarray], coordinates: tuple[str, ...], orders: MultiIndexSet
    ) -> None:
        self.orders = orders
        self.cache: dict[Expr, Jet] = {
            symbol(name): [
                points[name],
                *(1.0 if index[axis] == sum(index) == 1 else None for index in orders.indices[1:]),
            ]
            for axis, name in enumerate(coordinates)
        }

    def __call__(self, expression: Expr) -> Jet:
        if expression not in self.cache:
            self.cache[expression] = self._expand(expression)
        return self.cache[expression]

    def _constant(self, value: Any) -> Jet:
        return [value, *[None] * (len(self.orders) - 1)]

    def _compose(self, function: Expr, inner: Jet) -> Jet:
        """Return the jet of function(inner), for a function of z."""
        evaluate = Evaluator({_ARGUMENT.name: inner[0]})
        outer = list(map(evaluate, _derivatives(function, self.orders.degree)))
        return self.orders.compose(outer, inner)

    def _where(self, condition: Any, first: Jet, second: Jet) -> Jet:
        pairs = zip(first, second, strict=True)
        return [np.where(condition, 0 if a is None else a, 0 if b is None else b) for a, b in pairs]

    def _atan2(self, y: Jet, x: Jet) -> Jet:
        """Return the angle at each point, plus the small angle from there, which has no cut."""
        product = self.orders.product
        across = add_jets(product(self._constant(x[0]), y), product(self._constant(-y[0]), x))
        along = add_jets(product(self._constant(x[0]), x), product(self._constant(y[0]), y))
        tangent = product(across, self._compose(1 / _ARGUMENT, along))
        return [np.arctan2(y[0], x[0]), *self._compose(sympy.atan(_ARGUMENT), tangent)[1:]]

    def _expand(self, expression: Expr) -> Jet:
        if expression.is_number:
            return self._constant(np.float64(expression))
        parts, product = list(map(self, expression.args)), self.orders.product
        match expression:
            case sympy.Add():
                return add_jets(*parts)
            case sympy.Mul():
                return reduce(product, parts)
            case sympy.Pow() if expression.exp.is_number:
                return self._compose(_ARGUMENT**expression.exp, parts[0])
            case sympy.Pow():
                exponent = product(parts[1], self(sympy.log(expression.base)))
                return self._compose(sympy.exp(_ARGUMENT), exponent)
            case Step():
                return self._constant(1.0 * (parts[0][0] > 0))
            case Where():
                return self._where(parts[0][0] != 0, *parts[1:])
            case Larger():
                return self._where(parts[0][0] > parts[1][0], *parts)
            case sympy.Abs():
                return product(self._constant(np.sign(parts[0][0])), parts[0])
            case sympy.atan2():
                return self._atan2(*parts)
        return self._compose(expression.func(_ARGUMENT), parts[0])
