"""Refining a solver until it meets a tolerance, and stating the error that is left."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kacflow.defaults import solvers as defaults
from kacflow.inputs.batch import Inputs
from kacflow.solvers.fem.rise import rise
from kacflow.solvers.hierarchy import SolveHierarchy, max_grid_points
from kacflow.solvers.scheme import NoSteadyStateError, WorkLimitError
from kacflow.solvers.solver import Resolution, Solver
from kacflow.solvers.zero_fields import find_zero_fields
from kacflow.spaces.field import Field
from kacflow.spaces.grid import max_shape

# From solutions to the error allowed in each snapshot, (N, times, fields).
ToleranceFunction = Callable[[Field], np.ndarray]


@dataclass(frozen=True, eq=False)
class RefinementResult:
    """The finest solve, and those that led to it.

    `error` (N, times, fields) is the change on halving the step, plus that on a finer grid.
    """

    start: Resolution  # of the coarsest of the last three
    resolution: Resolution  # of the finest
    solution: Field
    error: np.ndarray
    converged: bool
    last_three: tuple[Field, Field, Field]  # the solves that the error is from
    hierarchy: SolveHierarchy
    zero_fields: np.ndarray  # (fields,): those that are rightly zero, or hidden
    unresolved_error: np.ndarray  # (N or 1, 1, 1): the relative error that all three missed


def starting_resolution(
    solver: Solver,
    inputs: Inputs,
    times: np.ndarray,
    tolerance: float,
    max_cost: float = defaults.MAX_SOLVE_SECONDS,
) -> Resolution:
    """Return the coarsest resolution that sees the problem's features and the inputs' functions.

    The functions are resolved to the relative `tolerance`. A domain's own mesh starts at order 1
    only if order 3 would take over `max_cost` nominal seconds, since orders 1 and 2 may both miss
    what lies within a thin wall.
    """
    discretisation = solver.discretisation
    axes = len(discretisation.domain.axes)
    functions = [array for array in inputs.values.values() if array.ndim > 1]
    resolving = [discretisation.resolving_shape(array, tolerance) for array in functions]
    min_shape = discretisation.shape_for_counts((defaults.MIN_AXIS_POINTS[axes],) * axes)
    min_steps = solver.min_steps(times)
    if discretisation.is_nested:
        check = Resolution(discretisation.finer_shape(min_shape), 2 * min_steps)
        if check.shape[0] > max_grid_points(solver) or solver.cost(check, times) > max_cost:
            min_shape = solver.features.shape
    shape = discretisation.fit_shape(
        max_shape(min_shape, solver.features.shape, *resolving),
        max_grid_points(solver) / defaults.REFINEMENT_HEADROOM,
    )
    if discretisation.is_nested:  # cells that were split for a feature must not be given up
        shape = max_shape(shape, solver.features.shape)
    phase = solver.scheme.fastest_rate(inputs, shape) * (times[-1] - discretisation.domain.time.low)
    doublings = math.ceil(math.log2(max(1, phase / min_steps / defaults.MAX_PHASE_STEP)))
    return Resolution(shape, min_steps * 2**doublings)


def refine(
    solver: Solver,
    inputs: Inputs,
    times: np.ndarray,
    start: Resolution,
    tolerance: ToleranceFunction,
    max_cost: float,
    output_ratios: Callable[[RefinementResult], np.ndarray] | None = None,
    until: float = math.inf,
) -> RefinementResult:
    """Refine in time and in space until the error is allowed, or a solve would cost too much.

    Args:
        solver: The scheme and the problem.
        inputs: The batch to solve.
        times: The increasing times of the snapshots.
        start: The coarsest resolution.
        tolerance: Gives the allowed error.
        max_cost: Nominal seconds for one solve of one input. Without any finite answer it goes on
            past this, to tell a blow-up from instability.
        output_ratios: Gives the outputs' `error_ratios`, for which it refines while that is cheap.
        until: When to stop once it has an answer, on the monotonic clock.

    Raises:
        SolveError: If there is no solution, or none within the limits.
    """
    solver.scheme.check_inputs(inputs, start.shape)
    hierarchy = SolveHierarchy(solver, inputs, times)
    coarse, result = start, None
    while _is_affordable(hierarchy, coarse, max_cost, result):
        halved, finest = hierarchy.next_levels(coarse)
        try:
            if (retry := hierarchy.retry_resolution(coarse)) is not None:
                coarse = retry
                continue
        except NoSteadyStateError:
            if result and _shows_existence(result):
                break
            if result or math.prod(finest.shape) > defaults.COARSE_MESH_POINTS:
                raise
            coarse = hierarchy.next_levels(finest)[1]
            continue
        except WorkLimitError:
            if result is None:
                raise
            break
        result, ratios = _assess(hierarchy, coarse, tolerance)
        hierarchy.solver = replace(solver, deadline=min(solver.deadline, until))
        if result.converged and output_ratios:
            ratios = output_ratios(result)
        if result.converged and ratios.sum() <= 1:
            break
        in_time, in_space = ratios
        coarse = halved if in_time > in_space else replace(coarse, shape=finest.shape)
    if result is None:
        raise hierarchy.failure_error(coarse)
    if not result.converged:
        result = replace(result, error=result.error * slow_convergence_factor(hierarchy))
    suspect = result.error > defaults.SUSPECT_RTOL * result.solution.rms()
    hierarchy.check_nonsingular((suspect & ~result.zero_fields).any(axis=(1, 2)))
    solver.scheme.check_solution(inputs, result.solution.coefficients, times)
    return _with_shape_error(result, tolerance)


def _with_shape_error(result: RefinementResult, tolerance: ToleranceFunction) -> RefinementResult:
    """Add the error of the curves that stand for the true boundary, which every level shares."""
    relative = defaults.SHAPE_ERROR_FACTOR * result.hierarchy.solver.problem.domain.shape_error
    if not relative:
        return result
    error = relative * np.fmax(
        result.solution.std(), rise(result.hierarchy.inputs, result.solution)
    )
    return replace(
        result,
        error=result.error + error,
        converged=result.converged and bool(np.all(error <= tolerance(result.solution))),
        unresolved_error=result.unresolved_error + relative,
    )


def _is_affordable(
    hierarchy: SolveHierarchy, coarse: Resolution, max_cost: float, result: RefinementResult | None
) -> bool:
    """Return whether to solve `coarse` and its next two levels, given the `result` so far."""
    if result is None:
        is_nested = hierarchy.solver.discretisation.is_nested and not hierarchy.solves
        first = defaults.MAX_PART_SECONDS if is_nested else defaults.FIRST_ANSWER_SECONDS
        limit = max(max_cost, first)
    else:
        limit = max_cost / (defaults.CHEAP_FACTOR if result.converged else 1)
    total_limit = max(
        defaults.TOTAL_COST_FACTOR * limit * hierarchy.inputs.count, defaults.MIN_TOTAL_SECONDS
    )
    halved, finest = hierarchy.next_levels(coarse)
    return (
        hierarchy.within_limits(finest)
        and hierarchy.cost(finest) <= limit
        and hierarchy.total_cost(coarse, halved, finest) <= total_limit
    )


def _shows_existence(result: RefinementResult) -> bool:
    """Return whether a result is accurate enough to show that a steady state exists."""
    return bool(result.error.max() < defaults.EXISTENCE_RTOL * result.solution.std().max())


def _assess(
    hierarchy: SolveHierarchy, coarse: Resolution, tolerance: ToleranceFunction
) -> tuple[RefinementResult, np.ndarray]:
    """Return the result from `coarse` and its next two levels, and its `error_ratios`."""
    solver, inputs, times = hierarchy.solver, hierarchy.inputs, hierarchy.times
    halved, finest = hierarchy.next_levels(coarse)
    first, second, third = (hierarchy.solve(r).solution for r in (coarse, halved, finest))
    in_time, in_space = refinement_errors(solver, first, second, third)
    unresolved = solver.scheme.unresolved_error(inputs, third.coefficients, times)[:, None, None]
    if unresolved.any():
        as_deviation = rise(inputs, third) / defaults.RANGE_IN_DEVIATIONS
        in_space = in_space + unresolved * np.fmax(third.std(), as_deviation)
    zero_fields = find_zero_fields(inputs, third, times, in_time + in_space)
    allowed = np.where(zero_fields, np.inf, tolerance(third) + 1e-10 * third.rms())
    ratios = error_ratios(solver, times, (in_time, in_space), allowed)
    result = RefinementResult(
        start=coarse,
        resolution=finest,
        solution=third,
        error=in_time + in_space,
        converged=hierarchy.is_nonsingular() and bool(ratios.sum() <= 1),
        last_three=(first, second, third),
        hierarchy=hierarchy,
        zero_fields=zero_fields,
        unresolved_error=unresolved,
    )
    return result, ratios


def refinement_errors(
    solver: Solver, first: Field, halved: Field, finest: Field
) -> tuple[np.ndarray, np.ndarray]:
    """Return the errors in time and in space, each (N, times, fields). Their sum is stated.

    `halved` has half the step of `first`, and `finest` has a finer shape too.
    """
    safety_factor = solver.scheme.safety_factor(solver.problem)
    return first.distance(halved), safety_factor * halved.distance(finest)


def slow_convergence_factor(
    hierarchy: SolveHierarchy, transform: Callable[[Field], Field] = lambda solution: solution
) -> np.ndarray:
    """Return (N, times, quantities): all later changes on refining, summed, over the latest one.

    The changes in `transform(solution)` are taken to fall geometrically. The factor is 1 unless
    they fall slowly, as at a singularity, where a quantity may have no limit at all.
    """
    pairs = hierarchy.refinement_pairs()[-3:]
    if len(pairs) < 3:
        return np.ones(1)
    changes = np.array([transform(coarse).distance(transform(fine)) for coarse, fine in pairs])
    ratio = np.min(changes[1:] / (changes[:-1] + 1e-300), axis=0)
    ratio = np.minimum(ratio, defaults.MAX_CONVERGENCE_RATIO)
    return np.where(ratio > defaults.SLOW_CONVERGENCE_RATIO, ratio / (1 - ratio), 1)


def error_ratios(
    solver: Solver, times: np.ndarray, errors: tuple[np.ndarray, ...], allowed: np.ndarray
) -> np.ndarray:
    """Return the largest ratio of each of `errors` to what is allowed, after the initial time."""
    later = times > solver.problem.domain.time.low
    with np.errstate(all="ignore"):
        ratios = [np.nan_to_num(error / np.maximum(allowed, 1e-300))[:, later] for error in errors]
    return np.array([np.minimum(ratio, 1e200).max(initial=0) for ratio in ratios])
