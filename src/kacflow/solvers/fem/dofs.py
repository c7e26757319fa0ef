"""The degrees of freedom of a problem on one mesh, and all that its batches share."""

import copy
import math
import threading
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np

from kacflow.defaults import fem as defaults
from kacflow.geometry.mesh import Mesh
from kacflow.problem.forms.flux import is_coupled, multipliers
from kacflow.problem.forms.matching import rate_fields
from kacflow.problem.forms.weak import INTERIOR, Integrand, contact_region, weak_forms
from kacflow.problem.language.symbolic import ZERO, names_in, normal
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.affine import affine_form
from kacflow.solvers.fem.condensed import CondensedRates
from kacflow.solvers.fem.constraints import ConstrainedSolver, Constraints
from kacflow.solvers.fem.linear import Inverse, LinearSolver, RecyclingSolver
from kacflow.solvers.fem.scatter import MatrixScatter
from kacflow.solvers.fem.sparse import SparsityPattern
from kacflow.solvers.fem.terms import JacobianTerm, jacobian_terms
from kacflow.solvers.fem.ties import mean_normals
from kacflow.solvers.fem.two_level import CoarseLevel
from kacflow.solvers.fem.weighted_sum import WeightedSum
from kacflow.spaces.boundary import axis_dirichlet_fields, facet_masks
from kacflow.spaces.choice import discretise
from kacflow.spaces.elements import ElementEvaluator, FiniteElements
from kacflow.spaces.grid import Shape
from kacflow.spaces.quadrature import Quadrature
from kacflow.spaces.source_rules import fixed_source_rules

# The cached properties of a `DofMap` that change when the mesh's points move.
_GEOMETRIC = (
    "scatter",
    "constraints",
    "dirichlet_normals",
    "fixed_matrices",
    "fixed_loads",
    "probe_load",
)


def is_large(problem: Problem, shape: Shape) -> bool:
    """Return whether a level is in 3D, with so many unknowns that each solve is dear."""
    unknowns = len(problem.fields) * math.prod(shape)
    return len(problem.domain.axes) == 3 and unknowns > defaults.MAX_SMALL_UNKNOWNS


class DofMap:
    """What every batch on one mesh shares. Unknown `node * field_count + field` is a nodal value.

    Attributes:
        boundary: The rule for each key of `[boundary]` that has facets.
        quadratures: Those, and the rules for `INTERIOR`, each contact and each fixed source.
        size: The number of unknowns.
        is_large: See the function of that name.
        dirichlet: For each Dirichlet condition, its nodes, its field's index and its value.
        is_dirichlet: Which unknowns are prescribed, (unknowns,).
        cached_inverse: A stage's length and its factorised matrix, kept from batch to batch when
            no input changes that matrix.
    """

    def __init__(self, problem: Problem, shape: Shape) -> None:
        self.problem = problem
        elements = discretise(problem).elements(shape)
        self._facet_masks = facet_masks(problem, elements) if problem.domain.has_boundary else {}
        self._original: DofMap | None = None
        self._place(elements)
        self.field_count = len(problem.fields)
        self.size = self.field_count * elements.node_count
        self.is_large = is_large(problem, shape)
        self.dirichlet = [
            (facets.active_nodes(), form.field, form.dirichlet[name])
            for name, facets in self.boundary.items()
            for form in weak_forms(problem)
            if name in form.dirichlet
        ]
        axis_nodes = np.flatnonzero(elements.nodes[:, 0] == 0)
        self.dirichlet += [(axis_nodes, field, ZERO) for field in axis_dirichlet_fields(problem)]
        self.is_dirichlet = np.zeros(self.size, bool)
        for nodes, field, _ in self.dirichlet:
            self.is_dirichlet[nodes * self.field_count + field] = True
        self.cached_inverse: tuple[float, Inverse, np.ndarray | None] | None = None

    def _place(self, elements: FiniteElements) -> None:
        self.elements = elements
        self.boundary: dict[str, Quadrature] = {
            name: elements.boundary[mask] for name, mask in self._facet_masks.items()
        }
        contacts = {contact_region(name): rule for name, rule in elements.contacts.items()}
        interior = elements.interior
        if self._original:
            interior = replace(interior, is_reused=False)
        self.quadratures = {INTERIOR: interior} | self.boundary | contacts
        if self.problem.sources:
            self.quadratures |= fixed_source_rules(self.problem, elements)

    def moved(self, mesh: Mesh) -> "DofMap":
        """Return the map on a mesh with the same cells and other points.

        It shares all that depends only on how the cells are joined.
        """
        moved = copy.copy(self)
        for name in _GEOMETRIC:
            vars(moved).pop(name, None)
        moved._original, moved.cached_inverse = self._original or self, None
        moved._place(replace(self.elements, mesh=mesh))
        return moved

    @cached_property
    def constraints(self) -> Constraints | None:
        """What confines the unknowns beyond Dirichlet conditions, if anything does."""
        has_ties = any(
            name in form.ties for form in weak_forms(self.problem) for name in self.boundary
        )
        if not (has_ties or multipliers(self.problem)):
            return None
        like = self._original.constraints if self._original else None
        return Constraints(self.problem, self.elements, self.boundary, self.is_dirichlet, like)

    @cached_property
    def condensed(self) -> CondensedRates | None:
        """What eliminates each rate v = u_t from a stage, if there are any and it can."""
        if self._original:
            return self._original.condensed
        if self.constraints or not (is_coupled(self.problem) and rate_fields(self.problem)):
            return None
        rates = CondensedRates(self.problem, self.elements, self.pattern, self.is_dirichlet)
        return rates if rates.is_sound else None

    @cached_property
    def dirichlet_normals(self) -> list[dict[str, np.ndarray]]:
        """For each of `dirichlet`, the normal's components (nodes, 1), if its value has them."""
        names, found = [normal(axis).name for axis in self.problem.domain.axes], []
        rules = [
            r
            for name, r in self.boundary.items()
            for f in weak_forms(self.problem)
            if name in f.dirichlet
        ]
        for (_, _, value), rule in zip_longest(self.dirichlet, rules):
            is_used = names_in(value) & set(names)
            found.append(
                dict(zip(names, mean_normals(rule).T[..., None], strict=True)) if is_used else {}
            )
        return found

    @cached_property
    def scatter(self) -> MatrixScatter:
        """What assembles the Jacobians. They have blocks only for coupled fields."""
        if self._original:
            return self._original.scatter.moved(self.quadratures)
        coupled = np.eye(self.field_count, dtype=bool)
        for term in jacobian_terms(self.problem):
            coupled[term.integrand.field, term.field] = True
        return MatrixScatter(self.quadratures, coupled | coupled.T)

    @property
    def pattern(self) -> SparsityPattern:
        """The symmetric pattern of the Jacobians."""
        return self.scatter.pattern

    @cached_property
    def fixed_matrices(self) -> tuple[WeightedSum, WeightedSum]:
        """The entries of each stiffness matrix and of each mass matrix of `affine_form`."""

        def entries(terms: list[JacobianTerm]) -> np.ndarray:
            values = self._at_points([term.integrand.region for term in terms], terms)
            return np.asarray(self.scatter.entries(values)[0])

        form = affine_form(self.problem)
        stiffness, mass = (
            WeightedSum(self.pattern.count, ((weight, entries(t)) for weight, t in terms.items()))
            for terms in (form.stiffness, form.mass)
        )
        return stiffness, mass

    @cached_property
    def fixed_loads(self) -> WeightedSum:
        """Each load vector of `affine_form`, (unknowns,)."""

        def load(terms: list[Integrand]) -> np.ndarray:
            values = self._at_points([term.region for term in terms], terms)
            return np.asarray(self.integrate(values, 1)[0])

        loads = affine_form(self.problem).load
        return WeightedSum(self.size, ((weight, load(terms)) for weight, terms in loads.items()))

    def _at_points(self, regions: list[str], terms: list[Any]) -> list[tuple[Any, Any]]:
        """Return each term whose region is on this mesh, with its value at the region's points."""
        evaluators = {
            region: ElementEvaluator(self.elements, rule, {}, {})
            for region, rule in self.quadratures.items()
        }
        pairs = zip(regions, terms, strict=True)
        return [(term, evaluators[r](term.value)) for r, term in pairs if r in evaluators]

    def integrate(self, integrands: Iterable[tuple[Integrand, Any]], count: int) -> np.ndarray:
        """Return the sum (count, unknowns) of the integrals against every shape function.

        Each integrand comes with its values, which broadcast against (points, count).
        """
        total = np.zeros((self.elements.node_count, self.field_count, count))
        for integrand, values in integrands:
            integral = self.quadratures[integrand.region].integrals[integrand.test]
            columns = np.atleast_2d(values)
            at_points = np.broadcast_to(columns, (integral.shape[1], columns.shape[1]))
            total[:, integrand.field] += integral @ at_points
        return total.reshape(self.size, count).T

    @cached_property
    def probe_load(self) -> np.ndarray:
        """A smooth positive load (unknowns,) with no symmetry, so that it excites every mode."""
        cells, intervals = self.quadratures[INTERIOR], self.problem.domain.intervals
        phases = [(cells.columns[a] - span.low) / span.length for a, span in intervals.items()]
        load = np.exp(sum((1 + math.sqrt(2 + i)) * phase for i, phase in enumerate(phases)))
        loads = (cells.integrals[0] @ load * np.sqrt(1 + np.arange(self.field_count))).ravel()
        return np.asarray(loads * ~self.is_dirichlet)

    @cached_property
    def _dirichlet_entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The entries in a prescribed unknown's row or column, and those on its diagonal."""
        if self._original:
            return self._original._dirichlet_entries
        pattern = self.pattern
        in_row = self.is_dirichlet.repeat(np.diff(pattern.indptr))
        cut = np.flatnonzero(in_row | self.is_dirichlet[pattern.indices])
        rows = np.searchsorted(pattern.indptr, cut, side="right") - 1
        return cut, cut[rows == pattern.indices[cut]]

    def eliminate_dirichlet(self, entries: np.ndarray) -> np.ndarray:
        """Return the entries with each prescribed unknown's row and column made diagonal.

        That keeps a matrix symmetric. It suits corrections, which are zero at those unknowns.
        """
        if not self.is_dirichlet.any():
            return entries
        (cut, diagonal), result = self._dirichlet_entries, entries.copy()
        result[:, cut] = 0
        result[:, diagonal] = max(entries.max(), -entries.min())
        return result

    @cached_property
    def entry_blocks(self) -> np.ndarray:
        """Each entry's block of the matrix, as row field * field_count + column field."""
        if self._original:
            return self._original.entry_blocks
        count, pattern = self.field_count, self.pattern
        fields = (np.arange(self.size) % count).astype(np.min_scalar_type(count**2))
        return np.asarray(count * fields.repeat(np.diff(pattern.indptr)) + fields[pattern.indices])

    @cached_property
    def _coarse_level(self) -> CoarseLevel:
        if self._original:
            return self._original._coarse_level
        return CoarseLevel(self.elements, self.pattern, self.is_dirichlet)

    def linear_solver(self, projects: bool = False) -> LinearSolver:
        """Return a solver for one thread's matrices, which have been through `eliminate_dirichlet`.

        `projects` says that the solutions will resemble each other.
        """
        if self.constraints:
            return ConstrainedSolver(self.pattern, self.constraints)
        if self.is_large:
            return RecyclingSolver(self._coarse_level, projects)
        return LinearSolver(self.pattern)


_lock = threading.Lock()
_recent: dict[tuple[Problem, Shape], DofMap] = {}


def dof_map_of(problem: Problem, shape: Shape) -> DofMap:
    """Return the map of a level. The latest few are kept, as far as memory allows."""
    with _lock:
        dofs = _recent.pop((problem, shape), None) or DofMap(problem, shape)
        _recent[problem, shape] = dofs
        while len(_recent) > 1 and (
            len(_recent) > defaults.MAX_KEPT_LEVELS
            or sum(each.size for each in _recent.values()) > defaults.MAX_KEPT_UNKNOWNS
        ):
            del _recent[next(iter(_recent))]
        return dofs
