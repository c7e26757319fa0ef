"""The `hopf-lax` backbone: a rollout whose steps conserve the field."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.models.rollout import AutoregressiveRollout
from kacflow.networks.hopf_lax import HopfLax


class HopfLaxRollout(AutoregressiveRollout):
    """A rollout of `HopfLax` layers, for one field on one axis."""

    network: HopfLax  # type: ignore[assignment]

    def step(
        self,
        channels: Array,
        numbers: Array,
        start: Array,
        fraction: Array,
        exact_gradient: bool = False,
    ) -> Array:
        """Apply the Hopf-Lax layer, and then any correction as an ordinary rollout step."""
        network = self.network
        ((parity,),) = self.parities
        field = channels[:, 0]
        padded = jnp.pad(field, [(0, 0), (network.radius,) * 2], "edge" if parity else "wrap")
        moved = network.advect(padded, fraction, self.auxiliary.conditioning(numbers, start))
        if parity < 0:  # Dirichlet conditions at both ends
            moved = jnp.where(np.arange(field.shape[1]) % (field.shape[1] - 1) == 0, field, moved)
        if network.correction is None:
            return moved[:, None]
        return super().step(channels.at[:, 0].set(moved), numbers, start, fraction, exact_gradient)

    def batch_size(self, shape: tuple[int, ...]) -> int:
        """Return 1: a single sample already fills an array of cells by shifts."""
        return 1
