"""A first look at a family: a few of its members, solved as well as the budget allows.

They settle the model's grid, and the cheapest resolution at which a solver is good enough.
"""

import math
import time
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.problem.problem import Problem
from kacflow.problem.traits import is_linear
from kacflow.solvers import default_scheme
from kacflow.solvers.frames import graded_times, time_weights
from kacflow.solvers.march import Resolution, Solver
from kacflow.solvers.refine import Refined, refine, starting_resolution
from kacflow.solvers.scheme import Scheme
from kacflow.space.base import Space
from kacflow.space.choice import space_of, uses_elements
from kacflow.space.derived import check_tabulated_fields
from kacflow.space.features import family_shape, find_features
from kacflow.space.grid import Shape, largest
from kacflow.space.inputs import Inputs
from kacflow.space.measures import frame_scales, profile_at

FRAMES = 12
_SHARE_FOR_ONE_SOLVE = 0.02  # of the effort, for the finest solve of the few members
_ROUGH, _MOST_FOR_ONE_SOLVE = 0.03, 0.1  # an error at which the survey gets a larger share
_MOST_POINTS = {1: 1024, 2: 96**2, 3: 32**3}  # in a model's grid, for a budget of a few minutes
_MOST_NODES = {1: 513, 2: 1500, 3: 15**3}  # in its mesh; finite elements are dearer
_UNSTABLE = 0.5


class Deadlines(NamedTuple):
    """On the monotonic clock: for refining further, and for any solve at all."""

    soft: float = math.inf
    hard: float = math.inf


@dataclass(frozen=True, eq=False)
class Tuned:
    """A solver at a resolution, and its error (times, fields) on the survey's worst member."""

    solver: Solver
    resolution: Resolution
    error: np.ndarray
    share: float  # the mean error, as a share of how the fields vary
    cost: float
    sharing: int  # how many draws at a time have the same numbers

    @property
    def stable(self) -> bool:
        return self.share < _UNSTABLE

    def summary(self) -> dict[str, object]:
        steps = {} if self.solver.problem.domain.steady else {"steps": self.resolution.steps}
        return {
            "solver": self.solver.scheme.name,
            "grid": list(self.resolution.shape),
            **steps,
            "error_share": self.share,
        }


@dataclass(frozen=True, eq=False)
class Survey:
    solver: Solver
    reach: float  # the error that training can hope for, as a share of how the fields vary
    shape: Shape  # the model's grid
    inputs: Inputs
    times: np.ndarray
    best: Refined
    deadlines: Deadlines
    _roughness: dict[Shape, np.ndarray] = field(default_factory=dict)

    @property
    def problem(self) -> Problem:
        return self.solver.problem

    @property
    def space(self) -> Space:
        return self.solver.space

    @property
    def aim(self) -> float:
        """The error that training aims at: the one in reach, if these solves can measure that."""
        return max(self.reach, 2 * self._share(self._own_error))

    def draw(self, count: int, rng: np.random.Generator, sharing: int = 1) -> Inputs:
        """Members of the family, as the model's grid holds them."""
        members = Inputs.draw(self.problem, self.shape, count, rng)
        for name in self.problem.numbers:
            members.values[name] = members.values[name][np.arange(count) // sharing]
        return members.with_channels(members.channels(self.shape))

    def roughness(self, shape: Shape, times: np.ndarray) -> np.ndarray:
        """(times, fields): the most that a member has on this grid, or a negligible amount."""
        if shape not in self._roughness:
            start = self.inputs.initial(shape)[:, None]
            values = np.concatenate([start, self.space.resize(self.best.values, shape)], axis=1)
            sizes = self.space.rms(self.space.bends(values)).max(axis=0)
            self._roughness[shape] = sizes + self.reach * self._scales.mean(axis=(0, 1))
        known = np.append(self.problem.domain.time.low, self.times)
        return profile_at(times, known, self._roughness[shape])

    def tune(self, scheme: Scheme, wanted: float, most_cost: float, sharing: int = 1) -> Tuned:
        """The cheapest resolution with at most this share of error, or the best affordable."""
        solver = replace(self.solver, scheme=scheme)
        attempt = partial(self._try, solver, sharing)
        wanted = max(wanted, 1.5 * self._share(self._own_error))
        shape = self.space.fit(largest(self.shape, solver.features.shape), limits.GRID_POINTS)
        steps = solver.fewest_steps(self.times) // (1 if scheme.compiles else 2)
        best = attempt(Resolution(shape, steps))
        while not best.stable:
            if best.resolution.steps < 2 * self.best.resolution.steps:
                best = attempt(_more_steps(best.resolution))
            elif math.prod(shape) < math.prod(self.best.resolution.shape):
                best = attempt(Resolution(shape := self.space.finer(shape), steps))
            else:
                return best
        while best.share > wanted and (
            time.monotonic() < self.deadlines.soft or best.share > _ROUGH
        ):
            in_space = replace(best.resolution, shape=self.space.finer(best.resolution.shape))
            in_time = _more_steps(best.resolution)
            options = (
                [in_space]
                if self.problem.domain.steady
                else [in_time, _more_steps(in_time), in_space, _more_steps(_more_steps(in_space))]
            )
            affordable = (o for o in options if solver.cost(o, self.times, sharing) <= most_cost)
            tries = map(attempt, affordable)
            if (better := next((t for t in tries if t.share < 0.85 * best.share), None)) is None:
                break
            best = better
        return best

    def _try(self, solver: Solver, sharing: int, resolution: Resolution) -> Tuned:
        solved = (
            self.best.ladder.solves.get(resolution) if solver.scheme is self.solver.scheme else None
        )
        solved = solved or solver.march(self.inputs, self.times, resolution)
        with np.errstate(all="ignore"):
            gap = self.space.distance(solved.values, self.best.values)
            gap = np.hypot(gap, self._own_error)
            share = self._share(gap)
        cost = solved.effort * solver.cost(resolution, self.times, sharing)
        return Tuned(solver, resolution, gap.max(axis=0), share, cost, sharing)

    def _share(self, errors: np.ndarray) -> float:
        weights = time_weights(self.problem.domain.time, self.times)
        return float(np.mean(errors / self._scales, axis=(0, 2)) @ weights)

    @property
    def _own_error(self) -> np.ndarray:
        """The finest solve's. Its stated error is that of a coarser one, which it beats."""
        return self.best.error / (3 * self.solver.scheme.caution(self.problem))

    @cached_property
    def _scales(self) -> np.ndarray:
        scales = frame_scales(self.space, self.best.values, self.inputs.initial(self.shape))
        return np.where(self.best.zero, np.inf, scales + 1e-300)


def survey(
    problem: Problem,
    effort: float,
    tolerance: float | None,
    rng: np.random.Generator,
    deadlines: Deadlines,
    settled: Shape | None = None,
) -> Survey:
    """`effort` is the whole budget, in nominal seconds. `tolerance` is a share.

    `settled` is the model's grid, if training has begun on one already.
    """
    space, span = space_of(problem), problem.domain.time
    reach = min(_reach(problem, effort), tolerance or math.inf)
    axes = len(problem.domain.axes)
    elements = uses_elements(problem)
    asked = problem.settings.grid
    usual = (_MOST_NODES if elements else _MOST_POINTS)[axes]
    usual //= 4 if problem.histories else 1  # their many steps leave less for the mesh
    most_points = min(int(usual * max(1, effort / 240)), limits.TRAINING_GRID_POINTS)
    shape = asked if asked and not elements else family_shape(problem, reach / 10, most_points)
    if elements and asked:  # between walls it is a floor, since elements hold less than waves do
        shape = space.fit(largest(shape, space.noticing(tuple(int(n / 1.5) for n in asked))))
    members = Inputs.draw(problem, shape, 16 if axes == 1 else 4 if elements else 2, rng)
    solver = Solver(default_scheme(problem), problem, find_features(members), reach, deadlines.hard)
    inputs = members.with_channels(members.channels(shape))
    times = graded_times(problem, FRAMES, 0.5)
    start = starting_resolution(solver, inputs, times, tolerance=1)
    # Where an initial value disagrees with a wall, the first frames hold a layer of no thickness.
    leniency = np.maximum(1, elements * 0.05 * span.length / (times - span.low))[:, None]
    initial = inputs.initial(shape)

    def solved(start: Resolution, aim: float, share_of_effort: float) -> Refined:
        def allowance(values: np.ndarray) -> np.ndarray:
            return np.asarray(leniency * aim * frame_scales(space, values, initial))

        most_cost = share_of_effort * effort / inputs.count
        return refine(solver, inputs, times, start, allowance, most_cost, until=deadlines.soft)

    best = solved(
        replace(start, shape=largest(start.shape, space.fit(shape))),
        reach / 5,
        _SHARE_FOR_ONE_SOLVE,
    )
    shares = best.error * ~best.zero / (frame_scales(space, best.values, initial) + 1e-300)
    if np.mean(shares / leniency) > _ROUGH and time.monotonic() < deadlines.soft:
        best = solved(best.start, _ROUGH, _MOST_FOR_ONE_SOLVE)
    check_tabulated_fields(problem, best.values, axis=2)
    if elements or not asked:
        needed = space.resolving_shape(best.values, reach / 3)
        shape = space.fit(largest(shape, needed), max(most_points, math.prod(shape)))
    if settled and space.fit(settled) != settled and len(settled) < axes:
        raise InputError(
            "This release meshes the domain in another way, so it cannot resume the run."
        )
    return Survey(solver, reach, settled or shape, inputs, times, best, deadlines)


def _reach(problem: Problem, effort: float) -> float:
    """What such problems reach in a minute, and better with more effort."""
    linear = (1e-4, 3e-3, 5e-3) if uses_elements(problem) else (1e-5, 1e-4, 1e-3)
    typical = linear if is_linear(problem) else (3e-4, 3e-3, 1e-2)
    if problem.domain.steady and not is_linear(problem):  # a solve gives only one frame
        typical = (1e-4, 1e-2, 2e-2)
    return typical[len(problem.domain.axes) - 1] * min(3, math.sqrt(60 / effort))


def _more_steps(resolution: Resolution) -> Resolution:
    """By factors of 3/2 and 4/3 in turn, which meets the doublings that were solved already."""
    steps = resolution.steps
    return replace(resolution, steps=steps * 4 // 3 if steps % 9 == 0 else steps * 3 // 2)
