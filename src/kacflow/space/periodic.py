"""Functions on a periodic box, as trigonometric interpolants of even grids."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from sympy import Expr

from kacflow import limits
from kacflow.problem.domain import Domain
from kacflow.problem.symbolic import levels_in
from kacflow.space import fourier
from kacflow.space.base import Named, Space
from kacflow.space.evaluate import SpectralEvaluator
from kacflow.space.grid import Grid, Shape, largest, mode_numbers
from kacflow.space.lattice import Lattices
from kacflow.space.points import Points

if TYPE_CHECKING:
    from kacflow.space.elements import Elements


class Periodic(Space):
    """A function that ignores an axis may have a single point along it."""

    def __init__(self, domain: Domain) -> None:
        self.domain, self.dimensions = domain, len(domain.axes)
        self._lattices = Lattices(domain, [])

    def points(self, shape: Shape) -> Points:
        return Points(self.domain, Grid.on(self.domain, shape).coordinates())

    def weights(self, shape: Shape) -> np.ndarray:
        return np.full(shape, 1 / math.prod(shape))

    def resize(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        return fourier.resize(values, shape)

    def sample(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        return fourier.sample(values, shape)

    def at(self, values: np.ndarray, points: Points) -> np.ndarray:
        return fourier.at_phases(values, points.phases(), points.scattered)

    def bends(self, values: np.ndarray) -> np.ndarray:
        axes = range(-self.dimensions, 0)
        neighbours = sum(np.roll(values, by, axis) for axis in axes for by in (-1, 1))
        return np.asarray(neighbours - 2 * self.dimensions * values)

    def bands(self, values: np.ndarray) -> np.ndarray:
        """The root mean square in each octave of mode numbers."""
        shape = self.shape_of(values)
        power = np.abs(np.fft.rfftn(values, axes=range(-len(shape), 0), norm="forward")) ** 2
        radius = np.sqrt(sum(mode**2 for mode in mode_numbers(shape))).ravel()
        octave = np.floor(np.log2(np.maximum(radius, 0.5)))
        members = (octave[:, None] == np.arange(octave.max() + 1)).astype(float)
        return np.asarray(np.sqrt(2 * power.reshape(*values.shape[: -len(shape)], -1) @ members))

    def sketch(self, values: np.ndarray) -> np.ndarray:
        most = {1: 256, 2: 16, 3: 8}[self.dimensions]
        shape = tuple(min(size, most) for size in self.shape_of(values))
        return fourier.resize(values, shape).reshape(len(values), -1)

    def fit(self, shape: Shape, most_points: float = math.inf) -> Shape:
        return fourier.quick_shape(shape, most_points)

    def scaled(self, shape: Shape, factor: float) -> Shape:
        return self.fit(tuple(math.ceil(size * factor) for size in shape))

    def oversampled(self, shape: Shape) -> Shape:
        finer = self.scaled(shape, {1: 4, 2: 2, 3: 1.5}[self.dimensions])
        return largest(shape, self.fit(finer, limits.GRID_POINTS))

    def noticing(self, counts: Shape) -> Shape:
        return counts

    def resolving_shape(self, values: np.ndarray, tolerance: float) -> Shape:
        return fourier.resolving_shape(values, self.dimensions, tolerance)

    def evaluator(self, shape: Shape, values: Mapping[Any, Any], xp: Any = np) -> SpectralEvaluator:
        return SpectralEvaluator(Grid.on(self.domain, shape), values, xp=xp)

    def represent(self, expression: Expr, values: Named, shape: Shape) -> np.ndarray:
        """It is evaluated on a finer grid, so that little aliases onto this one."""
        given = [array.shape[1:] for array in values.values() if array.ndim > 1]
        fine = largest(self.oversampled(shape), *given)
        if levels_in(expression):  # a jump is misplaced by up to half a spacing
            room = limits.GRID_POINTS / math.prod(fine) / max(map(len, values.values()), default=1)
            fine = tuple(int(size * np.clip(room ** (1 / len(fine)), 1, 60.7)) for size in fine)
        result = self.evaluator(fine, self.laid_on(values, fine))(expression)
        whole = np.broadcast_to(result, np.broadcast_shapes(np.shape(result), (1, *fine)))
        with np.errstate(invalid="ignore"):
            return fourier.resize(whole, shape)

    def elements(self, shape: Shape) -> "Elements":
        return self._lattices.elements(shape)

    def along(self, axes: tuple[str, ...]) -> "Periodic":
        return Periodic(self.domain.box_along(axes))

    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        ignored = [index for index, axis in enumerate(self.domain.axes, 1) if axis not in axes]
        return np.expand_dims(values, tuple(ignored))
