"""One step of Hairer and Wanner's five-stage SDIRK method, which is L-stable and of fourth order.

Its stages share one matrix, and it damps the shock of an initial value that disagrees with a wall.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kacflow.problem.forms.flux import flux_forms
from kacflow.problem.language.symbolic import uses_time
from kacflow.solvers.fem.assembly import INTERIOR, Assembler, EnthalpyRates, has_constant_jacobian
from kacflow.solvers.fem.degenerate import with_real_roots
from kacflow.solvers.fem.enthalpy import has_enthalpy, integral_over_field
from kacflow.solvers.fem.sparse import LinearMap
from kacflow.solvers.fem.switches import ramp_widths
from kacflow.solvers.scheme import TimeSegment, clip_to_segment

_DIAGONAL = 1 / 4
_TABLEAU = (
    (),
    (1 / 2,),
    (17 / 50, -1 / 25),
    (371 / 1360, -137 / 2720, 15 / 544),
    (25 / 24, -49 / 48, 125 / 16, -85 / 12),
)
_ERROR_WEIGHTS = (-3 / 16, -27 / 32, 25 / 32, 0, 1 / 4)  # the weights, less those of third order
STAGES = len(_TABLEAU)
NEWTON_TOLERANCE = 1e-9  # of how a field varies
_MAX_ITERATIONS, _MAX_LINE_SEARCH_STEPS = 14, 12
_RESIDUALS_PER_STEP = 24  # in a step of a smooth nonlinear problem


class NewtonConvergenceError(Exception):
    """Newton's method did not settle. `args[0]` marks the inputs."""


class SDIRKStepper:
    """One batch's stages. Each solves residual(state, (state - base)/length, time) = 0."""

    def __init__(self, weak: Assembler) -> None:
        problem = weak.problem
        self.assembler, self.dofs = weak, weak.dofs
        self.linear = has_constant_jacobian(problem)
        self.time_dependent = any(map(uses_time, problem.terms))
        self.capacities = {
            index: with_real_roots(form.capacity, problem)
            for index, form in enumerate(flux_forms(problem))
            if has_enthalpy(form, problem)
        }
        self.nonsmooth = bool(self.capacities or ramp_widths(problem))
        self.stage_dt = math.nan  # of the stage that `inverse` is for
        self.inverse: LinearMap
        self.stages: list[np.ndarray] = []  # the states within the latest step
        self.work = 0.0  # in steps of the usual cost
        self._residual_work = (1 / STAGES if self.linear else 1 / _RESIDUALS_PER_STEP) * (
            3 if self.capacities else 1
        )
        zero, start = np.zeros((weak.count, self.dofs.size)), problem.domain.time.low
        self.dirichlet_values, self.zero = weak.dirichlet_values(start), zero
        if self.linear:
            self.matrices = weak.jacobians(zero, zero, start)
            self.stiffness, self.mass = map(self.dofs.pattern.matvec, self.matrices)
            self.load = weak.residual(zero, zero, start)

    def factorise(self, state: np.ndarray, rate: np.ndarray, time: float, length: float) -> None:
        layout, problem = self.dofs, self.assembler.problem
        kept_length, self.inverse = layout.cached_inverse
        if not math.isclose(length, kept_length, rel_tol=1e-10):
            stiffness, mass = (
                self.matrices if self.linear else self.assembler.jacobians(state, rate, time)
            )
            self.inverse = layout.pattern.factorise(
                layout.eliminate_dirichlet(stiffness + mass / length)
            )
            if self.linear and not problem.scalar_inputs and not problem.coefficients:
                layout.cached_inverse = length, self.inverse
        self.stage_dt = length
        self.work += 0 if self.linear else 3 / _RESIDUALS_PER_STEP

    def residual(
        self, state: np.ndarray, rate: np.ndarray, time: float, storage: EnthalpyRates | None = None
    ) -> np.ndarray:
        """(N, unknowns), and zero wherever a value is held."""
        if self.linear:
            load = (
                self.assembler.residual(self.zero, self.zero, time)
                if self.time_dependent
                else self.load
            )
            residual = self.stiffness(state) + (load + self.mass(rate) if rate.any() else load)
        else:
            residual = self.assembler.residual(state, rate, time, storage)
        residual[:, self.dofs.is_dirichlet] = 0
        self.work += self._residual_work
        return residual

    def apply_dirichlet(self, state: np.ndarray, time: float) -> np.ndarray:
        state = state.copy()
        state[:, self.dofs.is_dirichlet] = (
            self.assembler.dirichlet_values(time) if self.time_dependent else self.dirichlet_values
        )
        return state

    def relative_change(self, change: np.ndarray, state: np.ndarray) -> np.ndarray:
        """(N,): the largest change, as a share of how its field varies."""
        changes, fields = (a.reshape(len(a), -1, self.dofs.field_count) for a in (change, state))
        scale = np.ptp(fields, axis=1) + 1e-4 * np.abs(fields).max(axis=1) + 1e-300
        return np.asarray(np.max(np.abs(changes).max(axis=1) / scale, axis=1))

    def step(
        self, state: np.ndarray, start: float, length: float, leg: TimeSegment
    ) -> tuple[np.ndarray, np.ndarray]:
        """The state (N, unknowns) after it, and an estimate of that state's error."""
        rates: list[np.ndarray] = []
        stored: list[EnthalpyRates] = []
        self.stages = []
        short, staged, gained = _DIAGONAL * length, state, self._enthalpy_change(state)
        for weights in _TABLEAU:
            base = state + length * sum(w * rate for w, rate in zip(weights, rates, strict=True))
            spent: dict[int, Any] = {
                field: length * sum(w * s[field] for w, s in zip(weights, stored, strict=True))
                for field in self.capacities
            }

            def storage(now: np.ndarray, spent: dict[int, Any] = spent) -> EnthalpyRates:
                return {field: (gain - spent[field]) / short for field, gain in gained(now).items()}

            time = float(
                clip_to_segment(start + length * sum(weights) + short, leg.start, leg.stop)
            )
            guess = base if self.linear or not rates else base + short * rates[-1]
            staged = self._solve_stage(
                base, staged if self.capacities else guess, time, short, storage
            )
            rates.append((staged - base) / short)
            stored.append(storage(staged))
            self.stages.append(staged)
        return staged, length * np.tensordot(_ERROR_WEIGHTS, rates, 1)

    def _enthalpy_change(self, start: np.ndarray) -> Callable[[np.ndarray], EnthalpyRates]:
        if not self.capacities:
            return lambda state: {}
        weak = self.assembler
        unknowns = {
            field: weak.problem.field_function(weak.problem.fields[field])
            for field in self.capacities
        }
        before = weak.evaluators(start, self.zero, 0)[INTERIOR]

        def gained(state: np.ndarray) -> EnthalpyRates:
            after = weak.evaluators(state, self.zero, 0)[INTERIOR]
            return {
                field: integral_over_field(self.capacities[field], unknown, before(unknown), after)
                for field, unknown in unknowns.items()
            }

        return gained

    def _solve_stage(
        self,
        base: np.ndarray,
        guess: np.ndarray,
        time: float,
        length: float,
        storage: Callable[[np.ndarray], EnthalpyRates],
    ) -> np.ndarray:
        def residual(state: np.ndarray) -> np.ndarray:
            return self.residual(state, (state - base) / length, time, storage(state))

        state, before = self.apply_dirichlet(guess, time), math.nan
        stale, left = not math.isclose(length, self.stage_dt, rel_tol=1e-10), residual(state)
        for _ in range(_MAX_ITERATIONS * (4 if self.nonsmooth else 1)):
            if stale:
                self.factorise(state, (state - base) / length, time, length)
            change = self.inverse(left)
            if self.linear:
                return state - change
            sizes = self.relative_change(change, state - change)
            if not np.isfinite(size := sizes.max()):
                break
            if size * min(1, size / before) <= NEWTON_TOLERANCE:
                return state - change
            if self.nonsmooth:
                state, left = line_search(residual, state, change, left)
            else:
                state, left = state - change, residual(state - change)
            stale, before = size > 0.1 * before, size
        self.stage_dt = math.nan
        raise NewtonConvergenceError(~(sizes < sizes.max()))


def line_search(
    residual: Callable[[np.ndarray], np.ndarray],
    state: np.ndarray,
    change: np.ndarray,
    left: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The state and the residual after as much of a change as does not overshoot.

    Across a kink, whole changes can go round in a cycle. The residual's component along the
    change falls steadily, and regula falsi finds where it nearly vanishes.
    """
    first = np.sum(change * left, axis=1)
    share, lower, upper = np.ones(len(state)), np.zeros(len(state)), np.ones(len(state))
    at_lower, at_upper = np.ones(len(state)), -np.ones(len(state))
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        moved = state - share[:, None] * change
        left = residual(moved)
        along = np.nan_to_num(np.sum(change * left, axis=1) / first)
        settled = (along > -0.3) & ((along < 0.5) | (share == 1))
        if settled.all():
            break
        over = along < 0
        upper, at_upper = np.where(over, [share, along], [upper, at_upper])
        lower, at_lower = np.where(over, [lower, at_lower], [share, along])
        between = np.clip(np.nan_to_num(at_lower / (at_lower - at_upper)), 0.15, 0.85)
        share = np.where(settled, share, lower + between * (upper - lower))
    return moved, left
