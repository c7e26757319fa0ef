"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each matrix's gradient covariances."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

_MOMENTUM, _DECAY, _REFRESH_EVERY = 0.95, 0.99, 20


class _Moments(NamedTuple):
    """For one weight. An array of matrices shares one pair of factors; a vector has none."""

    mean: Array
    square: Array  # in the rotated basis
    factors: tuple[Array, ...]
    bases: tuple[Array, ...]


class _State(NamedTuple):
    count: Array
    moments: list[_Moments]


def soap() -> optax.GradientTransformation:
    """Gives directions of about unit size, for the caller to scale by minus the learning rate."""

    def init(weights: Any) -> _State:
        return _State(jnp.zeros((), jnp.int32), list(map(_start, jax.tree.leaves(weights))))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, _State]:
        leaves, structure = jax.tree.flatten(gradients)
        count = state.count + 1
        moments = list(map(_accumulate, state.moments, leaves))
        due = (count % _REFRESH_EVERY == 0) | (count <= 2)
        moments = jax.lax.cond(due, lambda: list(map(_refreshed, moments)), lambda: moments)
        results = [_direction(m, g, count) for m, g in zip(moments, leaves, strict=True)]
        directions, moments = map(list, zip(*results, strict=True))
        return structure.unflatten(directions), _State(count, moments)

    return optax.GradientTransformation(init, update)


def _start(weight: Array) -> _Moments:
    sides = weight.shape[-2:] if weight.ndim > 1 else ()
    factors = tuple(jnp.zeros((side, side), weight.dtype) for side in sides)
    bases = tuple(jnp.eye(side, dtype=weight.dtype) for side in sides)
    return _Moments(jnp.zeros_like(weight), jnp.zeros_like(weight), factors, bases)


def _accumulate(moments: _Moments, gradient: Array) -> _Moments:
    mean = _MOMENTUM * moments.mean + (1 - _MOMENTUM) * gradient
    if not moments.factors:
        return moments._replace(mean=mean)
    rows = gradient.reshape(-1, gradient.shape[-1])
    columns = gradient.mT.reshape(-1, gradient.shape[-2])
    pairs = zip(moments.factors, (columns, rows), strict=True)
    factors = tuple(_DECAY * factor + (1 - _DECAY) * side.T @ side for factor, side in pairs)
    return moments._replace(mean=mean, factors=factors)


def _refreshed(moments: _Moments) -> _Moments:
    """In the factors' present eigenbases. Each new direction takes over its share of `square`."""
    if not moments.factors:
        return moments
    bases = tuple(map(_eigenbasis, moments.factors))
    left, right = ((old.T @ new) ** 2 for old, new in zip(moments.bases, bases, strict=True))
    return moments._replace(bases=bases, square=left.T @ moments.square @ right)


def _eigenbasis(factor: Array) -> Array:
    scaled = factor / (jnp.trace(factor) + 1e-30) + 1e-9 * jnp.eye(len(factor), dtype=factor.dtype)
    return jnp.linalg.eigh(scaled, symmetrize_input=False)[1]


def _direction(moments: _Moments, gradient: Array, count: Array) -> tuple[Array, _Moments]:
    def rotated(matrix: Array, back: bool = False) -> Array:
        if not moments.bases:
            return matrix
        left, right = moments.bases
        return left @ matrix @ right.T if back else left.T @ matrix @ right

    square = _DECAY * moments.square + (1 - _DECAY) * rotated(gradient) ** 2
    correction = jnp.sqrt(1 - _DECAY**count) / (1 - _MOMENTUM**count)
    direction = rotated(rotated(moments.mean) / (jnp.sqrt(square) + 1e-12), back=True)
    return (correction * direction).astype(gradient.dtype), moments._replace(square=square)
