"""Regression on whole frames, for the networks that hop and for a DeepONet."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.devices import divided, full_batch
from kacflow.methods.method import Plan, Task
from kacflow.methods.trajectories import TrainingSet, frame_sizes
from kacflow.model.hopping import Hopping
from kacflow.model.operator import Operator
from kacflow.model.sensed import Sensed
from kacflow.networks.layers import Weights
from kacflow.training.stage import Descent


class Frames(eqx.Module):
    channels: Weights
    numbers: Weights
    times: Weights
    values: Weights
    sizes: Weights
    slope_weight: float = eqx.field(static=True)

    @classmethod
    def of(cls, data: TrainingSet, task: Task) -> "Frames":
        weight = task.survey.problem.settings.derivative_weight or 0.0
        return cls(
            data.channels, data.numbers, data.times, data.values, frame_sizes(data.values), weight
        )

    def distance(self, guess: Array, member: Array, frame: Array) -> Array:
        """The mean relative one, and with a weight that of the first derivatives too."""
        truth = self.values[member, frame]
        axes = tuple(range(3 - self.values.ndim - 1, 0))

        def size(values: Array) -> Array:
            return jnp.sqrt(jnp.sum(values**2, axis=axes) + 1e-12)

        total = jnp.mean(size(guess - truth) / self.sizes[member, frame])
        for axis in axes[1:] if self.slope_weight else ():
            slopes = (
                size(jnp.diff(truth, axis=axis))
                + 1e-3 * self.sizes[member, frame] / truth.shape[axis]
            )
            total += self.slope_weight * jnp.mean(size(jnp.diff(guess - truth, axis=axis)) / slopes)
        return total


class OverAHop(eqx.Module):
    """A random part of a hop, from a random frame."""

    core: Hopping
    frames: Frames

    def loss(self, network: Any, key: Array) -> Array:
        data, hops, (count, frames) = self.frames, self.core.hops, self.frames.times.shape
        reach = (frames - 1) // hops
        batch = full_batch(int(np.clip(2**12 // math.prod(self.core.coarse), 2, 32)))
        chances = jax.random.uniform(key, (3, batch), jnp.float32)
        member = divided((chances[0] * count).astype(int))
        first = (chances[1] * (frames - reach)).astype(int)
        # Errors in a whole hop are the ones that add up, so half of the batch is whole hops.
        whole = (np.arange(batch) < batch // 2) & (hops > 1)
        last = first + jnp.where(whole, reach, 1 + (chances[2] * reach).astype(int))
        start, fields = data.times[member, first], data.values.shape[2]
        channels = jnp.concatenate(
            [data.values[member, first], data.channels[member, fields:]], axis=1
        )
        share = (data.times[member, last] - start) * hops
        return data.distance(
            replace(self.core, network=network).hop(channels, data.numbers[member], start, share),
            member,
            last,
        )


class AtSharedTimes(eqx.Module):
    """Every member has the same times, so the trunk is evaluated once for them all."""

    core: Sensed
    frames: Frames

    def loss(self, network: Any, key: Array) -> Array:
        data = self.frames
        count, frames = self.frames.times.shape
        first, second = jax.random.split(key)
        member = divided(jax.random.randint(first, (full_batch(32),), 0, count))
        each = int(np.clip(512 // len(self.core.places), 1, min(frames, 4)))
        frame = ((np.arange(each) + jax.random.uniform(second, (each,))) * (frames / each)).astype(
            int
        )
        guess = replace(self.core, network=network)(
            data.channels[member], data.numbers[member], data.times[0, frame]
        )
        return data.distance(guess, member[:, None], frame)


def plan(task: Task, core: Hopping | Sensed, choices: dict[str, Any], data: TrainingSet) -> Plan:
    frames = Frames.of(data, task)
    objective = jax.device_put(
        OverAHop(core, frames) if isinstance(core, Hopping) else AtSharedTimes(core, frames)
    )
    stage = Descent(core.network, objective, 5e-3 if isinstance(core, Hopping) else 2e-3)
    return Plan(Operator(objective.core, task.scales, task.survey.shape), stage, choices)
