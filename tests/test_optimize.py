"""`optimize`, against closed forms. The rod's u is q x (1 - x) / 2k + b x."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st
from problems import in_space, uniform, walled
from pytest import approx

import kacflow
from kacflow import FailureWarning, InputError
from kacflow.problem.language.symbolic import Larger, symbol
from kacflow.studies.optimize.over_time import (
    AtTime,
    Peak,
    Series,
    SeriesEvaluator,
    TimeIntegral,
    branches,
)
from kacflow.studies.optimize.responses import Responses

RUNS = Path(__file__).parent / "runs"
PROJECTED = {"method": "reduced-basis", "steps": 1, "tolerance": "1%"}
LOADED = {"q": 2, "b": 0}  # so that `middle` is 1/4k


@pytest.fixture(scope="module")
def rod():
    return kacflow.train(
        walled(
            "-k*u_xx = q",
            {"x_min": "u = 0", "x_max": "u = b"},
            parameters={"k": uniform(0.5, 2), "q": uniform(1, 3), "b": uniform(0, 1), "price": 4},
            outputs={"middle": "at(u, x=0.5)"},
            training=PROJECTED,
        )
    )


@pytest.fixture
def spoilt(monkeypatch):
    """Adds a function of k to what the surrogate gives for `middle`."""

    def spoil(error):
        traced = Responses.traced

        def wrong(self, vector):
            values = traced(self, vector)
            return values | {"middle": values["middle"] + error(values["k"])}

        monkeypatch.setattr(Responses, "traced", wrong)

    return spoil


def test_an_interior_optimum_uses_inputs_constants_and_outputs(rod):
    study = kacflow.optimize(rod, minimize="k + price*middle", fixed=LOADED)
    assert study["inputs"] == approx({"k": 1, "q": 2, "b": 0}, abs=1e-4)
    assert study["outputs"]["middle"] == approx(0.25, rel=1e-3)
    assert study["verified"]["middle"] == approx(1 / (4 * study["inputs"]["k"]), rel=1e-9)
    assert study["objectives"][0]["verified"] == approx(2, rel=1e-7)
    assert (study["active_ranges"], study["disagreements"]) == ({}, {})


def test_it_says_what_is_active_and_what_does_not_matter(rod):
    study = kacflow.optimize(rod, maximize="middle - b/2", subject_to="0.8 <= k < 1.9 and q > 1")
    assert study["inputs"]["q"] == 3 and 0.8 <= study["inputs"]["k"] < 0.80001
    assert [each["active"] for each in study["constraints"]] == [True, False, False]
    assert (study["active_ranges"], study["indifferent"]) == ({"q": "high"}, ["b"])


@pytest.mark.slow
def test_several_starts_find_the_deepest_of_many_minima(rod):
    k = np.linspace(0.5, 2, 300_001)
    best = k[np.argmin(np.sin(40 * k) + 4 * (1 / (4 * k) - 0.15) ** 2)]
    study = kacflow.optimize(rod, minimize="sin(40*k) + 4*(middle - 0.15)^2", fixed=LOADED)
    assert study["inputs"]["k"] == approx(best, abs=1e-4)


def test_an_equality_and_a_reduction_that_is_no_output(rod):
    study = kacflow.optimize(rod, minimize="q", subject_to="mean(u) = 0.3", fixed={"b": 0})
    assert study["inputs"] == approx({"k": 0.5, "q": 1.8, "b": 0}, abs=1e-5)
    assert study["constraints"][0]["error"] is None  # none was calibrated


@pytest.mark.parametrize("bias", [pytest.param(0.01, marks=pytest.mark.slow), -0.01])
def test_a_wrong_surrogate_is_corrected_until_the_limit_just_holds(rod, spoilt, bias):
    spoilt(lambda k: bias * k)
    study = kacflow.optimize(rod, minimize="k", subject_to="middle <= 0.2", fixed=LOADED)
    assert 0.1999 < study["verified"]["middle"] <= 0.2
    assert study["inputs"]["k"] == approx(1.25, rel=5e-4)
    assert "middle" in study["disagreements"] and "The solve puts middle" in str(study)


def test_an_optimum_that_only_the_surrogate_has_is_left(rod, spoilt):
    spoilt(lambda k: -0.1 * jnp.exp(-(((k - 1.4) / 0.1) ** 2)))
    study = kacflow.optimize(rod, minimize="k + 4*middle", fixed=LOADED)
    assert study["objectives"][0]["verified"] == approx(2, abs=2e-3)


def test_the_surrogates_error_does_not_decide_what_is_feasible(rod, spoilt):
    spoilt(lambda k: 0.01)
    study = kacflow.optimize(rod, minimize="k", subject_to="middle <= 0.13", fixed=LOADED)
    assert study["feasible"] and study["inputs"]["k"] == approx(1 / 0.52, rel=5e-4)
    spoilt(lambda k: -0.02)
    with pytest.warns(FailureWarning, match="The nearest have middle = 0.125"):
        study = kacflow.optimize(rod, minimize="k", subject_to="middle <= 0.12", fixed=LOADED)
    assert not study["feasible"] and study["inputs"]["k"] == 2


@pytest.mark.slow
def test_a_limit_at_the_end_of_a_range_can_be_met(rod):
    study = kacflow.optimize(rod, minimize="middle", subject_to="k <= 0.5", fixed=LOADED)
    assert study["feasible"] and study["inputs"]["k"] == 0.5


@pytest.mark.slow
def test_a_yes_or_no_is_searched_without_a_gradient(rod, spoilt):
    spoilt(lambda k: -0.002)
    study = kacflow.optimize(rod, minimize="k", subject_to="(middle > 0.3) <= 0", fixed=LOADED)
    assert study["thresholds"] and study["verified"]["middle"] <= 0.3
    assert study["inputs"]["k"] == approx(1 / 1.2, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_limit_on_the_area_over_a_threshold(rod, share):
    limit = f"mean(where(u > 0.2, 1, 0)) <= {share}"
    study = kacflow.optimize(rod, minimize="k", subject_to=limit, fixed=LOADED)
    assert study["constraints"][0]["verified"] <= share
    assert study["inputs"]["k"] == approx((1 - share**2) / 0.8, rel=3e-3)


def test_a_front_that_is_not_convex(rod, tmp_path):
    study = kacflow.optimize(
        rod, minimize="middle", maximize="1/k^2", subject_to="middle <= 0.4", fixed=LOADED
    )
    front = np.array([[each["value"] for each in p["objectives"]] for p in study["front"]])
    assert front[:, 1] == approx(16 * front[:, 0] ** 2, rel=1e-3)
    assert front[[0, -1], 0] == approx([0.125, 0.4], rel=1e-3)
    assert np.diff(front[:, 0]).min() > 0 and np.diff(front[:, 0]).max() < 0.025
    verified = [point["verified"] for point in study["front"] if point["verified"]]
    assert len(verified) == study.table["verified"].sum() == 3
    assert verified[-1]["middle"] <= 0.4 and study["verified"] == verified[1]
    study.save(tmp_path / "front.html")
    assert len(pd.read_csv(tmp_path / "front.csv")) == len(front) == 21


@pytest.mark.slow
def test_objectives_that_agree_have_one_point(rod):
    study = kacflow.optimize(rod, minimize="middle", maximize="k", fixed=LOADED)
    assert [point["inputs"]["k"] for point in study["front"]] == [2]


@pytest.mark.parametrize(
    ("goals", "message"),
    [
        ({}, "Give an objective"),
        ({"minimize": ["k", "q", "b"]}, "a front has two"),
        ({"minimize": "u"}, r"Write maximum\(u\), mean\(u\) or at\(u, x=...\)"),
        ({"minimize": "midle"}, "Did you mean 'middle'"),
        ({"minimize": "price"}, "a constant"),
        ({"minimize": "k <= 1"}, "--subject-to"),
        ({"minimize": "__import__('os')"}, "no meaning"),
        ({"minimize": "maximum(middle, t)"}, "steady"),
        ({"minimize": "log(-k)"}, "not a finite"),
        ({"minimize": "k", "subject_to": "k"}, "a comparison"),
        ({"minimize": "k", "subject_to": "k < 1 or q < 2"}, "a comparison"),
        ({"minimize": len}, "as text"),
    ],
)
def test_bad_goals_are_refused(rod, goals, message):
    with pytest.raises(InputError, match=message):
        kacflow.optimize(rod, **goals)


@pytest.mark.slow
def test_the_command_exits_3_with_the_nearest(rod, command):
    rod.save("run")
    words = ["--subject-to", "middle <= 0.1", "--subject-to", "k <= 1", "--set", "q=1", "--json"]
    status, output, messages = command("optimize", "run", "--maximize", "b", *words)
    found = json.loads(output)
    assert status == 3 and not found["feasible"] and "No inputs were found" in messages
    assert found["reachable"] == approx({"middle <= 0.1": 0.125, "k <= 1": 1.25}, rel=1e-3)
    assert pd.read_csv(found["table"])["case"].tolist()[:2] == ["nearest", "start 1"]
    assert Path(found["page"]).read_text("utf-8").count("<img") == 2


@pytest.fixture(scope="module")
def cooling():
    """Its `level` is a t exp(-rate t), with a peak of a / (e rate) at t = 1 / rate."""
    return kacflow.train(
        walled(
            "u_t = u_xx - rate*u + a*exp(-rate*t)",
            "dn(u) = 0",
            0,
            parameters={"rate": uniform(2, 5), "a": uniform(1, 2)},
            outputs={"level": "mean(u)"},
            training={"steps": 300},
        )
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "exact"),
    [
        ("level", np.exp(-3)),
        ("at(level, t=0.123)", 0.123 * np.exp(-0.369)),
        ("at(u, x=0.3, t=0.5)", 0.5 * np.exp(-1.5)),
        ("maximum(level, t)", 1 / (3 * np.e)),
        ("maximum(level)", 1 / (3 * np.e)),
        ("maximum(u, t)", 1 / (3 * np.e)),
        ("-minimum(-2*level, t)", 2 / (3 * np.e)),
        ("integral(level, t)", (1 - 4 * np.exp(-3)) / 9),
    ],
)
def test_ways_to_name_a_time(cooling, expression, exact):
    limit = f"{expression} <= {1.5 * exact}"
    study = kacflow.optimize(cooling, maximize="a", subject_to=limit, fixed={"rate": 3})
    assert study["inputs"]["a"] == approx(1.5, rel=2e-3)
    assert study["constraints"][0]["verified"] <= 1.5 * exact
    assert ("To limit it at all times" in str(study)) == (expression == "level")


@pytest.mark.slow
def test_a_history_is_chosen_within_limits_at_all_times(tmp_path):
    # The mean of u is 3 plus the integral of q.
    study = kacflow.optimize(
        RUNS / "2-projected-history",
        maximize="mean(u)",
        subject_to="maximum(abs(q), t) <= 0.2",
        fixed={"k": 0.5},
    )
    assert study["objectives"][0]["verified"] == approx(3.2, abs=2e-3)
    assert max(study["inputs"]["q"]) <= 0.2 and len(study["inputs"]["q"]) == len(
        study["coordinates"]["t"]
    )
    assert study.table["q(t=0)"][0] == study["inputs"]["q"][0]


@pytest.mark.slow
def test_final_values_and_named_coordinates_keep_the_users_meaning():
    # The mean of u is the integral of q from t to the end.
    problem = kacflow.Problem(
        fields=["u"],
        equations=["u_t + u_SS + 2*q*S = 0"],
        domain={"S": [0, 1], "t": [0, 1]},
        parameters={"q": {"random": "gaussian", "of": ["t"], "std": 1, "length": 0.3}},
        boundary={"rest": "dn(u) = 0"},
        final={"u": 0},
        outputs={"level": "mean(u)"},
        training=PROJECTED,
    )
    study = kacflow.optimize(
        kacflow.train(problem),
        minimize="mean((q - t)^2, t)",
        subject_to=["at(u, S=0.2, t=0.75) <= 9", "at(level, t=0.75) <= 9"],
    )
    # The family's few modes hold a straight line only so well.
    assert np.std(np.subtract(study["inputs"]["q"], study["coordinates"]["t"])) < 5e-3
    assert study["verified"]["level"] == approx(1 / 2, abs=1e-3)
    assert study["constraints"][1]["verified"] == approx(7 / 32, abs=1e-3)


@pytest.mark.slow
def test_many_dimensions_are_verified_by_paths():
    # u is sum(x^2) + 10 k t.
    problem = in_space("u_t = k*laplace(u)", 5, (0, 1), parameters={"k": uniform(0.1, 0.5)})
    problem = problem.with_changes({"initial.u": "sum(x^2)", "training.steps": 300})
    model = kacflow.train(problem)
    study = kacflow.optimize(model, maximize="k", subject_to="at(u, x=0.5, t=0.5) <= 2.75")
    assert study["inputs"]["k"] == approx(0.3, rel=0.01)
    assert study["constraints"][0]["verified"] <= 2.75
    with pytest.raises(InputError, match=r"as in at\(u, x=0.5\)"):
        kacflow.optimize(model, minimize="u")


A, B = symbol("a"), symbol("b")
_IN_TIME = st.recursive(
    st.sampled_from([A, B, symbol("t")]),
    lambda parts: st.one_of(
        st.builds(Larger, parts, parts),
        st.builds(sympy.Add, parts, parts),
        st.builds(sympy.Mul, st.sampled_from([-1, 2]), parts),
        st.builds(Peak, parts),
    ),
    max_leaves=6,
)
_REDUCED = st.one_of(
    st.builds(Peak, _IN_TIME),
    st.builds(TimeIntegral, _IN_TIME),
    st.builds(AtTime, _IN_TIME, st.just(1)),
)


@given(_REDUCED, _REDUCED, st.sampled_from([-1, 1]), st.integers(0, 99))
def test_a_goal_is_the_largest_of_its_branches(first, second, sign, seed):
    a, b = np.random.default_rng(seed).normal(size=(2, 5))
    evaluate = SeriesEvaluator({"a": a, "b": b}, np.linspace(0, 1, 5))
    goal = first + sign * second
    assert max(np.max(evaluate(each)) for each in branches(goal)) == approx(evaluate(goal))


def test_errors_pass_through_reductions_over_time():
    times = np.linspace(0, 1, 41)
    series = Series(times, {"a": np.sin(7 * times), "b": times}, {"a": np.full(41, 0.01)})
    assert series.error(2 * Peak(A) - TimeIntegral(A)) == approx(0.03)
    assert np.isnan(series.error(Peak(A + B)))
    missed = (1 - np.cos(7)) / 7 - series.value(TimeIntegral(A))
    assert 0.9 < series.spacing_error(TimeIntegral(A)) / abs(missed) < 3
