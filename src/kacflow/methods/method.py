"""What a training method is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow.model.operator import Operator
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
class Method:
    name: str
    networks: tuple[str, ...]
    check: Callable[[Problem], None]  # raises InputError with the reason if it does not apply
    preview: Callable[[Survey, Budget, np.random.Generator], dict[str, Any]]  # the main choices
    plan: Callable[[Survey, Budget, np.random.Generator], Plan]
