"""Many small dense systems at once, in NumPy or JAX. The batch is the last axis.

LAPACK spends longer on entering a call than on a 16×16 system, and JAX's batched calls to it can
deadlock when several threads make them. An elimination whose innermost axis is the batch does
neither, and every step of it is vectorised.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# The rows that are eliminated together; and the size beyond which that takes too long to compile.
_BLOCK, _MAX_BLOCKED_SIZE = 4, 40


def solve(matrices: Any, sides: Any, xp: Any, definite: bool = True) -> Any:
    """Solve matrices (n, n, B or 1) for right-hand sides (n, k, B or 1), as (n, k, B).

    Matrices that are not positive `definite` need pivoting, which is several times slower.
    """
    size, count = len(matrices), sides.shape[1]
    if matrices.shape[-1] == 1 and count * sides.shape[-1] > size:
        return xp.tensordot(inverse(matrices, xp, definite)[..., 0], sides, 1)
    sides = xp.broadcast_to(sides, (size, count, max(matrices.shape[-1], sides.shape[-1])))
    matrices = xp.broadcast_to(matrices, (size, size, sides.shape[-1]))
    if xp is np:
        return _solve_stack(matrices.transpose(2, 0, 1), sides.transpose(2, 0, 1)).transpose(
            1, 2, 0
        )
    if definite:
        return _eliminate(jnp.concatenate([matrices, sides], axis=1))
    stacks = matrices.transpose(2, 0, 1), sides.transpose(2, 0, 1)
    return jax.lax.map(lambda pair: jnp.linalg.solve(*pair), stacks).transpose(1, 2, 0)


def _solve_stack(matrices: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Give NaN for a singular matrix, as JAX does. NumPy would fail the whole batch."""
    try:
        return np.asarray(np.linalg.solve(matrices, sides))
    except np.linalg.LinAlgError:
        is_singular = (np.linalg.slogdet(matrices).sign == 0)[:, None, None]
        return np.asarray(np.linalg.solve(np.where(is_singular, np.nan, matrices), sides))


def inverse(matrices: Any, xp: Any, definite: bool = True) -> Any:
    """Return the inverses of matrices (n, n, B)."""
    return solve(matrices, xp.eye(len(matrices), dtype=matrices.dtype)[..., None], xp, definite)


def _eliminate(augmented: Array) -> Array:
    """Solve (n, n + k, B) for its last k columns, a block of rows at a time.

    One pass over the rest of the matrix then clears several columns, and passes are the cost.
    """
    rest = len(augmented) - _BLOCK
    if rest <= 0 or len(augmented) > _MAX_BLOCKED_SIZE:
        return _gauss_jordan(augmented)
    top, below = _gauss_jordan(augmented[:_BLOCK]), augmented[_BLOCK:]
    last = _eliminate(below[:, _BLOCK:] - sum(below[:, k, None] * top[k] for k in range(_BLOCK)))
    first = top[:, rest:] - sum(top[:, k, None] * last[k] for k in range(rest))
    return jnp.concatenate([first, last])


def _gauss_jordan(augmented: Array) -> Array:
    """Solve (n, n + k, B) for its last k columns, in a loop that is quick to compile."""
    size = len(augmented)
    rows = jnp.arange(size)[:, None, None]

    def clear_column(index: Array, matrix: Array) -> Array:
        column = jax.lax.dynamic_slice_in_dim(matrix, index, 1, axis=1)
        row = jax.lax.dynamic_slice_in_dim(matrix, index, 1, axis=0)
        row = row / jax.lax.dynamic_slice_in_dim(row, index, 1, axis=1)
        return jnp.where(rows == index, row, matrix - column * row)

    return jnp.asarray(jax.lax.fori_loop(0, size, clear_column, augmented)[:, size:])


def multiply(matrices: Any, vectors: Any, xp: Any) -> Any:
    """Return matrices (m, n, B or 1) times vectors (n, B or 1), as (m, B)."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0] @ vectors
    return xp.einsum("mnb,nb->mb", matrices, vectors) if xp is np else (matrices * vectors).sum(1)


def pencil_modes(mass: Any, definite: Any, xp: Any) -> tuple[Any, Any]:
    """Solve mass·φ = τ·definite·φ for symmetric matrices (n, n, B).

    Returns:
        The eigenvalues τ (n, B), and the eigenvectors (n, n, B) as columns with φᵀ·definite·φ = 1.
    """
    stacks = [each.transpose(2, 0, 1) for each in xp.broadcast_arrays(mass, definite)]
    if xp is np:
        whitening = np.linalg.inv(np.linalg.cholesky(stacks[1]))
        values, vectors = np.linalg.eigh(whitening @ stacks[0] @ whitening.mT)
        return values.T, (whitening.mT @ vectors).transpose(1, 2, 0)

    def one(pair: list[Array]) -> tuple[Array, Array]:
        identity = jnp.eye(len(mass), dtype=pair[1].dtype)
        root = jnp.linalg.cholesky(pair[1])
        whitening = jax.scipy.linalg.solve_triangular(root, identity, lower=True)
        values, vectors = _eigh(whitening @ pair[0] @ whitening.T)
        return values, whitening.T @ vectors

    values, vectors = jax.lax.map(one, stacks)
    return values.T, vectors.transpose(1, 2, 0)


@jax.custom_jvp
def _eigh(matrix: Array) -> tuple[Array, Array]:
    """As JAX's own, but with a finite derivative where two eigenvalues are equal."""
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


@_eigh.defjvp
def _eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    values, vectors = _eigh(*primals)
    change = vectors.T @ (tangents[0] + tangents[0].T) @ vectors / 2
    gaps = values - values[:, None]
    rotation = jnp.where(gaps == 0, 0, 1 / jnp.where(gaps == 0, 1, gaps)) * change
    return (values, vectors), (jnp.diagonal(change), vectors @ rotation)


def scan(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, rows: Any, xp: Any) -> Any:
    """Return the stacked results of `jax.lax.scan`, or of the same loop in NumPy."""
    if xp is not np:
        return jax.lax.scan(step, state, rows)[1]
    results = []
    for row in zip(*rows, strict=True):
        state, result = step(state, row)
        results.append(result)
    return tuple(map(np.stack, zip(*results, strict=True)))
