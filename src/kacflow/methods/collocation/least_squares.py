"""The sum of squares for one set of points, as a function of the weights and the unknowns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.methods.collocation.residuals import CollocationSystem, Linearisation, ResidualRows
from kacflow.methods.collocation.scales import CharacteristicScales
from kacflow.models.solution import TrialEvaluator
from kacflow.models.taylor import expression_jets


def normalise_rows(
    scales: CharacteristicScales,
    blocks: list[ResidualRows],
    latent: np.ndarray,
    steep_features: Sequence[Expr] = (),
) -> list[ResidualRows]:
    """Divide each row by what a typical change in the fields does to it there.

    Where one of the `steep_features` is steep, the residual counts for less. Near a singularity it
    would otherwise be all that counts.
    """
    context = scales.context
    system = CollocationSystem(context, [replace(block, scale=1.0) for block in blocks])
    changes = scales.typical_jets()[None]
    if steep_features:
        coordinates = context.problem.domain.coordinates
        jets = expression_jets(steep_features, system.points, coordinates, context.orders)
        steepest = np.nan_to_num(np.abs(jets).max(axis=2, keepdims=True))
        changes = changes * np.sqrt(1 + steepest * scales.amplitudes / changes)
    responses = system.split(scales.row_scales(system, latent, changes))
    return [
        replace(block, scale=block.scale * _floored_reciprocal(response))
        for block, response in zip(blocks, responses, strict=True)
    ]


def _floored_reciprocal(responses: np.ndarray) -> np.ndarray:
    """Invert (terms, points), after adding a little of each term's median. Zero stays zero."""
    medians = np.median(responses, axis=1, keepdims=True) if responses.size else 0
    floored = responses + defaults.ROW_SCALE_FLOOR * medians
    return np.asarray(np.divide(1, floored, out=np.zeros_like(responses), where=floored > 0))


@dataclass(frozen=True, eq=False)
class NetworkLeastSquares:
    """Residual rows as a function of one vector: the network's weights, then the latent values.

    Attributes:
        system: A `CollocationSystem`, or anything else with its `values` and `linearise`.
        evaluator: The trial function at the system's points.
        prior: (rows, vector), linear rows that follow the system's.
        bounds: (2, vector), the least and the greatest value of each entry.
        rescaling: The derivative (rows, latent values) of the logarithm of each row's scale, and
            the latent values at which the scales were set. Without it, shrinking every coefficient
            of an equation would seem to solve it.
    """

    system: Any
    evaluator: TrialEvaluator
    prior: np.ndarray
    bounds: np.ndarray
    rescaling: tuple[np.ndarray, np.ndarray] | None = None

    def _split(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the network's weights and the latent values."""
        count = self.evaluator.network.num_weights
        return vector[:count], vector[count:]

    def _row_factors(self, latent: np.ndarray) -> Any:
        """Return how much each row's scale has changed with the latent values."""
        if self.rescaling is None:
            return 1.0
        d_log_scales, origin = self.rescaling
        return np.exp(np.clip(d_log_scales @ (latent - origin), -50, 50))

    def _linearise(self, vector: np.ndarray) -> tuple[np.ndarray, Linearisation]:
        """Return all the residuals, and the linearisation of the system's rows."""
        weights, latent = self._split(vector)
        linear = self.system.linearise(self.evaluator.jets(weights), latent)
        if self.rescaling is not None:
            factors, d_log_scales = self._row_factors(latent), self.rescaling[0]
            d_unknowns = linear.d_unknowns + linear.values[:, None] * d_log_scales
            linear = replace(
                linear,
                values=factors * linear.values,
                d_jets=factors[linear.rows, None, None] * linear.d_jets,
                d_unknowns=factors[:, None] * d_unknowns,
            )
        return np.append(linear.values, self.prior @ vector), linear

    def residuals(self, weights: np.ndarray) -> np.ndarray:
        """Return the residuals r: the system's rows, then the prior's."""
        network_weights, latent = self._split(weights)
        values = self.system.values(self.evaluator.jets(network_weights), latent)
        return np.append(self._row_factors(latent) * values, self.prior @ weights)

    def jacobian(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return r and its dense Jacobian J, (residuals, vector)."""
        residuals, linear = self._linearise(weights)
        count = self.evaluator.network.num_weights
        jacobian = np.zeros((len(residuals), len(weights)))
        jacobian[: len(linear.values), count:] = linear.d_unknowns
        jacobian[len(linear.values) :] = self.prior
        pairs, first = np.flatnonzero(linear.d_jets.any(axis=(1, 2))), 0
        points, d_jets = linear.points[pairs], linear.d_jets[pairs]
        for chunk in self.evaluator.pointwise_vjp(weights[:count], points, d_jets):
            rows = linear.rows[pairs[first : first + len(chunk)]]
            first += len(chunk)
            if (np.diff(rows) == 1).all():  # one point for each row, so a slice will do
                jacobian[rows[0] : rows[-1] + 1, :count] += chunk
            else:
                distinct, owners = np.unique(rows, return_inverse=True)
                summation = sparse.csr_array((np.ones(len(rows)), (owners, np.arange(len(rows)))))
                jacobian[distinct, :count] += summation @ chunk
        return residuals, jacobian

    def gradient(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return r and Jᵀr, without forming J."""
        residuals, linear = self._linearise(weights)
        cotangents = np.zeros_like(self.evaluator.lifts)
        np.add.at(cotangents, linear.points, linear.d_jets * linear.values[linear.rows, None, None])
        by_weight = self.evaluator.vjp(self._split(weights)[0], cotangents)
        by_latent = linear.values @ linear.d_unknowns
        return residuals, np.append(by_weight, by_latent) + (self.prior @ weights) @ self.prior
