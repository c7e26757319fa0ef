"""The `deeponet` backbone: a DeepONet between its sensors and the surrogate's points."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import networks as defaults
from kacflow.models.operator import OperatorBackbone
from kacflow.networks.deeponet import DeepOnet
from kacflow.networks.layers import Weights
from kacflow.networks.reduced import ReducedNetwork
from kacflow.spaces.grid import Shape


class DeepOnetBackbone(OperatorBackbone):
    """Evaluates Σₖ branchₖ(input)·trunkₖ(x, t), or Σₖ branchₖ(input, t)·modeₖ(x) with POD modes."""

    network: DeepOnet
    sensors: Weights  # indices into the points
    points: Weights  # (points, axes), in the unit box
    frequencies: Weights  # (axes + 1, waves), in turns; whole numbers along a periodic axis
    modes: Weights | None  # (rank, fields, *shape), in place of a trunk
    nonperiodic: tuple[bool, ...] = eqx.field(static=True)
    num_fields: int = eqx.field(static=True)

    @property
    def rollout_steps(self) -> int:
        """One: it reaches every time directly."""
        return 1

    def branch_inputs(self, channels: Array, numbers: Array) -> Array:
        """Return (B, features): the channels, or their encoding, at the sensors; and `numbers`."""
        if self.network.encoder is not None:
            with_ones = jnp.concatenate([channels, jnp.ones_like(channels[:, :1])], 1)
            values = jnp.moveaxis(with_ones, (0, 1), (-2, -1))
            encoded, _ = self.network.encoder(
                values, jnp.ones(len(channels), channels.dtype), numbers
            )
            channels = jnp.moveaxis(defaults.ENCODER_OUTPUT_GAIN * encoded, (-2, -1), (0, 1))
        at_sensors = channels.reshape(*channels.shape[:2], -1)[..., self.sensors]
        return jnp.hstack([at_sensors.reshape(len(channels), -1), numbers])

    def coefficients(self, channels: Array, numbers: Array) -> Array:
        """Return the branch's outputs (B, rank). It needs a learnt trunk."""
        return self.network.branch(self.branch_inputs(channels, numbers))

    def trunk_inputs(self, points: Array) -> Array:
        """Return Fourier and linear features of points (..., axes + 1), which end in time."""
        angles = 2 * np.pi * points @ self.frequencies
        time = points[..., -1:]
        coordinates = [
            2 * points[..., axis, None] - 1
            for axis, bounded in enumerate(self.nonperiodic)
            if bounded
        ]
        return jnp.concatenate(
            [*coordinates, 4 * time - 2, 2 * jnp.exp(-10 * time), jnp.cos(angles), jnp.sin(angles)],
            axis=-1,
        )

    def trunk(self, points: Array) -> Array:
        """Return the basis functions (..., fields, rank) at points (..., axes + 1)."""
        trunk, rows = self.network.trunk, points.reshape(-1, points.shape[-1])
        assert trunk is not None
        if isinstance(trunk, ReducedNetwork):
            outputs = trunk(self.trunk_inputs(rows), rows[:, -1], rows[:, :0])
        else:
            outputs = trunk(self.trunk_inputs(rows))
        return outputs.reshape(*points.shape[:-1], self.num_fields, -1)

    def space_time_points(self, times: Array) -> Array:
        """Return (T, points, axes + 1): each of the surrogate's points at each time."""
        shape = (len(times), len(self.points))
        space = jnp.broadcast_to(self.points, (*shape, len(self.nonperiodic)))
        time = jnp.broadcast_to(times[:, None, None], (*shape, 1))
        return jnp.concatenate([space, time], axis=-1)

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        """Return the encoded fields (B, T, fields, *grid)."""
        count, shape = len(channels), channels.shape[2:]
        if self.modes is None:
            coefficients = self.coefficients(channels, numbers)
            basis = self.trunk(self.space_time_points(times))
            values = jnp.einsum("br,tpfr->btfp", coefficients, basis)
            return values.reshape(count, len(times), self.num_fields, *shape)
        time_features = self.trunk_inputs(self.space_time_points(times)[:, 0])
        input_features = self.branch_inputs(channels, numbers).repeat(len(times), 0)
        features = jnp.hstack([input_features, jnp.tile(time_features, (count, 1))])
        coefficients = self.network.branch(features).reshape(count, len(times), -1)
        return jnp.tensordot(coefficients, self.modes, 1)

    def step(self, channels: Array, numbers: Array, start: Array, fraction: Array) -> Array:
        """Return the fields (B, fields, *grid), all at the time `fraction[0]`, like a rollout."""
        return self(channels, numbers, fraction[:1])[:, 0]

    def output_modes(self, shape: Shape) -> None:
        """Return None, since it gives the fields themselves."""
        return

    def projection_error(self, channels: np.ndarray) -> np.ndarray:
        """Return zeros. What falls between the sensors is not measured."""
        return np.zeros(len(channels))

    def batch_size(self, shape: Shape) -> int:
        """Return the samples that make about 2¹⁶ points, up to 64."""
        return int(np.clip(2**16 // math.prod(shape), 1, 64))
