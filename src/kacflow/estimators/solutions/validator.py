"""Measuring one solution's error while it trains."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kacflow.errors import SolveError
from kacflow.estimators.solutions.a_posteriori import APosterioriEstimate
from kacflow.estimators.solutions.classical import ClassicalSolution, solve_classically
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.method import SolutionPlan
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.language.symbolic import reductions_in
from kacflow.spaces.norms import is_within_tolerance
from kacflow.training.budget import Budget

_VALIDATION_FRACTION = 0.2  # of the time so far, for checks against a tolerance
_PLOT_SECONDS = 1.8  # with saving the run
_OUTPUT_SECONDS = {
    1: 0.05,
    2: 0.25,
    3: 1.0,
    4: 3.5,
}  # for a reduction, by the number of coordinates


@dataclass
class SolutionValidator:
    statement: CollocationProblem
    plan: SolutionPlan
    budget: Budget
    forward: ClassicalSolution | None = None
    solver_failure: str | None = None  # why the classical solver found no solution
    _start_time: float = field(default_factory=time.monotonic)
    _start_cpu_time: float = field(default_factory=time.process_time)
    _validation_seconds: float = 0.0
    _rms_difference: np.ndarray | None = None
    _cached_estimate: tuple[Any, APosterioriEstimate] | None = None

    @classmethod
    def create(
        cls, statement: CollocationProblem, plan: SolutionPlan, budget: Budget
    ) -> "SolutionValidator":
        if not statement.determined or statement.problem.unknowns:
            return cls(statement, plan, budget)
        try:
            return cls(statement, plan, budget, solve_classically(statement.problem, budget))
        except SolveError as fault:
            return cls(statement, plan, budget, solver_failure=str(fault))

    def _build_solution(self, vectors: np.ndarray) -> TimeWindowedSolution:
        weights, fitted = np.split(vectors, [self.plan.network.num_weights], axis=1)
        trials = tuple(window.trial for window in self.plan.windows)
        return TimeWindowedSolution(
            trials, self.plan.network, weights, self.statement.context.latents, fitted[0]
        )

    def estimate_error(self, result: Any) -> APosterioriEstimate:
        if self._cached_estimate is None or self._cached_estimate[0] is not result:
            (vectors, evidence, _), count = result, len(self.plan.windows)
            second = self._build_solution(vectors[count:]) if len(vectors) > count else None
            self._cached_estimate = (
                result,
                APosterioriEstimate(
                    self.statement,
                    self._build_solution(vectors[:count]),
                    evidence,
                    self.budget,
                    self.forward,
                    second,
                ),
            )
        return self._cached_estimate[1]

    def validate(self, model: Any) -> float | None:
        """Against the classical solve, for as long as that is the better of the two."""
        if self.forward is None:
            return None
        with np.errstate(all="ignore"):
            self._rms_difference = self.forward.rms_difference(self._build_solution(model[0]))
        return (
            float(np.max(self._rms_difference / self.forward.variation()))
            if np.all(self._rms_difference > self.forward.error)
            else None
        )

    def meets_tolerance(self, model: Any) -> bool:
        problem, began = self.statement.problem, time.monotonic()
        if problem.settings.tolerance is None or problem.observations:  # a fit needs all its budget
            return False
        if (
            self.forward
            and self._rms_difference is not None
            and not is_within_tolerance(
                problem, self._rms_difference - self.forward.error, self.forward.variation()
            )
        ):
            return False
        if problem.settings.steps is None and self._validation_seconds > _VALIDATION_FRACTION * (
            began - self._start_time
        ):
            return False
        verdict = self.estimate_error(model)
        met = is_within_tolerance(problem, verdict.errors / 0.9, verdict.normalisation.scales)
        self._validation_seconds += time.monotonic() - began
        return met

    def seconds_to_finish(self) -> float:
        """For the verdict and the picture. They take longer where the processor is shared."""
        problem, effort = self.statement.problem, min(self.budget.work_budget, 150)
        coordinates, windows = len(problem.domain.coordinates), len(self.plan.windows)
        # A nonlinear solve may take a second Newton step, and a fit is solved again classically.
        solves = 0.03 * windows**0.5 * (1.5 - is_linear(problem) / 2) + 0.04 * bool(
            problem.unknowns
        )
        reductions = sum(len(reductions_in(output)) for output in problem.outputs.values())
        nominal = (
            _PLOT_SECONDS
            + 0.3 * len(problem.fields)
            + (coordinates > 1) * (solves * effort + 0.15 * windows)
            + _OUTPUT_SECONDS[coordinates] * (reductions + 0.5)
        )
        elapsed, worked = (
            time.monotonic() - self._start_time,
            time.process_time() - self._start_cpu_time,
        )
        sharing = max(1.0, elapsed / (worked + 0.1))
        return min(sharing * nominal, self.budget.seconds / 2)
