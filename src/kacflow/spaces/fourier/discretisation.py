"""Functions on a periodic box, as trigonometric interpolants of uniform grids."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from sympy import Expr

from kacflow import limits
from kacflow.defaults import spaces as defaults
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import level_sets_in
from kacflow.spaces.discretisation import Discretisation, NamedArrays
from kacflow.spaces.elements import FiniteElements
from kacflow.spaces.evaluate import SpectralEvaluator
from kacflow.spaces.fourier import interpolation
from kacflow.spaces.grid import Grid, Shape, max_shape, mode_numbers
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.points import Points

# The most points along each axis of a sketch, by the number of axes. Saved runs depend on them.
_SKETCH_SIZES = {1: 256, 2: 16, 3: 8}


class FourierDiscretisation(Discretisation):
    """Uniform periodic grids, of any shape.

    A function that does not depend on an axis may have a single point along it.
    """

    is_spectral = True

    def __init__(self, domain: Domain) -> None:
        self.domain, self.ndim = domain, len(domain.axes)
        self._element_space = TensorProductDiscretisation(domain, [])

    def points(self, shape: Shape) -> Points:
        """Return the uniform grid, without the high end of each axis."""
        return Points(self.domain, Grid.from_domain(self.domain, shape).coordinates())

    def weights(self, shape: Shape) -> np.ndarray:
        """Return equal weights: the trapezoidal rule."""
        return np.full(shape, 1 / math.prod(shape))

    def resize(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Truncate the spectrum, or pad it with zeros."""
        return interpolation.resize(values, shape)

    def sample(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Evaluate the interpolant on another grid, with no mode dropped."""
        return interpolation.sample(values, shape)

    def interpolate(self, values: np.ndarray, points: Points) -> np.ndarray:
        """Evaluate the trigonometric interpolant."""
        return interpolation.fourier_interpolate(
            values, points.unit_coordinates(), points.scattered
        )

    def second_differences(self, values: np.ndarray) -> np.ndarray:
        """Return the sum over the axes of u[i-1] - 2·u[i] + u[i+1]."""
        axes, xp = range(-self.ndim, 0), namespace_of(values)
        neighbours = sum(xp.roll(values, by, axis) for axis in axes for by in (-1, 1))
        return as_array(neighbours - 2 * self.ndim * values)

    def band_rms(self, values: np.ndarray) -> np.ndarray:
        """Return the root mean square in each octave of mode numbers, without the mean."""
        shape, xp = self.shape_of(values), namespace_of(values)
        power = xp.abs(xp.fft.rfftn(values, axes=range(-len(shape), 0), norm="forward")) ** 2
        radius = np.sqrt(sum(mode**2 for mode in mode_numbers(shape))).ravel()
        octave = np.floor(np.log2(np.maximum(radius, 0.5)))
        in_octave = (octave[:, None] == np.arange(octave.max() + 1)).astype(float)
        return as_array(xp.sqrt(2 * power.reshape(*values.shape[: -len(shape)], -1) @ in_octave))

    def sketch_nodes(self, shape: Shape) -> tuple[int, ...]:
        """Return no nodes, since the sketch keeps modes."""
        return ()

    def sketch(self, values: np.ndarray, nodes: tuple[int, ...]) -> np.ndarray:
        """Return the lowest modes, as values on a coarse grid."""
        max_size = _SKETCH_SIZES[self.ndim]
        shape = tuple(min(size, max_size) for size in self.shape_of(values))
        return interpolation.resize(values, shape).reshape(len(values), -1)

    def fit_shape(self, shape: Shape, max_points: float = math.inf) -> Shape:
        """Return even sizes whose FFTs are quick."""
        return interpolation.fast_fft_shape(shape, max_points)

    def scaled_shape(self, shape: Shape, factor: float) -> Shape:
        """Scale each size, and round it up to one whose FFT is quick."""
        return self.fit_shape(tuple(math.ceil(size * factor) for size in shape))

    def oversampled_shape(self, shape: Shape) -> Shape:
        """Return a grid up to four times as fine, within the limit on points."""
        finer = self.scaled_shape(shape, defaults.FOURIER_OVERSAMPLING[self.ndim])
        return max_shape(shape, self.fit_shape(finer, limits.GRID_POINTS))

    def shape_for_counts(self, counts: Shape) -> Shape:
        """Return the counts themselves."""
        return counts

    def resolving_shape(self, values: np.ndarray, rtol: float) -> Shape:
        """Find each axis's size from the energy in the tail of the spectrum."""
        return interpolation.resolving_shape(values, self.ndim, rtol)

    def evaluator(self, shape: Shape, values: Mapping[Any, Any], xp: Any = np) -> SpectralEvaluator:
        """Return an evaluator that differentiates by FFT."""
        return SpectralEvaluator(Grid.from_domain(self.domain, shape), values, xp=xp)

    def project(self, expression: Expr, values: NamedArrays, shape: Shape) -> np.ndarray:
        """Evaluate on a finer grid and truncate, so that little aliases onto this one."""
        input_shapes = [array.shape[1:] for array in values.values() if array.ndim > 1]
        fine = max_shape(self.oversampled_shape(shape), *input_shapes)
        if level_sets_in(expression):  # a jump is misplaced by up to half a spacing
            room = limits.GRID_POINTS / math.prod(fine) / max(map(len, values.values()), default=1)
            factor = np.clip(room ** (1 / len(fine)), 1, defaults.MAX_JUMP_OVERSAMPLING)
            fine = tuple(int(size * factor) for size in fine)
        result = self.evaluator(fine, self.broadcast_inputs(values, fine))(expression)
        full = np.broadcast_to(result, np.broadcast_shapes(np.shape(result), (1, *fine)))
        with np.errstate(invalid="ignore"):
            return interpolation.resize(full, shape)

    def elements(self, shape: Shape) -> FiniteElements:
        """Return uniform periodic elements, whose nodes are the points of an even-sized grid."""
        return self._element_space.elements(shape)

    def subspace(self, axes: tuple[str, ...]) -> "FourierDiscretisation":
        """Return Fourier modes on the box of these axes."""
        return FourierDiscretisation(self.domain.sub_box(axes))

    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        """Give the functions a single point along each other axis."""
        ignored = [index for index, axis in enumerate(self.domain.axes, 1) if axis not in axes]
        return np.expand_dims(values, tuple(ignored))
