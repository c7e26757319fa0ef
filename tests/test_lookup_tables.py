"""Interpolation of tabulated functions, against SciPy and closed forms."""

import numpy as np
import pytest
from scipy.interpolate import RegularGridInterpolator

from kacflow.problem.tabulated import LookupTable


@pytest.mark.parametrize("kind", ["linear", "nearest"])
def test_an_uneven_grid_in_three_axes_agrees_with_scipy(kind):
    random = np.random.default_rng(0)
    lines = {axis: np.sort(random.random(n)) for axis, n in zip("xyz", (4, 5, 6), strict=True)}
    values = random.normal(size=(4, 5, 6))
    points = [random.uniform(line[0], line[-1], 200) for line in lines.values()]
    expected = RegularGridInterpolator(tuple(lines.values()), values, kind)(np.array(points).T)
    lookup = LookupTable("k", "test", lines, values, kind)
    np.testing.assert_allclose(lookup(points, (0, 0, 0)), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "derivative", "order", "bound"),
    [
        ("previous", 0, 1, 3e-2),
        ("linear", 0, 2, 1e-4),
        ("cubic", 0, 4, 1e-8),
        ("cubic", 1, 3, 3e-6),
    ],
)
def test_the_order_of_convergence(kind, derivative, order, bound):
    x = np.linspace(0, 1, 20_001)

    def error(cells):
        line = np.linspace(0, 1, cells + 1)
        lookup = LookupTable("k", "test", {"x": line}, np.exp(line), kind)
        return np.abs(lookup([x], (derivative,)) - np.exp(x)).max()

    assert np.log2(error(64) / error(128)) == pytest.approx(order, abs=0.1)
    assert error(128) < bound


def test_a_cubic_table_has_the_mixed_derivative_of_a_bicubic():
    x, y = np.array([0, 0.2, 0.5, 0.6, 1]), np.array([0, 1, 1.5, 3])
    lookup = LookupTable("k", "test", {"x": x, "y": y}, np.outer(x**3, y**2), "cubic")
    assert lookup([0.3, 2.0], (2, 1)) == pytest.approx(6 * 0.3 * 2 * 2.0)
