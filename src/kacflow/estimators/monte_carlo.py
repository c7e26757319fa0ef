"""A network's error in many dimensions, by the Feynman-Kac formula.

The error at a point is the mean, over walkers from it, of the misfit where each leaves, plus the
residual along its way. Both are weighed by how the source grows or damps an error meanwhile, as
at one point of the path. The paths do not depend on the network, so they are drawn once.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kacflow.methods.solutions.sampled_dimensions import HypercubeProblem, project_to_boundary
from kacflow.spaces.norms import is_within_tolerance

_START_POINTS = 400
_SAMPLED_AXES = 2  # axes, for each walker's residual
_SIGMAS_TO_BOUNDARY = 3.0  # standard deviations


@dataclass(frozen=True, eq=False)
class BrownianPaths:
    """Each has where it left, how long it took, and one point on it, drawn evenly in time."""

    exit_points: np.ndarray
    exit_times: np.ndarray
    interior_points: np.ndarray
    interior_times: np.ndarray  # when it was there

    @classmethod
    def simulate(cls, starts: np.ndarray, rng: np.random.Generator) -> "BrownianPaths":
        points = starts.copy()
        passed = starts.copy()
        durations = np.zeros(len(starts))
        ages = np.zeros(len(starts))
        walking, shortest = np.arange(len(starts)), 0.02 / starts.shape[1]
        while len(walking):
            spread = np.maximum(
                (1 - np.abs(points[walking]).max(axis=1)) / _SIGMAS_TO_BOUNDARY, shortest
            )
            durations[walking] += spread**2 / 2
            back = rng.random(len(walking)) * durations[walking]
            kept = walking[lately := back <= spread**2 / 2]
            passed[kept], ages[kept] = points[kept], durations[kept] - back[lately]
            points[walking] += spread[:, None] * rng.standard_normal(
                (len(walking), starts.shape[1]), "f4"
            )
            walking = walking[np.abs(points[walking]).max(axis=1) < 1]
        return cls(
            project_to_boundary(points.clip(-1, 1), np.abs(points).argmax(axis=1)),
            durations,
            passed,
            ages,
        )


@dataclass(eq=False)
class FeynmanKacValidator:
    cube: HypercubeProblem
    starts: np.ndarray
    paths: BrownianPaths
    axes: np.ndarray
    _error: float = field(init=False, default=np.inf)
    _std: float = field(init=False, default=1.0)

    @classmethod
    def create(cls, cube: HypercubeProblem, rng: np.random.Generator) -> "FeynmanKacValidator":
        """In few dimensions a walker goes far, so more are needed."""
        starts = rng.uniform(-1, 1, (_START_POINTS, cube.dimensions))
        each = int(np.clip(400 // cube.dimensions, 6, 64))
        paths = BrownianPaths.simulate(starts.repeat(each, axis=0), rng)
        return cls(
            cube,
            starts,
            paths,
            rng.integers(cube.dimensions, size=(len(paths.exit_points), _SAMPLED_AXES)),
        )

    def errors(self, model: Any) -> tuple[np.ndarray, float]:
        """The truth less the network at each start, and its root mean square, in amplitudes."""
        cube = self.cube
        paths = self.paths
        matrices = [np.asarray(matrix, float) for matrix in model]
        with np.errstate(all="ignore"):
            growth = cube.source_derivative(
                paths.interior_points, cube.values(matrices, paths.interior_points)
            )
            residuals = cube.residuals(matrices, paths.interior_points, self.axes).mean(axis=1)
            misfits = cube.dirichlet_values(paths.exit_points) - cube.values(
                matrices, paths.exit_points
            )
            gathered = paths.exit_times * residuals * np.exp(growth * paths.interior_times)
            each = (misfits * np.exp(growth * paths.exit_times) + gathered).reshape(
                _START_POINTS, -1
            )
            squares = each.mean(axis=1) ** 2 - each.var(axis=1, ddof=1) / each.shape[1]
        return each.mean(axis=1), float(
            np.sqrt(max(squares.mean(), squares.std() / np.sqrt(_START_POINTS)))
        )

    def values(self, model: Any) -> np.ndarray:
        """At the starts, in the field's units."""
        matrices = [np.asarray(matrix, float) for matrix in model]
        return np.asarray(
            self.cube.shift + self.cube.amplitude * self.cube.values(matrices, self.starts)
        )

    def validate(self, model: Any) -> float:
        self._error = self.cube.amplitude * self.errors(model)[1]
        self._std = self.values(model).std() + 1e-300
        return self._error / self._std

    def meets_tolerance(self, model: Any) -> bool:
        return is_within_tolerance(
            self.cube.problem, np.array([self._error / 0.9]), np.array([self._std])
        )

    def seconds_to_finish(self) -> float:
        return 3.0
