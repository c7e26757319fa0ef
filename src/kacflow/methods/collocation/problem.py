"""What one solution must satisfy: each kind of residual, and how to sample points for it."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np
from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation.balance import estimate_scales
from kacflow.methods.collocation.narrow_features import narrow_features
from kacflow.methods.collocation.quadrature import reduction_rule
from kacflow.methods.collocation.residuals import (
    CollocationSystem,
    ResidualContext,
    ResidualRows,
)
from kacflow.methods.collocation.scales import CharacteristicScales
from kacflow.methods.collocation.sources import (
    flux_with_sources,
    sheet_levels,
    singular_parts,
    spread_out,
    subtracting,
)
from kacflow.methods.collocation.well_posed import is_determined
from kacflow.models.unknowns import UnknownsLayout
from kacflow.networks.jets import MultiIndexSet
from kacflow.outputs.quadrature import with_normals_if_needed
from kacflow.problem.domain import Domain, Interval
from kacflow.problem.forms.properties import static_level_sets
from kacflow.problem.forms.strong import (
    initial_residuals,
    interface_terms,
    nullspace_fields,
    residual,
)
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import TIME, Mean, Step, names_in
from kacflow.problem.observations import ObservationSeries
from kacflow.problem.problem import Problem
from kacflow.spaces.level_sets import zeros_along
from kacflow.spaces.sampling import (
    PointSet,
    concat_points,
    count_points,
    offset_both_sides,
    sample_boundary,
    sample_interior,
    sample_level_set,
    select_points,
    split_by_condition,
)

# The kinds of residual term.
INTERIOR = "interior"
BOUNDARY = "boundary"
INITIAL = "initial"
INTERFACE = "interface"  # what must not jump across one
GAUGE = "gauge"  # the mean of a field that is fixed only up to a constant

_MAX_INTERFACES = 24


@dataclass(frozen=True)
class ResidualTerm:
    """Expressions that are to vanish on one kind of point."""

    kind: str
    expressions: tuple[Expr, ...]
    boundary_name: str = ""  # a key of [boundary]
    weights: tuple[float, ...] = (1.0,)  # of the expressions' squares


# From points, to the jets there of the previous time window's solution.
PreviousJets = Callable[[PointSet], np.ndarray]


def complete_coordinates(problem: Problem, points: PointSet, expression: Expr) -> PointSet:
    """Add any value for the coordinates that the points lack, and normals if they are needed."""
    domain, count = problem.domain, count_points(points) if points else 1
    anywhere = sample_interior(domain, 1, np.random.default_rng(0))
    filler = {name: value.repeat(count) for name, value in anywhere.items()}
    return with_normals_if_needed(expression, domain, filler | points)


class CollocationProblem:
    """A problem's residuals, with pools of points for them and the scales of its fields.

    Args:
        problem: One with nothing random.
        cuts: Level sets at whose zeros subdomains with networks of their own meet.

    Attributes:
        determined: Whether the conditions alone settle the solution.
        interior: Uniform points, on which the problem is measured.
        boundary: Shuffled points with normals, for each key of [boundary].
        interfaces: Points on each level set where the equations jump or subdomains meet.

    Raises:
        InputError: If there are too many interfaces, or too many or too few conditions.
    """

    # The version of the rules that choose the scales and the features. A checkpoint's weights fit
    # only those that it was trained under, so a resumed run sets this before anything is measured.
    # Before 3, `conditions = "exact"` built in only the Dirichlet conditions, and those were built
    # in by default even where they clash with a flux. Data and holes' features could be aperiodic.
    # Before 4, a flow's components, or fields that drive each other, could differ much in scale,
    # and a traction anywhere hid the singularities that conditions make at corners.
    revision = 4

    def __init__(self, problem: Problem, cuts: tuple[Expr, ...] = ()) -> None:
        self.subdomain_cuts = cuts
        self.problem = problem
        rng = np.random.default_rng(0)
        domain = problem.domain
        self.determined = is_determined(problem)
        self.interior = sample_interior(domain, defaults.PROBE_POINTS, rng)
        self.boundary: dict[str, PointSet] = {}
        if domain.has_boundary:
            pool = sample_boundary(domain, defaults.BOUNDARY_POOL_POINTS, rng)
            for name, points in split_by_condition(problem, pool).items():
                self.boundary[name] = select_points(points, rng.permutation(count_points(points)))
        levels = static_level_sets(list(map(residual, problem.equations)), domain.coordinates)
        levels = list(dict.fromkeys([*levels, *sheet_levels(problem), *cuts]))
        if len(levels) > _MAX_INTERFACES:
            raise InputError(
                f"The equations jump at {len(levels)} places, past the limit of {_MAX_INTERFACES}."
            )
        pools = {level: _sample_interface(problem, level, rng) for level in levels}
        self.interfaces = {level: points for level, points in pools.items() if count_points(points)}

    @cached_property
    def thin_layers(self) -> list[tuple[str, Interval]]:
        """The axis and the extent of each thin layer between two interfaces across an axis."""
        layers = []
        for axis, span in self.problem.domain.intervals.items():
            levels = [level for level in self.interfaces if names_in(level) == {axis}]
            fractions = np.unique([f for level in levels for f in zeros_along(level, axis, span)])
            layers += [
                (axis, Interval(span.low + span.length * low, span.low + span.length * high))
                for low, high in pairwise(fractions.tolist())
                if 1e-11 < high - low < defaults.THIN_FILM_WIDTH
            ]
        return layers

    @cached_property
    def scales(self) -> CharacteristicScales:
        """The fields' sizes and wavenumbers. Measuring them refuses an unstable problem."""
        problem, blocks = self.problem, self._data_blocks()
        terms = [
            *(block.terms[0] for block in blocks.values()),
            *problem.outputs.values(),
            *interface_terms(problem),
        ]
        rule = reduction_rule(problem, defaults.REDUCTION_NODES)
        context = ResidualContext.of(problem, UnknownsLayout.from_problem(problem, {}), terms, rule)
        scales = estimate_scales(subtracting(context, ()), blocks, self.interior, self.revision)
        context = subtracting(context, singular_parts(problem).by_field)
        scales = replace(scales, context=context)
        if all(unknown.guess for unknown in problem.unknowns.values()):
            return scales
        latents = UnknownsLayout.from_problem(problem, _unknown_scales(scales, blocks.values()))
        return replace(scales, context=replace(context, latents=latents))

    def _data_blocks(self) -> dict[str, ResidualRows]:
        """Return a block for each equation, condition and series, by its name in messages."""
        problem, blocks = self.problem, {}
        for equation in problem.equations:
            term = spread_out(residual(equation), problem, self.interior)
            blocks[equation.source.location] = ResidualRows((term,), [self.interior])
        for name, pool in self.boundary.items():
            points = select_points(pool, slice(defaults.BOUNDARY_PROBE_POINTS))
            for equation in problem.boundary[name]:
                # A vector condition's components share a text, and differ in their locations.
                label = f"{equation.source.location}: '{equation.source.text}'"
                term = spread_out(residual(equation), problem, self.interior)
                blocks[label] = ResidualRows((term,), [points])
        for (field, order), term in initial_residuals(problem).items():
            blocks[f"initial.{field}{'_t' * order}"] = ResidualRows((term,), [self.initial_points])
        for series in problem.observations:
            blocks[f"The column '{series.name}'"] = self.observation_rows(series)
        return blocks

    @property
    def context(self) -> ResidualContext:
        """The layout of the jets and of the unknowns."""
        return self.scales.context

    def with_jets_for(self, terms: Iterable[Expr]) -> "CollocationProblem":
        """Return a copy whose jets also hold the derivatives that these terms need."""
        result, context = copy.copy(self), self.context
        more = ResidualContext.of(self.problem, context.latents, terms, context.quadrature).orders
        orders = MultiIndexSet.closure(context.orders.indices + more.indices)
        result.scales = replace(self.scales, context=replace(context, orders=orders))
        return result

    @cached_property
    def initial_points(self) -> PointSet:
        """The interior points, moved to the initial time."""
        times = np.full(count_points(self.interior), self.problem.domain.time.low)
        return self.interior | {"t": times}

    def observation_rows(self, series: ObservationSeries) -> ResidualRows:
        """Return the unscaled misfit of each reading in a series."""
        points = complete_coordinates(self.problem, series.coordinates, series.expression)
        by_reading = select_points(points, np.arange(len(series.values)) % count_points(points))
        return ResidualRows((series.expression,), [by_reading], target=series.values)

    def residual_terms(self, later: bool) -> list[ResidualTerm]:
        """List all that must vanish in the first time window, or in a `later` one.

        The interior comes first. A later window's initial terms are the state that it carries on
        from, and `rows` gives them their targets.
        """
        problem = self.problem
        equations = tuple(map(residual, problem.equations))
        state = [
            problem.field_function(field).diff(TIME, n)
            for field in problem.fields
            for n in range(time_order(field, problem.equations))
        ]
        continuous = interface_terms(problem, flux_with_sources) if self.interfaces else ()
        if self.interfaces and self.subdomain_cuts:
            continuous = (*continuous, *map(problem.field_function, problem.fields), *equations)
        means = tuple(Mean(problem.field_function(field)) for field in nullspace_fields(problem))
        terms = [
            ResidualTerm(INTERIOR, equations),
            *(
                ResidualTerm(BOUNDARY, tuple(map(residual, problem.boundary[name])), name)
                for name in self.boundary
            ),
            ResidualTerm(INITIAL, tuple(state if later else initial_residuals(problem).values())),
            ResidualTerm(INTERFACE, continuous),
            ResidualTerm(GAUGE, means),
        ]
        return [term for term in terms if term.expressions]

    def window_domain(self, window: Interval) -> Domain:
        """Return the domain, with its time cut down to a window."""
        return replace(self.problem.domain, time=window)

    def dimensions(self, term: ResidualTerm) -> int:
        """Return the dimension, in space and time, of the set on which a term holds."""
        domain = self.problem.domain
        if term.kind == GAUGE:
            return int(not domain.steady)
        return len(domain.coordinates) - (term.kind != INTERIOR)

    def sample(
        self, term: ResidualTerm, window: Interval, count: int, rng: np.random.Generator
    ) -> PointSet:
        """Sample about `count` uniform points where a term holds, within a time window.

        There are none on an interface that the window does not meet.
        """
        domain = self.window_domain(window)
        if term.kind == INTERFACE:
            pools = [
                self._restrict_to_window(points, level, window, rng)
                for level, points in self.interfaces.items()
            ]
            each = 1 + count // len(pools)
            return concat_points(
                *(select_points(pool, rng.permutation(count_points(pool))[:each]) for pool in pools)
            )
        if term.kind == BOUNDARY:
            pool = self.boundary[term.boundary_name]
            points = select_points(pool, rng.choice(count_points(pool), count))
            if domain.steady:
                return points
            return points | {"t": rng.uniform(window.low, window.high, count)}
        points = sample_interior(domain, count, rng)
        if term.kind == INITIAL:
            return points | {"t": np.full(count_points(points), window.low)}
        return points

    def _restrict_to_window(
        self, points: PointSet, level: Expr, window: Interval, rng: np.random.Generator
    ) -> PointSet:
        """Give a fixed interface's points new times, or keep a moving one's in the window."""
        if self.problem.domain.steady:
            return points
        if "t" not in names_in(level):
            return points | {"t": rng.uniform(window.low, window.high, count_points(points))}
        margin = 1e-7 * window.length
        within = (window.low + margin < points["t"]) & (points["t"] < window.high - margin)
        return select_points(points, within)

    def rows(
        self, term: ResidualTerm, points: PointSet, previous: PreviousJets | None
    ) -> ResidualRows:
        """Return a term's unscaled rows. The `previous` window sets an initial term's targets."""
        if term.kind == INTERFACE:
            return ResidualRows(term.expressions, offset_both_sides(self.problem.domain, points))
        rows = ResidualRows(term.expressions, [points])
        if term.kind == INITIAL and previous is not None:
            latent = np.zeros(self.context.latents.size)
            carried = CollocationSystem(self.context, [rows]).values(previous(points), latent)
            return replace(rows, target=carried.reshape(rows.shape))
        return rows


@lru_cache(maxsize=4)
def collocation_problem(problem: Problem) -> CollocationProblem:
    """Return the cached formulation that every method's check shares. Do not change it."""
    return CollocationProblem(problem)


def _sample_interface(problem: Problem, level: Expr, rng: np.random.Generator) -> PointSet:
    """Sample a level set's zeros, and again around each patch too small for that to hit."""
    domain = problem.domain
    parts = [sample_level_set(domain, level, defaults.INTERFACE_POOL_POINTS, rng)]
    for patch in narrow_features(Step(level), problem):
        spans = dict(domain.spans)
        for name, width in patch.widths.items():
            centre, radius = patch.centre[name], defaults.PATCH_RADIUS * width
            spans[name] = Interval(
                max(spans[name].low, centre - radius), min(spans[name].high, centre + radius)
            )
        intervals = {axis: spans[axis] for axis in domain.axes}
        near = replace(domain, intervals=intervals, time=spans.get("t", domain.time))
        parts.append(sample_level_set(near, level, defaults.PATCH_POOL_POINTS, rng))
    return concat_points(*parts)


def _unknown_scales(
    scales: CharacteristicScales, blocks: Iterable[ResidualRows]
) -> dict[str, float]:
    """Return, for each unknown, the change that upsets some residual as much as the fields can."""
    latents, changes = scales.context.latents, dict[str, float]()
    for block in blocks:
        system, zero = CollocationSystem(scales.context, [block]), np.zeros(latents.size)
        jets = scales.constant_jets(count_points(system.points)) + scales.typical_jets()
        response = scales.row_scales(system, zero, scales.typical_jets()[None]).mean()
        d_unknowns = system.linearise(jets, zero).d_unknowns
        for name, unknown in latents.by_name.items():
            if response and (
                effect := np.abs(d_unknowns[:, unknown.indices] @ unknown.level).mean()
            ):
                changes[name] = min(changes.get(name, np.inf), response / effect)
    return changes
