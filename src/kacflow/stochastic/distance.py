"""The signed distance from each piece of a geometry's boundary, in JAX. It is positive inside."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import particles as defaults
from kacflow.geometry.base import BoundaryPrimitive, Geometry


@dataclass(frozen=True, eq=False)
class SignedDistance(ABC):
    """A boundary in pieces. Points are arrays (M, axes)."""

    names: tuple[frozenset[str], ...]  # of each piece

    @abstractmethod
    def distances(self, points: Array) -> Array:
        """Return (M, pieces): the distance from each piece, continued beyond its ends."""

    @abstractmethod
    def inward_normal(self, points: Array, piece: Array) -> Array:
        """Return (M, axes): the gradient of each point's distance from its own `piece` (M,)."""

    @abstractmethod
    def normal_components(self, points: Array, vectors: Array) -> Array:
        """Return (M, pieces): the component of `vectors` along each piece's inward normal."""

    @abstractmethod
    def can_meet(self, start: Array, end: Array, radius: Array) -> Array:
        """Return (M, pieces): whether a step meets the piece itself if it reaches the distance 0.

        `radius` (M,) is how far the path may stray in the step.
        """


@dataclass(frozen=True, eq=False)
class BoxDistance(SignedDistance):
    """The sides of an axis-aligned box. Each point costs O(axes) for all the sides together."""

    axes: np.ndarray  # (sides,): the axis that is normal to each
    signs: np.ndarray  # (sides,): of its inward normal, so 1 at the low end
    coordinates: np.ndarray  # (sides,): where it lies on that axis

    def distances(self, points: Array) -> Array:
        """Return (M, sides), each from one coordinate."""
        return (points[:, self.axes] - self.coordinates) * self.signs

    def inward_normal(self, points: Array, piece: Array) -> Array:
        """Return (M, axes): a signed unit vector along the side's axis."""
        axis, sign = (jnp.asarray(column)[piece, None] for column in (self.axes, self.signs))
        return jnp.where(axis == np.arange(points.shape[1]), sign, 0)

    def normal_components(self, points: Array, vectors: Array) -> Array:
        """Return (M, sides), which does not depend on the points."""
        return vectors[:, self.axes] * self.signs

    def can_meet(self, start: Array, end: Array, radius: Array) -> Array:
        """Return all true, since a box lies wholly on one side of each of its planes."""
        return jnp.ones((len(start), len(self.axes)), bool)


@dataclass(frozen=True, eq=False)
class CurveDistance(SignedDistance):
    """Straight edges and circular arcs. Each array stacks that field of `BoundaryPrimitive`."""

    anchor: np.ndarray
    normal: np.ndarray
    tangent: np.ndarray
    radius: np.ndarray
    extent: np.ndarray
    overhangs: np.ndarray
    size: float  # of the shape

    def distances(self, points: Array) -> Array:
        """Return (M, pieces): the distance from each edge's line, or each arc's circle."""
        offsets = points[:, None] - self.anchor
        from_line = jnp.sum(offsets * self.normal, axis=-1)
        if not self.radius.any():
            return from_line
        from_circle = self.radius - np.sign(self.radius) * jnp.linalg.norm(offsets, axis=-1)
        return jnp.where(self.radius != 0, from_circle, from_line)

    def inward_normal(self, points: Array, piece: Array) -> Array:
        """Return (M, axes), which is radial for an arc."""
        return self._normals(points)[jnp.arange(len(points)), piece]

    def normal_components(self, points: Array, vectors: Array) -> Array:
        """Return (M, pieces), with an arc's normal taken where it is nearest to the point."""
        return jnp.sum(self._normals(points) * vectors[:, None], axis=-1)

    def can_meet(self, start: Array, end: Array, radius: Array) -> Array:
        """Return whether the step starts in front of the piece, and passes between its ends."""
        before, after = self.distances(start), self.distances(end)
        slack = defaults.BEHIND_RADIUS_FRACTION * radius + defaults.BEHIND_SIZE_FRACTION * self.size
        fraction = jnp.abs(before) / (jnp.abs(before) + jnp.abs(after) + 1e-300)
        crossings = start[:, None] + fraction[..., None] * (end - start)[:, None]
        return (before > -slack[..., None]) & self._within_extent(crossings, radius)

    def _normals(self, points: Array) -> Array:
        """Return (M, pieces, axes): every piece's inward normal."""
        offsets = points[:, None] - self.anchor
        if not self.radius.any():
            return jnp.broadcast_to(self.normal, offsets.shape)
        radial = offsets / (jnp.linalg.norm(offsets, axis=-1, keepdims=True) + 1e-300)
        side = np.sign(self.radius)[:, None]
        return jnp.where(side != 0, -side * radial, self.normal)

    def _within_extent(self, points: Array, radius: Array) -> Array:
        """Return whether each piece extends as far as its own point of (M, pieces, axes)."""
        offsets = points - self.anchor
        low, high = self.extent.T
        margin = radius[..., None, None] * self.overhangs
        along = jnp.sum(offsets * self.tangent, axis=-1)
        on_edge = (along >= low - margin[..., 0]) & (along <= high + margin[..., 1])
        on_arc = jnp.sum(offsets * self.normal, axis=-1) >= low * jnp.linalg.norm(offsets, axis=-1)
        return jnp.where(self.radius != 0, on_arc, on_edge)


def signed_distance(geometry: Geometry, size: float) -> SignedDistance:
    """Return the distance from the boundary of a `geometry`, whose longest side is `size`."""
    pieces = geometry.boundary_primitives()
    if all(map(_is_side_of_box, pieces)):
        return box_distance(geometry)
    *columns, names = zip(*pieces, strict=True)
    anchor, normal, tangent, radius, extent, overhangs = map(np.array, columns)
    return CurveDistance(names, anchor, normal, tangent, radius, extent, overhangs, size)


def box_distance(box: Geometry) -> BoxDistance:
    """Return the distance from the sides of an axis-aligned box, other than its open ones."""
    sides = box.boundary_primitives()
    return BoxDistance(
        names=tuple(side.names for side in sides),
        axes=np.array([np.abs(side.inward_normal).argmax() for side in sides], int),
        signs=np.array([side.inward_normal.sum() for side in sides]),
        coordinates=np.array([side.anchor @ np.abs(side.inward_normal) for side in sides]),
    )


def _is_side_of_box(piece: BoundaryPrimitive) -> bool:
    is_plane = piece.radius == 0 and not piece.tangent.any()
    return is_plane and np.count_nonzero(piece.inward_normal) == 1
