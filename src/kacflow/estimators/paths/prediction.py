"""A trained solution in many dimensions at many queries, with its stated errors."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.cores import thread_map
from kacflow.defaults import paths as defaults
from kacflow.estimators.paths.error_model import PathErrorModel, error_features
from kacflow.estimators.paths.measurement import in_chunks
from kacflow.models.feature_solution import FeatureSolution
from kacflow.models.point_outputs import PointOutputs
from kacflow.spaces.queries import Queries

_BLOCK_COORDINATES = 2**21


@dataclass(frozen=True, eq=False)
class StatedSolution:
    """A trained solution, with its outputs and its error model."""

    solution: FeatureSolution
    outputs: PointOutputs
    error_model: PathErrorModel

    def __call__(self, queries: Queries, outputs: bool = True) -> Array:
        """Return the field and any outputs, (B, results), as a pure JAX function."""
        return jnp.asarray(_results(self.outputs, self.solution, queries, outputs))

    def with_errors(self, queries: Queries) -> tuple[np.ndarray, np.ndarray]:
        """Return the results and a bound on the error of each, both (B, results), in float64."""
        primaries, features = in_chunks(partial(_evaluate, self.outputs, self.solution), queries)
        with np.errstate(all="ignore"):
            values = self.outputs.combine(primaries, queries, np)
            return values, self.outputs.propagate(
                primaries, self.error_model(features, primaries), queries
            )

    def on_grid(
        self, parameters: np.ndarray, elapsed: np.ndarray, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the results (N, times, results, points), and their stated errors.

        Those are root mean squares over the points, (N, times, results).
        """
        shape, size = (
            (len(parameters), len(elapsed), len(points)),
            _BLOCK_COORDINATES // (points.shape[1] + 32),
        )

        def evaluate(first: int) -> tuple[np.ndarray, np.ndarray]:
            rows, times, places = np.unravel_index(
                np.arange(first, min(first + size, np.prod(shape))), shape
            )
            return self.with_errors(Queries(points[places], elapsed[times], parameters[rows]))

        parts = zip(*thread_map(evaluate, range(0, np.prod(shape), size)), strict=True)
        values, bounds = (np.concatenate(part).reshape(*shape, -1).swapaxes(2, 3) for part in parts)
        discount = defaults.MANY_POINTS_DISCOUNT * (1 - len(np.unique(points, axis=0)) ** -0.5)
        return values, (1 - discount) * np.sqrt(np.mean(bounds**2, axis=-1))


@partial(jax.jit, static_argnums=(0, 3))
def _results(
    outputs: PointOutputs, solution: FeatureSolution, queries: Queries, every: bool
) -> Any:
    if not every:
        return solution(queries)[:, None]
    return outputs.combine(outputs.evaluate_primaries(solution, queries), queries)


@partial(jax.jit, static_argnums=0)
def _evaluate(outputs: PointOutputs, solution: FeatureSolution, queries: Queries) -> Any:
    return outputs.evaluate_primaries(solution, queries), error_features(solution, queries)
