"""Steps, indicators and gates. Each rises over a `ramp`, which sets its error."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from kacflow.constructive.network import Network, affine, beside, compose_with_relu, require
from kacflow.constructive.scaling import rescaled

_MIN_RAMP = 1e-12  # rounding is about 1e-16 over the ramp


def step(ramp: float, bound: float = 1.0) -> Network:
    """Approximate Heaviside's step, with an L^p error of (ramp/(p + 1))^(1/p)."""
    return rescaled(unscaled_step(ramp), bound)


def interval(low: float, high: float, ramp: float, bound: float = 1.0) -> Network:
    """Approximate an interval's indicator, with an L^p error of (2·ramp/(p + 1))^(1/p).

    It is 0 at the ends.
    """
    return rescaled(unscaled_interval(low, high, ramp), bound)


def box(lows: Sequence[float], highs: Sequence[float], ramp: float, bound: float = 1.0) -> Network:
    """Approximate a box's indicator. In the cube, the L^p error is at most (2·d·ramp)^(1/p)."""
    require(len(lows) == len(highs) > 0, "A box needs as many lows as highs.")
    sides = beside([unscaled_interval(*ends, ramp) for ends in zip(lows, highs, strict=True)])
    all_inside = sides.merged(affine(np.ones(len(lows)), 1 - len(lows)))
    return rescaled(compose_with_relu(all_inside, affine(1)), bound)


def truncation(size: float, bound: float = 1.0) -> Network:
    """Return x clipped to [-size, size], exactly."""
    require(size > 0, "The size must be positive.")
    corners = affine([[1], [1]], [size, -size])
    return rescaled(compose_with_relu(corners, affine([1, -1], -size)), bound)


def unscaled_step(ramp: float) -> Network:
    """Return `step` with weights of 1/ramp, for a caller that rescales its own result."""
    require(ramp >= _MIN_RAMP, f"The ramp must be at least {_MIN_RAMP:g}.")
    return compose_with_relu(affine([[1], [1]], [0, -ramp]), affine([1 / ramp, -1 / ramp]))


def unscaled_interval(low: float, high: float, ramp: float) -> Network:
    """Return `interval` with weights of 1/ramp, for a caller that rescales its own result."""
    require(
        2 * _MIN_RAMP <= 2 * ramp <= high - low,
        f"The ramp must be from {_MIN_RAMP:g} to half of {high - low:g}.",
    )
    corners = np.array([low, low + ramp, high - ramp, high])
    return compose_with_relu(
        affine(np.ones((4, 1)), -corners), affine(np.array([1, -1, -1, 1]) / ramp)
    )


def gated_sum(count: int, size: float) -> Network:
    """Map `count` switches and then `count` values to the sum of those whose switch is 1.

    A switch of 0 or less shuts out a value up to `size`. One between 0 and 1 makes it smaller.
    """
    require(size > 0, "The size must be positive.")
    identity = sparse.eye_array(count)
    signed = sparse.block_array([[size * identity, identity], [size * identity, -identity]])
    # With s = size·(switch - 1), the difference φ(s + y) - φ(s - y) is y where s = 0.
    return compose_with_relu(affine(signed, -size), affine(np.repeat([1.0, -1.0], count)))
