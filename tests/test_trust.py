"""An operator's promise: who is inside the family, what outputs' errors cover, and failed fits."""

import json
import signal

import numpy as np
import pytest
from problems import TAU, decaying_sines, even, periodic, rms, walled
from released_runs import RUNS, uniform

import kacflow
from kacflow import FailureWarning, Problem, SolveError
from kacflow.api.setup import TrainingSetup
from kacflow.estimators.operators.membership import distance_to_family, out_of_range
from kacflow.inputs.batch import Inputs
from kacflow.inputs.user_arrays import resample_inputs
from kacflow.methods.operators import feynman_kac
from kacflow.methods.operators.method import OperatorTask

X = even(128)


def test_a_weight_just_outside_its_range_is_not_trusted():
    heights = np.array([[0.5, 0.001], [0.999, 0.5], [0.5, -0.03], [1.03, 0.5]])
    exact = decaying_sines(heights, X, np.array([0, 1]))
    solution = kacflow.load(RUNS / "1-operator").predict({"x": X, "u": exact[:, 0]}, times=1)
    assert solution["trusted"].tolist() == [True, True, False, False]
    assert (rms(solution["u"][:, 0] - exact[:, 1], -1) <= solution["u_error"][:, 0]).all()


BUMPS = periodic(
    "u_t = 0.01*u_xx",
    "a*exp(-((x - c)/0.08)^2) + g/10",
    parameters={
        "a": {"random": "log_uniform", "low": 0.2, "high": 0.8},
        "c": uniform(0.35, 0.65),
        "g": {"random": "sines", "modes": 2},
    },
)


def test_a_field_that_stands_for_its_parameters_is_fitted_to_them():
    def bump(a, c, width=0.08, wave=0.05):
        return a * np.exp(-(((X - c) / width) ** 2)) + wave * np.sin(2 * TAU * X)

    pairs = np.random.default_rng(0).uniform([0.2, 0.35], [0.8, 0.65], (40, 2))
    samples = [*(bump(*pair) for pair in pairs), bump(0.8, 0.65, wave=0.1)]
    others = [bump(0.83, 0.5), bump(0.5, 0.66), bump(0.5, 0.5, 0.085), bump(0.5, 0.5, wave=-0.01)]
    inputs = resample_inputs(BUMPS, {"x": X, "u": np.array(samples + others)}).inputs
    distances = distance_to_family(inputs, (64,))
    assert distances[:-4].max() < 1e-4
    assert distances[-4:].min() > 1e-2


@pytest.mark.parametrize(
    "initial", ["a*sin(2*pi*(x + b)) + c*sin(4*pi*(x + d))", "where(abs(x - b) < 0.1 + c/5, a, d)"]
)
@pytest.mark.slow
def test_samples_are_found_past_local_minima_and_jumps(initial):
    problem = periodic("u_t = u_xx", initial, parameters=dict.fromkeys("abcd", uniform(0, 1)))
    samples = Inputs.sample(problem, (64,), 24, np.random.default_rng(5)).initial((64,))[:, 0]
    assert distance_to_family(Inputs(problem, 24, {"u": samples}), (64,)).max() < 2e-3


def test_a_number_that_only_shapes_the_start_has_a_range_too():
    arrays = {"x": X, "g": 0 * X, "a": [0.5, 0.81, 0.5], "c": [0.5, 0.5, 0.34]}
    assert out_of_range(resample_inputs(BUMPS, arrays).inputs).tolist() == [False, True, True]


@pytest.mark.slow
def test_the_stated_error_grows_towards_the_edge_of_a_gaussian_family():
    family = {"random": "gaussian", "std": 0.3, "length": 0.3}
    problem = periodic("u_t = -u^3", family, training={"grid": 16})
    inputs = kacflow.sample(problem, 200, seed=1)
    start = 1.8 * inputs["u"]
    solution = kacflow.train(problem, steps=400).predict(
        {"x": inputs["x"], "u": start}, times=1, fallback=False
    )
    gaps = rms(solution["u"][:, 0] - start / np.sqrt(1 + 2 * start**2), -1)
    assert solution["trusted"].mean() > 0.5
    assert np.mean((gaps <= solution["u_error"][:, 0])[solution["trusted"]]) >= 0.9


@pytest.mark.slow
def test_a_trace_that_the_equation_amplifies_is_out_of_distribution():
    parameters = {"a": uniform(0.2, 0.8)}
    problem = periodic(
        "u_t = 0.001*u_xx + 10*u*(1 - u)", "a*exp(-((x - 0.5)/0.05)^2)", parameters=parameters
    )
    bump = 0.5 * np.exp(-(((X - 0.5) / 0.05) ** 2))
    solution = kacflow.train(problem, steps=300).predict(
        {"x": X, "u": np.array([bump, bump + 1e-4])}, times=1
    )
    assert solution["trusted"].tolist() == [True, False]
    assert solution["u_error"].max() < 0.1
    # Far from the bump, the trace grows by the logistic law.
    assert solution["u"][1, 0, 0] == pytest.approx(1 / (1 + 9999 * np.exp(-10)), rel=1e-2)


@pytest.mark.slow
def test_a_pulse_at_a_random_time_is_learnt_from_rest():
    equation = "u_t = 0.05*u_xx + where(t0 < t < t0 + 0.01, 100, 0)*cos(pi*x)"
    problem = walled(equation, "dn(u) = 0", 0, parameters={"t0": uniform(0.2, 0.8)})
    starts, rate = np.linspace(0.3, 0.48, 10), 0.05 * np.pi**2
    solution = kacflow.train(problem, steps=400).predict({"t0": starts}, times=0.5)
    heights = 100 * np.exp(-rate * (0.5 - starts)) * np.expm1(0.01 * rate) / rate
    errors = rms(solution["u"][:, 0] - np.outer(heights, np.cos(np.pi * solution["x"])), -1)
    assert errors.max() < 0.02
    assert np.mean(errors <= solution["u_error"][:, 0]) >= 0.8


def test_outputs_are_covered_around_a_switch_and_through_a_threshold():
    problem = walled(
        "u_t = 0.1*u_xx + where(t < 0.4, q, 0)*sin(pi*x)",
        "u = 0",
        0,
        parameters={"q": uniform(1, 4)},
        outputs={"middle": "at(u, x=0.5)", "hot": "mean(where(u > 0.6, 1, 0))"},
        training={"width": 32},
    )
    q, t, rate = np.linspace(1, 4, 60)[:, None], np.array([0.399, 0.401, 0.8]), 0.1 * np.pi**2
    solution = kacflow.train(problem, steps=600).predict({"q": q[:, 0]}, times=t)
    middle = q / rate * (np.exp(-rate * np.maximum(t - 0.4, 0)) - np.exp(-rate * t))
    exact = {"middle": middle, "hot": 2 / np.pi * np.arccos(np.minimum(0.6 / middle, 1))}
    for name, truth in exact.items():
        stated = solution[f"{name}_error"]
        assert np.mean(np.abs(solution[name] - truth) <= stated, axis=0).min() >= 0.9
        assert np.median(stated) < 0.03


def test_a_threshold_in_a_classical_solve_has_its_quadratures_error():
    outputs = {"hot": "mean(where(u > 0.1, 1, 0))"}
    solution = kacflow.simulate(walled("u_xx = -1", "u = 0", outputs=outputs))
    assert abs(solution["hot"].item() - 0.2**0.5) <= solution["hot_error"].item() < 2e-3


def test_a_failed_fit_is_saved_and_exits_3(command):
    status, output, messages = command("train", "diffusion", "-o", "run", "--steps", 1)
    assert status == 3
    assert "The fit failed" in messages
    assert "several times the --steps" in messages
    assert "Failed" in output
    assert kacflow.load("run").result["error_share"]["u"] > 0.2
    with pytest.warns(FailureWarning, match="The fit failed"):
        kacflow.train("diffusion", "run", steps=2, resume=True)


def test_no_relative_error_has_a_denominator_of_zero(command, tmp_path):
    """The second field is rightly zero, and so is one output."""
    (tmp_path / "p.toml").write_text(
        """
        fields = ["u", "v"]
        equations = ["u_xx = -q", "v_xx = v"]
        domain = { x = [0, 1] }
        parameters = { q = { random = "uniform", low = 1, high = 3 } }
        boundary = { outline = ["u = 0", "v = 0"] }
        outputs = { total = "integral(u)", none = "at(u_x, x=0.5)" }
        """
    )
    status, output, _ = command("train", "p.toml", "-o", "run", "--steps", 200, "--json")
    result = json.loads(output)
    assert status == 0
    assert result["error_share"]["v"] is result["relative_l2"]["v"] is None
    assert result["error_share"]["none"] is result["relative_l2"]["none"] is None
    between_inputs = np.std(np.linspace(1, 3, 1001) / 12)
    assert result["error_share"]["total"] == pytest.approx(
        result["error"]["total"] / between_inputs, rel=0.15
    )


def test_evaluate_and_verify_divide_by_the_change_from_the_start():
    model, times = kacflow.load(RUNS / "1-operator"), np.array([0, 0.05, 0.1])
    exact = decaying_sines(np.random.default_rng(0).random((8, 2)), even(16), times)
    inputs = {"x": even(16), "u": exact[:, 0]}
    relative = rms(model.predict(inputs, times=times)["u"] - exact) / rms(exact - exact[:, :1])
    scored = kacflow.evaluate(model, {"x": even(16), "t": times, "u": exact})
    assert scored["fields"]["u"]["error_share"] == pytest.approx(relative, rel=1e-6)
    verified = model.stream(inputs, times=times).verify(8)
    assert verified["u"]["error_share"] == pytest.approx(relative, rel=1e-3)


SHOCKS = periodic(
    "u_t + u*u_x = 0.004*u_xx",
    "c + a*sin(2*pi*x)",
    horizon=0.5,
    parameters={"a": uniform(0.6, 1), "c": uniform(-0.5, 0.5)},
)


@pytest.mark.slow
def test_shocks_are_learnt_by_default_and_conserved(tmp_path):
    result = kacflow.train(SHOCKS, tmp_path / "run", steps=500).result
    assert (result["network"], result["targets"]["solver"]) == ("hopf-lax", "spectral")
    a, c = np.random.default_rng(0).uniform([0.6, -0.5], [1, 0.5], (12, 2)).T
    x, y = even(256)[:, None], np.linspace(-1.5, 2.5, 4001)
    solution = kacflow.load(tmp_path / "run").predict({"x": x[:, 0], "a": a, "c": c}, times=0.5)
    potential = np.outer(c, y) - np.outer(a, np.cos(TAU * y)) / TAU
    potential = potential[:, None] + (x - y) ** 2
    weights = np.exp((potential.min(axis=-1, keepdims=True) - potential) / 0.008)
    gaps = rms(solution["u"][:, 0] - 2 * (x[:, 0] - weights @ y / weights.sum(axis=-1)), -1)
    assert gaps.max() < 0.01
    assert np.mean(gaps <= solution["u_error"][:, 0]) >= 0.9
    np.testing.assert_allclose(solution["u"][:, 0].mean(axis=-1), c, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "scheme"), [("burgers", "spectral"), ("navier-stokes", "feynman-kac")]
)
def test_only_a_drift_with_no_divergence_takes_the_feynman_kac_step(name, scheme):
    assert feynman_kac.target_scheme(Problem.load(name)).name == scheme


def test_targets_that_are_measured_to_be_wrong_are_refused():
    setup = TrainingSetup.of(Problem.load("diffusion", {"training.steps": 1}), 0)
    setup.pilot.reference.error[:] = 1
    with pytest.raises(SolveError, match="nothing was trained"):
        setup.method.plan(OperatorTask(setup.pilot, setup.budget, setup.rng("method")))


@pytest.mark.slow
def test_sigterm_keeps_a_calibrated_model(tmp_path):
    def terminate(progress):
        if progress.activity == "training" and progress.steps > 100:
            signal.raise_signal(signal.SIGTERM)

    kacflow.train("diffusion", tmp_path / "run", steps=3000, progress=terminate)
    result = kacflow.load(tmp_path / "run").result
    assert (result["status"], result["steps"] < 3000) == ("interrupted", True)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
