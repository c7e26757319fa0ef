"""The families of random numbers."""

import math

import numpy as np

from kacflow.problem.families import Normal, ScalarFamily, Uniform

NORMAL_CUTOFF = 4.5  # standard deviations; seven draws in a million lie further out


def sample_scalars(family: ScalarFamily, count: int, rng: np.random.Generator) -> np.ndarray:
    standard = (
        rng.uniform(-1, 1, count) if isinstance(family, Uniform) else rng.standard_normal(count)
    )
    centre, spread = loc_and_scale(family)
    return np.exp(centre + spread * standard) if family.logarithmic else centre + spread * standard


def loc_and_scale(family: ScalarFamily) -> tuple[float, float]:
    """Of the number, or of its logarithm if the family is logarithmic."""
    if isinstance(family, Normal):
        return family.mean, family.std
    low, high = (math.log(e) if family.logarithmic else e for e in (family.low, family.high))
    return (low + high) / 2, (high - low) / 2


def family_bounds(family: ScalarFamily) -> tuple[float, float]:
    """The range that counts as within the family."""
    if isinstance(family, Uniform):
        return family.low, family.high
    low, high = (family.mean + sign * NORMAL_CUTOFF * family.std for sign in (-1, 1))
    return (math.exp(low), math.exp(high)) if family.logarithmic else (low, high)
