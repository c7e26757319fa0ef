"""A problem's weak form on one mesh: its residual, and the residual's derivatives."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import sympy
from scipy import sparse
from sympy import Expr

from kacflow.problem.conditions import Flux, Held, conditions
from kacflow.problem.flux import FluxForm, flux_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import ZERO, function, names_in, normal, partial, symbol
from kacflow.problem.traits import is_affine
from kacflow.solvers.degenerate import nonnegative_conductivity, with_real_roots
from kacflow.solvers.enthalpy import has_enthalpy
from kacflow.solvers.poles import poles, starting_sides, with_guarded_poles
from kacflow.solvers.sparse import Linear, Pattern
from kacflow.solvers.switches import ramp_widths, with_ramps
from kacflow.space.choice import space_of
from kacflow.space.elements import ElementEvaluator, Quadrature
from kacflow.space.evaluate import Evaluator
from kacflow.space.grid import Shape
from kacflow.space.inputs import Inputs
from kacflow.space.walls import held_on_the_axis, lay_walls

INTERIOR = ""  # in place of a wall's name
Storage = dict[int, np.ndarray]  # (points, N) for each field that has an enthalpy


@dataclass(frozen=True)
class Integrand:
    """`value` times a field's test function (0), or its derivative along an axis (1, 2, 3)."""

    where: str
    field: int
    test: int
    value: Expr


@dataclass(frozen=True)
class Slope:
    """An integrand's derivative by a field's value (0) or gradient (1, 2, 3), or by its rate."""

    of: Integrand
    field: int
    trial: int
    by_rate: bool
    value: Expr


def rate_name(field: str) -> str:
    return f"rate of {field}"


def storage_name(field: str) -> str:
    """For the rate of change of its enthalpy, at the quadrature points."""
    return f"storage of {field}"


def across(form: FluxForm, axes: tuple[str, ...]) -> tuple[Expr, ...]:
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
        for test, (row, carried) in enumerate(zip(conductivity, form.carried, strict=True), 1):
            flux = sympy.Add(*map(sympy.Mul, row, problem.gradient(form.field)), carried)
            result.append(Integrand(INTERIOR, index, test, flux))
        for name, held_or_flux in conditions(problem).items():
            condition = held_or_flux[index]
            inflow = sympy.Add(*map(sympy.Mul, form.carried, normals))
            if isinstance(condition, Flux):
                conducts = sympy.Add(*map(sympy.Mul, across(form, axes), normals))
                inflow += conducts * condition.outward_slope(axes)
            if not isinstance(condition, Held):
                result.append(Integrand(name, index, 0, -inflow))
    return tuple(replace(i, value=_solvable(i.value, problem)) for i in result if i.value != 0)


def _solvable(value: Expr, problem: Problem) -> Expr:
    return with_real_roots(with_guarded_poles(with_ramps(value, problem), problem), problem)


@lru_cache(maxsize=32)
def slopes(problem: Problem) -> tuple[Slope, ...]:
    result = []
    for integrand in integrands(problem):
        for index, field in enumerate(problem.fields):
            trials = enumerate((problem.unknown(field), *problem.gradient(field)))
            result += [
                Slope(integrand, index, trial, False, partial(integrand.value, q))
                for trial, q in trials
            ]
            rate = function(rate_name(field), problem.domain.axes)
            by_rate = partial(integrand.value, rate)
            if storage_name(field) in names_in(integrand.value):
                by_rate = with_real_roots(flux_forms(problem)[index].capacity, problem)
            result.append(Slope(integrand, index, 0, True, by_rate))
    return tuple(slope for slope in result if slope.value != 0)


@lru_cache(maxsize=32)
def has_fixed_matrices(problem: Problem) -> bool:
    """Whether the residual is affine in the fields, by matrices that time does not change."""
    changing = {"t", *problem.fields, *map(rate_name, problem.fields)}
    linear = all(is_affine(term, problem.fields) for term in problem.terms)
    return linear and not any(names_in(slope.value) & changing for slope in slopes(problem))


class Layout:
    """What every batch on one mesh shares. Unknowns are ordered by node, and then by field."""

    def __init__(self, problem: Problem, shape: Shape) -> None:
        self.problem, self.elements = problem, space_of(problem).elements(shape)
        walls = lay_walls(problem, self.elements) if problem.domain.has_walls else {}
        self.parts = {INTERIOR: self.elements.interior} | walls
        self.fields = len(problem.fields)
        self.size = len(problem.fields) * len(self.elements.nodes)
        self.held = [
            (facets.touched_nodes(), field, condition.value)
            for name, facets in walls.items()
            for field, condition in enumerate(conditions(problem)[name])
            if isinstance(condition, Held)
        ]
        on_the_axis = np.flatnonzero(self.elements.nodes[:, 0] == 0)
        self.held += [(on_the_axis, field, ZERO) for field in held_on_the_axis(problem)]
        self.is_held = np.zeros(self.size, bool)
        for nodes, field, _ in self.held:
            self.is_held[nodes * self.fields + field] = True
        self.kept_inverse: tuple[float, Linear] = np.nan, np.asarray  # for a stage of this length
        self._scatters: dict[tuple[str, int, int], sparse.csc_array] = {}
        self._units: dict[Slope, np.ndarray] = {}

    @cached_property
    def pattern(self) -> Pattern:
        pairs = {(slope.of.field, slope.field) for slope in slopes(self.problem)}
        pairs |= {(b, a) for a, b in pairs} | {(field, field) for field in range(self.fields)}
        keys = np.unique([self._keys(self.elements.interior, *pair) for pair in pairs])
        return Pattern(keys, self.size, solid=len(self.problem.domain.axes) == 3)

    def _keys(self, part: Quadrature, row_field: int, column_field: int) -> np.ndarray:
        first = part.nodes.astype(np.int64) * self.fields
        return (
            (first + row_field)[:, :, None] * self.size + (first + column_field)[:, None]
        ).ravel()

    def entries(self, slope: Slope, coefficient: Any) -> np.ndarray:
        """(N or 1, entries), for a coefficient that broadcasts against (points, N)."""
        coefficient = np.atleast_2d(coefficient)
        if len(coefficient) > 1:
            return self._assembled(slope, coefficient)
        if slope not in self._units:
            self._units[slope] = self._assembled(slope, np.ones((1, 1)))
        return np.asarray(coefficient.T * self._units[slope])

    def _assembled(self, slope: Slope, coefficient: np.ndarray) -> np.ndarray:
        part, key = self.parts[slope.of.where], (slope.of.where, slope.of.field, slope.field)
        if key not in self._scatters:
            slots = np.searchsorted(self.pattern.keys, self._keys(part, *key[1:]))
            arrays = np.ones(len(slots)), slots, np.arange(len(slots) + 1)
            self._scatters[key] = sparse.csc_array(arrays, (len(self.pattern.keys), len(slots)))
        weighted = (part.weights.reshape(-1, 1) * coefficient).reshape(*part.weights.shape, -1)
        local = np.einsum(
            "cip,cjp,cpn->cijn",
            part.shapes[slope.of.test],
            part.shapes[slope.trial],
            weighted,
            optimize=["einsum_path", (1, 2), (0, 1)],
        )
        return np.asarray(self._scatters[key] @ local.reshape(-1, local.shape[-1])).T

    @cached_property
    def _eliminated(self) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = self.pattern.rows, self.pattern.columns
        return ~(self.is_held[rows] | self.is_held[columns]), self.is_held[rows] & (rows == columns)

    def without_held(self, entries: np.ndarray) -> np.ndarray:
        """For corrections, which are zero wherever a value is held."""
        kept, diagonal = self._eliminated
        return np.asarray(entries * kept + diagonal * np.abs(entries).max())


layout_of = lru_cache(maxsize=6)(Layout)


class WeakForm:
    """For one batch. States and their rates are (N, unknowns)."""

    def __init__(self, inputs: Inputs, shape: Shape) -> None:
        self.problem, self.count = inputs.problem, inputs.count
        self.inputs = inputs
        self.layout = layout_of(self.problem, shape)
        # A number that the whole batch shares leaves it one matrix to factorise.
        numbers = {name: inputs.values[name] for name in self.problem.numbers}
        self.numbers = {n: v[:1] if (v == v[0]).all() else v for n, v in numbers.items()}
        self.functions = {
            n: inputs.channel(n, shape).reshape(self.count, -1).T for n in self.problem.coefficients
        }
        self.ramps = {
            width.name: np.full(1, 1e-200) for width in ramp_widths(self.problem).values()
        }
        self.guards = starting_sides(self.problem, None)

    def guard_poles(self, state: np.ndarray) -> None:
        """From now on, keep each divisor on the side of zero that it has in this state."""
        start = self.evaluators(state, np.zeros_like(state), self.problem.domain.time.low)
        self.guards = starting_sides(self.problem, start[INTERIOR])

    def is_past_a_pole(self, state: np.ndarray, time: float) -> np.ndarray:
        """(N,): whether the guards alter the equations in this state."""
        zero, guarded = np.zeros_like(state), poles(self.problem)
        parts = self.evaluators(state, zero, time).values() if guarded else ()
        if not any(np.any(part(pole.overshoot) > 0) for part in parts for pole in guarded):
            return np.zeros(self.count, bool)
        unguarded = copy.copy(self)
        unguarded.guards = starting_sides(self.problem, None)
        residuals = [weak.residual(state, zero, time) for weak in (self, unguarded)]
        return np.asarray(np.not_equal(*residuals).any(axis=1))

    def widen_ramps(self, state: np.ndarray, time: float) -> None:
        """Keep each ramp's width in proportion to the largest size that its level has had."""
        if not self.ramps:
            return
        evaluate = self.evaluators(state, np.zeros_like(state), time)[INTERIOR]
        spacing = len(self.layout.elements.nodes) ** (-1 / len(self.problem.domain.axes))
        for level, width in ramp_widths(self.problem).items():
            size = np.nan_to_num(np.abs(evaluate(level)), posinf=0).max(axis=0)
            self.ramps[width.name] = np.maximum(self.ramps[width.name], spacing**2 * size)

    def _known(self, time: float) -> dict[str, Any]:
        histories = {
            name: values[:, 0] for name, values in self.inputs.at_times(np.array([time])).items()
        }
        return self.numbers | self.ramps | self.guards | histories | {"t": np.float64(time)}

    def evaluators(
        self, state: np.ndarray, rate: np.ndarray, time: float, storage: Storage | None = None
    ) -> dict[str, Evaluator]:
        layout, functions = self.layout, dict(self.functions)
        for index, field in enumerate(self.problem.fields):
            functions[field] = state[:, index :: layout.fields].T
            functions[rate_name(field)] = rate[:, index :: layout.fields].T
        known = self._known(time)
        for index, field in enumerate(self.problem.fields):
            known[storage_name(field)] = (storage or {}).get(index, 0.0)
        return {
            n: ElementEvaluator(layout.elements, part, known, functions)
            for n, part in layout.parts.items()
        }

    def residual(
        self, state: np.ndarray, rate: np.ndarray, time: float, storage: Storage | None = None
    ) -> np.ndarray:
        layout, evaluators = self.layout, self.evaluators(state, rate, time, storage)
        total = np.zeros((len(layout.elements.nodes), layout.fields, self.count))
        for integrand in integrands(self.problem):
            if integrand.where in evaluators:
                integral = layout.parts[integrand.where].integrals[integrand.test]
                values = np.atleast_2d(evaluators[integrand.where](integrand.value))
                total[:, integrand.field] += integral @ np.broadcast_to(
                    values, (integral.shape[1], values.shape[1])
                )
        return total.reshape(layout.size, -1).T

    def matrices(self, state: np.ndarray, rate: np.ndarray, time: float) -> list[np.ndarray]:
        """The entries of the residual's derivatives, by the state and by its rate."""
        evaluators = self.evaluators(state, rate, time)
        totals = [np.zeros((1, len(self.layout.pattern.keys)))] * 2
        for slope in slopes(self.problem):
            if slope.of.where in evaluators:
                # The slope of a root is infinite at zero, and Newton's method can do without it.
                coefficient = np.nan_to_num(
                    evaluators[slope.of.where](slope.value), posinf=0, neginf=0
                )
                totals[slope.by_rate] = totals[slope.by_rate] + self.layout.entries(
                    slope, coefficient
                )
        return totals

    def held_values(self, time: float) -> np.ndarray:
        """(N, held unknowns)."""
        layout = self.layout
        state = np.zeros((layout.size, self.count))
        for nodes, field, value in layout.held:
            places = dict(
                zip(
                    self.problem.domain.axes, layout.elements.nodes[nodes].T[..., None], strict=True
                )
            )
            functions = {name: values[nodes] for name, values in self.functions.items()}
            known = places | functions | self._known(time)
            state[nodes * layout.fields + field] = Evaluator(known)(value)
        return state[layout.is_held].T
