"""Implicit time steps on the projected equations, where they have no decaying modes.

The method is Alexander's three-stage SDIRK, which is L-stable and of third order. Its stages share
a matrix, and its last stage is the step's result.
"""

from typing import Any

import equinox as eqx
import numpy as np

from kacflow.defaults import reduced_basis as defaults
from kacflow.models.galerkin.algebraic import consistent_start, with_multipliers
from kacflow.models.galerkin.formulas import InputValues
from kacflow.models.galerkin.intervals import TimeIntervals, in_intervals, interval_of
from kacflow.models.galerkin.system import GalerkinSystem, stacked
from kacflow.numerics.small_systems import inverse, multiply, scan, solve

_DIAGONAL = 0.435866521508459
_TABLEAU = (
    (),
    ((1 - _DIAGONAL) / 2,),
    (-(6 * _DIAGONAL**2 - 16 * _DIAGONAL + 1) / 4, (6 * _DIAGONAL**2 - 20 * _DIAGONAL + 5) / 4),
)


class ImplicitSteps(eqx.Module):
    """One step on each interval. From a stage that does not converge, the answer is NaN.

    Attributes:
        algebraic: How many of the last modes are of fields with no time derivative of their own.
        multipliers: How many of the last of those constrain fields that have one.
    """

    intervals: TimeIntervals
    algebraic: int = eqx.field(static=True)
    multipliers: int = eqx.field(static=True)

    def __call__(self, system: GalerkinSystem, inputs: InputValues, start: Any, times: Any) -> Any:
        """Return the states (R, times, B), from the initial shapes' coefficients `start`."""
        xp, rank, ends = inputs.xp, system.rank, self.intervals(inputs)

        def step(state: Any, row: Any) -> tuple[Any, Any]:
            after, increment = _step(system, inputs, state, row, self.multipliers)
            return after, (state[:rank], after[:rank], increment[:rank])

        _, first = self.begin(system, inputs, start)
        index = interval_of(ends, times, xp)
        history = scan(step, first, (ends[:-1], ends[1:]), xp)
        before, after, increment = (in_intervals(each, index, xp) for each in history)
        begin, end = in_intervals(ends, index, xp), in_intervals(ends[1:], index, xp)
        left = (end - times[:, None]) / xp.maximum(end - begin, 1e-12)
        # The parabola through both ends, with the last stage's slope.
        modes = after - left * increment + left**2 * (before - after + increment)
        return self._states(system, inputs, modes, times)

    def begin(self, system: GalerkinSystem, inputs: InputValues, start: Any) -> tuple[Any, Any]:
        """Return what every step shares, which is nothing, and the first state."""
        if self.algebraic:
            return (), consistent_start(system, inputs, start, self.multipliers)
        return (), _projected_start(system, inputs, start)

    def advance(
        self, system: GalerkinSystem, inputs: InputValues, fixed: Any, carried: Any, ends: Any
    ) -> tuple[Any, Any]:
        """Step between two `ends` (2, 1). Return what is carried on, and the states (R, 1, B)."""
        state, _ = _step(system, inputs, carried, ends, self.multipliers)
        return state, self.states(system, inputs, state, ends[1])

    def states(self, system: GalerkinSystem, inputs: InputValues, carried: Any, time: Any) -> Any:
        """Return the states (R, 1, B) at a time (1,), from what a step carries on there."""
        return self._states(system, inputs, carried[: system.rank, None], time)

    def _states(self, system: GalerkinSystem, inputs: InputValues, modes: Any, times: Any) -> Any:
        if self.multipliers:
            counts = self.algebraic, self.multipliers
            modes = with_multipliers(system, inputs, modes, times, counts)
        return system.state(modes, inputs.at(times[:, None]), inputs.xp)


def _projected_start(system: GalerkinSystem, inputs: InputValues, start: Any) -> Any:
    """Return the state (R, B) that has the prescribed values, and is nearest the initial ones."""
    xp, rank, known = inputs.xp, system.rank, inputs.at_start()
    zero = xp.zeros((system.size - len(start), inputs.count), inputs.dtype)
    initial = stacked([zero, start], xp)
    mass = system.mass(known, initial, xp)
    gap = multiply(mass, initial - system.state(zero[:rank], known, xp), xp)
    return system.state(solve(mass[:, :rank], gap[:, None], xp)[:, 0], known, xp)


def _step(
    system: GalerkinSystem, inputs: InputValues, state: Any, ends: Any, multipliers: int
) -> Any:
    """Return the state at the second of the `ends`, and its rate there times the step's length."""
    xp, rank, scales, (begin, end) = inputs.xp, system.rank, inputs.scales, ends
    length = end - begin
    # The last stage is just inside the step, since a load may jump at its end.
    rounding = 4 * np.finfo(np.float32).eps.item() * (1 + abs(scales.start_time) / scales.duration)
    latest = end - xp.minimum(rounding, length / 2)
    stage, increments, inverted = state, list[Any](), None
    for weights in _TABLEAU:
        base = sum((w * each for w, each in zip(weights, increments, strict=True)), state)
        known = inputs.at(xp.minimum(begin + (sum(weights) + _DIAGONAL) * length, latest))
        guess = base + _DIAGONAL * increments[-1] if increments else base
        stage = system.state(guess[:rank], known, xp)
        if inverted is None or system.is_linear:
            matrix = system.mass(known, stage, xp)[:, :rank]
            inverted = inverse(matrix + _DIAGONAL * length * system.jacobian(known, stage, xp), xp)
        for _ in range(1 if system.is_linear else defaults.STAGE_ITERATIONS):
            stored = multiply(system.mass(known, stage, xp), stage - base, xp)
            residual = stored + _DIAGONAL * length * system.residual(known, stage, xp)
            correction = multiply(inverted, residual, xp)
            stage = stacked([stage[:rank] - correction, stage[rank:]], xp)
        increments.append((stage - base) / _DIAGONAL)
    if not system.is_linear:
        correction = correction[: rank - multipliers]  # those follow, and may be impulses
        has_failed = xp.sum(correction**2, axis=0) > defaults.MAX_STAGE_CORRECTION**2
        stage = xp.where(has_failed, xp.nan, stage)
    return stage, increments[-1]
