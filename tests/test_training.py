"""Both networks on problems of each kind, and the ways that training stops."""

import signal

import numpy as np
import pytest
from problems import TAU, even, periodic, rms, viscous_wave

import kacflow
from kacflow import Problem


@pytest.mark.parametrize("network", [pytest.param("reduced", marks=pytest.mark.slow), "fno"])
def test_burgers_with_its_viscosity_as_an_input(network):
    problem = periodic(
        "u_t + u*u_x = nu*u_xx",
        "4*pi*nu*sin(2*pi*x)/(2 + cos(2*pi*x))",
        parameters={"nu": {"random": "log_uniform", "low": 0.02, "high": 0.05}},
    )
    model = kacflow.train(problem, steps=800, network=network)
    nu = np.linspace(0.02, 0.05, 40)
    solution = model.predict({"x": even(50), "nu": nu}, times=[0.2, 0.55, 1])
    truth = viscous_wave(even(50), solution["t"][:, None], nu[:, None, None])
    gaps = rms(solution["u"] - truth, axis=2)
    assert solution["trusted"].all()
    assert np.mean(gaps / rms(truth, axis=2)) < 1e-2
    assert np.mean(gaps <= solution["u_error"]) >= 0.9
    assert not model.predict({"nu": 0.06}, fallback=False)["trusted"].any()


@pytest.mark.slow
def test_a_sheared_rough_field_takes_the_fno_and_answers_on_an_oblong_grid(tmp_path):
    rough = {"random": "gaussian", "mean": 300, "std": 1, "length": 0.06}
    problem = periodic("u_t + 0.1*sin(2*pi*y)*u_x = 0", rough, "xy", training={"grid": 32})
    assert kacflow.train(problem, tmp_path / "run", steps=300).result["network"] == "fno"
    inputs = kacflow.sample(problem.with_changes({"training.grid": [48, 81]}), 20, seed=3)
    solution = kacflow.load(tmp_path / "run").predict(inputs, times=1)
    shifts = np.exp(-1j * TAU * np.outer(np.arange(25), 0.1 * np.sin(TAU * inputs["y"])))
    truth = np.fft.irfft(np.fft.rfft(inputs["u"], axis=1) * shifts, axis=1)
    gaps = rms(solution["u"][:, 0] - truth, axis=(1, 2))
    assert solution["trusted"].all()
    assert gaps.mean() < 0.05
    assert np.mean(gaps <= solution["u_error"][:, 0]) >= 0.9


@pytest.mark.slow
def test_a_tolerance_stops_training_early():
    result = kacflow.train("diffusion", steps=3000, tolerance="2%").result
    assert (result["status"], result["tolerance_met"]) == ("tolerance", True)
    assert result["error_share"]["u"] < 0.02
    assert result["steps"] < 3000


def test_ctrl_c_keeps_a_calibrated_model(tmp_path):
    def interrupt(progress):
        if progress.activity == "training" and progress.steps > 100:
            signal.raise_signal(signal.SIGINT)

    kacflow.train("diffusion", tmp_path / "run", steps=3000, progress=interrupt)
    model = kacflow.load(tmp_path / "run")
    inputs = kacflow.sample("diffusion", 100, seed=5)
    assert model.result["status"] == "interrupted"
    solution = model.predict(inputs)
    truth = kacflow.simulate("diffusion", inputs)
    assert np.mean(rms(solution["u"] - truth["u"], axis=2) <= solution["u_error"]) >= 0.95


@pytest.mark.slow
def test_a_run_carries_the_samples_that_its_problem_names(tmp_path):
    np.savez(tmp_path / "mine.npz", **kacflow.sample("diffusion", 40))
    family = {"random": "samples", "file": str(tmp_path / "mine.npz")}
    kacflow.train(Problem.load("diffusion", {"initial.u": family}), tmp_path / "run", steps=50)
    (tmp_path / "mine.npz").unlink()
    solution = kacflow.load(tmp_path / "run").predict(kacflow.sample("diffusion", 50, seed=1))
    assert solution["trusted"].mean() >= 0.98
