"""A trained operator: a backbone that works in numbers of order one, and its scales."""

import math
from abc import abstractmethod
from contextlib import nullcontext
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.cores import thread_map
from kacflow.devices import device_batch_size, run_sharded, shard_batch
from kacflow.models.scales import Scales
from kacflow.numerics.namespace import as_array, is_traced
from kacflow.spaces.grid import Shape

# From 2 to twice this many inputs are padded to batches of this size, so that it alone is compiled.
_SMALL_BATCH = 16
# Likewise up to this many, where a backbone takes far larger batches.
_MEDIUM_BATCH = 256


class OperatorBackbone(eqx.Module):
    """A network, and the fixed arrays that lie between it and a grid or a mesh."""

    network: eqx.AbstractVar[Any]
    # Whether one row of channels may stand for a whole batch.
    takes_shared_channels: ClassVar[bool] = False

    @property
    def reads_channels(self) -> bool:
        """Whether its answer depends on the channels. If not, it is given none."""
        return True

    @abstractmethod
    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        """Map encoded channels (B, channels, *shape) and numbers (B, numbers) to a latent.

        `times` (T,) are in [0, 1]. The latent is (B, T, rank), or (B, T, fields, *shape).
        """

    @abstractmethod
    def output_modes(self, shape: Shape) -> Any:
        """Return the basis (rank, fields, *shape) of the latent, or None if it is the fields."""

    @abstractmethod
    def projection_error(self, channels: np.ndarray) -> np.ndarray:
        """Return (B,): the root mean square of the part of each input that the network ignores.

        The channels may be traced.
        """

    @abstractmethod
    def batch_size(self, shape: Shape) -> int:
        """Return the number of inputs that a CPU takes most quickly at once."""


class Operator(eqx.Module):
    """A map from inputs in physical units to a latent, which a `LatentDecoder` turns into fields.

    It works in the precision of its weights, which are trained and stored in float32.

    Attributes:
        backbone: The network, with its bases or its rollout.
        scales: The shifts and sizes between physical units and numbers of order one.
        shape: That of the nodes on which it takes and gives functions.
    """

    backbone: OperatorBackbone
    scales: Scales = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)

    def with_network(self, network: Any) -> "Operator":
        """Return the same operator with other weights."""
        backbone = eqx.tree_at(lambda backbone: backbone.network, self.backbone, network)
        return Operator(backbone, self.scales, self.shape)

    def in_float64(self) -> "Operator":
        """Return the same operator in float64, whose result is smooth to 16 digits.

        Its weights stay on the host, since JAX would round them outside `jax.enable_x64`.
        """

        def widened(leaf: Any) -> np.ndarray:
            array = np.asarray(leaf)
            return array.astype(np.float64) if array.dtype.kind == "f" else array

        return jax.tree.map(widened, self)

    @property
    def is_float64(self) -> bool:
        """Whether every floating-point weight is in float64."""
        return all(leaf.dtype != np.float32 for leaf in jax.tree.leaves(self.backbone))

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        """Return the latent as a pure JAX function. The arguments are those of `predict_latent`."""
        return _apply(self.backbone, *self._encode(channels, numbers, times, jnp))

    def predict_latent(
        self, channels: np.ndarray, numbers: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Return the latent (N, times, ...) of any number of inputs, in batches over the devices.

        Args:
            channels: The initial fields and the equations' functions, (N, channels, *shape). If
                every input has the same, a broadcast view of them costs far less.
            numbers: The scalar inputs, then each function of time at its knots, (N, numbers).
            times: The times of the snapshots. Like the others, they are in physical units.

        Traced arguments are one batch, and give a traced latent.
        """
        if is_traced(channels, numbers, times):
            traced: Any = channels, numbers, times
            return as_array(self(*traced))
        count, size = len(numbers), self._batch_size(len(numbers))
        shared = channels.strides[0] == 0 or not self.backbone.reads_channels
        # The last batch is padded, since every new shape would be compiled anew.
        batches = np.minimum(np.arange(size * math.ceil(count / size)), count - 1).reshape(-1, size)
        with np.errstate(all="ignore"):  # an input far outside the family may overflow
            channels, numbers, times = self._encode(
                channels[:1] if shared else channels, numbers, times, np
            )
        float64 = self.is_float64

        def run(rows: np.ndarray) -> np.ndarray:
            with jax.enable_x64(True) if float64 else nullcontext():  # each thread has its own
                arguments = channels if shared else channels[rows], numbers[rows], times
                return np.asarray(run_sharded(_apply, self.backbone, *arguments, local=True))

        # The first is alone, so that it is compiled once. One batch cannot keep every core busy.
        spread = thread_map if jax.local_device_count() == 1 and len(batches) > 2 else map
        return np.concatenate([run(batches[0]), *spread(run, batches[1:])])[:count]

    def _batch_size(self, count: int) -> int:
        if count == 1:
            return 1
        best = device_batch_size(self.backbone.batch_size(self.shape)) * jax.local_device_count()
        if count <= 2 * _SMALL_BATCH:
            return min(best, _SMALL_BATCH)
        return min(best, _MEDIUM_BATCH) if count <= _MEDIUM_BATCH else best

    def _encode(self, channels: Any, numbers: Any, times: Any, xp: Any) -> list[Any]:
        """Scale in the caller's precision, and only then round to that of the weights."""
        encoded = (
            self.scales.encode(
                channels if self.backbone.reads_channels else channels[:, :0], len(self.shape)
            ),
            self.scales.encode_parameters(numbers, xp),
            self.scales.encode_times(times),
        )
        return [part.astype(np.float64 if self.is_float64 else np.float32) for part in encoded]


@jax.jit
def _apply(backbone: OperatorBackbone, channels: Array, numbers: Array, times: Array) -> Array:
    # A GPU would otherwise round products to ten bits, far above the errors that we state.
    with jax.default_matmul_precision("highest"):
        if len(channels) == len(numbers):
            channels = shard_batch(channels)
        elif not backbone.takes_shared_channels:
            channels = shard_batch(jnp.broadcast_to(channels, (len(numbers), *channels.shape[1:])))
        return backbone(channels, shard_batch(numbers), times)
