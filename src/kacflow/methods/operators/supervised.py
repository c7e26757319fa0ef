"""Regression on solutions from the most accurate solver, or from the user's own files."""

from kacflow.methods.operators import regression
from kacflow.methods.operators.method import OperatorMethod
from kacflow.problem.problem import Problem
from kacflow.solvers import default_scheme


def _check(problem: Problem) -> None:
    regression.check_operator(problem, problem.settings.network, "--network reduced")


SUPERVISED = OperatorMethod(
    name="supervised",
    networks=regression.NETWORKS,
    settings=(*regression.SETTINGS, "inputs", "solutions"),
    step_seconds=0.01,
    check=_check,
    preview=lambda task: regression.preview(task, default_scheme(task.pilot.problem)),
    plan=lambda task: regression.plan(task, default_scheme(task.pilot.problem)),
    preview_stated=regression.preview_stated,
)
