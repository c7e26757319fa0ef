"""The table of `predict` and `simulate`, with a row for each case."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kacflow

PROBLEM = """
fields = ["u"]
equations = ["u_t = u_xx - u + 2*q"]
domain = { x = [0, 1], t = [0, 1] }
parameters.q = { random = "uniform", low = 1, high = 2 }
boundary.rest = "dn(u) = 0"
initial.u = "cos(pi*x)"
outputs.level = "mean(u)"
"""
CASES = 'input,q\n=first,1.25\n"a, b",1.5\nfar,7\n'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (path := tmp_path_factory.mktemp("cases") / "problem.toml").write_text(PROBLEM)
    return kacflow.train(path, steps=30)


def check(table):
    level = 2 * table.q * (1 - np.exp(-table.t))
    ripple = np.exp(-(1 + np.pi**2) * table.t)
    assert list(table) == [
        *("input", "q", "t", "level", "level_error", "min(u)", "max(u)", "u_error", "trusted")
    ]
    assert table.q.tolist() == [1.25, 1.25, 1.5, 1.5, 7, 7]
    expected = np.c_[level, level - ripple, level + ripple]
    np.testing.assert_allclose(table[["level", "min(u)", "max(u)"]], expected, atol=2e-3)


def test_predict_writes_the_table_beside_its_fields(model, command):
    model.save("run")
    Path("cases.csv").write_text(CASES)
    words = "predict", "run", "cases.csv", "--times", "0.1,1"
    assert command(*words, "--table", "table.csv", "-o", "fields.npz")[0] == 0
    check(table := pd.read_csv("table.csv"))
    assert table.input[::2].tolist() == ["'=first", "a, b", "far"]
    assert table.trusted[::2].tolist() == [1, 1, 0]
    np.testing.assert_allclose(np.load("fields.npz")["level"].ravel(), table.level)
    check(model.predict("cases.csv", times=[0.1, 1]).table)
    for options, message in [
        ((), "Say what to write"),
        (("--table", "cases.csv"), "also an input"),
        (("--table", "table.npz"), "*.csv"),
        (("--table", "new.csv", "-o", "new.csv"), "two names"),
        (("--table", "new.csv", "-o", "new.nc", "--summary"), "--summary"),
    ]:
        status, _, messages = command(*words, *options)
        assert (status, message in messages) == (2, True)
    assert Path("cases.csv").read_text() == CASES


def test_simulate_writes_the_same_table(command):
    Path("problem.toml").write_text(PROBLEM)
    Path("cases.csv").write_text(CASES)
    words = "simulate", "problem.toml", "cases.csv", "--times", "0.1,1", "--table", "table.csv"
    assert command(*words)[0] == 0
    check(pd.read_csv("table.csv"))


def test_sampled_numbers_take_one_row_each(command):
    Path("problem.toml").write_text(PROBLEM)
    assert command("sample", "problem.toml", "-n", 5, "-o", "cases.csv")[0] == 0
    table = pd.read_csv("cases.csv")
    assert list(table) == ["input", "q"]
    np.testing.assert_allclose(table.q, kacflow.sample("problem.toml", 5)["q"])


def test_rows_keep_their_inputs_across_batches(model, tmp_path, monkeypatch):
    monkeypatch.setattr("kacflow.inputs.reader._MAX_NUMBER_ROWS", 16)
    q = np.linspace(1, 2, 40)
    model.stream({"q": q}, times=1).save(table=tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    assert table.input.tolist() == list(range(40))
    np.testing.assert_allclose(np.c_[table.q, table.level], q[:, None] * [1, 2 - 2 / np.e], 1e-3)
