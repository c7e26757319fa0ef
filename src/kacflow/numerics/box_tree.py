"""A bounding volume hierarchy, which finds the boxes that hold each of many points."""

import math

import numpy as np


class BoxTree:
    """A balanced binary tree over axis-aligned boxes, whose corners are each (boxes, axes)."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        depth, count = math.ceil(math.log2(len(low))), len(low)
        # Spare leaves lie among the others, and hold nothing.
        order, centres = np.arange(2**depth), np.resize(low + high, (2**depth, low.shape[1]))
        for level in range(depth):
            groups = order.reshape(2**level, -1)
            located = centres[groups]
            longest = np.ptp(located, axis=1).argmax(axis=1)
            along = np.take_along_axis(located, longest[:, None, None], 2)[..., 0]
            order = np.take_along_axis(groups, along.argpartition(groups.shape[1] // 2), 1).ravel()
        self._order = order
        ends = np.where((order < count)[:, None], np.hstack([low, -high])[order % count], np.inf)
        self._levels = [ends.T.copy()]  # each node's low corner, and minus its high one
        for _ in range(depth):
            self._levels.insert(0, np.minimum(self._levels[0][:, ::2], self._levels[0][:, 1::2]))

    def query(self, points: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of points (points, axes), in order, and the boxes that they are near."""
        limits = np.hstack([points, -points]).T + margin
        rows, nodes = np.arange(len(points)), np.zeros(len(points), int)
        for level, ends in enumerate(self._levels):
            if level:
                rows, nodes = rows.repeat(2), (2 * nodes[:, None] + (0, 1)).ravel()
            holds = np.ones(len(rows), bool)
            for end, limit in zip(ends, limits, strict=True):
                holds &= end[nodes] <= limit[rows]
            rows, nodes = rows[holds], nodes[holds]
        return rows, self._order[nodes]
