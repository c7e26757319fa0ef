"""A physics-informed neural network: one solution, from its residuals at scattered points."""

import math
from itertools import count

import numpy as np

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.methods.collocation.posed import check_posed
from kacflow.methods.collocation.stage import Collocating, Layout
from kacflow.methods.collocation.statement import Statement
from kacflow.methods.collocation.windows import Window, choose_windows
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.networks.mlp import Mlp
from kacflow.problem.problem import Problem
from kacflow.problem.traits import is_linear
from kacflow.training.budget import Budget
from kacflow.training.squares import MINIMISERS

_DEFAULT = "levenberg-marquardt"
_WEIGHTS_FOR_A_MINUTE = 700  # a step costs their cube
_ROWS_FOR_A_WEIGHT = 3.0
_WAVY = 7.0  # radians across half the domain


def _check(problem: Problem) -> None:
    if (asked := problem.settings.optimiser) not in (None, *MINIMISERS):
        raise InputError(f"There is no optimiser '{asked}'. {suggest(str(asked), MINIMISERS)}")
    check_posed(problem)


def _network(problem: Problem, windows: list[Window], effort: float) -> Mlp:
    """Waves need a wide first layer, and fronts need depth."""
    settings, fields, first = problem.settings, len(problem.fields), windows[0]
    wanted = _WEIGHTS_FOR_A_MINUTE * (effort / len(windows) / 54) ** (1 / 3) * fields**0.15
    wanted *= (0.4, 1, 1.2, 1.3)[len(problem.domain.coordinates) - 1]
    wavy = bool(first.frequencies.max() > _WAVY)
    depth = settings.depth or (3 if wavy or wanted < 300 else 4 if is_linear(problem) else 5)

    def of_width(width: int) -> Mlp:
        return Mlp((len(first.frequencies), *[width] * depth, fields), wavy)

    return of_width(
        settings.width or next(w for w in count(8) if of_width(w).count >= min(wanted, 4000))
    )


def _plan(statement: Statement, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    problem, windows = statement.problem, choose_windows(statement)
    effort = budget.effort / (
        1 if problem.settings.optimiser in (None, _DEFAULT) or not budget.steps else 10
    )
    phases = windows if statement.determined else windows * 2
    network, latents = _network(problem, phases, effort), statement.language.latents
    name = problem.settings.optimiser or _DEFAULT
    points = problem.settings.points or min(
        math.ceil(_ROWS_FOR_A_WEIGHT * network.count / len(problem.fields) ** 0.7), 20_000
    )
    if (
        name == _DEFAULT
        and 8 * network.count * (points * len(problem.fields) + 2 * network.count)
        > limits.JACOBIAN_BYTES
    ):
        raise InputError(
            f"{network.count} weights on {points} points are past the limit for {name}. Use "
            "fewer, or another optimiser."
        )
    minimiser = MINIMISERS[name]((*network.shapes, *[(1, latents.count)] * bool(latents.count)))
    first = np.array([network.start(window.frequencies, rng) for window in phases])
    choices = {
        "network": "mlp",
        "layers": list(network.sizes),
        "weights": network.count,
        "windows": len(windows),
        "points": points,
        "optimiser": name,
    }
    return SolutionPlan(
        windows,
        network,
        Collocating(Layout(statement, phases, network, minimiser, points, first)),
        choices,
    )


PINN = SolutionMethod(
    name="pinn",
    networks=("mlp",),
    settings=("optimiser", "windows", "depth", "points"),
    step_seconds=0.1,
    check=_check,
    plan=_plan,
)
