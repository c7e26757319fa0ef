"""Sparse least squares whose normal equations are banded."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from kacflow.cores import thread_map

_RIDGES = (1e-14, 1e-12, 1e-10, 1e-7)  # the least that works settles whatever no row does
_MAX_ITERATIONS = 25
_PATIENCE = 3  # a lost mode shows only once all the others have converged


def banded_least_squares(
    blocks: Sequence[sparse.csr_array], right: np.ndarray, polish: bool
) -> np.ndarray:
    """For the blocks, one above the other. NaN if there is no factor.

    Normal equations lose the modes that the rows barely see, as near a resonance. With `polish`,
    conjugate gradients on the rows themselves win those back.
    """
    solve = _cholesky_solver(sum(thread_map(lambda block: block.T.tocsr() @ block, blocks)))
    matrix = sparse.vstack(blocks, format="csr")
    if solve is None:
        return np.full((matrix.shape[1], right.shape[1]), np.nan)
    result, left = np.zeros((matrix.shape[1], right.shape[1])), right
    direction, before, quiet = result, np.inf, 0
    for _ in range(_MAX_ITERATIONS if polish else 1):
        downhill = matrix.T @ left
        preconditioned = solve(downhill)
        size = np.sum(downhill * preconditioned, axis=0) + 1e-300
        direction, before = preconditioned + size / before * direction, size
        image = matrix @ direction
        step = np.sum(left * image, axis=0) / (np.sum(image**2, axis=0) + 1e-300)
        result, left = result + step * direction, left - step * image
        change = np.linalg.norm(step * direction, axis=0)
        quiet = quiet + 1 if np.all(change <= 1e-4 * np.linalg.norm(result, axis=0)) else 0
        if quiet == _PATIENCE:
            break
    return result


def _cholesky_solver(gram: sparse.csr_array) -> Callable[[np.ndarray], np.ndarray] | None:
    diagonal, lower = gram.diagonal(), sparse.tril(gram).tocoo()
    if not np.isfinite(diagonal).all() or not diagonal.any():
        return None
    scales = 1 / np.sqrt(diagonal + 1e-10 * np.median(diagonal[diagonal > 0]))
    for ridge in _RIDGES:
        band = np.zeros((np.max(lower.row - lower.col) + 1, len(diagonal)), order="F")
        band[lower.row - lower.col, lower.col] = lower.data * scales[lower.row] * scales[lower.col]
        band[0] = 1 + ridge
        root, failed = lapack.dpbtrf(band, lower=1, overwrite_ab=1)
        if not failed:
            break
    column = scales[:, None]
    return (
        None if failed else lambda right: column * lapack.dpbtrs(root, column * right, lower=1)[0]
    )
