"""Methods that train an operator, and are planned from a pilot study."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from kacflow.data.dataset import SolvedBatch
from kacflow.data.pilot import PilotStudy
from kacflow.data.store import SolveStore
from kacflow.methods.context import SavedPlan, TrainingContext
from kacflow.methods.method import Method, Plan
from kacflow.models.operator import Operator
from kacflow.models.scales import Scales
from kacflow.problem.problem import Problem
from kacflow.solvers.scheme import check_deadline
from kacflow.training.budget import Budget
from kacflow.training.trainer import HostTrainer, Trainer


@dataclass(frozen=True, eq=False)
class OperatorTask:
    """The arguments of `OperatorMethod.plan`: the context, with its pilot study already run."""

    pilot: PilotStudy
    budget: Budget
    rng: np.random.Generator
    user_data: SolvedBatch | None = None  # those of the user's solutions that are for training
    saved_plan: SavedPlan | None = None
    store: SolveStore = field(default_factory=SolveStore)

    @cached_property
    def scales(self) -> Scales:
        """The normalisation of inputs and fields, from the pilot's samples."""
        pilot, inputs = self.pilot, self.pilot.inputs
        snapshots = pilot.reference.solution.sample(pilot.shape).coefficients
        initial = [] if pilot.problem.domain.steady else [inputs.initial(pilot.shape)[:, None]]
        solutions = np.concatenate([*initial, snapshots], axis=1)
        return Scales.fit(inputs, inputs.channels(pilot.shape), solutions)


@dataclass(frozen=True)
class OperatorPlan:
    """An untrained operator, and the trainer whose result is its network."""

    operator: Operator
    trainer: Trainer
    choices: dict[str, Any]  # what was chosen, for the user to read


class PrebuiltModel(HostTrainer):
    """A model that its plan has built whole. One step takes it up, and the state is its rank."""

    model: Any
    rank: int

    def init(self) -> np.ndarray:
        """Return the rank of no model."""
        return np.array(0)

    def step(self, state: Any, key: Any, progress: Any) -> np.ndarray:
        """Return the model's rank."""
        return np.array(self.rank)

    def result(self, state: Any) -> Any:
        """Return the model."""
        return self.model

    def converged(self, state: Any) -> bool:
        """Return whether it has been taken up."""
        return bool(state == self.rank)


@dataclass(frozen=True)
class OperatorMethod(Method):
    """A method that learns the map from a family's inputs to its solutions."""

    preview: Callable[[OperatorTask], dict[str, Any]]  # the main choices
    plan: Callable[[OperatorTask], OperatorPlan]
    preview_stated: Callable[[Problem], dict[str, Any]] = lambda problem: {}  # with no solve
    estimator: ClassVar[str] = "conformal"

    def make_plan(self, context: TrainingContext) -> Plan[Operator]:
        """Plan from the pilot study, and from the user's solutions if there are any."""
        pilot, user_data, earlier = context.pilot, context.user_data, context.saved_plan
        training = user_data.training if user_data else None
        context.announce("making the training set")
        rng = context.rng("method")
        plan = self.plan(OperatorTask(pilot, context.budget, rng, training, earlier, context.store))
        saved = earlier or SavedPlan(plan.operator.backbone, plan.choices)
        return Plan(plan.trainer, plan.operator, plan.choices, saved)

    def preview_choices(self, context: TrainingContext) -> dict[str, Any]:
        """Raise `OutOfTimeError` past the deadline, since a pilot that is cut short misleads."""
        choices = self.preview(OperatorTask(context.pilot, context.budget, context.rng("method")))
        check_deadline(context.deadlines.hard)
        return choices

    def stated_choices(self, problem: Problem) -> dict[str, Any]:
        """Return `preview_stated`."""
        return self.preview_stated(problem)
