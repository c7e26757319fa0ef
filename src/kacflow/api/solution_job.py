"""Training one solution: plan it, and afterwards check it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from kacflow.api.setup import JobResult, TrainingSetup, by_name
from kacflow.errors import InputError
from kacflow.estimators.solutions.validator import SolutionValidator
from kacflow.methods.collocation.null_space import with_response_scales
from kacflow.methods.method import SavedPlan, SolutionMethod
from kacflow.outputs.compute import check_tabulated_fields
from kacflow.problem.outputs import coordinates_of
from kacflow.report.solution_picture import solution_figures
from kacflow.spaces.norms import is_within_tolerance


class SolutionJob:
    def __init__(
        self, setup: TrainingSetup, method: SolutionMethod, announce: Callable[[str], None]
    ) -> None:
        if jax.process_count() > 1:
            raise InputError("One solution trains on one machine. Leave out --coordinator.")
        announce("finding the problem's scales")
        statement = method.formulate(setup.problem)
        if setup.checkpoint:
            earlier = setup.checkpoint.saved_plan
            statement.revision = earlier.choices["revision"] if earlier else 1
        self.saved_plan = SavedPlan(None, {"revision": statement.revision})
        statement = with_response_scales(statement) if statement.revision > 1 else statement
        plan = method.plan(statement, setup.budget, setup.rng("method"))
        self.problem, self.trainer, self.choices = setup.problem, plan.trainer, plan.choices
        announce("solving classically, for a check")
        self.validator = SolutionValidator.create(statement, plan, setup.budget)

    def finish(self, trained: Any) -> JobResult:
        problem, verdict = self.problem, self.validator.estimate_error(trained)
        check_tabulated_fields(problem, verdict.model(verdict.sample_points), axis=1)
        errors, yardsticks = verdict.errors, verdict.normalisation
        largest, places = zip(*verdict.max_errors(), strict=True)
        result: dict[str, Any] = {
            "error": by_name(problem, errors),
            "error_share": by_name(problem, errors / yardsticks.variations),
            "largest_error": by_name(problem, largest),
            "largest_error_at": dict(zip(problem.fields, places, strict=True)),
            "relative_l2": by_name(problem, errors / yardsticks.magnitudes),
            "tolerance_met": is_within_tolerance(problem, errors, yardsticks.scales)
            if problem.settings.tolerance
            else None,
            "check": verdict.description,
        }
        if failure := verdict.failure:
            unsolved = self.validator.solver_failure
            result["failure"] = failure + f" The classical solver says: {unsolved}" * bool(unsolved)
        means = by_name(
            problem, [0] * len(problem.fields) + list(map(np.mean, verdict.output_values))
        )
        if numbers := [
            name for name, e in problem.outputs.items() if not coordinates_of(e, problem.domain)
        ]:
            result["outputs"] = {name: means[name] for name in numbers}
        if posterior := verdict.posterior:
            result["observations"] = posterior.observations()
            if problem.unknowns:
                result |= {
                    "unknowns": posterior.unknowns(),
                    "inseparable": posterior.unidentifiable_groups(),
                }
        return (
            {"solution": verdict.model},
            result | trained.metrics | self.choices,
            partial(solution_figures, verdict, result),
        )
