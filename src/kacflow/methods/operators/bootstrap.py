"""What `mcnp` and `pino` share: a network's answer is stepped to give its next target."""

import math
from dataclasses import replace
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.devices import device_batch_size, shard_batch
from kacflow.errors import InputError
from kacflow.methods.method import OperatorPlan, OperatorTask
from kacflow.methods.operators.backbones import BACKBONES, build_deeponet, build_rollout
from kacflow.methods.operators.feynman_kac import check_form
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
_STEPS_PER_INTERVAL, _STEPS_PER_TURNOVER = 25, 12
_TIME_GRADING = 1.5  # of times towards the start, where solutions change fastest
_ROLLOUT_COARSENING = 8  # in the hops that suit regression


class TimeStepper(Protocol):
    def __call__(self, values: dict[Any, Any], length: Array, key: Array) -> Array:
        """From the fields, the inputs and `t`, in physical units, to the fields a step on."""


def check(problem: Problem) -> None:
    check_form(problem)
    check_operator(problem, problem.settings.network or "fno", "--method feynman-kac")
    if problem.settings.trunk == "pod":
        raise InputError(
            "A POD trunk needs solutions, and this method has none. Use --method supervised."
        )
    if problem.settings.network == "deeponet" and (problem.settings.hops or 1) > 1:
        raise InputError(
            "A DeepONet takes the whole span at once. Use --network fno for sub-intervals."
        )


def preview(task: OperatorTask) -> dict[str, Any]:
    asked = task.pilot.problem.settings.network
    return {
        "network": asked or "fno",
        "reason": "it was asked for" if asked else "it is the method's own",
        "grid": list(task.pilot.shape),
    }


class _BootstrapLoss(eqx.Module):
    """For each sub-interval: the distance at its start, and a weight times that from a step."""

    backbone: AutoregressiveRollout | DeepOnetBackbone
    pool: InputPool
    stepper: TimeStepper
    problem: Problem = eqx.field(static=True)
    scales: Scales = eqx.field(static=True)
    step_fraction: float = eqx.field(static=True)  # of a sub-interval, in one step
    step_weight: float = eqx.field(static=True)

    def loss(self, network: Any, key: Array) -> Array:
        core = replace(self.backbone, network=network)
        fields = len(self.problem.fields)
        shape = self.pool.channels.shape[2:]
        batch = device_batch_size(int(np.clip(2**11 // math.prod(shape), 2, 32)))
        keys = jax.random.split(key, core.rollout_steps + 1)
        member = shard_batch(jax.random.randint(keys[0], (batch,), 0, len(self.pool.channels)))
        numbers, ones = self.pool.numbers[member], jnp.ones(batch, jnp.float32)

        def over_a_hop(channels: Array, job: tuple[Array, Array]) -> tuple[Array, Array]:
            start = ones * job[0] / core.rollout_steps
            time_key, step_key = jax.random.split(job[1])
            chances = jax.random.uniform(time_key, (batch,), jnp.float32)
            spread = (np.arange(batch, dtype="f4") + chances) / batch
            # Times before the first whole step get a shorter one, or nothing would tie them down.
            late = (
                chances[0] * ones if isinstance(core, DeepOnetBackbone) else spread
            ) ** _TIME_GRADING
            early = jnp.maximum(late - self.step_fraction, 0)
            length = ((late - early) * self.scales.duration / core.rollout_steps).reshape(
                -1, *[1] * len(shape)
            )

            def at(share: Array) -> Array:
                return core.step(channels, numbers, start, share)

            now = jnp.concatenate([jax.lax.stop_gradient(at(early)), channels[:, fields:]], axis=1)
            known = self.pool.physical_values(
                self.problem, self.scales, member, now, start + early / core.rollout_steps
            )
            target = self.scales.encode(self.stepper(known, length, step_key), len(shape))
            loss = jnp.mean(
                (at(0 * ones) - channels[:, :fields]) ** 2
            ) + self.step_weight * jnp.mean((at(late) - target) ** 2)
            ended = (
                jnp.clip(jax.lax.stop_gradient(at(ones)), -100, 100)
                if core.rollout_steps > 1
                else channels[:, :fields]
            )
            return channels.at[:, :fields].set(ended), loss

        return jax.lax.scan(
            over_a_hop, self.pool.channels[member], (jnp.arange(core.rollout_steps), keys[1:])
        )[1].sum()


def plan(task: OperatorTask, stepper: TimeStepper, own: dict[str, Any]) -> OperatorPlan:
    """`own` is what the method chose."""
    survey = task.pilot
    settings = task.pilot.problem.settings
    choices = preview(task)
    span = survey.problem.domain.time.length
    turnovers = choose_schedule(survey, asked=False).rollout_steps
    core: AutoregressiveRollout | DeepOnetBackbone
    if choices["network"] == "deeponet":
        core, chosen = build_deeponet(task)
    else:
        core, chosen = build_rollout(
            task,
            choices["network"],
            settings.hops or math.ceil(turnovers / _ROLLOUT_COARSENING),
            chained=True,
        )
    usual = span / max(
        _STEPS_PER_INTERVAL * core.rollout_steps, _STEPS_PER_TURNOVER * turnovers / 3
    )
    length, weight = settings.time_step or usual, settings.step_weight or 1.0
    if length >= span / core.rollout_steps:
        raise InputError(
            f"training.time_step must be shorter than a sub-interval, {span / core.rollout_steps:g}."
        )
    losses = jax.device_put(
        _BootstrapLoss(
            core,
            InputPool.sample(task),
            stepper,
            survey.problem,
            task.scales,
            length * core.rollout_steps / span,
            weight,
        )
    )
    choices |= chosen | own | {"time_step": length, "step_weight": weight}
    return OperatorPlan(
        Operator(losses.backbone, task.scales, survey.shape),
        GradientTrainer(core.network, losses, 3e-3),
        choices,
    )
