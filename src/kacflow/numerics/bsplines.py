"""B-splines along one coordinate."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class BSplineBasis:
    """The B-splines of one degree on increasing breakpoints, clamped or periodic.

    Each repeat of a breakpoint allows one more derivative to jump there.
    """

    breakpoints: np.ndarray
    degree: int
    periodic: bool = False

    @property
    def count(self) -> int:
        """The number of basis functions."""
        return len(self.breakpoints) - 1 + self.degree * (not self.periodic)

    @cached_property
    def _disjoint_sums(self) -> Any:
        """Sums of every (degree + 1)th spline. No two in a sum overlap, so it gives each one."""
        from scipy.interpolate import BSpline

        ends, degree = self.breakpoints, self.degree
        period = ends[-1] - ends[0]
        before = ends[-degree - 1 : -1] - period if self.periodic else np.full(degree, ends[0])
        after = ends[1 : degree + 1] + period if self.periodic else np.full(degree, ends[-1])
        sums = np.arange(len(ends) - 1 + degree)[:, None] % (degree + 1) == np.arange(degree + 1)
        return BSpline(np.concatenate([before, ends, after]), sums.astype(float), degree)

    def local_basis(self, x: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the splines that are not zero at each point, and their `order`th derivatives.

        Both are (points, degree + 1). Points outside the breakpoints are moved to the nearer end.
        """
        breakpoints, width = self.breakpoints, self.degree + 1
        x = np.clip(x, breakpoints[0], breakpoints[-1])
        cells = np.clip(np.searchsorted(breakpoints, x, side="right") - 1, 0, len(breakpoints) - 2)
        indices = cells[:, None] + np.arange(width)
        values = np.take_along_axis(self._disjoint_sums(x, order), indices % width, axis=1)
        return indices % self.count, values

    def design_matrix(self, x: np.ndarray, order: int = 0) -> np.ndarray:
        """Return (points, count): every spline's `order`th derivative at each point."""
        result = np.zeros((len(x), self.count))
        np.put_along_axis(result, *self.local_basis(x, order), axis=1)
        return result
