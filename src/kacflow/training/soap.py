"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each matrix's gradient covariances."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

_MOMENTUM, _DECAY, _REFRESH_PERIOD = 0.95, 0.99, 32


class SoapMoments(NamedTuple):
    """For one matrix, or an array of matrices that share one pair of factors."""

    mean: Array  # this and `square` are in the rotated basis
    mean_square: Array
    factors: tuple[Array, ...]
    bases: tuple[Array, ...]


class SoapState(NamedTuple):
    steps: Any
    moments: list[SoapMoments]


def soap() -> optax.GradientTransformation:
    """Gives directions of about unit size, for the caller to scale by minus the learning rate."""

    def init(weights: Any) -> SoapState:
        return SoapState(np.zeros((), np.int32), list(map(_init_moments, jax.tree.leaves(weights))))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, SoapState]:
        leaves, structure = jax.tree.flatten(gradients)
        steps = state.steps + 1
        moments = list(map(_update_factors, state.moments, leaves))
        period = _REFRESH_PERIOD * jnp.where(steps < 8 * _REFRESH_PERIOD, 1, 2)  # the bases settle
        due = (steps % period == 0) | (steps == 4) | (steps == 12)
        moments = jax.lax.cond(due, lambda: list(map(_refresh_bases, moments)), lambda: moments)
        results = [_direction(m, g, steps) for m, g in zip(moments, leaves, strict=True)]
        directions, moments = map(list, zip(*results, strict=True))
        return jax.tree.unflatten(structure, directions), SoapState(steps, moments)

    return optax.GradientTransformation(init, update)


def _init_moments(weight: Array) -> Any:
    """In NumPy, which has nothing to compile."""
    factors = tuple(np.zeros((side, side), weight.dtype) for side in weight.shape[-2:])
    bases = tuple(np.eye(side, dtype=weight.dtype) for side in weight.shape[-2:])
    zeros = np.zeros(weight.shape, weight.dtype)
    return SoapMoments._make((zeros, zeros, factors, bases))


def _update_factors(moments: SoapMoments, gradient: Array) -> SoapMoments:
    rows = gradient.reshape(-1, gradient.shape[-1])
    columns = gradient.mT.reshape(-1, gradient.shape[-2])
    pairs = zip(moments.factors, (columns, rows), strict=True)
    return moments._replace(factors=tuple(_DECAY * old + side.T @ side for old, side in pairs))


def _refresh_bases(moments: SoapMoments) -> SoapMoments:
    """In the factors' present eigenbases. Each new direction takes its share of `square`."""
    bases = tuple(map(_eigenbasis, moments.factors))
    left, right = (old.T @ new for old, new in zip(moments.bases, bases, strict=True))
    square = (left**2).T @ moments.mean_square @ right**2
    return SoapMoments(left.T @ moments.mean @ right, square, moments.factors, bases)


def _eigenbasis(factor: Array) -> Array:
    scaled = factor / (jnp.trace(factor) + 1e-30) + 1e-9 * jnp.eye(len(factor), dtype=factor.dtype)
    return jnp.linalg.eigh(scaled, symmetrize_input=False)[1]


def _direction(moments: SoapMoments, gradient: Array, steps: Array) -> tuple[Array, SoapMoments]:
    left, right = moments.bases
    rotated = left.T @ gradient @ right
    mean = _MOMENTUM * moments.mean + (1 - _MOMENTUM) * rotated
    square = _DECAY * moments.mean_square + (1 - _DECAY) * rotated**2
    correction = jnp.sqrt(1 - _DECAY**steps) / (1 - _MOMENTUM**steps)
    direction = left @ (correction * mean / (jnp.sqrt(square) + 1e-12)) @ right.T
    return direction.astype(gradient.dtype), moments._replace(mean=mean, mean_square=square)
