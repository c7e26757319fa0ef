"""Solving a user's inputs to a tolerance, at the user's own points and times."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kacflow.defaults import solvers as defaults
from kacflow.defaults.fem import MULTIPLIER_STEP
from kacflow.defaults.inputs import INTERPOLATION_SAFETY_FACTOR
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import input_events
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.inputs.user_arrays import ResampledInputs
from kacflow.outputs.compute import check_output_expressions, check_tabulated_fields, results_at
from kacflow.outputs.unbounded import UnboundedNotes, UnboundedOutputs
from kacflow.problem.domain import Interval
from kacflow.problem.forms.flux import multipliers
from kacflow.problem.settings import Tolerance
from kacflow.solvers.fem.rise import tolerance_scales
from kacflow.solvers.history_errors import interpolation_errors
from kacflow.solvers.output_errors import RefinedOutputs
from kacflow.solvers.refine import refine, starting_resolution
from kacflow.solvers.scheme import Scheme
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.boundary import DirichletNodes
from kacflow.spaces.field import Field
from kacflow.spaces.norms import allowed_error, variation_since_start
from kacflow.spaces.points import Points

_TIME_ROUNDING = 4e-15  # of the time itself
_MAX_BATCHED_TIMES = 100  # with more, inputs are solved one by one to save memory


@dataclass(frozen=True, eq=False)
class SolveResult:
    """A classical solution at the requested points and times, with its stated error."""

    values: np.ndarray  # (N, times, fields + outputs, *points)
    errors: np.ndarray  # (N, times, fields + outputs): RMS over space, in their own units
    converged: bool
    finest: Resolution
    relative_error: float  # the largest error of any input and field, relative to its variation
    unbounded: UnboundedNotes  # such an output has its limit as its value, and the error NaN


def solve(
    scheme: Scheme,
    resampled: ResampledInputs,
    times: np.ndarray,
    points: Points,
    tolerance: Tolerance,
    max_seconds: float = defaults.MAX_SOLVE_SECONDS,
) -> SolveResult:
    """Solve the inputs in batches, each refined to the tolerance. Times may come in any order.

    Refining stops where one solve of a batch would take over `max_seconds`, which are nominal.
    It raises `InputError` for what the scheme cannot take, and `SolveError` if solving fails.
    """
    inputs, problem = resampled.inputs, resampled.inputs.problem
    scheme.check(problem)
    check_output_expressions(problem)
    for name, history in inputs.histories.items():
        history.check_covers(times.max(), name, problem.domain)
    rtol = tolerance.relative or defaults.FALLBACK_RTOL
    solver = Solver(scheme, problem, find_feature_scales(inputs, times.max()), rtol)
    increasing, order = np.unique(times, return_inverse=True)
    start = starting_resolution(
        solver, inputs, increasing, _input_rtol(scheme, tolerance), max_seconds
    )
    size = 2 * solver.batch_size(start.shape) if len(times) <= _MAX_BATCHED_TIMES else 1
    values = np.empty((inputs.count, len(times), len(problem.result_names), *points.shape))
    errors = np.empty(values.shape[:3])
    converged, finest, worst, unbounded = True, start, 0.0, UnboundedNotes()
    for first in range(0, inputs.count, size):
        rows = slice(first, first + size)
        batch = _solve_batch(solver, inputs[rows], increasing, start, tolerance, rtol, max_seconds)
        answer = results_at(inputs[rows], batch.solution, batch.outputs, increasing, points)
        values[rows] = answer[:, order]
        in_space = replace(resampled, time_interpolation_error=np.zeros(inputs.count))[rows]
        from_inputs = resampling_error(in_space, batch.solution, batch.outputs)
        errors[rows] = np.hypot(batch.error, from_inputs)[:, order]
        unbounded = batch.mark_unbounded(values[rows], errors[rows], order) | unbounded
        converged &= batch.converged
        finest = max(finest, batch.resolution, key=lambda r: (math.prod(r.shape), r.steps))
        worst = max(worst, batch.relative_error)
    values = inputs.apply_dirichlet(values, times, DirichletNodes.from_points(points, problem))
    return SolveResult(values, errors, converged, finest, worst, unbounded)


def _input_rtol(scheme: Scheme, tolerance: Tolerance) -> float:
    """Return the relative error to which the first grid must resolve the inputs' functions."""
    if not scheme.is_spectral:
        return tolerance.relative or defaults.ELEMENT_INPUT_RTOL
    rtol = min(tolerance.relative or defaults.MODAL_INPUT_RTOL, defaults.MAX_MODAL_INPUT_RTOL)
    return rtol / defaults.MODAL_INPUT_MARGIN


class _BatchResult(NamedTuple):
    solution: Field  # (N, times, fields)
    outputs: Field  # (N, times, outputs)
    error: np.ndarray  # (N, times, fields + outputs)
    converged: bool
    resolution: Resolution
    relative_error: float
    unbounded: UnboundedOutputs

    def mark_unbounded(
        self, values: np.ndarray, errors: np.ndarray, order: np.ndarray
    ) -> UnboundedNotes:
        """Give unbounded outputs their limits and no error, in place, at the times in `order`."""
        if not self.unbounded.singularities:
            return {}
        limits, fields = self.unbounded.limits(self.solution), self.solution.coefficients.shape[2]
        mask = self.unbounded.mask[:, order]
        values[:, :, fields:][mask] = limits[:, order][mask].reshape(-1, *[1] * (values.ndim - 3))
        errors[:, :, fields:][mask] = np.nan
        return self.unbounded.notes(limits)


def _solve_batch(
    solver: Solver,
    inputs: Inputs,
    times: np.ndarray,
    start: Resolution,
    tolerance: Tolerance,
    output_rtol: float,
    max_seconds: float,
) -> _BatchResult:
    problem, fields = inputs.problem, len(inputs.problem.fields)
    initial = inputs.initial_field(start.shape)

    def allowed(solution: Field) -> np.ndarray:
        return allowed_error(tolerance, problem.fields, tolerance_scales(inputs, solution, initial))

    outputs, max_cost = RefinedOutputs(inputs, times, output_rtol), max_seconds / inputs.count
    ratios = outputs.ratios if problem.outputs else None
    refined = refine(solver, inputs, times, start, allowed, max_cost, ratios)
    check_tabulated_fields(problem, refined.solution.coefficients, axis=2)
    answers, error = outputs(refined.solution), refined.error
    if problem.outputs:
        error = np.concatenate([error, outputs.errors(refined)], axis=2)
    sizes = np.concatenate([refined.solution.rms(), answers.rms()], axis=2)
    error = error + _rounding_error(inputs, solver, times) * sizes
    if multipliers(problem) and not problem.domain.steady:  # every level takes that step alike
        error = error + MULTIPLIER_STEP * sizes.max(axis=1, keepdims=True)
    variation = variation_since_start(refined.solution, initial)
    if problem.domain.steady:
        variation = np.maximum(variation, tolerance_scales(inputs, refined.solution, initial)[:, 0])
    variation += 1e-6 * refined.solution.rms().max(axis=1)
    relative = np.sqrt(np.mean(error[..., :fields] ** 2, axis=1)) / variation
    worst = float(np.max(relative * ~refined.zero_fields))
    unbounded = outputs.unbounded(refined)
    error = np.hypot(error, interpolation_errors(refined))
    return _BatchResult(
        refined.solution, answers, error, refined.converged, refined.resolution, worst, unbounded
    )


def _rounding_error(inputs: Inputs, solver: Solver, times: np.ndarray) -> np.ndarray:
    """Return (N or 1, 1, 1), relative. Far from t = 0, a short pulse's length is rounded too."""
    span, switches = solver.problem.domain.time, solver.features.switching_times
    if span.low == 0:  # the second term vanishes, so no events need be found
        return np.full((1, 1, 1), defaults.ROUNDING)
    per_input = input_events(inputs, Interval(span.low, times[-1]))
    gaps = [np.diff(np.unique([span.low, *switches, *events])) for events in per_input]
    shortest = np.array([gap[gap > 1e-13 * abs(span.low)].min(initial=np.inf) for gap in gaps])
    return np.asarray(defaults.ROUNDING + _TIME_ROUNDING * abs(span.low) / shortest)[:, None, None]


def resampling_error(
    resampled: ResampledInputs, solution: Field, outputs: Field | None = None
) -> np.ndarray:
    """Return (N, times, fields + outputs): the error that resampling the inputs leaves.

    The outputs are `outputs`, or else any further fields of the solution.
    """
    initial = resampled.inputs.initial_field(solution.shape).std()[:, None]
    fields = initial.shape[-1]
    outputs = outputs or solution[:, :, fields:]
    sizes = [np.maximum(initial, solution[:, :, :fields].std()), outputs.rms()]
    relative = np.hypot(resampled.interpolation_error, resampled.time_interpolation_error)
    factor = INTERPOLATION_SAFETY_FACTOR * relative[:, None, None]
    return np.asarray(factor * np.concatenate(sizes, axis=-1))
