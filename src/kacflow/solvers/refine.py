"""Refining a solver until it meets a tolerance, and stating the error that is left."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kacflow.solvers.ladder import Ladder, most_points
from kacflow.solvers.march import Resolution, Solver
from kacflow.solvers.scheme import NoSteadyStateError, WorkLimitError
from kacflow.space.grid import largest
from kacflow.space.inputs import Inputs
from kacflow.space.measures import is_zero

Allowance = Callable[[np.ndarray], np.ndarray]  # solutions, to the error allowed in each frame

_RADIANS = 2.0  # that the fastest wave may turn by in one step
_IN_ALL, _LEAST_IN_ALL = 1.5, 3.0  # all solves together, in limits on one; and nominal seconds
_COARSE = 500  # points, up to which a mesh may be to blame if it has no steady state
_SLOW, _NO_LIMIT = 0.75, 0.99  # ratios of one change on refining to the one before
_NEARLY = 0.01  # of the variation: an error with which coarser solves show that a state exists
_CHEAP = 50  # times below the limit on a solve's cost


class Derived(NamedTuple):
    """Quantities of the fields, and the error to aim at as a share of their size."""

    of: Callable[[np.ndarray], np.ndarray]
    rtol: float


@dataclass(frozen=True, eq=False)
class Refined:
    """The finest solve, and those that led to it.

    `error` (N, times, fields) is the change on halving the step, plus that on a finer grid.
    """

    start: Resolution  # of the coarsest of the last three
    resolution: Resolution
    values: np.ndarray
    error: np.ndarray
    met: bool
    last_three: tuple[np.ndarray, np.ndarray, np.ndarray]  # that the error is from
    ladder: Ladder
    zero: np.ndarray  # (fields,): those that are rightly zero
    unseen: np.ndarray  # (N or 1, 1, 1): the share of error from what all three solves missed


def starting_resolution(
    solver: Solver, inputs: Inputs, times: np.ndarray, tolerance: float
) -> Resolution:
    """The coarsest grid that holds the given functions, and notices the problem's features."""
    space = solver.space
    functions = [array for array in inputs.values.values() if array.ndim > 1]
    held = [space.resolving_shape(array, tolerance) for array in functions]
    least = space.noticing((16 if len(space.domain.axes) < 3 else 6,) * len(space.domain.axes))
    shape = space.fit(largest(least, solver.features.shape, *held), most_points(solver) / 5)
    fewest = solver.fewest_steps(times)
    turns = solver.scheme.fastest_rate(inputs, shape) * (times[-1] - space.domain.time.low)
    return Resolution(shape, fewest * 2 ** math.ceil(math.log2(max(1, turns / fewest / _RADIANS))))


def refine(
    solver: Solver,
    inputs: Inputs,
    times: np.ndarray,
    start: Resolution,
    allowance: Allowance,
    most_cost: float,
    derived: Derived | None = None,
    until: float = math.inf,
) -> Refined:
    """Refine in time and in space until the error is allowed, or a solve would cost too much.

    Without any finite answer it goes on past `most_cost`, to tell a blow-up from instability.
    While solves are cheap, it also refines for the sake of any `derived` quantities.
    Once it has an answer, it stops at the time `until` on the monotonic clock.
    """
    solver.scheme.check_inputs(inputs, start.shape)
    ladder = Ladder(solver, inputs, times)
    coarse, result = start, None
    while True:
        halved, finest = ladder.above(coarse)
        limit = max(most_cost, 30) if result is None else most_cost / (_CHEAP if result.met else 1)
        if not ladder.fits(finest) or ladder.cost(finest) > limit:
            break
        in_all = max(_IN_ALL * limit * inputs.count, _LEAST_IN_ALL)
        if ladder.total_cost(coarse, halved, finest) > in_all:
            break
        try:
            if (retry := ladder.after_loss(coarse)) is not None:
                coarse = retry
                continue
        except NoSteadyStateError:
            if result and result.error.max() < _NEARLY * solver.space.spread(result.values).max():
                break
            if result or math.prod(finest.shape) > _COARSE:
                raise
            coarse = ladder.above(finest)[1]
            continue
        except WorkLimitError:
            if result is None:
                raise
            break
        three = first, second, third = [ladder.solve(r).values for r in (coarse, halved, finest)]
        in_time, in_space = changes(solver, first, second, third)
        unseen = solver.scheme.unseen(inputs, third, times)[:, None, None]
        gaps = in_time, in_space + unseen * solver.space.spread(third)
        zero = is_zero(solver.space, third, gaps[0] + gaps[1])
        allowed = np.where(zero, np.inf, allowance(third) + 1e-10 * solver.space.rms(third))
        excess = _excess(solver, times, gaps, allowed)
        met = ladder.is_regular() and bool(excess.sum() <= 1)
        result = Refined(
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
            *_, finest_own = own = list(map(derived.of, three))
            sizes = solver.space.rms(finest_own).max(axis=1, keepdims=True)
            excess = _excess(solver, times, changes(solver, *own), derived.rtol * sizes)
        if met and excess.sum() <= 1:
            break
        coarse = halved if excess[0] > excess[1] else replace(coarse, shape=finest.shape)
    if result is None:
        raise ladder.unsolved(coarse)
    if not result.met:
        result = replace(result, error=result.error * slowness(ladder, np.asarray))
    unsure = (result.error > solver.space.rms(result.values) / 2) & ~result.zero
    ladder.refuse_singular(unsure.any(axis=(1, 2)))
    solver.scheme.check_solution(inputs, result.values, times)
    return result


def changes(
    solver: Solver, first: np.ndarray, halved: np.ndarray, finest: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(N, times, fields): the errors in time and in space, whose sum is stated."""
    space, caution = solver.space, solver.scheme.caution(solver.problem)
    return space.distance(first, halved), caution * space.distance(halved, finest)


def slowness(ladder: Ladder, of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """(N, times, quantities): the sum of all later changes on refining, over the latest one.

    It is 1 unless they fall slowly, as at a singularity, where a quantity may have no limit at all.
    """
    pairs = ladder.refinements()[-3:]
    if len(pairs) < 3:
        return np.ones(1)
    gaps = np.array([ladder.solver.space.distance(of(rough), of(fine)) for rough, fine in pairs])
    ratio = np.minimum(np.min(gaps[1:] / (gaps[:-1] + 1e-300), axis=0), _NO_LIMIT)
    return np.where(ratio > _SLOW, ratio / (1 - ratio), 1)


def _excess(
    solver: Solver, times: np.ndarray, gaps: tuple[np.ndarray, ...], allowed: np.ndarray
) -> np.ndarray:
    later = times > solver.problem.domain.time.low
    with np.errstate(all="ignore"):
        shares = [np.nan_to_num(gap / np.maximum(allowed, 1e-300))[:, later] for gap in gaps]
    return np.array([np.minimum(share, 1e200).max(initial=0) for share in shares])
