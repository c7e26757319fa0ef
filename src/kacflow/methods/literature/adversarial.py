"""A weak adversarial network (Zang et al., 2020): a second network seeks the worst test function.

Its last layer is linear, so the worst one is found exactly. Its hidden layer climbs the gradient.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg
from sympy import Expr

from kacflow.defaults import literature as defaults
from kacflow.methods.collocation.least_squares import NetworkLeastSquares
from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.problem import CollocationProblem, collocation_problem
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.methods.collocation.trial.distances import approximate_distance
from kacflow.methods.collocation.trial.windows import TimeWindow, choose_windows
from kacflow.methods.literature.weak.dual_norm import (
    DualNormResidual,
    flux_boundaries,
    norm_weights,
    weak_residual_rows,
)
from kacflow.methods.literature.weak.scaled_form import (
    ScaledWeakForm,
    check_weak_form,
    quadrature_points,
)
from kacflow.methods.literature.weak.trainer import (
    WeakFormSetup,
    WeakFormState,
    WeakFormTrainer,
    mesh_index,
)
from kacflow.methods.solutions.method import SolutionMethod
from kacflow.models.solution import TrialEvaluator
from kacflow.networks.mlp import Mlp
from kacflow.problem.language.symbolic import ONE, ZERO
from kacflow.problem.problem import Problem
from kacflow.spaces.sampling import concat_points
from kacflow.training.budget import Budget


class _AdversarialTrainer(WeakFormTrainer):
    """Trains both networks. A state's `aux` is the adversary's hidden layer.

    That layer is (features + 1, neurons), with the biases in its last row.
    """

    adversary: Mlp
    initial_hidden: np.ndarray

    def init(self) -> WeakFormState:
        """Start with the adversary's random hidden layer."""
        return super().init()._replace(aux=self.initial_hidden)

    def step(self, state: WeakFormState, key: Any, progress: Any) -> WeakFormState:
        """Step the solution, and also the adversary when the mesh is about to change."""
        after = super().step(state, key, progress)
        if mesh_index(after.steps) == mesh_index(state.steps):
            return after
        hidden = self._ascent_step(state._replace(weights=after.weights), progress)
        return after._replace(aux=hidden)

    def _adversary_evaluator(self, mesh: int) -> TrialEvaluator:
        """Return the adversary at the interior's points, then at those of the flux boundaries."""
        form, rule = self.setup.form, self.setup.quadrature(mesh)

        def make() -> TrialEvaluator:
            factor = _dirichlet_factor(form)
            trial = replace(self.setup.window.trial, lifts=(ZERO,), factors=(factor,))
            quadratures = rule.interior, *flux_boundaries(form, rule).values()
            points = concat_points(*map(quadrature_points, quadratures))
            return TrialEvaluator(trial, self.adversary, points, form.context.orders)

        return self.setup.cached(("adversary", mesh), None, make)

    def _jet_indices(self) -> list[int]:
        """Return where a jet holds the value, and the derivative along each axis."""
        form = self.setup.form
        units = np.eye(len(form.gradient), dtype=int).tolist()
        return [0, *(form.context.orders.indices.index(tuple(unit)) for unit in units)]

    def _integrand_rows(self, mesh: int) -> NetworkLeastSquares:
        setup = self.setup

        def make() -> NetworkLeastSquares:
            row_sets = weak_residual_rows(setup.form, setup.quadrature(mesh))
            return setup.form.least_squares(row_sets, setup.window.trial, setup.network)

        return setup.cached(mesh, None, make)

    def least_squares(self, state: WeakFormState, progress: float) -> DualNormResidual:
        """Return the residual against the span of the adversary's neurons and a constant."""
        setup, mesh = self.setup, mesh_index(state.steps)

        def make() -> DualNormResidual:
            rule, evaluator = setup.quadrature(mesh), self._adversary_evaluator(mesh)
            orders, num_interior = evaluator.orders, rule.interior.weights.size
            # With the identity as its last layer, the network gives each neuron as an output.
            identity = np.eye(state.aux.shape[1] + 1)
            features = evaluator.features.swapaxes(0, 1)
            neurons = self.adversary.jets([state.aux, identity], features, orders, np)
            jets = np.array(orders.product(list(evaluator.factors.swapaxes(0, 1)), list(neurons)))
            interior = jets[self._jet_indices(), :num_interior].reshape(-1, len(identity))
            weighted = interior * np.sqrt(norm_weights(setup.form, rule))[:, None]
            eigenvalues, eigenvectors = scipy.linalg.eigh(weighted.T @ weighted)
            kept = eigenvalues > defaults.GRAM_EIGENVALUE_RTOL * eigenvalues[-1]
            whitening = (eigenvectors[:, kept] / np.sqrt(eigenvalues[kept])).T
            test_functions = np.vstack([interior, jets[0, num_interior:]]).T
            return DualNormResidual(self._integrand_rows(mesh), test_functions, whitening)

        return setup.cached("dual norm", (mesh, state.aux.tobytes()), make)

    def _ascent_step(self, state: WeakFormState, progress: float) -> np.ndarray:
        """Move the hidden layer up the gradient of residual(v) - ‖v‖²/2, at the worst v."""
        dual, mesh = self.least_squares(state, progress), mesh_index(state.steps)
        evaluator, indices = self._adversary_evaluator(mesh), self._jet_indices()
        weights = norm_weights(self.setup.form, self.setup.quadrature(mesh))
        integrands = dual.rows.residuals(state.weights)[: dual.test_functions.shape[1]]
        last_layer = dual.whitening.T @ (dual.whitening @ (dual.test_functions @ integrands))
        worst = (last_layer @ dual.test_functions)[: len(weights)]
        interior, boundary = np.split(integrands, [len(weights)])
        interior = (interior - weights * worst).reshape(len(indices), -1)
        cotangents, num_interior = np.zeros_like(evaluator.lifts), interior.shape[1]
        cotangents[:num_interior, indices, 0] = interior.T
        cotangents[num_interior:, 0, 0] = boundary
        flat_gradient = evaluator.vjp(np.append(state.aux, last_layer), cotangents)
        gradient = self.adversary.unflatten(flat_gradient)[0]
        step_size = defaults.ASCENT_RATE * (1 - progress) * self.initial_hidden.std()
        return np.asarray(state.aux + step_size * gradient / (gradient.std() + 1e-300))


def _dirichlet_factor(form: ScaledWeakForm) -> Expr:
    """Return the factor that makes every test function vanish on the Dirichlet boundary."""
    if not form.dirichlet:
        return ONE
    return approximate_distance(form.problem, form.formulation.boundary, form.dirichlet)


def _check(problem: Problem) -> None:
    check_weak_form(problem)
    _dirichlet_factor(ScaledWeakForm(collocation_problem(problem)))


def _random_hidden_layer(
    window: TimeWindow, axes: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `count` neurons that are steep enough to tell apart, each centred in the domain."""
    directions = rng.standard_normal((len(window.frequencies), count))
    directions[axes:] *= defaults.EXTRA_FEATURE_WEIGHT
    per_axis = count ** (1 / axes)
    steepness = min(per_axis / defaults.NEURONS_PER_STEEPNESS, defaults.MAX_NEURON_STEEPNESS)
    matrix = steepness * directions / np.linalg.norm(directions, axis=0)
    biases = -np.sum(window.sample_features(count, rng).T * matrix, axis=0)
    return np.vstack([matrix, biases])


def _plan(
    formulation: CollocationProblem, budget: Budget, rng: np.random.Generator
) -> SolutionPlan:
    (window,) = choose_windows(formulation)
    network = dense_network([window], budget, defaults.ADVERSARIAL_WEIGHT_FRACTION)
    count = round(defaults.ADVERSARY_NEURONS_PER_WEIGHT * network.num_weights)
    hidden = _random_hidden_layer(window, len(formulation.problem.domain.axes), count, rng)
    weights = window.init_weights(network, rng)
    setup = WeakFormSetup(ScaledWeakForm(formulation), window, network, weights)
    adversary = Mlp((len(window.frequencies), count, 1), False)
    return _AdversarialTrainer(setup, adversary, hidden).plan(tests=count)


ADVERSARIAL = SolutionMethod(
    name="adversarial",
    networks=("mlp",),
    settings=NETWORK_SETTINGS,
    step_seconds=defaults.SOLUTION_STEP_SECONDS,
    check=_check,
    plan=_plan,
)
