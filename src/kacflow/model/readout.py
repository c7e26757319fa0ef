"""From what a network gives, to what is wanted of it.

Where it gives the coefficients of a basis, a linear map is applied to that basis, once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.model.operator import Operator
from kacflow.space.base import Space
from kacflow.space.points import Points


@dataclass(frozen=True, eq=False)
class Readout:
    operator: Operator
    space: Space

    @cached_property
    def _patterns(self) -> np.ndarray | None:
        patterns = self.operator.core.patterns(self.operator.shape)
        return None if patterns is None else np.asarray(patterns, dtype=float)

    def values(self, latent: np.ndarray) -> np.ndarray:
        """(N, times, fields, *shape), in physical units."""
        encoded = latent if self._patterns is None else np.tensordot(latent, self._patterns, 1)
        return np.asarray(self.operator.scales.decode(encoded, self.space.dimensions))

    def at(self, points: Points, frames: int) -> Callable[[np.ndarray, np.ndarray], object]:
        """A function that writes a latent's values at these points, for about so many frames."""
        patterns, scales = self._patterns, self.operator.scales
        if patterns is None or frames < len(patterns):
            return lambda latent, out: np.copyto(out, self.space.at(self.values(latent), points))
        shift = scales.decode(np.zeros_like(patterns[:1]), self.space.dimensions)
        sized = scales.decode(patterns, self.space.dimensions, shifted=False)
        matrix = self.space.at(np.vstack([sized, shift]), points).reshape(len(patterns) + 1, -1)

        def write(latent: np.ndarray, out: np.ndarray) -> None:
            rows = np.ones((latent.shape[0] * latent.shape[1], len(matrix)))
            rows[:, :-1] = latent.reshape(len(rows), -1)
            np.matmul(rows, matrix, out=out.reshape(len(rows), -1))

        return write

    def sizes(self, latent: np.ndarray) -> np.ndarray:
        """(2, N, times, fields): the encoded answer's root mean square, and that of its bends."""
        latent = np.nan_to_num(latent, posinf=0, neginf=0)
        if self._patterns is None:
            return np.array([self.space.rms(latent), self.space.rms(self.space.bends(latent))])
        rows = latent.reshape(-1, latent.shape[-1]).astype(float)
        squares = np.einsum("kfnr,nr->knf", rows @ self._grams, rows)
        return np.sqrt(np.maximum(squares, 0)).reshape(2, *latent.shape[:2], -1)

    @cached_property
    def _grams(self) -> np.ndarray:
        """(2, fields, rank, rank)."""
        assert self._patterns is not None
        both = np.array([self._patterns, self.space.bends(self._patterns)])
        flat = both.reshape(*both.shape[:3], -1).swapaxes(1, 2)
        return np.asarray(flat * self.space.weights(self.operator.shape).ravel() @ flat.mT)
