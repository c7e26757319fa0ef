"""Refusing a weak form that has no stable solution, or whose walls do not fit its equations."""

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.forms.conditions import BoundaryCondition, FluxBC, boundary_conditions
from kacflow.problem.forms.flux import FluxForm, flux_forms
from kacflow.problem.language.symbolic import format_expr, names_in, normal, partial_derivative
from kacflow.solvers.fem.assembly import INTERIOR, Assembler, conormal_vector, integrands
from kacflow.solvers.fem.degenerate import check_signs, nonnegative_conductivity
from kacflow.spaces.evaluate import Evaluator


class ObliqueBoundaryError(InputError):
    """A limit of finite elements, and no fault in the problem."""


def check_well_posed(weak: Assembler, state: np.ndarray) -> None:
    """At this state (N, unknowns), at the initial time."""
    problem, start = weak.problem, weak.problem.domain.time.low
    evaluators = weak.evaluators(state, np.zeros_like(state), start)
    for integrand in integrands(problem):
        if (
            integrand.region in evaluators
            and not np.isfinite(evaluators[integrand.region](integrand.value)).all()
        ):
            place = (
                f"boundary.{integrand.region}"
                if integrand.region
                else flux_forms(problem)[integrand.field].location
            )
            raise InputError(f"{place} is not a finite real number everywhere at the start.")
    if not problem.domain.steady:
        check_signs(problem, [evaluators[INTERIOR]], weak.dofs.quadratures[INTERIOR].weights)
    for time in np.linspace(start, problem.domain.time.high, 9):
        if not np.isfinite(weak.dirichlet_values(time)).all():
            when = "" if problem.domain.steady else f" at t = {time:g}"
            raise InputError(f"A value that [boundary] holds is not a finite real number{when}.")
    for index, form in enumerate(flux_forms(problem)):
        _check_diffusivity(weak, form, evaluators[INTERIOR])
        for name in weak.dofs.quadratures.keys() - {INTERIOR}:
            _check_boundary(
                weak, form, name, boundary_conditions(problem)[name][index], evaluators[name]
            )


def _check_diffusivity(weak: Assembler, form: FluxForm, evaluate: Evaluator) -> None:
    problem, interior = weak.problem, weak.dofs.quadratures[INTERIOR]
    entries = np.broadcast_arrays(
        *(
            np.atleast_2d(evaluate(k))
            for row in nonnegative_conductivity(form, problem)
            for k in row
        )
    )
    tensor = np.stack(entries, axis=-1).reshape(*entries[0].shape, *[len(form.conductivity)] * 2)
    principal = np.linalg.eigvalsh(tensor + tensor.mT)
    capacity = (
        (1.0 if weak.problem.coefficients else np.copysign(1, principal.sum(axis=-1).mean(axis=0)))
        if problem.domain.steady
        else evaluate(form.capacity)
    )
    if not problem.domain.steady and not np.all(capacity * np.atleast_2d(capacity)[:1] > 0):
        raise InputError(
            f"{form.location}: the factor on {form.field}_t, {format_expr(form.capacity)}, is zero somewhere."
        )
    signed = principal * np.sign(capacity)[..., None]
    if (
        negative := (signed < -1e-10 * np.abs(signed).max(axis=-1, keepdims=True)).any(axis=-1)
    ).any():
        point, member = np.argwhere(negative)[0]
        place = (
            {axis: interior.columns[axis][point, 0] for axis in problem.domain.axes}
            if len(negative) > 1
            else {}
        )
        numbers = {name: values[member % len(values)] for name, values in weak.numbers.items()}
        where = ", ".join(f"{name} = {value:.4g}" for name, value in (place | numbers).items())
        trace = sympy.Add(*(row[i] for i, row in enumerate(form.conductivity))) / len(
            form.conductivity
        )
        raise InputError(
            f"{form.location} has negative diffusivity{f' where {where}' if where else ''}, so "
            f"there is no stable solution. Its conductivity is {format_expr(trace)}."
        )


def _check_boundary(
    weak: Assembler, form: FluxForm, name: str, condition: BoundaryCondition, evaluate: Evaluator
) -> None:
    axes, own = weak.problem.domain.axes, weak.problem.field_function(form.field)

    def vector(components: tuple[Expr, ...]) -> np.ndarray:
        parts = np.broadcast_arrays(evaluate(normal(axes[0])), *map(evaluate, components))
        return np.stack(parts[1:], axis=-1)

    conormal = vector(conormal_vector(form, axes))
    if condition is None and conormal.any():
        raise InputError(
            f"boundary.{name} has no condition for {form.field}, which diffuses there. For an "
            f"insulated wall or an outflow, write dn({form.field}) = 0."
        )
    if not conormal.any() and not weak.problem.domain.steady:
        drifts = [
            partial_derivative(form.source, s) + partial_derivative(c, own)
            for s, c in zip(weak.problem.gradient(form.field), form.advective_flux, strict=True)
        ]
        inflow = evaluate(sympy.Add(*map(sympy.Mul, drifts, map(normal, axes))) / form.capacity)
        entering = inflow > 1e-9 * np.abs(vector(tuple(drifts))).max()
        if condition is None and np.any(entering):
            raise InputError(
                f"boundary.{name} has no condition, and {form.field} flows in there. Give its "
                "value."
            )
    if isinstance(condition, FluxBC):
        names = names_in(sympy.Tuple(*conormal_vector(form, axes)))
        by_place = bool(names & set(axes)) and not names & {"t", *weak.problem.fields}
        if by_place and np.any(~conormal.any(axis=-1) & (evaluate(condition.remainder) != 0)):
            raise InputError(
                f"boundary.{name} gives {form.field} a slope where its conductivity is zero. No "
                f"flux can cross there, so write dn({form.field}) = 0."
            )
        direction = vector(condition.direction)
        lengths = np.linalg.norm(direction, axis=-1) * np.linalg.norm(conormal, axis=-1)
        if (np.abs(np.sum(direction * conormal, axis=-1)) < (1 - 1e-6) * lengths).any():
            raise ObliqueBoundaryError(
                f"boundary.{name} must give the flux of {form.field} across the wall. Its "
                "derivative is along another direction than that of the flux."
            )
