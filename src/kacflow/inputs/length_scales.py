"""The smallest scales in a problem's own expressions, so that none slips between grid points."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np
import sympy
from sympy import Expr

from kacflow import limits
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import depends_only_on_time, fixed_events, input_events, pulse_argument
from kacflow.problem.domain import Interval
from kacflow.problem.forms.properties import static_level_sets
from kacflow.problem.language.symbolic import (
    TIME,
    Exp,
    Larger,
    Mean,
    Step,
    Total,
    format_expr,
    is_reciprocal,
    names_in,
    quantities,
)
from kacflow.problem.problem import Problem
from kacflow.problem.tabulated import Tabulated
from kacflow.spaces.choice import discretise
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.evaluate import Evaluator, split_quotient
from kacflow.spaces.fourier import interpolation
from kacflow.spaces.fourier.discretisation import FourierDiscretisation
from kacflow.spaces.grid import Grid, Shape, max_shape
from kacflow.spaces.integration import integration_discretisation
from kacflow.spaces.lagrange.tensor_product import MIN_CELL_WIDTH, TensorProductDiscretisation
from kacflow.spaces.level_sets import hidden_sign_changes, zeros_along

_PROBE_SIZES = {1: 2**16, 2: 768, 3: 96, 4: 32}  # by how many coordinates an expression has
_FAMILY_PROBE_SIZES = {1: 4096, 2: 256, 3: 48}
_DETECTION_RTOL = 0.3


@dataclass(frozen=True)
class FeatureScales:
    """The coarsest grid, and the fewest divisions of the time span, that notice every feature."""

    shape: Shape
    time_divisions: int
    switching_times: tuple[float, ...]  # those that every input shares
    max_input_events: int  # the most further ones that an input has

    @property
    def effective_divisions(self) -> int:
        """The divisions that a smooth function of time needs, to follow the switches too."""
        return self.time_divisions + 4 * (len(self.switching_times) + self.max_input_events)


def find_feature_scales(inputs: Inputs, last: float = -math.inf) -> FeatureScales:
    """Up to the horizon, or to the `last` time if that is later."""
    check_jumps_resolvable(inputs.problem)
    span = Interval(inputs.problem.domain.time.low, max(inputs.problem.domain.time.high, last))
    problem, discretisation, axes = (
        inputs.problem,
        inputs.discretisation,
        inputs.problem.domain.axes,
    )
    terms = [
        branch
        for term in problem.terms
        for branch in _between_events(_without_poles(term, problem), problem)
    ]
    initial = [value for name, value in problem.initial.items() if name not in inputs.values]
    initial = [value.xreplace({TIME: sympy.Float(problem.domain.time.low)}) for value in initial]
    needed = dict.fromkeys((*axes, "t"), 1)
    parts = {part: discretisation for e in terms + initial for part in closed_forms(e, problem)}
    for part, on in (_output_weights(problem) | parts).items():
        levels = static_level_sets([part], axes)
        if levels and set(levels) <= on.aligned_level_sets:  # cells end at these jumps
            continue
        for coordinate, points in _points_to_resolve(part, inputs, span).items():
            if coordinate != "t" and points > limits.AXIS_POINTS // 2:
                raise _too_narrow_error(part)
            if coordinate == "t":  # steps also end at a table's sharp rows
                points = min(
                    [points, *(table.lookup.values.size for table in part.atoms(Tabulated))]
                )
            needed[coordinate] = max(needed[coordinate], points)
    for history in inputs.histories.values():
        needed["t"] = max(
            needed["t"], int(np.sum((span.low < history.times) & (history.times < span.high))) // 4
        )
    shape = discretisation.shape_for_counts(tuple(needed[axis] for axis in axes))
    return FeatureScales(
        shape,
        math.ceil(needed["t"] * problem.domain.time.length / span.length),
        tuple(fixed_events(problem, span).tolist()),
        max(map(len, input_events(inputs[:16], span))),
    )


def _output_weights(problem: Problem) -> dict[Expr, Discretisation]:
    """The known functions of place within their integrals, and where each is integrated."""
    return {
        part: integration_discretisation(integral, discretise(problem), problem)
        for output in problem.outputs.values()
        for integral in output.atoms(Total, Mean)
        for part in closed_forms(_without_poles(integral.args[0], problem), problem)
        if "t" not in names_in(part)
    }


def family_shape(problem: Problem, tolerance: float, most_points: int) -> Shape:
    """A grid that holds the problem's random inputs, to this share of how they vary."""
    discretisation = discretise(problem)
    probe = (_FAMILY_PROBE_SIZES[len(problem.domain.axes)],) * len(problem.domain.axes)
    if not isinstance(
        discretisation, FourierDiscretisation
    ):  # meshes are dear, and one past the cap tells enough
        probe = discretisation.finer_shape(
            discretisation.fit_shape(
                probe if discretisation.ndim > 1 else (most_points,), most_points
            )
        )
    inputs = Inputs.sample(problem, probe, 8, np.random.default_rng(0))
    noticed = find_feature_scales(inputs).shape
    held = discretisation.resolving_shape(
        inputs.channels(discretisation.fit_shape(max_shape(probe, noticed), 2**20)), tolerance
    )
    return discretisation.fit_shape(max_shape(held, noticed), most_points)


def _without_poles(term: Expr, problem: Problem) -> Expr:
    """A pole is no narrow feature: 1/x is a radius's, and one in a condition is off its wall."""
    in_equation = any(term is own.value for e in problem.equations for own in e.terms)
    divisors = (power for power in term.atoms(sympy.Pow) if power.exp.is_negative)
    spatial = (power for power in divisors if names_in(power) & set(problem.domain.axes))
    poles = [p for p in spatial if not quantities(p) and (p.base.is_Symbol or not in_equation)]
    return (
        term.xreplace({pole: sympy.Dummy() for pole in poles})
        if problem.domain.has_boundary
        else term
    )


def _between_events(term: Expr, problem: Problem) -> set[Expr]:
    """With its switches in time all on, and all off. Steps end at them, so they hide nothing."""

    def switches(part: Expr) -> bool:
        stepwise = isinstance(part, Tabulated) and part.lookup.is_stepwise
        jumps = (stepwise or isinstance(part, Step | Larger)) and depends_only_on_time(
            part, problem
        )
        return jumps or pulse_argument(part, problem) is not None

    def branch(part: Expr, state: int) -> Expr:
        if isinstance(part, Exp):
            return Exp(part.args[0] - pulse_argument(part, problem))
        if not isinstance(part, Step | Larger):
            return sympy.Dummy()
        return part.args[state] if isinstance(part, Larger) else sympy.Integer(state)

    return {term.replace(switches, partial(branch, state=state)) for state in (0, 1)}


def closed_forms(expression: Expr, problem: Problem) -> Iterator[Expr]:
    """Each part that is a known function of the coordinates. A sum would hide its small terms."""
    if expression.is_Atom or quantities(expression) == {expression}:
        return
    varies = names_in(expression) & {*problem.domain.axes, "t"}
    known = names_in(expression) <= {*problem.domain.coordinates, *problem.random}
    if varies and known and not quantities(expression) and not isinstance(expression, sympy.Add):
        yield expression
    quotient = split_quotient(expression)[0]
    if quotient is not None and quotient != expression:
        yield quotient
    for part in expression.args:
        # The numerator may cancel a pole, as in sin(x)/x.
        is_divisor = quotient is not None and part in quotient.args and is_reciprocal(part)
        yield from closed_forms(part.base if is_divisor else part, problem)


def _points_to_resolve(part: Expr, inputs: Inputs, times: Interval) -> dict[str, int]:
    domain, names = inputs.problem.domain, names_in(part)
    spans = {
        name: span for name, span in (domain.intervals | {"t": times}).items() if name in names
    }
    size = _PROBE_SIZES[len(spans)]
    # An irrational offset keeps the probe off poles and jumps, which sit at round numbers.
    origins = tuple(span.low + span.length / (math.pi * size) for span in spans.values())
    lengths = tuple(span.length for span in spans.values())
    probe = Grid(tuple(spans), origins, lengths, (size,) * len(spans))
    numbers = {name: array for name, array in inputs.values.items() if name in names}
    rows = {int(pick(array)) for array in numbers.values() for pick in (np.argmin, np.argmax)}
    needed = (1,) * len(spans)
    for row in rows or {0}:
        values = Evaluator(
            probe.meshgrid() | {name: array[row] for name, array in numbers.items()}
        )(part)
        values = np.broadcast_to(values, probe.shape)
        if domain.region and {"x", "y"} <= set(spans):
            plane = np.stack(np.broadcast_arrays(*(probe.meshgrid()[a] for a in "xy")), axis=-1)
            values = np.where(domain.region.intersects(plane), values, 0)
        if not np.isfinite(values).all():  # `where` may drop it; if not, the solver will say so
            continue
        if isinstance(part, Exp) and not values.any():
            raise _too_narrow_error(part)
        shape = interpolation.resolving_shape(
            values / (np.abs(values).max() or 1), len(spans), _DETECTION_RTOL
        )
        needed = max_shape(needed, shape)
    return dict(zip(spans, needed, strict=True))


def _too_narrow_error(part: Expr, jump: str = "") -> InputError:
    what = f"{jump}{format_expr(part)} = 0" if jump else f"'{format_expr(part)}'"
    return InputError(
        f"{what} is too narrow for the limit on a grid's points"
        f"{'' if jump else ', or lies outside the domain'}. Widen it, or shrink the domain."
    )


@lru_cache(maxsize=32)
def check_jumps_resolvable(problem: Problem) -> None:
    """A patch or a layer that is too narrow for any mesh would otherwise vanish without a trace."""
    domain = problem.domain
    zeros = {axis: list[tuple[float, Expr]]() for axis in problem.domain.axes}
    stated = [*problem.terms, *problem.initial_conditions.values(), *problem.outputs.values()]
    for level in static_level_sets(stated, domain.coordinates):
        spans = {name: span for name, span in domain.spans.items() if name in names_in(level)}
        if len(spans) > 1 and len(hidden_sign_changes(level, spans)):
            raise _too_narrow_error(level, "The patch inside ")
        if len(spans) == 1 and (axis := min(spans)) in zeros:
            zeros[axis] += [(share, level) for share in zeros_along(level, axis, spans[axis])]
    narrowest = (
        4 * MIN_CELL_WIDTH if isinstance(discretise(problem), TensorProductDiscretisation) else 1e-4
    )
    for found in zeros.values():
        for (first, level), (second, _) in pairwise(sorted(found, key=lambda zero: zero[0])):
            if 1e-15 < second - first < narrowest:
                raise _too_narrow_error(level, "The layer at ")
