"""Training one solution: plan it, and afterwards check it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from kacflow.accuracy.examiner import Examiner
from kacflow.api.setup import Finished, Setup, by_name
from kacflow.errors import InputError
from kacflow.methods.collocation.singular import with_response_sizes
from kacflow.methods.method import Earlier, SolutionMethod
from kacflow.problem.outputs import coordinates_of
from kacflow.report.solution_picture import exhibits
from kacflow.space.derived import check_tabulated_fields
from kacflow.space.measures import is_within


class SolutionJob:
    def __init__(
        self, setup: Setup, method: SolutionMethod, announce: Callable[[str], None]
    ) -> None:
        if jax.process_count() > 1:
            raise InputError("One solution trains on one machine. Leave out --coordinator.")
        announce("finding the problem's scales")
        statement = method.state(setup.problem)
        if setup.resumed:
            earlier = setup.resumed.earlier
            statement.revision = earlier.choices["revision"] if earlier else 1
        self.earlier = Earlier(None, {"revision": statement.revision})
        statement = with_response_sizes(statement) if statement.revision > 1 else statement
        plan = method.plan(statement, setup.budget, setup.random("method"))
        self.problem, self.stage, self.choices = setup.problem, plan.stage, plan.choices
        announce("solving classically, for a check")
        self.judge = Examiner.of(statement, plan, setup.budget)

    def finish(self, trained: Any) -> Finished:
        problem, verdict = self.problem, self.judge.verdict(trained)
        check_tabulated_fields(problem, verdict.model(verdict.sample), axis=1)
        errors, yardsticks = verdict.errors, verdict.yardsticks
        largest, places = zip(*verdict.largest(), strict=True)
        result: dict[str, Any] = {
            "error": by_name(problem, errors),
            "error_share": by_name(problem, errors / yardsticks.variations),
            "largest_error": by_name(problem, largest),
            "largest_error_at": dict(zip(problem.fields, places, strict=True)),
            "relative_l2": by_name(problem, errors / yardsticks.magnitudes),
            "tolerance_met": is_within(problem, errors, yardsticks.scales)
            if problem.settings.tolerance
            else None,
            "check": verdict.check,
        }
        if failure := verdict.failure:
            unsolved = self.judge.unsolved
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
                result |= {"unknowns": posterior.unknowns(), "inseparable": posterior.inseparable()}
        return (
            {"solution": verdict.model},
            result | trained.figures | self.choices,
            partial(exhibits, verdict, result),
        )
