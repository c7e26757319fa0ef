"""The sum of squares for one set of points, as a function of the weights and the unknowns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sympy import Expr

from kacflow.methods.collocation.residuals import CollocationSystem, Linearisation, ResidualRows
from kacflow.methods.collocation.scales import CharacteristicScales
from kacflow.models.solution import TrialEvaluator
from kacflow.models.taylor import expression_jets


def normalise_rows(
    sizes: CharacteristicScales,
    sets: list[ResidualRows],
    latent: np.ndarray,
    steep: Sequence[Expr] = (),
) -> list[ResidualRows]:
    """Each row as a share of what a typical change in the fields does to it there.

    Near a singularity the residual counts for less, or it would be all that counts.
    """
    collocation = CollocationSystem(sizes.context, [replace(rows, scale=1.0) for rows in sets])
    changes = sizes.typical_jets()[None]
    if steep:
        language = sizes.context
        jets = np.abs(
            expression_jets(
                steep, collocation.points, language.problem.domain.coordinates, language.orders
            )
        ).max(axis=2)
        changes = changes * np.sqrt(1 + np.nan_to_num(jets[..., None]) * sizes.amplitudes / changes)
    parts = collocation.split(sizes.row_scales(collocation, latent, changes))
    floors = [1e-3 * np.median(part, axis=1, keepdims=True) if part.size else 0 for part in parts]
    return [
        replace(
            rows,
            scale=rows.scale
            * np.divide(1, part + floor, out=np.zeros_like(part), where=part + floor > 0),
        )
        for rows, part, floor in zip(sets, parts, floors, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class NetworkLeastSquares:
    """The vector is the network's weights and then the latent values. `prior` has rows on both."""

    system: Any  # a `Collocation`, or whatever else has its `values` and `linearised`
    probe: TrialEvaluator
    prior: np.ndarray
    bounds: np.ndarray
    # How the logarithm of each row's scale goes with the latent values, from where it was set.
    # Without this, shrinking every coefficient of an equation would seem to solve it.
    rescaling: tuple[np.ndarray, np.ndarray] | None = None

    def _split(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return vector[: self.probe.network.num_weights], vector[self.probe.network.num_weights :]

    def _row_factors(self, latent: np.ndarray) -> Any:
        return (
            1.0
            if self.rescaling is None
            else np.exp(np.clip(self.rescaling[0] @ (latent - self.rescaling[1]), -50, 50))
        )

    def _linearise(self, vector: np.ndarray) -> tuple[np.ndarray, Linearisation]:
        weights, latent = self._split(vector)
        linear = self.system.linearise(self.probe.jets(weights), latent)
        if self.rescaling is not None:
            factors, slopes = self._row_factors(latent), self.rescaling[0]
            by_latent = factors[:, None] * (linear.d_unknowns + linear.values[:, None] * slopes)
            linear = replace(
                linear,
                values=factors * linear.values,
                d_jets=factors[linear.rows, None, None] * linear.d_jets,
                d_unknowns=by_latent,
            )
        return np.append(linear.values, self.prior @ vector), linear

    def residuals(self, weights: np.ndarray) -> np.ndarray:
        own, latent = self._split(weights)
        return np.append(
            self._row_factors(latent) * self.system.values(self.probe.jets(own), latent),
            self.prior @ weights,
        )

    def jacobian(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals, linear = self._linearise(weights)
        count = self.probe.network.num_weights
        jacobian = np.zeros((len(residuals), len(weights)))
        jacobian[: len(linear.values), count:], jacobian[len(linear.values) :] = (
            linear.d_unknowns,
            self.prior,
        )
        used, first = np.flatnonzero(linear.d_jets.any(axis=(1, 2))), 0
        for part in self.probe.pointwise_vjp(
            weights[:count], linear.points[used], linear.d_jets[used]
        ):
            rows = linear.rows[used[first : first + len(part)]]
            first += len(part)
            if (np.diff(rows) == 1).all():
                jacobian[rows[0] : rows[-1] + 1, :count] += part
            else:
                distinct, owners = np.unique(rows, return_inverse=True)
                jacobian[distinct, :count] += (
                    sparse.csr_array((np.ones(len(rows)), (owners, np.arange(len(rows))))) @ part
                )
        return residuals, jacobian

    def gradient(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals, linear = self._linearise(weights)
        slopes = np.zeros_like(self.probe.lifts)
        np.add.at(slopes, linear.points, linear.d_jets * linear.values[linear.rows, None, None])
        own = self.probe.vjp(self._split(weights)[0], slopes)
        return residuals, np.append(own, linear.values @ linear.d_unknowns) + (
            self.prior @ weights
        ) @ self.prior
