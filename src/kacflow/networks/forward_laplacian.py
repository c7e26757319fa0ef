"""Carrying a gradient and one second-order operator forward through a network (Li et al., 2024).

For k variables that takes k + 2 passes, where nested differentiation takes 3k.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Jet(NamedTuple):
    """Functions of k variables y at B places, with what an operator L gives of them.

    L is linear and of second order, with no term in the value: L f = Σ Gₐᵦ ∂ₐ∂ᵦf + first
    derivatives. Its `metric` G has the shape (k, k, B).
    """

    value: Array  # (B, functions)
    tangents: Array  # (k, B, functions): the derivatives by y
    operator: Array  # (B, functions)

    def columns(self, which: slice) -> "Jet":
        """Return some of the functions."""
        return Jet(*(part[..., which] for part in self))


def push_forward(
    function: Callable[[Array], Array], variables: Array, operator: Array, metric: Array
) -> Jet:
    """Return the jet of any function of `variables` (B, k), given L of those, (B, k)."""

    def along(unit: Array, dual: Array) -> tuple[Array, Array]:
        def derivative(y: Array) -> Array:
            return jax.jvp(function, (y,), (jnp.broadcast_to(unit, y.shape),))[1]

        return jax.jvp(derivative, (variables,), (dual.T,))

    tangents, second = jax.vmap(along)(jnp.eye(len(metric), dtype=variables.dtype), metric)
    return Jet(function(variables), tangents, jnp.sum(second + tangents * operator.T[..., None], 0))


def inner_product(first: Jet, second: Jet, metric: Array) -> Jet:
    """Return the jet of the sum of two jets' products. Only the second may depend on weights."""
    cross = 2 * jnp.sum(_with_metric(first.tangents, metric) * second.tangents, axis=0)
    product = Jet(
        first.value * second.value,
        first.tangents * second.value + first.value * second.tangents,
        first.operator * second.value + first.value * second.operator + cross,
    )
    return Jet(*(part.sum(axis=-1, keepdims=True) for part in product))


def swish_mlp(matrices: Sequence[Array], inputs: Array) -> Array:
    """Apply a network to (B, inputs). The first row of each matrix is its layer's bias."""
    for matrix in matrices[:-1]:
        inputs = jax.nn.silu(inputs @ matrix[1:] + matrix[0])
    return inputs @ matrices[-1][1:] + matrices[-1][0]


def swish_mlp_jet(matrices: Sequence[Array], jet: Jet, metric: Array) -> Jet:
    """Return the jet of `swish_mlp`, given that of its inputs."""
    for matrix in matrices[:-1]:
        value, tangents, operator = _affine(matrix, jet)
        gate = jax.nn.sigmoid(value)
        first = gate * (1 + value * (1 - gate))
        second = gate * (1 - gate) * (2 + value * (1 - 2 * gate))
        curvature = second * _squared_norm(tangents, metric)
        jet = Jet(value * gate, first * tangents, first * operator + curvature)
    return _affine(matrices[-1], jet)


def _affine(matrix: Array, jet: Jet) -> Jet:
    weights = matrix[1:]
    return Jet(jet.value @ weights + matrix[0], jet.tangents @ weights, jet.operator @ weights)


def _with_metric(tangents: Array, metric: Array) -> Array:
    """Return Σᵦ Gₐᵦ·tangentsᵦ, as a constant."""
    # Written out, the sum fuses into one pass, which small batched products would not.
    constant = jax.lax.stop_gradient(tangents)
    return sum(metric[:, b, :, None] * constant[b] for b in range(len(metric)))  # type: ignore[return-value]


def _squared_norm(tangents: Array, metric: Array) -> Array:
    """Return Σ Gₐᵦ·tangentsₐ·tangentsᵦ. Its own derivative is written out, for speed."""
    doubled = 2 * tangents - jax.lax.stop_gradient(tangents)
    return jnp.sum(doubled * _with_metric(tangents, metric), axis=0)
