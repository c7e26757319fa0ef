"""Whether a point that JAX is tracing lies in a domain.

Shapely and the trees of a mesh cannot be traced. These tests are of a fixed size, and allow a point
no further outside than `Geometry.covers` does.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.geometry.part import Part
from kacflow.geometry.plane import PlaneRegion
from kacflow.problem.domain import Domain
from kacflow.spaces.moving.location import nearest_cell


def is_inside(domain: Domain, coordinates: Mapping[str, Array]) -> Array:
    """Return whether one point and its time are in the domain and its span, up to rounding."""
    point: Any = jnp.stack([coordinates[axis] for axis in domain.axes])
    geometry = domain.geometry
    if isinstance(geometry, PlaneRegion):
        inside = _is_enclosed(geometry.covering_edges, point)
    elif isinstance(geometry, Part):
        cell, distance = nearest_cell(geometry.mesh, point)
        inside = distance <= jnp.asarray(geometry.cell_reaches)[cell]
    else:
        inside = jnp.asarray(geometry.covers(point[None])[0])
    if domain.steady:
        return inside
    fraction = (coordinates["t"] - domain.time.low) / domain.time.length
    return inside & (abs(fraction - 0.5) <= 0.5 + COORDINATE_RTOL)


def _is_enclosed(edges: np.ndarray, point: Array) -> Array:
    """Return whether a ray along x crosses an odd number of the edges, (2 ends, 2 axes, edges)."""
    (x0, y0), (x1, y1) = edges[0] - point[:, None], edges[1] - point[:, None]
    is_ahead = (x0 * y1 > x1 * y0) == (y1 > y0)
    return jnp.sum(((y0 > 0) != (y1 > 0)) & is_ahead) % 2 == 1
