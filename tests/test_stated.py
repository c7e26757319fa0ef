"""The stated function gives what `predict` does: values, errors and `trusted`."""

from functools import cache
from unittest.mock import Mock

import jax
import jax.export
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import L_SHAPE, SQUARE, circle, in_space, periodic, uniform, walled
from released_runs import PROJECTED, RUNS, TINY

import kacflow
from kacflow.api.arguments import in_users_order
from kacflow.api.stated import stated_function
from kacflow.errors import InputError
from kacflow.estimators.operators.other_histories import HistoryBound
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import event_distances
from kacflow.inputs.history import TimeSeries
from kacflow.spaces.inside import is_inside
from kacflow.spaces.norms import interpolate_profile
from kacflow.spaces.sampling import sample_interior

HISTORY = {"random": "gaussian", "std": 0.3, "length": 0.4, "of": ["t"]}
WALLS = {"x_min": "u = 0", "x_max": "dn(u) = 0"}
FRACTIONS = (0.013, 0.405, 1)  # of the span; the second is just after the switches below


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@cache
def saved(name):
    return kacflow.load(RUNS / name)


def draws(model, function):
    """Three inputs of the family, and then one far outside it."""
    problem, rng = model._run.problem, np.random.default_rng(0)
    if problem.domain.is_hypercube:
        arrays = {n: rng.uniform(*each.family.bounds, 4) for n, each in problem.random.items()}
    else:
        inputs = Inputs.sample(problem, model.operator.shape, 4, rng)
        knots = model.operator.scales.knot_times
        arrays = {n: in_users_order(h, problem.domain) for n, h in inputs.at_times(knots).items()}
        for name, values in inputs.values.items():
            arrays[name] = inputs.channel(name, model.operator.shape) if values.ndim > 1 else values
    return {
        name: np.concatenate([each[:3], 9 * each[3:] + 1]).reshape(4, *function.arguments[name])
        for name, each in arrays.items()
    }


def check_against_predict(model, float64=True, at=None):
    """Returns whether each of the `draws` is trusted at the last time."""
    function, span = stated_function(model, at), model.problem.domain.time
    arrays = draws(model, function)
    of_place = any(set(each.axes) - {"t"} for each in model.problem.random.values())
    lines = {n: line for n, line in function.coordinates.items() if of_place or n == "t"}
    rtol = 1e-8 if float64 else 2e-3
    for fraction in FRACTIONS if "t" in function.arguments else [None]:
        time = {} if fraction is None else {"t": span.low + fraction * span.length}
        trusted = []
        for row in range(4):
            one = {name: each[row] for name, each in arrays.items()}
            expected = model.predict(one | lines, times=time.get("t"), at=at, fallback=False)
            with jax.enable_x64(float64):
                found = jax.tree.map(np.asarray, function(one | time))
            assert set(expected) - set(found) <= {"t", *function.points}
            trusted.append(bool(found.pop("trusted")))
            assert trusted[-1] == expected["trusted"][0]
            for name, values in found.items():
                wanted = expected[name].reshape(values.shape)
                if name.endswith("_error"):
                    np.testing.assert_allclose(values, wanted, rtol, err_msg=name)
                elif row < 3:
                    slack = rtol / 20 * np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
                    np.testing.assert_allclose(values, wanted, 0, slack, err_msg=name)
    return trusted


OPERATORS = [
    "2-fno",
    *slow("2-projected-drift", "2-projected-part", "2-projected-history", "2-projected-wave"),
    *slow("2-swept-history"),
    *slow("2-history", "2-mesh", "2-moving-flow", "2-neural-field", "2-hopf-lax", "2-two-step"),
    *slow("2-lattice-unet", "2-physics-informed", "2-paths", "1-deeponet", "1-fno-flow"),
    *slow("1-fno-walls", "1-history", "1-mesh", "1-operator", "1-steady", "1-samples"),
]


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_states_what_predict_does_inside_and_outside_its_family(name):
    assert check_against_predict(saved(name))[:3] == [True] * 3


@pytest.mark.parametrize("name", ["2-history", *slow("2-mesh", "2-moving-flow", "2-swept-history")])
@pytest.mark.slow
def test_one_model_serves_in_either_precision_and_at_other_points(name):
    """JAX remembers the precision of an array that it has converted."""
    model = saved(name)
    at = sample_interior(model.problem.domain, 5, np.random.default_rng(0))
    at.pop("t", None)
    for float64 in (False, True):
        assert check_against_predict(model, float64, at)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2-neural-field", "2-swept-history", "2-fno"])
def test_a_float32_network_gives_float64_results_and_leaves_the_model_as_it_was(name):
    model = kacflow.load(RUNS / name)
    function = stated_function(model, float32_network=True)
    one = {name: each[0] for name, each in draws(model, function).items()}
    with jax.enable_x64(True):
        found = jax.tree.map(np.asarray, function(one | {"t": 0.2}))
        expected = jax.tree.map(np.asarray, stated_function(model)(one | {"t": 0.2}))
    assert found["u"].dtype == found["u_error"].dtype == np.float64
    assert 0 < np.abs(found["u"] - expected["u"]).max() < 1e-5
    np.testing.assert_allclose(found["u_error"], expected["u_error"], rtol=1e-3)
    np.testing.assert_allclose(model(one, 0.2)["u"], expected["u"], atol=1e-5)


TRAINED = {
    "thresholds": lambda: walled(
        "u_t = k*u_xx + 1",
        WALLS,
        0,
        parameters={"k": uniform(0.2, 0.4)},
        outputs={"share": "mean(where(u > 0.2, 1, 0))", "hot": "where(u > 0.3, 1, 0)"},
        training=PROJECTED,
    ),
    "a threshold in cells": lambda: walled(
        "-laplace(u) = q",
        {"rest": "u = 0"},
        domain={"outline": circle(1)},
        parameters={"q": uniform(1, 2)},
        outputs={"share": "mean(where(u > 0.2, 1, 0))", "peak": "maximum(u)"},
        training=PROJECTED,
    ),
    "switches": lambda: walled(
        "u_t = 0.3*u_xx + where(t < off, 1, 0) + where(t < 0.7, x, 0)",
        WALLS,
        0,
        parameters={"off": uniform(0.39, 0.41)},
        training=PROJECTED,
    ),
    "a conserved and bounded field": lambda: periodic(
        "u_t = 0.05*u_xx",
        "exp(-a*sin(pi*x)^2)",
        parameters={"a": uniform(2, 4)},
        outputs={"total": "integral(u)", "high": "mean(where(u > 0.5, 1, 0))"},
        training=TINY | {"network": "reduced"},
    ),
    "a random diffusivity": lambda: walled(
        "-div(k*grad(u)) = 1",
        {"rest": "u = 0"},
        domain=SQUARE,
        parameters={"k": {"random": "gaussian", "mean": 2, "std": 0.2, "length": 0.5}},
        training=TINY,
    ),
    "sines in time, backwards": lambda: kacflow.Problem(
        fields=["u"],
        equations=["u_t + 0.3*u_SS + q = 0"],
        domain={"S": [1, 2], "t": [1, 3]},
        parameters={"q": {"random": "sines", "modes": 2, "of": ["t"]}},
        boundary={"rest": "u = 0"},
        final={"u": "sin(pi*S)"},
        training=TINY | {"method": "supervised"},
    ),
    "a flow with no weak form": lambda: kacflow.Problem.load("navier-stokes").with_changes(
        {"domain.t": [0, 1], "training": TINY | {"network": "fno", "grid": {"x": 12, "y": 12}}}
    ),
    "an unbounded output": lambda: walled(
        "-laplace(u) = q",
        {"rest": "u = 0"},
        domain={"outline": {"polygon": L_SHAPE}},
        parameters={"q": uniform(1, 2)},
        outputs={"steepest": "maximum(norm(grad(u)))", "level": "mean(u)"},
        training=PROJECTED,
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kacflow.FailureWarning")
@pytest.mark.parametrize("name", TRAINED)
def test_each_feature_of_a_problem_is_stated_as_predict_does(name):
    model = kacflow.train(TRAINED[name]())
    assert check_against_predict(model) == [True, True, True, False]
    function = stated_function(model)
    first = {name: each[0] for name, each in draws(model, function).items()}
    assert function(first | {"t": 1.0} if "t" in function.arguments else first)["trusted"]


@pytest.mark.slow
def test_nothing_is_trusted_outside_the_span_or_for_an_input_that_is_not_a_number():
    function = stated_function(saved("2-projected-drift"))
    speeds, times = np.array([0.7, 0.7, 0.7, 0.7, np.nan]), np.array([-1e-7, -0.1, 1.1, np.nan, 1])
    found = jax.vmap(function)({"v": speeds, "t": times})
    assert found["trusted"].tolist() == [True, False, False, False, False]
    assert np.isfinite(found["u_error"]).tolist() == found["trusted"].tolist()
    assert np.isnan(found["u"][1:3]).all()


def test_a_flow_with_no_weak_form_gets_no_bound_for_other_histories():
    model = saved("1-fno-flow")
    context = Mock(pilot=Mock(problem=model.problem))
    assert HistoryBound.measure(context, model.operator) is None


@pytest.mark.slow
def test_it_exports_for_a_batch_of_any_size():
    function = stated_function(saved("2-projected-drift"))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "f4")
    exported = jax.export.export(jax.jit(jax.vmap(function)))({"v": batch, "t": batch})
    found = exported.call({"v": np.float32([0.6, 2]), "t": np.float32([0.5, 0.5])})
    expected = saved("2-projected-drift").predict({"v": [0.6, 2]}, times=0.5, fallback=False)
    np.testing.assert_allclose(found["u_error"], expected["u_error"][:, 0], rtol=1e-3)
    assert found["trusted"].tolist() == [True, False]


def test_wrong_arguments_are_refused_with_the_right_ones():
    with pytest.raises(InputError, match=r"v \(\), t \(\)"):
        stated_function(saved("2-projected-drift"))({"v": [0.6, 0.7], "t": 0})
    with pytest.raises(InputError, match="no use for `at`"):
        stated_function(saved("2-xpinn"), {"x": [0.5]})


def test_one_solution_states_its_runs_error_within_its_domain():
    model, x = saved("2-xpinn"), np.array([0, 0.3, 1, 1.01])
    found = jax.vmap(stated_function(model))({"x": x})
    np.testing.assert_allclose(found["u"][:3], model.predict({"x": x[:3]})["u"], rtol=1e-5)
    np.testing.assert_allclose(found["u_error"], [*[model.result["error"]["u"]] * 3, np.nan], 1e-6)
    assert found["trusted"].tolist() == [True, True, True, False]


@pytest.mark.slow
def test_one_solution_in_many_dimensions_states_the_error_at_each_point():
    problem = in_space("u_t = laplace(u)", 5, initial={"u": "sum(x^2)"})
    model = kacflow.train(problem, steps=200)
    points = sample_interior(problem.domain, 4, np.random.default_rng(0))
    with jax.enable_x64(True):
        found = jax.vmap(stated_function(model))(points)
    assert np.all(found["trusted"])
    for name in ("u", "u_error"):
        np.testing.assert_allclose(found[name], model.predict(points)[name], rtol=1e-8)


def test_a_failed_solution_is_not_trusted():
    assert "failure" in saved("2-adam").result
    found = stated_function(saved("2-adam"))({"x": 0.5})
    assert not found["trusted"]
    assert np.isnan(found["u_error"])


@pytest.mark.parametrize("name", ["1-corners", "2-mesh", *slow("2-projected-part")])
def test_a_traced_point_is_inside_where_the_geometry_covers_it(name):
    domain, rng = saved(name).problem.domain, np.random.default_rng(0)
    low, high = domain.bounds.T
    edge, normals = domain.geometry.sample_boundary(domain.bounds, 100, rng)
    around = low + (high - low) * rng.uniform(-0.1, 1.1, (300, len(low)))
    points = np.vstack([edge, edge + 1e-3 * normals, around])
    coordinates = dict(zip(domain.axes, points.T, strict=True)) | {"t": np.ones(len(points))}
    found = jax.jit(jax.vmap(lambda point: is_inside(domain, point)))(coordinates)
    assert found.tolist() == domain.geometry.covers(points).tolist()
    assert found[: len(edge)].all()
    assert not found[len(edge) : 2 * len(edge)].any()


@pytest.mark.slow
def test_a_traced_point_on_a_curved_face_is_inside():
    solids = {"rod": {"cylinder": [[0, 0, 0], [0, 0, 1]], "radius": 0.5}}
    domain = walled("laplace(u) = 1", "u = 0", domain={"solids": solids}).domain
    angles, heights = np.random.default_rng(0).random((2, 200)) * [[2 * np.pi], [1]]
    inside = jax.jit(jax.vmap(lambda point: is_inside(domain, point)))
    for radius in (0.2, 0.499, 0.5, 0.52):
        found = inside({"x": radius * np.cos(angles), "y": radius * np.sin(angles), "z": heights})
        assert found.tolist() == [radius <= 0.5] * 200


SWITCHES = {
    "where(t < a, 1, 0) + where(t > 0.9, 1, 0)": lambda a: [a, 0.9],
    "where((t - a)^2 < 0.01, 1, 0)": lambda a: [a - 0.1, a + 0.1],
    "where(sin(t/a*4*pi) > 0, 1, 0)": lambda a: a / 4 * np.arange(10),
    "where(q > a, 1, 0)": lambda a: [a**0.5],
}


@pytest.mark.parametrize("source", SWITCHES)
def test_a_traced_time_finds_the_switches_on_either_side_of_it(source):
    parameters = {"a": uniform(0.4, 0.6)} | ({"q": HISTORY} if "q" in source else {})
    problem = walled(f"u_t = u_xx + {source}", WALLS, 0, parameters=parameters)
    knots, times = np.linspace(0, 1, 9), np.linspace(0.03, 0.97, 12)

    def distances(a, t):
        histories = {
            name: TimeSeries(knots, 0 * a + knots[None] ** 2) for name in problem.time_inputs
        }
        return event_distances(Inputs(problem, 1, {"a": a[None]}, histories), t[None])[:, 0, 0]

    events = np.array([each for each in SWITCHES[source](0.53) if each < 1])
    gaps = times[:, None] - events
    expected = [np.where(side > 0, side, np.inf).min(axis=1) for side in (gaps, -gaps)]
    found = jax.jit(jax.vmap(distances, (None, 0)))(0.53, times)
    np.testing.assert_allclose(found.T, expected, atol=1e-5)


@given(st.lists(st.floats(-1, 2), min_size=1, max_size=5), st.integers(1, 4))
def test_a_profile_is_interpolated_as_numpy_does(times, count):
    known = np.linspace(0, 1, count) ** 2
    profile = np.column_stack([np.exp(-30 * known), np.full(count, np.inf)])
    expected = np.column_stack([np.interp(times, known, column) for column in profile.T])
    np.testing.assert_allclose(interpolate_profile(np.array(times), known, profile), expected, 1e-9)
