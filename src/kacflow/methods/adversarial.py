"""A weak adversarial network (Zang et al., 2020): a second network seeks the worst test function.

Its last layer is linear, so the worst one is found exactly. Its hidden layer climbs the gradient.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg
from sympy import Expr

from kacflow.methods.collocation.distances import vanishing_on
from kacflow.methods.collocation.plan import NETWORK_SETTINGS, dense_network
from kacflow.methods.collocation.statement import Statement, statement_of
from kacflow.methods.collocation.windows import choose_windows
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.methods.weak.balance import Balance, check_weak, places_of
from kacflow.methods.weak.stage import Balanced, Balancing, Setting, turn_at
from kacflow.methods.weak.tested import Tested, norm_weights, open_walls, tested_rows
from kacflow.model.patchwork import Probe
from kacflow.networks.mlp import Mlp
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import ONE, ZERO
from kacflow.space.places import joined
from kacflow.training.budget import Budget

_TESTS_FOR_A_WEIGHT = 1.5
_CLIMB = 0.02  # of a hidden weight's typical size, in each ascent
_INDEPENDENT = 1e-11  # the least share of the largest that an eigenvalue of the tests' norms has


class _Adversarial(Balancing):
    """A state's `own` is the adversary's hidden layer."""

    adversary: Mlp
    hidden: np.ndarray

    def init(self) -> Balanced:
        return super().init()._replace(own=self.hidden)

    def step(self, state: Balanced, key: Any, progress: Any) -> Balanced:
        after = super().step(state, key, progress)
        if turn_at(after.steps) == turn_at(state.steps):
            return after
        return after._replace(own=self._climbed(state._replace(weights=after.weights), progress))

    def _probe(self, turn: int) -> Probe:
        """The adversary at the points inside, and then at those on the open walls."""
        balance, rule = self.setting.balance, self.setting.rule(turn)

        def make() -> Probe:
            factor = _factor(balance)
            trial = replace(self.setting.window.trial, lifts=(ZERO,), factors=(factor,))
            places = joined(*map(places_of, (rule.interior, *open_walls(balance, rule).values())))
            return Probe(trial, self.adversary, places, balance.language.orders)

        return self.setting.kept(("probe", turn), None, make)

    def _slots(self) -> list[int]:
        """Of the value and of the slope along each axis, among the jets."""
        balance = self.setting.balance
        units = np.eye(len(balance.gradient), dtype=int).tolist()
        return [0, *(balance.language.orders.indices.index(tuple(unit)) for unit in units)]

    def squares(self, state: Balanced, progress: float) -> Tested:
        setting, turn = self.setting, turn_at(state.steps)
        balance, rule = setting.balance, setting.rule(turn)

        def make() -> Tested:
            probe, count = self._probe(turn), rule.interior.weights.size
            each = np.eye(state.own.shape[1] + 1)
            neurons = self.adversary.jets(
                [state.own, each], probe.features.swapaxes(0, 1), probe.orders, np
            )
            jets = np.array(probe.orders.product(list(probe.factors.swapaxes(0, 1)), list(neurons)))
            inside = jets[self._slots(), :count].reshape(-1, len(each))
            weighted = inside * np.sqrt(norm_weights(balance, rule))[:, None]
            sizes, directions = scipy.linalg.eigh(weighted.T @ weighted)
            kept = sizes > _INDEPENDENT * sizes[-1]
            rows = setting.kept(
                turn,
                None,
                lambda: balance.squares(
                    tested_rows(balance, rule), setting.window.trial, setting.network
                ),
            )
            return Tested(
                rows,
                np.vstack([inside, jets[0, count:]]).T,
                (directions[:, kept] / np.sqrt(sizes[kept])).T,
            )

        return setting.kept("tested", (turn, state.own.tobytes()), make)

    def _climbed(self, state: Balanced, progress: float) -> np.ndarray:
        """Up the gradient of residual(v) - |v|²/2, at the worst last layer."""
        tested, turn = self.squares(state, progress), turn_at(state.steps)
        probe = self._probe(turn)
        norms = norm_weights(self.setting.balance, self.setting.rule(turn))
        pulls = tested.rows.residuals(state.weights)[: tested.tests.shape[1]]
        last = tested.whitening.T @ (tested.whitening @ (tested.tests @ pulls))
        inside, walls = np.split(pulls, [len(norms)])
        inside = (inside - norms * (last @ tested.tests)[: len(norms)]).reshape(
            len(self._slots()), -1
        )
        slopes = np.zeros_like(probe.lifts)
        slopes[: inside.shape[1], self._slots(), 0], slopes[inside.shape[1] :, 0, 0] = (
            inside.T,
            walls,
        )
        gradient = self.adversary.matrices(probe.gradient(np.append(state.own, last), slopes))[0]
        return np.asarray(
            state.own
            + _CLIMB * (1 - progress) * self.hidden.std() * gradient / (gradient.std() + 1e-300)
        )


def _factor(balance: Balance) -> Expr:
    """On every test function, so that it vanishes on the held walls."""
    walls = balance.statement.walls
    return vanishing_on(balance.problem, walls, balance.held) if balance.held else ONE


def _check(problem: Problem) -> None:
    check_weak(problem)
    _factor(Balance(statement_of(problem)))


def _plan(statement: Statement, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    (window,) = choose_windows(statement)
    axes = len(statement.problem.domain.axes)
    network = dense_network([window], budget, 0.35)
    count = round(_TESTS_FOR_A_WEIGHT * network.count)
    # Steep enough to tell apart, and each centred somewhere in the domain.
    directions = rng.standard_normal((len(window.frequencies), count))
    directions[axes:] *= 0.3
    slopes = min(count ** (1 / axes) / 2.5, 20) * directions / np.linalg.norm(directions, axis=0)
    hidden = np.vstack([slopes, -np.sum(window.examples(count, rng).T * slopes, axis=0)])
    setting = Setting(Balance(statement), window, network, window.first_weights(network, rng))
    return _Adversarial(setting, Mlp((len(slopes), count, 1), False), hidden).plan(tests=count)


ADVERSARIAL = SolutionMethod("adversarial", ("mlp",), NETWORK_SETTINGS, 0.1, _check, _plan)
