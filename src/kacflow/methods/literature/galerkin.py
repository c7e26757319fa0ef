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
from kacflow.methods.collocation.evidence import SolutionFit
from kacflow.methods.collocation.least_squares import NetworkLeastSquares
from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.problem import CollocationProblem, collocation_problem
from kacflow.methods.collocation.residuals import Linearisation
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.methods.literature.ritz import check_energy
from kacflow.methods.literature.weak.energy import (
    EnergyLeastSquares,
    energy_rows,
    min_reaction_coefficients,
)
from kacflow.methods.literature.weak.form import WeakForm
from kacflow.methods.literature.weak.trainer import (
    WeakFormSetup,
    WeakFormState,
    WeakFormTrainer,
    mesh_index,
)
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget
from kacflow.training.least_squares import LevenbergMarquardt

_DIRICHLET_PENALTY = 3e3  # of a held wall that is not built in
_FREQUENCY_GROWTH = 1.6  # how much higher each network's first frequencies are than the last's


class GalerkinExpansion(NamedTuple):
    """The networks that are done, and the answer's coefficient on each."""

    basis: np.ndarray
    coefficients: np.ndarray
    scale: float  # of the network in training, whose own weights stay of order one


@dataclass(frozen=True, eq=False)
class _RowIncrement:
    """The change in some rows, from the change in the jets. No digits cancel in it."""

    linear: Linearisation

    def values(self, jets: np.ndarray, latent: np.ndarray) -> np.ndarray:
        return self.linear.sum_by_row(
            np.sum(self.linear.d_jets * jets[self.linear.points], axis=(1, 2))
        )

    def linearise(self, jets: np.ndarray, latent: np.ndarray) -> Linearisation:
        return replace(self.linear, values=self.values(jets, latent))


class _GalerkinTrainer(WeakFormTrainer):
    initial_weights: np.ndarray  # (networks, weights)

    def init(self) -> WeakFormState:
        return self._start_network(0, GalerkinExpansion(self.initial_weights[:0], np.zeros(0), 1.0))

    def step(self, state: WeakFormState, key: Any, progress: Any) -> WeakFormState:
        done = len(state.aux.basis)
        if (
            done < len(self.initial_weights) - 1
            and progress * (len(self.initial_weights) - 0.4) >= done + 1
        ):
            state = self._start_network(state.steps, self._galerkin_solve(state))
        return super().step(state, key, progress)

    def resume_state(self, state: WeakFormState) -> WeakFormState:
        """The last network of the basis is trained further, and then a new estimate is made."""
        basis, coefficients, _ = state.aux
        if not len(basis):
            return state
        earlier = GalerkinExpansion(basis[:-1], coefficients[:-1], float(coefficients[-1]))
        return state._replace(weights=basis[-1], aux=earlier)

    def _increment_energy(self, turn: int) -> EnergyLeastSquares:
        """The energy of a change. Each square's value pulls on it, as the remainder does."""
        setting, balance = self.setup, self.setup.form

        def make() -> EnergyLeastSquares:
            squared, summed = energy_rows(balance, setting.quadrature(turn), _DIRICHLET_PENALTY)
            rows = balance.least_squares(squared + summed, setting.window.trial, setting.network)
            linear = rows.system.linearise(rows.probe.lifts, np.zeros(0))
            rows.probe.lifts = 0 * rows.probe.lifts
            count = sum(math.prod(own.shape) for own in squared)
            pulls = np.where(np.arange(len(linear.values)) < count, linear.values, 1)
            return EnergyLeastSquares(
                NetworkLeastSquares(_RowIncrement(linear), rows.probe, rows.prior, rows.bounds),
                count,
                pulls,
            )

        return setting.cached(turn, None, make)

    def _error_energy(self, grown: GalerkinExpansion, turn: int) -> EnergyLeastSquares:
        """The energy of a network that is added to the answer so far."""

        def make() -> EnergyLeastSquares:
            energy = self._increment_energy(turn)
            pulls = energy.linear_weights.copy()
            for weights, coefficient in zip(grown.basis, grown.coefficients, strict=True):
                pulls[: energy.num_squared] += (
                    coefficient * energy.rows.residuals(weights)[: energy.num_squared]
                )
            return replace(energy, linear_weights=pulls)

        return self.setup.cached(("error", turn), grown.coefficients.tobytes(), make)

    def least_squares(self, state: WeakFormState, progress: float) -> EnergyLeastSquares:
        energy = self._error_energy(state.aux, mesh_index(state.steps))
        return replace(
            energy, linear_weights=energy.linear_weights / state.aux.scale
        ).with_offset_for(state.weights)

    def _start_network(self, steps: int, grown: GalerkinExpansion) -> WeakFormState:
        """A new network, with its last layer fitted."""
        weights = self.initial_weights[len(grown.basis)].copy()
        energy = self._error_energy(grown, 0)
        ends = np.cumsum([rows * columns for rows, columns in self.setup.network.layer_shapes])
        neurons = energy.rows.jacobian(weights)[1][:, ends[-2] : ends[-1]]
        last, norm = _minimise_energy(neurons, energy, 1e-5)
        weights[ends[-2] : ends[-1]] = last / norm
        return WeakFormState(
            weights, LevenbergMarquardt().init(weights), steps, grown._replace(scale=norm)
        )

    def _galerkin_solve(self, state: WeakFormState) -> GalerkinExpansion:
        """The Galerkin system on every network so far."""
        energy = self._error_energy(state.aux, 1)
        basis = np.vstack([state.aux.basis, state.weights])
        change, _ = _minimise_energy(
            np.column_stack(list(map(energy.rows.residuals, basis))), energy, 1e-13
        )
        return GalerkinExpansion(
            basis, np.append(state.aux.coefficients, 0) + change, state.aux.scale
        )

    def result(self, state: WeakFormState) -> SolutionFit:
        grown, figures = state.aux, {}
        if len(grown.basis) < len(self.initial_weights) - 1:
            grown = self._galerkin_solve(state)
        else:
            energy = self._error_energy(grown, 2)
            _, norm = _minimise_energy(energy.rows.residuals(state.weights)[:, None], energy, 0)
            figures["energy_error"] = self.setup.form.dimensional_norm(norm)
        return (
            super()
            .result(state)
            ._replace(vectors=self._merge_networks(grown)[None], metrics=figures)
        )

    def _merge_networks(self, grown: GalerkinExpansion) -> np.ndarray:
        """The sum of the networks, as one that is so many times as wide."""
        spare = len(self.initial_weights) - 1 - len(grown.basis)
        each = map(self.setup.network.unflatten, np.pad(grown.basis, [(0, spare), (0, 0)]))
        first, *hidden, last = map(np.array, zip(*each, strict=True))
        last = last * np.pad(grown.coefficients, (0, spare))[:, None, None]
        layers = [
            np.hstack(list(first)),
            *(np.vstack([scipy.linalg.block_diag(*m[:, :-1]), m[:, -1].ravel()]) for m in hidden),
        ]
        return np.concatenate(
            [*map(np.ravel, layers), last[:, :-1].ravel(), last[:, -1].sum(axis=0)]
        )


def _minimise_energy(
    columns: np.ndarray, energy: EnergyLeastSquares, ridge: float
) -> tuple[np.ndarray, float]:
    """The combination of these changes in the rows that has least energy; and its norm."""
    gram = columns[: energy.num_squared].T @ columns[: energy.num_squared]
    best = -np.linalg.solve(
        gram + (ridge * np.trace(gram) + 1e-300) * np.eye(len(gram)),
        energy.linear_weights @ columns,
    )
    return best, math.sqrt(max(best @ gram @ best, 1e-300))


def _check(problem: Problem) -> None:
    check_energy(problem)
    # Only then is the energy's remainder linear in the field, as `_at_the_lift` takes it to be.
    if (
        not is_linear(problem)
        or min(min_reaction_coefficients(WeakForm(collocation_problem(problem)))) < 0
    ):
        raise InputError(
            "It needs a linear problem, in which the field does not drive its own source. Use "
            "--method ritz."
        )


def _plan(statement: CollocationProblem, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    (window,) = choose_windows(statement)
    count = 4 if len(statement.problem.domain.axes) == 1 else 3
    network = dense_network([window], budget, 0.35)
    finer = [
        replace(window, frequencies=window.frequencies * _FREQUENCY_GROWTH**n) for n in range(count)
    ]
    starts = np.array([own.init_weights(network, rng) for own in finer])
    plan = _GalerkinTrainer(
        WeakFormSetup(WeakForm(statement), window, network, starts[0]), starts
    ).plan(networks=count - 1)
    first, *hidden, last = network.sizes
    return replace(
        plan, network=replace(network, sizes=(first, *((count - 1) * n for n in hidden), last))
    )


_SETTINGS = tuple(key for key in NETWORK_SETTINGS if key != "activation")
GALERKIN = SolutionMethod("galerkin", ("mlp",), _SETTINGS, 0.1, _check, _plan)
