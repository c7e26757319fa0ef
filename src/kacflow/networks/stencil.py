"""Local operations on arrays (*grid, B, channels): convolutions, and changes of grid."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.networks.layers import Weights, init_matrix
from kacflow.networks.spectral import apply_per_axis


def init_kernel(
    rng: np.random.Generator, axes: int, inputs: int, outputs: int, gain: float = 1.0
) -> Weights:
    return init_matrix(rng, (1 + 2 * axes) * inputs, outputs, gain)


def stencil_conv(values: Array, weights: Array, walled: tuple[bool, ...]) -> Array:
    """Over each point, and its two neighbours along each axis."""
    parts = [values]
    for axis, wall in enumerate(walled):
        padding = [(1, 1) if other == axis else (0, 0) for other in range(values.ndim)]
        padded = jnp.pad(values, padding, mode="edge" if wall else "wrap")
        parts += [padded[(*[slice(None)] * axis, side)] for side in (slice(-2), slice(2, None))]
    return jnp.concatenate(parts, axis=-1) @ weights


def linear_resize(values: Array, shape: tuple[int, ...], walled: tuple[bool, ...]) -> Array:
    """By linear interpolation, or by its averaging transpose where the grid gets coarser."""
    return (
        values
        if values.shape[:-2] == shape
        else apply_per_axis(list(map(_resize_matrix, values.shape[:-2], shape, walled)), values)
    )


def _resize_matrix(old: int, new: int, wall: bool) -> np.ndarray:
    gaps = np.abs(np.subtract.outer(np.linspace(0, 1, new, wall), np.linspace(0, 1, old, wall)))
    hats = np.maximum(
        1 - (gaps if wall else np.minimum(gaps, 1 - gaps)) * (min(old, new) - wall), 0
    )
    return np.asarray(hats / hats.sum(axis=1, keepdims=True), np.float32)
