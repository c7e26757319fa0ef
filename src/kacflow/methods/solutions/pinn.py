"""A physics-informed neural network: one solution, from its residuals at scattered points."""

import numpy as np

from kacflow.errors import InputError
from kacflow.methods.collocation import plan as collocation
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.methods.collocation.trial.divergence_free import solenoidal_network, velocity_fields
from kacflow.methods.collocation.trial.hard_constraints import EXACT_CONDITIONS
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.methods.solutions import separable
from kacflow.methods.solutions.method import SolutionMethod
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget


def _check(problem: Problem) -> None:
    collocation.check(problem)
    if problem.settings.network == "separable":
        separable.check(problem)
    elif problem.settings.network == "divergence-free":
        velocity_fields(problem)
        if problem.settings.conditions in EXACT_CONDITIONS:
            raise InputError(
                "A velocity cannot have both its divergence and its boundary values built in."
            )


def _plan(
    formulation: CollocationProblem, budget: Budget, rng: np.random.Generator
) -> SolutionPlan:
    name = formulation.problem.settings.network
    if name == "separable":
        return separable.plan(formulation, rng)
    divergence_free = name == "divergence-free"
    is_fit = bool(formulation.problem.unknowns)  # which tie all times together
    windows = choose_windows(formulation, single=is_fit, soft=divergence_free)
    dense = collocation.dense_network(windows, budget)
    network = solenoidal_network(dense, formulation.scales) if divergence_free else dense
    return collocation.plan(windows, network, rng)


PINN = SolutionMethod(
    name="pinn",
    networks=("mlp", "divergence-free", "separable"),
    settings=(*collocation.SETTINGS, "windows"),
    step_seconds=0.1,
    check=_check,
    plan=_plan,
)
