"""Regression with the `fno` network: its size, and its loss over one hop."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.methods.hops import Schedule, choose_mirrors, choose_senses, choose_strides
from kacflow.methods.method import Plan
from kacflow.methods.pace import harmonics
from kacflow.methods.trajectories import TrainingSet, frame_sizes
from kacflow.model.hopping import Hopping, damping_shapes
from kacflow.model.operator import Operator
from kacflow.model.scales import Scales
from kacflow.networks.fno import Fno
from kacflow.networks.layers import Embedding, Weights
from kacflow.problem.symbolic import names_in
from kacflow.problem.traits import has_constant_coefficients, motions, needs_elements
from kacflow.solvers.survey import Survey
from kacflow.space.grid import Shape
from kacflow.training.stage import Descent

_LEARNING_RATE = 5e-3
_COARSE_POINTS = 32
_MOST_MODES = {1: 64, 2: 12, 3: 6}


class _Regression(eqx.Module):
    """The mean relative distance after a random part of a hop, from a random frame."""

    core: Hopping
    coefficients: Weights
    numbers: Weights
    times: Weights
    values: Weights
    sizes: Weights
    batch: int = eqx.field(static=True)

    def loss(self, network: Fno, key: Array) -> Array:
        hops, (count, frames) = self.core.hops, self.times.shape
        reach = (frames - 1) // hops
        chances = jax.random.uniform(key, (3, self.batch), jnp.float32)
        member = (chances[0] * count).astype(int)
        first = (chances[1] * (frames - reach)).astype(int)
        # Errors in a whole hop are the ones that add up, so half of the batch is whole hops.
        whole = (np.arange(self.batch) < self.batch // 2) & (hops > 1)
        last = first + jnp.where(whole, reach, 1 + (chances[2] * reach).astype(int))
        start = self.times[member, first]
        channels = jnp.concatenate([self.values[member, first], self.coefficients[member]], axis=1)
        share = (self.times[member, last] - start) * hops
        guess = replace(self.core, network=network).hop(
            channels, self.numbers[member], start, share
        )
        gap = (guess - self.values[member, last]).reshape(self.batch, -1)
        return jnp.mean(jnp.sqrt(jnp.sum(gap**2, axis=1) + 1e-12) / self.sizes[member, last])


def plan(
    survey: Survey,
    scales: Scales,
    schedule: Schedule,
    data: TrainingSet,
    effort: float,
    rng: np.random.Generator,
) -> Plan:
    problem, settings = survey.problem, survey.problem.settings
    linear, fields = has_constant_coefficients(problem), len(problem.fields)
    senses, strides = choose_senses(survey, scales, rng), choose_strides(survey, schedule.hops)
    coarse = _coarse_shape(survey, strides)
    width, depth = settings.width or (16 if effort < 150 else 24), 1 if linear else 3
    most_modes = settings.modes or _MOST_MODES[len(coarse)]
    mirrors = choose_mirrors(problem)
    walled = tuple(mirror != 0 for mirror in mirrors[0])
    modes = tuple(min(most_modes, size // 2 + 1) for size in coarse)
    sizes = (
        data.channels.shape[1] + len(senses.maps) + len(senses.sources),
        fields + int(np.count_nonzero(strides)),
        fields * len(damping_shapes(survey.shape)),
    )
    conditions = len(problem.numbers) + 1 + 2 * senses.harmonics
    embedding = Embedding.create(rng, conditions, 32, harmonics(survey) if linear else 0)
    network = Fno.create(rng, sizes, embedding, (width,) * depth, modes, linear, walled)
    core = Hopping(network, senses, strides, mirrors, schedule.hops, coarse)
    batch = int(np.clip(2**12 // math.prod(coarse), 2, 32))
    arrays = (data.channels[:, fields:], data.numbers, data.times, data.values)
    regression = jax.device_put(_Regression(core, *arrays, frame_sizes(data.values), batch))
    choices: dict[str, Any] = {"linear": linear, "width": width, "depth": depth}
    choices |= {"modes": list(modes), "hops": schedule.hops, "network_grid": list(coarse)}
    stage = Descent(network, regression, _LEARNING_RATE)
    return Plan(Operator(regression.core, scales, survey.shape), stage, choices)


def _coarse_shape(survey: Survey, strides: tuple[tuple[float, ...], ...]) -> Shape:
    """Where fine detail is only carried, and never made by a source, half the points will do."""
    channels = set(survey.inputs.channel_names)
    reacts = any(names_in(motion.source) & channels for motion in motions(survey.problem))
    if (
        reacts
        or needs_elements(survey.problem)
        or len(survey.shape) == 1
        or not all(map(any, strides))
    ):
        return survey.shape
    return tuple(min(size, max(_COARSE_POINTS, size // 2)) for size in survey.shape)
