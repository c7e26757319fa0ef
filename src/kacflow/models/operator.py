"""A trained operator: a core that works in numbers of order one, and its scales."""

import math
from abc import abstractmethod
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.cores import thread_map
from kacflow.devices import device_batch_size, run_sharded, shard_batch
from kacflow.models.scales import Scales
from kacflow.spaces.grid import Shape


class OperatorBackbone(eqx.Module):
    """A network, and the fixed arrays that lie between it and a grid."""

    network: eqx.AbstractVar[Any]

    @abstractmethod
    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        """(B, channels, *grid), (B, numbers) and (T,) in [0, 1], to a latent (B, T, ...)."""

    @abstractmethod
    def output_modes(self, shape: Shape) -> Any:
        """(rank, fields, *shape) that the latent weighs, or None if it is the fields themselves."""

    @abstractmethod
    def projection_error(self, channels: np.ndarray) -> np.ndarray:
        """(B,): the root mean square of what each input has that the network cannot see."""

    @abstractmethod
    def batch_size(self, shape: Shape) -> int:
        """How many inputs it is quickest to take at once."""


class Operator(eqx.Module):
    backbone: OperatorBackbone
    scales: Scales = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)

    def with_network(self, network: Any) -> "Operator":
        return Operator(
            eqx.tree_at(lambda core: core.network, self.backbone, network), self.scales, self.shape
        )

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        """The core's map, in physical units: a pure function. NaN outside the span of time."""
        scales, dimensions = self.scales, len(self.shape)
        shares = scales.encode_times(times)
        encoded = (
            scales.encode(channels, dimensions),
            scales.encode_parameters(numbers, jnp),
            shares,
        )
        values = _apply(self.backbone, *(part.astype(jnp.float32) for part in encoded))
        if (patterns := self.backbone.output_modes(self.shape)) is not None:
            values = jnp.tensordot(values, patterns, 1, precision="highest")
        within = (jnp.abs(shares - 0.5) <= 0.5 + 1e-6).reshape(-1, 1, *[1] * dimensions)
        return jnp.where(within, scales.decode(values, dimensions), jnp.nan)

    def predict_latent(
        self, channels: np.ndarray, numbers: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """The latent of any number of inputs, for a `Readout`. Scaling is done in float64."""
        scales, dimensions, count = self.scales, len(self.shape), len(channels)
        size = min(
            device_batch_size(self.backbone.batch_size(self.shape)) * jax.local_device_count(),
            1 if count == 1 else 16 if count <= 32 else 2**30,
        )
        # The last batch is padded, since every new shape would be compiled anew.
        rows = np.minimum(np.arange(size * math.ceil(count / size)), count - 1).reshape(-1, size)
        with np.errstate(all="ignore"):  # an outsider may have no logarithm, or overflow
            channels = scales.encode(channels, dimensions).astype(np.float32)
            numbers = scales.encode_parameters(numbers).astype(np.float32)
            shares = scales.encode_times(times).astype(np.float32)

        def answer(some: np.ndarray) -> Any:
            return run_sharded(
                _apply, self.backbone, channels[some], numbers[some], shares, local=True
            )

        # The first is alone, so that it is compiled once. One batch cannot keep every core busy.
        spread = thread_map if jax.local_device_count() == 1 and len(rows) > 2 else map
        return np.concatenate([answer(rows[0]), *spread(answer, rows[1:])])[:count]


@jax.jit
def _apply(core: OperatorBackbone, channels: Array, numbers: Array, times: Array) -> Array:
    # A GPU would otherwise round products to ten bits, far above the errors that we state.
    with jax.default_matmul_precision("highest"):
        return core(shard_batch(channels), shard_batch(numbers), times)
