"""Implicit stages for waves, in which each rate v = u_t is eliminated node by node.

That leaves one unknown where there were two, and for a plain wave a symmetric definite matrix.
"""

from functools import cached_property

import numpy as np
from scipy import sparse

from kacflow.engine.linear import LinearMap
from kacflow.problem.forms.matching import defining_rows, rate_fields
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.linear import Inverse, LinearSolver, RecyclingSolver
from kacflow.solvers.fem.sparse import SparsityPattern
from kacflow.solvers.fem.two_level import CoarseLevel
from kacflow.spaces.elements import FiniteElements


class CondensedRates:
    """The unknowns of one level that are left without the rates, and the maps to and from them.

    Attributes:
        values: The unknowns of the fields that have rates.
        rates: Those of their rates.
        definitions: The rows of the equations u_t = v.
        kept: The unknowns that are no rates.
        rows: The row of the equation for each of those.
        driven: The `values` that are prescribed while their rates are not, as by a history.
        is_sound: Whether the prescribed values allow it. A rate may have one only with its field.
    """

    def __init__(
        self,
        problem: Problem,
        elements: FiniteElements,
        pattern: SparsityPattern,
        is_dirichlet: np.ndarray,
    ) -> None:
        self.elements, self.full, self.is_dirichlet = elements, pattern, is_dirichlet
        pairs, defining = rate_fields(problem), defining_rows(problem)
        kept = [index for index in range(len(problem.fields)) if index not in pairs.values()]
        rows = [pairs[index] if defining.get(index) == index else index for index in kept]
        unknowns = np.arange(pattern.size).reshape(elements.node_count, -1)
        self.values, self.rates, self.definitions, self.kept, self.rows = (
            unknowns[:, list(fields)].ravel()
            for fields in (pairs, pairs.values(), defining.values(), kept, rows)
        )
        self.is_sound = bool(
            np.all(is_dirichlet[self.rows] == is_dirichlet[self.kept])
            and np.all(is_dirichlet[self.rates] <= is_dirichlet[self.values])
        )
        self._is_free = ~is_dirichlet[self.rates]
        self.driven = self.values[is_dirichlet[self.values] & self._is_free]

    def define(self, residual: np.ndarray, state: np.ndarray, rate: np.ndarray) -> None:
        """Put u_t - v at the nodes into a residual (N, unknowns), in place of its weak form."""
        residual[:, self.definitions] = (
            rate[:, self.values] - state[:, self.rates]
        ) * self._is_free

    def product(self, entries: np.ndarray) -> LinearMap:
        """Return the product with these matrices, but for the rows that `define` fills."""
        return self.full.matvec(entries * self._in_kept_row, is_sparser=True)

    @cached_property
    def _entry_rows(self) -> np.ndarray:
        """The condensed row of each entry of the full pattern, or -1."""
        rows = np.full(self.full.size, -1, np.int32)
        rows[self.rows] = np.arange(len(self.rows))
        return rows.repeat(np.diff(self.full.indptr))

    @property
    def _in_kept_row(self) -> np.ndarray:
        return np.asarray(self._entry_rows >= 0)

    @cached_property
    def _is_by_rate(self) -> np.ndarray:
        """Which entries of the full pattern are in a kept row, and in a rate's column."""
        is_rate = np.isin(np.arange(self.full.size), self.rates)
        return np.asarray(is_rate[self.full.indices] & self._in_kept_row)

    @cached_property
    def _folding(self) -> tuple[SparsityPattern, sparse.csr_array, np.ndarray]:
        """The condensed pattern, the map of entries to it, and its prescribed diagonal's places."""
        size, is_fixed = len(self.kept), self.is_dirichlet[self.kept]
        columns = np.zeros(self.full.size, np.int32)
        columns[self.kept] = np.arange(size)
        columns[self.rates] = columns[self.values]
        (entries,) = np.nonzero(self._in_kept_row)
        row, column = self._entry_rows[entries], columns[self.full.indices[entries]]
        graph = sparse.csr_array((np.ones(len(row), bool), (row, column)), (size, size))
        graph = (graph + graph.T).tocsr()
        graph.sort_indices()
        pattern = SparsityPattern(graph.indptr, graph.indices)
        places = pattern.matrix(np.arange(pattern.count)[None])
        is_free = ~(is_fixed[row] | is_fixed[column])
        targets = places[row[is_free], column[is_free]], entries[is_free]
        folding = sparse.csr_array(
            (np.ones(len(targets[0])), targets), (pattern.count, self.full.count)
        )
        return pattern, folding, places.diagonal()[is_fixed]

    @cached_property
    def _coarse_level(self) -> CoarseLevel:
        return CoarseLevel(self.elements, self._folding[0], self.is_dirichlet[self.kept])

    def linear_solver(self, is_large: bool) -> LinearSolver:
        """Return a solver for one thread's condensed matrices."""
        if is_large:
            return RecyclingSolver(self._coarse_level, projects=False)
        return LinearSolver(self._folding[0])

    def factorise(self, solver: LinearSolver, entries: np.ndarray, stage_dt: float) -> Inverse:
        """Return the inverse of a stage's full matrices (N or 1, entries), with `define`'s rows."""
        _, folding, diagonal = self._folding
        condensed = (folding @ np.where(self._is_by_rate, entries / stage_dt, entries).T).T
        condensed[:, diagonal] = np.abs(condensed).max()
        inverse = solver.factorise(np.ascontiguousarray(condensed))
        by_rates = self.full.matvec(entries * self._is_by_rate, is_sparser=True)
        is_free = ~self.is_dirichlet[self.kept]

        def solve(vectors: np.ndarray, rtol: float = 0.0) -> np.ndarray:
            result = np.zeros_like(vectors)
            result[:, self.rates] = gaps = vectors[:, self.definitions]
            right = (vectors + by_rates(result))[:, self.rows] * is_free
            result[:, self.kept] = inverse(np.ascontiguousarray(right), rtol)
            result[:, self.rates] = result[:, self.values] / stage_dt - gaps
            return result

        return solve
