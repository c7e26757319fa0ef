"""Training an operator: survey the family, solve the references, and afterwards calibrate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kacflow.accuracy.calibration import Calibration, calibrate
from kacflow.accuracy.judge import HeldOutJudge, meets_tolerance
from kacflow.accuracy.novelty import Novelty, Seen
from kacflow.accuracy.reference import (
    FEWEST_DRAWS,
    Comparison,
    Reference,
    held_out,
    latent_of,
    reference_solver,
    solve_reference,
    solve_validation,
)
from kacflow.accuracy.sensitivity import Sensitivity
from kacflow.api.setup import Finished, Setup, by_name, failed_fit
from kacflow.methods.method import Earlier, OperatorMethod, Task
from kacflow.methods.own_solutions import read_own_solutions
from kacflow.model.operator import Operator
from kacflow.model.readout import Readout
from kacflow.report.operator_picture import Example, exhibits
from kacflow.space.given import Given


class OperatorJob:
    def __init__(
        self, setup: Setup, method: OperatorMethod, announce: Callable[[str], None]
    ) -> None:
        announce("surveying the family")
        self.problem, self.survey = setup.problem, setup.survey
        own = read_own_solutions(self.survey) if self.problem.settings.solutions else None
        announce("solving references")
        survey, budget, validates = self.survey, setup.budget, self.problem.settings.tolerance
        solver = reference_solver(survey, budget) if validates or not own else None
        if own:
            self.reference = held_out(own[1], survey)
        elif solver:
            self.reference = solve_reference(survey, solver, budget, setup.random("reference"))
        validation = []
        if validates and solver:
            validation = solve_validation(survey, solver, budget, setup.random("validation"))
        announce("making targets")
        earlier = setup.resumed.earlier if setup.resumed else None
        self.plan = method.plan(
            Task(self.survey, setup.budget, setup.random("method"), own and own[0], earlier)
        )
        self.earlier = earlier or Earlier(self.plan.operator.core, self.plan.choices)
        announce("measuring the family")
        self.novelty = Novelty.fit(self.survey, self.plan.operator, setup.random("novelty"))
        self.sensitivity = Sensitivity.measure(
            self.survey, self.plan.operator.scales, setup.random("sensitivity")
        )
        self.stage = self.plan.stage
        frames = sum(batch.inputs.count * len(batch.times) for batch in self.reference.batches)
        self.judge = HeldOutJudge(self.plan.operator, survey, validation, frames)

    def finish(self, network: Any) -> Finished:
        problem = self.problem
        reference, zero = self.reference, self.survey.best.zero
        operator = self.plan.operator.with_network(network)
        calibration, comparison = calibrate(operator, reference, self.novelty, self.sensitivity)
        result = {
            "error": by_name(problem, comparison.rms()),
            "error_share": by_name(problem, comparison.share(zero)),
            "largest_error": by_name(problem, comparison.largest.max(axis=(0, 1))),
            "relative_l2": by_name(problem, comparison.relative_l2(zero)),
            "tolerance_met": meets_tolerance(self.survey, comparison)
            if problem.settings.tolerance
            else None,
            **self.plan.choices,
            "calibration": {"draws": reference.count, **reference.origin},
        }
        if not np.isfinite(comparison.rms()[: len(zero)]).all():
            result["failure"] = "The network's answers are not finite."
        elif failure := failed_fit(problem, result["error_share"]):
            result["failure"] = failure
        if reference.count < FEWEST_DRAWS:
            unverified = dict.fromkeys(problem.answers)
            result |= dict.fromkeys(
                ("error", "error_share", "largest_error", "relative_l2"), unverified
            )
            result["tolerance_met"] = result["tolerance_met"] and False
        parts = {
            "operator": operator,
            "calibration": calibration,
            "layout": self.survey.space.layout(operator.shape),
        }
        varies = np.isfinite(comparison.share(zero))
        shares = np.sum(comparison.error / comparison.typical_variation(), (1, 2), where=varies)
        ranked = np.argsort(shares)[[len(shares) // 2, -1]].tolist()
        median, worst = (_example(operator, calibration, reference, comparison, i) for i in ranked)
        return parts, result, partial(exhibits, problem, median, worst, comparison)


def _example(
    operator: Operator,
    calibration: Calibration,
    reference: Reference,
    comparison: Comparison,
    member: int,
) -> Example:
    index, row = divmod(member, reference.batches[0].inputs.count)
    batch = reference.batches[index]
    readout = Readout(operator, batch.inputs.space)
    given = Given(batch.inputs, None, *np.zeros((2, batch.inputs.count)))
    latent, seen = latent_of(operator, batch), Seen.by(operator, batch.inputs)
    stated = calibration.stated_error(readout, seen, given, batch.times, latent)
    prediction = readout.values(latent)[row]
    return Example(
        batch.times, prediction, batch.values[row], comparison.error[member], stated[row]
    )
