"""The time or the steps that training may take."""

import math
from dataclasses import dataclass

from kacflow.defaults import training as defaults


@dataclass(frozen=True)
class Budget:
    """A limit on the seconds of a whole command or, if `steps` is given, on its training steps.

    Attributes:
        start_time: When the command started, on the monotonic clock.
        step_seconds: The nominal duration of a step, which turns steps into a work budget.
        saved_work_budget: That of the run that is being resumed, whose plan must not change.
    """

    start_time: float
    seconds: float = defaults.SECONDS
    steps: int | None = None
    step_seconds: float = 0.01
    saved_work_budget: float | None = None

    @property
    def work_budget(self) -> float:
        """The nominal seconds to plan for. No clock enters it, so a seed reproduces the plan."""
        if self.saved_work_budget is not None:
            return self.saved_work_budget
        if self.steps is not None:
            return max(defaults.MIN_WORK_BUDGET, self.steps * self.step_seconds)
        return max(self.seconds - defaults.START_UP_SECONDS, self.seconds / 3)

    def deadline(self, fraction: float = 1.0) -> float:
        """Return the monotonic time when this fraction of the seconds is spent, or infinity."""
        return math.inf if self.steps is not None else self.start_time + fraction * self.seconds
