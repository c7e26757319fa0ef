"""Local operations on arrays (*grid, B, channels): convolutions, and changes of grid."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.networks.layers import Weights, init_matrix
from kacflow.networks.spectral import apply_per_axis


def init_kernel(
    rng: np.random.Generator, axes: int, inputs: int, outputs: int, gain: float = 1.0
) -> Weights:
    """Return weights ((1 + 2·axes)·inputs, outputs) for `stencil_conv`."""
    return init_matrix(rng, (1 + 2 * axes) * inputs, outputs, gain)


def stencil_conv(values: Array, weights: Array, nonperiodic: tuple[bool, ...]) -> Array:
    """Convolve over each point and its two neighbours along each axis.

    The rows of `weights` act on the point, and then on the lower and the upper neighbour along each
    axis in turn. At a boundary, the point stands in for its missing neighbour.
    """
    parts = [values]
    for axis, bounded in enumerate(nonperiodic):
        padding = [(1, 1) if other == axis else (0, 0) for other in range(values.ndim)]
        padded = jnp.pad(values, padding, mode="edge" if bounded else "wrap")
        parts += [padded[(*[slice(None)] * axis, side)] for side in (slice(-2), slice(2, None))]
    return jnp.concatenate(parts, axis=-1) @ weights


def linear_resize(values: Array, shape: tuple[int, ...], nonperiodic: tuple[bool, ...]) -> Array:
    """Move to another grid: by linear interpolation if it is finer, and by averaging if coarser."""
    if values.shape[:-2] == shape:
        return values
    return apply_per_axis(list(map(_resize_matrix, values.shape[:-2], shape, nonperiodic)), values)


def _resize_matrix(old: int, new: int, bounded: bool) -> np.ndarray:
    """Return (new, old): hat functions as wide as the coarser grid's cells, with unit row sums."""
    targets, sources = (np.linspace(0, 1, size, endpoint=bounded) for size in (new, old))
    gaps = np.abs(np.subtract.outer(targets, sources))
    if not bounded:
        gaps = np.minimum(gaps, 1 - gaps)
    hats = np.maximum(1 - gaps * (min(old, new) - bounded), 0)
    return np.asarray(hats / hats.sum(axis=1, keepdims=True), np.float32)
