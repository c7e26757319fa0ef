"""Galerkin networks (Ainsworth and Dong, 2021): a basis that grows by one network at a time.

Each new network maximises the weak residual of the answer so far, for its own energy. That is to
minimise the energy of the error, and the maximum estimates its norm. The last network only does so.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from kacflow.errors import InputError
from kacflow.methods.collocation.evidence import Fitted
from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.rows import Linearised
from kacflow.methods.collocation.squares import NetworkSquares
from kacflow.methods.collocation.statement import Statement, statement_of
from kacflow.methods.collocation.windows import choose_windows
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.methods.ritz import check_energy
from kacflow.methods.weak.balance import Balance
from kacflow.methods.weak.energy import Energy, energy_rows, least_slopes
from kacflow.methods.weak.stage import Balanced, Balancing, Setting, turn_at
from kacflow.problem.problem import Problem
from kacflow.problem.traits import is_linear
from kacflow.training.budget import Budget
from kacflow.training.squares import LevenbergMarquardt

_STIFFNESS = 3e3  # of a held wall that is not built in
_FINER = 1.6  # how much higher each network's first frequencies are than the last's


class Grown(NamedTuple):
    """The networks that are done, and the answer's coefficient on each."""

    basis: np.ndarray
    coefficients: np.ndarray
    scale: float  # of the network in training, whose own weights stay of order one


@dataclass(frozen=True, eq=False)
class _Change:
    """The change in some rows, from the change in the jets. No digits cancel in it."""

    linear: Linearised

    def values(self, jets: np.ndarray, latent: np.ndarray) -> np.ndarray:
        return self.linear.summed(
            np.sum(self.linear.slopes * jets[self.linear.points], axis=(1, 2))
        )

    def linearised(self, jets: np.ndarray, latent: np.ndarray) -> Linearised:
        return replace(self.linear, values=self.values(jets, latent))


class _Galerkin(Balancing):
    starts: np.ndarray  # (networks, weights)

    def init(self) -> Balanced:
        return self._begun(0, Grown(self.starts[:0], np.zeros(0), 1.0))

    def step(self, state: Balanced, key: Any, progress: Any) -> Balanced:
        done = len(state.own.basis)
        if done < len(self.starts) - 1 and progress * (len(self.starts) - 0.4) >= done + 1:
            state = self._begun(state.steps, self._solved(state))
        return super().step(state, key, progress)

    def reopened(self, state: Balanced) -> Balanced:
        """The last network of the basis is trained further, and then a new estimate is made."""
        basis, coefficients, _ = state.own
        if not len(basis):
            return state
        earlier = Grown(basis[:-1], coefficients[:-1], float(coefficients[-1]))
        return state._replace(weights=basis[-1], own=earlier)

    def _at_the_lift(self, turn: int) -> Energy:
        """The energy of a change. Each square's value pulls on it, as the remainder does."""
        setting, balance = self.setting, self.setting.balance

        def make() -> Energy:
            squared, summed = energy_rows(balance, setting.rule(turn), _STIFFNESS)
            rows = balance.squares(squared + summed, setting.window.trial, setting.network)
            linear = rows.collocation.linearised(rows.probe.lifts, np.zeros(0))
            rows.probe.lifts = 0 * rows.probe.lifts
            count = sum(math.prod(own.shape) for own in squared)
            pulls = np.where(np.arange(len(linear.values)) < count, linear.values, 1)
            return Energy(
                NetworkSquares(_Change(linear), rows.probe, rows.prior, rows.bounds), count, pulls
            )

        return setting.kept(turn, None, make)

    def _of_the_error(self, grown: Grown, turn: int) -> Energy:
        """The energy of a network that is added to the answer so far."""

        def make() -> Energy:
            energy = self._at_the_lift(turn)
            pulls = energy.pulls.copy()
            for weights, coefficient in zip(grown.basis, grown.coefficients, strict=True):
                pulls[: energy.squared] += (
                    coefficient * energy.rows.residuals(weights)[: energy.squared]
                )
            return replace(energy, pulls=pulls)

        return self.setting.kept(("error", turn), grown.coefficients.tobytes(), make)

    def squares(self, state: Balanced, progress: float) -> Energy:
        energy = self._of_the_error(state.own, turn_at(state.steps))
        return replace(energy, pulls=energy.pulls / state.own.scale).near(state.weights)

    def _begun(self, steps: int, grown: Grown) -> Balanced:
        """A new network, with its last layer fitted."""
        weights = self.starts[len(grown.basis)].copy()
        energy = self._of_the_error(grown, 0)
        ends = np.cumsum([rows * columns for rows, columns in self.setting.network.layers])
        neurons = energy.rows.jacobian(weights)[1][:, ends[-2] : ends[-1]]
        last, norm = _best_sum(neurons, energy, 1e-5)
        weights[ends[-2] : ends[-1]] = last / norm
        return Balanced(
            weights, LevenbergMarquardt().init(weights), steps, grown._replace(scale=norm)
        )

    def _solved(self, state: Balanced) -> Grown:
        """The Galerkin system on every network so far."""
        energy = self._of_the_error(state.own, 1)
        basis = np.vstack([state.own.basis, state.weights])
        change, _ = _best_sum(
            np.column_stack(list(map(energy.rows.residuals, basis))), energy, 1e-13
        )
        return Grown(basis, np.append(state.own.coefficients, 0) + change, state.own.scale)

    def result(self, state: Balanced) -> Fitted:
        grown, figures = state.own, {}
        if len(grown.basis) < len(self.starts) - 1:
            grown = self._solved(state)
        else:
            energy = self._of_the_error(grown, 2)
            _, norm = _best_sum(energy.rows.residuals(state.weights)[:, None], energy, 0)
            figures["energy_error"] = self.setting.balance.physical(norm)
        return (
            super().result(state)._replace(vectors=self._side_by_side(grown)[None], figures=figures)
        )

    def _side_by_side(self, grown: Grown) -> np.ndarray:
        """The sum of the networks, as one that is so many times as wide."""
        spare = len(self.starts) - 1 - len(grown.basis)
        each = map(self.setting.network.matrices, np.pad(grown.basis, [(0, spare), (0, 0)]))
        first, *hidden, last = map(np.array, zip(*each, strict=True))
        last = last * np.pad(grown.coefficients, (0, spare))[:, None, None]
        layers = [
            np.hstack(list(first)),
            *(np.vstack([scipy.linalg.block_diag(*m[:, :-1]), m[:, -1].ravel()]) for m in hidden),
        ]
        return np.concatenate(
            [*map(np.ravel, layers), last[:, :-1].ravel(), last[:, -1].sum(axis=0)]
        )


def _best_sum(columns: np.ndarray, energy: Energy, ridge: float) -> tuple[np.ndarray, float]:
    """The combination of these changes in the rows that has least energy; and its norm."""
    gram = columns[: energy.squared].T @ columns[: energy.squared]
    best = -np.linalg.solve(
        gram + (ridge * np.trace(gram) + 1e-300) * np.eye(len(gram)), energy.pulls @ columns
    )
    return best, math.sqrt(max(best @ gram @ best, 1e-300))


def _check(problem: Problem) -> None:
    check_energy(problem)
    # Only then is the energy's remainder linear in the field, as `_at_the_lift` takes it to be.
    if not is_linear(problem) or min(least_slopes(Balance(statement_of(problem)))) < 0:
        raise InputError(
            "It needs a linear problem, in which the field does not drive its own source. Use "
            "--method ritz."
        )


def _plan(statement: Statement, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    (window,) = choose_windows(statement)
    count = 4 if len(statement.problem.domain.axes) == 1 else 3
    network = dense_network([window], budget, 0.35)
    finer = [replace(window, frequencies=window.frequencies * _FINER**n) for n in range(count)]
    starts = np.array([own.first_weights(network, rng) for own in finer])
    plan = _Galerkin(Setting(Balance(statement), window, network, starts[0]), starts).plan(
        networks=count - 1
    )
    first, *hidden, last = network.sizes
    return replace(
        plan, network=replace(network, sizes=(first, *((count - 1) * n for n in hidden), last))
    )


_SETTINGS = tuple(key for key in NETWORK_SETTINGS if key != "activation")
GALERKIN = SolutionMethod("galerkin", ("mlp",), _SETTINGS, 0.1, _check, _plan)
