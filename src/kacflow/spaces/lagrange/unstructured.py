"""What the hierarchies of unstructured meshes have in common. A level is named by `(nodes,)`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from threading import RLock

import numpy as np
from scipy import sparse

from kacflow.defaults import spaces as defaults
from kacflow.geometry.mesh import Mesh, stretch
from kacflow.geometry.splitting import nest_when_uncurved, split_evenly, uncurved
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.problem.domain import Domain
from kacflow.problem.regions import Contact
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.elements import FiniteElements, stencil_matrix
from kacflow.spaces.grid import Shape
from kacflow.spaces.lagrange.discretisation import LagrangeDiscretisation, apply_sparse
from kacflow.spaces.lagrange.numbering import numbered_elements
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.points import Points

_NUDGE = 1e-5  # of the way to its cell's centre; it puts a node on its own side of a contact


class UnstructuredDiscretisation(LagrangeDiscretisation):
    """Elements on meshes that are made when they are first needed. A constant may be (1,).

    If two levels have equally many nodes, the first that was made stands for both, unless the
    caller asks `_try_add` and chooses another.
    """

    def __init__(self, domain: Domain, contacts: Mapping[str, Contact]) -> None:
        self.domain, self.ndim, self.contacts = domain, 1, contacts
        self._levels: dict[int, FiniteElements] = {}  # with nothing cached, since all are kept
        self._solvable: set[Shape] = set()  # the others only show what lies between nodes
        self._restored: Shape | None = None
        self._lock = RLock()
        self._elements = lru_cache(6)(lambda size: replace(self._levels[size]))
        self._points = lru_cache(6)(self._nodes_of)
        self._weights = lru_cache(16)(self._lumped_mass)
        self._transfer = lru_cache(12)(self._transfer_matrix)
        self._evaluation = lru_cache(32)(self._evaluation_matrix)
        self._numbered = cache(self._number)
        self._split_evenly = cache(split_evenly)

    def _number(self, mesh: Mesh, order: int) -> FiniteElements:
        return numbered_elements(self.domain, mesh, order, self.contacts)

    def _add(self, mesh: Mesh, order: int) -> Shape:
        return self._register(self._numbered(mesh, order))

    def _try_add(self, mesh: Mesh, order: int) -> Shape | None:
        """Return the level, or None if its count of nodes already names other elements."""
        known = self._levels[(shape := self._add(mesh, order))[0]]
        return shape if known.order == order and has_same_cells(known.mesh, mesh) else None

    def _register(self, level: FiniteElements) -> Shape:
        self._levels.setdefault(level.node_count, level)
        return (level.node_count,)

    def _restore(self, level: FiniteElements) -> None:
        """Add a stored level, in place of any with as many nodes."""
        self._levels[level.node_count] = level
        self._restored = (level.node_count,)
        self._solvable.add(self._restored)
        for cached in (self._elements, self._points, self._weights):
            cached.cache_clear()
        self._transfer.cache_clear()
        self._evaluation.cache_clear()

    @property
    def any_shape(self) -> Shape:
        """A run's own level if there is one, so that no mesh is made, or else the coarsest."""
        return self._restored or self.coarsest_shape

    def elements(self, shape: Shape) -> FiniteElements:
        """Return a level's elements. Those of the last few keep their quadrature."""
        return self._elements(shape[0])

    def points(self, shape: Shape) -> Points:
        """Return the nodes, as scattered points that know their cells."""
        return self._points(shape)

    def _nodes_of(self, shape: Shape) -> Points:
        elements = self.elements(shape)
        points = Points.from_array(self.domain, elements.nodes)
        return points if self.domain.periodic else replace(points, mesh=elements.nodal)

    def weights(self, shape: Shape) -> np.ndarray:
        """Return the lumped mass of the straight cells, which is a rule of second order."""
        return np.ones(1) if shape == (1,) else self._weights(shape)

    def _lumped_mass(self, shape: Shape) -> np.ndarray:
        level = self._levels[shape[0]]
        local, weights = level.element.quadrature(2 * level.order)
        diagonal = weights @ level.element.values(local) ** 2
        sizes = stretch(level.mesh.straightened.jacobians(level.element.centre))
        masses = np.bincount(level.cell_nodes.ravel(), (sizes * diagonal).ravel())
        return self._without_cores(masses / masses.sum())

    def resize(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Interpolate at the other level's nodes."""
        if values.shape[-1] in (1, shape[0]):
            return as_array(namespace_of(values).broadcast_to(values, (*values.shape[:-1], *shape)))
        return apply_sparse(self._transfer(values.shape[-1:], shape), values)

    def _transfer_matrix(self, old: Shape, new: Shape) -> sparse.csr_array:
        source, target = self.elements(old), self.elements(new)
        cells, slots = target.owners
        if source.mesh is target.mesh:
            values = source.element.values(target.element.nodes).round(14)[slots]
            return stencil_matrix(source.cell_nodes[cells], values, source.node_count)
        old_mesh, new_mesh = source.mesh, target.mesh
        if self.is_nested and nest_when_uncurved(old_mesh, new_mesh):
            old_mesh, new_mesh = uncurved(old_mesh), uncurved(new_mesh)
        nodes = sought = new_mesh.map(target.element.nodes)[cells, slots]
        if self.contacts:
            sought = nodes + _NUDGE * (new_mesh.map(target.element.centre)[cells, 0] - nodes)
        found = old_mesh.locate(sought)
        if self.contacts:
            found = old_mesh.pair(nodes, found.rows, found.cells)
        return source.interpolation_matrix(found.cells, found.local)

    def interpolation_matrix(self, shape: Shape, points: Points) -> sparse.csr_array:
        """Return the matrix (points, nodes) that evaluates a function of this level."""
        return self._evaluation(shape, points)

    def _evaluation_matrix(self, shape: Shape, points: Points) -> sparse.csr_array:
        # A level's own nodes are told apart on a contact, and need no search.
        level = self._levels.get(points.shape[0])
        if level and points.mesh and points.mesh.cells is level.cell_nodes:
            return self._transfer(shape, points.shape)
        source = self.elements(shape)
        found = source.mesh.locate(points.to_array())
        return source.interpolation_matrix(found.cells, found.local)

    def interpolate(self, values: np.ndarray, points: Points) -> np.ndarray:
        """Evaluate each cell's polynomial. A point just outside takes the nearest cell's."""
        if values.shape[-1] == 1:
            flat = values.repeat(np.prod(points.shape), axis=-1)
        else:
            flat = apply_sparse(self.interpolation_matrix(values.shape[-1:], points), values)
        return flat.reshape(*values.shape[:-1], *points.shape)

    def second_differences(self, values: np.ndarray) -> np.ndarray:
        """Return twice the linear interpolant's excess: the second difference along an edge."""
        elements = self.elements(values.shape[-1:])
        return 2 * (
            apply_sparse(elements.prolongation, values[..., elements.corner_nodes]) - values
        )

    def oversampled_shape(self, shape: Shape) -> Shape:
        """Return the next order on the same cells, or else halve them. It needs no mesher."""
        level = self._levels[(self.any_shape if shape == (1,) else shape)[0]]
        if level.order < defaults.MAX_SAMPLING_ORDER:
            order = level.order + 1
            return self._try_add(level.mesh, order) or self._add(level.mesh, order + 1)
        return self._add(self._split_evenly(level.mesh), defaults.MAX_ELEMENT_ORDER)

    def sampling_shape(self, shape: Shape, factor: float) -> Shape:
        """Raise the order until there are about `factor` times the nodes along each axis."""
        wanted = shape[0] * (defaults.SAMPLING_SLACK * factor) ** len(self.domain.axes)
        while shape[0] < wanted:
            shape = self.oversampled_shape(shape)
        return shape

    def subspace(self, axes: tuple[str, ...]) -> Discretisation:
        """Return uniform elements on the domain's extent along these axes, or these for all."""
        if axes == self.domain.axes:
            return self
        return TensorProductDiscretisation(self.domain.sub_box(axes), [])

    def extend(self, values: np.ndarray, axes: tuple[str, ...], shape: Shape) -> np.ndarray:
        """Evaluate functions of some axes at the nodes of a level that is finer than `shape`."""
        if (subspace := self.subspace(axes)) is self:
            return values
        nodes = self.points(self.oversampled_shape(shape))
        return subspace.interpolate(values, nodes.with_domain(subspace.domain))


def has_same_cells(first: Mesh, second: Mesh) -> bool:
    """Return whether two meshes are equal, though one may have been read from a run."""
    return first is second or (
        np.array_equal(first.cells, second.cells) and np.array_equal(first.points, second.points)
    )
