"""The `particles` solver in many dimensions: Monte Carlo values at given points, with their error.

A linear equation's values are plain means over paths. A nonlinear equation has no such formula, and
derivatives from it are noisy. There a network is trained briefly for the given inputs alone, and
the paths give the correction to it.
"""

import math
from dataclasses import dataclass

import numpy as np

from kacflow.defaults import paths as defaults
from kacflow.defaults.particles import BIAS_SIGNIFICANCE, MAX_PARTICLE_GROWTH, STANDARD_ERRORS
from kacflow.estimators.paths.measurement import Means, Measurement
from kacflow.estimators.paths.samples import path_cost
from kacflow.methods.paths.method import plan_paths
from kacflow.models.feature_solution import Approximation
from kacflow.models.point_outputs import point_outputs
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance
from kacflow.spaces import norms
from kacflow.spaces.queries import every_combination
from kacflow.stochastic.analysis import analyse
from kacflow.stochastic.diffusion import Diffusion
from kacflow.training.trainer import StepRange

_BLOCK_QUERIES = 2**12


@dataclass(frozen=True, eq=False)
class PathSolve:
    """Values from paths, for N inputs."""

    values: np.ndarray  # (N, times, fields + outputs, points)
    standard_errors: np.ndarray  # of the same shape
    errors: np.ndarray  # (N, times, fields + outputs): stated, as root mean squares over the points
    converged: bool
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
        diffusion, rng = analyse(self.problem, parameters), np.random.default_rng(seed)
        approximation = self.approximation
        if approximation is None and needs_network(diffusion):
            approximation = _train_briefly(diffusion, parameters, rng)
        size = max(1, _BLOCK_QUERIES // (len(self.elapsed) * len(self.points)))
        blocks = (parameters[first : first + size] for first in range(0, len(parameters), size))
        parts = [self._refine(diffusion, approximation, block, rng) for block in blocks]
        return PathSolve(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.standard_errors for part in parts]),
            np.concatenate([part.errors for part in parts]),
            all(part.converged for part in parts),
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
        outputs, queries = (
            point_outputs(self.problem),
            every_combination(parameters, self.elapsed, self.points),
        )
        shape = len(parameters), len(self.elapsed), len(self.points)
        measurement = Measurement(diffusion, outputs, approximation, queries)
        # With few queries, many paths cost little, and a rare event needs them to be seen at all.
        first = more = (
            2 * max(defaults.MIN_PATHS, defaults.MIN_TOTAL_PATHS // math.prod(shape)) // 4 // 2 * 2
        )
        work = 0.0
        while True:
            measurement.add(more, rng)
            measurement.check_finite()
            cost = (
                path_cost(diffusion)
                * measurement.fineness
                * shape[1]
                * shape[2]
                * len(outputs.primaries)
            )
            work += 3 * more * cost
            errors = Means(*(array.reshape(-1, *shape) for array in measurement.errors))
            allowed = self._allowed(measurement, shape)
            noise, bias = STANDARD_ERRORS * errors.noise[0], errors.bias[0]
            affordable = (self.max_steps * defaults.WORK_PER_PARTICLE_STEP - work) / (3 * cost)
            if (converged := bool((noise + bias <= allowed).all())) or affordable < 2 * first:
                return self._result(measurement, errors, converged)
            if (bias > np.maximum(allowed / 2, BIAS_SIGNIFICANCE * errors.noise[0])).any():
                more = max(first, int(min(measurement.paths / 2, affordable / 2)) // 2 * 2)
                measurement = Measurement(
                    diffusion, outputs, approximation, queries, 2 * measurement.fineness
                )
            else:
                growth = np.clip(1.2 * np.max(noise / allowed) ** 2 - 1, 0.5, MAX_PARTICLE_GROWTH)
                more = int(min(growth * measurement.paths / 2, affordable)) // 2 * 2

    def _allowed(self, measurement: Measurement, shape: tuple[int, int, int]) -> np.ndarray:
        """Return (N, 1). The field's variation counts that along the paths."""
        values = (measurement.primaries[:, 0] + measurement.errors.mean[0]).reshape(shape[0], -1)
        along_paths = np.sqrt(
            measurement.paths * measurement.plain.variance.reshape(shape[0], -1).mean(axis=1)
        )
        scale = np.hypot(values.std(axis=1), along_paths)[:, None]
        rounding = defaults.ROUNDING * np.abs(values).max()
        return np.asarray(
            norms.allowed_error(self.tolerance, self.problem.fields, scale) + rounding + 1e-300
        )

    def _result(self, measurement: Measurement, errors: Means, converged: bool) -> PathSolve:
        outputs, queries, diffusion = (
            measurement.outputs,
            measurement.queries,
            measurement.diffusion,
        )
        shape, noise = errors.mean.shape[1:], np.sqrt(errors.variance)
        primaries = measurement.primaries + errors.mean.reshape(len(noise), -1).T
        bounds = STANDARD_ERRORS * noise + errors.bias[..., None]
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
            values, standard, norms.rms(stated, axis=-1), converged, measurement.paths, steps
        )


def needs_network(diffusion: Diffusion) -> bool:
    """Return whether plain means over paths cannot give all of a problem's results."""
    return not diffusion.form.is_linear or len(point_outputs(diffusion.form.problem).primaries) > 1


def _train_briefly(
    diffusion: Diffusion, parameters: np.ndarray, rng: np.random.Generator
) -> Approximation:
    plan, steps = plan_paths(diffusion, parameters, rng), defaults.BRIEF_STEPS
    span = StepRange(int(rng.integers(2**31)), 0, steps, (0, 0.0, 1 / steps))
    state = plan.trainer.advance(plan.trainer.init(), span)
    return plan.untrained.approximation(plan.trainer.result(state))
