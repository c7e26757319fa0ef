"""Drawing triangles in space with a depth buffer, in parallel projection.

Matplotlib sorts whole triangles by depth, which is slow, and wrong beside a thin layer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

_CHUNK_PIXELS = 2**18
_ELEVATION, _AZIMUTH = np.radians(28), np.radians(33)
_LIGHT = np.array([-0.35, 0.65, 0.67])  # to the right, up, and towards the viewer
_CREASE_COSINE = 0.8
_EDGE_BRIGHTNESS = 0.35


def camera(sides: tuple[float, float, float]) -> np.ndarray:
    """Return rows for right, up and towards a viewer who is on these sides, ±1, along each axis."""
    level = np.cos(_ELEVATION)
    towards = np.array([level * np.sin(_AZIMUTH), level * np.cos(_AZIMUTH), np.sin(_ELEVATION)])
    towards *= sides
    right = np.cross([0, 0, 1], towards) / level
    return np.array([right, np.cross(towards, right), towards])


@dataclass(frozen=True, eq=False)
class Raster:
    """The nearest triangle at each pixel. Rows run upwards.

    Attributes:
        view: As `camera` returns it.
        triangles: (rows, columns). It is -1 where there is none.
        weights: (rows, columns, 3): those of the triangle's corners.
        brightness: (rows, columns): from 0 to 1, by the light. It is low along outlines.
    """

    view: np.ndarray
    triangles: np.ndarray
    weights: np.ndarray
    brightness: np.ndarray

    def interpolate(self, values: np.ndarray) -> np.ndarray:
        """Return (rows, columns) from values at the triangles' corners, (triangles, 3)."""
        return np.asarray(np.einsum("rck,rck->rc", values[self.triangles], self.weights))

    def show(self, panel: Axes, colours: np.ndarray) -> None:
        """Draw it in these colours (rows, columns, 3 or 4), with the directions of the axes."""
        image = np.dstack([colours[..., :3] * self.brightness[..., None], self.triangles >= 0])
        panel.imshow((255 * image).astype(np.uint8), origin="lower", interpolation="antialiased")
        length = 0.09 * max(self.triangles.shape)
        origin = np.array([-0.3, 0.3]) * length
        for axis, direction in zip("xyz", length * self.view[:2].T, strict=True):
            panel.plot(*np.c_[origin, origin + direction], color="0.3", linewidth=0.8)
            x, y = origin + 1.3 * direction
            panel.text(x, y, axis, ha="center", va="center", size="small")
        panel.set_axis_off()
        rows, columns = self.triangles.shape
        panel.set(xlim=(-1.5 * length, columns), ylim=(-0.6 * length, max(rows, 2 * length)))


def rasterise_triangles(
    corners: np.ndarray,
    view: np.ndarray,
    pixels: int,
    is_removed: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Raster:
    """Draw triangles (triangles, 3, 3), with this many pixels along the picture's longer side.

    `is_removed` says which positions (points, 3) are cut away.
    """
    seen = corners @ view.T
    seen -= seen.min(axis=(0, 1))
    seen = seen * ((pixels - 3) / seen[..., :2].max()) + 1
    columns, rows = seen[..., :2].max(axis=(0, 1)).astype(int) + 2
    edges = seen[:, 1:] - seen[:, :1]
    normals = np.cross(edges[:, 0], edges[:, 1])
    low = np.ceil(seen[..., :2].min(axis=1)).astype(int)
    spans = seen[..., :2].max(axis=1).astype(int) - low + 1
    counts = spans.prod(axis=1) * (np.abs(normals[:, 2]) > 1e-9)
    depths, nearest = np.full(rows * columns, -np.inf), np.full(rows * columns, -1)
    weights, ends = np.zeros((rows * columns, 3)), np.cumsum(counts)
    starts = np.unique(ends.searchsorted(np.arange(0, ends[-1], _CHUNK_PIXELS), "right"))
    for chunk in np.split(np.arange(len(corners)), starts[1:]):
        own = chunk.repeat(counts[chunk])
        within = np.arange(ends[chunk[-1]] - len(own), ends[chunk[-1]]) - (ends - counts)[own]
        y, x = np.divmod(within, spans[own, 0]) + low[own].T[::-1]
        dx, dy, area = x - seen[own, 0, 0], y - seen[own, 0, 1], normals[own, 2]
        second = (dx * edges[own, 1, 1] - dy * edges[own, 1, 0]) / area
        third = (dy * edges[own, 0, 0] - dx * edges[own, 0, 1]) / area
        hits = np.flatnonzero(np.minimum(np.minimum(second, third), 1 - second - third) > -1e-9)
        shares = np.stack([1 - second[hits] - third[hits], second[hits], third[hits]], axis=1)
        if is_removed:
            is_kept = ~is_removed(np.einsum("pk,pka->pa", shares, corners[own[hits]]))
            hits, shares = hits[is_kept], shares[is_kept]
        own, places = own[hits], (y * columns + x)[hits]
        depth = np.einsum("pk,pk->p", shares, seen[own, :, 2])
        np.maximum.at(depths, places, depth)
        wins = depth == depths[places]
        nearest[places[wins]], weights[places[wins]] = own[wins], shares[wins]
    nearest, depths = nearest.reshape(rows, columns), depths.reshape(rows, columns)
    brightness = _brightness(normals[nearest], np.where(nearest < 0, -10.0 * pixels, depths))
    return Raster(view, nearest, weights.reshape(rows, columns, 3), brightness)


def _brightness(normals: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Shade lightly, so that colours can still be read, and darken creases and outlines."""
    normals = normals * np.sign(normals[..., 2:])
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True) + 1e-300
    brightness = 0.8 + 0.2 * (normals @ _LIGHT).clip(0, 1)
    for along, axis in enumerate((1, 0)):
        for step in (-1, 1):
            drop = depths - np.roll(depths, step, axis)
            slope = np.abs(normals[..., along]) / np.maximum(normals[..., 2], 0.05)
            is_crease = (normals * np.roll(normals, step, axis)).sum(axis=-1) < _CREASE_COSINE
            brightness[(drop > 1.5 + 2 * slope) | (is_crease & (step > 0))] = _EDGE_BRIGHTNESS
    return np.asarray(brightness)
