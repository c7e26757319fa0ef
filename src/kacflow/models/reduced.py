"""The `reduced` network between its bases: project the input, map it, and expand the result."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.models.history import HistoryEncoder
from kacflow.models.operator import OperatorBackbone
from kacflow.networks.layers import Weights
from kacflow.networks.reduced import ReducedNetwork
from kacflow.spaces.grid import Shape


class ReducedBasis(eqx.Module):
    """Orthonormal modes (rank, values), and the typical size of each one's coefficient."""

    modes: Weights
    scales: Weights

    def project(self, values: Any) -> Any:
        return values.reshape(len(values), -1) @ self.modes.T


class PODBackbone(OperatorBackbone):
    network: ReducedNetwork
    input_mean: Weights  # of the inputs; zero where the network is linear
    sqrt_weights: Weights  # the root of each point's weight; both bases are of values times this
    input_basis: ReducedBasis
    output_basis: ReducedBasis
    envelope: Weights  # a polynomial in the root of time, for the logarithm of a solution's size
    history_encoder: HistoryEncoder | None
    num_fields: int = eqx.field(static=True)
    constant_input: float = eqx.field(static=True)  # a constant input, or zero if nothing needs one

    def encode(self, channels: Any, xp: Any = jnp) -> Any:
        coefficients = (
            self.input_basis.project((channels - self.input_mean) * self.sqrt_weights)
            / self.input_basis.scales
        )
        return xp.pad(coefficients, [(0, 0), (0, 1)], constant_values=self.constant_input)

    def coefficients(self, encoded: Array, numbers: Array, time: Array) -> Array:
        """The solution in the output basis, at one time for each input."""
        sizes = self.output_basis.scales * self.amplitude_at(time)[:, None]
        return self.network(encoded, time, numbers) * sizes

    def amplitude_at(self, time: Any, xp: Any = jnp) -> Any:
        return xp.exp(xp.polyval(self.envelope, xp.sqrt(xp.maximum(time, 0) + 1e-3)))

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        encoded = self.encode(channels).repeat(len(times), 0)
        if self.history_encoder is not None:
            numbers, histories = jnp.split(numbers, [self.network.embedding.num_conditions], axis=1)
            encoded = jnp.hstack(
                [encoded, self.history_encoder(histories, times, jnp).reshape(len(encoded), -1)]
            )
        numbers = numbers.repeat(len(times), 0)
        latent = self.coefficients(encoded, numbers, jnp.tile(times, len(channels)))
        return latent.reshape(len(channels), len(times), -1)

    def output_modes(self, shape: Shape) -> Any:
        return self.output_basis.modes.reshape(-1, self.num_fields, *shape) / self.sqrt_weights

    def projection_error(self, channels: np.ndarray) -> np.ndarray:
        centred = (
            ((channels - np.asarray(self.input_mean)) * np.asarray(self.sqrt_weights))
            .astype(np.float32)
            .reshape(len(channels), -1)
        )
        modes = np.asarray(self.input_basis.modes)
        outside = centred - (centred @ modes.T) @ modes
        return np.asarray(np.sqrt(np.mean(outside**2, axis=1) * channels.shape[1]))

    def batch_size(self, shape: Shape) -> int:
        return int(np.clip(2**19 // math.prod(shape), 1, 128))
