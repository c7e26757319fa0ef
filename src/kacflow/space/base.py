"""Functions on a domain, held at any fineness. An array's last axes say which fineness."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from sympy import Expr

from kacflow.problem.domain import Domain
from kacflow.space.evaluate import Evaluator
from kacflow.space.grid import Shape, largest
from kacflow.space.points import Points

if TYPE_CHECKING:
    from kacflow.space.elements import Elements

Named = Mapping[str, np.ndarray]  # numbers (N,) and functions (N, *shape)
Layout = tuple[np.ndarray, ...]


class Space(ABC):
    domain: Domain
    dimensions: int  # of an array, which a mesh of triangles has one of
    aligned: frozenset[Expr] = frozenset()  # levels whose zeros lie between cells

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
    def at(self, values: np.ndarray, points: Points) -> np.ndarray: ...

    @abstractmethod
    def bends(self, values: np.ndarray) -> np.ndarray:
        """Second differences: what is left of a function once its smooth part is taken away."""

    @abstractmethod
    def fit(self, shape: Shape, most_points: float = math.inf) -> Shape:
        """A shape that is at least this fine, or else the finest with few enough points."""

    @abstractmethod
    def scaled(self, shape: Shape, factor: float) -> Shape:
        """A shape with about this many times the points along each axis of the domain."""

    @abstractmethod
    def noticing(self, counts: Shape) -> Shape:
        """A shape that resolves what an even grid with these counts along the axes does."""

    @abstractmethod
    def resolving_shape(self, values: np.ndarray, tolerance: float) -> Shape:
        """The coarsest shape that loses at most this share of how the functions vary."""

    @abstractmethod
    def evaluator(self, shape: Shape, values: Mapping[Any, Any], xp: Any = np) -> Evaluator:
        """For values that broadcast against this shape."""

    @abstractmethod
    def represent(self, expression: Expr, values: Named, shape: Shape) -> np.ndarray:
        """(N or 1, *shape): an expression of these values, at the initial time."""

    @abstractmethod
    def elements(self, shape: Shape) -> "Elements":
        """Quadratic finite elements whose nodes are the points of this shape."""

    @abstractmethod
    def along(self, axes: tuple[str, ...]) -> "Space":
        """The space of functions of these axes alone."""

    @abstractmethod
    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        """Functions of `along(axes)` as functions of this space, at least as fine as `shape`."""

    def sample(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """The same functions' values at the points of another shape."""
        return self.resize(values, shape)

    def bands(self, values: np.ndarray) -> np.ndarray:
        """(..., bands): the size of each function at a few scales."""
        return self.rms(self.bends(values))[..., None]

    def sketch(self, values: np.ndarray) -> np.ndarray:
        """(N, few): a small linear copy of (N, channels, *shape), for comparing with others."""
        flat = values.reshape(*values.shape[:2], -1)
        chosen = np.random.default_rng(0).permutation(flat.shape[2])[:256]
        return flat[..., chosen].reshape(len(values), -1)

    def layout(self, shape: Shape) -> Layout:
        """Where the points of this shape are, for a run to store."""
        return ()

    def adopt(self, layout: Layout) -> None:  # noqa: B027 (an even grid has nothing to adopt)
        """Use a stored layout for its shape, whatever this release would have chosen."""

    @property
    def thinnest(self) -> float:
        """The thinnest layer that has cells of its own, as a share of its axis."""
        return 1.0

    @property
    def coarsest(self) -> Shape:
        return self.fit((1,) * self.dimensions)

    def finer(self, shape: Shape) -> Shape:
        return self.scaled(shape, 2 if len(self.domain.axes) == 1 else 1.5)

    def oversampled(self, shape: Shape) -> Shape:
        """A shape on which to see what this one misses."""
        return self.finer(shape)

    def shape_of(self, values: np.ndarray) -> Shape:
        return values.shape[-self.dimensions :]

    def laid_on(self, values: Named, shape: Shape) -> dict[Any, Any]:
        """Numbers and functions that broadcast against this shape, with the initial time."""
        column = (-1, *[1] * self.dimensions)
        return {"t": np.float64(self.domain.time.low)} | {
            name: self.resize(array, shape) if array.ndim > 1 else array.reshape(column)
            for name, array in values.items()
        }

    def mean(self, values: np.ndarray) -> np.ndarray:
        flat = values.reshape(*values.shape[: -self.dimensions], math.prod(self.shape_of(values)))
        return np.asarray(flat @ self.weights(self.shape_of(values)).ravel())

    def rms(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self.mean(np.square(values, dtype=float)))

    def spread(self, values: np.ndarray) -> np.ndarray:
        """The standard deviation over space."""
        return self.rms(values - self.mean(values)[(..., *[None] * self.dimensions)])

    def distance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The root mean square difference of two functions, each at its own fineness."""
        shape = largest(self.shape_of(first), self.shape_of(second))
        return self.rms(self.resize(first, shape) - self.resize(second, shape))
