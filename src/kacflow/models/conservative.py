"""The `hopf-lax` network over a long time: it hops as `fno` does, and conserves as it carries."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.models.rollout import AutoregressiveRollout
from kacflow.networks.hopf_lax import HopfLax


class HopfLaxRollout(AutoregressiveRollout):
    """For one field on one axis."""

    network: HopfLax  # type: ignore[assignment]

    def step(
        self,
        channels: Array,
        numbers: Array,
        start: Array,
        share: Array,
        exact_gradient: bool = False,
    ) -> Array:
        network, ((mirror,),) = self.network, self.parities
        field = channels[:, 0]
        padded = jnp.pad(field, [(0, 0), (network.radius,) * 2], "edge" if mirror else "wrap")
        moved = network.advect(padded, share, self.auxiliary.conditioning(numbers, start))
        if mirror < 0:  # both walls hold their values
            moved = jnp.where(np.arange(field.shape[1]) % (field.shape[1] - 1) == 0, field, moved)
        if network.correction is None:
            return moved[:, None]
        return super().step(channels.at[:, 0].set(moved), numbers, start, share, exact_gradient)

    def batch_size(self, shape: tuple[int, ...]) -> int:
        return 1
