"""A weak residual against some test functions, measured in the norm that is dual to theirs.

If r holds the residual against each test function and G is their Gram matrix, the squared dual
norm is rᵀG⁻¹r. That is the largest squared residual against any combination of unit norm.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow.defaults import literature as defaults
from kacflow.methods.collocation.least_squares import NetworkLeastSquares
from kacflow.methods.collocation.residuals import ResidualRows
from kacflow.methods.literature.weak.scaled_form import (
    ScaledWeakForm,
    WeakQuadrature,
    quadrature_points,
)
from kacflow.problem.language.symbolic import partial_derivative
from kacflow.spaces.elements import Quadrature


def weak_residual_rows(form: ScaledWeakForm, rule: WeakQuadrature) -> list[ResidualRows]:
    """Return the integrands times their quadrature weights, and then the Dirichlet penalty.

    The order is the sink, each component of the flux, and each piece of boundary's outflow.
    """
    parts = [(rule.interior, (form.terms.sink, *form.terms.flux))]
    parts += [(rule.boundary[name], (form.outflow[name],)) for name in flux_boundaries(form, rule)]
    weighted = [
        ResidualRows(values, [quadrature_points(quadrature)], quadrature.weights.ravel())
        for quadrature, values in parts
    ]
    return weighted + form.penalty_rows(rule, defaults.DUAL_NORM_DIRICHLET_PENALTY)


def flux_boundaries(form: ScaledWeakForm, rule: WeakQuadrature) -> dict[str, Quadrature]:
    """Return the rule on each piece of boundary that has no Dirichlet condition."""
    return {name: facets for name, facets in rule.boundary.items() if name in form.outflow}


def norm_weights(form: ScaledWeakForm, rule: WeakQuadrature) -> np.ndarray:
    """Return the weights of a test function's squared value and derivatives in its norm.

    The norm is ∫ (|reaction| + k/L²)·v² + Σ |k_ii|·v_i² dx, times the energy scale, where k is the
    mean conductivity and L the domain's longest side. The result is ((1 + axes)·points,), in the
    order of the interior's rows.
    """
    points, weights = quadrature_points(rule.interior), rule.interior.weights.ravel()
    diagonal = [np.abs(form.evaluate_at_offset(k, points)) for k in form.conductivity.diagonal()]
    reaction = form.evaluate_at_offset(partial_derivative(form.terms.sink, form.unknown), points)
    mass = np.abs(reaction) + np.mean(diagonal, axis=0) / max(form.problem.domain.lengths) ** 2
    return np.concatenate([weights * k for k in (mass, *diagonal)]) * form.energy_scale


@dataclass(frozen=True, eq=False)
class DualNormResidual:
    """The least-squares problem whose squares sum to the squared dual norm, plus the penalty.

    Attributes:
        rows: The rows of `weak_residual_rows`.
        test_functions: What multiplies each row before the penalty's, (tests, rows). It may be
            dense or sparse.
        whitening: The matrix that combines the test functions into orthonormal ones.
    """

    rows: NetworkLeastSquares
    test_functions: Any
    whitening: np.ndarray

    @property
    def bounds(self) -> np.ndarray:
        """Return the lower and upper bounds on the weights, (2, weights)."""
        return self.rows.bounds

    def _combine(self, rows: np.ndarray) -> np.ndarray:
        integrands, penalties = np.split(rows, [self.test_functions.shape[1]])
        return np.concatenate([self.whitening @ (self.test_functions @ integrands), penalties])

    def residuals(self, weights: np.ndarray) -> np.ndarray:
        """Return the residual against each orthonormal test function, then the penalty's rows."""
        return self._combine(self.rows.residuals(weights))

    def jacobian(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals, and their Jacobian (residuals, weights)."""
        values, jacobian = self.rows.jacobian(weights)
        return self._combine(values), self._combine(jacobian)
