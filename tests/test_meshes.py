"""Meshes as arrays, and the elements on them, on every kind of cell."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kacflow.defaults import spaces as defaults
from kacflow.engine.bisection import bisect
from kacflow.geometry.mesh import Mesh
from kacflow.geometry.splitting import split_evenly
from kacflow.numerics.box_tree import BoxTree
from kacflow.numerics.reference_elements import reference_element
from kacflow.problem.domain import Domain, Interval
from kacflow.problem.regions import Contact
from kacflow.spaces.lagrange.indicator import mark_largest
from kacflow.spaces.lagrange.numbering import numbered_elements

KINDS = ["triangle", "quadrilateral", "tetrahedron", "hexahedron"]


def reference_mesh(kind, divisions=2):
    element = reference_element(kind, divisions)
    return Mesh(kind, 1, element.nodes, element.linear_cells)


def bent(mesh):
    """The map x → x + y²/2 keeps every volume."""
    curved = mesh.with_order(2)
    points = curved.points.copy()
    points[:, 0] += points[:, 1] ** 2 / 2
    return Mesh(mesh.cell_type, 2, points, curved.cells, mesh.regions)


def volume_of(kind):
    element = reference_element(kind, 1)
    return 1 / math.factorial(element.dimension) if element.is_simplex else 1


def elements_on(mesh, order, contacts=None):
    spans = {a: Interval(*ends) for a, ends in zip("xyz", mesh.bounds, strict=False)}
    domain = Domain(spans, Interval(0, 1), (), steady=True, mesh=mesh)
    return numbered_elements(domain, mesh, order, contacts or {})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_neighbours_share_their_nodes_however_their_corners_are_numbered(kind, order):
    mesh = reference_mesh(kind, 3)
    shuffled = np.random.default_rng(0).permutation(len(mesh.points))
    mesh = Mesh(kind, 1, mesh.points[shuffled.argsort()], shuffled[mesh.cells])
    elements = elements_on(mesh, order)
    dimension, lattice = mesh.element.dimension, 3 * order
    on_a_simplex = math.comb(lattice + dimension, dimension)
    expected = on_a_simplex if mesh.element.is_simplex else (lattice + 1) ** dimension
    assert elements.node_count == expected
    mapped = mesh.map(elements.element.nodes)
    np.testing.assert_allclose(elements.nodes[elements.cell_nodes], mapped, atol=1e-14)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("matrix_free", [False, True])
def test_curved_elements_keep_the_divergence_theorem(kind, matrix_free, monkeypatch):
    monkeypatch.setattr(defaults, "MAX_OPERATOR_ENTRIES", 0 if matrix_free else 2**30)
    elements = elements_on(bent(reference_mesh(kind)), 3)
    cells, facets = elements.interior, elements.boundary
    assert cells.weights.sum() == pytest.approx(volume_of(kind), 1e-12)
    values = np.random.default_rng(0).standard_normal((elements.node_count, 2))
    for index, axis in enumerate(cells.axes, 1):
        inside = cells.weights.ravel() @ (cells.operators[index] @ values)
        outward = (facets.weights * facets.points[f"normal {axis}"]).ravel()
        np.testing.assert_allclose(inside, outward @ (facets.operators[0] @ values), atol=1e-12)
        tested = cells.integrals[index] @ (cells.operators[1] @ values)
        np.testing.assert_allclose(tested, cells.matrix([(index, 1, 1.0)]) @ values, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_points_are_located_in_curved_cells(kind):
    mesh = bent(reference_mesh(kind, 3))
    rng = np.random.default_rng(0)
    corners = mesh.element.linear.nodes
    local = rng.dirichlet(np.ones(len(corners)), 50) @ corners
    cells = rng.integers(len(mesh.cells), size=50)
    found = mesh.locate(mesh.map_each(local, cells)[0])
    assert found.cells.tolist() == cells.tolist()
    np.testing.assert_allclose(found.local, local, atol=1e-10)
    assert mesh.locate(-np.ones((1, local.shape[1]))).distance >= 1


@pytest.mark.parametrize("kind", KINDS)
def test_splitting_keeps_the_curves_and_the_regions_and_leaves_no_node_hanging(kind):
    straight = reference_mesh(kind)
    mesh = bent(Mesh(kind, 1, straight.points, straight.cells, {"first": np.array([0])}))
    splits = [split_evenly(mesh)]
    if mesh.element.is_simplex:
        splits.append(bisect(mesh, np.arange(len(mesh.cells)) == 0))
    area = elements_on(mesh, 4).boundary.weights.sum()
    for split in splits:
        assert len(split.regions["first"]) >= 2**mesh.element.dimension
        assert split.measures.sum() == pytest.approx(volume_of(kind), 1e-12)
        assert split.measures[split.regions["first"]].sum() == pytest.approx(mesh.measures[0])
        assert elements_on(split, 4).boundary.weights.sum() == pytest.approx(area, 1e-6)


@pytest.mark.parametrize("kind", ["quadrilateral", "hexahedron"])
def test_a_contact_doubles_its_nodes_unless_a_third_region_joins_the_sides(kind):
    mesh = reference_mesh(kind)
    x, y = mesh.map(mesh.element.centre)[:, 0, :2].T
    dimension, contacts = mesh.element.dimension, {"joint": Contact(("left", "right"), {})}
    for height, rows in ((1, 5), (0.5, 2)):
        sides = {"left": (x < 0.5) & (y < height), "right": (x > 0.5) & (y < height)}
        regions = {name: np.flatnonzero(mask) for name, mask in sides.items()}
        elements = elements_on(Mesh(kind, 1, mesh.points, mesh.cells, regions), 2, contacts)
        assert elements.node_count == 5**dimension + rows * 5 ** (dimension - 2)
        joint = elements.contacts["joint"]
        assert joint.weights.sum() == pytest.approx(height)
        assert np.abs(joint.operators[0] @ elements.nodes).max() < 1e-14


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 70), st.integers(1, 3), st.integers(0, 99))
def test_the_tree_finds_the_boxes_that_a_full_search_does(count, axes, seed):
    rng = np.random.default_rng(seed)
    low, points = rng.random((count, axes)), rng.random((30, axes))
    high = low + rng.random((count, axes)) / 3
    holds = ((low - 0.01 <= points[:, None]) & (points[:, None] <= high + 0.01)).all(axis=-1)
    found = BoxTree(low, high).query(points, 0.01)
    assert sorted(zip(*found, strict=True)) == list(zip(*np.nonzero(holds), strict=True))


def test_the_marked_cells_are_the_fewest_that_hold_most_of_the_error():
    assert mark_largest(np.array([1.0, 60, 4, 35])).tolist() == [False, True, False, True]
