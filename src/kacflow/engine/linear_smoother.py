"""NGSolve's block Gauss-Seidel smoother, for SciPy's CSR matrices."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from kacflow.engine.linear import new_vector, to_ngsolve
from kacflow.engine.loading import load


class BlockSmoother:
    """Sweeps that solve exactly for each block of unknowns in turn. It belongs to one thread.

    NGSolve colours the blocks, so the result is the same on any number of cores.

    Raises:
        numpy.linalg.LinAlgError: A block's matrix is singular.
    """

    def __init__(self, matrix: sparse.csr_array, blocks: list[list[int]]) -> None:
        self._matrix = to_ngsolve(matrix)
        try:
            self._smoother = self._matrix.CreateBlockSmoother(blocks)
        except load("netgen.meshing").NgException as fault:
            raise np.linalg.LinAlgError(str(fault)) from fault
        self._vectors = [new_vector(matrix.shape[0]) for _ in range(3)]

    def cycle(self, vector: np.ndarray, correct: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Sweep forwards from zero, add `correct(residual)`, and sweep backwards.

        That approximates the solution for the right-hand side `vector`, (size,). It is a symmetric
        map if the matrix and `correct` are.
        """
        (right, given), (left, found), (product, image) = self._vectors
        given[:], found[:] = vector, 0
        self._smoother.Smooth(left, right)
        self._matrix.Mult(left, product)
        found += correct(vector - image)
        self._smoother.SmoothBack(left, right)
        return found.copy()
