"""Sparse least squares whose normal equations are banded."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from kacflow.cores import thread_map
from kacflow.defaults import spaces as defaults


def banded_least_squares(
    blocks: Sequence[sparse.csr_array], rhs: np.ndarray, polish: bool
) -> np.ndarray:
    """Minimise ‖A·x - rhs‖ by a banded Cholesky factorisation of AᵀA.

    Args:
        blocks: The rows of A, one block above the other.
        rhs: The right-hand sides, (rows, N).
        polish: Iterate with preconditioned conjugate gradients on A itself. That wins back the
            modes that the rows barely see, as near a resonance, which AᵀA loses.

    Returns:
        The solutions, (columns, N). They are NaN if AᵀA cannot be factorised.
    """
    solve = _cholesky_solver(sum(thread_map(lambda block: block.T.tocsr() @ block, blocks)))
    matrix = sparse.vstack(blocks, format="csr")
    if solve is None:
        return np.full((matrix.shape[1], rhs.shape[1]), np.nan)
    result, residual = np.zeros((matrix.shape[1], rhs.shape[1])), rhs
    direction, previous_size, quiet_steps = result, np.inf, 0
    for _ in range(defaults.MAX_POLISH_ITERATIONS if polish else 1):
        descent = matrix.T @ residual
        preconditioned = solve(descent)
        size = np.sum(descent * preconditioned, axis=0) + 1e-300
        direction, previous_size = preconditioned + size / previous_size * direction, size
        image = matrix @ direction
        step = np.sum(residual * image, axis=0) / (np.sum(image**2, axis=0) + 1e-300)
        result, residual = result + step * direction, residual - step * image
        change = np.linalg.norm(step * direction, axis=0)
        is_quiet = np.all(change <= defaults.POLISH_RTOL * np.linalg.norm(result, axis=0))
        quiet_steps = quiet_steps + 1 if is_quiet else 0
        if quiet_steps == defaults.POLISH_PATIENCE:
            break
    return result


def _cholesky_solver(gram: sparse.csr_array) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return a solver for the Gram matrix with the least ridge that works, or None."""
    diagonal, lower = gram.diagonal(), sparse.tril(gram).tocoo()
    if not np.isfinite(diagonal).all() or not diagonal.any():
        return None
    scales = 1 / np.sqrt(diagonal + 1e-10 * np.median(diagonal[diagonal > 0]))
    for ridge in defaults.RIDGES:
        band = np.zeros((np.max(lower.row - lower.col) + 1, len(diagonal)), order="F")
        band[lower.row - lower.col, lower.col] = lower.data * scales[lower.row] * scales[lower.col]
        band[0] = 1 + ridge
        factor, failed = lapack.dpbtrf(band, lower=1, overwrite_ab=1)
        if not failed:
            break
    if failed:
        return None
    column = scales[:, None]
    return lambda rhs: column * lapack.dpbtrs(factor, column * rhs, lower=1)[0]
