"""What `mcnp` and `pino` share: a network's answer is stepped to give its next target."""

import math
from dataclasses import replace
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.devices import divided, full_batch
from kacflow.errors import InputError
from kacflow.methods.cores import BACKBONES, deeponet_core, hopping_core
from kacflow.methods.feynman_kac import check_form
from kacflow.methods.hops import choose_schedule
from kacflow.methods.method import Plan, Task
from kacflow.methods.targets import check_operator
from kacflow.methods.trajectories import Pool
from kacflow.model.hopping import Hopping
from kacflow.model.operator import Operator
from kacflow.model.scales import Scales
from kacflow.model.sensed import Sensed
from kacflow.problem.problem import Problem
from kacflow.training.stage import Descent

NETWORKS = (*BACKBONES, "deeponet")
SETTINGS = ("modes", "hops", "branch", "trunk", "time_step", "step_weight")
_STEPS_A_HOP, _STEPS_A_TURNOVER = 25, 12
_CROWDING = 1.5  # of times towards the start, where solutions change fastest
_TURNOVERS_A_HOP = 8  # in the hops that suit regression


class Stepper(Protocol):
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


def preview(task: Task) -> dict[str, Any]:
    asked = task.survey.problem.settings.network
    return {
        "network": asked or "fno",
        "reason": "it was asked for" if asked else "it is the method's own",
        "grid": list(task.survey.shape),
    }


class _Losses(eqx.Module):
    """For each sub-interval: the distance at its start, and a weight times that from a step."""

    core: Hopping | Sensed
    pool: Pool
    stepper: Stepper
    problem: Problem = eqx.field(static=True)
    scales: Scales = eqx.field(static=True)
    share: float = eqx.field(static=True)  # of a sub-interval, in one step
    weight: float = eqx.field(static=True)

    def loss(self, network: Any, key: Array) -> Array:
        core = replace(self.core, network=network)
        fields = len(self.problem.fields)
        shape = self.pool.channels.shape[2:]
        batch = full_batch(int(np.clip(2**11 // math.prod(shape), 2, 32)))
        keys = jax.random.split(key, core.hops + 1)
        member = divided(jax.random.randint(keys[0], (batch,), 0, len(self.pool.channels)))
        numbers, ones = self.pool.numbers[member], jnp.ones(batch, jnp.float32)

        def over_a_hop(channels: Array, job: tuple[Array, Array]) -> tuple[Array, Array]:
            start = ones * job[0] / core.hops
            time_key, step_key = jax.random.split(job[1])
            chances = jax.random.uniform(time_key, (batch,), jnp.float32)
            spread = (np.arange(batch, dtype="f4") + chances) / batch
            # Times before the first whole step get a shorter one, or nothing would tie them down.
            late = (chances[0] * ones if isinstance(core, Sensed) else spread) ** _CROWDING
            early = jnp.maximum(late - self.share, 0)
            length = ((late - early) * self.scales.duration / core.hops).reshape(
                -1, *[1] * len(shape)
            )

            def at(share: Array) -> Array:
                return core.hop(channels, numbers, start, share)

            now = jnp.concatenate([jax.lax.stop_gradient(at(early)), channels[:, fields:]], axis=1)
            known = self.pool.physical(
                self.problem, self.scales, member, now, start + early / core.hops
            )
            target = self.scales.encode(self.stepper(known, length, step_key), len(shape))
            loss = jnp.mean((at(0 * ones) - channels[:, :fields]) ** 2) + self.weight * jnp.mean(
                (at(late) - target) ** 2
            )
            ended = (
                jnp.clip(jax.lax.stop_gradient(at(ones)), -100, 100)
                if core.hops > 1
                else channels[:, :fields]
            )
            return channels.at[:, :fields].set(ended), loss

        return jax.lax.scan(
            over_a_hop, self.pool.channels[member], (jnp.arange(core.hops), keys[1:])
        )[1].sum()


def plan(task: Task, stepper: Stepper, own: dict[str, Any]) -> Plan:
    """`own` is what the method chose."""
    survey = task.survey
    settings = task.survey.problem.settings
    choices = preview(task)
    span = survey.problem.domain.time.length
    turnovers = choose_schedule(survey, asked=False).hops
    core: Hopping | Sensed
    if choices["network"] == "deeponet":
        core, chosen = deeponet_core(task)
    else:
        core, chosen = hopping_core(
            task,
            choices["network"],
            settings.hops or math.ceil(turnovers / _TURNOVERS_A_HOP),
            chained=True,
        )
    usual = span / max(_STEPS_A_HOP * core.hops, _STEPS_A_TURNOVER * turnovers / 3)
    length, weight = settings.time_step or usual, settings.step_weight or 1.0
    if length >= span / core.hops:
        raise InputError(
            f"training.time_step must be shorter than a sub-interval, {span / core.hops:g}."
        )
    losses = jax.device_put(
        _Losses(
            core,
            Pool.draw(task),
            stepper,
            survey.problem,
            task.scales,
            length * core.hops / span,
            weight,
        )
    )
    choices |= chosen | own | {"time_step": length, "step_weight": weight}
    return Plan(
        Operator(losses.core, task.scales, survey.shape),
        Descent(core.network, losses, 3e-3),
        choices,
    )
