"""Factorisations, triangular solves and convolutions, rewritten in JAX as loops and products.

The matrices are small, so each pass of a loop updates a whole one.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MAX_SWEEPS = 30  # Jacobi's method converges quadratically, in under ten


def _cholesky(matrix: Array) -> Array:
    places = jnp.arange(len(matrix))

    def eliminate(rest: Array, index: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(rest, index, keepdims=False, allow_negative_indices=False)
        column = jnp.where(places >= index, row / jnp.sqrt(row[index]), 0)
        return rest - column[:, None] * column, column

    return lax.scan(eliminate, jnp.triu(matrix.T) + jnp.tril(matrix, -1), places)[1].T


def _triangular_solve(
    matrix: Array,
    sides: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    conjugate_a: bool,
) -> Array:
    if transpose_a == left_side:
        matrix, lower = matrix.T, not lower
    diagonal = jnp.ones(len(matrix), matrix.dtype) if unit_diagonal else jnp.diagonal(matrix)

    def substitute(rest: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        index, column, pivot = step
        row = rest[index] / pivot
        return rest - column[:, None] * row, row  # the rows that are done are not read again

    steps = jnp.arange(len(matrix)), matrix.T, diagonal
    solution = lax.scan(substitute, sides if left_side else sides.T, steps, reverse=not lower)[1]
    return solution if left_side else solution.T


def _lu(matrix: Array) -> tuple[Array, Array, Array]:
    """Return the factors in one matrix, the row swapped in at each step, and the rows' order."""
    rows, columns = (jnp.arange(size, dtype=jnp.int32) for size in matrix.shape)

    def eliminate(state: tuple[Array, Array], index: Array) -> tuple[Any, Array]:
        factors, order = state
        sizes = jnp.where(rows >= index, abs(factors[:, index]), -1)
        pivot = jnp.argmax(sizes).astype(jnp.int32)
        swap = jnp.where(rows == index, pivot, jnp.where(rows == pivot, index, rows))
        factors = factors[swap]
        row, column = factors[index], factors[:, index]
        scaled = jnp.where(rows > index, column / jnp.where(row[index] == 0, 1, row[index]), 0)
        factors -= scaled[:, None] * jnp.where(columns > index, row, 0)
        is_below = (rows > index)[:, None] & (columns == index)
        return (jnp.where(is_below, scaled[:, None], factors), order[swap]), pivot

    (factors, order), pivots = lax.scan(eliminate, (matrix, rows), rows[: len(columns)])
    return factors, pivots, order


def _eigh(matrix: Array, *, lower: bool, **_: Any) -> tuple[Array, Array]:
    """Return the eigenvectors and the ascending eigenvalues, by Jacobi's rotations.

    A round turns many pairs of axes at once, and a sweep of rounds turns every pair.
    """
    size, epsilon = len(matrix), float(jnp.finfo(matrix.dtype).eps)
    places, partners = np.arange(size), _round_robin(size)
    pairs = np.minimum(places, partners) * size + np.maximum(places, partners)
    diagonal = places * (size + 1)

    def turn(state: tuple[Array, Array], pairing: Any) -> tuple[Any, None]:
        (matrix, vectors), (partner, pair, side) = state, pairing
        own, coupling = matrix.ravel()[diagonal], 2 * side * matrix.ravel()[pair]
        gap = side * (own - own[partner])
        length = abs(gap) + jnp.sqrt(gap * gap + coupling * coupling)
        tangent = jnp.where(gap < 0, -coupling, coupling) / jnp.where(length == 0, 1, length)
        cosine = lax.rsqrt(1 + tangent * tangent)[:, None]
        sine = cosine * tangent[:, None]

        def rotate(rows: Array) -> Array:
            return cosine * rows + sine * rows[partner]

        return (rotate(rotate(matrix).T), rotate(vectors)), None

    def sweep(state: tuple[Any, Array]) -> tuple[Any, Array]:
        sides = np.sign(partners - places).astype(matrix.dtype)
        return lax.scan(turn, state[0], (partners, pairs, sides))[0], state[1] + 1

    def is_unsettled(state: tuple[Any, Array]) -> Array:
        off_diagonal = jnp.where(np.eye(size, dtype=bool), 0, abs(state[0][0]))
        return (off_diagonal.max() > epsilon) & (state[1] < _MAX_SWEEPS)

    half = jnp.tril(matrix if lower else matrix.T)
    scale = jnp.maximum(abs(half).max(), jnp.finfo(matrix.dtype).tiny)
    start = (half + jnp.tril(half, -1).T) / scale, jnp.eye(size, dtype=matrix.dtype)
    turned, vectors = lax.while_loop(is_unsettled, sweep, (start, jnp.int32(0)))[0]
    values = turned.ravel()[diagonal] * scale
    order = jnp.argsort(values)
    return vectors[order].T, values[order]


def _round_robin(size: int) -> np.ndarray:
    """Return (rounds, size): each player's partner in each round, or itself if it sits out."""
    rounds = size - 1 + size % 2
    partners = (2 * np.arange(rounds)[:, None] - np.arange(rounds)) % rounds
    if size > rounds:
        np.fill_diagonal(partners, rounds)
        partners = np.column_stack([partners, np.arange(rounds)])
    return partners


def _convolve(
    values: Array,
    kernel: Array,
    *,
    window_strides: tuple[int, ...],
    padding: Any,
    lhs_dilation: tuple[int, ...],
    rhs_dilation: tuple[int, ...],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Array:
    """Gather the window round each place, and multiply by the kernel as a matrix."""
    if batch_group_count != 1:
        raise NotImplementedError("with groups in the batch")
    values = values.transpose(dimension_numbers.lhs_spec)  # (batch, channels, *grid)
    kernel = kernel.transpose(dimension_numbers.rhs_spec)  # (results, channels, *window)
    pads = [(low, high, gap - 1) for (low, high), gap in zip(padding, lhs_dilation, strict=True)]
    values = lax.pad(values, jnp.zeros((), values.dtype), [(0, 0, 0)] * 2 + pads)
    rank = len(pads)
    for axis in reversed(range(rank)):
        offsets = np.arange(kernel.shape[2 + axis]) * rhs_dilation[axis]
        starts = np.arange(0, values.shape[2 + axis] - offsets[-1], window_strides[axis])
        values = jnp.take(values, offsets[:, None] + starts, 2 + axis)
    values = values.transpose(0, 1, *range(2, values.ndim, 2), *range(3, values.ndim, 2))
    batch, grid, inner = len(values), values.shape[-rank:], math.prod(kernel.shape[1:])
    windows = values.reshape(batch, feature_group_count, inner, math.prod(grid))
    result = jnp.einsum("gri,bgip->bgrp", kernel.reshape(feature_group_count, -1, inner), windows)
    result = result.reshape(batch, len(kernel), *grid)
    return result.transpose(np.argsort(dimension_numbers.out_spec).tolist())


def _for_stacks(function: Callable[..., Any], signature: str) -> Callable[..., Any]:
    def rewrite(*operands: Array, **parameters: Any) -> Any:
        return jnp.vectorize(partial(function, **parameters), signature=signature)(*operands)

    return rewrite


REWRITES: dict[str, Callable[..., Any]] = {
    "cholesky": _for_stacks(_cholesky, "(n,n)->(n,n)"),
    "triangular_solve": _for_stacks(_triangular_solve, "(n,n),(a,b)->(a,b)"),
    "lu": _for_stacks(_lu, "(m,n)->(m,n),(k),(m)"),
    "eigh": _for_stacks(_eigh, "(n,n)->(n,n),(n)"),
    "conv_general_dilated": _convolve,
}
