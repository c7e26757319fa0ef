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
from kacflow.space import fourier
from kacflow.space.base import Space
from kacflow.space.grid import Shape
from kacflow.space.lattice import Lattices, Line
from kacflow.space.nodal import apply
from kacflow.space.points import NEAR, Points
from kacflow.space.prior import regress
from kacflow.space.scattered import scattered_matrix

_WIDEST_GAP = 0.25  # of an axis
_MOST_REGRESSED = 20_000  # scattered points; more need no help from the family

Examples = Callable[[], np.ndarray]


@dataclass(frozen=True, eq=False)
class Lifted:
    values: np.ndarray  # (N, *shape)
    doubt: np.ndarray  # (N,): the expected root mean square error
    gap: float  # the widest between the points, as a share of the domain


def lift(
    values: np.ndarray,
    points: Points,
    space: Space,
    name: str,
    examples: Examples | None = None,
    fine_enough: Shape | None = None,
) -> Lifted:
    """`examples` draws from the family. It is called only where the points need its help."""
    if len(space.domain.axes) > 1 and (points.scattered or space.dimensions == 1):
        return _from_scattered(
            values.reshape(len(values), -1), points, space, name, examples, fine_enough
        )
    variances, widest = np.zeros(len(values)), 0.0
    for index, (axis, phases) in enumerate(zip(space.domain.axes, points.phases(), strict=True)):
        periodic = axis in space.domain.periodic
        phases, lines, gap = _in_order(
            phases, np.moveaxis(values, index + 1, -1), periodic, axis, name
        )
        least = fine_enough[index] if fine_enough else 0
        along = (
            _Elements(space.lines[index], least) if isinstance(space, Lattices) else _Waves(least)
        )
        if examples and along.needs_help(phases):
            rows = np.moveaxis(examples(), index + 1, -1)
            lines, variance = _with_family(along, phases, lines, rows.reshape(-1, rows.shape[-1]))
        else:
            lines, variance = along.interpolate(phases, lines)
        variances += variance.reshape(len(values), -1).mean(axis=1)
        values, widest = np.moveaxis(lines, -1, index + 1), max(widest, gap)
    return Lifted(values, np.sqrt(variances), widest)


def _in_order(
    phases: np.ndarray, lines: np.ndarray, periodic: bool, axis: str, name: str
) -> tuple[np.ndarray, np.ndarray, float]:
    """Sorted, and without a last point that repeats the first of a period; and the widest gap."""
    order = np.argsort(phases)
    phases, lines = phases[order], lines[..., order]
    if periodic and phases[-1] - phases[0] > 1 - 2 * NEAR:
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
    if (gap := float(np.diff(around).max())) > _WIDEST_GAP + NEAR or len(phases) < 4:
        raise _sparse(f"The points of '{axis}'", gap, name)
    if len(phases) > limits.AXIS_POINTS:
        raise InputError(f"'{axis}' has more points than the limit of {limits.AXIS_POINTS}.")
    return phases, lines, gap


def _sparse(points: str, gap: float, name: str) -> InputError:
    return InputError(
        f"{points} leave {min(gap, 1):.0%} of the domain without a value of {name}. Are they in "
        "the problem's units?"
    )


@dataclass(frozen=True)
class _Waves:
    """A periodic axis of an even grid."""

    least: int

    def needs_help(self, phases: np.ndarray) -> bool:
        return len(phases) < self.least or fourier.even_shift(phases) is None

    def at(self, lines: np.ndarray, phases: np.ndarray) -> np.ndarray:
        return fourier.at_phases(lines, [phases], scattered=False)

    def resize(self, lines: np.ndarray, size: int) -> np.ndarray:
        return fourier.resize(lines, (size,))

    def interpolate(self, phases: np.ndarray, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lines on an even grid, and the variance of each one's error."""
        if (shift := fourier.even_shift(phases)) is not None:
            # Once shifted, a Nyquist mode has a sine part, which needs more room.
            size = fourier.quick_size(len(phases) + 1) if shift else len(phases)
            return fourier.resize_axis(lines, -1, size, -shift), np.zeros(lines.shape[:-1])
        size = min(fourier.quick_size(2 * len(phases)), limits.AXIS_POINTS)
        return _by_splines(phases, lines, np.arange(size) / size, periodic=True)


@dataclass(frozen=True)
class _Elements:
    """An axis of a lattice."""

    line: Line
    least: int

    def needs_help(self, phases: np.ndarray) -> bool:
        return len(phases) <= 1024 and not self._are_nodes(phases)

    def _are_nodes(self, phases: np.ndarray) -> bool:
        """Whether these are the model's own points, so that the values need no filling in."""
        return len(phases) == self.least and np.allclose(
            phases, self.line.nodes(self.least), 0, NEAR
        )

    def at(self, lines: np.ndarray, phases: np.ndarray) -> np.ndarray:
        return apply(self.line.matrix(lines.shape[-1], phases), lines)

    def resize(self, lines: np.ndarray, size: int) -> np.ndarray:
        return self.line.resize(lines, -1, size)

    def interpolate(self, phases: np.ndarray, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._are_nodes(phases):
            return lines, np.zeros(lines.shape[:-1])
        size = (
            self.least
            if self.least >= 2 * len(phases)
            else self.line.fit(min(2 * len(phases) - 2, limits.AXIS_POINTS // 2))
        )
        return _by_splines(
            phases, lines, self.line.nodes(max(size, self.least)), self.line.periodic
        )


def _by_splines(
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


def _with_family(
    along: _Waves | _Elements, phases: np.ndarray, lines: np.ndarray, examples: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    fit, unexplained, unseen = regress(lines, examples, lambda modes: along.at(modes, phases))
    rest, variance = along.interpolate(phases, unexplained)
    size = max(fit.shape[-1], rest.shape[-1])
    return along.resize(fit, size) + along.resize(rest, size), variance + unseen


def _from_scattered(
    values: np.ndarray,
    points: Points,
    space: Space,
    name: str,
    examples: Examples | None,
    fine_enough: Shape | None,
) -> Lifted:
    given = Points.from_list(points.domain, points.listed())
    if fine_enough and np.array_equal(given.listed(), space.points(fine_enough).listed()):
        return Lifted(values.reshape(-1, *fine_enough), np.zeros(len(values)), 0.0)
    shape = fine_enough or space.coarsest
    wanted = values.shape[1] * (0.7 if fine_enough else 2)
    while math.prod(shape) < min(wanted, limits.ELEMENT_NODES[len(space.domain.axes)] / 4):
        shape = space.finer(shape)
    quadratic, gap = scattered_matrix(given, space.points(shape), 2)
    if gap > 2 * _WIDEST_GAP or values.shape[1] < 16:
        raise _sparse("The points", gap, name)
    linear, _ = scattered_matrix(given, space.points(shape), 1)
    fit, unseen = np.zeros(1), np.zeros(1)
    if examples and values.shape[1] <= _MOST_REGRESSED:
        drawn = examples()
        own = drawn.shape[1:]
        fit, values, unseen = regress(
            values, drawn.reshape(len(drawn), -1), lambda m: space.at(m.reshape(-1, *own), given)
        )
        fit = space.resize(fit.reshape(-1, *own), shape)
    rest, change = (apply(m, values).reshape(-1, *shape) for m in (quadratic, quadratic - linear))
    return Lifted(fit + rest, np.sqrt(unseen + space.rms(change) ** 2), gap)
