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


def wall_points(domain: Domain, curves: Iterable[Curve]) -> np.ndarray:
    """Return (points, 2), close together along the boundary, and none at a corner."""
    spacing = max(domain.lengths) / defaults.WALL_PIXELS
    counts = [(curve, int(np.ceil(curve.length / spacing))) for curve in curves]
    points = np.vstack([curve.interpolate((np.arange(n) + 0.5) / n) for curve, n in counts])
    return np.asarray(points[boundary_masks(domain, points)[0]])


class NearestWall(eqx.Module):
    """The tangents at some points of a boundary, and which of those is nearest to each place."""

    index_at: Raster
    tangents: Any  # (3, points): the outward normal, and its product with the point

    @classmethod
    def create(cls, domain: Domain, points: np.ndarray) -> "NearestWall":
        """Take the tangents at these `wall_points`."""
        normals, tree, size = (
            domain.geometry.normals_at(points),
            KDTree(points),
            max(domain.lengths),
        )
        bounds = domain.bounds + defaults.WALL_MARGIN * size * np.array([-1, 1])
        index_at = Raster.create(bounds, size / defaults.WALL_PIXELS, lambda at: tree.query(at)[1])
        return cls(index_at, np.vstack([normals.T, np.sum(normals * points, axis=1)]).astype("f4"))


@dataclass(frozen=True, eq=False)
class MirrorInShape:
    """The rule that mirrors a particle that ends outside in the tangent nearest to it.

    Like `MirrorImage` it samples nothing, and what it reads is continuous across the wall, so a
    lattice stays quiet. A curved wall leaves it the weak order one. The step must be short beside
    the holes, since a particle that crosses the middle of one leaves by the far side.

    Positions are (M, N or 1, nodes, 2).
    """

    walls: NearestWall
    condition: MirrorCondition  # its arrays are (N or 1, wall points)

    def apply(self, step: Step, state: ParticleState, key: Array) -> ParticleState:
        """Mirror along the conormal, twice for the sake of corners."""
        for _ in range(2):
            state = self._mirror(step, state)
        return state

    def _mirror(self, step: Step, state: ParticleState) -> ParticleState:
        index = self.walls.index_at(state.position)
        x, y, offset = (jnp.take(row, index, mode="clip") for row in self.walls.tangents)
        depth = x * state.position[..., 0] + y * state.position[..., 1] - offset
        along_x, along_y = step.variance[..., 0] * x, step.variance[..., 1] * y
        variance = jnp.maximum(along_x * x + along_y * y, 1e-37)
        inward = -jnp.stack([along_x / variance, along_y / variance], axis=-1)
        condition = jax.tree.map(
            lambda data: data if np.ndim(data) == 0 else self._at(data, index), self.condition
        )
        return mirrored(state, condition, depth, inward)

    @staticmethod
    def _at(data: Array, index: Array) -> Array:
        rows = jnp.atleast_2d(data)
        return rows if rows.shape[1] == 1 else take_by_sample(rows, index)
