"""Kriging with a family's own covariance, which can bridge a gap that a spline cannot."""

from collections.abc import Callable

import numpy as np

from kacflow.defaults import inputs as defaults
from kacflow.numerics.pod import pod_modes

# The standard deviations of noise that are tried, relative to the family's leading mode.
_NOISE_LEVELS = np.logspace(-9, 1, 21)


def gp_regression(
    observed: np.ndarray, examples: np.ndarray, at: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the Gaussian process posterior, at each function's most likely amplitude and noise.

    The prior's covariance is that of the examples, with a constant mode added.

    Args:
        observed: The functions' values at some points, (..., points).
        examples: Samples of the family, (examples, size).
        at: Evaluates functions (modes, size) at those points, as (modes, points).

    Returns:
        The posterior mean (..., size), its residual at the points (..., points), and the
        posterior variance averaged over the domain (...).
    """
    size, count, offset = examples.shape[1], observed.shape[-1], examples.mean()
    rows = examples - offset
    constant = np.full((1, size), np.sqrt(np.mean(rows**2) * len(rows)))
    directions, sizes = pod_modes(
        np.vstack([rows, constant]) / (constant[0, 0] or 1), defaults.MAX_PRIOR_MODES
    )
    modes = directions * sizes[:, None]
    right, singular, left = np.linalg.svd(at(modes), full_matrices=False)

    centred = observed - offset
    projected = centred @ left.T
    unexplained = np.sum((centred - projected @ left) ** 2, axis=-1, keepdims=True)
    noises = ((singular[0] or 1) * _NOISE_LEVELS) ** 2
    totals = singular[:, None] ** 2 + noises
    amplitudes = (projected**2 @ (1 / totals) + unexplained / noises) / count + 1e-300
    log_determinants = np.log(totals).sum(axis=0) + (count - len(singular)) * np.log(noises)
    # Maximum marginal likelihood, with the amplitude already at its best for each level of noise.
    best = np.argmin(count * np.log(amplitudes) + log_determinants, axis=-1)
    amplitude = np.take_along_axis(amplitudes, best[..., None], axis=-1)[..., 0]

    shrinkage = singular**2 / totals.T[best]
    shapes = right.T @ modes
    variance = np.sum((modes - right @ shapes) ** 2) + (1 - shrinkage) @ np.sum(shapes**2, axis=1)
    mean = offset + (projected * singular / totals.T[best]) @ shapes
    return mean, centred - (projected * shrinkage) @ left, amplitude * variance / size
