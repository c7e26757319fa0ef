"""Switches that a field throws, as in a thermostat or at a melting point.

An implicit step may have no solution across such a jump. Each becomes a steep ramp, whose width
falls with the square of the mesh's spacing, so that refining shows its effect.
"""

from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.functions import SATURATING
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import (
    ONE,
    ZERO,
    Larger,
    Step,
    Where,
    affine_parts,
    names_in,
    partial,
    quantities,
    symbol,
)
from kacflow.problem.tabulated import Tabulated

_MOST_KNOTS = 64
_ACROSS = np.array([1.0, 2.2, 3.6, 6.0])  # widths of a peak, from its middle


@lru_cache(maxsize=32)
def break_points(expression: Expr, unknown: Expr) -> list[Expr]:
    """The field's values at which an expression may jump, have a kink or peak."""
    found = set()
    for part in sympy.preorder_traversal(expression):
        arguments = [part] if isinstance(part, sympy.Add) else []
        if isinstance(part, sympy.Function) and part != unknown:
            arguments = [*part.args[:1], part.args[0] - part.args[-1]]
        if isinstance(part, Tabulated) and unknown in part.args:
            knots = part.lookup.starts[part.args.index(unknown)]
            arguments += [unknown - float(k) for k in knots[:: 1 + len(knots) // _MOST_KNOTS]]
        if isinstance(part, SATURATING):  # across a smooth peak or step
            slope, sizes = partial(part.args[0], unknown), [*-_ACROSS, *_ACROSS]
            if (curvature := partial(slope, unknown)) == 0:
                arguments += [part.args[0] - size for size in sizes]
            elif unknown not in quantities(curvature):
                arguments += [slope - size * (curvature**2) ** 0.25 for size in sizes]
        for argument in arguments:
            parts = affine_parts(argument, unknown.__eq__)
            if parts and unknown in parts and unknown not in quantities(parts.get(ONE, ZERO)):
                found.add(-parts.get(ONE, ZERO) / parts[unknown])
    return sorted(found, key=sympy.default_sort_key)


def _is_thrown(part: Expr, problem: Problem) -> bool:
    return isinstance(part, Step) and bool(names_in(part) & set(problem.fields))


@lru_cache(maxsize=32)
def ramp_widths(problem: Problem) -> dict[Expr, Expr]:
    """For each level that a field moves, the symbol for the width of its ramp."""
    steps = set().union(*(term.atoms(Step) for term in problem.terms))
    levels = sorted(
        (s.args[0] for s in steps if _is_thrown(s, problem)), key=sympy.default_sort_key
    )
    return {level: symbol(f"ramp {index}") for index, level in enumerate(levels)}


def with_ramps(expression: Expr, problem: Problem) -> Expr:
    widths = ramp_widths(problem)
    if not widths or expression.is_Atom:
        return expression
    if isinstance(expression, Step) and (level := expression.args[0]) in widths:
        return -Larger(-Larger(level / widths[level], ZERO), -ONE)
    parts = [with_ramps(part, problem) for part in expression.args]
    if parts == list(expression.args):
        return expression
    if isinstance(expression, Where) and parts[0] != expression.args[0]:
        # A branch may not be finite where it is dropped.
        share, chosen, otherwise = parts
        return Where(share, share * chosen, ZERO) + Where(1 - share, (1 - share) * otherwise, ZERO)
    return expression.func(*parts)
