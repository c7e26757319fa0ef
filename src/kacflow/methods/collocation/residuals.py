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

from kacflow.methods.collocation.removable_singularities import poles_in, with_limits
from kacflow.models.unknowns import UnknownsLayout
from kacflow.networks.jets import MultiIndex, MultiIndexSet
from kacflow.problem.language.symbolic import (
    At,
    Called,
    Maximum,
    Reduction,
    base_operand,
    expand_derivatives,
    quantities,
    reductions_in,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.evaluate import Evaluator, key_of
from kacflow.spaces.sampling import PointSet, concat_points, count_points

ReductionRule = Callable[[Expr], tuple[PointSet, np.ndarray]]


@dataclass(frozen=True, eq=False)
class ResidualRows:
    """A row for each term and place: scale·(term - target). With two sides, it is the jump."""

    terms: tuple[Expr, ...]
    sides: list[PointSet]
    scale: Any = 1.0  # this and the target broadcast against (terms, places)
    target: Any = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.terms), count_points(self.sides[0])


@dataclass(frozen=True, eq=False)
class Linearisation:
    """Rows, and their slopes by the jets: (orders, fields) for each pair of row and point."""

    values: np.ndarray
    rows: np.ndarray
    points: np.ndarray
    d_jets: np.ndarray
    d_unknowns: np.ndarray

    def sum_by_row(self, by_pair: np.ndarray) -> np.ndarray:
        return np.bincount(self.rows, by_pair, len(self.values))


@dataclass(frozen=True, eq=False)
class _Stencil:
    """Points (rows, points), over which an expression is summed."""

    coordinates: PointSet
    weights: np.ndarray | None  # None for the largest
    indices: np.ndarray  # their numbers among all
    bases: dict[Expr, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ResidualContext:
    """What every set of rows of one problem shares."""

    problem: Problem
    latents: UnknownsLayout
    orders: MultiIndexSet
    quadrature: ReductionRule

    @classmethod
    def of(
        cls, problem: Problem, latents: UnknownsLayout, terms: Iterable[Expr], rule: ReductionRule
    ) -> "ResidualContext":
        coordinates = problem.domain.coordinates
        limited = (with_limits(expand_derivatives(term), problem.domain) for term in terms)
        found = set().union(*(term.atoms(Derivative) for term in limited))
        wanted = [_multi_index(d, coordinates) for d in found if d.expr.name in problem.fields]
        return cls(
            problem,
            latents,
            MultiIndexSet.closure(
                [*wanted, *map(tuple, np.eye(len(coordinates), dtype=int).tolist())]
            ),
            rule,
        )


@lru_cache(maxsize=512)
def _pointwise(term: Expr, latents: UnknownsLayout) -> Expr:
    return expand_derivatives(term, latents.substitutions())


def _multi_index(quantity: Expr, coordinates: Iterable[str]) -> MultiIndex:
    taken = [axis.name for axis in quantity.variables] if isinstance(quantity, Derivative) else []
    return tuple(map(taken.count, coordinates))


@lru_cache(maxsize=512)
def _partials(expression: Expr, latents: UnknownsLayout) -> dict[Expr, Expr]:
    """By each quantity and each unknown number."""
    stand_ins = {
        part: sympy.Dummy(real=True)
        for part in sorted(quantities(expression), key=sympy.default_sort_key)
    }
    plain = expression.xreplace(stand_ins)
    back = {new: old for old, new in stand_ins.items()}
    numbers = {s: s for s in sorted(plain.free_symbols, key=str) if s.name in latents.by_name}
    return {part: plain.diff(by).xreplace(back) for part, by in (stand_ins | numbers).items()}


class CollocationSystem:
    """Several sets of rows, and all the points at which they need jets."""

    def __init__(self, language: ResidualContext, sets: Iterable[ResidualRows]) -> None:
        self.context, coordinates = language, language.problem.domain.coordinates
        self.blocks = [
            replace(
                rows, terms=tuple(self._expand_term(term, rows.sides[0]) for term in rows.terms)
            )
            for rows in sets
        ]
        self._point_sets: list[PointSet] = [{name: np.zeros(0) for name in coordinates}]
        self._stencils = list(map(self._build_stencils, self.blocks))
        self.points = concat_points(*self._point_sets)

    def _expand_term(self, term: Expr, places: PointSet) -> Expr:
        """With its limits at any poles, if it could be evaluated right on one."""
        domain, term = self.context.problem.domain, _pointwise(term, self.context.latents)
        poles = poles_in(term, domain)
        if poles and (term.has(At, Maximum) or any(np.any(places[n] == x) for n, x in poles)):
            return with_limits(term, domain)
        return term

    def _build_stencils(self, rows: ResidualRows) -> dict[Expr | None, _Stencil]:
        """A site for each reduction, the innermost first, and under None the rows' own."""
        own = {
            name: np.stack([side[name] for side in rows.sides], axis=1) for name in rows.sides[0]
        }
        sites: dict[Expr | None, _Stencil] = {}
        for reduction in reductions_in(sympy.Tuple(*rows.terms)):
            places, weights = self.context.quadrature(reduction)
            sites[reduction] = self._add_stencil(
                places | {n: own[n][:, :1] for n in own if n == "t"},
                None if isinstance(reduction, Maximum) else weights,
                rows.shape[1],
            )
        return sites | {
            None: self._add_stencil(own, np.array([1.0, -1.0])[: len(rows.sides)], rows.shape[1])
        }

    def _add_stencil(self, places: PointSet, weights: np.ndarray | None, count: int) -> _Stencil:
        shape = np.broadcast_shapes((count, 1), *map(np.shape, places.values()))
        first = sum(map(count_points, self._point_sets))
        places = {name: np.broadcast_to(values, shape) for name, values in places.items()}
        self._point_sets.append({name: places[name].ravel() for name in self._point_sets[0]})
        return _Stencil(places, weights, first + np.arange(np.prod(shape)).reshape(shape))

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """(terms, places) for each set."""
        ends = np.cumsum([np.prod(rows.shape) for rows in self.blocks])[:-1]
        return [
            part.reshape(rows.shape)
            for part, rows in zip(np.split(values, ends), self.blocks, strict=True)
        ]

    def values(self, jets: np.ndarray, latent: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [np.zeros(0), *(p.values().ravel() for p in self._forward_passes(jets, latent))]
        )

    def linearise(self, jets: np.ndarray, latent: np.ndarray) -> Linearisation:
        values, by_latent, pairs, first = [], [], [], 0
        for evaluated in self._forward_passes(jets, latent):
            values.append(evaluated.values().ravel())
            scales = np.broadcast_to(evaluated.rows.scale, evaluated.rows.shape)
            for term, scale in zip(evaluated.rows.terms, scales, strict=True):
                by_latent.append(np.zeros((len(scale), len(latent))))
                for points, slopes in evaluated.vjp(term, scale, by_latent[-1]):
                    rows = np.repeat(first + np.arange(len(scale)), points.shape[1])
                    pairs.append((rows, points.ravel(), slopes.reshape(-1, *jets.shape[1:])))
                first += len(scale)
        rows, points, slopes = map(np.concatenate, zip(*pairs, strict=True))
        return Linearisation(
            np.concatenate(values),
            rows,
            points,
            _zero_nonfinite(slopes),
            _zero_nonfinite(np.vstack(by_latent)),
        )

    def _forward_passes(self, jets: np.ndarray, latent: np.ndarray) -> Iterator["_ForwardPass"]:
        for rows, sites in zip(self.blocks, self._stencils, strict=True):
            yield _ForwardPass(self.context, rows, sites, jets, latent)


def _zero_nonfinite(slopes: np.ndarray) -> np.ndarray:
    """The slope of a root is infinite at zero, and a step can do without it."""
    return np.nan_to_num(slopes, copy=False, posinf=0, neginf=0)


class _ForwardPass:
    """One set of rows, evaluated forward through its sites."""

    def __init__(
        self,
        language: ResidualContext,
        rows: ResidualRows,
        sites: dict[Expr | None, _Stencil],
        jets: np.ndarray,
        latent: np.ndarray,
    ) -> None:
        self.context, self.rows, self.stencils, self.jet_shape = (
            language,
            rows,
            sites,
            jets.shape[1:],
        )
        self.evaluators = dict[Expr | None, Evaluator]()
        self.weights = dict[Expr | None, Any]()
        known: dict[Any, Any] = {
            n: latent[u.offset] for n, u in language.latents.by_name.items() if not u.coordinates
        }
        for reduction, site in sites.items():
            values = known | site.coordinates
            expressions = rows.terms if reduction is None else reduction.args[:1]
            for quantity in set().union(*(_partials(e, language.latents) for e in expressions)):
                if slot := self._jet_index(quantity):
                    values[key_of(quantity)] = jets[(site.indices, *slot)]
                elif not isinstance(quantity, Reduction | sympy.Symbol):
                    values[key_of(quantity)] = (
                        self._basis(quantity, site)
                        @ latent[self._parameterisation(quantity).indices]
                    )
            self.evaluators[reduction], self.weights[reduction] = Evaluator(values), site.weights
            if reduction is not None:
                inner = np.broadcast_to(
                    self.evaluators[reduction](reduction.args[0]), site.indices.shape
                )
                if site.weights is None:
                    self.weights[reduction] = (
                        np.arange(inner.shape[1]) == inner.argmax(axis=1)[:, None]
                    )
                known[reduction] = np.sum(inner * self.weights[reduction], axis=1, keepdims=True)

    def _jet_index(self, quantity: Expr) -> tuple[int, int] | None:
        problem = self.context.problem
        name = getattr(base_operand(quantity), "name", None)
        if name not in problem.fields:
            return None
        return self.context.orders.indices.index(
            _multi_index(quantity, problem.domain.coordinates)
        ), problem.fields.index(name)

    def _parameterisation(self, quantity: Expr) -> Any:
        called = quantity.args[0] if isinstance(quantity, Called) else quantity
        return self.context.latents.by_name[base_operand(called).name]

    def _basis(self, quantity: Expr, site: _Stencil) -> np.ndarray:
        if quantity not in site.bases:
            latent, evaluate = self._parameterisation(quantity), Evaluator(site.coordinates)
            called, *arguments = (
                quantity.args
                if isinstance(quantity, Called)
                else (quantity, *base_operand(quantity).args)
            )
            at = [np.broadcast_to(evaluate(a), site.indices.shape).ravel() for a in arguments]
            site.bases[quantity] = latent.basis(
                at, _multi_index(called, latent.coordinates)
            ).reshape(*site.indices.shape, -1)
        return site.bases[quantity]

    def values(self) -> np.ndarray:
        own, shape = self.evaluators[None], self.stencils[None].indices.shape
        with np.errstate(all="ignore"):
            sums = [
                np.sum(np.broadcast_to(own(term), shape) * self.weights[None], axis=1)
                for term in self.rows.terms
            ]
            return np.asarray(self.rows.scale * (np.array(sums) - self.rows.target))

    def vjp(
        self, term: Expr, scale: np.ndarray, by_latent: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each site's points and slopes. Those by the unknowns are added to `by_latent`."""
        pulls: dict[Expr | None, Any] = defaultdict(float, {None: scale})
        for reduction, site in reversed(self.stencils.items()):
            if reduction not in pulls:
                continue
            slopes = np.zeros((*site.indices.shape, *self.jet_shape))
            expression = term if reduction is None else reduction.args[0]
            for quantity, slope in _partials(expression, self.context.latents).items():
                with np.errstate(all="ignore"):
                    pull = (
                        pulls[reduction][:, None]
                        * self.weights[reduction]
                        * self.evaluators[reduction](slope)
                    )
                if slot := self._jet_index(quantity):
                    slopes[(..., *slot)] = pull
                elif isinstance(quantity, Reduction):
                    pulls[quantity] = pulls[quantity] + pull.sum(axis=1)
                elif quantity.is_Symbol:
                    by_latent[:, self._parameterisation(quantity).offset] += pull.sum(axis=1)
                else:
                    by_latent[:, self._parameterisation(quantity).indices] += np.einsum(
                        "rq,rqc->rc", pull, self._basis(quantity, site)
                    )
            yield site.indices, slopes
