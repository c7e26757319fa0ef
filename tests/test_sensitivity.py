"""Sobol indices, against closed forms."""

import html
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kacflow
from kacflow.studies.sensitivity.control import Control
from kacflow.studies.sensitivity.estimator import SobolSums, indices_from

RUNS = Path(__file__).parent / "runs"
ANGLE = {"random": "uniform", "low": -math.pi, "high": math.pi}
# The solution is a + (b - a)x + c·x(1 - x), and the first output is Ishigami's function of a, b, c.
ISHIGAMI = {
    "fields": ["u"],
    "equations": ["u_xx + 2*c = 0"],
    "domain": {"x": [0, 1]},
    "parameters": {"a": ANGLE, "b": ANGLE, "c": ANGLE, "k": 2},
    "boundary": {"x_min": "u = a", "x_max": "u = b"},
    "outputs": {
        "f": "sin(at(u, x=0))*(1 + 0.1*c^4) + 7*sin(at(u, x=1))^2",
        "step": "where(at(u, x=0) > 1, 1, 0) + b/4",
        "left": "at(u, x=0)",
    },
}


@pytest.fixture(scope="module")
def model():
    return kacflow.train(kacflow.Problem(**ISHIGAMI), steps=30)


def closed_forms():
    """Return each result's first-order and total partial variances, by a, b and c."""
    a, b, ac = (1 + 0.1 * math.pi**4 / 5) ** 2 / 2, 49 / 8, 0.08 * math.pi**8 / 225
    above = (math.pi - 1) / (2 * math.pi)
    step, field = [above * (1 - above), math.pi**2 / 48, 0], [1 / 3, 1 / 3, 1 / 30]
    variances = {
        "f": (a + b + ac, [a, b, 0], [a + ac, b, ac]),
        "step": (sum(step), step, step),
        "u": (sum(field), field, field),
    }
    return {name: np.array(parts) / whole for name, (whole, *parts) in variances.items()}


def test_indices_are_those_of_closed_forms(model):
    study = kacflow.sensitivity(model, draws=4096)
    for name, exact in closed_forms().items():
        found = [list(study[key][name].values()) for key in ("first", "total")]
        np.testing.assert_allclose(found, exact, atol=0.003 if name == "f" else 0.01)
    assert study["mean"]["f"] == pytest.approx(3.5, abs=0.005)
    assert "Interactions between inputs cause 24% of its variance" in str(study)
    table = study.table
    exact = np.sin(table.a) * (1 + 0.1 * table.c**4) + 7 * np.sin(table.b) ** 2
    np.testing.assert_allclose(table.f, exact, atol=1e-3)


@pytest.mark.slow
def test_intervals_cover_the_closed_forms(model):
    held = []
    for seed in range(40):
        study = kacflow.sensitivity(model, draws=256, seed=seed)
        for name, exact in closed_forms().items():
            ends = np.array([[*study[f"{k}_interval"][name].values()] for k in ("first", "total")])
            held += [*((ends[..., 0] <= exact) & (exact <= ends[..., 1]))[exact > 0]]
    assert np.mean(held) >= 0.9


def test_the_command_holds_inputs_and_writes_a_new_page_and_table(model, command):
    model.save("a<b>")
    Path("a<b>-sensitivity.csv").write_text("mine")
    status, printed, _ = command("sensitivity", "a<b>", "--set", "a=0", "--draws", 64, "--json")
    found = json.loads(printed)
    assert status == 0
    assert found["total"]["f"] == pytest.approx({"b": 1, "c": 0}, abs=0.002)
    assert found["first"]["left"] == {"b": None, "c": None}
    assert Path("a<b>-sensitivity.csv").read_text() == "mine"
    page = Path(found["page"]).read_text("utf-8")
    assert "f depends most on b." in page
    assert html.escape("where(at(u, x=0) > 1") in page
    assert (pd.read_csv(found["table"]).a == 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": {"A": 1}}, "Did you mean 'a'"),
        ({"fixed": {"k": 1}}, "was fixed when the surrogate was trained"),
        ({"fixed": {"a": 4}}, "outside the range"),
        ({"fixed": {"a": "hot"}}, "finite number"),
        ({"fixed": dict.fromkeys("abc", 0)}, "Every input is set"),
        ({"time": 1}, "steady"),
        ({"draws": 0}, "number of draws"),
    ],
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises(kacflow.InputError, match=message):
        kacflow.sensitivity(model, **options)


def test_one_solution_is_refused():
    with pytest.raises(kacflow.InputError, match="one solution"):
        kacflow.sensitivity(RUNS / "2-exact")


@pytest.mark.slow
def test_a_history_is_one_input_and_time_changes_the_ranking():
    """The mean is a·exp(-t) plus the history's convolution with exp(-t)."""
    problem = kacflow.Problem(
        fields=["u"],
        equations=["u_t = u_xx - u + q"],
        domain={"x": [0, 1], "t": [0, 2]},
        parameters={
            "a": {"random": "normal", "mean": 0, "std": 1},
            "q": {"random": "gaussian", "of": ["t"], "std": 1, "length": 0.4},
        },
        boundary={"rest": "dn(u) = 0"},
        initial={"u": "a"},
        outputs={"level": "mean(u)"},
    )
    model = kacflow.train(problem, seconds=20)
    for time in (0.5, None):
        end = time or 2
        s = (np.arange(400) + 0.5) * end / 400
        kernel = np.exp(s - end) * end / 400
        from_q = kernel @ np.exp(-((s[:, None] - s) ** 2) / (2 * 0.4**2)) @ kernel
        study = kacflow.sensitivity(model, time=time, draws=8192)
        share = from_q / (from_q + np.exp(-2 * end))
        assert study["total"]["level"] == pytest.approx({"a": 1 - share, "q": share}, abs=0.03)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.floats(0.01, 0.9))
def test_intervals_hold_the_indices_of_any_function_within_the_stated_error(seed, error):
    rng = np.random.default_rng(seed)
    degrees = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    weights, change = (each / np.linalg.norm(each) for each in rng.standard_normal((2, 3)))
    control = Control(degrees, np.r_[5, weights][:, None, None])
    replicates = [SobolSums(control), SobolSums(control)]
    for sums in replicates:
        fractions = rng.random((4, 1, 2))
        values = control(fractions[:, 0])[:, None]
        sums.add(fractions, values, np.full((1, 1), error))
    found = indices_from(replicates)
    a, b, ab = (true := (weights + error * change) ** 2) / true.sum()
    exact = np.array([[a, b], [a + ab, b + ab]])[..., None]
    assert (found.low - 1e-9 <= exact).all()
    assert (exact <= found.high + 1e-9).all()
