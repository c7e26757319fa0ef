"""The `hopf-lax` network over a long time: it hops as `fno` does, and conserves as it carries."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.model.hopping import Hopping
from kacflow.networks.hopf_lax import HopfLax


class Conserving(Hopping):
    """For one field on one axis."""

    network: HopfLax  # type: ignore[assignment]

    def hop(self, channels: Array, numbers: Array, start: Array, share: Array) -> Array:
        network, ((mirror,),) = self.network, self.mirrors
        field = channels[:, 0]
        padded = jnp.pad(field, [(0, 0), (network.reach,) * 2], "edge" if mirror else "wrap")
        moved = network.carried(padded, share, self.senses.conditions(numbers, start))
        if mirror < 0:  # both walls hold their values
            moved = jnp.where(np.arange(field.shape[1]) % (field.shape[1] - 1) == 0, field, moved)
        if network.correction is None:
            return moved[:, None]
        return super().hop(channels.at[:, 0].set(moved), numbers, start, share)

    def batch_size(self, shape: tuple[int, ...]) -> int:
        return 1
