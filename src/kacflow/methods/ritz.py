"""The deep Ritz method (E and Yu, 2018): the network minimises a symmetric problem's energy."""

import math

import numpy as np

from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.statement import Statement, statement_of
from kacflow.methods.collocation.windows import choose_windows
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.methods.weak.balance import Balance, check_weak
from kacflow.methods.weak.energy import Energy, check_symmetric, energy_rows
from kacflow.methods.weak.stage import Balanced, Balancing, Setting, turn_at
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget

# A held wall that is not built in leaks by about the inverse of its stiffness.
_STIFFNESSES = (1e2, 1e3, 1e4, 1e4, 1e4)


class _Ritz(Balancing):
    def squares(self, state: Balanced, progress: float) -> Energy:
        setting, turn = self.setting, turn_at(state.steps)
        stiffness = _STIFFNESSES[int(np.clip(progress, 0, 0.99) * len(_STIFFNESSES))]

        def make() -> Energy:
            squared, summed = energy_rows(setting.balance, setting.rule(turn), stiffness)
            rows = setting.balance.squares(squared + summed, setting.window.trial, setting.network)
            counts = [sum(math.prod(own.shape) for own in sets) for sets in (squared, summed)]
            return Energy(rows, counts[0], np.repeat([0.0, 1.0], counts))

        return setting.kept(turn, stiffness, make).near(state.weights)


def check_energy(problem: Problem) -> None:
    check_weak(problem)
    check_symmetric(Balance(statement_of(problem)))


def _plan(statement: Statement, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    (window,) = choose_windows(statement)
    network = dense_network([window], budget, 0.4)
    return _Ritz(
        Setting(Balance(statement), window, network, window.first_weights(network, rng))
    ).plan()


RITZ = SolutionMethod("ritz", ("mlp",), NETWORK_SETTINGS, 0.1, check_energy, _plan)
