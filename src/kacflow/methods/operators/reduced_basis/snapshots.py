"""A basis for linear equations, from a few factorisations that a greedy search places.

A problem in time is not stepped. It is solved for one implicit step of length 1/s, which is its
Laplace transform at s, and the shift s is chosen like any input. That is a rational Krylov method.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import scipy.linalg

from kacflow.cores import thread_map
from kacflow.defaults import reduced_basis as defaults
from kacflow.errors import SolveError
from kacflow.methods.operators.reduced_basis.full_order import FullOrderModel
from kacflow.methods.operators.reduced_basis.task import Basis
from kacflow.models.galerkin.system import GalerkinSystem
from kacflow.solvers.count import record_solves
from kacflow.solvers.fem.superposable import continues_past_span


@dataclass(frozen=True, eq=False)
class Snapshots:
    """A basis before truncation, the equations on it, and how it was made.

    Attributes:
        states: Some solutions (R, S), from which Newton's method can start.
        error: How far the basis that was made without the last solves was from foreseeing them.
        solved: The rows of the task's `pool` that were solved in full.
        supremizers: Those of any multiplier's modes, as `Supremizers.enrich` gives them.
    """

    basis: Basis
    system: GalerkinSystem
    states: np.ndarray
    rounds: int
    solves: int
    error: float
    solved: tuple[int, ...] = ()
    supremizers: np.ndarray | None = None


def greedy_snapshots(model: FullOrderModel) -> Snapshots:
    """Solve where the estimated error is largest, until the basis foresees a new solve."""
    task, search = model.task, _Search(model)
    margin = defaults.STEADY_MARGIN if task.problem.domain.steady else defaults.SHIFTED_MARGIN
    aim, basis, duals = task.snapshot_rtol / margin, Basis.empty(task), np.zeros(0)
    chosen, foreseen, solves = search.spread(), 0.0, 0
    for rounds, fetch in enumerate(task.rounds(), 1):
        solved = fetch(partial(search.solve_all, chosen, rounds == 1))
        if rounds == 1:
            duals = solved[0][-defaults.DUAL_VECTORS :]
            solved = [solved[0][: -defaults.DUAL_VECTORS], *solved[1:]]
        solves += len(chosen)
        truth = np.array([vectors[0] for vectors in solved])
        error = float(np.max(search.norms(truth - foreseen) / np.maximum(search.norms(truth), 1)))
        vectors = np.vstack(solved)
        vectors /= search.norms(vectors)[:, None] + 1e-300
        size = len(basis.modes)
        basis = basis.extended(task, vectors, 1e-8, defaults.MAX_LINEAR_VECTORS).or_constant(task)
        shapes, rank = model.shapes(basis.modes), len(basis.modes)
        tested = model.project(np.vstack([basis.modes, duals]), shapes)
        modes, estimates = search.estimate(tested, rank)
        if estimates.max() < aim / defaults.INDICATOR_MARGIN:
            error = min(error, float(estimates.max()))
        if (error <= aim and rounds > 1) or estimates.max() < aim / defaults.INDICATOR_MARGIN:
            break
        if rank in (size, defaults.MAX_LINEAR_VECTORS):
            break
        chosen = search.worst(estimates)
        foreseen = modes[:, chosen].T @ basis.modes
    system = tested.on_basis(np.eye(rank + len(duals), rank), np.eye(len(shapes)))
    return Snapshots(basis, system, np.zeros((len(shapes), 1)), rounds, solves, error)


class _Search:
    """The task's draws, each with a shift, and the weights of each one's equations."""

    def __init__(self, model: FullOrderModel) -> None:
        self.model, self.task = model, model.task
        task, count = model.task, model.task.draws.count
        self.shifts = np.zeros(count)
        if not task.problem.domain.steady:
            low, high = defaults.SHIFT_RANGE
            low = defaults.LOWEST_LONG_SHIFT if continues_past_span(task.problem) else low
            self.shifts = task.rng.permutation(np.geomspace(low, high, count))
        self.stiffness, self.mass, self.load = (s.weights(task.known) for s in model.linear_sums)
        self.lifts, self.start = model.lifts.weights(task.known), model.start(task.draws)
        self.noise_seed = task.rng.integers(2**31)

    def norms(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.norm(vectors * self.task.metric, axis=1))

    @cached_property
    def _positions(self) -> np.ndarray:
        """Where each draw's matrix lies among the others', (draws, coordinates)."""
        rows = np.vstack([self.stiffness, self.mass, self.shifts])
        ranks = np.array([np.searchsorted(np.sort(row), row) for row in rows])
        return np.asarray(ranks.T / rows.shape[1])

    def spread(self) -> list[int]:
        """Return the first draws: the most central, and others far from it."""
        offsets = np.linalg.norm(self._positions - self._positions.mean(axis=0), axis=1)
        return self.worst(np.where(offsets == offsets.min(), 2.0, 1.0))

    def worst(self, estimates: np.ndarray) -> list[int]:
        """Return a round's draws: those with large errors, whose matrices are not alike."""
        chosen, scores = list[int](), estimates.copy()
        while len(chosen) < defaults.FACTORISATIONS_PER_ROUND and scores.max() > 0:
            chosen.append(int(scores.argmax()))
            scores *= np.sum((self._positions - self._positions[chosen[-1]]) ** 2, axis=1)
        return chosen

    def estimate(self, tested: GalerkinSystem, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each draw's reduced solution (rank, draws), and an estimate of its error.

        The equations after the first `rank` are tested against the dual vectors.
        """
        mass = np.tensordot(self.mass * self.shifts, tested.mass.terms, (0, 0))
        matrices = np.tensordot(self.stiffness, tested.stiffness.terms, (0, 0)) + mass
        lifts = slice(rank, rank + len(self.lifts))
        sides = mass[..., lifts.stop :] @ self.start.T[..., None]
        sides -= matrices[..., lifts] @ self.lifts.T[..., None]
        sides -= np.tensordot(self.load, tested.load.terms, (0, 0))
        modes = np.linalg.solve(matrices[:, :rank, :rank], sides[:, :rank])
        residuals = (sides[:, rank:] - matrices[:, rank:, :rank] @ modes)[..., 0]
        sizes = np.maximum(np.linalg.norm(modes[..., 0], axis=1), 1)
        return modes[..., 0].T, np.sqrt(np.mean(residuals**2, axis=1)) / sizes

    def solve_all(self, draws: list[int], with_duals: bool) -> list[np.ndarray]:
        """Solve for each of these draws, on a core of its own."""
        record_solves(len(draws))
        return list(
            thread_map(lambda draw: self._solve(draw, with_duals and draw == draws[0]), draws)
        )

    def _solve(self, draw: int, with_duals: bool) -> np.ndarray:
        """Return the vectors that one factorisation gives. The first is the draw's own solution.

        Then come the solutions for other loads, their derivatives, and any dual vectors.
        """
        task, dofs, (stiffness, mass, load) = self.task, self.task.dofs, self.model.linear_sums
        storage, shift = mass.combined(self.mass[:, draw]), self.shifts[draw]
        entries = stiffness.combined(self.stiffness[:, draw]) + shift * storage
        inverse = dofs.linear_solver().factorise(dofs.eliminate_dirichlet(entries))

        def times(entries: np.ndarray, vectors: np.ndarray) -> np.ndarray:
            return np.asarray(dofs.pattern.matrix(entries) @ (vectors * task.units).T).T

        def solved(sides: np.ndarray) -> np.ndarray:
            return inverse(np.ascontiguousarray(sides * ~dofs.is_dirichlet)) / task.units

        data = np.vstack([self.load, self.lifts, self.start])
        loads = _independent(data, draw, defaults.MAX_LOADS)
        lifts = self.lifts[:, loads].T @ np.reshape(self.model.lifts.arrays, (-1, dofs.size))
        start = self.start[:, loads].T @ self.model.initial_shapes
        sides = -times(entries, lifts) - self.load[:, loads].T @ np.reshape(
            load.arrays, (-1, dofs.size)
        )
        vectors = [solved(sides + (shift * times(storage, start) if shift else 0))]
        whole = vectors[0] + lifts
        # Another draw's matrix, less this one's, is a direction in which the inputs move it.
        weights = np.vstack([self.stiffness, self.mass * shift])
        for other in _independent(weights, draw, 1 + len(task.problem.scalar_inputs))[1:]:
            first, second = np.split(weights[:, other] - weights[:, draw], [len(self.stiffness)])
            vectors.append(solved(times(stiffness.combined(first) + mass.combined(second), whole)))
        moment = whole - start
        for _ in range(defaults.SHIFT_MOMENTS if shift else 0):
            vectors.append(moment := solved(times(storage, moment)))
        if with_duals:
            noise = np.random.default_rng(self.noise_seed).standard_normal(
                (defaults.DUAL_VECTORS, dofs.size)
            )
            vectors.append(solved(noise * task.metric / task.units))
        if not np.isfinite(result := np.vstack(vectors)).all():
            raise SolveError("The equations are singular for some inputs, so they have no basis.")
        return result


def _independent(weights: np.ndarray, first: int, most: int) -> list[int]:
    """Return the column `first`, and the fewest others with which it spans all of (Q, draws)."""
    scaled = weights / (np.abs(weights).max(axis=1, keepdims=True) + 1e-300)
    own = scaled[:, first] / (np.linalg.norm(scaled[:, first]) or 1)
    if not len(scaled):
        return [first]
    triangle, order = scipy.linalg.qr(scaled - np.outer(own, own @ scaled), mode="r", pivoting=True)
    count = np.sum(np.abs(np.diagonal(triangle)) > 1e-8)
    return [first, *order[: min(count, most - 1)].tolist()]
