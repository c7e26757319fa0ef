"""Which problems answer any history, of any length, with the same small system."""

from functools import lru_cache

import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from kacflow.defaults.histories import MAX_NETWORK_KNOTS
from kacflow.inputs.history import knot_times
from kacflow.problem.language.symbolic import TIME, uses_time
from kacflow.problem.problem import Problem
from kacflow.problem.tabulated import Tabulated
from kacflow.solvers.fem.terms import has_constant_jacobian


def is_superposable(problem: Problem) -> bool:
    """Return whether it has histories, and is linear in its fields with steady coefficients."""
    return bool(problem.time_inputs) and has_constant_jacobian(problem)


def needs_own_knots(problem: Problem) -> bool:
    """Return whether its histories are too rough for a network."""
    return bool(problem.time_inputs) and len(knot_times(problem)) > MAX_NETWORK_KNOTS


@lru_cache(maxsize=32)
def formulas_of_time(problem: Problem) -> tuple[Expr, ...]:
    """Return the terms that depend on time other than through a history or a field."""
    terms = (
        term.xreplace({part: sympy.Dummy() for part in term.atoms(sympy.Derivative, AppliedUndef)})
        for term in problem.terms
    )
    return tuple(filter(uses_time, terms))


def continues_past_span(problem: Problem) -> bool:
    """Return whether it is superposable, and its formulas of time change no faster after the span.

    That is so if every function's argument is linear in time. A table ends with its rows.
    """
    calls = (call for term in formulas_of_time(problem) for call in term.atoms(sympy.Function))
    powers = (power for term in formulas_of_time(problem) for power in term.atoms(sympy.Pow))
    if any(uses_time(power) and not power.exp.is_positive for power in powers):
        return False
    return is_superposable(problem) and all(map(_keeps_its_pace, filter(uses_time, calls)))


def _keeps_its_pace(call: Expr) -> bool:
    inner = {part: sympy.Dummy() for each in call.args for part in each.atoms(sympy.Function)}
    arguments = [each.xreplace(inner) for each in call.args]
    return not isinstance(call, Tabulated) and not any(
        uses_time(each) and uses_time(each.diff(TIME)) for each in arguments
    )
