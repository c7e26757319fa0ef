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

from kacflow.cores import thread_map
from kacflow.estimators.solutions.cells import AdaptiveMesh
from kacflow.estimators.solutions.growth import log_growth
from kacflow.methods.collocation.least_squares import normalise_rows
from kacflow.methods.collocation.narrow_features import narrow_features
from kacflow.methods.collocation.problem import (
    GAUGE,
    INITIAL,
    INTERFACE,
    INTERIOR,
    CollocationProblem,
    ResidualTerm,
)
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.methods.collocation.spline_basis import (
    CHUNK_ENTRIES,
    GAUSS_NODES,
    TensorSplineBasis,
    cell_points,
    cell_widths,
)
from kacflow.models.solution import TimeWindowedSolution
from kacflow.networks.jets import MultiIndexSet
from kacflow.numerics.banded import banded_least_squares
from kacflow.problem.domain import Domain, Interval
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.forms.strong import nullspace_fields
from kacflow.spaces.sampling import (
    PointSet,
    count_points,
    is_inside,
    select_points,
    volume_fraction,
)

_DOFS = {1: 400, 2: 16_000, 3: 6000, 4: 2400}  # by the number of coordinates
_CONDITION_WEIGHT = 30.0
_LOG_GROWTH_PER_SOLVE, _MAX_LOG_GROWTH = 4.0, 48.0  # e-foldings
_NEWTON_STEPS = 10
_MAX_RESIDUAL = 0.03  # an upper quartile of the residuals, as a share of the terms' size


@dataclass(frozen=True, eq=False)
class DefectCorrection:
    """Column 0 is what to add to a window's network; the rest, its slopes by the latent values."""

    model: TimeWindowedSolution  # that window's network alone
    span: Interval
    spline_space: TensorSplineBasis
    coefficients: np.ndarray
    coarse: "DefectCorrection | None" = None  # on coarser cells, and added to column 0
    relative_residual: float = (
        0.0  # the upper quartile of the residuals after it, as a share of the terms
    )
    unreliable_reason: str | None = None  # why it may be far from the true error

    def jets(
        self, places: PointSet, orders: MultiIndexSet, columns: slice = slice(1)
    ) -> np.ndarray:
        """(points, orders, fields, columns), for columns that start at 0."""
        jets = self.spline_space.jets(self.coefficients[:, columns], places, orders)
        if self.coarse:
            jets[..., :1] += self.coarse.jets(places, orders)
        return jets

    def corrected_jets(self, places: PointSet, orders: MultiIndexSet) -> np.ndarray:
        """(points, orders, fields): the network with this added."""
        return np.asarray(self.model.jets(places, orders) + self.jets(places, orders)[..., 0])

    def quadrature(
        self, domain: Domain, count: int, rng: np.random.Generator
    ) -> tuple[PointSet, np.ndarray]:
        """About so many random points, as many in each cell; and the volume for each."""
        drawn, places, volumes = round(count / volume_fraction(domain)), {}, 1.0
        for name, splines in self.spline_space.splines.items():
            ends = np.unique(splines.breakpoints)
            shares = (rng.permutation(drawn) + rng.random(drawn)) / drawn
            places[name] = np.interp(shares, np.linspace(0, 1, len(ends)), ends)
            volumes = volumes * cell_widths(ends, places[name]) * (len(ends) - 1)
        inside = is_inside(domain, places)
        return select_points(places, inside), np.asarray(volumes)[inside] / drawn


def solve_corrections(
    statement: CollocationProblem,
    model: TimeWindowedSolution,
    observed: list[ResidualRows],
    effort: float,
    deadline: float,
) -> list[DefectCorrection]:
    """Window by window, each from the corrected end of the last. `observed` rows join the solve.

    Past the `deadline` on the monotonic clock, Newton's method takes no further steps.
    """
    windows, doubt = _split_windows(statement, model)
    corrections = list[DefectCorrection]()
    for alone, span in windows:
        before = corrections[-1] if corrections else None
        window = _WindowSolver(statement, alone, span, before, observed, deadline)
        solved = window.solve(effort / len(windows) ** 0.5)
        doubt = doubt or solved.unreliable_reason
        corrections.append(replace(solved, unreliable_reason=doubt))
        deadline = -math.inf if doubt else deadline  # the rest are only drawn
    return corrections


def _split_windows(
    statement: CollocationProblem, model: TimeWindowedSolution
) -> tuple[list[tuple[TimeWindowedSolution, Interval]], str | None]:
    """The network's own, cut further where an error can grow; and a doubt if it grows too much."""
    domain = statement.problem.domain
    ends = pairwise([domain.time.low, *(trial.end_time for trial in model.trial_functions)])
    own = [
        (replace(model, trial_functions=(trial,), weights=weights[None]), Interval(*span))
        for trial, weights, span in zip(model.trial_functions, model.weights, ends, strict=True)
    ]
    if domain.steady or not statement.determined:
        return own, None
    growths = [log_growth(statement, *window) for window in own]
    if (total := sum(growth[-1] for _, growth in growths)) > _MAX_LOG_GROWTH:
        return own, (
            f"a small error can grow by a factor of exp({total:.3g}) over the time span, so a "
            "small residual proves nothing. Shorten the span, or use `kacflow simulate`"
        )
    result = []
    for (alone, span), (times, growth) in zip(own, growths, strict=True):
        levels = np.linspace(0, growth[-1], 1 + math.ceil(growth[-1] / _LOG_GROWTH_PER_SOLVE))[1:-1]
        cuts = [span.low, *np.interp(levels, growth, times).tolist(), span.high]
        result += [(alone, Interval(*pair)) for pair in pairwise(cuts)]
    return result, None


@dataclass(frozen=True, eq=False)
class _ResidualBlock:
    """Some rows, and the jets at their points that the correction is added to."""

    collocation: CollocationSystem
    jets: np.ndarray
    initial_sensitivity: (
        np.ndarray | None
    )  # at a later start: the last window's slopes by the latent values


@dataclass(frozen=True, eq=False)
class _WindowSolver:
    statement: CollocationProblem
    model: TimeWindowedSolution
    span: Interval
    previous: DefectCorrection | None
    observation_rows: list[ResidualRows]
    deadline: float

    @property
    def orders(self) -> MultiIndexSet:
        return self.statement.context.orders

    @property
    def residual_terms(self) -> list[ResidualTerm]:
        return [
            d for d in self.statement.residual_terms(later=bool(self.previous)) if d.kind != GAUGE
        ]

    def solve(self, effort: float) -> DefectCorrection:
        """Newton's method. For a network that is far off, it starts on coarser cells."""
        problem = self.statement.problem
        cells = AdaptiveMesh(self.statement, self.model, self.span)
        coordinates, fields = len(problem.domain.coordinates), len(problem.fields)
        share = float(np.clip(effort / 100, 0.15, 1.5)) if coordinates > 1 else 1
        count = max(5, round((share * _DOFS[coordinates] / fields**1.3) ** (1 / coordinates)) - 2)
        base, most_steps = None, 3 * _NEWTON_STEPS
        if coordinates > 1 and not is_linear(problem):
            coarse = max(4, min(count // 2, round((1500 / fields) ** (1 / coordinates))))
            base, steps = self._newton(cells.spline_space(coarse), coarse, None, _NEWTON_STEPS)
            base, most_steps = None if steps == 1 or base.unreliable_reason else base, 3
        correction, _ = self._newton(cells.spline_space(count), count, base, most_steps)
        return self._check_residuals(correction)

    def _rows(
        self, demand: ResidualTerm, places: PointSet, scale: np.ndarray | float = 1.0
    ) -> ResidualRows:
        ended = partial(self.previous.corrected_jets, orders=self.orders) if self.previous else None
        rows = self.statement.rows(demand, places, ended)
        return normalise_rows(
            self.statement.scales, [replace(rows, scale=scale)], self.model.unknown_values
        )[0]

    def _collocation_points(
        self,
        demand: ResidualTerm,
        ends: dict[str, np.ndarray],
        cells: int,
        rng: np.random.Generator,
    ) -> PointSet:
        """Gauss points inside. Elsewhere, random ones that crowd as the cells do."""
        domain = self.statement.window_domain(self.span)
        if demand.kind == INTERIOR:
            places = cell_points(ends, GAUSS_NODES if len(ends) > 1 else np.linspace(0.1, 0.9, 5))
            return select_points(places, is_inside(domain, places))
        count = 16 + cells ** (len(ends) - 1) * (16 if len(ends) < 3 else 6) * (len(ends) > 1)
        places = self.statement.sample(
            demand, self.span, min(count * (1 + (demand.kind != INITIAL)), 12_000), rng
        )
        for name, e in ends.items():
            movable = (
                name == "t"
                or (domain.region is None and not domain.parts)
                or (demand.kind == INITIAL and domain.region is None)
            )
            if movable and demand.kind != INTERFACE:
                places[name] = np.interp(places[name], np.linspace(e[0], e[-1], len(e)), e)
        return places

    def _blocks(
        self, tensor: TensorSplineBasis, cells: int, base: DefectCorrection | None
    ) -> list[_ResidualBlock]:
        ends = {name: np.unique(splines.breakpoints) for name, splines in tensor.splines.items()}
        sets, rng = [(rows, False) for rows in self.observation_rows], np.random.default_rng(1)
        for demand in self.residual_terms:
            places = self._collocation_points(demand, ends, cells, rng)
            if not (count := count_points(places)):
                continue
            scales = np.full(count, _CONDITION_WEIGHT)
            if demand.kind == INTERIOR:  # a tiny cell's rows would otherwise drown all the others
                widths = [cell_widths(e, places[n]) * cells / np.ptp(e) for n, e in ends.items()]
                scales = np.prod(np.minimum(1, 10 * np.array(widths)), axis=0)
            entries = tensor.local_dofs * max(len(self.orders), 2 * len(demand.expressions))
            size = max(64, CHUNK_ENTRIES // entries)
            for part in (slice(first, first + size) for first in range(0, count, size)):
                rows = self._rows(
                    demand, select_points(places, part), scales[part] / math.sqrt(count)
                )
                if (is_tiny := scales[part] < 1).any():  # a poor conductor's rows would too
                    usual = scales[part] * np.median(rows.scale / scales[part], 1, keepdims=True)
                    capped = np.where(is_tiny, np.minimum(rows.scale, usual), rows.scale)
                    rows = replace(rows, scale=capped)
                sets.append((rows, demand.kind == INITIAL))

        def block(own: tuple[ResidualRows, bool]) -> _ResidualBlock:
            collocation = CollocationSystem(self.statement.context, [own[0]])
            places = collocation.points
            jets = (base.corrected_jets if base else self.model.jets)(places, self.orders)
            if own[1] and self.previous:
                carried = self.previous.jets(places, self.orders, slice(None))[..., 1:]
                return _ResidualBlock(collocation, jets, carried)
            return _ResidualBlock(collocation, jets, None)

        return list(map(block, sets))

    def _newton(
        self, tensor: TensorSplineBasis, cells: int, base: DefectCorrection | None, most_steps: int
    ) -> tuple[DefectCorrection, int]:
        """With each step halved until the residuals fall; and how many steps it took."""
        problem, blocks = self.statement.problem, self._blocks(tensor, cells, base)
        polish = self.statement.determined and not nullspace_fields(problem)
        total = np.zeros((tensor.count, 1))

        def residuals(coefficients: np.ndarray) -> np.ndarray:
            return np.concatenate(
                [
                    b.collocation.values(
                        self._jets(b, tensor, coefficients), self.model.unknown_values
                    )
                    for b in blocks
                ]
            )

        for taken in range(1, most_steps + 1):
            matrices, rights = zip(
                *thread_map(partial(self._linearise, tensor=tensor, total=total), blocks),
                strict=True,
            )
            right = np.vstack(rights)
            solved = banded_least_squares(matrices, right, polish)
            step = solved[:, :1]
            result = DefectCorrection(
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
        return replace(result, coefficients=coefficients, unreliable_reason=doubt), taken

    def _is_small(self, step: np.ndarray, result: DefectCorrection) -> bool:
        """Beside the whole correction, for the fields together."""
        places = self.statement.sample(
            self.residual_terms[0], self.span, 2000, np.random.default_rng(1)
        )
        values = MultiIndexSet.closure([(0,) * len(result.spline_space.splines)])
        last, whole = (
            np.std(jets[:, 0, :, 0], axis=0)
            + np.abs(jets[:, 0, :, 0].mean(axis=0)) * self._is_fixed
            for jets in (
                result.spline_space.jets(step, places, values),
                result.jets(places, values),
            )
        )
        amplitudes = self.statement.scales.amplitudes
        return _norm(last / amplitudes) <= 0.2 * _norm(whole / amplitudes) < np.inf

    @property
    def _is_fixed(self) -> np.ndarray:
        problem = self.statement.problem
        return ~np.isin(problem.fields, nullspace_fields(problem))

    def _jets(
        self, block: _ResidualBlock, tensor: TensorSplineBasis, coefficients: np.ndarray
    ) -> np.ndarray:
        if not coefficients.any():
            return block.jets
        added = tensor.jets(coefficients, block.collocation.points, self.orders)
        return np.asarray(block.jets + added[..., 0])

    def _linearise(
        self, block: _ResidualBlock, tensor: TensorSplineBasis, total: np.ndarray
    ) -> tuple[sparse.csr_array, np.ndarray]:
        linear = block.collocation.linearise(
            self._jets(block, tensor, total), self.model.unknown_values
        )
        right = -np.c_[np.nan_to_num(linear.values), linear.d_unknowns]
        if block.initial_sensitivity is not None:
            right[:, 1:] += np.einsum(
                "psf,psfc->pc", linear.d_jets, block.initial_sensitivity[linear.points]
            )
        return tensor.assemble(linear, block.collocation.points, self.orders), right

    def _relative_residuals(
        self, correction: DefectCorrection, demand: ResidualTerm, places: PointSet
    ) -> np.ndarray:
        """(terms, places): the sizes of the corrected solution's, as shares of the terms'."""
        collocation = CollocationSystem(self.statement.context, [self._rows(demand, places)])
        jets = self.model.jets(collocation.points, self.orders)
        jets += np.nan_to_num(correction.jets(collocation.points, self.orders)[..., 0])
        varying = np.abs(jets - self.statement.scales.constant_jets(len(jets)))
        varying += np.median(varying, axis=0)  # a condition's own term vanishes where it holds
        linear = collocation.linearise(jets, self.model.unknown_values)
        terms = linear.sum_by_row(
            np.sum(np.abs(linear.d_jets) * varying[linear.points], axis=(1, 2))
        )
        return collocation.split(np.nan_to_num(np.abs(linear.values) / np.maximum(terms, 1)))[0]

    def _check_residuals(self, correction: DefectCorrection) -> DefectCorrection:
        """At fresh points, and at each narrow peak that no cell resolves."""
        rng, leftover, doubt = np.random.default_rng(3), 0.0, correction.unreliable_reason
        for demand in self.residual_terms:
            if not count_points(places := self.statement.sample(demand, self.span, 1000, rng)):
                continue
            sizes = self._relative_residuals(correction, demand, places)
            leftover = max(leftover, float(np.quantile(sizes, 0.75, axis=1).max()))
            for peak, text in self._unresolved_peaks(
                correction.spline_space, demand, select_points(places, slice(8))
            ):
                there = self._relative_residuals(correction, demand, peak).max(axis=0)
                if np.median(there) > 30 * sizes.mean():
                    doubt = doubt or (
                        f"the feature at {text} is too narrow for the network and for its check. "
                        "Widen it, or shrink the domain"
                    )
        if leftover > _MAX_RESIDUAL:
            doubt = doubt or (
                "the residuals stay far from zero, even after a spline solve for the error. The "
                "problem may have no solution; if it has one, train for longer"
            )
        return replace(correction, relative_residual=leftover, unreliable_reason=doubt)

    def _unresolved_peaks(
        self, tensor: TensorSplineBasis, demand: ResidualTerm, places: PointSet
    ) -> list[tuple[PointSet, str]]:
        """These places, moved to each peak that could lie between Gauss points; and its centre."""
        problem = self.statement.problem
        return [
            (
                places | {n: np.full(count_points(places), x) for n, x in peak.centre.items()},
                ", ".join(f"{n} = {x:.4g}" for n, x in peak.centre.items()),
            )
            for term in demand.expressions
            if demand.kind != INTERFACE
            for peak in narrow_features(term, problem)
            if peak.is_peak
            and self.span.low <= peak.centre.get("t", self.span.low) <= self.span.high
            if any(
                cell_widths(np.unique(tensor.splines[n].breakpoints), np.array(peak.centre[n]))
                > 5 * width
                for n, width in peak.widths.items()
            )
        ]


def _norm(values: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm(values), nan=np.inf, posinf=np.inf))
