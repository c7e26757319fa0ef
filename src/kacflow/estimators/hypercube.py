"""The error estimator for one solution in many dimensions, which needs no classical solver."""

from typing import Any, NamedTuple

import numpy as np

from kacflow.estimators.estimator import ErrorEstimator, ErrorReport
from kacflow.estimators.monte_carlo import FeynmanKacValidator
from kacflow.estimators.solutions.normalisation import Normalisation
from kacflow.methods.method import Plan
from kacflow.methods.solutions.sampled_dimensions import HypercubeProblem
from kacflow.spaces.norms import is_within_tolerance


class PointErrors(NamedTuple):
    """A network's values at some random points, and the truth less those, both as (points,)."""

    values: np.ndarray
    errors: np.ndarray


class MonteCarloEstimator(ErrorEstimator[HypercubeProblem]):
    """Estimates the error at random points by the Feynman-Kac formula."""

    def make_validator(self, plan: Plan[HypercubeProblem]) -> FeynmanKacValidator:
        """Simulate one set of particle paths for validation, and another for the final estimate."""
        context, self._cube = self.context, plan.untrained
        context.announce("simulating particles, for a check")
        self._held_out = FeynmanKacValidator.create(self._cube, context.rng("calibration"))
        return FeynmanKacValidator.create(self._cube, context.rng("reference"))

    def estimate(self, trained: Any) -> ErrorReport:
        """Measure the error on the paths that validation never saw."""
        problem, amplitude = self.context.problem, np.array([self._cube.amplitude])
        values = self._held_out.values(trained)
        scaled_errors, scaled_rms = self._held_out.errors(trained)
        errors, rms = amplitude * scaled_errors, amplitude * scaled_rms
        truth, weights = (values + errors)[:, None], np.full(len(values), 1 / len(values))
        norms = Normalisation.from_fields(truth, None, weights, rms, amplitude)
        check = f"particles from {len(values)} random points, by the Feynman-Kac formula"
        return ErrorReport(
            components={"solution": self._cube.solution(trained)},
            error=rms,
            relative_error=rms / norms.variations,
            max_error=np.abs(errors).max(keepdims=True),
            relative_l2=rms / norms.magnitudes,
            tolerance_met=is_within_tolerance(problem, rms, norms.scales),
            plot_data=PointErrors(values, errors),
            details={"check": check},
        )
