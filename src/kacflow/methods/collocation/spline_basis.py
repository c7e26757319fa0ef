"""Tensor products of B-splines: a linear basis for the same rows that a network is trained on."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.residuals import Linearisation
from kacflow.networks.jets import MultiIndexSet
from kacflow.numerics.bsplines import BSplineBasis
from kacflow.problem.domain import Interval
from kacflow.problem.language.symbolic import names_in
from kacflow.spaces.level_sets import zeros_along
from kacflow.spaces.sampling import PointSet, count_points, select_points

CHUNK_ENTRIES = 2**22
# The two-point Gauss-Legendre nodes on [0, 1].
GAUSS_NODES = 0.5 + np.array([-0.5, 0.5]) / math.sqrt(3)


@dataclass(frozen=True, eq=False)
class TensorSplineBasis:
    """Products of one spline along each coordinate, for each field. The field varies fastest."""

    splines: dict[str, BSplineBasis]
    fields: int

    @property
    def count(self) -> int:
        """The number of coefficients."""
        return self.fields * math.prod(s.count for s in self.splines.values())

    @property
    def local_dofs(self) -> int:
        """The number of coefficients that bear on any one point."""
        return self.fields * math.prod(s.degree + 1 for s in self.splines.values())

    def local_basis(self, points: PointSet, orders: MultiIndexSet) -> tuple[np.ndarray, np.ndarray]:
        """Return the products that bear on each point, and their jets.

        The indices are (points, local products), and the jets (points, orders, local products).
        """
        count = count_points(points)
        columns, jets = np.zeros((count, 1), int), np.ones((count, len(orders), 1))
        by_coordinate = zip(np.transpose(orders.indices), self.splines.items(), strict=True)
        for along, (name, splines) in by_coordinate:
            by_order = [splines.local_basis(points[name], n) for n in range(along.max() + 1)]
            indices = by_order[0][0]
            if splines.periodic:  # folded, so that neighbours across the seam stay near in the band
                indices = np.minimum(2 * indices, 2 * (splines.count - indices) - 1)
            factors = np.stack([values for _, values in by_order], axis=1)[:, along, None]
            columns = (columns[:, :, None] * splines.count + indices[:, None]).reshape(count, -1)
            jets = (jets[..., None] * factors).reshape(count, len(orders), -1)
        return columns, jets

    def jets(self, coefficients: np.ndarray, points: PointSet, orders: MultiIndexSet) -> np.ndarray:
        """Evaluate coefficients (count, columns), as jets (points, orders, fields, columns)."""
        by_product = coefficients.reshape(self.count // self.fields, -1)
        size = max(1, CHUNK_ENTRIES // (self.local_dofs * max(len(orders), coefficients.shape[1])))
        chunks = (
            self.local_basis(select_points(points, slice(first, first + size)), orders)
            for first in range(0, count_points(points), size)
        )
        result = np.concatenate([jets @ by_product[columns] for columns, jets in chunks])
        return result.reshape(len(result), len(orders), self.fields, -1)

    def assemble(
        self, linear: Linearisation, points: PointSet, orders: MultiIndexSet
    ) -> sparse.csr_array:
        """Return the Jacobian (rows, count) of rows that were linearised at these points."""
        products, jets = self.local_basis(points, orders)
        entries = jets[linear.points].mT @ linear.d_jets
        columns = products[linear.points, :, None] * self.fields + np.arange(self.fields)
        order, num_rows = np.argsort(linear.rows, kind="stable"), len(linear.values)
        starts = self.local_dofs * np.searchsorted(linear.rows[order], np.arange(num_rows + 1))
        return sparse.csr_array(
            (entries[order].ravel(), columns[order].ravel(), starts), (num_rows, self.count)
        )


def splines_along(
    formulation: CollocationProblem, name: str, ends: np.ndarray, degree: int
) -> BSplineBasis:
    """Return splines on cells with these increasing ends, with a kink at each interface there."""
    span = Interval(ends[0], ends[-1])
    fractions = [
        fraction
        for level in formulation.interfaces
        if names_in(level) == {name}
        for fraction in zeros_along(level, name, span)
        if 1e-6 < fraction < 1 - 1e-6
    ]
    # Between subdomains, a value can jump too.
    multiplicity = degree + bool(formulation.subdomain_cuts)
    kinks = np.repeat(span.low + span.length * np.unique(np.round(fractions, 13)), multiplicity)
    # An end too near a kink would leave a sliver of a cell.
    clear = np.abs(ends[:, None] - kinks).min(axis=1, initial=np.inf) > np.gradient(ends) / 3
    inner = np.sort(np.append(ends[1:-1][clear[1:-1]], kinks))
    periodic = name in formulation.problem.domain.periodic
    return BSplineBasis(np.array([span.low, *inner, span.high]), degree, periodic)


def cell_points(ends: dict[str, np.ndarray], fractions: np.ndarray) -> PointSet:
    """Return the grid of points at these fractions of every cell, along each coordinate."""
    lines = [(e[:-1, None] + np.diff(e)[:, None] * fractions).ravel() for e in ends.values()]
    return dict(zip(ends, map(np.ravel, np.meshgrid(*lines, indexing="ij")), strict=True))


def cell_widths(ends: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the width of the cell that holds each x."""
    return np.asarray(np.diff(ends)[np.searchsorted(ends[1:-1], x)])
