"""The points at which users give and want values: any tensor grid, or scattered."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kacflow.errors import InputError
from kacflow.files.arrays import real_array
from kacflow.problem.domain import Domain, Interval
from kacflow.space import fourier

NEAR = 1e-6  # as a share of an axis; it allows for coordinates that were saved in float32
_BLOCK = 2**22  # the most interpolation weights to hold at once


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

    def values_of(self, values: np.ndarray) -> np.ndarray:
        """Functions on an even grid, at these points."""
        phases = [phases_of(self.coordinates[a], span) for a, span in self.domain.space.items()]
        if self.scattered and len(phases) > 1:
            return _at_scattered(values, phases)
        for axis, along in enumerate(phases, -len(phases)):
            values = _along_axis(values, axis, along)
        return values


def read_coordinate(values: object, axis: str, domain: Domain) -> np.ndarray:
    """A vector of coordinates, all within the domain."""
    array, span = real_array(values, f"The coordinate '{axis}'"), domain.space[axis]
    if array.size != max(array.shape, default=1):
        raise InputError(f"The coordinate '{axis}' must be a vector, and has shape {array.shape}.")
    vector = array.ravel()
    outside = np.abs(phases_of(vector, span) - 0.5) > 0.5 + NEAR
    if outside.any():
        raise InputError(
            f"The point {axis} = {vector[outside][0]:g} (index {np.argmax(outside)}) lies outside "
            f"the domain, where {axis} runs from {span.low:g} to {span.high:g}."
        )
    return vector


def read_points(arrays: Mapping[str, object], domain: Domain, scattered: bool) -> Points:
    if missing := [axis for axis in domain.axes if axis not in arrays]:
        raise InputError(f"The coordinate '{missing[0]}' is missing.")
    coordinates = {axis: read_coordinate(arrays[axis], axis, domain) for axis in domain.axes}
    if scattered and len({len(vector) for vector in coordinates.values()}) > 1:
        raise InputError("Scattered points need as many values in each coordinate.")
    return Points(domain, coordinates, scattered)


def phases_of(coordinates: np.ndarray, span: Interval) -> np.ndarray:
    return (coordinates - span.low) / span.length


def even_shift(phases: np.ndarray) -> float | None:
    """Where the points start, if they are evenly spaced over exactly one period."""
    offsets = phases - np.arange(len(phases)) / len(phases)
    if np.ptp(offsets) > NEAR:
        return None
    return 0.0 if abs(phases[0]) < 1e-12 else float(offsets.mean())


def _along_axis(values: np.ndarray, axis: int, phases: np.ndarray) -> np.ndarray:
    if (shift := even_shift(phases)) is not None:
        return fourier.sample_axis(values, axis, len(phases), shift)
    size, last = values.shape[axis], np.moveaxis(values, axis, -1)
    blocks = np.array_split(phases, math.ceil(len(phases) * size / _BLOCK))
    parts = [last @ fourier.interpolation_matrix(size, block).T for block in blocks]
    return np.moveaxis(np.concatenate(parts, axis=-1), -1, axis)


def _at_scattered(values: np.ndarray, phases: list[np.ndarray]) -> np.ndarray:
    shape, count = values.shape[-len(phases) :], len(phases[0])
    blocks = min(count, math.ceil(count * values.size / shape[-1] / _BLOCK))
    parts = []
    for rows in np.array_split(np.arange(count), blocks):
        *others, last = map(fourier.interpolation_matrix, shape, (p[rows] for p in phases))
        part = values @ last.T
        for weights in reversed(others):
            part = np.einsum("...ip,pi->...p", part, weights)
        parts.append(part)
    return np.concatenate(parts, axis=-1)
