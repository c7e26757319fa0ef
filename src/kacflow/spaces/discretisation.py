"""Functions on a domain, held at any fineness. An array's last axes say which fineness."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from sympy import Expr

from kacflow.geometry.construction import box_region
from kacflow.geometry.plane import Curve
from kacflow.problem.domain import Domain
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.grid import Shape
from kacflow.spaces.points import Points

if TYPE_CHECKING:
    from kacflow.spaces.elements import FiniteElements

NamedArrays = Mapping[str, np.ndarray]  # numbers (N,) and functions (N, *shape)
MeshLayout = tuple[np.ndarray, ...]


class Discretisation(ABC):
    domain: Domain
    is_spectral: ClassVar[bool]  # Fourier modes on a periodic box; otherwise finite elements
    ndim: int  # of an array, which a mesh of triangles has one of
    aligned_level_sets: frozenset[Expr] = frozenset()  # levels whose zeros lie between cells

    @abstractmethod
    def points(self, shape: Shape) -> Points:
        """Where the values of an array of this shape lie."""

    @abstractmethod
    def weights(self, shape: Shape) -> np.ndarray:
        """The share of the domain that each point stands for."""

    @abstractmethod
    def resize(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """The same functions, less any detail that this shape cannot hold."""

    @abstractmethod
    def interpolate(self, values: np.ndarray, points: Points) -> np.ndarray: ...

    @abstractmethod
    def second_differences(self, values: np.ndarray) -> np.ndarray:
        """Second differences: what is left of a function once its smooth part is taken away."""

    @abstractmethod
    def fit_shape(self, shape: Shape, most_points: float = math.inf) -> Shape:
        """A shape that is at least this fine, or else the finest with few enough points."""

    @abstractmethod
    def scaled_shape(self, shape: Shape, factor: float) -> Shape:
        """A shape with about this many times the points along each axis of the domain."""

    @abstractmethod
    def shape_for_counts(self, counts: Shape) -> Shape:
        """A shape that resolves what an even grid with these counts along the axes does."""

    @abstractmethod
    def resolving_shape(self, values: np.ndarray, tolerance: float) -> Shape:
        """The coarsest shape that loses at most this share of how the functions vary."""

    @abstractmethod
    def evaluator(self, shape: Shape, values: Mapping[Any, Any], xp: Any = np) -> Evaluator:
        """For values that broadcast against this shape."""

    @abstractmethod
    def project(self, expression: Expr, values: NamedArrays, shape: Shape) -> np.ndarray:
        """(N or 1, *shape): an expression of these values, at the initial time."""

    @abstractmethod
    def elements(self, shape: Shape) -> "FiniteElements":
        """Quadratic finite elements whose nodes are the points of this shape."""

    @abstractmethod
    def subspace(self, axes: tuple[str, ...]) -> "Discretisation":
        """The space of functions of these axes alone."""

    @abstractmethod
    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        """Functions of `along(axes)` as functions of this space, at least as fine as `shape`."""

    def boundary_curves(self) -> Sequence[Curve]:
        """The edges of a domain in x and y. Those of a triangle mesh end where a condition does."""
        return (self.domain.region or box_region(self.domain.bounds)).curves

    def sample(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """The same functions' values at the points of another shape."""
        return self.resize(values, shape)

    @abstractmethod
    def band_rms(self, values: np.ndarray) -> np.ndarray:
        """(..., bands): the size of each function at a few scales."""

    def sketch_nodes(self, shape: Shape) -> tuple[int, ...]:
        """The flat indices of the few nodes that `sketch` keeps."""
        return tuple(np.random.default_rng(0).permutation(math.prod(shape))[:256].tolist())

    def sketch(self, values: np.ndarray, nodes: tuple[int, ...]) -> np.ndarray:
        """(N, few): a small linear copy of (N, channels, *shape), for comparing with others."""
        return values.reshape(*values.shape[:2], -1)[..., nodes].reshape(len(values), -1)

    def layout(self, shape: Shape) -> MeshLayout:
        """Where the points of this shape are, for a run to store."""
        return ()

    def restore_layout(self, layout: MeshLayout) -> None:  # noqa: B027 (an even grid has nothing to adopt)
        """Use a stored layout for its shape, whatever this release would have chosen."""

    @property
    def min_layer_width(self) -> float:
        """The thinnest layer that has cells of its own, as a share of its axis."""
        return 1.0

    @property
    def coarsest_shape(self) -> Shape:
        return self.fit_shape((1,) * self.ndim)

    def finer_shape(self, shape: Shape) -> Shape:
        return self.scaled_shape(shape, 2 if len(self.domain.axes) == 1 else 1.5)

    def oversampled_shape(self, shape: Shape) -> Shape:
        """A shape on which to see what this one misses."""
        return self.finer_shape(shape)

    def shape_of(self, values: np.ndarray) -> Shape:
        return values.shape[-self.ndim :]

    def broadcast_inputs(self, values: NamedArrays, shape: Shape) -> dict[Any, Any]:
        """Numbers and functions that broadcast against this shape, with the initial time."""
        column = (-1, *[1] * self.ndim)
        return {"t": np.float64(self.domain.time.low)} | {
            name: self.resize(array, shape) if array.ndim > 1 else array.reshape(column)
            for name, array in values.items()
        }
