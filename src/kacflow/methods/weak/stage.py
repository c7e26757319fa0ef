"""Levenberg-Marquardt on a weak form, with a quadrature that changes every few steps.

On fixed points a network would soon learn to misbehave between them.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kacflow.methods.collocation.evidence import Evidence, Fitted
from kacflow.methods.collocation.plan import check_size
from kacflow.methods.collocation.windows import Window
from kacflow.methods.method import SolutionPlan
from kacflow.methods.weak.balance import Balance, Rule
from kacflow.networks.mlp import Mlp
from kacflow.training.squares import LevenbergMarquardt, Squares
from kacflow.training.stage import HostStage

_MESHES = (1.0, 1.3, 1.7)  # their nodes, in turn
_PATIENCE = 3
_POINTS_FOR_A_WEIGHT = {1: 8, 2: 12, 3: 20}
_POINTS_FOR_A_NODE = {1: 1.5, 2: 3.0, 3: 2.8}


class Balanced(NamedTuple):
    weights: np.ndarray
    damping: np.ndarray
    steps: int
    own: Any  # whatever else the method carries


@dataclass(frozen=True, eq=False)
class Setting:
    balance: Balance
    window: Window
    network: Mlp
    first: np.ndarray
    _kept: dict[Any, Any] = field(default_factory=dict)

    @property
    def points(self) -> int:
        problem = self.balance.problem
        return (
            problem.settings.points
            or _POINTS_FOR_A_WEIGHT[len(problem.domain.axes)] * self.network.count
        )

    def kept(self, slot: Any, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` gives, which is made again only when the key changes."""
        if slot not in self._kept or self._kept[slot][0] != key:
            self._kept[slot] = key, make()
        return self._kept[slot][1]

    def rule(self, turn: int) -> Rule:
        def make() -> Rule:
            problem = self.balance.problem
            nodes = (
                self.points
                * _MESHES[turn]
                / _MESHES[1]
                / _POINTS_FOR_A_NODE[len(problem.domain.axes)]
            )
            elements = self.balance.elements(nodes)
            return Rule.of(problem, elements.interior, elements.boundary)

        return self.kept(("rule", turn), None, make)


def turn_at(steps: int) -> int:
    return int(steps) // _PATIENCE % len(_MESHES)


class Balancing(HostStage):
    setting: Setting

    @abstractmethod
    def squares(self, state: Balanced, progress: float) -> Squares: ...

    def init(self) -> Balanced:
        return Balanced(self.setting.first, LevenbergMarquardt().init(self.setting.first), 0, None)

    def step(self, state: Balanced, key: Any, progress: Any) -> Balanced:
        squares = self.squares(state, progress)
        weights, damping = LevenbergMarquardt().step(
            state.weights, state.damping, squares, progress
        )
        return Balanced(weights, damping, state.steps + 1, state.own)

    def result(self, state: Balanced) -> Fitted:
        return Fitted(state.weights[None], Evidence.first(self.setting.balance.statement), {})

    def plan(self, **choices: Any) -> SolutionPlan:
        setting = self.setting
        check_size(setting.network.count, 5 * setting.points)
        usual = {"network": "mlp", "weights": setting.network.count, "windows": 1}
        usual |= {"points": setting.points, "optimiser": "levenberg-marquardt"}
        return SolutionPlan([setting.window], setting.network, self, usual | choices)
