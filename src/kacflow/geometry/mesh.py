"""A mesh as plain arrays: cells of one kind, straight or curved, with named regions and facets."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from kacflow.numerics.box_tree import BoxTree
from kacflow.numerics.reference_elements import ReferenceElement, reference_element

_STRAIGHT_RTOL = 1e-10  # of a cell's size; nodes that are nearer to an affine map's lie on it
_MAX_LINEARISED_WARP = 0.5  # in reference coordinates
_NEWTON_STEPS = 8
_NEWTON_TOLERANCE = 1e-7  # of the last step, which leaves about its square
_CHUNK_POINTS = 2**15


class Location(NamedTuple):
    """Points, each paired with a cell."""

    rows: np.ndarray  # (pairs,): indices into the points
    cells: np.ndarray  # (pairs,)
    local: np.ndarray  # (pairs, dimension): reference coordinates, which may be outside the cell
    distance: np.ndarray  # (pairs,): to the cell, or somewhat more; zero inside it


@dataclass(frozen=True, eq=False)
class Mesh:
    """Cells that are images of one reference cell, in the problem's units of length.

    The cells may have fewer dimensions than the points, as those of `facet_mesh` do. A *facet* is
    a side of a cell, and is numbered `cell * facets_per_cell + side`.

    Attributes:
        cell_type: As `ReferenceElement` names it.
        order: That of the polynomials which map the reference cell. Straight cells need only 1.
        points: (points, axes).
        cells: (cells, cell nodes), as indices into the points, in the reference element's order.
        regions: The cells of each named region. Regions may overlap, and need not cover the mesh.
        surfaces: The facets of each named surface, by their corners: (facets, facet corners).
        uncurved: If this was split from another mesh, the same cells in that one's `straightened`.
    """

    cell_type: str
    order: int
    points: np.ndarray
    cells: np.ndarray
    regions: dict[str, np.ndarray] = field(default_factory=dict)
    surfaces: dict[str, np.ndarray] = field(default_factory=dict)
    uncurved: "Mesh | None" = None

    @property
    def element(self) -> ReferenceElement:
        """The reference element whose shape functions map each cell."""
        return reference_element(self.cell_type, self.order)

    @property
    def corners(self) -> np.ndarray:
        """Each cell's corners, (cells, corners), as indices into the points."""
        return self.cells[:, : len(self.element.linear.nodes)]

    @property
    def bounds(self) -> np.ndarray:
        """The low and the high end of the nodes along each axis, (axes, 2)."""
        return np.stack([self.cell_bounds[0].min(axis=0), self.cell_bounds[1].max(axis=0)], axis=1)

    @cached_property
    def straightened(self) -> "Mesh":
        """The mesh of order 1 on the same corners."""
        return Mesh(self.cell_type, 1, self.points, self.corners) if self.order > 1 else self

    def in_region(self, name: str) -> np.ndarray:
        """Return (cells,): whether each is in the region."""
        inside = np.zeros(len(self.cells), bool)
        inside[self.regions[name]] = True
        return inside

    @cached_property
    def is_affine(self) -> np.ndarray:
        """Whether each cell's Jacobian is the same throughout it, (cells,)."""
        element = self.element
        design = np.c_[np.ones(len(element.nodes)), element.nodes]
        nonlinear = np.eye(len(design)) - design @ np.linalg.pinv(design)
        nodes = self.points[self.cells]
        nodes = nodes - nodes[:, :1]
        gaps, sizes = (np.abs(a).max(axis=(1, 2)) for a in (nonlinear @ nodes, nodes))
        return np.asarray(gaps <= _STRAIGHT_RTOL * sizes)

    def map(self, local: np.ndarray, cells: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """Return (cells, points, axes): where reference points (points, dimension) lie in each."""
        nodes = self.points[self.cells[cells]]
        return np.asarray(nodes[:, :1] + self.element.values(local) @ (nodes - nodes[:, :1]))

    def jacobians(self, local: np.ndarray, cells: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """Return (cells, points, axes, dimension): the derivatives of `map`."""
        nodes, slopes = self.points[self.cells[cells]], self.element.tabulate(local)[1:]
        return np.tensordot(nodes - nodes[:, :1], slopes, (1, 2)).transpose(0, 3, 1, 2)

    def map_each(self, local: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map each reference point by its own cell, to a position and a Jacobian.

        They are (points, axes) and (points, axes, dimension).
        """
        nodes = self.points[self.cells[cells]]
        mapped = self.element.tabulate(local).swapaxes(0, 1) @ (nodes - nodes[:, :1])
        return nodes[:, 0] + mapped[:, 0], mapped[:, 1:].mT

    @cached_property
    def measures(self) -> np.ndarray:
        """Each cell's length, area or volume, (cells,)."""
        element = self.element
        local, weights = element.quadrature(element.dimension * self.order)
        measures = stretch(self.jacobians(element.centre))[:, 0] * weights.sum()
        curved = np.flatnonzero(~self.is_affine)
        measures[curved] = stretch(self.jacobians(local, curved)) @ weights
        return measures

    @cached_property
    def facet_keys(self) -> np.ndarray:
        """The `corner_keys` of every facet, (facets,). Two cells that share a facet share it."""
        return corner_keys(self.cells[:, self.element.facet_corners]).ravel()

    @cached_property
    def opposite_facets(self) -> np.ndarray:
        """For each facet, the same one as a side of the neighbouring cell, or -1: (facets,)."""
        order = np.argsort(self.facet_keys)
        shared = np.flatnonzero(np.diff(self.facet_keys[order]) == 0)
        opposite = np.full(len(order), -1)
        opposite[order[shared]], opposite[order[shared + 1]] = order[shared + 1], order[shared]
        return opposite

    @cached_property
    def boundary_facets(self) -> np.ndarray:
        """The facets that belong to one cell only."""
        return np.flatnonzero(self.opposite_facets < 0)

    @cached_property
    def bodies(self) -> np.ndarray:
        """A number from 0 for each cell, (cells,), which those that facets join have in common."""
        shared = np.flatnonzero(self.opposite_facets >= 0)
        pairs = tuple(self.cell_and_side(f)[0] for f in (shared, self.opposite_facets[shared]))
        links = coo_array((np.ones(len(shared), bool), pairs), shape=(len(self.cells),) * 2)
        return np.asarray(connected_components(links, directed=False)[1])

    def cell_and_side(self, facets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the cell of each facet, and which of its sides it is."""
        return np.divmod(facets, len(self.element.facet_corners))

    def facets_between(self, first: str, second: str) -> np.ndarray:
        """Return the facets of the first region's cells that are shared with the second's."""
        shared = np.flatnonzero(self.opposite_facets >= 0)
        own, other = (self.cell_and_side(f)[0] for f in (shared, self.opposite_facets[shared]))
        return np.asarray(shared[self.in_region(first)[own] & self.in_region(second)[other]])

    def facet_mesh(self, facets: np.ndarray) -> "Mesh":
        """Return these facets as cells, on the same points. The surfaces become its regions."""
        cells, sides = self.cell_and_side(facets)
        nodes = self.cells[cells[:, None], self.element.facet_nodes[sides]]
        keys = self.facet_keys[facets]
        regions = {
            name: np.flatnonzero(np.isin(keys, corner_keys(corners)))
            for name, corners in self.surfaces.items()
        }
        return Mesh(self.element.facet.cell_type, self.order, self.points, nodes, regions)

    def number_nodes(self, order: int) -> np.ndarray:
        """Return (cells, cell nodes): a number for each node of continuous elements of this order.

        The corners come first, in the order of their points.
        """
        element = reference_element(self.cell_type, order)
        corners, numbers = np.unique(self.corners, return_inverse=True)
        keys = _node_keys(self.corners, element)[:, numbers.shape[1] :]
        others = np.unique(keys, return_inverse=True)[1]
        # Numbering them as they appear keeps neighbours close together in memory.
        first = np.unique(others, return_index=True)[1]
        return np.hstack([numbers, len(corners) + first.argsort().argsort()[others]])

    def matching_nodes(self, facets: np.ndarray, order: int) -> np.ndarray:
        """Return (facets, facet nodes): where shared facets' nodes are in the neighbouring cell."""
        element = reference_element(self.cell_type, order)
        cells, sides = self.cell_and_side(facets)
        others = self.cell_and_side(self.opposite_facets[facets])[0]
        own = _node_keys(self.corners[cells], element)
        on_facet = np.take_along_axis(own, element.facet_nodes[sides], 1)
        theirs = _node_keys(self.corners[others], element)
        return np.asarray((on_facet[:, :, None] == theirs[:, None]).argmax(axis=-1))

    def with_order(self, order: int) -> "Mesh":
        """Return the same cells with the nodes of another order, and only the points they use."""
        cells = self.number_nodes(order)
        points = np.empty((cells.max() + 1, self.points.shape[1]))
        points[cells] = self.map(reference_element(self.cell_type, order).nodes)
        used = np.unique(self.corners)
        points[: len(used)] = self.points[used]
        surfaces = {name: np.searchsorted(used, each) for name, each in self.surfaces.items()}
        return Mesh(self.cell_type, order, points, cells, self.regions, surfaces)

    def cells_near(self, points: np.ndarray, margin: float) -> Location:
        """Pair points (points, axes) with every cell that is within `margin` of them."""
        parts = [
            self._cells_near(points, margin, first)
            for first in range(0, max(len(points), 1), _CHUNK_POINTS)
        ]
        return Location(*map(np.concatenate, zip(*parts, strict=True)))

    def _cells_near(self, points: np.ndarray, margin: float, first: int) -> Location:
        rows, cells = self._tree.query(points[first : first + _CHUNK_POINTS], margin)
        paired = self.pair(points, first + rows, cells, margin)
        return Location(*(column[paired.distance <= margin] for column in paired))

    def locate(self, points: np.ndarray) -> Location:
        """Pair each point with the cell that it is deepest in, or else with a near one."""
        size = float(np.ptp(self.bounds, axis=1).max())
        found, missing = [], np.arange(len(points))
        if self.order > 1:  # most points then need Newton's method in one cell only
            likely = self.straightened.cells_near(points, 1e-9 * size)
            tried = self.pair(points, likely.rows, likely.cells)
            found.append(Location(*(column[tried.distance <= 1e-12 * size] for column in tried)))
            missing = np.delete(missing, found[0].rows)
        for margin in (1e-9 * size, 1e-3 * size):
            near = self.cells_near(points[missing], margin)
            found.append(near._replace(rows=missing[near.rows]))
            missing = np.delete(missing, near.rows)
        if len(missing):
            tree = KDTree(self.map(self.element.centre)[:, 0])
            cells = tree.query(points[missing], [*range(1, 1 + min(8, len(self.cells)))])[1]
            found.append(self.pair(points, missing.repeat(cells.shape[1]), cells.ravel()))
        pairs = Location(*map(np.concatenate, zip(*found, strict=True)))
        gaps = np.maximum(pairs.distance, 1e-9 * size)
        order = np.lexsort([-self.element.depth(pairs.local), gaps, pairs.rows])
        best = order[np.diff(pairs.rows[order], prepend=-1) > 0]
        return Location(*(column[best] for column in pairs))

    def pair(
        self, points: np.ndarray, rows: np.ndarray, cells: np.ndarray, margin: float = np.inf
    ) -> Location:
        """Find the reference coordinates of these rows of the points, each in its own cell.

        They are only rough for a point that is further than `margin` from a curved cell.
        """
        element, targets = self.element, points[rows]
        centres, jacobians, inverses = (each[cells] for each in self._linearisation)
        local = element.centre + np.einsum("pda,pa->pd", inverses, targets - centres)
        nearest = centres + np.einsum(
            "pad,pd->pa", jacobians, element.clamp(local) - element.centre
        )
        reach = self._warps[cells] + np.minimum(1, margin * np.abs(inverses).sum(axis=(1, 2)))
        curved = np.flatnonzero(~self.is_affine[cells] & (element.depth(local) > -reach))
        if len(curved):
            start = element.clamp(local[curved])
            # In a thin curved cell the linearisation is far off, and Newton's method would stray.
            warped = self._warps[cells[curved]] > _MAX_LINEARISED_WARP
            start[warped] = self._beside_nearest_node(
                targets[curved[warped]], cells[curved[warped]]
            )
            local[curved] = self._newton(targets[curved], cells[curved], start)
            nearest[curved] = self.map_each(element.clamp(local[curved]), cells[curved])[0]
        return Location(rows, cells, local, np.linalg.norm(nearest - targets, axis=1))

    def _beside_nearest_node(self, targets: np.ndarray, cells: np.ndarray) -> np.ndarray:
        gaps = np.linalg.norm(self.points[self.cells[cells]] - targets[:, None], axis=2)
        return np.asarray(0.9 * self.element.nodes[gaps.argmin(axis=1)] + 0.1 * self.element.centre)

    def _newton(self, targets: np.ndarray, cells: np.ndarray, local: np.ndarray) -> np.ndarray:
        """Improve reference coordinates, until each has converged or is well outside its cell."""
        active = np.arange(len(cells))
        for _ in range(_NEWTON_STEPS):
            mapped, slopes = self.map_each(local[active], cells[active])
            steps = np.einsum("pda,pa->pd", left_inverse(slopes), targets[active] - mapped)
            sizes = np.abs(steps).max(axis=1)
            local[active] += steps / np.maximum(1, 2 * sizes)[:, None]
            may_be_near = self.element.depth(local[active]) > -0.2 - sizes
            if not len(active := active[(sizes > _NEWTON_TOLERANCE) & may_be_near]):
                break
        return local

    @cached_property
    def _warps(self) -> np.ndarray:
        """How far each cell may reach beyond its linearisation, in reference coordinates."""
        centres, _, inverses = self._linearisation
        linear = (self.points[self.cells] - centres[:, None]) @ inverses.mT + self.element.centre
        # Between the nodes, it may bulge somewhat further than at them.
        return np.asarray(1.5 * np.abs(linear - self.element.nodes).sum(axis=2).max(axis=1))

    @cached_property
    def _linearisation(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each cell's centre, and the Jacobian there with its left inverse."""
        jacobians = self.jacobians(self.element.centre)[:, 0]
        return self.map(self.element.centre)[:, 0], jacobians, left_inverse(jacobians)

    @cached_property
    def cell_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The low and the high corner of the box around each cell's nodes, each (cells, axes)."""
        nodes = self.points[self.cells]
        return nodes.min(axis=1), nodes.max(axis=1)

    @cached_property
    def _tree(self) -> BoxTree:
        low, high = self.cell_bounds
        # A curved side may bulge past its nodes.
        bulge = 0.1 * ((high - low).max(axis=1) * ~self.is_affine)[:, None] * (self.order > 1)
        return BoxTree(low - bulge, high + bulge)


def corner_keys(corners: np.ndarray) -> np.ndarray:
    """Return (...): a 64-bit hash of each set of points (..., corners), in any order."""
    return np.asarray(_scramble(corners).sum(axis=-1))


def _node_keys(corners: np.ndarray, element: ReferenceElement) -> np.ndarray:
    """Return (cells, cell nodes): a hash of each node, which is the same in all of its cells."""
    # A node is a weighted mean of corners, and each of its cells gives them the same weights.
    weights = element.linear.values(element.nodes) * element.order**element.dimension
    return np.asarray(_scramble(corners) @ np.rint(weights).astype(np.uint64).T)


def _scramble(indices: np.ndarray) -> np.ndarray:
    """Return a fixed random 64-bit integer for each index, so that their sums do not collide."""
    return np.random.PCG64(0).random_raw(indices.max(initial=0) + 1)[indices]


def stretch(jacobians: np.ndarray) -> np.ndarray:
    """Return (...): the factor by which maps (..., axes, dimension) multiply a measure."""
    if jacobians.shape[-1] == jacobians.shape[-2]:
        return np.asarray(np.abs(np.linalg.det(jacobians)))
    return np.asarray(np.sqrt(np.abs(np.linalg.det(jacobians.mT @ jacobians))))


def left_inverse(jacobians: np.ndarray) -> np.ndarray:
    """Return (..., dimension, axes). A singular map gets the identity's, so as not to raise."""
    axes, dimension = jacobians.shape[-2:]
    regular = np.where(stretch(jacobians)[..., None, None] > 0, jacobians, np.eye(axes, dimension))
    if axes == dimension:
        return np.linalg.inv(regular)
    return np.linalg.solve(regular.mT @ regular, regular.mT)
