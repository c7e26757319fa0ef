"""An axis-aligned box, in any number of dimensions."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kacflow.geometry.base import COORDINATE_RTOL, NEAR_BOUNDARY_RTOL, BoundaryPrimitive, Geometry
from kacflow.geometry.mesh import Mesh
from kacflow.numerics.namespace import as_array
from kacflow.numerics.reference_elements import CUBES, reference_element


@dataclass(frozen=True, eq=False)
class Box(Geometry):
    """A box whose sides have names such as `x_min`, and are all part of the `outline`."""

    axes: tuple[str, ...]
    bounds: np.ndarray  # (axes, 2)
    open_sides: frozenset[str] = frozenset()
    has_axis: bool = False  # whether `x_min`, which is then open, is an axis of symmetry

    def volume_fraction(self, bounds: np.ndarray) -> float:
        """Return 1, since a box is its own bounding box."""
        return 1.0

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return whether each point lies strictly between the bounds on every axis."""
        low, high = self.bounds.T
        return np.asarray(np.all((low < points) & (points < high), axis=1))

    def covers(self, points: np.ndarray) -> np.ndarray:
        """Return whether each point lies within the bounds, up to float32 rounding."""
        offsets = (points - self.bounds.mean(axis=1)) / self._lengths
        return as_array((abs(offsets) <= 0.5 + COORDINATE_RTOL).all(axis=1))

    def boundary_masks(
        self, points: np.ndarray, depth: float
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return masks for the outline and for each side that is not open."""
        masks, outline = {}, np.zeros(len(points), bool)
        for name, axis, sign, end in self._sides():
            inside, length = sign * (end - points[:, axis]), self._lengths[axis]
            masks[name] = (-COORDINATE_RTOL * length <= inside) & (inside <= depth * length)
            outline |= masks[name]
        return outline, masks | {"outline": outline}

    def sample_boundary(
        self, bounds: np.ndarray, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return equally many uniform points on each side, whatever its area."""
        sides = list(self._sides())
        each = count // len(sides)
        points = rng.uniform(bounds[:, :1], bounds[:, 1:], (len(sides), len(bounds), each))
        normals = np.zeros((len(sides), len(self.axes), each))
        for index, (_, axis, sign, end) in enumerate(sides):
            points[index, axis], normals[index, axis] = end, sign
        return np.hstack(list(points)).T, np.hstack(list(normals)).T

    def normals_at(self, points: np.ndarray) -> np.ndarray:
        """Return the normals. An axis of symmetry has one. At a corner, the last axis wins."""
        normals = np.full(points.shape, np.nan)
        on_axis = [("x_min", 0, -1, 0.0)] if self.has_axis else []
        for _, axis, sign, end in (*on_axis, *self._sides()):
            near = np.abs(points[:, axis] - end) <= NEAR_BOUNDARY_RTOL * self._lengths[axis]
            normals[near] = sign * np.eye(len(self.axes))[axis]
        return normals

    def boundary_primitives(self) -> list[BoundaryPrimitive]:
        """Return a plane for each side."""
        units = np.eye(len(self.axes))
        return [
            BoundaryPrimitive(
                anchor=end * units[axis],
                inward_normal=-sign * units[axis],
                tangent=np.zeros(len(units)),
                radius=0.0,
                extent=(-1.0, 1.0),
                overhangs=(False, False),
                names=frozenset({name, "outline"}),
            )
            for name, axis, sign, end in self._sides()
        ]

    def cells(self, breaks: list[list[float]]) -> Mesh:
        """Return the box as cells that end at these places along each axis, to integrate over."""
        lines = [
            np.unique(np.clip([*ends, *each], *ends))
            for ends, each in zip(self.bounds, breaks, strict=True)
        ]
        shape = [len(line) for line in lines]
        points = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, len(lines))
        element = reference_element(CUBES[len(lines)], 1)
        firsts = np.indices([count - 1 for count in shape]).reshape(len(lines), -1, 1)
        cells = np.ravel_multi_index(tuple(firsts + element.nodes.T[:, None].astype(int)), shape)
        return Mesh(element.cell_type, 1, points, np.asarray(cells))

    @property
    def _lengths(self) -> np.ndarray:
        return np.asarray(self.bounds[:, 1] - self.bounds[:, 0])

    def _sides(self) -> Iterator[tuple[str, int, int, float]]:
        """Yield each side that is not open: its name, axis, normal's sign and coordinate."""
        for index, (axis, (low, high)) in enumerate(zip(self.axes, self.bounds, strict=True)):
            for name, sign, end in ((f"{axis}_min", -1, low), (f"{axis}_max", 1, high)):
                if name not in self.open_sides:
                    yield name, index, sign, float(end)
