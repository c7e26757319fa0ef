"""Polynomial chaos: the regression on its own, and the method against closed forms."""

from itertools import product

import numpy as np
import pytest
from problems import uniform, walled

import kacflow
from kacflow import InputError
from kacflow.methods.operators.chaos.regression import Posterior, Prior
from kacflow.numerics.legendre import products, products_and_slopes


def test_the_products_are_orthonormal_and_their_slopes_are_numpys():
    points, weights = np.polynomial.legendre.leggauss(8)
    degrees = np.arange(7)[:, None]
    values = products(degrees, points[:, None], 6)
    np.testing.assert_allclose(values * weights / 2 @ values.T, np.eye(7), atol=1e-12)
    slopes = products_and_slopes(np.array([[5, 0]]), np.c_[points, points])[:, 1, 0]
    np.testing.assert_allclose(slopes, 11**0.5 * np.polynomial.Legendre.basis(5).deriv()(points))


def labelled(points):
    """A function that ignores its last input, with its derivatives."""
    x, y, _ = points.T
    value = np.exp(x) / (3 + y)
    return np.stack([value, value, -value / (3 + y), 0 * x], axis=1).reshape(-1, 1)


def test_the_error_falls_faster_than_any_power_of_the_solves():
    candidates, tested = np.random.default_rng(0).uniform(-1, 1, (2, 200, 3))
    prior, points, errors = Prior.initial(3), np.zeros((1, 3)), []
    for count in (3, 4, 8):
        chosen = Posterior(prior, points).least_certain(candidates, count)
        points = np.vstack([points, candidates[chosen]])
        prior = prior.fitted(points, labelled(points))
        fitted = Posterior(prior, points).weights_at(tested) @ labelled(points)
        errors.append(np.abs(fitted - labelled(tested)[::4]).mean())
    assert errors[2] < 1e-4 and errors[2] < errors[1] / 16 < errors[0] / 64
    assert prior.logs[2] < prior.logs[0] - 8


def rod(**training):
    """(1 + b·u)·u_x is constant, so u + b·u²/2 is linear in x."""
    return walled(
        "div((1 + b*u)*grad(u)) = 0",
        {"x_min": "u = 0", "x_max": "u = top"},
        parameters={"b": uniform(0.1, 1), "top": {"random": "normal", "mean": 1, "std": 0.1}},
        training={"method": "polynomial-chaos", "steps": 300} | training,
    )


def test_it_answers_a_nonlinear_problem_from_few_solves_and_resumes_with_none(
    tmp_path, monkeypatch
):
    model = kacflow.train(rod(), tmp_path / "run")
    b, top, x = np.array([[0.15], [0.9]]), np.array([[1.2], [0.85]]), np.linspace(0, 1, 9)
    answer = model.predict({"b": b[:, 0], "top": top[:, 0]}, at={"x": x}, fallback=False)
    expected = (np.sqrt(1 + 2 * b * x * (top + b * top**2 / 2)) - 1) / b
    errors = np.sqrt(np.mean((answer["u"] - expected) ** 2, axis=1))
    assert (errors < 2e-5).all() and (errors < 2 * answer["u_error"]).all()
    assert model.result["basis"]["solves"] < 50
    # Another machine may choose other inputs, and must keep to those that were solved.
    monkeypatch.setattr(Posterior, "least_certain", lambda self, pool, count: np.arange(count))
    again = kacflow.train(rod(), tmp_path / "run", resume=True)
    answer = again.predict({"b": b[:, 0], "top": top[:, 0]}, at={"x": x}, fallback=False)
    np.testing.assert_allclose(answer["u"], expected, atol=1e-4)
    assert again.result["basis"] == model.result["basis"]
    assert again.result["classical_solves"] == model.result["classical_solves"]


def test_the_stated_error_holds_at_the_corners_of_the_ranges():
    names = ("b", "c", "top", "end")
    problem = walled(
        "div((1 + b*c*u)*grad(u)) = 0",
        {"x_min": "u = end", "x_max": "u = 2*top"},
        parameters=dict.fromkeys(names, uniform(0.1, 2)),
        training={"method": "polynomial-chaos", "steps": 300, "tolerance": "3%"},
    )
    corners, x = np.array([*product([0.1, 2], repeat=4)]).T, np.linspace(0, 1, 41)
    answer = kacflow.train(problem).predict(dict(zip(names, corners, strict=True)), at={"x": x})
    b, c, top, end = corners[..., None]
    low, high = (u + b * c * u**2 / 2 for u in (end, 2 * top))
    expected = (np.sqrt(1 + 2 * b * c * (low + (high - low) * x)) - 1) / (b * c)
    errors = np.sqrt(np.mean((answer["u"] - expected) ** 2, axis=1))
    assert answer["trusted"].all()
    assert (errors < answer["u_error"]).all(), errors / answer["u_error"]


@pytest.mark.slow
def test_the_stated_error_holds_in_the_far_tails_of_normal_numbers():
    problem = kacflow.Problem(
        fields=["u"],
        equations=["k*u_xx = g*(u - 20)"],
        domain={"x": [0, "L"]},
        boundary={"x_min": "u = base", "x_max": "dn(u) = 0"},
        parameters={
            "L": uniform(0.02, 0.1),
            "k": {"random": "normal", "mean": 200, "std": 15},
            "g": {"random": "log_normal", "median": 1e5, "sigma": 0.3},
            "base": uniform(60, 100),
        },
        outputs={"flow": "integral(k*dn(u), x_min)"},
    )
    first, second = np.array([*product([-4.4, 0, 4.4], repeat=2)]).T
    k, g = 200 + 15 * first, 1e5 * np.exp(0.3 * second)
    answer = kacflow.train(problem, steps=300).predict({"L": 0.074, "k": k, "g": g, "base": 100})
    errors = np.abs(answer["flow"] - 80 * np.sqrt(k * g) * np.tanh(0.074 * np.sqrt(g / k)))
    assert answer["trusted"].all()
    assert (errors < answer["flow_error"]).all(), errors / answer["flow_error"]


def test_it_refuses_a_random_function():
    problem = rod().with_changes({"parameters.b": {"random": "gaussian", "std": 0.1, "length": 1}})
    with pytest.raises(InputError, match="takes only numbers, and 'b' is a random function"):
        kacflow.train(problem)
