"""The pilot study: a few samples of a family, solved as accurately as the budget allows.

They settle the surrogate's grid, and the cheapest resolution at which a solver is good enough.
A relative error here is a fraction of how the fields vary.
"""

import math
import time
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from kacflow import limits
from kacflow.data import sizing
from kacflow.data.dataset import SolvedBatch
from kacflow.data.times import graded_times, time_weights
from kacflow.defaults import pilot as defaults
from kacflow.defaults import waves
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.outputs.compute import check_tabulated_fields
from kacflow.problem.problem import Problem
from kacflow.solvers import default_scheme
from kacflow.solvers.fem.expandable import uses_few_solves
from kacflow.solvers.fem.rise import tolerance_scales
from kacflow.solvers.refine import RefinementResult, refine
from kacflow.solvers.scheme import Scheme, check_deadline
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.choice import discretise
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.field import Field
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.norms import interpolate_profile, variation_factor


class Deadlines(NamedTuple):
    """The times, on the monotonic clock, at which the solves before training must stop."""

    soft: float = math.inf  # for refining further
    hard: float = math.inf  # for any solve at all


@dataclass(frozen=True, eq=False)
class TunedSolver:
    """A solver at one resolution, with its error and cost as the pilot study measured them."""

    solver: Solver
    resolution: Resolution
    error: np.ndarray  # (times, fields): RMS, on the pilot's worst sample
    relative_error: float  # the mean over samples, times and fields
    cost: float  # nominal seconds for one sample
    group_size: int  # samples with the same scalar parameters, which reuse one factorisation
    typical_variation: np.ndarray | None  # as in `Dataset`
    solution: Field  # of the pilot's samples

    @property
    def stable(self) -> bool:
        """Whether its solutions resemble the pilot's at all."""
        return self.relative_error < defaults.UNSTABLE_ERROR

    def summary(self) -> dict[str, object]:
        """Return its description for `result.json`."""
        steps = {} if self.solver.problem.domain.steady else {"steps": self.resolution.steps}
        return {
            "solver": self.solver.scheme.name,
            "grid": list(self.resolution.shape),
            **steps,
            "error_share": self.relative_error,
        }


@dataclass(frozen=True, eq=False)
class PilotStudy:
    """A few solved samples of a family, and what follows from them."""

    solver: Solver
    target_rtol: float  # the relative error that training can hope for
    shape: Shape  # the surrogate's grid
    inputs: Inputs
    times: np.ndarray
    reference: RefinementResult  # the samples' finest solve, and those that led to it
    deadlines: Deadlines
    _roughness: dict[Shape, np.ndarray] = field(init=False, default_factory=dict)

    @property
    def problem(self) -> Problem:
        """The problem whose family this is."""
        return self.solver.problem

    @property
    def discretisation(self) -> Discretisation:
        """The hierarchy of grids or meshes that `shape` is a level of."""
        return self.solver.discretisation

    @property
    def solved(self) -> SolvedBatch:
        """The samples, with their finest solve."""
        return SolvedBatch(self.inputs, self.times, self.reference.solution)

    @property
    def effective_rtol(self) -> float:
        """The relative error to aim at: the target, unless these solves cannot measure that."""
        measurable = defaults.TRAINING_ERROR_FLOOR * self._relative_error(self._reference_error)
        return max(self.target_rtol, measurable)

    def sample(self, count: int, rng: np.random.Generator, group_size: int = 1) -> Inputs:
        """Sample the family on the surrogate's grid. A group shares its scalar parameters."""
        samples = Inputs.sample(self.problem, self.shape, count, rng)
        for name in self.problem.scalar_inputs:
            samples.values[name] = samples.values[name][np.arange(count) // group_size]
        return samples.with_channels(samples.channels(self.shape))

    def roughness(self, shape: Shape, times: np.ndarray) -> np.ndarray:
        """Return the samples' largest RMS second difference on this grid, as (times, fields).

        A negligible amount is added, so that it is never zero.
        """
        if shape not in self._roughness:
            start = self.inputs.initial(shape)[:, None]
            later = self.reference.solution.resize(shape)
            trajectories = later.with_coefficients(np.hstack([start, later.coefficients]))
            sizes = trajectories.second_differences().rms().max(axis=0)
            self._roughness[shape] = sizes + self.target_rtol * self._scales.mean(axis=(0, 1))
        known_times = np.append(self.problem.domain.time.low, self.times)
        return interpolate_profile(times, known_times, self._roughness[shape])

    def tune(
        self, scheme: Scheme, rtol: float, max_cost: float, group_size: int = 1
    ) -> TunedSolver:
        """Find the cheapest resolution that meets `rtol`, or else the best affordable one.

        Args:
            scheme: The one to tune, which need not be the pilot's.
            rtol: The relative error allowed against the pilot's finest solve.
            max_cost: Nominal seconds for one sample. Stability may cost more.
            group_size: How many samples will share their scalar parameters.

        Returns:
            A solver that is not `stable`, if none is up to the pilot's own resolution.
        """
        solver = replace(self.solver, scheme=scheme)
        attempt = partial(self._try_resolution, solver, group_size)
        rtol = max(rtol, defaults.TUNING_ERROR_FLOOR * self._relative_error(self._reference_error))
        best = self._first_stable(solver, group_size)
        finest_cost = self.inputs.count * self.solver.cost(self.reference.resolution, self.times)
        while best.stable and best.relative_error > rtol:
            is_late = time.monotonic() >= self.deadlines.soft
            if is_late and best.relative_error <= defaults.ROUGH_RTOL:
                max_cost = min(max_cost, finest_cost / defaults.LATE_SOLVES)
            affordable = (
                resolution
                for resolution in self._refinements(best.resolution)
                if solver.cost(resolution, self.times, group_size) <= max_cost
            )
            max_error = defaults.MIN_IMPROVEMENT * best.relative_error
            better = (t for t in map(attempt, affordable) if t.relative_error < max_error)
            if (first := next(better, None)) is None:
                break
            best = first
        return best

    def tune_steps(self, margin: float, max_cost: float) -> TunedSolver:
        """Find affordable steps on the surrogate's level that err `margin` times less than it."""
        attempt = partial(self._try_resolution, self.solver, 1)
        best = attempt(Resolution(self.shape, self.reference.start.steps))
        while True:
            finer = attempt(replace(best.resolution, steps=2 * best.resolution.steps))
            in_time = self._relative_error(best.solution.distance(finer.solution))
            # Rough steps would make a sound model fail, so they are not worth any saving.
            is_rough = in_time > self.target_rtol and finer.cost <= margin * max_cost
            if not margin * in_time > finer.relative_error or (
                finer.cost > max_cost and not is_rough
            ):
                return best
            best = finer

    def _first_stable(self, solver: Solver, group_size: int) -> TunedSolver:
        """Refine from the coarsest resolution, in time and then in space, until it is stable."""
        attempt = partial(self._try_resolution, solver, group_size)
        finest = self.reference.resolution
        shape = self.discretisation.fit_shape(
            max_shape(self.shape, solver.features.shape), limits.GRID_POINTS
        )
        steps = solver.min_steps(self.times) // (1 if solver.scheme.is_spectral else 2)
        tuned = attempt(Resolution(shape, steps))
        while not tuned.stable:
            if tuned.resolution.steps < 2 * finest.steps:
                tuned = attempt(_more_steps(tuned.resolution))
            elif math.prod(shape) < math.prod(finest.shape):
                shape = self.reference.hierarchy.finer_shape(shape)
                tuned = attempt(Resolution(shape, steps))
            else:
                break
        return tuned

    def _refinements(self, resolution: Resolution) -> list[Resolution]:
        """Return the finer resolutions to try, in order."""
        in_space = replace(resolution, shape=self.reference.hierarchy.finer_shape(resolution.shape))
        if self.problem.domain.steady:
            return [in_space]
        in_time = _more_steps(resolution)
        return [in_time, _more_steps(in_time), in_space, _more_steps(_more_steps(in_space))]

    def _try_resolution(
        self, solver: Solver, group_size: int, resolution: Resolution
    ) -> TunedSolver:
        known = self.reference.hierarchy.solves if solver.scheme is self.solver.scheme else {}
        solved = known.get(resolution) or solver.march(self.inputs, self.times, resolution)
        with np.errstate(all="ignore"):
            distance = solved.solution.distance(self.reference.solution)
            # Nested levels err in the same direction.
            combine = np.add if self.discretisation.is_nested else np.hypot
            errors = combine(distance, self._reference_error)
            relative_error = self._relative_error(errors)
        cost = solved.work_ratio * solver.cost(resolution, self.times, group_size)
        worst, typical = self.worst_error(errors), self._typical_variation
        return TunedSolver(
            solver, resolution, worst, relative_error, cost, group_size, typical, solved.solution
        )

    def worst_error(self, errors: np.ndarray) -> np.ndarray:
        """Return (times, quantities): the largest of the samples' errors (N, times, quantities).

        With a typical variation, each is first scaled to a solution that has it.
        """
        if self._typical_variation is not None:
            factors = variation_factor(self.reference.solution.std(), self._typical_variation)
            errors = defaults.UNSEEN_SAMPLE_FACTOR * errors / factors
        return np.asarray(errors.max(axis=0))

    @cached_property
    def _typical_variation(self) -> np.ndarray | None:
        """(times, fields), where the mesh's error may well be most of the surrogate's."""
        dominates = self.discretisation.is_nested or uses_few_solves(self.problem)
        dominates |= sizing.uses_neural_field(self.problem)
        return self._scales.mean(axis=0) if dominates else None

    def _relative_error(self, errors: np.ndarray) -> float:
        """Average (N, times, fields) over the fields' variation."""
        weights = time_weights(self.problem.domain.time, self.times)
        return float(np.mean(errors / self._scales, axis=(0, 2)) @ weights)

    @property
    def _reference_error(self) -> np.ndarray:
        """The finest solve's error, scaled down from the stated one, which is a coarser level's."""
        safety_factor = self.solver.scheme.safety_factor(self.problem)
        gain = 1 if self.discretisation.is_nested else defaults.REFINEMENT_GAIN
        error = self.reference.error
        if sizing.is_projected_wave(self.problem):
            first, halved, _ = self.reference.last_three
            error = error - (1 - 1 / waves.STEP_GAIN) * first.distance(halved)
        return error / (gain * safety_factor)

    @cached_property
    def _scales(self) -> np.ndarray:
        initial = self.inputs.initial_field(self.shape)
        scales = tolerance_scales(self.inputs, self.reference.solution, initial)
        return np.where(self.reference.zero_fields, np.inf, scales + 1e-300)


def run_pilot_study(
    problem: Problem,
    work_budget: float,
    rtol: float | None,
    rng: np.random.Generator,
    deadlines: Deadlines,
    saved_shape: Shape | None = None,
) -> PilotStudy:
    """Solve a few samples, and choose the surrogate's grid from them.

    Args:
        problem: One with random inputs.
        work_budget: The whole run's, in nominal seconds.
        rtol: The user's relative tolerance, if there is one.
        rng: It gives the samples.
        deadlines: Past the hard one, a solve raises `OutOfTimeError`.
        saved_shape: The surrogate's grid, if training has begun on one already.
    """
    discretisation, num_axes = discretise(problem), len(problem.domain.axes)
    target_rtol = min(sizing.attainable_rtol(problem, work_budget), rtol or math.inf)
    max_points = sizing.max_surrogate_points(problem, work_budget)
    shape = sizing.shape_for_inputs(problem, target_rtol, max_points)
    samples = Inputs.sample(problem, shape, sizing.sample_count(problem), rng)
    features = find_feature_scales(samples)
    if sizing.uses_neural_field(problem):  # no solve is coarser, and its training takes no longer
        shape = discretisation.fit_shape(
            max_shape(shape, features.shape), limits.TRAINING_GRID_POINTS
        )
    solver = Solver(default_scheme(problem), problem, features, target_rtol, deadlines.hard)
    inputs = samples.with_channels(samples.channels(shape))
    if sizing.is_projected_wave(problem):
        inputs, shape = sizing.wave_samples(solver, shape, rng)
    times = graded_times(problem, defaults.SNAPSHOTS, 0.5)
    inputs, start = sizing.first_solves(solver, inputs, times, shape, work_budget)
    if sizing.has_dear_solves(problem):
        check_deadline(deadlines.hard - sizing.first_check_cost(solver, start, times))
    reference = _solve_pilot(solver, inputs, times, shape, start, work_budget, deadlines)
    check_tabulated_fields(problem, reference.solution.coefficients, axis=2)
    if uses_few_solves(problem) or (
        sizing.uses_neural_field(problem) and not discretisation.is_spectral
    ):
        shape = max_shape(shape, sizing.projected_shape(reference, target_rtol, work_budget))
    elif not (discretisation.is_spectral and problem.settings.grid):
        needed = reference.solution.resolving_shape(target_rtol / defaults.SOLUTION_GRID_MARGIN)
        max_points = max(max_points, math.prod(shape))
        shape = discretisation.fit_shape(max_shape(shape, needed), max_points)
    is_lost = saved_shape and discretisation.fit_shape(saved_shape) != saved_shape
    if is_lost and discretisation.ndim < num_axes:
        raise InputError(
            "This release meshes the domain in another way, so it cannot resume the run."
        )
    shape = saved_shape or shape
    return PilotStudy(solver, target_rtol, shape, inputs, times, reference, deadlines)


def _solve_pilot(
    solver: Solver,
    inputs: Inputs,
    times: np.ndarray,
    shape: Shape,
    start: Resolution,
    work_budget: float,
    deadlines: Deadlines,
) -> RefinementResult:
    """Refine towards the target error, with more of the budget if the result is still rough."""
    discretisation, span = solver.discretisation, solver.problem.domain.time
    layer = 0 if discretisation.is_spectral else defaults.INITIAL_LAYER_FRACTION
    leniency = np.maximum(1, layer * span.length / (times - span.low))[:, None]
    initial = inputs.initial_field(shape)

    def solve(start: Resolution, rtol: float, budget_fraction: float) -> RefinementResult:
        def allowed_error(solution: Field) -> np.ndarray:
            return np.asarray(leniency * rtol * tolerance_scales(inputs, solution, initial))

        max_cost = budget_fraction * work_budget / inputs.count
        return refine(solver, inputs, times, start, allowed_error, max_cost, until=deadlines.soft)

    assert solver.rtol is not None
    fraction = sizing.solve_fraction(solver.problem)
    result = solve(start, solver.rtol / defaults.PILOT_SOLVE_MARGIN, fraction)
    scales = tolerance_scales(inputs, result.solution, initial) + 1e-300
    relative_errors = result.error * ~result.zero_fields / scales
    is_rough = np.mean(relative_errors / leniency) > defaults.ROUGH_RTOL
    if is_rough and fraction < defaults.MAX_SOLVE_FRACTION and time.monotonic() < deadlines.soft:
        return solve(result.start, defaults.ROUGH_RTOL, defaults.MAX_SOLVE_FRACTION)
    return result


def _more_steps(resolution: Resolution) -> Resolution:
    """Multiply the steps by 3/2 and 4/3 in turn, which meets the doublings already solved."""
    steps = resolution.steps
    return replace(resolution, steps=steps * 4 // 3 if steps % 9 == 0 else steps * 3 // 2)
