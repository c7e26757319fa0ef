"""Solutions that move: the choice of a neural field, its parts, and what it learns."""

import jax
import numpy as np
import pytest
from problems import SQUARE, circle, periodic, rms, uniform, walled

import kacflow
from kacflow import Problem
from kacflow.data.sizing import why_neural_field
from kacflow.inputs.batch import Inputs
from kacflow.methods.operators.point_features import moving_formulas
from kacflow.models.scales import Scales
from kacflow.numerics.moments import moments, standardised

SPOT = "exp(-((x - a)^2 + (y - 0.5)^2)/0.03^2)"
ACROSS = {"a": uniform(0.1, 0.9)}


def heat_of_a_moving_spot(x, y, t, speed, diffusivity, variance, start):
    """The plane's response to a Gaussian source of unit integral, by quadrature over its past."""
    nodes, weights = np.polynomial.legendre.leggauss(200)
    age = t * (nodes + 1) / 2
    spread = variance + 2 * diffusivity * age
    squared = (x[:, None] - start - speed * (t - age)) ** 2 + y[:, None] ** 2
    return np.exp(-squared / (2 * spread)) / (2 * np.pi * spread) @ weights * t / 2


def laser_rise(x, y, t, k, power, speed):
    """In the example, with the source's images in the nearest walls."""
    images = [(a, b) for a in (x, -x, 0.08 - x) for b in (y, -y, 0.04 - y)]
    spot = t, speed, k / 3.9e6, 0.001**2 / 4, 0.005
    return power / 3900 * sum(heat_of_a_moving_spot(a, b - 0.01, *spot) for a, b in images)


def test_moments_find_a_slanted_peak_on_a_level():
    points = np.stack(np.meshgrid(*[np.linspace(0, 1, 201)] * 2), -1).reshape(-1, 2)
    factor, centre = np.array([[0.03, 0], [0.02, 0.01]]), np.array([0.4, 0.7])
    frame = np.linalg.solve(factor, (points - centre).T).T
    values = 5 + 3 * np.exp(-np.sum(frame**2, axis=1) / 4)  # its square has that covariance
    found = moments(values[None], points, np.full(len(points), 1 / len(points)))
    assert found.levels == pytest.approx([5])
    assert found.sizes == pytest.approx(3 * np.sqrt([2 * np.pi * 0.03 * 0.01]), rel=0.01)
    np.testing.assert_allclose(standardised(points, *found[2:]), frame, rtol=1e-3, atol=0.02)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (lambda: Problem.load("laser"), "a term moves"),
        (
            lambda: walled(f"laplace(u) = {SPOT}", "u = 0", None, SQUARE, parameters=ACROSS),
            "a term",
        ),
        (
            lambda: walled("u_t = laplace(u)", "u = 0", SPOT, SQUARE, parameters=ACROSS),
            "an initial",
        ),
        (
            lambda: walled("u_t + a*u_x = 1e-3*laplace(u)", "u = y", 0, SQUARE, parameters=ACROSS),
            "as far as it diffuses",
        ),
        (lambda: walled("u_t + a*u_x = laplace(u)", "u = y", 0, SQUARE, parameters=ACROSS), None),
        (
            lambda: walled(
                "u_t = laplace(u) + sin(x - a*t)", "u = 0", 0, SQUARE, parameters=ACROSS
            ),
            None,
        ),
        (lambda: periodic("u_t = laplace(u)", SPOT, "xy", parameters=ACROSS), None),
        (lambda: Problem.load("laser", {"training.network": "fno"}), None),
        (lambda: Problem.load("river"), None),
    ],
)
def test_a_neural_field_is_the_default_where_something_narrow_moves_far(problem, reason):
    found = why_neural_field(problem())
    assert reason in found if reason else found is None


def test_check_names_the_network_even_with_no_time_for_a_solve():
    training = kacflow.check("laser", started=-1e9)["training"]
    assert training["network"] == "neural-field"
    assert "moves" in training["reason"]


def test_a_distant_origin_costs_the_moving_features_no_precision():
    def features(origin):
        problem = walled(
            "u_t = u_xx + exp(-(x - start - 20*t)^2)",
            "u = 0",
            0,
            {"x": [origin, origin + 100]},
            parameters={"start": uniform(origin + 10, origin + 50)},
        )
        rng = np.random.default_rng(0)
        scales = Scales.fit(
            Inputs.sample(problem, (5,), 2, rng), np.ones((2, 1, 5)), np.ones((2, 1, 1, 5))
        )
        at = dict(zip(("x", "t", "start"), rng.random((3, 500)), strict=True))
        single = {name: jax.numpy.float32(values) for name, values in at.items()}
        return np.array([each(single, jax.numpy) for each in moving_formulas(problem, scales, at)])

    near = features(0)
    assert len(near) >= 2
    np.testing.assert_allclose(features(5e6), near, atol=1e-3)


def test_a_source_that_moves_along_a_rod_is_learnt(tmp_path):
    problem = walled(
        "u_t = 0.002*u_xx + exp(-(x - 0.2 - speed*t)^2/(2*0.015^2))",
        "dn(u) = 0",
        300,
        parameters={"speed": uniform(0.3, 0.6)},
        outputs={"peak": "maximum(u)"},
        training={"width": 16},
    )
    kacflow.train(problem, tmp_path / "run", steps=1000)
    model, x, speeds = kacflow.load(tmp_path / "run"), np.linspace(0, 1, 400), [0.33, 0.45, 0.58]
    found = model.predict({"speed": speeds}, times=[0.5, 1], at={"x": x})

    def rise(t, speed):
        age = t * (np.arange(500) + 0.5) / 500
        spread = 0.015**2 + 0.004 * age
        shapes = np.exp(-((x[:, None] - 0.2 - speed * (t - age)) ** 2) / (2 * spread))
        return t * np.mean(0.015 / np.sqrt(spread) * shapes, axis=1)

    exact = np.array([[rise(t, speed) for t in (0.5, 1)] for speed in speeds])
    gaps = rms(found["u"] - 300 - exact, -1)
    assert model.result["network"] == "neural-field"
    assert rms(gaps) < 0.02 * rms(exact)
    assert (gaps <= found["u_error"]).all()
    np.testing.assert_allclose(found["peak"] - 300, exact.max(axis=-1), rtol=0.04)


def test_the_laser_example_has_the_temperatures_of_the_moving_spot():
    x, y = np.linspace(0.005, 0.02, 31), np.full(31, 0.0103)
    inputs = {"k": [20], "P": [100], "speed": [0.01]}
    found = kacflow.simulate("laser", inputs, times=[1], at={"x": x, "y": y}, tolerance="3%")
    exact = laser_rise(x, y, 1, 20, 100, 0.01)
    assert rms(found["T"].ravel() - 20 - exact) < 0.005 * rms(exact)


@pytest.mark.slow
def test_the_laser_is_learnt_with_its_peak(tmp_path):
    model, rng = kacflow.train("laser", tmp_path / "run", steps=5000), np.random.default_rng(0)
    inputs = {"k": rng.uniform(15, 30, 6), "P": rng.uniform(50, 150, 6)}
    inputs["speed"] = rng.uniform(0.005, 0.015, 6)
    x, y = rng.random((2, 1500)) * [[0.04], [0.02]]
    found = model.predict(inputs, times=[1.5], at={"x": x, "y": y})
    cases, track = list(zip(*inputs.values(), strict=True)), np.linspace(0.005, 0.035, 1500)
    exact = np.array([laser_rise(x, y, 1.5, *case) for case in cases])
    peaks = [laser_rise(track, 0 * track + 0.01, 1.5, *case).max() for case in cases]
    assert rms(found["T"][:, 0] - 20 - exact) < 0.015 * rms(exact)
    assert (np.abs(found["hottest"][:, 0] - 20 - peaks) <= found["hottest_error"][:, 0]).all()
    np.testing.assert_allclose(found["hottest"][:, 0] - 20, peaks, rtol=0.03)


@pytest.mark.slow
def test_a_puff_is_learnt_on_triangles_in_a_flow_from_a_file(tmp_path):
    """The flow is a rigid rotation, which carries a Gaussian round as it spreads."""
    x, y = (each.ravel() for each in np.meshgrid(*[np.linspace(-1, 1, 5)] * 2))
    np.savetxt(tmp_path / "flow.csv", np.c_[x, y, -y, x], "%g", ",", header="x,y,p,q", comments="")
    flow = {name: {"file": str(tmp_path / "flow.csv"), "variable": name} for name in "pq"}
    problem = walled(
        "u_t + spin*(p*u_x + q*u_y) = 0.002*laplace(u)",
        "u = 0",
        "exp(-((x - radius)^2 + y^2)/(2*0.08^2))",
        {"outline": circle(1)},
        parameters=flow | {"spin": uniform(2, 4), "radius": uniform(0.35, 0.55)},
    )
    model = kacflow.train(problem, tmp_path / "run", steps=6000)
    spin, radius = np.array([[2.2, 3, 3.9], [0.5, 0.37, 0.45]])
    points = np.random.default_rng(0).uniform(-0.7, 0.7, (2000, 2))
    found = model.predict(
        {"spin": spin, "radius": radius}, times=[1], at=dict(zip("xy", points.T, strict=True))
    )
    centres, spread = radius[:, None] * np.c_[np.cos(spin), np.sin(spin)], 0.08**2 + 0.004
    squared = np.sum((points - centres[:, None]) ** 2, axis=-1)
    exact = 0.08**2 / spread * np.exp(-squared / (2 * spread))
    assert model.result["network"] == "neural-field"
    assert found["trusted"].all()
    assert rms(found["u"][:, 0] - exact) < 0.03 * rms(exact)

    def height(spin):
        return model({"spin": spin, "radius": 0.45}, 1.0, at={"x": [-0.44], "y": [0.14]})["u"].sum()

    def exact_height(spin):
        squared = (-0.44 - 0.45 * np.cos(spin)) ** 2 + (0.14 - 0.45 * np.sin(spin)) ** 2
        return 0.08**2 / spread * np.exp(-squared / (2 * spread))

    slope = (exact_height(3.0001) - exact_height(2.9999)) / 2e-4
    assert jax.grad(height)(3.0) == pytest.approx(slope, rel=0.1)
