"""Conditions that are built into the network, so that they hold whatever its weights are."""

import math
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation.removable_singularities import poles_in
from kacflow.methods.collocation.scales import CharacteristicScales
from kacflow.methods.collocation.trial.distances import approximate_distance
from kacflow.problem.forms.properties import is_closed_form
from kacflow.problem.forms.strong import residual
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    Larger,
    Piecewise,
    Where,
    affine_parts,
    base_operand,
    expand_derivatives,
    names_in,
    normal,
    partial_derivative,
    quantities,
    symbol,
)
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.sampling import PointSet


@dataclass(frozen=True)
class HardConstraint:
    """A field is lift + factor·network. `kept` are the residuals that then vanish, by piece."""

    lift: Expr
    factor: Expr
    enforced: frozenset[tuple[str, Expr]] = frozenset()


def hard_constraint(
    sizes: CharacteristicScales, index: int, walls: dict[str, PointSet], start: PointSet | None
) -> HardConstraint:
    """The values that whole sides of a box hold, and the start if its points are given.

    Data that disagree at a corner cannot be built in, and are left to the loss.
    """
    problem = sizes.context.problem
    plain = HardConstraint(sympy.Float(sizes.shifts[index]), sympy.Float(sizes.amplitudes[index]))
    field = problem.fields[index]
    started = _enforce_initial(plain, sizes, index) if start else None
    exact = problem.settings.conditions == "exact"
    boxed = not (problem.domain.region or problem.domain.parts)
    for base in (started, plain) if boxed or not exact else ():
        if base is not None:
            candidate = _enforce_on_box(base, sizes, field, walls)
            places = walls | {"": start or {}}
            if all(
                _vanishes(term, candidate, sizes, index, places[name])
                for name, term in candidate.enforced
            ):
                return candidate
    return _enforce_by_distance(plain, sizes, index, walls) if exact else plain


def _is_smooth(value: Expr, sizes: CharacteristicScales) -> bool:
    problem = sizes.context.problem
    if sizes.revision > 1 and poles_in(value, problem.domain):  # its jets would cancel badly
        return False
    rough = any(
        not power.exp.is_Integer and names_in(power.base) for power in value.atoms(sympy.Pow)
    )
    return is_closed_form(value, problem) and not value.has(Piecewise, Where, Larger) and not rough


def _enforce_initial(
    plain: HardConstraint, sizes: CharacteristicScales, index: int
) -> HardConstraint | None:
    problem = sizes.context.problem
    field, span = problem.fields[index], problem.domain.time
    values = [
        problem.initial_conditions.get((field, n))
        for n in range(time_order(field, problem.equations))
    ]
    if not values or not all(value is not None and _is_smooth(value, sizes) for value in values):
        return None
    given = {
        n: value.xreplace({TIME: sympy.Float(span.low)})
        for n, value in enumerate(values)
        if value is not None
    }
    ramp = sympy.tanh(float(sizes.wavenumbers[-1]) / 2 * (TIME - span.low)) ** len(given)
    taylor = sympy.Add(*(value * (TIME - span.low) ** n for n, value in given.items()))
    kept = {
        ("", problem.field_function(field).diff(TIME, n) - problem.initial_conditions[field, n])
        for n in given
    }
    return HardConstraint(
        taylor + ramp * (plain.lift - taylor), plain.factor * ramp, frozenset(kept)
    )


def _dirichlet_value(term: Expr, sizes: CharacteristicScales, field: str) -> Expr | None:
    own = sizes.context.problem.field_function(field)
    parts = affine_parts(term, own.__eq__) or {}
    if own in parts and _is_smooth(value := -parts.get(ONE, 0 * ONE) / parts[own], sizes):
        return value
    return None


def _enforce_on_box(
    base: HardConstraint, sizes: CharacteristicScales, field: str, walls: dict[str, PointSet]
) -> HardConstraint:
    """Transfinite interpolation: each side in turn mends what the lift gets wrong on it."""
    problem = sizes.context.problem
    lift, factor, kept = base.lift, base.factor, set(base.enforced)
    if problem.domain.region or problem.domain.parts:
        return base
    for axis, span in problem.domain.intervals.items():
        held: dict[int, Expr] = {}
        for name, places in walls.items():
            for term in map(residual, problem.boundary[name]):
                if (value := _dirichlet_value(term, sizes, field)) is not None:
                    held |= {
                        int(sign): value for sign in np.unique(places[normal(axis).name]) if sign
                    }
                    kept.add((name, term))
        coordinate, before = symbol(axis), lift
        share = (coordinate - span.low) / span.length
        for sign, value in held.items():
            end, nearness = (span.high, share) if sign > 0 else (span.low, 1 - share)
            lift += (nearness if len(held) > 1 else 1) * (value - before).xreplace(
                {coordinate: sympy.Float(end)}
            )
            factor *= math.pow(2, len(held) - 1) * (1 - nearness)
    return HardConstraint(lift, factor, frozenset(kept))


def _enforce_by_distance(
    plain: HardConstraint, sizes: CharacteristicScales, index: int, walls: dict[str, PointSet]
) -> HardConstraint:
    """On any shape. The lift weighs each held value by its nearness."""
    problem, field = sizes.context.problem, sizes.context.problem.fields[index]
    held: dict[Expr, list[str]] = {}
    kept = set()
    for name in walls:
        for term in map(residual, problem.boundary[name]):
            if (value := _dirichlet_value(term, sizes, field)) is not None:
                held.setdefault(value, []).append(name)
                kept.add((name, term))
            elif quantities(term) == {problem.field_function(field)}:
                raise InputError(
                    f"boundary.{name} can be built in only if its value is a smooth expression."
                )
    if not held:
        return plain
    distances = [approximate_distance(problem, walls, keys) for keys in held.values()]
    shares = [sympy.Mul(*distances[:i], *distances[i + 1 :]) for i in range(len(held))]
    blend = sympy.Add(*map(sympy.Mul, held, shares)) / sympy.Add(*shares)
    factor = approximate_distance(problem, walls, [name for name, _ in kept])
    return HardConstraint(blend, plain.factor * factor, frozenset(kept))


def _vanishes(
    term: Expr, built: HardConstraint, sizes: CharacteristicScales, index: int, places: PointSet
) -> bool:
    own = sizes.context.problem.field_function(sizes.context.problem.fields[index])
    if built.lift.has(sympy.nan, sympy.zoo, sympy.oo, sympy.I):
        return False
    (quantity,) = (q for q in quantities(term) if base_operand(q) == own)
    left = expand_derivatives(term / partial_derivative(term, quantity), {own: built.lift})
    scale = sizes.typical_jets()[sizes.jet_index("t", int(quantity != own)), index]
    return bool(np.all(np.abs(Evaluator(places)(left)) <= 1e-9 * scale))
