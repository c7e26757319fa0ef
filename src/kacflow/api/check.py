"""What was understood of a problem, and what can solve it."""

import time
from collections.abc import Callable
from typing import Any

import sympy

from kacflow.api.arguments import ProblemLike, as_problem
from kacflow.api.setup import Setup
from kacflow.api.simulate import SOLVER_CHECKS
from kacflow.errors import InputError
from kacflow.methods import METHODS
from kacflow.problem.conditions import Condition, Held, conditions
from kacflow.problem.flux import flux_forms
from kacflow.problem.forms import semilinear_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import names_in, partial, show, symbol
from kacflow.problem.traits import is_linear, needs_elements
from kacflow.solvers.family import check_family


def check(problem: ProblemLike) -> dict[str, Any]:
    """A summary as plain data. Each method and solver maps to None, or to why it does not apply.

    To say which network training would choose, it solves a few members of the family.
    """
    problem = as_problem(problem)
    domain, equations = problem.domain, _equations(problem)
    check_family(problem)
    spans = domain.space | ({} if domain.steady else {"t": domain.time})
    methods = {name: _objection(method.check, problem) for name, method in METHODS.items()}
    summary = {
        "fields": list(problem.fields),
        "domain": {name: [span.low, span.high] for name, span in spans.items()},
        "periodic": list(domain.periodic),
        "equations": equations,
        "boundary": {
            name: [_condition(problem, *pair) for pair in zip(problem.fields, found, strict=True)]
            for name, found in conditions(problem).items()
        },
        "linear": is_linear(problem),
        "inputs": {name: list(declared.of) for name, declared in problem.random.items()},
        "methods": methods,
        "solvers": solver_objections(problem),
    }
    if all(methods.values()):
        return summary
    setup = Setup.of(problem, time.monotonic())
    choices = setup.method.preview(setup.survey, setup.budget, setup.random("method"))
    return summary | {"training": {"method": setup.method.name} | choices}


def solver_objections(problem: Problem) -> dict[str, str | None]:
    return {name: _objection(test, problem) for name, test in SOLVER_CHECKS.items()}


def _equations(problem: Problem) -> list[str]:
    if not needs_elements(problem):
        return [
            f"{f.field}_t = {show(f.linear_rate + f.remaining_rate)}"
            for f in semilinear_forms(problem)
        ]
    texts = []
    for form in flux_forms(problem):
        rows = zip(form.conductivity, form.carried, strict=True)
        flux = (
            sympy.Add(*map(sympy.Mul, row, problem.gradient(form.field)), rest)
            for row, rest in rows
        )
        left = show(form.capacity * symbol(f"{form.field}_t"))
        source = f" + ({show(form.source)})" if form.source != 0 else ""
        texts.append(f"{left} = div([{', '.join(map(show, flux))}]){source}")
    return texts


def _condition(problem: Problem, field: str, condition: Condition) -> str:
    if condition is None:
        return f"none for {field}"
    if isinstance(condition, Held):
        return f"Dirichlet for {field}"
    loss = partial(condition.rest, problem.unknown(field))
    kind = "Neumann" if loss == 0 else "nonlinear Robin" if field in names_in(loss) else "Robin"
    return f"{kind} for {field}"


def _objection(test: Callable[[Problem], object], problem: Problem) -> str | None:
    try:
        test(problem)
    except InputError as objection:
        return str(objection)
    return None
