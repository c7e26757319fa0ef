"""The random variables that drive a path."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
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


def bridge_penetration(before: Array, after: Array, variance: Array, key: Array) -> Array:
    """Sample how far below zero a Brownian bridge from `before` ≥ 0 to `after` goes, or else 0.

    The minimum's law is inverted exactly. If `after` is positive too, the bridge reaches zero with
    the probability exp(-2·before·after/variance).
    """
    exponential = jax.random.exponential(key, before.shape, jnp.float32)
    spread = jnp.sqrt((after - before) ** 2 + 2 * variance * exponential)
    return jnp.maximum(spread - before - after, 0) / 2
