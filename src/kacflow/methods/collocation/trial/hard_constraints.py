"""Conditions that are built into the network, so that they hold whatever its weights are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation.removable_singularities import poles_in
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.methods.collocation.scales import CharacteristicScales
from kacflow.methods.collocation.trial.distances import approximate_distance
from kacflow.models.taylor import expression_jets
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.properties import is_closed_form
from kacflow.problem.forms.strong import residual
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    ZERO,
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
from kacflow.spaces.sampling import PointSet, count_points, sample_interior, select_points

# The values of `conditions` under which a Dirichlet condition is built in, or else is refused.
EXACT_CONDITIONS = ("exact", "exact-dirichlet")
_CORNER_POINTS = 50
_SEAM_POINTS = 50


@dataclass(frozen=True)
class HardConstraint:
    """A field is lift + factor·network.

    `enforced` holds each residual that then vanishes, after its key of [boundary], or after "" for
    an initial condition.
    """

    lift: Expr
    factor: Expr
    enforced: frozenset[tuple[str, Expr]] = frozenset()


def hard_constraint(
    scales: CharacteristicScales,
    index: int,
    boundary: dict[str, PointSet],
    initial: PointSet | None,
) -> HardConstraint:
    """Build one field's Dirichlet conditions on whole sides of a box in, and its initial values.

    Data that disagree at a corner cannot be built in, and are left to the loss. With one of the
    `EXACT_CONDITIONS`, distance functions serve for those and for other shapes.

    Args:
        scales: Give the field's shift and amplitude, which are used where nothing is built in.
        index: The field's position.
        boundary: Points on each part of the boundary whose conditions may be built in.
        initial: Points at the initial time, or None to leave the initial values to the loss.
    """
    problem = scales.context.problem
    plain = HardConstraint(sympy.Float(scales.shifts[index]), sympy.Float(scales.amplitudes[index]))
    with_initial = _enforce_initial(plain, scales, index) if initial else None
    exact = problem.settings.conditions in EXACT_CONDITIONS
    if exact and scales.revision > 2:
        _check_values(scales, index, boundary)
    is_box = problem.domain.is_box and not problem.domain.parts
    points = boundary | {"": initial or {}}
    for base in (with_initial, plain) if is_box or not exact else ():
        if base is None:
            continue
        candidate = _enforce_on_box(base, scales, index, boundary) if is_box else base
        if all(_vanishes(t, candidate, scales, index, points[n]) for n, t in candidate.enforced):
            return candidate
    return _enforce_by_distance(plain, scales, index, boundary) if exact else plain


def clashes_at_a_corner(
    scales: CharacteristicScales, constraints: list[HardConstraint], boundary: dict[str, PointSet]
) -> bool:
    """Return whether values that are built in on a box break another side's condition at a corner.

    So it is where heat flows in beside a side of one temperature. The solution then goes as
    r·log r, which the network could supply only by blowing up.
    """
    context, problem = scales.context, scales.context.problem
    enforced = frozenset().union(*(each.enforced for each in constraints))
    if not any(name for name, _ in enforced):
        return False
    blocks = [
        ResidualRows((term,), [points | {axis: np.full(count_points(points), end)}])
        for name, pool in boundary.items()
        for term in map(residual, problem.boundary[name])
        for axis, span in problem.domain.intervals.items()
        for end in (span.low, span.high)
        if (name, term) not in enforced
        and len(rows := np.flatnonzero(pool[normal(axis).name] == 0)[:_CORNER_POINTS])
        and (points := select_points(pool, rows))
    ]
    if not blocks:
        return False
    system, latent = CollocationSystem(context, blocks), np.zeros(context.latents.size)
    lifts, factors = (
        expression_jets(part, system.points, problem.domain.coordinates, context.orders)
        for part in ([c.lift for c in constraints], [c.factor for c in constraints])
    )
    typical = np.broadcast_to(scales.typical_jets() / scales.amplitudes, lifts.shape)
    change = context.orders.product(list(factors.swapaxes(0, 1)), list(typical.swapaxes(0, 1)))
    misfits = system.values(lifts, latent)
    moved = system.values(lifts + np.stack(change, axis=1), latent) - misfits
    sizes = scales.row_scales(system, latent, scales.typical_jets()[None])
    return bool(np.any((np.abs(moved) < 1e-9 * sizes) & (np.abs(misfits) > 1e-6 * sizes)))


def is_smooth(value: Expr, scales: CharacteristicScales) -> bool:
    """Return whether a value is a closed form with derivatives of every order, even at a seam."""
    problem = scales.context.problem
    if scales.revision > 1 and poles_in(value, problem.domain):  # its jets would cancel badly
        return False
    if any(not power.exp.is_Integer and names_in(power.base) for power in value.atoms(sympy.Pow)):
        return False
    if not is_closed_form(value, problem) or value.has(Piecewise, Where, Larger):
        return False
    periodic = problem.domain.periodic if scales.revision > 2 else ()
    return all(_joins_across_seam(value, axis, scales) for axis in periodic)


def _joins_across_seam(value: Expr, axis: str, scales: CharacteristicScales) -> bool:
    """Return whether a closed form and its derivatives agree at a periodic axis's two ends.

    No term of the loss lies there, so a jump or a kink that is built in would go unseen.
    """
    domain, orders = scales.context.problem.domain, scales.context.orders
    inside = sample_interior(domain, _SEAM_POINTS, np.random.default_rng(0))
    ends = (inside | {axis: np.full(count_points(inside), end)} for end in domain.ranges[axis])
    lengths = [span.length for span in domain.spans.values()]
    units = np.prod(np.power(lengths, orders.indices, dtype=float), axis=1)
    within, low, high = (
        expression_jets([value], points, domain.coordinates, orders)[..., 0] * units
        for points in (inside, *ends)
    )
    return bool(np.abs(high - low).max() <= 1e-7 * np.abs(within).max())


def _enforce_initial(
    plain: HardConstraint, scales: CharacteristicScales, index: int
) -> HardConstraint | None:
    """Blend from the initial values' Taylor polynomial in time. None if one is not smooth."""
    problem = scales.context.problem
    field, start = problem.fields[index], problem.domain.time.low
    orders = range(time_order(field, problem.equations))
    values = [problem.initial_conditions.get((field, n)) for n in orders]
    if not values or not all(value is not None and is_smooth(value, scales) for value in values):
        return None
    stated = {n: problem.initial_conditions[field, n] for n in orders}
    at_start = {TIME: sympy.Float(start)}
    taylor = sympy.Add(*(stated[n].xreplace(at_start) * (TIME - start) ** n for n in orders))
    ramp = sympy.tanh(float(scales.wavenumbers[-1]) / 2 * (TIME - start)) ** len(orders)
    enforced = {("", problem.field_function(field).diff(TIME, n) - stated[n]) for n in orders}
    return HardConstraint(
        taylor + ramp * (plain.lift - taylor), plain.factor * ramp, frozenset(enforced)
    )


def _conditions(
    scales: CharacteristicScales, index: int, boundary: dict[str, PointSet]
) -> Iterator[tuple[str, Expr, Expr | None]]:
    """Yield each condition's key and residual, and the field's value if it sets a smooth one."""
    problem = scales.context.problem
    field = problem.field_function(problem.fields[index])
    for name in boundary:
        for term in map(residual, problem.boundary[name]):
            parts = affine_parts(term, field.__eq__) or {}
            value = -parts.get(ONE, ZERO) / parts[field] if field in parts else None
            yield name, term, value if value is not None and is_smooth(value, scales) else None


def _check_values(scales: CharacteristicScales, index: int, boundary: dict[str, PointSet]) -> None:
    """Refuse a condition on the field's value alone that cannot be built in."""
    problem = scales.context.problem
    for name, term, value in _conditions(scales, index, boundary):
        if value is None and quantities(term) == {problem.field_function(problem.fields[index])}:
            raise InputError(
                f"boundary.{name} can be built in only if its value is a smooth expression. Leave "
                "out training.conditions."
            )


def _enforce_on_box(
    base: HardConstraint, scales: CharacteristicScales, index: int, boundary: dict[str, PointSet]
) -> HardConstraint:
    """Interpolate transfinitely: each axis in turn mends what the lift gets wrong on its sides."""
    dirichlet = [each for each in _conditions(scales, index, boundary) if each[2] is not None]
    lift, factor = base.lift, base.factor
    for axis, span in scales.context.problem.domain.intervals.items():
        by_side = {
            int(sign): value
            for name, _, value in dirichlet
            for sign in np.unique(boundary[name][normal(axis).name])
            if sign
        }
        coordinate, previous = symbol(axis), lift
        fraction = (coordinate - span.low) / span.length
        for sign, value in by_side.items():
            end, nearness = (span.high, fraction) if sign > 0 else (span.low, 1 - fraction)
            gap = (value - previous).xreplace({coordinate: sympy.Float(end)})
            lift += (nearness if len(by_side) > 1 else 1) * gap
            factor *= math.pow(2, len(by_side) - 1) * (1 - nearness)
    return HardConstraint(lift, factor, base.enforced | {each[:2] for each in dirichlet})


def _enforce_by_distance(
    plain: HardConstraint, scales: CharacteristicScales, index: int, boundary: dict[str, PointSet]
) -> HardConstraint:
    """Build values in on any shape. The lift weighs each by the inverse of the distance to it."""
    problem = scales.context.problem
    names_by_value, enforced = dict[Expr, list[str]](), set()
    for name, term, value in _conditions(scales, index, boundary):
        if value is not None:
            names_by_value.setdefault(value, []).append(name)
            enforced.add((name, term))
    if not enforced:
        return plain
    distances = [approximate_distance(problem, boundary, keys) for keys in names_by_value.values()]
    weights = [sympy.Mul(*distances[:i], *distances[i + 1 :]) for i in range(len(distances))]
    lift = sympy.Add(*map(sympy.Mul, names_by_value, weights)) / sympy.Add(*weights)
    factor = approximate_distance(problem, boundary, [name for name, _ in enforced])
    return HardConstraint(lift, plain.factor * factor, frozenset(enforced))


def _vanishes(
    term: Expr,
    constraint: HardConstraint,
    scales: CharacteristicScales,
    index: int,
    points: PointSet,
) -> bool:
    """Return whether the lift meets a condition at these points, to rounding."""
    problem = scales.context.problem
    field = problem.field_function(problem.fields[index])
    if constraint.lift.has(sympy.nan, sympy.zoo, sympy.oo, sympy.I):
        return False
    (quantity,) = (q for q in quantities(term) if base_operand(q) == field)
    misfit = expand_derivatives(term / partial_derivative(term, quantity), {field: constraint.lift})
    scale = scales.typical_jets()[scales.jet_index("t", int(quantity != field)), index]
    return bool(np.all(np.abs(Evaluator(points)(misfit)) <= 1e-9 * scale))
