"""What `check` and `train` both settle before any work: the method and the budget."""

from dataclasses import dataclass

from kacflow.defaults import training as defaults
from kacflow.methods import select_method
from kacflow.methods.context import TrainingContext
from kacflow.methods.method import Method
from kacflow.methods.solutions.joint import select_joint_method
from kacflow.problem.outputs import check_case_names
from kacflow.problem.problem import Problem
from kacflow.runs.checkpoint import Checkpoint
from kacflow.training.budget import Budget


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingSetup(TrainingContext):
    """A training context, with the method that is to use it and any checkpoint to start from."""

    method: Method
    checkpoint: Checkpoint | None

    @classmethod
    def of(
        cls, problem: Problem, started: float, resumed: Checkpoint | None = None
    ) -> "TrainingSetup":
        """Set up a job whose seconds count from `started`, on the monotonic clock.

        A resumed run keeps the work budget and the tolerance that it was planned for.

        Raises:
            InputError: The method does not apply, or does not take the problem's settings.
        """
        check_case_names(problem.random, problem.result_names)
        settings, experiments = problem.settings, len(problem.experiments)
        method = select_joint_method(problem) if experiments else select_method(problem)
        step_seconds = method.step_seconds
        if settings.optimiser not in (None, "levenberg-marquardt"):
            step_seconds /= defaults.GRADIENT_STEPS_PER_LM_STEP
        seconds = settings.seconds or max(
            defaults.SECONDS, experiments * defaults.SECONDS_PER_EXPERIMENT
        )
        work_budget = resumed.work_budget if resumed else None
        rtol = settings.tolerance.relative if settings.tolerance else None
        return cls(
            problem=problem,
            budget=Budget(started, seconds, settings.steps, step_seconds, work_budget),
            planned_rtol=resumed.planned_rtol if resumed else rtol,
            resuming=resumed is not None,
            saved_plan=resumed.saved_plan if resumed else None,
            method=method,
            checkpoint=resumed,
        )
