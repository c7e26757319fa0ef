"""The smallest scales in a problem's own expressions, so that none slips between grid points."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, pairwise

import numpy as np
import sympy
from sympy import Expr

from kacflow import limits
from kacflow.defaults import inputs as defaults
from kacflow.defaults.spaces import MAX_FEATURELESS_POINTS
from kacflow.errors import InputError
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import depends_only_on_time, fixed_events, input_events, pulse_argument
from kacflow.problem.domain import Interval
from kacflow.problem.evaluate import Evaluator, split_quotient
from kacflow.problem.forms.flux import is_coupled
from kacflow.problem.forms.properties import is_affine, static_level_sets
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
from kacflow.problem.regions import InRegion
from kacflow.problem.tabulated import Tabulated
from kacflow.spaces.boundary import condition_masks
from kacflow.spaces.choice import discretise
from kacflow.spaces.discretisation import Discretisation, Feature
from kacflow.spaces.fourier import interpolation
from kacflow.spaces.fourier.discretisation import FourierDiscretisation
from kacflow.spaces.grid import Grid, Shape, max_shape
from kacflow.spaces.integration import integration_discretisation
from kacflow.spaces.lagrange.tensor_product import MIN_CELL_WIDTH, TensorProductDiscretisation
from kacflow.spaces.level_sets import hidden_sign_changes, zeros_along


@dataclass(frozen=True)
class FeatureScales:
    """The coarsest grid, and the fewest divisions of the time span, that notice every feature."""

    shape: Shape
    time_divisions: int
    switching_times: tuple[float, ...]  # the events that every sample has
    max_input_events: int  # the most further events that one sample has

    @property
    def effective_divisions(self) -> int:
        """The divisions that a smooth function of time needs, to follow the switches too."""
        events = len(self.switching_times) + self.max_input_events
        return self.time_divisions + defaults.DIVISIONS_PER_EVENT * events


def find_feature_scales(inputs: Inputs, last_time: float = -math.inf) -> FeatureScales:
    """Return the resolution that notices every feature, up to the horizon or a later `last_time`.

    Raises:
        InputError: A feature is too narrow for the limit on a grid's points.
    """
    problem, discretisation = inputs.problem, inputs.discretisation
    check_jumps_resolvable(problem)
    axes, time = problem.domain.axes, problem.domain.time
    span = Interval(time.low, max(time.high, last_time))
    divisions, features = 1, list[Feature]()
    weights = _output_weights(problem)
    parts = weights | dict.fromkeys(_known_functions(inputs, problem.terms), discretisation)
    for part, mesh in parts.items():
        levels = static_level_sets([part], axes)
        if levels and set(levels) <= mesh.aligned_level_sets:  # cells end at these jumps
            continue
        counts, box = _points_to_resolve(part, inputs, span)
        in_space = tuple(counts.get(axis, 1) for axis in axes)
        if max(in_space) > limits.AXIS_POINTS // 2:
            raise _too_narrow_error(part)
        is_narrow = max(in_space) > MAX_FEATURELESS_POINTS
        if is_narrow and discretisation.is_nested and part not in weights:
            box = _on_its_surfaces(box, part, inputs)
        features.append((in_space, box))
        # Steps also end at a table's sharp rows.
        table_sizes = [table.lookup.values.size for table in part.atoms(Tabulated)]
        divisions = max(divisions, min([counts.get("t", 1), *table_sizes]))
    for history in inputs.histories.values():
        knots = int(np.sum((span.low < history.times) & (history.times < span.high)))
        divisions = max(divisions, _history_divisions(knots, problem))
    # Sets gave their order, on which a mesh must not depend.
    features.sort(key=lambda feature: (feature[0], feature[1].tolist()))
    return FeatureScales(
        discretisation.shape_for_features(features),
        math.ceil(divisions * time.length / span.length),
        tuple(fixed_events(problem, span).tolist()),
        max(map(len, input_events(inputs[: defaults.EVENT_PROBE_SAMPLES], span))),
    )


def _history_divisions(knots: int, problem: Problem) -> int:
    """A step takes a history's moments, which are all that a term needs if it is linear in it."""
    divisions = knots // defaults.KNOTS_PER_DIVISION
    if not all(is_affine(term, problem.time_inputs) for term in problem.terms):
        return divisions
    return max(min(divisions, defaults.FEW_DIVISIONS), knots // defaults.MAX_KNOTS_PER_DIVISION)


def _on_its_surfaces(box: np.ndarray, part: Expr, inputs: Inputs) -> np.ndarray:
    """Shrink a feature's box (axes, 2) to the boundary where it acts, if it acts nowhere else.

    A spot on a lid is a function of two axes, and would otherwise refine all that lies below it.
    """
    problem, discretisation = inputs.problem, inputs.discretisation
    by_name = {
        name: [term.value for condition in conditions for term in condition.terms]
        for name, conditions in problem.boundary.items()
    }
    elsewhere = Counter(problem.terms) - Counter(chain(*by_name.values()))
    if part in _known_functions(inputs, elsewhere):
        return box
    elements = discretisation.elements(discretisation.coarsest_shape)
    masks = condition_masks(problem, elements.boundary.centres())[1]
    own = [masks[name] for name in by_name if part in _known_functions(inputs, by_name[name])]
    mesh, margin = elements.mesh, COORDINATE_RTOL * max(problem.domain.lengths)
    first, last = mesh.facet_mesh(mesh.boundary_facets).cell_bounds
    low, high = np.maximum(first - margin, box[:, 0]), np.minimum(last + margin, box[:, 1])
    meets = np.any(own, axis=0) & (low <= high).all(axis=1)
    return np.c_[low[meets].min(axis=0), high[meets].max(axis=0)] if meets.any() else box


def _known_functions(inputs: Inputs, among: Iterable[Expr]) -> list[Expr]:
    """Return the known functions in these terms, and in the initial values that are formulae."""
    problem = inputs.problem
    terms = [
        branch
        for term in among
        for branch in _between_events(_without_poles(term, problem), problem)
    ]
    start = {TIME: sympy.Float(problem.domain.time.low)}
    initial = [
        value.xreplace(start)
        for name, value in problem.initial.items()
        if name not in inputs.values
    ]
    return [part for expression in terms + initial for part in closed_forms(expression, problem)]


def _output_weights(problem: Problem) -> dict[Expr, Discretisation]:
    """Return the known functions of space in the outputs' integrals, and the mesh for each."""
    return {
        part: integration_discretisation(integral, discretise(problem), problem)
        for output in problem.outputs.values()
        for integral in output.atoms(Total, Mean)
        for part in closed_forms(_without_poles(integral.args[0], problem), problem)
        if "t" not in names_in(part)
    }


def family_shape(problem: Problem, rtol: float, max_points: int) -> Shape:
    """Return a level that holds the random inputs to `rtol` of their standard deviation."""
    discretisation, ndim = discretise(problem), len(problem.domain.axes)
    has_functions = any(set(each.axes) - {"t"} for each in problem.random.values())
    has_functions |= any(
        names_in(value) & set(problem.domain.axes) for value in problem.initial.values()
    )
    probe = (defaults.FAMILY_PROBE_SIZES[ndim],) * ndim
    if not isinstance(discretisation, FourierDiscretisation):
        # Meshes are costly, and one level past the cap tells enough.
        target = probe if discretisation.ndim > 1 else (max_points,)
        probe = discretisation.fit_shape(target, max_points)
        probe = (
            discretisation.finer_shape(probe) if has_functions else discretisation.coarsest_shape
        )
    inputs = Inputs.sample(problem, probe, defaults.FAMILY_PROBE_SAMPLES, np.random.default_rng(0))
    for_features = find_feature_scales(inputs).shape
    channels = inputs.channels(discretisation.fit_shape(max_shape(probe, for_features), 2**20))
    for_samples = discretisation.resolving_shape(channels, rtol)
    return discretisation.fit_shape(max_shape(for_samples, for_features), max_points)


def _without_poles(term: Expr, problem: Problem) -> Expr:
    """Hide the poles that are no narrow features, on a domain with a boundary.

    A factor 1/x comes from a radius, and a pole in a boundary condition lies off its boundary.
    """
    in_equation = any(term is other.value for e in problem.equations for other in e.terms)
    divisors = (power for power in term.atoms(sympy.Pow) if power.exp.is_negative)
    spatial = (power for power in divisors if names_in(power) & set(problem.domain.axes))
    poles = [p for p in spatial if not quantities(p) and (p.base.is_Symbol or not in_equation)]
    if not problem.domain.has_boundary:
        return term
    return term.xreplace({pole: sympy.Dummy() for pole in poles})


def _between_events(term: Expr, problem: Problem) -> set[Expr]:
    """Return the term with its switches in time all on, and all off.

    Steps end at the switches, so those need no resolving.
    """

    def switches(part: Expr) -> bool:
        stepwise = isinstance(part, Tabulated) and part.lookup.is_stepwise
        is_piecewise = stepwise or isinstance(part, Step | Larger)
        jumps = is_piecewise and depends_only_on_time(part, problem)
        return jumps or pulse_argument(part, problem) is not None

    def branch(part: Expr, state: int) -> Expr:
        if isinstance(part, Exp):
            return Exp(part.args[0] - pulse_argument(part, problem))
        if not isinstance(part, Step | Larger):
            return sympy.Dummy()
        return part.args[state] if isinstance(part, Larger) else sympy.Integer(state)

    return {term.replace(switches, partial(branch, state=state)) for state in (0, 1)}


def closed_forms(expression: Expr, problem: Problem) -> Iterator[Expr]:
    """Yield each part that is a known function of the coordinates and the random inputs.

    A sum is yielded term by term, since its large terms would hide its small ones.
    """
    if expression.is_Atom or quantities(expression) == {expression}:
        return
    varies = names_in(expression) & {*problem.domain.axes, "t"}
    known = names_in(expression) <= {*problem.domain.coordinates, *problem.random}
    known &= not expression.has(InRegion)  # cells end where a region does
    if varies and known and not quantities(expression) and not isinstance(expression, sympy.Add):
        yield expression
    quotient = split_quotient(expression)[0]
    if quotient is not None and quotient != expression:
        yield quotient
    for part in expression.args:
        # The numerator may cancel a pole, as in sin(x)/x.
        is_divisor = quotient is not None and part in quotient.args and is_reciprocal(part)
        yield from closed_forms(part.base if is_divisor else part, problem)


def _points_to_resolve(
    part: Expr, inputs: Inputs, times: Interval
) -> tuple[dict[str, int], np.ndarray]:
    """Return the grid points that notice a known function, along each of its coordinates.

    Each random scalar in it is tried at the samples where it is least and greatest. Also returns
    the box (axes, 2) outside which the function is negligible.
    """
    domain, names = inputs.problem.domain, names_in(part)
    spans = {
        name: span for name, span in (domain.intervals | {"t": times}).items() if name in names
    }
    size = defaults.FEATURE_PROBE_SIZES[len(spans)]
    # An irrational offset keeps the probe off poles and jumps, which sit at round numbers.
    origins = tuple(span.low + span.length / (math.pi * size) for span in spans.values())
    lengths = tuple(span.length for span in spans.values())
    probe = Grid(tuple(spans), origins, lengths, (size,) * len(spans))
    scalars = {name: array for name, array in inputs.values.items() if name in names}
    rows = {int(pick(array)) for array in scalars.values() for pick in (np.argmin, np.argmax)}
    needed, matters = (1,) * len(spans), np.zeros(probe.shape, bool)
    for row in rows or {0}:
        sample = {name: array[row] for name, array in scalars.items()}
        values = np.broadcast_to(Evaluator(probe.meshgrid() | sample)(part), probe.shape)
        if domain.region and {"x", "y"} <= set(spans):
            plane = np.stack(np.broadcast_arrays(*(probe.meshgrid()[a] for a in "xy")), axis=-1)
            values = np.where(domain.region.intersects(plane), values, 0)
        if not np.isfinite(values).all():  # `where` may drop it; if not, the solver will say so
            continue
        if isinstance(part, Exp) and not values.any():
            raise _too_narrow_error(part)
        scaled = values / (np.abs(values).max() or 1)
        shape = interpolation.resolving_shape(scaled, len(spans), defaults.DETECTION_RTOL)
        if _is_dear_to_refine(inputs.problem):
            shape = _without_end_jumps(scaled, shape, "t" in spans)
        needed = max_shape(needed, shape)
        matters |= np.abs(scaled - np.median(scaled)) > defaults.DETECTION_RTOL / 10
    box = domain.bounds
    for (name, span), indices in zip(spans.items(), np.nonzero(matters), strict=True):
        if name != "t" and len(indices):
            ends = np.array([indices.min() - 1, indices.max() + 2])
            box[domain.axes.index(name)] = span.low + span.length * ends / size
    return dict(zip(spans, needed, strict=True)), box


@lru_cache(maxsize=32)
def _is_dear_to_refine(problem: Problem) -> bool:
    """Return whether it is in 3D, and is a system or has a peak that moves between walls."""
    domain, axes = problem.domain, set(problem.domain.axes)
    stated = sympy.Tuple(*problem.terms, *problem.initial.values())
    peaks = (names_in(peak) for peak in stated.atoms(Exp) if not quantities(peak))
    moves = domain.is_box and not domain.periodic and any(n & axes and n - axes for n in peaks)
    return len(axes) == 3 and (moves or is_coupled(problem))


def _without_end_jumps(values: np.ndarray, shape: Shape, is_timed: bool) -> Shape:
    """Return a periodic grid's `shape`, less the points in space that only resolve its ends' jumps.

    Any function that is not periodic has those. If `is_timed`, the last axis is that of time.
    """
    if not (ndim := values.ndim - is_timed):
        return shape
    stride = values.shape[-1] // defaults.MIRRORED_TIMES
    batch = np.moveaxis(values[..., stride // 2 :: stride], -1, 0) if is_timed else values[None]
    mirrored = np.pad(batch, [(0, 0), *((0, size) for size in batch.shape[1:])], "symmetric")
    doubled = interpolation.resolving_shape(mirrored, ndim, defaults.DETECTION_RTOL)
    in_space = (min(own, 1 + twice // 2) for own, twice in zip(shape, doubled, strict=False))
    return (*in_space, *shape[ndim:])


def _too_narrow_error(part: Expr, jump: str = "") -> InputError:
    what = f"{jump}{format_expr(part)} = 0" if jump else f"'{format_expr(part)}'"
    return InputError(
        f"{what} is too narrow for the limit on a grid's points"
        f"{'' if jump else ', or lies outside the domain'}. Widen it, or shrink the domain."
    )


@lru_cache(maxsize=32)
def check_jumps_resolvable(problem: Problem) -> None:
    """Raise `InputError` for a patch or a layer so narrow that any mesh would lose it."""
    domain = problem.domain
    zeros = {axis: list[tuple[float, Expr]]() for axis in problem.domain.axes}
    stated = [*problem.terms, *problem.initial_conditions.values(), *problem.outputs.values()]
    for level in static_level_sets(stated, domain.coordinates):
        spans = {name: span for name, span in domain.spans.items() if name in names_in(level)}
        if len(spans) > 1 and len(hidden_sign_changes(level, spans)):
            raise _too_narrow_error(level, "The patch inside ")
        if len(spans) == 1 and (axis := min(spans)) in zeros:
            zeros[axis] += [(zero, level) for zero in zeros_along(level, axis, spans[axis])]
    # Only a tensor-product mesh puts cell edges around a layer, however thin it is.
    is_tensor = isinstance(discretise(problem), TensorProductDiscretisation)
    narrowest = 4 * MIN_CELL_WIDTH if is_tensor else 1e-4
    for found in zeros.values():
        for (first, level), (second, _) in pairwise(sorted(found, key=lambda zero: zero[0])):
            if 1e-15 < second - first < narrowest:
                raise _too_narrow_error(level, "The layer at ")
