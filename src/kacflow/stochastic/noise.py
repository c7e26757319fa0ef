"""The random variables that drive a path."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

# From a key and a shape (..., axes) to standard normal variables.
NormalSource = Callable[[Array, tuple[int, ...]], Array]


def independent_normals(key: Array, shape: tuple[int, ...]) -> Array:
    """Return independent standard normal variables, in float32, which is cheaper and enough."""
    return jax.random.normal(key, shape, jnp.float32)


def stable_variance(key: Array, alpha: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Return random variances V such that S = √V·Z is isotropic and stable, for a normal Z.

    Then E exp(ik·S) = exp(-|k|^alpha), for 0 < alpha ≤ 2. V/2 is Kanter's one-sided stable
    variable of index alpha/2.
    """
    angle_key, wait_key = jax.random.split(key)
    index = alpha / 2
    angle = jnp.pi * jax.random.uniform(angle_key, shape, minval=1e-12)
    wait = jax.random.exponential(wait_key, shape)
    tail = (jnp.sin((1 - index) * angle) / wait) ** (1 / index - 1)
    return 2 * jnp.sin(index * angle) / jnp.sin(angle) ** (1 / index) * tail


def stable_log_variance_density(logarithm: Array, alpha: Array) -> Array:
    """Return the density of the logarithm of `stable_variance`, for 0 < alpha < 2.

    Given Kanter's angle it is Gumbel's. The angle is π·tanh(s), and the midpoint rule in s resolves
    its approach to π, which makes the tail.
    """
    spacing = 1 / 8
    nodes = spacing * (np.arange(64) + 0.5)
    angle, weights = np.pi * np.tanh(nodes), spacing / np.cosh(nodes) ** 2
    log_sine, angle, weights = (a.astype("f4") for a in (np.log(np.sin(angle)), angle, weights))
    index = alpha[..., None] / 2
    width = 1 / index - 1
    mode = jnp.log(2 * jnp.sin(index * angle)) - log_sine / index
    mode += width * jnp.log(jnp.sin((1 - index) * angle))
    below = jnp.minimum((mode - logarithm[..., None]) / width, 10)
    return jnp.sum(weights / width * jnp.exp(below - jnp.exp(below)), axis=-1)


def bridge_penetration(before: Array, after: Array, variance: Array, key: Array) -> Array:
    """Sample how far below zero a Brownian bridge from `before` ≥ 0 to `after` goes, or else 0.

    The minimum's law is inverted exactly. If `after` is positive too, the bridge reaches zero with
    the probability exp(-2·before·after/variance).
    """
    exponential = jax.random.exponential(key, before.shape, jnp.float32)
    spread = jnp.sqrt((after - before) ** 2 + 2 * variance * exponential)
    return jnp.maximum(spread - before - after, 0) / 2
