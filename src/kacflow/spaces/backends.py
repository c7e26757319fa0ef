"""The linear maps of a discretisation, applied to NumPy arrays or to JAX's.

Interpolation, quadrature and projection are constant matrices, which are built on the host. Code
that is written against an `ArrayBackend` therefore serves both the classical solvers, in NumPy,
and a differentiable model, in JAX.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
import sympy
from jax import Array
from scipy import sparse
from sympy import Derivative, Expr

from kacflow.numerics.jax_sparse import EllMatrix, apply_matrix, chebyshev_solve, constant
from kacflow.numerics.namespace import is_traced
from kacflow.problem.evaluate import Evaluator, split_quotient
from kacflow.problem.language.symbolic import names_in
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.elements import ElementEvaluator, FiniteElements, Quadrature
from kacflow.spaces.fourier.interpolation import interpolation_matrix
from kacflow.spaces.grid import Shape
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.lagrange.unstructured import UnstructuredDiscretisation
from kacflow.spaces.points import Points


class ArrayBackend:
    """The NumPy backend, which calls the discretisation's own methods.

    Nodal values are (..., *shape), except where a method takes finite elements.
    """

    xp: Any = np

    def interpolate(self, discretisation: Discretisation, values: Any, points: Points) -> Any:
        """Evaluate functions at any points of the domain, as (..., *points.shape)."""
        return discretisation.interpolate(values, points)

    def sample(self, discretisation: Discretisation, values: Any, shape: Shape) -> Any:
        """Evaluate functions at the nodes of another level, as (..., *shape)."""
        return discretisation.sample(values, shape)

    def evaluate_at_nodes(
        self,
        discretisation: Discretisation,
        shape: Shape,
        values: Mapping[Any, Any],
        expression: Expr,
    ) -> Any:
        """Evaluate an expression of `values`, which broadcast against `shape`, at the nodes."""
        return discretisation.evaluator(shape, values)(expression)

    def evaluate_at_quadrature(
        self,
        elements: FiniteElements,
        quadrature: Quadrature,
        numbers: Mapping[Any, Any],
        functions: Mapping[str, Any],
        expression: Expr,
    ) -> Any:
        """Evaluate an expression of numbers (N,) and functions (nodes, N), as (points, N)."""
        return ElementEvaluator(elements, quadrature, numbers, functions)(expression)

    def project(self, elements: FiniteElements, values: Any) -> Any:
        """Return the L² projection (nodes, N) of values (points, N) in the cells."""
        return elements.project(values)

    def average_at_nodes(self, elements: FiniteElements, values: Any) -> Any:
        """Return (nodes, N): the mean of the cells' own values there, (cells·cell nodes, N)."""
        nodes = elements.cell_nodes.ravel()
        sums = [np.bincount(nodes, column) for column in values.T]
        return np.transpose(sums / np.bincount(nodes))


class JaxBackend(ArrayBackend):
    """The same maps as pure functions of JAX arrays, in JAX's current precision."""

    xp = jnp

    def interpolate(self, discretisation: Discretisation, values: Any, points: Points) -> Array:
        """Evaluate functions at concrete points. At the nodes themselves it does nothing."""
        shape = discretisation.shape_of(values)
        if _same_points(discretisation.points(shape), points):
            return jnp.asarray(values)
        leading = values.shape[: -len(shape)]
        if isinstance(discretisation, UnstructuredDiscretisation):
            matrix = discretisation.interpolation_matrix(shape, points)
            return apply_matrix(matrix, values, -1).reshape(*leading, *points.shape)
        factors = _axis_matrices(discretisation, shape, points)
        if not points.scattered:
            for axis, factor in enumerate(factors, -len(shape)):
                values = apply_matrix(factor, values, axis)
            return jnp.asarray(values)
        if sparse.issparse(factors[0]):
            return apply_matrix(_row_wise_kronecker(factors), values.reshape(*leading, -1), -1)
        values = apply_matrix(factors[-1], values, -1)
        for factor in reversed(factors[:-1]):
            values = jnp.sum(values * factor.T, axis=-2)
        return jnp.asarray(values)

    def sample(self, discretisation: Discretisation, values: Any, shape: Shape) -> Array:
        """Evaluate functions at the nodes of another level: by FFT, on a finer periodic grid."""
        if discretisation.is_spectral and np.less_equal(values.shape[-len(shape) :], shape).all():
            return jnp.asarray(discretisation.resize(values, shape))
        return self.interpolate(discretisation, values, discretisation.points(shape))

    def evaluate_at_nodes(
        self,
        discretisation: Discretisation,
        shape: Shape,
        values: Mapping[Any, Any],
        expression: Expr,
    ) -> Any:
        """Evaluate an expression at the nodes. On elements, each derivative is projected."""
        coordinates = discretisation.points(shape).meshgrid()
        known = {**quotient_limits(expression, coordinates), **values}
        for part in sympy.postorder_traversal(expression):
            if isinstance(part, Derivative) and not discretisation.is_spectral:
                operand = discretisation.evaluator(shape, known, jnp)(part.expr)
                known[part] = _differentiate(discretisation, shape, operand, part.variables)
        return discretisation.evaluator(shape, known, jnp)(expression)

    def evaluate_at_quadrature(
        self,
        elements: FiniteElements,
        quadrature: Quadrature,
        numbers: Mapping[Any, Any],
        functions: Mapping[str, Any],
        expression: Expr,
    ) -> Any:
        """Evaluate an expression at a quadrature's points, from the reference shape functions."""
        known = {**quotient_limits(expression, quadrature.columns), **numbers}
        mesh: Any = _jax_elements(elements)
        rule: Any = mesh.interior if quadrature is elements.interior else _JaxQuadrature(quadrature)
        return ElementEvaluator(mesh, rule, known, functions, jnp)(expression)

    def project(self, elements: FiniteElements, values: Any) -> Array:
        """Return the L² projection, by Chebyshev iteration on the mass matrix."""
        return _jax_elements(elements).project(values)

    def average_at_nodes(self, elements: FiniteElements, values: Any) -> Array:
        """Return the mean of the cells' own values at each node."""
        nodes = elements.cell_nodes.ravel().astype(np.int32)
        sums = jnp.zeros((elements.node_count, values.shape[1])).at[nodes].add(values)
        return sums / np.bincount(nodes)[:, None]


NUMPY = ArrayBackend()
JAX = JaxBackend()


def backend_of(*arrays: Any) -> ArrayBackend:
    """Return JAX's backend if any of these is traced, and otherwise NumPy's."""
    return JAX if is_traced(*arrays) else NUMPY


def quotient_limits(expression: Expr, coordinates: Mapping[str, np.ndarray]) -> dict[Expr, Any]:
    """Evaluate on the host each quotient of these coordinates alone, such as sin(x)/x.

    Only the NumPy evaluator takes the limit where one is 0/0.
    """
    quotients = (split_quotient(product)[0] for product in expression.atoms(sympy.Mul))
    evaluate = Evaluator(coordinates)
    return {q: evaluate(q) for q in quotients if q is not None and names_in(q) <= set(coordinates)}


@dataclass(frozen=True, eq=False)
class _JaxEvaluation:
    """The map from nodal values to one derivative at a rule's points, with no matrix.

    A matrix would be a constant of the compiled program, as large as all the shape functions.
    """

    rule: Quadrature
    derivative: int

    def __matmul__(self, nodal: Any) -> Array:
        rule, derivative = self.rule, self.derivative
        local = jnp.asarray(nodal)[rule.nodes.astype(np.int32)]
        reference = rule.reference[:, 1:] if derivative else rule.reference[:, :1]
        if rule.weights.shape[1] == 1:
            values = jnp.einsum("rdpn,rnk->rdpk", reference[rule.sides], local)
        else:
            on_every_side = jnp.einsum("sdpn,rnk->rsdpk", reference, local)
            values = on_every_side[np.arange(len(local)), constant(rule.sides)]
        if derivative:
            values = values * rule.inverse_jacobians[..., derivative - 1].mT[..., None]
        return values.sum(axis=1).reshape(rule.weights.size, -1)


class _JaxQuadrature:
    """What `ElementEvaluator` needs of a `Quadrature`, with matrices that act on JAX arrays."""

    def __init__(self, quadrature: Quadrature) -> None:
        self.axes = quadrature.axes
        self._columns = quadrature.columns
        self.operators = [_JaxEvaluation(quadrature, each) for each in range(1 + len(self.axes))]
        self.mesh, self.region_column = quadrature.mesh, quadrature.region_column

    @property
    def columns(self) -> dict[str, np.ndarray]:
        return {name: constant(values) for name, values in self._columns.items()}


class _JaxElements:
    """What `ElementEvaluator` needs of `FiniteElements`, for JAX arrays."""

    def __init__(self, elements: FiniteElements) -> None:
        self._elements = elements
        self.interior = _JaxQuadrature(elements.interior)

    @cached_property
    def _load_matrix(self) -> EllMatrix:
        return EllMatrix.from_csr(self._elements.interior.integrals[0].matrix)

    @cached_property
    def _mass_system(self) -> tuple[EllMatrix, np.ndarray, tuple[float, float]]:
        """The mass matrix M, its diagonal D, and bounds on the eigenvalues of D⁻¹M.

        Those of the cells' own mass matrices bound them, whatever the size of the mesh.
        """
        mass, cells = self._elements.mass, self._elements.interior
        local = cells.cell_matrices([(0, 0, 1.0)])[:, 0]
        roots = np.sqrt(np.diagonal(local, axis1=1, axis2=2))
        eigenvalues = np.linalg.eigvalsh(local / roots[:, None] / roots[..., None])
        bounds = float(eigenvalues.min()), float(eigenvalues.max())
        return EllMatrix.from_csr(mass), mass.diagonal(), bounds

    def project(self, values: Any) -> Array:
        shape = (self._elements.interior.weights.size, values.shape[-1])
        loads = self._load_matrix @ jnp.broadcast_to(values, shape)
        return chebyshev_solve(*self._mass_system, loads)

    def differentiate(self, values: Any, axis: str) -> Array:
        return self.project(self.interior.operators[1 + self.interior.axes.index(axis)] @ values)


_jax_elements = lru_cache(maxsize=4)(_JaxElements)


def _differentiate(
    discretisation: Discretisation, shape: Shape, values: Any, axes: tuple[Expr, ...]
) -> Array:
    """Differentiate nodal values along each of these axes in turn, and project each result."""
    values = jnp.broadcast_to(values, np.broadcast_shapes(np.shape(values), shape))
    columns = values.reshape(-1, math.prod(shape)).T
    for axis in axes:
        columns = _jax_elements(discretisation.elements(shape)).differentiate(columns, axis.name)
    return columns.T.reshape(values.shape)


def _same_points(first: Points, second: Points) -> bool:
    pairs = zip(first.coordinates.values(), second.coordinates.values(), strict=True)
    return first.shape == second.shape and all(np.array_equal(*pair) for pair in pairs)


def _axis_matrices(discretisation: Discretisation, shape: Shape, points: Points) -> list[Any]:
    """Return each axis's interpolation matrix (points, nodes): sparse, or dense for Fourier."""
    phases = points.unit_coordinates()
    if isinstance(discretisation, TensorProductDiscretisation):
        axes = zip(discretisation.lines, shape, phases, strict=True)
        return [line.interpolation_matrix(size, along) for line, size, along in axes]
    return list(map(interpolation_matrix, shape, phases))


def _row_wise_kronecker(factors: list[sparse.csr_array]) -> EllMatrix:
    """Return the matrix whose every row is the Kronecker product of that row of each factor."""
    rows = factors[0].shape[0]
    columns, entries = np.zeros((rows, 1), np.int32), np.ones((rows, 1))
    for factor in factors:
        ell = EllMatrix.from_csr(factor)
        columns = (columns[..., None] * factor.shape[1] + ell.columns[:, None]).reshape(rows, -1)
        entries = (entries[..., None] * ell.entries[:, None]).reshape(rows, -1)
    return EllMatrix(columns, entries)
