"""Forces and heat flows from the weak residual: the terms that correct an integral over a wall.

An integral of w·F·n, where F is a field's flux, is first taken with the derivative at the wall. The
terms here are then added. Their sum is zero for the exact solution. For that of elements it cancels
the error of that derivative:

- Where the field has a natural condition, the condition takes the place of F·n.
- Where its value is prescribed, v is the function that equals w at the wall's nodes. The weak
  residual against v takes the place of ∫v·F·n over all the walls with prescribed values.

The result is the consistent flux, which converges as the square of the derivative's error.

In time the residual has the term ∫capacity·u_t·v, and a snapshot has no rate. So v gets the values
at the free nodes that make it orthogonal to their shape functions. Only the rates of the prescribed
values are then left.
"""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.outputs.released import has_released_outputs
from kacflow.problem.forms.flux_weights import flux_weights
from kacflow.problem.forms.products import Splitter
from kacflow.problem.forms.weak import WeakForm, dot, weak_forms
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    ZERO,
    FracLaplace,
    Mean,
    Total,
    boundary_name_of,
    normal,
    reductions_in,
    symbol,
)
from kacflow.problem.problem import Problem


class BoundaryTest(NamedTuple):
    """The function v, which equals `weight` at the nodes of a piece where a field is prescribed.

    In time, `capacity` is the function of position with which it is orthogonal. Otherwise it is 0.
    """

    field: int
    weight: Expr
    capacity: Expr


class Kind(Enum):
    """What is done with a term's value."""

    CONDITION = auto()  # it is integrated over the region's facets in the piece
    RESIDUAL = auto()  # it is integrated over the region, times v or a derivative of v
    STORAGE = auto()  # it is the rate at the region's nodes, in ∫capacity·u_t·v


class BoundaryTerm(NamedTuple):
    """One term of the correction, which is linear in `value`.

    `region` and `derivative` are an `Integrand`'s region and test.
    """

    kind: Kind
    region: str
    value: Expr
    test: BoundaryTest | None = None
    derivative: int = 0


def held_keys(form: WeakForm) -> set[str]:
    """Return the keys of `[boundary]` that prescribe the field, alone or together with others."""
    return {*form.dirichlet, *form.ties}


def has_boundary_terms(output: Expr, problem: Problem) -> bool:
    """Return whether any reduction in an output is corrected."""
    return any(boundary_terms(reduction, problem) for reduction in reductions_in(output))


@lru_cache(maxsize=256)
def boundary_terms(reduction: Expr, problem: Problem) -> tuple[BoundaryTerm, ...]:
    """Return the terms that correct a reduction. Most reductions have none."""
    piece = boundary_name_of(reduction)
    if not (isinstance(reduction, Total | Mean) and piece) or has_released_outputs(problem):
        return ()
    if not all(support.is_fixed(problem.domain) for support in problem.sources):
        return ()
    # Another key of `[boundary]` shares no facet with a piece that is a key.
    keys = {piece} if piece in problem.boundary else set(problem.boundary)
    terms = []
    for field, weight in flux_weights(reduction.args[0], problem).items():
        form = weak_forms(problem)[field]
        flux = dot(form.flux, tuple(map(normal, problem.domain.axes)))
        for key in sorted(keys & set(form.outflow) - held_keys(form)):
            terms.append(BoundaryTerm(Kind.CONDITION, key, -weight * (form.outflow[key] + flux)))
        for region in (each.region for each in problem.sources if each.piece in keys):
            if region in form.sources:
                terms.append(BoundaryTerm(Kind.CONDITION, region, -weight * form.sources[region]))
        if keys & held_keys(form):
            terms += _residual_terms(form, flux, weight, problem)
    return tuple(terms) if all(_needs_one_snapshot(term.value) for term in terms) else ()


def _needs_one_snapshot(value: Expr) -> bool:
    has_rate = any(TIME in part.variables for part in value.atoms(Derivative))
    return not (has_rate or value.has(FracLaplace))


def _residual_terms(
    form: WeakForm, flux: Expr, weight: Expr, problem: Problem
) -> list[BoundaryTerm]:
    """Return the terms for walls with prescribed values, or none if the storage is not known."""
    held = held_keys(form)
    integrands = [each for each in form.integrands(ZERO) if each.region not in held]
    parts = [(Kind.RESIDUAL, each.region, each.value, each.test) for each in integrands]
    parts += [(Kind.RESIDUAL, key, -flux, 0) for key in sorted(held)]
    # With the inputs taken out of the weight, v is the same for all of them.
    stand_ins = {part: symbol(f"reduction {i}") for i, part in enumerate(reductions_in(weight))}
    splitter = Splitter(problem, numbers=[name.name for name in stand_ins.values()])
    products, capacity = splitter(weight.xreplace(stand_ins)), ZERO
    restored = {name: part for part, name in stand_ins.items()}
    if form.capacity != 0:
        capacities = Splitter(problem)(form.capacity) or {}
        rates = {key: value.diff(TIME) for key, value in form.dirichlet.items()}
        has_rates = not any(TIME in f.args for r in rates.values() for f in r.atoms(AppliedUndef))
        has_one_mass = len(capacities) == 1 and not problem.deformation
        if not (products and has_one_mass and has_rates and held == set(rates)):
            return []
        (((scale, _), capacity),) = capacities.items()
        parts += [(Kind.STORAGE, key, scale * rate, 0) for key, rate in rates.items() if rate != 0]
    return [
        BoundaryTerm(
            kind,
            region,
            factor.xreplace(restored) * value,
            BoundaryTest(form.field, shape, capacity),
            test,
        )
        for (factor, _), shape in (products or {(ONE, ONE): weight}).items()
        for kind, region, value, test in parts
    ]
