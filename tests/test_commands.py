import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import typer
from problems import TAU, rms, walled

import kacflow
from kacflow.api.check import solver_rejections
from kacflow.cli import demo, progress
from kacflow.cli.main import app
from kacflow.cli.options import read_hints

RUNS = Path(__file__).parent / "runs"


def test_help_imports_no_numerical_library():
    code = "import sys, kacflow.cli.main; print({'jax', 'numpy', 'sympy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_command_argument_and_option_has_a_sentence_of_help():
    for name, command in typer.main.get_command(app).commands.items():
        assert command.get_short_help_str(limit=70).endswith("."), name
        assert not command.get_short_help_str(limit=70).endswith("..."), name
        for parameter in command.params:
            assert (parameter.help or "").endswith("."), (name, parameter.name)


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
        ("train diffusion -o run --processes 2", 2, "need a --coordinator"),
        ("examples burger", 2, "Did you mean 'burgers'"),
        ("simulate diffusion -o out.npz --times 1;2", 2, "numbers with commas between"),
        ("simulate diffusion -o out.npz --name u", 2, "must read OURS=THEIRS"),
        ("simulate diffusion -o out.npz --scale t=1/0", 2, "must read NAME=FACTOR"),
        ("predict nowhere in.npz -o out.npz", 2, "no run folder"),
        ("sample diffusion -o out.txt", 2, "*.npz"),
        ("simulate diffusion -o out.npz", 2, "needs an input"),
        ("train diffusion -o run --set equations=u_t=kappa*u_xx+u^2", 3, "blows up at about t ="),
    ],
)
@pytest.mark.slow
def test_a_failure_leaves_one_message_and_no_file(command, tmp_path, words, status, message):
    code, output, messages = command(*words.split())
    assert (code, output) == (status, "")
    assert message in messages
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_missed_tolerance_exits_3_and_keeps_the_run(command):
    assert command("train", "diffusion", "-o", "run", "--steps", 20, "--tolerance", "1e-6")[0] == 3
    assert kacflow.load("run").result["tolerance_met"] is False


def test_an_unforeseen_fault_is_one_line(command, monkeypatch):
    monkeypatch.setattr("kacflow.api.sample.default_points", lambda problem: 1 / 0)
    status, _, messages = command("sample", "diffusion", "-o", "in.npz")
    assert (status, messages.count("Traceback")) == (1, 0)
    assert "a fault in kacflow: ZeroDivisionError" in messages


def test_a_traceback_is_shown_on_request(command, monkeypatch):
    monkeypatch.setattr(kacflow, "compare", lambda run: 1 / 0)
    monkeypatch.setenv("KACFLOW_TRACEBACK", "1")
    assert "Traceback (most recent call last)" in command("compare", "run")[2]


@pytest.mark.parametrize("fault", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: 9 GB")])
def test_running_out_of_memory_is_a_failure_with_advice(command, monkeypatch, fault):
    def compare(run):
        raise fault

    monkeypatch.setattr(kacflow, "compare", compare)
    status, _, messages = command("compare", "run")
    assert status == 3
    assert "There is not enough memory. Ask for fewer" in messages


def test_the_options_for_files_become_hints():
    origin = "2024-03-01T12:00"
    hints = read_hints(["u=a"], "N,x", "cells", "cp1252", "S", origin, ["x=2, t=1/4"], ["x=3"])
    assert hints == kacflow.Hints(
        names={"u": "a"},
        axes="N,x",
        centring="cells",
        encoding="cp1252",
        sheet="S",
        time_origin=origin,
        scale={"x": 2, "t": 0.25},
        at_scale={"x": 3},
    )


def test_a_warning_about_a_file_is_printed_once_and_others_pass_through(capsys):
    with pytest.warns(UserWarning, match="something else"), progress.print_input_warnings():
        for _ in range(2):
            warnings.warn("x was taken for nodes.", kacflow.InputWarning, stacklevel=1)
        warnings.warn("something else", stacklevel=1)
    assert capsys.readouterr().err == "kacflow: x was taken for nodes.\n"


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


def assert_demo_is_complete(output):
    assert Path("demo/run/picture.png").read_bytes().startswith(b"\x89PNG")
    assert "<h1>A surrogate for u</h1>" in Path("demo/run/report.html").read_text("utf-8")
    for words in ("demo/run/picture.png", "Wrote demo/inputs.npz", "Wrote demo/solutions.npz"):
        assert words in output
    with np.load("demo/inputs.npz") as inputs, np.load("demo/solutions.npz") as solutions:
        assert solutions["u"].shape == (1000, 11, len(inputs["x"]))
        assert rms(solutions["u"][:, 0] - inputs["u"]) < 0.05 * rms(inputs["u"])
        assert solutions["trusted"].mean() > 0.95


def test_the_demo_trains_samples_and_predicts(command, monkeypatch):
    budgets, train = [], kacflow.train

    def train_briefly(problem, run, *, seconds, steps, **options):
        budgets.append(seconds)
        return train(problem, run, steps=100, **options)

    monkeypatch.setattr(demo, "_PROBLEM", str(RUNS / "1-operator/problem.toml"))
    monkeypatch.setattr(kacflow, "train", train_briefly)
    status, output, messages = command("demo")
    assert (status, budgets) == (0, [40]), messages
    assert_demo_is_complete(output)
    status, _, messages = command("demo")
    assert status == 2
    assert "--overwrite" in messages


@pytest.mark.slow
def test_the_demo_runs_as_shipped(command):
    status, output, messages = command("demo")
    assert status == 0, messages
    assert_demo_is_complete(output)
    assert kacflow.load("demo/run").result["error_share"]["u"] < 0.1
