"""BFGS with a dense inverse Hessian. Optax has only the limited-memory form."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree


class BfgsState(NamedTuple):
    """The inverse Hessian's estimate, and the flat weights and gradient of the last step."""

    inverse_hessian: Array
    weights: Array
    gradient: Array


def bfgs() -> optax.GradientTransformation:
    """Return the transformation from a gradient g to the direction H·g, which the caller subtracts.

    With s and y the changes in the weights and the gradient, and ρ = 1/(sᵀy),

        H ← (I - ρ·syᵀ)·H·(I - ρ·ysᵀ) + ρ·ssᵀ

    from H = I. `update` needs the weights as `params`. It does no line search. Memory and time grow
    as the square of the number of weights, and noisy gradients spoil H.
    """

    def init(weights: Any) -> BfgsState:
        flat = ravel_pytree(weights)[0]
        return BfgsState(jnp.eye(len(flat)), flat, jnp.zeros_like(flat))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, BfgsState]:
        gradient, unravel = ravel_pytree(gradients)
        weights = ravel_pytree(params)[0]
        moved, change = weights - state.weights, gradient - state.gradient
        curvature = moved @ change
        # Without positive curvature the update would lose definiteness, so it is skipped.
        gain = jnp.where(curvature > 0, 1 / curvature, 0)
        pulled = gain * (state.inverse_hessian @ change)
        stretch = gain * (1 + change @ pulled)
        inverse = (
            state.inverse_hessian
            + jnp.outer(stretch * moved - pulled, moved)
            - jnp.outer(moved, pulled)
        )
        return unravel(inverse @ gradient), BfgsState(inverse, weights, gradient)

    return optax.GradientTransformation(init, update)
