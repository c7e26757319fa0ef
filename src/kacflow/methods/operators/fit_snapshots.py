"""Regression on whole snapshots, for the rollout networks and for a DeepONet."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import regression as defaults
from kacflow.devices import device_batch_size, shard_batch
from kacflow.methods.operators.method import OperatorPlan, OperatorTask
from kacflow.methods.operators.training_set import TrainingSet, snapshot_norms
from kacflow.models.deeponet import DeepOnetBackbone
from kacflow.models.operator import Operator
from kacflow.models.rollout import AutoregressiveRollout
from kacflow.networks.layers import Weights
from kacflow.training.trainer import GradientTrainer


class SnapshotData(eqx.Module):
    """A training set as a pytree, with the norms that make its errors relative."""

    channels: Weights  # (N, channels, *grid)
    numbers: Weights  # (N, numbers)
    times: Weights  # (N, snapshots)
    values: Weights  # (N, snapshots, fields, *grid)
    norms: Weights  # (N, snapshots)
    derivative_weight: float = eqx.field(static=True)

    @classmethod
    def from_training_set(cls, data: TrainingSet, task: OperatorTask) -> "SnapshotData":
        """Add the norms, and the task's `derivative_weight`."""
        weight = task.pilot.problem.settings.derivative_weight or 0.0
        norms = snapshot_norms(data.values)
        return cls(data.channels, data.numbers, data.times, data.values, norms, weight)

    def relative_error(self, prediction: Array, sample: Array, snapshot: Array) -> Array:
        """Return the mean of ‖û - u‖ / ‖u‖ over the snapshots at these indices.

        With a `derivative_weight`, it adds that times the same of the differences along each axis.
        """
        truth, norms = self.values[sample, snapshot], self.norms[sample, snapshot]
        axes = tuple(range(2 - self.values.ndim, 0))  # the fields', and then the grid's

        def norm(values: Array) -> Array:
            return jnp.sqrt(jnp.sum(values**2, axis=axes) + 1e-12)

        total = jnp.mean(norm(prediction - truth) / norms)
        for axis in axes[1:] if self.derivative_weight else ():
            floor = defaults.DERIVATIVE_NORM_FLOOR * norms / truth.shape[axis]
            scales = norm(jnp.diff(truth, axis=axis)) + floor
            errors = norm(jnp.diff(prediction - truth, axis=axis))
            total += self.derivative_weight * jnp.mean(errors / scales)
        return total


class RolloutStepLoss(eqx.Module):
    """The error of a random part of one rollout step, from a random snapshot."""

    backbone: AutoregressiveRollout
    snapshots: SnapshotData

    def loss(self, network: Any, key: Array) -> Array:
        """Return the mean relative error of a random batch."""
        data, steps = self.snapshots, self.backbone.rollout_steps
        count, snapshots = data.times.shape
        per_step = (snapshots - 1) // steps
        fitting = defaults.ROLLOUT_BATCH_POINTS // math.prod(self.backbone.coarse_shape)
        batch = device_batch_size(int(np.clip(fitting, *defaults.ROLLOUT_BATCH_SIZES)))
        uniform = jax.random.uniform(key, (3, batch), jnp.float32)
        sample = shard_batch((uniform[0] * count).astype(int))
        first = (uniform[1] * (snapshots - per_step)).astype(int)
        # Errors in a whole step are the ones that add up, so half of the batch is whole steps.
        is_whole = (np.arange(batch) < batch // 2) & (steps > 1)
        last = first + jnp.where(is_whole, per_step, 1 + (uniform[2] * per_step).astype(int))
        start, fields = data.times[sample, first], data.values.shape[2]
        channels = jnp.concatenate(
            [data.values[sample, first], data.channels[sample, fields:]], axis=1
        )
        fraction = (data.times[sample, last] - start) * steps
        backbone = replace(self.backbone, network=network)
        prediction = backbone.step(channels, data.numbers[sample], start, fraction)
        return data.relative_error(prediction, sample, last)


class DeepONetLoss(eqx.Module):
    """The error at a few times. Samples share theirs, so the trunk is evaluated once for all."""

    backbone: DeepOnetBackbone
    snapshots: SnapshotData

    def loss(self, network: Any, key: Array) -> Array:
        """Return the mean relative error of a random batch, at stratified times."""
        data = self.snapshots
        count, snapshots = data.times.shape
        sample_key, time_key = jax.random.split(key)
        batch = device_batch_size(defaults.DEEPONET_BATCH_SIZE)
        sample = shard_batch(jax.random.randint(sample_key, (batch,), 0, count))
        fitting = defaults.DEEPONET_BATCH_POINTS // len(self.backbone.points)
        num_times = int(np.clip(fitting, 1, min(snapshots, defaults.DEEPONET_BATCH_TIMES)))
        strata = np.arange(num_times) + jax.random.uniform(time_key, (num_times,))
        snapshot = (strata * (snapshots / num_times)).astype(int)
        backbone = replace(self.backbone, network=network)
        prediction = backbone(data.channels[sample], data.numbers[sample], data.times[0, snapshot])
        return data.relative_error(prediction, sample[:, None], snapshot)


def plan(
    task: OperatorTask,
    backbone: AutoregressiveRollout | DeepOnetBackbone,
    choices: dict[str, Any],
    data: TrainingSet,
) -> OperatorPlan:
    """Plan the fit of an untrained backbone to the data. `choices` are those that built it."""
    snapshots = SnapshotData.from_training_set(data, task)
    if isinstance(backbone, AutoregressiveRollout):
        objective = jax.device_put(RolloutStepLoss(backbone, snapshots))
        learning_rate = defaults.ROLLOUT_LEARNING_RATE
    else:
        objective = jax.device_put(DeepONetLoss(backbone, snapshots))
        learning_rate = defaults.DEEPONET_LEARNING_RATE
    operator = Operator(objective.backbone, task.scales, task.pilot.shape)
    trainer = GradientTrainer(backbone.network, objective, learning_rate)
    return OperatorPlan(operator, trainer, choices)
