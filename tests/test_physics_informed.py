"""The physics-informed DeepONet, against closed forms. It never sees a solution."""

import numpy as np
import pytest
from problems import RING, SQUARE, TAU, decaying_sines, even, periodic, rms, walled

import kacflow
from kacflow import Problem
from kacflow.data.pilot import Deadlines, run_pilot_study
from kacflow.methods.literature.residual_points import residual_groups
from kacflow.methods.operators.method import OperatorTask
from kacflow.methods.operators.training_set import InputPool

LOAD = {"a": {"random": "uniform", "low": 1, "high": 2}}


def train(problem, steps):
    return kacflow.train(problem, steps=steps, method="physics-informed")


def test_residuals_are_taken_between_the_nodes_with_the_inputs_interpolated_there():
    problem = periodic(
        "u_t = 0.01*u_xx + c + c_x",
        {"random": "sines", "modes": 1},
        parameters={"c": {"random": "sines", "modes": 1, "of": ["x"]}},
        training={"grid": 8},
    )
    rng = np.random.default_rng(0)
    task = OperatorTask(run_pilot_study(problem, 10, None, rng, Deadlines()), None, rng)
    pool = InputPool.sample(task)
    interior, start = residual_groups(task, pool)
    x = interior.coordinates["x"]
    assert np.diff(np.sort(x.ravel())).max() < 1e-3
    # Each input is a multiple of sin(2πx), whose height is its value at x = 1/4.
    heights = pool.channels[:, :, 2] * task.scales.magnitudes + task.scales.shifts
    u, c = heights.T.reshape(2, len(x), -1, 1)
    slopes = interior.values[list(map(str, interior.quantities)).index("Derivative(c(x), x)")]
    np.testing.assert_allclose(slopes, c * TAU * np.cos(TAU * x[:, None]), atol=1e-4)
    waves = np.sin(TAU * start.coordinates["x"][:, None])
    np.testing.assert_allclose(start.values[0], u * waves, atol=1e-4)


@pytest.mark.slow
def test_twelve_decaying_modes_are_learnt_far_better_than_published():
    heights, times = np.random.default_rng(0).random((100, 12)), np.linspace(0, 5, 11)
    exact = decaying_sines(heights, even(64), times)
    model = train(Problem.load("diffusion"), 1500)
    answer = model.predict({"x": even(64), "u": exact[:, 0]}, times=times[1:], fallback=False)
    assert np.mean(rms(answer["u"] - exact[:, 1:], -1) / rms(exact[:, 1:], -1)) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "at", "exact"),
    [
        (
            lambda: walled(
                "u_t = 0.1*u_xx",
                {"x_min": "u = 0", "x_max": "dn(u) = 0"},
                "a*sin(1.5*pi*x)",
                parameters=LOAD,
            ),
            {"x": np.linspace(0.05, 1, 20)},
            lambda x: np.exp(-0.225 * np.pi**2) * np.sin(1.5 * np.pi * x),
        ),
        (
            lambda: walled(
                "-laplace(u) = 2*pi^2*a*sin(pi*x)*sin(pi*y)", "u = 0", None, SQUARE, parameters=LOAD
            ),
            {"x": np.linspace(0.1, 0.9, 20), "y": np.linspace(0.3, 0.8, 20)},
            lambda x, y: np.sin(np.pi * x) * np.sin(np.pi * y),
        ),
        (
            lambda: walled(
                "laplace(u) = 0",
                {"outline": "u = 0", "bore": "dn(u) = a"},
                None,
                RING,
                parameters=LOAD,
            ),
            {"x": np.linspace(0.8, 1.3, 20), "y": np.linspace(0.7, 1.3, 20)},
            lambda x, y: np.log(2 / np.hypot(x, y)),
        ),
    ],
    ids=["walls", "steady", "shape"],
)
def test_walls_shapes_and_steady_problems_are_learnt(problem, at, exact):
    model = train(problem(), 1500)
    answer = model({"a": 1.5}, None if model.problem.domain.steady else 1.0, at=at)["u"]
    assert rms(answer - 1.5 * exact(**at)) < 0.02 * rms(1.5 * exact(**at))
