"""How long training may take."""

import math
from dataclasses import dataclass

DEFAULT_SECONDS = 60.0
_START_UP_SECONDS = 6.0


@dataclass(frozen=True)
class Budget:
    """Seconds for the whole command, counted from `started` on the monotonic clock; or steps."""

    start_time: float
    seconds: float = DEFAULT_SECONDS
    steps: int | None = None
    step_seconds: float = 0.01  # nominal
    saved_work_budget: float | None = None  # the effort of the run that is being resumed

    @property
    def work_budget(self) -> float:
        """Nominal seconds to plan for. No clock enters it, so a seed reproduces the plan."""
        if self.saved_work_budget is not None:
            return self.saved_work_budget
        if self.steps is not None:
            return max(10.0, self.steps * self.step_seconds)
        return max(self.seconds - _START_UP_SECONDS, self.seconds / 3)

    def deadline(self, share: float = 1.0) -> float:
        """When this share of the seconds is spent. Under a budget of steps, never."""
        return math.inf if self.steps is not None else self.start_time + share * self.seconds
