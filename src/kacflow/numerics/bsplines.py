"""B-splines along one coordinate."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class BSplineBasis:
    """A cell's end that is repeated allows one more derivative to jump there."""

    breakpoints: np.ndarray
    degree: int
    periodic: bool = False

    @property
    def count(self) -> int:
        return len(self.breakpoints) - 1 + self.degree * (not self.periodic)

    @cached_property
    def _disjoint_sums(self) -> Any:
        """Sums of every (degree + 1)th spline. No two in a sum overlap, so each can be told."""
        from scipy.interpolate import BSpline

        ends, degree = self.breakpoints, self.degree
        period = ends[-1] - ends[0]
        before = ends[-degree - 1 : -1] - period if self.periodic else np.full(degree, ends[0])
        after = ends[1 : degree + 1] + period if self.periodic else np.full(degree, ends[-1])
        sums = np.arange(len(ends) - 1 + degree)[:, None] % (degree + 1) == np.arange(degree + 1)
        return BSpline(np.concatenate([before, ends, after]), sums.astype(float), degree)

    def local_basis(self, x: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
        """(points, degree + 1): the splines that reach each point, and their derivatives there."""
        x = np.clip(x, self.breakpoints[0], self.breakpoints[-1])
        cells = np.clip(
            np.searchsorted(self.breakpoints, x, side="right") - 1, 0, len(self.breakpoints) - 2
        )
        reaching = cells[:, None] + np.arange(self.degree + 1)
        values = np.take_along_axis(
            self._disjoint_sums(x, order), reaching % (self.degree + 1), axis=1
        )
        return reaching % self.count, values

    def design_matrix(self, x: np.ndarray, order: int = 0) -> np.ndarray:
        result = np.zeros((len(x), self.count))
        np.put_along_axis(result, *self.local_basis(x, order), axis=1)
        return result
