"""The degrees of freedom of a problem on one mesh, and where matrix entries go."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from kacflow.engine.linear import LinearMap
from kacflow.problem.forms.weak import INTERIOR, weak_forms
from kacflow.problem.language.symbolic import ZERO
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.sparse import SparsityPattern
from kacflow.solvers.fem.terms import JacobianTerm, jacobian_terms
from kacflow.spaces.boundary import axis_dirichlet_fields, boundary_facets
from kacflow.spaces.choice import discretise
from kacflow.spaces.elements import Quadrature
from kacflow.spaces.grid import Shape


class DofMap:
    """What every batch on one mesh shares. Unknown `node * field_count + field` is a nodal value.

    Attributes:
        quadratures: The rule for `INTERIOR`, and for each key of `[boundary]` that has facets.
        size: The number of unknowns.
        dirichlet: For each Dirichlet condition, its nodes, its field's index and its value.
        is_dirichlet: Which unknowns are prescribed, (unknowns,).
        cached_inverse: A stage's length and its factorised matrix, kept from batch to batch when
            no input changes that matrix.
    """

    def __init__(self, problem: Problem, shape: Shape) -> None:
        self.problem = problem
        self.elements = discretise(problem).elements(shape)
        boundary = boundary_facets(problem, self.elements) if problem.domain.has_boundary else {}
        self.quadratures = {INTERIOR: self.elements.interior} | boundary
        self.field_count = len(problem.fields)
        self.size = self.field_count * len(self.elements.nodes)
        self.dirichlet = [
            (facets.active_nodes(), form.field, form.dirichlet[name])
            for name, facets in boundary.items()
            for form in weak_forms(problem)
            if name in form.dirichlet
        ]
        axis_nodes = np.flatnonzero(self.elements.nodes[:, 0] == 0)
        self.dirichlet += [(axis_nodes, field, ZERO) for field in axis_dirichlet_fields(problem)]
        self.is_dirichlet = np.zeros(self.size, bool)
        for nodes, field, _ in self.dirichlet:
            self.is_dirichlet[nodes * self.field_count + field] = True
        self.cached_inverse: tuple[float, LinearMap] = (np.nan, np.asarray)
        self._scatters: dict[tuple[str, int, int], sparse.csc_array] = {}
        self._unit_entries: dict[JacobianTerm, np.ndarray] = {}

    @cached_property
    def pattern(self) -> SparsityPattern:
        """Return the symmetric pattern of the Jacobian, with blocks only for coupled fields."""
        pairs = {(term.integrand.field, term.field) for term in jacobian_terms(self.problem)}
        pairs |= {(column, row) for row, column in pairs}
        pairs |= {(field, field) for field in range(self.field_count)}
        keys = np.unique([self._keys(self.elements.interior, *pair) for pair in pairs])
        return SparsityPattern(keys, self.size)

    def _keys(self, quadrature: Quadrature, row_field: int, column_field: int) -> np.ndarray:
        """Return row·size + column for each entry of each cell's matrix."""
        first = quadrature.nodes.astype(np.int64) * self.field_count
        rows, columns = (first + row_field)[:, :, None], (first + column_field)[:, None]
        return (rows * self.size + columns).ravel()

    def entries(self, term: JacobianTerm, coefficient: Any) -> np.ndarray:
        """Return the entries (N or 1, entries) of ∫ coefficient·trial·test, in the pattern's order.

        The coefficient broadcasts against (points, N). If it is uniform in space, a cached matrix
        is scaled.
        """
        coefficient = np.atleast_2d(coefficient)
        if len(coefficient) > 1:
            return self._assemble(term, coefficient)
        if term not in self._unit_entries:
            self._unit_entries[term] = self._assemble(term, np.ones((1, 1)))
        return np.asarray(coefficient.T * self._unit_entries[term])

    def _assemble(self, term: JacobianTerm, coefficient: np.ndarray) -> np.ndarray:
        integrand = term.integrand
        quadrature = self.quadratures[integrand.region]
        weighted = quadrature.weights.reshape(-1, 1) * coefficient
        cell_matrices = np.einsum(
            "cip,cjp,cpn->cijn",
            quadrature.shape_functions[integrand.test],
            quadrature.shape_functions[term.trial],
            weighted.reshape(*quadrature.weights.shape, -1),
            optimize=["einsum_path", (1, 2), (0, 1)],
        )
        scatter = self._scatter(integrand.region, integrand.field, term.field)
        return np.asarray(scatter @ cell_matrices.reshape(-1, cell_matrices.shape[-1])).T

    def _scatter(self, region: str, row_field: int, column_field: int) -> sparse.csc_array:
        """Return the matrix that sums the cells' entries into the pattern's."""
        block = region, row_field, column_field
        if block not in self._scatters:
            keys = self._keys(self.quadratures[region], row_field, column_field)
            slots = np.searchsorted(self.pattern.keys, keys)
            arrays = np.ones(len(slots)), slots, np.arange(len(slots) + 1)
            self._scatters[block] = sparse.csc_array(arrays, (len(self.pattern.keys), len(slots)))
        return self._scatters[block]

    @cached_property
    def _elimination_masks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return which entries join two free unknowns, and which are a Dirichlet diagonal."""
        rows, columns = self.pattern.rows, self.pattern.columns
        free = ~(self.is_dirichlet[rows] | self.is_dirichlet[columns])
        return free, self.is_dirichlet[rows] & (rows == columns)

    def eliminate_dirichlet(self, entries: np.ndarray) -> np.ndarray:
        """Return the entries with each prescribed unknown's row and column made diagonal.

        That keeps a matrix symmetric. It suits corrections, which are zero at those unknowns.
        """
        free, diagonal = self._elimination_masks
        return np.asarray(entries * free + diagonal * np.abs(entries).max())


dof_map_of = lru_cache(maxsize=6)(DofMap)
