"""Truncated Fourier transforms as real matrix products, which beat FFTs at a few modes.

Arrays have their space axes first, then the batch, then the channels.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array


def fourier_basis(size: int, modes: int, walled: bool = False) -> np.ndarray:
    """(size, 2·modes): the cosines and then the sines of the lowest modes, at even points.

    Between walls they are half waves, and the cosines and the sines are each a whole basis.
    """
    angles = np.outer(
        np.linspace(0, np.pi if walled else 2 * np.pi, size, walled), np.arange(modes)
    )
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def _analysis_matrix(size: int, modes: int, walled: bool = False) -> np.ndarray:
    """(2·modes, size): from values to the coefficients of `waves`."""
    weights = np.ones(size)
    weights[[0, -1]] = 0.5 if walled else 1
    matrix = fourier_basis(size, modes, walled).T * weights
    norms = np.sum(matrix * fourier_basis(size, modes, walled).T, axis=1, keepdims=True)
    return np.asarray(matrix / np.maximum(norms, 1) / (1 + walled), np.float32)


def apply_per_axis(matrices: list[np.ndarray], values: Array) -> Array:
    for axis, matrix in enumerate(matrices):
        before, after = values.shape[:axis], values.shape[axis + 1 :]
        lines = values.reshape(math.prod(before), matrix.shape[1], -1)
        stacked = jnp.broadcast_to(matrix, (len(lines), *matrix.shape))
        values = (stacked @ lines).reshape(*before, len(matrix), *after)
    return values


def spectral_conv(values: Array, weights: Array, walled: tuple[bool, ...]) -> Array:
    """Each channel's convolution with a kernel of its own.

    `weights` is (2^axes, *modes, channels): a kernel's even and odd parts along each axis.
    Between walls, the cosines and the sines each have weights of their own.
    """
    shape = values.shape[:-2]
    modes = [count // (1 + wall) for count, wall in zip(weights.shape[1:-1], walled, strict=True)]
    spectrum = apply_per_axis(list(map(_analysis_matrix, shape, modes, walled)), values)
    paired = [size for count in modes for size in (2, count)]
    parts = [spectrum.reshape(*paired, *values.shape[-2:])]
    for axis in range(0, len(paired), 2):
        signs = np.array([1, -1], "f4").reshape(2, *[1] * (len(paired) + 1 - axis))
        parts += [jnp.flip(part, axis) * signs for part in parts]  # a quarter turn of each mode
    spread = [size for count, wall in zip(modes, walled, strict=True) for size in (1 + wall, count)]
    total = sum(part * w.reshape(*spread, 1, -1) for part, w in zip(parts, weights, strict=True))
    return apply_per_axis(
        list(map(fourier_basis, shape, modes, walled)), jnp.reshape(total, spectrum.shape)
    )


def spectral_resample(values: Array, shape: tuple[int, ...]) -> Array:
    """The modes that both grids hold, on a grid of this shape."""
    if values.shape[:-2] == shape:
        return values
    sizes = zip(values.shape[:-2], shape, strict=True)
    shared = [(old, new, (min(old, new) + 1) // 2) for old, new in sizes]
    return apply_per_axis(
        [fourier_basis(n, m) @ _analysis_matrix(o, m) for o, n, m in shared], values
    )
