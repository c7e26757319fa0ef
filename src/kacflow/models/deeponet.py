"""A DeepONet between its sensors and the model's points."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.models.operator import OperatorBackbone
from kacflow.networks.deeponet import DeepOnet
from kacflow.networks.layers import Weights
from kacflow.spaces.grid import Shape


class DeepOnetBackbone(OperatorBackbone):
    network: DeepOnet
    sensors: Weights  # indices into the points
    points: Weights  # (points, axes), in the unit box
    frequencies: Weights  # (axes + 1, waves), in turns; whole numbers along a periodic axis
    modes: Weights | None  # (rank, fields, *shape), in place of a trunk
    nonperiodic: tuple[bool, ...] = eqx.field(static=True)
    num_fields: int = eqx.field(static=True)

    @property
    def rollout_steps(self) -> int:
        return 1

    def branch_inputs(self, channels: Array, numbers: Array) -> Array:
        if self.network.encoder is not None:
            shown = jnp.moveaxis(
                jnp.concatenate([channels, jnp.ones_like(channels[:, :1])], 1), (0, 1), (-2, -1)
            )
            channels = jnp.moveaxis(
                10
                * self.network.encoder(shown, jnp.ones(len(channels), channels.dtype), numbers)[0],
                (-2, -1),
                (0, 1),
            )
        at_sensors = channels.reshape(*channels.shape[:2], -1)[..., self.sensors]
        return jnp.hstack([at_sensors.reshape(len(channels), -1), numbers])

    def coefficients(self, channels: Array, numbers: Array) -> Array:
        """(B, rank)."""
        return self.network.branch(self.branch_inputs(channels, numbers))

    def trunk_inputs(self, points: Array) -> Array:
        """For points (..., axes + 1) whose last coordinate is the time."""
        angles, time = 2 * np.pi * points @ self.frequencies, points[..., -1:]
        straight = [
            2 * points[..., axis, None] - 1 for axis, wall in enumerate(self.nonperiodic) if wall
        ]
        return jnp.concatenate(
            [*straight, 4 * time - 2, 2 * jnp.exp(-10 * time), jnp.cos(angles), jnp.sin(angles)],
            axis=-1,
        )

    def trunk(self, points: Array) -> Array:
        """(..., fields, rank)."""
        assert self.network.trunk is not None
        return self.network.trunk(self.trunk_inputs(points)).reshape(
            *points.shape[:-1], self.num_fields, -1
        )

    def space_time_points(self, times: Array) -> Array:
        """(T, points, axes + 1)."""
        shape = (len(times), len(self.points))
        return jnp.concatenate(
            [
                jnp.broadcast_to(self.points, (*shape, len(self.nonperiodic))),
                jnp.broadcast_to(times[:, None, None], (*shape, 1)),
            ],
            axis=-1,
        )

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        count, shape = len(channels), channels.shape[2:]
        if self.modes is None:
            values = jnp.einsum(
                "br,tpfr->btfp",
                self.coefficients(channels, numbers),
                self.trunk(self.space_time_points(times)),
            )
            return values.reshape(count, len(times), self.num_fields, *shape)
        clock = self.trunk_inputs(self.space_time_points(times)[:, 0])
        both = jnp.hstack(
            [
                self.branch_inputs(channels, numbers).repeat(len(times), 0),
                jnp.tile(clock, (count, 1)),
            ]
        )
        return jnp.tensordot(
            self.network.branch(both).reshape(count, len(times), -1), self.modes, 1
        )

    def step(self, channels: Array, numbers: Array, start: Array, share: Array) -> Array:
        """All of the batch is taken to the first one's time."""
        return self(channels, numbers, share[:1])[:, 0]

    def output_modes(self, shape: Shape) -> None:
        return None

    def projection_error(self, channels: np.ndarray) -> np.ndarray:
        return np.zeros(len(channels))

    def batch_size(self, shape: Shape) -> int:
        return int(np.clip(2**16 // math.prod(shape), 1, 64))
