"""The stated error of a solution in many dimensions, at each query."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import paths as defaults
from kacflow.estimators.operators.conformal import ConformalBound
from kacflow.estimators.paths.measurement import Means
from kacflow.models.feature_solution import FeatureSolution
from kacflow.spaces.queries import Queries


def error_features(solution: FeatureSolution, queries: Queries) -> Array:
    """Return (B, features): what the size of the error is regressed on. Runs depend on these."""
    base, basis, inputs = solution.functions(queries)
    sizes = jnp.stack([jnp.sum(basis**2, axis=1), (solution(queries) - base) ** 2], axis=1)
    floor = 1e-6 * jnp.sum(jnp.square(solution.gains).min())
    remoteness = jnp.log1p(jnp.mean(inputs**2, axis=1, keepdims=True))
    compressed = jnp.arcsinh(inputs)
    return jnp.concatenate([jnp.log(sizes + floor), remoteness, compressed, compressed**2], axis=1)


@dataclass(frozen=True, eq=False)
class PathErrorModel:
    """A bound on the error of each primary at a single query."""

    bounds: tuple[ConformalBound, ...]

    @classmethod
    def fit(cls, features: np.ndarray, primaries: np.ndarray, errors: Means) -> "PathErrorModel":
        """Fit it to the errors (primaries, P) that paths measured, plus their noise and bias."""
        groups = (np.arange(len(features)) % 2)[:, None] * 0
        sizes = np.sqrt(errors.mean**2 + errors.variance)
        sizes *= 1 + (errors.bias / (np.sqrt(np.mean(sizes**2, axis=1)) + 1e-300))[:, None]
        sizes += defaults.ROUNDING * np.sqrt(np.mean(primaries**2, axis=0))[:, None] + 1e-300
        return cls(
            tuple(ConformalBound.fit(features[:, None], each[:, None], groups) for each in sizes)
        )

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return the bounds (B, primaries), from `error_features`."""
        groups = np.zeros(len(features), int)
        return np.stack([bound(features, groups) for bound in self.bounds], axis=1)
