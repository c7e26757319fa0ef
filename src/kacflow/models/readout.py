"""From what a network gives, to what is wanted of it.

Where it gives the coefficients of a basis, a linear map is applied to that basis, once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.models.operator import Operator
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.field import Field, Space
from kacflow.spaces.points import Points


@dataclass(frozen=True, eq=False)
class LatentDecoder:
    operator: Operator
    discretisation: Discretisation

    @property
    def space(self) -> Space:
        """The space that the operator takes and gives functions in."""
        return Space(self.discretisation, self.operator.shape)

    @cached_property
    def _modes(self) -> np.ndarray | None:
        patterns = self.operator.backbone.output_modes(self.operator.shape)
        return None if patterns is None else np.asarray(patterns, dtype=float)

    def field(self, latent: np.ndarray) -> Field:
        """Return the fields, (N, times, fields), in physical units."""
        encoded = latent if self._modes is None else np.tensordot(latent, self._modes, 1)
        values = self.operator.scales.decode(encoded, self.discretisation.ndim)
        return Field(self.space, np.asarray(values))

    def point_writer(
        self, points: Points, frames: int
    ) -> Callable[[np.ndarray, np.ndarray], object]:
        """A function that writes a latent's values at these points, for about so many frames."""
        patterns, scales = self._modes, self.operator.scales
        if patterns is None or frames < len(patterns):
            return lambda latent, out: np.copyto(out, self.field(latent).at(points))
        shift = scales.decode(np.zeros_like(patterns[:1]), self.discretisation.ndim)
        sized = scales.decode(patterns, self.discretisation.ndim, shifted=False)
        matrix = self.discretisation.interpolate(np.vstack([sized, shift]), points).reshape(
            len(patterns) + 1, -1
        )

        def write(latent: np.ndarray, out: np.ndarray) -> None:
            rows = np.ones((latent.shape[0] * latent.shape[1], len(matrix)))
            rows[:, :-1] = latent.reshape(len(rows), -1)
            np.matmul(rows, matrix, out=out.reshape(len(rows), -1))

        return write

    def rms_norms(self, latent: np.ndarray) -> np.ndarray:
        """(2, N, times, fields): the encoded answer's root mean square, and that of its bends."""
        latent = np.nan_to_num(latent, posinf=0, neginf=0)
        if self._modes is None:
            encoded = Field(self.space, latent)
            return np.array([encoded.rms(), encoded.second_differences().rms()])
        rows = latent.reshape(-1, latent.shape[-1]).astype(float)
        squares = np.einsum("kfnr,nr->knf", rows @ self._gram_matrices, rows)
        return np.sqrt(np.maximum(squares, 0)).reshape(2, *latent.shape[:2], -1)

    @cached_property
    def _gram_matrices(self) -> np.ndarray:
        """(2, fields, rank, rank)."""
        assert self._modes is not None
        both = np.array([self._modes, self.discretisation.second_differences(self._modes)])
        flat = both.reshape(*both.shape[:3], -1).swapaxes(1, 2)
        return np.asarray(flat * self.discretisation.weights(self.operator.shape).ravel() @ flat.mT)
