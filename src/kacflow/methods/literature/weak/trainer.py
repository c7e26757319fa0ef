"""Levenberg-Marquardt on a weak form, with a quadrature that changes every few steps.

On fixed points a network would soon learn to misbehave between them.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kacflow.defaults import literature as defaults
from kacflow.methods.collocation.evidence import Hyperparameters, SolutionFit
from kacflow.methods.collocation.plan import check_jacobian_size
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.methods.collocation.trial.windows import TimeWindow
from kacflow.methods.literature.weak.scaled_form import ScaledWeakForm, WeakQuadrature
from kacflow.networks.mlp import Mlp
from kacflow.training.least_squares import LeastSquares, LevenbergMarquardt
from kacflow.training.trainer import HostTrainer


class WeakFormState(NamedTuple):
    """The network's weights, the optimiser's damping, the steps taken, and a method's extras."""

    weights: np.ndarray
    damping: np.ndarray
    steps: int
    aux: Any


@dataclass(frozen=True, eq=False)
class WeakFormSetup:
    """What stays fixed while a weak method trains, and a cache for what is built from it."""

    form: ScaledWeakForm
    window: TimeWindow
    network: Mlp
    initial_weights: np.ndarray
    _cache: dict[Any, Any] = field(default_factory=dict)

    @property
    def num_points(self) -> int:
        """Return the number of quadrature points to aim for on the middle mesh."""
        problem = self.form.problem
        per_weight = defaults.POINTS_PER_WEIGHT[len(problem.domain.axes)]
        return problem.settings.points or per_weight * self.network.num_weights

    def cached(self, slot: Any, key: Any, make: Callable[[], Any]) -> Any:
        """Return `make()`, calling it again only when this slot's key changes."""
        if slot not in self._cache or self._cache[slot][0] != key:
            self._cache[slot] = key, make()
        return self._cache[slot][1]

    def quadrature(self, mesh: int) -> WeakQuadrature:
        """Return the rules of the mesh with this index."""

        def make() -> WeakQuadrature:
            problem = self.form.problem
            points = self.num_points * defaults.MESH_FACTORS[mesh] / defaults.MESH_FACTORS[1]
            nodes = points / defaults.POINTS_PER_NODE[len(problem.domain.axes)]
            elements = self.form.elements(nodes)
            return WeakQuadrature.of(problem, elements.interior, elements.boundary)

        return self.cached(("rule", mesh), None, make)


def mesh_index(steps: int) -> int:
    """Return which mesh is in use after so many steps."""
    return int(steps) // defaults.STEPS_PER_MESH % len(defaults.MESH_FACTORS)


class WeakFormTrainer(HostTrainer):
    """Takes Levenberg-Marquardt steps on the least-squares problem that a subclass supplies."""

    setup: WeakFormSetup

    @abstractmethod
    def least_squares(self, state: WeakFormState, progress: float) -> LeastSquares:
        """Return the problem for the next step. Progress runs from 0 to 1."""

    def init(self) -> WeakFormState:
        """Start from the setup's initial weights."""
        weights = self.setup.initial_weights
        return WeakFormState(weights, LevenbergMarquardt().init(weights), 0, None)

    def step(self, state: WeakFormState, key: Any, progress: Any) -> WeakFormState:
        """Take one step. Nothing in it is random, so the key is unused."""
        objective = self.least_squares(state, progress)
        weights, damping = LevenbergMarquardt().step(
            state.weights, state.damping, objective, progress
        )
        return WeakFormState(weights, damping, state.steps + 1, state.aux)

    def result(self, state: WeakFormState) -> SolutionFit:
        """Return the weights, as those of the only time window."""
        hyperparameters = Hyperparameters.initial(self.setup.form.formulation)
        return SolutionFit(state.weights[None], hyperparameters, {})

    def plan(self, **choices: Any) -> SolutionPlan:
        """Return the plan that runs this trainer, with a method's further choices to report.

        Raises:
            InputError: If the Jacobian would be too large.
        """
        setup = self.setup
        check_jacobian_size(setup.network.num_weights, 5 * setup.num_points)
        common = {
            "network": "mlp",
            "weights": setup.network.num_weights,
            "windows": 1,
            "points": setup.num_points,
            "optimiser": "levenberg-marquardt",
        }
        return SolutionPlan([setup.window], setup.network, self, common | choices)
