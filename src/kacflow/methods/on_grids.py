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
from kacflow.methods.collocation.evidence import Evidence, Fitted
from kacflow.methods.collocation.squares import normalised
from kacflow.methods.collocation.statement import INSIDE, START, WALL, Demand, Statement
from kacflow.methods.collocation.windows import Window, choose_windows
from kacflow.methods.method import SolutionPlan
from kacflow.model.patchwork import Trial
from kacflow.networks.jets import Index, Orders
from kacflow.networks.mlp import Mlp
from kacflow.networks.separable import Separable
from kacflow.problem.problem import Problem
from kacflow.problem.strong import floating_fields
from kacflow.problem.symbolic import (
    levels_in,
    names_in,
    normal,
    quantities,
    symbol,
    underlying,
    written_out,
)
from kacflow.space.evaluate import Evaluator, key_of
from kacflow.training.stage import Descending, Descent

_POINTS_ALONG = {2: 96, 3: 32, 4: 14}  # by the number of coordinates
_WIDTH, _RANK = 32, 16
_CONDITION_WEIGHT = 25.0
_LEARNING_RATE = 3e-3
_IGNORED = ("optimiser", "windows", "derivative_weight", "learning_rate", "schedule", "batches")


def check(problem: Problem) -> None:
    domain, settings = problem.domain, problem.settings
    plain = not (domain.region or domain.parts or problem.observations or floating_fields(problem))
    if not plain or len(domain.coordinates) < 2 or any(map(levels_in, problem.terms)):
        raise InputError(
            "A separable network needs a box in two or more coordinates, with no jump, "
            "observation or free constant. Use --network mlp."
        )
    if settings.conditions == "augmented-lagrangian":
        raise InputError("An augmented Lagrangian needs fixed points. Use --network mlp.")
    for key in _IGNORED:
        if getattr(settings, key):
            raise InputError(f"training.{key} would do nothing for a separable network.")


@dataclass(frozen=True)
class _Grid:
    """Scaled terms, in which a field stands for the network alone. A side fixes one coordinate."""

    terms: tuple[Expr, ...]
    fixed: tuple[tuple[str, float], ...]


class GridResiduals(eqx.Module):
    window: Window = eqx.field(static=True)
    network: Separable = eqx.field(static=True)
    grids: tuple[_Grid, ...] = eqx.field(static=True)
    along: int = eqx.field(static=True)

    def loss(self, network: list[Array], key: Array) -> Array:
        spans = self.window.statement.problem.domain.spans
        shares = (
            np.arange(self.along, dtype="f4")
            + jax.random.uniform(key, (len(spans), self.along), "f4")
        ) / self.along
        lines = {
            name: span.low + span.length * own
            for (name, span), own in zip(spans.items(), shares, strict=True)
        }
        return jnp.stack([self._on(grid, lines, network) for grid in self.grids]).sum()

    def _on(self, grid: _Grid, lines: dict[str, Array], matrices: list[Array]) -> Array:
        problem = self.window.statement.problem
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
            values[key_of(quantity)] = own[problem.fields.index(underlying(quantity).name)]
        evaluate = Evaluator(values, jnp)
        return jnp.stack([jnp.mean(evaluate(term) ** 2) for term in grid.terms]).sum()

    def derivatives(
        self, matrices: list[Array], lines: dict[str, Array], wanted: list[Index]
    ) -> list[Array]:
        """(fields, *grid) for each index."""
        factors = []
        for axis, ((name, line), own) in enumerate(
            zip(lines.items(), self.network.features, strict=True)
        ):
            most = max(index[axis] for index in wanted)
            evaluate = Evaluator({name: line}, jnp)
            features = [self.window.trial.features[i] for i in own]
            jets = [
                [evaluate(f.diff(symbol(name), n)) + 0 * line for f in features]
                for n in range(most + 1)
            ]
            factors.append(
                self.network.along(
                    axis, matrices, jnp.array(jets, "f4").mT, Orders.including([(most,)]), jnp
                )
            )
        letters = "ijkl"[: len(lines)]
        product = ",".join(f"{letter}fr" for letter in letters) + f"->f{letters}"
        return [
            jnp.einsum(product, *(own[n] for own, n in zip(factors, index, strict=True)))
            for index in wanted
        ]


class _OnGrids(Descent):
    evidence: Evidence

    def result(self, state: Descending) -> Fitted:
        vector = np.concatenate([np.ravel(matrix) for matrix in state.average], dtype=float)
        return Fitted(vector[None], jax.device_get(self.evidence), {})


def _grids(window: Window, demand: Demand, rng: np.random.Generator) -> list[_Grid]:
    statement, trial = window.statement, window.trial
    problem = statement.problem
    places = statement.draw(demand, window.span, 500, rng)
    (rows,) = normalised(statement.sizes, [statement.rows(demand, places, None)], np.zeros(0))
    weight = 1 if demand.kind == INSIDE else math.sqrt(_CONDITION_WEIGHT)
    fields = map(problem.unknown, problem.fields)
    built_in = {
        u: lift + factor * u
        for u, lift, factor in zip(fields, trial.lifts, trial.factors, strict=True)
    }
    scales = weight * np.median(rows.scale, axis=1)
    terms = tuple(
        float(scale) * written_out(term, built_in)
        for term, scale in zip(demand.terms, scales, strict=True)
    )
    if demand.kind != WALL:
        return [_Grid(terms, (("t", window.span.low),) * (demand.kind == START))]
    return [
        _Grid(
            terms,
            ((axis, end), *((normal(a).name, sign * (a == axis)) for a in problem.domain.axes)),
        )
        for axis, span in problem.domain.space.items()
        for sign, end in ((-1.0, span.low), (1.0, span.high))
        if (places[normal(axis).name] == sign).any()
    ]


def _of_one_coordinate(window: Window) -> Window:
    kept = [i for i, feature in enumerate(window.trial.features) if len(names_in(feature)) == 1]
    trial: Trial = replace(window.trial, features=tuple(window.trial.features[i] for i in kept))
    return replace(window, trial=trial, frequencies=window.frequencies[kept])


def plan(statement: Statement, rng: np.random.Generator) -> SolutionPlan:
    problem, settings = statement.problem, statement.problem.settings
    window = _of_one_coordinate(*choose_windows(statement, single=True))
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
    network = Separable(factors, features, len(problem.fields))
    along = (
        round(settings.points ** (1 / len(names))) if settings.points else _POINTS_ALONG[len(names)]
    )
    grids = tuple(grid for demand in window.demands for grid in _grids(window, demand, rng))
    first = network.matrices(window.first_weights(network, rng).astype("f4"))
    stage = _OnGrids(
        first,
        GridResiduals(window, network, grids, along),
        _LEARNING_RATE,
        Evidence.first(statement),
    )
    choices = {"network": "separable", "weights": network.count, "windows": 1}
    return SolutionPlan(
        [window], network, stage, choices | {"points": along ** len(names), "optimiser": "soap"}
    )
