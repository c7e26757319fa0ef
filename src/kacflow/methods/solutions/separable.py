"""Training a separable network (Cho et al., 2023), on a fresh tensor grid at each step.

Each factor of the network is evaluated only along its own line of the grid.
"""

import math
from dataclasses import dataclass, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import collocation as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation.activation import mlp_for
from kacflow.methods.collocation.compiler import (
    CompiledResidual,
    ResidualEvaluator,
    compile_residual,
)
from kacflow.methods.collocation.evidence import Hyperparameters, SolutionFit
from kacflow.methods.collocation.least_squares import normalise_rows
from kacflow.methods.collocation.problem import (
    BOUNDARY,
    INITIAL,
    INTERIOR,
    CollocationProblem,
    ResidualTerm,
)
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.methods.collocation.trial.windows import TimeWindow, choose_windows
from kacflow.networks.jets import MultiIndex, MultiIndexSet
from kacflow.networks.separable import SeparableNetwork
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.strong import nullspace_fields
from kacflow.problem.language.symbolic import level_sets_in, names_in, normal, symbol
from kacflow.problem.problem import Problem
from kacflow.training.trainer import GradientTrainer, GradientTrainerState

_UNSUPPORTED_SETTINGS = (
    "optimiser",
    "windows",
    "derivative_weight",
    "regularisation",
    "learning_rate",
    "schedule",
    "batches",
)


def check(problem: Problem) -> None:
    """Raise InputError if the problem or a setting does not suit a separable network."""
    domain, settings = problem.domain, problem.settings
    plain = domain.is_box and not (
        domain.parts or problem.observations or nullspace_fields(problem)
    )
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
    """Scaled residuals on the whole grid or on one side, with a field meaning the bare network."""

    residuals: tuple[CompiledResidual, ...]
    fixed: tuple[tuple[str, float], ...]  # a side's coordinate, and its normal


class SeparableLoss(eqx.Module):
    """The sum of the mean squared residuals, inside the box and on each side that has any."""

    window: TimeWindow = eqx.field(static=True)
    network: SeparableNetwork = eqx.field(static=True)
    grids: tuple[_ResidualGrid, ...] = eqx.field(static=True)
    points_per_axis: int = eqx.field(static=True)

    def loss(self, network: list[Array], key: Array) -> Array:
        """Return the loss on a grid with one random point in each cell of each coordinate."""
        spans, count = self.window.formulation.problem.domain.spans, self.points_per_axis
        jitter = jax.random.uniform(key, (len(spans), count), "f4")
        fractions = (np.arange(count, dtype="f4") + jitter) / count
        lines = {
            name: span.low + span.length * along
            for (name, span), along in zip(spans.items(), fractions, strict=True)
        }
        return jnp.stack([self._grid_loss(grid, lines, network) for grid in self.grids]).sum()

    def _grid_loss(
        self, grid: _ResidualGrid, lines: dict[str, Array], matrices: list[Array]
    ) -> Array:
        lines = lines | {name: jnp.array([x], "f4") for name, x in grid.fixed if name in lines}
        indices = sorted(set().union(*(residual.multi_indices for residual in grid.residuals)))
        derivatives = dict(zip(indices, self.derivatives(matrices, lines, indices), strict=True))
        known = {**dict(grid.fixed), **dict(zip(lines, jnp.ix_(*lines.values()), strict=True))}
        evaluate = ResidualEvaluator(
            grid.residuals, lambda field, index: derivatives[index][field], known, jnp
        )
        return jnp.stack([jnp.mean(evaluate(residual) ** 2) for residual in grid.residuals]).sum()

    def derivatives(
        self, matrices: list[Array], lines: dict[str, Array], indices: list[MultiIndex]
    ) -> list[Array]:
        """Return the network's derivative (fields, *grid) for each multi-index."""
        factors = []
        for axis, (name, line) in enumerate(lines.items()):
            order = max(index[axis] for index in indices)
            evaluate = Evaluator({name: line}, jnp)
            features = [self.window.trial.features[i] for i in self.network.feature_indices[axis]]
            jets = [
                [evaluate(feature.diff(symbol(name), n)) + 0 * line for feature in features]
                for n in range(order + 1)
            ]
            orders = MultiIndexSet.closure([(order,)])
            factors.append(
                self.network.factor_jets(axis, matrices, jnp.array(jets, "f4").mT, orders, jnp)
            )
        letters = "ijkl"[: len(lines)]
        product = ",".join(f"{letter}fr" for letter in letters) + f"->f{letters}"
        return [
            jnp.einsum(product, *(factor[n] for factor, n in zip(factors, index, strict=True)))
            for index in indices
        ]


class _SeparableTrainer(GradientTrainer):
    hyperparameters: Hyperparameters

    def result(self, state: GradientTrainerState) -> SolutionFit:
        """Return the averaged weights in the form that collocation gives them."""
        vector = np.concatenate([np.ravel(matrix) for matrix in state.average], dtype=float)
        return SolutionFit(vector[None], jax.device_get(self.hyperparameters), {})


def _residual_grids(
    window: TimeWindow, term: ResidualTerm, rng: np.random.Generator
) -> list[_ResidualGrid]:
    """Compile a term around the trial function, for the interior or each side that it holds on."""
    formulation, trial = window.formulation, window.trial
    problem = formulation.problem
    points = formulation.sample(term, window.span, defaults.SEPARABLE_SCALING_POINTS, rng)
    unscaled = formulation.rows(term, points, None)
    (rows,) = normalise_rows(formulation.scales, [unscaled], np.zeros(0))
    weight = 1 if term.kind == INTERIOR else math.sqrt(defaults.CONDITION_PENALTY)
    fields = map(problem.field_function, problem.fields)
    built_in = {
        u: lift + factor * u
        for u, lift, factor in zip(fields, trial.lifts, trial.factors, strict=True)
    }
    scales = weight * np.median(rows.scale, axis=1)
    residuals = tuple(
        compile_residual(float(scale) * expression, problem, built_in)
        for expression, scale in zip(term.expressions, scales, strict=True)
    )
    if term.kind != BOUNDARY:
        return [_ResidualGrid(residuals, (("t", window.span.low),) * (term.kind == INITIAL))]
    grids = []
    for axis, span in problem.domain.intervals.items():
        for sign, end in ((-1.0, span.low), (1.0, span.high)):
            if (points[normal(axis).name] == sign).any():
                normals = [(normal(a).name, sign * (a == axis)) for a in problem.domain.axes]
                grids.append(_ResidualGrid(residuals, ((axis, end), *normals)))
    return grids


def _keep_univariate_features(window: TimeWindow) -> TimeWindow:
    """Drop the features of several coordinates, which no factor could take."""
    features = window.trial.features
    kept = [i for i, feature in enumerate(features) if len(names_in(feature)) == 1]
    trial = replace(window.trial, features=tuple(features[i] for i in kept))
    return replace(window, trial=trial, frequencies=window.frequencies[kept])


def _separable_network(window: TimeWindow) -> SeparableNetwork:
    """Return a network with a factor for each coordinate, on that coordinate's features."""
    problem = window.formulation.problem
    settings = problem.settings
    features = tuple(
        tuple(i for i, feature in enumerate(window.trial.features) if name in names_in(feature))
        for name in problem.domain.coordinates
    )
    if not all(features):
        raise InputError(
            "A separable network cannot have an oblique condition built in. Use --network mlp."
        )
    depth = settings.depth or defaults.SEPARABLE_DEPTH
    hidden = [settings.width or defaults.SEPARABLE_WIDTH] * depth
    outputs = defaults.SEPARABLE_RANK * len(problem.fields)
    factors = tuple(mlp_for(settings, (len(inputs), *hidden, outputs), True) for inputs in features)
    return SeparableNetwork(factors, features, len(problem.fields))


def plan(formulation: CollocationProblem, rng: np.random.Generator) -> SolutionPlan:
    """Plan one separable network for the whole of the time, trained by SOAP."""
    problem = formulation.problem
    window = _keep_univariate_features(*choose_windows(formulation, single=True))
    network, dimensions = _separable_network(window), len(problem.domain.coordinates)
    if problem.settings.points:
        points_per_axis = round(problem.settings.points ** (1 / dimensions))
    else:
        points_per_axis = defaults.SEPARABLE_POINTS_PER_AXIS[dimensions]
    grids = [grid for term in window.residual_terms for grid in _residual_grids(window, term, rng)]
    trainer = _SeparableTrainer(
        network.unflatten(window.init_weights(network, rng).astype("f4")),
        SeparableLoss(
            window, network.for_training(defaults.KINK_WIDTH), tuple(grids), points_per_axis
        ),
        defaults.SEPARABLE_LEARNING_RATE,
        Hyperparameters.initial(formulation),
    )
    choices = {
        "network": "separable",
        "weights": network.num_weights,
        "windows": 1,
        "points": points_per_axis**dimensions,
        "optimiser": "soap",
    }
    return SolutionPlan([window], network, trainer, choices)
