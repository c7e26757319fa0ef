"""The error estimator for one solution."""

from typing import Any

import numpy as np

from kacflow.defaults.estimators import OUTPUT_NODES
from kacflow.estimators.estimator import ErrorEstimator, ErrorReport, by_name
from kacflow.estimators.solutions.a_posteriori import APosterioriEstimate
from kacflow.estimators.solutions.validator import SolutionValidator
from kacflow.methods.collocation.quadrature import output_meshes
from kacflow.methods.method import Plan
from kacflow.methods.solutions.method import PlannedSolution
from kacflow.outputs.compute import check_tabulated_fields
from kacflow.problem.outputs import coordinates_of
from kacflow.spaces.norms import is_within_tolerance


class APosterioriEstimator(ErrorEstimator[PlannedSolution]):
    """Estimates the error from the residuals, with a classical solve as a second opinion."""

    def make_validator(self, plan: Plan[PlannedSolution]) -> SolutionValidator:
        """Solve classically, if a solver applies and is cheap."""
        context = self.context
        context.announce("solving classically, for a check")
        self._validator = SolutionValidator.create(*plan.untrained, context.budget, context.store)
        return self._validator

    def estimate(self, trained: Any) -> ErrorReport:
        """Estimate the error of the fields and outputs, and the intervals of any unknowns."""
        problem, estimate = self.context.problem, self._validator.estimate_error(trained)
        check_tabulated_fields(problem, estimate.model(estimate.sample_points), axis=1)
        errors, norms = estimate.errors, estimate.normalisation
        max_errors, points = zip(*estimate.max_errors(), strict=True)
        details = {
            "largest_error_at": dict(zip(problem.fields, points, strict=True)),
            "check": estimate.description,
        }
        failure = estimate.failure
        if failure and self._validator.solver_failure:
            failure += f" The classical solver says: {self._validator.solver_failure}"
        components: dict[str, Any] = {"solution": estimate.model}
        if (shifts := getattr(estimate.answer, "shifts", None)) is not None:
            components["level_shifts"] = shifts
        if meshes := output_meshes(problem, OUTPUT_NODES):
            components["output_meshes"] = meshes
        return ErrorReport(
            components=components,
            error=errors,
            relative_error=errors / norms.variations,
            max_error=np.array(max_errors),
            relative_l2=errors / norms.magnitudes,
            tolerance_met=is_within_tolerance(problem, errors, norms.scales),
            plot_data=estimate,
            failure=failure,
            unbounded=estimate.classical.unbounded if estimate.classical else {},
            details=details | self._findings(estimate) | trained.metrics,
        )

    def _findings(self, estimate: APosterioriEstimate) -> dict[str, Any]:
        """Return the outputs that are single numbers, and what a fit to observations found."""
        problem, findings = self.context.problem, dict[str, Any]()
        output_means = [np.mean(values) for values in estimate.output_values]
        means = by_name(problem, [*np.zeros(len(problem.fields)), *output_means])
        scalars = {
            name: means[name]
            for name, expression in problem.outputs.items()
            if not coordinates_of(expression, problem.domain)
        }
        if scalars:
            findings["outputs"] = scalars
        if posterior := estimate.posterior:
            findings["observations"] = posterior.observations()
            if problem.unknowns:
                findings["unknowns"] = posterior.unknowns()
                findings["inseparable"] = posterior.unidentifiable_groups()
        return findings
