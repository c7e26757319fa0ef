"""A discretisation: the hierarchy of ever finer function spaces on one domain.

Three classes describe discrete functions:

    Discretisation   every level, and the transfers between levels    one for each problem
    Space            one level: a discretisation and a `shape`        a grid or a mesh
    Field            functions on one level: a space and an array     a batch of solutions

A level is named by its *shape*, which is that of one function's nodal values: the points along each
axis for a grid or a tensor mesh, and `(nodes,)` for any other mesh. Not every shape names a level,
so get one from `fit_shape` or `scaled_shape`.

The methods here take bare arrays (..., *shape), whose last axes say which level they are on.
`Space` and `Field`, in `kacflow.spaces.field`, wrap them, and are what most code should use. To add
a kind of discretisation, subclass this one and return it from `kacflow.spaces.choice`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from sympy import Expr

from kacflow.defaults import spaces as defaults
from kacflow.geometry.construction import box_region
from kacflow.geometry.plane import Curve
from kacflow.problem.domain import Domain
from kacflow.problem.evaluate import Evaluator
from kacflow.spaces.elements import FiniteElements
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.points import Points

# Scalars (N,) and functions (N, *shape), for N samples.
NamedArrays = Mapping[str, np.ndarray]
# What a run stores of a mesh: each axis's cell edges, or an unstructured one's points and cells.
MeshLayout = tuple[np.ndarray, ...]
# The points along each axis that notice a function, and the box (axes, 2) in which it matters.
Feature = tuple[Shape, np.ndarray]

_SKETCH_NODES = 256


class Discretisation(ABC):
    """A hierarchy of function spaces on a domain, each named by the shape of its nodal values.

    Saved runs depend on the numbers that `second_differences`, `band_rms`, `sketch`, `resize` and
    `interpolate` return: their error models and detectors were fitted to them.
    """

    domain: Domain
    is_spectral: ClassVar[bool]  # Fourier modes on a periodic box; otherwise finite elements
    is_nested: ClassVar[bool] = False  # whether the levels refine the domain's own mesh
    ndim: int  # the length of a shape: 1 for an unstructured mesh, and otherwise the number of axes
    aligned_level_sets: frozenset[Expr] = frozenset()  # those whose zeros lie on cell edges

    @abstractmethod
    def points(self, shape: Shape) -> Points:
        """Return the nodes of a level."""

    @abstractmethod
    def weights(self, shape: Shape) -> np.ndarray:
        """Return (*shape): the fraction of the domain that each node stands for.

        They sum to 1, and take no account of the radius on a domain with a symmetry.
        """

    @abstractmethod
    def resize(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Transfer functions to another level, and drop any detail that it cannot hold."""

    @abstractmethod
    def interpolate(self, values: np.ndarray, points: Points) -> np.ndarray:
        """Evaluate functions at any points of the domain, as (..., *points.shape)."""

    @abstractmethod
    def second_differences(self, values: np.ndarray) -> np.ndarray:
        """Return the undivided second differences, which are small where a function is smooth."""

    @abstractmethod
    def fit_shape(self, shape: Shape, max_points: float = math.inf) -> Shape:
        """Return a level at least this fine, or else the finest with at most `max_points`."""

    @abstractmethod
    def scaled_shape(self, shape: Shape, factor: float) -> Shape:
        """Return a level with about `factor` times the points along each axis of the domain."""

    @abstractmethod
    def shape_for_counts(self, counts: Shape) -> Shape:
        """Return a shape that resolves what a uniform grid with these counts of points does.

        Pass it to `fit_shape` to get a level.
        """

    @abstractmethod
    def resolving_shape(self, values: np.ndarray, rtol: float) -> Shape:
        """Return the coarsest shape that loses at most `rtol` of the standard deviation."""

    @abstractmethod
    def evaluator(self, shape: Shape, values: Mapping[Any, Any], xp: Any = np) -> Evaluator:
        """Return an evaluator at a level's nodes, for `values` that broadcast against it."""

    @abstractmethod
    def project(self, expression: Expr, values: NamedArrays, shape: Shape) -> np.ndarray:
        """Return (N or 1, *shape): an expression of these values, at the initial time."""

    @abstractmethod
    def elements(self, shape: Shape) -> FiniteElements:
        """Return finite elements with as many nodes as this level has."""

    @abstractmethod
    def subspace(self, axes: tuple[str, ...]) -> "Discretisation":
        """Return the discretisation of functions of these axes alone."""

    @abstractmethod
    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        """Return functions (N, ...) of `subspace(axes)` as functions of the whole domain.

        They are constant along the other axes, where a mesh makes them at least as fine as `shape`.
        """

    def boundary_curves(self) -> Sequence[Curve]:
        """Return the edges of a domain in x and y. A triangle mesh's end where a condition does."""
        return (self.domain.region or box_region(self.domain.bounds)).curves

    def sample(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Evaluate functions at the nodes of another level. Detail that it lacks is aliased."""
        return self.resize(values, shape)

    @abstractmethod
    def band_rms(self, values: np.ndarray) -> np.ndarray:
        """Return (..., bands): the root mean square of each function at a few length scales."""

    def is_in_core(self, shape: Shape) -> np.ndarray:
        """Return (*shape): the nodes so near a point or a line source that norms leave them out."""
        return np.zeros(shape, bool)

    def sketch_nodes(self, shape: Shape) -> tuple[int, ...]:
        """Return the flat indices of the few nodes that `sketch` keeps."""
        return tuple(
            np.random.default_rng(0).permutation(math.prod(shape))[:_SKETCH_NODES].tolist()
        )

    def sketch(self, values: np.ndarray, nodes: tuple[int, ...]) -> np.ndarray:
        """Return (N, few): a small linear image of (N, channels, *shape), to compare samples."""
        return values.reshape(*values.shape[:2], -1)[..., np.array(nodes)].reshape(len(values), -1)

    def layout(self, shape: Shape) -> MeshLayout:
        """Return the arrays that fix a level's nodes, for a run to store."""
        return ()

    def restore_layout(self, layout: MeshLayout) -> None:  # noqa: B027 (a uniform grid has none)
        """Use a stored layout for its level, whatever this release would have chosen."""

    @property
    def min_layer_width(self) -> float:
        """The width of the thinnest layer with cells of its own, as a fraction of its axis."""
        return 1.0

    @property
    def coarsest_shape(self) -> Shape:
        """The coarsest level."""
        return self.fit_shape((1,) * self.ndim)

    @property
    def any_shape(self) -> Shape:
        """A level that is cheap to get, for a question that any level answers."""
        return self.coarsest_shape

    def finer_shape(self, shape: Shape) -> Shape:
        """Return the next level of a convergence study."""
        is_line = len(self.domain.axes) == 1
        factor = defaults.REFINEMENT_FACTOR_1D if is_line else defaults.REFINEMENT_FACTOR
        return self.scaled_shape(shape, factor)

    def coarser_shape(self, shape: Shape) -> Shape:
        """Return the level before this one, from which refinement ends about there."""
        level = self.coarsest_shape
        while math.prod(finer := self.finer_shape(level)) < math.prod(shape):
            level = finer
        return level

    def shape_for_features(self, features: Sequence[Feature]) -> Shape:
        """Return a shape that notices every feature, as `shape_for_counts` does for one."""
        least = (1,) * len(self.domain.axes)
        return self.shape_for_counts(max_shape(least, *(counts for counts, _ in features)))

    def adapted_shape(self, solutions: np.ndarray) -> Shape:
        """Return the next level of a convergence study, given (N, times, fields) on the latest."""
        return self.finer_shape(self.shape_of(solutions))

    def sampling_shape(self, shape: Shape, factor: float) -> Shape:
        """Return a level on which to evaluate at about `factor` times the points on each axis."""
        return self.scaled_shape(shape, factor)

    def oversampled_shape(self, shape: Shape) -> Shape:
        """Return a level that is fine enough to show what lies between this one's nodes."""
        return self.finer_shape(shape)

    def shape_of(self, values: np.ndarray) -> Shape:
        """Return the level that an array of functions is on."""
        return values.shape[-self.ndim :]

    def broadcast_inputs(self, values: NamedArrays, shape: Shape) -> dict[Any, Any]:
        """Return scalars and functions that broadcast against a level, and the initial `t`."""
        column = (-1, *[1] * self.ndim)
        return {"t": np.float64(self.domain.time.low)} | {
            name: self.resize(array, shape) if array.ndim > 1 else array.reshape(column)
            for name, array in values.items()
        }
