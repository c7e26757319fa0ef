"""What was understood of a problem, and what can solve it."""

import time
from collections.abc import Callable
from typing import Any

from kacflow.api.arguments import ProblemLike, as_problem
from kacflow.api.setup import Setup
from kacflow.errors import InputError
from kacflow.methods import METHODS
from kacflow.problem.forms import is_linear, semilinear_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import show
from kacflow.solvers import SCHEMES
from kacflow.solvers.stability import check_family


def check(problem: ProblemLike) -> dict[str, Any]:
    """A summary as plain data. Each method and solver maps to None, or to why it does not apply.

    To say which network training would choose, it solves a few members of the family.
    """
    problem = as_problem(problem)
    forms = semilinear_forms(problem)
    check_family(problem)
    spans = problem.domain.space | {"t": problem.domain.time}
    methods = {name: _objection(method.check, problem) for name, method in METHODS.items()}
    summary = {
        "fields": list(problem.fields),
        "domain": {name: [span.low, span.high] for name, span in spans.items()},
        "equations": [f"{f.field}_t = {show(f.linear_rate + f.remaining_rate)}" for f in forms],
        "linear": is_linear(problem),
        "inputs": {name: list(declared.of) for name, declared in problem.random.items()},
        "methods": methods,
        "solvers": {name: _objection(s.expressions, problem) for name, s in SCHEMES.items()},
    }
    if all(methods.values()):
        return summary
    setup = Setup.of(problem, time.monotonic())
    choices = setup.method.preview(setup.survey, setup.budget, setup.random("method"))
    return summary | {"training": {"method": setup.method.name} | choices}


def _objection(test: Callable[[Problem], object], problem: Problem) -> str | None:
    try:
        test(problem)
    except InputError as objection:
        return str(objection)
    return None
