"""A weak adversarial network (Zang et al., 2020): a second network seeks the worst test function.

Its last layer is linear, so the worst one is found exactly. Its hidden layer climbs the gradient.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg
from sympy import Expr

from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.problem import CollocationProblem, collocation_problem
from kacflow.methods.collocation.trial.distances import approximate_distance
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.methods.literature.weak.dual_norm import (
    DualNormResidual,
    flux_boundaries,
    norm_weights,
    weak_residual_rows,
)
from kacflow.methods.literature.weak.form import WeakForm, check_weak_form, quadrature_points
from kacflow.methods.literature.weak.trainer import (
    WeakFormSetup,
    WeakFormState,
    WeakFormTrainer,
    mesh_index,
)
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.models.solution import TrialEvaluator
from kacflow.networks.mlp import Mlp
from kacflow.problem.language.symbolic import ONE, ZERO
from kacflow.problem.problem import Problem
from kacflow.spaces.sampling import concat_points
from kacflow.training.budget import Budget

_TESTS_PER_WEIGHT = 1.5
_ASCENT_RATE = 0.02  # of a hidden weight's typical size, in each ascent
_EIGENVALUE_RTOL = (
    1e-11  # the least share of the largest that an eigenvalue of the tests' norms has
)


class _AdversarialTrainer(WeakFormTrainer):
    """A state's `own` is the adversary's hidden layer."""

    adversary: Mlp
    initial_hidden: np.ndarray

    def init(self) -> WeakFormState:
        return super().init()._replace(aux=self.initial_hidden)

    def step(self, state: WeakFormState, key: Any, progress: Any) -> WeakFormState:
        after = super().step(state, key, progress)
        if mesh_index(after.steps) == mesh_index(state.steps):
            return after
        return after._replace(
            aux=self._ascent_step(state._replace(weights=after.weights), progress)
        )

    def _adversary_probe(self, turn: int) -> TrialEvaluator:
        """The adversary at the points inside, and then at those on the open walls."""
        balance, rule = self.setup.form, self.setup.quadrature(turn)

        def make() -> TrialEvaluator:
            factor = _dirichlet_factor(balance)
            trial = replace(self.setup.window.trial, lifts=(ZERO,), factors=(factor,))
            places = concat_points(
                *map(quadrature_points, (rule.interior, *flux_boundaries(balance, rule).values()))
            )
            return TrialEvaluator(trial, self.adversary, places, balance.context.orders)

        return self.setup.cached(("probe", turn), None, make)

    def _jet_indices(self) -> list[int]:
        """Of the value and of the slope along each axis, among the jets."""
        balance = self.setup.form
        units = np.eye(len(balance.gradient), dtype=int).tolist()
        return [0, *(balance.context.orders.indices.index(tuple(unit)) for unit in units)]

    def least_squares(self, state: WeakFormState, progress: float) -> DualNormResidual:
        setting, turn = self.setup, mesh_index(state.steps)
        balance, rule = setting.form, setting.quadrature(turn)

        def make() -> DualNormResidual:
            probe, count = self._adversary_probe(turn), rule.interior.weights.size
            each = np.eye(state.aux.shape[1] + 1)
            neurons = self.adversary.jets(
                [state.aux, each], probe.features.swapaxes(0, 1), probe.orders, np
            )
            jets = np.array(probe.orders.product(list(probe.factors.swapaxes(0, 1)), list(neurons)))
            inside = jets[self._jet_indices(), :count].reshape(-1, len(each))
            weighted = inside * np.sqrt(norm_weights(balance, rule))[:, None]
            sizes, directions = scipy.linalg.eigh(weighted.T @ weighted)
            kept = sizes > _EIGENVALUE_RTOL * sizes[-1]
            rows = setting.cached(
                turn,
                None,
                lambda: balance.least_squares(
                    weak_residual_rows(balance, rule), setting.window.trial, setting.network
                ),
            )
            return DualNormResidual(
                rows,
                np.vstack([inside, jets[0, count:]]).T,
                (directions[:, kept] / np.sqrt(sizes[kept])).T,
            )

        return setting.cached("tested", (turn, state.aux.tobytes()), make)

    def _ascent_step(self, state: WeakFormState, progress: float) -> np.ndarray:
        """Up the gradient of residual(v) - |v|²/2, at the worst last layer."""
        tested, turn = self.least_squares(state, progress), mesh_index(state.steps)
        probe = self._adversary_probe(turn)
        norms = norm_weights(self.setup.form, self.setup.quadrature(turn))
        pulls = tested.rows.residuals(state.weights)[: tested.test_functions.shape[1]]
        last = tested.whitening.T @ (tested.whitening @ (tested.test_functions @ pulls))
        inside, walls = np.split(pulls, [len(norms)])
        inside = (inside - norms * (last @ tested.test_functions)[: len(norms)]).reshape(
            len(self._jet_indices()), -1
        )
        slopes = np.zeros_like(probe.lifts)
        slopes[: inside.shape[1], self._jet_indices(), 0], slopes[inside.shape[1] :, 0, 0] = (
            inside.T,
            walls,
        )
        gradient = self.adversary.unflatten(probe.vjp(np.append(state.aux, last), slopes))[0]
        return np.asarray(
            state.aux
            + _ASCENT_RATE
            * (1 - progress)
            * self.initial_hidden.std()
            * gradient
            / (gradient.std() + 1e-300)
        )


def _dirichlet_factor(balance: WeakForm) -> Expr:
    """On every test function, so that it vanishes on the held walls."""
    walls = balance.formulation.boundary
    return (
        approximate_distance(balance.problem, walls, balance.dirichlet)
        if balance.dirichlet
        else ONE
    )


def _check(problem: Problem) -> None:
    check_weak_form(problem)
    _dirichlet_factor(WeakForm(collocation_problem(problem)))


def _plan(statement: CollocationProblem, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    (window,) = choose_windows(statement)
    axes = len(statement.problem.domain.axes)
    network = dense_network([window], budget, 0.35)
    count = round(_TESTS_PER_WEIGHT * network.num_weights)
    # Steep enough to tell apart, and each centred somewhere in the domain.
    directions = rng.standard_normal((len(window.frequencies), count))
    directions[axes:] *= 0.3
    slopes = min(count ** (1 / axes) / 2.5, 20) * directions / np.linalg.norm(directions, axis=0)
    hidden = np.vstack([slopes, -np.sum(window.sample_features(count, rng).T * slopes, axis=0)])
    setting = WeakFormSetup(WeakForm(statement), window, network, window.init_weights(network, rng))
    return _AdversarialTrainer(setting, Mlp((len(slopes), count, 1), False), hidden).plan(
        tests=count
    )


ADVERSARIAL = SolutionMethod("adversarial", ("mlp",), NETWORK_SETTINGS, 0.1, _check, _plan)
