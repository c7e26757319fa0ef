"""Runs of each released format version keep opening, and keep their answers."""

import shutil
from pathlib import Path

import numpy as np
from problems import decaying_sines, even, rms

import kacflow

RUNS = Path(__file__).parent / "runs"


def test_an_operator_of_version_1(tmp_path):
    run = shutil.copytree(RUNS / "1-operator", tmp_path / "run")
    exact = decaying_sines(np.array([[0.3, 0.6]]), even(16), np.array([0, 1]))
    solution = kacflow.load(run).predict({"x": even(16), "u": exact[:, 0]}, times=1)
    assert solution["trusted"].all()
    assert rms(solution["u"][:, 0] - exact[:, 1]) <= solution["u_error"] < 0.01
    assert (
        kacflow.train(run / "problem.toml", run, steps=301, resume=True).result["resumed_from_step"]
        == 300
    )


def test_one_solution_of_version_1():
    model = kacflow.load(RUNS / "1-solution")
    np.testing.assert_allclose(
        model.predict({"x": even(9)})["u"], even(9) + np.sin(3 * np.pi * even(9)), atol=1e-2
    )
