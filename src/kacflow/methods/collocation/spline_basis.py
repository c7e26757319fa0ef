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
GAUSS_NODES = 0.5 + np.array([-0.5, 0.5]) / math.sqrt(3)


@dataclass(frozen=True, eq=False)
class TensorSplineBasis:
    """Products of splines, for each field."""

    splines: dict[str, BSplineBasis]
    fields: int

    @property
    def count(self) -> int:
        return self.fields * math.prod(s.count for s in self.splines.values())

    @property
    def local_dofs(self) -> int:
        return self.fields * math.prod(s.degree + 1 for s in self.splines.values())

    def local_basis(self, places: PointSet, orders: MultiIndexSet) -> tuple[np.ndarray, np.ndarray]:
        """The products at each point (points, few), and their jets (points, orders, few)."""
        count = count_points(places)
        columns, jets = np.zeros((count, 1), int), np.ones((count, len(orders), 1))
        for taken, (name, splines) in zip(
            np.transpose(orders.indices), self.splines.items(), strict=True
        ):
            (own, *_), values = zip(
                *(splines.local_basis(places[name], n) for n in range(taken.max() + 1)), strict=True
            )
            if splines.periodic:  # folded, so that neighbours across the seam stay near in the band
                own = np.minimum(2 * own, 2 * (splines.count - own) - 1)
            columns = (columns[:, :, None] * splines.count + own[:, None]).reshape(count, -1)
            jets = (jets[..., None] * np.stack(values, axis=1)[:, taken, None]).reshape(
                count, len(orders), -1
            )
        return columns, jets

    def jets(self, coefficients: np.ndarray, places: PointSet, orders: MultiIndexSet) -> np.ndarray:
        """(points, orders, fields, columns), for coefficients (count, columns)."""
        by_product = coefficients.reshape(self.count // self.fields, -1)
        size = max(1, CHUNK_ENTRIES // (self.local_dofs * max(len(orders), coefficients.shape[1])))
        parts = (
            self.local_basis(select_points(places, slice(first, first + size)), orders)
            for first in range(0, count_points(places), size)
        )
        whole = np.concatenate([jets @ by_product[columns] for columns, jets in parts])
        return whole.reshape(len(whole), len(orders), self.fields, -1)

    def assemble(
        self, linear: Linearisation, places: PointSet, orders: MultiIndexSet
    ) -> sparse.csr_array:
        columns, jets = self.local_basis(places, orders)
        entries = jets[linear.points].mT @ linear.d_jets
        spread = columns[linear.points, :, None] * self.fields + np.arange(self.fields)
        order = np.argsort(linear.rows, kind="stable")
        starts = self.local_dofs * np.searchsorted(
            linear.rows[order], np.arange(len(linear.values) + 1)
        )
        return sparse.csr_array(
            (entries[order].ravel(), spread[order].ravel(), starts),
            (len(linear.values), self.count),
        )


def splines_along(
    statement: CollocationProblem, name: str, ends: np.ndarray, degree: int
) -> BSplineBasis:
    """On cells with these increasing ends, and with a kink at each interface across the axis."""
    span = Interval(ends[0], ends[-1])
    shares = [
        share
        for level in statement.interfaces
        if names_in(level) == {name}
        for share in zeros_along(level, name, span)
        if 1e-6 < share < 1 - 1e-6
    ]
    breaks = degree + bool(statement.subdomain_cuts)  # between subdomains, a value can jump too
    kinks = np.repeat(span.low + span.length * np.unique(np.round(shares, 13)), breaks)
    clear = np.abs(ends[:, None] - kinks).min(axis=1, initial=np.inf) > np.gradient(ends) / 3
    inner = np.sort(np.append(ends[1:-1][clear[1:-1]], kinks))
    periodic = name in statement.problem.domain.periodic
    return BSplineBasis(np.array([span.low, *inner, span.high]), degree, periodic)


def cell_points(ends: dict[str, np.ndarray], shares: np.ndarray) -> PointSet:
    """The grid of points at these shares of every cell, along each coordinate."""
    lines = [(e[:-1, None] + np.diff(e)[:, None] * shares).ravel() for e in ends.values()]
    return dict(zip(ends, map(np.ravel, np.meshgrid(*lines, indexing="ij")), strict=True))


def cell_widths(ends: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Of the cell that holds each x."""
    return np.asarray(np.diff(ends)[np.searchsorted(ends[1:-1], x)])
