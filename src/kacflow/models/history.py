"""Causal features of the inputs that are functions of time."""

from typing import Any

import equinox as eqx
import numpy as np

from kacflow.inputs.history import lagrange_stencils
from kacflow.networks.layers import Weights


class HistoryEncoder(eqx.Module):
    """Encodes each history h by its present value, and by moments of its past alone.

        momentₘ(t) = 2·∫ h(t - s²)·Tₘ(2s - 1) ds,    for s from 0 to √t

    Tₘ is a Chebyshev polynomial. Diffusion's response is a smooth function of s, the root of the
    time since, so few moments hold it.
    """

    num_knots: int = eqx.field(static=True)
    num_moments: int = eqx.field(static=True)
    projection: Weights  # (histories·(1 + moments), rank)

    def features(self, histories: Any, times: Any, xp: Any) -> Any:
        """Map values at the knots (B, histories·knots) to (B, T, histories·(1 + moments))."""
        nodes, weights = np.polynomial.legendre.leggauss(2 * self.num_moments + 16)
        # The first node is the present, and has no weight.
        tables = np.append(0, (nodes + 1) / 2), weights, np.linspace(0, 1, self.num_knots)
        nodes, weights, knots = (table.astype(times.dtype) for table in tables)
        max_root = xp.sqrt(xp.maximum(times, 1e-12))[:, None]
        roots = max_root * nodes
        columns, factors = lagrange_stencils(knots, times[:, None] - roots**2, xp=xp)
        at_knots = histories.reshape(len(histories), -1, self.num_knots)
        past = xp.sum(at_knots[:, :, columns] * factors, axis=-1)
        angles = xp.arccos(xp.clip(2 * roots[:, 1:, None] - 1, -1 + 1e-7, 1 - 1e-7))
        chebyshev = xp.cos(np.arange(self.num_moments) * angles)
        kernels = chebyshev * (max_root * weights)[..., None]
        moments = xp.einsum("bhtq,tqm->bthm", past[..., 1:], kernels)
        present = past[..., :1].swapaxes(1, 2)
        return xp.concatenate([present, moments], axis=-1).reshape(len(histories), len(times), -1)

    def __call__(self, histories: Any, times: Any, xp: Any) -> Any:
        """Return the features, projected to (B, T, rank)."""
        return self.features(histories, times, xp) @ self.projection
