"""Norms, and the scales that turn an error into a relative error. Each is defined here once.

The definitions take arrays with quadrature weights, so they serve meshes, scattered points and
streamed batches alike. Below, ⟨u⟩ is a weighted mean, and ‖u‖ = √⟨u²⟩ is a root mean square.

A relative error is ‖error‖ / variation. Unlike ‖u‖, the variation does not depend on the zero of
the units, so kelvin and Celsius agree; and predicting no change never looks good beside it.
"""

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.defaults.pilot import MIN_VARIATION_FACTOR
from kacflow.numerics.namespace import as_array, namespace_of, searchsorted, take
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance
from kacflow.spaces.field import Field

Axes = int | tuple[int, ...] | None

ROUNDING = 1e-9  # what is smaller than this fraction of a quantity's size is taken for rounding


def mean(values: np.ndarray, weights: np.ndarray | None = None, axis: Axes = None) -> np.ndarray:
    """Return the weighted mean ⟨u⟩ = Σ wu / Σ w along `axis`, or of all the values.

    A vector of `weights` lies along the one `axis`. Any other array must broadcast to the values.
    """
    if weights is None:
        return as_array(namespace_of(values).mean(values, axis=axis))
    if weights.ndim == 1 and isinstance(axis, int):
        return np.asarray(np.moveaxis(values, axis, -1) @ weights / weights.sum())
    return np.asarray(np.average(values, axis, np.broadcast_to(weights, values.shape)))


def rms(values: np.ndarray, weights: np.ndarray | None = None, axis: Axes = None) -> np.ndarray:
    """Return the root mean square ‖u‖ = √⟨u²⟩. The arguments are those of `mean`.

    It composes: that of each snapshot's root mean square is the one over space and time.
    """
    xp = namespace_of(values)
    return as_array(xp.sqrt(mean(xp.square(values), weights, axis)))


def pooled_std(
    means: np.ndarray, stds: np.ndarray, weights: np.ndarray | None = None, *, axis: int
) -> np.ndarray:
    """Return ‖u − ⟨u⟩‖ over space and time, from each snapshot's mean m and standard deviation s.

    It is √(⟨s²⟩ + ⟨(m − ⟨m⟩)²⟩), the law of total variance, with the snapshots along `axis`.
    """
    drift = means - np.expand_dims(mean(means, weights, axis), axis)
    return np.asarray(np.hypot(rms(stds, weights, axis), rms(drift, weights, axis)))


def variation_from(
    std: np.ndarray, change: np.ndarray, rounding: np.ndarray | float = -np.inf
) -> np.ndarray:
    """Return the variation, min(‖u − ⟨u⟩‖, ‖u − u₀‖), from those two norms over space and time.

    A change from the initial values u₀ is ignored if it is NaN, or no larger than `rounding`.
    """
    return np.where((rounding < change) & (change < std), change, std)


def ensemble_variation(variations: np.ndarray, means: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the variation of many solutions together, (quantities,). It is never exactly zero.

    It is the root mean square of each solution's variation. For a quantity that is one number in
    each solution, it is the standard deviation of that number between them.

    Args:
        variations: Each solution's variation, (N, quantities).
        means: Each solution's mean over space and time, (N, quantities).
        sizes: The root mean square over everything, (quantities,).
    """
    within = rms(variations, axis=0)
    between = np.maximum(within, means.std(axis=0))
    floored = np.maximum(within, defaults.MIN_RISE_FRACTION * between)
    return np.asarray(np.where(within > ROUNDING * sizes, floored, between) + 1e-300)


def is_zero(
    sizes: np.ndarray,
    errors: np.ndarray,
    small: np.ndarray | None = None,
    ratio: float = defaults.ZERO_ERROR_RATIO,
) -> np.ndarray:
    """Return which fields are rightly zero: those that are `small` and have ‖u‖ ≤ ratio·‖error‖.

    All the arrays are (fields,). By default, small means rounding beside the largest field. That
    alone would condemn a field that is small only through its units.
    """
    if small is None:
        small = sizes <= ROUNDING * sizes.max()
    return np.asarray(small & (sizes <= ratio * errors))


def to_relative_errors(
    errors: np.ndarray, variations: np.ndarray, sizes: np.ndarray, zero: np.ndarray
) -> np.ndarray:
    """Return ‖error‖ / variation for each field and then each output. NaN where nothing varies.

    `sizes` are their root mean squares, and `zero` (fields,) marks the fields that are rightly
    zero.
    """
    fields = len(zero)
    with np.errstate(all="ignore"):
        relative = np.where(variations > 1e-11 * sizes + 1e-290, errors / variations, np.nan)
    of_fields, of_outputs = relative[:fields], relative[fields:]
    of_fields[zero] = np.nan
    # An output that is rightly zero or constant is rounding, or noise far below any error.
    is_tiny = sizes[fields:] < 1e-11 * sizes[:fields].max()
    is_noise = of_outputs > defaults.NOISE_ERROR_RATIO * np.nanmax([1, *of_fields])
    of_outputs[is_noise | (is_tiny & (of_outputs > defaults.NOISE_RTOL))] = np.nan
    return relative


def relative_l2(
    errors: np.ndarray, sizes: np.ndarray, zero: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the relative L² error that papers report, for each field and then each output.

    For a field it is ⟨‖error‖ / ‖u‖⟩ over the snapshots in which u is not zero. An output may pass
    through zero, so it has one ratio of norms over all the snapshots. NaN where u is rightly zero.

    Args:
        errors: Each snapshot's root mean square error, (N, times, quantities).
        sizes: The true root mean squares, of the same shape.
        zero: Which fields are rightly zero, (fields,).
        weights: The snapshots' weights, (N, times, 1).
    """
    overall = rms(sizes, weights, (0, 1))
    pooled = to_relative_errors(rms(errors, weights, (0, 1)), overall, overall, zero)
    counted = sizes > ROUNDING * overall
    ratios = np.divide(errors, sizes, out=np.zeros_like(errors), where=counted)
    means = mean(ratios, weights, (0, 1)) / (mean(counted, weights, (0, 1)) + 1e-300)
    is_field = np.arange(len(overall)) < len(zero)
    return np.where(is_field & np.isfinite(pooled), means, pooled)


def variation(solution: Field, initial: Field, weights: np.ndarray | None = None) -> np.ndarray:
    """Return each solution's variation, (N, fields), in the fields' units. It is never zero.

    `solution` is (N, times, fields), `initial` (N, fields), and the times' `weights` (N, times).
    """
    weights = None if weights is None else weights[..., None]
    means = solution.mean()
    std = pooled_std(means, solution.std(), weights, axis=1)
    change = rms(solution.distance(initial[:, None]), weights, axis=1)
    floor = 1e-12 * np.abs(mean(means, weights, axis=1)) + 1e-300
    return np.asarray(variation_from(std, change) + floor)


def variation_since_start(solution: Field, initial: Field) -> np.ndarray:
    """Return `variation` with the initial snapshot counted, since a lone later one may be flat."""
    if not solution.discretisation.domain.steady:
        start = initial.resize(solution.shape).coefficients[:, None]
        solution = solution.with_coefficients(np.hstack([start, solution.coefficients]))
    return variation(solution, initial)


def snapshot_scales(solution: Field, initial: Field) -> np.ndarray:
    """Return the scale of each snapshot for a relative tolerance, (N, times, fields).

    It is the variation, or the snapshot's own standard deviation where the field has flattened out.
    """
    if solution.discretisation.domain.steady:
        return np.asarray(solution.std() + 1e-7 * solution.rms())
    overall = variation_since_start(solution, initial)[:, None]
    return np.clip(solution.std(), defaults.MIN_SNAPSHOT_SCALE * overall, overall)


def variation_factor(std: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """Return (N, times, 1): by how much a mesh's error exceeds that in a typical solution.

    It grows with the load, as a solution's standard deviation (N, times, fields) does. `typical`
    is (times, fields), and infinite for a field that does not count.
    """
    factors = namespace_of(std, typical).hypot(std / typical, MIN_VARIATION_FACTOR)
    return as_array(factors.max(-1, keepdims=True))


def allowed_error(tolerance: Tolerance, fields: tuple[str, ...], scales: np.ndarray) -> np.ndarray:
    """Return the error that a tolerance allows, in the fields' units, for scales (..., fields).

    A field's absolute tolerance overrides the relative one. With neither, the result is infinite.
    """
    rtol = tolerance.relative
    relative = np.full_like(scales, np.inf) if rtol is None else rtol * scales
    absolute = np.array([tolerance.absolute.get(name, np.nan) for name in fields])
    return np.where(np.isnan(absolute), relative, absolute)


def is_within_tolerance(problem: Problem, errors: np.ndarray, variations: np.ndarray) -> bool:
    """Return whether the problem has a tolerance and its fields meet it. Outputs are ignored."""
    tolerance, count = problem.settings.tolerance, len(problem.fields)
    return tolerance is not None and bool(
        np.all(errors[:count] <= allowed_error(tolerance, problem.fields, variations[:count]))
    )


def interpolate_profile(
    times: np.ndarray, known_times: np.ndarray, profile: np.ndarray
) -> np.ndarray:
    """Interpolate a norm's profile in time linearly: (known times, fields) to (times, fields)."""
    xp, last = namespace_of(times), len(known_times) - 1
    after = xp.minimum(searchsorted(known_times, times), last)
    before = xp.maximum(after - 1, 0)
    start, end = take(known_times, before), take(known_times, after)
    fractions = ((times - start) / xp.where(end > start, end - start, 1))[..., None]
    first, second = take(profile, before), take(profile, after)
    with np.errstate(invalid="ignore"):  # a profile may be infinite
        between = first + fractions * (second - first)
    return as_array(
        xp.where(
            (fractions >= 1) | (first == second), second, xp.where(fractions <= 0, first, between)
        )
    )
