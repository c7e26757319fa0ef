"""One long step in a hypercube, as a cheap stand-in for a whole path in training.

It is exact for constant coefficients and independent components, but for paths that would meet
both of two opposite sides. Its error changes how fast training converges, and not to what.
"""

import jax
import jax.numpy as jnp
from jax import Array

from kacflow.spaces.queries import Queries
from kacflow.stochastic.diffusion import Diffusion, DiffusionProcess, Guide
from kacflow.stochastic.noise import independent_normals


def leap(
    diffusion: Diffusion, guide: Guide | None, starts: Queries, key: Array
) -> tuple[Queries, Array]:
    """Return a later place of each path and a weight, as `PathSampler.inner_points` does."""
    domain, (time_key, step_key) = diffusion.form.domain, jax.random.split(key)
    low, high = domain.side
    process = DiffusionProcess(diffusion, starts.parameters, guide)
    coefficients = process.coefficients(starts.elapsed, starts.points)
    before = jnp.stack([starts.points - low, high - starts.points])
    spreading, speed = coefficients.variance_rate, jnp.abs(coefficients.drift)
    # A path leaves some time between reaching its nearest side and crossing the whole cube.
    soonest = 1 / (jnp.sum(spreading / before**2 + speed / before, axis=(0, 2)) + 1e-30)
    latest = (high - low) / (jnp.sum(spreading / (high - low) + speed / 2, axis=1) + 1e-30)
    lag, density = _sample_lag(soonest, latest, None if domain.steady else starts.elapsed, time_key)

    increment, variance = coefficients.sample_increment(
        lag, starts.points.shape, independent_normals, step_key
    )
    after = jnp.stack([before[0] + increment, before[1] - increment])
    # The chance that a Brownian bridge between the two places stays clear of every side.
    survival = jnp.prod(
        -jnp.expm1(-2 * before * jnp.maximum(after, 0) / (variance + 1e-30)), axis=(0, 2)
    )
    growth = (
        1 if coefficients.reaction is None else jnp.exp(jnp.minimum(lag * coefficients.reaction, 3))
    )
    points = jnp.where(survival[:, None] > 1e-4, starts.points + increment, starts.points)
    elapsed = starts.elapsed if domain.steady else jnp.maximum(starts.elapsed - lag, 0)
    return Queries(points, elapsed, starts.parameters), jnp.where(
        survival > 1e-4, survival * growth / density, 0
    )


def _sample_lag(
    soonest: Array, latest: Array, elapsed: Array | None, key: Array
) -> tuple[Array, Array]:
    """Return lags and their density, which is nearly even in their logarithm between two scales.

    With time, half are instead even in the root of the time that is left.
    """
    uniform, choice = jax.random.uniform(key, (2, len(soonest)), jnp.float32)
    latest = latest if elapsed is None else jnp.minimum(latest, elapsed)
    span = jnp.log1p(latest / soonest)
    lag = soonest * jnp.expm1(uniform * span)
    if elapsed is None:
        return lag, 1 / ((lag + soonest) * span)
    lag = jnp.where(choice < 0.5, lag, elapsed * (1 - uniform**2))
    by_root = 1 / (2 * jnp.sqrt(elapsed * (elapsed - lag)))
    return lag, ((lag <= latest) / ((lag + soonest) * span) + by_root) / 2
