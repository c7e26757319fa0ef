"""The points at which users give and ask for values: any tensor grid, or scattered."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from kacflow.errors import InputError
from kacflow.files.arrays import real_array
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.geometry.mesh import Mesh
from kacflow.problem.domain import Domain, Interval


@dataclass(frozen=True, eq=False)
class Points:
    """A tensor grid or a list of points, in the domain's units.

    `coordinates` has one vector for each axis: the lines of the grid, or one entry for each
    scattered point. If they are the points of a mesh, in its order, then `mesh` has its cells.

    Where the shape is an input, they are points of the reference shape, and move with it. Those
    that are `fixed` stay in place, and may be outside some shapes.
    """

    domain: Domain
    coordinates: dict[str, np.ndarray]
    scattered: bool = False
    mesh: Mesh | None = None
    fixed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one function's values at these points."""
        sizes = tuple(map(len, self.coordinates.values()))
        return sizes[:1] if self.scattered else sizes

    def meshgrid(self) -> dict[str, np.ndarray]:
        """Return the coordinates, shaped to broadcast against one another."""
        lines = self.coordinates.values()
        return dict(zip(self.coordinates, lines if self.scattered else np.ix_(*lines), strict=True))

    def to_array(self) -> np.ndarray:
        """Return the points as rows, (points, axes), with the last axis varying fastest."""
        return np.stack([a.ravel() for a in np.broadcast_arrays(*self.meshgrid().values())], axis=1)

    @classmethod
    def from_array(cls, domain: Domain, rows: np.ndarray) -> "Points":
        """Return scattered points from rows, (points, axes)."""
        return cls(domain, dict(zip(domain.axes, rows.T, strict=True)), scattered=True)

    def unit_coordinates(self) -> list[np.ndarray]:
        """Return each axis's coordinates as fractions of the domain's box."""
        spans = self.domain.intervals.items()
        return [(self.coordinates[axis] - span.low) / span.length for axis, span in spans]

    def with_domain(self, domain: Domain) -> "Points":
        """Return the same points in another domain, which may have fewer axes."""
        return Points(
            domain, {axis: self.coordinates[axis] for axis in domain.axes}, self.scattered
        )


@lru_cache(maxsize=8)
def mesh_points(domain: Domain) -> Points:
    """Return a mesh file's points, in its order, or a generated mesh's nodes of order 2."""
    assert domain.mesh is not None
    mesh = domain.mesh.with_order(2) if domain.part and domain.part.is_generated else domain.mesh
    return replace(Points.from_array(domain, mesh.points), mesh=mesh)


def read_coordinate(values: object, axis: str) -> np.ndarray:
    """Return a user's coordinate as a real vector, or raise `InputError`."""
    array = real_array(values, f"The coordinate '{axis}'")
    if array.size != max(array.shape, default=1):
        raise InputError(f"The coordinate '{axis}' must be a vector, and has shape {array.shape}.")
    return array.ravel()


def read_points(arrays: Mapping[str, object], domain: Domain, scattered: bool) -> Points:
    """Return a user's coordinates as points. Raise `InputError` if any is outside the domain.

    Where the shape is an input, they are `fixed`, and need only be near its shapes.
    """
    if domain.deformation:
        ends = zip(domain.axes, domain.deformation.bounds.tolist(), strict=True)
        around = {axis: Interval(2 * low - high, 2 * high - low) for axis, (low, high) in ends}
        near = read_points(arrays, domain.box(around), scattered)
        return replace(near, domain=domain, fixed=True)
    if missing := [axis for axis in domain.axes if axis not in arrays]:
        raise InputError(f"The coordinate '{missing[0]}' is missing.")
    coordinates = {axis: read_coordinate(arrays[axis], axis) for axis in domain.axes}
    points = Points(domain, coordinates, scattered)
    if scattered and len({len(vector) for vector in coordinates.values()}) > 1:
        raise InputError("Scattered points need as many values in each coordinate.")
    if not domain.is_box:
        if (outside := ~inside_region(points)).any():
            raise _outside_error(points, int(np.argmax(outside)), "")
        return points
    for (axis, span), fractions in zip(
        domain.intervals.items(), points.unit_coordinates(), strict=True
    ):
        if (outside := np.abs(fractions - 0.5) > 0.5 + COORDINATE_RTOL).any():
            named = points if scattered else points.with_domain(domain.sub_box((axis,)))
            where = f", where {axis} runs from {span.low:g} to {span.high:g}"
            raise _outside_error(named, int(np.argmax(outside)), where)
    return points


def inside_region(points: Points) -> np.ndarray:
    """Return (points,): whether each lies in the domain, or nearly on its boundary."""
    return points.domain.geometry.covers(points.to_array())


def _outside_error(points: Points, index: int, where: str) -> InputError:
    point = zip(points.coordinates, points.to_array()[index], strict=True)
    text = ", ".join(f"{axis} = {value:g}" for axis, value in point)
    return InputError(f"The point {text} (index {index}) lies outside the domain{where}.")


def check_times(times: np.ndarray | None, domain: Domain) -> None:
    """Raise `InputError` if any time lies outside the domain's span."""
    if times is None:
        return
    span = domain.time
    outside = np.abs((times - span.low) / span.length - 0.5) > 0.5 + COORDINATE_RTOL
    if outside.any():
        raise InputError(
            f"The time t = {times[outside.argmax()]:g} (index {outside.argmax()}) lies outside the "
            f"domain, where t runs from {span.low:g} to {span.high:g}."
        )


def delaunay_triangles(points: Points) -> np.ndarray | None:
    """Return (triangles, 3) for plotting scattered points in a plane, or None if there are none.

    They are Delaunay's, less those across a hole.
    """
    from scipy.spatial import Delaunay, QhullError

    if not points.scattered or len(points.coordinates) != 2:
        return None
    try:
        triangles = Delaunay(rows := points.to_array()).simplices
    except QhullError:  # they are too few, or in a line
        return None
    centres = Points.from_array(points.domain, rows[triangles].mean(axis=1))
    kept = triangles[inside_region(centres)]
    return kept if len(kept) else None
