"""Truncated Fourier transforms as real matrix products, which beat FFTs at a few modes.

Arrays are (*grid, B, channels), on a uniform grid. A non-periodic axis includes both its ends.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

# For each axis, the matrices from values at its points to Fourier coefficients, and back.
Transforms = tuple[tuple[Any, Any], ...]


def fourier_basis(size: int, modes: int, nonperiodic: bool = False) -> np.ndarray:
    """Return (size, 2·modes): the cosines and then the sines of the lowest modes.

    On a non-periodic axis they are half waves, and the cosines and the sines are each a whole
    basis.
    """
    positions = np.linspace(0, 1, size, endpoint=nonperiodic)
    return fourier_basis_at(positions, modes, nonperiodic).astype(np.float32)


def fourier_basis_at(positions: np.ndarray, modes: int, nonperiodic: bool = False) -> np.ndarray:
    """Return `fourier_basis` at any positions from 0 to 1, in float64."""
    angles = np.outer(positions, (np.pi if nonperiodic else 2 * np.pi) * np.arange(modes))
    return np.hstack([np.cos(angles), np.sin(angles)])


def analysis_matrix(size: int, modes: int, nonperiodic: bool = False) -> np.ndarray:
    """Return the matrix (2·modes, size) from values to coefficients in `fourier_basis`.

    On a non-periodic axis, the cosines and the sines each carry half of the function.
    """
    weights = np.ones(size)
    weights[[0, -1]] = 0.5 if nonperiodic else 1
    basis = fourier_basis(size, modes, nonperiodic).T
    matrix = basis * weights
    norms = np.sum(matrix * basis, axis=1, keepdims=True)
    return np.asarray(matrix / np.maximum(norms, 1) / (1 + nonperiodic), np.float32)


def apply_per_axis(matrices: Sequence[Any], values: Array) -> Array:
    """Multiply each leading axis of `values` by its own matrix (new size, old size), if any."""
    for axis, matrix in enumerate(matrices):
        if matrix is None:
            continue
        before, after = values.shape[:axis], values.shape[axis + 1 :]
        lines = values.reshape(math.prod(before), matrix.shape[1], -1)
        stacked = jnp.broadcast_to(matrix, (len(lines), *matrix.shape))
        values = (stacked @ lines).reshape(*before, len(matrix), *after)
    return values


def spectral_conv(
    values: Array,
    weights: Array,
    nonperiodic: tuple[bool, ...],
    transforms: Transforms | None = None,
) -> Array:
    """Convolve each channel with a kernel of its own, and drop the higher modes.

    `weights` is (2^axes, *modes, channels): a kernel's even and odd parts along each axis. On one
    periodic axis, mode k is multiplied by weights[0, |k|] + i·sign(k)·weights[1, |k|]. A
    non-periodic axis has twice as many weights: those of the cosines, and then those of the sines.

    The grid is uniform, unless the `transforms` of another are given.
    """
    copies, modes = [1 + bounded for bounded in nonperiodic], count_modes(weights, nonperiodic)
    axes = zip(values.shape[:-2], modes, nonperiodic, strict=True)
    transforms = transforms or tuple((analysis_matrix(*a), fourier_basis(*a)) for a in axes)
    analysis, synthesis = zip(*transforms, strict=True)
    spectrum = apply_per_axis(analysis, values)
    paired = [size for count in modes for size in (2, count)]
    parts = [spectrum.reshape(*paired, *values.shape[-2:])]
    for axis in range(0, len(paired), 2):
        signs = np.array([1, -1], "f4").reshape(2, *[1] * (len(paired) + 1 - axis))
        parts += [jnp.flip(part, axis) * signs for part in parts]  # a quarter turn of each mode
    spread = [size for pair in zip(copies, modes, strict=True) for size in pair]
    total = sum(part * w.reshape(*spread, 1, -1) for part, w in zip(parts, weights, strict=True))
    return apply_per_axis(synthesis, jnp.reshape(total, spectrum.shape))


def count_modes(weights: Any, nonperiodic: tuple[bool, ...]) -> list[int]:
    """Return the number of modes that the weights of `spectral_conv` keep along each axis."""
    counts = weights.shape[-1 - len(nonperiodic) : -1]
    return [count // (1 + bounded) for count, bounded in zip(counts, nonperiodic, strict=True)]


def spectral_resample(values: Array, shape: tuple[int, ...]) -> Array:
    """Move periodic values to a grid of this shape, keeping the modes that both grids hold."""
    if values.shape[:-2] == shape:
        return values
    matrices = []
    for old, new in zip(values.shape[:-2], shape, strict=True):
        modes = (min(old, new) + 1) // 2
        matrices.append(fourier_basis(new, modes) @ analysis_matrix(old, modes))
    return apply_per_axis(matrices, values)
