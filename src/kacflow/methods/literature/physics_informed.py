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

from kacflow.defaults import collocation as defaults
from kacflow.devices import shard_batch
from kacflow.errors import InputError
from kacflow.methods.collocation.compiler import (
    CompiledResidual,
    ResidualEvaluator,
    compile_residual,
)
from kacflow.methods.operators.backbones import build_deeponet
from kacflow.methods.operators.fit_snapshots import DeepONetLoss, SnapshotData
from kacflow.methods.operators.method import OperatorMethod, OperatorPlan, OperatorTask
from kacflow.methods.operators.regression import check_operator, shared_time_data
from kacflow.methods.operators.training_set import InputPool
from kacflow.models.deeponet import DeepOnetBackbone
from kacflow.models.operator import Operator
from kacflow.models.scales import Scales
from kacflow.networks.jets import MultiIndex
from kacflow.networks.layers import Weights
from kacflow.problem.forms.strong import check_pointwise, residual
from kacflow.problem.language.symbolic import jumps_along, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import condition_masks
from kacflow.spaces.sampling import with_normals
from kacflow.training.trainer import GradientTrainer


class _ResidualGroup(eqx.Module):
    """Residuals, and the model's points at which they are to vanish."""

    residuals: tuple[CompiledResidual, ...] = eqx.field(static=True)
    penalty: float = eqx.field(static=True)
    points_per_step: int = eqx.field(static=True)
    indices: Weights  # into the model's points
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
        """Return the mean squared residuals, plus penalties on the initial values and the data."""
        backbone, size = replace(self.backbone, network=network), defaults.DEEPONET_BATCH_SIZE
        sample_key, initial_key, data_key, *group_keys = jax.random.split(key, 3 + len(self.groups))
        samples = shard_batch(jax.random.randint(sample_key, (size,), 0, len(self.pool.channels)))
        channels = self.pool.channels[samples]
        coefficients = backbone.coefficients(channels, self.pool.numbers[samples])
        inputs = channels.reshape(size, channels.shape[1], -1)
        total = sum(
            self._group_loss(backbone, coefficients, samples, inputs, group, group_key)
            for group, group_key in zip(self.groups, group_keys, strict=True)
        )
        if not self.problem.domain.steady:
            shape = (defaults.DEEPONET_INTERIOR_POINTS,)
            chosen = jax.random.randint(initial_key, shape, 0, len(backbone.points))
            basis = backbone.trunk(backbone.space_time_points(jnp.zeros(1))[0, chosen])
            initial = jnp.einsum("br,pfr->bfp", coefficients, basis)
            misfit = initial - inputs[:, : backbone.num_fields, chosen]
            total += defaults.DEEPONET_CONDITION_PENALTY * jnp.mean(misfit**2)
        if self.data_loss:
            total += defaults.DEEPONET_DATA_PENALTY * self.data_loss.loss(network, data_key) ** 2
        return jnp.asarray(total)

    def _group_loss(
        self,
        backbone: DeepOnetBackbone,
        coefficients: Array,
        samples: Array,
        inputs: Array,
        group: _ResidualGroup,
        key: Array,
    ) -> Array:
        """Return the group's mean squared residuals, at some of its points and at random times.

        Args:
            coefficients: The branch's output, (batch, rank).
            samples: The batch's indices into the pool.
            inputs: Its scaled input channels, (batch, channels, the model's points).
        """
        problem, scales, shape = self.problem, self.scales, (group.points_per_step,)
        point_key, time_key = jax.random.split(key)
        chosen = jax.random.randint(point_key, shape, 0, len(group.indices))
        indices = group.indices[chosen]
        times = jax.random.uniform(time_key, shape, jnp.float32) ** defaults.DEEPONET_TIME_EXPONENT
        times = jnp.ones_like(times) if problem.domain.steady else times
        points = jnp.column_stack([backbone.points[indices], times])

        known = self.pool.physical_values(problem, scales, samples, inputs[..., indices], times)
        known |= {name: along[chosen] for name, along in group.coordinates.items()}
        known["t"] = scales.start_time + scales.duration * times
        for quantity in _input_derivatives_in(group.residuals):
            known[quantity] = self.input_derivatives[str(quantity)][samples][:, indices]

        def differentiate_trunk(field: int, index: MultiIndex) -> Array:
            basis = _derivative(backbone.trunk, index)(points)[:, field]
            shift = 0 if any(index) else scales.shifts[field]
            return jnp.asarray(self._unit(field, index) * coefficients @ basis.T + shift)

        evaluate = ResidualEvaluator(group.residuals, differentiate_trunk, known, jnp)
        squares = [jnp.mean(self._relative(evaluate, each) ** 2) for each in group.residuals]
        return group.penalty * jnp.stack(squares).sum()

    def _unit(self, field: int, index: MultiIndex) -> Any:
        """Return the physical size of a derivative that is 1 for the scaled field and domain."""
        lengths = [span.length for span in self.problem.domain.spans.values()]
        return self.scales.magnitudes[field] / float(np.prod(np.power(lengths, index, dtype=float)))

    def _relative(self, evaluate: ResidualEvaluator, compiled: CompiledResidual) -> Array:
        """Divide a residual by what a long wave of the fields' size does to it."""
        partials = evaluate.linearise(compiled)
        response = sum(
            jnp.abs(partials[quantity])
            * (self._unit(field, index) * defaults.DEEPONET_WAVENUMBER ** sum(index))
            for quantity, (field, index) in compiled.derivatives.items()
        )
        return jnp.asarray(evaluate(compiled) / jax.lax.stop_gradient(jnp.mean(response) + 1e-30))


def _derivative(function: Callable[[Array], Array], index: MultiIndex) -> Callable[[Array], Array]:
    """Differentiate a pointwise function of (points, coordinates), in forward mode."""

    def along(inner: Callable[[Array], Array], axis: int) -> Callable[[Array], Array]:
        return lambda x: jax.jvp(inner, (x,), (jnp.zeros_like(x).at[:, axis].set(1),))[1]

    for axis in np.repeat(range(len(index)), index).tolist():
        function = along(function, axis)
    return function


def _input_derivatives_in(residuals: tuple[CompiledResidual, ...]) -> set[sympy.Expr]:
    """Return the derivatives that these residuals take of random functions."""
    return {
        quantity
        for compiled in residuals
        for quantity in compiled.quantities
        if quantity.is_Derivative and quantity not in compiled.derivatives
    }


def check_trunk(problem: Problem) -> None:
    """Raise InputError unless the problem suits a DeepONet whose trunk is trained."""
    check_operator(problem, "deeponet", "--set training.branch=mlp")
    if problem.settings.trunk == "pod":
        raise InputError(
            "This method trains the trunk, and a POD trunk is fixed. Use --method supervised."
        )


def _check(problem: Problem) -> None:
    check_trunk(problem)
    check_pointwise(problem)
    if any(
        jumps_along(derivative, symbol(axis))
        for term in problem.terms
        for derivative in term.atoms(sympy.Derivative)
        for axis in problem.domain.axes
    ):
        raise InputError(
            "A smooth trunk cannot keep a flux continuous across a jump. Use --method supervised."
        )


def preview(task: OperatorTask) -> dict[str, Any]:
    """Return the main choices of a method that always trains a DeepONet."""
    return {
        "network": "deeponet",
        "reason": "it is the method's own",
        "grid": list(task.pilot.shape),
    }


def _residual_groups(problem: Problem, points: np.ndarray) -> tuple[_ResidualGroup, ...]:
    """Group the model's points (points, axes) into the interior and each part of the boundary."""
    coordinates = dict(zip(problem.domain.axes, points.T, strict=True))
    interior, parts = np.ones(len(points), bool), dict[str, np.ndarray]()
    if problem.boundary:
        on_boundary, parts = condition_masks(problem, points)
        interior, coordinates = ~on_boundary, with_normals(problem.domain, coordinates)
    if problem.domain.radial_power:  # the equations divide by the radius
        interior &= points[:, 0] > 0
    on_parts = (defaults.DEEPONET_CONDITION_PENALTY, defaults.DEEPONET_BOUNDARY_POINTS)
    groups = [
        (problem.equations, interior, 1.0, defaults.DEEPONET_INTERIOR_POINTS),
        *((problem.boundary[name], mask, *on_parts) for name, mask in parts.items()),
    ]
    return tuple(
        _ResidualGroup(
            tuple(compile_residual(residual(equation), problem) for equation in equations),
            penalty,
            count,
            np.flatnonzero(mask).astype(np.int32),
            {name: np.nan_to_num(along[mask]).astype("f4") for name, along in coordinates.items()},
        )
        for equations, mask, penalty, count in groups
        if equations and mask.any()
    )


def _differentiate_inputs(
    task: OperatorTask, pool: InputPool, groups: tuple[_ResidualGroup, ...]
) -> dict[str, Weights]:
    """Compute each derivative of a random function, (pool, points), on the discretisation."""
    pilot = task.pilot
    inputs = pool.physical_values(
        pilot.problem, task.scales, slice(None), pool.channels.astype(float), np.zeros(1)
    )
    derivatives: dict[str, Weights] = {}
    for quantity in set().union(*(_input_derivatives_in(group.residuals) for group in groups)):
        values = pilot.discretisation.evaluator(pilot.shape, inputs)(quantity)
        derivatives[str(quantity)] = values.reshape(len(pool.channels), -1).astype("f4")
    return derivatives


def _plan(task: OperatorTask) -> OperatorPlan:
    pilot, problem = task.pilot, task.pilot.problem
    backbone, choices = build_deeponet(task)
    pool = InputPool.sample(task)
    groups = _residual_groups(problem, pilot.discretisation.points(pilot.shape).to_array())
    derivatives = _differentiate_inputs(task, pool, groups)
    data_loss = None
    if task.user_data:
        solutions, _ = shared_time_data(task)
        data_loss = DeepONetLoss(backbone, SnapshotData.from_training_set(solutions, task))
    loss = jax.device_put(
        _PhysicsInformedLoss(backbone, pool, derivatives, groups, data_loss, problem, task.scales)
    )
    return OperatorPlan(
        Operator(loss.backbone, task.scales, pilot.shape),
        GradientTrainer(backbone.network, loss, defaults.DEEPONET_LEARNING_RATE),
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
