"""What a network sees of the functions of time: their past alone, so that it is causal."""

from typing import Any

import equinox as eqx
import numpy as np

from kacflow.inputs.history import lagrange_stencils
from kacflow.networks.layers import Weights


class HistoryEncoder(eqx.Module):
    """Each history's present value, and its moments in the root of the time since.

    Diffusion's response is a smooth function of that root.
    """

    num_knots: int = eqx.field(static=True)
    num_moments: int = eqx.field(static=True)
    projection: Weights  # (histories·(1 + moments), rank)

    def features(self, histories: Any, times: Any, xp: Any) -> Any:
        """(B, histories·knots) and (T,), to (B, T, histories·(1 + moments))."""
        nodes, weights = np.polynomial.legendre.leggauss(2 * self.num_moments + 16)
        tables = np.append(0, (nodes + 1) / 2), weights, np.linspace(0, 1, self.num_knots)
        nodes, weights, knots = (table.astype(times.dtype) for table in tables)
        reach = xp.sqrt(xp.maximum(times, 1e-12))[:, None]
        roots = reach * nodes
        columns, factors = lagrange_stencils(knots, times[:, None] - roots**2, xp=xp)
        past = xp.sum(
            histories.reshape(len(histories), -1, self.num_knots)[:, :, columns] * factors, axis=-1
        )
        waves = xp.cos(
            np.arange(self.num_moments)
            * xp.arccos(xp.clip(2 * roots[:, 1:, None] - 1, -1 + 1e-7, 1 - 1e-7))
        )
        moments = xp.einsum("bhtq,tqm->bthm", past[..., 1:], waves * (reach * weights)[..., None])
        return xp.concatenate([past[..., :1].swapaxes(1, 2), moments], axis=-1).reshape(
            len(histories), len(times), -1
        )

    def __call__(self, histories: Any, times: Any, xp: Any) -> Any:
        return self.features(histories, times, xp) @ self.projection
