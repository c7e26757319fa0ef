"""Decoding an operator's latent: into fields, their values at points, or their norms.

Where the latent holds the coefficients of a basis, a linear map is applied to that basis, once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from kacflow.models.operator import Operator
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.field import Field, Space
from kacflow.spaces.points import Points


@dataclass(frozen=True, eq=False)
class LatentDecoder:
    """Turns an operator's latent (N, times, ...) into functions in physical units."""

    operator: Operator
    discretisation: Discretisation

    @property
    def space(self) -> Space:
        """The space in which the operator takes and gives functions."""
        return Space(self.discretisation, self.operator.shape)

    @cached_property
    def _modes(self) -> np.ndarray | None:
        """The latent's basis, (rank, fields, *shape). It is found on the host, even under `jit`."""
        backbone = jax.tree.map(np.asarray, self.operator.backbone)
        modes = backbone.output_modes(self.operator.shape)
        return None if modes is None else np.asarray(modes, dtype=float)

    def field(self, latent: Any, xp: Any = np) -> Field:
        """Return the fields (N, times, fields), whose coefficients are arrays of `xp`."""
        encoded = latent if self._modes is None else xp.tensordot(latent, self._modes, 1)
        values = self.operator.scales.decode(encoded, self.discretisation.ndim)
        return Field(self.space, xp.asarray(values))

    def point_writer(
        self, points: Points, snapshots: int
    ) -> Callable[[np.ndarray, np.ndarray], object]:
        """Return `write(latent, out)`, which puts the fields at these points into `out`.

        `out` is contiguous, and (N, times, fields, *points.shape). `snapshots` is about how many
        snapshots will be written in all. If they outnumber the modes, it is quicker to interpolate
        the modes, and then each call is one matrix product.
        """
        modes, scales, ndim = self._modes, self.operator.scales, self.discretisation.ndim
        if modes is None or snapshots < len(modes):
            return lambda latent, out: np.copyto(out, self.field(latent).at(points))
        shift = scales.decode(np.zeros_like(modes[:1]), ndim)
        basis = np.vstack([scales.decode(modes, ndim, shifted=False), shift])
        matrix = self.discretisation.interpolate(basis, points).reshape(len(basis), -1)

        def write(latent: np.ndarray, out: np.ndarray) -> None:
            rows = np.ones((latent.shape[0] * latent.shape[1], len(matrix)))
            rows[:, :-1] = latent.reshape(len(rows), -1)
            np.matmul(rows, matrix, out=out.reshape(len(rows), -1))

        return write

    def rms_norms(self, latent: np.ndarray) -> np.ndarray:
        """Return (2, N, times, fields): the RMS of the encoded fields and second differences."""
        latent = np.nan_to_num(latent, posinf=0, neginf=0)
        if self._modes is None:
            encoded = Field(self.space, latent)
            return np.array([encoded.rms(), encoded.second_differences().rms()])
        rows = latent.reshape(-1, latent.shape[-1]).astype(float)
        squares = np.einsum("kfnr,nr->knf", rows @ self._gram_matrices, rows)
        return np.sqrt(np.maximum(squares, 0)).reshape(2, *latent.shape[:2], -1)

    @cached_property
    def _gram_matrices(self) -> np.ndarray:
        """Those of the modes and of their second differences, (2, fields, rank, rank)."""
        assert self._modes is not None
        both = np.array([self._modes, self.discretisation.second_differences(self._modes)])
        flat = both.reshape(*both.shape[:3], -1).swapaxes(1, 2)
        return np.asarray(flat * self.space.weights.ravel() @ flat.mT)
