"""Networks that run on a user's finer or uneven points, against closed forms."""

from pathlib import Path

import jax
import numpy as np
import pytest
from problems import TAU, decaying_sines, even, periodic, rms, walled

import kacflow
from kacflow import InputError
from kacflow.inputs.resampling import axis_matrix
from kacflow.models.rollout import advect_and_damp

RUNS = Path(__file__).parent / "runs"
SINES = {"random": "sines", "modes": 3}
HEIGHTS = np.random.default_rng(0).uniform(0.1, 0.9, (40, 3))


def arccos_grid(size):
    """The MCNP paper's uneven grid. Of 128 points, its last gap is 10 cells wide."""
    return 1 - 2 / np.pi * np.arccos(even(size))


def test_twelve_modes_are_carried_across_the_gap_of_the_papers_grid():
    x, heights = arccos_grid(128), np.ones((1, 12))
    given, wanted = (decaying_sines(heights, at, [0])[0, 0] for at in (x, even(128)))
    np.testing.assert_allclose(axis_matrix(x, even(128), True, 64, "x") @ given, wanted, atol=1e-9)


def test_points_may_come_in_any_order_and_repeat_the_period():
    x = np.random.default_rng(0).permutation(np.linspace(0, 1, 17))
    matrix = axis_matrix(x, even(8), True, 4, "x")
    np.testing.assert_allclose(matrix @ np.cos(TAU * x), np.cos(TAU * even(8)), atol=1e-12)


def test_a_spline_between_walls_converges_at_fourth_order():
    def error(size):
        x, targets = 2 ** np.linspace(0, 1, size + 1) - 1, np.linspace(0.2, 0.8, 301)
        return rms(axis_matrix(x, targets, False, 0, "x") @ np.sin(5 * x) - np.sin(5 * targets))

    assert np.log2(error(80) / error(160)) == pytest.approx(4, abs=0.15)


def test_a_wave_is_damped_on_a_finer_grid_as_on_the_grid_of_training():
    wave = np.sin(TAU * 2 * even(32))[None]
    damped = advect_and_damp(wave, [None], np.array([[1.0, 0]]), (0,), True, [32 / 8])
    np.testing.assert_allclose(damped, np.exp(-2 * 0.5**2) * wave, atol=1e-6)


@pytest.mark.parametrize("x", [even(128), arccos_grid(128)], ids=["finer", "uneven"])
@pytest.mark.slow
def test_a_saved_fno_starts_from_the_users_own_values(x):
    """The ripple is too short for the grid of training, so resampling drops it."""
    model, start = kacflow.load(RUNS / "2-fno"), np.sin(TAU * x) + 0.2 * np.sin(TAU * 19 * x)
    numbers = dict.fromkeys(model.problem.scalar_inputs, 0.07)
    inputs, options = {"x": x, "u": start, **numbers}, {"times": 0, "fallback": False}
    assert rms(model.predict(inputs, **options)["u"] - start) > 0.1
    assert rms(model.predict(inputs, native=True, **options)["u"] - start) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("run", ["2-fno", "1-fno-walls", "2-two-step"])
def test_at_the_nodes_of_training_nothing_changes(run):
    model = kacflow.load(RUNS / run)
    inputs = kacflow.sample(model.problem, 2)
    usual, native = (
        model.predict(inputs, at=model.coordinates, fallback=False, native=n) for n in (False, True)
    )
    np.testing.assert_allclose(native["u"], usual["u"], atol=1e-5)


@pytest.fixture(scope="module")
def decay():
    """An FNO with one mode, so that it learns this pointwise equation pointwise."""
    problem = periodic("u_t = -u", SINES, training={"grid": 8, "modes": 1, "width": 4})
    return kacflow.train(problem, steps=2000, method="pino")


@pytest.mark.slow
@pytest.mark.parametrize("x", [even(128), arccos_grid(128)], ids=["finer", "uneven"])
def test_an_fno_keeps_detail_that_resampling_loses(decay, x):
    start = decaying_sines(HEIGHTS[:1], x, [0])[0, 0] + 0.5 * np.sin(TAU * 9 * x)
    exact, options = np.exp(-0.5) * start, {"times": 0.5, "fallback": False}
    resampled = decay.predict({"x": x, "u": start}, **options)["u"][0, 0]
    native = decay.predict({"x": x, "u": start}, native=True, **options)["u"][0, 0]
    assert rms(resampled - exact) > 0.3 * rms(exact)
    assert rms(native - exact) < 0.03 * rms(exact)


@pytest.mark.slow
def test_the_model_function_runs_there_too_and_is_differentiable(decay):
    x = arccos_grid(48)
    start = np.sin(TAU * x) + np.sin(TAU * 9 * x)
    answer, slope = jax.jit(
        lambda u: jax.jvp(
            lambda u: decay({"u": u}, 0.5, at={"x": x}, native=True)["u"], (u,), (2 * u,)
        )
    )(start)
    assert rms(answer - np.exp(-0.5) * start) < 0.02
    assert rms(slope - 2 * np.exp(-0.5) * start) < 0.04


@pytest.mark.parametrize(
    ("run", "at", "message"),
    [
        ("2-mcnp-unet", {"x": even(64)}, "only on the nodes.*--network fno"),
        ("1-deeponet", {"x": even(64)}, "not `pod`"),
        ("1-fno-flow", {"x": even(64), "y": even(64)}, "scattered"),
        ("2-fno", {"x": even(64) / 2}, "leave 5.% of the domain"),
        ("2-fno", {"x": arccos_grid(4096)}, "at most 2048 points"),
    ],
)
def test_what_cannot_run_there_is_refused(run, at, message):
    model = kacflow.load(RUNS / run)
    inputs = dict(model.coordinates)
    for name, declared in model.problem.random.items():
        inputs[name] = np.full([len(inputs[axis]) for axis in declared.axes], 0.05)
    with pytest.raises(InputError, match=message):
        model.stream(inputs, at=at, native=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "network", "steps"),
    [("mcnp", "fno", 3000), ("supervised", "fno", 600), ("two-step", "deeponet", 600)],
)
def test_the_stated_error_holds_on_finer_and_uneven_grids(method, network, steps):
    problem = periodic("u_t = 0.01*u_xx - 0.2*u_x", SINES, training={"grid": 16})
    model, times = kacflow.train(problem, steps=steps, method=method, network=network), [0.3, 1]
    for x in (even(256), arccos_grid(64)):
        exact = np.hstack([decaying_sines(HEIGHTS, x - 0.2 * t, [t]) for t in times])
        inputs = {"x": x, "u": decaying_sines(HEIGHTS, x, [0])[:, 0]}
        answer = model.predict(inputs, times=times, native=True, fallback=False)
        gaps = rms(answer["u"] - exact, -1)
        assert answer["trusted"].all()
        assert rms(gaps) < 0.03 * rms(exact)
        assert np.mean(gaps <= answer["u_error"]) >= 0.9
        assert np.median(answer["u_error"] / gaps) < 4


@pytest.mark.slow
def test_an_fno_runs_on_an_uneven_grid_between_walls():
    parameters = {"a": {"random": "uniform", "low": 1, "high": 2}}
    problem = walled("u_t = 0.1*u_xx", "u = 0", "a*sin(pi*x)", parameters=parameters)
    model, x = kacflow.train(problem, steps=400, network="fno"), np.linspace(0, 1, 90) ** 1.5
    answer = model.predict({"a": 1.5}, times=1, at={"x": x}, native=True, fallback=False)
    exact = 1.5 * np.exp(-0.1 * np.pi**2) * np.sin(np.pi * x)
    assert rms(answer["u"] - exact) < 0.02 * rms(exact)
    traced = model({"a": 1.5}, 1.0, at={"x": x}, native=True)["u"]
    np.testing.assert_allclose(traced, answer["u"][0, 0], atol=1e-5)


@pytest.mark.slow
def test_a_trunk_gives_detail_that_its_grid_cannot_hold():
    problem = periodic(
        "u_t = 0.002*u_xx + cos(12*pi*x)", {"random": "sines", "modes": 1}, training={"grid": 8}
    )
    model, x = kacflow.train(problem, steps=1000, method="physics-informed"), arccos_grid(100)
    rate = 0.002 * (6 * TAU) ** 2
    exact = decaying_sines(np.full((1, 1), 0.5), x, [1], 0.002)[0, 0]
    exact += (1 - np.exp(-rate)) / rate * np.cos(6 * TAU * x)
    inputs = {"u": 0.5 * np.sin(TAU * even(8))}
    resampled, native = (model(inputs, 1.0, at={"x": x}, native=n)["u"] for n in (False, True))
    assert rms(resampled - exact) > 0.4 * rms(exact)
    assert rms(native - exact) < 0.03 * rms(exact)
