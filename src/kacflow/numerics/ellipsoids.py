"""Ellipsoids about clusters of directions, and the places at which a sum can peak within one.

A *direction* d and a place's *shape* s are vectors whose product d·s is the value there. One place
is below another throughout an ellipsoid if Cauchy and Schwarz's inequality says so.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kacflow.defaults import prediction as defaults

_CHUNK_VALUES = 2**17  # they stay in the processor's cache
_CLUSTER_ITERATIONS = 6


@dataclass(frozen=True, eq=False)
class Ellipsoid:
    """The directions `centre + stretch @ u`, for every u that is no longer than `radius`."""

    centre: np.ndarray
    stretch: np.ndarray
    metric: np.ndarray  # the transposed inverse of `stretch`
    radius: float
    probes: np.ndarray  # (few, directions): the centre, and some far from it

    @classmethod
    def about(cls, directions: np.ndarray) -> "Ellipsoid":
        """Return one that holds these directions (N, directions), with a margin."""
        centre = directions.mean(axis=0)
        offsets = directions - centre
        variances, axes = np.linalg.eigh(offsets.T @ offsets / len(offsets))
        # Axes in proportion to the roots of the deviations make the inequality sharpest.
        lengths = (np.maximum(variances, 0) + 1e-10 * variances[-1] + 1e-20) ** 0.25
        distances = np.linalg.norm(offsets @ (axes / lengths), axis=1)
        probes = np.vstack([centre, directions[np.argsort(distances)[-defaults.PEAK_PROBES :]]])
        radius = defaults.ELLIPSOID_MARGIN * float(distances.max())
        return cls(centre, axes * lengths, axes / lengths, radius, probes)

    def distances(self, directions: np.ndarray) -> np.ndarray:
        """Return (N,): the length of each direction's u."""
        offsets = (directions - self.centre) @ self.metric
        return np.asarray(np.sqrt(np.einsum("nd,nd->n", offsets, offsets)))

    def leaders(self, shapes: np.ndarray) -> np.ndarray:
        """Return the shapes (few, directions) of the places at which the probes peak."""
        return np.asarray(shapes[np.unique((self.probes @ shapes.T).argmax(axis=1))])

    def overtaking(self, shapes: np.ndarray, leaders: np.ndarray) -> np.ndarray:
        """Return (places,): how far from the centre each place stays below one of the leaders."""
        ahead, lead = leaders @ self.stretch, (leaders @ self.centre)[:, None]
        own_squares = np.einsum("ld,ld->l", ahead, ahead)[:, None]
        distances, size = np.empty(len(shapes)), max(1, _CHUNK_VALUES // max(ahead.shape))
        for first in range(0, len(shapes), size):
            part = shapes[first : first + size]
            behind = part @ self.stretch
            squares = (1 + 1e-13) * (own_squares + np.einsum("pd,pd->p", behind, behind))
            separations = np.sqrt(squares - 2 * ahead @ behind.T + 1e-300)
            gaps = lead - 1e-12 - part @ self.centre  # rounding must not put a place below itself
            distances[first : first + size] = (gaps / separations).max(axis=0)
        return np.maximum(distances, 0)

    def candidates(self, shapes: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the places that can be the highest, as `in_order` does.

        Returns None if there are more than `most`.
        """
        shapes = shapes[self.overtaking(shapes, self.leaders(shapes)) <= self.radius]
        # From the highest down, and once only where cells share a place.
        heights = shapes @ np.c_[-self.centre, np.cos(np.arange(len(self.centre)))]
        shapes = shapes[np.unique(heights.round(11) @ [1, 1j], return_index=True)[1]]
        for _ in range(2):  # against rivals from all over, and then against nearer neighbours
            rivals = shapes[:: -(-len(shapes) // defaults.PEAK_RIVALS)]
            distances = self.overtaking(shapes, rivals)
            shapes, distances = (each[distances <= self.radius] for each in (shapes, distances))
            if len(shapes) > most:
                return None
        return in_order(shapes, distances)


def in_order(shapes: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return places' shapes in float32, and their `overtaking` distances, sorted by the latter."""
    order = np.argsort(distances)
    return shapes[order].astype(np.float32), distances[order]


@dataclass(frozen=True, eq=False)
class Cover:
    """Ellipsoids, each of which serves the directions that are nearest to its anchor."""

    anchors: np.ndarray  # (ellipsoids, directions)
    ellipsoids: list[Ellipsoid]

    @classmethod
    def of(cls, directions: np.ndarray) -> "Cover":
        """Cluster these directions by Lloyd's iteration, and enclose each cluster."""
        count = min(max(len(directions) // defaults.SUMS_PER_ELLIPSOID, 1), defaults.MAX_ELLIPSOIDS)
        order = np.random.default_rng(0).permutation(len(directions))
        anchors, some = directions[order[:count]], directions[order[: 128 * count]]
        for _ in range(_CLUSTER_ITERATIONS):
            anchors = np.array([some[r].mean(axis=0) for r in _groups(some, anchors) if len(r)])
        groups = _groups(directions, anchors)
        ellipsoids = [Ellipsoid.about(directions[rows]) for rows in groups if len(rows)]
        return cls(anchors[[len(rows) > 0 for rows in groups]], ellipsoids)

    def members(self, directions: np.ndarray) -> Iterator[tuple[int, np.ndarray, float]]:
        """Yield an ellipsoid's index, the rows that are in it, and the largest distance of any."""
        for index, rows in enumerate(_groups(directions, self.anchors)):
            ellipsoid = self.ellipsoids[index]
            distances = ellipsoid.distances(directions.take(rows, 0))
            if (inside := distances <= ellipsoid.radius).any():
                yield index, rows[inside], distances[inside].max()


def _groups(directions: np.ndarray, anchors: np.ndarray) -> list[np.ndarray]:
    """Return, for each anchor, the rows of the directions that are nearest to it."""
    closeness = directions.astype(np.float32) @ anchors.T.astype(np.float32)
    closeness -= np.sum(anchors**2, axis=1, dtype=np.float32) / 2
    nearest = closeness.argmax(axis=1).astype(np.int16)
    ends = np.bincount(nearest, minlength=len(anchors)).cumsum()
    return np.split(np.argsort(nearest, kind="stable"), ends[:-1])
