"""Finding the fields whose integral over the domain never changes."""

from functools import lru_cache

import numpy as np
import sympy
from sympy import Derivative, Expr

from kacflow.defaults.physical_limits import CANCELLATION_RTOL
from kacflow.errors import InputError
from kacflow.problem.forms.comparison import places_of
from kacflow.problem.forms.conditions import FluxBC, boundary_conditions
from kacflow.problem.forms.flux import FluxForm, flux_forms
from kacflow.problem.forms.probes import Probes
from kacflow.problem.forms.strong import lacks_initial_condition, residual
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    ZERO,
    Delta,
    FracLaplace,
    Piecewise,
    affine_parts,
    base_operand,
    names_in,
    normal,
    partial_derivative,
    quantities,
    symbol,
)
from kacflow.problem.problem import Problem


@lru_cache(maxsize=32)
def conserved_fields(problem: Problem) -> tuple[str, ...]:
    """Return the fields whose rate is the divergence of a flux that no wall lets through."""
    domain = problem.domain
    is_given = not (problem.observations or problem.unknowns or lacks_initial_condition(problem))
    if domain.steady or domain.is_hypercube or problem.deformation or not is_given:
        return ()
    if not all(
        _is_periodic(residual(e), axis, problem)
        for e in problem.equations
        for axis in domain.periodic
    ):
        return ()
    try:
        forms = flux_forms(problem)
    except InputError:  # on a periodic box, it may have higher derivatives
        fields = () if domain.has_boundary else problem.fields
        return tuple(field for field in fields if _is_divergence_form(field, problem))
    return tuple(form.field for form in forms if _is_conserved(form, problem))


def _is_periodic(total: Expr, axis: str, problem: Problem) -> bool:
    """Return whether an equation is the same at both ends, so that nothing is lost between them."""
    held = total.xreplace({part: sympy.Dummy() for part in quantities(total)})
    low, high = (held.xreplace({symbol(axis): sympy.Float(e)}) for e in problem.domain.ranges[axis])
    return _cancel([low, -high], problem)


def _is_conserved(form: FluxForm, problem: Problem) -> bool:
    weights = (weight for weight, _ in form.fractional_terms)
    if form.capacity == ZERO or not all(
        _is_constant(e, problem) for e in (form.capacity, *weights)
    ):
        return False
    if not _is_divergence(form.source, problem) or any(each.piece for each in problem.sources):
        return False
    try:
        return not problem.domain.has_boundary or _is_closed(form, problem)
    except InputError:  # its conditions tie it to other fields
        return False


def _is_divergence_form(field: str, problem: Problem) -> bool:
    rate = problem.field_function(field).diff(TIME)
    for total in map(residual, problem.equations):
        capacity = partial_derivative(total, rate)
        if capacity != ZERO and _is_constant(capacity, problem):
            return _is_divergence(total.xreplace({rate: ZERO}), problem)
    return False


def _is_constant(factor: Expr, problem: Problem) -> bool:
    return names_in(factor) <= set(problem.scalar_inputs)


def _is_divergence(source: Expr, problem: Problem) -> bool:
    """Return whether it vanishes with the fields, and its integral does not vary with them."""
    parts = [part for part in quantities(source) if names_in(part) & set(problem.fields)]
    is_timed = any(TIME in d.variables for part in parts for d in part.atoms(Derivative))
    if source.has(Piecewise, FracLaplace, Delta) or is_timed:
        return False
    if not _cancel([source.xreplace(dict.fromkeys(parts, ZERO))], problem):
        return False
    volume = symbol("x") ** problem.domain.radial_power
    variations: dict[Expr, list[Expr]] = {}
    for part in parts:
        axes = part.variables if isinstance(part, Derivative) else ()
        term = volume * partial_derivative(source, part)
        for axis in axes:
            term = -term.diff(axis)
        variations.setdefault(base_operand(part), []).append(term)
    return all(_cancel(terms, problem) for terms in variations.values())


def _is_closed(form: FluxForm, problem: Problem) -> bool:
    """Return whether each condition makes the whole flux through its piece zero."""
    gradient, field = problem.gradient(form.field), problem.field_function(form.field)
    drift = affine_parts(form.source, gradient.__contains__)
    if drift is None or any(names_in(drift.get(g, ZERO)) & set(problem.fields) for g in gradient):
        return False
    if not drift.keys() & gradient and drift.get(ONE, ZERO) != ZERO:  # another field carries it
        return False
    normals = list(map(normal, problem.domain.axes))

    def outward(vector: tuple[Expr, ...]) -> Expr:
        return sympy.Add(*map(sympy.Mul, vector, normals))

    carried = tuple(field * drift.get(part, ZERO) for part in gradient)
    for name, conditions in boundary_conditions(problem).items():
        condition = conditions[problem.fields.index(form.field)]
        if not isinstance(condition, FluxBC):
            return False
        conducted = outward(tuple(map(outward, form.conductivity)))
        fluxes = [conducted * condition.normal_derivative(problem.domain.axes)]
        fluxes += [outward(form.advective_flux), outward(carried)]
        if not all(_cancel(fluxes, problem, dict(place)) for place in places_of(name, problem)):
            return False
    return bool(problem.boundary)


def _cancel(terms: list[Expr], problem: Problem, place: dict[str, float] | None = None) -> bool:
    """Return whether the terms add up to zero, everywhere or at this place."""
    probes, total = Probes(problem), sympy.Add(*terms)
    size = sum(np.abs(probes(part)) for term in terms for part in sympy.Add.make_args(term))
    fixed = {symbol(name): sympy.Float(value) for name, value in (place or {}).items()}
    held = {part: sympy.Dummy() for part in quantities(total)}
    return bool(
        np.all(np.abs(probes(total.xreplace(held).xreplace(fixed))) <= CANCELLATION_RTOL * size)
    )
