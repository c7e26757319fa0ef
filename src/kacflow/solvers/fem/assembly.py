"""Assembling the weak form's residual and Jacobians for a batch of inputs on one mesh."""

import copy
from typing import Any

import numpy as np

from kacflow.inputs.batch import Inputs
from kacflow.problem.forms.weak import INTERIOR
from kacflow.solvers.fem.dofs import dof_map_of
from kacflow.solvers.fem.poles import pole_guard_values, poles
from kacflow.solvers.fem.switches import ramp_widths
from kacflow.solvers.fem.terms import integrands, jacobian_terms, rate_name, storage_name
from kacflow.spaces.elements import ElementEvaluator
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.grid import Shape

# The time derivative (points, N) of each enthalpy, by the index of its field.
EnthalpyRates = dict[int, np.ndarray]


class Assembler:
    """The discrete equations residual(state, rate, time) = 0 for a batch of N inputs.

    A state and its rate, which is its time derivative, are (N, unknowns) in the order of `DofMap`.

    Attributes:
        numbers: Each scalar input, (N,), or (1,) if the whole batch shares it.
        functions: Each coefficient function's nodal values, (nodes, N).
        ramps: The current width of each switch's ramp, by its symbol's name.
        pole_guards: The current values of each pole's symbols.
    """

    def __init__(self, inputs: Inputs, shape: Shape) -> None:
        self.inputs = inputs
        self.problem = inputs.problem
        self.count = inputs.count
        self.dofs = dof_map_of(self.problem, shape)
        # A number that the whole batch shares leaves it one matrix to factorise.
        numbers = {name: inputs.values[name] for name in self.problem.scalar_inputs}
        self.numbers = {name: v[:1] if (v == v[0]).all() else v for name, v in numbers.items()}
        self.functions = {
            name: inputs.channel(name, shape).reshape(self.count, -1).T
            for name in self.problem.coefficients
        }
        widths = ramp_widths(self.problem).values()
        self.ramps = {width.name: np.full(1, 1e-200) for width in widths}
        self.pole_guards = pole_guard_values(self.problem, None)

    def guard_poles(self, state: np.ndarray) -> None:
        """From now on, keep each divisor on the side of zero that it has in this state."""
        start = self.interior_evaluator(state, self.problem.domain.time.low)
        self.pole_guards = pole_guard_values(self.problem, start)

    def is_past_a_pole(self, state: np.ndarray, time: float) -> np.ndarray:
        """Return whether the guards alter each sample's equations in this state, (N,)."""
        zero, guarded = np.zeros_like(state), poles(self.problem)
        evaluators = self.evaluators(state, zero, time).values() if guarded else ()
        overshoots = (evaluate(pole.overshoot) for evaluate in evaluators for pole in guarded)
        if not any(np.any(overshoot > 0) for overshoot in overshoots):
            return np.zeros(self.count, bool)
        unguarded = copy.copy(self)
        unguarded.pole_guards = pole_guard_values(self.problem, None)
        differs = self.residual(state, zero, time) != unguarded.residual(state, zero, time)
        return np.asarray(differs.any(axis=1))

    def widen_ramps(self, state: np.ndarray, time: float) -> None:
        """Keep each ramp's width at h² times the largest magnitude that its level set has had.

        Here h is the mean spacing of the nodes, as a fraction of the domain.
        """
        if not self.ramps:
            return
        evaluate = self.interior_evaluator(state, time)
        spacing = len(self.dofs.elements.nodes) ** (-1 / len(self.problem.domain.axes))
        for level, width in ramp_widths(self.problem).items():
            magnitude = np.nan_to_num(np.abs(evaluate(level)), posinf=0).max(axis=0)
            self.ramps[width.name] = np.maximum(self.ramps[width.name], spacing**2 * magnitude)

    def _known_values(self, time: float) -> dict[str, Any]:
        """Return every value that is uniform in space, by name."""
        at_time = self.inputs.at_times(np.array([time]))
        histories = {name: values[:, 0] for name, values in at_time.items()}
        return self.numbers | self.ramps | self.pole_guards | histories | {"t": np.float64(time)}

    def evaluators(
        self, state: np.ndarray, rate: np.ndarray, time: float, storage: EnthalpyRates | None = None
    ) -> dict[str, Evaluator]:
        """Return an evaluator at each region's quadrature points. Values broadcast to (points, N).

        An enthalpy that `storage` leaves out is constant in time.
        """
        dofs, functions, known = self.dofs, dict(self.functions), self._known_values(time)
        for index, field in enumerate(self.problem.fields):
            functions[field] = state[:, index :: dofs.field_count].T
            functions[rate_name(field)] = rate[:, index :: dofs.field_count].T
            known[storage_name(field)] = (storage or {}).get(index, 0.0)
        return {
            region: ElementEvaluator(dofs.elements, quadrature, known, functions)
            for region, quadrature in dofs.quadratures.items()
        }

    def interior_evaluator(self, state: np.ndarray, time: float) -> Evaluator:
        """Return an evaluator at the interior's quadrature points, with every rate zero."""
        return self.evaluators(state, np.broadcast_to(0.0, state.shape), time)[INTERIOR]

    def residual(
        self, state: np.ndarray, rate: np.ndarray, time: float, storage: EnthalpyRates | None = None
    ) -> np.ndarray:
        """Return the weak form against every shape function, (N, unknowns).

        The rows of prescribed unknowns are included.
        """
        dofs, evaluators = self.dofs, self.evaluators(state, rate, time, storage)
        total = np.zeros((len(dofs.elements.nodes), dofs.field_count, self.count))
        for integrand in integrands(self.problem):
            if integrand.region in evaluators:
                integral = dofs.quadratures[integrand.region].integrals[integrand.test]
                values = np.atleast_2d(evaluators[integrand.region](integrand.value))
                at_points = np.broadcast_to(values, (integral.shape[1], values.shape[1]))
                total[:, integrand.field] += integral @ at_points
        return total.reshape(dofs.size, -1).T

    def jacobians(self, state: np.ndarray, rate: np.ndarray, time: float) -> list[np.ndarray]:
        """Return the residual's derivatives by the state and by the rate: stiffness and mass.

        Each is (N or 1, entries), in the order of `dofs.pattern`.
        """
        evaluators = self.evaluators(state, rate, time)
        totals = [np.zeros((1, len(self.dofs.pattern.keys)))] * 2
        for term in jacobian_terms(self.problem):
            if term.integrand.region in evaluators:
                values = evaluators[term.integrand.region](term.value)
                # A root's derivative is infinite at zero, and Newton's method can do without it.
                coefficient = np.nan_to_num(values, posinf=0, neginf=0)
                totals[term.wrt_rate] = totals[term.wrt_rate] + self.dofs.entries(term, coefficient)
        return totals

    def dirichlet_values(self, time: float) -> np.ndarray:
        """Return the prescribed values, (N, prescribed unknowns). At a corner the last one wins."""
        dofs, axes = self.dofs, self.problem.domain.axes
        state = np.zeros((dofs.size, self.count))
        for nodes, field, value in dofs.dirichlet:
            points = dict(zip(axes, dofs.elements.nodes[nodes].T[..., None], strict=True))
            functions = {name: values[nodes] for name, values in self.functions.items()}
            known = points | functions | self._known_values(time)
            state[nodes * dofs.field_count + field] = Evaluator(known)(value)
        return state[dofs.is_dirichlet].T
