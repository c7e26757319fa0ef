"""Methods that train one solution, from a collocation problem."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from kacflow.errors import InputError
from kacflow.methods.collocation.null_space import with_response_scales
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.methods.context import SavedPlan, TrainingContext
from kacflow.methods.method import Method, Plan
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget


class PlannedSolution(NamedTuple):
    """The residuals that define one solution, and the networks that are to satisfy them."""

    formulation: CollocationProblem
    plan: SolutionPlan


@dataclass(frozen=True)
class SolutionMethod(Method):
    """A method that fits one solution to its equations, with no data from a solver."""

    plan: Callable[[CollocationProblem, Budget, np.random.Generator], SolutionPlan]
    formulate: Callable[[Problem], CollocationProblem] = CollocationProblem
    estimator: ClassVar[str] = "a-posteriori"

    def make_plan(self, context: TrainingContext) -> Plan[PlannedSolution]:
        """Formulate the problem as the run first did, and plan its networks."""
        if jax.process_count() > 1:
            raise InputError("One solution trains on one machine. Leave out --coordinator.")
        context.announce("finding the problem's scales")
        formulation = self.formulate(context.problem)
        if context.resuming:  # the first runs saved no plan, and had revision 1
            earlier = context.saved_plan
            formulation.revision = earlier.choices["revision"] if earlier else 1
        saved = SavedPlan(None, {"revision": formulation.revision})
        if formulation.revision > 1:
            formulation = with_response_scales(formulation)
        plan = self.plan(formulation, context.budget, context.rng("method"))
        return Plan(plan.trainer, PlannedSolution(formulation, plan), plan.choices, saved)

    def preview_choices(self, context: TrainingContext) -> dict[str, Any]:
        """Plan without the search for a nearly singular problem's scales."""
        formulation = self.formulate(context.problem)
        return self.plan(formulation, context.budget, context.rng("method")).choices
