"""Choosing the implicit steps' lengths from the solution's own rates.

A long implicit step damps whatever is fast, be it decay, growth or oscillation. Two solves with
such steps agree, and are both wrong. So a step's error estimate must be small, also across a
switch. No perturbation may grow much within it, however small that still is. It must pass no pole,
and skip no band of a field's values in which a rate differs.
"""

import math
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.flux import flux_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import Step, order
from kacflow.solvers.bands import bands_in_time, rates_of, skips_a_band
from kacflow.solvers.degenerate import is_degenerate
from kacflow.solvers.growth import growth_over_limit
from kacflow.solvers.poles import poles
from kacflow.solvers.scheme import Leg, StepControl, WorkLimitError, check_deadline
from kacflow.solvers.sdirk import StalledError, Stepper
from kacflow.solvers.switches import ramp_widths
from kacflow.solvers.weak import INTERIOR, WeakForm

_AT_ONCE = 0.1  # of the points
_MOMENTS = 8
_SHORTEST = 1e-13  # of the time itself; a solution that needs shorter steps is lost


class Integrator:
    """Carries a batch's `state` (N, unknowns) through time."""

    def __init__(self, weak: WeakForm, state: np.ndarray, control: StepControl | None) -> None:
        weak.guard_poles(state)
        self.weak, self.stepper, self.control = weak, Stepper(weak), control
        self.state = self.first = state
        self.rate, self.planned = np.zeros_like(state), 0
        self.switches = _switches(weak.problem)
        self.estimates = control is not None and _needs_estimates(weak.problem)
        self.bands = control is not None and bool(bands_in_time(weak.problem))
        self.wanted = math.inf  # the length of the next step
        self.scale = np.zeros((weak.count, weak.layout.fields))
        self._growth_free = 0.0  # for fixed matrices, a length that is known to be short enough

    def cross(self, leg: Leg) -> np.ndarray:
        """(N,): when each input was lost, or infinity."""
        time, longest = leg.start, (leg.stop - leg.start) / leg.steps
        self.planned += 2 * leg.steps
        if self.estimates:
            time = self._take_jumps(leg)
        while time < leg.stop:
            count = max(1, math.ceil((leg.stop - time) / min(longest, self.wanted) - 1e-6))
            length = (leg.stop - time) / count
            if self.control and self.stepper.work - self.planned > self.control.most_steps:
                raise WorkLimitError(
                    f"At t = {time:.3g} the solution needs steps of {length:.1g}, and that many "
                    "are past the limit on a solver's work. Shorten the span of time."
                )
            check_deadline(self.control.deadline if self.control else math.inf)
            excess = self._try(time, length, leg)
            if excess.max() <= 1:
                time = leg.stop if count == 1 else time + length
                # A new length needs a new factorisation, so a small gain is not taken.
                if (factor := min(4, 0.8 * (excess.max() + 1e-9) ** -0.25)) >= 1.25:
                    self.wanted = max(self.wanted, factor * length)
                continue
            self.wanted = length * float(np.clip(0.8 * excess.max() ** -0.25, 0.1, 0.7))
            if self.wanted < _SHORTEST * (abs(time) + 1e-12 * longest):
                return np.where(excess < excess.max(), np.inf, time)
        return np.where((np.abs(self.state) < 1e150).all(axis=1), np.inf, leg.stop)

    def _try(self, time: float, length: float, leg: Leg) -> np.ndarray:
        """(N,): the step's error over the allowed one. If none is above 1, the step is taken."""
        self.weak.widen_ramps(self.stepper.with_held(self.state, time), time)
        growth = self._growth(time, length, leg) ** 4
        if growth.max() > 1:
            return growth
        try:
            state, error = self.stepper.step(self.state, time, length, leg)
        except StalledError as stall:
            evaluate = self.weak.evaluators(self.state, self.stepper.zero, time)[INTERIOR]
            self.stepper.kinked |= is_degenerate(self.weak.problem, evaluate)
            self.stepper.kinked |= bool(poles(self.weak.problem))
            return np.where(stall.args[0], 16.0, 0.0)
        rate, thrown = (state - self.state) / length, self._throws_a_switch(time)
        # The estimate is blind to a switch that is thrown before the first stage.
        error = np.hypot(error, thrown[:, None] * length / 4 * (rate - self.rate))
        judged = self.estimates | thrown
        excess = np.maximum(growth, judged * self._error(state, error) if judged.any() else 0)
        excess = np.where((np.abs(state) < 1e160).all(axis=1), excess, 1e4)
        excess = np.maximum(excess, 16.0 * self.weak.is_past_a_pole(state, time))
        if self.control and self.bands:
            old, new = (
                self.weak.evaluators(each, self.stepper.zero, time)[INTERIOR]
                for each in (self.state, state)
            )
            skips = skips_a_band(self.weak.problem, old, new, self.control.growth)
            excess = np.maximum(excess, 16.0 * skips)
        if excess.max() <= 1:
            self.state, self.rate = state, rate
        return excess

    def _throws_a_switch(self, time: float) -> np.ndarray:
        """(N,): whether a good part of the domain does so at once, in any stage of the last step.

        The rates then jump. Where a front passes point after point, they do not.
        """
        weak, stages = self.weak, [self.state, *self.stepper.stages]
        thrown = np.zeros(weak.count, bool)
        if self.control and self.switches:
            lowest, highest = (
                weak.evaluators(extreme(stages, axis=0), self.stepper.zero, time)[INTERIOR]
                for extreme in (np.min, np.max)
            )
            for level in self.switches:
                thrown |= np.mean((lowest(level) > 0) != (highest(level) > 0), axis=0) > _AT_ONCE
        return thrown

    def _error(self, state: np.ndarray, error: np.ndarray) -> np.ndarray:
        assert self.control is not None
        new, first, errors = (
            values.reshape(len(values), -1, self.weak.layout.fields)
            for values in (state, self.first, error)
        )
        varies = np.maximum(new.std(axis=1), _rms(new - first)) + 1e-4 * _rms(new)
        self.scale = np.fmax(self.scale, varies)
        return np.asarray(np.max(_rms(errors) / (self.control.rtol * self.scale + 1e-300), axis=1))

    def _take_jumps(self, leg: Leg) -> float:
        """Take a held value's jump at once, since no step is short enough to make its error small.

        Its undershoot may need a moment to return across a pole. This returns the time reached.
        """
        stepper, time, length = self.stepper, leg.start, 1e-9 * (leg.stop - leg.start)
        held = stepper.with_held(self.state, time + length)
        jumps = stepper.relative(held - self.state, held).max() > 1e-6
        for _ in range(_MOMENTS):
            if not (jumps or self.weak.is_past_a_pole(self.state, time).any()):
                break
            try:
                self.state, time = stepper.step(self.state, time, length, leg)[0], time + length
            except StalledError:
                self.state = stepper.with_held(self.state, time + length)
                stepper.kinked |= bool(poles(self.weak.problem))
            jumps, length = False, 4 * length
        return time

    def _growth(self, time: float, length: float, leg: Leg) -> np.ndarray:
        """(N,): the e-foldings of the fastest perturbation in this step, over those allowed."""
        if not self.control or length <= self._growth_free:
            return np.zeros(self.weak.count)
        middle = min(time + length / 2, leg.stop)
        excess = growth_over_limit(self.weak, self.state, middle, self.control.growth / length)
        if self.stepper.linear and excess.max() <= 1:
            self._growth_free = length
        return excess


def _rms(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.mean(values**2, axis=1)))


def _switches(problem: Problem) -> list[Expr]:
    """The levels that a field moves, at whose zeros a rate jumps."""
    rates = sympy.Tuple(*rates_of(problem))
    return [level for level in ramp_widths(problem) if rates.has(Step(level))]


@lru_cache(maxsize=32)
def _needs_estimates(problem: Problem) -> bool:
    """One field with no drift only grows or decays, and a long step is right to damp its decay.

    That fails at a band: some stages have negative weights, and so can hold a field back from it.
    """
    form, *others = flux_forms(problem)
    drifts = order(form.source, {form.field}) > 0 or any(part != 0 for part in form.carried)
    return bool(others) or drifts or bool(bands_in_time(problem))
