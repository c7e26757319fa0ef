"""Each construction keeps its bound on the error, and the bound on the weights."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kacflow import InputError
from kacflow import constructive as build
from kacflow.constructive.network import compose_with_relu

BOUNDS = st.sampled_from([0.3, 1, 2.5])
RAMPS = st.floats(1e-3, 0.1)
LINE = (np.arange(40_000)[:, None] + 0.5) / 40_000 - 0.5
CUBE = np.random.default_rng(0).uniform(-0.5, 0.5, (4000, 3))
few = settings(max_examples=15)


def values(network, bound, points):
    assert network.largest_weight <= bound
    return network(points)[:, 0]


def norm(gaps, p):
    return np.mean(np.abs(gaps) ** p) ** (1 / p)


@few
@given(seed=st.integers(0, 99), size=st.floats(0.1, 300), bound=BOUNDS)
def test_any_network_is_rescaled_exactly_and_composes_within_the_bound(seed, size, bound):
    rng = np.random.default_rng(seed)
    first, second, third = (
        build.affine(size * rng.normal(size=(3, 3)), size * rng.normal(size=3)) for _ in range(3)
    )
    network = compose_with_relu(compose_with_relu(first, second), third)
    small, exact = build.rescaled(network, bound), network(CUBE)
    np.testing.assert_allclose(
        values(small, bound, CUBE), exact[:, 0], atol=1e-12 * np.abs(exact).max()
    )
    twice = network(exact)
    np.testing.assert_allclose(
        values(small.then(small), bound, CUBE), twice[:, 0], atol=1e-10 * np.abs(twice).max()
    )


@few
@given(ramp=RAMPS, p=st.sampled_from([1, 2, 3]), bound=BOUNDS)
def test_steps_and_indicators(ramp, p, bound):
    x = LINE[:, 0]
    gaps = values(build.step(ramp, bound), bound, LINE) - (x > 0)
    assert norm(gaps, p) == pytest.approx((ramp / (p + 1)) ** (1 / p), rel=1e-2)
    gaps = values(build.interval(-0.1, 0.3, ramp, bound), bound, LINE) - (abs(x - 0.1) < 0.2)
    assert norm(gaps, p) == pytest.approx((2 * ramp / (p + 1)) ** (1 / p), rel=1e-2)
    gaps = values(build.box([-0.4] * 3, [0.4] * 3, ramp, bound), bound, CUBE) - (
        abs(CUBE) < 0.4
    ).all(1)
    assert norm(gaps, p) <= (6 * ramp) ** (1 / p)
    np.testing.assert_allclose(
        values(build.truncation(3, bound), bound, 9 * LINE), np.clip(9 * x, -3, 3), atol=1e-12
    )


@few
@given(layers=st.integers(1, 3), at_once=st.integers(1, 3), size=st.floats(0.5, 20), bound=BOUNDS)
def test_squares_and_products(layers, at_once, size, bound):
    levels, x = layers * at_once, np.linspace(0, 1, 2**11 + 1)
    gaps = values(build.square(levels, at_once, bound), bound, x[:, None]) - x**2
    assert np.abs(gaps).max() == pytest.approx(4.0 ** -(levels + 1))
    assert (build.square(levels, at_once).depth, build.square(levels, at_once).width) == (
        layers + 1,
        2**at_once + 1,
    )
    pairs = size * np.vstack([2 * CUBE[:, :2], [1, 1], [0, 0.7]])
    product = build.product(levels, size, bound)
    assert np.abs(values(product, bound, pairs) - pairs.prod(1)).max() <= size**2 * 4.0**-levels
    assert product(pairs[-1]) == pytest.approx(0, abs=1e-11)


@few
@given(powers=st.tuples(*[st.integers(0, 3)] * 3), levels=st.integers(1, 6), bound=BOUNDS)
def test_monomials_and_polynomials(powers, levels, bound):
    exact = np.prod(CUBE**powers, axis=1)
    most = math.ceil(math.log2(sum(powers) or 1)) * 4.0 ** -(levels + 1)
    assert (
        np.abs(values(build.monomial(powers, levels, bound), bound, CUBE) - exact).max()
        <= most + 1e-12
    )
    polynomial = build.polynomial({(4, 0, 0): -7, powers: 30}, levels, bound)
    gaps = values(polynomial, bound, CUBE) - (30 * exact - 7 * CUBE[:, 0] ** 4)
    assert np.abs(gaps).max() <= 30 * most + 14 * 4.0 ** -(levels + 1)


@pytest.mark.parametrize("degree", [0, 1, 2])
def test_a_smooth_function_converges_at_its_order(degree):
    networks = [
        build.smooth(lambda x: np.sin(5 * x), 1, cells, degree, ramp=1e-9) for cells in (16, 32)
    ]
    coarse, fine = (
        norm(values(network, 1, LINE) - np.sin(5 * LINE[:, 0]), 2) for network in networks
    )
    assert np.log2(coarse / fine) == pytest.approx(degree + 1, abs=0.1)


def test_the_rosenbrock_function_cut_off_by_a_sine():
    def rosenbrock(x, y):
        return (1 - x / 2) ** 2 + 100 * (y / 2 - x**2 / 4) ** 2

    points = np.random.default_rng(0).uniform(-0.5, 0.5, (40_000, 2))
    inside = points[:, 0] + np.sin(2 * np.pi * points[:, 1]) / 2 >= 0
    boundary = build.smooth(lambda y: np.sin(2 * np.pi * y) / 2, 1, 128)
    indicator = build.horizon(boundary)
    missed = norm(boundary(LINE)[:, 0] - np.sin(2 * np.pi * LINE[:, 0]) / 2, 1)
    assert norm(values(indicator, 1, points) - inside, 2) <= 2**1.5 * missed**0.5
    network = build.cut_off(build.smooth(rosenbrock, 2, 16), indicator, 12)
    exact = inside * rosenbrock(*points.T)
    assert norm(values(network, 1, points) - exact, 2) < 0.03 * norm(exact, 2)


@pytest.mark.parametrize(
    "request_",
    [
        lambda: build.smooth(np.add, 6, 100),
        lambda: build.square(24, 24),
        lambda: build.step(1e-3, 1e-6),
    ],
)
def test_a_request_too_large_is_refused_with_its_size(request_):
    with pytest.raises(InputError, match=r"about \d.* nonzero weights"):
        request_()


@pytest.mark.parametrize(("gain", "bound"), [(0.2, 1), (-1000, 0.3), (77, 2.5)])
def test_an_amplifier_multiplies_each_input(gain, bound):
    network = build.amplifier(gain, bound, 3)
    assert network.largest_weight <= bound
    np.testing.assert_allclose(network(CUBE), gain * CUBE, rtol=1e-13)


def test_networks_of_different_depths_run_in_parallel():
    deep, shallow, x = build.square(3), build.affine(-0.5, 0.25), CUBE[:, :1]
    np.testing.assert_allclose(
        build.together([deep, shallow])(x), np.hstack([deep(x), 0.25 - 0.5 * x]), atol=1e-15
    )
    np.testing.assert_allclose(
        build.beside([shallow, deep])(CUBE[:, :2]),
        np.hstack([0.25 - 0.5 * x, deep(CUBE[:, 1:2])]),
        atol=1e-15,
    )


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda: build.step(0.1)(CUBE), r"shape \(\.\.\., 1\)"),
        (lambda: build.step(0.1).then(build.product(2)), "1 outputs cannot feed 2 inputs"),
        (lambda: build.affine([np.inf]), "not a finite number"),
        (lambda: build.interval(0, 0.1, 0.06), "half of 0.1"),
        (lambda: build.square(3, 2), "multiple of at_once"),
        (lambda: build.monomial([0.5], 2), "whole power"),
        (lambda: build.step(0.1, bound=0), "must be positive"),
        (lambda: build.smooth(lambda x: x * np.nan, 1, 2), "not finite"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(request_, message):
    with pytest.raises(InputError, match=message):
        request_()
