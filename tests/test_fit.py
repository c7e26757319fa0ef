"""`fit` on saved runs and a small new one, with readings from closed forms."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kacflow
from kacflow.studies.coordinates import InputCoordinates

RUNS = Path(__file__).parent / "runs"
slow = pytest.mark.slow


def ramp(x, t, k, rate=0.4):
    """The solution of u_t = k u_xx from zero, with u = rate·t at x = 0 and no flux at x = 1."""
    roots = (np.arange(200)[:, None] + 0.5) * np.pi
    modes = 2 / (k * roots**3) * np.sin(roots * x) * np.exp(-k * roots**2 * t)
    return rate * (t - (2 * x - x**2) / (2 * k) + modes.sum(axis=0))


def noisy(values, noise, seed=0):
    return values + noise * np.random.default_rng(seed).standard_normal(np.shape(values))


def holds(fit, truth):
    return np.mean((np.array(fit["low"]) <= truth) & (truth <= np.array(fit["high"])))


@pytest.fixture(scope="module")
def rod():
    """Its inputs are the number k and the history q, which is u at x = 0."""
    return kacflow.load(RUNS / "2-swept-history")


@pytest.fixture(scope="module")
def block():
    """All its power P is radiated from x = 0, where 3e-8 (u⁴ - 300⁴) = P."""
    return kacflow.load(RUNS / "2-projected-part")


def radiating(power, count=1):
    y = np.linspace(0.2, 0.8, count)
    return {"x": 0, "y": y, "z": 0.5, "u": np.full(count, (300**4 + power / 3e-8) ** 0.25)}


def test_a_history_has_the_covariance_of_its_family(rod):
    coordinates = InputCoordinates.of(rod, {"k": 0.5})
    modes, times = coordinates.free["q"].modes, coordinates.nodes("q")["t"]
    lags = np.sqrt(3) * np.abs(times[:, None] - times) / 0.4
    np.testing.assert_allclose(modes.T @ modes, 0.3**2 * (1 + lags) * np.exp(-lags), atol=0.005)


def test_the_command_finds_a_number_and_its_interval_is_that_of_the_closed_form(command):
    readings = pd.DataFrame(radiating(170, 4))
    readings.to_csv("readings.csv", index=False)
    run = RUNS / "2-projected-part"
    status, out, _ = command("fit", run, "readings.csv", "--noise", "u=1", "--draws", 400, "--json")
    found, half = json.loads(out), 1.96 * 12e-8 * readings["u"][0] ** 3 / 2
    assert (status, found["inseparable"], found["exact"]) == (0, [], True)
    assert found["unknowns"]["P"]["value"] == pytest.approx(170, abs=0.3)
    assert found["unknowns"]["P"]["high"] - 170 == pytest.approx(half, rel=0.2)
    assert 170 - found["unknowns"]["P"]["low"] == pytest.approx(half, rel=0.2)
    table = pd.read_csv(found["table"])
    assert (list(table), len(table)) == (["input", "P", "level", "hottest"], 400)
    assert holds(found["outputs"]["level"], table["level"]) == pytest.approx(0.95, abs=0.02)
    assert Path(found["page"]).read_text("utf-8").count("<img") == 3


@slow
def test_a_history_is_found_with_its_band(rod):
    t = np.linspace(0.05, 1, 20)
    readings = {"t": t, "u(x=0.2)": noisy(ramp(0.2, t, 0.6), 0.002)}
    found = kacflow.fit(rod, readings, noise=0.002, fixed={"k": 0.6}, draws=200)
    q, far = found["unknowns"]["q"], found["outputs"]["far"]
    assert holds(q, 0.4 * np.array(q["at"]["t"])) > 0.9
    assert np.median(np.subtract(q["high"], q["low"])) < 0.04  # the family's is 1.2
    assert holds(far, ramp(1, np.array(far["at"]["t"]), 0.6)) > 0.9


def test_times_that_the_surrogate_cannot_answer_are_refused(rod):
    with pytest.raises(kacflow.InputError, match=r"t = 3 .* outside the domain"):
        kacflow.fit(rod, {"t": 3, "far": 0.1}, noise=0.1)


@pytest.mark.parametrize("q", [0.1, np.zeros(5)])
def test_an_input_cannot_be_both_set_and_logged(rod, q):
    with pytest.raises(kacflow.InputError, match="'q' is both set and a column"):
        kacflow.fit(rod, {"t": [0, 1], "q": [0, 0.4], "far": [0, 0.1]}, noise=0.1, fixed={"q": q})


@slow
def test_a_logged_history_serves_past_the_span_and_the_noise_is_estimated(rod):
    t = np.linspace(0, 1.5, 76)
    found = kacflow.fit(rod, {"t": t, "q": 0.4 * t, "far": noisy(ramp(1, t, 0.37), 0.002)})
    assert list(found["unknowns"]) == ["k"]
    assert holds(found["unknowns"]["k"], 0.37)
    assert found["unknowns"]["k"]["value"] == pytest.approx(0.37, rel=0.01)
    assert found["observations"]["far"]["noise"] == pytest.approx(0.002, rel=0.2)


@slow
def test_many_readings_do_not_average_away_the_surrogates_error(block):
    few, many = (kacflow.fit(block, radiating(170, n), noise=1e-6) for n in (3, 300))
    widths = [each["unknowns"]["P"]["high"] - each["unknowns"]["P"]["low"] for each in (few, many)]
    assert widths[1] > 0.7 * widths[0]
    assert holds(many["unknowns"]["P"], 170)


@slow
def test_a_power_beyond_the_range_fails_and_the_page_is_still_written(command):
    pd.DataFrame(radiating(330)).to_csv("readings.csv", index=False)
    run = RUNS / "2-projected-part"
    status, out, message = command("fit", run, "readings.csv", "--noise", 0.5, "--json")
    assert status == 3
    assert "No input in the family" in message
    assert "P presses on the high end of its range, 300" in message
    assert json.loads(out)["unknowns"]["P"]["on_bound"] == "high"
    assert "presses on the high end" in Path(json.loads(out)["page"]).read_text("utf-8")


@slow
def test_a_history_far_outside_its_family_fails(rod):
    t = np.linspace(0.05, 1, 20)
    readings = {"t": t, "u(x=0.2)": noisy(ramp(0.2, t, 0.6, rate=8), 0.002)}
    assert "q would have to be" in kacflow.fit(rod, readings, noise=0.002, draws=100)["failure"]


@slow
def test_a_history_keeps_the_users_clock_and_names_where_time_runs_back():
    problem = kacflow.Problem(
        fields=["V"],
        equations=["V_t + 0.6*V_SS = 0"],
        domain={"S": [0, 1], "t": [0, 1]},
        parameters={"q": {"random": "gaussian", "of": ["t"], "std": 0.3, "length": 0.4}},
        boundary={"S_min": "V = q", "S_max": "dn(V) = 0"},
        final={"V": 0},
    )
    t, places = np.linspace(0, 0.95, 20), np.array([0.1, 0.3])
    values = np.column_stack([ramp(place, 1 - t, 0.6) for place in places])
    readings = {"t": t, "S": places, "V": noisy(values, 0.002)}
    q = kacflow.fit(kacflow.train(problem, seed=1), readings, noise=0.002)["unknowns"]["q"]
    np.testing.assert_allclose(q["value"], 0.4 * (1 - np.array(q["at"]["t"])), atol=0.02)


@slow
def test_a_network_takes_a_logged_history_on_other_times_than_its_own():
    problem = kacflow.load(RUNS / "2-swept-history").problem
    settings = {"training.method": "supervised", "training.steps": 400}
    model, t = kacflow.train(problem.with_changes(settings), seed=1), np.linspace(0, 0.8, 37)
    readings = {"t": t, "q": 0.4 * t, "u(x=0.5)": noisy(ramp(0.5, t, 0.37), 0.002)}
    k = kacflow.fit(model, readings, noise=0.002, draws=200)["unknowns"]["k"]
    assert 0.2 < k["low"] < 0.37 < k["high"] < 0.6


@pytest.fixture(scope="module")
def fin():
    ranges = {"k": (0.5, 2), "h": (1, 6), "q": (1, 4), "slight": (0, 1)}
    problem = kacflow.Problem(
        fields=["T"],
        equations=["k*T_xx = h*T"],
        domain={"x": [0, 1]},
        parameters={n: {"random": "uniform", "low": a, "high": b} for n, (a, b) in ranges.items()},
        boundary={"x_min": "k*dn(T) = q", "x_max": "dn(T) = 1e-6*slight"},
    )
    return kacflow.train(problem, seed=1)


def cooled(k=1.2, h=3.0, q=2.0, count=12):
    x, m = np.linspace(0, 1, count), np.sqrt(h / k)
    return {"x": x, "T": noisy(q * np.cosh(m * (1 - x)) / (k * m * np.sinh(m)), 0.002)}


@slow
def test_it_names_what_the_readings_cannot_separate_or_do_not_inform(fin):
    found = kacflow.fit(fin, cooled(), noise=0.002)
    assert found["inseparable"] == [["k", "h", "q"], ["slight"]]
    assert "cannot separate k and h and q; and say nothing of slight" in str(found)
    assert np.abs(found.table["h"] / found.table["k"] / 2.5 - 1).max() < 0.03
    assert kacflow.fit(fin, cooled(), noise=0.002, fixed={"q": 2})["inseparable"] == [["slight"]]


@slow
def test_rows_at_several_known_powers_share_the_unknowns(fin):
    table = pd.concat([pd.DataFrame(cooled(q=q, count=4) | {"q": q}) for q in (1.0, 2.5, 4.0)])
    found = kacflow.fit(fin, table, noise=0.002)["unknowns"]
    assert [found[name]["value"] for name in "kh"] == pytest.approx([1.2, 3], rel=0.01)


@slow
@pytest.mark.parametrize("noise", [0.002, None])
def test_readings_of_another_shape_fail_whether_or_not_the_noise_is_given(fin, noise):
    readings = cooled(count=30)
    readings["T"] += 0.05 * np.sin(7 * readings["x"])
    with pytest.warns(kacflow.FailureWarning, match=r"The nearest misses T by 0\.0"):
        kacflow.fit(fin, readings, noise=noise, draws=100)


@slow
def test_a_noise_that_is_given_a_little_too_small_is_replaced(fin):
    found = kacflow.fit(fin, cooled(count=200), noise=0.0013, draws=100)
    assert "failure" not in found
    assert found["observations"]["T"]["noise"] == pytest.approx(0.002, rel=0.1)


@slow
def test_too_few_readings_cannot_show_their_noise(fin):
    with pytest.raises(kacflow.InputError, match=r"too few to estimate it.*--noise"):
        kacflow.fit(fin, cooled(count=2))
