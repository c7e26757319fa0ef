"""What all meshes have in common: continuous Lagrange elements."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse
from sympy import Derivative, Expr

from kacflow.defaults.sources import CORE_RADIUS, CORE_WEIGHT
from kacflow.numerics.namespace import as_array, is_traced
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import level_sets_in
from kacflow.problem.regions import InRegion
from kacflow.spaces.discretisation import Discretisation, NamedArrays
from kacflow.spaces.elements import ElementEvaluator
from kacflow.spaces.field import Field
from kacflow.spaces.grid import Shape
from kacflow.spaces.lagrange.poles import Poles


class LagrangeDiscretisation(Discretisation):
    """Meshes of continuous functions that are polynomials in each cell."""

    is_spectral = False
    poles: Poles | None = None  # the sources whose cores have no weight in a norm

    def resolving_shape(self, values: np.ndarray, rtol: float) -> Shape:
        """Refine from the coarsest level until the batch as a whole loses little enough."""
        field, shape = Field.from_array(self, values), self.coarsest_shape
        allowed = np.linalg.norm(rtol * field.std() + 1e-13 * field.rms())
        while math.prod(shape) < math.prod(field.shape):
            if np.linalg.norm(field.distance(field.resize(shape))) <= allowed:
                return shape
            shape = self._refine_for(shape, values)
        return field.shape

    def band_rms(self, values: np.ndarray) -> np.ndarray:
        """Return a single band: the root mean square of the second differences."""
        return Field.from_array(self, values).second_differences().rms()[..., None]

    def is_in_core(self, shape: Shape) -> np.ndarray:
        """Mark the nodes in the cores of the `poles`."""
        if not self.poles:
            return super().is_in_core(shape)
        locus = self.poles.locate(self.elements(shape).mesh)
        distances = locus.distances(self.points(shape).to_array()).reshape(shape)
        return distances < CORE_RADIUS[len(self.domain.axes)]

    def _without_cores(self, weights: np.ndarray) -> np.ndarray:
        """Return a level's weights, with next to none in the cores. They sum to 1."""
        if not self.poles:
            return weights
        # The smaller a pole's cells are, the larger is the value at it.
        axes = len(self.domain.axes)
        smallness = np.minimum(1, weights / CORE_RADIUS[axes] ** axes) ** 2
        kept = np.where(self.is_in_core(weights.shape), CORE_WEIGHT * smallness * weights, weights)
        return np.asarray(kept / kept.sum())

    @abstractmethod
    def _refine_for(self, shape: Shape, values: np.ndarray) -> Shape:
        """Return a slightly finer level, which holds these functions better."""

    def evaluator(self, shape: Shape, values: Mapping[Any, Any], xp: Any = np) -> Evaluator:
        """Return an evaluator whose derivatives are L² projections onto the nodes."""
        return _LagrangeEvaluator(self, shape, values, xp)

    def project(self, expression: Expr, values: NamedArrays, shape: Shape) -> np.ndarray:
        """Return the values at the nodes, or the L² projection if the expression jumps."""
        inputs = self.broadcast_inputs(values, shape)
        if not (level_sets_in(expression) or expression.has(InRegion)):
            result = self.evaluator(shape, inputs)(expression)
            return np.broadcast_to(result, np.broadcast_shapes(np.shape(result), (1, *shape)))
        # A node on a jump would take one side's value, and so misplace the jump.
        elements = self.elements(shape)
        scalars = {name: array for name, array in values.items() if array.ndim == 1}
        functions = {n: inputs[n].reshape(len(inputs[n]), -1).T for n in values if n not in scalars}
        constants = scalars | {"t": inputs["t"]}
        evaluate = ElementEvaluator(elements, elements.interior, constants, functions)
        return elements.project(np.atleast_2d(evaluate(expression))).T.reshape(-1, *shape)


class _LagrangeEvaluator(Evaluator):
    def __init__(
        self,
        discretisation: LagrangeDiscretisation,
        shape: Shape,
        values: Mapping[Any, Any],
        xp: Any,
    ) -> None:
        super().__init__({**discretisation.points(shape).meshgrid(), **values}, xp)
        self.discretisation, self.shape = discretisation, shape

    def _quantity(self, quantity: Expr) -> Any:
        if not isinstance(quantity, Derivative):
            return super()._quantity(quantity)
        inner = self(quantity.expr)
        inner = np.broadcast_to(inner, np.broadcast_shapes(np.shape(inner), self.shape))
        values = inner.reshape(-1, math.prod(self.shape)).T
        for axis in quantity.variables:
            values = self.discretisation.elements(self.shape).differentiate(values, axis.name)
        return values.T.reshape(inner.shape)


def apply_sparse(matrix: sparse.csr_array, values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Multiply one axis of an array, which may be traced, by a sparse matrix."""
    if is_traced(values):
        from kacflow.numerics.jax_sparse import apply_matrix  # a solver needs no JAX

        return as_array(apply_matrix(matrix, values, axis))
    first = np.moveaxis(values, axis, 0)
    result = matrix @ first.reshape(len(first), -1)
    return np.moveaxis(result.reshape(-1, *first.shape[1:]), 0, axis)
