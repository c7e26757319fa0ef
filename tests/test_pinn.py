import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from problems import SQUARE, TAU, periodic, rms, walled
from scipy.special import erfc

import kacflow
from kacflow import InputError, Problem
from kacflow.models.taylor import expression_jets
from kacflow.networks.jets import MultiIndexSet
from kacflow.numerics.strata import Strata
from kacflow.problem.language.symbolic import symbol
from kacflow.spaces.sampling import sample_interior

BEAM = {"x_min": ["u = 0", "u_x = 0"], "x_max": ["EI*u_xx = 1", "u_xxx = 0"]}
CASES = {
    "stepped beam": (
        lambda: walled("diff(EI*u_xx, x, x) = 0", BEAM, parameters={"EI": "where(x < 0.5, 2, 1)"}),
        lambda x: (x**2 + np.maximum(x - 0.5, 0) ** 2) / 4,
        1e-4,
    ),
    "thin layer": (
        lambda: walled("u_x - 0.001*u_xx = 1", "u = 0"),
        lambda x: x - np.exp((x - 1) / 0.001),
        1e-3,
    ),
    "two layers": (
        lambda: Problem.load("two-layers"),
        lambda x: 293.15 + 200 * (np.minimum(x, 0.1) / 1.38 + np.maximum(x - 0.1, 0) / 400),
        1e-2,
    ),
    "wave": (
        lambda: Problem.load("wave", {"initial.u": 0, "initial.u_t": "2*pi*sin(pi*x)"}),
        lambda x, t: np.sin(np.pi * x) * np.sin(TAU * t),
        1e-3,
    ),
    "windows": (
        lambda: periodic("u_t + u_x = 0", training={"windows": 2}),
        lambda x, t: np.sin(TAU * (x - t)),
        1e-2,
    ),
    "sudden heat": (
        lambda: walled("u_t = 0.01*u_xx", {"x_min": "u = 373", "x_max": "dn(u) = 0"}, 293),
        lambda x, t: 293 + 80 * erfc(5 * x / np.sqrt(t)),
        1e-2,
    ),
    "cauchy": (lambda: Problem.load("cauchy"), lambda x, y: np.sin(2 * x) * np.exp(y), 1e-2),
}


def true_error(model, exact, name=None):
    points = sample_interior(model.problem.domain, 5000, np.random.default_rng(7))
    truth = exact(**points)
    return rms(model.predict(points)[name or model.problem.fields[0]] - truth), truth.std()


@pytest.mark.parametrize("name", CASES)
def test_it_is_accurate_and_says_how_wrong_it_is(name):
    problem, exact, rtol = CASES[name]
    model = kacflow.train(problem(), steps=60)
    error, std = true_error(model, exact)
    assert error < rtol * std
    assert error / 3 <= model.result["error"][model.problem.fields[0]] <= 10 * error + 1e-12


def test_a_small_loss_with_a_wrong_answer_is_caught():
    """Close to resonance, a residual of 1e-6 hides an error as large as the solution."""
    problem = walled("u_xxxx - (pi^4 - 1e-4)*u = 1e-4*sin(pi*x)", {"rest": ["u = 0", "u_xx = 0"]})
    model = kacflow.train(problem, steps=20)
    error, std = true_error(model, lambda x: np.sin(np.pi * x))
    assert error > std
    assert error / 3 <= model.result["error"]["u"] <= 10 * error


@pytest.mark.slow
def test_a_flow_has_a_pressure_of_zero_mean():
    problem = Problem(
        fields=["u", "v", "p"],
        equations=["p_x = laplace(u)", "p_y = laplace(v)", "u_x + v_y = 0"],
        domain=SQUARE,
        boundary={"rest": ["u = y*(1 - y)", "v = 0"]},
    )
    assert true_error(kacflow.train(problem, steps=25), lambda x, y: 1 - 2 * x, "p")[0] < 1e-3


@pytest.mark.parametrize(
    "optimiser", ["adam", pytest.param("l-bfgs", marks=pytest.mark.slow), "bfgs", "soap"]
)
@pytest.mark.slow
def test_each_optimiser_converges(optimiser):
    problem = walled("u_xx = -exp(x)", "u = 0", training={"optimiser": optimiser})
    error, std = true_error(
        kacflow.train(problem, steps=500), lambda x: 1 + (np.e - 1) * x - np.exp(x)
    )
    assert error < 0.02 * std


@pytest.mark.slow
def test_a_run_answers_a_table_and_is_a_pure_function(command, tmp_path):
    assert command("train", "observed", "-o", "run", "--steps", 30)[0] == 0
    (tmp_path / "points.csv").write_text("Probe;X\nleft;0,25\nright;0,5\n")
    assert command("predict", "run", "points.csv", "-o", "out.csv")[0] == 0
    table = np.genfromtxt("out.csv", delimiter=",", names=True, dtype=None)
    np.testing.assert_allclose(table["u"], table["x"] + np.sin(3 * np.pi * table["x"]), atol=1e-3)
    np.testing.assert_allclose(table["total"], 0.5 + 2 / (3 * np.pi), atol=1e-3)
    assert list(table["Probe"]) == ["left", "right"]
    model = kacflow.load("run")
    assert model.result["observations"]["u"]["noise"] == pytest.approx(0.01, rel=0.4)
    slope = jax.jit(jax.grad(lambda x: model({"x": x})["u"]))(jnp.float32(0.25))
    assert slope == pytest.approx(table["slope"][0], rel=1e-3)


@pytest.mark.slow
def test_a_missed_tolerance_exits_3_and_a_met_one_stops_early(command):
    assert command("train", "two-layers", "-o", "a", "--steps", 3, "--tolerance", "1e-9")[0] == 3
    assert kacflow.load("a").result["tolerance_met"] is False
    assert command("train", "two-layers", "-o", "b", "--steps", 200, "--tolerance", "T=0.1")[0] == 0
    assert kacflow.load("b").result["status"] == "tolerance"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: walled("u_xxxx = 1", "u = 0"), "Too few conditions: boundary.rest"),
        (lambda: walled("u_xx = 1", {"rest": ["u = 0", "dn(u) = 0"]}), "Too many conditions"),
        (lambda: walled("u_t + u_xxx = 0", "u = 0", 0), "has 2 condition.*needs 3"),
        (lambda: walled("u_tt = u_xx", "u = 0", 0), "initial.u_t is missing"),
        (lambda: Problem.load("burgers-shock", {"initial.u_t": 0}), "would do nothing"),
        (lambda: Problem.load("wave", {"equations": "u_tt + u_xx = 0"}), "no stable solution"),
        (lambda: walled("u_xx = 1", "dn(u) = 0"), "only up to a constant"),
        (lambda: walled("where(x < 0.5, 1, 2)*u_xx = 1", "u = 0"), "flux continuous"),
        (lambda: Problem.load("wave", {"training.hops": 2}), "would do nothing"),
    ],
)
def test_an_unsound_problem_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        kacflow.train(make(), steps=1)


def test_jets_agree_with_symbolic_derivatives():
    x, y = symbol("x"), symbol("y")
    expression = sympy.atan2(y, x - 2) * sympy.erf(x * y) + (1 + x**2) ** y
    orders = MultiIndexSet.closure([(3, 1), (0, 2)])
    jets = expression_jets(
        [expression], {"x": np.array([0.3]), "y": np.array([0.7])}, ("x", "y"), orders
    )
    exact = [float(expression.diff(x, a, y, b).subs({x: 0.3, y: 0.7})) for a, b in orders.indices]
    np.testing.assert_allclose(jets.ravel(), exact, rtol=1e-10)


def test_strata_tile_the_box_and_crowd_where_the_mass_is():
    rng = np.random.default_rng(0)
    points = rng.random((4000, 2))
    samples, volumes = Strata.from_masses(points, 1 + 9 * (points[:, 0] < 0.1), 777).sample(1, rng)
    assert volumes.sum() == pytest.approx(1)
    assert volumes @ np.exp(samples[:, 0]) == pytest.approx(np.e - 1, rel=3e-3)
    assert np.mean(samples[:, 0] < 0.1) == pytest.approx(1 / 1.9, abs=0.06)
