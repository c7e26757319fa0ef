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

from kacflow.problem.forms.flux import flux_forms
from kacflow.problem.language.symbolic import Step, derivative_order
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.assembly import INTERIOR, Assembler
from kacflow.solvers.fem.bands import rate_terms, skips_a_band, temporal_bands
from kacflow.solvers.fem.degenerate import is_degenerate
from kacflow.solvers.fem.growth import growth_ratio
from kacflow.solvers.fem.poles import poles
from kacflow.solvers.fem.sdirk import NewtonConvergenceError, SDIRKStepper
from kacflow.solvers.fem.switches import ramp_widths
from kacflow.solvers.scheme import StepControl, TimeSegment, WorkLimitError, check_deadline

_SWITCH_FRACTION = 0.1  # of the points
_MAX_JUMP_STEPS = 8
_MIN_RELATIVE_STEP = 1e-13  # of the time itself; a solution that needs shorter steps is lost


class AdaptiveIntegrator:
    """Carries a batch's `state` (N, unknowns) through time."""

    def __init__(self, weak: Assembler, state: np.ndarray, control: StepControl | None) -> None:
        weak.guard_poles(state)
        self.assembler, self.stepper, self.control = weak, SDIRKStepper(weak), control
        self.state = self.initial_state = state
        self.rate, self.planned_steps = np.zeros_like(state), 0
        self.switch_level_sets = _switch_level_sets(weak.problem)
        self.estimates_error = control is not None and _needs_error_estimate(weak.problem)
        self.has_bands = control is not None and bool(temporal_bands(weak.problem))
        self.next_dt = math.inf  # the length of the next step
        self.scale = np.zeros((weak.count, weak.dofs.field_count))
        self._safe_dt = 0.0  # for fixed matrices, a length that is known to be short enough

    def integrate(self, leg: TimeSegment) -> np.ndarray:
        """(N,): when each input was lost, or infinity."""
        time, longest = leg.start, (leg.stop - leg.start) / leg.steps
        self.planned_steps += 2 * leg.steps
        if self.estimates_error:
            time = self._apply_jumps(leg)
        while time < leg.stop:
            count = max(1, math.ceil((leg.stop - time) / min(longest, self.next_dt) - 1e-6))
            length = (leg.stop - time) / count
            if self.control and self.stepper.work - self.planned_steps > self.control.max_steps:
                raise WorkLimitError(
                    f"At t = {time:.3g} the solution needs steps of {length:.1g}, and that many "
                    "are past the limit on a solver's work. Shorten the span of time."
                )
            check_deadline(self.control.deadline if self.control else math.inf)
            excess = self._try_step(time, length, leg)
            if excess.max() <= 1:
                time = leg.stop if count == 1 else time + length
                # A new length needs a new factorisation, so a small gain is not taken.
                if (factor := min(4, 0.8 * (excess.max() + 1e-9) ** -0.25)) >= 1.25:
                    self.next_dt = max(self.next_dt, factor * length)
                continue
            self.next_dt = length * float(np.clip(0.8 * excess.max() ** -0.25, 0.1, 0.7))
            if self.next_dt < _MIN_RELATIVE_STEP * (abs(time) + 1e-12 * longest):
                return np.where(excess < excess.max(), np.inf, time)
        return np.where((np.abs(self.state) < 1e150).all(axis=1), np.inf, leg.stop)

    def _try_step(self, time: float, length: float, leg: TimeSegment) -> np.ndarray:
        """(N,): the step's error over the allowed one. If none is above 1, the step is taken."""
        self.assembler.widen_ramps(self.stepper.apply_dirichlet(self.state, time), time)
        growth = self._growth_ratio(time, length, leg) ** 4
        if growth.max() > 1:
            return growth
        try:
            state, error = self.stepper.step(self.state, time, length, leg)
        except NewtonConvergenceError as stall:
            evaluate = self.assembler.evaluators(self.state, self.stepper.zero, time)[INTERIOR]
            self.stepper.nonsmooth |= is_degenerate(self.assembler.problem, evaluate)
            self.stepper.nonsmooth |= bool(poles(self.assembler.problem))
            return np.where(stall.args[0], 16.0, 0.0)
        rate, thrown = (state - self.state) / length, self._crosses_switch(time)
        # The estimate is blind to a switch that is thrown before the first stage.
        error = np.hypot(error, thrown[:, None] * length / 4 * (rate - self.rate))
        judged = self.estimates_error | thrown
        excess = np.maximum(growth, judged * self._error_ratio(state, error) if judged.any() else 0)
        excess = np.where((np.abs(state) < 1e160).all(axis=1), excess, 1e4)
        excess = np.maximum(excess, 16.0 * self.assembler.is_past_a_pole(state, time))
        if self.control and self.has_bands:
            old, new = (
                self.assembler.evaluators(each, self.stepper.zero, time)[INTERIOR]
                for each in (self.state, state)
            )
            skips = skips_a_band(self.assembler.problem, old, new, self.control.max_growth)
            excess = np.maximum(excess, 16.0 * skips)
        if excess.max() <= 1:
            self.state, self.rate = state, rate
        return excess

    def _crosses_switch(self, time: float) -> np.ndarray:
        """(N,): whether a good part of the domain does so at once, in any stage of the last step.

        The rates then jump. Where a front passes point after point, they do not.
        """
        weak, stages = self.assembler, [self.state, *self.stepper.stages]
        thrown = np.zeros(weak.count, bool)
        if self.control and self.switch_level_sets:
            lowest, highest = (
                weak.evaluators(extreme(stages, axis=0), self.stepper.zero, time)[INTERIOR]
                for extreme in (np.min, np.max)
            )
            for level in self.switch_level_sets:
                thrown |= (
                    np.mean((lowest(level) > 0) != (highest(level) > 0), axis=0) > _SWITCH_FRACTION
                )
        return thrown

    def _error_ratio(self, state: np.ndarray, error: np.ndarray) -> np.ndarray:
        assert self.control is not None
        new, first, errors = (
            values.reshape(len(values), -1, self.assembler.dofs.field_count)
            for values in (state, self.initial_state, error)
        )
        varies = np.maximum(new.std(axis=1), _rms(new - first)) + 1e-4 * _rms(new)
        self.scale = np.fmax(self.scale, varies)
        return np.asarray(np.max(_rms(errors) / (self.control.rtol * self.scale + 1e-300), axis=1))

    def _apply_jumps(self, leg: TimeSegment) -> float:
        """Take a held value's jump at once, since no step is short enough to make its error small.

        Its undershoot may need a moment to return across a pole. This returns the time reached.
        """
        stepper, time, length = self.stepper, leg.start, 1e-9 * (leg.stop - leg.start)
        held = stepper.apply_dirichlet(self.state, time + length)
        jumps = stepper.relative_change(held - self.state, held).max() > 1e-6
        for _ in range(_MAX_JUMP_STEPS):
            if not (jumps or self.assembler.is_past_a_pole(self.state, time).any()):
                break
            try:
                self.state, time = stepper.step(self.state, time, length, leg)[0], time + length
            except NewtonConvergenceError:
                self.state = stepper.apply_dirichlet(self.state, time + length)
                stepper.nonsmooth |= bool(poles(self.assembler.problem))
            jumps, length = False, 4 * length
        return time

    def _growth_ratio(self, time: float, length: float, leg: TimeSegment) -> np.ndarray:
        """(N,): the e-foldings of the fastest perturbation in this step, over those allowed."""
        if not self.control or length <= self._safe_dt:
            return np.zeros(self.assembler.count)
        middle = min(time + length / 2, leg.stop)
        excess = growth_ratio(self.assembler, self.state, middle, self.control.max_growth / length)
        if self.stepper.linear and excess.max() <= 1:
            self._safe_dt = length
        return excess


def _rms(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.mean(values**2, axis=1)))


def _switch_level_sets(problem: Problem) -> list[Expr]:
    """The levels that a field moves, at whose zeros a rate jumps."""
    rates = sympy.Tuple(*rate_terms(problem))
    return [level for level in ramp_widths(problem) if rates.has(Step(level))]


@lru_cache(maxsize=32)
def _needs_error_estimate(problem: Problem) -> bool:
    """One field with no drift only grows or decays, and a long step is right to damp its decay.

    That fails at a band: some stages have negative weights, and so can hold a field back from it.
    """
    form, *others = flux_forms(problem)
    drifts = derivative_order(form.source, {form.field}) > 0 or any(
        part != 0 for part in form.advective_flux
    )
    return bool(others) or drifts or bool(temporal_bands(problem))
