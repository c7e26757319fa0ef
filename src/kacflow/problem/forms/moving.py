"""The parts of a problem's text that say where its sources, fronts and coefficients lie."""

from functools import lru_cache

import sympy
from sympy import Expr

from kacflow.problem.language.symbolic import Delta, Exp, Piecewise, Where, names_in, quantities
from kacflow.problem.problem import Problem
from kacflow.problem.regions import InRegion
from kacflow.problem.tabulated import Tabulated

_SHAPES = (sympy.Add, Exp, Piecewise, Where, Tabulated, InRegion, sympy.sin, sympy.cos, sympy.tanh)


@lru_cache(maxsize=32)
def known_functions(problem: Problem) -> tuple[Expr, ...]:
    """Return the sums, peaks, switches and tables of position in the terms, innermost first.

    They may depend on time and on the scalar inputs too, as x − speed·t does. The squared
    distance from a point source is one of them.
    """
    axes = set(problem.domain.axes)
    known = {*problem.domain.coordinates, *problem.scalar_inputs}
    distances = (sympy.Add(*(level**2 for level in each.levels)) for each in problem.sources)
    stated = (*distances, *problem.terms, *problem.initial.values())
    parts = (part for term in stated for part in sympy.postorder_traversal(term))
    return tuple(
        part
        for part in dict.fromkeys(parts)
        if isinstance(part, _SHAPES)
        and names_in(part) & axes
        and names_in(part) <= known
        and not (quantities(part) or part.has(Delta))
    )


def moves(function: Expr, problem: Problem) -> bool:
    """Return whether one of the `known_functions` depends on time or on an input."""
    return not names_in(function) <= set(problem.domain.axes)
