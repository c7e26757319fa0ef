"""Lowering a problem to first order in time and second order in space, by hidden fields.

A field u with u_tt gets a field for its rate, which is named `u_t` as under `[initial]`. One with a
fourth derivative gets a field for its Laplacian, as a beam has its bending moment.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import sympy
from sympy import Derivative, Expr

from kacflow.errors import InputError
from kacflow.problem.forms.matching import matched_equations
from kacflow.problem.forms.moments import Moment, has_fourth_derivative
from kacflow.problem.forms.semilinear import explicit_rhs
from kacflow.problem.hidden import LoweredProblem
from kacflow.problem.initial import time_order
from kacflow.problem.language.expressions import Equation, Term
from kacflow.problem.language.symbolic import TIME, ZERO, jumps_along, partial_derivative, symbol
from kacflow.problem.language.syntax import Source
from kacflow.problem.problem import Problem

# A problem's discretisation goes by its identity, so it has one lowered form at a time.
_LOWERED: WeakValueDictionary[int, LoweredProblem] = WeakValueDictionary()


def lowered(problem: Problem) -> Problem:
    """Return the problem as the solvers take it. That is itself, if it needs no hidden field."""
    if isinstance(problem, LoweredProblem) or problem.domain.is_hypercube:
        return problem
    # An input with a field's name is its initial value, and a final u_t has the other sign.
    sign = "-" if problem.is_backward else ""
    rates = {f: f"{sign}{f}_t" for f in problem.fields if time_order(f, problem.equations) == 2}
    bent = [field for field in problem.fields if has_fourth_derivative(field, problem)]
    if not (rates or bent) or _suits_fourier_modes(problem):
        return problem
    if (known := _LOWERED.get(id(problem))) is None:
        known = _LOWERED[id(problem)] = _lower(problem, rates, bent)
    return known


def _suits_fourier_modes(problem: Problem) -> bool:
    try:
        explicit_rhs(problem)
    except InputError:
        return False
    return True


def _lower(problem: Problem, rates: dict[str, str], bent: list[str]) -> LoweredProblem:
    of = problem.field_function
    functions = {of(field): of(rate) for field, rate in rates.items()}
    moments = [Moment(problem, field) for field in bent]
    equations = [
        _with_speed_as_inertia(each, field, problem) if field in rates.keys() - bent else each
        for field, each in zip(problem.fields, matched_equations(problem), strict=True)
    ]
    boundary, outputs = problem.boundary, problem.outputs
    for moment in moments:
        equations = list(map(moment.in_equation, equations))
        boundary = {name: moment.in_conditions(name, each) for name, each in boundary.items()}
        outputs = {name: moment.in_output(value) for name, value in outputs.items()}
    with_rates = partial(_with_rates, rates=functions)
    equations = [_mapped(each, with_rates) for each in equations]
    boundary = {
        n: tuple(_mapped(each, with_rates) for each in piece) for n, piece in boundary.items()
    }
    outputs = {name: with_rates(value) for name, value in outputs.items()}
    equations += [_definition(rate, field.diff(TIME), rate) for field, rate in functions.items()]
    equations += [_definition(m.function, m.laplacian, m.function / m.stiffness) for m in moments]
    fields = (*problem.fields, *rates.values(), *(moment.function.name for moment in moments))
    conditions = {
        (rates[field], 0) if order else (field, 0): value
        for (field, order), value in problem.initial_conditions.items()
    }
    for moment in moments:
        if time_order(moment.function.name, tuple(equations)):  # as damping in a beam makes it
            conditions[moment.function.name, 0] = moment.initial_value
    return LoweredProblem(
        problem,
        rates,
        {moment.field: moment.function.name for moment in moments},
        fields=fields,
        equations=tuple(equations),
        boundary=boundary,
        outputs=outputs,
        initial_conditions=conditions,
        initial={field: conditions.get((field, 0), ZERO) for field in fields},
    )


def _definition(hidden: Expr, left: Expr, right: Expr) -> Equation:
    source = Source(hidden.name, f"the definition of {hidden.name}")
    return Equation(source, (Term(hidden.name, left), Term(hidden.name, -right)))


def _with_speed_as_inertia(equation: Equation, field: str, problem: Problem) -> Equation:
    """Divide u_tt = c^2*u_xx by a factor that jumps. So written, the slope is continuous."""
    curvature = problem.field_function(field).diff(symbol(problem.domain.axes[0]), 2)
    weight = partial_derivative(sympy.Add(*(term.value for term in equation.terms)), curvature)
    jumps = any(jumps_along(weight, symbol(axis)) for axis in problem.domain.axes)
    return _mapped(equation, lambda value: value / weight) if jumps else equation


def _mapped(equation: Equation, change: Callable[[Expr], Expr]) -> Equation:
    terms = (Term(t.text, change(t.value), t.held and change(t.held)) for t in equation.terms)
    return replace(equation, terms=tuple(terms))


def _with_rates(value: Expr, rates: dict[Expr, Expr]) -> Expr:
    """Write each time derivative of these fields, of any order, through their `rates`."""
    changes = {}
    for part in value.atoms(Derivative):
        if part.expr in rates and TIME in part.variables:
            axes = list(part.variables)
            axes.remove(TIME)
            changes[part] = sympy.diff(rates[part.expr], *axes) if axes else rates[part.expr]
    return value.xreplace(changes)
