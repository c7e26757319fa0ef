"""Truncated Fourier transforms as real matrix products, which beat FFTs at a few modes.

Arrays are (*grid, B, channels), on a uniform grid. A non-periodic axis includes both its ends.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array


def fourier_basis(size: int, modes: int, nonperiodic: bool = False) -> np.ndarray:
    """Return (size, 2·modes): the cosines and then the sines of the lowest modes.

    On a non-periodic axis they are half waves, and the cosines and the sines are each a whole
    basis.
    """
    points = np.linspace(0, np.pi if nonperiodic else 2 * np.pi, size, endpoint=nonperiodic)
    angles = np.outer(points, np.arange(modes))
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def _analysis_matrix(size: int, modes: int, nonperiodic: bool = False) -> np.ndarray:
    """Return the matrix (2·modes, size) from values to coefficients in `fourier_basis`.

    On a non-periodic axis, the cosines and the sines each carry half of the function.
    """
    weights = np.ones(size)
    weights[[0, -1]] = 0.5 if nonperiodic else 1
    basis = fourier_basis(size, modes, nonperiodic).T
    matrix = basis * weights
    norms = np.sum(matrix * basis, axis=1, keepdims=True)
    return np.asarray(matrix / np.maximum(norms, 1) / (1 + nonperiodic), np.float32)


def apply_per_axis(matrices: list[np.ndarray], values: Array) -> Array:
    """Multiply each leading axis of `values` by its own matrix (new size, old size)."""
    for axis, matrix in enumerate(matrices):
        before, after = values.shape[:axis], values.shape[axis + 1 :]
        lines = values.reshape(math.prod(before), matrix.shape[1], -1)
        stacked = jnp.broadcast_to(matrix, (len(lines), *matrix.shape))
        values = (stacked @ lines).reshape(*before, len(matrix), *after)
    return values


def spectral_conv(values: Array, weights: Array, nonperiodic: tuple[bool, ...]) -> Array:
    """Convolve each channel with a kernel of its own, and drop the higher modes.

    `weights` is (2^axes, *modes, channels): a kernel's even and odd parts along each axis. On one
    periodic axis, mode k is multiplied by weights[0, |k|] + i·sign(k)·weights[1, |k|]. A
    non-periodic axis has twice as many weights: those of the cosines, and then those of the sines.
    """
    shape = values.shape[:-2]
    copies = [1 + bounded for bounded in nonperiodic]
    modes = [count // n for count, n in zip(weights.shape[1:-1], copies, strict=True)]
    spectrum = apply_per_axis(list(map(_analysis_matrix, shape, modes, nonperiodic)), values)
    paired = [size for count in modes for size in (2, count)]
    parts = [spectrum.reshape(*paired, *values.shape[-2:])]
    for axis in range(0, len(paired), 2):
        signs = np.array([1, -1], "f4").reshape(2, *[1] * (len(paired) + 1 - axis))
        parts += [jnp.flip(part, axis) * signs for part in parts]  # a quarter turn of each mode
    spread = [size for pair in zip(copies, modes, strict=True) for size in pair]
    total = sum(part * w.reshape(*spread, 1, -1) for part, w in zip(parts, weights, strict=True))
    synthesis = list(map(fourier_basis, shape, modes, nonperiodic))
    return apply_per_axis(synthesis, jnp.reshape(total, spectrum.shape))


def spectral_resample(values: Array, shape: tuple[int, ...]) -> Array:
    """Move periodic values to a grid of this shape, keeping the modes that both grids hold."""
    if values.shape[:-2] == shape:
        return values
    matrices = []
    for old, new in zip(values.shape[:-2], shape, strict=True):
        modes = (min(old, new) + 1) // 2
        matrices.append(fourier_basis(new, modes) @ _analysis_matrix(old, modes))
    return apply_per_axis(matrices, values)
