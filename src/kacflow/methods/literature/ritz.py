"""The deep Ritz method (E and Yu, 2018): the network minimises a symmetric problem's energy."""

import math

import numpy as np

from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.problem import CollocationProblem, collocation_problem
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.methods.literature.weak.energy import EnergyLeastSquares, check_symmetric, energy_rows
from kacflow.methods.literature.weak.form import WeakForm, check_weak_form
from kacflow.methods.literature.weak.trainer import (
    WeakFormSetup,
    WeakFormState,
    WeakFormTrainer,
    mesh_index,
)
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget

# A held wall that is not built in leaks by about the inverse of its stiffness.
_DIRICHLET_PENALTIES = (1e2, 1e3, 1e4, 1e4, 1e4)


class _RitzTrainer(WeakFormTrainer):
    def least_squares(self, state: WeakFormState, progress: float) -> EnergyLeastSquares:
        setting, turn = self.setup, mesh_index(state.steps)
        stiffness = _DIRICHLET_PENALTIES[
            int(np.clip(progress, 0, 0.99) * len(_DIRICHLET_PENALTIES))
        ]

        def make() -> EnergyLeastSquares:
            squared, summed = energy_rows(setting.form, setting.quadrature(turn), stiffness)
            rows = setting.form.least_squares(
                squared + summed, setting.window.trial, setting.network
            )
            counts = [sum(math.prod(own.shape) for own in sets) for sets in (squared, summed)]
            return EnergyLeastSquares(rows, counts[0], np.repeat([0.0, 1.0], counts))

        return setting.cached(turn, stiffness, make).with_offset_for(state.weights)


def check_energy(problem: Problem) -> None:
    check_weak_form(problem)
    check_symmetric(WeakForm(collocation_problem(problem)))


def _plan(statement: CollocationProblem, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    (window,) = choose_windows(statement)
    network = dense_network([window], budget, 0.4)
    return _RitzTrainer(
        WeakFormSetup(WeakForm(statement), window, network, window.init_weights(network, rng))
    ).plan()


RITZ = SolutionMethod("ritz", ("mlp",), NETWORK_SETTINGS, 0.1, check_energy, _plan)
