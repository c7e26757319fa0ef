"""From a statement and the settings, to a network and the stage that trains it."""

import math
from dataclasses import replace
from itertools import count

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.methods.collocation.solvable import check_solvable
from kacflow.methods.collocation.trainer import CollocationSetup, CollocationTrainer
from kacflow.methods.collocation.trial.windows import TimeWindow
from kacflow.methods.collocation.well_posed import check_well_posed
from kacflow.methods.method import SolutionPlan
from kacflow.networks.initialisers import INITIALISERS
from kacflow.networks.mlp import JetNetwork, Mlp
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.language.symbolic import expand_derivatives, symbol
from kacflow.problem.problem import Problem
from kacflow.problem.settings import check_choice
from kacflow.training.batches import BATCH_SCHEMES
from kacflow.training.budget import Budget
from kacflow.training.least_squares import MINIMISERS, Minimiser, OptaxMinimiser
from kacflow.training.schedules import SCHEDULES

NETWORK_SETTINGS = ("depth", "points", "conditions", "activation", "initialisation")
_FIRST_ORDER_SETTINGS = ("learning_rate", "schedule", "batches", "batch_size")
SETTINGS = (*NETWORK_SETTINGS, "optimiser", "derivative_weight", *_FIRST_ORDER_SETTINGS)
_DEFAULT_OPTIMISER = "levenberg-marquardt"
_WEIGHTS_AT_ONE_MINUTE = 700  # a step costs their cube
_ROWS_PER_WEIGHT = 3.0
_OSCILLATORY_FREQUENCY = 7.0  # radians across half the domain


def check(problem: Problem) -> None:
    settings = problem.settings
    check_choice("optimiser", settings.optimiser, MINIMISERS)
    check_choice("conditions", settings.conditions, ("soft", "exact", "augmented-lagrangian"))
    check_choice("activation", settings.activation, ("fixed", "adaptive"))
    check_choice("initialisation", settings.initialisation, INITIALISERS)
    check_choice("schedule", settings.schedule, SCHEDULES)
    check_choice("batches", settings.batches, BATCH_SCHEMES)
    for key in _FIRST_ORDER_SETTINGS if settings.optimiser not in ("sgd", "adam", "soap") else ():
        if getattr(settings, key):
            raise InputError(
                f"training.{key} would do nothing. Use the optimiser sgd, adam or soap."
            )
    if settings.batch_size and not settings.batches:
        raise InputError(f"training.batch_size needs training.batches: {', '.join(BATCH_SCHEMES)}.")
    if settings.batches and (problem.observations or settings.conditions == "augmented-lagrangian"):
        raise InputError(
            "Mini-batches keep their weights fixed, so they cannot take observations or "
            "multipliers."
        )
    check_well_posed(problem)
    check_solvable(problem)


def dense_network(windows: list[TimeWindow], budget: Budget, share: float = 1.0) -> Mlp:
    """With this share of the weights. Waves need a wide first layer, and fronts need depth."""
    first, problem = windows[0], windows[0].formulation.problem
    settings, fields = problem.settings, len(problem.fields)
    effort = budget.work_budget
    wanted = (
        _WEIGHTS_AT_ONE_MINUTE * (effort / len(_phases(windows)) / 54) ** (1 / 3) * fields**0.15
    )
    wanted *= share * (0.4, 1, 1.2, 1.3)[len(problem.domain.coordinates) - 1]
    wavy = bool(first.frequencies.max() > _OSCILLATORY_FREQUENCY)
    depth = settings.depth or (3 if wavy or wanted < 300 else 4 if is_linear(problem) else 5)

    def of_width(width: int) -> Mlp:
        return Mlp(
            (len(first.frequencies), *[width] * depth, fields),
            wavy,
            settings.activation == "adaptive",
        )

    return of_width(
        settings.width or next(w for w in count(8) if of_width(w).num_weights >= min(wanted, 4000))
    )


def _phases(windows: list[TimeWindow]) -> list[TimeWindow]:
    return windows if windows[0].formulation.determined else windows * 2


def plan(windows: list[TimeWindow], network: JetNetwork, rng: np.random.Generator) -> SolutionPlan:
    problem = windows[0].formulation.problem
    name = windows[0].formulation.problem.settings.optimiser or _DEFAULT_OPTIMISER
    phases = (
        list(map(_with_sobolev_terms, _phases(windows)))
        if problem.settings.derivative_weight
        else _phases(windows)
    )
    statement, rows = phases[0].formulation, len(phases[0].residual_terms[0].expressions)
    points = problem.settings.points or min(
        math.ceil(_ROWS_PER_WEIGHT * network.num_weights / rows**0.7), 20_000
    )
    if name in (_DEFAULT_OPTIMISER, "bfgs"):
        check_jacobian_size(network.num_weights, points * rows)
    latents = statement.context.latents.size
    minimiser = _minimiser(problem, name, (*network.shapes, *[(1, latents)] * bool(latents)))
    first = np.array([window.init_weights(network, rng) for window in phases])
    choices = {"network": problem.settings.network or "mlp", "weights": network.num_weights}
    choices |= {"windows": len(windows), "points": points, "optimiser": name}
    stage = CollocationTrainer(
        CollocationSetup(statement, phases, network, minimiser, points, first)
    )
    return SolutionPlan(windows, network, stage, choices)


def check_jacobian_size(weights: int, rows: int) -> None:
    if 8 * weights * (rows + 2 * weights) > limits.JACOBIAN_BYTES:
        raise InputError(
            f"{weights} weights on {rows} residuals are past the limit for a second-order "
            "optimiser. Use fewer."
        )


def _minimiser(problem: Problem, name: str, shapes: tuple[tuple[int, int], ...]) -> Minimiser:
    settings, minimiser = problem.settings, MINIMISERS[name](shapes)
    if not isinstance(minimiser, OptaxMinimiser):
        return minimiser
    rate = settings.learning_rate or minimiser.learning_rate
    return replace(minimiser, learning_rate=rate, schedule=SCHEDULES[settings.schedule or "linear"])


def _with_sobolev_terms(window: TimeWindow) -> TimeWindow:
    """A Sobolev residual: its first derivatives are to vanish too."""
    (inside, *others), problem = window.residual_terms, window.formulation.problem
    slopes = [
        expand_derivatives(term).diff(symbol(name))
        for term in inside.expressions
        for name in problem.domain.coordinates
    ]
    weights = (1.0,) * len(inside.expressions) + (problem.settings.derivative_weight or 0.0,) * len(
        slopes
    )
    inside = replace(inside, expressions=(*inside.expressions, *slopes), weights=weights)
    return replace(
        window,
        formulation=window.formulation.with_jets_for(slopes),
        residual_terms=[inside, *others],
    )
