"""The points at which users give and want values: any tensor grid, or scattered."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kacflow.errors import InputError
from kacflow.files.arrays import real_array
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.problem.domain import Domain


@dataclass(frozen=True, eq=False)
class Points:
    """One vector for each axis: the lines of a grid, or the coordinates of scattered points."""

    domain: Domain
    coordinates: dict[str, np.ndarray]
    scattered: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = tuple(map(len, self.coordinates.values()))
        return sizes[:1] if self.scattered else sizes

    def meshgrid(self) -> dict[str, np.ndarray]:
        """The coordinates, shaped to broadcast against one another."""
        lines = self.coordinates.values()
        return dict(zip(self.coordinates, lines if self.scattered else np.ix_(*lines), strict=True))

    def to_array(self) -> np.ndarray:
        """(points, axes)."""
        return np.stack([a.ravel() for a in np.broadcast_arrays(*self.meshgrid().values())], axis=1)

    @classmethod
    def from_array(cls, domain: Domain, listed: np.ndarray) -> "Points":
        return cls(domain, dict(zip(domain.axes, listed.T, strict=True)), scattered=True)

    def unit_coordinates(self) -> list[np.ndarray]:
        """The coordinates, as shares of the domain's box."""
        spans = self.domain.intervals.items()
        return [(self.coordinates[axis] - span.low) / span.length for axis, span in spans]

    def with_domain(self, domain: Domain) -> "Points":
        """The same points in another domain, which may have fewer axes."""
        return Points(
            domain, {axis: self.coordinates[axis] for axis in domain.axes}, self.scattered
        )


def read_coordinate(values: object, axis: str) -> np.ndarray:
    array = real_array(values, f"The coordinate '{axis}'")
    if array.size != max(array.shape, default=1):
        raise InputError(f"The coordinate '{axis}' must be a vector, and has shape {array.shape}.")
    return array.ravel()


def read_points(arrays: Mapping[str, object], domain: Domain, scattered: bool) -> Points:
    """Points that all lie within the domain."""
    if missing := [axis for axis in domain.axes if axis not in arrays]:
        raise InputError(f"The coordinate '{missing[0]}' is missing.")
    points = Points(
        domain, {axis: read_coordinate(arrays[axis], axis) for axis in domain.axes}, scattered
    )
    if scattered and len({len(vector) for vector in points.coordinates.values()}) > 1:
        raise InputError("Scattered points need as many values in each coordinate.")
    if domain.region is not None:
        if (outside := ~inside_region(points)).any():
            raise _outside_error(points, int(np.argmax(outside)), "")
        return points
    for (axis, span), phases in zip(
        domain.intervals.items(), points.unit_coordinates(), strict=True
    ):
        if (outside := np.abs(phases - 0.5) > 0.5 + COORDINATE_RTOL).any():
            named = points if scattered else points.with_domain(domain.sub_box((axis,)))
            where = f", where {axis} runs from {span.low:g} to {span.high:g}"
            raise _outside_error(named, int(np.argmax(outside)), where)
    return points


def inside_region(points: Points) -> np.ndarray:
    """Return (points,): whether each lies in the domain, or nearly on its boundary."""
    return points.domain.geometry.covers(points.to_array())


def _outside_error(points: Points, index: int, where: str) -> InputError:
    place = zip(points.coordinates, points.to_array()[index], strict=True)
    text = ", ".join(f"{axis} = {value:g}" for axis, value in place)
    return InputError(f"The point {text} (index {index}) lies outside the domain{where}.")


def check_times(times: np.ndarray | None, domain: Domain) -> None:
    span = domain.time
    if (
        times is not None
        and (
            outside := np.abs((times - span.low) / span.length - 0.5) > 0.5 + COORDINATE_RTOL
        ).any()
    ):
        raise InputError(
            f"The time t = {times[outside.argmax()]:g} (index {outside.argmax()}) lies outside the "
            f"domain, where t runs from {span.low:g} to {span.high:g}."
        )


def delaunay_triangles(points: Points) -> np.ndarray | None:
    """For drawing scattered points in a plane: Delaunay's, without those across a hole."""
    from scipy.spatial import Delaunay, QhullError

    if not points.scattered or len(points.coordinates) != 2:
        return None
    try:
        triangles = Delaunay(listed := points.to_array()).simplices
    except QhullError:  # they are too few, or in a line
        return None
    kept = triangles[
        inside_region(Points.from_array(points.domain, listed[triangles].mean(axis=1)))
    ]
    return kept if len(kept) else None
