"""What a budget buys: the error to aim at, the surrogate's grid, and the pilot study's solves."""

import math
from dataclasses import replace

import numpy as np

from kacflow import limits
from kacflow.defaults import chaos, waves
from kacflow.defaults import pilot as defaults
from kacflow.inputs.batch import Inputs
from kacflow.inputs.high_rank import what_moves
from kacflow.inputs.length_scales import family_shape
from kacflow.problem.forms.flux import is_coupled
from kacflow.problem.forms.matching import has_waves
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.problem import Problem
from kacflow.solvers import default_scheme
from kacflow.solvers.fem.expandable import budget_per_solve, uses_few_solves, uses_polynomial_chaos
from kacflow.solvers.fem.rise import tolerance_scales
from kacflow.solvers.refine import RefinementResult, starting_resolution
from kacflow.solvers.scheme import TimeSegment
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.choice import discretise
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.norms import ROUNDING

NEURAL_FIELD = "neural-field"


def has_network_settings(problem: Problem) -> bool:
    """Return whether the settings name a network, or size one that is no neural field."""
    keys = {"network", "hops", "modes", "trunk", "branch", "derivative_weight"}
    return any(getattr(problem.settings, key) for key in keys)


def why_neural_field(problem: Problem) -> str | None:
    """Return why a neural field is the default network, if the problem's text says so."""
    is_regression = problem.settings.method in (None, "feynman-kac", "supervised")
    if not is_regression or has_network_settings(problem) or uses_few_solves(problem):
        return None
    return what_moves(problem)


def uses_neural_field(problem: Problem) -> bool:
    """Return whether the network is known to be a neural field before anything is solved."""
    return problem.settings.network == NEURAL_FIELD or bool(why_neural_field(problem))


def attainable_rtol(problem: Problem, work_budget: float) -> float:
    """Return the relative error that training reaches on such problems with this budget."""
    if is_projected_wave(problem):
        by_axes = waves.RTOL
    elif uses_few_solves(problem):
        is_plane = is_plane_system_in_time(problem)
        by_axes = defaults.PLANE_SYSTEM_RTOL if is_plane else defaults.REDUCED_BASIS_RTOL
    elif not is_linear(problem):
        steady = problem.domain.steady
        by_axes = defaults.NONLINEAR_STEADY_RTOL if steady else defaults.NONLINEAR_RTOL
    elif discretise(problem).is_spectral:
        by_axes = defaults.LINEAR_SPECTRAL_RTOL
    else:
        by_axes = defaults.LINEAR_ELEMENT_RTOL
    factor = min(defaults.MAX_RTOL_FACTOR, math.sqrt(defaults.REFERENCE_SECONDS / work_budget))
    return by_axes[len(problem.domain.axes)] * factor


def is_projected_wave(problem: Problem) -> bool:
    """Return whether the model will be exact in time, though its reference solves are not."""
    return uses_few_solves(problem) and has_waves(problem)


def max_surrogate_points(problem: Problem, work_budget: float) -> int:
    """Return the most points that the surrogate's grid should have."""
    spectral = discretise(problem).is_spectral
    if has_dear_solves(problem):
        return _affordable_points(problem, work_budget)
    by_axes = defaults.MAX_GRID_POINTS if spectral else defaults.MAX_MESH_NODES
    points = by_axes[len(problem.domain.axes)]
    if problem.time_inputs:
        points //= defaults.HISTORY_GRID_DIVISOR
    if uses_neural_field(problem) and not spectral:
        return max(points, _affordable_points(problem, work_budget))
    growth = max(1, work_budget / defaults.GRID_GROWTH_SECONDS)
    return min(int(points * growth), limits.TRAINING_GRID_POINTS)


def has_dear_solves(problem: Problem) -> bool:
    """Return whether the solves, and not the network, limit how fine the surrogate can be."""
    discretisation = discretise(problem)
    is_solid = len(problem.domain.axes) == 3 and not discretisation.is_spectral
    return is_solid or discretisation.is_nested


def is_plane_system_in_time(problem: Problem) -> bool:
    """Return whether it is one on nested levels. The coarsest may then be 10% wrong."""
    is_plane = len(problem.domain.axes) == 2 and discretise(problem).is_nested
    return is_plane and is_coupled(problem) and not problem.domain.steady


def _needed_solves(problem: Problem) -> float:
    """Return how many solves on the surrogate's level the work budget should buy."""
    if uses_polynomial_chaos(problem):
        solves = chaos.SOLVES_PER_INPUT * len(problem.scalar_inputs)
        return solves * budget_per_solve(problem) + defaults.MIN_CALIBRATION_SAMPLES
    if uses_few_solves(problem) and is_coupled(problem) and not problem.domain.steady:
        return defaults.SOLVES_FOR_A_SYSTEMS_BASIS
    if uses_few_solves(problem):
        return defaults.SOLVES_FOR_A_REDUCED_BASIS
    if uses_neural_field(problem):
        each = defaults.FIELD_SOLVES_PER_INPUT[len(problem.domain.axes)]
        factor = defaults.STEADY_FIELD_SOLVE_FACTOR if problem.domain.steady else 1
        return each * factor * max(defaults.MIN_COUNTED_INPUTS, len(problem.random))
    if is_plane_system_in_time(problem):
        return defaults.PLANE_SOLVES_FOR_A_NETWORK
    return defaults.SOLVES_FOR_A_NETWORK


def _affordable_points(problem: Problem, work_budget: float) -> int:
    """Return the nodes of the finest level on which the budget buys enough solves."""
    discretisation, span = discretise(problem), problem.domain.time
    solves = _needed_solves(problem)
    segments = [TimeSegment(span.low, span.high, defaults.TYPICAL_STEPS)]
    shape = discretisation.coarsest_shape
    while True:
        finer = discretisation.fit_shape(tuple(size + 1 for size in shape))
        if not math.prod(shape) < math.prod(finer) <= limits.TRAINING_GRID_POINTS:
            return math.prod(shape)
        if solves * default_scheme(problem).cost(problem, finer, segments, 1) > work_budget:
            return math.prod(shape)
        shape = finer


def projected_shape(reference: RefinementResult, rtol: float, work_budget: float) -> Shape:
    """Return the coarsest solved level that is accurate, or else the finest that is affordable.

    A model that is built from few solves has their level's error, and a neural field little more.
    """
    hierarchy, finest = reference.hierarchy, reference.solution
    inputs = hierarchy.inputs
    scales = tolerance_scales(inputs, finest, inputs.initial_field(finest.shape)) + 1e-300
    latest = {resolution.shape: field for resolution, field in hierarchy.finite_solves().items()}
    # A projected wave has no error in time, so its levels are compared at equal steps.
    pairs = hierarchy.refinement_pairs() if is_projected_wave(inputs.problem) else []
    next_finer = {coarse.shape: (coarse, fine) for coarse, fine in pairs}
    chosen, *finer = sorted(latest, key=math.prod)
    for shape in finer:
        cost = hierarchy.cost(Resolution(shape, defaults.TYPICAL_STEPS))
        own, better = next_finer.get(chosen, (latest[chosen], finest))
        error = np.mean(own.distance(better) * ~reference.zero_fields / scales)
        is_large = math.prod(shape) > limits.TRAINING_GRID_POINTS
        if is_large or _needed_solves(inputs.problem) * cost > work_budget:
            break
        if error <= rtol / defaults.SOLUTION_GRID_MARGIN:
            break
        chosen = shape
    return chosen


def shape_for_inputs(problem: Problem, target_rtol: float, max_points: int) -> Shape:
    """Return the grid that the user asked for, or that holds the family's inputs."""
    discretisation, requested = discretise(problem), problem.settings.grid
    if requested and discretisation.is_spectral:
        return requested
    shape = family_shape(problem, target_rtol / defaults.INPUT_GRID_MARGIN, max_points)
    if not requested:
        return shape
    # On finite elements the request is a floor, since they hold less than as many waves do.
    floor = discretisation.shape_for_counts(tuple(int(count / 1.5) for count in requested))
    return discretisation.fit_shape(max_shape(shape, floor))


def wave_samples(solver: Solver, shape: Shape, rng: np.random.Generator) -> tuple[Inputs, Shape]:
    """Return the pilot's samples for a projected wave, and the first level that holds them.

    They are finer than any model. On its own level they would have a kink at every cell, which
    each finer solve would carry along.
    """
    problem, discretisation = solver.problem, solver.discretisation
    assert solver.rtol is not None
    fine = discretisation.finer_shape(shape)
    samples = Inputs.sample(problem, fine, sample_count(problem), rng)
    if problem.settings.grid or discretisation.is_nested:
        return samples, shape
    initial = samples.initial_field(fine)
    allowed = np.mean(solver.rtol * initial.std() + ROUNDING * initial.rms(), axis=0)
    level = discretisation.fit_shape(
        max_shape(discretisation.coarsest_shape, solver.features.shape)
    )
    while math.prod(level) < math.prod(shape):
        if np.all(initial.distance(initial.resize(level)).mean(axis=0) <= allowed):
            return samples, level
        level = discretisation.finer_shape(level)
    return samples, shape


def sample_count(problem: Problem) -> int:
    """Return how many samples the pilot study draws."""
    if len(problem.domain.axes) == 1:
        return waves.PILOT_SAMPLES_ON_A_LINE if has_waves(problem) else defaults.SAMPLES_ON_A_LINE
    spectral = discretise(problem).is_spectral
    return defaults.SAMPLES_ON_A_GRID if spectral else defaults.SAMPLES_ON_A_MESH


def min_calibration_samples(problem: Problem) -> int:
    """Return the fewest solves from which an error is stated."""
    if uses_neural_field(problem):
        return defaults.MIN_FIELD_CALIBRATION_SAMPLES
    # No two inputs share a convolution's factorisations.
    is_plane_history = len(problem.domain.axes) == 2 and bool(problem.time_inputs)
    is_few = uses_few_solves(problem) and (has_dear_solves(problem) or is_plane_history)
    return defaults.MIN_DEAR_CALIBRATION_SAMPLES if is_few else defaults.MIN_CALIBRATION_SAMPLES


def solve_fraction(problem: Problem) -> float:
    """Return the fraction of the work budget that the pilot's finest solve may take."""
    if uses_polynomial_chaos(problem):  # more than a level past the model's would add nothing
        one_level_more = chaos.PILOT_COST_RATIO * sample_count(problem) / _needed_solves(problem)
        return min(one_level_more, defaults.DEAR_SOLVE_FRACTION)
    is_dear = has_dear_solves(problem) or uses_few_solves(problem)
    return defaults.DEAR_SOLVE_FRACTION if is_dear else defaults.SOLVE_FRACTION


def first_solves(
    solver: Solver, inputs: Inputs, times: np.ndarray, shape: Shape, work_budget: float
) -> tuple[Inputs, Resolution]:
    """Return the pilot's samples and first resolution. Dear solves get fewer samples and steps."""
    discretisation, problem = solver.discretisation, solver.problem
    max_cost = solve_fraction(problem) * work_budget / inputs.count
    held = replace(inputs, values={}) if is_projected_wave(problem) else inputs  # by `shape`
    start = starting_resolution(solver, held, times, 1, max_cost)
    if discretisation.is_nested and uses_few_solves(problem) and not problem.domain.steady:
        start = _past_order_one(solver, inputs, times, start, work_budget)
    start = replace(start, shape=max_shape(start.shape, discretisation.fit_shape(shape)))
    is_dear = has_dear_solves(problem) and first_check_cost(solver, start, times) > max_cost
    if uses_neural_field(problem):
        allowed = defaults.FIELD_CHECK_FRACTION * work_budget / inputs.count
        is_dear |= first_check_cost(solver, start, times) > allowed
    if is_dear or is_plane_system_in_time(problem):
        # A wave needs its steps, and they cost little beside the factorisations.
        steps = 2 * start.steps if is_projected_wave(problem) else start.steps // 2
        return inputs[: defaults.SAMPLES_WHEN_DEAR], replace(start, steps=steps)
    return inputs, replace(start, steps=start.steps // 2) if uses_neural_field(problem) else start


def _past_order_one(
    solver: Solver, inputs: Inputs, times: np.ndarray, start: Resolution, work_budget: float
) -> Resolution:
    """Return order 2 in place of a start at order 1, if `FIRST_CHECK_FRACTION` buys its check.

    A solve may take several times its nominal cost, as with latent heat, so one is tried.
    """
    allowed = defaults.FIRST_CHECK_FRACTION * work_budget
    if starting_resolution(solver, inputs, times, 1, allowed) == start:
        return start
    solver.scheme.check_inputs(inputs, start.shape)
    trial = solver.march(inputs[:1], times, replace(start, steps=start.steps // 2))
    return starting_resolution(solver, inputs, times, 1, allowed / trial.work_ratio)


def first_check_cost(solver: Solver, start: Resolution, times: np.ndarray) -> float:
    """Return the nominal seconds of the solve that first gives one sample an error."""
    finer = solver.discretisation.finer_shape(start.shape)
    return solver.cost(Resolution(finer, 2 * start.steps), times)
