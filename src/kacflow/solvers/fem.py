"""Quadratic finite elements, stepped by an L-stable implicit Runge-Kutta method of fourth order.

The method is Hairer and Wanner's five-stage SDIRK. Its stages share one matrix, and it damps the
shock of an initial value that disagrees with a wall.
"""

import math
from collections.abc import Iterator

import numpy as np

from kacflow.errors import InputError, SolveError
from kacflow.problem.flux import flux_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import uses_time
from kacflow.solvers.posed import check_posed
from kacflow.solvers.scheme import Leg, Scheme
from kacflow.solvers.sparse import WIDEST_BAND, Linear
from kacflow.solvers.weak import WeakForm, has_fixed_matrices, layout_of, slopes
from kacflow.space.choice import space_of
from kacflow.space.grid import Shape
from kacflow.space.inputs import Inputs

_DIAGONAL = 1 / 4
_TABLEAU = (
    (),
    (1 / 2,),
    (17 / 50, -1 / 25),
    (371 / 1360, -137 / 2720, 15 / 544),
    (25 / 24, -49 / 48, 125 / 16, -85 / 12),
)
_NEWTON_TOLERANCE = 1e-9  # of how a field varies
_MOST_ITERATIONS, _MOST_HALVINGS = 14, 12


class _StalledError(Exception):
    """Newton's method did not settle. `args[0]` marks the inputs, and `args[1]` is the time."""


class _Stepper:
    """One batch's stages. Each solves residual(state, (state - base)/length, time) = 0."""

    def __init__(self, weak: WeakForm) -> None:
        self.weak, self.layout = weak, weak.layout
        self.linear = has_fixed_matrices(weak.problem)
        self.timed = any(map(uses_time, weak.problem.terms))
        self.length = math.nan  # of the stage that `inverse` is for
        self.inverse: Linear
        zero = np.zeros((weak.count, self.layout.size))
        start = weak.problem.domain.time.low
        self.held, self.zero = weak.held_values(start), zero
        if self.linear:
            self.matrices = weak.matrices(zero, zero, start)
            self.stiffness, self.mass = map(self.layout.pattern.product, self.matrices)
            self.load = weak.residual(zero, zero, start)

    def factorise(self, state: np.ndarray, rate: np.ndarray, time: float, length: float) -> None:
        layout, problem = self.layout, self.weak.problem
        kept_length, self.inverse = layout.kept_inverse
        if not math.isclose(length, kept_length, rel_tol=1e-10):
            stiffness, mass = (
                self.matrices if self.linear else self.weak.matrices(state, rate, time)
            )
            self.inverse = layout.pattern.inverse(layout.without_held(stiffness + mass / length))
            if self.linear and not problem.numbers and not problem.coefficients:
                layout.kept_inverse = length, self.inverse
        self.length = length

    def correction(self, state: np.ndarray, rate: np.ndarray, time: float) -> np.ndarray:
        if self.linear:
            load = self.weak.residual(self.zero, self.zero, time) if self.timed else self.load
            residual = self.stiffness(state) + (load + self.mass(rate) if rate.any() else load)
        else:
            residual = self.weak.residual(state, rate, time)
        residual[:, self.layout.is_held] = 0
        return self.inverse(residual)

    def with_held(self, state: np.ndarray, time: float) -> np.ndarray:
        state = state.copy()
        state[:, self.layout.is_held] = self.weak.held_values(time) if self.timed else self.held
        return state

    def relative(self, change: np.ndarray, state: np.ndarray) -> np.ndarray:
        """(N,): the largest change, as a share of how its field varies."""
        changes, fields = (a.reshape(len(a), -1, self.layout.fields) for a in (change, state))
        scale = np.ptp(fields, axis=1) + 1e-4 * np.abs(fields).max(axis=1) + 1e-300
        return np.asarray(np.max(np.abs(changes).max(axis=1) / scale, axis=1))

    def stage(self, base: np.ndarray, rate: np.ndarray, time: float, length: float) -> np.ndarray:
        state = self.with_held(base if self.linear else base + length * rate, time)
        stale = not math.isclose(length, self.length, rel_tol=1e-10)
        before = math.nan
        for _ in range(_MOST_ITERATIONS):
            rate = (state - base) / length
            if stale:
                self.factorise(state, rate, time, length)
            change = self.correction(state, rate, time)
            state = state - change
            if self.linear:
                return state
            sizes = self.relative(change, state)
            if not np.isfinite(size := sizes.max()):
                break
            if size * min(1, size / before) <= _NEWTON_TOLERANCE:
                return state
            stale, before = size > 0.1 * before, size
        self.length = math.nan
        raise _StalledError(~(sizes < sizes.max()), time)

    def step(
        self, state: np.ndarray, start: float, length: float, leg: Leg, halvings: int = 0
    ) -> np.ndarray:
        margin = 1e-9 * (leg.stop - leg.start)  # a source that switches is read from the inside
        rates, staged = [self.zero], state
        try:
            for weights in _TABLEAU:
                base = state + sum(
                    length * w * rate for w, rate in zip(weights, rates[1:], strict=True)
                )
                time = min(start + length * (sum(weights) + _DIAGONAL), leg.stop - margin)
                staged = self.stage(base, rates[-1], time, _DIAGONAL * length)
                rates.append((staged - base) / (_DIAGONAL * length))
        except _StalledError:
            if halvings == _MOST_HALVINGS:
                raise
            halfway = self.step(state, start, length / 2, leg, halvings + 1)
            return self.step(halfway, start + length / 2, length / 2, leg, halvings + 1)
        return staged

    def steady(self) -> np.ndarray:
        """Newton's method, with each step shortened until the next correction is smaller."""
        state = self.with_held(_uniform_guess(self.weak), 0)
        for _ in range(100):
            self.factorise(state, self.zero, 0, math.inf)
            change = self.correction(state, self.zero, 0)
            share = np.ones((len(state), 1))
            if self.linear or self.relative(change, state - change).max() < _NEWTON_TOLERANCE:
                return state - change
            for _ in range(30):
                following = self.correction(state - share * change, self.zero, 0)
                better = np.linalg.norm(following, axis=1) <= np.linalg.norm(change, axis=1)
                if (done := better | (self.relative(change, state) < 1e-7)).all():
                    break
                share[~done] /= 2
            state = state - share * change
        raise SolveError("Newton's method finds no steady state. Give the problem a span of time.")


def _uniform_guess(weak: WeakForm) -> np.ndarray:
    """For each field the mean of its held values, or else the level that balances best."""
    layout = weak.layout
    guess, held = np.zeros((weak.count, layout.size)), weak.held_values(0)
    owners = np.flatnonzero(layout.is_held) % layout.fields
    for field in range(layout.fields):
        own = guess[:, field :: layout.fields]
        if (owners == field).any():
            own[:] = held[:, owners == field].mean(axis=1, keepdims=True)
        elif not has_fixed_matrices(weak.problem):
            levels, imbalances = np.geomspace(1e-6, 1e9, 61), []
            for level in levels:
                own[:] = level
                imbalances.append(
                    weak.residual(guess, 0 * guess, 0)[:, field :: layout.fields].sum(axis=1)
                )
            own[:] = levels[np.argmin(np.nan_to_num(np.abs(imbalances), nan=np.inf), axis=0), None]
    return guess


def _as_state(fields: np.ndarray) -> np.ndarray:
    return fields.reshape(*fields.shape[:2], -1).mT.reshape(len(fields), -1)


class _FiniteElements(Scheme):
    name, order, compiles = "fem", 4, False

    def check(self, problem: Problem) -> None:
        for form in flux_forms(problem):
            if form.jumps:
                raise InputError(
                    f"{form.place}: finite elements cannot take a fractional Laplacian."
                )
        layout = layout_of(problem, space_of(problem).coarsest)
        anchored = {field for _, field, _ in layout.held}
        anchored |= {
            s.field for s in slopes(problem) if s.trial == 0 and s.of.where in layout.parts
        }
        if problem.domain.steady and (loose := set(range(layout.fields)) - anchored):
            raise InputError(
                f"The steady {problem.fields[min(loose)]} is fixed only up to a constant. Hold its "
                "value on some piece of the boundary."
            )

    def check_inputs(self, inputs: Inputs, shape: Shape) -> None:
        weak = WeakForm(inputs, shape)
        with np.errstate(all="ignore"):
            steady = inputs.problem.domain.steady
            check_posed(weak, _uniform_guess(weak) if steady else _as_state(inputs.initial(shape)))

    def cost(self, problem: Problem, shape: Shape, legs: list[Leg], sharing: int) -> float:
        axes = len(problem.domain.axes)
        fields = len(problem.fields)
        linear = has_fixed_matrices(problem)
        unknowns = fields * math.prod(shape)
        band = min(
            fields * 2 * math.prod(shape) ** (1 - 1 / axes), WIDEST_BAND * (1, 1.5, 10)[axes - 1]
        )
        solve = 1e-9 * unknowns * (45 + 0.8 * band + (not linear) * 25 * axes**2)
        factorise = 1e-9 * unknowns * (100 * axes**2 + 0.1 * band**2) / sharing
        if problem.domain.steady:
            return (1 if linear else 8) * (solve + 3 * factorise)
        stages = len(_TABLEAU) * sum(leg.steps for leg in legs)
        return stages * solve * (1 if linear else 3) + len(legs) * factorise * (1 if linear else 4)

    def batch_size(self, problem: Problem, shape: Shape) -> int:
        most = 2**14 if len(problem.domain.axes) == 1 else 2**13
        return int(2 ** np.clip(np.floor(np.log2(most / math.prod(shape))), 0, 5))

    def sharing(self, problem: Problem) -> int:
        """They then share their factorisations, which are most of the work beyond one axis."""
        by_numbers = has_fixed_matrices(problem) and not problem.coefficients
        pays = (
            by_numbers
            and len(problem.domain.axes) > 1
            and len(problem.numbers) < len(problem.random)
        )
        return 1 if not pays else 8 if len(problem.numbers) <= 2 else 4

    def caution(self, problem: Problem) -> float:
        """At a corner, or at a jump that the cells cannot follow, the error may fall like h."""
        return 2.0

    def advance(
        self, inputs: Inputs, initial: np.ndarray, legs: list[Leg]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with np.errstate(all="ignore"):
            stepper = _Stepper(WeakForm(inputs, initial.shape[2:]))
            state = _as_state(initial)
        for leg in legs:
            try:
                with np.errstate(all="ignore"):
                    state = (
                        stepper.steady()
                        if inputs.problem.domain.steady
                        else _over(stepper, state, leg)
                    )
                    lost_at = np.where((np.abs(state) < 1e150).all(axis=1), np.inf, leg.stop)
            except _StalledError as stall:
                lost_at = np.where(stall.args[0], stall.args[1], np.inf)
            if inputs.problem.domain.steady and np.isfinite(lost_at).any():
                raise SolveError("The problem has no single steady state.")
            yield state.reshape(len(state), -1, initial.shape[1]).mT.reshape(initial.shape), lost_at


def _over(stepper: _Stepper, state: np.ndarray, leg: Leg) -> np.ndarray:
    length = (leg.stop - leg.start) / leg.steps
    for index in range(leg.steps):
        state = stepper.step(state, leg.start + index * length, length, leg)
    return state


FEM = _FiniteElements()
