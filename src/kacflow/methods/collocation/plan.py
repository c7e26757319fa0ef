"""From a formulation and the settings, to a network and its trainer."""

import math
from dataclasses import replace
from itertools import count

import numpy as np

from kacflow import limits
from kacflow.defaults import collocation as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation.activation import check_activation, mlp_for
from kacflow.methods.collocation.extra_terms import check_regulariser, with_extra_terms
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.methods.collocation.solvable import check_solvable
from kacflow.methods.collocation.trainer import CollocationSetup, CollocationTrainer
from kacflow.methods.collocation.trial.flux_conditions import check_corners
from kacflow.methods.collocation.trial.hard_constraints import EXACT_CONDITIONS
from kacflow.methods.collocation.trial.windows import TimeWindow
from kacflow.methods.collocation.well_posed import check_well_posed
from kacflow.networks.initialisers import INITIALISERS
from kacflow.networks.mlp import JetNetwork, Mlp
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.problem import Problem
from kacflow.problem.settings import check_choice
from kacflow.training.batches import BATCH_SCHEMES
from kacflow.training.budget import Budget
from kacflow.training.least_squares import MINIMISERS, Minimiser, OptaxMinimiser
from kacflow.training.schedules import SCHEDULES

NETWORK_SETTINGS = ("depth", "points", "conditions", "activation", "initialisation")
_FIRST_ORDER_SETTINGS = ("learning_rate", "schedule", "batches", "batch_size")
_LOSS_SETTINGS = ("derivative_weight", "regularisation", "regulariser")
SETTINGS = (*NETWORK_SETTINGS, "optimiser", *_LOSS_SETTINGS, *_FIRST_ORDER_SETTINGS)
_DEFAULT_OPTIMISER = "levenberg-marquardt"


def check(problem: Problem, weak: bool = False) -> None:
    """Raise InputError if the settings conflict, or the problem has no one stable solution.

    `weak` says that the method trains on the weak form.
    """
    settings = problem.settings
    check_choice("optimiser", settings.optimiser, MINIMISERS)
    check_choice(
        "conditions", settings.conditions, ("soft", *EXACT_CONDITIONS, "augmented-lagrangian")
    )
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
    check_regulariser(problem)
    check_activation(problem, weak)
    check_well_posed(problem)
    check_solvable(problem)


def dense_network(windows: list[TimeWindow], budget: Budget, fraction: float = 1.0) -> Mlp:
    """Size a network for each window, with this fraction of the weights that the budget affords.

    Waves need a wide first layer of sines, and fronts need depth.
    """
    first, problem = windows[0], windows[0].formulation.problem
    settings, fields = problem.settings, len(problem.fields)
    work = budget.work_budget / len(_phases(windows)) / defaults.REFERENCE_WORK_BUDGET
    # A Levenberg-Marquardt step costs the cube of the number of weights.
    target = defaults.REFERENCE_WEIGHTS * work ** (1 / 3) * fields**defaults.WEIGHTS_FIELD_EXPONENT
    target *= fraction * defaults.WEIGHTS_BY_DIMENSION[len(problem.domain.coordinates)]
    oscillatory = bool(first.frequencies.max() > defaults.OSCILLATORY_FREQUENCY)
    if settings.depth:
        depth = settings.depth
    elif oscillatory or target < defaults.SMALL_NETWORK_WEIGHTS:
        depth = defaults.SHALLOW_DEPTH
    else:
        depth = defaults.LINEAR_DEPTH if is_linear(problem) else defaults.NONLINEAR_DEPTH

    def of_width(width: int) -> Mlp:
        sizes = (len(first.frequencies), *[width] * depth, fields)
        return mlp_for(settings, sizes, oscillatory)

    if settings.width:
        return of_width(settings.width)
    networks = map(of_width, count(defaults.MIN_WIDTH))
    return next(n for n in networks if n.num_weights >= min(target, defaults.MAX_WEIGHTS))


def _phases(windows: list[TimeWindow]) -> list[TimeWindow]:
    """List the windows in training order. An underdetermined problem is fitted twice."""
    return windows if windows[0].formulation.determined else windows * 2


def plan(windows: list[TimeWindow], network: JetNetwork, rng: np.random.Generator) -> SolutionPlan:
    """Choose the points and the optimiser, and initialise the network for each window."""
    problem = windows[0].formulation.problem
    settings, phases = problem.settings, with_extra_terms(_phases(windows))
    optimiser = settings.optimiser or _DEFAULT_OPTIMISER
    if settings.conditions == "exact" and phases[0].formulation.revision > 2:
        check_corners(phases[0].formulation)
    formulation, rows = phases[0].formulation, len(phases[0].residual_terms[0].expressions)
    affordable = defaults.POINTS_PER_WEIGHT * network.num_weights
    affordable /= rows**defaults.POINTS_EQUATION_EXPONENT
    points = settings.points or min(math.ceil(affordable), defaults.MAX_POINTS)
    if optimiser in (_DEFAULT_OPTIMISER, "bfgs"):
        check_jacobian_size(network.num_weights, points * rows)
    latents = formulation.context.latents.size
    minimiser = _minimiser(problem, optimiser, (*network.shapes, *[(1, latents)] * bool(latents)))
    weights = np.array([window.init_weights(network, rng) for window in phases])
    setup = CollocationSetup(formulation, phases, network, minimiser, points, weights)
    choices = {
        "network": settings.network or "mlp",
        "weights": network.num_weights,
        "windows": len(windows),
        "points": points,
        "optimiser": optimiser,
    }
    return SolutionPlan(windows, network, CollocationTrainer(setup), choices)


def check_jacobian_size(weights: int, rows: int) -> None:
    """Raise InputError if the Jacobian and two Gram matrices would pass the limit on memory."""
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
