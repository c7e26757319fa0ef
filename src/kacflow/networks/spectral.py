"""Truncated Fourier transforms as real matrix products, which beat FFTs at a few modes.

Arrays have their space axes first, then the batch, then the channels.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array


def waves(size: int, modes: int) -> np.ndarray:
    """(size, 2·modes): the cosines and then the sines of the lowest modes, at even points."""
    angles = 2 * np.pi * np.outer(np.arange(size) / size, np.arange(modes))
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def _analysis(size: int, modes: int) -> np.ndarray:
    """(2·modes, size): from values to the coefficients of `waves`."""
    unpaired = 2 * np.tile(np.arange(modes), 2) % size == 0
    return (np.where(unpaired, 1, 2) / size * waves(size, modes)).T.astype(np.float32)


def _along_each_axis(matrices: list[np.ndarray], values: Array) -> Array:
    for axis, matrix in enumerate(matrices):
        before, after = values.shape[:axis], values.shape[axis + 1 :]
        lines = values.reshape(math.prod(before), matrix.shape[1], -1)
        stacked = jnp.broadcast_to(matrix, (len(lines), *matrix.shape))
        values = (stacked @ lines).reshape(*before, len(matrix), *after)
    return values


def filtered(values: Array, weights: Array) -> Array:
    """Each channel's convolution with a kernel of its own, which commutes with every shift.

    `weights` is (2^axes, *modes, channels): a kernel's even and odd parts along each axis.
    """
    modes, shape = weights.shape[1:-1], values.shape[:-2]
    spectrum = _along_each_axis(list(map(_analysis, shape, modes)), values)
    paired = [size for count in modes for size in (2, count)]
    parts = [spectrum.reshape(*paired, *values.shape[-2:])]
    for axis in range(0, len(paired), 2):
        signs = np.array([1, -1], "f4").reshape(2, *[1] * (len(paired) + 1 - axis))
        parts += [jnp.flip(part, axis) * signs for part in parts]  # a quarter turn of each mode
    spread = [size for count in modes for size in (1, count)]
    total = sum(part * w.reshape(*spread, 1, -1) for part, w in zip(parts, weights, strict=True))
    return _along_each_axis(list(map(waves, shape, modes)), jnp.reshape(total, spectrum.shape))


def regridded(values: Array, shape: tuple[int, ...]) -> Array:
    """The modes that both grids hold, on a grid of this shape."""
    if values.shape[:-2] == shape:
        return values
    sizes = zip(values.shape[:-2], shape, strict=True)
    shared = [(old, new, (min(old, new) + 1) // 2) for old, new in sizes]
    return _along_each_axis([waves(n, m) @ _analysis(o, m) for o, n, m in shared], values)
