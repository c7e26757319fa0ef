"""Uniform grids on a periodic box, and their real FFTs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import fft

from kacflow.problem.domain import Domain

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Grid:
    """A uniform grid on a periodic box.

    Each axis starts at the box's low end, and leaves out the high end, which repeats it. Arrays on
    a grid have its axes last.
    """

    axes: tuple[str, ...]
    origins: tuple[float, ...]
    lengths: tuple[float, ...]
    shape: Shape

    @classmethod
    def from_domain(cls, domain: Domain, shape: Shape) -> "Grid":
        """Return the grid with this shape on the domain's box."""
        origins = tuple(interval.low for interval in domain.intervals.values())
        return cls(domain.axes, origins, domain.lengths, tuple(shape))

    @property
    def size(self) -> int:
        """The number of points."""
        return math.prod(self.shape)

    @property
    def array_axes(self) -> tuple[int, ...]:
        """The negative indices of the grid's axes, in an array on it."""
        return tuple(range(-len(self.shape), 0))

    def coordinates(self) -> dict[str, np.ndarray]:
        """Return the vector of coordinates along each axis."""
        spans = zip(self.axes, self.origins, self.lengths, self.shape, strict=True)
        return {axis: origin + length * np.arange(n) / n for axis, origin, length, n in spans}

    def meshgrid(self) -> dict[str, np.ndarray]:
        """Return the coordinates, shaped to broadcast against one another."""
        return dict(zip(self.axes, np.ix_(*self.coordinates().values()), strict=True))

    def wavenumbers(self) -> tuple[np.ndarray, ...]:
        """Return each axis's wavenumbers, in radians per unit length, shaped for a spectrum."""
        modes = mode_numbers(self.shape)
        return tuple(2 * np.pi * m / length for m, length in zip(modes, self.lengths, strict=True))

    def to_spectrum(self, values: Any, xp: Any = np) -> Any:
        """Return the unnormalised real FFT of values that broadcast against the grid."""
        full = xp.broadcast_to(values, np.broadcast_shapes(np.shape(values), self.shape))
        return xp.fft.rfftn(full, axes=self.array_axes)

    def to_values(self, spectrum: Any, xp: Any = np) -> Any:
        """Return the values that have this spectrum. It is the inverse of `to_spectrum`."""
        return xp.fft.irfftn(spectrum, s=self.shape, axes=self.array_axes)


def mode_numbers(shape: Shape) -> tuple[np.ndarray, ...]:
    """Return each axis's signed mode numbers, shaped to broadcast against a real FFT."""
    signed = [np.rint(np.fft.fftfreq(n, 1 / n)) for n in shape[:-1]]
    return np.ix_(*signed, np.arange(shape[-1] // 2 + 1, dtype=float))


def fast_fft_size(min_size: float) -> int:
    """Return the next even size whose FFT is quick."""
    return 2 * int(fft.next_fast_len(math.ceil(min_size / 2), real=True))


def max_shape(*shapes: Shape) -> Shape:
    """Return the largest size along each axis."""
    return tuple(max(sizes) for sizes in zip(*shapes, strict=True))


def format_shape(shape: Shape) -> str:
    """Return the shape as text, such as 64×32."""
    return "×".join(map(str, shape))
