"""Regression on solutions from the most accurate solver, or from the user's own files."""

from kacflow.methods.method import OperatorMethod, OperatorTask
from kacflow.methods.operators.regression import (
    NETWORKS,
    SETTINGS,
    RegressionPlanner,
    check_operator,
)
from kacflow.solvers import default_scheme


def supervised_planner(task: OperatorTask) -> RegressionPlanner:
    return RegressionPlanner(task, default_scheme(task.pilot.problem))


SUPERVISED = OperatorMethod(
    name="supervised",
    networks=NETWORKS,
    settings=(*SETTINGS, "inputs", "solutions"),
    step_seconds=0.01,
    check=lambda problem: check_operator(problem, problem.settings.network, "--network reduced"),
    preview=lambda task: supervised_planner(task).preview(),
    plan=lambda task: supervised_planner(task).plan(),
)
