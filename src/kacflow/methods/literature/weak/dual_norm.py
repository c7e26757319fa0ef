"""A weak residual against some test functions, measured in the norm that is dual to theirs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow.methods.collocation.least_squares import NetworkLeastSquares
from kacflow.methods.collocation.residuals import ResidualRows
from kacflow.methods.literature.weak.form import WeakForm, WeakQuadrature, quadrature_points
from kacflow.problem.language.symbolic import partial_derivative
from kacflow.spaces.elements import Quadrature

DIRICHLET_PENALTY = 30.0  # of a held wall. The tests vanish there, so any stiffness is consistent.


def weak_residual_rows(balance: WeakForm, rule: WeakQuadrature) -> list[ResidualRows]:
    """The sink and the flux inside, each wall's loss, and last the held values."""
    sets = [
        ResidualRows(
            (balance.sink, *balance.flux),
            [quadrature_points(rule.interior)],
            rule.interior.weights.ravel(),
        )
    ]
    sets += [
        ResidualRows(
            (balance.boundary_fluxes[name],), [quadrature_points(part)], part.weights.ravel()
        )
        for name, part in flux_boundaries(balance, rule).items()
    ]
    return sets + balance.penalty_rows(rule, DIRICHLET_PENALTY)


def flux_boundaries(balance: WeakForm, rule: WeakQuadrature) -> dict[str, Quadrature]:
    return {name: part for name, part in rule.boundary.items() if name in balance.boundary_fluxes}


def norm_weights(balance: WeakForm, rule: WeakQuadrature) -> np.ndarray:
    """For a test's value and gradient inside, in the order of the rows."""
    places, weights = quadrature_points(rule.interior), rule.interior.weights.ravel()
    along = [np.abs(balance.evaluate_at_offset(k, places)) for k in balance.conductivity.diagonal()]
    reaction = np.abs(
        balance.evaluate_at_offset(partial_derivative(balance.sink, balance.unknown), places)
    )
    mass = reaction + np.mean(along, axis=0) / max(balance.problem.domain.lengths) ** 2
    return np.concatenate([weights * k for k in (mass, *along)]) * balance.energy_scale


@dataclass(frozen=True, eq=False)
class DualNormResidual:
    rows: NetworkLeastSquares
    test_functions: Any  # (tests, rows): their values and gradients, dense or sparse
    whitening: np.ndarray  # to combinations of them that are orthonormal

    @property
    def bounds(self) -> np.ndarray:
        return self.rows.bounds

    def _combine(self, rows: np.ndarray) -> np.ndarray:
        weak, held = np.split(rows, [self.test_functions.shape[1]])
        return np.concatenate([self.whitening @ (self.test_functions @ weak), held])

    def residuals(self, weights: np.ndarray) -> np.ndarray:
        return self._combine(self.rows.residuals(weights))

    def jacobian(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, jacobian = self.rows.jacobian(weights)
        return self._combine(values), self._combine(jacobian)
