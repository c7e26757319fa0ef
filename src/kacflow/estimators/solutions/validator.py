"""Measuring one solution's error while it trains."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kacflow.data.store import SolveStore
from kacflow.defaults import pilot as defaults
from kacflow.errors import SolveError
from kacflow.estimators.solutions.a_posteriori import APosterioriEstimate
from kacflow.estimators.solutions.classical import ClassicalSolution, solve_classically
from kacflow.estimators.solutions.posterior import MarginalPosterior
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.language.symbolic import reductions_in
from kacflow.problem.outputs import varies_in_space
from kacflow.spaces.norms import is_within_tolerance
from kacflow.training.budget import Budget


@dataclass
class SolutionValidator:
    """Measures against a classical solve, and confirms a tolerance by an a posteriori estimate."""

    formulation: CollocationProblem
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
        cls, formulation: CollocationProblem, plan: SolutionPlan, budget: Budget, store: SolveStore
    ) -> "SolutionValidator":
        """Solve the problem classically first, if it is a forward problem with one solution."""
        if not formulation.determined or formulation.problem.unknowns:
            return cls(formulation, plan, budget)

        def solve() -> tuple[ClassicalSolution | None, str | None] | None:
            try:
                forward = solve_classically(formulation.problem, budget)
            except SolveError as fault:
                return None, str(fault)
            # None is not stored: a resumed run may have the time that this one lacked.
            return (forward, None) if forward else None

        forward, failure = store.fetch("classical", solve) or (None, None)
        return cls(formulation, plan, budget, forward, failure)

    def _build_solution(self, vectors: np.ndarray) -> TimeWindowedSolution:
        """Split (windows, weights + unknowns) into a solution."""
        network, layout = self.plan.network, self.formulation.context.latents
        weights, unknowns = np.split(vectors, [network.num_weights], axis=1)
        trials = tuple(window.trial for window in self.plan.windows)
        return TimeWindowedSolution(trials, network, weights, layout, unknowns[0])

    def estimate_error(
        self, result: Any, marginal: Callable[[], MarginalPosterior] | None = None
    ) -> APosterioriEstimate:
        """Return the a posteriori estimate for a trainer's result. The latest one is kept."""
        if self._cached_estimate is None or self._cached_estimate[0] is not result:
            (vectors, hyperparameters, _), windows = result, len(self.plan.windows)
            solution = self._build_solution(vectors[:windows])
            second = self._build_solution(vectors[windows:]) if len(vectors) > windows else None
            estimate = APosterioriEstimate(
                self.formulation,
                solution,
                hyperparameters,
                self.budget,
                self.forward,
                second,
                marginal,
            )
            self._cached_estimate = result, estimate
        return self._cached_estimate[1]

    def validate(self, model: Any) -> float | None:
        """Return the relative distance to the classical solve, while that is the more accurate."""
        if self.forward is None:
            return None
        with np.errstate(all="ignore"):
            self._rms_difference = self.forward.rms_difference(self._build_solution(model[0]))
        if not np.all(self._rms_difference > self.forward.error):
            return None
        return float(np.max(self._rms_difference / self.forward.variation()))

    def meets_tolerance(self, model: Any) -> bool:
        """Return whether the a posteriori estimate meets it. Cheaper tests may rule that out."""
        problem, began = self.formulation.problem, time.monotonic()
        if problem.settings.tolerance is None or problem.observations:  # a fit needs all its budget
            return False
        if self.forward and self._rms_difference is not None:
            min_error = self._rms_difference - self.forward.error
            if not is_within_tolerance(problem, min_error, self.forward.variation()):
                return False
        max_seconds = defaults.MAX_VALIDATION_FRACTION * (began - self._start_time)
        if problem.settings.steps is None and self._validation_seconds > max_seconds:
            return False
        estimate = self.estimate_error(model)
        errors = estimate.errors / defaults.STOPPING_MARGIN
        met = is_within_tolerance(problem, errors, estimate.normalisation.scales)
        self._validation_seconds += time.monotonic() - began
        return met

    def seconds_to_finish(self, is_drawn: bool = True) -> float:
        """Return the time for the estimate and any picture, longer if the processor is shared."""
        elapsed = time.monotonic() - self._start_time
        worked = time.process_time() - self._start_cpu_time
        slowdown = max(1.0, elapsed / (worked + 0.1))
        seconds = self._nominal_seconds_to_finish() + is_drawn * defaults.SOLUTION_SAVING_SECONDS
        return min(slowdown * seconds, self.budget.seconds / 2)

    def _nominal_seconds_to_finish(self) -> float:
        problem, windows = self.formulation.problem, len(self.plan.windows)
        coordinates = len(problem.domain.coordinates)
        reductions = sum(len(reductions_in(output)) for output in problem.outputs.values())
        drawn = sum(varies_in_space(output, problem.domain) for output in problem.outputs.values())
        seconds = defaults.FIELD_SECONDS * (len(problem.fields) + drawn)
        seconds += defaults.OUTPUT_SECONDS[coordinates] * (reductions + 0.5)
        if coordinates == 1:
            return seconds
        # A nonlinear solve may take a second Newton step, and a fit is solved again classically.
        fraction = defaults.CORRECTION_FRACTION * windows**0.5 * (1 if is_linear(problem) else 1.5)
        fraction += defaults.REFIT_FRACTION * bool(problem.unknowns)
        work_budget = min(self.budget.work_budget, defaults.MAX_CORRECTION_BUDGET)
        return seconds + fraction * work_budget + defaults.WINDOW_SECONDS * windows
