"""What `check` and `train` both settle before any training."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kacflow.data.pilot import Deadlines, PilotStudy, run_pilot_study
from kacflow.errors import InputError, suggest
from kacflow.methods import METHODS, default_method
from kacflow.methods.method import Method
from kacflow.problem.problem import Problem
from kacflow.problem.settings import COMMON_SETTINGS
from kacflow.report.page import ReportFigures
from kacflow.report.words import percent
from kacflow.runs.checkpoint import Checkpoint
from kacflow.spaces.norms import FAILURE_THRESHOLD
from kacflow.training.budget import DEFAULT_SECONDS, Budget

# A run's parts, its result, and how to draw it.
JobResult = tuple[dict[str, Any], dict[str, Any], Callable[[], ReportFigures]]


@dataclass(frozen=True, eq=False)
class TrainingSetup:
    problem: Problem
    method: Method
    budget: Budget
    checkpoint: Checkpoint | None
    deadlines: Deadlines  # for the solves that come before training

    @classmethod
    def of(
        cls, problem: Problem, started: float, resumed: Checkpoint | None = None
    ) -> "TrainingSetup":
        settings = problem.settings
        name = settings.method or default_method(problem).name
        if name == "pinn" and problem.domain.is_hypercube:  # its form in many dimensions
            name = default_method(problem).name
        if name not in METHODS:
            raise InputError(f"There is no method '{name}'. {suggest(name, METHODS)}")
        method = METHODS[name]
        if settings.network not in (None, *method.networks):
            others = [
                other.name for other in METHODS.values() if settings.network in other.networks
            ]
            advice = (
                f"Use --network {method.networks[0]}, or --method {others[0]}."
                if others
                else suggest(str(settings.network), method.networks)
            )
            raise InputError(f"The method {name} has no network '{settings.network}'. {advice}")
        for key in sorted(
            set(problem.document.get("training", {})) - {*COMMON_SETTINGS, *method.settings}
        ):
            raise InputError(
                f"training.{key} would do nothing: the method {name} has no such setting."
            )
        method.check(problem)
        # A step along a gradient costs a tenth of a Levenberg-Marquardt step.
        cheaper = 1 if settings.optimiser in (None, "levenberg-marquardt") else 10
        budget = Budget(
            started,
            settings.seconds or DEFAULT_SECONDS,
            settings.steps,
            method.step_seconds / cheaper,
            resumed.work_budget if resumed else None,
        )
        return cls(problem, method, budget, resumed, Deadlines())

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream of its own for each purpose, so that calibration never sees a training draw."""
        return np.random.default_rng([self.problem.settings.seed, *purpose.encode()])

    @property
    def planned_tolerance(self) -> float | None:
        tolerance = self.problem.settings.tolerance
        return (
            self.checkpoint.planned_rtol
            if self.checkpoint
            else tolerance.relative
            if tolerance
            else None
        )

    @cached_property
    def pilot(self) -> PilotStudy:
        earlier = self.checkpoint.saved_plan if self.checkpoint else None
        grid = tuple(earlier.choices["grid"]) if earlier else None
        effort, tolerance = self.budget.work_budget, self.planned_tolerance
        return run_pilot_study(
            self.problem, effort, tolerance, self.rng("survey"), self.deadlines, grid
        )


def fit_failure_message(problem: Problem, shares: dict[str, float | None]) -> str | None:
    """A sentence, if some field's error is so large a share of its variation as to be useless."""
    share, field = max((shares[field] or 0, field) for field in problem.fields)
    if share <= FAILURE_THRESHOLD:
        return None
    return f"The fit failed: the error of {field} is {percent(share)} of how it varies."


def by_name(problem: Problem, figures: Iterable[float]) -> dict[str, float | None]:
    """For each field and output, as JSON can hold it."""
    return {
        name: float(v) if np.isfinite(v) else None
        for name, v in zip(problem.result_names, figures, strict=False)
    }
