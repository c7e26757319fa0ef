"""How much a solution varies: the yardstick that turns an error into a share."""

import numpy as np

from kacflow.problem.settings import Tolerance
from kacflow.space import fourier

_LEAST_SHARE_OF_VARIATION = 0.01


def variation(
    values: np.ndarray, initial: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """(N, fields), for solutions (N, times, fields, *grid) whose times have these weights.

    It is the standard deviation over space and time, so that kelvin and Celsius agree, or the
    change from the start where that is less, so that predicting no change never looks good.
    """
    dimensions = values.ndim - 3
    means = values.mean(axis=tuple(range(3, values.ndim)), dtype=float)
    weighted = None if weights is None else np.broadcast_to(weights[..., None], means.shape)

    def over_time(quantity: np.ndarray) -> np.ndarray:
        return np.average(quantity, axis=1, weights=weighted)

    drift = over_time((means - over_time(means)[:, None]) ** 2)
    deviation = np.sqrt(over_time(spread(values, dimensions) ** 2) + drift)
    change = np.sqrt(over_time(fourier.distance(values, initial[:, None], dimensions) ** 2))
    return np.minimum(deviation, change) + 1e-12 * np.abs(over_time(means)) + 1e-300


def spread(values: np.ndarray, dimensions: int) -> np.ndarray:
    """The standard deviation over space."""
    return values.std(axis=tuple(range(-dimensions, 0)), dtype=float)


def frame_scales(values: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """(N, times, fields): the variation, or less in frames where the field has flattened out."""
    started = fourier.resize(initial, values.shape[3:])[:, None]
    whole = variation(np.concatenate([started, values], axis=1), initial)[:, None]
    return np.clip(spread(values, values.ndim - 3), _LEAST_SHARE_OF_VARIATION * whole, whole)


def allowed_error(tolerance: Tolerance, fields: tuple[str, ...], scales: np.ndarray) -> np.ndarray:
    """In each field's units, for scales (..., fields). Infinite where nothing is asked."""
    by_share = np.full_like(scales, np.inf) if tolerance.share is None else tolerance.share * scales
    absolute = np.array([tolerance.absolute.get(name, np.nan) for name in fields])
    return np.where(np.isnan(absolute), by_share, absolute)


def profile_at(times: np.ndarray, known_times: np.ndarray, profile: np.ndarray) -> np.ndarray:
    """Interpolate (known times, fields) to (times, fields)."""
    return np.stack([np.interp(times, known_times, column) for column in profile.T], axis=-1)
