"""Measuring one solution's error while it trains."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kacflow.accuracy.classical import Classical, solve_classically
from kacflow.accuracy.verdict import Verdict
from kacflow.errors import SolveError
from kacflow.methods.collocation.statement import Statement
from kacflow.methods.method import SolutionPlan
from kacflow.model.patchwork import Patchwork
from kacflow.problem.symbolic import reductions_in
from kacflow.problem.traits import is_linear
from kacflow.space.measures import is_within
from kacflow.training.budget import Budget

_SHARE_FOR_CHECKING = 0.2  # of the time so far, for checks against a tolerance
_PICTURE_SECONDS = 1.8  # with saving the run
_OUTPUT_SECONDS = {
    1: 0.05,
    2: 0.25,
    3: 1.0,
    4: 3.5,
}  # for a reduction, by the number of coordinates


@dataclass
class Examiner:
    statement: Statement
    plan: SolutionPlan
    budget: Budget
    forward: Classical | None = None
    unsolved: str | None = None  # why the classical solver found no solution
    _began: float = field(default_factory=time.monotonic)
    _worked: float = field(default_factory=time.process_time)
    _checking: float = 0.0
    _gap: np.ndarray | None = None
    _latest: tuple[Any, Verdict] | None = None

    @classmethod
    def of(cls, statement: Statement, plan: SolutionPlan, budget: Budget) -> "Examiner":
        if not statement.determined or statement.problem.unknowns:
            return cls(statement, plan, budget)
        try:
            return cls(statement, plan, budget, solve_classically(statement.problem, budget))
        except SolveError as fault:
            return cls(statement, plan, budget, unsolved=str(fault))

    def _patchwork(self, vectors: np.ndarray) -> Patchwork:
        weights, fitted = np.split(vectors, [self.plan.network.count], axis=1)
        trials = tuple(window.trial for window in self.plan.windows)
        return Patchwork(
            trials, self.plan.network, weights, self.statement.language.latents, fitted[0]
        )

    def verdict(self, result: Any) -> Verdict:
        if self._latest is None or self._latest[0] is not result:
            (vectors, evidence, _), count = result, len(self.plan.windows)
            second = self._patchwork(vectors[count:]) if len(vectors) > count else None
            self._latest = (
                result,
                Verdict(
                    self.statement,
                    self._patchwork(vectors[:count]),
                    evidence,
                    self.budget,
                    self.forward,
                    second,
                ),
            )
        return self._latest[1]

    def measure(self, model: Any) -> float | None:
        """Against the classical solve, for as long as that is the better of the two."""
        if self.forward is None:
            return None
        with np.errstate(all="ignore"):
            self._gap = self.forward.gap(self._patchwork(model[0]))
        return (
            float(np.max(self._gap / self.forward.variation()))
            if np.all(self._gap > self.forward.error)
            else None
        )

    def satisfied(self, model: Any) -> bool:
        problem, began = self.statement.problem, time.monotonic()
        if problem.settings.tolerance is None or problem.observations:  # a fit needs all its budget
            return False
        if (
            self.forward
            and self._gap is not None
            and not is_within(problem, self._gap - self.forward.error, self.forward.variation())
        ):
            return False
        if problem.settings.steps is None and self._checking > _SHARE_FOR_CHECKING * (
            began - self._began
        ):
            return False
        verdict = self.verdict(model)
        met = is_within(problem, verdict.errors / 0.9, verdict.yardsticks.scales)
        self._checking += time.monotonic() - began
        return met

    def seconds_to_finish(self) -> float:
        """For the verdict and the picture. They take longer where the processor is shared."""
        problem, effort = self.statement.problem, min(self.budget.effort, 150)
        coordinates, windows = len(problem.domain.coordinates), len(self.plan.windows)
        # A nonlinear solve may take a second Newton step, and a fit is solved again classically.
        solves = 0.03 * windows**0.5 * (1.5 - is_linear(problem) / 2) + 0.04 * bool(
            problem.unknowns
        )
        reductions = sum(len(reductions_in(output)) for output in problem.outputs.values())
        nominal = (
            _PICTURE_SECONDS
            + 0.3 * len(problem.fields)
            + (coordinates > 1) * (solves * effort + 0.15 * windows)
            + _OUTPUT_SECONDS[coordinates] * (reductions + 0.5)
        )
        elapsed, worked = time.monotonic() - self._began, time.process_time() - self._worked
        sharing = max(1.0, elapsed / (worked + 0.1))
        return min(sharing * nominal, self.budget.seconds / 2)
