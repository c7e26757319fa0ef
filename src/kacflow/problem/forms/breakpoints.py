"""Where an expression of a field is not smooth, or changes quickly."""

from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.language.functions import SATURATING_FUNCTIONS
from kacflow.problem.language.symbolic import (
    ONE,
    ZERO,
    Larger,
    Piecewise,
    affine_parts,
    partial_derivative,
    quantities,
)
from kacflow.problem.tabulated import Tabulated

_MAX_KNOTS = 64
_PEAK_OFFSETS = np.array([1.0, 2.2, 3.6, 6.0])  # widths of a peak, from its middle


def max_branches(argument: Expr) -> set[Expr]:
    """With each `max` replaced by either side. Theirs include its crossings, and are simpler."""
    larger = sorted(argument.atoms(Larger), key=sympy.default_sort_key)
    if not 0 < len(larger) <= 4:
        return {argument}
    return set().union(*(max_branches(argument.xreplace({larger[0]: s})) for s in larger[0].args))


@lru_cache(maxsize=64)
def break_points(expression: Expr, unknown: Expr) -> list[Expr]:
    """The field's values at which an expression may jump, have a kink or peak."""
    found = set()
    for part in sympy.preorder_traversal(expression):
        arguments = [part] if isinstance(part, sympy.Add) else []
        if isinstance(part, Larger):
            arguments = [part.args[0] - part.args[1]]
        elif isinstance(part, sympy.Function) and part != unknown:
            arguments = [part.args[0]]
        if isinstance(part, Tabulated) and unknown in part.args:
            knots = part.lookup.knots[part.args.index(unknown)]
            arguments += [unknown - float(k) for k in knots[:: 1 + len(knots) // _MAX_KNOTS]]
        if isinstance(part, SATURATING_FUNCTIONS):
            arguments += [
                a
                for side in max_branches(part.args[0])
                for a in _transition_level_sets(side, unknown)
            ]
        for argument in set().union(*map(max_branches, arguments)):
            parts = affine_parts(argument, unknown.__eq__)
            if parts and unknown in parts and unknown not in quantities(parts.get(ONE, ZERO)):
                found.add(-parts.get(ONE, ZERO) / parts[unknown])
    return sorted(found, key=sympy.default_sort_key)


def _transition_level_sets(argument: Expr, unknown: Expr) -> list[Expr]:
    """Functions whose zeros span a smooth peak or step with this argument."""
    slope, sizes = partial_derivative(argument, unknown), [*-_PEAK_OFFSETS, *_PEAK_OFFSETS]
    if (curvature := partial_derivative(slope, unknown)) == 0:
        return [argument - size for size in sizes]
    if unknown in quantities(curvature):
        return []
    return [slope - size * (curvature**2) ** 0.25 for size in sizes]


def transition_breakpoints(expressions: list[Expr], unknown: Expr) -> list[Expr]:
    """The field's values between which what switches or peaks is smooth. None, if under two."""
    switching = (p for e in expressions for p in e.atoms(Piecewise, Larger, *SATURATING_FUNCTIONS))
    ends = break_points(sympy.Tuple(*sorted(switching, key=sympy.default_sort_key)), unknown)
    return ends if len(ends) > 1 else []
