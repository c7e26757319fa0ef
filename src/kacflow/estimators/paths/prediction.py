"""A trained solution in many dimensions at many queries, with its stated errors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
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
from kacflow.models.point_outputs import PointOutputs, field_alone
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.problem.physical_limits import LimitNotes
from kacflow.spaces.norms import rms
from kacflow.spaces.queries import Queries

_BLOCK_COORDINATES = 2**21


@dataclass(frozen=True, eq=False)
class StatedSolution:
    """A trained solution, with its outputs, its error model and its physical limits."""

    solution: FeatureSolution
    outputs: PointOutputs
    error_model: PathErrorModel
    limits: LimitNotes

    def __call__(self, queries: Queries, outputs: bool = True) -> Array:
        """Return the field and any outputs, (B, results), as a pure JAX function."""
        return jnp.asarray(self._results(self.solution, queries, outputs))

    @cached_property
    def _results(self) -> Callable[..., Array]:
        def results(solution: FeatureSolution, queries: Queries, every: bool) -> Any:
            outputs = self.outputs if every else field_alone(self.outputs.problem)
            primaries = outputs.evaluate_primaries(solution, queries)
            return outputs.combine(outputs.within_limits(primaries, queries, self.limits), queries)

        return jax.jit(results, static_argnums=2)

    def with_errors(self, queries: Queries) -> tuple[np.ndarray, np.ndarray]:
        """Return the results and a bound on the error of each, both (B, results).

        They are in float64, unless the queries are traced.
        """
        evaluate, xp = partial(_evaluate, self.outputs, self.solution), namespace_of(*queries)
        primaries, features = in_chunks(evaluate, queries) if xp is np else evaluate(queries)
        with np.errstate(all="ignore"):
            bounds = self.error_model(features, primaries)  # which clipping can only improve on
            primaries = self.outputs.within_limits(primaries, queries, self.limits, xp)
            values = self.outputs.combine(primaries, queries, xp)
            return values, self.outputs.propagate(primaries, bounds, queries)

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
        return values, error_over(points, bounds)


def error_over(points: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the root mean square error over some points, from the bounds (..., points) at each."""
    discount = defaults.MANY_POINTS_DISCOUNT * (1 - len(np.unique(points, axis=0)) ** -0.5)
    return as_array((1 - discount) * rms(bounds, axis=-1))


@partial(jax.jit, static_argnums=0)
def _evaluate(outputs: PointOutputs, solution: FeatureSolution, queries: Queries) -> Any:
    return outputs.evaluate_primaries(solution, queries), error_features(solution, queries)
