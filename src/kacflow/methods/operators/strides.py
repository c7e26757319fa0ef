"""The trainer of `mcnp` at full strength: the particles carry the network's answer a long stride.

A target that is one short step from the network's own answer says little, and its errors add up
over every step of the span. So there are only a few strides, each of several steps. They start from
the answer of the weights' moving average, which the optimiser's own noise does not shake.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import particles as defaults
from kacflow.devices import shard_batch
from kacflow.methods.operators.particles.step import ParticleStep
from kacflow.methods.operators.training_set import InputPool
from kacflow.models.reduced import PODBackbone
from kacflow.models.rollout import AutoregressiveRollout
from kacflow.models.scales import Scales
from kacflow.networks.layers import Weights
from kacflow.training.trainer import GradientTrainer, GradientTrainerState, Trainer

Backbone = AutoregressiveRollout | PODBackbone
# The trajectories under way, by slot: the `fields` now, the pool's `row`, and the rollout `step`.
_Trajectories = dict[str, Array]
_State = tuple[GradientTrainerState, _Trajectories]


class Strides(NamedTuple):
    """How a rollout step is divided, and a batch.

    The samples of a group share their stride, and in a single rollout step their parameters too.
    So they share their particles, which are most of a target's cost.
    """

    strides: int  # in a rollout step
    steps: int  # of the particles, in a stride
    groups: int  # in a batch
    group_size: int

    @property
    def batch_size(self) -> int:
        """The samples in a batch."""
        return self.groups * self.group_size


class _Batch(eqx.Module):
    """The starts of some rollout steps, encoded."""

    channels: Array  # (B, channels, *shape)
    numbers: Array  # (B, numbers)
    start: Array  # (B,): the time

    def predict(self, backbone: Backbone, fraction: Array) -> Array:
        """Return the fields (B, fields, *shape) after these fractions (B,) of the step."""
        if not isinstance(backbone, PODBackbone):
            return backbone.step(self.channels, self.numbers, self.start, fraction)
        latent = backbone.coefficients(backbone.encode(self.channels), self.numbers, fraction)
        return jnp.tensordot(latent, backbone.output_modes(self.channels.shape[2:]), 1)


class _Distance(eqx.Module):
    """The mean relative distance from a batch's targets."""

    backbone: Backbone
    batch: _Batch
    fraction: Array
    targets: Array
    node_weights: Weights

    def loss(self, network: Any, key: Array) -> Array:
        prediction = self.batch.predict(replace(self.backbone, network=network), self.fraction)
        sizes = self._norms(self.targets) + defaults.TARGET_NORM_FLOOR
        return jnp.mean(self._norms(prediction - self.targets) / sizes)

    def _norms(self, fields: Array) -> Array:
        squares = (self.node_weights * fields**2).reshape(len(fields), -1)
        return jnp.sqrt(squares.sum(axis=1) + 1e-14)


class StrideTrainer(Trainer):
    """SOAP on the distance from G(t) to the particles' mean of G(t - stride).

    The first stride of a rollout step starts from the step's input itself. A rollout of several
    steps learns on trajectories that are under way: a target that ends a step starts the next one.
    """

    backbone: Backbone
    pool: InputPool
    stepper: ParticleStep
    node_weights: Weights
    scales: Scales = eqx.field(static=True)
    strides: Strides = eqx.field(static=True)
    learning_rate: float = eqx.field(static=True)

    @property
    def _rollout_steps(self) -> int:
        return 1 if isinstance(self.backbone, PODBackbone) else self.backbone.rollout_steps

    def init(self) -> _State:
        """Start the trajectories at every step alike, so that they never move in a block."""
        trajectories = {}
        if self._rollout_steps > 1:
            rows = np.arange(defaults.TRAJECTORIES_PER_SAMPLE * self.strides.batch_size, dtype="i4")
            steps, rows = rows % self._rollout_steps, rows % len(self.pool.channels)
            fields = np.asarray(self.pool.channels)[rows, : self.scales.num_fields]
            trajectories = {"fields": fields, "row": rows, "step": steps}
        return self._descent(None).init(), jax.device_put(trajectories)

    def step(self, state: _State, key: Array, progress: Array) -> _State:
        """Make a batch of targets, and take one step of SOAP towards them."""
        weights, trajectories = state
        batch_key, time_key, step_key, restart_key = jax.random.split(key, 4)
        picks, rows, batch = self._pick(trajectories, batch_key)
        late, stride = self._sample_times(time_key)
        targets = self._targets(weights.average, rows, batch, late, stride, step_key)
        distance = _Distance(self.backbone, batch, late, targets, self.node_weights)
        if trajectories:
            trajectories = self._advanced(trajectories, picks, targets, late == 1, restart_key)
        return self._descent(distance).step(weights, key, progress), trajectories

    def result(self, state: _State) -> Any:
        """Return the averaged network."""
        return state[0].average

    def _descent(self, objective: Any) -> GradientTrainer:
        return GradientTrainer(self.backbone.network, objective, self.learning_rate)

    def _pick(self, trajectories: _Trajectories, key: Array) -> tuple[Array, Array, _Batch]:
        """Return a batch, with its slots among the trajectories and its rows of the pool."""
        (*_, groups, group_size), size = self.strides, self.strides.batch_size
        pool, fields = self.pool, self.scales.num_fields
        if trajectories:  # one from each stretch, so that no slot is taken twice
            stretch = len(trajectories["row"]) // size
            picks = jax.random.randint(key, (size,), 0, stretch) + stretch * np.arange(size)
        else:
            firsts = jax.random.randint(key, (groups, 1), 0, len(pool.channels) // group_size)
            picks = (group_size * firsts + np.arange(group_size)).ravel()
        picks = shard_batch(picks)
        if not trajectories:
            return picks, picks, _Batch(pool.channels[picks], pool.numbers[picks], jnp.zeros(size))
        rows, start = trajectories["row"][picks], trajectories["step"][picks] / self._rollout_steps
        channels = jnp.hstack([trajectories["fields"][picks], pool.channels[rows, fields:]])
        return picks, rows, _Batch(channels, pool.numbers[rows], start)

    def _sample_times(self, key: Array) -> tuple[Array, Array]:
        """Return the fractions (B,) of the rollout step to learn, and each group's stride.

        Before a whole stride has passed, a group that shares its stride must share its time too.
        """
        (strides, _, groups, size), (first_key, later_key) = self.strides, jax.random.split(key)
        whole = defaults.WHOLE_STEP_SHARE if self._rollout_steps > 1 else defaults.WHOLE_SPAN_SHARE

        def graded(key: Array, shape: tuple[int, ...], lowest: float) -> Array:
            strata = np.arange(shape[-1], dtype="f4") + jax.random.uniform(key, shape, jnp.float32)
            quantiles = lowest + (1 / (1 - whole) - lowest) * strata / shape[-1]
            return jnp.minimum(quantiles, 1) ** defaults.STRIDE_TIME_GRADING

        first, stride = graded(first_key, (groups,), 1e-3)[:, None], 1 / strides
        later = graded(later_key, (groups, size), stride ** (1 / defaults.STRIDE_TIME_GRADING))
        late = jnp.where(first <= stride, first, jnp.maximum(later, stride))
        return late.ravel(), jnp.minimum(first[:, 0], stride)

    def _targets(
        self, network: Any, rows: Array, batch: _Batch, late: Array, stride: Array, key: Array
    ) -> Array:
        """Return the network's encoded answer a stride before `late`, carried by the particles."""
        count, ndim, steps = self.scales.num_fields, len(self.stepper.shape), self._rollout_steps
        strides, substeps, groups, size = self.strides
        early, fields = late - stride.repeat(size), batch.channels[:, :count]
        answer = batch.predict(replace(self.backbone, network=network), early)
        fields = jnp.where(early.reshape(-1, *[1] * (ndim + 1)) > 0, answer, fields)
        channels, problem = jnp.hstack([fields, batch.channels[:, count:]]), self.stepper.problem
        time = batch.start + early / steps
        values = self.pool.physical_values(problem, self.scales, rows, channels, time)
        values = {name: v.reshape(groups, size, *v.shape[1:]) for name, v in values.items()}
        if steps == 1:
            values |= {name: values[name][:, :1] for name in problem.scalar_inputs}
        needed = jnp.maximum(jnp.ceil(stride.max() * strides * substeps - 1e-3).astype(int), 1)
        durations, keys = stride * self.scales.duration / steps, jax.random.split(key, groups)
        march = jax.vmap(self.stepper.march, (0, 0, None, 0))
        marched = march(values, durations, needed, keys).reshape(fields.shape)
        marched = self.scales.encode(marched, ndim)
        # An untrained network's answer may blow up in a nonlinear step.
        bound = defaults.MAX_SCALED_VALUE
        return jnp.clip(jnp.nan_to_num(marched), -bound, bound)

    def _advanced(
        self, trajectories: _Trajectories, picks: Array, targets: Array, ended: Array, key: Array
    ) -> _Trajectories:
        """Move on the trajectories whose step has `ended`, and replace those that are over."""
        column = (-1, *[1] * (targets.ndim - 1))
        step = trajectories["step"][picks] + ended
        is_lost = jnp.abs(targets).reshape(len(picks), -1).max(1) >= defaults.MAX_SCALED_VALUE
        is_over = (step == self._rollout_steps) | is_lost
        fresh = jax.random.randint(key, picks.shape, 0, len(self.pool.channels))
        fields = jnp.where(ended.reshape(column), targets, trajectories["fields"][picks])
        initial = self.pool.channels[fresh, : self.scales.num_fields]
        changed = {
            "fields": jnp.where(is_over.reshape(column), initial, fields),
            "row": jnp.where(is_over, fresh, trajectories["row"][picks]),
            "step": jnp.where(is_over, 0, step),
        }
        return {
            name: array.at[picks].set(changed[name].astype(array.dtype))
            for name, array in trajectories.items()
        }
