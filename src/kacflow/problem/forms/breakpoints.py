"""Where an expression of a field is not smooth, or changes quickly."""

from functools import lru_cache

import sympy
from sympy import Expr

from kacflow.defaults import fem as defaults
from kacflow.problem.language.functions import SATURATING_FUNCTIONS
from kacflow.problem.language.symbolic import (
    ONE,
    ZERO,
    Larger,
    Piecewise,
    affine_parts,
    max_branches,
    partial_derivative,
    quantities,
)
from kacflow.problem.tabulated import Tabulated


@lru_cache(maxsize=64)
def break_points(expression: Expr, unknown: Expr) -> list[Expr]:
    """Return the field's values at which an expression may jump, have a kink or peak.

    Only the zeros of functions that are affine in the field are found. The values may depend on
    anything else in the expression, and are not in numerical order.
    """
    found = set()
    for part in sympy.preorder_traversal(expression):
        arguments = _critical_level_sets(part, unknown)
        for argument in set().union(*map(max_branches, arguments)):
            parts = affine_parts(argument, unknown.__eq__)
            if parts and unknown in parts and unknown not in quantities(parts.get(ONE, ZERO)):
                found.add(-parts.get(ONE, ZERO) / parts[unknown])
    return sorted(found, key=sympy.default_sort_key)


def _critical_level_sets(part: Expr, unknown: Expr) -> list[Expr]:
    """Return functions at whose zeros this node of an expression may not be smooth."""
    levels = [part] if isinstance(part, sympy.Add) else []
    if isinstance(part, Larger):
        levels = [part.args[0] - part.args[1]]
    elif isinstance(part, sympy.Function) and part != unknown:
        levels = [part.args[0]]
    if isinstance(part, Tabulated) and unknown in part.args:
        knots = part.lookup.knots[part.args.index(unknown)]
        levels += [unknown - float(k) for k in knots[:: 1 + len(knots) // defaults.MAX_KNOTS]]
    if isinstance(part, SATURATING_FUNCTIONS):
        for branch in max_branches(part.args[0]):
            levels += _transition_level_sets(branch, unknown)
    return levels


def _transition_level_sets(argument: Expr, unknown: Expr) -> list[Expr]:
    """Return functions whose zeros span a smooth peak or step with this argument.

    The argument must be affine or quadratic in the field.
    """
    derivative = partial_derivative(argument, unknown)
    offsets = [sign * offset for sign in (-1, 1) for offset in defaults.PEAK_OFFSETS]
    if (curvature := partial_derivative(derivative, unknown)) == 0:
        return [argument - offset for offset in offsets]
    if unknown in quantities(curvature):
        return []
    return [derivative - offset * (curvature**2) ** 0.25 for offset in offsets]


def transition_breakpoints(expressions: list[Expr], unknown: Expr) -> list[Expr]:
    """Return the field's values that bound the bands in which these expressions switch or peak.

    One value bounds no band, so the list is empty unless there are at least two.
    """
    switching = (p for e in expressions for p in e.atoms(Piecewise, Larger, *SATURATING_FUNCTIONS))
    ends = break_points(sympy.Tuple(*sorted(switching, key=sympy.default_sort_key)), unknown)
    return ends if len(ends) > 1 else []
