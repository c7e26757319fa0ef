"""Training an operator: survey the family, solve the references, and afterwards calibrate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kacflow.api.setup import JobResult, TrainingSetup, by_name, fit_failure_message
from kacflow.data.user_solutions import read_user_data
from kacflow.estimators.operators.amplification import ErrorAmplification
from kacflow.estimators.operators.error_model import ErrorModel, fit_error_model
from kacflow.estimators.operators.metrics import ErrorMetrics, predict_latent
from kacflow.estimators.operators.ood import EncodedInputs, OODDetector
from kacflow.estimators.operators.reference import (
    MIN_SAMPLES,
    ReferenceSet,
    reference_from_data,
    reference_solver,
    solve_reference,
    solve_validation,
)
from kacflow.estimators.operators.validator import OperatorValidator, meets_tolerance
from kacflow.inputs.user_arrays import ResampledInputs
from kacflow.methods.method import OperatorMethod, OperatorTask, SavedPlan
from kacflow.models.operator import Operator
from kacflow.models.readout import LatentDecoder
from kacflow.report.operator_picture import HeldOutSample, operator_figures


class OperatorJob:
    def __init__(
        self, setup: TrainingSetup, method: OperatorMethod, announce: Callable[[str], None]
    ) -> None:
        announce("surveying the family")
        self.problem, self.pilot = setup.problem, setup.pilot
        own = read_user_data(self.pilot) if self.problem.settings.solutions else None
        announce("solving references")
        survey, budget, validates = self.pilot, setup.budget, self.problem.settings.tolerance
        solver = reference_solver(survey, budget) if validates or not own else None
        if own:
            self.reference = reference_from_data(own[1], survey)
        elif solver:
            self.reference = solve_reference(survey, solver, budget, setup.rng("reference"))
        validation = []
        if validates and solver:
            validation = solve_validation(survey, solver, budget, setup.rng("validation"))
        announce("making targets")
        earlier = setup.checkpoint.saved_plan if setup.checkpoint else None
        self.plan = method.plan(
            OperatorTask(self.pilot, setup.budget, setup.rng("method"), own and own[0], earlier)
        )
        self.saved_plan = earlier or SavedPlan(self.plan.operator.backbone, self.plan.choices)
        announce("measuring the family")
        self.ood_detector = OODDetector.fit(self.pilot, self.plan.operator, setup.rng("novelty"))
        self.amplification = ErrorAmplification.measure(
            self.pilot, self.plan.operator.scales, setup.rng("sensitivity")
        )
        self.trainer = self.plan.trainer
        frames = sum(batch.inputs.count * len(batch.times) for batch in self.reference.batches)
        self.validator = OperatorValidator(self.plan.operator, survey, validation, frames)

    def finish(self, network: Any) -> JobResult:
        problem = self.problem
        reference, zero = self.reference, self.pilot.reference.zero_fields
        operator = self.plan.operator.with_network(network)
        calibration, comparison = fit_error_model(
            operator, reference, self.ood_detector, self.amplification
        )
        result = {
            "error": by_name(problem, comparison.rms()),
            "error_share": by_name(problem, comparison.relative_error(zero)),
            "largest_error": by_name(problem, comparison.max_error.max(axis=(0, 1))),
            "relative_l2": by_name(problem, comparison.relative_l2(zero)),
            "tolerance_met": meets_tolerance(self.pilot, comparison)
            if problem.settings.tolerance
            else None,
            **self.plan.choices,
            "calibration": {"draws": reference.count, **reference.provenance},
        }
        if not np.isfinite(comparison.rms()[: len(zero)]).all():
            result["failure"] = "The network's answers are not finite."
        elif failure := fit_failure_message(problem, result["error_share"]):
            result["failure"] = failure
        if reference.count < MIN_SAMPLES:
            unverified = dict.fromkeys(problem.result_names)
            result |= dict.fromkeys(
                ("error", "error_share", "largest_error", "relative_l2"), unverified
            )
            result["tolerance_met"] = result["tolerance_met"] and False
        parts = {
            "operator": operator,
            "error_model": calibration,
            "layout": self.pilot.discretisation.layout(operator.shape),
        }
        varies = np.isfinite(comparison.relative_error(zero))
        shares = np.sum(comparison.error / comparison.typical_variation(), (1, 2), where=varies)
        ranked = np.argsort(shares)[[len(shares) // 2, -1]].tolist()
        median, worst = (_example(operator, calibration, reference, comparison, i) for i in ranked)
        return parts, result, partial(operator_figures, problem, median, worst, comparison)


def _example(
    operator: Operator,
    calibration: ErrorModel,
    reference: ReferenceSet,
    comparison: ErrorMetrics,
    member: int,
) -> HeldOutSample:
    index, row = divmod(member, reference.batches[0].inputs.count)
    batch = reference.batches[index]
    readout = LatentDecoder(operator, batch.inputs.discretisation)
    given = ResampledInputs(batch.inputs, None, *np.zeros((2, batch.inputs.count)))
    latent, seen = (
        predict_latent(operator, batch),
        EncodedInputs.from_inputs(operator, batch.inputs),
    )
    stated = calibration.estimate(readout, seen, given, batch.times, latent)
    prediction = readout.field(latent)[row]
    return HeldOutSample(
        batch.times, prediction, batch.solution[row], comparison.error[member], stated[row]
    )
