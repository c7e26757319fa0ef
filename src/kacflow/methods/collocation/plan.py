"""From a statement and the settings, to a network and the stage that trains it."""

import math
from dataclasses import replace
from itertools import count

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.methods.collocation.posed import check_posed
from kacflow.methods.collocation.solvable import check_solvable
from kacflow.methods.collocation.stage import Collocating, Layout
from kacflow.methods.collocation.windows import Window
from kacflow.methods.method import SolutionPlan
from kacflow.networks.mlp import Mlp, Network
from kacflow.networks.starts import STARTS
from kacflow.problem.problem import Problem
from kacflow.problem.settings import check_choice
from kacflow.problem.symbolic import symbol, written_out
from kacflow.problem.traits import is_linear
from kacflow.training.batches import SCHEMES
from kacflow.training.budget import Budget
from kacflow.training.schedules import SCHEDULES
from kacflow.training.squares import MINIMISERS, FirstOrder, Minimiser

NETWORK_SETTINGS = ("depth", "points", "conditions", "activation", "initialisation")
_OF_GRADIENT_STEPS = ("learning_rate", "schedule", "batches", "batch_size")
SETTINGS = (*NETWORK_SETTINGS, "optimiser", "derivative_weight", *_OF_GRADIENT_STEPS)
_DEFAULT = "levenberg-marquardt"
_WEIGHTS_FOR_A_MINUTE = 700  # a step costs their cube
_ROWS_FOR_A_WEIGHT = 3.0
_WAVY = 7.0  # radians across half the domain


def check(problem: Problem) -> None:
    settings = problem.settings
    check_choice("optimiser", settings.optimiser, MINIMISERS)
    check_choice("conditions", settings.conditions, ("soft", "exact", "augmented-lagrangian"))
    check_choice("activation", settings.activation, ("fixed", "adaptive"))
    check_choice("initialisation", settings.initialisation, STARTS)
    check_choice("schedule", settings.schedule, SCHEDULES)
    check_choice("batches", settings.batches, SCHEMES)
    for key in _OF_GRADIENT_STEPS if settings.optimiser not in ("sgd", "adam", "soap") else ():
        if getattr(settings, key):
            raise InputError(
                f"training.{key} would do nothing. Use the optimiser sgd, adam or soap."
            )
    if settings.batch_size and not settings.batches:
        raise InputError(f"training.batch_size needs training.batches: {', '.join(SCHEMES)}.")
    if settings.batches and (problem.observations or settings.conditions == "augmented-lagrangian"):
        raise InputError(
            "Mini-batches keep their weights fixed, so they cannot take observations or "
            "multipliers."
        )
    check_posed(problem)
    check_solvable(problem)


def dense_network(windows: list[Window], budget: Budget, share: float = 1.0) -> Mlp:
    """With this share of the weights. Waves need a wide first layer, and fronts need depth."""
    first, problem = windows[0], windows[0].statement.problem
    settings, fields = problem.settings, len(problem.fields)
    effort = budget.effort
    wanted = _WEIGHTS_FOR_A_MINUTE * (effort / len(_phases(windows)) / 54) ** (1 / 3) * fields**0.15
    wanted *= share * (0.4, 1, 1.2, 1.3)[len(problem.domain.coordinates) - 1]
    wavy = bool(first.frequencies.max() > _WAVY)
    depth = settings.depth or (3 if wavy or wanted < 300 else 4 if is_linear(problem) else 5)

    def of_width(width: int) -> Mlp:
        return Mlp(
            (len(first.frequencies), *[width] * depth, fields),
            wavy,
            settings.activation == "adaptive",
        )

    return of_width(
        settings.width or next(w for w in count(8) if of_width(w).count >= min(wanted, 4000))
    )


def _phases(windows: list[Window]) -> list[Window]:
    return windows if windows[0].statement.determined else windows * 2


def plan(windows: list[Window], network: Network, rng: np.random.Generator) -> SolutionPlan:
    problem = windows[0].statement.problem
    name = windows[0].statement.problem.settings.optimiser or _DEFAULT
    phases = (
        list(map(_with_slopes, _phases(windows)))
        if problem.settings.derivative_weight
        else _phases(windows)
    )
    statement, rows = phases[0].statement, len(phases[0].demands[0].terms)
    points = problem.settings.points or min(
        math.ceil(_ROWS_FOR_A_WEIGHT * network.count / rows**0.7), 20_000
    )
    if name in (_DEFAULT, "bfgs"):
        check_size(network.count, points * rows)
    latents = statement.language.latents.count
    minimiser = _minimiser(problem, name, (*network.shapes, *[(1, latents)] * bool(latents)))
    first = np.array([window.first_weights(network, rng) for window in phases])
    choices = {"network": problem.settings.network or "mlp", "weights": network.count}
    choices |= {"windows": len(windows), "points": points, "optimiser": name}
    stage = Collocating(Layout(statement, phases, network, minimiser, points, first))
    return SolutionPlan(windows, network, stage, choices)


def check_size(weights: int, rows: int) -> None:
    if 8 * weights * (rows + 2 * weights) > limits.JACOBIAN_BYTES:
        raise InputError(
            f"{weights} weights on {rows} residuals are past the limit for a second-order "
            "optimiser. Use fewer."
        )


def _minimiser(problem: Problem, name: str, shapes: tuple[tuple[int, int], ...]) -> Minimiser:
    settings, minimiser = problem.settings, MINIMISERS[name](shapes)
    if not isinstance(minimiser, FirstOrder):
        return minimiser
    rate = settings.learning_rate or minimiser.learning_rate
    return replace(minimiser, learning_rate=rate, schedule=SCHEDULES[settings.schedule or "linear"])


def _with_slopes(window: Window) -> Window:
    """A Sobolev residual: its first derivatives are to vanish too."""
    (inside, *others), problem = window.demands, window.statement.problem
    slopes = [
        written_out(term).diff(symbol(name))
        for term in inside.terms
        for name in problem.domain.coordinates
    ]
    weights = (1.0,) * len(inside.terms) + (problem.settings.derivative_weight or 0.0,) * len(
        slopes
    )
    inside = replace(inside, terms=(*inside.terms, *slopes), weights=weights)
    return replace(window, statement=window.statement.carrying(slopes), demands=[inside, *others])
