"""The error estimator for several experiments: each one's error, and one posterior for them all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from kacflow.defaults.estimators import EXPERIMENT_SECONDS
from kacflow.estimators.estimator import ErrorEstimator, ErrorReport
from kacflow.estimators.solutions.a_posteriori import APosterioriEstimate
from kacflow.estimators.solutions.agreement import Disagreement, find_disagreement
from kacflow.estimators.solutions.estimator import solution_report
from kacflow.estimators.solutions.posterior import MarginalPosterior, Posterior, linearise_readings
from kacflow.estimators.solutions.validator import SolutionValidator
from kacflow.methods.collocation.evidence import SolutionFit
from kacflow.methods.collocation.joint import JointProblem
from kacflow.methods.method import Plan
from kacflow.methods.solutions.joint import PlannedExperiments


@dataclass(frozen=True, eq=False)
class JointValidator:
    """Lets a fit take all its budget, less the time to estimate each experiment's error."""

    parts: list[SolutionValidator]

    def validate(self, model: Any) -> None:
        """Return nothing: with unknowns, no solve can be made beforehand."""

    def meets_tolerance(self, model: Any) -> bool:
        """Return False, since the residuals say nothing of the fit to the readings."""
        return False

    def seconds_to_finish(self) -> float:
        """Return the time for the estimates and the picture."""
        seconds = sum(part.seconds_to_finish(is_drawn=False) for part in self.parts)
        seconds += EXPERIMENT_SECONDS * len(self.parts)
        return min(seconds + self.parts[0].seconds_to_finish(), self.parts[0].budget.seconds / 2)


@dataclass(frozen=True, eq=False)
class JointEstimate:
    """Each experiment's a posteriori estimate, with the posterior that they share."""

    joint: JointProblem
    validators: list[SolutionValidator]
    fits: Sequence[SolutionFit]

    @cached_property
    def experiments(self) -> dict[str, APosterioriEstimate]:
        """The estimates, by name."""
        parts = zip(self.joint.problem.experiments, self.validators, self.fits, strict=True)
        return {
            name: validator.estimate_error(fit, partial(self._marginal, index))
            for index, (name, validator, fit) in enumerate(parts)
        }

    def _marginal(self, index: int) -> MarginalPosterior:
        return MarginalPosterior(self.posterior, index, self.joint.names[index])

    @cached_property
    def _linearised(self) -> Posterior:
        joint, estimates = self.joint, self.experiments.values()
        misfits, jacobian = [], np.zeros((joint.readings.counts.sum(), joint.layout.size))
        owners = np.repeat(joint.readings.owners, joint.readings.counts)
        for index, estimate in enumerate(estimates):
            own, jacobian[np.ix_(owners == index, joint.indices[index])] = linearise_readings(
                estimate.pointwise
            )
            misfits += own
        fitted = joint.join_latents([estimate.model.unknown_values for estimate in estimates])
        smoothing = joint.join_hyperparameters([fit.hyperparameters for fit in self.fits]).smoothing
        bounds = joint.layout.bounds(joint.problem)
        return Posterior(
            joint.readings, joint.layout, bounds, smoothing, fitted, misfits, jacobian, 0 * fitted
        )

    @cached_property
    def disagreement(self) -> Disagreement:
        """The experiments that disagree with the others."""
        return find_disagreement(self._linearised)

    @cached_property
    def posterior(self) -> Posterior:
        """Of all the unknowns. Its intervals reach the fits without those that disagree.

        Networks that share a budget are rough, so the values are those that the forward solves fit.
        """
        return replace(self._linearised, other_steps=self.disagreement.steps, is_corrected=True)


class JointEstimator(ErrorEstimator[PlannedExperiments]):
    """States each experiment's error as one solution's, and the worst of them as the run's."""

    def make_validator(self, plan: Plan[PlannedExperiments]) -> JointValidator:
        """Return one that only keeps time."""
        self._joint, plans, budget = plan.untrained
        pairs = zip(self._joint.formulations, plans, strict=True)
        self._validators = [SolutionValidator(*pair, budget) for pair in pairs]
        return JointValidator(self._validators)

    def estimate(self, trained: Any) -> ErrorReport:
        """Estimate each experiment's error, and the intervals of the unknowns."""
        problem = self.context.problem
        estimate = JointEstimate(self._joint, self._validators, trained)
        reports = {n: solution_report(each, None, {}) for n, each in estimate.experiments.items()}
        results = {n: report.to_result(problem.experiments[n]) for n, report in reports.items()}
        names, parts = list(reports), reports.values()
        details = {
            "check": "; or ".join(dict.fromkeys(result["check"] for result in results.values())),
            **estimate.posterior.unknown_findings(),
            "disagreeing": {names[i]: why for i, why in estimate.disagreement.reasons.items()},
            "experiments": results,
        }
        failures = (f"In experiments.{n}: {r.failure}" for n, r in reports.items() if r.failure)
        return ErrorReport(
            components={"experiments": {name: each.components for name, each in reports.items()}},
            error=np.max([part.error for part in parts], axis=0),
            relative_error=_largest_share([part.relative_error for part in parts]),
            max_error=np.max([part.max_error for part in parts], axis=0),
            relative_l2=_largest_share([part.relative_l2 for part in parts]),
            tolerance_met=all(part.tolerance_met for part in parts),
            plot_data=estimate,
            failure=next(failures, None),
            unbounded={name: note for part in parts for name, note in part.unbounded.items()},
            details=details,
        )


def _largest_share(shares: list[np.ndarray]) -> np.ndarray:
    """Return the largest over the experiments, among those that have a meaning."""
    return np.asarray(np.fmax.reduce(np.where(np.isfinite(shares), shares, np.nan)))
