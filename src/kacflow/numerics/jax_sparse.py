"""Constant sparse matrices that act on JAX arrays, under `jit`, `vmap`, `grad` and export."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse


def constant(array: np.ndarray) -> np.ndarray:
    """Return a new view of a long-lived array, for JAX to convert to its current precision.

    JAX remembers how it converted an array, even after `jax.enable_x64` has changed.
    """
    return array.view()


@partial(jax.tree_util.register_dataclass, data_fields=["columns", "entries"], meta_fields=[])
@dataclass(frozen=True, eq=False)
class EllMatrix:
    """A matrix in ELLPACK format: every row is padded to one length, so a product is a gather.

    `columns` and `entries` are both (rows, the most entries in a row).
    """

    columns: Any
    entries: Any

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array) -> "EllMatrix":
        """Convert a SciPy matrix that has at least one entry."""
        counts = np.diff(matrix.indptr)[:, None]
        offsets = np.arange(counts.max())
        stored = offsets < counts
        # Padding repeats a column of its own row, so that it spreads no NaN from elsewhere.
        indices = np.minimum(matrix.indptr[:-1, None] + offsets * stored, matrix.nnz - 1)
        return cls(matrix.indices[indices].astype(np.int32), matrix.data[indices] * stored)

    def __matmul__(self, values: Any) -> Array:
        """Multiply (columns, N), and return (rows, N)."""
        return jnp.sum(jnp.asarray(values)[self.columns] * self.entries[..., None], axis=1)


def apply_matrix(matrix: Any, values: Any, axis: int) -> Array:
    """Apply a dense or a sparse matrix along one axis."""
    if sparse.issparse(matrix):
        matrix = EllMatrix.from_csr(matrix)
    first = jnp.moveaxis(values, axis, 0)
    result = matrix @ first.reshape(len(first), -1)
    return jnp.moveaxis(result.reshape(-1, *first.shape[1:]), 0, axis)


def chebyshev_solve(
    matrix: EllMatrix, diagonal: np.ndarray, bounds: tuple[float, float], loads: Array
) -> Array:
    """Solve A x = b to rounding, by Chebyshev iteration with a Jacobi preconditioner.

    The number of steps depends only on `bounds`, so the result is exactly linear in b, and each
    column is independent of the others. Conjugate gradients would be neither.

    Args:
        matrix: A, symmetric and positive definite.
        diagonal: D, the diagonal of A, (rows,).
        bounds: A lower and a larger upper bound on the eigenvalues of D⁻¹A.
        loads: b, (rows, N).
    """
    low, high = bounds
    centre, half_width = (high + low) / 2, (high - low) / 2
    root = math.sqrt(high / low)
    steps = math.log(2 / float(jnp.finfo(loads.dtype).eps)) / math.log((root + 1) / (root - 1))
    ratios = [half_width / centre]
    for _ in range(math.ceil(steps)):
        ratios.append(1 / (2 * centre / half_width - ratios[-1]))
    momenta = np.multiply(ratios[1:], ratios[:-1])
    rates = 2 * np.array(ratios[1:]) / half_width
    matrix = EllMatrix(matrix.columns, constant(matrix.entries))
    return _iterate(matrix, diagonal[:, None], loads, 1 / centre, momenta, rates)


@jax.jit
def _iterate(
    matrix: EllMatrix, diagonal: Array, loads: Array, first_rate: Array, *coefficients: Array
) -> Array:
    def step(state: tuple[Array, Array], factors: tuple[Array, ...]) -> tuple[Any, None]:
        (solution, update), (momentum, rate) = state, factors
        update = momentum * update + rate * (loads - matrix @ solution) / diagonal
        return (solution + update, update), None

    start = first_rate * loads / diagonal
    return jax.lax.scan(step, (start, start), coefficients)[0][0]
