"""The method of images on any plane shape, at a cost that its number of edges does not change."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import KDTree

from kacflow.defaults import particles as defaults
from kacflow.geometry.plane import Curve
from kacflow.problem.domain import Domain
from kacflow.spaces.boundary import boundary_masks
from kacflow.spaces.lookup import Raster, take_by_sample
from kacflow.stochastic.boundaries import MirrorCondition, mirrored
from kacflow.stochastic.particles import ParticleState, Step


class NearestBoundary(eqx.Module):
    """Close points along a boundary, none at a corner, and which is nearest to each place."""

    index_at: Raster
    points: Any  # (2, points)
    normals: Any  # (2, points): outward
    curvatures: Any  # (points,): positive around a hole

    @classmethod
    def create(cls, domain: Domain, curves: Iterable[Curve]) -> "NearestBoundary":
        """Sample those of the domain's `curves` that bound it."""
        size, samples = max(domain.lengths), []
        for curve in curves:
            count = int(np.ceil(defaults.BOUNDARY_PIXELS * curve.length / size))
            along = curve.interpolate((np.arange(count) + 0.5) / count)
            samples.append(np.hstack([along, curve.centre - along if curve.centre else 0 * along]))
        points, radii = np.hsplit(np.vstack(samples), 2)
        on_boundary = boundary_masks(domain, points)[0]
        points, radii = points[on_boundary], radii[on_boundary]
        normals, tree = domain.geometry.normals_at(points), KDTree(points)
        curvatures = np.sum(normals * radii, axis=1) / (np.sum(radii**2, axis=1) + 1e-300)
        bounds = domain.bounds + defaults.BOUNDARY_MARGIN * size * np.array([-1, 1])
        index_at = Raster.create(
            bounds, size / defaults.BOUNDARY_PIXELS, lambda at: tree.query(at)[1]
        )
        return cls(index_at, points.T, normals.T.astype("f4"), curvatures.astype("f4"))


@dataclass(frozen=True, eq=False)
class MirrorInShape:
    """The rule that mirrors a particle that ends outside in the tangent nearest to it.

    Like `MirrorImage` it samples nothing, and what it reads is continuous across the boundary, so a
    lattice stays quiet. It has weak order one at least. The step must be short beside the holes,
    since a particle that crosses the middle of one leaves by the far side.

    Positions are (M, N or 1, nodes, 2).
    """

    nearest: NearestBoundary
    condition: MirrorCondition  # its arrays are (N or 1, boundary points)

    def apply(self, step: Step, state: ParticleState, key: Array) -> ParticleState:
        """Mirror along the conormal, twice for the sake of corners."""
        for _ in range(2):
            state = self._mirror(step, state)
        return state

    def _mirror(self, step: Step, state: ParticleState) -> ParticleState:
        index = self.nearest.index_at(state.position)
        offsets = jnp.sum(self.nearest.normals * self.nearest.points, axis=0)
        rows = (*self.nearest.normals, offsets, self.nearest.curvatures)
        x, y, offset, curvature = (jnp.take(row, index, mode="clip") for row in rows)
        depth = x * state.position[..., 0] + y * state.position[..., 1] - offset
        along_x, along_y = step.variance[..., 0] * x, step.variance[..., 1] * y
        variance = jnp.maximum(along_x * x + along_y * y, 1e-37)
        inward = -jnp.stack([along_x / variance, along_y / variance], axis=-1)
        condition = jax.tree.map(
            lambda data: data if np.ndim(data) == 0 else self._at(data, index), self.condition
        )
        return mirrored(state, condition, depth, inward, curvature)

    @staticmethod
    def _at(data: Array, index: Array) -> Array:
        rows = jnp.atleast_2d(data)
        return rows if rows.shape[1] == 1 else take_by_sample(rows, index)
