"""Which equation of a system is for which field, and which fields enforce a constraint."""

from functools import lru_cache
from itertools import permutations

import numpy as np
import sympy
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.problem.hidden import LoweredProblem, hidden_fields
from kacflow.problem.language.expressions import Equation
from kacflow.problem.language.symbolic import TIME, expand_derivatives, quantities
from kacflow.problem.problem import Problem

# The axes along which a field is differentiated in one term. It is empty for the value.
Orders = set[tuple[Expr, ...]]


@lru_cache(maxsize=128)
def derivatives_in(equation: Equation) -> dict[str, Orders]:
    """Return the derivatives that an equation takes of each function, by the function's name."""
    total = sympy.Add(*(term.value for term in equation.terms))
    if any(not isinstance(part.expr, AppliedUndef) for part in total.atoms(Derivative)):
        total = expand_derivatives(total)
    found: dict[str, Orders] = {}
    for part in quantities(total):
        operand, axes = (part.expr, part.variables) if isinstance(part, Derivative) else (part, ())
        if isinstance(operand, AppliedUndef):
            found.setdefault(operand.name, set()).add(tuple(axes))
    return found


def _space_order(orders: Orders) -> int:
    return max((sum(axis != TIME for axis in axes) for axes in orders), default=-1)


def _affinity(orders: Orders) -> float:
    """Rank a field's claim: its rate, its diffusion along each axis, its value, any derivative."""
    in_space = {tuple(axis for axis in axes if axis != TIME) for axes in orders}
    diffused = sum(len(axes) == 2 and axes[0] == axes[1] for axes in in_space)
    evolves = 1000 * ((TIME,) in orders) + 2000 * ((TIME, TIME) in orders)
    bends = sum(len(axes) == 4 for axes in in_space)
    return evolves + 30 * (diffused + bends) + 3 * (() in orders) + bool(orders)


@lru_cache(maxsize=32)
def _by_affinity(problem: Problem) -> tuple[Equation, ...]:
    """Return the equation that suits each field best. Among equal choices, the file decides."""
    from scipy.optimize import linear_sum_assignment

    uses = list(map(derivatives_in, problem.equations))
    scores = np.array([[_affinity(use.get(f, set())) for use in uses] for f in problem.fields])
    _, chosen = linear_sum_assignment(scores + 0.01 * np.eye(len(scores)), maximize=True)
    return tuple(problem.equations[index] for index in chosen)


@lru_cache(maxsize=32)
def matched_equations(problem: Problem) -> tuple[Equation, ...]:
    """Return the equations in the order of their fields.

    A field's prescribed value takes the place of its equation at the boundary. So where the
    conditions on u stand for those on an auxiliary field, the two exchange their equations.
    """
    if isinstance(problem, LoweredProblem):
        return problem.equations
    equations = list(_by_affinity(problem))
    for first, second in auxiliary_fields(problem).items():
        equations[first], equations[second] = equations[second], equations[first]
    return tuple(equations)


@lru_cache(maxsize=32)
def auxiliary_fields(problem: Problem) -> dict[int, int]:
    """Return the index of each auxiliary field, by that of the field whose conditions serve it."""
    if isinstance(problem, LoweredProblem):
        index = problem.fields.index
        hidden = {index(field): index(rate) for field, rate in problem.rates.items()}
        return auxiliary_fields(problem.stated) | hidden
    pairs: dict[int, int] = {}
    for first, second in permutations(range(len(problem.fields)), 2):
        is_taken = {first, second} & {*pairs, *pairs.values()}
        if not is_taken and _is_auxiliary(problem, first, second):
            pairs[first] = second
    return pairs


def _is_auxiliary(problem: Problem, first: int, second: int) -> bool:
    """Return whether the first field's equation defines the second, which lacks a condition.

    That is a velocity in u_t = v, where a wall holds u. It is also a moment or a vorticity in
    laplace(u) = m, where a wall gives both u and its derivative.
    """
    field, other = problem.fields[first], problem.fields[second]
    defining, governing = (derivatives_in(_by_affinity(problem)[i]) for i in (first, second))
    order = max(_space_order(defining.get(each, set())) for each in problem.fields)
    is_rate = order == 0 and (TIME,) in defining.get(field, ())
    diffused = governing.get(field if is_rate else other, set())
    if defining.get(other) != {()} or _space_order(diffused) < 2 or not (is_rate or order == 2):
        return False
    for conditions in problem.boundary.values():
        uses = list(map(derivatives_in, conditions))
        orders = {_space_order(use.get(field, set())) for use in uses}
        if orders >= ({0} if is_rate else {0, 1}) and not any(other in use for use in uses):
            return True
    return False


@lru_cache(maxsize=32)
def evolving_fields(problem: Problem) -> tuple[bool, ...]:
    """Return whether an equation gives each field's time derivative. The others are algebraic."""
    if isinstance(problem, LoweredProblem):
        hidden = (field in problem.rates.values() for field in hidden_fields(problem))
        return (*evolving_fields(problem.stated), *hidden)
    pairs = zip(problem.fields, map(derivatives_in, _by_affinity(problem)), strict=True)
    return tuple(bool({(TIME,), (TIME, TIME)} & use.get(field, set())) for field, use in pairs)


@lru_cache(maxsize=32)
def rate_fields(problem: Problem) -> dict[int, int]:
    """Return the index of each field v that an equation u_t = v defines, by that of u."""
    return {field: rate for field, rate, _ in _rate_definitions(problem)}


def defining_rows(problem: Problem) -> dict[int, int]:
    """Return where each of those equations is among `matched_equations`, by the index of u."""
    return {field: row for field, _, row in _rate_definitions(problem)}


@lru_cache(maxsize=32)
def _rate_definitions(problem: Problem) -> list[tuple[int, int, int]]:
    found: list[tuple[int, int, int]] = []
    functions, evolving = (
        list(map(problem.field_function, problem.fields)),
        evolving_fields(problem),
    )
    for row, equation in enumerate(matched_equations(problem)):
        total = sympy.Add(*(term.value for term in equation.terms))
        for field, rate in permutations(range(len(functions)), 2):
            is_new = row in (field, rate) and not {field, rate} & {i for f in found for i in f}
            if is_new and evolving[rate] and not problem.domain.steady:
                gap = functions[field].diff(TIME) - functions[rate]
                found += [(field, rate, row)] * (total in (gap, -gap))
    return found


@lru_cache(maxsize=32)
def constrained_fields(problem: Problem) -> dict[int, tuple[int, ...]]:
    """Return, by each multiplier's index, those of the fields that its equation constrains.

    A multiplier's equation is of first order in those fields, and has no rate or gradient of the
    multiplier, whose gradient is in their own equations. If it does have the multiplier's value, as
    in a nearly incompressible solid, then theirs are of second order.
    """
    fields, found = problem.fields, {}
    uses = [derivatives_in(equation) for equation in matched_equations(problem)]

    def order(row: int, field: str) -> int:
        return _space_order(uses[row].get(field, set()))

    for index, field in enumerate(fields):
        own = uses[index].get(field, set())
        if own - {()} or any(order(index, other) > 1 for other in fields):
            continue
        held = tuple(
            row
            for row, other in enumerate(fields)
            if order(index, other) == order(row, field) == 1 and (not own or order(row, other) > 1)
        )
        if held:
            found[index] = held
    return found


@lru_cache(maxsize=32)
def is_first_order_wave(problem: Problem) -> bool:
    """Return whether the fields' gradients drive one another, as pressure and velocity do.

    Nothing then diffuses, and every field has its time derivative.
    """
    uses = list(map(derivatives_in, matched_equations(problem)))
    orders = np.array([[_space_order(use.get(f, set())) for f in problem.fields] for use in uses])
    drives = (orders == 1) & ~np.eye(len(orders), dtype=bool)
    return bool(orders.max() == 1 and (drives & drives.T).any() and all(evolving_fields(problem)))


def has_waves(problem: Problem) -> bool:
    """Return whether it is of second order in time, in any of the ways to write that."""
    return not problem.domain.steady and (
        bool(rate_fields(problem)) or is_first_order_wave(problem)
    )
