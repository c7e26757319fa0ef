"""Regression on whole frames, for the networks that hop and for a DeepONet."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.devices import device_batch_size, shard_batch
from kacflow.methods.method import OperatorPlan, OperatorTask
from kacflow.methods.operators.training_set import TrainingSet, snapshot_norms
from kacflow.models.deeponet import DeepOnetBackbone
from kacflow.models.operator import Operator
from kacflow.models.rollout import AutoregressiveRollout
from kacflow.networks.layers import Weights
from kacflow.training.trainer import GradientTrainer


class SnapshotData(eqx.Module):
    channels: Weights
    numbers: Weights
    times: Weights
    values: Weights
    norms: Weights
    derivative_weight: float = eqx.field(static=True)

    @classmethod
    def from_training_set(cls, data: TrainingSet, task: OperatorTask) -> "SnapshotData":
        weight = task.pilot.problem.settings.derivative_weight or 0.0
        return cls(
            data.channels,
            data.numbers,
            data.times,
            data.values,
            snapshot_norms(data.values),
            weight,
        )

    def relative_error(self, guess: Array, member: Array, frame: Array) -> Array:
        """The mean relative one, and with a weight that of the first derivatives too."""
        truth = self.values[member, frame]
        axes = tuple(range(3 - self.values.ndim - 1, 0))

        def size(values: Array) -> Array:
            return jnp.sqrt(jnp.sum(values**2, axis=axes) + 1e-12)

        total = jnp.mean(size(guess - truth) / self.norms[member, frame])
        for axis in axes[1:] if self.derivative_weight else ():
            slopes = (
                size(jnp.diff(truth, axis=axis))
                + 1e-3 * self.norms[member, frame] / truth.shape[axis]
            )
            total += self.derivative_weight * jnp.mean(
                size(jnp.diff(guess - truth, axis=axis)) / slopes
            )
        return total


class RolloutStepLoss(eqx.Module):
    """A random part of a hop, from a random frame."""

    backbone: AutoregressiveRollout
    snapshots: SnapshotData

    def loss(self, network: Any, key: Array) -> Array:
        data, hops, (count, frames) = (
            self.snapshots,
            self.backbone.rollout_steps,
            self.snapshots.times.shape,
        )
        reach = (frames - 1) // hops
        batch = device_batch_size(
            int(np.clip(2**12 // math.prod(self.backbone.coarse_shape), 2, 32))
        )
        chances = jax.random.uniform(key, (3, batch), jnp.float32)
        member = shard_batch((chances[0] * count).astype(int))
        first = (chances[1] * (frames - reach)).astype(int)
        # Errors in a whole hop are the ones that add up, so half of the batch is whole hops.
        whole = (np.arange(batch) < batch // 2) & (hops > 1)
        last = first + jnp.where(whole, reach, 1 + (chances[2] * reach).astype(int))
        start, fields = data.times[member, first], data.values.shape[2]
        channels = jnp.concatenate(
            [data.values[member, first], data.channels[member, fields:]], axis=1
        )
        share = (data.times[member, last] - start) * hops
        return data.relative_error(
            replace(self.backbone, network=network).step(
                channels, data.numbers[member], start, share
            ),
            member,
            last,
        )


class DeepONetLoss(eqx.Module):
    """Every member has the same times, so the trunk is evaluated once for them all."""

    backbone: DeepOnetBackbone
    snapshots: SnapshotData

    def loss(self, network: Any, key: Array) -> Array:
        data = self.snapshots
        count, frames = self.snapshots.times.shape
        first, second = jax.random.split(key)
        member = shard_batch(jax.random.randint(first, (device_batch_size(32),), 0, count))
        each = int(np.clip(512 // len(self.backbone.points), 1, min(frames, 4)))
        frame = ((np.arange(each) + jax.random.uniform(second, (each,))) * (frames / each)).astype(
            int
        )
        guess = replace(self.backbone, network=network)(
            data.channels[member], data.numbers[member], data.times[0, frame]
        )
        return data.relative_error(guess, member[:, None], frame)


def plan(
    task: OperatorTask,
    core: AutoregressiveRollout | DeepOnetBackbone,
    choices: dict[str, Any],
    data: TrainingSet,
) -> OperatorPlan:
    frames = SnapshotData.from_training_set(data, task)
    objective = jax.device_put(
        RolloutStepLoss(core, frames)
        if isinstance(core, AutoregressiveRollout)
        else DeepONetLoss(core, frames)
    )
    stage = GradientTrainer(
        core.network, objective, 5e-3 if isinstance(core, AutoregressiveRollout) else 2e-3
    )
    return OperatorPlan(Operator(objective.backbone, task.scales, task.pilot.shape), stage, choices)
