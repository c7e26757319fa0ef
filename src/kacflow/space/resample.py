"""From a user's grid, of any size and spacing, to an even one, with what that leaves in doubt.

An even grid that is fine enough means its trigonometric interpolant. Otherwise each axis is
filled in by regression on the family's own covariance, which can bridge a gap that a spline
cannot. What the family does not explain is then interpolated, so outsiders survive too.
"""

from collections.abc import Callable, Mapping

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.problem.domain import Domain
from kacflow.space import fourier
from kacflow.space.grid import Shape
from kacflow.space.points import NEAR, even_shift, phases_of, read_coordinate

_WIDEST_GAP = 0.25  # of the period
_NOISE_LEVELS = np.logspace(-9, 1, 21)  # relative to the family's leading mode


def lift(
    values: np.ndarray,
    coordinates: Mapping[str, np.ndarray],
    domain: Domain,
    name: str,
    examples: Callable[[], np.ndarray] | None = None,
    fine_enough: Shape | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """(N, *points) to (N, *even grid), and the expected root mean square error (N,) of that.

    `examples` draws from the family, on an even grid. It is called only if an axis is uneven,
    or has fewer points than `fine_enough`.
    """
    doubt = np.zeros(len(values))
    for index, (axis, span) in enumerate(domain.space.items()):
        phases = phases_of(read_coordinate(coordinates[axis], axis, domain), span)
        phases, lines = _one_period(phases, np.moveaxis(values, index + 1, -1), axis, name)
        coarse = fine_enough is not None and len(phases) < fine_enough[index]
        if examples and (coarse or even_shift(phases) is None):
            lines, variance = _regress(phases, lines, np.moveaxis(examples(), index + 1, -1))
        else:
            lines, variance = _interpolate(phases, lines)
        doubt += variance.reshape(len(values), -1).mean(axis=1)
        values = np.moveaxis(lines, -1, index + 1)
    return values, np.sqrt(doubt)


def _one_period(
    phases: np.ndarray, lines: np.ndarray, axis: str, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted, and without a last point that repeats the first."""
    order = np.argsort(phases)
    phases, lines = phases[order], lines[..., order]
    if phases[-1] - phases[0] > 1 - 2 * NEAR:
        mismatch = np.abs(lines[..., -1] - lines[..., 0]).reshape(len(lines), -1).max(axis=1)
        if (mismatch > 1e-2 * np.ptp(lines.reshape(len(lines), -1), axis=1)).any():
            raise InputError(
                f"{name} differs by {mismatch.max():g} between the two ends of {axis}, which are "
                "one point on a periodic domain. If the values are on an even grid that stops "
                f"short of the end, make {axis} with endpoint=False."
            )
        phases, lines = phases[:-1], lines[..., :-1]
    gaps = np.diff(phases, append=phases[0] + 1)
    if gaps.min() <= 0:
        raise InputError(f"The coordinate '{axis}' has the same point twice.")
    if gaps.max() > _WIDEST_GAP + NEAR:
        raise InputError(
            f"The points of '{axis}' leave {gaps.max():.0%} of the domain without a value of "
            f"{name}. Are they in the problem's units?"
        )
    if len(phases) > limits.AXIS_POINTS:
        raise InputError(f"'{axis}' has more points than the limit of {limits.AXIS_POINTS}.")
    return phases, lines


def _interpolate(phases: np.ndarray, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lines on an even grid, and the variance of each one's error."""
    if (shift := even_shift(phases)) is not None:
        # Once shifted, a Nyquist mode has a sine part, which needs more room.
        size = fourier.quick_size(len(phases) + 1) if shift else len(phases)
        return fourier.resize_axis(lines, -1, size, -shift), np.zeros(lines.shape[:-1])
    from scipy.interpolate import make_interp_spline  # slow to import, and seldom needed

    knots = np.append(phases, phases[0] + 1)
    closed = np.concatenate([lines, lines[..., :1]], axis=-1)
    size = min(fourier.quick_size(2 * len(phases)), limits.AXIS_POINTS)
    even = phases[0] + (np.arange(size) / size - phases[0]) % 1
    cubic, quadratic = (
        make_interp_spline(knots, closed, degree, bc_type="periodic", axis=-1)(even)
        for degree in (3, 2)
    )
    return cubic, np.mean((cubic - quadratic) ** 2, axis=-1)


def _regress(
    phases: np.ndarray, lines: np.ndarray, examples: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The Gaussian posterior mean and variance, at each line's most likely amplitude and noise."""
    size, count = examples.shape[-1], len(phases)
    rows = examples.reshape(-1, size)
    offset = rows.mean()
    rows = rows - offset
    variances, directions = np.linalg.eigh(rows.T @ rows / len(rows) + np.mean(rows**2))
    kept = variances > 1e-14 * variances[-1]
    if not kept.any():
        return _interpolate(phases, lines)
    modes = directions[:, kept] * np.sqrt(variances[kept])
    seen = fourier.interpolation_matrix(size, phases) @ modes
    left, strength, right = np.linalg.svd(seen, full_matrices=False)

    centred = lines - offset
    observed = centred @ left
    unexplained = np.sum((centred - observed @ left.T) ** 2, axis=-1, keepdims=True)
    noises = (strength[0] * _NOISE_LEVELS) ** 2
    totals = strength[:, None] ** 2 + noises
    amplitudes = (observed**2 @ (1 / totals) + unexplained / noises) / count + 1e-300
    volumes = np.log(totals).sum(axis=0) + (count - len(strength)) * np.log(noises)
    best = np.argmin(count * np.log(amplitudes) + volumes, axis=-1)
    amplitude = np.take_along_axis(amplitudes, best[..., None], axis=-1)[..., 0]

    weight = strength**2 / totals.T[best]
    shapes = modes @ right.T
    fit = (observed * strength / totals.T[best]) @ shapes.T
    unseen = np.sum((modes - shapes @ right) ** 2) + (1 - weight) @ np.sum(shapes**2, axis=0)
    rest, variance = _interpolate(phases, centred - (observed * weight) @ left.T)
    common = (max(size, rest.shape[-1]),)
    total = offset + fourier.resize(fit, common) + fourier.resize(rest, common)
    return total, variance + amplitude * unseen / size
