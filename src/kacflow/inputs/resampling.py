"""Resampling from a user's points, of any number and spacing, with an estimate of its error.

Values on a uniform periodic grid that is fine enough stand for their trigonometric interpolant.
Others are filled in by regression on the family's own covariance. What the family does not explain
is then interpolated, so that an input which is out of distribution survives too.
"""

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kacflow import limits
from kacflow.defaults import inputs as defaults
from kacflow.defaults.networks import MAX_FIT_CONDITION, MAX_MATRIX_POINTS
from kacflow.errors import InputError
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.inputs.kriging import gp_regression
from kacflow.inputs.scattered import scattered_matrix
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.field import Field, Space
from kacflow.spaces.fourier import interpolation
from kacflow.spaces.grid import Shape, fast_fft_size
from kacflow.spaces.lagrange.discretisation import apply_sparse
from kacflow.spaces.lagrange.tensor_product import IntervalMesh, TensorProductDiscretisation
from kacflow.spaces.points import Points

PriorSampler = Callable[[], np.ndarray]  # returns samples of the family, (samples, *shape)


@dataclass(frozen=True, eq=False)
class Interpolant:
    """Functions on a level of a discretisation, and how well the user's points fixed them."""

    values: np.ndarray  # (N, *shape)
    interpolation_error: np.ndarray  # (N,): the expected root mean square error
    max_gap: float  # the widest gap between the points, as a fraction of the domain


def interpolate_to_space(
    values: np.ndarray,
    points: Points,
    discretisation: Discretisation,
    name: str,
    prior: PriorSampler | None = None,
    fine_enough: Shape | None = None,
) -> Interpolant:
    """Resample functions onto a level that holds their detail. A grid is done axis by axis.

    Args:
        values: The functions, (N, *points.shape).
        points: Where they are given.
        discretisation: The hierarchy from which the level is chosen.
        name: What to call the functions in errors.
        prior: Samples their family. It is called only where the points need its help.
        fine_enough: A level that resolves the family, such as a surrogate's.

    Raises:
        InputError: The points repeat or leave a wide gap, or a periodic axis's ends differ.
    """
    domain = discretisation.domain
    if len(domain.axes) > 1 and (points.scattered or discretisation.ndim == 1):
        flat = values.reshape(len(values), -1)
        return _from_scattered(flat, points, discretisation, name, prior, fine_enough)
    variances, max_gap = np.zeros(len(values)), 0.0
    for index, (axis, fractions) in enumerate(
        zip(domain.axes, points.unit_coordinates(), strict=True)
    ):
        lines = np.moveaxis(values, index + 1, -1)
        fractions, lines, gap = _sort_axis(fractions, lines, axis in domain.periodic, axis, name)
        min_size = fine_enough[index] if fine_enough else 0
        along = (
            _ElementAxis(discretisation.lines[index], min_size)
            if isinstance(discretisation, TensorProductDiscretisation)
            else _FourierAxis(min_size)
        )
        if prior and along.needs_prior(fractions):
            examples = np.moveaxis(prior(), index + 1, -1)
            examples = examples.reshape(-1, examples.shape[-1])
            lines, variance = _interpolate_with_prior(along, fractions, lines, examples)
        else:
            lines, variance = along.interpolate(fractions, lines)
        variances += variance.reshape(len(values), -1).mean(axis=1)
        values, max_gap = np.moveaxis(lines, -1, index + 1), max(max_gap, gap)
    return Interpolant(values, np.sqrt(variances), max_gap)


def axis_matrix(
    fractions: np.ndarray, targets: np.ndarray, periodic: bool, max_mode: int, axis: str
) -> np.ndarray:
    """Return the matrix (targets, points) that interpolates along one axis, with no prior.

    On a periodic axis it fits as many Fourier modes as the points fix, up to `max_mode`, so that a
    wide gap is bridged as well as they allow. A cubic spline takes what is left.

    Raises:
        InputError: The points are too many, or leave a wide gap.
    """
    if len(fractions) > MAX_MATRIX_POINTS:
        raise InputError(
            f"The network runs on at most {MAX_MATRIX_POINTS} points along {axis}, unless "
            "they are an even grid from the start of a periodic axis."
        )
    wrapped = np.where(periodic & (fractions > 1 - COORDINATE_RTOL), 0, fractions)
    distinct, kept = np.unique(wrapped, return_index=True)
    lines = np.eye(len(fractions))[:, kept]
    _sort_axis(distinct, lines, False, axis, "the input")
    fit = np.zeros(1)
    if periodic:
        modes = _count_fixed_modes(distinct, max_mode)
        coefficients = lines @ np.linalg.pinv(_waves(distinct, modes)).T
        fit = coefficients @ _waves(targets, modes).T
        lines = lines - coefficients @ _waves(distinct, modes).T
    return np.asarray(fit + _interpolate_splines(distinct, lines, targets, periodic)[0]).T


def _waves(fractions: np.ndarray, highest: int) -> np.ndarray:
    angles = 2 * np.pi * np.outer(fractions, np.arange(highest + 1))
    return np.hstack([np.cos(angles), np.sin(angles[:, 1:])])


def _count_fixed_modes(fractions: np.ndarray, max_mode: int) -> int:
    """Return the highest mode up to which a least-squares fit at these points is well posed."""
    candidates = range(1, min(max_mode, (len(fractions) - 1) // 2) + 1)
    return bisect(candidates, MAX_FIT_CONDITION, key=lambda k: np.linalg.cond(_waves(fractions, k)))


def _sort_axis(
    fractions: np.ndarray, lines: np.ndarray, periodic: bool, axis: str, name: str
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the sorted points and values, less any repeat of a period, and the widest gap."""
    order = np.argsort(fractions)
    fractions, lines = fractions[order], lines[..., order]
    if periodic and fractions[-1] - fractions[0] > 1 - 2 * COORDINATE_RTOL:
        mismatch = np.abs(lines[..., -1] - lines[..., 0]).reshape(len(lines), -1).max(axis=1)
        ranges = np.ptp(lines.reshape(len(lines), -1), axis=1)
        if (mismatch > defaults.PERIODIC_MISMATCH_RTOL * ranges).any():
            raise InputError(
                f"{name} differs by {mismatch.max():g} between the two ends of {axis}, which are "
                "one point on a periodic domain. If the values are on an even grid that stops "
                f"short of the end, make {axis} with endpoint=False."
            )
        fractions, lines = fractions[:-1], lines[..., :-1]
    if len(fractions) > 1 and np.diff(fractions).min() <= 0:
        raise InputError(f"The coordinate '{axis}' has the same point twice.")
    around = [*fractions, fractions[0] + 1] if periodic else [0, *fractions, 1]
    gap = float(np.diff(around).max())
    if gap > defaults.MAX_GAP + COORDINATE_RTOL or len(fractions) < 4:
        raise _too_sparse_error(f"The points of '{axis}'", gap, name)
    if len(fractions) > limits.AXIS_POINTS:
        raise InputError(f"'{axis}' has more points than the limit of {limits.AXIS_POINTS}.")
    return fractions, lines, gap


def _too_sparse_error(points: str, gap: float, name: str) -> InputError:
    return InputError(
        f"{points} leave {min(gap, 1):.0%} of the domain without a value of {name}. Are they in "
        "the problem's units?"
    )


@dataclass(frozen=True)
class _FourierAxis:
    """Resamples along one axis of a Fourier grid, on which `min_size` points are enough."""

    min_size: int

    def needs_prior(self, fractions: np.ndarray) -> bool:
        return len(fractions) < self.min_size or interpolation.uniform_shift(fractions) is None

    def at(self, lines: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        return interpolation.fourier_interpolate(lines, [fractions], scattered=False)

    def resize(self, lines: np.ndarray, size: int) -> np.ndarray:
        return interpolation.resize(lines, (size,))

    def interpolate(
        self, fractions: np.ndarray, lines: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lines on a uniform grid, and the variance of each one's error."""
        if (shift := interpolation.uniform_shift(fractions)) is not None:
            # Once shifted, a Nyquist mode has a sine part, which needs more room.
            size = fast_fft_size(len(fractions) + 1) if shift else len(fractions)
            return interpolation.resize_axis(lines, -1, size, -shift), np.zeros(lines.shape[:-1])
        size = min(fast_fft_size(2 * len(fractions)), limits.AXIS_POINTS)
        return _interpolate_splines(fractions, lines, np.arange(size) / size, periodic=True)


@dataclass(frozen=True)
class _ElementAxis:
    """Resamples along one axis of a tensor-product mesh, on which `min_size` nodes are enough."""

    line: IntervalMesh
    min_size: int

    def needs_prior(self, fractions: np.ndarray) -> bool:
        return len(fractions) <= defaults.MAX_REGRESSION_AXIS_POINTS and not self._are_nodes(
            fractions
        )

    def _are_nodes(self, fractions: np.ndarray) -> bool:
        """Return whether these are the surrogate's own nodes, which need no filling in."""
        if len(fractions) != self.min_size:
            return False
        return np.allclose(fractions, self.line.nodes(self.min_size), 0, COORDINATE_RTOL)

    def at(self, lines: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        return apply_sparse(self.line.interpolation_matrix(lines.shape[-1], fractions), lines)

    def resize(self, lines: np.ndarray, size: int) -> np.ndarray:
        return self.line.resize(lines, -1, size)

    def interpolate(
        self, fractions: np.ndarray, lines: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lines at a mesh's nodes, and the variance of each one's error."""
        if self._are_nodes(fractions):
            return lines, np.zeros(lines.shape[:-1])
        size = (
            self.min_size
            if self.min_size >= 2 * len(fractions)
            else self.line.fit_size(min(2 * len(fractions) - 2, limits.AXIS_POINTS // 2))
        )
        nodes = self.line.nodes(max(size, self.min_size))
        return _interpolate_splines(fractions, lines, nodes, self.line.periodic)


def _interpolate_splines(
    fractions: np.ndarray, lines: np.ndarray, targets: np.ndarray, periodic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return a cubic spline at the targets, and its mean square difference from a quadratic one."""
    from scipy.interpolate import make_interp_spline  # slow to import, and seldom needed

    if periodic:
        targets = fractions[0] + (targets - fractions[0]) % 1
        fractions = np.append(fractions, fractions[0] + 1)
        lines = np.concatenate([lines, lines[..., :1]], -1)
    else:  # a polynomial runs wild more than a spacing beyond the last point
        targets = np.clip(
            targets, 2 * fractions[0] - fractions[1], 2 * fractions[-1] - fractions[-2]
        )
    ends = "periodic" if periodic else None
    cubic, quadratic = (
        make_interp_spline(fractions, lines, k, bc_type=ends, axis=-1)(targets) for k in (3, 2)
    )
    return cubic, np.mean((cubic - quadratic) ** 2, axis=-1)


def _interpolate_with_prior(
    along: _FourierAxis | _ElementAxis,
    fractions: np.ndarray,
    lines: np.ndarray,
    examples: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mean plus its interpolated residual, and the variance of the error."""
    fit, residual, fit_variance = gp_regression(
        lines, examples, lambda modes: along.at(modes, fractions)
    )
    rest, rest_variance = along.interpolate(fractions, residual)
    size = max(fit.shape[-1], rest.shape[-1])
    return along.resize(fit, size) + along.resize(rest, size), rest_variance + fit_variance


def _from_scattered(
    values: np.ndarray,
    points: Points,
    discretisation: Discretisation,
    name: str,
    prior: PriorSampler | None,
    fine_enough: Shape | None,
) -> Interpolant:
    """Resample values (N, points) by local splines, whose degrees 1 and 2 differ by the error."""
    rows = points.to_array()
    source = Points.from_array(points.domain, rows)
    if fine_enough and np.array_equal(rows, discretisation.points(fine_enough).to_array()):
        return Interpolant(values.reshape(-1, *fine_enough), np.zeros(len(values)), 0.0)
    shape = _shape_for_scattered(discretisation, values.shape[1], fine_enough)
    quadratic, gap = scattered_matrix(source, discretisation.points(shape), 2)
    if gap > 2 * defaults.MAX_GAP or values.shape[1] < 16:
        raise _too_sparse_error("The points", gap, name)
    linear, _ = scattered_matrix(source, discretisation.points(shape), 1)
    fit, fit_variance = np.zeros(1), np.zeros(1)
    if prior and values.shape[1] <= defaults.MAX_REGRESSION_POINTS:
        examples = prior()
        prior_shape = examples.shape[1:]
        fit, values, fit_variance = gp_regression(
            values,
            examples.reshape(len(examples), -1),
            lambda modes: discretisation.interpolate(modes.reshape(-1, *prior_shape), source),
        )
        fit = discretisation.resize(fit.reshape(-1, *prior_shape), shape)
    rest = apply_sparse(quadratic, values).reshape(-1, *shape)
    change = apply_sparse(quadratic - linear, values).reshape(-1, *shape)
    rest_variance = Field(Space(discretisation, shape), change).rms() ** 2
    return Interpolant(fit + rest, np.sqrt(fit_variance + rest_variance), gap)


def _shape_for_scattered(
    discretisation: Discretisation, count: int, fine_enough: Shape | None
) -> Shape:
    """Return a level with enough nodes to keep the detail of `count` scattered points."""
    ratio = defaults.NODES_PER_POINT_FOR_SURROGATE if fine_enough else defaults.NODES_PER_POINT
    min_nodes = min(count * ratio, limits.ELEMENT_NODES[len(discretisation.domain.axes)] / 4)
    shape = fine_enough or discretisation.any_shape
    while math.prod(shape) < min_nodes:
        shape = discretisation.oversampled_shape(shape)
    return shape
