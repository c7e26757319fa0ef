"""The cells between a result's points, for ParaView."""

import numpy as np

from kacflow.files.vtk_cells import Cells, vtk_kind, vtk_nodes
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.geometry.mesh import Mesh
from kacflow.geometry.mesh_cells import region_index
from kacflow.spaces.points import Points, delaunay_triangles, mesh_points


def cells_between(points: Points) -> Cells | None:
    """Return the cells of the mesh whose nodes these are, or else any triangles between them."""
    if mesh := _mesh_of(points):
        order = mesh.element.nodes_at(vtk_nodes(mesh.cell_type, mesh.order))
        arrays = {"region": region_index(mesh)} if mesh.regions else {}
        return Cells(vtk_kind(mesh.cell_type, mesh.order), mesh.cells[:, order], arrays)
    triangles = delaunay_triangles(points)
    return None if triangles is None else Cells("triangle", triangles)


def _mesh_of(points: Points) -> Mesh | None:
    """Return the points' mesh. It is the domain's too if they are its nodes, from a file."""
    if points.mesh or not points.scattered or points.domain.mesh is None:
        return points.mesh
    nodes = mesh_points(points.domain)
    if nodes.shape != points.shape:
        return None
    gap = np.abs(nodes.to_array() - points.to_array()).max()
    return nodes.mesh if gap <= COORDINATE_RTOL * max(points.domain.lengths) else None
