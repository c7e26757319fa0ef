"""Elements on one first mesh, which is refined by order and then by splitting its cells."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache, cached_property

import numpy as np
from sympy import Expr

from kacflow import limits
from kacflow.defaults import spaces as defaults
from kacflow.engine.bisection import bisect
from kacflow.errors import InputError
from kacflow.geometry.mesh import Mesh
from kacflow.numerics.reference_elements import SIMPLICES, order_with
from kacflow.problem.domain import Domain
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import symbol
from kacflow.problem.regions import Contact
from kacflow.spaces.discretisation import Feature, MeshLayout
from kacflow.spaces.elements import FiniteElements
from kacflow.spaces.field import Field
from kacflow.spaces.grid import Shape
from kacflow.spaces.lagrange.first_mesh import FirstMesh
from kacflow.spaces.lagrange.indicator import cell_errors, mark_largest
from kacflow.spaces.lagrange.numbering import contact_facets
from kacflow.spaces.lagrange.unstructured import UnstructuredDiscretisation, has_same_cells


class MeshDiscretisation(UnstructuredDiscretisation):
    """Orders 1 to 4 on a first mesh, and then order 4 on ever smaller cells.

    Each level holds the one before it, so the change between the two has no part that cancels.
    The first mesh is the domain's own, unless `first` says otherwise. `levels` are the level-set
    functions whose zeros may lie on its edges. The fields with indices in `multipliers` are solved
    for at one order less, so the levels then start at order 2.

    Raises:
        InputError: The mesh is too large for order 2, without which no error can be stated.
    """

    is_nested = True

    def __init__(
        self,
        domain: Domain,
        contacts: Mapping[str, Contact],
        levels: list[Expr],
        first: FirstMesh | None = None,
        multipliers: Collection[int] = (),
    ) -> None:
        super().__init__(domain, contacts)
        self.first, self._level_sets = first or FirstMesh(domain), levels
        self.multipliers, self._lowest_order = multipliers, 2 if multipliers else 1
        self.max_nodes = limits.ELEMENT_NODES[len(domain.axes)]
        self.poles, own = self.first.poles, self._own_mesh
        if own and (nodes := fewest_nodes(own, 2)) > self.max_nodes:
            raise InputError(
                f"The mesh has {len(own.cells):,} cells, and so over {nodes:,} nodes at "
                f"order 2. The limit is {self.max_nodes:,}. Use a coarser mesh: the solver "
                "refines it where it has to."
            )
        self._resolving = cache(self._split_to_size)
        self._split_once_more = cache(_split_largest_cell)

    @property
    def mesh(self) -> Mesh:
        """The cells of the coarsest level."""
        return self.first.mesh

    @property
    def _own_mesh(self) -> Mesh | None:
        """The domain's cells, as far as they can be had with no mesher."""
        if self.first.is_generated:
            return None
        return self.first.ungraded if self.poles else self.mesh

    @cached_property
    def aligned_level_sets(self) -> frozenset[Expr]:  # type: ignore[override]
        """Those whose zeros lie on the edges of every level."""
        first = self.first
        if first.is_generated:  # tracing needs no mesher
            return first.traced_jumps
        meshes = [first.ungraded]
        if moving := self.domain.deformation:  # cells may end on an edge in the reference alone
            meshes += [moving.moved(first.ungraded, each) for each in moving.examples]
        return frozenset(
            lv for lv in self._level_sets if all(follows(self.domain, mesh, lv) for mesh in meshes)
        )

    def _level(self, mesh: Mesh, order: int) -> Shape:
        """Return the level. Far past the limit on nodes, return only a count of them."""
        if (nodes := fewest_nodes(mesh, order)) > self.max_nodes:
            return (nodes,)
        with self._lock:
            # One more split keeps it nested in the level before, under a count that is free.
            while not (shape := self._try_add(mesh, order)) and mesh.element.is_simplex:
                mesh = self._split_once_more(mesh)
            self._solvable.add(shape := shape or self._add(mesh, order))
        return shape

    def fit_shape(self, shape: Shape, max_points: float = math.inf) -> Shape:
        """Return the first level with this many nodes, among those that are refined evenly."""
        if shape in self._solvable and shape[0] <= max_points:
            return shape
        fitted, most = self._level(self.mesh, self._lowest_order), min(max_points, self.max_nodes)
        while fitted[0] < shape[0] and self._fewest_finer(fitted) <= most:
            if (finer := self.finer_shape(fitted))[0] > most:
                break
            fitted = finer
        return fitted

    def _fewest_finer(self, shape: Shape) -> int:
        """Return a lower bound on `finer_shape`, without making that level."""
        level = self._levels[shape[0]]
        is_highest = level.order >= defaults.MAX_ELEMENT_ORDER
        return fewest_nodes(level.mesh, 2 * level.order if is_highest else _next_order(level))

    def finer_shape(self, shape: Shape) -> Shape:
        """Return the next order, or from the highest, halve every cell."""
        if shape[0] not in self._levels:
            return (2 * shape[0],)
        if (nodes := self._fewest_finer(shape)) > self.max_nodes:
            return (nodes,)
        level = self._levels[shape[0]]
        if level.order < defaults.MAX_ELEMENT_ORDER:
            return self._level(level.mesh, _next_order(level))
        return self._level(self._split_evenly(level.mesh), defaults.MAX_ELEMENT_ORDER)

    def adapted_shape(self, solutions: np.ndarray) -> Shape:
        """Return the next order while one is allowed, and then split where the error is largest."""
        solution = Field.from_array(self, solutions)
        elements = self.elements(solution.shape)
        is_highest = elements.order >= defaults.MAX_ELEMENT_ORDER
        can_split = elements.element.is_simplex and elements.order > 1
        if not (is_highest and can_split):
            finer = self.finer_shape(solution.shape)
            if finer[0] <= self.max_nodes or not can_split:
                return finer
        if (nodes := int(defaults.MIN_SPLIT_GROWTH * solution.shape[0])) > self.max_nodes:
            return (nodes,)
        with self._lock:
            is_fixed = self.first.is_too_small(elements.mesh)
            errors = cell_errors(elements, solution, self.multipliers) * ~is_fixed
            if self.poles:
                errors *= self.poles.locate(self.mesh).importance(elements.mesh)
            marked = mark_largest(errors)
            split = bisect(elements.mesh, marked & ~is_fixed)
        return self._level(split, elements.order)

    def scaled_shape(self, shape: Shape, factor: float) -> Shape:
        """Return the level that has at least this multiple of the nodes along each axis."""
        return self.fit_shape((math.ceil(shape[0] * factor ** len(self.domain.axes)),))

    def _refine_for(self, shape: Shape, values: np.ndarray) -> Shape:
        is_past = self._fewest_finer(shape) >= values.shape[-1]
        return values.shape[-1:] if is_past else self.finer_shape(shape)

    def shape_for_counts(self, counts: Shape) -> Shape:
        """Return `shape_for_features`, for one that fills the domain, and at least order 2."""
        resolving = self.shape_for_features([(counts, self.domain.bounds)])
        return max(resolving, self._level(self.mesh, 2))

    def shape_for_features(self, features: Sequence[Feature]) -> Shape:
        """Return order 2, on cells that are split until they see each feature in its own box.

        It is the lowest order if no feature is narrow, or if no order above 2 could check it.

        Raises:
            InputError: That takes too many nodes.
        """
        if all(max(counts) <= defaults.MAX_FEATURELESS_POINTS for counts, _ in features):
            return self.coarsest_shape
        mesh = self.mesh
        for counts, box in features:
            # The few points that any axis gets say nothing of a feature, least of all when thin.
            is_feature = np.greater(counts, defaults.MAX_FEATURELESS_POINTS)
            sizes = np.where(is_feature, np.divide(self.domain.lengths, counts), np.inf)
            largest = tuple(defaults.CELL_GRID_SPACINGS * sizes)
            mesh = self._resolving(mesh, largest, tuple(map(tuple, box)))
        return self._level(
            mesh, 2 if fewest_nodes(mesh, 3) <= self.max_nodes else self._lowest_order
        )

    def _split_to_size(
        self, mesh: Mesh, sizes: tuple[float, ...], box: tuple[tuple[float, ...], ...]
    ) -> Mesh:
        low, high = np.transpose(box)
        while True:
            first, last = mesh.cell_bounds
            marked = (last - first > sizes).any(axis=1) & ((first <= high) & (last >= low)).all(1)
            if not marked.any():
                return mesh
            children = 2**mesh.element.dimension * (marked.mean() if mesh.element.is_simplex else 1)
            if (1 + children) * fewest_nodes(mesh, 3) > self.max_nodes:
                raise InputError(
                    f"A feature of the problem or of its outputs needs cells of {min(sizes):.2g} "
                    f"across, too narrow for the limit of {self.max_nodes:,} nodes. Widen it."
                )
            with self._lock:
                mesh = bisect(mesh, marked) if mesh.element.is_simplex else self._split_evenly(mesh)

    def layout(self, shape: Shape) -> MeshLayout:
        """Return the mesh's points and cells, each cell's nodes, and the cells in each region."""
        level = self._levels[shape[0]]
        mesh = level.mesh
        members = np.array([mesh.in_region(name) for name in sorted(mesh.regions)], np.uint8)
        indices = (part.astype(np.int32) for part in (mesh.cells, level.cell_nodes))
        return mesh.points, *indices, members.reshape(len(mesh.regions), len(mesh.cells))

    def restore_layout(self, layout: MeshLayout) -> None:
        """Add the stored level, in place of any with as many nodes."""
        points, cells, cell_nodes, members = layout
        own, simplex = self._own_mesh, SIMPLICES[len(self.domain.axes)]
        kind, names = (own.cell_type, sorted(own.regions)) if own else (simplex, [])
        regions = dict(zip(names, map(np.flatnonzero, members), strict=True))
        mesh = Mesh(kind, order_with(kind, cells.shape[1]), points, cells.astype(int), regions)
        if own and has_same_cells(own, mesh):
            mesh = own
        order, facets = order_with(kind, cell_nodes.shape[1]), contact_facets(mesh, self.contacts)
        self._restore(FiniteElements(self.domain, mesh, order, cell_nodes.astype(int), facets))


def _split_largest_cell(mesh: Mesh) -> Mesh:
    return bisect(mesh, np.arange(len(mesh.cells)) == mesh.measures.argmax())


def follows(domain: Domain, mesh: Mesh, level: Expr) -> bool:
    """Return whether a level-set function changes sign only between cells.

    One that is seen to change nowhere may do so within a cell, unless it is linear.
    """
    inner = 0.8 * mesh.element.linear.nodes + 0.2 * mesh.element.centre
    points = np.concatenate([mesh.points[mesh.corners], mesh.map(inner)], axis=1)
    values = Evaluator(dict(zip(domain.axes, np.moveaxis(points, -1, 0), strict=True)))(level)
    values = np.broadcast_to(values, points.shape[:2])
    rounding = defaults.ALIGNMENT_RTOL * np.ptp(values, axis=1)
    above, below = values.max(axis=1) > rounding, values.min(axis=1) < -rounding
    is_linear = all(level.diff(symbol(axis)).is_number for axis in domain.axes)
    return bool((is_linear or (above.any() and below.any())) and not (above & below).any())


def _next_order(level: FiniteElements) -> int:
    """Return one more, or 4 after 2 where a single quadrilateral or hexahedron spans a wall.

    A profile across that cell may be symmetric. Order 3 then changes nothing, whatever the error.
    """
    mesh = level.mesh
    if level.order != 2 or mesh.element.is_simplex:
        return level.order + 1
    # Opposite sides are as far from the end of a cell's list as from its start.
    is_outer = (mesh.opposite_facets < 0).reshape(len(mesh.cells), -1)
    fits = fewest_nodes(mesh, 4) <= defaults.MAX_SKIPPED_TO_NODES
    return 4 if fits and (is_outer & is_outer[:, ::-1]).any() else 3


def fewest_nodes(mesh: Mesh, order: int) -> int:
    """Return the nodes that these cells would have at this order, if they had no boundary."""
    element = mesh.element
    cells_in_a_cube = math.factorial(element.dimension) if element.is_simplex else 1
    return len(mesh.cells) * int(order**element.dimension) // cells_in_a_cube
