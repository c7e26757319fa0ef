"""NGSolve's sparse factorisations, for SciPy's CSR matrices.

NGSolve releases the GIL while it factorises and solves, and its task manager belongs to the thread
that starts it. So it is kept to one thread, and each job of `thread_map` solves on its own core.
`every_core` lends it the others, for a job that runs alone.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

from kacflow.cores import free_cores
from kacflow.defaults import fem as defaults
from kacflow.engine.loading import load

# It maps vectors (N, size) to vectors (N, size).
LinearMap = Callable[[np.ndarray], np.ndarray]

_cores_lent = threading.Lock()


@cache
def _ngsolve() -> Any:
    """Return NGSolve, with one thread for itself and for its own copy of BLAS."""
    ngsolve = load("ngsolve")
    ngsolve.SetNumThreads(1)
    libraries = ThreadpoolController()
    paths = [each["filepath"] for each in libraries.info() if "ngsolve" in each["filepath"]]
    libraries.select(filepath=paths).limit(limits=1)
    return ngsolve


@contextmanager
def every_core(entries: int) -> Iterator[None]:
    """Let NGSolve use the free cores, if a matrix with so many entries pays for starting them."""
    with ExitStack() as stack:
        pays = entries >= defaults.MIN_THREADED_ENTRIES and free_cores() > 1
        if pays and _cores_lent.acquire(blocking=False):
            stack.callback(_cores_lent.release)
            ngsolve = _ngsolve()
            # The number cannot be changed while the task manager runs.
            ngsolve.SetNumThreads(free_cores())
            stack.callback(ngsolve.SetNumThreads, 1)
            stack.enter_context(ngsolve.TaskManager())
        yield


def to_ngsolve(matrix: sparse.csr_array) -> Any:
    """Return a copy of a matrix in canonical form, with its stored zeros and its entries' order."""
    la, core = _ngsolve().la, load("pyngcore")
    rows, columns = core.Array_I_S(matrix.nnz), core.Array_I_S(matrix.nnz)
    values = core.Array_D_S(matrix.nnz)
    rows.NumPy()[:] = np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))
    columns.NumPy()[:], values.NumPy()[:] = matrix.indices, matrix.data
    return la.SparseMatrixd.CreateFromCOO(rows, columns, values, *matrix.shape)


def new_vector(size: int) -> tuple[Any, np.ndarray]:
    """Return an NGSolve vector, and an array that shares its memory while the vector lives."""
    vector = _ngsolve().la.BaseVector(size)
    return vector, vector.FV().NumPy()


def is_symmetric(matrix: sparse.csr_array, scales: np.ndarray) -> bool:
    """Return whether xᵀAy = yᵀAx to rounding, for fixed vectors times the `diagonal_scales`."""
    x, y = _probes(scales)
    forward, backward = x * (matrix @ y), y * (matrix @ x)
    return bool(abs(forward.sum() - backward.sum()) <= 1e-12 * np.linalg.norm(forward))


def diagonal_scales(matrix: sparse.csr_array) -> np.ndarray:
    """Return the factors on the rows and columns that make the diagonal ±1, where it is not 0."""
    diagonal = np.abs(matrix.diagonal())
    return np.asarray(np.where(diagonal > 0, diagonal, diagonal.max() or 1) ** -0.5)


def _probes(scales: np.ndarray) -> np.ndarray:
    return (np.random.default_rng(0).random((2, len(scales))) - 0.5) * scales


class _Factors(NamedTuple):
    """An NGSolve factorisation, with the matrix that it refers to and does not keep alive."""

    matrix: Any
    inverse: Any

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        (right, given), (left, found) = (new_vector(vectors.shape[1]) for _ in range(2))
        solutions = np.empty(vectors.shape)
        for vector, solution in zip(vectors, solutions, strict=True):
            given[:] = vector
            self.inverse.Mult(right, left)
            solution[:] = found
        return solutions


class Factoriser:
    """Factorises square matrices that share one pattern, in canonical CSR form.

    Ordering the unknowns takes longer than the arithmetic. So factors that are no longer used
    pass their ordering and their memory on to the next matrix. Threads may share a factoriser.
    """

    def __init__(self) -> None:
        self._spare: dict[str, list[_Factors]] = {"sparsecholesky": [], "umfpack": []}
        self._fill = 0

    def __call__(self, matrix: sparse.csr_array) -> LinearMap:
        """Return the map that solves with a matrix. A singular one gives non-finite values.

        A symmetric matrix gets LDLᵀ, unless that is inaccurate for want of pivoting.
        """
        if np.isfinite(matrix.data).all():
            # UMFPACK raises an exception if the matrix is singular.
            with every_core(matrix.nnz), suppress(load("netgen.meshing").NgException):
                if is_symmetric(matrix, scales := diagonal_scales(matrix)):
                    solve = self._factorise(matrix, "sparsecholesky")
                    if _is_accurate(matrix, scales, solve):
                        return solve
                if not _has_empty_line(matrix):
                    return self._factorise(matrix, "umfpack")
        return lambda vectors: np.full(vectors.shape, np.nan)

    def fill(self, matrix: sparse.csr_array) -> int:
        """Return the number of entries in the Cholesky factor of a positive definite matrix."""
        if not self._fill:  # it depends only on the pattern
            with every_core(matrix.nnz):
                self._factorise(matrix, "sparsecholesky")
        return self._fill

    def _factorise(self, matrix: sparse.csr_array, method: str) -> LinearMap:
        try:
            factors = self._spare[method].pop()
        except IndexError:
            copy = to_ngsolve(matrix)
            factors = _Factors(copy, copy.Inverse(inverse=method))
        else:
            factors.matrix.AsVector().FV().NumPy()[:] = matrix.data
            factors.inverse.Update()
        if method == "sparsecholesky":
            self._fill = int(factors.inverse.nze)

        def solve(vectors: np.ndarray) -> np.ndarray:
            return factors.solve(vectors)

        if matrix.nnz <= defaults.MAX_SPARE_ENTRIES:
            weakref.finalize(solve, self._spare[method].append, factors).atexit = False
        return solve


def _has_empty_line(matrix: sparse.csr_array) -> bool:
    """Return whether a row or a column is zero. UMFPACK would say so on the standard output."""
    if matrix.diagonal().all():
        return False
    return not all(abs(matrix).sum(axis=axis).all() for axis in (0, 1))


def _is_accurate(matrix: sparse.csr_array, scales: np.ndarray, solve: LinearMap) -> bool:
    """Return whether solving for a fixed vector leaves a residual of the size of rounding."""
    right = matrix @ _probes(scales)[0]
    with np.errstate(all="ignore"):
        residual = right - matrix @ solve(right[None])[0]
    allowed = defaults.MAX_CHOLESKY_RESIDUAL * np.abs(scales * right).max()
    return bool(np.abs(scales * residual).max() <= allowed)
