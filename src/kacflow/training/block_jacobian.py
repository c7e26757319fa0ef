"""The Jacobian of blocks of residuals that have weights of their own, and share a few more."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from kacflow.cores import WORKERS, thread_map

Solve = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class BlockJacobian:
    """A matrix J whose JᵀJ is block diagonal, but for a border of its last `shared` columns.

    Solving with JᵀJ eliminates one block at a time, so its cost is in proportion to their number.

    Attributes:
        blocks: Each one's dense part of J: its own columns, and then some of the border's.
        columns: For each block, the indices in J of those columns.
        size: The number of J's columns.
        shared: The number in the border.
    """

    blocks: list[np.ndarray]
    columns: list[np.ndarray]
    size: int
    shared: int

    @classmethod
    def dense(cls, matrix: np.ndarray, shared: int = 0) -> "BlockJacobian":
        """Return a dense matrix as one block."""
        return cls([matrix], [np.arange(matrix.shape[1])], matrix.shape[1], shared)

    def apply(self, vector: np.ndarray) -> np.ndarray:
        """Return J·vector."""
        parts = zip(self.blocks, self.columns, strict=True)
        return np.concatenate([block @ vector[columns] for block, columns in parts])

    def apply_transpose(self, residuals: np.ndarray) -> np.ndarray:
        """Return Jᵀ·residuals."""
        result = np.zeros(self.size)
        parts = np.split(residuals, np.cumsum(list(map(len, self.blocks)))[:-1])
        for part, block, columns in zip(parts, self.blocks, self.columns, strict=True):
            result[columns] += part @ block
        return result

    def freeze(self, is_frozen: np.ndarray) -> None:
        """Zero these columns in place, before anything is solved."""
        for block, columns in zip(self.blocks, self.columns, strict=True):
            block[:, is_frozen[columns]] = 0

    @cached_property
    def _grams(self) -> list[np.ndarray]:
        return list(map(gram_matrix, self.blocks))

    @property
    def scale(self) -> float:
        """The largest trace of a block's JᵀJ, which sets the size of the rounding errors."""
        return float(max(map(np.trace, self._grams)))

    def damped_solver(self, damping: float) -> Solve | None:
        """Factorise JᵀJ + damping·I by Cholesky's method. Return None if it is not definite."""
        first, factors = self.size - self.shared, []
        schur = np.zeros((self.shared, self.shared))
        for gram, columns in zip(self._grams, self.columns, strict=True):
            count = np.count_nonzero(columns < first)
            if (root := _cholesky(gram[:count, :count], damping)) is None:
                return None
            border, coupling = columns[count:] - first, _triangular(root, gram[:count, count:])
            schur[np.ix_(border, border)] += gram[count:, count:] - coupling.T @ coupling
            factors.append((columns[:count], border, root, coupling))
        if (last := _cholesky(schur, damping)) is None:
            return None

        def solve(right: np.ndarray) -> np.ndarray:
            result = right.copy()
            for own, border, root, coupling in factors:
                result[own] = _triangular(root, right[own])
                result[first + border] -= coupling.T @ result[own]
            result[first:] = _triangular(last, _triangular(last, result[first:]), transposed=True)
            for own, border, root, coupling in factors:
                reduced = result[own] - coupling @ result[first + border]
                result[own] = _triangular(root, reduced, transposed=True)
            return result

        return solve

    def shared_covariance(self) -> np.ndarray:
        """Return the border's part of (JᵀJ)⁻¹, with the least damping that it takes."""
        unit = np.eye(self.size, self.shared, self.shared - self.size)
        solvers = (self.damped_solver(self.scale * 10.0**power) for power in range(-14, 1))
        solve = next(filter(None, solvers), lambda right: right * np.nan)
        return solve(unit)[self.size - self.shared :]


def gram_matrix(jacobian: np.ndarray) -> np.ndarray:
    """Return JᵀJ, with the rows divided among the cores."""
    parts = np.array_split(jacobian, WORKERS)
    return np.asarray(sum(thread_map(lambda part: part.T @ part, parts)))


def _cholesky(gram: np.ndarray, damping: float) -> np.ndarray | None:
    """Return the lower factor of gram + damping·I. Its upper triangle is not cleared."""
    damped = gram.copy().T
    damped[np.diag_indices(len(gram))] += damping
    if not len(gram):
        return damped
    root, failed = scipy.linalg.lapack.dpotrf(damped, lower=1, clean=0, overwrite_a=1)
    return None if failed else root


def _triangular(root: np.ndarray, right: np.ndarray, transposed: bool = False) -> np.ndarray:
    if not right.size:
        return right
    return np.asarray(scipy.linalg.lapack.dtrtrs(root, right, lower=1, trans=int(transposed))[0])
