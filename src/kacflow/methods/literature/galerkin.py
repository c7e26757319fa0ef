"""Galerkin networks (Ainsworth and Dong, 2021): a basis that grows by one network at a time.

Each new network maximises the weak residual of the answer so far, for its own energy. That is to
minimise the energy of the error, and the maximum estimates its norm. The last network only does so.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from kacflow.defaults import literature as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation.activation import named_activations
from kacflow.methods.collocation.evidence import SolutionFit
from kacflow.methods.collocation.least_squares import NetworkLeastSquares
from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.problem import CollocationProblem, collocation_problem
from kacflow.methods.collocation.residuals import Linearisation
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.methods.literature.ritz import check_energy
from kacflow.methods.literature.weak.energy import (
    EnergyLeastSquares,
    count_rows,
    energy_rows,
    min_reaction_coefficients,
)
from kacflow.methods.literature.weak.scaled_form import ScaledWeakForm
from kacflow.methods.literature.weak.trainer import (
    WeakFormSetup,
    WeakFormState,
    WeakFormTrainer,
    mesh_index,
)
from kacflow.methods.solutions.method import SolutionMethod
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget
from kacflow.training.least_squares import LevenbergMarquardt


class GalerkinExpansion(NamedTuple):
    """The answer so far, as a sum of the finished networks.

    Attributes:
        basis: Their weights, (networks, weights).
        coefficients: The answer's coefficient on each, (networks,).
        scale: The factor on the network in training, which keeps its weights of order one.
    """

    basis: np.ndarray
    coefficients: np.ndarray
    scale: float


@dataclass(frozen=True, eq=False)
class _RowIncrement:
    """The change in some affine rows, from the change in the jets. No digits cancel in it."""

    linear: Linearisation

    def values(self, jets: np.ndarray, latent: np.ndarray) -> np.ndarray:
        """Return each row's change."""
        changes = np.sum(self.linear.d_jets * jets[self.linear.points], axis=(1, 2))
        return self.linear.sum_by_row(changes)

    def linearise(self, jets: np.ndarray, latent: np.ndarray) -> Linearisation:
        """Return those changes, with their constant derivatives."""
        return replace(self.linear, values=self.values(jets, latent))


class _GalerkinTrainer(WeakFormTrainer):
    """Trains the networks in turn. A state's `aux` is a `GalerkinExpansion`.

    `initial_weights` is (networks, weights), and its last row is for the error estimator.
    """

    initial_weights: np.ndarray

    @property
    def _basis_size(self) -> int:
        return len(self.initial_weights) - 1

    def init(self) -> WeakFormState:
        """Start the first network, on an empty basis."""
        return self._start_network(0, GalerkinExpansion(self.initial_weights[:0], np.zeros(0), 1.0))

    def step(self, state: WeakFormState, key: Any, progress: Any) -> WeakFormState:
        """Take a step, first moving on to the next network if this one's time is up."""
        finished = len(state.aux.basis)
        due = progress * (len(self.initial_weights) - defaults.ESTIMATOR_TIME_SAVING)
        if finished < self._basis_size and due >= finished + 1:
            state = self._start_network(state.steps, self._galerkin_solve(state))
        return super().step(state, key, progress)

    def resume_state(self, state: WeakFormState) -> WeakFormState:
        """Reopen the last network of the basis, to train it further before a new estimate."""
        basis, coefficients, _ = state.aux
        if not len(basis):
            return state
        earlier = GalerkinExpansion(basis[:-1], coefficients[:-1], float(coefficients[-1]))
        return state._replace(weights=basis[-1], aux=earlier)

    def _increment_energy(self, mesh: int) -> EnergyLeastSquares:
        """Return the change in energy when a network is added to the trial function's lift.

        Since (r + δ)² - r² = δ² + 2rδ, each squared row's value at the lift is its linear weight.
        """
        setup, form = self.setup, self.setup.form

        def make() -> EnergyLeastSquares:
            penalty = defaults.GALERKIN_DIRICHLET_PENALTY
            squared, summed = energy_rows(form, setup.quadrature(mesh), penalty)
            rows = form.least_squares(squared + summed, setup.window.trial, setup.network)
            at_lift = rows.system.linearise(rows.evaluator.lifts, np.zeros(0))
            rows.evaluator.lifts = 0 * rows.evaluator.lifts
            num_squared = count_rows(squared)
            is_squared = np.arange(len(at_lift.values)) < num_squared
            increments = NetworkLeastSquares(
                _RowIncrement(at_lift), rows.evaluator, rows.prior, rows.bounds
            )
            linear_weights = np.where(is_squared, at_lift.values, 1)
            return EnergyLeastSquares(increments, num_squared, linear_weights)

        return setup.cached(mesh, None, make)

    def _error_energy(self, expansion: GalerkinExpansion, mesh: int) -> EnergyLeastSquares:
        """Return the change in energy when a network is added to the answer so far."""

        def make() -> EnergyLeastSquares:
            energy = self._increment_energy(mesh)
            linear_weights, squared = energy.linear_weights.copy(), slice(energy.num_squared)
            for weights, coefficient in zip(expansion.basis, expansion.coefficients, strict=True):
                linear_weights[squared] += coefficient * energy.rows.residuals(weights)[squared]
            return replace(energy, linear_weights=linear_weights)

        return self.setup.cached(("error", mesh), expansion.coefficients.tobytes(), make)

    def least_squares(self, state: WeakFormState, progress: float) -> EnergyLeastSquares:
        """Return the energy of the error, in units of the current network's scale."""
        energy = self._error_energy(state.aux, mesh_index(state.steps))
        scaled = replace(energy, linear_weights=energy.linear_weights / state.aux.scale)
        return scaled.with_offset_for(state.weights)

    def _start_network(self, steps: int, expansion: GalerkinExpansion) -> WeakFormState:
        """Return the state for a new network, with its last layer fitted and of unit energy."""
        weights = self.initial_weights[len(expansion.basis)].copy()
        energy = self._error_energy(expansion, 0)
        ends = np.cumsum([rows * columns for rows, columns in self.setup.network.layer_shapes])
        last_layer = slice(ends[-2], ends[-1])
        neurons = energy.rows.jacobian(weights)[1][:, last_layer]
        fitted, norm = _minimise_energy(neurons, energy, defaults.LAST_LAYER_RIDGE)
        weights[last_layer] = fitted / norm
        damping = LevenbergMarquardt().init(weights)
        return WeakFormState(weights, damping, steps, expansion._replace(scale=norm))

    def _galerkin_solve(self, state: WeakFormState) -> GalerkinExpansion:
        """Add the current network to the basis, and solve the Galerkin system on all of it."""
        energy = self._error_energy(state.aux, 1)
        basis = np.vstack([state.aux.basis, state.weights])
        columns = np.column_stack(list(map(energy.rows.residuals, basis)))
        change, _ = _minimise_energy(columns, energy, defaults.GALERKIN_RIDGE)
        coefficients = np.append(state.aux.coefficients, 0) + change
        return GalerkinExpansion(basis, coefficients, state.aux.scale)

    def result(self, state: WeakFormState) -> SolutionFit:
        """Return the sum as one network, with `energy_error` once the estimator has started."""
        expansion, metrics = state.aux, {}
        if len(expansion.basis) < self._basis_size:
            expansion = self._galerkin_solve(state)
        else:
            energy = self._error_energy(expansion, 2)
            _, norm = _minimise_energy(energy.rows.residuals(state.weights)[:, None], energy, 0)
            metrics["energy_error"] = self.setup.form.dimensional_norm(norm)
        merged = self._merge_networks(expansion)
        return super().result(state)._replace(vectors=merged[None], metrics=metrics)

    def _merge_networks(self, expansion: GalerkinExpansion) -> np.ndarray:
        """Return the weights of one wide network that computes the sum, padded with zeros."""
        missing = self._basis_size - len(expansion.basis)
        padded = np.pad(expansion.basis, [(0, missing), (0, 0)])
        networks = map(self.setup.network.unflatten, padded)
        first, *hidden, last = map(np.array, zip(*networks, strict=True))
        last = last * np.pad(expansion.coefficients, (0, missing))[:, None, None]
        # Each layer is (networks, inputs + 1, outputs), with its biases in the last row.
        layers = [
            np.hstack(list(first)),
            *(np.vstack([scipy.linalg.block_diag(*m[:, :-1]), m[:, -1].ravel()]) for m in hidden),
            last[:, :-1],
            last[:, -1].sum(axis=0),
        ]
        return np.concatenate([layer.ravel() for layer in layers])


def _minimise_energy(
    columns: np.ndarray, energy: EnergyLeastSquares, ridge: float
) -> tuple[np.ndarray, float]:
    """Return the combination of some changes that has least energy, and its energy norm.

    Each column of (rows, changes) is one change in the rows. The ridge is a fraction of the Gram
    matrix's trace.
    """
    gram = columns[: energy.num_squared].T @ columns[: energy.num_squared]
    regularised = gram + (ridge * np.trace(gram) + 1e-300) * np.eye(len(gram))
    best = -np.linalg.solve(regularised, energy.linear_weights @ columns)
    return best, math.sqrt(max(best @ gram @ best, 1e-300))


def _check(problem: Problem) -> None:
    check_energy(problem)
    if problem.settings.activation == "adaptive" or len(named_activations(problem.settings)) > 1:
        raise InputError(
            "Its networks are merged into one, so they cannot learn their activations. Name one "
            'function, such as activation = "tanh", or use --method ritz.'
        )
    form = ScaledWeakForm(collocation_problem(problem))
    # Only then is the energy's remainder linear in the field, as `_increment_energy` assumes.
    if not is_linear(problem) or min(min_reaction_coefficients(form)) < 0:
        raise InputError(
            "It needs a linear problem, in which the field does not drive its own source. Use "
            "--method ritz."
        )


def _plan(
    formulation: CollocationProblem, budget: Budget, rng: np.random.Generator
) -> SolutionPlan:
    (window,) = choose_windows(formulation)
    is_1d = len(formulation.problem.domain.axes) == 1
    count = defaults.GALERKIN_NETWORKS_1D if is_1d else defaults.GALERKIN_NETWORKS
    network = dense_network([window], budget, defaults.GALERKIN_WEIGHT_FRACTION)
    windows = [
        replace(window, frequencies=window.frequencies * defaults.FREQUENCY_GROWTH**index)
        for index in range(count)
    ]
    weights = np.array([each.init_weights(network, rng) for each in windows])
    setup = WeakFormSetup(ScaledWeakForm(formulation), window, network, weights[0])
    plan = _GalerkinTrainer(setup, weights).plan(networks=count - 1)
    first, *hidden, last = network.sizes
    merged_sizes = (first, *((count - 1) * width for width in hidden), last)
    return replace(plan, network=replace(network, sizes=merged_sizes))


GALERKIN = SolutionMethod(
    name="galerkin",
    networks=("mlp",),
    settings=NETWORK_SETTINGS,
    step_seconds=defaults.SOLUTION_STEP_SECONDS,
    check=_check,
    plan=_plan,
)
