"""Derivatives and matrices of the expressions in `vectors`.

A matrix is its product with the operand vector, so that a diagonal, banded or low-rank one is as
short as its formula. The derivative of a vector is such a matrix, and the rest follow from it.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.language.symbolic import ONE, ZERO
from kacflow.problem.language.vectors import (
    FIELD,
    GRADIENT,
    NOWHERE,
    OPERAND,
    PARTIAL,
    POSITION,
    Contraction,
    Index,
    SmoothMax,
    constant,
    gather,
    leaf,
    length_of,
    parts_of,
    quantities_in,
    read_leaf,
    scatter,
    substitute,
    total,
)


@lru_cache(maxsize=2**12)
def _derivative_by(expression: Expr, part: Expr) -> Expr:
    """Return the derivative by one of an expression's parts, with every other fixed."""
    stand_ins = {each: sympy.Dummy(real=True) for each in parts_of(expression)}
    derivative = expression.xreplace(stand_ins).diff(stand_ins[part])
    return derivative.xreplace({stand_in: each for each, stand_in in stand_ins.items()})


def differential(expression: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Return the first-order change in an expression, given the `change` in each symbol."""
    terms = []
    for part in parts_of(expression):
        if isinstance(part, Contraction):
            inner = part.args[0]
            moved = total(part.weight() * differential(inner, change), length_of(inner) or 1)
            if isinstance(part, SmoothMax):
                moved += part.by_width() * differential(part.args[1], change)
        else:
            moved = change(part)
        if moved != ZERO:
            terms.append(_derivative_by(expression, part) * moved)
    return sympy.Add(*terms)


def derivative_by(expression: Expr, variable: Expr) -> Expr:
    """Return the derivative by a scalar symbol, inside contractions too."""
    return differential(expression, lambda part: ONE if part == variable else ZERO)


def jacobian_by(expression: Expr, quantity: str) -> Expr:
    """Return the matrix of derivatives by one quantity's components, with all else fixed."""

    def change(part: Expr) -> Expr:
        found = read_leaf(part)
        return leaf(OPERAND, found.components) if found and found.quantity == quantity else ZERO

    return differential(expression, change)


def jacobian(expression: Expr, dimensions: int) -> Expr:
    """Return the matrix of derivatives in space. There may be no second derivative in it yet."""
    every = range(dimensions)

    def along_operand(quantity: str) -> Expr:
        return total(leaf(quantity, every) * leaf(OPERAND, every), dimensions)

    def change(part: Expr) -> Expr:
        found = read_leaf(part)
        if found and found.quantity == GRADIENT:
            return leaf(PARTIAL, found.components) * along_operand(PARTIAL)
        return along_operand(GRADIENT) if part == FIELD else ZERO

    return jacobian_by(expression, POSITION) + differential(expression, change)


def entries(matrix: Expr, columns: Index) -> Expr:
    """Return the vector that has, for each row of a matrix, its entry in that one of `columns`.

    With every column in turn that is the diagonal. A single row stands for all, so its entries
    become a vector.
    """
    terms = []
    for part in parts_of(matrix):
        if OPERAND not in quantities_in(part):
            continue
        if found := read_leaf(part):
            index = np.array(found.components)
            picked = constant(np.ravel((index == columns) & (index != NOWHERE)))
        else:  # a sum, in which the operand is one factor
            inner = part.args[0]
            (operand,) = (p for p in parts_of(inner) if OPERAND in quantities_in(p))
            places = read_leaf(operand)
            assert places is not None and isinstance(places.components, tuple)
            picked = scatter(_derivative_by(inner, operand), places.components, columns)
        terms.append(_derivative_by(matrix, part) * picked)
    return sympy.Add(*terms)


def apply(matrix: Expr, vector: Expr, quantity: str = OPERAND) -> Expr:
    """Put a vector in the place of a quantity. For the operand, that multiplies by the matrix."""

    def replace(part: Expr) -> Expr:
        found = read_leaf(part)
        return gather(vector, found.components) if found and found.quantity == quantity else part

    return substitute(matrix, replace)


def transpose(matrix: Expr, rows: int, columns: int) -> Expr:
    """Return the transpose of a matrix of this shape."""
    left = leaf("left", range(rows))
    product = entries(total(left * matrix, rows), tuple(range(columns)))
    return apply(product, leaf(OPERAND, range(rows)), "left")


def trace(matrix: Expr, size: int) -> Expr:
    """Return the sum of a square matrix's diagonal."""
    return total(entries(matrix, tuple(range(size))), size)


def gradient(scalar: Expr, dimensions: int) -> Expr:
    """Return the vector of a scalar's derivatives in space."""
    return entries(jacobian(scalar, dimensions), tuple(range(dimensions)))


def matrix_of(quadratic: Expr, dimensions: int) -> Expr:
    """Return the symmetric matrix A for which a sum of second derivatives is tr(A·∇∇u)."""
    half = entries(jacobian_by(quadratic, PARTIAL), tuple(range(dimensions))) / 2
    return apply(half, leaf(OPERAND, range(dimensions)), PARTIAL)


def split_second_order(expression: Expr) -> tuple[Expr, Expr]:
    """Return the terms that have a second derivative, and the rest."""
    rest = apply(expression, ZERO, PARTIAL)

    def doubled(part: Expr) -> Expr:
        return part if PARTIAL in quantities_in(part) else ZERO

    # The first are of degree two, so Euler's theorem on homogeneous functions picks them out.
    return differential(expression, doubled) / 2, rest
