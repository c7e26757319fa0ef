"""A physics-informed neural network: one solution, from its residuals at scattered points."""

import numpy as np

from kacflow.errors import InputError
from kacflow.methods import on_grids
from kacflow.methods.collocation import plan as collocation
from kacflow.methods.collocation.divergence import solenoidal, velocity_of
from kacflow.methods.collocation.statement import Statement
from kacflow.methods.collocation.windows import choose_windows
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.problem.problem import Problem
from kacflow.training.budget import Budget


def _check(problem: Problem) -> None:
    collocation.check(problem)
    if problem.settings.network == "separable":
        on_grids.check(problem)
    elif problem.settings.network == "divergence-free":
        velocity_of(problem)
        if problem.settings.conditions == "exact":
            raise InputError("A velocity cannot have both its divergence and its walls built in.")


def _plan(statement: Statement, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    asked = statement.problem.settings.network
    if asked == "separable":
        return on_grids.plan(statement, rng)
    windows = choose_windows(statement, soft=asked == "divergence-free")
    dense = collocation.dense_network(windows, budget)
    return collocation.plan(
        windows, solenoidal(dense, statement.sizes) if asked == "divergence-free" else dense, rng
    )


PINN = SolutionMethod(
    name="pinn",
    networks=("mlp", "divergence-free", "separable"),
    settings=(*collocation.SETTINGS, "windows"),
    step_seconds=0.1,
    check=_check,
    plan=_plan,
)
