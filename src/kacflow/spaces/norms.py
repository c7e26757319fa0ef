"""How much a solution varies: the yardstick that turns an error into a share."""

import numpy as np

from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance
from kacflow.spaces.field import Field

FAILURE_THRESHOLD = (
    0.2  # an error, as a share of how a field varies, at which the answer is of no use
)
_MIN_VARIATION_FRACTION = 0.01


def variation(solution: Field, initial: Field, weights: np.ndarray | None = None) -> np.ndarray:
    """Return how much each field varies, (N, fields), in its own units.

    `solution` is (N, times, fields), `initial` (N, fields), and the times' `weights` (N, times).
    It is the standard deviation over space and time, so that kelvin and Celsius agree, or the
    change from the start where that is less, so that predicting no change never looks good.
    """
    means = solution.mean()
    weighted = None if weights is None else np.broadcast_to(weights[..., None], means.shape)

    def over_time(quantity: np.ndarray) -> np.ndarray:
        return np.average(quantity, axis=1, weights=weighted)

    drift = over_time((means - over_time(means)[:, None]) ** 2)
    deviation = np.sqrt(over_time(solution.std() ** 2) + drift)
    change = np.sqrt(over_time(solution.distance(initial[:, None]) ** 2))
    return np.minimum(deviation, change) + 1e-12 * np.abs(over_time(means)) + 1e-300


def variation_since_start(solution: Field, initial: Field) -> np.ndarray:
    """Return `variation` with the initial snapshot counted, since one later one may be flat."""
    if not solution.discretisation.domain.steady:
        start = initial.resize(solution.shape).coefficients[:, None]
        solution = solution.with_coefficients(np.hstack([start, solution.coefficients]))
    return variation(solution, initial)


def snapshot_scales(solution: Field, initial: Field) -> np.ndarray:
    """Return (N, times, fields): the variation, or less where the field has flattened out."""
    if solution.discretisation.domain.steady:
        return np.asarray(solution.std() + 1e-7 * solution.rms())
    whole = variation_since_start(solution, initial)[:, None]
    return np.clip(solution.std(), _MIN_VARIATION_FRACTION * whole, whole)


def is_zero_field(solution: Field, errors: np.ndarray) -> np.ndarray:
    """Return (fields,): whether each is rightly zero, given its errors (N, times, fields).

    Such a field is only rounding: it is far smaller than another, and solves differ on it.
    """
    sizes = solution.rms().max(axis=(0, 1))
    return np.asarray((sizes <= 1e-9 * sizes.max()) & (sizes <= 10 * errors.max(axis=(0, 1))))


def to_relative_errors(
    errors: np.ndarray, variations: np.ndarray, sizes: np.ndarray, zero: np.ndarray
) -> np.ndarray:
    """Errors over variations, for each field and then each output. NaN where nothing varies.

    `sizes` are their root mean squares, and `zero` marks the fields that are rightly zero.
    """
    fields = len(zero)
    with np.errstate(all="ignore"):
        shares = np.where(variations > 1e-11 * sizes + 1e-290, errors / variations, np.nan)
    shares[:fields][zero] = np.nan
    # An output that is rightly zero or constant is rounding, or noise far below any error.
    is_noise = shares[fields:] > 10 * np.nanmax([1, *shares[:fields]])
    is_noise |= (shares[fields:] > 0.01) & (sizes[fields:] < 1e-11 * sizes[:fields].max())
    shares[fields:][is_noise] = np.nan
    return shares


def allowed_error(tolerance: Tolerance, fields: tuple[str, ...], scales: np.ndarray) -> np.ndarray:
    """In each field's units, for scales (..., fields). Infinite where nothing is asked."""
    by_share = (
        np.full_like(scales, np.inf) if tolerance.relative is None else tolerance.relative * scales
    )
    absolute = np.array([tolerance.absolute.get(name, np.nan) for name in fields])
    return np.where(np.isnan(absolute), by_share, absolute)


def is_within_tolerance(problem: Problem, errors: np.ndarray, variations: np.ndarray) -> bool:
    """Whether the problem has a tolerance, and the fields' errors meet it."""
    tolerance, count = problem.settings.tolerance, len(problem.fields)
    return tolerance is not None and bool(
        np.all(errors[:count] <= allowed_error(tolerance, problem.fields, variations[:count]))
    )


def interpolate_profile(
    times: np.ndarray, known_times: np.ndarray, profile: np.ndarray
) -> np.ndarray:
    """Interpolate (known times, fields) to (times, fields)."""
    return np.stack([np.interp(times, known_times, column) for column in profile.T], axis=-1)
