"""Solving a user's inputs to a tolerance, at the user's own points and times."""

import math
from dataclasses import dataclass

import numpy as np

from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import input_events
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.inputs.user_arrays import INTERPOLATION_SAFETY_FACTOR, ResampledInputs
from kacflow.outputs.compute import check_output_expressions, check_tabulated_fields, with_outputs
from kacflow.outputs.thresholds import maximum_errors, threshold_errors
from kacflow.problem.domain import Interval
from kacflow.problem.settings import Tolerance
from kacflow.solvers.refine import (
    DerivedQuantities,
    RefinementResult,
    refine,
    refinement_errors,
    slow_convergence_factor,
    starting_resolution,
)
from kacflow.solvers.scheme import Scheme
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.boundary import DirichletNodes
from kacflow.spaces.field import Field
from kacflow.spaces.norms import allowed_error, snapshot_scales, variation_since_start
from kacflow.spaces.points import Points

_MAX_SECONDS = 30.0  # nominal, for one solve of one batch
_ROUNDING = 1e-11  # of a solution's size; solves share it, so comparing them does not show it
_TIME_ROUNDING = 4e-15  # of the time itself


@dataclass(frozen=True, eq=False)
class SolveResult:
    values: np.ndarray  # (N, times, fields, *points)
    errors: np.ndarray  # (N, times, fields)
    converged: bool
    finest: Resolution
    relative_error: float  # the largest error of any input and field, as a share of how it varies


def solve(
    scheme: Scheme, given: ResampledInputs, times: np.ndarray, points: Points, tolerance: Tolerance
) -> SolveResult:
    """Each batch is refined for itself. The times may come in any order."""
    inputs, problem = given.inputs, given.inputs.problem
    scheme.check(problem)
    check_output_expressions(problem)
    for name, history in inputs.histories.items():
        history.check_covers(times.max(), name)
    rtol = tolerance.relative or 1e-4
    solver = Solver(scheme, problem, find_feature_scales(inputs, times.max()), rtol)
    increasing, order = np.unique(times, return_inverse=True)
    detail = (
        min(tolerance.relative or 1e-6, 1e-4) / 10
        if scheme.compiles
        else tolerance.relative or 1e-3
    )
    start = starting_resolution(solver, inputs, increasing, detail)
    size = 2 * solver.batch_size(start.shape) if len(times) <= 100 else 1
    values = np.empty((inputs.count, len(times), len(problem.result_names), *points.shape))
    errors = np.empty(values.shape[:3])
    met, finest, worst = True, start, 0.0
    for first in range(0, inputs.count, size):
        rows = slice(first, first + size)
        batch = inputs[rows]
        initial = batch.initial_field(start.shape)

        def allowance(solution: Field, initial: Field = initial) -> np.ndarray:
            return allowed_error(tolerance, problem.fields, snapshot_scales(solution, initial))

        def outputs(solution: Field, batch: Inputs = batch) -> Field:
            return with_outputs(batch, solution, increasing)[:, :, len(problem.fields) :]

        derived = DerivedQuantities(outputs, rtol) if problem.outputs else None
        most_cost = _MAX_SECONDS / batch.count
        refined = refine(solver, batch, increasing, start, allowance, most_cost, derived)
        check_tabulated_fields(problem, refined.solution.coefficients, axis=2)
        answer = with_outputs(batch, refined.solution, increasing)
        error, fields = refined.error, len(problem.fields)
        if derived:
            of_outputs = _output_errors(refined, derived, answer[:, :, fields:])
            error = np.concatenate([error, of_outputs], axis=2)
        error = error + _rounding_error(batch, solver, increasing) * answer.rms()
        varies = variation_since_start(refined.solution, initial)
        varies += 1e-6 * refined.solution.rms().max(axis=1)
        shares = np.sqrt(np.mean(error[..., :fields] ** 2, axis=1)) / varies
        worst = max(worst, float(np.max(shares * ~refined.zero_fields)))
        values[rows] = answer.at(points)[:, order]
        errors[rows] = np.hypot(error, resampling_error(given[rows], answer))[:, order]
        met &= refined.converged
        finest = max(finest, refined.resolution, key=lambda r: (math.prod(r.shape), r.steps))
    values = inputs.apply_dirichlet(values, times, DirichletNodes.from_points(points, problem))
    return SolveResult(values, errors, met, finest, worst)


def _output_errors(
    refined: RefinementResult, derived: DerivedQuantities, outputs: Field
) -> np.ndarray:
    """(N, times, outputs), for those of the finest solve."""
    ladder = refined.hierarchy
    first, halved = map(derived.evaluate, refined.last_three[:2])
    error = np.add(*refinement_errors(ladder.solver, first, halved, outputs))
    if (unmet := error > derived.rtol * outputs.rms()).any():
        error = np.where(unmet, error * slow_convergence_factor(ladder, derived.evaluate), error)
    error = error + refined.unresolved_error * outputs.rms()
    solved = ladder.inputs, refined.solution, ladder.times
    return np.asarray(error + threshold_errors(*solved) + maximum_errors(*solved))


def _rounding_error(inputs: Inputs, solver: Solver, times: np.ndarray) -> np.ndarray:
    """(N or 1, 1, 1), as a share. Far from t = 0, a short pulse's length is rounded too."""
    span, shared = solver.problem.domain.time, solver.features.switching_times
    if span.low == 0:  # the second term vanishes, so no events need be found
        return np.full((1, 1, 1), _ROUNDING)
    own = input_events(inputs, Interval(span.low, times[-1]))
    gaps = [np.diff(np.unique([span.low, *shared, *events])) for events in own]
    shortest = np.array([gap[gap > 1e-13 * abs(span.low)].min(initial=np.inf) for gap in gaps])
    return np.asarray(_ROUNDING + _TIME_ROUNDING * abs(span.low) / shortest)[:, None, None]


def resampling_error(given: ResampledInputs, solution: Field) -> np.ndarray:
    """Return (N, times, fields + outputs): the error that resampling the inputs leaves."""
    initial = given.inputs.initial_field(solution.shape).std()[:, None]
    fields = initial.shape[-1]
    sizes = [np.maximum(initial, solution[:, :, :fields].std()), solution[:, :, fields:].rms()]
    relative = np.hypot(given.interpolation_error, given.time_interpolation_error)[:, None, None]
    return np.asarray(INTERPOLATION_SAFETY_FACTOR * relative * np.concatenate(sizes, axis=-1))
