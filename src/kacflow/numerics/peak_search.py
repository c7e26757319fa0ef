"""The largest values of many weighted sums of the same few functions, without forming the sums.

Where a sum peaks depends only on its *direction*: its weights, less its mean and divided by its
size. The directions are covered by ellipsoids. A place is left out of an ellipsoid's list once some
other place is shown to be higher throughout it, which is Cauchy and Schwarz's inequality. So the
result is that of a full search for any weights at all: those in no ellipsoid get one.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.defaults import prediction as defaults
from kacflow.numerics.peaks import PolynomialCells, largest

_CHUNK_VALUES = 2**17  # they stay in the processor's cache
_CLUSTER_ITERATIONS = 6


@dataclass(frozen=True, eq=False)
class _Ellipsoid:
    """Some directions, and the only places at which their sums can peak."""

    centre: np.ndarray  # (directions,)
    metric: np.ndarray  # from an offset to a vector whose length is its distance
    radius: float
    candidates: np.ndarray  # (places, functions)
    distances: np.ndarray  # (places,), rising: nearer to the centre, a place is not the highest

    def search(self, weights: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the largest values (N,), or NaN for a direction that lies outside."""
        offsets = (directions - self.centre) @ self.metric
        distances = np.sqrt(np.einsum("nd,nd->n", offsets, offsets))
        inside = distances <= self.radius
        count = np.searchsorted(self.distances, distances.max(where=inside, initial=0), "right")
        size = max(1, _CHUNK_VALUES // count)
        parts = [
            (self.candidates[:count] @ weights[first : first + size].T).max(axis=0)
            for first in range(0, len(weights), size)
        ]
        return np.where(inside, np.concatenate(parts), np.nan)


@dataclass(frozen=True, eq=False)
class _Cover:
    """Ellipsoids, each of which serves the directions that are nearest to its anchor."""

    anchors: np.ndarray  # (ellipsoids, directions)
    ellipsoids: list[_Ellipsoid | None]  # None where the peak could be almost anywhere

    def search(self, weights: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the largest values (N,), or NaN for a direction that is not covered."""
        peaks = np.full(len(weights), np.nan)
        for ellipsoid, rows in zip(self.ellipsoids, _groups(directions, self.anchors), strict=True):
            if ellipsoid and len(rows):
                peaks[rows] = ellipsoid.search(weights.take(rows, 0), directions.take(rows, 0))
        return peaks


class PeakSearch:
    """Finds the largest value of `weights @ table`, for many rows of weights.

    Args:
        table: The functions' values, (functions, places).
        cells: The cells on which those values define polynomials, or None if there are none.
    """

    def __init__(self, table: np.ndarray, cells: PolynomialCells | None) -> None:
        self.table, self.cells = table, cells
        self._covers: list[_Cover] = []

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """Return the largest values (N,), for weights (N, functions)."""
        is_small = self.cells is None and self.table.shape[1] <= defaults.MAX_SEARCHED_PLACES
        if is_small or (len(weights) < defaults.MIN_COVERED_SUMS and not self._covers):
            return self._full_search(weights)
        directions = weights @ self._whitening[0]
        sizes = np.sqrt(np.einsum("nd,nd->n", directions, directions))
        means = weights @ self._means
        varies = np.isfinite(sizes) & (sizes > 1e-13 * np.abs(means))
        directions /= np.where(varies, sizes, 1)[:, None]
        peaks, rows = np.where(np.isfinite(sizes), means, np.nan), np.flatnonzero(varies)
        for index in range(defaults.MAX_PEAK_COVERS):
            left = slice(None) if len(rows) == len(weights) else rows
            if index == len(self._covers) and len(rows) >= defaults.MIN_COVERED_SUMS:
                self._covers.append(self._cover(directions[left]))
            if index >= len(self._covers) or not len(rows):
                break
            peaks[left] = found = self._covers[index].search(weights[left], directions[left])
            rows = rows[np.isnan(found)]
        peaks[rows] = self._full_search(weights[rows])
        return peaks

    def _full_search(self, weights: np.ndarray) -> np.ndarray:
        size = max(16, _CHUNK_VALUES // self.table.shape[1])
        parts = (weights[first : first + size] for first in range(0, len(weights), size))
        return np.concatenate([[], *(largest(part @ self.table, self.cells) for part in parts)])

    @cached_property
    def _means(self) -> np.ndarray:
        return np.asarray(self.table.mean(axis=1))

    @cached_property
    def _whitening(self) -> tuple[np.ndarray, np.ndarray]:
        """Matrices (functions, directions) that give orthonormal coordinates to the sums' shapes.

        The first acts on weights, and the second on a place's values less the means.
        """
        centred = self.table - self._means[:, None]
        gram = centred @ centred.T / centred.shape[1]
        scales = np.sqrt(np.diag(gram))
        varies = scales > 1e-13 * np.abs(self._means)
        inverse = varies / np.where(varies, scales, 1)
        energies, axes = np.linalg.eigh(gram * np.outer(inverse, inverse))
        kept = energies > 1e-14 * energies[-1]
        axes, roots = axes[:, kept], np.sqrt(energies[kept])
        return (scales * varies)[:, None] * axes * roots, inverse[:, None] * axes / roots

    def _shapes(self, values: np.ndarray) -> np.ndarray:
        """Map places' values (places, functions) to what multiplies a direction."""
        return np.asarray((values - self._means) @ self._whitening[1])

    @cached_property
    def _node_shapes(self) -> np.ndarray:
        return self._shapes(self.table.T)

    @cached_property
    def _bounding_shapes(self) -> np.ndarray:
        """The Bernstein coefficients of `_node_shapes`. Cells that share a node share its own."""
        assert self.cells is not None
        bounds = np.empty_like(self._node_shapes)
        size = max(1, _CHUNK_VALUES // self.cells.nodes.shape[1])
        for first in range(0, len(self.cells.nodes), size):
            nodes = self.cells.nodes[first : first + size]
            bounds[nodes] = self.cells.to_bernstein @ self._node_shapes[nodes]
        return bounds

    def _cover(self, directions: np.ndarray) -> _Cover:
        """Cluster these directions by Lloyd's iteration, and enclose each cluster."""
        count = int(
            np.clip(len(directions) // defaults.SUMS_PER_ELLIPSOID, 1, defaults.MAX_ELLIPSOIDS)
        )
        order = np.random.default_rng(0).permutation(len(directions))
        anchors, some = directions[order[:count]], directions[order[: 128 * count]]
        for _ in range(_CLUSTER_ITERATIONS):
            anchors = np.array([some[r].mean(axis=0) for r in _groups(some, anchors) if len(r)])
        groups = _groups(directions, anchors)
        return _Cover(anchors, [self._enclose(directions[r]) if len(r) else None for r in groups])

    def _enclose(self, directions: np.ndarray) -> _Ellipsoid | None:
        """Return an ellipsoid about these directions, unless it would have too many candidates."""
        centre = directions.mean(axis=0)
        offsets = directions - centre
        variances, axes = np.linalg.eigh(offsets.T @ offsets / len(offsets))
        # Axes in proportion to the roots of the deviations make the inequality sharpest.
        lengths = (np.maximum(variances, 0) + 1e-6 * variances[-1] + 1e-20) ** 0.25
        metric, stretch = axes / lengths, axes * lengths
        distances = np.linalg.norm(offsets @ metric, axis=1)
        radius = defaults.ELLIPSOID_MARGIN * float(distances.max())
        probes = np.vstack([centre, directions[np.argsort(distances)[-defaults.PEAK_PROBES :]]])

        def overtaking(shapes: np.ndarray, leaders: np.ndarray) -> np.ndarray:
            return _overtaking_distances(shapes, leaders, centre, stretch)

        def leaders_among(shapes: np.ndarray) -> np.ndarray:
            return np.asarray(shapes[np.unique((probes @ shapes.T).argmax(axis=1))])

        values, shapes = self.table.T, self._node_shapes
        if self.cells is not None:
            may_lead = overtaking(self._bounding_shapes, leaders_among(shapes)) <= radius
            nodes = self.cells.nodes[may_lead[self.cells.nodes].any(axis=1)]
            if len(nodes) * len(self.cells.lattice) > defaults.MAX_LATTICE_PLACES:
                return None
            values = (self.cells.lattice @ values[nodes]).reshape(-1, len(self.table))
            shapes = self._shapes(values)
        places = np.flatnonzero(overtaking(shapes, leaders_among(shapes)) <= radius)
        # From the highest down, and once only where cells share a place.
        heights = np.round(shapes[places] @ np.c_[-centre, probes[-1] + np.cos(centre)], 11)
        places = places[np.unique(heights, axis=0, return_index=True)[1]]
        for _ in range(2):  # against rivals from all over, and then against nearer neighbours
            step = -(-len(places) // defaults.PEAK_RIVALS)
            reach = overtaking(shapes[places], shapes[places[::step]])
            places, reach = places[reach <= radius], reach[reach <= radius]
        order = np.argsort(reach)
        return _Ellipsoid(centre, metric, radius, values[places[order]], reach[order])


def _overtaking_distances(
    shapes: np.ndarray, leaders: np.ndarray, centre: np.ndarray, stretch: np.ndarray
) -> np.ndarray:
    """Return (places,): how far from the centre each place stays below one of the leaders."""
    ahead, lead = leaders @ stretch, (leaders @ centre)[:, None]
    own_squares = np.einsum("ld,ld->l", ahead, ahead)[:, None]
    distances, size = np.empty(len(shapes)), max(1, _CHUNK_VALUES // max(ahead.shape))
    for first in range(0, len(shapes), size):
        part = shapes[first : first + size]
        behind = part @ stretch
        squares = (1 + 1e-13) * (own_squares + np.einsum("pd,pd->p", behind, behind))
        separations = np.sqrt(squares - 2 * ahead @ behind.T + 1e-300)
        gaps = lead - 1e-12 - part @ centre  # rounding must not put a place below itself
        distances[first : first + size] = (gaps / separations).max(axis=0)
    return np.maximum(distances, 0)


def _groups(directions: np.ndarray, anchors: np.ndarray) -> list[np.ndarray]:
    """Return, for each anchor, the rows of the directions that are nearest to it."""
    closeness = directions @ anchors.T
    closeness -= np.sum(anchors**2, axis=1) / 2
    nearest = closeness.argmax(axis=1).astype(np.int16)
    ends = np.bincount(nearest, minlength=len(anchors)).cumsum()
    return np.split(np.argsort(nearest, kind="stable"), ends[:-1])
