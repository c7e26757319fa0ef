"""Symmetric linear equations with steady coefficients, as decaying modes that are exact in time.

A load is cubic on each interval, as a history is between its knots, so each mode has the closed
form of `numerics.convolution`.
"""

from typing import Any, NamedTuple

import equinox as eqx

from kacflow.models.galerkin.formulas import InputValues, Values
from kacflow.models.galerkin.intervals import TimeIntervals, in_intervals, interval_of
from kacflow.models.galerkin.system import GalerkinSystem, stacked, weights_of
from kacflow.numerics.convolution import LOAD_POINTS, MIN_TIME_CONSTANT, interval_response
from kacflow.numerics.small_systems import multiply, pencil_modes, scan, solve


class _Modes(NamedTuple):
    """The modes of B inputs. Each array ends in an axis of B or 1."""

    constants: Any  # τ, (rank,)
    vectors: Any  # φ, (rank, rank)
    couplings: Any  # φᵀd for each load and lift, (rank, loads)
    overlap: Any  # S, (rank, lifts)

    def advanced(self, modes: Any, weights: Any, growth: Any, factors: list[Any], xp: Any) -> Any:
        """`weights` is (loads, 4, ..., B or 1), and `modes` (..., rank, B)."""
        at_points = (
            sum(factor * weights[j, p][..., None, :] for p, factor in enumerate(factors))
            for j in range(len(weights))
        )
        return modes + sum(
            map(xp.multiply, self.couplings.swapaxes(0, 1), at_points), growth * modes
        )

    def states(self, system: GalerkinSystem, modes: Any, known: Values, xp: Any) -> Any:
        """Return the states (R, times, B) of modes (rank, times, B)."""
        prescribed = weights_of(system.lifts, known, None, xp)
        modes = _product(self.vectors, modes, xp) - _product(self.overlap, prescribed, xp)
        return system.state(modes, known, xp)


class DecayingModes(eqx.Module):
    """The exact response to loads that are cubic on each interval. `shift` is σ."""

    intervals: TimeIntervals
    shift: float = eqx.field(static=True)

    def __call__(self, system: GalerkinSystem, inputs: InputValues, start: Any, times: Any) -> Any:
        """Return the states (R, times, B), from the initial shapes' coefficients `start`."""
        xp, (fixed, first) = inputs.xp, self.begin(system, inputs, start)

        def response(length: Any) -> tuple[Any, list[Any]]:
            return interval_response(length, fixed.constants, self.shift, xp)

        ends = self.intervals(inputs)
        lengths = xp.diff(ends, axis=0)
        shared = response(lengths[0]) if self.intervals.even else None

        def step(modes: Any, row: Any) -> tuple[Any, Any]:
            return fixed.advanced(modes, row[0], *(shared or response(row[1])), xp), (modes,)

        (history,) = scan(step, first, (_loads(system, inputs, ends[:-1], lengths), lengths), xp)
        index = interval_of(ends, times, xp)
        begin = in_intervals(ends, index, xp)
        length = xp.maximum(times[:, None] - begin, 0)
        before = in_intervals(history, index, xp).swapaxes(0, 1)
        last = xp.moveaxis(_loads(system, inputs, begin, length), 0, 2)
        modes = fixed.advanced(before, last, *response(length[:, None]), xp).swapaxes(0, 1)
        return fixed.states(system, modes, inputs.at(times[:, None]), xp)

    def begin(self, system: GalerkinSystem, inputs: InputValues, start: Any) -> tuple[Any, Any]:
        """Return what every step shares, and what the first one carries on from."""
        xp, rank, known = inputs.xp, system.rank, inputs.at_start()
        stiffness, mass = system.stiffness(known, None, xp), system.mass(known, None, xp)
        definite = stiffness[:, :rank] + self.shift * mass[:, :rank]
        constants, vectors = pencil_modes(mass[:, :rank], definite, xp)
        constants = xp.maximum(constants, MIN_TIME_CONSTANT)

        # w = a + S·g has no derivative of the prescribed values g in its equation.
        lifts = system.size - rank - len(start)
        overlap = solve(mass[:, :rank], mass[:, rank:], xp) if system.size > rank else mass[:, :0]
        of_lifts = stiffness[:, rank : rank + lifts] - _product(
            stiffness[:, :rank], overlap[:, :lifts], xp
        )
        drives = stacked([system.load.terms.transpose(1, 0, 2), of_lifts], xp, axis=1)
        couplings = -_product(vectors.swapaxes(0, 1), drives, xp)
        first = multiply(definite, multiply(overlap[:, lifts:], start, xp), xp)
        first = xp.broadcast_to(multiply(vectors.swapaxes(0, 1), first, xp), (rank, inputs.count))
        return _Modes(constants, vectors, couplings, overlap[:, :lifts]), first

    def advance(
        self, system: GalerkinSystem, inputs: InputValues, fixed: Any, carried: Any, ends: Any
    ) -> tuple[Any, Any]:
        """Step between two `ends` (2, 1). Return what is carried on, and the states (R, 1, B)."""
        xp, length = inputs.xp, ends[1:] - ends[:1]
        response = interval_response(length[0], fixed.constants, self.shift, xp)
        modes = fixed.advanced(carried, _loads(system, inputs, ends[:1], length)[0], *response, xp)
        return modes, fixed.states(system, modes[:, None], inputs.at(ends[1:]), xp)


def _loads(system: GalerkinSystem, inputs: InputValues, begin: Any, length: Any) -> Any:
    """Return (intervals, loads, 4, B or 1): each one's weight at the intervals' points."""
    xp, points = inputs.xp, LOAD_POINTS.astype(inputs.dtype)[:, None]
    at = inputs.at(begin[:, None] + length[:, None] * points)
    weights = weights_of(system.load.coefficients + system.lifts, at, None, xp)
    shape = (len(weights), len(begin), len(LOAD_POINTS), weights.shape[-1])
    return xp.broadcast_to(weights, shape).swapaxes(0, 1)


def _product(left: Any, right: Any, xp: Any) -> Any:
    """Return (m, n, B or 1) times (n, k, B or 1)."""
    if left.shape[-1] == 1:
        return xp.tensordot(left[..., 0], right, 1)
    return (left.transpose(2, 0, 1) @ right.transpose(2, 0, 1)).transpose(1, 2, 0)
