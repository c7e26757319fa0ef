"""Stratified sampling: a random point in each of many boxes integrates with little noise."""

from typing import NamedTuple

import numpy as np


class Strata(NamedTuple):
    """Boxes that tile the unit box, by their corners, (boxes, axes)."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_masses(cls, points: np.ndarray, masses: np.ndarray, count: int) -> "Strata":
        """Return `count` boxes that hold about equal mass, given masses at points (points, axes).

        Boxes are cut in two, across their longest side and at the median of their mass, until there
        are enough.
        """
        low, high = np.zeros((1, points.shape[1])), np.ones((1, points.shape[1]))
        quotas, owners = np.array([count]), np.zeros(len(points), int)
        while quotas.max() > 1:
            boxes, axes = np.arange(len(low)), (high - low).argmax(axis=1)
            start, length = low[boxes, axes], (high - low)[boxes, axes]
            along = points[np.arange(len(points)), axes[owners]]
            fractions = (along - start[owners]) / length[owners]
            # One sort serves every box: by owner, and then by position within it.
            keys = owners + 0.999 * fractions
            order = np.argsort(keys)
            totals = np.bincount(owners, masses, len(low))
            below = np.cumsum(totals) - totals * (1 - quotas // 2 / quotas)
            cumulative = np.cumsum(masses[order]) - masses[order] / 2
            medians = np.interp(below, cumulative, keys[order]) - boxes
            # A box with few points in it is cut nearer to its middle.
            confidence = 1 - 2 / (2 + np.bincount(owners, minlength=len(low)))
            cuts = confidence * np.clip(medians, 0.02, 0.98) + (1 - confidence) / 2
            cuts = np.where(quotas > 1, cuts, 0)
            low, high = np.repeat(low, 2, axis=0), np.repeat(high, 2, axis=0)
            high[2 * boxes, axes] = low[2 * boxes + 1, axes] = start + cuts * length
            quotas = np.column_stack([quotas // 2, quotas - quotas // 2]).ravel()
            owners = (np.cumsum(quotas > 0) - 1)[2 * owners + (fractions >= cuts[owners])]
            low, high, quotas = low[quotas > 0], high[quotas > 0], quotas[quotas > 0]
        return cls(low, high)

    def sample(self, per_box: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return uniform points (boxes·per_box, axes), and the volume that each stands for."""
        low, sides = (np.repeat(part, per_box, axis=0) for part in (self.low, self.high - self.low))
        return low + sides * rng.random(low.shape), sides.prod(axis=1) / per_box
