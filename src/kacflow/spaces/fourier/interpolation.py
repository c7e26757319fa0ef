"""Trigonometric interpolation of values on uniform periodic grids.

A *phase* is a coordinate as a fraction of the period.
"""

import math

import numpy as np
from scipy import fft

from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.spaces.grid import Shape, fast_fft_size

_CHUNK_VALUES = 2**22  # the most interpolation weights to hold at once


def resize_axis(values: np.ndarray, axis: int, size: int, shift: float = 0.0) -> np.ndarray:
    """Add or drop modes to fit `size` points, which start `shift` periods further along."""
    old, xp = values.shape[axis], namespace_of(values)
    if old == size and not shift:
        return values
    transforms = fft if xp is np else xp.fft
    spectrum = xp.moveaxis(transforms.rfft(values, axis=axis, norm="forward"), axis, -1)
    spectrum = spectrum[..., : size // 2 + 1]
    modes = np.arange(spectrum.shape[-1])
    # The Nyquist entry of an even size stands for two modes, of half its height each.
    heights = np.where(2 * modes == size, 2.0, 1.0) / np.where(2 * modes == old, 2, 1)
    spectrum *= heights
    if shift:
        spectrum = spectrum * np.exp(2j * np.pi * shift * modes)
    return as_array(xp.moveaxis(transforms.irfft(spectrum, size, norm="forward"), -1, axis))


def sample_axis(values: np.ndarray, axis: int, size: int, shift: float = 0.0) -> np.ndarray:
    """Return the interpolant's values at `size` uniform points, with no mode dropped."""
    stride, xp = math.ceil(values.shape[axis] / size), namespace_of(values)
    fine = xp.moveaxis(resize_axis(values, axis, stride * size, shift), axis, -1)
    return as_array(xp.moveaxis(fine[..., ::stride], -1, axis))


def resize(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Return the nearest functions, in L², that a grid of this shape can hold."""
    for axis, size in enumerate(shape, -len(shape)):
        values = resize_axis(values, axis, size)
    return values


def sample(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Return the same functions' values at the points of another grid."""
    for axis, size in enumerate(shape, -len(shape)):
        values = sample_axis(values, axis, size)
    return values


def interpolation_matrix(size: int, phases: np.ndarray) -> np.ndarray:
    """Return (points, size): the matrix from values on a uniform grid to those at the phases."""
    waves = np.exp(-2j * np.pi * np.outer(phases, np.arange(size // 2 + 1)))
    return fft.irfft(waves, size)


def uniform_shift(phases: np.ndarray) -> float | None:
    """Return the first phase, if they are evenly spaced over exactly one period, or else None."""
    offsets = phases - np.arange(len(phases)) / len(phases)
    if np.ptp(offsets) > COORDINATE_RTOL:
        return None
    return 0.0 if abs(phases[0]) < 1e-12 else float(offsets.mean())


def fourier_interpolate(
    values: np.ndarray, phases: list[np.ndarray], scattered: bool
) -> np.ndarray:
    """Evaluate the interpolant at one vector of phases for each axis.

    They are the lines of a grid, or with `scattered` the coordinates of single points.
    """
    if scattered and len(phases) > 1:
        return _at_scattered(values, phases)
    for axis, along in enumerate(phases, -len(phases)):
        values = _along_axis(values, axis, along)
    return values


def _along_axis(values: np.ndarray, axis: int, phases: np.ndarray) -> np.ndarray:
    if (shift := uniform_shift(phases)) is not None:
        return sample_axis(values, axis, len(phases), shift)
    size, last = values.shape[axis], np.moveaxis(values, axis, -1)
    blocks = np.array_split(phases, math.ceil(len(phases) * size / _CHUNK_VALUES))
    parts = [last @ interpolation_matrix(size, block).T for block in blocks]
    return np.moveaxis(np.concatenate(parts, axis=-1), -1, axis)


def _at_scattered(values: np.ndarray, phases: list[np.ndarray]) -> np.ndarray:
    shape, count = values.shape[-len(phases) :], len(phases[0])
    blocks = min(count, math.ceil(count * values.size / shape[-1] / _CHUNK_VALUES))
    parts = []
    for rows in np.array_split(np.arange(count), blocks):
        *others, last = map(interpolation_matrix, shape, (p[rows] for p in phases))
        part = values @ last.T
        for weights in reversed(others):
            part = np.einsum("...ip,pi->...p", part, weights)
        parts.append(part)
    return np.concatenate(parts, axis=-1)


def resolving_shape(values: np.ndarray, ndim: int, rtol: float) -> Shape:
    """Return the smallest grid that loses at most `rtol` of each function's standard deviation."""
    axes = tuple(range(-ndim, 0))
    varying = values - values.mean(axis=axes, keepdims=True)
    allowed = rtol**2 * np.mean(varying**2, axis=axes) / ndim
    allowed += 1e-26 * np.mean(values**2, axis=axes)
    sizes = []
    for axis in axes:
        energy = 2 * np.abs(fft.rfft(varying, axis=axis, norm="forward")) ** 2
        energy = energy.mean(axis=tuple(other for other in axes if other != axis))
        tail_energy = np.cumsum(energy[..., ::-1], axis=-1)[..., ::-1]
        modes = int((tail_energy > allowed[..., None]).sum(axis=-1).max())
        sizes.append(max(1, min(values.shape[axis], 2 * modes)))
    return tuple(sizes)


def fast_fft_shape(shape: Shape, max_points: float, min_size: int = 8) -> Shape:
    """Return a grid for quick FFTs at least this fine, or the nearest within `max_points`."""
    sizes = [fast_fft_size(max(size, min_size)) for size in shape]
    while math.prod(sizes) > max_points and max(sizes) > min_size:
        widest = sizes.index(max(sizes))
        sizes[widest] = max(min_size, 2 * int(fft.prev_fast_len(sizes[widest] // 2 - 1, real=True)))
    return tuple(sizes)
