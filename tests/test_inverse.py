import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import rms, walled

import kacflow
from kacflow import InputError
from kacflow.networks.coefficient import CoefficientNetwork

X = np.linspace(0.05, 0.95, 60)
NOISE = 0.01 * np.random.default_rng(1).standard_normal(60)
READINGS = {"values": {"x": X, "u": np.sin(np.pi * X) + NOISE}}


def rod(equation="k*u_xx = -7.8e8*pi^2*sin(pi*x)", observations=READINGS, **parameters):
    return walled(equation, "u = 0", parameters=parameters, observations=observations)


def test_an_interval_is_that_of_least_squares_on_the_closed_form():
    problem = rod(k={"unknown": 1e7, "low": 1}).with_changes({"outputs.load": "k*at(u, x=0.5)"})
    result = kacflow.train(problem, steps=50).result
    assert result["outputs"]["load"] == pytest.approx(7.8e8, rel=1e-3)
    shape, readings = np.sin(np.pi * X), READINGS["values"]["u"]
    height = readings @ shape / (shape @ shape)
    deviation = np.sqrt(np.sum((readings - height * shape) ** 2) / 59 / (shape @ shape))
    fit = result["unknowns"]["k"]
    assert fit["value"] == pytest.approx(7.8e8 / height, rel=1e-4)
    assert (fit["high"] - fit["low"]) / fit["value"] == pytest.approx(4 * deviation, rel=0.05)
    assert result["error"]["u"] == pytest.approx(deviation / np.sqrt(2), rel=0.1)


def test_unknowns_that_only_appear_together_are_named():
    unknown = {"unknown": 1, "low": 1e-3}
    problem = rod("k*u_xx = -q*sin(pi*x)", k=unknown, q=unknown)
    result = kacflow.train(problem, steps=40).result
    assert result["inseparable"] == [["k", "q"]]
    assert result["unknowns"]["q"]["value"] / result["unknowns"]["k"]["value"] == pytest.approx(
        np.pi**2, rel=0.01
    )


@pytest.mark.slow
def test_a_fit_that_ends_on_a_bound_says_so(command):
    changes = [
        "--set",
        "parameters.a={unknown=1,high=5}",
        "--set",
        "equations=-u_xx=a*pi^2*sin(3*pi*x)",
    ]
    status, output, _ = command("train", "observed", "-o", "run", "--steps", 30, *changes)
    assert status == 0
    assert "ended on its high bound" in output


@pytest.mark.parametrize("kind", ["spline", pytest.param("network", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_wave_speed_is_recovered_within_its_band(kind):
    problem = kacflow.Problem.load("wave-speed", {"parameters.p.representation": kind})
    fit = kacflow.train(problem, steps=90).result["unknowns"]["p"]
    truth = (1 + np.array(fit["at"]["x"])) ** 2
    assert rms(fit["value"] / truth - 1) < 0.02
    assert np.mean((fit["low"] <= truth) & (truth <= fit["high"])) > 0.85
    assert np.median(np.subtract(fit["high"], fit["low"]) / truth) < 0.1


@pytest.mark.parametrize("orders", [(0, 0), (2, 1)])
def test_a_coefficient_networks_derivatives_are_those_of_its_formula(orders):
    network = CoefficientNetwork.create(np.array([[0, 1], [-1, 3]]), np.array([-0.1, np.inf]))
    rng = np.random.default_rng(0)
    weights, (x, y) = 0.5 * rng.standard_normal(network.num_weights), rng.random((2, 30))
    weights[-1] -= np.median(
        network(weights + np.eye(len(weights))[-1] * 99, [x, y], (0, 0)) / network.gain - 99
    )

    def formula(weights, x, y):
        w, v, b, a = weights[:-1].reshape(4, -1) + np.pad(network.start, [(0, 1), (0, 0)])
        z = a @ jnp.tanh(w * (2 * x - 1) + v * (y - 1) / 2 + b) + weights[-1]
        return jnp.maximum(network.gain * z, -0.1)

    for axis in np.repeat([1, 2], orders):
        formula = jax.grad(formula, int(axis))
    with jax.enable_x64(True):
        expected = jax.jit(jax.vmap(jax.value_and_grad(formula), (None, 0, 0)))(weights, x, y)
    values, jacobian = network.linearise(weights, [x, y], orders)
    assert 0 < jacobian.any(axis=1).sum() < len(x)  # some points are clipped
    np.testing.assert_allclose(values, expected[0], atol=1e-10)
    np.testing.assert_allclose(jacobian, expected[1], atol=1e-10)


@pytest.mark.slow
def test_a_source_is_found_as_a_network_and_saved(tmp_path):
    source = {"unknown": 1, "of": ["x"], "representation": "network", "high": 9}
    problem = rod("-u_xx = f", f=source).with_changes({"outputs.source": "f"})
    kacflow.train(problem, tmp_path, steps=150)
    model = kacflow.load(tmp_path)
    fit = model.result["unknowns"]["f"]
    x = np.array(fit["at"]["x"])
    assert (max(fit["value"]), fit["on_bound"]) == (9, "high")
    assert rms(fit["value"] - np.pi**2 * np.sin(np.pi * x)) < 1
    with jax.enable_x64(True):
        for found in (jax.jit(model)({"x": x}), model.predict({"x": x})):
            np.testing.assert_allclose(found["source"], fit["value"], rtol=1e-9)


@pytest.mark.slow
def test_a_solution_is_continued_from_the_middle():
    model = kacflow.train("continuation", steps=120)
    x, y = np.random.default_rng(0).random((2, 2000))
    error = rms(model.predict({"x": x, "y": y})["u"] - np.sin(2 * x) * np.exp(y))
    assert error / 3 <= model.result["error"]["u"] <= 10 * error < 0.1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: walled("k*u_xx = 1", "u = 0", parameters={"k": {"unknown": 1}}),
            "no .observations",
        ),
        (lambda: rod("u_xx = 1", k={"unknown": 1}), "parameters.k is unknown, but appears in no"),
        (lambda: rod(k={"unknown": 1, "representation": "network"}), "is for a function"),
        (lambda: rod(k={"unknown": 1, "low": 2}), "outside its bounds"),
        (lambda: rod(observations={"values": {"x": [1.5], "u": [0]}}, k=1), "x = 1.5.*outside"),
        (
            lambda: rod(observations={"values": {"x": [0.5], "uu": [0]}}, k=1),
            "'uu'.*matches nothing",
        ),
        (lambda: rod(observations=READINGS | {"columns": {"TC": "u"}}, k=1), "has no 'TC'"),
        (lambda: rod(observations={"values": {"u": [0]}}, k=1), "has no x"),
    ],
)
def test_a_bad_inverse_problem_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        kacflow.train(make(), steps=1)
