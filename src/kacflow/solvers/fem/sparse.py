"""Batches of sparse matrices that share a pattern: products, and the quickest factorisation."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import bicgstab, splu

LinearMap = Callable[[np.ndarray], np.ndarray]  # on vectors (N, size)

MAX_BANDWIDTH = 170  # past this, a general sparse factorisation is quicker
_MAX_BAND_ENTRIES = 6 * 10**6  # in three dimensions; past this, iterating is quicker


class SparsityPattern:
    """Entries are (N, entries), or (1, entries) for one matrix that the whole batch shares."""

    def __init__(self, keys: np.ndarray, size: int, solid: bool) -> None:
        """Each of the increasing `keys` is row·size + column. A `solid` mesh has three axes."""
        self.keys, self.size, self.is_3d = keys, size, solid
        self.rows, self.columns = np.divmod(keys, size)
        self.indptr = np.searchsorted(self.rows, np.arange(size + 1))

    def matrix(self, entries: np.ndarray) -> sparse.csr_array:
        """Block diagonal, for the whole batch."""
        blocks = np.arange(len(entries))[:, None]
        starts = np.append(self.indptr[:-1] + len(self.keys) * blocks, entries.size)
        arrays = entries.ravel(), (self.columns + self.size * blocks).ravel(), starts
        return sparse.csr_array(arrays, (self.size * len(entries),) * 2)

    def matvec(self, entries: np.ndarray) -> LinearMap:
        matrix = self.matrix(entries)
        if len(entries) == 1:
            return lambda vectors: (matrix @ vectors.T).T
        return lambda vectors: (matrix @ vectors.ravel()).reshape(vectors.shape)

    def factorise(self, entries: np.ndarray) -> LinearMap:
        """It gives values that are not finite if a matrix is singular."""
        width = self._band_ordering[2]
        if width <= MAX_BANDWIDTH or (self.is_3d and width * self.size <= _MAX_BAND_ENTRIES):
            return self._factorise_banded(entries)
        each = [self._factorise_general(self.matrix(one[None])) for one in entries]
        if len(each) == 1:
            return each[0]
        return lambda vectors: np.vstack(
            [solve(v[None]) for solve, v in zip(each, vectors, strict=True)]
        )

    @cached_property
    def _band_ordering(self) -> tuple[np.ndarray, np.ndarray, int]:
        """An order of the unknowns that keeps the band narrow, its inverse, and the width."""
        orders = (
            np.arange(self.size),
            reverse_cuthill_mckee(self.matrix(np.ones((1, len(self.keys))))),
        )
        places = map(np.argsort, orders)
        widths = [
            (o, p, int(np.abs(p[self.rows] - p[self.columns]).max()))
            for o, p in zip(orders, places, strict=True)
        ]
        return min(widths, key=lambda option: option[2])

    @cached_property
    def _transpose_indices(self) -> np.ndarray:
        return np.searchsorted(self.keys, self.columns * self.size + self.rows)

    @cached_property
    def _band_indices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lower entries, their slots in a symmetric band, and all slots in a general one."""
        _, place, width = self._band_ordering
        column, below = place[self.columns], place[self.rows] - place[self.columns]
        lower = np.flatnonzero(below >= 0)
        return (
            lower,
            (column * (width + 1) + below)[lower],
            column * (3 * width + 1) + 2 * width + below,
        )

    def _factorise_banded(self, entries: np.ndarray) -> LinearMap:
        """The batch's matrices, end to end, are one banded matrix: one call does for them all."""
        (order, place, width), (lower, lower_slots, slots) = self._band_ordering, self._band_indices

        def band(height: int, at: np.ndarray, values: np.ndarray) -> np.ndarray:
            storage = np.zeros((len(entries), self.size * height))
            storage[:, at] = values
            return storage.reshape(-1, height).T

        def on_vectors(solve: LinearMap) -> LinearMap:
            rows = len(entries) * self.size
            return lambda v: (
                solve(v.take(order, 1).reshape(-1, rows).T).T.reshape(v.shape).take(place, 1)
            )

        if np.all(
            np.abs(entries - entries[:, self._transpose_indices])
            <= 1e-10 * np.abs(entries) + 1e-14 * np.abs(entries).max()
        ):
            root, failed = lapack.dpbtrf(
                band(width + 1, lower_slots, entries[:, lower]), lower=1, overwrite_ab=1
            )
            if not failed:
                return on_vectors(
                    lambda right: lapack.dpbtrs(root, right, lower=1, overwrite_b=1)[0]
                )
        factors, pivots, _ = lapack.dgbtrf(
            band(3 * width + 1, slots, entries), width, width, overwrite_ab=1
        )
        return on_vectors(
            lambda right: lapack.dgbtrs(factors, width, width, right, pivots, overwrite_b=1)[0]
        )

    def _factorise_general(self, matrix: sparse.csr_array) -> LinearMap:
        if self.is_3d:
            jacobi = sparse.diags_array(1 / matrix.diagonal())

            def iterate(vector: np.ndarray) -> np.ndarray:
                size = np.abs(vector).max() or 1.0
                solution, failed = bicgstab(
                    matrix, vector / size, rtol=1e-9, maxiter=5000, M=jacobi
                )
                return np.asarray(solution * (np.nan if failed else size))

            return lambda vectors: np.array(list(map(iterate, vectors)))
        try:
            options = {"SymmetricMode": True, "DiagPivotThresh": 0.01}
            factors = splu(matrix.tocsc(), permc_spec="MMD_AT_PLUS_A", options=options)
        except RuntimeError:
            return lambda vectors: np.full_like(vectors, np.nan)
        return lambda vectors: factors.solve(vectors.T).T
