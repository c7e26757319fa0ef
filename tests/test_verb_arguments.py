"""What the verbs make of their arguments, on small saved runs."""

import numpy as np
import pytest
from problems import SQUARE, decaying_sines, even, walled
from released_runs import RUNS

import kacflow
from kacflow import Hints, InputError, limits

X = np.linspace(0, 1, 41)
EXACT = X + np.sin(3 * np.pi * X)  # what 1-solution approximates
SINES = {"x": even(16), "u": decaying_sines(np.array([[0.3, 0.6]]), even(16), [0])[:, 0]}


@pytest.fixture(scope="module")
def operator():
    return kacflow.load(RUNS / "1-operator")


@pytest.fixture(scope="module")
def solution():
    return kacflow.load(RUNS / "1-solution")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [[0, 1], [0, 1]]}, "as one list"),
        ({"times": -1}, "before the start"),
        ({"times": 1e9}, "past the limit"),
        ({"hints": Hints(at_scale={"x": 2})}, "there is none"),
    ],
)
def test_bad_times_and_hints_are_refused(operator, options, message):
    with pytest.raises(InputError, match=message):
        operator.predict(SINES, **options)


def test_a_file_of_points_may_not_have_times(operator, tmp_path):
    (tmp_path / "at.csv").write_text("x,t\n0.5,1\n")
    with pytest.raises(InputError, match="has times, which would be ignored"):
        operator.predict(SINES, at=tmp_path / "at.csv")


def test_a_result_too_large_for_memory_is_refused(operator, monkeypatch):
    monkeypatch.setattr(limits, "OUTPUT_BYTES", 1000)
    with pytest.raises(InputError, match="Ask for fewer inputs"):
        operator.predict(SINES)


def test_one_solution_is_scored_against_its_closed_form(solution):
    gaps = solution.predict({"x": X})["u"] - EXACT
    score = kacflow.evaluate(solution, {"x": X, "u": EXACT})["fields"]["u"]
    assert score["error"] == pytest.approx(np.sqrt(np.mean(gaps**2)))
    with pytest.raises(InputError, match="does not solve the stated equation"):
        kacflow.evaluate(solution, {"x": X, "u": 1.5 * EXACT})


def test_verbs_refuse_what_does_not_apply(operator, solution, tmp_path):
    steady, reference = walled("u_xx = 1", "u = 0"), {"x": X, "u": EXACT}
    for call, message in [
        (lambda: kacflow.compare(solution), "compare is for operators"),
        (lambda: kacflow.evaluate(solution, reference, inputs=SINES), "has no inputs"),
        (lambda: kacflow.evaluate(operator, SINES | {"t": [1]}, times=1), "has its own times"),
        (lambda: kacflow.export(solution, tmp_path / "u.pt"), r"\*\.stablehlo"),
        (lambda: kacflow.sample(steady, 1), "Nothing in the problem is random"),
        (lambda: kacflow.sample(operator.problem, 0), "number of samples"),
        (lambda: kacflow.simulate(operator.problem), "needs an input"),
        (lambda: kacflow.simulate(steady, times=1), "is steady"),
        (lambda: kacflow.simulate(steady, seed=-1), "seed must be at least 0"),
        (lambda: kacflow.simulate(steady, solver="spectrl"), "Did you mean 'spectral'"),
        (lambda: kacflow.simulate(steady, solver="spectral"), "does not apply"),
        (lambda: operator.stream(SINES).verify(0), "at least 1"),
        (lambda: solution({"y": 0.5}), "is a function of x"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_sample_has_only_the_axes_that_it_varies_on():
    k = {"random": "gaussian", "mean": 1, "std": 0.1, "length": 0.5, "of": ["y"]}
    problem = walled(
        "div(k*grad(u)) = 1", "u = 0", None, SQUARE, parameters={"k": k}, training={"grid": 9}
    )
    samples = kacflow.sample(problem, 400)
    assert samples["k"].shape == (400, 9)
    assert (samples["k"].mean(), samples["k"].std()) == pytest.approx((1, 0.1), abs=0.015)


@pytest.mark.parametrize(
    ("output", "message"),
    [("u_t", "has a time derivative"), ("a*mean(u)", "only shapes an initial value")],
)
def test_an_output_that_snapshots_cannot_give_is_refused(output, message):
    a = {"random": "uniform", "low": 1, "high": 2}
    problem = walled("u_t = u_xx", "u = 0", "a*x", parameters={"a": a}, outputs={"q": output})
    with pytest.raises(InputError, match=message):
        kacflow.simulate(problem, {"a": 1.5})
