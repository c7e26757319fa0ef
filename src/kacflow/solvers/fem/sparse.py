"""Batches of sparse matrices that share a pattern: products, and the quickest factorisation."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee

from kacflow.defaults import fem as defaults
from kacflow.engine.linear import Factoriser, LinearMap


class _BandOrdering(NamedTuple):
    """An order of the unknowns, each unknown's position in it, and the half-bandwidth."""

    order: np.ndarray
    position: np.ndarray
    width: int


class SparsityPattern:
    """The structurally symmetric pattern of a batch of square matrices.

    A batch's entries are (N, entries), or (1, entries) for one matrix that all of it shares.

    Args:
        indptr: Where each row's entries start, as in a CSR matrix.
        indices: Each entry's column, in increasing order within a row.
    """

    def __init__(self, indptr: np.ndarray, indices: np.ndarray) -> None:
        self.indptr, self.indices = indptr, indices
        self.size, self.count = len(indptr) - 1, len(indices)
        self.factoriser = Factoriser()

    def matrix(self, entries: np.ndarray) -> sparse.csr_array:
        """Return the batch as one block-diagonal matrix. It shares the memory of the entries."""
        if len(entries) == 1:
            return sparse.csr_array((entries[0], self.indices, self.indptr), (self.size,) * 2)
        blocks = np.arange(len(entries))[:, None]
        starts = np.append(self.indptr[:-1] + self.count * blocks, entries.size)
        arrays = entries.ravel(), (self.indices + self.size * blocks).ravel(), starts
        return sparse.csr_array(arrays, (self.size * len(entries),) * 2)

    def matvec(self, entries: np.ndarray, is_sparser: bool = False) -> LinearMap:
        """Return the map that multiplies each vector by its matrix. It may skip many zeros."""
        matrix = self.matrix(entries)
        if is_sparser:
            matrix = matrix.copy()
            matrix.eliminate_zeros()
        if len(entries) == 1:
            return lambda vectors: (matrix @ vectors.T).T
        return lambda vectors: (matrix @ vectors.ravel()).reshape(vectors.shape)

    def factorise(self, entries: np.ndarray) -> LinearMap:
        """Return the map that solves with each matrix. A singular one gives non-finite values.

        A narrow band goes to LAPACK, and a wide one to NGSolve.
        """
        if self._band_ordering.width <= defaults.MAX_BANDWIDTH:
            return self._factorise_banded(entries)
        solvers = [self.factoriser(self.matrix(one[None])) for one in entries]
        if len(solvers) == 1:
            return solvers[0]
        return lambda vectors: np.vstack(
            [solve(vector[None]) for solve, vector in zip(solvers, vectors, strict=True)]
        )

    @cached_property
    def _band_ordering(self) -> _BandOrdering:
        """Return the narrower of the natural ordering and the reverse Cuthill-McKee one."""

        def ordering(order: np.ndarray) -> _BandOrdering:
            position = np.argsort(order).astype(np.int32)
            furthest = np.maximum.reduceat(position[self.indices], self.indptr[:-1])
            return _BandOrdering(order, position.astype(int), int((furthest - position).max()))

        graph = self.matrix(np.ones((1, self.count), bool))
        orders = np.arange(self.size), reverse_cuthill_mckee(graph, symmetric_mode=True)
        return min(map(ordering, orders), key=lambda option: option.width)

    @cached_property
    def _transpose_indices(self) -> np.ndarray:
        return np.asarray(self.matrix(np.arange(self.count)[None]).T.tocsr().data)

    @cached_property
    def _band_indices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the lower entries, their slots in a symmetric band, and all LU band slots."""
        _, position, width = self._band_ordering
        column = position[self.indices]
        below = position.repeat(np.diff(self.indptr)) - column
        lower = np.flatnonzero(below >= 0)
        symmetric_slots = (column * (width + 1) + below)[lower]
        return lower, symmetric_slots, column * (3 * width + 1) + 2 * width + below

    def _is_symmetric(self, entries: np.ndarray) -> bool:
        rounding = 1e-10 * np.abs(entries) + 1e-14 * np.abs(entries).max()
        return bool(np.all(np.abs(entries - entries[:, self._transpose_indices]) <= rounding))

    def _factorise_banded(self, entries: np.ndarray) -> LinearMap:
        """Factorise by Cholesky's method if it applies, and otherwise by LU.

        The batch's matrices, end to end, are one banded matrix, so one call does for them all.
        """
        order, position, width = self._band_ordering
        lower, symmetric_slots, general_slots = self._band_indices

        def band(height: int, slots: np.ndarray, values: np.ndarray) -> np.ndarray:
            storage = np.zeros((len(entries), self.size * height))
            storage[:, slots] = values
            return storage.reshape(-1, height).T

        def on_vectors(solve: LinearMap) -> LinearMap:
            def solve_in_order(vectors: np.ndarray) -> np.ndarray:
                right = vectors.take(order, 1).reshape(-1, rows).T
                return solve(right).T.reshape(vectors.shape).take(position, 1)

            return solve_in_order

        rows = len(entries) * self.size
        if self._is_symmetric(entries):
            root, failed = lapack.dpbtrf(
                band(width + 1, symmetric_slots, entries[:, lower]), lower=1, overwrite_ab=1
            )
            if not failed:
                return on_vectors(lambda b: lapack.dpbtrs(root, b, lower=1, overwrite_b=1)[0])
        storage = band(3 * width + 1, general_slots, entries)
        lu, pivots, _ = lapack.dgbtrf(storage, width, width, overwrite_ab=1)
        return on_vectors(lambda b: lapack.dgbtrs(lu, width, width, b, pivots, overwrite_b=1)[0])
