"""Functions of real numbers, rewritten in JAX by those that a graph has.

ONNX Runtime has no others in float64. Each keeps its relative accuracy near zero.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial

_HUGE = 1e9  # beyond it, 1 + x² is x² in float64
# erfc is expanded in (x - centre)/(x + centre), after Shepherd and Laframboise, to this degree.
_ERFC_CENTRE, _ERFC_DEGREE, _ERFC_END = 3.75, 24, 30.0


def _with_sign_of(x: Array, size: Array) -> Array:
    return jnp.where(x < 0, -size, size)


def _horner(coefficients: Any, x: Array) -> Array:
    total = jnp.zeros_like(x) + float(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient)
    return total


def _sign(x: Array) -> Array:
    return jnp.where(x > 0, 1, jnp.where(x < 0, -1, x))


def _round(x: Array, rounding_method: lax.RoundingMethod) -> Array:
    below = jnp.floor(abs(x))
    rises = abs(x) - below >= 0.5
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        rises &= (abs(x) - below > 0.5) | (2 * jnp.floor(below / 2) != below)
    return _with_sign_of(x, jnp.where(rises, below + 1, below))


def _log1p(x: Array) -> Array:
    """Correct the logarithm for how 1 + x was rounded."""
    total = 1 + x
    return jnp.log(total) - jnp.where(abs(x) < 1, ((total - 1) - x) / total, 0)


def _expm1(x: Array) -> Array:
    return jnp.tanh(x / 2) * (jnp.exp(x) + 1)


def _atan2(y: Array, x: Array) -> Array:
    """Refine a guess in the first octant by the tangent of its error, which triples the digits."""
    low, high = jnp.minimum(abs(x), abs(y)), jnp.maximum(abs(x), abs(y))
    slope = jnp.where(high == 0, 0, jnp.where(low == high, 1, low / high))
    angle = slope * (1 - slope * (0.0584 + 0.1562 * slope))
    for _ in range(2):
        sine, cosine = jnp.sin(angle), jnp.cos(angle)
        angle += (slope * cosine - sine) / (cosine + slope * sine)
    angle = jnp.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _with_sign_of(y, jnp.where(x < 0, math.pi - angle, angle))


def _asinh(x: Array) -> Array:
    size = abs(x)
    excess = jnp.where(size > _HUGE, size - 1, size * size / (1 + jnp.sqrt(1 + size * size)))
    return _with_sign_of(x, _log1p(size + excess))


def _acosh(x: Array) -> Array:
    return _log1p(x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1))


@cache
def _erfc_series() -> np.ndarray:
    """Return the coefficients of (1 + 2x)·exp(x²)·erfc(x), which is smooth from 0 to infinity."""
    from scipy.special import erfcx

    def scaled(s: np.ndarray) -> np.ndarray:
        x = _ERFC_CENTRE * (1 + s) / (1 - s)
        return np.asarray((1 + 2 * x) * erfcx(x))

    return Chebyshev.interpolate(scaled, _ERFC_DEGREE).convert(kind=Polynomial).coef


def _erfc(x: Array) -> Array:
    size = jnp.minimum(abs(x), _ERFC_END)
    series = _horner(_erfc_series(), (size - _ERFC_CENTRE) / (size + _ERFC_CENTRE))
    tail = series * jnp.exp(-size * size) / (1 + 2 * size)
    return jnp.where(x < 0, 2 - tail, tail)


def _erf(x: Array) -> Array:
    taylor = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(9)]
    near_zero = 2 / math.sqrt(math.pi) * x * _horner(taylor, x * x)
    return jnp.where(abs(x) < 0.25, near_zero, _with_sign_of(x, 1 - _erfc(abs(x))))


def _ignoring_accuracy(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands, accuracy=None, **parameters: function(*operands, **parameters)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "sign": _sign,
    "round": _round,
    "cbrt": lambda x: _with_sign_of(x, abs(x) ** (1 / 3)),
    "log1p": _log1p,
    "expm1": _expm1,
    "tan": lambda x: jnp.sin(x) / jnp.cos(x),
    "atan2": _atan2,
    "atan": lambda x: _atan2(x, jnp.ones_like(x)),
    "asin": lambda x: _atan2(x, jnp.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: _atan2(jnp.sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "cosh": lambda x: (jnp.exp(x) + jnp.exp(-x)) / 2,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "erf": _erf,
    "erfc": _erfc,
}
REWRITES = {name: _ignoring_accuracy(function) for name, function in _FUNCTIONS.items()}
