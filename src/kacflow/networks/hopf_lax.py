"""A conservative layer that carries one field along a line, and can sharpen it into shocks."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import networks as defaults
from kacflow.networks.fno import Fno
from kacflow.networks.layers import Embedding, Weights


class HopfLax(eqx.Module):
    """A learnt, softened Hopf-Lax formula for one step of u_t + f(u)_x = ν·u_xx.

    With U the integral of u, one step is

        U(x) ← -(1/β)·log Σₛ exp(-β·(U(x - s) + cost(s)))

    over shifts s of whole cells. The convex cost and the sharpness β are learnt functions of time
    and the parameters. A quadratic cost gives the Cole-Hopf solution of Burgers' equation, and an
    infinite β the Hopf-Lax formula. The new field is the difference of U, so a shock lies where
    conservation puts it.

    It handles one field on one uniform axis. It cannot represent a flux with an inflection, or a
    wave that crosses more than `radius` cells in a step.

    Attributes:
        correction: Learns the rest of the equation: a source, a boundary, a shock's profile.
        radius: The most cells that anything moves in a rollout step.
        speed: The typical wave speed, in cells for each rollout step.
        speed_gradient: The derivative of that speed with respect to the encoded field.
    """

    embedding: Embedding
    head: Weights
    correction: Fno | None
    radius: int = eqx.field(static=True)
    speed: float = eqx.field(static=True)
    speed_gradient: float = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        embedding: Embedding,
        correction: Fno | None,
        radius: int,
        speed: float,
        speed_gradient: float,
    ) -> "HopfLax":
        """Initialise a layer whose cost is quadratic."""
        head = np.zeros((embedding.size, 3 + defaults.HOPF_LAX_DEGREE), np.float32)
        return cls(embedding, head, correction, radius, speed, speed_gradient)

    def __call__(self, values: Array, time: Array, conditions: Array) -> tuple[Array, Array]:
        """Apply the correction, which must exist. See `Fno.__call__`."""
        assert self.correction is not None
        return self.correction(values, time, conditions)

    def advect(self, padded: Array, fraction: Array, conditions: Array) -> Array:
        """Advance a field by a `fraction` (B,) of a rollout step.

        `padded` is (B, radius + cells + radius), with ghost cells. The result is (B, cells).
        """
        learnt = 0.3 * self.embedding(fraction, conditions) @ self.head
        return jax.vmap(self._advect_one)(padded, fraction + 1e-6, learnt)

    def _advect_one(self, padded: Array, fraction: Array, learnt: Array) -> Array:
        radius, cells = self.radius, len(padded) - 2 * self.radius
        sharpness = 0.5 * float(np.sign(self.speed_gradient)) * jnp.exp(learnt[0])
        shifts = np.arange(-radius, radius + 1, dtype=np.float32)
        # The cost is convex by construction, so no rare speed meets a minimum that was not learnt.
        speeds = jnp.tanh((shifts / fraction - self.speed) / (3 * self.speed_gradient))
        curvature = jnp.exp(jnp.polyval(learnt[:1:-1], speeds)) / (fraction * self.speed_gradient)
        cost_gradient = _integrate_from_centre(curvature)
        cost_gradient += 2 * learnt[1] - jnp.interp(fraction * self.speed, shifts, cost_gradient)
        cost = _integrate_from_centre(cost_gradient)
        integral = jnp.pad(jnp.cumsum(padded - padded.mean()), (1, 0))
        around = integral[np.arange(cells + 1)[:, None] + np.arange(2 * radius, -1, -1)]
        tilted = cost - padded.mean() * shifts
        gaps = around - integral[radius : radius + cells + 1, None] + tilted
        flux = jax.nn.logsumexp(-sharpness * gaps, axis=1) / sharpness  # through each face
        return padded[radius : radius + cells] - jnp.diff(flux)


def _integrate_from_centre(rates: Array) -> Array:
    """Integrate by the trapezium rule, from the middle of an odd number of points."""
    middle = len(rates) // 2
    halves = (rates[1:] + rates[:-1]) / 2
    before = -jnp.cumsum(halves[:middle][::-1])[::-1]
    return jnp.concatenate([before, jnp.zeros(1, rates.dtype), jnp.cumsum(halves[middle:])])
