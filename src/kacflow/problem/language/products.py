"""Writing an expression as a sum of weights times fixed functions of position.

Whatever is linear in those functions, such as an integral, is then taken once for every input.
"""

from collections.abc import Collection
from itertools import product

import sympy
from sympy import Expr

from kacflow.defaults import fem as defaults
from kacflow.problem.language.symbolic import ONE, ZERO, Reduction, Where, names_in

# A sum of products weight·unknown·factor, as the factor by (weight, unknown). The unknown is a
# quantity that the sum is linear in, or 1. The factor depends on position alone.
Products = dict[tuple[Expr, Expr], Expr]


class ProductSplitter:
    """Writes expressions as `Products`, which are linear in the `unknowns`.

    A factor depends only on the names in `position`, and a weight on those in `uniform`.
    """

    def __init__(
        self, position: set[str], uniform: set[str], unknowns: Collection[Expr] = ()
    ) -> None:
        self.position, self.uniform, self.unknowns = position, uniform, unknowns

    def __call__(self, expression: Expr) -> Products | None:
        """Return the products, or None if the expression is no such sum."""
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
            return self._by_cases(expression) or self._power(expression)
        parts = [split for part in expression.args if (split := self(part)) is not None]
        if len(parts) < len(expression.args):
            return None
        if isinstance(expression, sympy.Add):
            return sum_products(parts)
        return _product(parts)

    def _power(self, expression: Expr) -> Products | None:
        """Multiply out a small whole power, such as (x - a)^2."""
        if not isinstance(expression, sympy.Pow) or expression.exp not in (2, 3, 4):
            return None
        base = self(expression.base)
        return None if base is None else _product([base] * int(expression.exp))

    def _where(self, condition: Expr, chosen: Expr, otherwise: Expr) -> Products | None:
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
        return sum_products([on, off])

    def _by_cases(self, expression: Expr) -> Products | None:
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


def sum_products(parts: list[Products]) -> Products:
    """Return the sum, less any product whose factor is zero."""
    keys = dict.fromkeys(key for part in parts for key in part)
    totals = {key: sympy.Add(*(part.get(key, ZERO) for part in parts)) for key in keys}
    return {key: factor for key, factor in totals.items() if factor != 0}


def _product(parts: list[Products]) -> Products | None:
    result: Products | None = parts[0]
    for part in parts[1:]:
        result = _multiply(result, part)
    return result


def _multiply(left: Products | None, right: Products) -> Products | None:
    """Return the product, or None if it is not linear in the unknowns or has too many terms."""
    if left is None or len(left) * len(right) > defaults.MAX_AFFINE_TERMS:
        return None
    pairs = list(product(left, right))
    if any(ONE not in (u, v) for (_, u), (_, v) in pairs):
        return None
    return sum_products([{(a * b, u * v): left[a, u] * right[b, v]} for (a, u), (b, v) in pairs])
