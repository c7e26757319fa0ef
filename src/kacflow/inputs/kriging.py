"""Regression on a family's own covariance, which can bridge a gap that a spline cannot."""

from collections.abc import Callable

import numpy as np

from kacflow.numerics.pod import pod_modes

_NOISE_LEVELS = np.logspace(-9, 1, 21)  # relative to the family's leading mode
_MAX_MODES = 600


def gp_regression(
    observed: np.ndarray, examples: np.ndarray, at: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The Gaussian posterior, at each function's most likely amplitude and noise.

    From (..., points) and examples (examples, size), which `at` evaluates at those points, to
    the mean (..., size), what it leaves of the observations, and its mean variance (...).
    """
    size, count, offset = examples.shape[1], observed.shape[-1], examples.mean()
    rows = examples - offset
    level = np.full((1, size), np.sqrt(np.mean(rows**2) * len(rows)))
    directions, sizes = pod_modes(np.vstack([rows, level]) / (level[0, 0] or 1), _MAX_MODES)
    modes = directions * sizes[:, None]
    right, strength, left = np.linalg.svd(at(modes), full_matrices=False)

    centred = observed - offset
    along = centred @ left.T
    unexplained = np.sum((centred - along @ left) ** 2, axis=-1, keepdims=True)
    noises = ((strength[0] or 1) * _NOISE_LEVELS) ** 2
    totals = strength[:, None] ** 2 + noises
    amplitudes = (along**2 @ (1 / totals) + unexplained / noises) / count + 1e-300
    volumes = np.log(totals).sum(axis=0) + (count - len(strength)) * np.log(noises)
    best = np.argmin(count * np.log(amplitudes) + volumes, axis=-1)
    amplitude = np.take_along_axis(amplitudes, best[..., None], axis=-1)[..., 0]

    weight = strength**2 / totals.T[best]
    shapes = right.T @ modes
    unseen = np.sum((modes - right @ shapes) ** 2) + (1 - weight) @ np.sum(shapes**2, axis=1)
    mean = offset + (along * strength / totals.T[best]) @ shapes
    return mean, centred - (along * weight) @ left, amplitude * unseen / size
