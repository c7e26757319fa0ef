"""A domain's walls as planes and arcs, for particles to measure their distance from."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.problem.domain import Domain


class SignedDistance(NamedTuple):
    """One row for each. The domain lies on the side to which the distance is positive."""

    anchor: np.ndarray  # a point of a plane, or an arc's centre
    inward_normal: (
        np.ndarray
    )  # a plane's normal, or the direction from an arc's centre to its middle
    tangent: np.ndarray  # an edge's direction
    radius: np.ndarray  # zero for a plane, and negative for a hole
    extent: np.ndarray  # (2,): an edge's ends along it, or the least cosine of an arc, twice
    overhangs: np.ndarray  # (2,): whether the edge's line leaves the domain beyond each end

    def distances(self, places: Array) -> tuple[Array, Array]:
        """From (M, axes) to the signed distance (M, barriers), and the inward normal."""
        offsets = places[:, None] - self.anchor
        flat = jnp.sum(offsets * self.inward_normal, axis=-1)
        normal = jnp.broadcast_to(self.inward_normal, offsets.shape)
        if not self.radius.any():
            return flat, normal
        radial = jnp.linalg.norm(offsets, axis=-1) + 1e-300
        side = np.sign(self.radius)
        around = -side[:, None] * offsets / radial[..., None]
        curved = self.radius != 0
        return jnp.where(curved, self.radius - side * radial, flat), jnp.where(
            curved[:, None], around, normal
        )

    def within_extent(self, places: Array, reach: Array) -> Array:
        """Whether each barrier extends as far as its own place (M, barriers, axes)."""
        offsets, margin = places - self.anchor, reach[:, None, None] * self.overhangs
        along = jnp.sum(offsets * self.tangent, axis=-1)
        straight = (along >= self.extent[:, 0] - margin[..., 0]) & (
            along <= self.extent[:, 1] + margin[..., 1]
        )
        facing = jnp.sum(offsets * self.inward_normal, axis=-1) >= self.extent[
            :, 0
        ] * jnp.linalg.norm(offsets, axis=-1)
        return jnp.where(self.radius != 0, facing, straight)


def signed_distance_of(domain: Domain) -> tuple[SignedDistance, list[frozenset[str]]]:
    """Return the distance from each piece of the boundary, and the names that each goes by."""
    pieces = domain.geometry.boundary_primitives()
    columns = (np.array([piece[i] for piece in pieces]) for i in range(len(SignedDistance._fields)))
    return SignedDistance(*columns), [piece.names for piece in pieces]
