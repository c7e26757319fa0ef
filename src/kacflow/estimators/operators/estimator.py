"""The error estimator for an operator, which calibrates on classical solves."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kacflow.data.dataset import Dataset, SolvedBatch
from kacflow.data.pilot import TunedSolver
from kacflow.data.sizing import min_calibration_samples
from kacflow.estimators.estimator import ErrorEstimator, ErrorReport
from kacflow.estimators.operators import reference
from kacflow.estimators.operators.amplification import ErrorAmplification
from kacflow.estimators.operators.calibration import fit_error_model
from kacflow.estimators.operators.error_model import ErrorModel
from kacflow.estimators.operators.metrics import ErrorMetrics
from kacflow.estimators.operators.ood import OODDetector
from kacflow.estimators.operators.other_histories import HistoryBound
from kacflow.estimators.operators.validator import OperatorValidator, meets_tolerance
from kacflow.methods.method import Plan
from kacflow.models.operator import Operator
from kacflow.outputs.unbounded import UnboundedNotes
from kacflow.solvers.singularities.search import family_notes


class CalibratedOperator(NamedTuple):
    """A trained operator and its error model, with the samples that fitted it and their errors."""

    operator: Operator
    error_model: ErrorModel
    calibration: Dataset[SolvedBatch]
    metrics: ErrorMetrics
    zero_fields: np.ndarray  # (fields,): those that are rightly zero


class ConformalEstimator(ErrorEstimator[Operator]):
    """Fits conformal bounds to an operator's errors on a calibration set.

    The training, validation and calibration sets are sampled from separate streams. The validator
    gets the pilot's samples and the validation set, and never the calibration set.
    """

    def make_reference_data(self) -> None:
        """Solve the calibration set, and a validation set if there is a tolerance to confirm."""
        context, pilot, user_data = self.context, self.context.pilot, self.context.user_data
        context.announce("solving references")
        self._unbounded = UnboundedNotes()
        if context.problem.outputs:
            self._unbounded = context.store.fetch(
                "unbounded", lambda: family_notes(pilot.reference)
            )
        if user_data:
            self.calibration = reference.calibration_from_user(user_data.calibration, pilot)
        else:
            self.calibration = self._solve("calibration", reference.solve_calibration, "reference")
        self.validation = None
        if context.problem.settings.tolerance:
            self.validation = self._solve("validation", reference.solve_validation, "validation")

    def make_validator(self, plan: Plan[Operator]) -> OperatorValidator:
        """Measure the family's extent, and how the equation amplifies errors in its inputs."""
        context, pilot, operator = self.context, self.context.pilot, plan.untrained
        context.announce("measuring the family")
        self._operator = operator
        self._detector = OODDetector.fit(pilot, operator, context.rng("novelty"))
        self._amplification = context.store.fetch(
            "amplification",
            lambda: ErrorAmplification.measure(pilot, operator.scales, context.rng("sensitivity")),
        )
        validation = self.validation.batches if self.validation else []
        return OperatorValidator(operator, pilot, validation, self.calibration.snapshot_count)

    def estimate(self, trained: Any) -> ErrorReport:
        """Measure the error on the calibration set, and fit the error model to it."""
        problem, pilot, calibration = self.context.problem, self.context.pilot, self.calibration
        operator, zero = self._operator.with_network(trained), pilot.reference.zero_fields
        is_verified = calibration.count >= min_calibration_samples(problem)
        calibration = reference.answered_part(operator, calibration)
        counts: dict[str, Any] = {"draws": calibration.count}
        if unanswered := self.calibration.count - calibration.count:
            counts["unanswered"] = unanswered
        error_model, metrics = fit_error_model(
            operator, calibration, self._detector, self._amplification, is_verified
        )
        error_model = replace(
            error_model, history_bound=HistoryBound.measure(self.context, operator)
        )
        plot_data = CalibratedOperator(operator, error_model, calibration, metrics, zero)
        metrics = reference.with_discretisation_error(metrics, calibration, pilot)
        layout = pilot.discretisation.layout(operator.shape)
        is_finite = np.isfinite(metrics.rms()[: len(problem.fields)]).all()
        return ErrorReport(
            components={"operator": operator, "error_model": error_model, "layout": layout},
            error=metrics.rms(),
            relative_error=metrics.relative_error(zero),
            max_error=metrics.max_error.max(axis=(0, 1)),
            relative_l2=metrics.relative_l2(zero),
            tolerance_met=meets_tolerance(pilot, metrics),
            plot_data=plot_data,
            verified=is_verified,
            unbounded=self._unbounded,
            failure=None if is_finite else "The model's answers are not finite.",
            details={"calibration": counts | calibration.provenance},
        )

    @cached_property
    def _solver(self) -> TunedSolver:
        """Tuning it takes solves, so it is left until a set has to be made."""
        return reference.reference_solver(self.context.pilot, self.context.budget)

    def _solve(self, name: str, solve: reference.SetSolver, stream: str) -> Dataset[SolvedBatch]:
        context = self.context
        return context.store.fetch(
            name, lambda: solve(context.pilot, self._solver, context.budget, context.rng(stream))
        )
