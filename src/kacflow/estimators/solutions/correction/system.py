"""The least-squares rows that a correction is solved from: their points, weights and Jacobian."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from kacflow.defaults import estimators as defaults
from kacflow.estimators.solutions.correction.defect import DefectCorrection
from kacflow.methods.collocation.least_squares import normalise_rows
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
from kacflow.problem.domain import Interval
from kacflow.spaces.sampling import (
    PointSet,
    count_points,
    is_inside,
    sample_interior,
    select_points,
)


@dataclass(frozen=True, eq=False)
class ResidualBlock:
    """Some rows, as a function of the correction's spline coefficients (splines, 1)."""

    collocation: CollocationSystem
    basis: TensorSplineBasis
    base_jets: np.ndarray  # what the correction is added to, at the rows' points
    unknown_values: np.ndarray
    # At the start of a later window: the last window's derivatives by the latent values.
    initial_sensitivity: np.ndarray | None

    def residuals(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the rows' values, (rows,)."""
        return self.collocation.values(self._jets(coefficients), self.unknown_values)

    def linearise(self, coefficients: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the Jacobian (rows, splines), and right-hand sides (rows, 1 + latent values).

        The first right-hand side gives the Newton step, and the others the sensitivities.
        """
        linear = self.collocation.linearise(self._jets(coefficients), self.unknown_values)
        right = -np.c_[np.nan_to_num(linear.values), linear.d_unknowns]
        if self.initial_sensitivity is not None:
            carried = self.initial_sensitivity[linear.points]
            right[:, 1:] += np.einsum("psf,psfc->pc", linear.d_jets, carried)
        orders = self.collocation.context.orders
        return self.basis.assemble(linear, self.collocation.points, orders), right

    def _jets(self, coefficients: np.ndarray) -> np.ndarray:
        if not coefficients.any():
            return self.base_jets
        orders = self.collocation.context.orders
        added = self.basis.jets(coefficients, self.collocation.points, orders)
        return np.asarray(self.base_jets + added[..., 0])


@dataclass(frozen=True, eq=False)
class CorrectionSystem:
    """The residuals of one network on one window of time."""

    formulation: CollocationProblem
    model: TimeWindowedSolution  # that window's network alone
    span: Interval
    previous: DefectCorrection | None  # the last window's, whose end gives the initial values
    observation_rows: list[ResidualRows]

    @property
    def orders(self) -> MultiIndexSet:
        """The derivatives that the residuals take."""
        return self.formulation.context.orders

    @property
    def terms(self) -> list[ResidualTerm]:
        """The equations, and then the conditions. Those that only fix a constant are left out."""
        terms = self.formulation.residual_terms(bool(self.previous))
        return [term for term in terms if term.kind != GAUGE]

    def rows(
        self, term: ResidualTerm, points: PointSet, weights: np.ndarray | float = 1.0
    ) -> ResidualRows:
        """Return a term's rows at these points, divided by their typical size and weighted."""
        start = partial(self.previous.corrected_jets, orders=self.orders) if self.previous else None
        rows = replace(self.formulation.rows(term, points, start), scale=weights)
        return normalise_rows(self.formulation.scales, [rows], self.model.unknown_values)[0]

    def blocks(
        self, basis: TensorSplineBasis, cells: int, coarse: DefectCorrection | None
    ) -> list[ResidualBlock]:
        """Return all the rows for a basis with about `cells` cells along each coordinate.

        The correction is added to the network, and to the `coarse` one if there is one.
        """
        base_jets = coarse.corrected_jets if coarse else self.model.jets

        def block(rows: ResidualRows, is_initial: bool) -> ResidualBlock:
            collocation = CollocationSystem(self.formulation.context, [rows])
            jets, sensitivity = base_jets(collocation.points, self.orders), None
            if is_initial and self.previous:
                columns = self.previous.jets(collocation.points, self.orders, slice(None))
                sensitivity = columns[..., 1:]
            return ResidualBlock(collocation, basis, jets, self.model.unknown_values, sensitivity)

        rng = np.random.default_rng(1)
        result = [block(rows, False) for rows in self.observation_rows]
        for term in self.terms:
            chunks = self._weighted_rows(term, basis, cells, rng)
            result += [block(rows, term.kind == INITIAL) for rows in chunks]
        return result

    def _weighted_rows(
        self, term: ResidualTerm, basis: TensorSplineBasis, cells: int, rng: np.random.Generator
    ) -> Iterator[ResidualRows]:
        """Yield a term's rows with their least-squares weights, in chunks of bounded memory."""
        ends = {name: np.unique(splines.breakpoints) for name, splines in basis.splines.items()}
        points = self._collocation_points(term, ends, cells, rng)
        if not (count := count_points(points)):
            return
        weights = np.full(count, defaults.CONDITION_WEIGHT)
        if term.kind == INTERIOR:  # a tiny cell's rows would otherwise drown all the others
            widths = [cell_widths(e, points[name]) * cells / np.ptp(e) for name, e in ends.items()]
            weights = np.prod(np.minimum(1, defaults.TINY_CELL_RATIO * np.array(widths)), axis=0)
        entries = basis.local_dofs * max(len(self.orders), 2 * len(term.expressions))
        size = max(64, CHUNK_ENTRIES // entries)
        for chunk in (slice(first, first + size) for first in range(0, count, size)):
            rows = self.rows(term, select_points(points, chunk), weights[chunk] / math.sqrt(count))
            if (is_tiny := weights[chunk] < 1).any():  # a poor conductor's rows would too
                usual = weights[chunk] * np.median(rows.scale / weights[chunk], 1, keepdims=True)
                capped = np.where(is_tiny, np.minimum(rows.scale, usual), rows.scale)
                rows = replace(rows, scale=capped)
            yield rows

    def _collocation_points(
        self, term: ResidualTerm, ends: dict[str, np.ndarray], cells: int, rng: np.random.Generator
    ) -> PointSet:
        """Return Gauss points for the equation; for a condition, random ones graded as the cells.

        `ends` has the cells' ends along each coordinate.
        """
        domain, coordinates = self.formulation.window_domain(self.span), len(ends)
        if term.kind == INTERIOR:
            points = cell_points(ends, GAUSS_NODES if coordinates > 1 else np.linspace(0.1, 0.9, 5))
            if domain.part:  # a thin wall may lie between the Gauss points
                return sample_interior(domain, count_points(points), rng)
            return select_points(points, is_inside(domain, points))
        per_face = {1: 0, 2: 16}.get(coordinates, 6)
        count = (16 + per_face * cells ** (coordinates - 1)) * (1 if term.kind == INITIAL else 2)
        count = min(count, defaults.MAX_CONDITION_POINTS)
        points = self.formulation.sample(term, self.span, count, rng)
        if term.kind == INTERFACE:
            return points
        # A point may slide along an axis only if that keeps it on its part of the boundary.
        slides = domain.is_box and (term.kind == INITIAL or not domain.parts)
        for name, graded in ends.items():
            if slides or name == "t":
                even = np.linspace(graded[0], graded[-1], len(graded))
                points[name] = np.interp(points[name], even, graded)
        return points
