"""What `mcnp` and `pino` share: a network's answer is stepped to give its next target."""

import math
from dataclasses import replace
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import particles as defaults
from kacflow.devices import device_batch_size, shard_batch
from kacflow.errors import InputError
from kacflow.methods.operators.backbones import BACKBONES, build_deeponet, build_rollout
from kacflow.methods.operators.feynman_kac import check_form
from kacflow.methods.operators.method import OperatorPlan, OperatorTask
from kacflow.methods.operators.regression import check_operator
from kacflow.methods.operators.rollout import choose_schedule
from kacflow.methods.operators.training_set import InputPool
from kacflow.models.deeponet import DeepOnetBackbone
from kacflow.models.operator import Operator
from kacflow.models.rollout import AutoregressiveRollout
from kacflow.models.scales import Scales
from kacflow.problem.problem import Problem
from kacflow.training.trainer import GradientTrainer

NETWORKS = (*BACKBONES, "deeponet")
SETTINGS = ("modes", "hops", "branch", "trunk", "time_step", "step_weight")
_Backbone = AutoregressiveRollout | DeepOnetBackbone


class TimeStepper(Protocol):
    """One step of the equation, which turns a network's answer into its next target."""

    def __call__(self, values: dict[Any, Any], dt: Array, key: Array) -> Array:
        """Return (N, fields, *shape): the fields a time `dt` (N, 1, ...) later.

        `values` holds the fields, the inputs and `t` by name, in physical units.
        """


def check(problem: Problem) -> None:
    """Raise `InputError` if the problem or its settings do not suit a method without solutions."""
    check_form(problem)
    if problem.time_inputs:
        raise InputError("It takes no random function of time. Use --method supervised.")
    check_operator(problem, problem.settings.network or _own_network(problem), "--network deeponet")
    if problem.settings.trunk == "pod":
        raise InputError(
            "A POD trunk needs solutions, and this method has none. Use --method supervised."
        )
    if (problem.settings.network or _own_network(problem)) == "deeponet" and (
        problem.settings.hops or 1
    ) > 1:
        raise InputError(
            "A DeepONet takes the whole span at once. Use --network fno for sub-intervals."
        )


def _own_network(problem: Problem) -> str:
    return "fno" if problem.domain.is_box else "deeponet"


def preview(task: OperatorTask) -> dict[str, Any]:
    """Return the network and the grid that `plan` will use, and why."""
    asked = task.pilot.problem.settings.network
    return {
        "network": asked or _own_network(task.pilot.problem),
        "reason": "it was asked for" if asked else "it is the method's own",
        "grid": list(task.pilot.shape),
    }


class _BootstrapLoss(eqx.Module):
    """The sum over sub-intervals of ‖G(0) - u₀‖² + step_weight·‖G(t) - step(G(t - Δt))‖².

    G is the sub-interval's network, and u₀ its input. No gradient passes through the step, or from
    one sub-interval to the one before.
    """

    backbone: _Backbone
    pool: InputPool
    stepper: TimeStepper
    problem: Problem = eqx.field(static=True)
    scales: Scales = eqx.field(static=True)
    step_fraction: float = eqx.field(static=True)  # Δt, as a fraction of a sub-interval
    step_weight: float = eqx.field(static=True)

    def loss(self, network: Any, key: Array) -> Array:
        backbone = replace(self.backbone, network=network)
        size = defaults.BATCH_POINTS // math.prod(self.pool.channels.shape[2:])
        size = device_batch_size(min(max(size, defaults.MIN_BATCH_SIZE), defaults.MAX_BATCH_SIZE))
        keys = jax.random.split(key, backbone.rollout_steps + 1)
        samples = shard_batch(jax.random.randint(keys[0], (size,), 0, len(self.pool.channels)))
        _, losses = jax.lax.scan(
            lambda channels, interval: self._interval_loss(backbone, samples, channels, *interval),
            self.pool.channels[samples],
            (jnp.arange(backbone.rollout_steps), keys[1:]),
        )
        return losses.sum()

    def _interval_loss(
        self, backbone: _Backbone, samples: Array, channels: Array, index: Array, key: Array
    ) -> tuple[Array, Array]:
        """Return the channels that start the next sub-interval, and this one's loss."""
        fields, ndim = len(self.problem.fields), channels.ndim - 2
        intervals, numbers = backbone.rollout_steps, self.pool.numbers[samples]
        ones = jnp.ones(len(samples), jnp.float32)
        start = ones * index / intervals
        time_key, step_key = jax.random.split(key)
        late = _sample_times(backbone, len(samples), time_key)
        # Times before the first whole step get a shorter one, or nothing would tie them down.
        early = jnp.maximum(late - self.step_fraction, 0)
        dt = ((late - early) * self.scales.duration / intervals).reshape(-1, *[1] * ndim)

        def predict(fraction: Array) -> Array:
            return backbone.step(channels, numbers, start, fraction)

        current = jnp.concatenate([jax.lax.stop_gradient(predict(early)), channels[:, fields:]], 1)
        values = self.pool.physical_values(
            self.problem, self.scales, samples, current, start + early / intervals
        )
        target = self.scales.encode(self.stepper(values, dt, step_key), ndim)
        initial_loss = jnp.mean((predict(0 * ones) - channels[:, :fields]) ** 2)
        step_loss = jnp.mean((predict(late) - target) ** 2)
        if intervals > 1:
            bound = defaults.MAX_SCALED_VALUE
            final = jnp.clip(jax.lax.stop_gradient(predict(ones)), -bound, bound)
            channels = channels.at[:, :fields].set(final)
        return channels, initial_loss + self.step_weight * step_loss


def _sample_times(backbone: _Backbone, count: int, key: Array) -> Array:
    """Return (count,) stratified fractions of a sub-interval. A DeepONet's batch shares one."""
    uniform = jax.random.uniform(key, (count,), jnp.float32)
    if isinstance(backbone, DeepOnetBackbone):
        fractions = jnp.full(count, uniform[0])
    else:
        fractions = (np.arange(count, dtype="f4") + uniform) / count
    # The error peaks at an end that is only approached, and calibration seldom samples one.
    return jnp.minimum(fractions / (1 - defaults.INTERVAL_END_SHARE), 1) ** defaults.TIME_GRADING


def plan(task: OperatorTask, stepper: TimeStepper, method_choices: dict[str, Any]) -> OperatorPlan:
    """Build the network, and its trainer on the loss that `stepper` gives.

    `method_choices` join the choices that the run reports. It raises `InputError` if the time step
    is no shorter than a sub-interval.
    """
    pilot, choices = task.pilot, preview(task)
    settings, span = pilot.problem.settings, pilot.problem.domain.time.length
    regression_steps = choose_schedule(pilot, asked=False).rollout_steps
    backbone: _Backbone
    if choices["network"] == "deeponet":
        backbone, network_choices = build_deeponet(task)
    else:
        count = settings.hops or math.ceil(regression_steps / defaults.ROLLOUT_COARSENING)
        backbone, network_choices = build_rollout(task, choices["network"], count, chained=True)
    intervals = backbone.rollout_steps
    default_steps = max(
        defaults.STEPS_PER_INTERVAL * intervals, defaults.STEPS_PER_ROLLOUT_STEP * regression_steps
    )
    dt, weight = settings.time_step or span / default_steps, settings.step_weight or 1.0
    if dt >= span / intervals:
        raise InputError(
            f"training.time_step must be shorter than a sub-interval, {span / intervals:g}."
        )
    pool, fraction = InputPool.sample(task), dt * intervals / span
    loss = jax.device_put(
        _BootstrapLoss(backbone, pool, stepper, pilot.problem, task.scales, fraction, weight)
    )
    choices |= network_choices | method_choices | {"time_step": dt, "step_weight": weight}
    return OperatorPlan(
        Operator(loss.backbone, task.scales, pilot.shape),
        GradientTrainer(backbone.network, loss, defaults.LEARNING_RATE),
        choices,
    )
