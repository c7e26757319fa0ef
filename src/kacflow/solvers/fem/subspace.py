"""Starting guesses for linear systems, by Galerkin projection on the solutions found so far."""

from contextlib import suppress

import numpy as np

from kacflow.defaults import fem as defaults
from kacflow.solvers.fem.krylov import LinearSystem


class SolutionSpace:
    """The span of earlier solutions, of any matrices. When it is full, it starts again.

    A history's stages, like the solutions for a few parameters, soon all lie close to it.
    """

    def __init__(self, size: int) -> None:
        capacity = min(defaults.MAX_RECYCLED_SOLUTIONS, defaults.MAX_RECYCLED_VALUES // size)
        self._storage = np.empty((max(1, capacity), size))
        self._basis = self._storage[:0]  # orthonormal rows
        self._system: LinearSystem | None = None
        self._projected = self._inverse = np.empty((0, 0))

    def guess(self, system: LinearSystem, right: np.ndarray) -> np.ndarray:
        """Return the vector of the span whose residual is orthogonal to it, (size,)."""
        if system is not self._system:
            self._system = system
            self._set_projected(self._basis @ (system.matrix @ self._basis.T))
        return np.asarray(self._inverse @ (self._basis @ right) @ self._basis)

    def add(self, solution: np.ndarray) -> None:
        """Add a solution of the system that was last given to `guess`."""
        assert self._system is not None
        count = len(self._basis) % len(self._storage)
        basis, new, matrix = self._storage[:count], solution, self._system.matrix
        for _ in range(2):  # once leaves a nearly dependent vector far from orthogonal
            new = new - basis @ new @ basis
        if not (size := np.linalg.norm(new)) > 1e-13 * np.linalg.norm(solution):
            return
        self._storage[count] = new = new / size
        self._basis = self._storage[: count + 1]
        projected = np.pad(self._projected[:count, :count], (0, 1))
        projected[:, -1] = column = self._basis @ (matrix @ new)
        projected[-1] = column if self._system.is_symmetric else self._basis @ (new @ matrix)
        self._set_projected(projected)

    def _set_projected(self, projected: np.ndarray) -> None:
        self._projected, self._inverse = projected, np.zeros_like(projected)
        with suppress(np.linalg.LinAlgError):  # the projection of an indefinite matrix may fail
            self._inverse = np.linalg.inv(projected)
