"""The `check` verb: what was understood of a problem, and what can solve it."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.api.arguments import ProblemLike, as_problem
from kacflow.api.check_domain import DomainSurvey
from kacflow.api.setup import TrainingSetup
from kacflow.api.simulate import SOLVER_CHECKS
from kacflow.data.pilot import Deadlines
from kacflow.defaults import pilot as defaults
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.methods import METHODS, check_method, default_method
from kacflow.methods.collocation.solvable import check_solvable
from kacflow.methods.paths.method import check_paths
from kacflow.problem.backward import reflected
from kacflow.problem.domain import Domain
from kacflow.problem.forms.conditions import BoundaryCondition, DirichletBC, boundary_conditions
from kacflow.problem.forms.coupled_conditions import coupled_conditions
from kacflow.problem.forms.flux import flux_forms, is_coupled
from kacflow.problem.forms.gauges import floating_multipliers
from kacflow.problem.forms.matching import constrained_fields, evolving_fields
from kacflow.problem.forms.parabolic import parabolic_form
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.forms.strong import check_pointwise, residual
from kacflow.problem.language.expressions import Equation, stated_texts
from kacflow.problem.language.symbolic import format_expr, names_in, partial_derivative
from kacflow.problem.physical_limits import limit_notes
from kacflow.problem.problem import Problem
from kacflow.problem.wording import in_users_words, reworded
from kacflow.solvers import FEM, default_scheme
from kacflow.solvers.scheme import OutOfTimeError
from kacflow.solvers.well_posed import check_family, check_fully_specified
from kacflow.spaces.choice import discretise
from kacflow.stochastic import monte_carlo
from kacflow.stochastic.analysis import family_diffusion


@in_users_words
def check(
    problem: ProblemLike, *, picture: str | Path | None = None, started: float | None = None
) -> dict[str, Any]:
    """Return a summary of a problem as plain data, without training.

    Each method and solver maps to None, or to why it does not apply. To say which network training
    would choose, it solves a few samples of the family. It gives that up a few seconds after
    `started` on the monotonic clock, which is now by default.

    For a shape or a mesh, it lists each region and surface with its size. If `picture` is the path
    of a PNG file, it draws the domain there, with its conditions and its regions.
    """
    started = time.monotonic() if started is None else started
    problem = as_problem(problem)
    domain, default = problem.domain, default_method(problem)
    if domain.is_hypercube:
        default.check(problem)
    methods = {
        name: _rejection(partial(check_method, method), problem) for name, method in METHODS.items()
    }
    solvers = solver_rejections(problem)
    if all(methods.values()) and (problem.random or all(solvers.values())):
        # A fault in the problem comes first.
        (check_family if problem.random else default.check)(problem)
    summary = {
        "fields": list(problem.fields),
        "domain": _describe_ranges(domain),
        "backward": problem.is_backward,
        "periodic": list(domain.periodic),
        "equations": [_describe_equation(problem, equation) for equation in problem.equations],
        "boundary": {name: _describe_conditions(problem, name) for name in problem.boundary},
        "linear": parabolic_form(problem).is_linear if domain.is_hypercube else is_linear(problem),
        "inputs": {name: list(declared.axes) for name, declared in problem.random.items()},
        "unknowns": {name: list(unknown.axes) for name, unknown in problem.unknowns.items()},
        "observations": {
            s.name: {"of": format_expr(reflected(s.expression, domain)), "count": len(s.values)}
            for s in problem.observations
        },
        "outputs": list(problem.outputs),
        "limits": limit_notes(problem),
        "methods": methods,
        "solvers": solvers,
    }
    if not solvers.get(FEM.name) and is_coupled(problem):
        summary["roles"] = _describe_roles(problem)
    if problem.deformation:
        summary["reference_shape"] = problem.deformation.reference
    survey = DomainSurvey(problem)
    if not domain.is_box:
        summary |= survey.summary()
    if picture is not None:
        survey.draw(Path(picture))
        summary["picture"] = str(picture)
    if domain.is_hypercube:
        summary |= {"unbounded": domain.unbounded, "paths": family_diffusion(problem).describe()}
    if methods.get(problem.settings.method or default.name):
        return reworded(summary, problem)
    deadline = started + defaults.CHECK_SECONDS
    setup = replace(TrainingSetup.of(problem, started), deadlines=Deadlines(deadline, deadline))
    try:
        choices = setup.method.preview_choices(setup)
    except OutOfTimeError:
        choices = {"network": None, "reason": "the solves that decide it take too long for a check"}
    return reworded(summary | {"training": {"method": setup.method.name} | choices}, problem)


def solver_rejections(problem: Problem) -> dict[str, str | None]:
    """Return why each classical solver does not apply, or None if it does."""
    incomplete = _rejection(check_fully_specified, problem)
    if problem.domain.is_hypercube:
        return dict.fromkeys(SOLVER_CHECKS, incomplete) | {
            monte_carlo.NAME: _rejection(check_paths, problem)
        }
    reasons = {
        name: incomplete or _rejection(test, problem) for name, test in SOLVER_CHECKS.items()
    }
    ill_posed = None if all(reasons.values()) else _rejection(_check_well_posed, problem)
    return {name: reason or ill_posed for name, reason in reasons.items()}


def _check_well_posed(problem: Problem) -> None:
    """Raise the `InputError` that every solver would as it starts."""
    check_family(problem)
    discretisation = discretise(problem)
    shape = discretisation.finer_shape(discretisation.coarsest_shape)
    inputs = Inputs.sample(problem, shape, 2, np.random.default_rng(0))
    find_feature_scales(inputs)
    default_scheme(problem).check_inputs(inputs, shape)
    if not problem.random and not _rejection(check_pointwise, problem):
        check_solvable(problem)


def _describe_ranges(domain: Domain) -> dict[str, list[float]]:
    ranges = {name: list(ends) for name, ends in domain.ranges.items()}
    if not domain.is_hypercube:
        return ranges
    times = {} if domain.steady else {"t": ranges["t"]}
    return {f"x[0:{len(domain.axes)}]": ranges["x[0]"]} | times


def _describe_equation(problem: Problem, equation: Equation) -> str:
    """Return it as it was read. Vectors of any length are clearer as they were written."""
    if problem.domain.is_hypercube:
        return equation.source.text
    return f"{format_expr(reflected(residual(equation), problem.domain))} = 0"


def _describe_roles(problem: Problem) -> dict[str, str]:
    """Say which equation the elements take for each field of a coupled system, and how."""
    floating, roles = floating_multipliers(problem, list(coupled_conditions(problem))), {}
    for index, form in enumerate(flux_forms(problem)):
        words = [f"from {form.location}"]
        if index in constrained_fields(problem):
            words.append("as its multiplier, at one order less")
        elif not (problem.domain.steady or evolving_fields(problem)[index]):
            words.append("solved for at each time")
        roles[form.field] = ", ".join(words + ["with a mean of zero"] * (index in floating))
    return roles


def _describe_conditions(problem: Problem, name: str) -> list[str]:
    """Name a boundary's conditions by kind if the fields diffuse, or else as they were read."""
    if not problem.domain.is_hypercube and is_coupled(problem):
        return stated_texts(problem.boundary[name])
    if problem.domain.is_hypercube or _rejection(boundary_conditions, problem):
        return [_describe_equation(problem, equation) for equation in problem.boundary[name]]
    return [
        _describe_condition(problem, *pair)
        for pair in zip(problem.fields, boundary_conditions(problem)[name], strict=True)
    ]


def _describe_condition(problem: Problem, field: str, condition: BoundaryCondition) -> str:
    if condition is None:
        return f"none for {field}"
    if isinstance(condition, DirichletBC):
        return f"Dirichlet for {field}"
    loss = partial_derivative(condition.remainder, problem.field_function(field))
    kind = "Neumann" if loss == 0 else "nonlinear Robin" if field in names_in(loss) else "Robin"
    return f"{kind} for {field}"


def _rejection(test: Callable[[Problem], object], problem: Problem) -> str | None:
    """Return the message of the `InputError` that a test raises, if it raises one."""
    try:
        test(problem)
    except InputError as objection:
        return str(objection)
    return None
