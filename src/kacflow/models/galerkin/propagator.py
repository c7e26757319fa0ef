"""Linear equations with steady coefficients, advanced by the exponential of their matrix.

Each load is cubic on an interval, so it and its three derivatives join the state z, which
leaves M·ż + A·z = 0. One very short implicit step, squared again and again, is then exp(-t·M⁻¹A)
for 1, 2, 4, ... such steps. No wave is damped, M may be singular, and nothing need be symmetric.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from kacflow.defaults.waves import MAX_DERIVATIVE_GAIN
from kacflow.models.galerkin.formulas import InputValues
from kacflow.models.galerkin.intervals import TimeIntervals, in_intervals, interval_of
from kacflow.models.galerkin.system import GalerkinSystem, stacked, weights_of
from kacflow.numerics.convolution import LOAD_POINTS
from kacflow.numerics.small_systems import inverse, scan

_ORDERS = len(LOAD_POINTS)
_TO_DERIVATIVES = np.linalg.inv(np.vander(LOAD_POINTS, increasing=True) / [1, 1, 2, 6])
# The short step is the two-stage SDIRK method of second order, which is L-stable.
_DIAGONAL = 1 - math.sqrt(0.5)


class _Steps(NamedTuple):
    """Matrices (B or 1, n, n), each less the identity, so that float32 keeps slow modes."""

    doublings: Any  # of 1, 2, 4, ... short steps, stacked along a first axis
    restart: Any  # from M·z to the consistent state z

    def with_loads(self, states: Any, loads: Any) -> Any:
        """Return the consistent states (B, n, 1) whose last rows have jumped to these loads."""
        rank = states.shape[1] - loads.shape[1]
        return states + self.restart[..., rank:] @ (loads - states[:, rank:])

    def advanced(self, states: Any, count: Any, xp: Any) -> Any:
        """Return states (B, n, K) after counts (B or 1, K) of short steps, whole or not."""
        whole = xp.clip(xp.floor(count), 0, 2 ** len(self.doublings) - 1)
        sizes = 2.0 ** np.arange(len(self.doublings), dtype=states.dtype)
        bits = xp.floor(whole / sizes[:, None, None]) % 2

        def double(now: Any, row: Any) -> tuple[Any, Any]:
            now = now + row[1][:, None] * (row[0] @ now)
            return now, (now,)

        states = scan(double, states, (self.doublings, bits), xp)[0][-1]
        return states + (count - whole)[:, None] * (self.doublings[0] @ states)


class Propagator(eqx.Module):
    """The exact response to loads that are cubic on each interval.

    Each lift has a second shape, after all the lifts, whose coefficient is the rate of its own. It
    carries a moving wall's velocity.

    Attributes:
        count: No interval is longer than the span of time over this.
        depth: How many times that length is halved, to give the short step.
        algebraic: How many of the last modes are of fields with no time derivative of their own.
    """

    intervals: TimeIntervals
    count: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    algebraic: int = eqx.field(static=True)

    def __call__(self, system: GalerkinSystem, inputs: InputValues, start: Any, times: Any) -> Any:
        """Return the states (R, times, B), from the initial shapes' coefficients `start`."""
        xp, ends = inputs.xp, self.intervals(inputs)
        lengths = xp.diff(ends, axis=0) * self.count
        (steps, to_shapes), first = self.begin(system, inputs, start)

        def step(state: Any, row: Any) -> tuple[Any, Any]:
            state = steps.with_loads(state, row[0])
            if self.intervals.even:
                return state + steps.doublings[-1] @ state, (state,)
            return steps.advanced(state, row[1][:, None] * 2**self.depth, xp), (state,)

        (history,) = scan(step, first, (self._loads(system, inputs, ends), lengths), xp)
        index = interval_of(ends, times, xp)
        before = in_intervals(history[..., 0].swapaxes(1, 2), index, xp).transpose(2, 0, 1)
        elapsed = (times[:, None] - in_intervals(ends, index, xp)) * self.count
        states = steps.advanced(before, elapsed.T * 2**self.depth, xp)
        return (to_shapes @ states).transpose(1, 2, 0)

    def begin(self, system: GalerkinSystem, inputs: InputValues, start: Any) -> tuple[Any, Any]:
        """Return what every step shares, and what the first one carries on from."""
        xp, known = inputs.xp, inputs.at_start()
        mass = xp.moveaxis(system.mass(known, None, xp), -1, 0) * self.count
        stiffness = xp.moveaxis(system.stiffness(known, None, xp), -1, 0)
        extra = _ORDERS * sum(len(each.mixing) for each in system.lifts + system.load.coefficients)
        to_shapes = self._to_shapes(system, len(start), extra).astype(inputs.dtype)
        steps = self._steps(system, mass @ to_shapes, stiffness @ to_shapes, xp)
        stored = mass[..., system.size - len(start) :] @ start.T[..., None]
        first = steps.restart[..., : system.rank] @ stored
        return (steps, to_shapes), xp.broadcast_to(first, (inputs.count, *first.shape[1:]))

    def advance(
        self, system: GalerkinSystem, inputs: InputValues, fixed: Any, carried: Any, ends: Any
    ) -> tuple[Any, Any]:
        """Step between two `ends` (2, 1). Return what is carried on, and the states (R, 1, B)."""
        steps, to_shapes = fixed
        state = steps.with_loads(carried, self._loads(system, inputs, ends)[0])
        state = steps.advanced(state, (ends[1:] - ends[:1]) * self.count * 2**self.depth, inputs.xp)
        return state, (to_shapes @ state).transpose(1, 2, 0)

    def _loads(self, system: GalerkinSystem, inputs: InputValues, ends: Any) -> Any:
        """Return (intervals, B or 1, 4·loads, 1): their derivatives as each interval begins."""
        xp, lengths = inputs.xp, inputs.xp.diff(ends, axis=0)
        points = LOAD_POINTS.astype(inputs.dtype)[:, None]
        at = inputs.at(ends[:-1, None] + lengths[:, None] * points)
        weights = weights_of(system.lifts + system.load.coefficients, at, None, xp)
        weights = xp.broadcast_to(weights, (len(weights), len(lengths), _ORDERS, weights.shape[-1]))
        level = weights[:, :, :1]  # without it, a steady load's derivatives would be its rounding
        derivatives = _TO_DERIVATIVES.astype(inputs.dtype) @ (weights - level)
        orders = np.arange(_ORDERS, dtype=inputs.dtype)[:, None]
        gains = xp.maximum(lengths[:, None] * self.count, 1e-6) ** -orders
        derivatives = derivatives * xp.where(gains < MAX_DERIVATIVE_GAIN, gains, 0)
        by_load = (derivatives + level * (orders == 0)).transpose(1, 3, 0, 2)
        return by_load.reshape(*by_load.shape[:2], _ORDERS * len(weights), 1)

    def _to_shapes(self, system: GalerkinSystem, initial_count: int, extra: int) -> np.ndarray:
        """Return the map from z, which has so many `extra` rows, to the shapes' coefficients."""
        rank, lifts = system.rank, np.arange((system.size - system.rank - initial_count) // 2)
        matrix = np.zeros((system.size, rank + extra))
        matrix[:rank, :rank] = np.eye(rank)
        matrix[rank + lifts, rank + _ORDERS * lifts] = 1
        matrix[rank + len(lifts) + lifts, rank + _ORDERS * lifts + 1] = self.count
        return matrix

    def _steps(self, system: GalerkinSystem, mass: Any, stiffness: Any, xp: Any) -> _Steps:
        """Return the steps of z, from the modes' own rows (B or 1, rank, n) of M and A."""
        (rank, size), dtype, loads = mass.shape[1:], mass.dtype, system.load.terms[..., 0]
        extra = np.eye(size, dtype=dtype)[rank:]
        by_loads = extra[::_ORDERS][len(extra) // _ORDERS - len(loads) :]
        shift = np.roll(extra, 1, axis=1) * (np.arange(1, len(extra) + 1) % _ORDERS > 0)[:, None]
        short = _DIAGONAL / 2**self.depth

        def whole(top: Any, bottom: np.ndarray) -> Any:
            return xp.moveaxis(stacked([xp.moveaxis(top, 0, -1), bottom[..., None]], xp), -1, 0)

        stiffness = short * whole(stiffness + loads.T @ by_loads, -shift)
        matrix = whole(mass, extra) + stiffness
        rows = 1 / xp.abs(matrix).max(axis=2, keepdims=True)  # an algebraic row is tiny
        inverted = inverse(xp.moveaxis(rows * matrix, 0, -1), xp, definite=False)
        inverted = xp.moveaxis(inverted, -1, 0) * rows.mT
        change = inverted @ stiffness
        first = (1 + math.sqrt(2)) * change @ change - (2 + math.sqrt(2)) * change

        def double(each: Any, _: Any) -> tuple[Any, Any]:
            each = 2 * each + each @ each
            return each, (each,)

        (later,) = scan(double, first, (np.arange(self.depth),), xp)
        return _Steps(xp.concatenate([first[None], later]), inverted + change @ inverted)
