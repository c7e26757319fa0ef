"""One level of a discretisation (`Space`), and functions on it (`Field`).

A `Discretisation` is the whole hierarchy of grids or meshes on a domain, and does the arithmetic. A
`Space` picks one level of it, and a `Field` pairs a space with nodal values. Since a field knows
its hierarchy, it can move to another level, and be compared with a field that is on one:

    discretisation = discretise(problem)
    space = Space(discretisation, discretisation.fit_shape((64,)))
    field = Field(space, np.sin(space.points.coordinates["x"]))
    finer = field.resize(discretisation.finer_shape(space.shape))
    field.distance(finer)
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.points import Points


@dataclass(frozen=True)
class Space:
    """One level of a discretisation: a grid or a mesh, whose nodal values have this `shape`."""

    discretisation: Discretisation
    shape: Shape

    @property
    def points(self) -> Points:
        """The nodes, at which a field's coefficients are its values."""
        return self.discretisation.points(self.shape)

    @property
    def weights(self) -> np.ndarray:
        """Quadrature weights at the nodes, of this space's shape. They sum to 1."""
        return self.discretisation.weights(self.shape)


@dataclass(frozen=True, eq=False)
class Field:
    """A batch of functions in one space, in their own physical units.

    `coefficients` are nodal values, (..., *space.shape). A batch of solutions has the leading axes
    (samples, times, fields). Means and norms are over the domain, and have the leading axes. They,
    and the transfers between levels, also take coefficients that JAX is tracing.
    """

    space: Space
    coefficients: np.ndarray

    def __post_init__(self) -> None:
        if self.coefficients.shape[-len(self.shape) :] != self.shape:
            raise ValueError(f"Coefficients {self.coefficients.shape} do not end in {self.shape}.")

    @classmethod
    def from_array(cls, discretisation: Discretisation, coefficients: np.ndarray) -> "Field":
        """Return the field on the level whose shape the array ends in."""
        return cls(Space(discretisation, discretisation.shape_of(coefficients)), coefficients)

    @property
    def shape(self) -> Shape:
        """The shape of one function's coefficients."""
        return self.space.shape

    @property
    def discretisation(self) -> Discretisation:
        """The hierarchy that this field's space is a level of."""
        return self.space.discretisation

    def with_coefficients(self, coefficients: np.ndarray) -> "Field":
        """Return other functions in the same space."""
        return Field(self.space, coefficients)

    def __getitem__(self, index: Any) -> "Field":
        """Index the leading axes."""
        return self.with_coefficients(self.coefficients[index])

    def resize(self, shape: Shape) -> "Field":
        """Transfer to another level, and drop any detail that it cannot hold."""
        values = self.discretisation.resize(self.coefficients, shape)
        return Field(Space(self.discretisation, shape), values)

    def sample(self, shape: Shape) -> "Field":
        """Evaluate at the nodes of another level. Detail that it cannot hold is aliased."""
        values = self.discretisation.sample(self.coefficients, shape)
        return Field(Space(self.discretisation, shape), values)

    def oversample(self) -> "Field":
        """Evaluate on a level that is fine enough to show what lies between these nodes."""
        return self.sample(self.discretisation.oversampled_shape(self.shape))

    def at(self, points: Points) -> np.ndarray:
        """Evaluate at any points of the domain, as (..., *points.shape)."""
        return self.discretisation.interpolate(self.coefficients, points)

    def resolving_shape(self, rtol: float) -> Shape:
        """Return the coarsest level that loses at most this fraction of the standard deviation."""
        return self.discretisation.resolving_shape(self.coefficients, rtol)

    def second_differences(self) -> "Field":
        """Return the undivided second differences, which measure roughness on this level."""
        return self.with_coefficients(self.discretisation.second_differences(self.coefficients))

    def mean(self) -> np.ndarray:
        """Return ∫u / |Ω|."""
        leading = self.coefficients.shape[: -len(self.shape)]
        flat = self.coefficients.reshape(*leading, math.prod(self.shape))
        return as_array(flat @ self.space.weights.ravel())

    def rms(self) -> np.ndarray:
        """Return the root mean square, √(∫u² / |Ω|)."""
        xp = namespace_of(self.coefficients)
        squares = xp.square(xp.asarray(self.coefficients, float))
        return as_array(xp.sqrt(self.with_coefficients(squares).mean()))

    def std(self) -> np.ndarray:
        """Return the root mean square of the difference from the mean."""
        mean = self.mean()[(..., *[None] * len(self.shape))]
        return self.with_coefficients(self.coefficients - mean).rms()

    def distance(self, other: "Field") -> np.ndarray:
        """Return the root mean square difference, on a level that holds both."""
        shape = max_shape(self.shape, other.shape)
        first, second = self.resize(shape), other.resize(shape)
        return first.with_coefficients(first.coefficients - second.coefficients).rms()
