"""Splitting a mesh's cells into smaller ones, which keep their parents' curves and regions."""

import numpy as np

from kacflow.geometry.mesh import Mesh
from kacflow.numerics.reference_elements import reference_element


def split_evenly(mesh: Mesh) -> Mesh:
    """Halve every edge, so that a cell becomes four in a plane and eight in space."""
    quadratic = reference_element(mesh.cell_type, 2)
    children = quadratic.linear_cells
    corners = mesh.number_nodes(2)[:, children].reshape(-1, children.shape[1])
    parents = np.arange(len(mesh.cells)).repeat(len(children))
    local = np.tile(quadratic.nodes[children], (len(mesh.cells), 1, 1))
    return _children(mesh, corners, parents, local)


def with_children(mesh: Mesh, points: np.ndarray, corners: np.ndarray) -> Mesh:
    """Return the mesh split as its `straightened` copy was, into these points and simplices."""
    straight = mesh.straightened
    parents = straight.locate(points[corners].mean(axis=1)).cells
    local = straight.pair(points, corners.ravel(), parents.repeat(corners.shape[1])).local
    return _children(mesh, corners, parents, local.reshape(*corners.shape, -1))


def _children(mesh: Mesh, corners: np.ndarray, parents: np.ndarray, local: np.ndarray) -> Mesh:
    """`local` is (children, corners, dimension), in each parent's reference coordinates.

    Surfaces are not carried over: the domain's own mesh names the points of the boundary.
    """
    element = mesh.element
    cells = Mesh(mesh.cell_type, 1, mesh.points, corners).number_nodes(mesh.order)
    children, slots = np.divmod(np.unique(cells, return_index=True)[1], cells.shape[1])
    in_parent = np.einsum(
        "pc,pcd->pd", element.linear.values(element.nodes)[slots], local[children]
    )
    points = mesh.map_each(in_parent, parents[children])[0]
    regions = {name: np.flatnonzero(mesh.in_region(name)[parents]) for name in mesh.regions}
    return Mesh(mesh.cell_type, mesh.order, points, cells, regions)
