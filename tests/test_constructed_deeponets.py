"""The constructed DeepONets converge at their rates, to closed forms."""

import numpy as np
import pytest
from numpy import cos, exp, pi, sin
from scipy.interpolate import RegularGridInterpolator
from scipy.special import logsumexp

from kacflow import InputError
from kacflow import constructive as build
from kacflow.constructive.interpolation import log_sums

LINE, CIRCLE = np.linspace(0, 1, 401), np.linspace(-pi, pi, 401)


def order(error, coarse, fine):
    return np.log(error(coarse) / error(fine)) / np.log(fine / coarse)


def test_hats_interpolate_linearly_in_any_dimension():
    points = np.random.default_rng(0).uniform([0, -1, 2], [1, 1, 5], (300, 3))
    lines = np.linspace([0, -1, 2], [1, 1, 5], 4).T
    nodes = np.stack(np.meshgrid(*lines, indexing="ij"), -1).reshape(-1, 3)
    basis = build.hats([0, -1, 2], [1, 1, 5], 3)
    np.testing.assert_allclose(basis(nodes), np.eye(64), atol=1e-14)
    # On a sum of functions of one coordinate, simplices and boxes interpolate alike.
    values = sin(nodes).sum(axis=1)
    expected = RegularGridInterpolator(lines, values.reshape(4, 4, 4))(points)
    np.testing.assert_allclose(basis(points) @ values, expected, atol=1e-13)


def test_logarithms_of_sums_hold_over_any_range():
    z = np.random.default_rng(0).standard_normal((400, 7)) * np.geomspace(0.1, 2000, 400)[:, None]
    groups = [range(7), range(3), [5], [6, 2]]
    expected = np.stack([logsumexp(z[:, group], axis=1) for group in groups], axis=1)
    np.testing.assert_allclose(log_sums(groups, 7, 1e-4)(z), expected, rtol=0, atol=3e-4)


def test_a_holder_operator_is_approached_at_its_exponent():
    def operator(u, y):
        return np.sqrt(abs(u[0] - u[1] / 2)) * sin(pi * y[:, 0])

    def error(divisions, cells, inputs):
        network = build.holder_deeponet(operator, [0.25, 0.75], 1, divisions, cells)
        exact = [operator(u, LINE[:, None]) for u in inputs]
        return np.abs(network(inputs, LINE) - exact).max()

    inputs = np.c_[np.linspace(-0.1, 0.1, 801), np.zeros(801)]
    assert order(lambda n: error(n, 32, inputs), 8, 32) == pytest.approx(0.5, abs=0.1)
    assert error(32, 32, inputs) < 0.07
    assert order(lambda n: error(2, n, [[1, 0]]), 8, 32) == pytest.approx(2, abs=0.1)


def test_advection_is_of_second_order():
    def drift(x):
        return 3 * cos(2 * x)

    def source(x):  # it changes sign
        return pi**2 * sin(pi * x) + drift(2 * x) * pi * cos(pi * x)

    def error(cells):
        network = build.advection_deeponet(lambda x: source(x / 2) / 4, 1.5, cells, length=2)
        return np.abs(network(lambda x: drift(x) / 2, 2 * LINE) - sin(pi * LINE)).max()

    assert order(error, 16, 64) == pytest.approx(2, abs=0.1)
    assert error(64) < 5e-4


def test_a_strong_drift_loses_no_digits():
    network, x = build.advection_deeponet(lambda x: 1, 40, 64), np.linspace(0, 1, 65)
    exact = (x - np.expm1(40 * x) / np.expm1(40)) / 40
    found = network([[40] * 64, [-40] * 64], x)
    np.testing.assert_allclose(found, [exact, exact[::-1]], rtol=0.02, atol=1e-9)


def test_burgers_is_of_second_order_with_any_mean():
    def wave(x, t):
        decay, phase = exp(-0.3 * t), x - 0.3 * t
        return 0.3 + 0.6 * decay * sin(phase) / (2 + decay * cos(phase))

    def error(cells):
        network = build.burgers_deeponet(0.3, 1, 1, cells)
        return np.abs(network(lambda x: wave(x, 0), CIRCLE) - wave(CIRCLE, 1)).max()

    assert order(error, 12, 48) == pytest.approx(2, abs=0.15)
    assert error(48) < 3e-3


def test_burgers_at_a_viscosity_whose_transform_overflows():
    inviscid = 0 * CIRCLE
    for _ in range(60):
        inviscid = sin(CIRCLE - inviscid / 2)
    found = build.burgers_deeponet(0.001, 0.5, 1, 32)(sin, CIRCLE)
    assert np.abs(found - inviscid).max() < 0.02


def coefficient(x, y):
    return 2 + 10 * x * y


def test_reaction_is_the_central_difference_solution_and_of_second_order():
    def source(x, y):
        return (2 * pi**2 + coefficient(x, y)) * sin(pi * x) * sin(pi * y)

    networks = {cells: build.reaction_deeponet(source, 12, cells) for cells in (4, 6)}

    def error(cells):
        nodes = networks[cells].sensors
        return np.abs(networks[cells](coefficient, nodes) - sin(pi * nodes).prod(axis=1)).max()

    assert order(error, 4, 6) == pytest.approx(2, abs=0.1)
    assert error(6) < 0.02
    second = 16 * (2 * np.eye(3) - np.eye(3, k=1) - np.eye(3, k=-1))
    a, nodes = np.random.default_rng(0).uniform(0, 12, 9), networks[4].sensors
    matrix = np.kron(second, np.eye(3)) + np.kron(np.eye(3), second) + np.diag(a)
    np.testing.assert_allclose(
        networks[4](a, nodes), np.linalg.solve(matrix, source(*nodes.T)), 3e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("k", [pi, 2.5])
def test_reaction_with_no_flux_and_with_robins_condition(k):
    def mode(x, y):
        return cos(k * x - k / 2 * (k != pi)) * cos(k * y - k / 2 * (k != pi))

    def source(x, y):
        return (2 * k**2 + coefficient(x, y)) * mode(x, y)

    def error(cells):
        network = build.reaction_deeponet(source, 12, cells, 2, 0 if k == pi else k * np.tan(k / 2))
        return np.abs(network(coefficient, network.sensors) - mode(*network.sensors.T)).max()

    coarse, fine = error(2), error(4)  # both have a node at the peak
    assert np.log2(coarse / fine) == pytest.approx(2, abs=0.25)
    assert fine < 0.06


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build.advection_deeponet(sin, 1, 4)(lambda x: 2, LINE), "stay from -1 to 1"),
        (lambda: build.advection_deeponet(sin, 1, 4)(sin, [1.5]), "outside the output's domain"),
        (lambda: build.advection_deeponet(sin, 1, 4)(np.zeros(5), LINE), "shape"),
        (lambda: build.burgers_deeponet(0, 1, 1, 8), "positive viscosity"),
        (lambda: build.burgers_deeponet(0.1, 1, 1, 4000), "past the limit"),
        (lambda: build.reaction_deeponet(np.add, 1, 4, transfer=0), "positive low"),
        (lambda: build.reaction_deeponet(np.add, 1, 40), "past the limit"),
        (lambda: build.holder_deeponet(np.add, LINE, 1, 2, 4), "past the limit"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
