"""The calibration and validation sets: fresh samples, solved accurately, to measure errors on.

The training targets come from another solver or a coarser mesh, so their own error counts too.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from kacflow.data.dataset import Dataset, SolvedBatch
from kacflow.data.generate import SampleQuota, collect_dataset, solve_family
from kacflow.data.pilot import PilotStudy, TunedSolver
from kacflow.data.sizing import is_projected_wave, min_calibration_samples, uses_neural_field
from kacflow.data.times import graded_times
from kacflow.data.user_solutions import user_dataset
from kacflow.defaults import pilot as defaults
from kacflow.defaults import waves
from kacflow.errors import InputError, SolveError
from kacflow.estimators.operators.conformal import few_sample_factor
from kacflow.estimators.operators.metrics import ErrorMetrics, predict_latent
from kacflow.estimators.operators.other_shapes import errors_on_other_shapes
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import input_events
from kacflow.models.operator import Operator
from kacflow.outputs.boundary_terms import has_boundary_terms
from kacflow.outputs.compute import with_outputs_on
from kacflow.outputs.snapshots import thresholds_in
from kacflow.outputs.thresholds import junction_errors, maximum_errors, threshold_errors
from kacflow.problem.language.symbolic import names_in
from kacflow.spaces.grid import max_shape
from kacflow.spaces.norms import interpolate_profile, variation_factor
from kacflow.training.budget import Budget

_USER_BATCH_SIZE = 16

ReferenceSet = Dataset[SolvedBatch]
SetSolver = Callable[[PilotStudy, TunedSolver, Budget, np.random.Generator], ReferenceSet]


def calibration_from_user(solved: SolvedBatch, pilot: PilotStudy) -> ReferenceSet:
    """Return the calibration set of the user's own solutions that were held out."""
    starts = range(0, solved.inputs.count, _USER_BATCH_SIZE)
    return user_dataset([solved[start : start + _USER_BATCH_SIZE] for start in starts], pilot)


def reference_solver(pilot: PilotStudy, budget: Budget) -> TunedSolver:
    """Tune the pilot's own scheme to be several times as accurate as the error aimed at.

    Raises:
        SolveError: No resolution is stable.
        InputError: The fewest solves that calibrate an error would take all of a new run's seconds.
    """
    scheme = pilot.solver.scheme
    margin = (
        defaults.SPECTRAL_REFERENCE_MARGIN
        if scheme.is_spectral
        else defaults.ELEMENT_REFERENCE_MARGIN
    )
    max_cost = defaults.CALIBRATION_FRACTION * budget.work_budget / defaults.MIN_CALIBRATION_SAMPLES
    count = min_calibration_samples(pilot.problem)
    if is_projected_wave(pilot.problem):
        max_cost = waves.CALIBRATION_FRACTION * budget.work_budget / count
        solver = pilot.tune_steps(waves.STEP_MARGIN, max_cost)
    else:
        solver = pilot.tune(scheme, pilot.target_rtol / margin, max_cost)
    if _misses_mesh_error(pilot, solver):
        solver = pilot.tune(scheme, defaults.MIN_IMPROVEMENT * solver.relative_error, max_cost)
    if not solver.stable and pilot.discretisation.is_nested and np.isfinite(solver.relative_error):
        raise SolveError(
            f"The mesh's own error is {solver.relative_error:.0%} of how the solution varies, so "
            "nothing was trained. Give more --seconds. If a `where` or a table jumps inside the "
            "mesh's cells, give each side a region or a surface of its own."
        )
    if not solver.stable:
        raise SolveError(f"The {scheme.name} solver finds no stable resolution for this problem.")
    is_new_timed_run = budget.steps is None and budget.saved_work_budget is None
    if is_new_timed_run and (needed := count * solver.cost) > budget.seconds:
        raise InputError(
            f"{budget.seconds:g} seconds are too few: the {count} solves that calibrate "
            f"the error take about {needed:.0f} alone. Try --seconds {5 * needed:.0f}."
        )
    return solver


def _misses_mesh_error(pilot: PilotStudy, solver: TunedSolver) -> bool:
    """Return whether its solves, on the model's own level, hide how that errs on each shape."""
    has_shapes = bool(pilot.problem.deformation) and pilot.problem.domain.steady
    return has_shapes and solver.resolution.shape == pilot.shape


def solve_calibration(
    pilot: PilotStudy, solver: TunedSolver, budget: Budget, rng: np.random.Generator
) -> ReferenceSet:
    """Solve the samples that calibrate the error. They take no part in training, or its end."""
    has_events = bool(pilot.solver.features.max_input_events)
    snapshots = len(pilot.times) + defaults.EVENT_SNAPSHOTS * has_events
    sample_bytes = 8 * snapshots * len(pilot.problem.fields) * np.prod(solver.resolution.shape)
    in_time = defaults.CALIBRATION_FRACTION * budget.work_budget / solver.cost
    affordable = min(in_time, defaults.MAX_CALIBRATION_BYTES / sample_bytes)
    fraction = defaults.DEAR_CALIBRATION_FRACTION
    if is_trained := uses_neural_field(pilot.problem):
        fraction = defaults.FIELD_CALIBRATION_FRACTION
    if_dear = fraction * budget.work_budget / solver.cost
    fewest = min_calibration_samples(pilot.problem)
    min_count = int(np.clip(if_dear, fewest, defaults.MIN_CALIBRATION_SAMPLES))
    count = int(np.clip(affordable, min_count, defaults.MAX_CALIBRATION_SAMPLES))
    is_dear = fewest < defaults.MIN_CALIBRATION_SAMPLES and not is_trained
    deadline = defaults.DEAR_CALIBRATION_DEADLINE if is_dear else defaults.CALIBRATION_DEADLINE
    quota = SampleQuota(count, fewest, budget.deadline(deadline))
    dataset = _solve_set(pilot, solver, quota, rng)
    errors = dataset.discretisation_error
    if pilot.problem.outputs:
        errors = np.hstack([errors, _output_errors(pilot, solver)])
    if _misses_mesh_error(pilot, solver):
        errors = np.fmax(errors, errors_on_other_shapes(pilot, solver, dataset.batches))
    return replace(dataset, discretisation_error=errors)


def _output_errors(pilot: PilotStudy, tuned: TunedSolver) -> np.ndarray:
    """Return the error (times, outputs) of a solver's outputs, on the pilot's worst sample.

    A mesh is refined for the fields, and a flux or a steep function of them converges later. So
    the finest solve's own error is taken as the whole of its last change in space.
    """
    inputs, times, problem = pilot.inputs, pilot.times, pilot.problem
    shape = max_shape(tuned.resolution.shape, pilot.reference.resolution.shape)
    with np.errstate(all="ignore"):
        own, first, halved, finest = (
            with_outputs_on(inputs, solution, times, shape)[:, :, len(problem.fields) :]
            for solution in (tuned.solution, *pilot.reference.last_three)
        )
        in_time = first.distance(halved) / defaults.REFINEMENT_GAIN
        errors = own.distance(finest) + halved.distance(finest) + in_time
        finest_solve = inputs, pilot.reference.solution, times
        errors += junction_errors(*finest_solve)
        if pilot.discretisation.is_nested:  # its levels may all miss a jump or a peak alike
            errors += threshold_errors(*finest_solve) + maximum_errors(*finest_solve)
            # Other outputs get the error of the shape through that of the fields.
            is_apart = [
                has_boundary_terms(output, problem) or not names_in(output) & set(problem.fields)
                for output in problem.outputs.values()
            ]
            errors += pilot.reference.unresolved_error * finest.rms() * is_apart
    # A threshold that flips for one sample says nothing of the others, and is moved for each.
    is_smooth = [not thresholds_in(output, problem) for output in problem.outputs.values()]
    return np.asarray(pilot.worst_error(np.nan_to_num(errors, posinf=0)) * is_smooth)


def answered_part(operator: Operator, calibration: ReferenceSet) -> ReferenceSet:
    """Return the set less the few samples, if any, that the operator has no finite answer for.

    Such an input is never trusted, so its error is not the operator's to state.
    """
    kept = []
    for batch in calibration.batches:
        with np.errstate(all="ignore"):
            latent = predict_latent(operator, batch).reshape(batch.inputs.count, -1)
        is_finite = np.isfinite(latent).all(axis=1)
        if is_finite.any():
            kept.append(batch if is_finite.all() else batch[np.flatnonzero(is_finite)])
    answered = replace(calibration, batches=kept)
    is_most = answered.count >= (1 - defaults.MAX_UNANSWERED) * calibration.count
    return answered if is_most else calibration


def with_discretisation_error(
    metrics: ErrorMetrics, calibration: ReferenceSet, pilot: PilotStudy
) -> ErrorMetrics:
    """Add the solves' own error to those measured against them, where it may be the larger."""
    if calibration.typical_variation is None:
        return metrics
    own = []
    for batch in calibration.batches:
        typical, error = (
            interpolate_profile(batch.times, pilot.times, profile)
            for profile in (calibration.typical_variation, calibration.discretisation_error)
        )
        own.append(variation_factor(batch.solution.std(), typical) * error)
    error = np.hypot(few_sample_factor(calibration.count) * metrics.error, np.concatenate(own))
    return replace(metrics, error=error, max_error=np.maximum(metrics.max_error, error))


def solve_validation(
    pilot: PilotStudy, solver: TunedSolver, budget: Budget, rng: np.random.Generator
) -> ReferenceSet:
    """Solve the samples on which training decides that a tolerance is met."""
    deadline = budget.deadline(defaults.VALIDATION_DEADLINE)
    quota = SampleQuota(defaults.VALIDATION_SAMPLES, defaults.MIN_VALIDATION_SAMPLES, deadline)
    return _solve_set(pilot, solver, quota, rng)


def _solve_set(
    pilot: PilotStudy, solver: TunedSolver, quota: SampleQuota, rng: np.random.Generator
) -> ReferenceSet:
    batches = solve_family(pilot, solver, partial(_sample_times, pilot), quota, rng)
    return collect_dataset(batches, solver)


def _sample_times(pilot: PilotStudy, inputs: Inputs, rng: np.random.Generator) -> np.ndarray:
    """The error peaks around a switch, so some times lie close to the inputs' own."""
    span, count = pilot.problem.domain.time, defaults.EVENT_SNAPSHOTS
    times = graded_times(pilot.problem, defaults.SNAPSHOTS, rng.uniform(0.1, 0.9))
    if not pilot.solver.features.max_input_events:
        return times
    events = np.concatenate([rng.uniform(span.low, span.high, 1), *input_events(inputs, span)])
    offsets = rng.choice([-1, 1], count) * 10 ** rng.uniform(*defaults.EVENT_LOG_DISTANCES, count)
    fractions = (rng.choice(events, count) - span.low) / span.length + offsets
    reflected = 1 - np.abs(1 - np.abs(fractions))  # back into the span
    return np.sort([*times, *span.low + span.length * reflected])
