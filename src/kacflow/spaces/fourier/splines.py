"""Periodic cubic B-spline interpolation in JAX, for semi-Lagrangian steps."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.spaces.grid import Grid, mode_numbers


def interpolate_displaced(spectrum: Array, displacement: list[Array | None], grid: Grid) -> Array:
    """Evaluate the functions with these spectra at every grid point, moved by `displacement`.

    That has an array for each axis, in the domain's units. Along an axis whose displacement is
    None, nothing is interpolated. Dividing by the B-spline's frequency response, (2 + cos θ)/3,
    gives the coefficients of the spline through the grid's values.
    """
    axes = zip(displacement, mode_numbers(grid.shape), grid.shape, grid.lengths, strict=True)
    cells: list[Array | None] = []
    response: Any = 1.0
    for along, mode, size, length in axes:
        cells.append(None if along is None else along * (size / length))
        if along is not None:
            response = response * (2 + np.cos(2 * np.pi * mode / size)) / 3
    coefficients = grid.to_values(spectrum * np.asarray(1 / response, spectrum.real.dtype), jnp)
    shape = np.broadcast_shapes(coefficients.shape, *(np.shape(c) for c in cells if c is not None))
    lines = (-1, *grid.shape)
    batch = jax.tree.map(lambda a: jnp.broadcast_to(a, shape).reshape(lines), (coefficients, cells))
    return jax.vmap(_interpolate_one)(*batch).reshape(shape)


def _interpolate_one(coefficients: Array, cells: list[Array | None]) -> Array:
    """Evaluate one spline at grid points that are displaced by so many cells."""
    padded = jnp.pad(coefficients, [(0, 0) if c is None else (1, 2) for c in cells], mode="wrap")
    strides = [math.prod(padded.shape[axis + 1 :]) for axis in range(padded.ndim)]
    corner, stencils = jnp.zeros(coefficients.shape, jnp.int32), []
    for axis, (move, stride) in enumerate(zip(cells, strides, strict=True)):
        size = coefficients.shape[axis]
        cell = jax.lax.broadcasted_iota(coefficients.dtype, coefficients.shape, axis)
        if move is not None:
            position = cell + move
            cell = jnp.floor(position)
            stencils.append([(stride * i, w) for i, w in enumerate(_weights(position - cell))])
        corner += stride * (cell - size * jnp.floor((cell + 0.5) / size)).astype(jnp.int32)
    total = jnp.zeros_like(coefficients)
    for neighbour in itertools.product(*stencils):
        offsets, factors = zip(*neighbour, strict=True)
        total += math.prod(factors) * padded.ravel().take(corner + sum(offsets), mode="clip")
    return total


def _weights(fraction: Array) -> tuple[Array, ...]:
    """Return the four cubic B-splines at this fraction of a cell."""
    rest = 1 - fraction
    return (
        rest**3 / 6,
        2 / 3 - fraction**2 * (1 - fraction / 2),
        2 / 3 - rest**2 * (1 - rest / 2),
        fraction**3 / 6,
    )
