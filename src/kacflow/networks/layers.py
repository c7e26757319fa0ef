"""Parts that the architectures share. Weights start in NumPy, which has nothing to compile."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Weights = Any  # a NumPy or a JAX array

_EARLY = 3e-3  # the share of the time span below which the logarithm of time levels off


def matrix(rng: np.random.Generator, rows: int, columns: int, gain: float = 1.0) -> Weights:
    """Maps `rows` values of unit variance to `columns` values of variance `gain` squared."""
    return (gain * rng.standard_normal((rows, columns)) / np.sqrt(rows)).astype(np.float32)


class Embedding(eqx.Module):
    """Features of a time in [0, 1] and of the parameters, to scale and shift channels by."""

    first: Weights
    second: Weights
    harmonics: int = eqx.field(static=True)
    switches: tuple[float, ...] = eqx.field(static=True, default=())  # where a transient starts
    # Such times that move: for each in order, its value at zero parameters, and its slopes by them.
    moving: tuple[tuple[float, ...], ...] = eqx.field(static=True, default=())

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
        weights = matrix(rng, features, width), matrix(rng, width, width)
        return cls(*weights, harmonics, switches, moving)

    @property
    def size(self) -> int:
        return int(self.first.shape[0] + self.second.shape[1])

    @property
    def conditions(self) -> int:
        of_time = 3 + 2 * self.harmonics + 3 * len(self.switches) + 4 * len(self.moving)
        return int(self.first.shape[0] - of_time)

    def __call__(self, time: Array, conditions: Array) -> Array:
        """(B,) and (B, conditions), to (B, size)."""
        time = time[:, None]
        logarithm = jnp.log1p(time / _EARLY) / float(np.log1p(1 / _EARLY))
        angles = time * (np.pi * np.arange(1, self.harmonics + 1, dtype=np.float32))
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1)
        slow = [jnp.ones_like(time), 4 * time - 2, 4 * logarithm - 3, conditions]
        if self.switches:
            slow += _transients(time, np.array(self.switches, np.float32))
        if self.moving:
            starts = jnp.hstack([slow[0], conditions]) @ np.array(self.moving, np.float32).T
            lasting = jnp.maximum(jnp.diff(starts, append=starts[:, -1:] + 1), 1e-6)
            slow += [*_transients(time, starts), 2 * jnp.clip((time - starts) / lasting, 0, 1)]
        features = jnp.concatenate([*slow, waves / max(1, self.harmonics) ** 0.5], axis=1)
        hidden = jax.nn.silu(features @ self.first)
        return jnp.concatenate([features, hidden + jax.nn.silu(hidden @ self.second)], axis=1)


def _transients(time: Array, starts: Weights) -> list[Array]:
    since = jnp.maximum(time - starts, 0)
    return [2 * since, 2 * jnp.sqrt(since + 1e-9), jnp.log1p(since / _EARLY) / 3]
