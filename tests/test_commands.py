import json
import subprocess
import sys
import time

import numpy as np
import pytest
from problems import TAU, walled

import kacflow
from kacflow.api.check import solver_rejections
from kacflow.cli import progress


def test_help_imports_no_numerical_library():
    code = "import sys, kacflow.cli.main; print({'jax', 'numpy', 'sympy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_examples_are_listed_and_printed(command):
    assert "gray-scott" in command("examples")[1]
    assert command("examples", "burgers")[1] == kacflow.examples()["burgers"]


def test_check_says_which_network_and_why(command):
    status, output, _ = command("check", "diffusion", "--json", "--set", "initial.u.modes=5")
    training = json.loads(output)["training"]
    assert (status, training["network"]) == (0, "reduced")
    assert training["reason"].startswith("5 modes hold the inputs")


def test_simulate_takes_changes_and_needs_no_input_where_nothing_is_random(command):
    changes = ["--set", "initial.u=cos(2*pi*x)", "--set", "parameters.kappa=0.02"]
    assert command("simulate", "diffusion", "-o", "out.npz", "--times", "2", *changes)[0] == 0
    with np.load("out.npz") as out:
        expected = np.exp(-0.04 * TAU**2) * np.cos(TAU * out["x"])
        np.testing.assert_allclose(out["u"][0, 0], expected, atol=1e-10)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("train difusion -o run", 2, "Did you mean 'diffusion'"),
        ("train diffusion -o run --network fnoo", 2, "Did you mean 'fno'"),
        ("train diffusion -o run --seconds 5 --steps 5", 2, "not both"),
        ("train diffusion -o run --tolerance v=1", 2, "not a field"),
        ("train diffusion -o run --set [bold]=1", 2, "[bold] is not a known key"),
        ("predict nowhere in.npz -o out.npz", 2, "no run folder"),
        ("sample diffusion -o out.txt", 2, "*.npz"),
        ("simulate diffusion -o out.npz", 2, "needs an input"),
        ("train diffusion -o run --set equations=u_t=kappa*u_xx+u^2", 3, "blows up at about t ="),
    ],
)
def test_a_failure_leaves_one_message_and_no_file(command, tmp_path, words, status, message):
    code, output, messages = command(*words.split())
    assert (code, output) == (status, "")
    assert message in messages
    assert not list(tmp_path.iterdir())


def test_a_missed_tolerance_exits_3_and_keeps_the_run(command):
    assert command("train", "diffusion", "-o", "run", "--steps", 20, "--tolerance", "1e-6")[0] == 3
    assert kacflow.load("run").result["tolerance_met"] is False


def test_an_unforeseen_fault_is_one_line(command, monkeypatch):
    monkeypatch.setattr("kacflow.api.sample.default_points", lambda problem: 1 / 0)
    status, _, messages = command("sample", "diffusion", "-o", "in.npz")
    assert (status, messages.count("Traceback")) == (1, 0)
    assert "a fault in kacflow: ZeroDivisionError" in messages


def test_a_log_is_told_what_a_slow_command_is_doing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_FIRST_LOG_SECONDS", 0.01)
    messages = ""
    with progress.show_status("simulating"):
        while "simulating" not in messages:
            messages += capsys.readouterr().err
    assert " s: simulating" in messages


def test_check_stops_solving_when_its_time_is_up():
    summary = kacflow.check("burgers", started=time.monotonic() - 60)
    assert summary["methods"]["feynman-kac"] is summary["training"]["network"] is None


def test_training_stops_solving_when_its_time_is_up():
    with pytest.raises(kacflow.InputError, match="40 seconds are too few"):
        kacflow.train("burgers", seconds=40, started=time.monotonic() - 40)


@pytest.mark.parametrize("equation", ["u_xx + pi^2*u = 1", "(x - 0.5)*u_xx = 1"])
def test_check_says_of_no_solver_that_it_applies_where_it_would_fail(equation):
    assert all(solver_rejections(walled(equation, "u = 0")).values())


def test_a_pickle_in_an_input_is_refused(command):
    np.savez("in.npz", x=np.zeros(4), u=np.array([print], dtype=object))
    status, _, messages = command("simulate", "diffusion", "in.npz", "-o", "out.npz")
    assert status == 2
    assert "not a readable .npz" in messages
