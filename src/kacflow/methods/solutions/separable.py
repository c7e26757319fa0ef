"""Training a separable network: each step draws a line of points along each coordinate."""

import math
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation.evidence import Hyperparameters, SolutionFit
from kacflow.methods.collocation.least_squares import normalise_rows
from kacflow.methods.collocation.problem import (
    BOUNDARY,
    INITIAL,
    INTERIOR,
    CollocationProblem,
    ResidualTerm,
)
from kacflow.methods.collocation.trial.windows import TimeWindow, choose_windows
from kacflow.methods.method import SolutionPlan
from kacflow.models.solution import TrialFunction
from kacflow.networks.jets import MultiIndex, MultiIndexSet
from kacflow.networks.mlp import Mlp
from kacflow.networks.separable import SeparableNetwork
from kacflow.problem.forms.strong import nullspace_fields
from kacflow.problem.language.symbolic import (
    base_operand,
    expand_derivatives,
    level_sets_in,
    names_in,
    normal,
    quantities,
    symbol,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.evaluate import Evaluator, key_of
from kacflow.training.trainer import GradientTrainer, GradientTrainerState

_POINTS_PER_AXIS = {2: 96, 3: 32, 4: 14}  # by the number of coordinates
_WIDTH, _RANK = 32, 16
_CONDITION_WEIGHT = 25.0
_LEARNING_RATE = 3e-3
_UNSUPPORTED_SETTINGS = (
    "optimiser",
    "windows",
    "derivative_weight",
    "learning_rate",
    "schedule",
    "batches",
)


def check(problem: Problem) -> None:
    domain, settings = problem.domain, problem.settings
    plain = not (domain.region or domain.parts or problem.observations or nullspace_fields(problem))
    if not plain or len(domain.coordinates) < 2 or any(map(level_sets_in, problem.terms)):
        raise InputError(
            "A separable network needs a box in two or more coordinates, with no jump, "
            "observation or free constant. Use --network mlp."
        )
    if settings.conditions == "augmented-lagrangian":
        raise InputError("An augmented Lagrangian needs fixed points. Use --network mlp.")
    for key in _UNSUPPORTED_SETTINGS:
        if getattr(settings, key):
            raise InputError(f"training.{key} would do nothing for a separable network.")


@dataclass(frozen=True)
class _ResidualGrid:
    """Scaled terms, in which a field stands for the network alone. A side fixes one coordinate."""

    terms: tuple[Expr, ...]
    fixed: tuple[tuple[str, float], ...]


class SeparableLoss(eqx.Module):
    window: TimeWindow = eqx.field(static=True)
    network: SeparableNetwork = eqx.field(static=True)
    grids: tuple[_ResidualGrid, ...] = eqx.field(static=True)
    points_per_axis: int = eqx.field(static=True)

    def loss(self, network: list[Array], key: Array) -> Array:
        spans = self.window.formulation.problem.domain.spans
        shares = (
            np.arange(self.points_per_axis, dtype="f4")
            + jax.random.uniform(key, (len(spans), self.points_per_axis), "f4")
        ) / self.points_per_axis
        lines = {
            name: span.low + span.length * own
            for (name, span), own in zip(spans.items(), shares, strict=True)
        }
        return jnp.stack([self._grid_loss(grid, lines, network) for grid in self.grids]).sum()

    def _grid_loss(
        self, grid: _ResidualGrid, lines: dict[str, Array], matrices: list[Array]
    ) -> Array:
        problem = self.window.formulation.problem
        lines = lines | {
            name: jnp.array([value], "f4") for name, value in grid.fixed if name in lines
        }
        values: dict[Any, Any] = dict(grid.fixed) | dict(
            zip(lines, jnp.ix_(*lines.values()), strict=True)
        )
        wanted = {
            quantity: tuple(
                quantity.variables.count(symbol(n)) if quantity.is_Derivative else 0 for n in lines
            )
            for term in grid.terms
            for quantity in sorted(quantities(term), key=str)
        }
        derivatives = self.derivatives(matrices, lines, list(wanted.values()))
        for quantity, own in zip(wanted, derivatives, strict=True):
            values[key_of(quantity)] = own[problem.fields.index(base_operand(quantity).name)]
        evaluate = Evaluator(values, jnp)
        return jnp.stack([jnp.mean(evaluate(term) ** 2) for term in grid.terms]).sum()

    def derivatives(
        self, matrices: list[Array], lines: dict[str, Array], wanted: list[MultiIndex]
    ) -> list[Array]:
        """(fields, *grid) for each index."""
        factors = []
        for axis, ((name, line), own) in enumerate(
            zip(lines.items(), self.network.feature_indices, strict=True)
        ):
            most = max(index[axis] for index in wanted)
            evaluate = Evaluator({name: line}, jnp)
            features = [self.window.trial.features[i] for i in own]
            jets = [
                [evaluate(f.diff(symbol(name), n)) + 0 * line for f in features]
                for n in range(most + 1)
            ]
            factors.append(
                self.network.factor_jets(
                    axis, matrices, jnp.array(jets, "f4").mT, MultiIndexSet.closure([(most,)]), jnp
                )
            )
        letters = "ijkl"[: len(lines)]
        product = ",".join(f"{letter}fr" for letter in letters) + f"->f{letters}"
        return [
            jnp.einsum(product, *(own[n] for own, n in zip(factors, index, strict=True)))
            for index in wanted
        ]


class _SeparableTrainer(GradientTrainer):
    evidence: Hyperparameters

    def result(self, state: GradientTrainerState) -> SolutionFit:
        vector = np.concatenate([np.ravel(matrix) for matrix in state.average], dtype=float)
        return SolutionFit(vector[None], jax.device_get(self.evidence), {})


def _residual_grids(
    window: TimeWindow, demand: ResidualTerm, rng: np.random.Generator
) -> list[_ResidualGrid]:
    statement, trial = window.formulation, window.trial
    problem = statement.problem
    places = statement.sample(demand, window.span, 500, rng)
    (rows,) = normalise_rows(statement.scales, [statement.rows(demand, places, None)], np.zeros(0))
    weight = 1 if demand.kind == INTERIOR else math.sqrt(_CONDITION_WEIGHT)
    fields = map(problem.field_function, problem.fields)
    built_in = {
        u: lift + factor * u
        for u, lift, factor in zip(fields, trial.lifts, trial.factors, strict=True)
    }
    scales = weight * np.median(rows.scale, axis=1)
    terms = tuple(
        float(scale) * expand_derivatives(term, built_in)
        for term, scale in zip(demand.expressions, scales, strict=True)
    )
    if demand.kind != BOUNDARY:
        return [_ResidualGrid(terms, (("t", window.span.low),) * (demand.kind == INITIAL))]
    return [
        _ResidualGrid(
            terms,
            ((axis, end), *((normal(a).name, sign * (a == axis)) for a in problem.domain.axes)),
        )
        for axis, span in problem.domain.intervals.items()
        for sign, end in ((-1.0, span.low), (1.0, span.high))
        if (places[normal(axis).name] == sign).any()
    ]


def _keep_univariate_features(window: TimeWindow) -> TimeWindow:
    kept = [i for i, feature in enumerate(window.trial.features) if len(names_in(feature)) == 1]
    trial: TrialFunction = replace(
        window.trial, features=tuple(window.trial.features[i] for i in kept)
    )
    return replace(window, trial=trial, frequencies=window.frequencies[kept])


def plan(statement: CollocationProblem, rng: np.random.Generator) -> SolutionPlan:
    problem, settings = statement.problem, statement.problem.settings
    window = _keep_univariate_features(*choose_windows(statement, single=True))
    names = problem.domain.coordinates
    features = tuple(
        tuple(i for i, feature in enumerate(window.trial.features) if name in names_in(feature))
        for name in names
    )
    hidden = [settings.width or _WIDTH] * (settings.depth or 2)
    outputs = _RANK * len(problem.fields)
    factors = tuple(
        Mlp((len(own), *hidden, outputs), True, settings.activation == "adaptive")
        for own in features
    )
    network = SeparableNetwork(factors, features, len(problem.fields))
    along = (
        round(settings.points ** (1 / len(names)))
        if settings.points
        else _POINTS_PER_AXIS[len(names)]
    )
    grids = tuple(
        grid for demand in window.residual_terms for grid in _residual_grids(window, demand, rng)
    )
    first = network.unflatten(window.init_weights(network, rng).astype("f4"))
    stage = _SeparableTrainer(
        first,
        SeparableLoss(window, network, grids, along),
        _LEARNING_RATE,
        Hyperparameters.initial(statement),
    )
    choices = {"network": "separable", "weights": network.num_weights, "windows": 1}
    return SolutionPlan(
        [window], network, stage, choices | {"points": along ** len(names), "optimiser": "soap"}
    )
