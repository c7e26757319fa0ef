"""The smallest scales in a problem's own expressions, so that none slips between grid points."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import shapely
import sympy
from sympy import Expr

from kacflow import limits
from kacflow.errors import InputError
from kacflow.problem.domain import Interval
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import TIME, Exp, Step, levels_in, names_in, quantities, show
from kacflow.problem.traits import fixed_levels, needs_elements
from kacflow.space import fourier
from kacflow.space.choice import space_of
from kacflow.space.evaluate import Evaluator
from kacflow.space.grid import Grid, Shape, largest
from kacflow.space.inputs import Inputs
from kacflow.space.periodic import Periodic
from kacflow.space.points import NEAR
from kacflow.space.zeros import hidden_places, zeros_along

_PROBE_SIZES = {1: 2**16, 2: 768, 3: 96, 4: 32}  # by how many coordinates an expression has
_FAMILY_PROBE_SIZES = {1: 4096, 2: 256, 3: 48}
_ROUGHLY = 0.3


@dataclass(frozen=True)
class Features:
    """The coarsest grid, and the fewest divisions of the time span, that notice every feature."""

    shape: Shape
    divisions: int
    switching_times: tuple[float, ...]


def find_features(inputs: Inputs, last: float = -math.inf) -> Features:
    """Up to the horizon, or to the `last` time if that is later."""
    refuse_hidden_jumps(inputs.problem)
    span = Interval(inputs.problem.domain.time.low, max(inputs.problem.domain.time.high, last))
    problem, space, axes = inputs.problem, inputs.space, inputs.problem.domain.axes
    terms = [_without_poles(term, problem) for term in problem.terms]
    initial = [value for name, value in problem.initial.items() if name not in inputs.values]
    initial = [value.xreplace({TIME: sympy.Float(problem.domain.time.low)}) for value in initial]
    needed = dict.fromkeys((*axes, "t"), 1)
    for part in dict.fromkeys(part for e in terms + initial for part in closed_forms(e, problem)):
        levels = fixed_levels([part], axes)
        timed = names_in(part) == {"t"} and isinstance(part, Step)
        if timed or (levels and set(levels) <= space.aligned):  # cells or steps end at these jumps
            continue
        for coordinate, points in _points_to_notice(part, inputs, span).items():
            if coordinate != "t" and points > limits.AXIS_POINTS // 2:
                raise _too_narrow(part)
            needed[coordinate] = max(needed[coordinate], points)
    switches = {time for term in terms for time in switching_times(term, span)}
    for history in inputs.histories.values():
        needed["t"] = max(
            needed["t"], int(np.sum((span.low < history.times) & (history.times < span.high))) // 4
        )
    shape = space.noticing(tuple(needed[axis] for axis in axes))
    return Features(
        shape,
        math.ceil(needed["t"] * problem.domain.time.length / span.length),
        tuple(sorted(switches)),
    )


def family_shape(problem: Problem, tolerance: float, most_points: int) -> Shape:
    """A grid that holds the problem's random inputs, to this share of how they vary."""
    space = space_of(problem)
    probe = (_FAMILY_PROBE_SIZES[len(problem.domain.axes)],) * len(problem.domain.axes)
    if not isinstance(space, Periodic):  # meshes are dear, and one past the cap tells enough
        probe = space.finer(
            space.fit(probe if space.dimensions > 1 else (most_points,), most_points)
        )
    inputs = Inputs.draw(problem, probe, 8, np.random.default_rng(0))
    noticed = find_features(inputs).shape
    held = space.resolving_shape(
        inputs.channels(space.fit(largest(probe, noticed), 2**20)), tolerance
    )
    return space.fit(largest(held, noticed), most_points)


def _without_poles(term: Expr, problem: Problem) -> Expr:
    """A pole is no narrow feature: 1/x is a radius's, and one in a condition is off its wall."""
    in_equation = any(term is own.value for e in problem.equations for own in e.terms)
    divisors = (power for power in term.atoms(sympy.Pow) if power.exp.is_negative)
    spatial = (power for power in divisors if names_in(power) & set(problem.domain.axes))
    poles = [p for p in spatial if not quantities(p) and (p.base.is_Symbol or not in_equation)]
    return (
        term.xreplace({pole: sympy.Dummy() for pole in poles}) if problem.domain.has_walls else term
    )


def closed_forms(expression: Expr, problem: Problem) -> Iterator[Expr]:
    """Each part that is a known function of the coordinates. A sum would hide its small terms."""
    if expression.is_Atom or quantities(expression) == {expression}:
        return
    varies = names_in(expression) & {*problem.domain.axes, "t"}
    known = names_in(expression) <= {*problem.domain.coordinates, *problem.random}
    if varies and known and not quantities(expression) and not isinstance(expression, sympy.Add):
        yield expression
    for part in expression.args:
        yield from closed_forms(part, problem)


def _points_to_notice(part: Expr, inputs: Inputs, times: Interval) -> dict[str, int]:
    domain, names = inputs.problem.domain, names_in(part)
    spans = {name: span for name, span in (domain.space | {"t": times}).items() if name in names}
    size = _PROBE_SIZES[len(spans)]
    # An irrational offset keeps the probe off poles and jumps, which sit at round numbers.
    origins = tuple(span.low + span.length / (math.pi * size) for span in spans.values())
    lengths = tuple(span.length for span in spans.values())
    probe = Grid(tuple(spans), origins, lengths, (size,) * len(spans))
    numbers = {name: array for name, array in inputs.values.items() if name in names}
    rows = {int(pick(array)) for array in numbers.values() for pick in (np.argmin, np.argmax)}
    needed = (1,) * len(spans)
    for row in rows or {0}:
        values = Evaluator(probe.mesh() | {name: array[row] for name, array in numbers.items()})(
            part
        )
        values = np.broadcast_to(values, probe.shape)
        if domain.region and {"x", "y"} <= set(spans):
            values = np.where(
                shapely.intersects_xy(domain.region.area, probe.mesh()["x"], probe.mesh()["y"]),
                values,
                0,
            )
        if not np.isfinite(values).all():  # `where` may drop it; if not, the solver will say so
            continue
        if isinstance(part, Exp) and not values.any():
            raise _too_narrow(part)
        shape = fourier.resolving_shape(values / (np.abs(values).max() or 1), len(spans), _ROUGHLY)
        needed = largest(needed, shape)
    return dict(zip(spans, needed, strict=True))


def _too_narrow(part: Expr, jump: str = "") -> InputError:
    what = f"{jump}{show(part)} = 0" if jump else f"'{show(part)}'"
    return InputError(
        f"{what} is too narrow for the limit on a grid's points"
        f"{'' if jump else ', or lies outside the domain'}. Widen it, or shrink the domain."
    )


def switching_times(expression: Expr, span: Interval) -> Iterator[float]:
    """Within the span, and as far past it as a simple comparison tells."""
    for level in levels_in(expression):
        if names_in(level) != {"t"}:
            continue
        if (slope := level.diff(TIME)).is_Number and slope != 0:
            yield float(-level.xreplace({TIME: sympy.Integer(0)}) / slope)
        else:
            yield from (span.low + span.length * share for share in zeros_along(level, "t", span))


@lru_cache(maxsize=32)
def refuse_hidden_jumps(problem: Problem) -> None:
    """A patch or a layer that is too narrow for any mesh would otherwise vanish without a trace."""
    domain = problem.domain
    zeros = {axis: list[tuple[float, Expr]]() for axis in problem.domain.axes}
    for level in fixed_levels([*problem.terms, *problem.starts.values()], domain.coordinates):
        spans = {name: span for name, span in domain.spans.items() if name in names_in(level)}
        if len(spans) > 1 and len(hidden_places(level, spans)):
            raise _too_narrow(level, "The patch inside ")
        if len(spans) == 1 and (axis := min(spans)) in zeros:
            zeros[axis] += [(share, level) for share in zeros_along(level, axis, spans[axis])]
    narrowest = 4 * NEAR if needs_elements(problem) and len(domain.axes) != 2 else 1e-4
    for found in zeros.values():
        for (first, level), (second, _) in pairwise(sorted(found, key=lambda zero: zero[0])):
            if 1e-11 < second - first < narrowest:
                raise _too_narrow(level, "The layer at ")
