"""Refining a solver until it meets a tolerance, and stating the error that is left."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kacflow import limits
from kacflow.errors import SolveError
from kacflow.solvers.march import Resolution, Solver, Trajectories
from kacflow.space.grid import describe, largest
from kacflow.space.inputs import Inputs

Allowance = Callable[[np.ndarray], np.ndarray]  # solutions, to the error allowed in each frame

_SAME_TIME = 0.03  # how closely blow-up times must agree, as a share of the time elapsed


@dataclass(frozen=True, eq=False)
class Refined:
    """The finest solve, and the finite ones that led to it.

    `error` (N, times, fields) is the change on halving the step, plus that on a finer grid.
    """

    resolution: Resolution
    values: np.ndarray
    error: np.ndarray
    met: bool
    last_three: tuple[np.ndarray, np.ndarray, np.ndarray]  # that the error is from
    solves: dict[Resolution, np.ndarray]


def starting_resolution(
    solver: Solver, inputs: Inputs, times: np.ndarray, tolerance: float
) -> Resolution:
    """The coarsest grid that holds the given functions, and notices the problem's features."""
    space = solver.space
    functions = [array for array in inputs.values.values() if array.ndim > 1]
    held = [space.resolving_shape(array, tolerance) for array in functions]
    least = space.noticing((16 if len(space.domain.axes) < 3 else 6,) * len(space.domain.axes))
    shape = space.fit(largest(least, solver.features.shape, *held), _most_points(solver) / 5)
    return Resolution(shape, solver.fewest_steps(times))


def _most_points(solver: Solver) -> int:
    axes = len(solver.problem.domain.axes)
    periodic = min(limits.GRID_POINTS, (2 * limits.AXIS_POINTS) ** axes)
    return periodic if solver.scheme.compiles else limits.ELEMENT_NODES[axes]


def refine(
    solver: Solver,
    inputs: Inputs,
    times: np.ndarray,
    start: Resolution,
    allowance: Allowance,
    most_cost: float,
) -> Refined:
    """Refine in time and in space until the error is allowed, or a solve would cost too much.

    Without any finite answer it goes on past `most_cost`, to tell a blow-up from instability.
    """
    solver.scheme.check_inputs(inputs, start.shape)
    ladder = _Ladder(solver, inputs, times)
    space, later = solver.space, times > solver.problem.domain.time.low
    coarse, result = start, None
    while True:
        halved, finest = ladder.above(coarse)
        cost = solver.cost(finest, times)
        if not ladder.fits(finest) or cost > (most_cost if result else max(most_cost, 30)):
            if result is None:
                raise ladder.unsolved(coarse)
            return result
        if (retry := ladder.after_loss(coarse)) is not None:
            coarse = retry
            continue
        first, second, third = (ladder.solve(r).values for r in (coarse, halved, finest))
        in_time = space.distance(first, second)
        in_space = solver.scheme.caution(solver.problem) * space.distance(second, third)
        allowed = allowance(third) + 1e-10 * space.rms(third)
        time_excess, space_excess = (
            np.max((gap / np.maximum(allowed, 1e-300))[:, later], initial=0)
            for gap in (in_time, in_space)
        )
        met = bool(time_excess + space_excess <= 1)
        result = Refined(
            finest, third, in_time + in_space, met, (first, second, third), ladder.finite()
        )
        if met:
            return result
        coarse = halved if time_excess > space_excess else replace(coarse, shape=finest.shape)


class _Ladder:
    """One batch's solves at every resolution tried."""

    def __init__(self, solver: Solver, inputs: Inputs, times: np.ndarray) -> None:
        self.solver, self.inputs, self.times = solver, inputs, times
        self.solves: dict[Resolution, Trajectories] = {}

    def above(self, coarse: Resolution) -> tuple[Resolution, Resolution]:
        """With half the step, and then with a finer shape too."""
        halved = (
            coarse if self.solver.problem.domain.steady else replace(coarse, steps=2 * coarse.steps)
        )
        return halved, replace(halved, shape=self.solver.space.finer(coarse.shape))

    def solve(self, resolution: Resolution) -> Trajectories:
        if resolution not in self.solves:
            self.solves[resolution] = self.solver.march(self.inputs, self.times, resolution)
        return self.solves[resolution]

    def fits(self, resolution: Resolution) -> bool:
        points = math.prod(resolution.shape)
        size = 8 * points * self.inputs.count * len(self.times) * len(self.solver.problem.fields)
        return points <= _most_points(self.solver) and size <= limits.SOLVE_BYTES

    def finite(self) -> dict[Resolution, np.ndarray]:
        return {r: s.values for r, s in self.solves.items() if np.isinf(s.lost_at).all()}

    def lasted(self, resolution: Resolution) -> float:
        return float(self.solve(resolution).lost_at.min() - self.solver.problem.domain.time.low)

    def after_loss(self, coarse: Resolution) -> Resolution | None:
        """What to try next if a solve was lost. Instability moves on refining; a blow-up stays."""
        halved, finest = self.above(coarse)
        if all(math.isinf(self.lasted(resolution)) for resolution in (coarse, halved, finest)):
            return None
        if math.isinf(self.lasted(halved)) or not self.agree(coarse, halved):
            return halved
        if not self.agree(halved, finest):
            return replace(coarse, shape=finest.shape)
        raise SolveError(f"The solution blows up {self.when(finest)}.")

    def agree(self, first: Resolution, second: Resolution) -> bool:
        early, late = sorted(map(self.lasted, (first, second)))
        return early > (1 - _SAME_TIME) * late

    def when(self, resolution: Resolution) -> str:
        lost_at = self.solve(resolution).lost_at
        row, values = int(lost_at.argmin()), self.inputs.values.items()
        numbers = ", ".join(f"{name} = {array[row]:g}" for name, array in values if array.ndim == 1)
        return f"at about t = {lost_at[row]:.3g}" + (f", with {numbers}" if numbers else "")

    def unsolved(self, coarse: Resolution) -> SolveError:
        if not self.solves:
            return SolveError(
                f"The problem's smallest features need a {describe(coarse.shape)} grid, and "
                "checking "
                "a solve on that is past the limit on a solver's work or memory. Widen them"
                + (", or ask for fewer times." if len(self.times) > 1 else ".")
            )
        lost = [r for r in self.solves if not math.isinf(self.lasted(r))]
        return SolveError(
            f"The solution blows up {self.when(lost[-1])}, or is too stiff for the "
            f"{self.solver.scheme.name} solver."
        )
