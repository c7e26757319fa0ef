"""Looking up periodic functions between grid points, with cubic B-splines."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.space.grid import Grid, mode_numbers


def spline_coefficients(spectrum: Array, grid: Grid) -> Array:
    """The weights of the B-splines that interpolate the function with this spectrum."""
    pairs = zip(mode_numbers(grid.shape), grid.shape, strict=True)
    response = math.prod((2 + np.cos(2 * np.pi * mode / size)) / 3 for mode, size in pairs)
    return grid.to_values(spectrum * (1 / response), jnp)


def look_up(coefficients: Array, displacement: list[Array | None], grid: Grid) -> Array:
    """Each spline (N, *grid) at every grid point moved by `displacement`; None is no move."""
    cells = [
        None if along is None else jnp.broadcast_to(along * (size / length), coefficients.shape)
        for along, size, length in zip(displacement, grid.shape, grid.lengths, strict=True)
    ]
    return jax.vmap(_look_up_one)(coefficients, cells)


def _look_up_one(coefficients: Array, cells: list[Array | None]) -> Array:
    padded = jnp.pad(coefficients, [(1, 2)] * coefficients.ndim, mode="wrap")
    strides = [math.prod(padded.shape[axis + 1 :]) for axis in range(padded.ndim)]
    corner, stencils = jnp.zeros(coefficients.shape, jnp.int32), []
    for axis, (move, stride) in enumerate(zip(cells, strides, strict=True)):
        size = coefficients.shape[axis]
        position = jax.lax.broadcasted_iota(coefficients.dtype, coefficients.shape, axis)
        position = position if move is None else position + move
        cell = jnp.floor(position)
        wrapped = cell - size * jnp.floor((cell + 0.5) / size)
        corner += stride * wrapped.astype(jnp.int32)
        weights = (1 / 6, 2 / 3, 1 / 6) if move is None else _weights(position - cell)
        stencils.append([(stride * offset, weight) for offset, weight in enumerate(weights)])
    total = jnp.zeros_like(coefficients)
    for neighbour in itertools.product(*stencils):
        offsets, factors = zip(*neighbour, strict=True)
        total += math.prod(factors) * padded.ravel().take(corner + sum(offsets), mode="clip")
    return total


def _weights(part: Array) -> tuple[Array, ...]:
    rest = 1 - part
    return (
        rest**3 / 6,
        2 / 3 - part**2 * (1 - part / 2),
        2 / 3 - rest**2 * (1 - rest / 2),
        part**3 / 6,
    )
