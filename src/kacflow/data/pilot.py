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
from kacflow.data.times import graded_times, time_weights
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import family_shape, find_feature_scales
from kacflow.outputs.compute import check_tabulated_fields
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.problem import Problem
from kacflow.solvers import default_scheme
from kacflow.solvers.refine import RefinementResult, refine, starting_resolution
from kacflow.solvers.scheme import Scheme
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.choice import discretise
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.field import Field
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.norms import interpolate_profile, snapshot_scales

PILOT_SNAPSHOTS = 12
_SOLVE_FRACTION = 0.02  # of the effort, for the finest solve of the few members
_ROUGH_RTOL, _MAX_SOLVE_FRACTION = 0.03, 0.1  # an error at which the survey gets a larger share
_MAX_POINTS = {1: 1024, 2: 96**2, 3: 32**3}  # in a model's grid, for a budget of a few minutes
_MAX_NODES = {1: 513, 2: 1500, 3: 15**3}  # in its mesh; finite elements are dearer
_UNSTABLE_ERROR = 0.5


class Deadlines(NamedTuple):
    """On the monotonic clock: for refining further, and for any solve at all."""

    soft: float = math.inf
    hard: float = math.inf


@dataclass(frozen=True, eq=False)
class TunedSolver:
    """A solver at a resolution, and its error (times, fields) on the survey's worst member."""

    solver: Solver
    resolution: Resolution
    error: np.ndarray
    relative_error: float  # the mean error, as a share of how the fields vary
    cost: float
    group_size: int  # how many draws at a time have the same numbers

    @property
    def stable(self) -> bool:
        return self.relative_error < _UNSTABLE_ERROR

    def summary(self) -> dict[str, object]:
        steps = {} if self.solver.problem.domain.steady else {"steps": self.resolution.steps}
        return {
            "solver": self.solver.scheme.name,
            "grid": list(self.resolution.shape),
            **steps,
            "error_share": self.relative_error,
        }


@dataclass(frozen=True, eq=False)
class PilotStudy:
    solver: Solver
    target_rtol: float  # the error that training can hope for, as a share of how the fields vary
    shape: Shape  # the model's grid
    inputs: Inputs
    times: np.ndarray
    reference: RefinementResult
    deadlines: Deadlines
    _roughness: dict[Shape, np.ndarray] = field(default_factory=dict)

    @property
    def problem(self) -> Problem:
        return self.solver.problem

    @property
    def discretisation(self) -> Discretisation:
        return self.solver.discretisation

    @property
    def effective_rtol(self) -> float:
        """The error that training aims at: the one in reach, if these solves can measure that."""
        return max(self.target_rtol, 2 * self._relative_error(self._reference_error))

    def sample(self, count: int, rng: np.random.Generator, sharing: int = 1) -> Inputs:
        """Members of the family, as the model's grid holds them."""
        members = Inputs.sample(self.problem, self.shape, count, rng)
        for name in self.problem.scalar_inputs:
            members.values[name] = members.values[name][np.arange(count) // sharing]
        return members.with_channels(members.channels(self.shape))

    def roughness(self, shape: Shape, times: np.ndarray) -> np.ndarray:
        """(times, fields): the most that a member has on this grid, or a negligible amount."""
        if shape not in self._roughness:
            start = self.inputs.initial(shape)[:, None]
            later = self.reference.solution.resize(shape)
            whole = later.with_coefficients(np.hstack([start, later.coefficients]))
            sizes = whole.second_differences().rms().max(axis=0)
            self._roughness[shape] = sizes + self.target_rtol * self._scales.mean(axis=(0, 1))
        known = np.append(self.problem.domain.time.low, self.times)
        return interpolate_profile(times, known, self._roughness[shape])

    def tune(
        self, scheme: Scheme, wanted: float, most_cost: float, sharing: int = 1
    ) -> TunedSolver:
        """The cheapest resolution with at most this share of error, or the best affordable."""
        solver = replace(self.solver, scheme=scheme)
        attempt = partial(self._try_resolution, solver, sharing)
        wanted = max(wanted, 1.5 * self._relative_error(self._reference_error))
        shape = self.discretisation.fit_shape(
            max_shape(self.shape, solver.features.shape), limits.GRID_POINTS
        )
        steps = solver.min_steps(self.times) // (1 if scheme.compiles else 2)
        best = attempt(Resolution(shape, steps))
        while not best.stable:
            if best.resolution.steps < 2 * self.reference.resolution.steps:
                best = attempt(_more_steps(best.resolution))
            elif math.prod(shape) < math.prod(self.reference.resolution.shape):
                best = attempt(Resolution(shape := self.discretisation.finer_shape(shape), steps))
            else:
                return best
        while best.relative_error > wanted and (
            time.monotonic() < self.deadlines.soft or best.relative_error > _ROUGH_RTOL
        ):
            in_space = replace(
                best.resolution, shape=self.discretisation.finer_shape(best.resolution.shape)
            )
            in_time = _more_steps(best.resolution)
            options = (
                [in_space]
                if self.problem.domain.steady
                else [in_time, _more_steps(in_time), in_space, _more_steps(_more_steps(in_space))]
            )
            affordable = (o for o in options if solver.cost(o, self.times, sharing) <= most_cost)
            tries = map(attempt, affordable)
            if (
                better := next(
                    (t for t in tries if t.relative_error < 0.85 * best.relative_error), None
                )
            ) is None:
                break
            best = better
        return best

    def _try_resolution(self, solver: Solver, sharing: int, resolution: Resolution) -> TunedSolver:
        solved = (
            self.reference.hierarchy.solves.get(resolution)
            if solver.scheme is self.solver.scheme
            else None
        )
        solved = solved or solver.march(self.inputs, self.times, resolution)
        with np.errstate(all="ignore"):
            gap = solved.solution.distance(self.reference.solution)
            gap = np.hypot(gap, self._reference_error)
            share = self._relative_error(gap)
        cost = solved.work_ratio * solver.cost(resolution, self.times, sharing)
        return TunedSolver(solver, resolution, gap.max(axis=0), share, cost, sharing)

    def _relative_error(self, errors: np.ndarray) -> float:
        weights = time_weights(self.problem.domain.time, self.times)
        return float(np.mean(errors / self._scales, axis=(0, 2)) @ weights)

    @property
    def _reference_error(self) -> np.ndarray:
        """The finest solve's. Its stated error is that of a coarser one, which it beats."""
        return self.reference.error / (3 * self.solver.scheme.safety_factor(self.problem))

    @cached_property
    def _scales(self) -> np.ndarray:
        scales = snapshot_scales(self.reference.solution, self.inputs.initial_field(self.shape))
        return np.where(self.reference.zero_fields, np.inf, scales + 1e-300)


def run_pilot_study(
    problem: Problem,
    effort: float,
    tolerance: float | None,
    rng: np.random.Generator,
    deadlines: Deadlines,
    settled: Shape | None = None,
) -> PilotStudy:
    """`effort` is the whole budget, in nominal seconds. `tolerance` is a share.

    `settled` is the model's grid, if training has begun on one already.
    """
    discretisation, span = discretise(problem), problem.domain.time
    reach = min(_attainable_rtol(problem, effort), tolerance or math.inf)
    axes = len(problem.domain.axes)
    elements = not discretisation.is_spectral
    asked = problem.settings.grid
    usual = (_MAX_NODES if elements else _MAX_POINTS)[axes]
    usual //= 4 if problem.time_inputs else 1  # their many steps leave less for the mesh
    most_points = min(int(usual * max(1, effort / 240)), limits.TRAINING_GRID_POINTS)
    shape = asked if asked and not elements else family_shape(problem, reach / 10, most_points)
    if elements and asked:  # between walls it is a floor, since elements hold less than waves do
        shape = discretisation.fit_shape(
            max_shape(shape, discretisation.shape_for_counts(tuple(int(n / 1.5) for n in asked)))
        )
    members = Inputs.sample(problem, shape, 16 if axes == 1 else 4 if elements else 2, rng)
    solver = Solver(
        default_scheme(problem), problem, find_feature_scales(members), reach, deadlines.hard
    )
    inputs = members.with_channels(members.channels(shape))
    times = graded_times(problem, PILOT_SNAPSHOTS, 0.5)
    start = starting_resolution(solver, inputs, times, tolerance=1)
    # Where an initial value disagrees with a wall, the first frames hold a layer of no thickness.
    leniency = np.maximum(1, elements * 0.05 * span.length / (times - span.low))[:, None]
    initial = inputs.initial_field(shape)

    def solved(start: Resolution, aim: float, share_of_effort: float) -> RefinementResult:
        def allowance(solution: Field) -> np.ndarray:
            return np.asarray(leniency * aim * snapshot_scales(solution, initial))

        most_cost = share_of_effort * effort / inputs.count
        return refine(solver, inputs, times, start, allowance, most_cost, until=deadlines.soft)

    best = solved(
        replace(start, shape=max_shape(start.shape, discretisation.fit_shape(shape))),
        reach / 5,
        _SOLVE_FRACTION,
    )
    shares = best.error * ~best.zero_fields / (snapshot_scales(best.solution, initial) + 1e-300)
    if np.mean(shares / leniency) > _ROUGH_RTOL and time.monotonic() < deadlines.soft:
        best = solved(best.start, _ROUGH_RTOL, _MAX_SOLVE_FRACTION)
    check_tabulated_fields(problem, best.solution.coefficients, axis=2)
    if elements or not asked:
        needed = best.solution.resolving_shape(reach / 3)
        shape = discretisation.fit_shape(
            max_shape(shape, needed), max(most_points, math.prod(shape))
        )
    if settled and discretisation.fit_shape(settled) != settled and len(settled) < axes:
        raise InputError(
            "This release meshes the domain in another way, so it cannot resume the run."
        )
    return PilotStudy(solver, reach, settled or shape, inputs, times, best, deadlines)


def _attainable_rtol(problem: Problem, effort: float) -> float:
    """What such problems reach in a minute, and better with more effort."""
    linear = (1e-5, 1e-4, 1e-3) if discretise(problem).is_spectral else (1e-4, 3e-3, 5e-3)
    typical = linear if is_linear(problem) else (3e-4, 3e-3, 1e-2)
    if problem.domain.steady and not is_linear(problem):  # a solve gives only one frame
        typical = (1e-4, 1e-2, 2e-2)
    return typical[len(problem.domain.axes) - 1] * min(3, math.sqrt(60 / effort))


def _more_steps(resolution: Resolution) -> Resolution:
    """By factors of 3/2 and 4/3 in turn, which meets the doublings that were solved already."""
    steps = resolution.steps
    return replace(resolution, steps=steps * 4 // 3 if steps % 9 == 0 else steps * 3 // 2)
