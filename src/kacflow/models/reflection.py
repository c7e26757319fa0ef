"""Even and odd extensions of a field on a box to a periodic one, which FFTs can move and damp."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.spaces.grid import Shape

# For each axis: 0 if it is periodic, -1 (odd) with Dirichlet conditions at both ends, else 1
# (even).
Parities = tuple[int, ...]


def periodic_extension(values: Array, parities: Parities) -> tuple[Array, Array | float]:
    """Return the extension of values (..., *grid), and the part that was removed before it.

    That part is linear along each odd axis, and leaves zeros at its ends.
    """
    lines: Array | float = 0.0
    for axis, parity in enumerate(parities, -len(parities)):
        if parity < 0:
            size = values.shape[axis]
            position = np.linspace(0, 1, size, dtype="f4").reshape(-1, *[1] * (-1 - axis))
            first, last = (jnp.take(values, np.array([end]), axis) for end in (0, size - 1))
            line = first + position * (last - first)
            values, lines = values - line, lines + line
    return reflect(values, parities), lines


def reflect(values: Array, signs: Parities) -> Array:
    """Append the mirror image, times its sign, along each trailing axis whose sign is not 0.

    An axis of n points, which include both ends, then has 2n - 2.
    """
    for axis, sign in enumerate(signs, -len(signs)):
        if sign:
            image = jnp.flip(values, axis)[(..., slice(1, -1), *[slice(None)] * (-1 - axis))]
            values = jnp.concatenate([values, sign * image], axis)
    return values


def crop_extension(values: Array, shape: Shape) -> Array:
    """Return the part of an extension that lies on the original grid, of this shape."""
    return values[(..., *map(slice, shape))]
