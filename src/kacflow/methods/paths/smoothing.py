"""Smooth versions of expressions that have kinks or jumps."""

from collections.abc import Callable

import sympy
from sympy import Expr

from kacflow.problem.forms.parabolic import ELAPSED
from kacflow.problem.language.symbolic import ONE, Larger, Piecewise, Step, Where
from kacflow.problem.language.vectors import (
    POSITION,
    ComponentMax,
    Contraction,
    SmoothMax,
    SmoothRamp,
    contract,
    length_of,
    quantities_in,
)

_ROUGH = (Piecewise, Where, Larger, ComponentMax, sympy.Abs, sympy.sign, sympy.atan2)


def varies(expression: Expr) -> bool:
    """Return whether an expression depends on position or on time."""
    return POSITION in quantities_in(expression) or expression.has(ELAPSED)


def is_smooth(expression: Expr) -> bool:
    """Return whether an expression has no kink in position, and no jump in position or time.

    Itô's formula needs that of a function, or its residual would lack the terms at those places.
    """
    return not any(
        POSITION in quantities_in(part) if isinstance(part, Larger | Where) else varies(part)
        for part in expression.atoms(*_ROUGH)
    )


def level_of(part: Expr) -> Expr | None:
    """Return what must change for a path to cross this kink or jump, or None if it is neither."""
    if isinstance(part, Larger):
        return part.args[0] - part.args[1]
    return part.args[0] if isinstance(part, Step | ComponentMax | sympy.Abs) else None


def smooth(expression: Expr, width: Callable[[Expr], Expr]) -> Expr:
    """Smooth each kink and jump over the `width` that is given for its `level_of`."""
    if not expression.args or is_smooth(expression):
        return expression
    arguments = [smooth(argument, width) for argument in expression.args]
    if isinstance(expression, Where):
        condition, chosen, otherwise = arguments
        return otherwise + condition * (chosen - otherwise)
    length = length_of(expression.args[0]) or 1
    if (level := level_of(expression)) is None or not varies(level):
        if isinstance(expression, Contraction):
            return contract(type(expression), arguments[0], length, *arguments[1:])
        return expression.func(*arguments)
    first, scale = arguments[0], width(level)
    match expression:
        case Step():
            return (1 + sympy.tanh(first / (2 * scale))) / 2
        case Larger():
            return arguments[1] + SmoothRamp(first - arguments[1], scale)
        case ComponentMax():
            return contract(SmoothMax, first, length, scale)
    return SmoothRamp(2 * first, scale) - first


def can_be_smoothed(expression: Expr) -> bool:
    """Return whether `smooth` removes every kink and jump, as it cannot a table's."""
    return is_smooth(smooth(expression, lambda level: ONE))
