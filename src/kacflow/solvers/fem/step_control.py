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

from kacflow.defaults import fem as defaults
from kacflow.problem.forms.flux import flux_forms, is_coupled
from kacflow.problem.language.symbolic import Step, derivative_order
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.assembly import Assembler
from kacflow.solvers.fem.bands import rate_terms, skips_a_band, temporal_bands
from kacflow.solvers.fem.consistency import consistent_state, has_jumping_rates
from kacflow.solvers.fem.degenerate import is_degenerate
from kacflow.solvers.fem.growth import growth_ratio
from kacflow.solvers.fem.index_two import with_accurate_multipliers
from kacflow.solvers.fem.poles import poles
from kacflow.solvers.fem.sdirk import NewtonConvergenceError, SDIRKStepper
from kacflow.solvers.fem.switches import ramp_widths
from kacflow.solvers.scheme import StepControl, TimeSegment, WorkLimitError, check_deadline
from kacflow.spaces.norms import rms

# The error estimate of one step goes with this power of its length.
_ERROR_ORDER = 4


class AdaptiveIntegrator:
    """Carries a batch's state through time, with steps that all its samples share.

    With no `control`, a step is shortened only if it fails, overflows or passes a pole.

    Attributes:
        state: The current state, (N, unknowns).
        rate: The mean time derivative over the latest step.
        next_dt: The longest that the next step may be.
        scale: The largest variation (N, fields) so far, which errors are relative to.
    """

    def __init__(
        self, assembler: Assembler, state: np.ndarray, control: StepControl | None
    ) -> None:
        problem = assembler.problem
        assembler.guard_poles(state)
        self.assembler = assembler
        self.stepper = SDIRKStepper(assembler, control)
        self.control = control
        if self.stepper.is_algebraic.any():
            state = consistent_state(self.stepper, state, problem.domain.time.low)
        self.state = self.initial_state = state
        self.rate = np.zeros_like(state)
        self.planned_steps = 0
        self.switch_level_sets = _switch_level_sets(problem)
        self.estimates_error = control is not None and _needs_error_estimate(problem)
        self.has_bands = control is not None and bool(temporal_bands(problem))
        self.next_dt = math.inf
        self.scale = np.zeros((assembler.count, assembler.dofs.field_count))
        # With constant matrices, a step that was once short enough for the growth stays so.
        self._safe_dt = 0.0

    def integrate(self, segment: TimeSegment) -> np.ndarray:
        """Advance `state` over a segment. Return when each sample blew up, or infinity, (N,).

        Raises:
            WorkLimitError: If it needs more steps or more time than `control` allows.
        """
        time, max_dt = segment.start, (segment.stop - segment.start) / segment.steps
        self.planned_steps += 2 * segment.steps
        if (
            has_jumping_rates(self.assembler.problem)
            and time > self.assembler.problem.domain.time.low
        ):
            self.state = consistent_state(self.stepper, self.state, time)
        if self.estimates_error:
            time = self._apply_jumps(segment)
        while time < segment.stop:
            remaining = segment.stop - time
            count = max(1, math.ceil(remaining / min(max_dt, self.next_dt) - 1e-6))
            dt = remaining / count
            self._check_limits(time, dt)
            ratios = self._try_step(time, dt, segment)
            worst = ratios.max()
            if worst <= 1:
                time = segment.stop if count == 1 else time + dt
                factor = min(defaults.MAX_STEP_GROWTH, _step_factor(worst + 1e-9))
                if factor >= defaults.MIN_STEP_GROWTH:
                    self.next_dt = max(self.next_dt, factor * dt)
                continue
            self.next_dt = dt * float(np.clip(_step_factor(worst), *defaults.STEP_SHRINK_RANGE))
            if self.next_dt < defaults.MIN_RELATIVE_STEP * (abs(time) + 1e-12 * max_dt):
                return np.where(ratios < worst, np.inf, time)
        self.state = with_accurate_multipliers(self.stepper, self.state, segment)
        return np.where((np.abs(self.state) < 1e150).all(axis=1), np.inf, segment.stop)

    def _check_limits(self, time: float, dt: float) -> None:
        if self.control and self.stepper.work - self.planned_steps > self.control.max_steps:
            time = self.stepper.assembler.problem.domain.clock(time)
            raise WorkLimitError(
                f"At t = {time:.3g} the solution needs steps of {dt:.1g}, and that many "
                "are past the limit on a solver's work. Shorten the span of time."
            )
        check_deadline(self.control.deadline if self.control else math.inf)

    def _try_step(self, time: float, dt: float, segment: TimeSegment) -> np.ndarray:
        """Return a step's error over the allowed one, (N,). If none is above 1, take the step."""
        assembler, stepper, problem = self.assembler, self.stepper, self.assembler.problem
        assembler.widen_ramps(stepper.apply_dirichlet(self.state, time), time)
        ratios = self._growth_ratio(time, dt, segment) ** _ERROR_ORDER
        if ratios.max() > 1:
            return ratios
        try:
            state, error = stepper.step(self.state, time, dt, segment)
        except NewtonConvergenceError as failure:
            degenerate = is_degenerate(problem, assembler.interior_evaluator(self.state, time))
            stepper.nonsmooth |= degenerate or bool(poles(problem))
            return np.where(failure.args[0], defaults.FAILED_STEP_RATIO, 0.0)
        rate, switched = (state - self.state) / dt, self._crosses_switch(time)
        # The estimate is blind to a switch before the first stage, a quarter of the way in.
        error = np.hypot(error, switched[:, None] * dt / 4 * (rate - self.rate))
        controlled = self.estimates_error | switched
        if controlled.any():
            ratios = np.maximum(ratios, controlled * self._error_ratio(state, error))
        is_bounded = (np.abs(state) < 1e160).all(axis=1)
        ratios = np.where(is_bounded, ratios, defaults.OVERFLOW_STEP_RATIO)
        failed = assembler.is_past_a_pole(state, time)
        if self.control and self.has_bands:
            old, new = (assembler.interior_evaluator(each, time) for each in (self.state, state))
            failed = failed | skips_a_band(problem, old, new, self.control.max_growth)
        ratios = np.maximum(ratios, defaults.FAILED_STEP_RATIO * failed)
        if ratios.max() <= 1:
            self.state, self.rate = state, rate
        return ratios

    def _crosses_switch(self, time: float) -> np.ndarray:
        """Return whether much of the domain crossed a switch in the latest step's stages, (N,).

        The rates then jump. Where a front passes point after point, they do not.
        """
        switched = np.zeros(self.assembler.count, bool)
        if self.control and self.switch_level_sets:
            stages = [self.state, *self.stepper.stages]
            lowest = self.assembler.interior_evaluator(np.min(stages, axis=0), time)
            highest = self.assembler.interior_evaluator(np.max(stages, axis=0), time)
            for level in self.switch_level_sets:
                crossed = (lowest(level) > 0) != (highest(level) > 0)
                switched |= np.mean(crossed, axis=0) > defaults.SWITCH_FRACTION
        return switched

    def _error_ratio(self, state: np.ndarray, error: np.ndarray) -> np.ndarray:
        """Return the worst field's RMS error over the allowed one, (N,), and update `scale`."""
        assert self.control is not None
        new, initial, errors = (
            values.reshape(len(values), -1, self.assembler.dofs.field_count)
            for values in (state, self.initial_state, error)
        )
        variation = np.maximum(new.std(axis=1), rms(new - initial, axis=1))
        self.scale = np.fmax(
            self.scale, variation + defaults.FLAT_FIELD_FRACTION * rms(new, axis=1)
        )
        allowed = self.control.rtol * self.scale + self.stepper.rounding(state) + 1e-300
        # An algebraic field follows the others. The estimate of its own error does not converge.
        return np.asarray(
            np.max(rms(errors, axis=1) / allowed * ~self.stepper.is_algebraic, axis=1)
        )

    def _apply_jumps(self, segment: TimeSegment) -> float:
        """Take any jump in a Dirichlet value at the segment's start, and return the time reached.

        No step is short enough to make its error small, so these steps are not controlled. The
        jump's undershoot may need a moment to return across a pole.
        """
        stepper, time = self.stepper, segment.start
        dt = defaults.JUMP_STEP_FRACTION * (segment.stop - segment.start)
        prescribed = stepper.apply_dirichlet(self.state, time + dt)
        change = stepper.relative_change(prescribed - self.state, prescribed).max()
        jumps = change > defaults.DIRICHLET_JUMP_RTOL
        for _ in range(defaults.MAX_JUMP_STEPS):
            if not (jumps or self.assembler.is_past_a_pole(self.state, time).any()):
                break
            try:
                self.state, _error = stepper.step(self.state, time, dt, segment)
                time += dt
            except NewtonConvergenceError:
                self.state = stepper.apply_dirichlet(self.state, time + dt)
                stepper.nonsmooth |= bool(poles(self.assembler.problem))
            jumps = False
            dt *= defaults.JUMP_STEP_GROWTH
        return time

    def _growth_ratio(self, time: float, dt: float, segment: TimeSegment) -> np.ndarray:
        """Return the fastest perturbation's e-foldings in this step over those allowed, (N,)."""
        if not self.control or dt <= self._safe_dt:
            return np.zeros(self.assembler.count)
        middle = min(time + dt / 2, segment.stop)
        ratios = growth_ratio(self.assembler, self.state, middle, self.control.max_growth / dt)
        if self.stepper.linear and ratios.max() <= 1:
            self._safe_dt = dt
        return ratios


def _step_factor(error_ratio: float) -> float:
    """Return the factor on a step that would bring its error safely within the tolerance."""
    return defaults.STEP_SAFETY * error_ratio ** (-1 / _ERROR_ORDER)


def _switch_level_sets(problem: Problem) -> list[Expr]:
    """Return the functions of the fields at whose zeros a rate jumps."""
    rates = sympy.Tuple(*rate_terms(problem))
    return [level for level in ramp_widths(problem) if rates.has(Step(level))]


@lru_cache(maxsize=32)
def _needs_error_estimate(problem: Problem) -> bool:
    """Return whether every step's error must be controlled.

    One field with no drift only grows or decays, and a long step is right to damp its decay.
    That fails at a band: some stages have negative weights, and so can keep a field back from it.
    """
    form, *others = flux_forms(problem)
    has_drift = derivative_order(form.source, {form.field}) > 0
    has_advection = any(component != 0 for component in form.advective_flux)
    return (
        bool(others)
        or is_coupled(problem)
        or has_drift
        or has_advection
        or bool(temporal_bands(problem))
    )
