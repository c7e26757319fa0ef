"""Levenberg-Marquardt on a weak form, with a quadrature that changes every few steps.

On fixed points a network would soon learn to misbehave between them.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kacflow.methods.collocation.evidence import Hyperparameters, SolutionFit
from kacflow.methods.collocation.plan import check_jacobian_size
from kacflow.methods.collocation.trial.windows import TimeWindow
from kacflow.methods.literature.weak.form import WeakForm, WeakQuadrature
from kacflow.methods.method import SolutionPlan
from kacflow.networks.mlp import Mlp
from kacflow.training.least_squares import LeastSquares, LevenbergMarquardt
from kacflow.training.trainer import HostTrainer

_MESH_FACTORS = (1.0, 1.3, 1.7)  # their nodes, in turn
_STEPS_PER_MESH = 3
_POINTS_PER_WEIGHT = {1: 8, 2: 12, 3: 20}
_POINTS_PER_NODE = {1: 1.5, 2: 3.0, 3: 2.8}


class WeakFormState(NamedTuple):
    weights: np.ndarray
    damping: np.ndarray
    steps: int
    aux: Any  # whatever else the method carries


@dataclass(frozen=True, eq=False)
class WeakFormSetup:
    form: WeakForm
    window: TimeWindow
    network: Mlp
    initial_weights: np.ndarray
    _cache: dict[Any, Any] = field(default_factory=dict)

    @property
    def num_points(self) -> int:
        problem = self.form.problem
        return (
            problem.settings.points
            or _POINTS_PER_WEIGHT[len(problem.domain.axes)] * self.network.num_weights
        )

    def cached(self, slot: Any, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` gives, which is made again only when the key changes."""
        if slot not in self._cache or self._cache[slot][0] != key:
            self._cache[slot] = key, make()
        return self._cache[slot][1]

    def quadrature(self, turn: int) -> WeakQuadrature:
        def make() -> WeakQuadrature:
            problem = self.form.problem
            nodes = (
                self.num_points
                * _MESH_FACTORS[turn]
                / _MESH_FACTORS[1]
                / _POINTS_PER_NODE[len(problem.domain.axes)]
            )
            elements = self.form.elements(nodes)
            return WeakQuadrature.of(problem, elements.interior, elements.boundary)

        return self.cached(("rule", turn), None, make)


def mesh_index(steps: int) -> int:
    return int(steps) // _STEPS_PER_MESH % len(_MESH_FACTORS)


class WeakFormTrainer(HostTrainer):
    setup: WeakFormSetup

    @abstractmethod
    def least_squares(self, state: WeakFormState, progress: float) -> LeastSquares: ...

    def init(self) -> WeakFormState:
        return WeakFormState(
            self.setup.initial_weights,
            LevenbergMarquardt().init(self.setup.initial_weights),
            0,
            None,
        )

    def step(self, state: WeakFormState, key: Any, progress: Any) -> WeakFormState:
        squares = self.least_squares(state, progress)
        weights, damping = LevenbergMarquardt().step(
            state.weights, state.damping, squares, progress
        )
        return WeakFormState(weights, damping, state.steps + 1, state.aux)

    def result(self, state: WeakFormState) -> SolutionFit:
        return SolutionFit(
            state.weights[None], Hyperparameters.initial(self.setup.form.formulation), {}
        )

    def plan(self, **choices: Any) -> SolutionPlan:
        setting = self.setup
        check_jacobian_size(setting.network.num_weights, 5 * setting.num_points)
        usual = {"network": "mlp", "weights": setting.network.num_weights, "windows": 1}
        usual |= {"points": setting.num_points, "optimiser": "levenberg-marquardt"}
        return SolutionPlan([setting.window], setting.network, self, usual | choices)
