"""Quadratic finite elements on one mesh, as plain arrays. scikit-fem gives the shape functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg, splu
from sympy import Derivative, Expr
from sympy.core.function import AppliedUndef

from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import expand_derivatives, normal
from kacflow.spaces.evaluate import Evaluator

_EXACT_DEGREE = 5  # of the quadrature: enough for a product of two quadratics
_NEWTON_STEPS = 8


@dataclass(frozen=True, eq=False)
class Quadrature:
    """A quadrature rule on cells or on facets, with the shape functions at its points.

    Values at all of its points are (cells·points, N), and nodal values (nodes, N), for N samples.
    The weights are in the domain's units, times the radius to its power if there is a symmetry.
    """

    axes: tuple[str, ...]
    node_count: int  # in the whole mesh
    nodes: np.ndarray  # (cells, cell nodes)
    # (1 + axes, cells, cell nodes, points): the values, and then the derivative along each axis.
    shape_functions: np.ndarray
    weights: np.ndarray  # (cells, points)
    points: dict[str, np.ndarray]  # (cells, points): coordinates, and on facets the normal

    def __getitem__(self, cells: np.ndarray) -> "Quadrature":
        """Return the rule on some of the cells."""
        points = {name: values[cells] for name, values in self.points.items()}
        arrays = self.nodes[cells], self.shape_functions[:, cells], self.weights[cells]
        return Quadrature(self.axes, self.node_count, *arrays, points)

    @cached_property
    def operators(self) -> list[sparse.csr_array]:
        """Matrices from nodes to points: the value, and then the derivative along each axis."""
        cells, cell_nodes, points = self.shape_functions.shape[1:]
        columns = np.repeat(self.nodes, points, axis=0).ravel()
        starts = np.arange(cells * points + 1) * cell_nodes
        shape = (cells * points, self.node_count)
        return [
            sparse.csr_array((s.mT.ravel(), columns, starts), shape) for s in self.shape_functions
        ]

    @cached_property
    def integrals(self) -> list[sparse.csr_array]:
        """Matrices from points to nodes: ∫f·φᵢ, and then ∫f·∂φᵢ along each axis."""
        return [(operator * self.weights.reshape(-1, 1)).T.tocsr() for operator in self.operators]

    def active_nodes(self) -> np.ndarray:
        """Return the nodes whose shape functions do not vanish on these cells or facets."""
        return np.unique(self.nodes[np.abs(self.shape_functions[0]).max(axis=-1) > 1e-4])

    def centres(self) -> np.ndarray:
        """Return (facets, axes): the middle of each facet, where every rule has a point."""
        return np.stack([self.points[a][:, self.weights.shape[1] // 2] for a in self.axes], axis=1)

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The `points` as columns, (cells·points, 1), which broadcast against the samples."""
        return {name: values.reshape(-1, 1) for name, values in self.points.items()}


@dataclass(frozen=True, eq=False)
class FiniteElements:
    """Quadratic Lagrange elements on one mesh, with quadrature on its cells and boundary."""

    domain: Domain
    nodes: np.ndarray  # (nodes, axes)
    interior: Quadrature
    boundary: Quadrature
    mesh: Any  # scikit-fem's, of the unit box

    @classmethod
    def from_mesh(
        cls,
        domain: Domain,
        mesh: Any,
        element: Any,
        nodes: np.ndarray,
        node_at: Callable[[np.ndarray], np.ndarray],
    ) -> "FiniteElements":
        """Build the elements on a scikit-fem mesh of the unit box.

        Args:
            domain: What the unit box is stretched to.
            mesh: The scikit-fem mesh.
            element: Its quadratic element.
            nodes: The nodes in the domain, (nodes, axes). Opposite periodic sides share theirs.
            node_at: Returns the index into `nodes` of points (points, axes) in the unit box.
        """
        from skfem import Basis, FacetBasis

        cells = Basis(mesh, element, intorder=_EXACT_DEGREE)
        node_of_dof = node_at(cells.doflocs.T)
        facets = FacetBasis(mesh, element, _lenient_mapping(mesh), intorder=_EXACT_DEGREE)
        interior, boundary = (
            _quadrature(domain, b, node_of_dof, len(nodes)) for b in (cells, facets)
        )
        return cls(domain, nodes, interior, boundary, mesh)

    def of_degree(self, degree: int) -> tuple[Quadrature, Quadrature]:
        """Return quadrature on the cells and the facets, for continuous elements of this degree.

        In 3D the degree is always 2. On a line or a rectangle the shape functions are integrated
        Legendre polynomials. They do not wrap around a periodic axis.
        """
        import skfem

        def element() -> Any:
            if isinstance(self.mesh, skfem.MeshTri1):
                return (skfem.ElementTriP2, skfem.ElementTriP3, skfem.ElementTriP4)[degree - 2]()
            kinds = {1: skfem.ElementLinePp, 2: skfem.ElementQuadP}
            return (
                kinds[self.mesh.dim()](degree) if self.mesh.dim() in kinds else skfem.ElementHex2()
            )

        # Higher degrees on triangles need each cell's corners in rising order.
        mesh, exact = _with_sorted_corners(self.mesh), 2 * degree + 1
        cells = skfem.Basis(mesh, element(), intorder=exact)
        facets = skfem.FacetBasis(mesh, element(), _lenient_mapping(mesh), intorder=exact)
        interior, boundary = (
            _quadrature(self.domain, b, np.arange(cells.N), cells.N) for b in (cells, facets)
        )
        return interior, boundary

    @cached_property
    def mass(self) -> sparse.csr_array:
        """The mass matrix, ∫φᵢ·φⱼ."""
        return self.interior.integrals[0] @ self.interior.operators[0]

    @cached_property
    def _mass_factors(self) -> Any:
        return splu(self.mass.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0)

    def project(self, values: np.ndarray) -> np.ndarray:
        """Return (nodes, N): the L² projection of values at the interior's quadrature points."""
        loads = self.interior.integrals[0] @ np.broadcast_to(
            values, (self.interior.weights.size, np.shape(values)[-1])
        )
        if len(self.domain.axes) < 3:
            return np.asarray(self._mass_factors.solve(loads))
        jacobi = sparse.diags_array(1 / self.mass.diagonal())
        return np.stack(
            [cg(self.mass, load, rtol=1e-13, maxiter=200, M=jacobi)[0] for load in loads.T], axis=1
        )

    def differentiate(self, values: np.ndarray, axis: str) -> np.ndarray:
        """Return (nodes, N): the L² projection of nodal functions' derivative along an axis."""
        return self.project(self.interior.operators[1 + self.domain.axes.index(axis)] @ values)


class ElementEvaluator(Evaluator):
    """Evaluates expressions at a quadrature's points, as (cells·points, N).

    `functions` holds nodal values (nodes, N) by name, and `values` everything else.
    """

    def __init__(
        self,
        elements: FiniteElements,
        quadrature: Quadrature,
        values: Mapping[Any, Any],
        functions: Mapping[str, np.ndarray],
        xp: Any = np,
    ) -> None:
        super().__init__({**quadrature.columns, **values}, xp)
        self.elements, self.quadrature, self.functions = elements, quadrature, functions

    def _quantity(self, quantity: Expr) -> Any:
        if isinstance(quantity, Derivative) and not isinstance(quantity.expr, AppliedUndef):
            return self(expand_derivatives(quantity))
        if isinstance(quantity, AppliedUndef):
            return self.quadrature.operators[0] @ self.functions[quantity.name]
        if not isinstance(quantity, Derivative) or quantity.expr.name not in self.functions:
            return super()._quantity(quantity)
        *earlier, last = (axis.name for axis in quantity.variables)
        values = self.functions[quantity.expr.name]
        for axis in earlier:
            values = self.elements.differentiate(values, axis)
        return self.quadrature.operators[1 + self.quadrature.axes.index(last)] @ values


def _lenient_mapping(mesh: Any) -> Any:
    """Return the mesh's mapping, with an inverse that takes a fixed number of Newton steps.

    scikit-fem's own inverse gives up on cells that are very small or strongly curved.
    """
    from skfem import MappingIsoparametric

    def inverse(points: np.ndarray, tind: np.ndarray) -> np.ndarray:
        local = np.full(points.shape, 1 / 3)
        for _ in range(_NEWTON_STEPS):
            misfit = points - mapping.F(local, tind)
            step = np.einsum("ijcp,jcp->icp", mapping.invDF(local, tind), misfit)
            local = local + step.clip(-0.4, 0.4)
        return local

    if isinstance(mapping := mesh.mapping(), MappingIsoparametric):
        mapping.invF = inverse
    return mapping


def _with_sorted_corners(mesh: Any) -> Any:
    from skfem import MeshTri2

    # Edges, and so the nodes in their middles, are numbered by their corners in any order.
    return replace(mesh, t=np.sort(mesh.t, axis=0)) if isinstance(mesh, MeshTri2) else mesh


def _quadrature(domain: Domain, basis: Any, node_of_dof: np.ndarray, node_count: int) -> Quadrature:
    """Convert a scikit-fem basis on the unit box to a rule on the domain."""
    lengths, origins = (np.reshape(v, (-1, 1, 1)) for v in (domain.lengths, domain.origins))
    shapes = [np.concatenate([np.asarray(f)[None], f.grad / lengths]) for f, *_ in basis.basis]
    coordinates = origins + lengths * np.asarray(basis.global_coordinates())
    points = dict(zip(domain.axes, coordinates, strict=True))
    weights = basis.dx * np.prod(lengths) * np.abs(coordinates[0]) ** domain.radial_power
    if hasattr(basis, "normals"):
        stretched = np.asarray(basis.normals) / lengths
        stretch = np.linalg.norm(stretched, axis=0)
        weights = weights * stretch
        points |= {normal(a).name: n for a, n in zip(domain.axes, stretched / stretch, strict=True)}
    nodes = node_of_dof[basis.element_dofs.T]
    return Quadrature(domain.axes, node_count, nodes, np.stack(shapes, axis=2), weights, points)
