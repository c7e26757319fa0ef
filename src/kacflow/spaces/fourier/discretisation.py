"""Functions on a periodic box, as trigonometric interpolants of even grids."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from sympy import Expr

from kacflow import limits
from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import level_sets_in
from kacflow.spaces.discretisation import Discretisation, NamedArrays
from kacflow.spaces.evaluate import SpectralEvaluator
from kacflow.spaces.fourier import interpolation
from kacflow.spaces.grid import Grid, Shape, max_shape, mode_numbers
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.points import Points

if TYPE_CHECKING:
    from kacflow.spaces.elements import FiniteElements


class FourierDiscretisation(Discretisation):
    """A function that ignores an axis may have a single point along it."""

    is_spectral = True

    def __init__(self, domain: Domain) -> None:
        self.domain, self.ndim = domain, len(domain.axes)
        self._element_space = TensorProductDiscretisation(domain, [])

    def points(self, shape: Shape) -> Points:
        return Points(self.domain, Grid.from_domain(self.domain, shape).coordinates())

    def weights(self, shape: Shape) -> np.ndarray:
        return np.full(shape, 1 / math.prod(shape))

    def resize(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        return interpolation.resize(values, shape)

    def sample(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        return interpolation.sample(values, shape)

    def interpolate(self, values: np.ndarray, points: Points) -> np.ndarray:
        return interpolation.fourier_interpolate(
            values, points.unit_coordinates(), points.scattered
        )

    def second_differences(self, values: np.ndarray) -> np.ndarray:
        axes = range(-self.ndim, 0)
        neighbours = sum(np.roll(values, by, axis) for axis in axes for by in (-1, 1))
        return np.asarray(neighbours - 2 * self.ndim * values)

    def band_rms(self, values: np.ndarray) -> np.ndarray:
        """The root mean square in each octave of mode numbers."""
        shape = self.shape_of(values)
        power = np.abs(np.fft.rfftn(values, axes=range(-len(shape), 0), norm="forward")) ** 2
        radius = np.sqrt(sum(mode**2 for mode in mode_numbers(shape))).ravel()
        octave = np.floor(np.log2(np.maximum(radius, 0.5)))
        members = (octave[:, None] == np.arange(octave.max() + 1)).astype(float)
        return np.asarray(np.sqrt(2 * power.reshape(*values.shape[: -len(shape)], -1) @ members))

    def sketch_nodes(self, shape: Shape) -> tuple[int, ...]:
        return ()  # the sketch keeps the lowest modes

    def sketch(self, values: np.ndarray, nodes: tuple[int, ...]) -> np.ndarray:
        most = {1: 256, 2: 16, 3: 8}[self.ndim]
        shape = tuple(min(size, most) for size in self.shape_of(values))
        return interpolation.resize(values, shape).reshape(len(values), -1)

    def fit_shape(self, shape: Shape, most_points: float = math.inf) -> Shape:
        return interpolation.fast_fft_shape(shape, most_points)

    def scaled_shape(self, shape: Shape, factor: float) -> Shape:
        return self.fit_shape(tuple(math.ceil(size * factor) for size in shape))

    def oversampled_shape(self, shape: Shape) -> Shape:
        finer = self.scaled_shape(shape, {1: 4, 2: 2, 3: 1.5}[self.ndim])
        return max_shape(shape, self.fit_shape(finer, limits.GRID_POINTS))

    def shape_for_counts(self, counts: Shape) -> Shape:
        return counts

    def resolving_shape(self, values: np.ndarray, tolerance: float) -> Shape:
        return interpolation.resolving_shape(values, self.ndim, tolerance)

    def evaluator(self, shape: Shape, values: Mapping[Any, Any], xp: Any = np) -> SpectralEvaluator:
        return SpectralEvaluator(Grid.from_domain(self.domain, shape), values, xp=xp)

    def project(self, expression: Expr, values: NamedArrays, shape: Shape) -> np.ndarray:
        """It is evaluated on a finer grid, so that little aliases onto this one."""
        given = [array.shape[1:] for array in values.values() if array.ndim > 1]
        fine = max_shape(self.oversampled_shape(shape), *given)
        if level_sets_in(expression):  # a jump is misplaced by up to half a spacing
            room = limits.GRID_POINTS / math.prod(fine) / max(map(len, values.values()), default=1)
            fine = tuple(int(size * np.clip(room ** (1 / len(fine)), 1, 60.7)) for size in fine)
        result = self.evaluator(fine, self.broadcast_inputs(values, fine))(expression)
        whole = np.broadcast_to(result, np.broadcast_shapes(np.shape(result), (1, *fine)))
        with np.errstate(invalid="ignore"):
            return interpolation.resize(whole, shape)

    def elements(self, shape: Shape) -> "FiniteElements":
        return self._element_space.elements(shape)

    def subspace(self, axes: tuple[str, ...]) -> "FourierDiscretisation":
        return FourierDiscretisation(self.domain.sub_box(axes))

    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        ignored = [index for index, axis in enumerate(self.domain.axes, 1) if axis not in axes]
        return np.expand_dims(values, tuple(ignored))
