"""A layer that carries one field along a line, conserves it, and can sharpen it into shocks.

It has the form of the Hopf-Lax formula, softened: the field's integral U becomes the soft minimum
over shifts s of U(x - s) + cost(s). The cost and the softness are learnt. The new field is the
difference of that integral, so a shock lies wherever conservation puts it.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.networks.fno import Fno
from kacflow.networks.layers import Embedding, Weights

_DEGREE = 5  # of the logarithm of the cost's curvature, in the speed


class HopfLax(eqx.Module):
    """`correction` is for whatever else the equation does: a source, a wall, a shock's profile."""

    embedding: Embedding
    head: Weights
    correction: Fno | None
    radius: int = eqx.field(static=True)  # the most cells that anything moves in a hop
    speed: float = eqx.field(static=True)  # the typical one, in cells a hop
    speed_gradient: float = eqx.field(static=True)  # how that changes with a unit of the field

    @classmethod
    def create(
        cls, embedding: Embedding, correction: Fno | None, reach: int, speed: float, stride: float
    ) -> "HopfLax":
        head = np.zeros((embedding.size, 3 + _DEGREE), np.float32)
        return cls(embedding, head, correction, reach, speed, stride)

    def __call__(self, values: Array, time: Array, conditions: Array) -> tuple[Array, Array]:
        """The correction, as an `Fno` gives it."""
        assert self.correction is not None
        return self.correction(values, time, conditions)

    def advect(self, padded: Array, share: Array, conditions: Array) -> Array:
        """(B, reach + cells + reach), after this share (B,) of a hop, as (B, cells)."""
        learnt = 0.3 * self.embedding(share, conditions) @ self.head
        return jax.vmap(self._advect_one)(padded, share + 1e-6, learnt)

    def _advect_one(self, padded: Array, share: Array, learnt: Array) -> Array:
        reach, cells = self.radius, len(padded) - 2 * self.radius
        sharpness = 0.5 * float(np.sign(self.speed_gradient)) * jnp.exp(learnt[0])
        shifts = np.arange(-reach, reach + 1, dtype=np.float32)
        # The cost is convex by construction, so no rare speed meets a minimum that was not learnt.
        speeds = jnp.tanh((shifts / share - self.speed) / (3 * self.speed_gradient))
        curvature = jnp.exp(jnp.polyval(learnt[:1:-1], speeds)) / (share * self.speed_gradient)
        slope = _integrate_from_centre(curvature)
        slope += 2 * learnt[1] - jnp.interp(share * self.speed, shifts, slope)
        cost = _integrate_from_centre(slope)
        integral = jnp.pad(jnp.cumsum(padded - padded.mean()), (1, 0))
        around = integral[np.arange(cells + 1)[:, None] + np.arange(2 * reach, -1, -1)]
        tilted = cost - padded.mean() * shifts
        gaps = around - integral[reach : reach + cells + 1, None] + tilted
        passed = jax.nn.logsumexp(-sharpness * gaps, axis=1) / sharpness  # through each face
        return padded[reach : reach + cells] - jnp.diff(passed)


def _integrate_from_centre(rates: Array) -> Array:
    """Their integral by the trapezium rule, from the middle of an odd number of points."""
    middle = len(rates) // 2
    halves = (rates[1:] + rates[:-1]) / 2
    before = -jnp.cumsum(halves[:middle][::-1])[::-1]
    return jnp.concatenate([before, jnp.zeros(1, rates.dtype), jnp.cumsum(halves[middle:])])
