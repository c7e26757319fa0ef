"""Switches that depend on a field, as in a thermostat or at a melting point.

An implicit step may have no solution across such a jump. Each becomes a steep ramp, whose width
falls with the square of the mesh's spacing, so that refining shows its effect.
"""

from functools import lru_cache

import sympy
from sympy import Expr

from kacflow.problem.language.symbolic import ONE, ZERO, Larger, Step, Where, names_in, symbol
from kacflow.problem.problem import Problem


def _is_field_switch(part: Expr, problem: Problem) -> bool:
    return isinstance(part, Step) and bool(names_in(part) & set(problem.fields))


@lru_cache(maxsize=32)
def ramp_widths(problem: Problem) -> dict[Expr, Expr]:
    """Return a symbol for the width of each ramp, by the level set at whose zero it switches."""
    steps = set().union(*(term.atoms(Step) for term in problem.terms))
    levels = sorted(
        (s.args[0] for s in steps if _is_field_switch(s, problem)), key=sympy.default_sort_key
    )
    return {level: symbol(f"ramp {index}") for index, level in enumerate(levels)}


def with_ramps(expression: Expr, problem: Problem) -> Expr:
    """Return the expression with each field's switch step(s) replaced by clip(s/width, 0, 1)."""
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
        ramp, chosen, otherwise = parts
        return Where(ramp, ramp * chosen, ZERO) + Where(1 - ramp, (1 - ramp) * otherwise, ZERO)
    return expression.func(*parts)
