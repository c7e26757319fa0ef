"""The largest values of many weighted sums of the same few functions, without forming the sums.

Where a sum peaks depends only on its *direction*: its weights, less its mean and over its size. The
directions are covered by ellipsoids, and a place is dropped from one only when it is proved to be
below another throughout. So the result is that of a full search for any weights at all: those in
no ellipsoid get one.

The top of a hot spot is too flat for a direction of the whole sum to say where in it the peak is.
So the cells that mostly remain are parted into *zones*, each with a search, and directions, of its
own. What remains of the other cells are *guards*: bounds that each sum's peak is checked against.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from kacflow.defaults import prediction as defaults
from kacflow.numerics.ellipsoids import Cover, Ellipsoid, in_order
from kacflow.numerics.peaks import PolynomialCells, largest

_CHUNK_VALUES = 2**17  # they stay in the processor's cache
_ROUNDING = 1e-6  # of a sum's size, in float32


@dataclass(frozen=True, eq=False)
class _Sums:
    """Sums whose value at a place is mean + size·(direction·shape)."""

    weights: np.ndarray  # (N, functions)
    directions: np.ndarray  # (N, directions)
    means: np.ndarray
    sizes: np.ndarray

    def largest_among(self, rows: np.ndarray, shapes: np.ndarray) -> np.ndarray:
        """Return some sums' largest values at places whose shapes are in float32."""
        directions = self.directions.take(rows, 0).astype(np.float32)
        size = max(1, _CHUNK_VALUES // len(shapes))
        parts = (directions[first : first + size] for first in range(0, len(rows), size))
        peaks = np.concatenate([(shapes @ part.T).max(axis=0) for part in parts])
        return np.asarray(self.means[rows] + self.sizes[rows] * peaks)


@dataclass(frozen=True, eq=False)
class _AmongCandidates:
    """For each ellipsoid, what its `candidates` gives."""

    cover: Cover
    candidates: list[tuple[np.ndarray, np.ndarray] | None]

    def __call__(self, sums: _Sums) -> np.ndarray:
        """Return the largest values (N,), or NaN for a direction that is not covered."""
        peaks = np.full(len(sums.means), np.nan)
        for index, rows, distance in self.cover.members(sums.directions):
            if listed := self.candidates[index]:
                count = np.searchsorted(listed[1], distance, "right")
                peaks[rows] = sums.largest_among(rows, listed[0][:count])
        return peaks


@dataclass(frozen=True, eq=False)
class _AmongZones:
    """A search for each zone. Each ellipsoid has the zones that can hold its peaks, and guards."""

    cover: Cover
    zones: list["PeakSearch"]
    may_hold: np.ndarray  # (ellipsoids, zones)
    guards: list[tuple[np.ndarray, np.ndarray]]  # as `candidates` are listed

    def __call__(self, sums: _Sums) -> np.ndarray:
        """Return the largest values (N,), or NaN for a direction that is not covered."""
        peaks, bounds = np.full((2, len(sums.means)), np.nan)
        needed = np.zeros((len(self.zones), len(peaks)), bool)
        for index, rows, distance in self.cover.members(sums.directions):
            needed[np.flatnonzero(self.may_hold[index])[:, None], rows] = True
            shapes, distances = self.guards[index]
            if count := np.searchsorted(distances, distance, "right"):
                bounds[rows] = sums.largest_among(rows, shapes[:count])
        for zone, rows in zip(self.zones, map(np.flatnonzero, needed), strict=True):
            peaks[rows] = np.fmax(peaks[rows], zone(sums.weights.take(rows, 0)))
        return np.where(bounds > peaks + _ROUNDING * sums.sizes, np.nan, peaks)


class PeakSearch:
    """Finds the largest value of `weights @ table`, for many rows of weights.

    Args:
        table: The functions' values, (functions, places).
        cells: The cells on which those values define polynomials, or None if there are none.
        is_zone: Whether they are a zone already.
    """

    def __init__(
        self, table: np.ndarray, cells: PolynomialCells | None, is_zone: bool = False
    ) -> None:
        self.table, self.cells, self._is_zone = table, cells, is_zone
        self._shortcuts: list[_AmongCandidates | _AmongZones] = []

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """Return the largest values (N,), for weights (N, functions).

        Those of many rows are rounded, by about 1e-6 of how the sum varies.
        """
        is_small = self.cells is None and self.table.shape[1] <= defaults.MAX_SEARCHED_PLACES
        few = defaults.MAX_FLOAT64_INPUTS if self._shortcuts else defaults.MIN_COVERED_SUMS - 1
        if is_small or len(weights) <= few:
            return self._full_search(weights)
        sums = self._normalise(weights)
        is_finite = np.isfinite(sums.sizes + sums.means)
        peaks = np.where(is_finite, sums.means, np.nan)
        rows = np.flatnonzero(is_finite & (sums.sizes > 1e-13 * np.abs(sums.means)))
        for index in range(defaults.MAX_PEAK_COVERS):
            left = sums if len(rows) == len(weights) else self._normalise(weights[rows])
            if index == len(self._shortcuts) and len(rows) >= defaults.MIN_COVERED_SUMS:
                self._shortcuts.append(self._shortcut(Cover.of(left.directions)))
            if index >= len(self._shortcuts) or not len(rows):
                break
            peaks[rows] = found = self._shortcuts[index](left)
            rows = rows[np.isnan(found)]
        peaks[rows] = self._full_search(weights[rows])
        return peaks

    def _full_search(self, weights: np.ndarray) -> np.ndarray:
        size = max(16, _CHUNK_VALUES // self.table.shape[1])
        parts = (weights[first : first + size] for first in range(0, len(weights), size))
        return np.concatenate([[], *(largest(part @ self.table, self.cells) for part in parts)])

    def _normalise(self, weights: np.ndarray) -> _Sums:
        directions = weights @ self._whitening[0]
        sizes = np.sqrt(np.einsum("nd,nd->n", directions, directions))
        directions *= 1 / (sizes[:, None] + 1e-300)
        return _Sums(weights, directions, weights @ self._means, sizes)

    def _shortcut(self, cover: Cover) -> _AmongCandidates | _AmongZones:
        if (cells := self.cells) is None:
            shapes = self._node_shapes
            listed = [each.candidates(shapes, len(shapes) // 2) for each in cover.ellipsoids]
            return _AmongCandidates(cover, listed)
        bounds, ellipsoids = self._bounding_shapes, cover.ellipsoids
        distances = [e.overtaking(bounds, e.leaders(self._node_shapes)) for e in ellipsoids]
        remains = np.array(distances) <= np.array([[e.radius] for e in ellipsoids])
        hot = np.array([each[cells.nodes].any(axis=1) for each in remains])
        if np.median(hot.sum(axis=1)) > defaults.PEAK_CELLS:
            in_zone = self._zone_cells(cover, cells, remains)
            zones = _zones(cells.nodes, np.flatnonzero(in_zone))
            if len(zones) > 1 or not self._is_zone:
                guarded = remains & cells.bounds_outside(in_zone)
                guards = [
                    in_order(bounds[g], d[g]) for g, d in zip(guarded, distances, strict=True)
                ]
                may_hold = np.transpose([hot[:, zone].any(axis=1) for zone in zones])
                return _AmongZones(cover, [self._within(cells, z) for z in zones], may_hold, guards)
        pairs = zip(ellipsoids, hot, strict=True)
        return _AmongCandidates(cover, [self._on_lattice(e, cells, own) for e, own in pairs])

    def _zone_cells(self, cover: Cover, cells: PolynomialCells, remains: np.ndarray) -> np.ndarray:
        """Return (cells,): whether each often remains whole, or may well hold a probe's peak."""
        wholly = np.mean([each[cells.nodes].all(axis=1) for each in remains], axis=0)
        is_high = np.zeros(remains.shape[1], bool)
        for ellipsoid, places in zip(cover.ellipsoids, map(np.flatnonzero, remains), strict=True):
            at_nodes = (self._node_shapes[places] @ ellipsoid.probes.T).max(axis=0)
            bounds = self._bounding_shapes[places] @ ellipsoid.probes.T
            is_high[places] |= (bounds >= at_nodes - _ROUNDING).any(axis=1)
        return np.asarray((wholly >= defaults.ZONE_FREQUENCY) | is_high[cells.nodes].any(axis=1))

    def _within(self, cells: PolynomialCells, zone: np.ndarray) -> "PeakSearch":
        places, own = cells.among(zone)
        return PeakSearch(self.table[:, places], own, is_zone=True)

    def _on_lattice(
        self, ellipsoid: Ellipsoid, cells: PolynomialCells, is_hot: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        if is_hot.sum() * len(cells.lattice) > defaults.MAX_LATTICE_PLACES:
            return None
        shapes = cells.lattice @ self._node_shapes[cells.nodes[is_hot]]
        like_a_full_search = self.table.shape[1] + defaults.PEAK_CELLS * len(cells.lattice)
        return ellipsoid.candidates(shapes.reshape(-1, shapes.shape[-1]), like_a_full_search)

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

    @cached_property
    def _node_shapes(self) -> np.ndarray:
        """What multiplies a direction at each place, (places, directions)."""
        return np.asarray((self.table.T - self._means) @ self._whitening[1])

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


def _zones(nodes: np.ndarray, cells: np.ndarray) -> list[np.ndarray]:
    """Part some cells into groups that share no node, or leave them whole if those are many."""
    rows = np.arange(len(cells)).repeat(nodes.shape[1])
    incidence = sparse.csr_array((np.ones(len(rows)), (rows, nodes[cells].ravel())))
    count, labels = connected_components(incidence @ incidence.T)
    if count > defaults.MAX_PEAK_ZONES:
        return [cells]
    return [cells[labels == label] for label in range(count)]
