"""The stated error of a solution in many dimensions, at each query."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import paths as defaults
from kacflow.defaults.particles import STANDARD_ERRORS
from kacflow.estimators.operators.conformal import ConformalBound
from kacflow.estimators.paths.measurement import Means
from kacflow.models.feature_solution import FeatureSolution
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.spaces import norms
from kacflow.spaces.queries import Queries


def error_features(solution: FeatureSolution, queries: Queries) -> Array:
    """Return (B, features): what the size of the error is regressed on. Runs depend on these."""
    base, basis, inputs = solution.functions(queries)
    sizes = jnp.stack([jnp.sum(basis**2, axis=1), (solution(queries) - base) ** 2], axis=1)
    floor = 1e-6 * solution.gains.min().astype(basis.dtype) ** 2
    remoteness = jnp.log1p(jnp.mean(inputs**2, axis=1, keepdims=True))
    compressed = jnp.arcsinh(inputs)
    return jnp.concatenate([jnp.log(sizes + floor), remoteness, compressed, compressed**2], axis=1)


@dataclass(frozen=True, eq=False)
class PathErrorModel:
    """A bound on the error of each primary at a single query."""

    bounds: tuple[ConformalBound, ...]
    sizes: np.ndarray  # (primaries,): their root mean squares

    @classmethod
    def fit(cls, features: np.ndarray, primaries: np.ndarray, errors: Means) -> "PathErrorModel":
        """Fit it to the errors (primaries, P) that paths measured."""

        sizes = norms.rms(primaries, axis=0) + 1e-300
        features, floors = _with_sizes(features, primaries / sizes), defaults.ROUNDING * sizes
        return cls(
            tuple(_fit_bound(features, errors.take(i), f) for i, f in enumerate(floors)), sizes
        )

    def __call__(self, features: np.ndarray, primaries: np.ndarray) -> np.ndarray:
        """Return the bounds (B, primaries), from `error_features`."""
        features, groups = (
            _with_sizes(features, primaries / self.sizes),
            np.zeros(len(features), int),
        )
        each = [bound(features, groups) for bound in self.bounds]
        return as_array(namespace_of(features).stack(each, axis=1))


def _with_sizes(features: np.ndarray, scaled_primaries: np.ndarray) -> np.ndarray:
    """Add each primary's own size, since a derivative is least accurate where it is large."""
    sizes, xp = abs(scaled_primaries), namespace_of(features)
    return as_array(xp.concatenate([features, xp.log(sizes + 0.01), xp.log1p(sizes)], axis=1))


def _fit_bound(features: np.ndarray, errors: Means, floor: float) -> ConformalBound:
    """Fit a bound to the measured errors, less the share that is surely the paths' noise."""
    rows, groups = features[:, None], np.zeros((len(features), 1), int)
    # A mean that is far below its own noise is so by chance.
    sizes = np.maximum(np.abs(errors.mean), np.sqrt(errors.variance) / 2)[:, None]
    scale = ConformalBound.fit(rows, sizes + floor, groups)(rows, groups)[:, 0]
    scaled = Means(errors.mean / scale, errors.variance / scale**2, errors.change / scale)
    share = scaled.upper_rms(STANDARD_ERRORS) / (norms.rms(scaled.mean) + 1e-300)
    return ConformalBound.fit(rows, share * sizes + floor, groups, defaults.COVERAGE)
