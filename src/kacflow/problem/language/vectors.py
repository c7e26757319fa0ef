"""Vectors of any length as SymPy expressions whose size does not grow with that length.

A vector is an ordinary expression that holds in each component. Its *leaves* are symbols such as
`x[0:100]`, which name a quantity and the components that are taken of it. A *contraction*, such as
a sum over the components, makes a scalar of it.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.language.symbolic import ONE, ZERO, Exp, Step, symbol

Indices = tuple[int, ...]
Index = int | Indices
# An index that takes no component. The expression that has it is zero there.
NOWHERE = -1

# The quantities that a leaf may name. Runs store these names.
POSITION = "x"
GRADIENT = "∇"
# The second derivative along components i and j is written as the product ∂[i]·∂[j]. That is sound
# only in expressions that are linear in the second derivatives.
PARTIAL = "∂"
# A matrix is written as its product with this vector.
OPERAND = "·"
_CONSTANT = ""

FIELD = symbol("the field")
RATE = symbol("the field's rate")


class Leaf(NamedTuple):
    """A quantity and the components taken of it. A constant vector has its values as those."""

    quantity: str
    components: Index

    @property
    def is_constant(self) -> bool:
        """Whether it is a vector of numbers."""
        return self.quantity == _CONSTANT


class Contraction(sympy.Function):
    """A scalar from all the components of its first argument."""

    def weight(self) -> Expr:
        """Return the vector of its derivatives by each component of the argument."""
        raise NotImplementedError


class ComponentSum(Contraction):
    """The sum of the components. `total` builds it."""

    def weight(self) -> Expr:
        """Return one."""
        return ONE


class ComponentProduct(Contraction):
    """The product of the components."""

    def weight(self) -> Expr:
        """Return the product of the others, which is undefined where a component is zero."""
        return self / self.args[0]

    def _eval_power(self, exponent: Expr) -> Expr | None:
        """Take a root of each component first, so that a geometric mean does not overflow."""
        is_root = exponent.is_Number and not exponent.is_Integer
        return ComponentProduct(self.args[0] ** exponent) if is_root else None


class ComponentMax(Contraction):
    """The largest component."""

    def weight(self) -> Expr:
        """Return equal shares for the components that are the largest, and zero for the rest."""
        is_largest = 1 - Step(self - self.args[0])
        return is_largest / ComponentSum(is_largest)


class SmoothMax(Contraction):
    """w·log Σ exp(a/w): the largest component of a, smoothed over the scalar width w."""

    def weight(self) -> Expr:
        """Return the softmax."""
        return Exp((self.args[0] - self) / self.args[1])

    def by_width(self) -> Expr:
        """Return its derivative by the width, which is the softmax's entropy."""
        # The difference stays whole, since its terms nearly cancel.
        return ComponentSum(self.weight() * (self - self.args[0])) / self.args[1]


class SmoothRamp(sympy.Function):
    """w·log(1 + exp(a/w)): max(a, 0), smoothed over the width w."""

    def fdiff(self, argindex: int = 1) -> Expr:
        """Return the derivative by a, which is the logistic function, or by w."""
        level, width = self.args
        slope = (1 + sympy.tanh(level / (2 * width))) / 2
        return slope if argindex == 1 else (self - level * slope) / width


def leaf(quantity: str, index: Index | range) -> Expr:
    """Return the symbol for one component of a quantity, or for a vector of them."""
    if isinstance(index, int):
        return symbol(f"{quantity}[{index}]")
    if tuple(index) == tuple(range(index[0], index[-1] + 1)) and index[0] >= 0:
        return symbol(f"{quantity}[{index[0]}:{index[-1] + 1}]")
    return symbol(f"{quantity}[{''.join(f'{i},' for i in index)}]")


def constant(values: Iterable[float]) -> Expr:
    """Return a vector of numbers. If they are all the same, it is that number."""
    numbers = [float(value) for value in values]
    if len(set(numbers)) > 1:
        return symbol(f"{_CONSTANT}[{''.join(f'{number!r},' for number in numbers)}]")
    return {0: ZERO, 1: ONE}.get(numbers[0], sympy.Float(numbers[0]))  # type: ignore[call-overload]


@lru_cache(maxsize=2**12)
def read_leaf(part: Expr) -> Leaf | None:
    """Return what a symbol names, or None if it is no leaf."""
    if not part.is_Symbol or not part.name.endswith("]"):
        return None
    quantity, _, text = part.name[:-1].partition("[")
    if ":" in text:
        return Leaf(quantity, tuple(range(*map(int, text.split(":")))))
    if "," in text:
        read: Callable = float if quantity == _CONSTANT else int
        return Leaf(quantity, tuple(map(read, text.split(",")[:-1])))
    return Leaf(quantity, int(text))


@lru_cache(maxsize=2**14)
def parts_of(expression: Expr) -> tuple[Expr, ...]:
    """Return the outermost symbols and contractions, of which the expression is a function.

    Their order does not depend on Python's hash seed, so neither does any derived formula.
    """
    if expression.is_Symbol or isinstance(expression, Contraction):
        return (expression,)
    parts = set().union(*map(parts_of, expression.args))
    return tuple(sorted(parts, key=sympy.default_sort_key))


@lru_cache(maxsize=2**14)
def quantities_in(expression: Expr) -> frozenset[str]:
    """Return the quantities that its leaves name, inside contractions too."""
    if found := read_leaf(expression):
        return frozenset([found.quantity])
    return frozenset().union(*map(quantities_in, expression.args))


def length_of(expression: Expr) -> int | None:
    """Return the number of components, or None if the expression is the same in all."""
    for found in map(read_leaf, parts_of(expression)):
        if found and isinstance(found.components, tuple):
            return len(found.components)
    return None


def uses_field(expression: Expr) -> bool:
    """Return whether an expression has the field or any of its derivatives."""
    return expression.has(FIELD, RATE) or bool(quantities_in(expression) & {GRADIENT, PARTIAL})


def fill_nowhere(index: np.ndarray) -> np.ndarray:
    """Let each `NOWHERE` repeat the first real entry, so that a masked term is finite."""
    return np.where(index == NOWHERE, index[np.argmax(index != NOWHERE)], index)


def gather(vector: Expr, index: Index) -> Expr:
    """Return one component of a vector, or the vector of several."""

    def take(part: Expr) -> Expr:
        found = read_leaf(part)
        if found is None or isinstance(found.components, int):
            return part
        if found.is_constant:  # any of its own values will do for NOWHERE, and zero may not
            return constant(np.array(found.components)[fill_nowhere(np.atleast_1d(index))])
        taken = np.array([*found.components, NOWHERE])[np.array(index)]
        return leaf(found.quantity, tuple(taken.tolist()) if taken.ndim else int(taken))

    return vector.xreplace({part: take(part) for part in parts_of(vector)})


def scatter(vector: Expr, places: Indices, index: Index) -> Expr:
    """Put a vector's components at distinct `places` among zeros, and take `index` of that."""
    source = {place: row for row, place in enumerate(places) if place != NOWHERE}
    if isinstance(index, int):
        return gather(vector, source[index]) if index in source else ZERO
    rows = tuple(source.get(place, NOWHERE) for place in index)
    return constant(row != NOWHERE for row in rows) * gather(vector, rows)


def stack(components: list[Expr]) -> Expr:
    """Return the vector of these scalars. Those that differ by a number share one term."""
    factors = [component.as_coeff_Mul() for component in components]
    return sympy.Add(
        *(
            common * constant(number if rest == common else 0 for number, rest in factors)
            for common in dict.fromkeys(rest for _, rest in factors)
        )
    )


def total(vector: Expr, length: int) -> Expr:
    """Return the sum of a vector's components, with the scalar factors of each term outside it."""
    if length == 1:
        return gather(vector, 0)
    if length_of(vector) is None:
        return length * vector
    if vector.is_Add:
        return sympy.Add(*(total(term, length) for term in vector.args))
    factors = sympy.Mul.make_args(vector)
    inside = [factor for factor in factors if length_of(factor)]
    outside = sympy.Mul(*(factor for factor in factors if not length_of(factor)))
    for factor in inside:
        # Other sums stay whole, since their terms may nearly cancel.
        if factor.is_Add and (
            factor.has(Contraction) or quantities_in(factor) & {PARTIAL, OPERAND}
        ):
            others = sympy.Mul(*(other for other in inside if other is not factor))
            return outside * sympy.Add(*(total(others * term, length) for term in factor.args))
    leaves = [read_leaf(factor) for factor in inside]
    if constants := [found.components for found in leaves if found and found.is_constant]:
        numbers = np.prod(constants, axis=0)
        pairs = zip(inside, leaves, strict=True)
        rest = sympy.Mul(*(factor for factor, found in pairs if not (found and found.is_constant)))
        if rest == ONE:
            return outside * constant([numbers.sum()])
        if len(rows := np.flatnonzero(numbers)) <= 1:
            return outside * sympy.Add(
                *(constant([numbers[i]]) * gather(rest, int(i)) for i in rows)
            )
        inside = [constant(numbers), rest]
    return outside * ComponentSum(sympy.Mul(*inside))


def contract(kind: type[Contraction], vector: Expr, length: int, *width: Expr) -> Expr:
    """Return any contraction of a vector, which may be the same in every component."""
    if kind is ComponentSum:
        return total(vector, length)
    if length > 1 and length_of(vector):
        return kind(vector, *width)
    first = gather(vector, 0)
    if kind is ComponentProduct:
        return first**length
    return first + sum(width) * sympy.log(length).evalf()


def substitute(expression: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    """Replace each symbol, inside contractions too, by a scalar or a vector of its own length."""

    def visit(part: Expr) -> Expr:
        if not isinstance(part, Contraction):
            return replace(part)
        inner, *width = changed = tuple(substitute(each, replace) for each in part.args)
        length = length_of(part.args[0]) or 1
        return part if changed == part.args else contract(type(part), inner, length, *width)

    return expression.xreplace({part: visit(part) for part in parts_of(expression)})


def degrees_in(expression: Expr, quantity: str) -> set[int] | None:
    """Return the degrees of the terms in a quantity, or None if it is no polynomial in that."""
    if quantity not in quantities_in(expression):
        return {0}
    if expression.is_Symbol:
        return {1}
    if isinstance(expression, ComponentSum):
        return degrees_in(expression.args[0], quantity)
    operands = expression.args
    if expression.is_Pow and expression.exp in (2, 3, 4):
        operands = [expression.base] * int(expression.exp)
    elif not expression.is_Add and not expression.is_Mul:
        return None
    result = set() if expression.is_Add else {0}
    for degrees in (degrees_in(operand, quantity) for operand in operands):
        if degrees is None:
            return None
        result = result | degrees if expression.is_Add else {a + b for a in result for b in degrees}
    return result
