"""Refusing a weak form that has no stable solution, or whose walls do not fit its equations."""

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.conditions import Condition, Flux, conditions
from kacflow.problem.flux import FluxForm, flux_forms
from kacflow.problem.symbolic import names_in, normal, partial, show
from kacflow.solvers.degenerate import check_signs, nonnegative_conductivity
from kacflow.solvers.weak import INTERIOR, WeakForm, across, integrands
from kacflow.space.evaluate import Evaluator


class ObliqueWallError(InputError):
    """A limit of finite elements, and no fault in the problem."""


def check_posed(weak: WeakForm, state: np.ndarray) -> None:
    """At this state (N, unknowns), at the initial time."""
    problem, start = weak.problem, weak.problem.domain.time.low
    evaluators = weak.evaluators(state, np.zeros_like(state), start)
    for integrand in integrands(problem):
        if (
            integrand.where in evaluators
            and not np.isfinite(evaluators[integrand.where](integrand.value)).all()
        ):
            place = (
                f"boundary.{integrand.where}"
                if integrand.where
                else flux_forms(problem)[integrand.field].place
            )
            raise InputError(f"{place} is not a finite real number everywhere at the start.")
    if not problem.domain.steady:
        check_signs(problem, [evaluators[INTERIOR]], weak.layout.parts[INTERIOR].weights)
    for time in np.linspace(start, problem.domain.time.high, 9):
        if not np.isfinite(weak.held_values(time)).all():
            when = "" if problem.domain.steady else f" at t = {time:g}"
            raise InputError(f"A value that [boundary] holds is not a finite real number{when}.")
    for index, form in enumerate(flux_forms(problem)):
        _check_diffusivity(weak, form, evaluators[INTERIOR])
        for name in weak.layout.parts.keys() - {INTERIOR}:
            _check_wall(weak, form, name, conditions(problem)[name][index], evaluators[name])


def _check_diffusivity(weak: WeakForm, form: FluxForm, evaluate: Evaluator) -> None:
    problem, interior = weak.problem, weak.layout.parts[INTERIOR]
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
            f"{form.place}: the factor on {form.field}_t, {show(form.capacity)}, is zero somewhere."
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
            f"{form.place} has negative diffusivity{f' where {where}' if where else ''}, so "
            f"there is no stable solution. Its conductivity is {show(trace)}."
        )


def _check_wall(
    weak: WeakForm, form: FluxForm, name: str, condition: Condition, evaluate: Evaluator
) -> None:
    axes, own = weak.problem.domain.axes, weak.problem.unknown(form.field)

    def vector(components: tuple[Expr, ...]) -> np.ndarray:
        parts = np.broadcast_arrays(evaluate(normal(axes[0])), *map(evaluate, components))
        return np.stack(parts[1:], axis=-1)

    conormal = vector(across(form, axes))
    if condition is None and conormal.any():
        raise InputError(
            f"boundary.{name} has no condition for {form.field}, which diffuses there. For an "
            f"insulated wall or an outflow, write dn({form.field}) = 0."
        )
    if not conormal.any() and not weak.problem.domain.steady:
        drifts = [
            partial(form.source, s) + partial(c, own)
            for s, c in zip(weak.problem.gradient(form.field), form.carried, strict=True)
        ]
        inflow = evaluate(sympy.Add(*map(sympy.Mul, drifts, map(normal, axes))) / form.capacity)
        entering = inflow > 1e-9 * np.abs(vector(tuple(drifts))).max()
        if condition is None and np.any(entering):
            raise InputError(
                f"boundary.{name} has no condition, and {form.field} flows in there. Give its "
                "value."
            )
    if isinstance(condition, Flux):
        names = names_in(sympy.Tuple(*across(form, axes)))
        by_place = bool(names & set(axes)) and not names & {"t", *weak.problem.fields}
        if by_place and np.any(~conormal.any(axis=-1) & (evaluate(condition.rest) != 0)):
            raise InputError(
                f"boundary.{name} gives {form.field} a slope where its conductivity is zero. No "
                f"flux can cross there, so write dn({form.field}) = 0."
            )
        direction = vector(condition.direction)
        lengths = np.linalg.norm(direction, axis=-1) * np.linalg.norm(conormal, axis=-1)
        if (np.abs(np.sum(direction * conormal, axis=-1)) < (1 - 1e-6) * lengths).any():
            raise ObliqueWallError(
                f"boundary.{name} must give the flux of {form.field} across the wall. Its "
                "derivative is along another direction than that of the flux."
            )
