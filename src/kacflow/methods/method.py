"""What a training method is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kacflow.data.generate import SolvedBatch
from kacflow.data.pilot import PilotStudy
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.trial.windows import TimeWindow
from kacflow.models.operator import Operator
from kacflow.models.scales import Scales
from kacflow.networks.mlp import JetNetwork
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget
from kacflow.training.trainer import Trainer


@dataclass(frozen=True, eq=False)
class SavedPlan:
    """What a run that is resumed had settled on. Its weights fit no other bases."""

    backbone: Any
    choices: dict[str, Any]


@dataclass(frozen=True, eq=False)
class OperatorTask:
    """What an operator's method starts from."""

    pilot: PilotStudy
    budget: Budget
    rng: np.random.Generator
    user_data: SolvedBatch | None = None  # the user's solutions
    saved_plan: SavedPlan | None = None

    @cached_property
    def scales(self) -> Scales:
        survey = self.pilot
        frames = [
            survey.inputs.initial(survey.shape)[:, None],
            survey.reference.solution.sample(survey.shape).coefficients,
        ]
        return Scales.fit(
            survey.inputs,
            survey.inputs.channels(survey.shape),
            np.concatenate(frames[survey.problem.domain.steady :], 1),
        )


@dataclass(frozen=True)
class OperatorPlan:
    """An untrained operator, and the stage whose result is its network."""

    operator: Operator
    trainer: Trainer
    choices: dict[str, Any]  # what was chosen, for the user to read


@dataclass(frozen=True)
class SolutionPlan:
    """The stage's result is `Fitted`."""

    windows: list[TimeWindow]
    network: JetNetwork
    trainer: Trainer
    choices: dict[str, Any]


@dataclass(frozen=True)
class Method:
    name: str
    networks: tuple[str, ...]
    settings: tuple[str, ...]  # of [training], beside those that every method has
    step_seconds: float  # nominal, with its default optimiser
    check: Callable[[Problem], None]  # raises InputError with the reason if it does not apply


@dataclass(frozen=True)
class OperatorMethod(Method):
    preview: Callable[[OperatorTask], dict[str, Any]]  # the main choices
    plan: Callable[[OperatorTask], OperatorPlan]


@dataclass(frozen=True)
class SolutionMethod(Method):
    plan: Callable[[CollocationProblem, Budget, np.random.Generator], SolutionPlan]
    formulate: Callable[[Problem], CollocationProblem] = CollocationProblem
