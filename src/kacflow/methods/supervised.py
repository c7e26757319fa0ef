"""Regression on solutions from the most accurate solver, or from the user's own files."""

from kacflow.methods.method import OperatorMethod, Task
from kacflow.methods.targets import NETWORKS, SETTINGS, Targets, check_operator
from kacflow.solvers import default_scheme


def targets(task: Task) -> Targets:
    return Targets(task, default_scheme(task.survey.problem))


SUPERVISED = OperatorMethod(
    name="supervised",
    networks=NETWORKS,
    settings=(*SETTINGS, "inputs", "solutions"),
    step_seconds=0.01,
    check=lambda problem: check_operator(problem, problem.settings.network, "--network reduced"),
    preview=lambda task: targets(task).preview(),
    plan=lambda task: targets(task).plan(),
)
