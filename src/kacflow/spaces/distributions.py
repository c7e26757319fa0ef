"""The distributions of random scalars: uniform and normal, of the value or its logarithm."""

import math

import numpy as np
from scipy.special import ndtr, ndtri

from kacflow.defaults.spaces import NORMAL_CUTOFF
from kacflow.problem.families import Normal, ScalarFamily, Uniform


def sample_scalars(family: ScalarFamily, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (count,) independent samples."""
    standard = (
        rng.uniform(-1, 1, count) if isinstance(family, Uniform) else rng.standard_normal(count)
    )
    return _from_standard(family, standard)


def quantiles(family: ScalarFamily, fractions: np.ndarray) -> np.ndarray:
    """Return the values below which these fractions of the family lie, within its `bounds`."""
    if isinstance(family, Uniform):
        return _from_standard(family, 2 * fractions - 1).clip(*family.bounds)
    tail = ndtr(-NORMAL_CUTOFF)
    return _from_standard(family, ndtri(tail + (1 - 2 * tail) * fractions)).clip(*family.bounds)


def _from_standard(family: ScalarFamily, standard: np.ndarray) -> np.ndarray:
    loc, scale = loc_and_scale(family)
    return np.exp(loc + scale * standard) if family.logarithmic else loc + scale * standard


def loc_and_scale(family: ScalarFamily) -> tuple[float, float]:
    """Return the mean and standard deviation, or a uniform family's centre and half-width.

    For a logarithmic family they are those of the logarithm.
    """
    if isinstance(family, Normal):
        return family.mean, family.std
    low, high = (math.log(e) if family.logarithmic else e for e in (family.low, family.high))
    return (low + high) / 2, (high - low) / 2
