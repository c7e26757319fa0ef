"""Parts that the architectures share. Weights start in NumPy, which has nothing to compile."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import networks as defaults

Weights = Any  # a NumPy or a JAX array


def init_matrix(rng: np.random.Generator, rows: int, columns: int, gain: float = 1.0) -> Weights:
    """Return a float32 matrix that maps inputs of unit variance to outputs of variance gain²."""
    return (gain * rng.standard_normal((rows, columns)) / np.sqrt(rows)).astype(np.float32)


def modulate(hidden: Array, context: Array, gate: Weights | None) -> Array:
    """Scale channels (..., B, width) by 1 + context·gate. Older runs lack some gates."""
    return hidden if gate is None else hidden * (1 + context @ gate)


class Embedding(eqx.Module):
    """Features of time and the parameters, from which a network scales and shifts its channels.

    The fixed features are 1, t, log t, the conditions, the time since each switch, and cos(kπt) and
    sin(kπt). The result holds them, and a two-layer network's function of them.

    Attributes:
        harmonics: The highest k.
        switch_times: The encoded times at which a transient starts.
        moving_switches: Such times that depend on the conditions, in order. Each is an affine map:
            its value at zero conditions, and then its gradient.
    """

    input_weights: Weights
    hidden_weights: Weights
    harmonics: int = eqx.field(static=True)
    switch_times: tuple[float, ...] = eqx.field(static=True)
    moving_switches: tuple[tuple[float, ...], ...] = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        rng: np.random.Generator,
        conditions: int,
        width: int,
        harmonics: int,
        switches: tuple[float, ...] = (),
        moving: tuple[tuple[float, ...], ...] = (),
    ) -> "Embedding":
        """Initialise an embedding of so many conditions, with `width` learnt features."""
        features = conditions + _num_time_features(harmonics, len(switches), len(moving))
        weights = init_matrix(rng, features, width), init_matrix(rng, width, width)
        return cls(*weights, harmonics, switches, moving)

    @property
    def size(self) -> int:
        """The number of features that it gives."""
        return int(self.input_weights.shape[0] + self.hidden_weights.shape[1])

    @property
    def num_conditions(self) -> int:
        """The number of conditions that it takes."""
        of_time = _num_time_features(
            self.harmonics, len(self.switch_times), len(self.moving_switches)
        )
        return int(self.input_weights.shape[0] - of_time)

    def __call__(self, time: Array, conditions: Array) -> Array:
        """Map times (B,) in [0, 1] and conditions (B, conditions) to features (B, size)."""
        time = time[:, None]
        offset = defaults.LOG_TIME_OFFSET
        logarithm = jnp.log1p(time / offset) / float(np.log1p(1 / offset))
        angles = time * (np.pi * np.arange(1, self.harmonics + 1, dtype=np.float32))
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1)
        slow = [jnp.ones_like(time), 4 * time - 2, 4 * logarithm - 3, conditions]
        if self.switch_times:
            slow += _transient_features(time, np.array(self.switch_times, np.float32))
        if self.moving_switches:
            affine_maps = np.array(self.moving_switches, np.float32)
            starts = jnp.hstack([jnp.ones_like(time), conditions]) @ affine_maps.T
            durations = jnp.maximum(jnp.diff(starts, append=starts[:, -1:] + 1), 1e-6)
            slow += _transient_features(time, starts)
            slow.append(2 * jnp.clip((time - starts) / durations, 0, 1))
        features = jnp.concatenate([*slow, waves / max(1, self.harmonics) ** 0.5], axis=1)
        hidden = jax.nn.silu(features @ self.input_weights)
        hidden = hidden + jax.nn.silu(hidden @ self.hidden_weights)
        return jnp.concatenate([features, hidden], axis=1)


def _num_time_features(harmonics: int, switches: int, moving_switches: int) -> int:
    return 3 + 2 * harmonics + 3 * switches + 4 * moving_switches


def _transient_features(time: Array, starts: Weights) -> list[Array]:
    """Return the time since each start, its root and its logarithm. All are 0 before it."""
    since = jnp.maximum(time - starts, 0)
    return [2 * since, 2 * jnp.sqrt(since + 1e-9), jnp.log1p(since / defaults.LOG_TIME_OFFSET) / 3]
