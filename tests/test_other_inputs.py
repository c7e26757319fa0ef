"""Operators on coefficients, sources and functions of time."""

import jax
import numpy as np
import pytest
from problems import TAU, even, periodic, rms, walled
from scipy.integrate import cumulative_simpson

import kacflow
from kacflow import InputError
from kacflow.api.setup import TrainingSetup
from kacflow.inputs.history import TimeSeries
from kacflow.methods.operators.symmetry import find_symmetries

X = np.linspace(0, 1, 65)


@pytest.mark.slow
def test_a_steady_operator_on_a_conductivity():
    k = {"random": "gaussian", "mean": 1, "std": 0.15, "length": 0.3}
    problem = walled("div(k*grad(u)) = 0", "u = x", parameters={"k": k}, training={"grid": 65})
    model = kacflow.train(problem, steps=400)
    inputs = kacflow.sample(problem, 60)
    resistance = cumulative_simpson(1 / inputs["k"], x=X, initial=0)
    solution = model.predict(inputs)
    gaps = rms(solution["u"] - resistance / resistance[:, -1:], -1)
    assert np.median(gaps) < 1e-3
    assert np.mean(gaps <= solution["u_error"]) > 0.9
    for fallback in (True, False):
        with pytest.raises(InputError, match="negative diffusivity"):
            model.predict({"x": X, "k": 1 - 1.05 * X}, fallback=fallback)


@pytest.fixture(scope="module")
def heated():
    g = {"random": "gaussian", "of": ["t"], "std": 1, "length": 0.2}
    problem = walled(
        "u_t = u_xx + g*sin(pi*x)", {"x_min": "u = 0", "x_max": "u = 0"}, 0, parameters={"g": g}
    )
    return kacflow.train(problem, steps=400)


def test_a_history_gives_duhamels_answer(heated):
    t, rate = np.linspace(0, 1, 41), np.pi**2
    height = (rate * np.sin(5 * t) - 5 * np.cos(5 * t) + 5 * np.exp(-rate * t)) / (rate**2 + 25)
    inputs = {"x": X, "t": t, "g": np.sin(5 * t)}
    exact = np.outer(height[4::4], np.sin(np.pi * X))
    solution = heated.predict(inputs, times=t[4::4])
    solved = kacflow.simulate(heated.problem, inputs, times=t[4::4])
    assert solution["trusted"].all()
    assert rms(solution["u"] - exact) < min(2e-3, rms(solution["u_error"]))
    assert rms(solved["u"] - exact) < min(1e-5, rms(solved["u_error"]))


@pytest.mark.slow
def test_an_answer_never_depends_on_its_future(heated):
    t = heated.coordinates["t"]
    gradient = jax.grad(lambda g: heated({"g": g}, t[20] - 1e-4)["u"].sum())(np.sin(5 * t))
    assert np.all(gradient[21:] == 0)
    assert gradient[18] > 0


def test_a_history_that_ends_too_soon_is_refused(heated):
    with pytest.raises(InputError, match=r"'g' ends at t = 0\.5"):
        heated.predict({"t": X / 2, "g": np.sin(X)}, times=1)


def test_a_history_is_interpolated_to_fourth_order():
    def error(count):
        t, between = np.linspace(0, 1, count + 1), np.linspace(0.2, 1, 1001)
        return rms(TimeSeries(t, np.exp(t)[None]).at(between) - np.exp(between))

    assert np.log2(error(40) / error(80)) == pytest.approx(4, abs=0.1)


def test_a_random_function_can_be_called():
    problem = periodic(
        "u_t = u_xx", "f(sin(pi*x)^2)", parameters={"f": {"random": "sines", "modes": 1}}
    )
    x = even(64)
    start = kacflow.simulate(problem, {"x": x, "f": np.sin(TAU * x)}, times=0)["u"]
    np.testing.assert_allclose(start[0, 0], np.sin(TAU * np.sin(np.pi * x) ** 2), atol=1e-8)


@pytest.mark.parametrize(("source", "count"), [("1", 3), ("1 + x", 1), ("1 + x + 2*y", 0)])
def test_only_true_symmetries_multiply_the_solutions(source, count):
    changes = {
        "equations": f"-div(k*grad(p)) = {source}",
        "parameters.g.length": 0.5,
        "training.steps": 1,
    }
    assert (
        len(find_symmetries(TrainingSetup.of(kacflow.Problem.load("darcy", changes), 0).pilot))
        == count
    )
