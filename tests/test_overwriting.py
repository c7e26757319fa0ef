"""No command, and no `save`, replaces a file that it reads."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from released_runs import RUNS

import kacflow
from kacflow import InputError

TABLE = "x,k\n0,1\n1,2\n"
PROBLEM = """fields = ["u"]
equations = ["u_xx = a*k"]
domain.x = [0, 1]
boundary.rest = "u = 0"
parameters.k = { file = "k.csv" }
parameters.a = { random = "uniform", low = 1, high = 2 }
"""


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def refused(command):
    Path("k.csv").write_text(TABLE)
    Path("p.toml").write_text(PROBLEM)
    Path("in.csv").write_text("a\n1.5\n")

    def check(*words):
        before = contents()
        status, _, message = command(*words)
        assert (status, "is also an input" in message) == (2, True), message
        assert contents() == before

    return check


@pytest.mark.parametrize("output", ["k.csv", "new/../k.csv", "soft.csv", "hard.csv", "here/k.csv"])
def test_a_problems_table_survives_under_any_name(refused, output):
    Path("soft.csv").symlink_to("k.csv")
    Path("here").symlink_to(".")
    os.link("k.csv", "hard.csv")
    refused("simulate", "p.toml", "in.csv", "-o", output)
    refused("sample", "p.toml", "-o", output)


def test_every_other_file_that_is_read_survives(refused):
    shutil.copy("p.toml", "p.csv")
    Path("at.csv").write_text("x\n0.5\n")
    refused("sample", "p.csv", "-o", "p.csv")
    refused("simulate", "p.toml", "in.csv", "-o", "in.csv")
    refused("simulate", "p.toml", "in.csv", "--at", "at.csv", "-o", "at.csv")
    refused("sample", "p.toml", "--set", "training.inputs=in.csv", "-o", "in.csv")
    Path("out-vtk").mkdir()
    piece = shutil.copy("in.csv", "out-vtk/0123abcd-0-0.vtu")
    refused("simulate", "p.toml", piece, "-o", "out.pvd")


def test_a_run_survives_the_commands_that_read_it(refused):
    shutil.copytree(RUNS / "1-solution", "run")
    Path("weights.mlir").symlink_to("run/weights.safetensors")
    refused("predict", "run", "k.csv", "-o", "run/embedded-0.npz")
    refused("export", "run", "-o", "weights.mlir")
    refused("train", "run/problem.toml", "-o", "run", "--overwrite")
    with Path("run/problem.toml").open("a") as file:
        file.write("# My own notes.\n")
    refused("train", "run/problem.toml", "-o", "run", "--resume")


def test_save_knows_what_was_read(refused, monkeypatch, tmp_path):
    shutil.copytree(RUNS / "1-solution", "one")
    np.savez("u.npz", x=np.arange(16) / 16, u=np.zeros(16))
    one, problem = kacflow.load("one"), kacflow.Problem.load("p.toml").with_changes({})
    stream = kacflow.load(RUNS / "1-operator").stream("u.npz", times=1, fallback=False)
    solution = kacflow.simulate(problem, "in.csv")
    results = [
        (kacflow.sample(problem, 1), "k.csv"),
        (solution, "k.csv"),
        (solution, "in.csv"),
        (one.predict("k.csv"), "k.csv"),
        (stream, "u.npz"),
        (stream.summary(), "u.npz"),
    ]
    monkeypatch.chdir("one")
    for result, name in results:
        with pytest.raises(InputError, match="is also an input"):
            result.save(tmp_path / name)
    with pytest.raises(InputError, match="is also an input"):
        one.save(tmp_path / "one", overwrite=True)
