"""Assembling the weak form's residual and Jacobians for a batch of inputs on one mesh."""

import copy
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from sympy import Expr

from kacflow.engine.linear import LinearMap
from kacflow.inputs.batch import Inputs
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.weak import INTERIOR, Integrand
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.affine import affine_form
from kacflow.solvers.fem.dofs import DofMap, dof_map_of
from kacflow.solvers.fem.moving_sources import moving_load, moving_terms
from kacflow.solvers.fem.poles import pole_guard_values, poles
from kacflow.solvers.fem.switches import ramp_widths
from kacflow.solvers.fem.terms import integrands, rate_name, storage_name
from kacflow.spaces.elements import ElementEvaluator
from kacflow.spaces.grid import Shape

# The time derivative (points, N) of each enthalpy, by the index of its field.
EnthalpyRates = dict[int, np.ndarray]


@lru_cache(maxsize=32)
def _zero_gradients(problem: Problem) -> dict[Expr, np.float64]:
    return {part: np.float64(0) for field in problem.fields for part in problem.gradient(field)}


class _FixedMatrices:
    """The stiffness and mass that need no quadrature, for one batch at one time."""

    def __init__(self, dofs: DofMap, evaluate: Evaluator) -> None:
        self.dofs = dofs
        self.entries = [matrices(evaluate) for matrices in dofs.fixed_matrices]

    @cached_property
    def _products(self) -> list[LinearMap]:
        return list(map(self.dofs.pattern.matvec, self.entries))

    @cached_property
    def _of_uniform_fields(self) -> np.ndarray:
        """The stiffness times each field's unit function, (fields, N or 1, unknowns)."""
        units = np.tile(np.eye(self.dofs.field_count), self.dofs.elements.node_count)
        count = len(self.entries[0])
        return np.array([self._products[0](np.tile(unit, (count, 1))) for unit in units])

    def __call__(self, state: np.ndarray, rate: np.ndarray) -> np.ndarray:
        """Return their part of the residual, (N, unknowns).

        Each field's mean is taken out first. Its rounding would otherwise stall Newton's method.
        """
        stiffness, mass = self._products
        fields = state.reshape(len(state), -1, self.dofs.field_count)
        means = fields.mean(axis=1, keepdims=True)
        total = stiffness((fields - means).reshape(state.shape))
        total += (means.transpose(2, 0, 1) * self._of_uniform_fields).sum(axis=0)
        return total + mass(rate) if rate.any() else total


class Assembler:
    """The discrete equations residual(state, rate, time) = 0 for a batch of N inputs.

    A state and its rate, which is its time derivative, are (N, unknowns) in the order of `DofMap`.
    Where the shape is an input, N is 1 and the mesh is moved to that input's shape, unless
    an assembler `like` this one has done so.

    Attributes:
        numbers: Each scalar input, (N,), or (1,) if the whole batch shares it.
        functions: Each coefficient function's nodal values, (nodes, N).
        ramps: The current width of each switch's ramp, by its symbol's name.
        pole_guards: The current values of each pole's symbols.
    """

    def __init__(self, inputs: Inputs, shape: Shape, like: "Assembler | None" = None) -> None:
        self.inputs = inputs
        self.problem = inputs.problem
        self.count = inputs.count
        self.dofs: DofMap = dof_map_of(self.problem, shape)
        if deformation := self.problem.deformation:
            own = {name: inputs.values[name].item() for name in deformation.names}
            if like and all(like.numbers[name] == value for name, value in own.items()):
                self.dofs = like.dofs
            else:
                self.dofs = self.dofs.moved(deformation.moved(self.dofs.elements.mesh, own))
        # A number that the whole batch shares leaves it one matrix to factorise.
        numbers = {name: inputs.values[name] for name in self.problem.scalar_inputs}
        self.numbers: dict[str, np.ndarray] = {
            name: v[:1] if (v == v[0]).all() else v for name, v in numbers.items()
        }
        self.functions = {
            name: inputs.channel(name, shape).reshape(self.count, -1).T
            for name in self.problem.coefficients
        }
        widths = ramp_widths(self.problem).values()
        self.ramps = {width.name: np.full(1, 1e-200) for width in widths}
        self.pole_guards = pole_guard_values(self.problem, None)
        self._histories_at = lru_cache(2)(lambda time: inputs.at_times(np.array([time])))
        self._latest_fixed: tuple[float, _FixedMatrices] | None = None
        self._latest_moving: tuple[float, np.ndarray] | None = None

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

    def _known_values(self, time: float) -> dict[Any, Any]:
        """Return every value that is uniform in space, by name."""
        histories = {name: values[:, 0] for name, values in self._histories_at(time).items()}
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
        # Quadrature is as quick in 2D, and rounds less. A moved mesh may never need its matrices.
        is_one_off = self.problem.deformation and self._latest_fixed is None
        if len(self.problem.domain.axes) < 3 or is_one_off:
            total = self._integrate(integrands(self.problem), state, rate, time, storage)
            return self._with_moving_load(total, time)
        total = self._fixed(time)(state, rate) + self.fixed_load(time)
        if remainder := affine_form(self.problem).remainder:
            total += self._integrate(remainder, state, rate, time, storage)
        return total

    def load(self, time: float) -> np.ndarray:
        """Return the residual where the state and the rate are zero, (N or 1, unknowns)."""
        total = self.fixed_load(time)
        if remainder := affine_form(self.problem).remainder:
            zero = np.zeros((self.count, self.dofs.size))
            total = total + self._integrate(remainder, zero, zero, time, None)
        return total

    def fixed_load(self, time: float) -> np.ndarray:
        """Return the part of `load` that needs no quadrature in the cells."""
        total = self.dofs.fixed_loads(Evaluator(self._known_values(time)))
        return self._with_moving_load(total, time)

    def _with_moving_load(self, total: np.ndarray, time: float) -> np.ndarray:
        if not moving_terms(self.problem):
            return total
        if self._latest_moving is None or self._latest_moving[0] != time:
            known, elements = self._known_values(time), self.dofs.elements
            load = moving_load(self.problem, elements, known, self.functions, self.count)
            self._latest_moving = time, load
        return np.asarray(total + self._latest_moving[1])

    def _fixed(self, time: float) -> _FixedMatrices:
        moment = time if any(each.uses_time for each in self.dofs.fixed_matrices) else 0.0
        if self._latest_fixed is None or self._latest_fixed[0] != moment:
            evaluate = Evaluator(self._known_values(time))
            self._latest_fixed = moment, _FixedMatrices(self.dofs, evaluate)
        return self._latest_fixed[1]

    def _integrate(
        self,
        terms: Iterable[Integrand],
        state: np.ndarray,
        rate: np.ndarray,
        time: float,
        storage: EnthalpyRates | None,
    ) -> np.ndarray:
        evaluators = self.evaluators(state, rate, time, storage)
        values = ((t, evaluators[t.region](t.value)) for t in terms if t.region in evaluators)
        return self.dofs.integrate(values, self.count)

    def imbalance(self, levels: np.ndarray, field: int) -> np.ndarray:
        """Return (N,): the sum of a field's steady residual, where the fields are uniform.

        `levels` (N, fields) holds their values. The shape functions sum to 1, so this is an
        integral of the sources and the outflow, which costs far less than a residual.
        """
        problem, dofs = self.problem, self.dofs
        known, functions = self._known_values(0) | _zero_gradients(problem), dict(self.functions)
        for name, level in zip(problem.fields, levels.T, strict=True):
            known |= {name: level[None], rate_name(name): 0.0, storage_name(name): 0.0}
            functions[name] = np.broadcast_to(level, (dofs.elements.node_count, self.count))
        total = np.zeros(self.count)
        rules = {name: rule for name, rule in dofs.quadratures.items() if not rule.one_side}
        for term in integrands(problem):
            if (term.field, term.test) == (field, 0) and (rule := rules.get(term.region)):
                evaluate = ElementEvaluator(dofs.elements, rule, known, functions)
                values = np.atleast_2d(evaluate(term.value))
                weights = rule.weights.ravel()
                total += weights @ values if len(values) > 1 else weights.sum() * values[0]
        return total

    def jacobians(self, state: np.ndarray, rate: np.ndarray, time: float) -> list[np.ndarray]:
        """Return the residual's derivatives by the state and by the rate: stiffness and mass.

        Each is (N or 1, entries), in the order of `dofs.pattern`. The caller must not alter them.
        """
        evaluators, totals = self.evaluators(state, rate, time), list(self._fixed(time).entries)
        for wrt_rate in (False, True):
            # A root's derivative is infinite at zero, and Newton's method can do without it.
            terms = [
                (term, np.nan_to_num(evaluators[region](term.value), posinf=0, neginf=0))
                for term in affine_form(self.problem).remainder_terms
                if term.wrt_rate == wrt_rate and (region := term.integrand.region) in evaluators
            ]
            if terms:
                totals[wrt_rate] = totals[wrt_rate] + self.dofs.scatter.entries(terms)
        return totals

    def _at_nodes(self, nodes: np.ndarray, time: float) -> dict[Any, Any]:
        """Return all that is known at some nodes, as values that broadcast to (nodes, N)."""
        positions = self.dofs.elements.nodes[nodes].T[..., None]
        points = dict(zip(self.problem.domain.axes, positions, strict=True))
        functions = {name: values[nodes] for name, values in self.functions.items()}
        return points | functions | self._known_values(time)

    def tie_values(self, time: float) -> np.ndarray:
        """Return the values of all the ties at their nodes, (N, tied nodes)."""
        values = [np.zeros((0, self.count))]
        for nodes, value, normals in (
            self.dofs.constraints.tie_values if self.dofs.constraints else ()
        ):
            known = self._at_nodes(nodes, time) | {n: part[:, None] for n, part in normals.items()}
            values.append(np.broadcast_to(Evaluator(known)(value), (len(nodes), self.count)))
        return np.vstack(values).T

    def constrained(self, state: np.ndarray, prescribed: np.ndarray, time: float) -> np.ndarray:
        """Return a copy of the state with these `dirichlet_values`, within the constraints."""
        state = state.copy()
        state[:, self.dofs.is_dirichlet] = prescribed
        if constraints := self.dofs.constraints:
            return constraints.impose(state, self.tie_values(time))
        return state

    def dirichlet_values(self, time: float) -> np.ndarray:
        """Return the prescribed values, (N, prescribed unknowns). At a corner the last one wins."""
        dofs = self.dofs
        if not dofs.is_dirichlet.any():
            return np.zeros((self.count, 0))
        state = np.zeros((dofs.size, self.count))
        for (nodes, field, value), normals in zip(
            dofs.dirichlet, dofs.dirichlet_normals, strict=True
        ):
            known = self._at_nodes(nodes, time) | normals
            state[nodes * dofs.field_count + field] = Evaluator(known)(value)
        return state[dofs.is_dirichlet].T
