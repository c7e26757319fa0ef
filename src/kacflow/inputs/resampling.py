"""From a user's points, of any number and spacing, into a space, with what that leaves in doubt.

An even periodic grid that is fine enough means its trigonometric interpolant. Otherwise values are
filled in by regression on the family's own covariance. What the family does not explain is then
interpolated, so outsiders survive too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.inputs.kriging import gp_regression
from kacflow.inputs.scattered import scattered_matrix
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.field import Field, Space
from kacflow.spaces.fourier import interpolation
from kacflow.spaces.grid import Shape
from kacflow.spaces.lagrange.discretisation import apply_sparse
from kacflow.spaces.lagrange.tensor_product import IntervalMesh, TensorProductDiscretisation
from kacflow.spaces.points import Points

_MAX_GAP = 0.25  # of an axis
_MAX_REGRESSION_POINTS = 20_000  # scattered points; more need no help from the family

PriorSampler = Callable[[], np.ndarray]


@dataclass(frozen=True, eq=False)
class Interpolant:
    values: np.ndarray  # (N, *shape)
    interpolation_error: np.ndarray  # (N,): the expected root mean square error
    max_gap: float  # the widest between the points, as a share of the domain


def interpolate_to_space(
    values: np.ndarray,
    points: Points,
    discretisation: Discretisation,
    name: str,
    examples: PriorSampler | None = None,
    fine_enough: Shape | None = None,
) -> Interpolant:
    """`examples` draws from the family. It is called only where the points need its help."""
    if len(discretisation.domain.axes) > 1 and (points.scattered or discretisation.ndim == 1):
        return _from_scattered(
            values.reshape(len(values), -1), points, discretisation, name, examples, fine_enough
        )
    variances, widest = np.zeros(len(values)), 0.0
    for index, (axis, phases) in enumerate(
        zip(discretisation.domain.axes, points.unit_coordinates(), strict=True)
    ):
        periodic = axis in discretisation.domain.periodic
        phases, lines, gap = _sort_axis(
            phases, np.moveaxis(values, index + 1, -1), periodic, axis, name
        )
        least = fine_enough[index] if fine_enough else 0
        along = (
            _ElementAxis(discretisation.lines[index], least)
            if isinstance(discretisation, TensorProductDiscretisation)
            else _FourierAxis(least)
        )
        if examples and along.needs_prior(phases):
            rows = np.moveaxis(examples(), index + 1, -1)
            lines, variance = _interpolate_with_prior(
                along, phases, lines, rows.reshape(-1, rows.shape[-1])
            )
        else:
            lines, variance = along.interpolate(phases, lines)
        variances += variance.reshape(len(values), -1).mean(axis=1)
        values, widest = np.moveaxis(lines, -1, index + 1), max(widest, gap)
    return Interpolant(values, np.sqrt(variances), widest)


def _sort_axis(
    phases: np.ndarray, lines: np.ndarray, periodic: bool, axis: str, name: str
) -> tuple[np.ndarray, np.ndarray, float]:
    """Sorted, and without a last point that repeats the first of a period; and the widest gap."""
    order = np.argsort(phases)
    phases, lines = phases[order], lines[..., order]
    if periodic and phases[-1] - phases[0] > 1 - 2 * COORDINATE_RTOL:
        mismatch = np.abs(lines[..., -1] - lines[..., 0]).reshape(len(lines), -1).max(axis=1)
        if (mismatch > 1e-2 * np.ptp(lines.reshape(len(lines), -1), axis=1)).any():
            raise InputError(
                f"{name} differs by {mismatch.max():g} between the two ends of {axis}, which are "
                "one point on a periodic domain. If the values are on an even grid that stops "
                f"short of the end, make {axis} with endpoint=False."
            )
        phases, lines = phases[:-1], lines[..., :-1]
    if len(phases) > 1 and np.diff(phases).min() <= 0:
        raise InputError(f"The coordinate '{axis}' has the same point twice.")
    around = [*phases, phases[0] + 1] if periodic else [0, *phases, 1]
    if (gap := float(np.diff(around).max())) > _MAX_GAP + COORDINATE_RTOL or len(phases) < 4:
        raise _too_sparse_error(f"The points of '{axis}'", gap, name)
    if len(phases) > limits.AXIS_POINTS:
        raise InputError(f"'{axis}' has more points than the limit of {limits.AXIS_POINTS}.")
    return phases, lines, gap


def _too_sparse_error(points: str, gap: float, name: str) -> InputError:
    return InputError(
        f"{points} leave {min(gap, 1):.0%} of the domain without a value of {name}. Are they in "
        "the problem's units?"
    )


@dataclass(frozen=True)
class _FourierAxis:
    """A periodic axis of an even grid."""

    min_size: int

    def needs_prior(self, phases: np.ndarray) -> bool:
        return len(phases) < self.min_size or interpolation.uniform_shift(phases) is None

    def at(self, lines: np.ndarray, phases: np.ndarray) -> np.ndarray:
        return interpolation.fourier_interpolate(lines, [phases], scattered=False)

    def resize(self, lines: np.ndarray, size: int) -> np.ndarray:
        return interpolation.resize(lines, (size,))

    def interpolate(self, phases: np.ndarray, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lines on an even grid, and the variance of each one's error."""
        if (shift := interpolation.uniform_shift(phases)) is not None:
            # Once shifted, a Nyquist mode has a sine part, which needs more room.
            size = interpolation.fast_fft_size(len(phases) + 1) if shift else len(phases)
            return interpolation.resize_axis(lines, -1, size, -shift), np.zeros(lines.shape[:-1])
        size = min(interpolation.fast_fft_size(2 * len(phases)), limits.AXIS_POINTS)
        return _interpolate_splines(phases, lines, np.arange(size) / size, periodic=True)


@dataclass(frozen=True)
class _ElementAxis:
    """An axis of a lattice."""

    line: IntervalMesh
    min_size: int

    def needs_prior(self, phases: np.ndarray) -> bool:
        return len(phases) <= 1024 and not self._are_nodes(phases)

    def _are_nodes(self, phases: np.ndarray) -> bool:
        """Whether these are the model's own points, so that the values need no filling in."""
        return len(phases) == self.min_size and np.allclose(
            phases, self.line.nodes(self.min_size), 0, COORDINATE_RTOL
        )

    def at(self, lines: np.ndarray, phases: np.ndarray) -> np.ndarray:
        return apply_sparse(self.line.interpolation_matrix(lines.shape[-1], phases), lines)

    def resize(self, lines: np.ndarray, size: int) -> np.ndarray:
        return self.line.resize(lines, -1, size)

    def interpolate(self, phases: np.ndarray, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._are_nodes(phases):
            return lines, np.zeros(lines.shape[:-1])
        size = (
            self.min_size
            if self.min_size >= 2 * len(phases)
            else self.line.fit_size(min(2 * len(phases) - 2, limits.AXIS_POINTS // 2))
        )
        return _interpolate_splines(
            phases, lines, self.line.nodes(max(size, self.min_size)), self.line.periodic
        )


def _interpolate_splines(
    phases: np.ndarray, lines: np.ndarray, wanted: np.ndarray, periodic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The values, and the mean square of how a spline of lower degree differs."""
    from scipy.interpolate import make_interp_spline  # slow to import, and seldom needed

    if periodic:
        wanted = phases[0] + (wanted - phases[0]) % 1
        phases = np.append(phases, phases[0] + 1)
        lines = np.concatenate([lines, lines[..., :1]], -1)
    else:  # a polynomial runs wild more than a spacing beyond the last point
        wanted = np.clip(wanted, 2 * phases[0] - phases[1], 2 * phases[-1] - phases[-2])
    ends = "periodic" if periodic else None
    cubic, quadratic = (
        make_interp_spline(phases, lines, k, bc_type=ends, axis=-1)(wanted) for k in (3, 2)
    )
    return cubic, np.mean((cubic - quadratic) ** 2, axis=-1)


def _interpolate_with_prior(
    along: _FourierAxis | _ElementAxis, phases: np.ndarray, lines: np.ndarray, examples: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    fit, unexplained, unseen = gp_regression(lines, examples, lambda modes: along.at(modes, phases))
    rest, variance = along.interpolate(phases, unexplained)
    size = max(fit.shape[-1], rest.shape[-1])
    return along.resize(fit, size) + along.resize(rest, size), variance + unseen


def _from_scattered(
    values: np.ndarray,
    points: Points,
    discretisation: Discretisation,
    name: str,
    examples: PriorSampler | None,
    fine_enough: Shape | None,
) -> Interpolant:
    given = Points.from_array(points.domain, points.to_array())
    if fine_enough and np.array_equal(
        given.to_array(), discretisation.points(fine_enough).to_array()
    ):
        return Interpolant(values.reshape(-1, *fine_enough), np.zeros(len(values)), 0.0)
    shape = fine_enough or discretisation.coarsest_shape
    wanted = values.shape[1] * (0.7 if fine_enough else 2)
    while math.prod(shape) < min(wanted, limits.ELEMENT_NODES[len(discretisation.domain.axes)] / 4):
        shape = discretisation.finer_shape(shape)
    quadratic, gap = scattered_matrix(given, discretisation.points(shape), 2)
    if gap > 2 * _MAX_GAP or values.shape[1] < 16:
        raise _too_sparse_error("The points", gap, name)
    linear, _ = scattered_matrix(given, discretisation.points(shape), 1)
    fit, unseen = np.zeros(1), np.zeros(1)
    if examples and values.shape[1] <= _MAX_REGRESSION_POINTS:
        drawn = examples()
        own = drawn.shape[1:]
        fit, values, unseen = gp_regression(
            values,
            drawn.reshape(len(drawn), -1),
            lambda m: discretisation.interpolate(m.reshape(-1, *own), given),
        )
        fit = discretisation.resize(fit.reshape(-1, *own), shape)
    rest, change = (
        apply_sparse(m, values).reshape(-1, *shape) for m in (quadratic, quadratic - linear)
    )
    return Interpolant(
        fit + rest, np.sqrt(unseen + Field(Space(discretisation, shape), change).rms() ** 2), gap
    )
