"""A first look at a family: a few of its members, solved as well as the budget allows.

They settle the model's grid, and the cheapest resolution at which a solver is good enough.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kacflow import limits
from kacflow.problem.domain import Interval
from kacflow.problem.forms import is_linear
from kacflow.problem.problem import Problem
from kacflow.solvers.march import Resolution, Solver
from kacflow.solvers.refine import Refined, finer, refine
from kacflow.solvers.scheme import Scheme
from kacflow.solvers.spectral import SPECTRAL
from kacflow.space import fourier
from kacflow.space.features import family_shape, find_features
from kacflow.space.grid import Shape, largest
from kacflow.space.inputs import Inputs
from kacflow.space.measures import frame_scales, profile_at

FRAMES = 12
_SHARE_FOR_ONE_SOLVE = 0.02  # of the effort, for the finest solve of the few members
_MOST_POINTS = {1: 1024, 2: 96**2, 3: 32**3}  # in a model's grid, for a budget of a few minutes
_UNSTABLE = 0.5


def graded_times(span: Interval, count: int, phase: float) -> np.ndarray:
    """Times that crowd the start, where solutions change fastest, and end on the horizon."""
    shares = ((np.arange(count - 1) + phase) / (count - 1)) ** 2
    return np.append(span.low + span.length * shares, span.high)


def time_weights(span: Interval, times: np.ndarray) -> np.ndarray:
    """The share of the span that each of the increasing times stands for."""
    return np.diff([span.low, *(times[1:] + times[:-1]) / 2, span.high]) / span.length


@dataclass(frozen=True, eq=False)
class Tuned:
    """A solver at a resolution, and its error (times, fields) on the survey's worst member."""

    solver: Solver
    resolution: Resolution
    error: np.ndarray
    share: float  # the mean error, as a share of how the fields vary
    cost: float

    @property
    def stable(self) -> bool:
        return self.share < _UNSTABLE

    def summary(self) -> dict[str, object]:
        return {
            "solver": self.solver.scheme.name,
            "grid": list(self.resolution.shape),
            "steps": self.resolution.steps,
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
    _roughness: dict[Shape, np.ndarray] = field(default_factory=dict)

    @property
    def problem(self) -> Problem:
        return self.solver.problem

    def draw(self, count: int, rng: np.random.Generator) -> Inputs:
        """Members of the family, as the model's grid holds them."""
        members = Inputs.draw(self.problem, self.shape, count, rng)
        return members.with_channels(members.channels(self.shape))

    def roughness(self, shape: Shape, times: np.ndarray) -> np.ndarray:
        """(times, fields): the most that a member has on this grid, or a negligible amount."""
        if shape not in self._roughness:
            start = self.inputs.initial(shape)[:, None]
            values = np.concatenate([start, fourier.resize(self.best.values, shape)], axis=1)
            sizes = fourier.rms(fourier.bends(values, len(shape)), len(shape)).max(axis=0)
            self._roughness[shape] = sizes + self.reach * self._scales.mean(axis=(0, 1))
        known = np.append(self.problem.domain.time.low, self.times)
        return profile_at(times, known, self._roughness[shape])

    def tune(self, scheme: Scheme, wanted: float, most_cost: float) -> Tuned:
        """The cheapest resolution with at most this share of error, or the best affordable."""
        solver = replace(self.solver, scheme=scheme)
        wanted = max(wanted, 1.5 * float(np.mean(self._own_error / self._scales)))
        shape = fourier.quick_shape(largest(self.shape, solver.features.shape), limits.GRID_POINTS)
        steps = solver.fewest_steps(self.times)
        best = self._try(solver, Resolution(shape, steps))
        while not best.stable:
            if best.resolution.steps < 2 * self.best.resolution.steps:
                best = self._try(solver, _more_steps(best.resolution))
            elif math.prod(shape) < math.prod(self.best.resolution.shape):
                best = self._try(solver, Resolution(shape := finer(shape), steps))
            else:
                return best
        while best.share > wanted:
            in_space = replace(best.resolution, shape=finer(best.resolution.shape))
            in_time = _more_steps(best.resolution)
            options = [in_time, _more_steps(in_time), in_space, _more_steps(_more_steps(in_space))]
            affordable = (o for o in options if solver.cost(o, self.times) <= most_cost)
            tries = (self._try(solver, option) for option in affordable)
            if (better := next((t for t in tries if t.share < 0.85 * best.share), None)) is None:
                break
            best = better
        return best

    def _try(self, solver: Solver, resolution: Resolution) -> Tuned:
        values = self.best.solves.get(resolution) if solver.scheme is SPECTRAL else None
        if values is None:
            values = solver.march(self.inputs, self.times, resolution).values
        with np.errstate(all="ignore"):
            gap = fourier.distance(values, self.best.values, len(self.shape))
            gap = np.hypot(gap, self._own_error)
            share = float(np.mean(gap / self._scales))
        return Tuned(
            solver, resolution, gap.max(axis=0), share, solver.cost(resolution, self.times)
        )

    @property
    def _own_error(self) -> np.ndarray:
        """The finest solve's. Its stated error is that of a coarser one, which it beats."""
        return self.best.error / 3

    @cached_property
    def _scales(self) -> np.ndarray:
        return frame_scales(self.best.values, self.inputs.initial(self.shape))


def survey(problem: Problem, effort: float, rng: np.random.Generator) -> Survey:
    """`effort` is the whole budget, in nominal seconds."""
    dimensions = len(problem.domain.axes)
    reach = _reach(problem, effort)
    most_points = min(
        int(_MOST_POINTS[dimensions] * max(1, effort / 240)), limits.TRAINING_GRID_POINTS
    )
    shape = problem.settings.grid or family_shape(problem, reach / 10, most_points)
    members = Inputs.draw(problem, shape, 16 if dimensions == 1 else 2, rng)
    solver = Solver(SPECTRAL, problem, find_features(members))
    inputs, times = (
        members.with_channels(members.channels(shape)),
        graded_times(problem.domain.time, FRAMES, 0.5),
    )
    start = fourier.quick_shape(largest(shape, solver.features.shape), limits.GRID_POINTS, least=16)
    initial = inputs.initial(shape)
    best = refine(
        solver,
        inputs,
        times,
        Resolution(start, solver.fewest_steps(times)),
        lambda values: reach / 5 * frame_scales(values, initial),
        _SHARE_FOR_ONE_SOLVE * effort / inputs.count,
    )
    if problem.settings.grid is None:
        needed = fourier.resolving_shape(best.values, dimensions, reach / 3)
        shape = fourier.quick_shape(largest(shape, needed), most_points)
    return Survey(solver, reach, shape, inputs, times, best)


def _reach(problem: Problem, effort: float) -> float:
    """What such problems reach in a minute, and better with more effort or a tighter tolerance."""
    dimensions = len(problem.domain.axes)
    typical = (1e-5, 1e-4, 1e-3) if is_linear(problem) else (3e-4, 3e-3, 1e-2)
    reach = typical[dimensions - 1] * min(3, math.sqrt(60 / effort))
    tolerance = problem.settings.tolerance
    return min(reach, tolerance.share) if tolerance and tolerance.share else reach


def _more_steps(resolution: Resolution) -> Resolution:
    """By factors of 3/2 and 4/3 in turn, which meets the doublings that were solved already."""
    steps = resolution.steps
    return replace(resolution, steps=steps * 4 // 3 if steps % 9 == 0 else steps * 3 // 2)
