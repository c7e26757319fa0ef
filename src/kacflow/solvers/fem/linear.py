"""Solving with a sequence of related matrices: of Newton's steps, of time steps, or of samples.

A small matrix is factorised. A large one in 3D, where factors fill in, reuses what the matrices
before it have left: their solutions as a guess, and their factors or two-level preconditioner.
Every choice rests on counts and not on the clock, so that a run is reproducible.
"""

from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from kacflow.defaults import fem as defaults
from kacflow.engine.linear import LinearMap, every_core
from kacflow.solvers.fem.krylov import LinearSystem, iterate
from kacflow.solvers.fem.sparse import SparsityPattern
from kacflow.solvers.fem.subspace import SolutionSpace
from kacflow.solvers.fem.two_level import CoarseLevel, strong_clusters
from kacflow.solvers.scheme import WorkLimitError


class IterationError(WorkLimitError):
    """An iteration did not converge, and its matrix is too large to factorise."""


class Inverse(Protocol):
    """Solves with a matrix. A singular one gives non-finite or huge values."""

    def __call__(self, vectors: np.ndarray, rtol: float = ...) -> np.ndarray:
        """Return the solutions (N, size), with at most this relative residual if it iterates."""


class LinearSolver:
    """Factorises each matrix."""

    def __init__(self, pattern: SparsityPattern) -> None:
        self.pattern = pattern

    def factorise(self, entries: np.ndarray) -> Inverse:
        """Return the inverse of a batch of matrices, (N or 1, entries)."""
        solve = self.pattern.factorise(entries)
        return lambda vectors, rtol=0.0: solve(vectors)


class _Preconditioner(NamedTuple):
    """An approximate inverse, and the `scales` of the system that it was made for."""

    apply: LinearMap
    scales: np.ndarray
    is_factorisation: bool
    is_symmetric: bool


class RecyclingSolver(LinearSolver):
    """Factorises or iterates, whichever is quicker and fits. It belongs to one thread.

    Args:
        coarse: The level of order 1.
        projects: Whether to start from the span of the earlier solutions.
    """

    def __init__(self, coarse: CoarseLevel, projects: bool) -> None:
        super().__init__(coarse.pattern)
        self.coarse = coarse
        self._space = SolutionSpace(self.pattern.size) if projects else None
        self._preconditioner: _Preconditioner | None = None
        self._blocks: list[list[int]] = []
        self._must_factorise = coarse.elements.order == 1
        self._iterating_ns = 0.0  # since the preconditioner was made

    def factorise(self, entries: np.ndarray) -> Inverse:
        """Return the inverse of a matrix. The work is put off until a solve needs it."""
        if len(entries) > 1 or not np.isfinite(entries).all():
            return super().factorise(entries)
        system = LinearSystem(self.pattern.matrix(entries), self.coarse.field_count)
        return partial(self._solve_each, system)

    def _solve_each(
        self, system: LinearSystem, vectors: np.ndarray, rtol: float = defaults.LINEAR_RTOL
    ) -> np.ndarray:
        return np.array([self._solve(system, right, rtol) for right in vectors])

    def _solve(self, system: LinearSystem, right: np.ndarray, rtol: float) -> np.ndarray:
        if not np.isfinite(right).all():
            return np.full_like(right, np.nan)
        if self._space is None:
            return self._improve(system, right, np.zeros_like(right), rtol)
        guess = self._space.guess(system, right)
        size = np.linalg.norm(system.residual(right, guess))
        if size <= system.tolerance(right, guess, rtol):
            return guess
        if not size < defaults.MAX_GUESS_RESIDUAL * np.linalg.norm(system.scales * right):
            guess = np.zeros_like(right)
        self._space.add(solution := self._improve(system, right, guess, rtol))
        return solution

    def _improve(
        self, system: LinearSystem, right: np.ndarray, guess: np.ndarray, rtol: float
    ) -> np.ndarray:
        """Iterate with an earlier preconditioner, then with a new one, and then factorise."""
        self._renew_if_due(system)
        while True:
            assert self._preconditioner is not None
            is_own = self._preconditioner.scales is system.scales
            if is_own and self._preconditioner.is_factorisation:
                return np.asarray(self._preconditioner.apply(right[None])[0])
            if (solution := self._iterate(system, right, guess, rtol)) is not None:
                return solution
            # If factors do not fit, then the next matrix is still worth iterating on.
            fits, was_factorised = self._fits(system), self._preconditioner.is_factorisation
            self._must_factorise |= is_own and fits
            self._renew(system, is_own or (was_factorised and fits))

    def _iterate(
        self, system: LinearSystem, right: np.ndarray, guess: np.ndarray, rtol: float
    ) -> np.ndarray | None:
        assert self._preconditioner is not None
        apply, _, is_factorisation, is_symmetric = self._preconditioner
        if is_factorisation:
            most, step_ns = defaults.MAX_REUSED_FACTOR_STEPS, self._substitution_ns
        else:
            most = defaults.MAX_STEPS_IF_FACTORS_FIT if self._fits(system) else defaults.MAX_STEPS
            step_ns = defaults.CYCLE_NS * self.pattern.count
        with every_core(0 if is_factorisation else self.pattern.count):
            solution, steps = iterate(
                system, right, guess, rtol, apply, is_symmetric and system.is_symmetric, most
            )
        self._iterating_ns += max(0.0, steps * step_ns - self._substitution_ns)
        return solution

    def _renew_if_due(self, system: LinearSystem) -> None:
        """Replace a preconditioner for a very different matrix, or one that has cost too much.

        Factorising once iterating has cost as much is never worse than twice the better choice.
        """
        if self._preconditioner is None or not _are_alike(self._preconditioner.scales, system):
            iterating = defaults.TYPICAL_CYCLES * defaults.CYCLE_NS * self.pattern.count
            is_modest = len(self.coarse.corners) <= defaults.MAX_ESTIMATED_CORNERS
            may_factorise = is_modest and self._fits(system)
            self._renew(system, may_factorise and self._factorise_ns(system) < iterating)
        elif (
            self._iterating_ns
            and self._fits(system)
            and self._iterating_ns > self._factorise_ns(system)
        ):
            self._renew(system, factorises=True)

    def _renew(self, system: LinearSystem, factorises: bool) -> None:
        # The old one goes first, so that its memory and its ordering serve the new one.
        self._preconditioner, self._iterating_ns, apply = None, 0.0, None
        if not (factorises or self._must_factorise):
            apply = self._two_level(system)
        if is_factorisation := apply is None:
            if self.coarse.elements.order > 1 and not self._fits(system):
                raise IterationError(
                    f"The iteration for {self.pattern.size:,} unknowns does not converge, and "
                    "factorising their matrix would not fit in memory. The equations may be "
                    "singular, near a resonance, or dominated by advection. Use a coarser mesh."
                )
            apply = self.pattern.factorise(system.matrix.data[None])
        assert apply is not None
        self._preconditioner = _Preconditioner(
            apply, system.scales, is_factorisation, system.is_symmetric
        )

    def _two_level(self, system: LinearSystem) -> LinearMap | None:
        """Return the two-level preconditioner, or None if the matrix cannot be smoothed."""
        if not system.matrix.diagonal().all():
            return None
        self._blocks = self._blocks or strong_clusters(system.matrix)
        try:
            with every_core(self.pattern.count):
                return self.coarse.preconditioner(system.matrix, self._blocks)
        except np.linalg.LinAlgError:
            return None

    @property
    def _fill(self) -> float:
        """The entries of a Cholesky factor. For a huge matrix, even the estimate is too dear."""
        is_huge = self.pattern.count > defaults.MAX_FACTORISED_ENTRIES
        return np.inf if is_huge else self.coarse.fine_fill

    def _fits(self, system: LinearSystem) -> bool:
        return self._fill * _pivoting_factor(system) <= defaults.MAX_FILL

    @property
    def _substitution_ns(self) -> float:
        return defaults.SUBSTITUTION_NS * self._fill

    def _factorise_ns(self, system: LinearSystem) -> float:
        factor = _pivoting_factor(system)
        if self.pattern.count > defaults.MAX_SPARE_ENTRIES:
            factor *= defaults.ORDERING_FACTOR
        return factor * cholesky_ns(self._fill, self.pattern.size)


def cholesky_ns(fill: float, size: float) -> float:
    """Return the nominal time to factorise, for a factor with `fill` entries in `size` rows."""
    return fill * (defaults.CHOLESKY_NS + defaults.CHOLESKY_NS_PER_COLUMN * fill / size)


def _pivoting_factor(system: LinearSystem) -> float:
    return 1.0 if system.is_symmetric else defaults.LU_FACTOR


def _are_alike(scales: np.ndarray, system: LinearSystem) -> bool:
    """Return whether the matrix with these scales would precondition the system well."""
    if scales is system.scales:
        return True
    ratios = (scales / system.scales) ** 2
    return bool(ratios.max() <= defaults.MAX_DIAGONAL_RATIO * ratios.min())
