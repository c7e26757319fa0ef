"""A domain's walls as planes and arcs, for particles to measure their distance from."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import shapely
from jax import Array

from kacflow.problem.domain import Domain
from kacflow.problem.shapes import Curve, Region
from kacflow.spaces.boundary import has_symmetry_axis, is_boundary_curve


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
    """And the names that each goes by."""
    if domain.region:
        curves = [curve for curve in domain.region.curves if is_boundary_curve(curve, domain)]
        rows = [_curve_row(curve, domain.region) for curve in curves]
        names = [c.names for c in curves]
    else:
        rows, names = [], []
        for unit, (axis, span) in zip(
            np.eye(len(domain.axes)), domain.intervals.items(), strict=True
        ):
            for name, end, inward in (
                (f"{axis}_min", span.low, unit),
                (f"{axis}_max", span.high, -unit),
            ):
                if axis not in domain.periodic and not (
                    name == "x_min" and has_symmetry_axis(domain)
                ):
                    rows.append((end * unit, inward, 0 * unit, 0.0, (-1.0, 1.0), (False, False)))
                    names.append(frozenset({name, "outline"}))
    return SignedDistance(*(np.array([row[i] for row in rows]) for i in range(6))), names


def _curve_row(curve: Curve, region: Region) -> tuple[object, ...]:
    nudge = 1e-4 * min(curve.line.length, region.area.area**0.5)
    middle = shapely.get_coordinates(curve.line.interpolate(0.5, normalized=True))[0]
    if curve.centre:
        radius = np.linalg.norm(curve.points[0] - curve.centre)
        outward = (middle - curve.centre) / np.linalg.norm(middle - curve.centre)
        hole = shapely.contains_xy(region.area, *(middle + nudge * outward))
        cosine = -2.0 if curve.line.is_closed else np.cos(curve.line.length / radius / 2)
        return (
            curve.centre,
            outward,
            np.zeros(2),
            -radius if hole else radius,
            (cosine, cosine),
            (False, False),
        )
    first, last = curve.points[[0, -1]]
    along = (last - first) / curve.line.length
    left = np.array([-along[1], along[0]])
    inward = left if shapely.contains_xy(region.area, *(middle + nudge * left)) else -left
    beyond = shapely.points([first - nudge * along, last + nudge * along])
    return (
        first,
        inward,
        along,
        0.0,
        (0.0, curve.line.length),
        shapely.distance(region.area, beyond) > nudge / 100,
    )
