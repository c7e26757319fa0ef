"""What a training method is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow.methods.collocation.statement import Statement
from kacflow.methods.collocation.windows import Window
from kacflow.model.operator import Operator
from kacflow.networks.mlp import Mlp
from kacflow.problem.problem import Problem
from kacflow.solvers.survey import Survey
from kacflow.training.budget import Budget
from kacflow.training.stage import Stage


@dataclass(frozen=True)
class Plan:
    """An untrained operator, and the stage whose result is its network."""

    operator: Operator
    stage: Stage
    choices: dict[str, Any]  # what was chosen, for the user to read


@dataclass(frozen=True)
class SolutionPlan:
    """The stage's result is a vector of weights and latent values for each phase, and the evidence."""

    windows: list[Window]
    network: Mlp
    stage: Stage
    choices: dict[str, Any]


@dataclass(frozen=True)
class Method:
    name: str
    networks: tuple[str, ...]
    settings: tuple[str, ...]  # of [training], beside those that every method has
    step_seconds: float  # nominal
    check: Callable[[Problem], None]  # raises InputError with the reason if it does not apply


@dataclass(frozen=True)
class OperatorMethod(Method):
    preview: Callable[[Survey, Budget, np.random.Generator], dict[str, Any]]  # the main choices
    plan: Callable[[Survey, Budget, np.random.Generator], Plan]


@dataclass(frozen=True)
class SolutionMethod(Method):
    plan: Callable[[Statement, Budget, np.random.Generator], SolutionPlan]
