import jax
import numpy as np
import pytest
from problems import RING, SQUARE, TAU, decaying_sines, even, periodic, rms, walled

import kacflow
from kacflow import InputError, Problem
from kacflow.methods.operators import mcnp
from kacflow.networks.multiwavelet import wavelet_filters
from kacflow.spaces.choice import discretise

HEAT = periodic("u_t = 0.01*u_xx", {"random": "sines", "modes": 2}, training={"grid": 16})
HEIGHTS = np.random.default_rng(0).uniform(0.1, 0.9, (200, 2))
TIMES = np.array([0, 0.5, 1])
EXACT = decaying_sines(HEIGHTS, even(16), TIMES)


@pytest.mark.parametrize(
    ("method", "network", "settings", "rtol"),
    [
        pytest.param("mcnp", "fno", {"hops": 2, "time_step": 0.25}, 0.07, marks=pytest.mark.slow),
        ("mcnp", "reduced", {}, 0.01),
        pytest.param(
            "mcnp", "deeponet", {"trunk": "mlp", "time_step": 0.25}, 0.08, marks=pytest.mark.slow
        ),
        pytest.param("pino", "multiwavelet", {"time_step": 0.25}, 0.11, marks=pytest.mark.slow),
        pytest.param("feynman-kac", "unet", {}, 0.008, marks=pytest.mark.slow),
        pytest.param(
            "supervised",
            "deeponet",
            {"branch": "convolutional", "derivative_weight": 1},
            0.08,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "supervised",
            "deeponet",
            {"branch": "fno", "trunk": "pod"},
            0.12,
            marks=pytest.mark.slow,
        ),
        ("supervised", "reduced", {"derivative_weight": 1}, 0.0002),
        pytest.param("physics-informed", "deeponet", {}, 0.08, marks=pytest.mark.slow),
        pytest.param("two-step", "deeponet", {}, 0.02, marks=pytest.mark.slow),
    ],
)
def test_each_method_and_network_learns_the_heat_equation(
    method, network, settings, rtol, tmp_path
):
    """`rtol` is of the change from the start, and 1.5 to 5 times what 400 steps reach."""
    sizes = (
        {"width": 32, "modes": 16}
        if network == "deeponet" and "branch" not in settings
        else {"width": 8}
    )
    problem = HEAT.with_changes({f"training.{k}": v for k, v in (sizes | settings).items()})
    kacflow.train(problem, tmp_path / "run", steps=400, method=method, network=network)
    solution = kacflow.load(tmp_path / "run").predict(
        {"x": even(16), "u": EXACT[:, 0]}, times=TIMES[1:]
    )
    gaps = rms(solution["u"] - EXACT[:, 1:], -1)
    assert solution["trusted"].all()
    assert rms(gaps) < rtol * rms(EXACT[:, 1:] - EXACT[:, :1])
    assert np.mean(gaps <= solution["u_error"]) >= 0.95


def particle_step(problem, start, length):
    problem = problem.with_changes({"training.method": "mcnp", "training.particles": 4000})
    shape = discretise(problem).fit_shape((32,))
    x = discretise(problem).points(shape).coordinates["x"]
    step = mcnp.euler_step(problem, shape, lattice=False)
    return x, jax.jit(type(step).__call__)(
        step, {"u": start(x)[None], "t": np.zeros((1, 1))}, length, jax.random.key(0)
    )[0, 0]


@pytest.mark.parametrize(
    ("problem", "wave", "exact"),
    [
        (
            lambda u: periodic("u_t = 0.1*u_xx - u_x", u),
            TAU,
            lambda x: np.exp(-0.01 * TAU**2) * np.sin(TAU * (x - 0.1)),
        ),
        (
            lambda u: periodic("u_t = -frac_laplace(u, 1)", u),
            TAU,
            lambda x: np.exp(-0.1 * TAU) * np.sin(TAU * x),
        ),
        (
            lambda u: walled("u_t = 0.1*u_xx", {"x_min": "u = 0", "x_max": "dn(u) = 0"}, u),
            1.5 * np.pi,
            lambda x: np.exp(-0.0225 * np.pi**2) * np.sin(1.5 * np.pi * x),
        ),
    ],
)
def test_the_particles_mean_is_a_step_of_the_equation(problem, wave, exact):
    x, stepped = particle_step(
        problem({"random": "sines", "modes": 2}), lambda x: np.sin(wave * x), 0.1
    )
    assert rms(stepped - exact(x)) < 0.015


def test_multiwavelets_are_orthogonal_and_keep_a_constant_whole():
    matrix = wavelet_filters(8)
    np.testing.assert_allclose(matrix.T @ matrix, np.eye(16), atol=1e-6)
    np.testing.assert_allclose(
        np.eye(16)[[0, 8]].sum(0) @ matrix, np.sqrt(2) * np.eye(16)[0], atol=1e-6
    )


@pytest.fixture
def own(tmp_path):
    def problem(count, **changes):
        times = np.linspace(0, 1, 9)
        values = decaying_sines(
            np.random.default_rng(1).random((count, 2)), even(16), np.array(times)
        )
        np.savez(tmp_path / "in.npz", x=even(16), u=values[:, 0])
        np.savez(tmp_path / "out.npz", **({"x": even(16), "t": times, "u": values} | changes))
        files = {"inputs": "in.npz", "solutions": "out.npz"}
        return HEAT.with_changes(
            {f"training.{key}": str(tmp_path / name) for key, name in files.items()}
        )

    return problem


def test_a_run_is_not_resumed_on_other_solutions(own, tmp_path):
    kacflow.train(own(40), tmp_path / "run", steps=1)
    with pytest.raises(InputError, match="different content of training"):
        kacflow.train(own(45), tmp_path / "run", steps=2, resume=True)


@pytest.mark.parametrize(("count", "verified"), [(300, True), (40, False)])
def test_the_users_own_solutions_train_it_and_too_few_leave_it_unverified(own, count, verified):
    model = kacflow.train(own(count), steps=300)
    solution = model.predict({"x": even(16), "u": EXACT[:, 0]}, times=1)
    assert rms(solution["u"] - EXACT[:, 2:]) < 0.01
    assert (
        (model.result["error"]["u"] is not None)
        == verified
        == np.isfinite(solution["u_error"]).all()
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": even(16) + 0.01}, "coordinate 'x'.*differs"),
        ({"u": np.zeros((20, 16, 9))}, r"has shape \(20, 16, 9\)"),
        ({"t": np.linspace(0, 0.5, 9)}, "reach the problem's last"),
        ({"u": np.ones((20, 9, 16))}, "not the inputs' initial values"),
    ],
)
def test_solutions_that_disagree_with_their_inputs_are_refused(own, changes, message):
    with pytest.raises(InputError, match=message):
        kacflow.train(own(20, **changes), steps=1)


SINES = {"random": "sines", "modes": 2}


@pytest.mark.parametrize(
    ("make", "method", "network", "message"),
    [
        (lambda: HEAT, "pino", "reduced", "Use --network fno, or --method feynman-kac"),
        (
            lambda: HEAT.with_changes({"training.trunk": "pod"}),
            "two-step",
            "deeponet",
            "--method supervised",
        ),
        (lambda: walled("u_t = u_xx", "u = 0", SINES), "pino", None, "periodic box"),
        (
            lambda: walled("u_t = laplace(u)", "u = 0", SINES, SQUARE),
            None,
            "multiwavelet",
            "Use --network fno",
        ),
        (
            lambda: walled("u_t = laplace(u)", "u = 0", SINES, RING),
            None,
            "unet",
            "Use --network reduced",
        ),
        (lambda: Problem.load("darcy"), "mcnp", None, "steady.*--method supervised"),
        (lambda: Problem.load("wall"), None, "fno", "causal"),
    ],
)
def test_an_unsound_pair_is_refused_with_one_that_works(make, method, network, message):
    with pytest.raises(InputError, match=message):
        kacflow.train(make(), steps=1, method=method, network=network)
