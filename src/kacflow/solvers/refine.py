"""Refining a solver until it meets a tolerance, and stating the error that is left."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kacflow.inputs.batch import Inputs
from kacflow.solvers.hierarchy import SolveHierarchy, max_grid_points
from kacflow.solvers.scheme import NoSteadyStateError, WorkLimitError
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.field import Field
from kacflow.spaces.grid import max_shape
from kacflow.spaces.norms import is_zero_field

ToleranceFunction = Callable[
    [Field], np.ndarray
]  # solutions, to the error allowed in each snapshot

_MAX_PHASE_STEP = 2.0  # that the fastest wave may turn by in one step
_TOTAL_COST_FACTOR, _MIN_TOTAL_COST = (
    1.5,
    3.0,
)  # all solves together, in limits on one; and nominal seconds
_COARSE_POINTS = 500  # points, up to which a mesh may be to blame if it has no steady state
_SLOW_RATIO, _MAX_RATIO = 0.75, 0.99  # ratios of one change on refining to the one before
_EXISTENCE_RTOL = (
    0.01  # of the variation: an error with which coarser solves show that a state exists
)
_CHEAP_FACTOR = 50  # times below the limit on a solve's cost


class DerivedQuantities(NamedTuple):
    """Quantities of the fields, and the error to aim at as a share of their size."""

    evaluate: Callable[[Field], Field]
    rtol: float


@dataclass(frozen=True, eq=False)
class RefinementResult:
    """The finest solve, and those that led to it.

    `error` (N, times, fields) is the change on halving the step, plus that on a finer grid.
    """

    start: Resolution  # of the coarsest of the last three
    resolution: Resolution
    solution: Field
    error: np.ndarray
    converged: bool
    last_three: tuple[Field, Field, Field]  # that the error is from
    hierarchy: SolveHierarchy
    zero_fields: np.ndarray  # (fields,): those that are rightly zero
    unresolved_error: (
        np.ndarray
    )  # (N or 1, 1, 1): the share of error from what all three solves missed


def starting_resolution(
    solver: Solver, inputs: Inputs, times: np.ndarray, tolerance: float
) -> Resolution:
    """The coarsest grid that holds the given functions, and notices the problem's features."""
    discretisation = solver.discretisation
    functions = [array for array in inputs.values.values() if array.ndim > 1]
    held = [discretisation.resolving_shape(array, tolerance) for array in functions]
    least = discretisation.shape_for_counts(
        (16 if len(discretisation.domain.axes) < 3 else 6,) * len(discretisation.domain.axes)
    )
    shape = discretisation.fit_shape(
        max_shape(least, solver.features.shape, *held), max_grid_points(solver) / 5
    )
    fewest = solver.min_steps(times)
    turns = solver.scheme.fastest_rate(inputs, shape) * (times[-1] - discretisation.domain.time.low)
    return Resolution(
        shape, fewest * 2 ** math.ceil(math.log2(max(1, turns / fewest / _MAX_PHASE_STEP)))
    )


def refine(
    solver: Solver,
    inputs: Inputs,
    times: np.ndarray,
    start: Resolution,
    allowance: ToleranceFunction,
    most_cost: float,
    derived: DerivedQuantities | None = None,
    until: float = math.inf,
) -> RefinementResult:
    """Refine in time and in space until the error is allowed, or a solve would cost too much.

    Without any finite answer it goes on past `most_cost`, to tell a blow-up from instability.
    While solves are cheap, it also refines for the sake of any `derived` quantities.
    Once it has an answer, it stops at the time `until` on the monotonic clock.
    """
    solver.scheme.check_inputs(inputs, start.shape)
    ladder = SolveHierarchy(solver, inputs, times)
    coarse, result = start, None
    while True:
        halved, finest = ladder.next_levels(coarse)
        limit = (
            max(most_cost, 30)
            if result is None
            else most_cost / (_CHEAP_FACTOR if result.converged else 1)
        )
        if not ladder.within_limits(finest) or ladder.cost(finest) > limit:
            break
        in_all = max(_TOTAL_COST_FACTOR * limit * inputs.count, _MIN_TOTAL_COST)
        if ladder.total_cost(coarse, halved, finest) > in_all:
            break
        try:
            if (retry := ladder.retry_resolution(coarse)) is not None:
                coarse = retry
                continue
        except NoSteadyStateError:
            if result and result.error.max() < _EXISTENCE_RTOL * result.solution.std().max():
                break
            if result or math.prod(finest.shape) > _COARSE_POINTS:
                raise
            coarse = ladder.next_levels(finest)[1]
            continue
        except WorkLimitError:
            if result is None:
                raise
            break
        three = first, second, third = [ladder.solve(r).solution for r in (coarse, halved, finest)]
        in_time, in_space = refinement_errors(solver, first, second, third)
        unseen = solver.scheme.unresolved_error(inputs, third.coefficients, times)[:, None, None]
        gaps = in_time, in_space + unseen * third.std()
        zero = is_zero_field(third, gaps[0] + gaps[1])
        allowed = np.where(zero, np.inf, allowance(third) + 1e-10 * third.rms())
        excess = _error_ratios(solver, times, gaps, allowed)
        met = ladder.is_nonsingular() and bool(excess.sum() <= 1)
        result = RefinementResult(
            coarse,
            finest,
            third,
            gaps[0] + gaps[1],
            met,
            (first, second, third),
            ladder,
            zero,
            unseen,
        )
        ladder.solver = replace(solver, deadline=min(solver.deadline, until))
        if met and derived:
            *_, finest_own = own = list(map(derived.evaluate, three))
            sizes = finest_own.rms().max(axis=1, keepdims=True)
            excess = _error_ratios(
                solver, times, refinement_errors(solver, *own), derived.rtol * sizes
            )
        if met and excess.sum() <= 1:
            break
        coarse = halved if excess[0] > excess[1] else replace(coarse, shape=finest.shape)
    if result is None:
        raise ladder.failure_error(coarse)
    if not result.converged:
        result = replace(result, error=result.error * slow_convergence_factor(ladder))
    unsure = (result.error > result.solution.rms() / 2) & ~result.zero_fields
    ladder.check_nonsingular(unsure.any(axis=(1, 2)))
    solver.scheme.check_solution(inputs, result.solution.coefficients, times)
    return result


def refinement_errors(
    solver: Solver, first: Field, halved: Field, finest: Field
) -> tuple[np.ndarray, np.ndarray]:
    """(N, times, fields): the errors in time and in space, whose sum is stated."""
    safety_factor = solver.scheme.safety_factor(solver.problem)
    return first.distance(halved), safety_factor * halved.distance(finest)


def slow_convergence_factor(
    ladder: SolveHierarchy, of: Callable[[Field], Field] = lambda solution: solution
) -> np.ndarray:
    """(N, times, quantities): the sum of all later changes on refining, over the latest one.

    It is 1 unless they fall slowly, as at a singularity, where a quantity may have no limit at all.
    """
    pairs = ladder.refinement_pairs()[-3:]
    if len(pairs) < 3:
        return np.ones(1)
    gaps = np.array([of(rough).distance(of(fine)) for rough, fine in pairs])
    ratio = np.minimum(np.min(gaps[1:] / (gaps[:-1] + 1e-300), axis=0), _MAX_RATIO)
    return np.where(ratio > _SLOW_RATIO, ratio / (1 - ratio), 1)


def _error_ratios(
    solver: Solver, times: np.ndarray, gaps: tuple[np.ndarray, ...], allowed: np.ndarray
) -> np.ndarray:
    later = times > solver.problem.domain.time.low
    with np.errstate(all="ignore"):
        shares = [np.nan_to_num(gap / np.maximum(allowed, 1e-300))[:, later] for gap in gaps]
    return np.array([np.minimum(share, 1e200).max(initial=0) for share in shares])
