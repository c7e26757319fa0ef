"""Parts that the architectures share. Weights start in NumPy, which has nothing to compile."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Weights = Any  # a NumPy or a JAX array

_LOG_TIME_OFFSET = 3e-3  # the share of the time span below which the logarithm of time levels off


def init_matrix(rng: np.random.Generator, rows: int, columns: int, gain: float = 1.0) -> Weights:
    """Maps `rows` values of unit variance to `columns` values of variance `gain` squared."""
    return (gain * rng.standard_normal((rows, columns)) / np.sqrt(rows)).astype(np.float32)


class Embedding(eqx.Module):
    """Features of a time in [0, 1] and of the parameters, to scale and shift channels by."""

    input_weights: Weights
    hidden_weights: Weights
    harmonics: int = eqx.field(static=True)
    switch_times: tuple[float, ...] = eqx.field(static=True, default=())  # where a transient starts
    # Such times that move: for each in order, its value at zero parameters, and its slopes by them.
    moving_switches: tuple[tuple[float, ...], ...] = eqx.field(static=True, default=())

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
        features = 3 + conditions + 2 * harmonics + 3 * len(switches) + 4 * len(moving)
        weights = init_matrix(rng, features, width), init_matrix(rng, width, width)
        return cls(*weights, harmonics, switches, moving)

    @property
    def size(self) -> int:
        return int(self.input_weights.shape[0] + self.hidden_weights.shape[1])

    @property
    def num_conditions(self) -> int:
        of_time = (
            3 + 2 * self.harmonics + 3 * len(self.switch_times) + 4 * len(self.moving_switches)
        )
        return int(self.input_weights.shape[0] - of_time)

    def __call__(self, time: Array, conditions: Array) -> Array:
        """(B,) and (B, conditions), to (B, size)."""
        time = time[:, None]
        logarithm = jnp.log1p(time / _LOG_TIME_OFFSET) / float(np.log1p(1 / _LOG_TIME_OFFSET))
        angles = time * (np.pi * np.arange(1, self.harmonics + 1, dtype=np.float32))
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1)
        slow = [jnp.ones_like(time), 4 * time - 2, 4 * logarithm - 3, conditions]
        if self.switch_times:
            slow += _transient_features(time, np.array(self.switch_times, np.float32))
        if self.moving_switches:
            starts = (
                jnp.hstack([slow[0], conditions]) @ np.array(self.moving_switches, np.float32).T
            )
            lasting = jnp.maximum(jnp.diff(starts, append=starts[:, -1:] + 1), 1e-6)
            slow += [
                *_transient_features(time, starts),
                2 * jnp.clip((time - starts) / lasting, 0, 1),
            ]
        features = jnp.concatenate([*slow, waves / max(1, self.harmonics) ** 0.5], axis=1)
        hidden = jax.nn.silu(features @ self.input_weights)
        return jnp.concatenate(
            [features, hidden + jax.nn.silu(hidden @ self.hidden_weights)], axis=1
        )


def _transient_features(time: Array, starts: Weights) -> list[Array]:
    since = jnp.maximum(time - starts, 0)
    return [2 * since, 2 * jnp.sqrt(since + 1e-9), jnp.log1p(since / _LOG_TIME_OFFSET) / 3]
