"""`model(inputs, t, at=...)` and `model(coordinates)`: fields and outputs as pure functions."""

from dataclasses import replace

import jax
import jax.export
import numpy as np
import pytest
from problems import decaying_sines, even
from released_runs import RUNS
from scipy.integrate import simpson
from scipy.optimize import least_squares

import kacflow
from kacflow import InputError
from kacflow.api.load import as_model
from kacflow.runs import folder

TIMES = np.array([0.4, 1.0])
# The second lies on the outline, where u = 1.
AT = {"x": np.array([0.5, 0.6, -0.1]), "y": np.array([0.3, 0.8, 0.7])}


def with_changes(name, changes):
    """A saved network, under a problem that has other outputs."""
    run = folder.load(RUNS / name)
    return as_model(replace(run, problem=run.problem.with_changes(changes)))


def central_difference(function, x, step=1e-5):
    return (np.asarray(function(x + step)) - np.asarray(function(x - step))) / (2 * step)


@pytest.fixture(scope="module")
def ring():
    """u_t = k·Δu on a mesh, with the output `loss`."""
    return kacflow.load(RUNS / "1-mesh")


@pytest.fixture(scope="module")
def start(ring):
    return 1 + 0.1 * ring.coordinates["x"]


@pytest.mark.slow
def test_it_gives_what_predict_gives_in_either_precision(ring, start):
    inputs = {"u": start, "k": 0.15}
    expected = ring.predict(ring.coordinates | inputs, times=TIMES, at=AT, fallback=False)
    for float64, dtype, tolerance in ((False, "f4", 2e-6), (True, "f8", 1e-13)):
        with jax.enable_x64(float64):
            found = jax.jit(lambda inputs: ring(inputs, TIMES, at=AT))(inputs)
        assert {name: values.shape for name, values in found.items()} == {"u": (2, 3), "loss": (2,)}
        assert found["u"][:, 1].tolist() == [1, 1]
        for name, values in found.items():
            assert values.dtype == dtype
            np.testing.assert_allclose(values, expected[name][0], rtol=tolerance)


def test_the_gradient_of_an_output_in_each_input_and_in_time(ring, start):
    tilt = ring.coordinates["y"] ** 2

    def loss(k, height, t):
        return ring({"u": start + height * tilt, "k": k}, t)["loss"]

    with jax.enable_x64(True):
        centre, steps = np.array([0.15, 0.05, 0.4]), 1e-6 * np.eye(3)
        batched = jax.jit(jax.vmap(jax.value_and_grad(lambda x: loss(*x))))
        values, gradients = map(np.asarray, batched(np.vstack([centre + steps, centre - steps])))
    assert np.abs(gradients).min() > 1e-4
    np.testing.assert_allclose(gradients.mean(0), (values[:3] - values[3:]) / 2e-6, rtol=1e-6)


def test_scipy_recovers_a_parameter_through_predict_with_default_differences(ring, start):
    def readings(k):
        inputs = ring.coordinates | {"u": start, "k": k}
        return ring.predict(inputs, times=TIMES, fallback=False)["loss"].ravel()

    measured = readings([0.18])
    fit = least_squares(lambda k: readings(k) - measured, [0.12])
    assert fit.x == pytest.approx([0.18], rel=1e-4)


def test_an_answer_does_not_depend_on_its_batch_beyond_rounding():
    model = kacflow.load(RUNS / "1-operator")
    u = decaying_sines(np.random.default_rng(0).random((40, 2)), even(16), [0])[:, 0]
    many, one = (model.predict({"x": even(16), "u": v}, times=1) for v in (u, u[:1]))
    np.testing.assert_allclose(one["u"], many["u"][:1], atol=2e-6)
    np.testing.assert_allclose(one["u_error"], many["u_error"][:1], rtol=1e-3)


def test_a_dirichlet_value_follows_its_history_and_nothing_passes_the_horizon():
    model = kacflow.load(RUNS / "1-history")
    air, times = 0.3 * model.coordinates["t"] ** 2, np.array([0.31, 1.2])
    found = jax.device_get(jax.jit(lambda air: model({"air": air}, times, at={"x": [0, 1]}))(air))
    assert found["u"][0, 0] == pytest.approx(20 + 0.3 * 0.31**2, rel=1e-6)
    assert found["far"][0] == pytest.approx(found["u"][0, 1], rel=1e-6)
    assert np.isnan([*found["u"][1], found["far"][1]]).all()


def test_a_batch_of_histories_never_passes_over_the_nodes(monkeypatch):
    model = kacflow.load(RUNS / "1-history")
    knots, asked = model.coordinates["t"], {"times": TIMES, "at": {"x": [0.5, 1]}}
    inputs = {"t": knots, "air": np.outer(np.linspace(-0.3, 0.3, 9), knots**2)}
    model.predict(inputs, fallback=False, **asked)
    monkeypatch.delattr("kacflow.models.decoder.LatentDecoder.field")
    monkeypatch.delattr("kacflow.inputs.batch.Inputs.channels")
    monkeypatch.setattr("kacflow.solvers.fem.scheme._FEMScheme.check_inputs", lambda *_: None)
    prediction = model.stream(inputs, fallback=False, **asked)
    found, summary = prediction.collect(), prediction.summary()
    np.testing.assert_allclose(found["far"], found["u"][..., 1], rtol=1e-12)
    np.testing.assert_allclose(summary["far_std"], found["far"].std(axis=0, ddof=1), rtol=1e-9)


def test_points_may_come_from_a_file_and_change_between_calls(tmp_path):
    model = kacflow.load(RUNS / "1-operator")
    nodes = model.coordinates["x"]
    inputs = {"u": decaying_sines(np.array([[0.3, 0.6]]), nodes, [0])[0, 0]}
    (tmp_path / "at.csv").write_text(f"x\n{nodes[3]}\n")

    def field(at):
        return np.asarray(model(inputs, 0.5, at=at)["u"])

    at_nodes, x = field(None), nodes[3:4].copy()
    assert field(tmp_path / "at.csv") == pytest.approx(at_nodes[3], abs=1e-6)
    assert field({"x": x}) == pytest.approx(at_nodes[3], abs=1e-6)
    x[0] = nodes[2]
    assert field({"x": x}) == pytest.approx(at_nodes[2], abs=1e-6)


def test_bad_arguments_are_refused(ring, start):
    inputs = {"u": start, "k": 0.15}
    for call, message in [
        (lambda: ring(inputs), "Give a time t"),
        (lambda: ring({"u": start}, 1), "lacks 'k'"),
        (lambda: ring(inputs | {"k": [0.1, 0.2]}, 1), "Use jax.vmap for a batch"),
        (lambda: ring(inputs, 1, at={"x": [0], "y": [0]}), "outside the domain"),
        (lambda: ring(inputs, 1, at={"x": [0.5], "Y": [0]}), "Did you mean 'y'"),
        (lambda: jax.jit(lambda at: ring(inputs, 1, at=at))(AT), "must be a constant"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def exported(model, path):
    kacflow.export(model, path)
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_an_export_has_the_outputs_beside_the_fields(ring, start, tmp_path):
    inputs = {"u": np.array([start, 2 - start], "f4"), "k": np.array([0.12, 0.18], "f4")}
    found = exported(ring, tmp_path / "u.stablehlo").call(inputs | {"t": np.ones(2, "f4")})
    expected = ring.predict(ring.coordinates | inputs, times=1, fallback=False)
    assert set(found) == {"u", "loss", "x", "y"}
    for name in ("u", "loss"):
        np.testing.assert_allclose(found[name], expected[name][:, 0], rtol=1e-5)


def test_one_solution_gives_its_integral_and_its_derivative():
    model, x = kacflow.load(RUNS / "1-solution"), np.linspace(0, 1, 401)

    def field(x):
        return model.predict({"x": x})["u"]

    with jax.enable_x64(True):
        found = jax.jit(model)({"x": x[1:-1]})
        assert set(jax.eval_shape(lambda: model({"x": 0.5}, outputs=False))) == {"u"}
    np.testing.assert_allclose(found["total"], np.full(399, simpson(field(x), x=x)), rtol=1e-7)
    np.testing.assert_allclose(found["slope"], central_difference(field, x[1:-1]), atol=1e-6)


@pytest.fixture(scope="module")
def cooling():
    outputs = {"heat": "integral(u)", "middle": "at(u, x=0.5)"}
    return with_changes("1-windows", {"outputs": outputs})


@pytest.mark.slow
def test_a_reduction_of_one_solution_follows_each_points_own_time(cooling):
    t, x = np.array([0.7, 0.2, 0.7, 0.9]), np.linspace(0, 1, 801)

    def heat(t):
        return simpson(cooling._network({"x": x, "t": t[:, None]})[..., 0], x=x)

    def weighted(t):
        found = cooling({"x": 0.5, "t": t})
        return found["heat"] @ np.arange(1.0, 5), found

    with jax.enable_x64(True):
        gradient, found = jax.jit(jax.grad(weighted, has_aux=True))(t)
    assert set(found) == {"u", "heat", "middle"}
    np.testing.assert_allclose(found["middle"], found["u"], rtol=1e-12)
    np.testing.assert_allclose(found["heat"], heat(t), rtol=1e-6)
    np.testing.assert_allclose(gradient, np.arange(1, 5) * central_difference(heat, t), rtol=1e-4)
    predicted = cooling.predict({"x": np.ones((2, 2)), "t": t.reshape(2, 2)})
    np.testing.assert_allclose(predicted["heat"].ravel(), heat(t), rtol=1e-6)


@pytest.mark.slow
def test_an_export_of_one_solution_has_its_outputs(cooling, tmp_path):
    points = {"x": np.ones(4), "t": np.array([0.7, 0.2, 0.7, 1])}
    function = exported(cooling, tmp_path / "u.stablehlo")
    with jax.enable_x64(True):
        found = function.call(points)
    expected = cooling.predict({name: values.reshape(2, 2) for name, values in points.items()})
    for name in ("heat", "middle"):
        np.testing.assert_allclose(found[name], expected[name].ravel(), rtol=1e-10)


def test_an_output_of_one_solution_may_use_its_unknowns():
    model = with_changes("1-unknown-function", {"outputs": {"a": "q", "b": "f", "c": "f_x"}})
    x, solution = np.array([0.01, 0.3, 0.52, 0.99]), model._network
    f = solution.unknowns.by_name["f"]

    def source(x):
        return f.decode(f.basis([x], (0,)) @ solution.unknown_values[f.indices])

    with jax.enable_x64(True):
        traced = jax.jit(model)({"x": x})
    for found in (traced, model.predict({"x": x})):
        np.testing.assert_allclose(found["a"], model.result["unknowns"]["q"]["value"], rtol=1e-9)
        np.testing.assert_allclose(found["b"], source(x), rtol=1e-9)
        np.testing.assert_allclose(found["c"], central_difference(source, x), rtol=1e-5)


@pytest.mark.slow
def test_an_output_with_no_finite_derivative_spoils_no_other_gradient():
    outputs = {"root": "where(u > 0, sqrt(u), 0)", "level": "mean(u)"}
    plain, model = (with_changes("1-operator", {"outputs": each}) for each in ({}, outputs))
    start = np.sin(2 * np.pi * model.coordinates["x"]) / 2

    def gradient(model, name):
        return jax.grad(lambda u: (model({"u": u}, 0.5)[name] ** 2).sum())(start)

    np.testing.assert_allclose(gradient(model, "u"), gradient(plain, "u"), atol=1e-6)
    assert np.isfinite(gradient(model, "level")).all()
    assert set(model({"u": start}, 0.5, outputs=False)) == {"u"}
    programs = (jax.jit(lambda u, m=m: m({"u": u}, 0.5)["u"]).lower(start) for m in (plain, model))
    assert len({program.as_text().count("sqrt") for program in programs}) == 1


@pytest.mark.slow
def test_the_gradient_of_a_maximum_is_the_same_in_either_mode_under_jit():
    model = with_changes("1-windows", {"outputs": {"peak": "maximum(u)"}})

    def peak(t):
        return model({"x": 0.3, "t": t})["peak"]

    reverse, forward = (jax.jit(mode(peak)) for mode in (jax.grad, jax.jacfwd))
    times = np.linspace(0.03, 0.97, 20).tolist()
    np.testing.assert_allclose([*map(reverse, times)], [*map(forward, times)], 1e-3, 1e-5)


def test_a_table_in_an_output_works_in_one_precision_after_the_other():
    table = {"values": {"x": [0, 0.5, 1], "w": [1, 2, 4]}, "of": ["x"]}
    model = with_changes("1-adam", {"outputs": {"weighted": "w*u"}, "parameters": {"w": table}})
    function = jax.jit(model)
    for x64 in (False, True, False):
        with jax.enable_x64(x64):
            found = function({"x": np.array([0.75])})
            np.testing.assert_allclose(found["weighted"], 3 * found["u"], rtol=1e-6)
