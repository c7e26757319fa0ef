"""What a training method is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kacflow.methods.collocation.statement import Statement
from kacflow.methods.collocation.windows import Window
from kacflow.model.operator import Operator
from kacflow.model.scales import Scales
from kacflow.networks.mlp import Network
from kacflow.problem.problem import Problem
from kacflow.solvers.bulk import Solved
from kacflow.solvers.survey import Survey
from kacflow.training.budget import Budget
from kacflow.training.stage import Stage


@dataclass(frozen=True, eq=False)
class Earlier:
    """What a run that is resumed had settled on. Its weights fit no other bases."""

    core: Any
    choices: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Task:
    """What an operator's method starts from."""

    survey: Survey
    budget: Budget
    rng: np.random.Generator
    own: Solved | None = None  # the user's solutions
    earlier: Earlier | None = None

    @cached_property
    def scales(self) -> Scales:
        survey = self.survey
        frames = [
            survey.inputs.initial(survey.shape)[:, None],
            survey.space.sample(survey.best.values, survey.shape),
        ]
        return Scales.fit(
            survey.inputs,
            survey.inputs.channels(survey.shape),
            np.concatenate(frames[survey.problem.domain.steady :], 1),
        )


@dataclass(frozen=True)
class Plan:
    """An untrained operator, and the stage whose result is its network."""

    operator: Operator
    stage: Stage
    choices: dict[str, Any]  # what was chosen, for the user to read


@dataclass(frozen=True)
class SolutionPlan:
    """The stage's result is `Fitted`."""

    windows: list[Window]
    network: Network
    stage: Stage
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
    preview: Callable[[Task], dict[str, Any]]  # the main choices
    plan: Callable[[Task], Plan]


@dataclass(frozen=True)
class SolutionMethod(Method):
    plan: Callable[[Statement, Budget, np.random.Generator], SolutionPlan]
    state: Callable[[Problem], Statement] = Statement
