"""The error estimator for a domain with `dimensions`, which runs no solver."""

import math
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from kacflow.defaults import paths as defaults
from kacflow.defaults.sliders import SLIDER_SECONDS
from kacflow.devices import broadcast_scalar
from kacflow.errors import SolveError
from kacflow.estimators.estimator import ErrorEstimator, ErrorReport
from kacflow.estimators.paths.error_model import PathErrorModel, error_features
from kacflow.estimators.paths.measurement import Measurement, in_chunks
from kacflow.estimators.paths.samples import path_cost
from kacflow.estimators.paths.slices import Slices, variations
from kacflow.methods.context import TrainingContext
from kacflow.methods.method import Plan
from kacflow.methods.paths.method import UntrainedSolution
from kacflow.models.feature_solution import FeatureSolution
from kacflow.models.point_outputs import field_alone, point_outputs
from kacflow.problem.families import are_numbers_alone
from kacflow.problem.physical_limits import limit_notes
from kacflow.spaces import norms
from kacflow.spaces.queries import Queries, fresh_queries

_UNIFORM = slice(None, None, 2)  # the queries that follow the domain's and the families' own law


@dataclass(eq=False)
class PathValidator:
    """Measures the field's error at fixed uniform queries. A `model` is the network's weights."""

    context: TrainingContext
    untrained: UntrainedSolution
    queries: Queries
    _last: Measurement = field(init=False)
    _variation: float = field(init=False)

    def validate(self, model: Any) -> float:
        """Return the relative error with the paths' noise left in, which ranks models steadily."""
        diffusion, approximation = self.untrained.diffusion, self.untrained.approximation(model)
        outputs = field_alone(self.context.problem)
        self._last = Measurement(diffusion, outputs, approximation, self.queries)
        self._last.add(self._paths, self.context.rng("validation paths"))
        self._variation = float(variations(outputs, approximation, self.untrained.parameters)[0])
        return float(norms.rms(self._last.errors.mean[0])) / self._variation

    def meets_tolerance(self, model: Any) -> bool:
        """Return whether the last model is safely within it. More paths settle a close call."""

        def allows(error: np.ndarray) -> bool:
            scaled = np.array([error / defaults.TOLERANCE_MARGIN])
            return norms.is_within_tolerance(
                self.context.problem, scaled, np.array([self._variation])
            )

        rng = self.context.rng("tolerance paths")
        for _ in range(defaults.TOLERANCE_ROUNDS):
            errors = self._last.errors.take(0)
            if allows(errors.rms) or not allows(errors.rms - errors.noise):
                break
            self._last.add(self._paths, rng)
        return allows(self._last.errors.rms[0])

    def seconds_to_finish(self) -> float:
        """Return the time to keep back from training for the calibration."""
        derivatives = len(point_outputs(self.context.problem).primaries) - 1
        fixed = defaults.SECONDS_TO_FINISH + defaults.SECONDS_FOR_A_DERIVATIVE * derivatives
        fixed += SLIDER_SECONDS * are_numbers_alone(self.context.problem.random)
        return fixed + _calibration_fraction(self.context) * self.context.budget.seconds

    @property
    def _paths(self) -> int:
        affordable = defaults.VALIDATION_WORK / path_cost(self.untrained.diffusion)
        return 2 * int(np.clip(affordable // 2, 2, defaults.VALIDATION_PATHS // 2))


class PathEstimator(ErrorEstimator[UntrainedSolution]):
    """Measures the error by paths from fresh queries, and fits the error model to it."""

    def make_validator(self, plan: Plan[UntrainedSolution]) -> PathValidator:
        """Draw the validation queries, which the calibration does not use."""
        self._untrained = plan.untrained
        queries = self._queries(2 * defaults.VALIDATION_POINTS, "validation")
        return PathValidator(self.context, plan.untrained, queries.take(_UNIFORM))

    def estimate(self, trained: Any) -> ErrorReport:
        """Report the errors at the uniform queries. The error model covers the others too."""
        problem, untrained = self.context.problem, self._untrained
        outputs, approximation = point_outputs(problem), untrained.approximation(trained)
        spreads = variations(outputs, approximation, untrained.parameters)
        slices = Slices.measure(untrained, approximation, self.context.rng("slices"))
        measurement = self._measure(approximation)
        queries, primaries, errors = measurement.queries, measurement.primaries, measurement.errors
        limited = outputs.within_limits(primaries, queries, limit_notes(problem), np)
        values = outputs.combine(limited, queries, np)
        gaps = outputs.combine(primaries + errors.mean.T, queries, np) - values
        # The results' errors have the same share of noise and bias as their primaries' have.
        uniform = errors.take(slice(None), _UNIFORM)
        shares = uniform.rms / (norms.rms(uniform.mean, axis=1) + 1e-300)
        denoised = outputs.combine(primaries + shares * errors.mean.T, queries, np) - values
        sizes = norms.rms((values + gaps)[_UNIFORM], axis=0)
        rms = np.hypot(norms.rms(denoised[_UNIFORM], axis=0), defaults.ROUNDING * sizes)

        # A threshold may be crossed too seldom to be seen. That counts as once.
        rms = np.hypot(rms, outputs.have_jumps * np.ptp(values, axis=0) / np.sqrt(len(values) / 2))

        components, stated = untrained.components(trained), np.broadcast_to(rms, gaps.shape)
        if isinstance(approximation, FeatureSolution):
            features = in_chunks(partial(jax.jit(error_features), approximation), queries)
            components["error_model"] = model = PathErrorModel.fit(features, primaries, errors)
            stated = outputs.propagate(limited, model(features, primaries), queries)
        zero = norms.is_zero(sizes[:1], rms[:1])
        check = f"{measurement.paths:,} paths from each of {len(gaps):,} fresh points"
        return ErrorReport(
            components=components,
            error=rms,
            relative_error=norms.to_relative_errors(rms, spreads, sizes, zero),
            max_error=np.abs(gaps).max(axis=0),
            relative_l2=norms.to_relative_errors(rms, sizes, sizes, zero),
            tolerance_met=norms.is_within_tolerance(problem, rms, spreads),
            plot_data=replace(slices, queries=queries, errors=gaps, stated=stated),
            failure=_failure(measurement),
            details={
                "check": f"{check}, by the Feynman-Kac formula",
                "path_noise": float(uniform.noise[0]),
                "step_bias": float(uniform.bias[0]),
            },
        )

    def _measure(self, approximation: Any) -> Measurement:
        """Add paths until their noise is small beside the error, or their time is spent."""
        context, diffusion, rng = self.context, self._untrained.diffusion, self.context.rng("paths")
        budget, outputs = context.budget, point_outputs(context.problem)
        work = budget.work_budget * _calibration_fraction(context) * defaults.WORK_PER_SECOND
        per_round = defaults.PATHS_PER_ROUND * path_cost(diffusion) * outputs.stencil_size
        affordable = work / (defaults.EXPECTED_ROUNDS * per_round)
        count = 2 * int(np.clip(affordable, *defaults.CALIBRATION_POINTS) / 2)
        queries = self._queries(count, "calibration")
        measurement = Measurement(diffusion, outputs, approximation, queries)
        deadline = budget.deadline() - defaults.SECONDS_TO_SAVE
        rounds = math.ceil(work / (per_round * count)) if budget.steps else defaults.MAX_ROUNDS
        for _ in range(rounds):
            began = time.monotonic()
            measurement.add(defaults.PATHS_PER_ROUND, rng)
            errors = measurement.errors.take(slice(None), _UNIFORM)
            floor = defaults.ROUNDING * norms.rms(measurement.primaries, axis=0)
            is_resolved = (errors.noise <= defaults.NOISE_FRACTION * errors.rms + floor).all()
            if is_resolved or broadcast_scalar(2 * time.monotonic() - began > deadline):
                break
        return measurement

    def _queries(self, count: int, purpose: str) -> Queries:
        domain = self.context.problem.domain
        return fresh_queries(domain, self._untrained.parameters, count, self.context.rng(purpose))


def _calibration_fraction(context: TrainingContext) -> float:
    count = len(point_outputs(context.problem).primaries)
    return min(count * defaults.CALIBRATION_FRACTION, defaults.MAX_CALIBRATION_FRACTION)


def _failure(measurement: Measurement) -> str | None:
    try:
        measurement.check_finite()
    except SolveError as fault:
        return str(fault)
    if measurement.is_contradicted:
        return (
            "Plain Monte Carlo values contradict the network's residual. The initial or boundary "
            "value may have a pole or a hidden kink: write a kink with abs, max, min or where."
        )
    return None
