"""The interface to a shape, whatever represents it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

COORDINATE_RTOL = 1e-6  # of an axis; it allows for coordinates that were saved in float32
NEAR_BOUNDARY_RTOL = 1e-4  # it allows for points on a curve, written to four or five digits


class BoundaryPrimitive(NamedTuple):
    """A plane, a straight edge or a circular arc, whose signed distance has a closed form."""

    anchor: np.ndarray  # a point of a plane, or an arc's centre
    inward_normal: np.ndarray  # for an arc, the direction from its centre to its middle
    tangent: np.ndarray  # an edge's direction
    radius: float  # zero for a plane, and negative for a hole
    extent: tuple[float, float]  # an edge's ends along it, or the least cosine of an arc, twice
    overhangs: tuple[bool, bool]  # whether the edge's line leaves the shape beyond each end
    names: frozenset[str]


class Geometry(ABC):
    """A bounded shape with named pieces of boundary.

    Points are arrays (points, axes), in the problem's units of length. A periodic side and an axis
    of symmetry are *open*: they bound the shape, and are no part of its boundary.
    """

    @abstractmethod
    def volume_fraction(self, bounds: np.ndarray) -> float:
        """Return the fraction that the shape fills of its domain's box, (axes, 2)."""

    @abstractmethod
    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return (points,): whether each lies strictly inside."""

    @abstractmethod
    def covers(self, points: np.ndarray) -> np.ndarray:
        """Return (points,): whether each lies inside, or on the edge up to a user's rounding."""

    @abstractmethod
    def boundary_masks(
        self, points: np.ndarray, depth: float
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return which points lie on the boundary, and which on each named piece, as (points,).

        On a box, a point may lie inside by `depth`, as a fraction of the axis.
        """

    @abstractmethod
    def sample_boundary(
        self, bounds: np.ndarray, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return about `count` random points on the boundary, and their outward unit normals.

        Every side and edge gets some, however short it is. `bounds` (coordinates, 2) is the
        domain's box, and then any span of time, in which the points are uniform too.

        A checkpoint's weights fit only the scales that were measured at these points, so the order
        in which they take random numbers must not change.
        """

    @abstractmethod
    def normals_at(self, points: np.ndarray) -> np.ndarray:
        """Return (points, axes): the outward unit normal, or NaN away from the boundary."""

    @abstractmethod
    def boundary_primitives(self) -> list[BoundaryPrimitive]:
        """Return the boundary in the form that particles measure their distance from."""
