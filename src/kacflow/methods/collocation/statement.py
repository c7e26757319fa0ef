"""What one solution must satisfy: each kind of residual, and how to draw points for it."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import pairwise

import numpy as np
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation.narrow import narrow_features
from kacflow.methods.collocation.posed import is_determined
from kacflow.methods.collocation.rows import Collocation, Language, Rows, Rule
from kacflow.methods.collocation.sizes import Sizes, measure_sizes
from kacflow.model.latent import Latents
from kacflow.networks.jets import Orders
from kacflow.problem.domain import Domain, Interval
from kacflow.problem.initial import time_order
from kacflow.problem.observations import Series
from kacflow.problem.problem import Problem
from kacflow.problem.strong import continuous_terms, floating_fields, residual, start_residuals
from kacflow.problem.symbolic import TIME, Mean, Step, names_in
from kacflow.problem.traits import fixed_levels
from kacflow.space.choice import space_of
from kacflow.space.integration import integration_space
from kacflow.space.places import (
    Places,
    by_condition,
    chosen,
    count_of,
    either_side,
    in_domain,
    joined,
    on_level,
    on_walls,
)
from kacflow.space.rules import on_walls_if_needed, rule_for
from kacflow.space.zeros import zeros_along

INSIDE, START, INTERFACE, GAUGE = "inside", "start", "interface", "gauge"
WALL = "wall"
_POOL = 20_000
_MOST_INTERFACES = 24
_FILM = 0.005  # of a span


@dataclass(frozen=True)
class Demand:
    """Terms that vanish on one kind of place. `piece` is the key of a wall."""

    kind: str
    terms: tuple[Expr, ...]
    piece: str = ""
    weights: tuple[float, ...] = (1.0,)  # of the terms' squares


Before = Callable[[Places], np.ndarray]  # to the jets at the end of the window before


def rule_of(problem: Problem, nodes: int) -> Rule:
    """Quadrature on a mesh of about so many nodes."""
    axes = len(problem.domain.axes)

    @cache
    def rule(reduction: Expr) -> tuple[Places, np.ndarray]:
        space = integration_space(reduction, space_of(problem), problem)
        wanted = (
            (nodes,) if space.dimensions < axes else (round(nodes ** (1 / max(axes, 1.5))),) * axes
        )
        return rule_for(reduction, problem, space.elements(space.fit(wanted)))

    return rule


def anywhere(problem: Problem, places: Places, expression: Expr) -> Places:
    """With normals if it needs them, and any value for the coordinates that it ignores."""
    domain, count = problem.domain, count_of(places) if places else 1
    filler = in_domain(domain, 1, np.random.default_rng(0))
    return on_walls_if_needed(
        expression, domain, {n: v.repeat(count) for n, v in filler.items()} | places
    )


class Statement:
    """Subdomains with networks of their own meet where one of the `cuts` is zero."""

    # Of the rules that choose the scales and the features. A checkpoint's weights fit only those
    # that it was trained under, so a run that is resumed sets this before anything is measured.
    revision = 2

    def __init__(self, problem: Problem, cuts: tuple[Expr, ...] = ()) -> None:
        self.cuts = cuts
        self.problem = problem
        rng = np.random.default_rng(0)
        domain = problem.domain
        self.determined = is_determined(problem)
        self.inside = in_domain(domain, 4000, rng)
        self.walls = by_condition(problem, on_walls(domain, _POOL, rng)) if domain.has_walls else {}
        self.walls = {
            name: chosen(p, rng.permutation(count_of(p))) for name, p in self.walls.items()
        }
        levels = fixed_levels(list(map(residual, problem.equations)), domain.coordinates)
        levels = list(dict.fromkeys([*levels, *cuts]))
        if len(levels) > _MOST_INTERFACES:
            raise InputError(
                f"The equations jump at {len(levels)} places, past the limit of {_MOST_INTERFACES}."
            )
        crossing = {level: _on_interface(problem, level, rng) for level in levels}
        self.interfaces = {level: places for level, places in crossing.items() if count_of(places)}

    @cached_property
    def films(self) -> list[tuple[str, Interval]]:
        """The thin layers between two interfaces across an axis of space."""
        found = []
        for axis, span in self.problem.domain.space.items():
            levels = [level for level in self.interfaces if names_in(level) == {axis}]
            shares = np.unique([s for level in levels for s in zeros_along(level, axis, span)])
            found += [
                (axis, Interval(span.low + span.length * low, span.low + span.length * high))
                for low, high in pairwise(shares.tolist())
                if 1e-11 < high - low < _FILM
            ]
        return found

    @cached_property
    def sizes(self) -> Sizes:
        problem, sets = self.problem, {}
        for equation in problem.equations:
            sets[equation.source.place] = Rows((residual(equation),), [self.inside])
        for name, places in self.walls.items():
            for equation in problem.boundary[name]:
                sets[f"boundary.{name}: '{equation.source.text}'"] = Rows(
                    (residual(equation),), [chosen(places, slice(1000))]
                )
        for (field, count), term in start_residuals(problem).items():
            sets[f"initial.{field}{'_t' * count}"] = Rows((term,), [self.at_start])
        sets |= {f"The column '{s.name}'": self.observed(s) for s in problem.observations}
        terms = [
            *(rows.terms[0] for rows in sets.values()),
            *problem.outputs.values(),
            *continuous_terms(problem),
        ]
        language = Language.of(problem, Latents.of(problem, {}), terms, rule_of(problem, 150))
        sizes = measure_sizes(language, sets, self.inside, self.revision)
        if all(unknown.guess for unknown in problem.unknowns.values()):
            return sizes
        latents = Latents.of(problem, _unknown_scales(sizes, list(sets.values())))
        return replace(sizes, language=replace(language, latents=latents))

    @property
    def language(self) -> Language:
        return self.sizes.language

    def carrying(self, terms: Iterable[Expr]) -> "Statement":
        """With jets of the orders that these terms need too."""
        result, language = copy.copy(self), self.language
        more = Language.of(self.problem, language.latents, terms, language.rule).orders
        orders = Orders.including(language.orders.indices + more.indices)
        result.sizes = replace(self.sizes, language=replace(language, orders=orders))
        return result

    @cached_property
    def at_start(self) -> Places:
        return self.inside | {"t": np.full(count_of(self.inside), self.problem.domain.time.low)}

    def observed(self, series: Series) -> Rows:
        places = anywhere(self.problem, series.places, series.expression)
        return Rows(
            (series.expression,),
            [chosen(places, np.arange(len(series.values)) % count_of(places))],
            target=series.values,
        )

    def demands(self, later: bool) -> list[Demand]:
        """In the first window of time, or in a `later` one."""
        problem, fields = self.problem, self.problem.fields
        carried = [
            problem.unknown(f).diff(TIME, n)
            for f in fields
            for n in range(time_order(f, problem.equations))
        ]
        shared = (
            (*map(problem.unknown, fields), *map(residual, problem.equations)) if self.cuts else ()
        )
        demands = [
            Demand(INSIDE, tuple(map(residual, problem.equations))),
            *(
                Demand(WALL, tuple(map(residual, problem.boundary[name])), name)
                for name in self.walls
            ),
            Demand(START, tuple(carried if later else start_residuals(problem).values())),
            Demand(INTERFACE, (*continuous_terms(problem), *shared) if self.interfaces else ()),
            Demand(
                GAUGE, tuple(Mean(problem.unknown(field)) for field in floating_fields(problem))
            ),
        ]
        return [demand for demand in demands if demand.terms]

    def during(self, window: Interval) -> Domain:
        return replace(self.problem.domain, time=window)

    def dimensions(self, demand: Demand) -> int:
        """Of the places where it holds."""
        domain = self.problem.domain
        return {INSIDE: len(domain.coordinates), GAUGE: int(not domain.steady)}.get(
            demand.kind, len(domain.coordinates) - 1
        )

    def draw(
        self, demand: Demand, window: Interval, count: int, rng: np.random.Generator
    ) -> Places:
        """Evenly. There may be none on an interface that the window does not meet."""
        domain = self.during(window)
        if demand.kind == INTERFACE:
            pools = [self._in_window(p, level, window, rng) for level, p in self.interfaces.items()]
            return joined(
                *(chosen(p, rng.permutation(count_of(p))[: 1 + count // len(pools)]) for p in pools)
            )
        if demand.kind == WALL:
            pool = self.walls[demand.piece]
            places = chosen(pool, rng.choice(count_of(pool), count))
            return places | (
                {} if domain.steady else {"t": rng.uniform(window.low, window.high, count)}
            )
        places = in_domain(domain, count, rng)
        return places | (
            {"t": np.full(count_of(places), window.low)} if demand.kind == START else {}
        )

    def _in_window(
        self, places: Places, level: Expr, window: Interval, rng: np.random.Generator
    ) -> Places:
        if self.problem.domain.steady:
            return places
        if "t" not in names_in(level):
            return places | {"t": rng.uniform(window.low, window.high, count_of(places))}
        margin = 1e-7 * window.length
        return chosen(
            places, (window.low + margin < places["t"]) & (places["t"] < window.high - margin)
        )

    def rows(self, demand: Demand, places: Places, before: Before | None) -> Rows:
        if demand.kind == INTERFACE:
            return Rows(demand.terms, either_side(self.problem.domain, places))
        rows = Rows(demand.terms, [places])
        if demand.kind == START and before is not None:
            carried = Collocation(self.language, [rows]).values(
                before(places), np.zeros(self.language.latents.count)
            )
            return replace(rows, target=carried.reshape(rows.shape))
        return rows


@lru_cache(maxsize=4)
def statement_of(problem: Problem) -> Statement:
    """One that every method's check shares. It must not be changed."""
    return Statement(problem)


def _on_interface(problem: Problem, level: Expr, rng: np.random.Generator) -> Places:
    """With points around each patch or layer that is too small for even draws to hit."""
    domain = problem.domain
    parts = [on_level(domain, level, 2000, rng)]
    for patch in narrow_features(Step(level), problem):
        spans = domain.spans | {
            name: Interval(
                max(domain.spans[name].low, patch.centre[name] - 3 * width),
                min(domain.spans[name].high, patch.centre[name] + 3 * width),
            )
            for name, width in patch.widths.items()
        }
        space = {axis: spans[axis] for axis in domain.axes}
        near = replace(domain, space=space, time=spans.get("t", domain.time))
        parts.append(on_level(near, level, 500, rng))
    return joined(*parts)


def _unknown_scales(sizes: Sizes, sets: list[Rows]) -> dict[str, float]:
    """For each unknown, the change that upsets some residual as much as the fields can."""
    latents, scales = sizes.language.latents, dict[str, float]()
    for rows in sets:
        collocation = Collocation(sizes.language, [rows])
        zero = np.zeros(latents.count)
        jets = sizes.level_jets(count_of(collocation.places)) + sizes.typical_jets()
        size = sizes.of_rows(collocation, zero, sizes.typical_jets()[None]).mean()
        slopes = collocation.linearised(jets, zero).by_latent
        for name, latent in latents.each.items():
            if size and (effect := np.abs(slopes[:, latent.part].sum(axis=1)).mean()):
                scales[name] = min(scales.get(name, np.inf), size / effect)
    return scales
