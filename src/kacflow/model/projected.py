"""The `reduced` network between its bases: project the input, map it, and expand the result."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.model.memory import Memory
from kacflow.model.operator import Core
from kacflow.networks.layers import Weights
from kacflow.networks.reduced import Reduced
from kacflow.space.grid import Shape


class Basis(eqx.Module):
    """Orthonormal modes (rank, values), and the typical size of each one's coefficient."""

    modes: Weights
    sizes: Weights

    def project(self, values: Any) -> Any:
        return values.reshape(len(values), -1) @ self.modes.T


class Projected(Core):
    network: Reduced
    centre: Weights  # of the inputs; zero where the network is linear
    metric: Weights  # the root of each point's weight; both bases are of values times this
    inputs: Basis
    outputs: Basis
    envelope: Weights  # a polynomial in the root of time, for the logarithm of a solution's size
    memory: Memory | None
    fields: int = eqx.field(static=True)
    offset: float = eqx.field(static=True)  # a constant input, or zero if nothing needs one

    def encode(self, channels: Any, xp: Any = jnp) -> Any:
        coefficients = (
            self.inputs.project((channels - self.centre) * self.metric) / self.inputs.sizes
        )
        return xp.pad(coefficients, [(0, 0), (0, 1)], constant_values=self.offset)

    def coefficients(self, encoded: Array, numbers: Array, time: Array) -> Array:
        """The solution in the output basis, at one time for each input."""
        sizes = self.outputs.sizes * self.size_at(time)[:, None]
        return self.network(encoded, time, numbers) * sizes

    def size_at(self, time: Any, xp: Any = jnp) -> Any:
        return xp.exp(xp.polyval(self.envelope, xp.sqrt(xp.maximum(time, 0) + 1e-3)))

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        encoded = self.encode(channels).repeat(len(times), 0)
        if self.memory is not None:
            numbers, histories = jnp.split(numbers, [self.network.embedding.conditions], axis=1)
            encoded = jnp.hstack(
                [encoded, self.memory(histories, times, jnp).reshape(len(encoded), -1)]
            )
        numbers = numbers.repeat(len(times), 0)
        latent = self.coefficients(encoded, numbers, jnp.tile(times, len(channels)))
        return latent.reshape(len(channels), len(times), -1)

    def patterns(self, shape: Shape) -> Any:
        return self.outputs.modes.reshape(-1, self.fields, *shape) / self.metric

    def unseen(self, channels: np.ndarray) -> np.ndarray:
        centred = (
            ((channels - np.asarray(self.centre)) * np.asarray(self.metric))
            .astype(np.float32)
            .reshape(len(channels), -1)
        )
        modes = np.asarray(self.inputs.modes)
        outside = centred - (centred @ modes.T) @ modes
        return np.asarray(np.sqrt(np.mean(outside**2, axis=1) * channels.shape[1]))

    def batch_size(self, shape: Shape) -> int:
        return int(np.clip(2**19 // math.prod(shape), 1, 128))
