"""The context that a method and its error estimator share: problem, budget and pilot study."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from kacflow.data.pilot import Deadlines, PilotStudy, run_pilot_study
from kacflow.data.store import SolveStore
from kacflow.data.user_solutions import UserData, read_user_data
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget


@dataclass(frozen=True, eq=False)
class SavedPlan:
    """The backbone and choices in a checkpoint. Resuming reuses them: the weights fit no others."""

    backbone: Any
    choices: dict[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingContext:
    """The problem and budget of one job. Nothing is solved or read until it is asked for.

    Attributes:
        problem: With the command's options in its settings.
        budget: The seconds or steps that the job has.
        planned_rtol: The relative tolerance that the run was first planned for.
        resuming: Whether training carries on from a checkpoint.
        saved_plan: That checkpoint's plan, if its method saves one.
        deadlines: For the solves that come before training.
        store: It keeps those solves for a resumed run.
        announce: It tells the user what is being done.
    """

    problem: Problem
    budget: Budget
    planned_rtol: float | None = None
    resuming: bool = False
    saved_plan: SavedPlan | None = None
    deadlines: Deadlines = field(default_factory=Deadlines)
    store: SolveStore = field(default_factory=SolveStore)
    announce: Callable[[str], None] = lambda activity: None

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a separate stream for each purpose, so that no two sets share a sample.

        The word is part of the seed: changing it changes every result.
        """
        return np.random.default_rng([self.problem.settings.seed, *purpose.encode()])

    @cached_property
    def pilot(self) -> PilotStudy:
        """The pilot study, which needs a classical solver."""
        self.announce("running the pilot study")
        return self.store.fetch("pilot", self._run_pilot_study)

    @cached_property
    def user_data(self) -> UserData | None:
        """The user's own solutions, if the problem names any."""
        return read_user_data(self.pilot) if self.problem.settings.solutions else None

    def _run_pilot_study(self) -> PilotStudy:
        self.store.clear()  # whatever is there was made for another pilot study
        grid = tuple(self.saved_plan.choices["grid"]) if self.saved_plan else None
        work_budget, rng = self.budget.work_budget, self.rng("survey")
        return run_pilot_study(
            self.problem, work_budget, self.planned_rtol, rng, self.deadlines, grid
        )
