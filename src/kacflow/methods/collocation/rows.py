"""Rows of a least-squares problem: expressions of the fields' jets at points, and their slopes.

Nothing here knows what gives the jets, so a network and its independent check share it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import sympy
from sympy import Derivative, Expr

from kacflow.methods.collocation.poles import poles_in, with_limits
from kacflow.model.latent import Latents
from kacflow.networks.jets import Index, Orders
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import (
    At,
    Called,
    Maximum,
    Reduction,
    quantities,
    reductions_in,
    underlying,
    written_out,
)
from kacflow.space.evaluate import Evaluator, key_of
from kacflow.space.places import Places, count_of, joined

Rule = Callable[[Expr], tuple[Places, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Rows:
    """A row for each term and place: scale·(term - target). With two sides, it is the jump."""

    terms: tuple[Expr, ...]
    sides: list[Places]
    scale: Any = 1.0  # this and the target broadcast against (terms, places)
    target: Any = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.terms), count_of(self.sides[0])


@dataclass(frozen=True, eq=False)
class Linearised:
    """Rows, and their slopes by the jets: (orders, fields) for each pair of row and point."""

    values: np.ndarray
    rows: np.ndarray
    points: np.ndarray
    slopes: np.ndarray
    by_latent: np.ndarray

    def summed(self, by_pair: np.ndarray) -> np.ndarray:
        return np.bincount(self.rows, by_pair, len(self.values))


@dataclass(frozen=True, eq=False)
class _Site:
    """Points (rows, points), over which an expression is summed."""

    places: Places
    weights: np.ndarray | None  # None for the largest
    points: np.ndarray  # their numbers among all
    bases: dict[Expr, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Language:
    """What every set of rows of one problem shares."""

    problem: Problem
    latents: Latents
    orders: Orders
    rule: Rule

    @classmethod
    def of(
        cls, problem: Problem, latents: Latents, terms: Iterable[Expr], rule: Rule
    ) -> "Language":
        coordinates = problem.domain.coordinates
        limited = (with_limits(written_out(term), problem.domain) for term in terms)
        found = set().union(*(term.atoms(Derivative) for term in limited))
        wanted = [_index(d, coordinates) for d in found if d.expr.name in problem.fields]
        return cls(
            problem,
            latents,
            Orders.including([*wanted, *map(tuple, np.eye(len(coordinates), dtype=int).tolist())]),
            rule,
        )


@lru_cache(maxsize=512)
def _pointwise(term: Expr, latents: Latents) -> Expr:
    return written_out(term, latents.replacements())


def _index(quantity: Expr, coordinates: Iterable[str]) -> Index:
    taken = [axis.name for axis in quantity.variables] if isinstance(quantity, Derivative) else []
    return tuple(map(taken.count, coordinates))


@lru_cache(maxsize=512)
def _slopes(expression: Expr, latents: Latents) -> dict[Expr, Expr]:
    """By each quantity and each unknown number."""
    stand_ins = {
        part: sympy.Dummy(real=True)
        for part in sorted(quantities(expression), key=sympy.default_sort_key)
    }
    plain = expression.xreplace(stand_ins)
    back = {new: old for old, new in stand_ins.items()}
    numbers = {s: s for s in sorted(plain.free_symbols, key=str) if s.name in latents.each}
    return {part: plain.diff(by).xreplace(back) for part, by in (stand_ins | numbers).items()}


class Collocation:
    """Several sets of rows, and all the points at which they need jets."""

    def __init__(self, language: Language, sets: Iterable[Rows]) -> None:
        self.language, coordinates = language, language.problem.domain.coordinates
        self.sets = [
            replace(rows, terms=tuple(self._written(term, rows.sides[0]) for term in rows.terms))
            for rows in sets
        ]
        self._listed: list[Places] = [{name: np.zeros(0) for name in coordinates}]
        self._sites = list(map(self._lay, self.sets))
        self.places = joined(*self._listed)

    def _written(self, term: Expr, places: Places) -> Expr:
        """With its limits at any poles, if it could be evaluated right on one."""
        domain, term = self.language.problem.domain, _pointwise(term, self.language.latents)
        poles = poles_in(term, domain)
        if poles and (term.has(At, Maximum) or any(np.any(places[n] == x) for n, x in poles)):
            return with_limits(term, domain)
        return term

    def _lay(self, rows: Rows) -> dict[Expr | None, _Site]:
        """A site for each reduction, the innermost first, and under None the rows' own."""
        own = {
            name: np.stack([side[name] for side in rows.sides], axis=1) for name in rows.sides[0]
        }
        sites: dict[Expr | None, _Site] = {}
        for reduction in reductions_in(sympy.Tuple(*rows.terms)):
            places, weights = self.language.rule(reduction)
            sites[reduction] = self._site(
                places | {n: own[n][:, :1] for n in own if n == "t"},
                None if isinstance(reduction, Maximum) else weights,
                rows.shape[1],
            )
        return sites | {
            None: self._site(own, np.array([1.0, -1.0])[: len(rows.sides)], rows.shape[1])
        }

    def _site(self, places: Places, weights: np.ndarray | None, count: int) -> _Site:
        shape = np.broadcast_shapes((count, 1), *map(np.shape, places.values()))
        first = sum(map(count_of, self._listed))
        places = {name: np.broadcast_to(values, shape) for name, values in places.items()}
        self._listed.append({name: places[name].ravel() for name in self._listed[0]})
        return _Site(places, weights, first + np.arange(np.prod(shape)).reshape(shape))

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """(terms, places) for each set."""
        ends = np.cumsum([np.prod(rows.shape) for rows in self.sets])[:-1]
        return [
            part.reshape(rows.shape)
            for part, rows in zip(np.split(values, ends), self.sets, strict=True)
        ]

    def values(self, jets: np.ndarray, latent: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [np.zeros(0), *(p.values().ravel() for p in self._passes(jets, latent))]
        )

    def linearised(self, jets: np.ndarray, latent: np.ndarray) -> Linearised:
        values, by_latent, pairs, first = [], [], [], 0
        for evaluated in self._passes(jets, latent):
            values.append(evaluated.values().ravel())
            scales = np.broadcast_to(evaluated.rows.scale, evaluated.rows.shape)
            for term, scale in zip(evaluated.rows.terms, scales, strict=True):
                by_latent.append(np.zeros((len(scale), len(latent))))
                for points, slopes in evaluated.pull_back(term, scale, by_latent[-1]):
                    rows = np.repeat(first + np.arange(len(scale)), points.shape[1])
                    pairs.append((rows, points.ravel(), slopes.reshape(-1, *jets.shape[1:])))
                first += len(scale)
        rows, points, slopes = map(np.concatenate, zip(*pairs, strict=True))
        return Linearised(
            np.concatenate(values), rows, points, _finite(slopes), _finite(np.vstack(by_latent))
        )

    def _passes(self, jets: np.ndarray, latent: np.ndarray) -> Iterator["_Pass"]:
        for rows, sites in zip(self.sets, self._sites, strict=True):
            yield _Pass(self.language, rows, sites, jets, latent)


def _finite(slopes: np.ndarray) -> np.ndarray:
    """The slope of a root is infinite at zero, and a step can do without it."""
    return np.nan_to_num(slopes, copy=False, posinf=0, neginf=0)


class _Pass:
    """One set of rows, evaluated forward through its sites."""

    def __init__(
        self,
        language: Language,
        rows: Rows,
        sites: dict[Expr | None, _Site],
        jets: np.ndarray,
        latent: np.ndarray,
    ) -> None:
        self.language, self.rows, self.sites, self.jet_shape = language, rows, sites, jets.shape[1:]
        self.evaluators = dict[Expr | None, Evaluator]()
        self.weights = dict[Expr | None, Any]()
        known: dict[Any, Any] = {
            n: latent[u.first] for n, u in language.latents.each.items() if not u.of
        }
        for reduction, site in sites.items():
            values = known | site.places
            expressions = rows.terms if reduction is None else reduction.args[:1]
            for quantity in set().union(*(_slopes(e, language.latents) for e in expressions)):
                if slot := self._slot(quantity):
                    values[key_of(quantity)] = jets[(site.points, *slot)]
                elif not isinstance(quantity, Reduction | sympy.Symbol):
                    values[key_of(quantity)] = (
                        self._basis(quantity, site) @ latent[self._latent(quantity).part]
                    )
            self.evaluators[reduction], self.weights[reduction] = Evaluator(values), site.weights
            if reduction is not None:
                inner = np.broadcast_to(
                    self.evaluators[reduction](reduction.args[0]), site.points.shape
                )
                if site.weights is None:
                    self.weights[reduction] = (
                        np.arange(inner.shape[1]) == inner.argmax(axis=1)[:, None]
                    )
                known[reduction] = np.sum(inner * self.weights[reduction], axis=1, keepdims=True)

    def _slot(self, quantity: Expr) -> tuple[int, int] | None:
        problem = self.language.problem
        name = getattr(underlying(quantity), "name", None)
        if name not in problem.fields:
            return None
        return self.language.orders.indices.index(
            _index(quantity, problem.domain.coordinates)
        ), problem.fields.index(name)

    def _latent(self, quantity: Expr) -> Any:
        called = quantity.args[0] if isinstance(quantity, Called) else quantity
        return self.language.latents.each[underlying(called).name]

    def _basis(self, quantity: Expr, site: _Site) -> np.ndarray:
        if quantity not in site.bases:
            latent, evaluate = self._latent(quantity), Evaluator(site.places)
            called, *arguments = (
                quantity.args
                if isinstance(quantity, Called)
                else (quantity, *underlying(quantity).args)
            )
            at = [np.broadcast_to(evaluate(a), site.points.shape).ravel() for a in arguments]
            site.bases[quantity] = latent.basis(at, _index(called, latent.of)).reshape(
                *site.points.shape, -1
            )
        return site.bases[quantity]

    def values(self) -> np.ndarray:
        own, shape = self.evaluators[None], self.sites[None].points.shape
        with np.errstate(all="ignore"):
            sums = [
                np.sum(np.broadcast_to(own(term), shape) * self.weights[None], axis=1)
                for term in self.rows.terms
            ]
            return np.asarray(self.rows.scale * (np.array(sums) - self.rows.target))

    def pull_back(
        self, term: Expr, scale: np.ndarray, by_latent: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each site's points and slopes. Those by the unknowns are added to `by_latent`."""
        pulls: dict[Expr | None, Any] = defaultdict(float, {None: scale})
        for reduction, site in reversed(self.sites.items()):
            if reduction not in pulls:
                continue
            slopes = np.zeros((*site.points.shape, *self.jet_shape))
            expression = term if reduction is None else reduction.args[0]
            for quantity, slope in _slopes(expression, self.language.latents).items():
                with np.errstate(all="ignore"):
                    pull = (
                        pulls[reduction][:, None]
                        * self.weights[reduction]
                        * self.evaluators[reduction](slope)
                    )
                if slot := self._slot(quantity):
                    slopes[(..., *slot)] = pull
                elif isinstance(quantity, Reduction):
                    pulls[quantity] = pulls[quantity] + pull.sum(axis=1)
                elif quantity.is_Symbol:
                    by_latent[:, self._latent(quantity).first] += pull.sum(axis=1)
                else:
                    by_latent[:, self._latent(quantity).part] += np.einsum(
                        "rq,rqc->rc", pull, self._basis(quantity, site)
                    )
            yield site.points, slopes
