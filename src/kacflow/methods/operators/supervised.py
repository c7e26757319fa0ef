"""Regression on solutions from the most accurate solver, or from the user's own files."""

from typing import Any

from kacflow.methods.operators import regression
from kacflow.methods.operators.method import OperatorMethod, OperatorTask
from kacflow.methods.operators.training_set import TrainingSet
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
)


# BEGIN MOVED: this block goes once its callers use `regression.shared_time_data`.
class supervised_planner:
    """The former interface to `regression.shared_time_data`."""

    def __init__(self, task: OperatorTask) -> None:
        self._task = task

    def solve_at_shared_times(self) -> TrainingSet:
        """Return the training set."""
        data, self._summary = regression.shared_time_data(self._task)
        return data

    def data_summary(self, data: TrainingSet) -> dict[str, Any]:
        """Return its summary."""
        return self._summary


# END MOVED
