"""Quadratic finite elements, as a scheme: what they can solve, and at what cost."""

import math
from collections.abc import Iterator

import numpy as np
import sympy

from kacflow.errors import InputError
from kacflow.problem.flux import flux_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import ZERO, names_in
from kacflow.solvers.bands import bands_in_space, unseen_share
from kacflow.solvers.degenerate import check_signs
from kacflow.solvers.posed import check_posed
from kacflow.solvers.scheme import Advanced, Leg, Scheme, StepControl
from kacflow.solvers.sdirk import STAGES
from kacflow.solvers.sparse import WIDEST_BAND
from kacflow.solvers.steady import steady_state, uniform_guess
from kacflow.solvers.step_control import Integrator
from kacflow.solvers.weak import INTERIOR, WeakForm, has_fixed_matrices, layout_of, slopes
from kacflow.space.choice import space_of
from kacflow.space.evaluate import Evaluator
from kacflow.space.grid import Shape
from kacflow.space.inputs import Inputs


def _as_state(fields: np.ndarray) -> np.ndarray:
    return fields.reshape(*fields.shape[:2], -1).mT.reshape(len(fields), -1)


def _frames(weak: WeakForm, values: np.ndarray, times: np.ndarray) -> list[Evaluator]:
    """Up to 16 of them, at the quadrature points."""
    pairs = list(zip(map(_as_state, values.swapaxes(0, 1)), times, strict=True))
    chosen = pairs[:: 1 + len(times) // 16]
    return [weak.evaluators(state, 0 * state, time)[INTERIOR] for state, time in chosen]


class _FiniteElements(Scheme):
    name, order, compiles = "fem", 4, False

    def check(self, problem: Problem) -> None:
        for form in flux_forms(problem):
            if form.jumps:
                raise InputError(
                    f"{form.place}: finite elements cannot take a fractional Laplacian."
                )
            leading = {form.capacity, *sum(form.conductivity, ())}
            if leading == {ZERO} and form.field not in names_in(
                sympy.Add(form.source, *form.carried)
            ):
                raise InputError(
                    f"{form.place} is a constraint, and {form.field} acts as its pressure. "
                    "Elements of one order are not stable for that."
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
            check_posed(weak, uniform_guess(weak) if steady else _as_state(inputs.initial(shape)))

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
        stages = STAGES * sum(leg.steps for leg in legs)
        return stages * solve * (1 if linear else 3) + len(legs) * factorise * (1 if linear else 4)

    def overhead(self, problem: Problem) -> float:
        return 3e-4 if has_fixed_matrices(problem) else 3e-3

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

    def check_solution(self, inputs: Inputs, values: np.ndarray, times: np.ndarray) -> None:
        weak, domain = WeakForm(inputs, values.shape[3:]), inputs.problem.domain
        frames = _frames(weak, values, times)
        if not domain.steady:
            start = inputs.initial(values.shape[3:])[:, None]
            frames = _frames(weak, start, np.array([domain.time.low])) + frames
        check_signs(inputs.problem, frames, weak.layout.parts[INTERIOR].weights)

    def unseen(self, inputs: Inputs, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        problem = inputs.problem
        # No mesh has points within a jump of the initial value.
        later = problem.domain.steady | (times > problem.domain.time.low)
        if not bands_in_space(problem) or not later.any():
            return np.zeros(1)
        frames = _frames(WeakForm(inputs, values.shape[3:]), values[:, later], times[later])
        with np.errstate(all="ignore"):
            shares = np.max([unseen_share(problem, frame) for frame in frames], axis=0)
        return np.asarray(self.caution(problem) * shares)

    def advance(
        self, inputs: Inputs, initial: np.ndarray, legs: list[Leg], control: StepControl | None
    ) -> Iterator[Advanced]:
        def fields(state: np.ndarray) -> np.ndarray:
            return state.reshape(len(state), -1, initial.shape[1]).mT.reshape(initial.shape)

        weak, state = WeakForm(inputs, initial.shape[2:]), _as_state(initial)
        if inputs.problem.domain.steady:
            with np.errstate(all="ignore"):
                state, response = steady_state(weak)
            yield Advanced(fields(state), np.full(inputs.count, np.inf), legs[0].steps, response)
            return
        with np.errstate(all="ignore"):
            integrator = Integrator(weak, state, control)
        for leg in legs:
            before = integrator.stepper.work
            with np.errstate(all="ignore"):
                lost_at = integrator.cross(leg)
            yield Advanced(fields(integrator.state), lost_at, integrator.stepper.work - before)


FEM = _FiniteElements()
