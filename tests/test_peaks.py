"""The largest value of piecewise polynomials, and of many sums of them."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kacflow.geometry.mesh import Mesh
from kacflow.geometry.splitting import split_evenly
from kacflow.numerics import peak_search
from kacflow.numerics.peak_search import PeakSearch
from kacflow.numerics.peaks import PolynomialCells, largest
from kacflow.numerics.reference_elements import reference_element

CELL_TYPES = ["triangle", "quadrilateral", "tetrahedron", "hexahedron"]


def cells_on_reference(cell_type, order, splits):
    corners = reference_element(cell_type, 1).nodes
    mesh = Mesh(cell_type, 1, corners, np.arange(len(corners))[None])
    for _ in range(splits):
        mesh = split_evenly(mesh)
    mesh = mesh.with_order(order)
    return mesh.points, PolynomialCells(mesh.element, mesh.cells)


@pytest.mark.parametrize(("cell_type", "order"), [*product(CELL_TYPES, [2, 4])])
def test_a_peak_between_the_nodes_is_found_within_its_stated_error(cell_type, order):
    points, cells = cells_on_reference(cell_type, order, 2)
    tops = np.random.default_rng(0).uniform(0.05, 0.3, (40, 1, points.shape[1]))
    values = 7 - np.sum((points - tops) ** 2, axis=-1)
    missed, stated = 7 - cells.maximum(values), cells.lattice_error(values)
    assert np.all((missed > -1e-13) & (missed <= stated))
    assert missed.mean() < (7 - values.max(axis=1)).mean() * 2 * (order / 12) ** 2
    assert stated.max() < 20 * missed.max()


def test_jax_finds_the_same_peak_and_its_derivative():
    points, cells = cells_on_reference("triangle", 2, 3)

    def peak(slope, xp):  # it lies on the side y = 0, at x = slope/2
        x, y = points.T
        return cells.maximum(xp.asarray(slope * x - x**2 - y)[None], xp)[0]

    value, derivative = jax.jit(jax.value_and_grad(lambda slope: peak(slope, jnp)))(0.7)
    assert value == pytest.approx(peak(0.7, np), abs=1e-6)
    assert value == pytest.approx(0.7**2 / 4, abs=3e-5)
    assert derivative == pytest.approx(0.35, abs=1 / 192)


@pytest.mark.parametrize("has_cells", [False, True])
def test_a_search_among_candidates_gives_what_a_full_one_does(has_cells, monkeypatch):
    points, cells = cells_on_reference("triangle", 3, 4)
    x, y = points.T
    bumps = [np.exp(-30 * ((x - a) ** 2 + (y - b) ** 2)) for a, b in [(0.2, 0.6), (0.6, 0.1)]]
    table = np.array([*bumps, x, y, np.sin(9 * x) * y, 300 + 0 * x])
    search, rng = PeakSearch(table, cells if has_cells else None), np.random.default_rng(0)

    def family(count):
        return rng.uniform([1, 1, 0, 0, 0, 1], [9, 9, 1, 1, 0.1, 1], (count, 6))

    search(family(1024))
    searched = []

    def counted(values, cells):
        searched.append(len(values))
        return largest(values, cells)

    monkeypatch.setattr(peak_search, "largest", counted)
    special = [[0, 0, 0, 0, 0, 1], [np.nan] * 6, [10, 0, 0, 0, 0, 1]]
    weights = np.vstack([family(1000), rng.normal(size=(100, 6)), special])
    expected = largest(weights @ table, search.cells)
    np.testing.assert_allclose(search(weights), expected, rtol=1e-8)
    assert 50 < sum(searched) < 120  # only those that are unlike the family


def test_two_flat_hot_spots_are_searched_apart_and_exactly():
    points, cells = cells_on_reference("quadrilateral", 2, 5)
    x, y = points.T
    table = []
    for centre in (0.25, 0.75):
        beyond = np.maximum(np.maximum(np.abs(x - centre), np.abs(y - 0.5) / 2) - 0.125, 0)
        dome = 1 - 0.1 * ((x - centre) ** 2 + (y - 0.5) ** 2)
        table += [dome * np.exp(-20 * beyond), np.exp(-20 * beyond)]
    search = PeakSearch(np.array([*table, 0.01 * x, 0.01 * y]), cells)
    rng = np.random.default_rng(0)
    search(rng.uniform([1, 0, 1, 0, 0, 0], [2, 9, 2, 9, 1, 1], (2048, 6)))
    assert len(search._shortcuts[0].zones) >= 2  # the kinks at their corners may add more
    wider = rng.uniform([0, -1, 0, -1, -3, -3], [2, 9, 2, 9, 3, 3], (500, 6))
    np.testing.assert_allclose(search(wider), largest(wider @ search.table, cells), atol=1e-5)


@pytest.mark.parametrize("xp", [np, jnp])
def test_many_cells_with_loose_bounds_do_not_hide_the_peak(xp):
    """A ridge in one row of 64 cells is bounded by 1.8 and reaches 0.9. A slope reaches 1."""
    points, cells = cells_on_reference("quadrilateral", 2, 6)
    y = points[:, 1]
    values = np.where(y < 1 / 64, 0.9 * 256 * y * (1 - 64 * y), (y - 1 / 64) * 64 / 63)
    search = cells.maximum if xp is np else jax.jit(lambda values: cells.maximum(values, jnp))
    assert search(values[None])[0] == pytest.approx(1, abs=1e-6)
