"""Rough, measured and long histories, against Fourier series."""

import math

import jax
import numpy as np
import pytest
from problems import rms, uniform, walled
from scipy.optimize import brentq

import kacflow
from kacflow import InputError, Problem
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.solvers import default_scheme
from kacflow.solvers.fem.convolution import solves_by_convolution
from kacflow.solvers.fem.superposable import continues_past_span
from kacflow.solvers.solver import Resolution, Solver

ROUGH = {"random": "gaussian", "of": ["t"], "std": 1, "length": 0.01, "smoothness": 0.5}
X = np.linspace(0, 1, 201)


def lagged(t, values, rates, times):
    """(times, rates): the solution of z' = -rate·z + h' from z = h(0), where h is straight."""
    found = []
    for time in times:
        ends = np.append(t[t < time], time)
        lengths, slopes = np.diff(ends), np.diff(np.interp(ends, t, values)) / np.diff(ends)
        decays = np.exp(-np.outer(rates, time - ends[1:])) * -np.expm1(-np.outer(rates, lengths))
        found.append(values[0] * np.exp(-rates * time) + decays @ slopes / rates)
    return np.array(found)


def total(t, values, times):
    ends = (np.append(t[t < time], time) for time in times)
    return np.array([np.trapezoid(np.interp(each, t, values), each) for each in ends])


def closed_slab(t, flux, k, times):
    """(times, X): u_t = k·u_xx from 0, with the flux coming in at x = 0 and none at x = 1."""
    waves = np.pi * np.arange(1, 300)
    settled = np.outer(np.interp(times, t, flux), (1 - X) ** 2 / 2 - 1 / 6)
    lag = 2 * lagged(t, flux, k * waves**2, times) / waves**2 @ np.cos(np.outer(waves, X))
    return total(t, flux, times)[:, None] + (settled - lag) / k


def as_interpolated(t, values, parts=16):
    """The product's own reading of samples, on so many knots that it is straight between them."""
    fine = np.linspace(t[0], t[-1], parts * (len(t) - 1) + 1)
    return fine, TimeSeries(t, values[None]).at(fine)[0]


def marched(problem, t, values, times, steps, nodes=129, rtol=1e-5):
    inputs = Inputs(problem, 1, {}, {"q": TimeSeries(t, values[None])})
    solver = Solver(default_scheme(problem), problem, find_feature_scales(inputs), rtol)
    shape = inputs.discretisation.fit_shape((nodes,) * inputs.discretisation.ndim)
    solution = solver.march(inputs, np.array(times), Resolution(shape, steps)).solution
    return solution.coefficients[0, :, 0], inputs.discretisation.points(shape).meshgrid()


def test_a_convolution_is_exact_for_a_rough_wall_value_that_starts_with_a_jump():
    problem = walled("u_t = u_xx", {"x_min": "u = q", "x_max": "u = 0"}, 0, parameters={"q": ROUGH})
    t, times, waves = np.linspace(0, 1, 51), [0.013, 0.5, 1.0], np.pi * np.arange(1, 300)
    values = 2 + np.random.default_rng(0).standard_normal(len(t))
    assert solves_by_convolution(problem)
    answer, at = marched(problem, t, values, times, 24)
    fine = as_interpolated(t, values, 100)
    lag = 2 * lagged(*fine, waves**2, times) / waves @ np.sin(np.outer(waves, at["x"]))
    assert rms(answer - np.outer(np.interp(times, *fine), 1 - at["x"]) + lag) < 5e-5


@pytest.mark.parametrize("axes", ["xy", "xyz"])
def test_a_convolution_answers_a_source_on_a_periodic_box(axes):
    domain = {axis: [0, 1] for axis in axes} | {"t": [0, 1], "periodic": list(axes)}
    problem = Problem(
        fields=["u"],
        equations=["u_t = 0.1*laplace(u) + q*(1 + cos(2*pi*x))"],
        domain=domain,
        parameters={"q": ROUGH},
        initial={"u": 0},
    )
    t, times, rate = np.linspace(0, 1, 201), [0.4, 1.0], np.array([0.4 * np.pi**2])
    values = np.random.default_rng(0).standard_normal(len(t))
    answer, at = marched(problem, t, values, times, 64, nodes=12, rtol=1e-3)
    fine = as_interpolated(t, values)
    wave = (np.interp(times, *fine) - lagged(*fine, rate, times)[:, 0]) / rate
    exact = [a + b * np.cos(2 * np.pi * at["x"]) for a, b in zip(total(*fine, times), wave)]  # noqa: B905
    assert rms(answer - np.array(exact)) < 0.01 * rms(exact)


def test_time_steps_that_pass_over_knots_do_not_alias_them():
    # With v = u + u²/2, it is the closed slab's equation.
    equation, boundary = "(1 + u)*u_t = div((1 + u)*grad(u))", "(1 + u)*dn(u) = q"
    problem = walled(
        equation, {"x_min": boundary, "x_max": "dn(u) = 0"}, 0, parameters={"q": ROUGH}
    )
    t = np.linspace(0, 1, 257)
    values = np.random.default_rng(0).standard_normal(len(t))
    answer, at = marched(problem, t, values, [1.0], 16, nodes=33)
    stored = np.trapezoid(answer[0] + answer[0] ** 2 / 2, at["x"])
    assert stored == pytest.approx(total(*as_interpolated(t, values), [1.0])[0], abs=3e-4)


@pytest.mark.parametrize(
    ("source", "continues"),
    [
        ("q^2 + sin(3*t) + where(t > 2, 1, 0)", True),
        ("q + sin(t^2)", False),
        ("q + 1/(3 - t)", False),
        ("q*u", False),
        ("q - u^3", False),
    ],
)
def test_which_equations_are_answered_past_the_span(source, continues):
    problem = walled(f"u_t = u_xx + {source}", "u = 0", 0, parameters={"q": ROUGH})
    assert continues_past_span(problem) == continues


@pytest.fixture(scope="module")
def slab(tmp_path_factory):
    boundary = {"x_min": "k*dn(u) = q", "x_max": "dn(u) = 0"}
    parameters = {"q": ROUGH | {"length": 0.2, "smoothness": 2.5}, "k": uniform(0.02, 0.2)}
    folder = tmp_path_factory.mktemp("slab") / "run"
    kacflow.train(walled("u_t = k*u_xx", boundary, 0, parameters=parameters), folder, steps=1)
    return kacflow.load(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spans", "mean", "amplitude", "accuracy"),
    [(1, 0, 2, 1e-3), (60, 1, 1, 1e-4)],
)
def test_a_linear_model_is_trusted_under_any_history(slab, spans, mean, amplitude, accuracy):
    t, times = np.linspace(0, spans, 60 * spans + 1), spans * np.array([0.21, 0.5, 0.83, 1])
    k, rng = np.geomspace(0.02, 0.2, 4), np.random.default_rng(0)
    q = mean + amplitude * np.sin(rng.uniform(1, 15, (4, 1)) * t)
    answer = slab.predict({"t": t, "q": q, "k": k}, times=times, at={"x": X}, fallback=False)
    pairs = zip(q, k, strict=True)
    exact = np.array([closed_slab(*as_interpolated(t, h, 8), each, times) for h, each in pairs])
    errors = rms(answer["u"] - exact, axis=-1)
    assert answer["trusted"].all()
    assert np.mean(errors <= answer["u_error"]) > 0.9
    assert rms(answer["u_error"]) < 3 * accuracy * rms(exact)


@pytest.mark.slow
def test_a_stream_carries_a_history_long_past_the_span():
    boundary = {"x_min": "u = q", "x_max": "dn(u) = 0"}
    parameters = {"q": ROUGH | {"length": 0.1, "smoothness": 2.5}, "v": uniform(1.5, 3)}
    problem = walled("u_t + v*u_x = 0.03*u_xx", boundary, 0, parameters=parameters)
    t, x, v = np.linspace(0, 8, 1601), np.linspace(0, 0.7, 30), np.array([1.7, 2.8])
    inputs = {"t": t, "q": np.tile(np.sin(5 * t), (2, 1)), "v": v}
    answer = kacflow.train(problem, steps=1).predict(inputs, times=[8], at={"x": x}, fallback=False)
    exact = np.exp(40j + np.outer(v - np.sqrt(v**2 + 0.6j), x) / 0.06).imag
    assert answer["trusted"].all()
    assert (rms(answer["u"][:, 0] - exact, axis=-1) <= answer["u_error"][:, 0]).all()
    assert answer["u_error"].max() < 5e-3


@pytest.mark.slow
def test_a_history_in_other_units_is_not_trusted(slab):
    t = np.linspace(0, 1, 61)
    assert not slab.predict({"t": t, "q": 1000 * np.sin(t), "k": 0.1}, fallback=False)["trusted"]


@pytest.mark.slow
def test_the_stated_error_covers_straight_lines_between_rough_samples(slab):
    t, times = np.linspace(0, 1, 101), [0.3, 0.605, 1.0]
    q = np.random.default_rng(0).standard_normal((8, 21)).repeat(5, axis=1)[:, :101]
    answer = slab.predict({"t": t, "q": q, "k": 0.1}, times=times, at={"x": X}, fallback=False)
    errors = rms(answer["u"] - [closed_slab(t, each, 0.1, times) for each in q], axis=-1)
    assert np.all(errors <= answer["u_error"])
    assert np.median(answer["u_error"] / errors) < 4


@pytest.mark.slow
def test_the_model_function_goes_on_as_long_as_its_history(slab):
    t = np.linspace(0, 30, 7)

    def answer(q, time=25.0):
        return slab({"t": t, "q": q, "k": 0.1}, time, at={"x": X})["u"]

    assert rms(answer(1 + t) - closed_slab(t, 1 + t, 0.1, [25])) < 1e-4 * rms(answer(1 + t))
    assert np.isnan(answer(1 + t, 31.0)).all()
    # Heat is conserved, so the weights of the samples add up to the time.
    weights = jax.grad(lambda q: jax.numpy.trapezoid(answer(q), X))(np.ones(7))
    assert weights.sum() == pytest.approx(25, rel=1e-3)
    longer = np.ones(3 * len(slab.coordinates["t"]))
    continued = slab({"q": longer, "k": 0.1}, 2.5, at={"x": X})["u"]
    assert rms(continued - closed_slab(t, np.ones(7), 0.1, [2.5])) < 1e-3


def recorded(tmp_path, text, **keys):
    (tmp_path / "q.csv").write_text(text)
    family = {"random": "samples", "of": ["t"], "file": str(tmp_path / "q.csv")} | keys
    return walled("u_t = u_xx + q", "u = 0", 0, parameters={"q": family})


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("time,q_a,q_b,volts\n0,1,4,9\n0.5,2,5,9\n1,3,,9\n", {}),
        ("t;run 1;run 2\n0;1;4\n0,5;2;5\n1;3;\n", {}),
        (
            "t,city,hill\n0,1,4\n30,2,5\n60,3,\n",
            {"columns": ["city", "hill"], "scale": {"t": 1 / 60}},
        ),
        ("sample,t,q\na,0,1\na,1,3\nb,7,4\nb,7.5,5\n", {}),
        ("Trip ID,t,q\na,0,1\na,1,3\nb,7,4\nb,7.5,5\n", {}),
        (",t,run 1,run 2\n0,0,1,4\n1,0.5,2,5\n2,1,3,\n", {}),
        ("t,run 1,run 2,note\n0,1,4,cold\n0.5,2,5,\n1,3,,end\n", {}),
        ("t,q,q.1\n0,1,4\n0.5,2,5\n1,3,\n", {}),
        ("time,q_1,time_2,q_2\n0,1,7,4\n1,3,7.5,5\n", {}),
        ("time,q,time.1,q.1\n0,1,0,4\n0.5,2,0.5,5\n1,3,,\n", {}),
        ("t1 (s),run 1,t2 (s),run 2\n0,1,0,4\n1,3,0.5,5\n", {"scale": {"t": 1}}),
    ],
)
def test_recordings_may_be_side_by_side_or_of_different_lengths(tmp_path, text, keys):
    family = recorded(tmp_path, text, **keys).random["q"].family
    np.testing.assert_allclose(family.coordinates["t"], [0, 0.5, 1])
    np.testing.assert_allclose(family.values, [[1, 2, 3], [4, 5, 4]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,q_a,q_b\n0,1,4\n0.5,2,\n1,3,6\n", "line 3: 'q_b' is missing"),
        ("t,city,hill\n0,1,4\n1,3,6\n", "columns = "),
        ("sample,t,q\na,0,1\na,1,3\nA,2,4\n", "misspelt"),
    ],
)
def test_a_faulty_table_of_recordings_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        recorded(tmp_path, text)


def test_a_column_that_numbers_the_rows_labels_no_recordings(tmp_path):
    family = recorded(tmp_path, "sample,t,q\n1,0,1\n2,0.5,2\n3,1,4\n").random["q"].family
    np.testing.assert_allclose(family.values, [[1, 2, 4]])


def test_a_recording_may_start_late_and_be_listed_by_the_parameter_s_name(tmp_path):
    problem = recorded(tmp_path, "t,q\n500,3\n500.5,3\n501,3\n", columns=["q"])
    np.testing.assert_allclose(kacflow.sample(problem, 2)["q"], 3)


def test_one_long_recording_gives_a_family_of_its_stretches(tmp_path):
    t = np.linspace(0, 20, 801)
    rows = "".join(f"{a},{b}\n" for a, b in zip(t, 1 + np.sin(t**2 / 10), strict=True))
    problem = recorded(tmp_path, f"t,q\n{rows}")
    values = Inputs.sample(problem, (9,), 400, np.random.default_rng(0)).histories["q"].values
    assert values.shape == (400, 41)
    assert values.min() >= 0
    assert values.std() == pytest.approx(np.sin(t**2 / 10).std(), rel=0.15)


def particle(t, current, diffusivity, times):
    """The example's charge and surface value, by the series for a sphere."""
    ends = ((n * math.pi + 1e-9, (n + 0.5) * math.pi) for n in range(1, 300))
    roots = np.array([brentq(lambda m: math.sin(m) - m * math.cos(m), *each) for each in ends])
    flux, radius = -current / 96485 / 31000, 5e-6
    charge = 0.9 + 3 / radius * total(t, flux, times)
    lag = lagged(t, flux, diffusivity * (roots / radius) ** 2, times) @ (2 / roots**2)
    return charge, charge + radius / diffusivity * (np.interp(times, t, flux) / 5 - lag)


@pytest.mark.parametrize("trained", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_drive_cycle_example_matches_the_series_for_a_sphere(trained):
    problem = Problem.load("drive-cycle")
    cycles = problem.random["current"].family.values
    current = np.concatenate([cycles[1, :-1], cycles[0, :-1], cycles[2]])  # three spans
    t, times = 2.0 * np.arange(len(current)), [700, 2000, 3600]
    inputs = {"t": t, "current": current, "D": 3e-14}
    if trained:
        answer = kacflow.train(problem, steps=1).predict(inputs, times=times, fallback=False)
    else:
        answer = kacflow.simulate(problem, inputs, times=times)
    charge, surface = particle(*as_interpolated(t, current, 4), 3e-14, times)
    assert answer["trusted"].all()
    np.testing.assert_allclose(answer["charge"][0], charge, atol=1e-5)
    assert np.all(np.abs(answer["surface"][0] - surface) < answer["surface_error"][0] + 2e-6)
    assert answer["surface_error"].max() < 1e-3
