import shutil

import jax
import numpy as np
import pytest
from problems import circle, decaying_sines, rms, walled

import kacflow
from kacflow import InputError, Problem

TIMES = np.array([0.1, 0.5, 1])


@pytest.mark.parametrize("network", ["reduced", pytest.param("fno", marks=pytest.mark.slow)])
def test_with_dirichlet_conditions_against_the_closed_form(network):
    problem = walled("u_t = 0.01*u_xx", "u = 0", {"random": "sines", "modes": 3})
    model = kacflow.train(problem, steps=700, network=network)
    x = np.linspace(0, 1, 50) ** 1.2
    heights = np.random.default_rng(0).random((100, 3))
    solution = model.predict({"x": x, "u": decaying_sines(heights, x, [0])[:, 0]}, times=TIMES)
    truth = decaying_sines(heights, x, TIMES)
    gaps = rms(solution["u"] - truth, axis=2)
    assert np.mean(gaps / rms(truth, axis=2)) < 1e-2
    assert np.mean(gaps <= solution["u_error"]) >= 0.9
    assert solution["trusted"].all()
    assert not solution["u"][..., [0, -1]].any()


def disc(length=1.0, zero=273.15):
    """Aluminium, 0.1 m across, in these units of length and with this freezing point."""
    return walled(
        f"u_t = {1e-4 * length**2}*laplace(u)",
        {"bore": "u = bore", "outline": f"dn(u) = {10 / length}*({zero + 20} - u)"},
        {"random": "gaussian", "mean": zero + 50, "std": 5, "length": 0.05 * length},
        {
            "outline": circle(0.05 * length),
            "holes": {"bore": circle(0.015 * length, 0.01 * length)},
            "t": [0, 5],
        },
        parameters={"bore": {"random": "uniform", "low": zero + 40, "high": zero + 60}},
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "disc"
    kacflow.train(disc(), folder, steps=1000)
    return folder


@pytest.fixture(scope="module")
def scattered():
    sampled = kacflow.sample(disc(), 12, seed=1)
    some = np.random.default_rng(0).permutation(len(sampled["x"]))[:400]
    return {
        name: values if name == "bore" else values[..., some] for name, values in sampled.items()
    }


@pytest.mark.slow
def test_scattered_inputs_on_a_shape(run, scattered):
    solution = kacflow.load(run).predict(scattered, times=[1, 5])
    truth = kacflow.simulate(disc(), scattered, times=[1, 5])
    gaps = rms(solution["u"] - truth["u"], axis=2)
    assert solution["trusted"].all()
    assert gaps.mean() < 0.05
    assert np.mean(gaps <= solution["u_error"]) >= 0.9


@pytest.mark.slow
def test_a_prescribed_value_is_exact_along_a_curved_boundary(run, scattered):
    model, angles = kacflow.load(run), np.linspace(0, 6, 17)
    at = {"x": 0.01 + 0.015 * np.cos(angles), "y": 0.015 * np.sin(angles)}
    assert (scattered["bore"] == model.predict(scattered, times=2, at=at)["u"].T).all()
    x, y = model.coordinates.values()
    gradient = jax.jacfwd(lambda bore: model({"u": 323.15 + 0 * x, "bore": bore}, 2.0)["u"])(320.0)
    assert (gradient[np.hypot(x - 0.01, y) < 0.015001] == 1).all()
    with pytest.raises(InputError, match=r"x = 0.01, y = 0 \(index 0\) lies outside"):
        model.predict(scattered, at={"x": [0.01], "y": [0]})


@pytest.mark.slow
def test_millimetres_and_celsius_give_the_answer_of_metres_and_kelvin(run, scattered):
    kelvin = kacflow.load(run).predict(scattered, times=[1, 5])
    converted = {n: 1000 * v if n in "xy" else v - 273.15 for n, v in scattered.items()}
    celsius = kacflow.train(disc(1000, 0), steps=1000).predict(converted, times=[1, 5])
    assert np.all(rms(celsius["u"] + 273.15 - kelvin["u"], axis=2) <= 2 * kelvin["u_error"])


@pytest.mark.slow
def test_an_out_of_distribution_input_is_answered_by_finite_elements(run, scattered):
    uniform = scattered | {"u": np.full(400, 293.15), "bore": 293.15}
    solution = kacflow.load(run).predict(uniform, times=1)
    assert not solution["trusted"].any()
    np.testing.assert_allclose(solution["u"], 293.15, atol=1e-6)


@pytest.mark.slow
def test_compare_holds_each_solver_to_the_networks_error(run):
    summary = kacflow.compare(run)
    network, elements = summary["network"], summary["solvers"]["fem"]
    assert network["error_share"] / 10 < elements["error_share"] <= network["error_share"]
    basis = summary["solvers"]["reduced-basis"]
    assert network["error_share"] / 10 < basis["error_share"] <= network["error_share"]
    # A few small matrix products, against a factorisation and dozens of steps on a mesh.
    assert elements["batch_ms"] > 2 * max(network["batch_ms"], basis["batch_ms"])
    assert summary["fastest_solver"] == "reduced-basis"
    assert summary["speedup"] == basis["batch_ms"] / network["batch_ms"]
    if summary["pays_after"] is None:
        assert summary["speedup"] < 2
        return
    solves = summary["pays_after"] - np.array([1, 0])
    with_network = 1e3 * kacflow.load(run).result["seconds"] + solves * network["batch_ms"]
    assert (with_network <= solves * basis["batch_ms"]).tolist() == [False, True]


@pytest.mark.slow
def test_a_run_carries_its_mesh_file(tmp_path):
    source = shutil.copytree(Problem.load("bracket").folder, tmp_path / "source")
    model = kacflow.train(source / "bracket.toml", tmp_path / "run", steps=30)
    shutil.rmtree(source)
    inputs = {"h": 50, "hot": 100}
    np.testing.assert_array_equal(
        kacflow.load(tmp_path / "run").predict(inputs)["T"], model.predict(inputs)["T"]
    )
