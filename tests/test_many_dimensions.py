"""Training, predicting and the other verbs on a domain with dimensions, against closed forms."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from problems import in_space, rms, uniform, walled
from scipy.special import erf
from scipy.stats import norm

import kacflow
from kacflow import InputError, Problem

POINTS = np.random.default_rng(0).uniform(80, 120, (40, 20))
TIMES = np.array([0, 0.5, 0.9])


def put(x, left, K, sigma, rho=0.3, r=0.03):
    """The put on a geometric mean, which is itself log-normal, with the time that is left."""
    drift = np.log(x).mean(axis=-1) + (r - sigma**2 / 2) * left
    spread = sigma * np.sqrt((rho + (1 - rho) / x.shape[-1]) * left)
    below = (np.log(K) - drift) / spread
    mean = np.exp(drift + spread**2 / 2)
    return np.exp(-r * left) * (K * norm.cdf(below) - mean * norm.cdf(below - spread))


def puts(inputs, x=POINTS):
    K, sigma = (np.reshape(inputs[name], (-1, 1, 1)) for name in ("K", "sigma"))
    return put(x, 1 - TIMES[:, None], K, sigma)


@pytest.fixture(scope="module")
def basket(tmp_path_factory):
    changes = {"parameters.rho": 0.3, "parameters.r": 0.03, "outputs.delta": "V_x[0]"}
    run = tmp_path_factory.mktemp("basket") / "run"
    kacflow.train(Problem.load("basket", changes), run, steps=1200)
    return kacflow.load(run)


@pytest.mark.slow
def test_a_basket_and_its_delta_are_right_within_their_stated_errors(basket):
    inputs = kacflow.sample(basket.problem, 60, seed=1)
    found, bump = basket.predict(inputs, times=TIMES, at={"x": POINTS}), 0.01 * np.eye(20)[0]
    delta = (puts(inputs, POINTS + bump) - puts(inputs, POINTS - bump)) / 0.02
    for name, exact, rtol, slack in (("V", puts(inputs), 5e-3, 4), ("delta", delta, 2e-2, 8)):
        gaps, stated = rms(found[name] - exact, axis=2), found[f"{name}_error"]
        assert rms(gaps) < rtol * rms(exact)
        assert np.mean(gaps <= stated) > 0.9
        assert np.median(stated / gaps) < slack
        assert basket.result["error"][name] == pytest.approx(rms(gaps), rel=0.6)
    assert found["trusted"].all()
    assert basket.result["classical_solves"] == 0


@pytest.mark.slow
def test_the_diagonal_and_the_final_value_are_right_too(basket):
    inputs = {"K": 100, "sigma": 0.3}
    found, diagonal = basket.predict(inputs, times=[*TIMES, 1]), np.linspace(80, 120, 21)
    exact = puts(inputs, np.outer(diagonal, np.ones(20)))
    assert (rms(found["V"][:, :3] - exact, axis=2) <= found["V_error"][:, :3]).all()
    np.testing.assert_allclose(found["V"][0, 3], np.maximum(100 - diagonal, 0), atol=1e-3)


@pytest.mark.slow
def test_the_model_function_is_differentiable_in_its_inputs(basket):
    def price(sigma):
        return basket({"K": 100.0, "sigma": sigma}, 0.5, at={"x": POINTS[:1]}, outputs=False)["V"][
            0
        ]

    vega = (put(POINTS[0], 0.5, 100, 0.301) - put(POINTS[0], 0.5, 100, 0.299)) / 0.002
    assert jax.grad(price)(0.3) == pytest.approx(vega, rel=0.05)


@pytest.mark.slow
def test_an_input_outside_the_family_is_not_trusted(basket):
    found = basket.predict({"K": [100, 150], "sigma": 0.3}, times=0, fallback=False)
    assert found["trusted"].tolist() == [True, False]
    assert np.isnan(found["V_error"][:, 0]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ({"K": 100}, {}, "lacks 'sigma'"),
        ({"K": 100, "sigma": 0.3, "x": POINTS}, {}, "'x'"),
        ({"K": 100, "sigma": 0.3}, {"times": 1.5}, "outside the domain"),
        ({"K": 100, "sigma": 0.3}, {"at": {"x": POINTS[:, :3]}}, r"needs \(points, 20\)"),
        ({"K": 100, "sigma": 0.3}, {"at": {"x": 2 * POINTS}}, "outside the domain"),
    ],
)
@pytest.mark.slow
def test_a_bad_question_is_refused(basket, inputs, options, cause):
    with pytest.raises(InputError, match=cause):
        basket.predict(inputs, **options)


@pytest.mark.slow
def test_points_come_from_a_table_with_just_their_components(basket, tmp_path):
    def answer(count):
        header = ",".join(f"x[{i}]" for i in range(count))
        rows = np.resize(POINTS[0], (1, count))
        np.savetxt(tmp_path / "at.csv", rows, delimiter=",", header=header, comments="")
        return basket.predict({"K": 100, "sigma": 0.3}, times=0, at=tmp_path / "at.csv")["V"].item()

    assert answer(20) == pytest.approx(put(POINTS[0], 1, 100, 0.3), rel=0.01)
    with pytest.raises(InputError, match=r"21 components of x, and needs those from x\[0\] to"):
        answer(21)


@pytest.mark.slow
def test_verify_finds_the_true_error(basket):
    inputs = {"K": [95, 110], "sigma": [0.2, 0.4]}
    prediction = basket.stream(inputs, times=TIMES, at={"x": POINTS[:8]})
    true = rms(prediction.collect()["V"] - puts(inputs, POINTS[:8]))
    assert prediction.verify(2)["V"]["error"] == pytest.approx(true, rel=0.3)


@pytest.mark.slow
def test_the_other_verbs(basket, tmp_path):
    outsider = {"K": [150], "sigma": [0.7]}
    found = basket.predict(outsider, times=TIMES, at={"x": POINTS[:4]})
    assert (rms(found["V"] - puts(outsider, POINTS[:4]), axis=2) <= found["V_error"]).all()
    assert found.notes["fallback"]["solver"] == "particles"

    inputs = dict(kacflow.sample(basket.problem, 6))
    scores = kacflow.evaluate(basket, inputs | {"x": POINTS, "t": TIMES, "V": puts(inputs)})
    true = rms(basket.predict(inputs, times=TIMES, at={"x": POINTS})["V"] - puts(inputs))
    assert scores["fields"]["V"]["error"] == pytest.approx(true)

    for name in ("own.csv", "own.nc"):
        basket.predict(inputs, times=TIMES, at={"x": POINTS[:7]}).save(tmp_path / name)
        assert (
            kacflow.evaluate(basket, tmp_path / name, inputs=inputs)["fields"]["V"]["error"] < 1e-9
        )

    assert kacflow.compare(basket)["solvers"]["particles"]["walkers"] > 1000
    kacflow.export(basket, tmp_path / "basket.stablehlo")
    function = jax.export.deserialize(bytearray((tmp_path / "basket.stablehlo").read_bytes()))
    answer = function.call(
        {"K": np.float32([100]), "sigma": np.float32([0.3]), "t": np.float32([0])}
    )
    np.testing.assert_allclose(
        answer["V"], basket.predict({"K": 100, "sigma": 0.3}, times=0)["V"][0], atol=1e-3
    )


def survival(x, time):
    """The chance that Brownian motion, with the Laplacian as its generator, stays in [-1, 1]^d."""
    images, width = np.arange(-6, 7)[:, None, None], np.sqrt(4 * np.reshape(time, (-1, 1)))
    terms = erf((x + 1 + 2 * images) / width) - erf((x - 1 + 2 * images) / width)
    return np.prod(np.sum((-1.0) ** images * terms / 2, axis=0), axis=1)


def exit_time(x, t):
    times = np.geomspace(1e-9, 2, 150)
    return np.trapezoid([time * survival(x, time) for time in times], np.log(times), axis=0)


def control(x, t):
    return np.sum(x**2, axis=1) / (1 + 8 * (1 - t)) + 7.5 * np.log1p(8 * (1 - t))


CUBE = {"dimensions": 10, "x": [-1, 1]}
PROBLEMS = {
    "gradient": (
        lambda: in_space("u_t + laplace(u) = 2*sum(u_x^2)", 30, final={"u": "sum(x^2)"}),
        control,
    ),
    "value": (
        lambda: in_space(
            "u_t = laplace(u) + 6*u*(1 - u)", 9, initial={"u": "(1 + exp(sum(x)/3))^-2"}
        ),
        lambda x, t: (1 + np.exp(x.sum(axis=1) / 3 - 5 * t)) ** -2,
    ),
    "potential": (
        lambda: in_space("u_t = 0.5*laplace(u) - sum(x^2)*u/8", 20, initial={"u": 1}),
        lambda x, t: np.cosh(t / 2) ** -10 * np.exp(-np.tanh(t / 2) * np.sum(x**2, axis=1) / 4),
    ),
    "drift": (
        lambda: in_space("u_t = laplace(u) - dot(x, grad(u))", 30, initial={"u": "sum(cos(2*x))"}),
        lambda x, t: np.cos(2 * x * np.exp(-t)[:, None]).sum(axis=1) * np.exp(2 * np.expm1(-2 * t)),
    ),
    "survival": (
        lambda: walled("u_t = laplace(u)/30", "u = 0", 1, CUBE),
        lambda x, t: survival(x, t / 30),
    ),
    "exit": (lambda: walled("laplace(u) = -1", "u = 0", domain=CUBE), exit_time),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_one_solution_is_right_within_its_stated_error(name):
    make, exact = PROBLEMS[name]
    model, rng = kacflow.train(problem := make(), steps=2000), np.random.default_rng(0)
    x, t = rng.uniform(-1, 1, (1000, len(problem.domain.axes))), rng.random(1000)
    found = model.predict({"x": x} | ({} if problem.domain.steady else {"t": t}))
    gaps = found["u"] - exact(x, t)
    assert rms(gaps) < 0.02 * exact(x, t).std()
    assert 0.6 * rms(gaps) < model.result["error"]["u"] < 3 * rms(gaps)
    assert np.mean(np.abs(gaps) <= found["u_error"]) > 0.88


@pytest.mark.slow
def test_simulate_solves_a_nonlinear_equation():
    equation = "u_t + laplace(u) = c*sum(u_x^2)"
    problem = in_space(equation, 30, final={"u": "sum(x^2)"}, parameters={"c": uniform(0, 1)})
    x = POINTS[:5, :1] / 200 * np.ones(30)
    found = kacflow.simulate(problem, {"c": 2}, times=0, at={"x": x}, tolerance="u=0.01")
    assert rms(found["u"] - control(x, 0)) <= found["u_error"] <= 0.02


@pytest.mark.slow
def test_a_released_run_keeps_its_method_when_it_trains_further(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "runs" / "1-hypercube", tmp_path / "run")
    before = kacflow.load(run)
    result = kacflow.train(run / "problem.toml", run, steps=41, resume=True).result
    assert (result["method"], result["resumed_from_step"]) == ("sampled-dimensions", 40)
    after, x = kacflow.load(run), np.random.default_rng(0).random((2000, 4))
    true = rms(after.predict({"x": x})["u"] - np.sum(x**2, axis=1))
    assert result["error"]["u"] == pytest.approx(true, rel=0.2)
    (old,), (new,) = (model._network.trial_functions for model in (before, after))
    assert list(map(float, new.lifts + new.factors)) == pytest.approx(
        list(map(float, old.lifts + old.factors))
    )


@pytest.mark.slow
def test_a_run_resumes_and_stops_at_a_tolerance(tmp_path):
    problem = in_space("u_t = laplace(u)", 5, initial={"u": "cos(sum(x)/2)"})
    kacflow.train(problem, tmp_path / "run", steps=20)
    result = kacflow.train(
        problem, tmp_path / "run", steps=5000, tolerance="1%", resume=True
    ).result
    assert (result["status"], result["resumed_from_step"]) == ("tolerance", 20)
    assert result["tolerance_met"]
