"""Training by the Feynman-Kac formula, with no data from the user.

The targets are the Feynman-Kac step, applied repeatedly to fresh samples of the problem's own
family. So this is regression on a solver's output, and the solver is made for large steps. With a
boundary the step needs sampled particles, and finite elements reach the same targets far sooner.
Where a drift compresses the field, the step does not conserve it and so misplaces shocks. The
spectral solver makes the targets there.
"""

import sympy

from kacflow import solvers
from kacflow.errors import InputError
from kacflow.methods.operators import regression
from kacflow.methods.operators.method import OperatorMethod
from kacflow.problem.forms.semilinear import feynman_kac_forms
from kacflow.problem.language.symbolic import symbol
from kacflow.problem.problem import Problem
from kacflow.solvers.scheme import Scheme
from kacflow.spaces.choice import discretise


def check_form(problem: Problem) -> None:
    """Raise `InputError` unless the problem is a family that the Feynman-Kac step can advance."""
    regression.check_is_parametric(problem)
    if problem.domain.steady:
        raise InputError(
            "The problem is steady, and this method steps in time. Use --method supervised."
        )
    if discretise(problem).is_spectral:
        feynman_kac_forms(problem)


def _check(problem: Problem) -> None:
    check_form(problem)
    regression.check_operator(problem, problem.settings.network, "--network reduced")


def target_scheme(problem: Problem) -> Scheme:
    """Return the scheme that makes the targets, unless a more accurate one is needed."""
    if not discretise(problem).is_spectral or _has_compressible_drift(problem):
        return solvers.default_scheme(problem)
    return solvers.FEYNMAN_KAC


def _has_compressible_drift(problem: Problem) -> bool:
    """Whether any drift has a divergence."""
    axes = list(map(symbol, problem.domain.axes))
    return any(
        sympy.expand(sympy.Add(*map(sympy.diff, form.drift, axes))) != 0
        for form in feynman_kac_forms(problem)
    )


FEYNMAN_KAC = OperatorMethod(
    name="feynman-kac",
    networks=regression.NETWORKS,
    settings=regression.SETTINGS,
    step_seconds=0.01,
    check=_check,
    preview=lambda task: regression.preview(task, target_scheme(task.pilot.problem)),
    plan=lambda task: regression.plan(task, target_scheme(task.pilot.problem)),
    preview_stated=regression.preview_stated,
)
