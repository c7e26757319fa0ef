"""Numbering the nodes of elements: joined across periodic sides, and doubled across contacts."""

from collections.abc import Mapping

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from kacflow.errors import InputError
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.geometry.mesh import Mesh
from kacflow.numerics.reference_elements import reference_element
from kacflow.problem.domain import Domain
from kacflow.problem.regions import Contact
from kacflow.spaces.elements import FiniteElements


def numbered_elements(
    domain: Domain,
    mesh: Mesh,
    order: int,
    contacts: Mapping[str, Contact],
    numbers: np.ndarray | None = None,
) -> FiniteElements:
    """Return elements on the mesh. `numbers` may give each cell's nodes, before any joining."""
    numbers = mesh.number_nodes(order) if numbers is None else numbers
    facets = contact_facets(mesh, contacts)
    if facets:
        numbers = _doubled(mesh, order, numbers, np.concatenate(list(facets.values())))
    if domain.periodic:
        numbers = _joined(domain, mesh, order, numbers)
    return FiniteElements(domain, mesh, order, numbers, facets)


def contact_facets(mesh: Mesh, contacts: Mapping[str, Contact]) -> dict[str, np.ndarray]:
    """Return the facets on the first side of each contact."""
    return {name: mesh.facets_between(*contact.between) for name, contact in contacts.items()}


def _doubled(mesh: Mesh, order: int, numbers: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Give a node one number for each group of its cells that other facets than `cuts` join."""
    opposite, size = mesh.opposite_facets, numbers.shape[1]
    facet_nodes = reference_element(mesh.cell_type, order).facet_nodes

    def slots_of(facets: np.ndarray) -> np.ndarray:
        cells, sides = mesh.cell_and_side(facets)
        return np.asarray(size * cells[:, None] + facet_nodes[sides])

    is_cut = np.isin(numbers, numbers.ravel()[slots_of(cuts)]).ravel()
    joining = np.setdiff1d(np.flatnonzero(opposite >= 0), [cuts, opposite[cuts]])
    joining = joining[is_cut[slots_of(joining)].any(axis=1)]
    twins = size * mesh.cell_and_side(opposite[joining])[0][:, None]
    links = slots_of(joining).ravel(), (twins + mesh.matching_nodes(joining, order)).ravel()
    graph = sparse.coo_array((np.ones(len(links[0])), links), (numbers.size,) * 2)
    groups = is_cut * (1 + connected_components(graph, directed=False)[1].astype(int))
    keys = numbers * (numbers.size + 1) + groups.reshape(numbers.shape)
    return np.unique(keys, return_inverse=True)[1]


def _joined(domain: Domain, mesh: Mesh, order: int, numbers: np.ndarray) -> np.ndarray:
    """Give the nodes on opposite periodic sides one number."""
    points = np.empty((numbers.max() + 1, len(domain.axes)))
    points[numbers] = mesh.map(reference_element(mesh.cell_type, order).nodes)
    unit_points = (points - domain.origins) / domain.lengths
    wraps = np.isin(domain.axes, domain.periodic)
    far = wraps & (unit_points > 1 - COORDINATE_RTOL)
    distance, image = KDTree(unit_points).query(unit_points - far)
    near_side = (wraps & (unit_points < COORDINATE_RTOL)).sum(axis=0)
    if distance.max() > COORDINATE_RTOL or (far.sum(axis=0) != near_side).any():
        raise InputError("A hole or a jump that meets one periodic side must meet the other alike.")
    return np.asarray(np.unique(image, return_inverse=True)[1][numbers])
