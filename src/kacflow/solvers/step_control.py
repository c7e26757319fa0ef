"""Choosing the implicit steps' lengths from the solution's own rates.

A long implicit step damps whatever is fast, be it decay, growth or oscillation. Two solves with
such steps agree, and are both wrong. So a step must pass two tests: its error estimate is small,
and no perturbation grows much within it, however small that perturbation still is.
"""

import math
from functools import lru_cache

import numpy as np
from sympy import Expr

from kacflow.problem.flux import flux_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import ZERO, order, partial
from kacflow.solvers.degenerate import is_degenerate, with_real_roots
from kacflow.solvers.scheme import Leg, StepControl, WorkLimitError, check_deadline
from kacflow.solvers.sdirk import StalledError, Stepper
from kacflow.solvers.weak import INTERIOR, WeakForm, slopes

_SHORTEST = 1e-13  # of the time itself; a solution that needs shorter steps is lost


class Integrator:
    """Carries a batch's `state` (N, unknowns) through time."""

    def __init__(self, weak: WeakForm, state: np.ndarray, control: StepControl | None) -> None:
        self.weak, self.stepper, self.control = weak, Stepper(weak), control
        self.state = self.first = state
        self.planned = 0
        self.estimates = control is not None and _may_oscillate(weak.problem)
        self.wanted = math.inf  # the length of the next step
        self.scale = np.zeros((weak.count, weak.layout.fields))
        self._growth_free = 0.0  # for fixed matrices, a length that is known to be short enough

    def cross(self, leg: Leg) -> np.ndarray:
        """(N,): when each input was lost, or infinity."""
        time, longest = leg.start, (leg.stop - leg.start) / leg.steps
        self.planned += 2 * leg.steps
        if self.estimates:
            self._meet_the_walls(leg)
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
            return np.where(stall.args[0], 16.0, 0.0)
        excess = np.maximum(growth, self._error(state, error) if self.estimates else 0)
        excess = np.where((np.abs(state) < 1e160).all(axis=1), excess, 1e4)
        if excess.max() <= 1:
            self.state = state
        return excess

    def _error(self, state: np.ndarray, error: np.ndarray) -> np.ndarray:
        assert self.control is not None
        new, first, errors = (
            values.reshape(len(values), -1, self.weak.layout.fields)
            for values in (state, self.first, error)
        )
        varies = np.maximum(new.std(axis=1), _rms(new - first)) + 1e-4 * _rms(new)
        self.scale = np.fmax(self.scale, varies)
        return np.asarray(np.max(_rms(errors) / (self.control.rtol * self.scale + 1e-300), axis=1))

    def _meet_the_walls(self, leg: Leg) -> None:
        """Take a held value's jump at once. No step is short enough to make its error small."""
        stepper, length = self.stepper, 1e-9 * (leg.stop - leg.start)
        held = stepper.with_held(self.state, leg.start + length)
        if stepper.relative(held - self.state, held).max() > 1e-6:
            try:
                self.state = stepper.step(self.state, leg.start, length, leg)[0]
            except StalledError:
                self.state = held

    def _growth(self, time: float, length: float, leg: Leg) -> np.ndarray:
        """(N,): the e-foldings of the fastest perturbation in this step, over those allowed."""
        weak, zero = self.weak, self.stepper.zero
        reactions, on_walls = _growth_rates(weak.problem)
        if not self.control or length <= self._growth_free or not (reactions or on_walls):
            return np.zeros(weak.count)
        limit = self.control.growth / length
        time = min(time + length / 2, leg.stop)
        evaluators = weak.evaluators(self.state, zero, time)
        fields, points = weak.layout.fields, weak.layout.parts[INTERIOR].weights.size
        jacobians = np.zeros((points, weak.count, fields, fields))
        for (row, column), rate in reactions.items():
            jacobians[..., row, column] = np.nan_to_num(
                evaluators[INTERIOR](rate), posinf=0, neginf=0
            )
        local = _largest_growth(jacobians, limit) / limit
        excess = local.max(axis=0)
        walls = [name for name in on_walls if name in evaluators]
        feeds = any(np.any(evaluators[name](on_walls[name]) > 0) for name in walls)
        if fields == 1 and (feeds or excess.max() > 0.5):
            grows = self._outgrows(time, limit / 2, local > 0.5, walls if feeds else [])
            excess = np.where(
                grows, excess if not feeds else np.maximum(excess, 2), np.minimum(excess, 0.4)
            )
        if self.stepper.linear and excess.max() <= 1:
            self._growth_free = length
        return np.asarray(excess)

    def _outgrows(
        self, time: float, limit: float, near: np.ndarray, walls: list[str]
    ) -> np.ndarray:
        """(N,): whether one field grows faster than the limit, once diffusion has had its say.

        By the maximum principle, (limit - L)x = 1 has a positive solution only if it does not.
        """
        layout, stepper = self.weak.layout, self.stepper
        stiffness, mass = self.weak.matrices(self.state, stepper.zero, time)
        load = layout.pattern.product(mass)(np.ones_like(self.state)) * ~layout.is_held
        nodal = layout.pattern.inverse(layout.without_held(stiffness + limit * mass))(load).T
        inside = np.where(near, layout.parts[INTERIOR].operators[0] @ nodal, np.inf)
        values = np.vstack([inside, *(layout.parts[name].operators[0] @ nodal for name in walls)])
        return np.asarray(~(values >= 0).all(axis=0))


def _rms(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.mean(values**2, axis=1)))


def _largest_growth(jacobians: np.ndarray, limit: float) -> np.ndarray:
    """(points, N). A field's own rate counts too, since diffusion can remove what offsets it."""
    own = np.diagonal(jacobians, axis1=-2, axis2=-1)
    result = own.max(axis=-1)
    unsure = (own - np.abs(own) + np.abs(jacobians).sum(axis=-1)).max(axis=-1) > 0.3 * limit
    if jacobians.shape[-1] > 1 and unsure.any():
        coupled = np.linalg.eigvals(jacobians[unsure]).real.max(axis=-1)
        result[unsure] = np.maximum(result[unsure], coupled)
    return np.maximum(result, 0)


@lru_cache(maxsize=32)
def _growth_rates(problem: Problem) -> tuple[dict[tuple[int, int], Expr], dict[str, Expr]]:
    """The reactions' Jacobian; and for one field, what each wall feeds back into it."""
    forms, reactions = flux_forms(problem), {}
    still = dict.fromkeys((s for field in problem.fields for s in problem.gradient(field)), ZERO)
    for row, form in enumerate(forms):
        for column, field in enumerate(problem.fields):
            source = with_real_roots(form.source.xreplace(still) / form.capacity, problem)
            if (rate := partial(source, problem.unknown(field))) != 0:
                reactions[row, column] = rate
    walls = {
        slope.of.where: -slope.value * forms[0].capacity
        for slope in slopes(problem)
        if slope.of.where != INTERIOR and slope.trial == 0 and len(forms) == 1
    }
    return reactions, walls


@lru_cache(maxsize=32)
def _may_oscillate(problem: Problem) -> bool:
    """One field with no drift only grows or decays, and a long step is right to damp its decay."""
    form, *others = flux_forms(problem)
    drifts = order(form.source, {form.field}) > 0 or any(part != 0 for part in form.carried)
    return bool(others) or drifts
