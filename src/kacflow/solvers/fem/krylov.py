"""One linear system, and a preconditioned iteration that stops only at its true residual."""

import math
from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg, gcrotmk

from kacflow.defaults import fem as defaults
from kacflow.engine.linear import LinearMap, diagonal_scales, is_symmetric
from kacflow.solvers.scheme import check_deadline


class _BreakdownError(Exception):
    """The iteration has used up its steps, or has stopped being finite."""


class LinearSystem:
    """A matrix whose unknowns are `field_count` interleaved fields.

    Residuals are measured with its diagonal scaled to 1, so that neither a material's conductivity
    nor an equation's units weigh on them.
    """

    def __init__(self, matrix: sparse.csr_array, field_count: int) -> None:
        self.matrix, self.field_count = matrix, field_count
        self.scales = diagonal_scales(matrix)

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether the matrix is its own transpose, to rounding."""
        return is_symmetric(self.matrix, self.scales)

    def residual(self, right: np.ndarray, solution: np.ndarray) -> np.ndarray:
        """Return the scaled residual."""
        return np.asarray(self.scales * (right - self.matrix @ solution))

    def tolerance(self, right: np.ndarray, solution: np.ndarray, rtol: float) -> float:
        """Return the norm of the scaled residual at which a solution is good enough.

        The field with the least share of the solution must meet `rtol` too. No solver leaves less
        than the rounding of the matrix times the solution.
        """
        by_field = (solution / self.scales).reshape(-1, self.field_count)
        sizes = np.sqrt(np.einsum("nf,nf->f", by_field, by_field))
        share = sizes[sizes > 0].min() / sizes.max() if sizes.any() else 1
        wanted = rtol * share * np.linalg.norm(self.scales * right)
        return float(max(wanted, defaults.RESIDUAL_ROUNDING * sizes.max()))


def iterate(
    system: LinearSystem,
    right: np.ndarray,
    guess: np.ndarray,
    rtol: float,
    precondition: LinearMap,
    is_symmetric: bool,
    max_steps: int,
) -> tuple[np.ndarray | None, int]:
    """Return the solution, or None if it is not found, and the steps that were taken.

    It uses conjugate gradients if the matrix and the preconditioner are symmetric, and otherwise
    GCROT, which is a restarted GMRES. Their own residuals drift, so the true one decides.
    """
    matrix, scales, solution, steps = system.matrix, system.scales, guess, 0

    def approximate(vector: np.ndarray) -> np.ndarray:
        nonlocal steps
        check_deadline(math.inf)
        steps += 1
        result = precondition((vector / scales)[None])[0] / scales
        if steps > max_steps or not np.isfinite(result).all():
            raise _BreakdownError
        return np.asarray(result)

    scaled = LinearOperator(matrix.shape, lambda y: scales * (matrix @ (scales * y)), dtype=float)
    inverse = LinearOperator(matrix.shape, approximate, dtype=float)
    method = cg if is_symmetric else gcrotmk
    with suppress(_BreakdownError), np.errstate(all="ignore"):
        for _ in range(defaults.MAX_KRYLOV_ROUNDS):
            residual = system.residual(right, solution)
            size, allowed = np.linalg.norm(residual), system.tolerance(right, solution, rtol)
            if size <= allowed:
                return solution, steps
            aim = defaults.KRYLOV_MARGIN * allowed / size
            change = method(scaled, residual / size, rtol=aim, maxiter=max_steps, M=inverse)[0]
            solution = solution + size * scales * change
    return None, steps
