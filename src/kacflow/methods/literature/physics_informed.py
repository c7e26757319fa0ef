"""A DeepONet fitted to the equations' residuals and conditions, and to any solutions given."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import sympy
from jax import Array
from sympy import Expr

from kacflow.devices import shard_batch
from kacflow.errors import InputError
from kacflow.methods.method import OperatorMethod, OperatorPlan, OperatorTask
from kacflow.methods.operators.backbones import build_deeponet
from kacflow.methods.operators.fit_snapshots import DeepONetLoss, SnapshotData
from kacflow.methods.operators.regression import check_operator
from kacflow.methods.operators.supervised import supervised_planner
from kacflow.methods.operators.training_set import InputPool
from kacflow.models.deeponet import DeepOnetBackbone
from kacflow.models.operator import Operator
from kacflow.models.scales import Scales
from kacflow.networks.layers import Weights
from kacflow.problem.forms.strong import check_pointwise, residual
from kacflow.problem.language.symbolic import (
    base_operand,
    jumps_along,
    partial_derivative,
    quantities,
    symbol,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import condition_masks
from kacflow.spaces.evaluate import Evaluator, key_of
from kacflow.spaces.sampling import with_normals
from kacflow.training.trainer import GradientTrainer

_BATCH_SIZE, _POINTS = 32, 192
_CONDITION_WEIGHT = 10.0


class _ResidualGroup(eqx.Module):
    """Residuals, and the model's points at which they are to vanish."""

    terms: tuple[Expr, ...] = eqx.field(static=True)
    weight: float = eqx.field(static=True)
    indices: Weights
    coordinates: dict[str, Weights]  # physical coordinates, and normals


class _PhysicsInformedLoss(eqx.Module):
    backbone: DeepOnetBackbone
    pool: InputPool
    input_derivatives: dict[str, Weights]  # the random functions' derivatives, by how they print
    groups: tuple[_ResidualGroup, ...]
    data_loss: DeepONetLoss | None
    problem: Problem = eqx.field(static=True)
    scales: Scales = eqx.field(static=True)

    def loss(self, network: Any, key: Array) -> Array:
        core = replace(self.backbone, network=network)
        keys = jax.random.split(key, 3 + len(self.groups))
        member = shard_batch(
            jax.random.randint(keys[0], (_BATCH_SIZE,), 0, len(self.pool.channels))
        )
        channels = self.pool.channels[member]
        coefficients = core.coefficients(channels, self.pool.numbers[member])
        flat = channels.reshape(_BATCH_SIZE, channels.shape[1], -1)
        total = sum(
            self._group_loss(core, coefficients, member, flat, piece, own)
            for piece, own in zip(self.groups, keys[3:], strict=True)
        )
        if not self.problem.domain.steady:
            some = jax.random.randint(keys[1], (_POINTS,), 0, len(core.points))
            start = jnp.einsum(
                "br,pfr->bfp",
                coefficients,
                core.trunk(core.space_time_points(jnp.zeros(1))[0, some]),
            )
            total += _CONDITION_WEIGHT * jnp.mean((start - flat[:, : core.num_fields, some]) ** 2)
        return jnp.asarray(
            total
            + (
                _CONDITION_WEIGHT * self.data_loss.loss(network, keys[2]) ** 2
                if self.data_loss
                else 0
            )
        )

    def _group_loss(
        self,
        core: DeepOnetBackbone,
        coefficients: Array,
        member: Array,
        flat: Array,
        piece: _ResidualGroup,
        key: Array,
    ) -> Array:
        """Each residual is divided by what a long wave of the fields' size does to it."""
        problem = self.problem
        scales = self.scales
        first, second = jax.random.split(key)
        count = _POINTS if piece.weight == 1 else _POINTS // 4
        spans = problem.domain.spans
        chosen = jax.random.randint(first, (count,), 0, len(piece.indices))
        indices = piece.indices[chosen]
        chances = jax.random.uniform(second, (count,), jnp.float32)
        times = jnp.ones_like(chances) if problem.domain.steady else chances**1.5
        points = jnp.column_stack([core.points[indices], times])
        values = self.pool.physical_values(problem, scales, member, flat[..., indices], times)
        values |= {name: along[chosen] for name, along in piece.coordinates.items()} | {
            "t": scales.start_time + scales.duration * times
        }
        sizes = {}
        for quantity in set().union(*map(quantities, piece.terms)):
            name = base_operand(quantity).name
            axes = [axis.name for axis in quantity.variables] if quantity.is_Derivative else []
            if name in problem.fields:
                field = problem.fields.index(name)
                trunk: Callable[[Array], Array] = core.trunk
                for axis in axes:
                    trunk = _derivative(
                        trunk, -1 if axis == "t" else problem.domain.axes.index(axis)
                    )
                size = scales.magnitudes[field] / float(
                    np.prod([spans[axis].length for axis in axes])
                )
                values[key_of(quantity)] = size * coefficients @ trunk(points)[
                    :, field
                ].T + scales.shifts[field] * (not axes)
                sizes[quantity] = size * 3.0 ** len(axes)
            elif axes:
                values[quantity] = self.input_derivatives[str(quantity)][member][:, indices]
        evaluate = Evaluator(values, jnp)

        def share(term: Expr) -> Array:
            typical = sum(
                jnp.abs(evaluate(partial_derivative(term, quantity))) * size
                for quantity, size in sizes.items()
            )
            return jnp.asarray(evaluate(term) / jax.lax.stop_gradient(jnp.mean(typical) + 1e-30))

        return piece.weight * jnp.stack([jnp.mean(share(term) ** 2) for term in piece.terms]).sum()


def _derivative(function: Callable[[Array], Array], axis: int) -> Callable[[Array], Array]:
    return lambda points: jax.jvp(
        function, (points,), (jnp.zeros_like(points).at[:, axis].set(1),)
    )[1]


def check_trunk(problem: Problem) -> None:
    check_operator(problem, "deeponet", "--set training.branch=mlp")
    if problem.settings.trunk == "pod":
        raise InputError(
            "This method trains the trunk, and a POD trunk is fixed. Use --method supervised."
        )


def _check(problem: Problem) -> None:
    check_trunk(problem)
    check_pointwise(problem)
    if any(
        jumps_along(d, symbol(axis))
        for term in problem.terms
        for d in term.atoms(sympy.Derivative)
        for axis in problem.domain.axes
    ):
        raise InputError(
            "A smooth trunk cannot keep a flux continuous across a jump. Use --method supervised."
        )


def preview(task: OperatorTask) -> dict[str, Any]:
    return {
        "network": "deeponet",
        "reason": "it is the method's own",
        "grid": list(task.pilot.shape),
    }


def _plan(task: OperatorTask) -> OperatorPlan:
    survey = task.pilot
    problem = task.pilot.problem
    core, choices = build_deeponet(task)
    pool = InputPool.sample(task)
    listed = survey.discretisation.points(survey.shape).to_array()
    places = dict(zip(problem.domain.axes, listed.T, strict=True))
    walled, named = (
        condition_masks(problem, listed) if problem.boundary else (np.zeros(len(listed), bool), {})
    )
    places = with_normals(problem.domain, places) if problem.boundary else places
    inside = ~walled & (listed[:, 0] > 0 if problem.domain.radial_power else True)
    pieces = tuple(
        _ResidualGroup(
            tuple(map(residual, equations)),
            weight,
            np.flatnonzero(mask).astype(np.int32),
            {n: np.nan_to_num(v[mask]).astype("f4") for n, v in places.items()},
        )
        for equations, weight, mask in [
            (problem.equations, 1.0, inside),
            *((problem.boundary[n], _CONDITION_WEIGHT, on) for n, on in named.items()),
        ]
        if equations and mask.any()
    )
    known = pool.physical_values(
        problem, task.scales, slice(None), pool.channels.astype(float), np.zeros(1)
    )
    derivatives = {
        q
        for term in problem.terms
        for q in quantities(term)
        if q.is_Derivative and q.expr.name in problem.coefficients
    }
    slopes = {
        str(q): survey.discretisation.evaluator(survey.shape, known)(q)
        .reshape(len(pool.channels), -1)
        .astype("f4")
        for q in derivatives
    }
    data = (
        DeepONetLoss(
            core,
            SnapshotData.from_training_set(supervised_planner(task).solve_at_shared_times(), task),
        )
        if task.user_data
        else None
    )
    residuals = jax.device_put(
        _PhysicsInformedLoss(core, pool, slopes, pieces, data, problem, task.scales)
    )
    return OperatorPlan(
        Operator(residuals.backbone, task.scales, survey.shape),
        GradientTrainer(core.network, residuals, 2e-3),
        preview(task) | choices,
    )


PHYSICS_INFORMED = OperatorMethod(
    "physics-informed",
    ("deeponet",),
    ("modes", "branch", "trunk", "inputs", "solutions"),
    0.01,
    _check,
    preview,
    _plan,
)
