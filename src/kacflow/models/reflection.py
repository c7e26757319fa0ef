"""Between walls, a field is mirrored into a periodic one, so that FFTs can move and damp it."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.spaces.grid import Shape

Parities = tuple[int, ...]  # for each axis: 0 if periodic, -1 between held walls, and else 1


def periodic_extension(values: Array, mirrors: Parities) -> tuple[Array, Array | float]:
    """The mirrored values, less the straight lines between held walls; and those lines."""
    lines: Array | float = 0.0
    for axis, mirror in enumerate(mirrors, -len(mirrors)):
        if mirror < 0:
            share = np.linspace(0, 1, values.shape[axis], dtype="f4").reshape(
                -1, *[1] * (-1 - axis)
            )
            first, last = (jnp.take(values, np.array([end]), axis) for end in (0, len(share) - 1))
            line = first + share * (last - first)
            values, lines = values - line, lines + line
    return reflect(values, mirrors), lines


def reflect(values: Array, signs: Parities) -> Array:
    for axis, sign in enumerate(signs, -len(signs)):
        if sign:
            image = jnp.flip(values, axis)[(..., slice(1, -1), *[slice(None)] * (-1 - axis))]
            values = jnp.concatenate([values, sign * image], axis)
    return values


def crop_extension(values: Array, shape: Shape) -> Array:
    return values[(..., *map(slice, shape))]
