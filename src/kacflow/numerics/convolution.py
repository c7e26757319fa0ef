"""The exact response of decaying modes to loads that are cubic on each interval of time.

With K = A + σM positive definite, the eigenvectors of Mφ = τKφ turn M·ẇ + A·w = d(t) into

    τ·ż + (1 - στ)·z = φᵀd(t),

one for each. In this form rounding affects only the fastest modes, which follow their loads anyway.
"""

import math
from typing import Any

import numpy as np

# A load is read at Gauss's points, which lie inside an interval and so on one side of any jump.
LOAD_POINTS = (np.polynomial.legendre.leggauss(4)[0] + 1) / 2
MIN_TIME_CONSTANT = 1e-12  # of the span of time

_TO_POWERS = np.linalg.inv(np.vander(LOAD_POINTS, increasing=True))
# Below this size of x, the integrals come from so many terms of their series.
_SERIES_RADIUS, _SERIES_TERMS = 1.5, 16


def interval_response(length: Any, constants: Any, shift: float, xp: Any) -> tuple[Any, list[Any]]:
    """Return how modes change over an interval: by growth·z, plus a factor times each load.

    The growth is the decay less 1, whose own rounding would add up over many intervals.

    Args:
        length: The interval's, which broadcasts with the constants.
        constants: The modes' τ.
        shift: σ.
        xp: NumPy or JAX's.

    Returns:
        The growth, and the factor on φᵀd at each of the `LOAD_POINTS`.
    """
    steps = length / constants
    exponents = steps * (1 - shift * constants)
    integrals = _integrals(exponents, xp)
    factors = [steps * sum(map(_scaled, row, integrals)) for row in _TO_POWERS.T]
    return xp.expm1(-exponents), factors


def _scaled(factor: float, values: Any) -> Any:
    return float(factor) * values


def _integrals(x: Any, xp: Any) -> list[Any]:
    """Return Iₚ = ∫₀¹ exp(-x(1 - s))·sᵖ ds for p from 0 to 3.

    They obey x·Iₚ = 1 - p·Iₚ₋₁, which is stable upwards for large x and downwards for small x.
    """
    is_small = xp.abs(x) < _SERIES_RADIUS
    small, large = xp.where(is_small, x, 0), 1 / xp.where(is_small, 1, x)
    series = 0 * small
    for power in reversed(range(_SERIES_TERMS)):
        series = 6 / math.factorial(power + 4) - small * series
    downwards, upwards = [series], [(1 - xp.exp(-x)) * large]
    for power in (1, 2, 3):
        downwards.insert(0, (1 - small * downwards[0]) / (4 - power))
        upwards.append((1 - power * upwards[-1]) * large)
    return [xp.where(is_small, *pair) for pair in zip(downwards, upwards, strict=True)]
