"""The `reduced` backbone: project the input on a POD basis, map it, and expand the result."""

import math
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.models.history import HistoryEncoder
from kacflow.models.operator import OperatorBackbone
from kacflow.networks.layers import Weights
from kacflow.networks.reduced import ReducedNetwork
from kacflow.numerics.namespace import as_array
from kacflow.spaces.grid import Shape


class ReducedBasis(eqx.Module):
    """Orthonormal modes (rank, values), and the typical size of each one's coefficient."""

    modes: Weights
    scales: Weights

    def project(self, values: Any) -> Any:
        """Map values (B, ...) to coefficients (B, rank)."""
        return values.reshape(len(values), -1) @ self.modes.T


class PODBackbone(OperatorBackbone):
    """A `ReducedNetwork` between the POD bases of the inputs and of the solutions.

    Attributes:
        input_mean: Subtracted before projecting. It is zero where the network is linear.
        sqrt_weights: The root of each point's quadrature weight. The bases are of values times it.
        envelope: A polynomial in the root of time, for the logarithm of a solution's size.
        constant_input: The value of one extra coefficient, or zero if nothing needs a constant.
    """

    network: ReducedNetwork
    input_mean: Weights
    sqrt_weights: Weights
    input_basis: ReducedBasis
    output_basis: ReducedBasis
    envelope: Weights
    history_encoder: HistoryEncoder | None
    num_fields: int = eqx.field(static=True)
    constant_input: float = eqx.field(static=True)
    takes_shared_channels: ClassVar[bool] = True

    def encode(self, channels: Any, xp: Any = jnp) -> Any:
        """Return (B, input rank + 1): coefficients of order one, and the constant input."""
        weighted = (channels - self.input_mean) * self.sqrt_weights
        coefficients = self.input_basis.project(weighted) / self.input_basis.scales
        return xp.pad(coefficients, [(0, 0), (0, 1)], constant_values=self.constant_input)

    def coefficients(self, encoded: Array, numbers: Array, time: Array) -> Array:
        """Return the solution (B, output rank) in the output basis, at one time for each input."""
        sizes = self.output_basis.scales * self.amplitude_at(time)[:, None]
        return self.network(encoded, time, numbers) * sizes

    def amplitude_at(self, time: Any, xp: Any = jnp) -> Any:
        """Return the factor on the typical coefficients at each encoded time."""
        return xp.exp(xp.polyval(self.envelope, xp.sqrt(xp.maximum(time, 0) + 1e-3)))

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        """Return the coefficients (B, T, output rank) of `output_modes`."""
        count, encoded = len(numbers), self.encode(channels)
        encoded = jnp.broadcast_to(encoded, (count, encoded.shape[1])).repeat(len(times), 0)
        if self.history_encoder is not None:
            numbers, histories = jnp.split(numbers, [self.network.embedding.num_conditions], axis=1)
            past = self.history_encoder(histories, times, jnp)
            encoded = jnp.hstack([encoded, past.reshape(len(encoded), -1)])
        numbers = numbers.repeat(len(times), 0)
        latent = self.coefficients(encoded, numbers, jnp.tile(times, count))
        return latent.reshape(count, len(times), -1)

    def output_modes(self, shape: Shape) -> Any:
        """Return the output basis (rank, fields, *shape), without its quadrature weights."""
        return self.output_basis.modes.reshape(-1, self.num_fields, *shape) / self.sqrt_weights

    def projection_error(self, channels: np.ndarray) -> np.ndarray:
        """Return (B,): the RMS norm of each input's part outside the input basis."""
        weighted = (channels - np.asarray(self.input_mean)) * np.asarray(self.sqrt_weights)
        centred = weighted.astype(np.float32).reshape(len(channels), -1)
        modes = np.asarray(self.input_basis.modes)
        outside = centred - (centred @ modes.T) @ modes
        return as_array(((outside**2).mean(axis=1) * channels.shape[1]) ** 0.5)

    def batch_size(self, shape: Shape) -> int:
        """Return the samples that make about 2¹⁹ points, up to 128."""
        return int(np.clip(2**19 // math.prod(shape), 1, 128))
