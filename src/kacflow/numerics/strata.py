"""Boxes of equal mass. A random point in each, weighted by volume, integrates with low noise."""

from typing import NamedTuple

import numpy as np


class Strata(NamedTuple):
    """(boxes, axes), in the unit box."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_masses(cls, points: np.ndarray, masses: np.ndarray, count: int) -> "Strata":
        """Each box is cut across its longest side, at the median of the mass in it."""
        low, high = np.zeros((1, points.shape[1])), np.ones((1, points.shape[1]))
        wanted, owners = np.array([count]), np.zeros(len(points), int)
        while wanted.max() > 1:
            boxes, axes = np.arange(len(low)), (high - low).argmax(axis=1)
            start, length = low[boxes, axes], (high - low)[boxes, axes]
            shares = (points[np.arange(len(points)), axes[owners]] - start[owners]) / length[owners]
            order = np.argsort(owners + 0.999 * shares)
            totals = np.bincount(owners, masses, len(low))
            below = np.cumsum(totals) - totals * (1 - wanted // 2 / wanted)
            medians = (
                np.interp(
                    below,
                    np.cumsum(masses[order]) - masses[order] / 2,
                    (owners + 0.999 * shares)[order],
                )
                - boxes
            )
            # A box with few points in it is cut nearer to its middle.
            trust = 1 - 2 / (2 + np.bincount(owners, minlength=len(low)))
            cuts = np.where(wanted > 1, trust * np.clip(medians, 0.02, 0.98) + (1 - trust) / 2, 0)
            low, high = np.repeat(low, 2, axis=0), np.repeat(high, 2, axis=0)
            high[2 * boxes, axes] = low[2 * boxes + 1, axes] = start + cuts * length
            wanted = np.column_stack([wanted // 2, wanted - wanted // 2]).ravel()
            owners = (np.cumsum(wanted > 0) - 1)[2 * owners + (shares >= cuts[owners])]
            low, high, wanted = low[wanted > 0], high[wanted > 0], wanted[wanted > 0]
        return cls(low, high)

    def sample(self, each: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """So many points in each box, and the volume that each stands for."""
        low, sides = (np.repeat(part, each, axis=0) for part in (self.low, self.high - self.low))
        return low + sides * rng.random(low.shape), sides.prod(axis=1) / each
