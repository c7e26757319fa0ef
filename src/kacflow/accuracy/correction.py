"""Solving for the error that a network's residuals drive, with B-splines and least squares.

It needs only the linearised rows, so it serves any order, waves and systems. A fifth of its answer
wrong still gives a good estimate, so a modest grid measures an error of 1e-9. Least squares always
give some answer, so each correction also says whether there is reason to doubt it.
"""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
from scipy import sparse

from kacflow.accuracy.cells import Cells
from kacflow.accuracy.growth import e_foldings
from kacflow.cores import on_every_core
from kacflow.methods.collocation.narrow import narrow_features
from kacflow.methods.collocation.rows import Collocation, Rows
from kacflow.methods.collocation.squares import normalised
from kacflow.methods.collocation.statement import GAUGE, INSIDE, INTERFACE, START, Demand, Statement
from kacflow.methods.collocation.tensor import ENTRIES_AT_ONCE, GAUSS, Tensor, cell_widths, in_cells
from kacflow.model.patchwork import Patchwork
from kacflow.networks.jets import Orders
from kacflow.problem.domain import Domain, Interval
from kacflow.problem.strong import floating_fields
from kacflow.problem.traits import is_linear
from kacflow.solvers.least_squares import banded_least_squares
from kacflow.space.places import Places, chosen, count_of, filling, is_inside

_UNKNOWNS = {1: 400, 2: 16_000, 3: 6000, 4: 2400}  # by the number of coordinates
_CONDITION_WEIGHT = 30.0
_GROWTH_IN_A_SOLVE, _MOST_GROWTH = 4.0, 48.0  # e-foldings
_NEWTON_STEPS = 10
_FAR_FROM_ZERO = 0.03  # an upper quartile of the residuals, as a share of the terms' size


@dataclass(frozen=True, eq=False)
class Correction:
    """Column 0 is what to add to a window's network; the rest, its slopes by the latent values."""

    model: Patchwork  # that window's network alone
    span: Interval
    tensor: Tensor
    coefficients: np.ndarray
    base: "Correction | None" = None  # on coarser cells, and added to column 0
    leftover: float = 0.0  # the upper quartile of the residuals after it, as a share of the terms
    doubt: str | None = None  # why it may be far from the true error

    def jets(self, places: Places, orders: Orders, columns: slice = slice(1)) -> np.ndarray:
        """(points, orders, fields, columns), for columns that start at 0."""
        jets = self.tensor.jets(self.coefficients[:, columns], places, orders)
        if self.base:
            jets[..., :1] += self.base.jets(places, orders)
        return jets

    def corrected(self, places: Places, orders: Orders) -> np.ndarray:
        """(points, orders, fields): the network with this added."""
        return np.asarray(self.model.jets(places, orders) + self.jets(places, orders)[..., 0])

    def quadrature(
        self, domain: Domain, count: int, rng: np.random.Generator
    ) -> tuple[Places, np.ndarray]:
        """About so many random points, as many in each cell; and the volume for each."""
        drawn, places, volumes = round(count / filling(domain)), {}, 1.0
        for name, splines in self.tensor.splines.items():
            ends = np.unique(splines.ends)
            shares = (rng.permutation(drawn) + rng.random(drawn)) / drawn
            places[name] = np.interp(shares, np.linspace(0, 1, len(ends)), ends)
            volumes = volumes * cell_widths(ends, places[name]) * (len(ends) - 1)
        inside = is_inside(domain, places)
        return chosen(places, inside), np.asarray(volumes)[inside] / drawn


def correct(
    statement: Statement, model: Patchwork, observed: list[Rows], effort: float, deadline: float
) -> list[Correction]:
    """Window by window, each from the corrected end of the last. `observed` rows join the solve.

    Past the `deadline` on the monotonic clock, Newton's method takes no further steps.
    """
    windows, doubt = _windows(statement, model)
    corrections = list[Correction]()
    for alone, span in windows:
        before = corrections[-1] if corrections else None
        window = _Window(statement, alone, span, before, observed, deadline)
        solved = window.solve(effort / len(windows) ** 0.5)
        doubt = doubt or solved.doubt
        corrections.append(replace(solved, doubt=doubt))
        deadline = -math.inf if doubt else deadline  # the rest are only drawn
    return corrections


def _windows(
    statement: Statement, model: Patchwork
) -> tuple[list[tuple[Patchwork, Interval]], str | None]:
    """The network's own, cut further where an error can grow; and a doubt if it grows too much."""
    domain = statement.problem.domain
    ends = pairwise([domain.time.low, *(trial.end for trial in model.trials)])
    own = [
        (replace(model, trials=(trial,), weights=weights[None]), Interval(*span))
        for trial, weights, span in zip(model.trials, model.weights, ends, strict=True)
    ]
    if domain.steady or not statement.determined:
        return own, None
    growths = [e_foldings(statement, *window) for window in own]
    if (total := sum(growth[-1] for _, growth in growths)) > _MOST_GROWTH:
        return own, (
            f"a small error can grow by a factor of exp({total:.3g}) over the time span, so a "
            "small residual proves nothing. Shorten the span, or use `kacflow simulate`"
        )
    result = []
    for (alone, span), (times, growth) in zip(own, growths, strict=True):
        levels = np.linspace(0, growth[-1], 1 + math.ceil(growth[-1] / _GROWTH_IN_A_SOLVE))[1:-1]
        cuts = [span.low, *np.interp(levels, growth, times).tolist(), span.high]
        result += [(alone, Interval(*pair)) for pair in pairwise(cuts)]
    return result, None


@dataclass(frozen=True, eq=False)
class _Block:
    """Some rows, and the jets at their points that the correction is added to."""

    collocation: Collocation
    jets: np.ndarray
    carried: np.ndarray | None  # at a later start: the last window's slopes by the latent values


@dataclass(frozen=True, eq=False)
class _Window:
    statement: Statement
    model: Patchwork
    span: Interval
    before: Correction | None
    observed: list[Rows]
    deadline: float

    @property
    def orders(self) -> Orders:
        return self.statement.language.orders

    @property
    def demands(self) -> list[Demand]:
        return [d for d in self.statement.demands(later=bool(self.before)) if d.kind != GAUGE]

    def solve(self, effort: float) -> Correction:
        """Newton's method. For a network that is far off, it starts on coarser cells."""
        problem = self.statement.problem
        cells = Cells(self.statement, self.model, self.span)
        coordinates, fields = len(problem.domain.coordinates), len(problem.fields)
        share = float(np.clip(effort / 100, 0.15, 1.5)) if coordinates > 1 else 1
        count = max(
            5, round((share * _UNKNOWNS[coordinates] / fields**1.3) ** (1 / coordinates)) - 2
        )
        base, most_steps = None, 3 * _NEWTON_STEPS
        if coordinates > 1 and not is_linear(problem):
            coarse = max(4, min(count // 2, round((1500 / fields) ** (1 / coordinates))))
            base, steps = self._newton(cells.tensor(coarse), coarse, None, _NEWTON_STEPS)
            base, most_steps = None if steps == 1 or base.doubt else base, 3
        correction, _ = self._newton(cells.tensor(count), count, base, most_steps)
        return self._examined(correction)

    def _rows(self, demand: Demand, places: Places, scale: np.ndarray | float = 1.0) -> Rows:
        ended = partial(self.before.corrected, orders=self.orders) if self.before else None
        rows = self.statement.rows(demand, places, ended)
        return normalised(self.statement.sizes, [replace(rows, scale=scale)], self.model.fitted)[0]

    def _places(
        self, demand: Demand, ends: dict[str, np.ndarray], cells: int, rng: np.random.Generator
    ) -> Places:
        """Gauss points inside. Elsewhere, random ones that crowd as the cells do."""
        domain = self.statement.during(self.span)
        if demand.kind == INSIDE:
            places = in_cells(ends, GAUSS if len(ends) > 1 else np.linspace(0.1, 0.9, 5))
            return chosen(places, is_inside(domain, places))
        count = 16 + cells ** (len(ends) - 1) * (16 if len(ends) < 3 else 6) * (len(ends) > 1)
        places = self.statement.draw(
            demand, self.span, min(count * (1 + (demand.kind != START)), 12_000), rng
        )
        for name, e in ends.items():
            movable = (
                name == "t"
                or (domain.region is None and not domain.parts)
                or (demand.kind == START and domain.region is None)
            )
            if movable and demand.kind != INTERFACE:
                places[name] = np.interp(places[name], np.linspace(e[0], e[-1], len(e)), e)
        return places

    def _blocks(self, tensor: Tensor, cells: int, base: Correction | None) -> list[_Block]:
        ends = {name: np.unique(splines.ends) for name, splines in tensor.splines.items()}
        sets, rng = [(rows, False) for rows in self.observed], np.random.default_rng(1)
        for demand in self.demands:
            places = self._places(demand, ends, cells, rng)
            if not (count := count_of(places)):
                continue
            scales = np.full(count, _CONDITION_WEIGHT)
            if demand.kind == INSIDE:  # a tiny cell's rows would otherwise drown all the others
                widths = [cell_widths(e, places[n]) * cells / np.ptp(e) for n, e in ends.items()]
                scales = np.prod(np.minimum(1, 10 * np.array(widths)), axis=0)
            entries = tensor.reach * max(len(self.orders), 2 * len(demand.terms))
            size = max(64, ENTRIES_AT_ONCE // entries)
            for part in (slice(first, first + size) for first in range(0, count, size)):
                rows = self._rows(demand, chosen(places, part), scales[part] / math.sqrt(count))
                if (is_tiny := scales[part] < 1).any():  # a poor conductor's rows would too
                    usual = scales[part] * np.median(rows.scale / scales[part], 1, keepdims=True)
                    capped = np.where(is_tiny, np.minimum(rows.scale, usual), rows.scale)
                    rows = replace(rows, scale=capped)
                sets.append((rows, demand.kind == START))

        def block(own: tuple[Rows, bool]) -> _Block:
            collocation = Collocation(self.statement.language, [own[0]])
            places = collocation.places
            jets = (base.corrected if base else self.model.jets)(places, self.orders)
            if own[1] and self.before:
                carried = self.before.jets(places, self.orders, slice(None))[..., 1:]
                return _Block(collocation, jets, carried)
            return _Block(collocation, jets, None)

        return list(map(block, sets))

    def _newton(
        self, tensor: Tensor, cells: int, base: Correction | None, most_steps: int
    ) -> tuple[Correction, int]:
        """With each step halved until the residuals fall; and how many steps it took."""
        problem, blocks = self.statement.problem, self._blocks(tensor, cells, base)
        polish = self.statement.determined and not floating_fields(problem)
        total = np.zeros((tensor.count, 1))

        def residuals(coefficients: np.ndarray) -> np.ndarray:
            return np.concatenate(
                [
                    b.collocation.values(self._jets(b, tensor, coefficients), self.model.fitted)
                    for b in blocks
                ]
            )

        for taken in range(1, most_steps + 1):
            matrices, rights = zip(
                *on_every_core(partial(self._linearised, tensor=tensor, total=total), blocks),
                strict=True,
            )
            right = np.vstack(rights)
            solved = banded_least_squares(matrices, right, polish)
            step = solved[:, :1]
            result = Correction(
                self.model, self.span, tensor, np.hstack([total + step, solved[:, 1:]]), base
            )
            if is_linear(problem):
                return result, taken
            expected = np.concatenate([matrix @ step[:, 0] for matrix in matrices])
            found = residuals(total + step)
            is_straight = _norm(found + right[:, 0] - expected) <= 0.1 * _norm(expected) + 1e-12
            if is_straight or ((base or taken > 1) and self._is_small(step, result)):
                return result, taken
            for _ in range(8):
                if _norm(found) < _norm(right[:, 0]):
                    break
                step = step / 2
                found = residuals(total + step)
            else:
                break
            total = total + step
            if time.monotonic() > self.deadline:
                break
        doubt = (
            "Newton's method finds no solution near the network. The problem may have none, as "
            "past a fold or a blow-up; if it has one, train for longer"
        )
        coefficients = np.hstack([total, solved[:, 1:]])
        return replace(result, coefficients=coefficients, doubt=doubt), taken

    def _is_small(self, step: np.ndarray, result: Correction) -> bool:
        """Beside the whole correction, for the fields together."""
        places = self.statement.draw(self.demands[0], self.span, 2000, np.random.default_rng(1))
        values = Orders.including([(0,) * len(result.tensor.splines)])
        last, whole = (
            np.std(jets[:, 0, :, 0], axis=0)
            + np.abs(jets[:, 0, :, 0].mean(axis=0)) * self._is_fixed
            for jets in (result.tensor.jets(step, places, values), result.jets(places, values))
        )
        amplitudes = self.statement.sizes.amplitudes
        return _norm(last / amplitudes) <= 0.2 * _norm(whole / amplitudes) < np.inf

    @property
    def _is_fixed(self) -> np.ndarray:
        problem = self.statement.problem
        return ~np.isin(problem.fields, floating_fields(problem))

    def _jets(self, block: _Block, tensor: Tensor, coefficients: np.ndarray) -> np.ndarray:
        if not coefficients.any():
            return block.jets
        added = tensor.jets(coefficients, block.collocation.places, self.orders)
        return np.asarray(block.jets + added[..., 0])

    def _linearised(
        self, block: _Block, tensor: Tensor, total: np.ndarray
    ) -> tuple[sparse.csr_array, np.ndarray]:
        linear = block.collocation.linearised(self._jets(block, tensor, total), self.model.fitted)
        right = -np.c_[np.nan_to_num(linear.values), linear.by_latent]
        if block.carried is not None:
            right[:, 1:] += np.einsum("psf,psfc->pc", linear.slopes, block.carried[linear.points])
        return tensor.matrix(linear, block.collocation.places, self.orders), right

    def _residuals(self, correction: Correction, demand: Demand, places: Places) -> np.ndarray:
        """(terms, places): the sizes of the corrected solution's, as shares of the terms'."""
        collocation = Collocation(self.statement.language, [self._rows(demand, places)])
        jets = self.model.jets(collocation.places, self.orders)
        jets += np.nan_to_num(correction.jets(collocation.places, self.orders)[..., 0])
        varying = np.abs(jets - self.statement.sizes.level_jets(len(jets)))
        varying += np.median(varying, axis=0)  # a condition's own term vanishes where it holds
        linear = collocation.linearised(jets, self.model.fitted)
        terms = linear.summed(np.sum(np.abs(linear.slopes) * varying[linear.points], axis=(1, 2)))
        return collocation.split(np.nan_to_num(np.abs(linear.values) / np.maximum(terms, 1)))[0]

    def _examined(self, correction: Correction) -> Correction:
        """At fresh points, and at each narrow peak that no cell resolves."""
        rng, leftover, doubt = np.random.default_rng(3), 0.0, correction.doubt
        for demand in self.demands:
            if not count_of(places := self.statement.draw(demand, self.span, 1000, rng)):
                continue
            sizes = self._residuals(correction, demand, places)
            leftover = max(leftover, float(np.quantile(sizes, 0.75, axis=1).max()))
            for peak, text in self._unresolved(correction.tensor, demand, chosen(places, slice(8))):
                there = self._residuals(correction, demand, peak).max(axis=0)
                if np.median(there) > 30 * sizes.mean():
                    doubt = doubt or (
                        f"the feature at {text} is too narrow for the network and for its check. "
                        "Widen it, or shrink the domain"
                    )
        if leftover > _FAR_FROM_ZERO:
            doubt = doubt or (
                "the residuals stay far from zero, even after a spline solve for the error. The "
                "problem may have no solution; if it has one, train for longer"
            )
        return replace(correction, leftover=leftover, doubt=doubt)

    def _unresolved(
        self, tensor: Tensor, demand: Demand, places: Places
    ) -> list[tuple[Places, str]]:
        """These places, moved to each peak that could lie between Gauss points; and its centre."""
        problem = self.statement.problem
        return [
            (
                places | {n: np.full(count_of(places), x) for n, x in peak.centre.items()},
                ", ".join(f"{n} = {x:.4g}" for n, x in peak.centre.items()),
            )
            for term in demand.terms
            if demand.kind != INTERFACE
            for peak in narrow_features(term, problem)
            if peak.is_peak
            and self.span.low <= peak.centre.get("t", self.span.low) <= self.span.high
            if any(
                cell_widths(np.unique(tensor.splines[n].ends), np.array(peak.centre[n])) > 5 * width
                for n, width in peak.widths.items()
            )
        ]


def _norm(values: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm(values), nan=np.inf, posinf=np.inf))
