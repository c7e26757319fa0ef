"""What was understood of a problem, and what can solve it."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kacflow.api.arguments import ProblemLike, as_problem
from kacflow.api.setup import Setup
from kacflow.api.simulate import SOLVER_CHECKS
from kacflow.errors import InputError
from kacflow.methods import METHODS, default_method
from kacflow.methods.collocation.solvable import check_solvable
from kacflow.methods.method import OperatorMethod, SolutionMethod, Task
from kacflow.methods.sampled_dimensions import Hypercube
from kacflow.problem.conditions import Condition, Held, conditions
from kacflow.problem.problem import Problem
from kacflow.problem.strong import check_pointwise, residual
from kacflow.problem.symbolic import names_in, partial, show
from kacflow.problem.traits import is_linear
from kacflow.solvers import default_scheme
from kacflow.solvers.family import check_family, check_stated
from kacflow.solvers.scheme import OutOfTimeError, check_deadline
from kacflow.solvers.survey import Deadlines
from kacflow.space.choice import space_of
from kacflow.space.features import find_features
from kacflow.space.inputs import Inputs

_MOST_SECONDS = 7.0


def check(problem: ProblemLike, *, started: float | None = None) -> dict[str, Any]:
    """A summary as plain data. Each method and solver maps to None, or to why it does not apply.

    To say which network training would choose, it solves a few members of the family. It gives
    that up a few seconds after `started` on the monotonic clock, which is now by default.
    """
    started = time.monotonic() if started is None else started
    problem = as_problem(problem)
    domain, usual = problem.domain, default_method(problem)
    methods = {name: _objection(method.check, problem) for name, method in METHODS.items()}
    solvers = solver_objections(problem)
    if all(methods.values()) and (problem.random or all(solvers.values())):
        # A fault in the problem comes first.
        (check_family if problem.random and not domain.is_hypercube else usual.check)(problem)
    summary = {
        "fields": list(problem.fields),
        "domain": {name: [span.low, span.high] for name, span in domain.spans.items()},
        "periodic": list(domain.periodic),
        "equations": [f"{show(residual(equation))} = 0" for equation in problem.equations],
        "boundary": {name: _conditions(problem, name) for name in problem.boundary},
        "linear": is_linear(problem),
        "inputs": {name: list(declared.of) for name, declared in problem.random.items()},
        "unknowns": {name: list(unknown.of) for name, unknown in problem.unknowns.items()},
        "observations": {
            s.name: {"of": show(s.expression), "count": len(s.values)} for s in problem.observations
        },
        "outputs": list(problem.outputs),
        "methods": methods,
        "solvers": solvers,
    }
    if methods.get(problem.settings.method or usual.name):
        return summary
    deadline = started + _MOST_SECONDS
    setup = replace(Setup.of(problem, started), deadlines=Deadlines(deadline, deadline))
    try:
        choices = _choices(setup)
        if isinstance(setup.method, OperatorMethod):  # a survey that was cut short may mislead
            check_deadline(deadline)
    except OutOfTimeError:
        choices = {"network": None, "reason": "the solves that decide it take too long for a check"}
    return summary | {"training": {"method": setup.method.name} | choices}


def _choices(setup: Setup) -> dict[str, Any]:
    if isinstance(setup.method, SolutionMethod):
        return setup.method.plan(
            setup.method.state(setup.problem), setup.budget, setup.random("method")
        ).choices
    if isinstance(setup.method, OperatorMethod):
        return setup.method.preview(Task(setup.survey, setup.budget, setup.random("method")))
    network = Hypercube.of(setup.problem, setup.random("scales")).network
    return {"network": "mlp", "weights": network.count, "optimiser": "soap"}


def solver_objections(problem: Problem) -> dict[str, str | None]:
    """Why each solver does not apply, or None."""
    stated = _objection(check_stated, problem)
    own = {name: stated or _objection(test, problem) for name, test in SOLVER_CHECKS.items()}
    shared = None if all(own.values()) else _objection(_check_posed, problem)
    return {name: objection or shared for name, objection in own.items()}


def _check_posed(problem: Problem) -> None:
    """What every solver finds as it starts."""
    check_family(problem)
    space = space_of(problem)
    inputs = Inputs.draw(problem, space.finer(space.coarsest), 2, np.random.default_rng(0))
    find_features(inputs)
    default_scheme(problem).check_inputs(inputs, space.finer(space.coarsest))
    if not problem.random and not _objection(check_pointwise, problem):
        check_solvable(problem)


def _conditions(problem: Problem, name: str) -> list[str]:
    """By their kinds, if they are those of diffusing fields, and else as they were read."""
    if problem.domain.is_hypercube or _objection(conditions, problem):
        return [f"{show(residual(equation))} = 0" for equation in problem.boundary[name]]
    return [
        _condition(problem, *pair)
        for pair in zip(problem.fields, conditions(problem)[name], strict=True)
    ]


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
