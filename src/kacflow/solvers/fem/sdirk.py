"""One step of Hairer and Wanner's five-stage SDIRK method, which is L-stable and of fourth order.

Its stages share one matrix, and it damps the shock of an initial value that disagrees with a
Dirichlet condition.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kacflow.defaults import fem as defaults
from kacflow.engine.linear import LinearMap
from kacflow.problem.forms.flux import flux_forms, is_coupled
from kacflow.problem.forms.matching import evolving_fields
from kacflow.problem.language.symbolic import uses_time
from kacflow.solvers.fem.assembly import Assembler, EnthalpyRates
from kacflow.solvers.fem.degenerate import with_real_roots
from kacflow.solvers.fem.enthalpy import has_enthalpy, integral_over_field
from kacflow.solvers.fem.line_search import line_search
from kacflow.solvers.fem.linear import Inverse, LinearSolver
from kacflow.solvers.fem.rounding import coupling_ratios, rounding_errors
from kacflow.solvers.fem.switches import ramp_widths
from kacflow.solvers.fem.terms import has_constant_jacobian, jacobian_terms
from kacflow.solvers.scheme import StepControl, TimeSegment, clip_to_segment

# The Butcher tableau's diagonal, and its rows below that. The last stage is the step's result.
_DIAGONAL = 1 / 4
_TABLEAU = (
    (),
    (1 / 2,),
    (17 / 50, -1 / 25),
    (371 / 1360, -137 / 2720, 15 / 544),
    (25 / 24, -49 / 48, 125 / 16, -85 / 12),
)
# The method's weights, less those of the embedded method of third order.
_ERROR_WEIGHTS = (-3 / 16, -27 / 32, 25 / 32, 0, 1 / 4)
STAGES = len(_TABLEAU)


class NewtonConvergenceError(Exception):
    """Newton's method did not converge. `args[0]` is a mask (N,) of the samples at fault."""


class _Iterate(NamedTuple):
    """A state, its rate and the time, with the residual there."""

    state: np.ndarray
    rate: np.ndarray
    time: float
    residual: np.ndarray


class SDIRKStepper:
    """Time steps for one batch. Each stage solves residual(u, (u - base)/stage_dt, time) = 0.

    States are (N, unknowns). With an infinite `stage_dt`, that is the steady problem.

    Attributes:
        linear: Whether the matrices are constant, so that a stage is one linear solve.
        nonsmooth: Whether Newton's method uses a line search. A caller may switch it on.
        is_algebraic: Which fields have no equation for their time derivatives, (fields,).
        capacities: The capacity of each field that has an enthalpy, by the field's index.
        solver: It factorises the matrices. Steppers that run in turn may share one.
        linear_rtol: The relative residual that a solve may leave, if it iterates.
        newton_rtol: The correction, over the variation, at which Newton's method has converged.
        stages: The states at the stages of the latest step.
        work: The work done so far, in steps of the usual cost.
    """

    def __init__(
        self,
        assembler: Assembler,
        control: StepControl | None = None,
        solver: LinearSolver | None = None,
    ) -> None:
        problem = assembler.problem
        self.assembler = assembler
        self.dofs = assembler.dofs
        self.linear = has_constant_jacobian(problem)
        self.time_dependent = any(map(uses_time, problem.terms))
        self.capacities = {
            index: with_real_roots(form.capacity, problem)
            for index, form in enumerate(flux_forms(problem))
            if has_enthalpy(form, problem)
        }
        self.nonsmooth = bool(self.capacities or ramp_widths(problem))
        self.stage_dt = math.nan
        self.deadline = control.deadline if control else math.inf
        self.is_algebraic = ~np.array(evolving_fields(problem))
        self._coupling: np.ndarray | None = None
        in_time = not problem.domain.steady
        self.solver = solver or self.dofs.linear_solver(projects=self.linear or in_time)
        self._predicts = in_time and len(problem.domain.axes) == 3 and not self.linear
        self._renews_at_segments = self._predicts and any(
            uses_time(term.value) for term in jacobian_terms(problem)
        )
        self._latest: _Iterate | None = None
        self._jacobians: list[LinearMap] = []
        if problem.domain.steady:
            self.linear_rtol = defaults.LINEAR_RTOL if self.linear else defaults.NEWTON_STEP_RTOL
        else:
            self.linear_rtol = defaults.STAGE_RTOL if self.linear else defaults.NEWTON_STAGE_RTOL
        self.newton_rtol = defaults.NEWTON_RTOL
        if control and len(problem.domain.axes) == 3:
            aim = min(defaults.LARGE_NEWTON_FRACTION * control.rtol, defaults.MAX_LARGE_NEWTON_RTOL)
            self.newton_rtol = max(self.newton_rtol, aim)
        self._inverse: Inverse | None = None
        self.stages: list[np.ndarray] = []
        self.work = 0.0
        residuals = STAGES if self.linear else defaults.RESIDUALS_PER_STEP[len(problem.domain.axes)]
        self._factorisation_work = defaults.RESIDUALS_PER_FACTORISATION / residuals
        self._residual_work = 1 / residuals
        if self.capacities:
            self._residual_work *= defaults.ENTHALPY_RESIDUAL_COST
        start = problem.domain.time.low
        self.zero = np.zeros((assembler.count, self.dofs.size))
        self.dirichlet_values = assembler.dirichlet_values(start)
        if self.linear:
            self.matrices = assembler.jacobians(self.zero, self.zero, start)
            self.stiffness, self.mass = map(self.dofs.pattern.matvec, self.matrices)
            self.load = assembler.load(start)

    def factorise(self, state: np.ndarray, rate: np.ndarray, time: float, stage_dt: float) -> None:
        """Make `inverse` solve with stiffness + mass/stage_dt, linearised about this state."""
        dofs, assembler = self.dofs, self.assembler
        cached_dt, self._inverse, self._coupling = dofs.cached_inverse or (math.nan, None, None)
        if not math.isclose(stage_dt, cached_dt, rel_tol=1e-10):
            entries, mass = self.matrices if self.linear else assembler.jacobians(state, rate, time)
            if self._predicts:
                self._jacobians = list(map(dofs.pattern.matvec, (entries, mass)))
            if math.isfinite(stage_dt):
                entries = entries + mass / stage_dt
            self.factorise_entries(entries)
            assert self._inverse is not None
            has_inputs = assembler.problem.scalar_inputs or assembler.problem.coefficients
            if self.linear and not has_inputs and not dofs.is_large:
                dofs.cached_inverse = stage_dt, self._inverse, self._coupling
        self.stage_dt = stage_dt
        if not self.linear:
            self.work += self._factorisation_work

    def factorise_entries(self, entries: np.ndarray) -> None:
        """Make `inverse` solve with these matrices, (N or 1, entries)."""
        self._inverse, problem = None, self.assembler.problem
        self._inverse = self.solver.factorise(self.dofs.eliminate_dirichlet(entries))
        if is_coupled(problem) and not (self.linear and problem.domain.steady):
            self._coupling = coupling_ratios(self.dofs, entries)

    def rounding(self, state: np.ndarray) -> np.ndarray:
        """Return (N, fields) or 0: what the rounding of the other fields leaves in each field."""
        return np.zeros(()) if self._coupling is None else rounding_errors(self._coupling, state)

    def inverse(self, vectors: np.ndarray, rtol: float | None = None) -> np.ndarray:
        """Solve with the latest matrix, which is for a stage of `stage_dt`."""
        assert self._inverse is not None
        return self._inverse(vectors, rtol or self.linear_rtol)

    def residual(
        self, state: np.ndarray, rate: np.ndarray, time: float, storage: EnthalpyRates | None = None
    ) -> np.ndarray:
        """Return the residual (N, unknowns), with zeros at the prescribed unknowns."""
        if self.linear:
            load = self.load
            if self.time_dependent:
                load = self.assembler.load(time)
            residual = self.stiffness(state) + (load + self.mass(rate) if rate.any() else load)
        else:
            residual = self.assembler.residual(state, rate, time, storage)
        residual[:, self.dofs.is_dirichlet] = 0
        self.work += self._residual_work
        return residual

    def apply_dirichlet(self, state: np.ndarray, time: float) -> np.ndarray:
        """Return a copy of the state that has the prescribed values and keeps the constraints."""
        assembler = self.assembler
        values = assembler.dirichlet_values(time) if self.time_dependent else self.dirichlet_values
        return assembler.constrained(state, values, time)

    def relative_change(self, change: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return each sample's largest change, over the range of the field that changes, (N,)."""
        changes, fields = (a.reshape(len(a), -1, self.dofs.field_count) for a in (change, state))
        floor = defaults.FLAT_FIELD_FRACTION * np.abs(fields).max(axis=1)
        scale = np.ptp(fields, axis=1) + floor + 1e-300
        sizes = np.maximum(np.abs(changes).max(axis=1) - self.rounding(state), 0)
        return np.asarray(np.max(sizes / scale, axis=1))

    def step(
        self, state: np.ndarray, start: float, dt: float, segment: TimeSegment
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the state at `start + dt`, and the embedded estimate of its error.

        The stages' times are kept inside the segment, since the equations may switch at its ends.

        Raises:
            NewtonConvergenceError: If a stage does not converge.
        """
        rates: list[np.ndarray] = []
        enthalpy_rates: list[EnthalpyRates] = []
        self.stages = []
        self.assembler.begin_step(start, dt)
        stage, stage_dt = state, _DIAGONAL * dt
        if self._renews_at_segments and start == segment.start:
            self.stage_dt = math.nan  # a switch may have changed the matrices
        enthalpy_change = self.enthalpy_change(state)
        for weights in _TABLEAU:
            base = state + dt * _weighted_sum(weights, rates)
            explicit_change = {
                field: dt * _weighted_sum(weights, [each[field] for each in enthalpy_rates])
                for field in self.capacities
            }

            def storage(now: np.ndarray, known: dict[int, Any] = explicit_change) -> EnthalpyRates:
                changes = enthalpy_change(now)
                return {field: (changes[field] - known[field]) / stage_dt for field in changes}

            stage_time = start + dt * sum(weights) + stage_dt
            time = float(clip_to_segment(stage_time, segment.start, segment.stop))
            if self.capacities:
                guess = stage
            else:
                guess = base if self.linear or not rates else base + stage_dt * rates[-1]
            if self.is_algebraic.any():  # such a field may jump, and its rates then mean nothing
                is_algebraic = np.tile(self.is_algebraic, self.dofs.elements.node_count)
                guess = np.where(is_algebraic, stage, guess)
            stage = self.solve_stage(base, guess, time, stage_dt, storage)
            rates.append((stage - base) / stage_dt)
            enthalpy_rates.append(storage(stage))
            self.stages.append(stage)
        return stage, dt * np.tensordot(_ERROR_WEIGHTS, rates, 1)

    def enthalpy_change(self, start: np.ndarray) -> Callable[[np.ndarray], dict[int, np.ndarray]]:
        """Return the function from a state to each enthalpy's change since `start`, (points, N)."""
        if not self.capacities:
            return lambda state: {}
        problem = self.assembler.problem
        unknowns = {i: problem.field_function(problem.fields[i]) for i in self.capacities}
        before = self.assembler.interior_evaluator(start, 0)

        def change(state: np.ndarray) -> dict[int, np.ndarray]:
            after = self.assembler.interior_evaluator(state, 0)
            return {
                field: integral_over_field(self.capacities[field], unknown, before(unknown), after)
                for field, unknown in unknowns.items()
            }

        return change

    def solve_stage(
        self,
        base: np.ndarray,
        guess: np.ndarray,
        time: float,
        stage_dt: float,
        storage: Callable[[np.ndarray], EnthalpyRates],
    ) -> np.ndarray:
        """Solve one stage by Newton's method, keeping a factorisation while it converges fast."""

        def residual_at(state: np.ndarray) -> np.ndarray:
            rate = (state - base) / stage_dt
            self._latest = _Iterate(
                state, rate, time, self.residual(state, rate, time, storage(state))
            )
            return self._latest.residual

        state = self.apply_dirichlet(guess, time)
        stale = not math.isclose(stage_dt, self.stage_dt, rel_tol=1e-10)
        previous_size: np.ndarray | float = math.nan
        if self._predicts and not (stale or self.assembler.ramps):
            state, changes = self._predict(state, (state - base) / stage_dt, time)
            # Matrices that have become far too stiff also make a correction small beside that
            # change. So each step's first stage measures the contraction between true residuals.
            previous_size = changes if self.stages else math.nan
        residual = residual_at(state)
        max_iterations = defaults.MAX_STAGE_ITERATIONS
        if self.nonsmooth:
            max_iterations = defaults.MAX_NONSMOOTH_STAGE_ITERATIONS
        for _ in range(max_iterations):
            if stale:
                self.factorise(state, (state - base) / stage_dt, time, stage_dt)
            correction = self.inverse(residual)
            corrected = state - correction
            if self.linear:
                return corrected
            sizes = self.relative_change(correction, corrected)
            if not np.isfinite(size := sizes.max()):
                break
            # The rate of contraction predicts the next correction.
            if np.max(sizes * np.fmin(1, sizes / previous_size)) <= self.newton_rtol:
                return corrected
            if self.nonsmooth:
                state, residual = line_search(residual_at, state, correction, residual)
            else:
                state, residual = corrected, residual_at(corrected)
            stale = size > defaults.REFACTORISE_CONTRACTION * np.max(previous_size)
            previous_size = size
        self.stage_dt = math.nan
        raise NewtonConvergenceError(~(sizes < sizes.max()))

    def _predict(
        self, state: np.ndarray, rate: np.ndarray, time: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a stage's first iterate, and its relative change (N,) from the latest one.

        It solves the equations as linearised there, which needs no quadrature.
        """
        assert self._latest is not None
        latest, (stiffness, mass), load = self._latest, self._jacobians, self.assembler.fixed_load
        residual = latest.residual + stiffness(state - latest.state) + mass(rate - latest.rate)
        residual += load(time) - load(latest.time)
        state = state - self.inverse(residual * ~self.dofs.is_dirichlet)
        return state, self.relative_change(state - latest.state, state)


def _weighted_sum(weights: tuple[float, ...], arrays: list[np.ndarray]) -> Any:
    return sum(weight * array for weight, array in zip(weights, arrays, strict=True))
