"""Evaluating the terms of `boundary_terms` on a mesh, in NumPy or JAX."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg
from sympy import Expr

from kacflow.numerics.jax_sparse import EllMatrix
from kacflow.outputs.boundary_terms import BoundaryTerm, BoundaryTest, Kind, held_keys
from kacflow.outputs.quadrature import quadrature_for, rule_at_nodes
from kacflow.problem.forms.weak import INTERIOR, contact_region, weak_forms
from kacflow.problem.language.symbolic import ZERO, Mean, function, slope_of
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import axis_dirichlet_fields, condition_masks
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.elements import ElementEvaluator, FiniteElements, Quadrature
from kacflow.spaces.grid import Shape
from kacflow.spaces.source_rules import fixed_source_rules

_TEST = "test function"


class Solutions(Protocol):
    """What is needed here of `Snapshots`."""

    problem: Problem
    discretisation: Discretisation
    shape: Shape
    count: int
    xp: Any

    def values_on(self, quadrature: Quadrature, expression: Expr, **functions: Any) -> Any:
        """Return (points, count), given any further nodal functions (count, *shape)."""

    def weights_of(self, quadrature: Quadrature) -> Any:
        """Return (points, count or 1)."""


def boundary_correction(
    solutions: Solutions, reduction: Expr, terms: Iterable[BoundaryTerm], at_junctions: bool = False
) -> Any:
    """Return (count,): the sum of these terms of a reduction, or 0 where that is not finite.

    With `at_junctions`, it is the part from the facets that meet prescribed ones outside the piece.
    """
    problem, xp = solutions.problem, solutions.xp
    elements = solutions.discretisation.elements(solutions.shape)
    v = function(_TEST, problem.domain.axes)
    derivatives = [v, *(slope_of(v, axis) for axis in problem.domain.axes)]
    groups: dict[BoundaryTest | None, dict[tuple[Kind, str], Expr]] = {}
    for kind, region, value, test, derivative in terms:
        group = groups.setdefault(test, {})
        factor = derivatives[derivative] if kind is Kind.RESIDUAL else 1
        group[kind, region] = group.get((kind, region), ZERO) + factor * value

    def integral(rule: Quadrature | None, integrand: Expr, **functions: Any) -> Any:
        if rule is None:
            return 0.0
        values = solutions.values_on(rule, integrand, **functions)
        return (solutions.weights_of(rule) * values).sum(axis=0)

    total = xp.zeros(solutions.count)
    for (_, region), integrand in groups.pop(None, {}).items():
        if not at_junctions:
            total += integral(_facets_in_piece(reduction, problem, elements).get(region), integrand)
    for test, group in groups.items():
        assert test is not None
        piece = _prescribed_piece(reduction, test, problem, elements, at_junctions)
        if not piece.is_present:
            continue
        nodal = {_TEST: piece.test_values(solutions)}
        for (kind, region), integrand in group.items():
            if kind is Kind.RESIDUAL:
                total += integral(piece.rules.get(region), integrand, **nodal)
            elif region in piece.storage:
                rule, masses = piece.storage[region]
                total += masses @ solutions.values_on(rule, integrand)
    if isinstance(reduction, Mean):
        total /= solutions.weights_of(quadrature_for(reduction, problem, elements)[0]).sum(axis=0)
    # A network's field may leave the range in which a source is real.
    return xp.where(xp.isfinite(total), total, 0)


def _by_key(rule: Quadrature, problem: Problem) -> dict[str, np.ndarray]:
    """Return (facets,) for each key of `[boundary]`: which of a rule's are under it."""
    return condition_masks(problem, rule.centres())[1]


@lru_cache(maxsize=8)
def _facets_in_piece(
    reduction: Expr, problem: Problem, elements: FiniteElements
) -> dict[str, Quadrature]:
    rule = quadrature_for(reduction, problem, elements)[0]
    rules = {key: rule[mask] for key, mask in _by_key(rule, problem).items() if mask.any()}
    for region, source in fixed_source_rules(problem, elements).items():
        if (is_on_piece := np.isin(source.cells, rule.cells)).any():
            rules[region] = source[is_on_piece]
    return rules


@dataclass(frozen=True, eq=False)
class _PrescribedPiece:
    """The facets of a reduction's piece on which a field is prescribed, and their test function."""

    reduction: Expr
    test: BoundaryTest
    problem: Problem
    elements: FiniteElements
    at_junctions: bool  # whether to keep only the facets that touch prescribed ones outside it

    @property
    def is_present(self) -> bool:
        return len(self._facets.cells) > 0

    def _prescribed(self, rule: Quadrature) -> Quadrature:
        form, masks = weak_forms(self.problem)[self.test.field], _by_key(rule, self.problem)
        return rule[np.any([masks[key] for key in held_keys(form)], axis=0)]

    @cached_property
    def _facets(self) -> Quadrature:
        facets = self._prescribed(quadrature_for(self.reduction, self.problem, self.elements)[0])
        if not (self.at_junctions and len(facets.cells)):
            return facets
        is_shared = self._shares(facets).sum(axis=1) < 1 - 1e-9
        return facets[is_shared[self._nodes_of(facets)].any(axis=1)]

    def _nodes_of(self, facets: Quadrature) -> np.ndarray:
        slots = self.elements.element.facet_nodes[facets.sides]
        return np.take_along_axis(facets.nodes, slots, axis=1)

    @cached_property
    def _at_nodes(self) -> Quadrature:
        return rule_at_nodes(self._facets, self.elements)

    @cached_property
    def _boundary(self) -> dict[str, Quadrature]:
        rule = self.elements.boundary
        return {key: rule[mask] for key, mask in _by_key(rule, self.problem).items() if mask.any()}

    @cached_property
    def _measures(self) -> np.ndarray:
        """The measure (nodes,) of the facets around each node on which the field is prescribed."""
        return np.asarray(self._incidence(self._prescribed(self.elements.boundary)).sum(axis=1))

    def _incidence(self, facets: Quadrature) -> sparse.csr_array:
        """Return (nodes, facets·facet nodes): each facet's measure, at each of its nodes."""
        by_facet = self._nodes_of(facets)
        nodes, measures = by_facet.ravel(), facets.weights.sum(axis=1).repeat(by_facet.shape[1])
        shape = self.elements.node_count, len(nodes)
        return sparse.csr_array((measures, (nodes, np.arange(len(nodes)))), shape)

    def _shares(self, facets: Quadrature) -> sparse.csr_array:
        """Return `_incidence` as a fraction of `_measures`.

        Two pieces that meet share a node's residual so, and their fluxes add up to the whole.
        """
        inverses = 1 / np.where(self._measures > 0, self._measures, np.inf)
        return sparse.csr_array(sparse.diags_array(inverses) @ self._incidence(facets))

    @cached_property
    def _to_nodes(self) -> sparse.csr_array:
        return self._shares(self._facets)

    @cached_property
    def rules(self) -> dict[str, Quadrature]:
        """The rule for each region, on the rows where the test function is not zero."""
        elements = self.elements
        contacts = {contact_region(name): rule for name, rule in elements.contacts.items()}
        rules = {INTERIOR: elements.interior} | self._boundary | contacts
        rules |= fixed_source_rules(self.problem, elements)
        if self.test.capacity != 0:
            return rules
        is_on_wall = np.diff(self._to_nodes.indptr) > 0
        rows = {region: is_on_wall[rule.nodes].any(axis=1) for region, rule in rules.items()}
        return {region: rules[region][each] for region, each in rows.items() if each.any()}

    def test_values(self, solutions: Solutions) -> Any:
        """Return the test function, (count, *shape)."""
        xp, shape = solutions.xp, solutions.shape
        if self.test.capacity != 0:
            return xp.broadcast_to(self._orthogonal.reshape(shape), (solutions.count, *shape))
        matrix = self._to_nodes if xp is np else EllMatrix.from_csr(self._to_nodes)
        weights = solutions.values_on(self._at_nodes, self.test.weight)
        return (matrix @ weights).T.reshape(-1, *shape)

    def _of_position(self, rule: Quadrature, expression: Expr) -> np.ndarray:
        values = ElementEvaluator(self.elements, rule, {}, {})(expression)
        return np.broadcast_to(values, (rule.weights.size, 1))

    @cached_property
    def _mass(self) -> sparse.csr_array:
        cells = self.elements.interior
        return cells.matrix([(0, 0, self._of_position(cells, self.test.capacity))])

    @cached_property
    def _orthogonal(self) -> np.ndarray:
        """The test function (nodes,), orthogonal to the shape functions of the free nodes."""
        values = self._to_nodes @ self._of_position(self._at_nodes, self.test.weight)[:, 0]
        is_free = self._measures == 0
        if self.test.field in axis_dirichlet_fields(self.problem):
            is_free &= self.elements.nodes[:, 0] != 0
        is_free &= self._mass.diagonal() != 0
        rows = self._mass[is_free]
        scaling = sparse.diags_array(np.abs(self._mass.diagonal()[is_free]) ** -0.5)
        matrix, load = scaling @ rows[:, is_free] @ scaling, scaling @ (rows @ values)
        values[is_free] = -scaling @ cg(matrix, load, rtol=1e-14, maxiter=500)[0]
        return np.asarray(values)

    @cached_property
    def storage(self) -> dict[str, tuple[Quadrature, np.ndarray]]:
        """For each key with prescribed values: its nodes as a rule, and their ∫capacity·φ·v."""
        masses = self._mass @ self._orthogonal * self.problem.domain.solid_angle
        return {
            key: (rule_at_nodes(facets, self.elements), masses @ self._shares(facets))
            for key, facets in self._boundary.items()
            if key in weak_forms(self.problem)[self.test.field].dirichlet
        }


_prescribed_piece = lru_cache(maxsize=16)(_PrescribedPiece)
