"""What one solution must satisfy: each kind of residual, and how to draw points for it."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import pairwise

import numpy as np
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation.narrow_features import narrow_features
from kacflow.methods.collocation.residuals import (
    CollocationSystem,
    ReductionRule,
    ResidualContext,
    ResidualRows,
)
from kacflow.methods.collocation.scales import CharacteristicScales, estimate_scales
from kacflow.methods.collocation.well_posed import is_determined
from kacflow.models.unknowns import UnknownsLayout
from kacflow.networks.jets import MultiIndexSet
from kacflow.outputs.quadrature import meshfree_quadrature, with_normals_if_needed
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
from kacflow.spaces.choice import discretise
from kacflow.spaces.integration import integration_discretisation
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

INTERIOR, INITIAL, INTERFACE, GAUGE = "inside", "start", "interface", "gauge"
BOUNDARY = "wall"
_BOUNDARY_POOL_SIZE = 20_000
_MAX_INTERFACES = 24
_THIN_LAYER_WIDTH = 0.005  # of a span


@dataclass(frozen=True)
class ResidualTerm:
    """Terms that vanish on one kind of place. `piece` is the key of a wall."""

    kind: str
    expressions: tuple[Expr, ...]
    boundary_name: str = ""
    weights: tuple[float, ...] = (1.0,)  # of the terms' squares


PreviousJets = Callable[[PointSet], np.ndarray]  # to the jets at the end of the window before


def reduction_rule(problem: Problem, nodes: int) -> ReductionRule:
    """Quadrature on a mesh of about so many nodes."""
    axes = len(problem.domain.axes)

    @cache
    def rule(reduction: Expr) -> tuple[PointSet, np.ndarray]:
        discretisation = integration_discretisation(reduction, discretise(problem), problem)
        wanted = (
            (nodes,)
            if discretisation.ndim < axes
            else (round(nodes ** (1 / max(axes, 1.5))),) * axes
        )
        return meshfree_quadrature(
            reduction, problem, discretisation.elements(discretisation.fit_shape(wanted))
        )

    return rule


def complete_coordinates(problem: Problem, places: PointSet, expression: Expr) -> PointSet:
    """With normals if it needs them, and any value for the coordinates that it ignores."""
    domain, count = problem.domain, count_points(places) if places else 1
    filler = sample_interior(domain, 1, np.random.default_rng(0))
    return with_normals_if_needed(
        expression, domain, {n: v.repeat(count) for n, v in filler.items()} | places
    )


class CollocationProblem:
    """Subdomains with networks of their own meet where one of the `cuts` is zero."""

    # Of the rules that choose the scales and the features. A checkpoint's weights fit only those
    # that it was trained under, so a run that is resumed sets this before anything is measured.
    revision = 2

    def __init__(self, problem: Problem, cuts: tuple[Expr, ...] = ()) -> None:
        self.subdomain_cuts = cuts
        self.problem = problem
        rng = np.random.default_rng(0)
        domain = problem.domain
        self.determined = is_determined(problem)
        self.interior = sample_interior(domain, 4000, rng)
        self.boundary = (
            split_by_condition(problem, sample_boundary(domain, _BOUNDARY_POOL_SIZE, rng))
            if domain.has_boundary
            else {}
        )
        self.boundary = {
            name: select_points(p, rng.permutation(count_points(p)))
            for name, p in self.boundary.items()
        }
        levels = static_level_sets(list(map(residual, problem.equations)), domain.coordinates)
        levels = list(dict.fromkeys([*levels, *cuts]))
        if len(levels) > _MAX_INTERFACES:
            raise InputError(
                f"The equations jump at {len(levels)} places, past the limit of {_MAX_INTERFACES}."
            )
        crossing = {level: _sample_interface(problem, level, rng) for level in levels}
        self.interfaces = {
            level: places for level, places in crossing.items() if count_points(places)
        }

    @cached_property
    def thin_layers(self) -> list[tuple[str, Interval]]:
        """The thin layers between two interfaces across an axis of space."""
        found = []
        for axis, span in self.problem.domain.intervals.items():
            levels = [level for level in self.interfaces if names_in(level) == {axis}]
            shares = np.unique([s for level in levels for s in zeros_along(level, axis, span)])
            found += [
                (axis, Interval(span.low + span.length * low, span.low + span.length * high))
                for low, high in pairwise(shares.tolist())
                if 1e-11 < high - low < _THIN_LAYER_WIDTH
            ]
        return found

    @cached_property
    def scales(self) -> CharacteristicScales:
        problem, sets = self.problem, {}
        for equation in problem.equations:
            sets[equation.source.location] = ResidualRows((residual(equation),), [self.interior])
        for name, places in self.boundary.items():
            for equation in problem.boundary[name]:
                sets[f"boundary.{name}: '{equation.source.text}'"] = ResidualRows(
                    (residual(equation),), [select_points(places, slice(1000))]
                )
        for (field, count), term in initial_residuals(problem).items():
            sets[f"initial.{field}{'_t' * count}"] = ResidualRows((term,), [self.initial_points])
        sets |= {f"The column '{s.name}'": self.observation_rows(s) for s in problem.observations}
        terms = [
            *(rows.terms[0] for rows in sets.values()),
            *problem.outputs.values(),
            *interface_terms(problem),
        ]
        language = ResidualContext.of(
            problem, UnknownsLayout.from_problem(problem, {}), terms, reduction_rule(problem, 150)
        )
        sizes = estimate_scales(language, sets, self.interior, self.revision)
        if all(unknown.guess for unknown in problem.unknowns.values()):
            return sizes
        latents = UnknownsLayout.from_problem(problem, _unknown_scales(sizes, list(sets.values())))
        return replace(sizes, context=replace(language, latents=latents))

    @property
    def context(self) -> ResidualContext:
        return self.scales.context

    def with_jets_for(self, terms: Iterable[Expr]) -> "CollocationProblem":
        """With jets of the orders that these terms need too."""
        result, language = copy.copy(self), self.context
        more = ResidualContext.of(self.problem, language.latents, terms, language.quadrature).orders
        orders = MultiIndexSet.closure(language.orders.indices + more.indices)
        result.scales = replace(self.scales, context=replace(language, orders=orders))
        return result

    @cached_property
    def initial_points(self) -> PointSet:
        return self.interior | {
            "t": np.full(count_points(self.interior), self.problem.domain.time.low)
        }

    def observation_rows(self, series: ObservationSeries) -> ResidualRows:
        places = complete_coordinates(self.problem, series.coordinates, series.expression)
        return ResidualRows(
            (series.expression,),
            [select_points(places, np.arange(len(series.values)) % count_points(places))],
            target=series.values,
        )

    def residual_terms(self, later: bool) -> list[ResidualTerm]:
        """In the first window of time, or in a `later` one."""
        problem, fields = self.problem, self.problem.fields
        carried = [
            problem.field_function(f).diff(TIME, n)
            for f in fields
            for n in range(time_order(f, problem.equations))
        ]
        shared = (
            (*map(problem.field_function, fields), *map(residual, problem.equations))
            if self.subdomain_cuts
            else ()
        )
        demands = [
            ResidualTerm(INTERIOR, tuple(map(residual, problem.equations))),
            *(
                ResidualTerm(BOUNDARY, tuple(map(residual, problem.boundary[name])), name)
                for name in self.boundary
            ),
            ResidualTerm(INITIAL, tuple(carried if later else initial_residuals(problem).values())),
            ResidualTerm(
                INTERFACE, (*interface_terms(problem), *shared) if self.interfaces else ()
            ),
            ResidualTerm(
                GAUGE,
                tuple(Mean(problem.field_function(field)) for field in nullspace_fields(problem)),
            ),
        ]
        return [demand for demand in demands if demand.expressions]

    def window_domain(self, window: Interval) -> Domain:
        return replace(self.problem.domain, time=window)

    def dimensions(self, demand: ResidualTerm) -> int:
        """Of the places where it holds."""
        domain = self.problem.domain
        return {INTERIOR: len(domain.coordinates), GAUGE: int(not domain.steady)}.get(
            demand.kind, len(domain.coordinates) - 1
        )

    def sample(
        self, demand: ResidualTerm, window: Interval, count: int, rng: np.random.Generator
    ) -> PointSet:
        """Evenly. There may be none on an interface that the window does not meet."""
        domain = self.window_domain(window)
        if demand.kind == INTERFACE:
            pools = [
                self._restrict_to_window(p, level, window, rng)
                for level, p in self.interfaces.items()
            ]
            return concat_points(
                *(
                    select_points(p, rng.permutation(count_points(p))[: 1 + count // len(pools)])
                    for p in pools
                )
            )
        if demand.kind == BOUNDARY:
            pool = self.boundary[demand.boundary_name]
            places = select_points(pool, rng.choice(count_points(pool), count))
            return places | (
                {} if domain.steady else {"t": rng.uniform(window.low, window.high, count)}
            )
        places = sample_interior(domain, count, rng)
        return places | (
            {"t": np.full(count_points(places), window.low)} if demand.kind == INITIAL else {}
        )

    def _restrict_to_window(
        self, places: PointSet, level: Expr, window: Interval, rng: np.random.Generator
    ) -> PointSet:
        if self.problem.domain.steady:
            return places
        if "t" not in names_in(level):
            return places | {"t": rng.uniform(window.low, window.high, count_points(places))}
        margin = 1e-7 * window.length
        return select_points(
            places, (window.low + margin < places["t"]) & (places["t"] < window.high - margin)
        )

    def rows(
        self, demand: ResidualTerm, places: PointSet, before: PreviousJets | None
    ) -> ResidualRows:
        if demand.kind == INTERFACE:
            return ResidualRows(demand.expressions, offset_both_sides(self.problem.domain, places))
        rows = ResidualRows(demand.expressions, [places])
        if demand.kind == INITIAL and before is not None:
            carried = CollocationSystem(self.context, [rows]).values(
                before(places), np.zeros(self.context.latents.size)
            )
            return replace(rows, target=carried.reshape(rows.shape))
        return rows


@lru_cache(maxsize=4)
def collocation_problem(problem: Problem) -> CollocationProblem:
    """One that every method's check shares. It must not be changed."""
    return CollocationProblem(problem)


def _sample_interface(problem: Problem, level: Expr, rng: np.random.Generator) -> PointSet:
    """With points around each patch or layer that is too small for even draws to hit."""
    domain = problem.domain
    parts = [sample_level_set(domain, level, 2000, rng)]
    for patch in narrow_features(Step(level), problem):
        spans = domain.spans | {
            name: Interval(
                max(domain.spans[name].low, patch.centre[name] - 3 * width),
                min(domain.spans[name].high, patch.centre[name] + 3 * width),
            )
            for name, width in patch.widths.items()
        }
        discretisation = {axis: spans[axis] for axis in domain.axes}
        near = replace(domain, intervals=discretisation, time=spans.get("t", domain.time))
        parts.append(sample_level_set(near, level, 500, rng))
    return concat_points(*parts)


def _unknown_scales(sizes: CharacteristicScales, sets: list[ResidualRows]) -> dict[str, float]:
    """For each unknown, the change that upsets some residual as much as the fields can."""
    latents, scales = sizes.context.latents, dict[str, float]()
    for rows in sets:
        collocation = CollocationSystem(sizes.context, [rows])
        zero = np.zeros(latents.size)
        jets = sizes.constant_jets(count_points(collocation.points)) + sizes.typical_jets()
        size = sizes.row_scales(collocation, zero, sizes.typical_jets()[None]).mean()
        slopes = collocation.linearise(jets, zero).d_unknowns
        for name, latent in latents.by_name.items():
            if size and (effect := np.abs(slopes[:, latent.indices].sum(axis=1)).mean()):
                scales[name] = min(scales.get(name, np.inf), size / effect)
    return scales
