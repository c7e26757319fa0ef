"""Solving for the error that a network's residuals drive, with B-splines and least squares.

It needs only the linearised rows, so it serves any order, waves and systems. A fifth of its answer
wrong still gives a good estimate, so a modest grid measures an error of 1e-9.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from kacflow.cores import on_every_core
from kacflow.methods.collocation.rows import Collocation, Linearised, Rows
from kacflow.methods.collocation.squares import normalised
from kacflow.methods.collocation.statement import (
    GAUGE,
    INSIDE,
    INTERFACE,
    START,
    Before,
    Demand,
    Statement,
)
from kacflow.model.patchwork import Patchwork, Probe
from kacflow.networks.jets import Orders
from kacflow.problem.domain import Interval
from kacflow.problem.strong import floating_fields
from kacflow.problem.symbolic import names_in
from kacflow.problem.traits import is_linear
from kacflow.solvers.least_squares import banded_least_squares
from kacflow.space.bsplines import Splines
from kacflow.space.places import Places, chosen, count_of, is_inside
from kacflow.space.zeros import zeros_along

_UNKNOWNS = {1: 400, 2: 16_000, 3: 6000, 4: 2400}  # by the number of coordinates
_EXTRA_DEGREES = {1: 4, 2: 1, 3: 0, 4: 0}
_CONDITION_WEIGHT = 30.0
_ENTRIES_AT_ONCE = 2**22
_GAUSS = 0.5 + np.array([-0.5, 0.5]) / math.sqrt(3)


@dataclass(frozen=True, eq=False)
class Tensor:
    """Products of splines, for each field."""

    splines: dict[str, Splines]
    fields: int

    @property
    def count(self) -> int:
        return self.fields * math.prod(s.count for s in self.splines.values())

    @property
    def reach(self) -> int:
        return self.fields * math.prod(s.degree + 1 for s in self.splines.values())

    def local(self, places: Places, orders: Orders) -> tuple[np.ndarray, np.ndarray]:
        """The products at each point (points, few), and their jets (points, orders, few)."""
        count = count_of(places)
        columns, jets = np.zeros((count, 1), int), np.ones((count, len(orders), 1))
        for taken, (name, splines) in zip(
            np.transpose(orders.indices), self.splines.items(), strict=True
        ):
            (own, *_), values = zip(
                *(splines.local(places[name], n) for n in range(taken.max() + 1)), strict=True
            )
            if splines.periodic:  # folded, so that neighbours across the seam stay near in the band
                own = np.minimum(2 * own, 2 * (splines.count - own) - 1)
            columns = (columns[:, :, None] * splines.count + own[:, None]).reshape(count, -1)
            jets = (jets[..., None] * np.stack(values, axis=1)[:, taken, None]).reshape(
                count, len(orders), -1
            )
        return columns, jets

    def jets(self, coefficients: np.ndarray, places: Places, orders: Orders) -> np.ndarray:
        """(points, orders, fields, columns), for coefficients (count, columns)."""
        by_product = coefficients.reshape(self.count // self.fields, -1)
        size = max(1, _ENTRIES_AT_ONCE // (self.reach * max(len(orders), coefficients.shape[1])))
        parts = (
            self.local(chosen(places, slice(first, first + size)), orders)
            for first in range(0, count_of(places), size)
        )
        whole = np.concatenate([jets @ by_product[columns] for columns, jets in parts])
        return whole.reshape(len(whole), len(orders), self.fields, -1)

    def matrix(self, linear: Linearised, places: Places, orders: Orders) -> sparse.csr_array:
        columns, jets = self.local(places, orders)
        entries = jets[linear.points].mT @ linear.slopes
        spread = columns[linear.points, :, None] * self.fields + np.arange(self.fields)
        order = np.argsort(linear.rows, kind="stable")
        starts = self.reach * np.searchsorted(linear.rows[order], np.arange(len(linear.values) + 1))
        return sparse.csr_array(
            (entries[order].ravel(), spread[order].ravel(), starts),
            (len(linear.values), self.count),
        )


@dataclass(frozen=True, eq=False)
class Correction:
    """Column 0 is what to add to a window's network; the rest, its slopes by the latent values."""

    span: Interval
    tensor: Tensor
    coefficients: np.ndarray

    def jets(self, places: Places, orders: Orders, columns: slice = slice(1)) -> np.ndarray:
        return self.tensor.jets(self.coefficients[:, columns], places, orders)


def correct(
    statement: Statement, model: Patchwork, observed: list[Rows], effort: float
) -> list[Correction]:
    """Window by window, each from the corrected end of the last. `observed` rows join the solve."""
    corrections, start = list[Correction](), statement.problem.domain.time.low
    for trial, weights in zip(model.trials, model.weights, strict=True):
        alone = replace(model, trials=(trial,), weights=weights[None])
        window = _Window(
            statement, alone, Interval(start, trial.end), effort / len(model.trials) ** 0.5
        )
        before = _ended(statement, model, corrections) if corrections else None
        corrections.append(window.solve(before, observed))
        start = trial.end
    return corrections


def _ended(statement: Statement, model: Patchwork, corrections: list[Correction]) -> Before:
    index = len(corrections) - 1
    last = corrections[-1]
    orders = statement.language.orders
    return lambda places: (
        Probe(model.trials[index], model.network, places, orders).jets(model.weights[index])
        + last.jets(places, orders)[..., 0]
    )


class _Window:
    def __init__(
        self, statement: Statement, model: Patchwork, span: Interval, effort: float
    ) -> None:
        self.statement = statement
        self.model = model
        self.span = span
        self.rng = np.random.default_rng(1)
        self.domain, self.orders = statement.during(span), statement.language.orders
        coordinates = len(self.domain.coordinates)
        fields = len(statement.problem.fields)
        share = float(np.clip(effort / 100, 0.15, 1.5)) if coordinates > 1 else 1
        self.cells = max(
            5, round((share * _UNKNOWNS[coordinates] / fields**1.3) ** (1 / coordinates)) - 2
        )
        self.tensor = Tensor(dict(self._splines()), fields)

    def _splines(self) -> Iterator[tuple[str, Splines]]:
        """Cells crowd where the solution is steep, or the residual is large."""
        statement, inside = self.statement, self.statement.demands(later=False)[0]
        places = statement.draw(
            inside, self.span, 20_000 if len(self.domain.coordinates) > 1 else 100_000, self.rng
        )
        jets = self.model.jets(places, self.orders)
        rows = Collocation(
            statement.language,
            normalised(statement.sizes, [Rows(inside.terms, [places])], self.model.fitted),
        )
        misfit = np.sqrt(np.abs(rows.split(rows.values(jets, self.model.fitted))[0]).sum(axis=0))
        for taken, (name, span) in zip(
            np.transpose(self.orders.indices), self.domain.spans.items(), strict=True
        ):
            slopes = np.abs(
                jets[:, statement.sizes.slot(name, 1)] / statement.sizes.amplitudes
            ).sum(axis=1)
            weights = 1 + sum(
                np.nan_to_num(clue / (clue.mean() + 1e-300)) for clue in (slopes, misfit)
            )
            # The normal equations' condition grows as the cells to twice the order.
            cells = min(self.cells, round(1.3 * 1e10 ** (1 / (2 * taken.max()))))
            ends = np.quantile(
                places[name], np.linspace(0, 1, cells + 1), weights=weights, method="inverted_cdf"
            )
            degree = max(3, self.orders.degree + 1 + _EXTRA_DEGREES[len(self.domain.coordinates)])
            shares = [
                s
                for level in statement.interfaces
                if names_in(level) == {name}
                for s in zeros_along(level, name, span)
                if 1e-6 < s < 1 - 1e-6
            ]
            breaks = degree + bool(statement.cuts)  # between subdomains, a value can jump too
            kinks = np.repeat(span.low + span.length * np.unique(np.round(shares, 13)), breaks)
            ends = np.unique(np.concatenate([[span.low], ends[1:-1], [span.high]]))
            clear = (
                np.abs(ends[:, None] - kinks).min(axis=1, initial=np.inf) > np.gradient(ends) / 3
            )
            inner = np.sort(np.append(ends[1:-1][clear[1:-1]], kinks))
            yield (
                name,
                Splines(
                    np.array([span.low, *inner, span.high]), degree, name in self.domain.periodic
                ),
            )

    def _places(self, demand: Demand) -> Places:
        """Gauss points inside. Elsewhere, random ones that crowd as the cells do."""
        ends = {name: np.unique(splines.ends) for name, splines in self.tensor.splines.items()}
        if demand.kind == INSIDE:
            gauss = _GAUSS if len(ends) > 1 else np.linspace(0.1, 0.9, 5)
            lines = [(e[:-1, None] + np.diff(e)[:, None] * gauss).ravel() for e in ends.values()]
            places = dict(zip(ends, map(np.ravel, np.meshgrid(*lines, indexing="ij")), strict=True))
            return chosen(places, is_inside(self.domain, places))
        count = 16 + round(
            self.cells ** (len(ends) - 1) * (16 if len(ends) < 3 else 6) * (len(ends) > 1)
        )
        places = self.statement.draw(
            demand, self.span, min(count * (1 + (demand.kind != START)), 12_000), self.rng
        )
        for name, e in ends.items():
            movable = (
                name == "t"
                or (self.domain.region is None and not self.domain.parts)
                or (demand.kind == START and self.domain.region is None)
            )
            if movable and demand.kind != INTERFACE:
                places[name] = np.interp(places[name], np.linspace(e[0], e[-1], len(e)), e)
        return places

    def solve(self, before: Before | None, observed: list[Rows]) -> Correction:
        """Newton's method. One step will do, unless the network is far off."""
        statement, sets = self.statement, list(observed)
        for demand in statement.demands(later=before is not None):
            if demand.kind != GAUGE and count_of(places := self._places(demand)):
                scale = (1 if demand.kind == INSIDE else _CONDITION_WEIGHT) / math.sqrt(
                    count_of(places)
                )
                size = max(
                    64,
                    _ENTRIES_AT_ONCE
                    // (self.tensor.reach * max(len(self.orders), 2 * len(demand.terms))),
                )
                parts = [
                    statement.rows(demand, chosen(places, slice(first, first + size)), before)
                    for first in range(0, count_of(places), size)
                ]
                sets += [
                    normalised(statement.sizes, [replace(rows, scale=scale)], self.model.fitted)[0]
                    for rows in parts
                ]
        total = np.zeros((self.tensor.count, 1))
        linear = is_linear(statement.problem)
        for _ in range(3):
            steps = self._step(sets, total)
            total = total + steps[:, :1]
            change = np.median(np.abs(steps[:, 0]).reshape(-1, self.tensor.fields), axis=0)
            if linear or not (0.02 < (change / statement.sizes.amplitudes).max() < 3):
                break
        return Correction(self.span, self.tensor, np.hstack([total, steps[:, 1:]]))

    def _step(self, sets: list[Rows], total: np.ndarray) -> np.ndarray:
        def linearised(rows: Rows) -> tuple[sparse.csr_array, np.ndarray]:
            collocation = Collocation(self.statement.language, [rows])
            jets = self.model.jets(collocation.places, self.orders)
            if total.any():
                jets += self.tensor.jets(total, collocation.places, self.orders)[..., 0]
            linear = collocation.linearised(jets, self.model.fitted)
            return self.tensor.matrix(linear, collocation.places, self.orders), -np.c_[
                np.nan_to_num(linear.values), linear.by_latent
            ]

        matrices, rights = zip(*on_every_core(linearised, sets), strict=True)
        polish = self.statement.determined and not floating_fields(self.statement.problem)
        return banded_least_squares(matrices, np.vstack(rights), polish)
