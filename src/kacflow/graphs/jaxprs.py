"""Which equations of a jaxpr are needed, and which of a scan's need not wait for one another."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
from jax.extend import core

from kacflow.defaults.export import MAX_STACKED_ENTRIES


def open_jaxpr(closed: Any) -> tuple[Any, Any]:
    """Return a jaxpr and its constants, whether or not it is closed over any."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def needed(jaxpr: Any, results: Iterable[Any], known: Collection[Any] = ()) -> list[Any]:
    """Return, in order, the equations that give these results from the `known` variables."""
    wanted, equations = _variables(results).difference(known), []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(equation.outvars):
            equations.append(equation)
            wanted |= _variables(equation.invars).difference(known)
    return equations[::-1]


def for_all_passes(
    body: Any, first: int, count: int, length: int
) -> tuple[list[Any], Callable[..., Any]] | None:
    """Split off what a scan computes from its rows alone, if there is any and it fits in memory.

    The `body` takes `first` constants, then `count` states, and then one of `length` rows.

    Returns:
        The variables of that part which the rest reads; and the function that gives their stacks,
        from the scan's constants and its stacks of rows.
    """
    jaxpr, constants = open_jaxpr(body)
    rows = jaxpr.invars[first + count :]
    of_states, of_rows = set(jaxpr.invars[first : first + count]), set(rows)
    read, early = _variables(jaxpr.outvars), []
    for equation in needed(jaxpr, jaxpr.outvars):
        operands = _variables(equation.invars)
        if operands & of_states:
            of_states.update(equation.outvars)
            read |= operands
        elif operands & of_rows:
            of_rows.update(equation.outvars)
            early.append(equation)
    variables = [each for equation in early for each in equation.outvars if each in read]
    if not variables or length * _largest(early) > MAX_STACKED_ENTRIES:
        return None
    part = jaxpr.replace(
        invars=[*jaxpr.invars[:first], *rows], outvars=variables, eqns=needed(jaxpr, variables)
    )
    function = core.jaxpr_as_fun(core.ClosedJaxpr(part, constants))
    return variables, jax.vmap(function, (None,) * first + (0,) * len(rows))


def _variables(atoms: Iterable[Any]) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, core.Literal)}


def _largest(equations: Iterable[Any]) -> int:
    sizes = [0]
    for equation in equations:
        sizes += [each.aval.size for each in equation.outvars]
        sizes += [_largest(inner.eqns) for inner in core.jaxprs_in_params(equation.params)]
    return max(sizes)
