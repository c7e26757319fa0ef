"""A problem's weak form on one mesh: its residual, and the residual's derivatives."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import sympy
from scipy import sparse
from sympy import Expr

from kacflow.inputs.batch import Inputs
from kacflow.problem.forms.conditions import DirichletBC, FluxBC, boundary_conditions
from kacflow.problem.forms.flux import FluxForm, flux_forms
from kacflow.problem.forms.properties import is_affine
from kacflow.problem.language.symbolic import (
    ZERO,
    function,
    names_in,
    normal,
    partial_derivative,
    symbol,
)
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.degenerate import nonnegative_conductivity, with_real_roots
from kacflow.solvers.fem.enthalpy import has_enthalpy
from kacflow.solvers.fem.poles import pole_guard_values, poles, with_guarded_poles
from kacflow.solvers.fem.sparse import LinearMap, SparsityPattern
from kacflow.solvers.fem.switches import ramp_widths, with_ramps
from kacflow.spaces.boundary import axis_dirichlet_fields, boundary_facets
from kacflow.spaces.choice import discretise
from kacflow.spaces.elements import ElementEvaluator, Quadrature
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.grid import Shape

INTERIOR = ""  # in place of a wall's name
EnthalpyRates = dict[int, np.ndarray]  # (points, N) for each field that has an enthalpy


@dataclass(frozen=True)
class Integrand:
    """`value` times a field's test function (0), or its derivative along an axis (1, 2, 3)."""

    region: str
    field: int
    test: int
    value: Expr


@dataclass(frozen=True)
class JacobianTerm:
    """An integrand's derivative by a field's value (0) or gradient (1, 2, 3), or by its rate."""

    integrand: Integrand
    field: int
    trial: int
    wrt_rate: bool
    value: Expr


def rate_name(field: str) -> str:
    return f"rate of {field}"


def storage_name(field: str) -> str:
    """For the rate of change of its enthalpy, at the quadrature points."""
    return f"storage of {field}"


def conormal_vector(form: FluxForm, axes: tuple[str, ...]) -> tuple[Expr, ...]:
    """The conductivity, on a wall's normal."""
    normals = list(map(normal, axes))
    return tuple(
        sympy.Add(*map(sympy.Mul, column, normals))
        for column in zip(*form.conductivity, strict=True)
    )


@lru_cache(maxsize=32)
def integrands(problem: Problem) -> tuple[Integrand, ...]:
    axes, result = problem.domain.axes, []
    normals = list(map(normal, axes))
    for index, form in enumerate(flux_forms(problem)):
        rate = function(rate_name(form.field), axes)
        stored = symbol(storage_name(form.field)) if has_enthalpy(form, problem) else None
        storage = form.capacity * rate if stored is None else stored
        result.append(Integrand(INTERIOR, index, 0, storage - form.source))
        conductivity = nonnegative_conductivity(form, problem)
        for test, (row, carried) in enumerate(
            zip(conductivity, form.advective_flux, strict=True), 1
        ):
            flux = sympy.Add(*map(sympy.Mul, row, problem.gradient(form.field)), carried)
            result.append(Integrand(INTERIOR, index, test, flux))
        for name, held_or_flux in boundary_conditions(problem).items():
            condition = held_or_flux[index]
            inflow = sympy.Add(*map(sympy.Mul, form.advective_flux, normals))
            if isinstance(condition, FluxBC):
                conducts = sympy.Add(*map(sympy.Mul, conormal_vector(form, axes), normals))
                inflow += conducts * condition.normal_derivative(axes)
            if not isinstance(condition, DirichletBC):
                result.append(Integrand(name, index, 0, -inflow))
    return tuple(replace(i, value=_regularise(i.value, problem)) for i in result if i.value != 0)


def _regularise(value: Expr, problem: Problem) -> Expr:
    return with_real_roots(with_guarded_poles(with_ramps(value, problem), problem), problem)


@lru_cache(maxsize=32)
def jacobian_terms(problem: Problem) -> tuple[JacobianTerm, ...]:
    result = []
    for integrand in integrands(problem):
        for index, field in enumerate(problem.fields):
            trials = enumerate((problem.field_function(field), *problem.gradient(field)))
            result += [
                JacobianTerm(integrand, index, trial, False, partial_derivative(integrand.value, q))
                for trial, q in trials
            ]
            rate = function(rate_name(field), problem.domain.axes)
            by_rate = partial_derivative(integrand.value, rate)
            if storage_name(field) in names_in(integrand.value):
                by_rate = with_real_roots(flux_forms(problem)[index].capacity, problem)
            result.append(JacobianTerm(integrand, index, 0, True, by_rate))
    return tuple(slope for slope in result if slope.value != 0)


@lru_cache(maxsize=32)
def has_constant_jacobian(problem: Problem) -> bool:
    """Whether the residual is affine in the fields, by matrices that time does not change."""
    changing = {"t", *problem.fields, *map(rate_name, problem.fields)}
    linear = all(is_affine(term, problem.fields) for term in problem.terms)
    return linear and not any(names_in(slope.value) & changing for slope in jacobian_terms(problem))


class DofMap:
    """What every batch on one mesh shares. Unknowns are ordered by node, and then by field."""

    def __init__(self, problem: Problem, shape: Shape) -> None:
        self.problem, self.elements = problem, discretise(problem).elements(shape)
        walls = boundary_facets(problem, self.elements) if problem.domain.has_boundary else {}
        self.quadratures = {INTERIOR: self.elements.interior} | walls
        self.field_count = len(problem.fields)
        self.size = len(problem.fields) * len(self.elements.nodes)
        self.dirichlet = [
            (facets.active_nodes(), field, condition.value)
            for name, facets in walls.items()
            for field, condition in enumerate(boundary_conditions(problem)[name])
            if isinstance(condition, DirichletBC)
        ]
        on_the_axis = np.flatnonzero(self.elements.nodes[:, 0] == 0)
        self.dirichlet += [(on_the_axis, field, ZERO) for field in axis_dirichlet_fields(problem)]
        self.is_dirichlet = np.zeros(self.size, bool)
        for nodes, field, _ in self.dirichlet:
            self.is_dirichlet[nodes * self.field_count + field] = True
        self.cached_inverse: tuple[float, LinearMap] = (
            np.nan,
            np.asarray,
        )  # for a stage of this length
        self._scatters: dict[tuple[str, int, int], sparse.csc_array] = {}
        self._unit_entries: dict[JacobianTerm, np.ndarray] = {}

    @cached_property
    def pattern(self) -> SparsityPattern:
        pairs = {(slope.integrand.field, slope.field) for slope in jacobian_terms(self.problem)}
        pairs |= {(b, a) for a, b in pairs} | {(field, field) for field in range(self.field_count)}
        keys = np.unique([self._keys(self.elements.interior, *pair) for pair in pairs])
        return SparsityPattern(keys, self.size, solid=len(self.problem.domain.axes) == 3)

    def _keys(self, part: Quadrature, row_field: int, column_field: int) -> np.ndarray:
        first = part.nodes.astype(np.int64) * self.field_count
        return (
            (first + row_field)[:, :, None] * self.size + (first + column_field)[:, None]
        ).ravel()

    def entries(self, slope: JacobianTerm, coefficient: Any) -> np.ndarray:
        """(N or 1, entries), for a coefficient that broadcasts against (points, N)."""
        coefficient = np.atleast_2d(coefficient)
        if len(coefficient) > 1:
            return self._assemble(slope, coefficient)
        if slope not in self._unit_entries:
            self._unit_entries[slope] = self._assemble(slope, np.ones((1, 1)))
        return np.asarray(coefficient.T * self._unit_entries[slope])

    def _assemble(self, slope: JacobianTerm, coefficient: np.ndarray) -> np.ndarray:
        part, key = (
            self.quadratures[slope.integrand.region],
            (slope.integrand.region, slope.integrand.field, slope.field),
        )
        if key not in self._scatters:
            slots = np.searchsorted(self.pattern.keys, self._keys(part, *key[1:]))
            arrays = np.ones(len(slots)), slots, np.arange(len(slots) + 1)
            self._scatters[key] = sparse.csc_array(arrays, (len(self.pattern.keys), len(slots)))
        weighted = (part.weights.reshape(-1, 1) * coefficient).reshape(*part.weights.shape, -1)
        local = np.einsum(
            "cip,cjp,cpn->cijn",
            part.shape_functions[slope.integrand.test],
            part.shape_functions[slope.trial],
            weighted,
            optimize=["einsum_path", (1, 2), (0, 1)],
        )
        return np.asarray(self._scatters[key] @ local.reshape(-1, local.shape[-1])).T

    @cached_property
    def _elimination_masks(self) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = self.pattern.rows, self.pattern.columns
        return ~(self.is_dirichlet[rows] | self.is_dirichlet[columns]), self.is_dirichlet[rows] & (
            rows == columns
        )

    def eliminate_dirichlet(self, entries: np.ndarray) -> np.ndarray:
        """For corrections, which are zero wherever a value is held."""
        kept, diagonal = self._elimination_masks
        return np.asarray(entries * kept + diagonal * np.abs(entries).max())


dof_map_of = lru_cache(maxsize=6)(DofMap)


class Assembler:
    """For one batch. States and their rates are (N, unknowns)."""

    def __init__(self, inputs: Inputs, shape: Shape) -> None:
        self.problem, self.count = inputs.problem, inputs.count
        self.inputs = inputs
        self.dofs = dof_map_of(self.problem, shape)
        # A number that the whole batch shares leaves it one matrix to factorise.
        numbers = {name: inputs.values[name] for name in self.problem.scalar_inputs}
        self.numbers = {n: v[:1] if (v == v[0]).all() else v for n, v in numbers.items()}
        self.functions = {
            n: inputs.channel(n, shape).reshape(self.count, -1).T for n in self.problem.coefficients
        }
        self.ramps = {
            width.name: np.full(1, 1e-200) for width in ramp_widths(self.problem).values()
        }
        self.pole_guards = pole_guard_values(self.problem, None)

    def guard_poles(self, state: np.ndarray) -> None:
        """From now on, keep each divisor on the side of zero that it has in this state."""
        start = self.evaluators(state, np.zeros_like(state), self.problem.domain.time.low)
        self.pole_guards = pole_guard_values(self.problem, start[INTERIOR])

    def is_past_a_pole(self, state: np.ndarray, time: float) -> np.ndarray:
        """(N,): whether the guards alter the equations in this state."""
        zero, guarded = np.zeros_like(state), poles(self.problem)
        parts = self.evaluators(state, zero, time).values() if guarded else ()
        if not any(np.any(part(pole.overshoot) > 0) for part in parts for pole in guarded):
            return np.zeros(self.count, bool)
        unguarded = copy.copy(self)
        unguarded.pole_guards = pole_guard_values(self.problem, None)
        residuals = [weak.residual(state, zero, time) for weak in (self, unguarded)]
        return np.asarray(np.not_equal(*residuals).any(axis=1))

    def widen_ramps(self, state: np.ndarray, time: float) -> None:
        """Keep each ramp's width in proportion to the largest size that its level has had."""
        if not self.ramps:
            return
        evaluate = self.evaluators(state, np.zeros_like(state), time)[INTERIOR]
        spacing = len(self.dofs.elements.nodes) ** (-1 / len(self.problem.domain.axes))
        for level, width in ramp_widths(self.problem).items():
            size = np.nan_to_num(np.abs(evaluate(level)), posinf=0).max(axis=0)
            self.ramps[width.name] = np.maximum(self.ramps[width.name], spacing**2 * size)

    def _known_values(self, time: float) -> dict[str, Any]:
        histories = {
            name: values[:, 0] for name, values in self.inputs.at_times(np.array([time])).items()
        }
        return self.numbers | self.ramps | self.pole_guards | histories | {"t": np.float64(time)}

    def evaluators(
        self, state: np.ndarray, rate: np.ndarray, time: float, storage: EnthalpyRates | None = None
    ) -> dict[str, Evaluator]:
        layout, functions = self.dofs, dict(self.functions)
        for index, field in enumerate(self.problem.fields):
            functions[field] = state[:, index :: layout.field_count].T
            functions[rate_name(field)] = rate[:, index :: layout.field_count].T
        known = self._known_values(time)
        for index, field in enumerate(self.problem.fields):
            known[storage_name(field)] = (storage or {}).get(index, 0.0)
        return {
            n: ElementEvaluator(layout.elements, part, known, functions)
            for n, part in layout.quadratures.items()
        }

    def residual(
        self, state: np.ndarray, rate: np.ndarray, time: float, storage: EnthalpyRates | None = None
    ) -> np.ndarray:
        layout, evaluators = self.dofs, self.evaluators(state, rate, time, storage)
        total = np.zeros((len(layout.elements.nodes), layout.field_count, self.count))
        for integrand in integrands(self.problem):
            if integrand.region in evaluators:
                integral = layout.quadratures[integrand.region].integrals[integrand.test]
                values = np.atleast_2d(evaluators[integrand.region](integrand.value))
                total[:, integrand.field] += integral @ np.broadcast_to(
                    values, (integral.shape[1], values.shape[1])
                )
        return total.reshape(layout.size, -1).T

    def jacobians(self, state: np.ndarray, rate: np.ndarray, time: float) -> list[np.ndarray]:
        """The entries of the residual's derivatives, by the state and by its rate."""
        evaluators = self.evaluators(state, rate, time)
        totals = [np.zeros((1, len(self.dofs.pattern.keys)))] * 2
        for slope in jacobian_terms(self.problem):
            if slope.integrand.region in evaluators:
                # The slope of a root is infinite at zero, and Newton's method can do without it.
                coefficient = np.nan_to_num(
                    evaluators[slope.integrand.region](slope.value), posinf=0, neginf=0
                )
                totals[slope.wrt_rate] = totals[slope.wrt_rate] + self.dofs.entries(
                    slope, coefficient
                )
        return totals

    def dirichlet_values(self, time: float) -> np.ndarray:
        """(N, held unknowns)."""
        layout = self.dofs
        state = np.zeros((layout.size, self.count))
        for nodes, field, value in layout.dirichlet:
            places = dict(
                zip(
                    self.problem.domain.axes, layout.elements.nodes[nodes].T[..., None], strict=True
                )
            )
            functions = {name: values[nodes] for name, values in self.functions.items()}
            known = places | functions | self._known_values(time)
            state[nodes * layout.field_count + field] = Evaluator(known)(value)
        return state[layout.is_dirichlet].T
