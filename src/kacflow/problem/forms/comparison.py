"""The comparison principle: the constants that a field cannot pass, for each input.

A constant is a lower bound if the data are at least that, and if, wherever the field equalled it,
neither the equation nor a wall could draw the field down. A steady equation must also have a source
that does not grow with the field. An upper bound is the mirror image.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.forms.conditions import DirichletBC, FluxBC, boundary_conditions
from kacflow.problem.forms.flux import FluxForm, flux_forms, is_coupled
from kacflow.problem.forms.parabolic import ELAPSED, parabolic_form
from kacflow.problem.forms.ranges import ANY, VAST, Range, Ranges, is_finite
from kacflow.problem.forms.strong import lacks_initial_condition, nullspace_fields
from kacflow.problem.language import vectors
from kacflow.problem.language.symbolic import ONE, ZERO, Piecewise, jumps_along, normal, symbol
from kacflow.problem.problem import Problem

LEVEL = symbol("the level")
# Beside the data's own extremes: a sign, and the ends of a fraction or of a phase.
_USUAL_LEVELS = (0.0, 1.0, -1.0)

# Coordinates and components of the normal that are known on a piece of the boundary.
Place = tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Push:
    """A term that moves a field which equals `LEVEL`: upwards if it has the sign of `weight`."""

    value: Expr
    weight: Expr
    place: Place = ()

    @cached_property
    def slope(self) -> Expr:
        """Its derivative by the level, or a symbol of any value if it jumps with the level."""
        return symbol("any slope") if jumps_along(self.value, LEVEL) else self.value.diff(LEVEL)

    @cached_property
    def rest(self) -> Expr | None:
        """The level at which it vanishes, such as an ambient value. None unless it is affine."""
        if self.slope == ZERO or self.slope.has(LEVEL) or jumps_along(self.value, LEVEL):
            return None
        terms = sympy.Add.make_args(self.value.xreplace({LEVEL: ZERO}))
        return sympy.Add(*(-term / self.slope for term in terms))


@dataclass(frozen=True)
class Comparison:
    """What decides whether a constant bounds one field.

    Attributes:
        initial: The field's initial value, or None if the problem is steady.
        prescribed: Its values on the boundary.
        pushes: The flux conditions, and last the equation's source.
        required: Expressions that must not be negative, at the level.
    """

    initial: Expr | None
    prescribed: tuple[tuple[Expr, Place], ...]
    pushes: tuple[Push, ...]
    required: tuple[Expr, ...] = ()


@lru_cache(maxsize=32)
def comparisons(problem: Problem) -> dict[str, Comparison]:
    """Return the comparison for each field whose equation has such a principle."""
    if problem.observations or problem.unknowns or lacks_initial_condition(problem):
        return {}
    try:
        if problem.domain.is_hypercube:
            return {problem.fields[0]: _in_many_dimensions(problem)}
        forms, floating = flux_forms(problem), nullspace_fields(problem)
        if is_coupled(problem):
            return {}
        return {form.field: _of_form(form, problem) for form in forms if form.field not in floating}
    except InputError:  # the equation is of another kind
        return {}


def _of_form(form: FluxForm, problem: Problem) -> Comparison:
    domain, index = problem.domain, problem.fields.index(form.field)
    level = {problem.field_function(form.field): LEVEL}
    level |= dict.fromkeys(problem.gradient(form.field), ZERO)
    trace = sympy.Add(*(row[i] for i, row in enumerate(form.conductivity)))
    weight = (trace if domain.steady else form.capacity).xreplace(level)
    source, required = form.source.xreplace(level), list[Expr]()
    for axis, flux in zip(domain.axes, form.advective_flux, strict=True):
        flux = flux.xreplace(level)
        if flux.has(Piecewise):  # where it jumps, it is a source unless it vanishes
            required += [flux, -flux]
        else:
            source += flux.diff(symbol(axis))
        source += domain.radial_power * (axis == "x") * flux / symbol(axis)
    for factor, alpha in form.fractional_terms:
        required += [-factor * weight, alpha, 2 - alpha]
    prescribed, pushes = [], []
    for name, conditions in boundary_conditions(problem).items():
        for place in places_of(name, problem):
            match conditions[index]:
                case DirichletBC(value):
                    prescribed.append((value, place))
                case FluxBC(direction, remainder):
                    outward = sympy.Add(*map(sympy.Mul, direction, map(normal, domain.axes)))
                    pushes.append(Push(-remainder.xreplace(level), outward.xreplace(level), place))
    initial = None if domain.steady else problem.initial[form.field]
    return Comparison(initial, (*prescribed,), (*pushes, Push(source, weight)), (*required,))


def _in_many_dimensions(problem: Problem) -> Comparison:
    form = parabolic_form(problem)
    leaves = {part: vectors.read_leaf(part) for part in form.lower_order.free_symbols}
    level = {p: ZERO for p, leaf in leaves.items() if leaf and leaf.quantity == vectors.GRADIENT}
    source = form.lower_order.xreplace(level | {vectors.FIELD: LEVEL})
    prescribed = () if form.boundary is None else ((form.boundary, ()),)
    weight = form.diffusivity if problem.domain.steady else ONE
    return Comparison(form.initial, prescribed, (Push(source, weight),))


def places_of(name: str, problem: Problem) -> Iterator[Place]:
    """Yield what is known on each side of a box that a piece may cover, or nothing of a shape."""
    domain = problem.domain
    sides = {
        f"{axis}_{end}": (axis, at, sign)
        for axis, span in domain.intervals.items()
        for end, at, sign in (("min", span.low, -1.0), ("max", span.high, 1.0))
        if axis not in domain.periodic
    }
    if not domain.is_box:
        yield ()
        return
    is_open = {"x_min"} if domain.has_symmetry_axis else set()
    left = sides.keys() - is_open - (problem.boundary.keys() if name == "rest" else set())
    for axis, at, sign in (sides[side] for side in ([name] if name in sides else sorted(left))):
        yield ((axis, at), *((normal(a).name, sign * (a == axis)) for a in domain.axes))


@dataclass(frozen=True, eq=False)
class FieldBounds:
    """Proves bounds on the fields, for the inputs whose ranges are `given`.

    Attributes:
        problem: The problem.
        given: The range of each random input, by name; a field's is that of its initial value. It
            may have that of `t`. The ends broadcast, with an entry for each input.
        xp: NumPy, or `jax.numpy` if the ends are traced.
    """

    problem: Problem
    given: Mapping[str, Range]
    xp: Any = np
    _evaluators: dict[Place, Ranges] = field(default_factory=dict)

    @cached_property
    def known(self) -> dict[str, Range]:
        """The range of every coordinate and input."""
        inputs = {
            name: each for name, each in self.given.items() if name not in self.problem.fields
        }
        return _coordinate_ranges(self.problem) | inputs

    def __call__(self, name: str) -> Range:
        """Return the bounds of a field. An end that is not `is_finite` is none."""
        if name not in comparisons(self.problem):
            return ANY
        return Range(self._bound(name, 1), -self._bound(name, -1))

    def _bound(self, name: str, sign: int) -> Any:
        """Return the best lower bound on the field times `sign`."""
        xp, pushes = self.xp, comparisons(self.problem)[name].pushes
        levels = [least := self._least_data(name, sign)]
        for push in pushes:
            if push.rest is not None:
                levels.append(xp.minimum(levels[-1], self._at(push.place)(sign * push.rest).low))
        levels = [least, *levels[1:][-2:], *_USUAL_LEVELS]  # with the walls', and the source's too
        ends = (end for each in self.given.values() for end in each)
        unit = np.zeros((1,) * max(map(np.ndim, ends), default=0))
        tried = xp.stack(xp.broadcast_arrays(*levels, unit)[:-1])  # along a new first axis
        holds = is_finite(tried) & (tried <= least) & self._holds(name, sign, tried, self._signs)
        best = xp.where(holds, tried, -VAST)
        # Of equal levels the first is taken, so that a bound has its data's derivative.
        best = xp.take_along_axis(best, best.argmax(axis=0)[None], axis=0)[0]
        return xp.where(self._is_unique(name), best, -VAST)

    def _at(self, place: Place) -> Ranges:
        if place not in self._evaluators:
            self._evaluators[place] = Ranges(self.known | _fixed(place), self.xp)
        return self._evaluators[place]

    def _least_data(self, name: str, sign: int) -> Any:
        comparison = comparisons(self.problem)[name]
        data = [self._at(place)(value) for value, place in comparison.prescribed]
        if comparison.initial is not None:
            data.append(self.given.get(name) or self._at(())(comparison.initial))
        return reduce(self.xp.minimum, (d.low if sign > 0 else -d.high for d in data), VAST)

    def _holds(self, name: str, sign: int, level: Any, others: Mapping[str, Range]) -> Any:
        """Return whether nothing takes the field times `sign` below the level."""
        comparison, at = comparisons(self.problem)[name], Range(*[sign * level] * 2)
        known = {**self.known, **others, LEVEL.name: at}
        holds: Any = True
        for part in comparison.required:
            holds = holds & (Ranges(known, self.xp)(part).low >= 0)
        for push in (push for push in comparison.pushes if push.value != ZERO):
            ranges = Ranges(known | _fixed(push.place), self.xp)
            weight = ranges(push.weight)
            agrees = _agree(ranges(sign * push.value), weight)
            if push.rest is not None:  # in this form, it is exactly zero at its rest
                gap = sympy.Add(LEVEL, -push.rest, evaluate=False)
                factored = ranges(sympy.Mul(push.slope, gap, evaluate=False))
                agrees = agrees | _agree(factored if sign > 0 else factored.negated(), weight)
            holds = holds & agrees
        return holds

    def _is_unique(self, name: str) -> Any:
        """Return whether nothing grows with the field, if that is needed."""
        if not self.problem.domain.steady:
            return True
        comparison = comparisons(self.problem)[name]
        varying = [push for push in comparison.pushes if push.slope != ZERO]
        holds: Any = bool(comparison.prescribed or varying)
        holds = holds and not any(part.has(LEVEL) for part in comparison.required)
        for push in varying:
            ranges = self._at(push.place)
            holds = holds & _agree(ranges(push.slope).negated(), ranges(push.weight))
        return holds

    @cached_property
    def _signs(self) -> dict[str, Range]:
        """The fields that keep one another from being negative, as species that react do."""
        names = list(comparisons(self.problem))
        if len(names) < 2 or self.problem.domain.steady:
            return {}
        kept = {name: self._least_data(name, 1) >= 0 for name in names}
        for _ in names:
            signs = {n: Range(self.xp.where(kept[n], 0.0, -VAST), VAST) for n in names}
            kept = {n: kept[n] & self._holds(n, 1, 0.0, signs) for n in names}
        return {n: Range(self.xp.where(kept[n], 0.0, -VAST), VAST) for n in names}


def _agree(value: Range, weight: Range) -> Any:
    """Return whether a value is never of the other sign than a weight, which is not just zero."""
    is_zero = (value.low == 0) & (value.high == 0)
    rising = (weight.low >= 0) & (weight.high > 0) & (value.low >= 0)
    return is_zero | rising | ((weight.high <= 0) & (weight.low < 0) & (value.high <= 0))


def _fixed(place: Place) -> dict[str, Range]:
    return {name: Range(at, at) for name, at in place}


@lru_cache(maxsize=32)
def _coordinate_ranges(problem: Problem) -> dict[str, Range]:
    domain, time = problem.domain, problem.domain.time
    known = {"t": Range(time.low, time.high), ELAPSED.name: Range(0.0, time.length)}
    if domain.is_hypercube:
        parts = (*problem.terms, *problem.initial.values(), *problem.outputs.values())
        leaves = {s.name: vectors.read_leaf(s) for part in parts for s in part.free_symbols}
        places = (
            name for name, leaf in leaves.items() if leaf and leaf.quantity == vectors.POSITION
        )
        return known | ({} if domain.unbounded else dict.fromkeys(places, Range(*domain.side)))
    bounds = (problem.deformation or domain).bounds.tolist()
    known |= {axis: Range(*ends) for axis, ends in zip(domain.axes, bounds, strict=True)}
    return known | {normal(axis).name: Range(-1.0, 1.0) for axis in domain.axes}
