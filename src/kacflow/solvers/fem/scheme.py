"""Quadratic finite elements, as a scheme: what they can solve, and at what cost."""

import math
from collections.abc import Iterator

import numpy as np
import sympy

from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.problem.forms.flux import flux_forms
from kacflow.problem.language.symbolic import ZERO, names_in
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.assembly import (
    INTERIOR,
    Assembler,
    dof_map_of,
    has_constant_jacobian,
    jacobian_terms,
)
from kacflow.solvers.fem.bands import spatial_bands, unresolved_fraction
from kacflow.solvers.fem.degenerate import check_signs
from kacflow.solvers.fem.sdirk import STAGES
from kacflow.solvers.fem.sparse import MAX_BANDWIDTH
from kacflow.solvers.fem.steady import steady_state, uniform_guess
from kacflow.solvers.fem.step_control import AdaptiveIntegrator
from kacflow.solvers.fem.well_posed import check_well_posed
from kacflow.solvers.scheme import Scheme, SegmentResult, StepControl, TimeSegment
from kacflow.spaces.choice import discretise
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.grid import Shape


def _as_state(fields: np.ndarray) -> np.ndarray:
    return fields.reshape(*fields.shape[:2], -1).mT.reshape(len(fields), -1)


def _snapshot_evaluators(weak: Assembler, values: np.ndarray, times: np.ndarray) -> list[Evaluator]:
    """Up to 16 of them, at the quadrature points."""
    pairs = list(zip(map(_as_state, values.swapaxes(0, 1)), times, strict=True))
    chosen = pairs[:: 1 + len(times) // 16]
    return [weak.evaluators(state, 0 * state, time)[INTERIOR] for state, time in chosen]


class _FEMScheme(Scheme):
    name, order, compiles = "fem", 4, False

    def check(self, problem: Problem) -> None:
        for form in flux_forms(problem):
            if form.fractional_terms:
                raise InputError(
                    f"{form.location}: finite elements cannot take a fractional Laplacian."
                )
            leading = {form.capacity, *sum(form.conductivity, ())}
            if leading == {ZERO} and form.field not in names_in(
                sympy.Add(form.source, *form.advective_flux)
            ):
                raise InputError(
                    f"{form.location} is a constraint, and {form.field} acts as its pressure. "
                    "Elements of one order are not stable for that."
                )
        layout = dof_map_of(problem, discretise(problem).coarsest_shape)
        anchored = {field for _, field, _ in layout.dirichlet}
        anchored |= {
            s.field
            for s in jacobian_terms(problem)
            if s.trial == 0 and s.integrand.region in layout.quadratures
        }
        if problem.domain.steady and (loose := set(range(layout.field_count)) - anchored):
            raise InputError(
                f"The steady {problem.fields[min(loose)]} is fixed only up to a constant. Hold its "
                "value on some piece of the boundary."
            )

    def check_inputs(self, inputs: Inputs, shape: Shape) -> None:
        weak = Assembler(inputs, shape)
        with np.errstate(all="ignore"):
            steady = inputs.problem.domain.steady
            check_well_posed(
                weak, uniform_guess(weak) if steady else _as_state(inputs.initial(shape))
            )

    def cost(self, problem: Problem, shape: Shape, legs: list[TimeSegment], sharing: int) -> float:
        axes = len(problem.domain.axes)
        fields = len(problem.fields)
        linear = has_constant_jacobian(problem)
        unknowns = fields * math.prod(shape)
        band = min(
            fields * 2 * math.prod(shape) ** (1 - 1 / axes), MAX_BANDWIDTH * (1, 1.5, 10)[axes - 1]
        )
        solve = 1e-9 * unknowns * (45 + 0.8 * band + (not linear) * 25 * axes**2)
        factorise = 1e-9 * unknowns * (100 * axes**2 + 0.1 * band**2) / sharing
        if problem.domain.steady:
            return (1 if linear else 8) * (solve + 3 * factorise)
        stages = STAGES * sum(leg.steps for leg in legs)
        return stages * solve * (1 if linear else 3) + len(legs) * factorise * (1 if linear else 4)

    def overhead(self, problem: Problem) -> float:
        return 3e-4 if has_constant_jacobian(problem) else 3e-3

    def batch_size(self, problem: Problem, shape: Shape) -> int:
        most = 2**14 if len(problem.domain.axes) == 1 else 2**13
        return int(2 ** np.clip(np.floor(np.log2(most / math.prod(shape))), 0, 5))

    def group_size(self, problem: Problem) -> int:
        """They then share their factorisations, which are most of the work beyond one axis."""
        by_numbers = has_constant_jacobian(problem) and not problem.coefficients
        pays = (
            by_numbers
            and len(problem.domain.axes) > 1
            and len(problem.scalar_inputs) < len(problem.random)
        )
        return 1 if not pays else 8 if len(problem.scalar_inputs) <= 2 else 4

    def safety_factor(self, problem: Problem) -> float:
        """At a corner, or at a jump that the cells cannot follow, the error may fall like h."""
        return 2.0

    def check_solution(self, inputs: Inputs, values: np.ndarray, times: np.ndarray) -> None:
        weak, domain = Assembler(inputs, values.shape[3:]), inputs.problem.domain
        frames = _snapshot_evaluators(weak, values, times)
        if not domain.steady:
            start = inputs.initial(values.shape[3:])[:, None]
            frames = _snapshot_evaluators(weak, start, np.array([domain.time.low])) + frames
        check_signs(inputs.problem, frames, weak.dofs.quadratures[INTERIOR].weights)

    def unresolved_error(self, inputs: Inputs, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        problem = inputs.problem
        # No mesh has points within a jump of the initial value.
        later = problem.domain.steady | (times > problem.domain.time.low)
        if not spatial_bands(problem) or not later.any():
            return np.zeros(1)
        frames = _snapshot_evaluators(
            Assembler(inputs, values.shape[3:]), values[:, later], times[later]
        )
        with np.errstate(all="ignore"):
            shares = np.max([unresolved_fraction(problem, frame) for frame in frames], axis=0)
        return np.asarray(self.safety_factor(problem) * shares)

    def advance(
        self,
        inputs: Inputs,
        initial: np.ndarray,
        legs: list[TimeSegment],
        control: StepControl | None,
    ) -> Iterator[SegmentResult]:
        def fields(state: np.ndarray) -> np.ndarray:
            return state.reshape(len(state), -1, initial.shape[1]).mT.reshape(initial.shape)

        weak, state = Assembler(inputs, initial.shape[2:]), _as_state(initial)
        if inputs.problem.domain.steady:
            with np.errstate(all="ignore"):
                state, response = steady_state(weak)
            yield SegmentResult(
                fields(state), np.full(inputs.count, np.inf), legs[0].steps, response
            )
            return
        with np.errstate(all="ignore"):
            integrator = AdaptiveIntegrator(weak, state, control)
        for leg in legs:
            before = integrator.stepper.work
            with np.errstate(all="ignore"):
                lost_at = integrator.integrate(leg)
            yield SegmentResult(fields(integrator.state), lost_at, integrator.stepper.work - before)


FEM = _FEMScheme()
