"""A network's error in many dimensions, by the Feynman-Kac formula.

The error e = u - network solves Δe + c·e + residual = 0, where c is the source's derivative by the
field. So at a point it is the mean, over Brownian paths from there, of the misfit where each
leaves, plus the residual integrated along it. Both are weighted by exp(c·t), with c taken at one
point of the path. The paths do not depend on the network, so they are sampled once.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kacflow.defaults import particles as defaults
from kacflow.methods.solutions.sampled_dimensions import HypercubeProblem
from kacflow.spaces.norms import is_within_tolerance
from kacflow.stochastic.exits import ExitPaths, sample_exit_paths


@dataclass(eq=False)
class FeynmanKacValidator:
    """Estimates a network's error on a hypercube, from fixed paths. A `model` is its weights."""

    cube: HypercubeProblem
    starts: np.ndarray  # (points, dimensions), in [-1, 1]
    paths: ExitPaths  # equally many from each start, in order
    axes: np.ndarray  # (paths, samples): those along which the residual is differentiated
    _error: float = field(init=False, default=np.inf)
    _std: float = field(init=False, default=1.0)

    @classmethod
    def create(cls, cube: HypercubeProblem, rng: np.random.Generator) -> "FeynmanKacValidator":
        """Sample uniform starting points, and the paths from them."""
        starts = rng.uniform(-1, 1, (defaults.START_POINTS, cube.dimensions))
        per_point = np.clip(
            defaults.PATHS_TIMES_DIMENSIONS // cube.dimensions,
            defaults.MIN_PATHS_PER_POINT,
            defaults.MAX_PATHS_PER_POINT,
        )
        paths = sample_exit_paths(starts.repeat(per_point, axis=0), int(rng.integers(2**63)))
        axes = rng.integers(cube.dimensions, size=(len(paths.exit_points), defaults.SAMPLED_AXES))
        return cls(cube, starts, paths, axes)

    def errors(self, model: Any) -> tuple[np.ndarray, float]:
        """Return the truth less the network at each start, and its RMS, in the cube's amplitudes.

        The paths' own variance is taken out of the mean square, which is never put below its own
        standard error.
        """
        with np.errstate(all="ignore"):
            samples = self._path_errors(model).reshape(len(self.starts), -1)
            means = samples.mean(axis=1)
            squares = means**2 - samples.var(axis=1, ddof=1) / samples.shape[1]
        mean_square = max(squares.mean(), squares.std() / np.sqrt(len(squares)))
        return means, float(np.sqrt(mean_square))

    def _path_errors(self, model: Any) -> np.ndarray:
        """Return (paths,): each path's estimate of the error at its start."""
        cube, matrices = self.cube, _in_float64(model)
        exits, exit_times, interior, interior_times = self.paths
        reaction = cube.source_derivative(interior, cube.values(matrices, interior))
        residuals = cube.residuals(matrices, interior, self.axes).mean(axis=1)
        misfits = cube.dirichlet_values(exits) - cube.values(matrices, exits)
        integrals = exit_times * residuals * np.exp(reaction * interior_times)
        return np.asarray(misfits * np.exp(reaction * exit_times) + integrals)

    def values(self, model: Any) -> np.ndarray:
        """Return (points,): the network at the starts, in the field's units."""
        scaled = self.cube.values(_in_float64(model), self.starts)
        return np.asarray(self.cube.shift + self.cube.amplitude * scaled)

    def validate(self, model: Any) -> float:
        """Return the RMS error relative to the network's standard deviation, and remember both."""
        self._error = self.cube.amplitude * self.errors(model)[1]
        self._std = self.values(model).std() + 1e-300
        return self._error / self._std

    def meets_tolerance(self, model: Any) -> bool:
        """Return whether the model that was last validated is safely within the tolerance."""
        error = np.array([self._error / defaults.TOLERANCE_MARGIN])
        return is_within_tolerance(self.cube.problem, error, np.array([self._std]))

    def seconds_to_finish(self) -> float:
        """Return the time to keep back from training for the final estimate."""
        return defaults.SECONDS_TO_FINISH


def _in_float64(model: Any) -> list[np.ndarray]:
    return [np.asarray(matrix, float) for matrix in model]
