"""SOAP (Vyas et al., 2024): Adam, run in the eigenbases of each matrix's gradient covariances."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from kacflow.defaults import training as defaults


class SoapMoments(NamedTuple):
    """SOAP's state for one matrix, or for an array of matrices that share one pair of factors.

    Attributes:
        mean: The moving average of the rotated gradient.
        mean_square: That of its square.
        factors: The decaying sums of GGᵀ and of GᵀG.
        bases: Their eigenvectors at the last refresh.
    """

    mean: Array
    mean_square: Array
    factors: tuple[Array, ...]
    bases: tuple[Array, ...]


class SoapState(NamedTuple):
    """The step count, and the moments of each array of weights."""

    steps: Any
    moments: list[SoapMoments]


def soap() -> optax.GradientTransformation:
    """Return the transformation from gradients to directions with entries of about unit size.

    With G a matrix's gradient, and Q_L and Q_R the eigenvectors of the averages of GGᵀ and GᵀG,

        direction = Q_L·Adam(Q_Lᵀ·G·Q_R)·Q_Rᵀ

    The caller subtracts it, times the learning rate. Every array must have at least two axes. A
    refresh of the eigenvectors costs the cube of a matrix's side, so it suits narrow networks.
    """

    def init(weights: Any) -> SoapState:
        return SoapState(np.zeros((), np.int32), list(map(_init_moments, jax.tree.leaves(weights))))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, SoapState]:
        leaves, structure = jax.tree.flatten(gradients)
        steps = state.steps + 1
        moments = list(map(_update_factors, state.moments, leaves))
        moments = jax.lax.cond(
            _is_refresh_due(steps), lambda: list(map(_refresh_bases, moments)), lambda: moments
        )
        results = [_direction(m, g, steps) for m, g in zip(moments, leaves, strict=True)]
        directions, moments = map(list, zip(*results, strict=True))
        return jax.tree.unflatten(structure, directions), SoapState(steps, moments)

    return optax.GradientTransformation(init, update)


def _is_refresh_due(steps: Array) -> Array:
    period = defaults.SOAP_REFRESH_PERIOD
    has_settled = steps >= defaults.SOAP_SETTLING_PERIODS * period
    due = steps % (period * jnp.where(has_settled, 2, 1)) == 0
    for early in defaults.SOAP_EARLY_REFRESHES:
        due |= steps == early
    return due


def _init_moments(weight: Array) -> Any:
    """Return zero moments and identity bases, in NumPy, which has nothing to compile."""
    factors = tuple(np.zeros((side, side), weight.dtype) for side in weight.shape[-2:])
    bases = tuple(np.eye(side, dtype=weight.dtype) for side in weight.shape[-2:])
    zeros = np.zeros(weight.shape, weight.dtype)
    return SoapMoments._make((zeros, zeros, factors, bases))


def _update_factors(moments: SoapMoments, gradient: Array) -> SoapMoments:
    rows = gradient.reshape(-1, gradient.shape[-1])
    columns = gradient.mT.reshape(-1, gradient.shape[-2])
    pairs = zip(moments.factors, (columns, rows), strict=True)
    factors = tuple(defaults.SOAP_DECAY * old + side.T @ side for old, side in pairs)
    return moments._replace(factors=factors)


def _refresh_bases(moments: SoapMoments) -> SoapMoments:
    """Recompute the eigenbases, and rotate the moments into them.

    The mean square is rotated as if the old directions were uncorrelated.
    """
    bases = tuple(map(_eigenbasis, moments.factors))
    left, right = (old.T @ new for old, new in zip(moments.bases, bases, strict=True))
    square = (left**2).T @ moments.mean_square @ right**2
    return SoapMoments(left.T @ moments.mean @ right, square, moments.factors, bases)


def _eigenbasis(factor: Array) -> Array:
    scaled = factor / (jnp.trace(factor) + 1e-30) + 1e-9 * jnp.eye(len(factor), dtype=factor.dtype)
    return jnp.linalg.eigh(scaled, symmetrize_input=False)[1]


def _direction(moments: SoapMoments, gradient: Array, steps: Array) -> tuple[Array, SoapMoments]:
    """Take Adam's step in the eigenbases, and rotate it back."""
    momentum, decay = defaults.SOAP_MOMENTUM, defaults.SOAP_DECAY
    left, right = moments.bases
    rotated = left.T @ gradient @ right
    mean = momentum * moments.mean + (1 - momentum) * rotated
    square = decay * moments.mean_square + (1 - decay) * rotated**2
    correction = jnp.sqrt(1 - decay**steps) / (1 - momentum**steps)
    direction = left @ (correction * mean / (jnp.sqrt(square) + 1e-12)) @ right.T
    return direction.astype(gradient.dtype), moments._replace(mean=mean, mean_square=square)
