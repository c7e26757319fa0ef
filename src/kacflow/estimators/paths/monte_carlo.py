"""The `particles` solver in many dimensions: Monte Carlo values at given points, with their error.

A linear equation's values are plain means over paths. A nonlinear equation has no such formula, and
derivatives from it are noisy. There a network is trained briefly for the given inputs alone, and
the paths give the correction to it.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kacflow.defaults import paths as defaults
from kacflow.defaults.particles import MAX_PARTICLE_GROWTH, STANDARD_ERRORS
from kacflow.estimators.paths.measurement import Means, Measurement
from kacflow.methods.paths.method import plan_paths
from kacflow.methods.paths.smoothing import is_smooth
from kacflow.models.feature_solution import Approximation
from kacflow.models.point_outputs import point_outputs
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance
from kacflow.spaces import norms
from kacflow.spaces.queries import every_combination
from kacflow.stochastic.analysis import analyse
from kacflow.stochastic.diffusion import Diffusion
from kacflow.training.trainer import StepRange


@dataclass(frozen=True, eq=False)
class PathSolve:
    """Values from paths, for N inputs."""

    values: np.ndarray  # (N, times, fields + outputs, points)
    standard_errors: np.ndarray  # of the same shape
    errors: np.ndarray  # (N, times, fields + outputs): stated, as root mean squares over the points
    converged: bool
    relative_error: float  # the field's largest, over how it varies
    paths: int  # from each point, at the most
    steps: int  # on each, at the most, not counting shorter ones near a boundary


@dataclass(frozen=True, eq=False)
class PathSolver:
    """Solves one problem at fixed elapsed times (times,) and points (points, dimensions).

    Attributes:
        max_steps: The limit on work for each input, as steps of a particle in few dimensions.
        approximation: A trained network to correct, if there is one for these inputs.
    """

    problem: Problem
    elapsed: np.ndarray
    points: np.ndarray
    tolerance: Tolerance
    max_steps: float
    approximation: Approximation | None = None

    def solve(self, parameters: np.ndarray, seed: int = 0) -> PathSolve:
        """Add paths, or halve their steps, until the tolerance is met for each row of parameters.

        Raises:
            InputError: If the equation is not parabolic with these parameters.
            SolveError: If the paths' values are not finite.
        """
        rng, approximation = np.random.default_rng(seed), self.approximation
        size = max(1, defaults.PROBE_POINTS // (len(self.elapsed) * len(self.points)))
        blocks = [parameters[first : first + size] for first in range(0, len(parameters), size)]
        diffusions = [analyse(self.problem, block) for block in blocks]
        if approximation is None and _needs_network(diffusions[0]):
            general = max(diffusions, key=lambda each: (not each.is_factored, each.steps))
            if len(set(diffusions)) > 1:
                general = replace(general, fixed_correlation=None)
            approximation = _train_briefly(general, parameters, rng)
        pairs = zip(diffusions, blocks, strict=True)
        parts = [self._refine(each, approximation, block, rng) for each, block in pairs]
        return PathSolve(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.standard_errors for part in parts]),
            np.concatenate([part.errors for part in parts]),
            all(part.converged for part in parts),
            max(part.relative_error for part in parts),
            max(part.paths for part in parts),
            max(part.steps for part in parts),
        )

    def _refine(
        self,
        diffusion: Diffusion,
        approximation: Approximation | None,
        parameters: np.ndarray,
        rng: np.random.Generator,
    ) -> PathSolve:
        queries = every_combination(parameters, self.elapsed, self.points)
        shape = len(parameters), len(self.elapsed), len(self.points)
        start = partial(Measurement, diffusion, point_outputs(self.problem), approximation, queries)
        measurement, work_left = start(), self.max_steps * defaults.WORK_PER_PARTICLE_STEP
        # With few queries, many paths cost little, and a rare event needs them to be seen at all.
        more = least = max(defaults.MIN_PATHS, defaults.MIN_TOTAL_PATHS / math.prod(shape))
        while True:
            measurement.add(2 * math.ceil(more / 4), rng)  # half of them with each step
            measurement.check_finite()
            cost = measurement.work_per_path * shape[1] * shape[2]
            work_left -= more * cost
            errors = Means(*(array.reshape(-1, *shape) for array in measurement.errors))
            scale = _variation(measurement, len(parameters))
            allowed = norms.allowed_error(self.tolerance, self.problem.fields, scale)
            noise, bias = STANDARD_ERRORS * errors.noise[0], errors.bias_at(1)[0]
            if work_left > 8 * measurement.paths * cost and self._may_miss_an_event(measurement):
                more = 8 * measurement.paths
                continue
            converged = bool((noise + bias <= allowed).all())
            if converged or work_left < 2 * least * cost:
                relative_error = float(np.max((noise + bias) / scale))
                return _result(measurement, errors, converged, relative_error)
            needs_finer_steps = (errors.bias[0] > np.maximum(allowed / 2, noise)).any()
            if needs_finer_steps and work_left > 2 * measurement.paths * cost:
                more, measurement = measurement.paths, start(2 * measurement.fineness)
            else:
                growth = np.clip(np.max((noise + bias) / allowed) ** 2 - 1, 1, MAX_PARTICLE_GROWTH)
                more = min(growth * measurement.paths, work_left / cost)

    def _may_miss_an_event(self, measurement: Measurement) -> bool:
        """Return whether the data have a kink or a jump that no path has yet crossed."""
        form, queries = measurement.diffusion.form, measurement.queries
        data = (
            part for part in (form.initial, form.boundary, form.lower_order) if part is not None
        )
        is_even = (measurement.plain.variance == 0) & (queries.elapsed > 0)
        few = measurement.paths * len(is_even) < defaults.RARE_EVENT_PATHS
        return few and bool(is_even.any()) and not all(map(is_smooth, data))


def _variation(measurement: Measurement, inputs: int) -> np.ndarray:
    """Return (N, 1): how the field varies among the points and along the paths, above rounding."""
    values = (measurement.primaries[:, 0] + measurement.errors.mean[0]).reshape(inputs, -1)
    along_paths = measurement.paths * measurement.plain.variance.reshape(inputs, -1)
    # Rare paths can make that far larger than the field itself.
    squares = np.mean(values**2, axis=1)
    variance = values.var(axis=1) + np.minimum(along_paths.mean(axis=1), squares)
    return np.asarray(np.sqrt(variance + 1e-8 * squares)[:, None] + 1e-300)


def _result(
    measurement: Measurement, errors: Means, converged: bool, relative_error: float
) -> PathSolve:
    outputs, queries = measurement.outputs, measurement.queries
    diffusion = measurement.diffusion
    shape, noise = errors.mean.shape[1:], np.sqrt(errors.variance)
    primaries = measurement.primaries + errors.mean.reshape(len(noise), -1).T
    bounds = STANDARD_ERRORS * noise + errors.bias_at(1)[..., None]
    # A correction is to first order in a nonlinear equation, and smoothed for a derivative.
    is_rough = (np.arange(len(noise)) > 0) | (not diffusion.form.is_linear)
    bounds += defaults.CORRECTION_ERROR * is_rough[:, None, None, None] * np.abs(errors.mean)
    bounds += defaults.ROUNDING * np.abs(primaries.T).reshape(bounds.shape)

    def arranged(results: np.ndarray) -> np.ndarray:
        return results.reshape(*shape, -1).swapaxes(2, 3)

    with np.errstate(all="ignore"):
        standard, stated = (
            arranged(outputs.propagate(primaries, each.reshape(len(each), -1).T, queries))
            for each in (noise, bounds)
        )
        values = arranged(outputs.combine(primaries, queries, np))
    steps = 1 if diffusion.is_exact else 2 * measurement.fineness * diffusion.steps
    return PathSolve(
        values,
        standard,
        norms.rms(stated, axis=-1),
        converged,
        relative_error,
        measurement.paths,
        steps,
    )


def _needs_network(diffusion: Diffusion) -> bool:
    """Return whether plain means over paths cannot give all of a problem's results."""
    return not diffusion.form.is_linear or len(point_outputs(diffusion.form.problem).primaries) > 1


def _train_briefly(
    diffusion: Diffusion, parameters: np.ndarray, rng: np.random.Generator
) -> Approximation:
    plan, steps = plan_paths(diffusion, parameters, rng), defaults.BRIEF_STEPS
    span = StepRange(int(rng.integers(2**31)), 0, steps, (0, 0.0, 1 / steps))
    state = plan.trainer.advance(plan.trainer.init(), span)
    return plan.untrained.approximation(plan.trainer.result(state))
