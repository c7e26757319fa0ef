"""Steps, indicators and gates. Each rises over a `ramp`, which sets its error."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from kacflow.constructive.network import Network, affine, beside, compose_with_relu, require
from kacflow.constructive.scaling import rescaled

_MIN_RAMP = 1e-12  # rounding is about 1e-16 over the ramp


def step(ramp: float, bound: float = 1.0) -> Network:
    """Heaviside's, with an L^p error of (ramp/(p + 1))^(1/p)."""
    return rescaled(unscaled_step(ramp), bound)


def interval(low: float, high: float, ramp: float, bound: float = 1.0) -> Network:
    """Its indicator, with an L^p error of (2·ramp/(p + 1))^(1/p). It is 0 at the ends."""
    return rescaled(unscaled_interval(low, high, ramp), bound)


def box(lows: Sequence[float], highs: Sequence[float], ramp: float, bound: float = 1.0) -> Network:
    """Its indicator. Within the unit cube, the L^p error is at most (2·d·ramp)^(1/p)."""
    require(len(lows) == len(highs) > 0, "A box needs as many lows as highs.")
    sides = beside([unscaled_interval(*ends, ramp) for ends in zip(lows, highs, strict=True)])
    return rescaled(
        compose_with_relu(sides.merged(affine(np.ones(len(lows)), 1 - len(lows))), affine(1)), bound
    )


def truncation(size: float, bound: float = 1.0) -> Network:
    """x, clipped to [-size, size]."""
    require(size > 0, "The size must be positive.")
    return rescaled(
        compose_with_relu(affine([[1], [1]], [size, -size]), affine([1, -1], -size)), bound
    )


def unscaled_step(ramp: float) -> Network:
    require(ramp >= _MIN_RAMP, f"The ramp must be at least {_MIN_RAMP:g}.")
    return compose_with_relu(affine([[1], [1]], [0, -ramp]), affine([1 / ramp, -1 / ramp]))


def unscaled_interval(low: float, high: float, ramp: float) -> Network:
    require(
        2 * _MIN_RAMP <= 2 * ramp <= high - low,
        f"The ramp must be from {_MIN_RAMP:g} to half of {high - low:g}.",
    )
    corners = np.array([low, low + ramp, high - ramp, high])
    return compose_with_relu(
        affine(np.ones((4, 1)), -corners), affine(np.array([1, -1, -1, 1]) / ramp)
    )


def gated_sum(count: int, size: float) -> Network:
    """From so many switches and then as many values, to the sum of those whose switch is 1.

    A value up to `size` is shut out by a switch of 0 or less. Between, it is made smaller.
    """
    require(size > 0, "The size must be positive.")
    each = sparse.eye_array(count)
    signed = sparse.block_array([[size * each, each], [size * each, -each]])
    # With s = size·(switch - 1), the difference φ(s + y) - φ(s - y) is y where s = 0.
    return compose_with_relu(affine(signed, -size), affine(np.repeat([1.0, -1.0], count)))
