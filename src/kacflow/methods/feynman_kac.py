"""Training by the Feynman-Kac formula, with no data from the user.

The targets are the Feynman-Kac step, applied repeatedly to fresh draws from the problem's own
family. So this is regression on a solver's output, and the solver is made for large steps. Between
walls the step needs sampled particles, and finite elements reach the same targets far sooner. Where
a drift compresses the field, the step does not conserve it and so misplaces shocks. The spectral
solver makes the targets there.
"""

import sympy

from kacflow import solvers
from kacflow.errors import InputError
from kacflow.methods.method import OperatorMethod, Task
from kacflow.methods.targets import NETWORKS, SETTINGS, Targets, check_is_a_family, check_operator
from kacflow.problem.forms import feynman_kac_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import symbol
from kacflow.solvers.scheme import Scheme
from kacflow.space.choice import uses_elements


def check_form(problem: Problem) -> None:
    check_is_a_family(problem)
    if problem.domain.steady:
        raise InputError(
            "The problem is steady, and this method steps in time. Use --method supervised."
        )
    if not uses_elements(problem):
        feynman_kac_forms(problem)


def _check(problem: Problem) -> None:
    check_form(problem)
    check_operator(problem, problem.settings.network, "--network reduced")


def scheme_for(problem: Problem) -> Scheme:
    """The solver that makes the targets, unless a more accurate one is needed."""
    if uses_elements(problem) or _compresses(problem):
        return solvers.default_scheme(problem)
    return solvers.FEYNMAN_KAC


def _targets(task: Task) -> Targets:
    return Targets(task, scheme_for(task.survey.problem))


def _compresses(problem: Problem) -> bool:
    """Whether any drift has a divergence."""
    axes = list(map(symbol, problem.domain.axes))
    return any(
        sympy.expand(sympy.Add(*map(sympy.diff, form.drift, axes))) != 0
        for form in feynman_kac_forms(problem)
    )


FEYNMAN_KAC = OperatorMethod(
    name="feynman-kac",
    networks=NETWORKS,
    settings=SETTINGS,
    step_seconds=0.01,
    check=_check,
    preview=lambda task: _targets(task).preview(),
    plan=lambda task: _targets(task).plan(),
)
