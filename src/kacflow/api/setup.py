"""What `check` and `train` both settle before any training."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.errors import InputError, suggest
from kacflow.methods import METHODS
from kacflow.methods.method import Method
from kacflow.problem.problem import Problem
from kacflow.solvers.survey import Survey, survey
from kacflow.training.budget import DEFAULT_SECONDS, Budget


@dataclass(frozen=True, eq=False)
class Setup:
    problem: Problem
    method: Method
    budget: Budget

    @classmethod
    def of(cls, problem: Problem, started: float) -> "Setup":
        settings = problem.settings
        name = settings.method or next(iter(METHODS))
        if name not in METHODS:
            raise InputError(f"There is no method '{name}'. {suggest(name, METHODS)}")
        method = METHODS[name]
        if settings.network not in (None, *method.networks):
            advice = suggest(str(settings.network), method.networks)
            raise InputError(f"The method {name} has no network '{settings.network}'. {advice}")
        method.check(problem)
        return cls(
            problem, method, Budget(started, settings.seconds or DEFAULT_SECONDS, settings.steps)
        )

    def random(self, purpose: str) -> np.random.Generator:
        """A stream of its own for each purpose, so that calibration never sees a training draw."""
        return np.random.default_rng([self.problem.settings.seed, *purpose.encode()])

    @cached_property
    def survey(self) -> Survey:
        return survey(self.problem, self.budget.effort, self.random("survey"))
