"""One solution is right, or is refused, or says that it failed."""

import jax
import numpy as np
import pytest
from problems import SQUARE, circle, periodic, walled
from scipy.special import erf
from test_pinn import true_error

import kacflow
from kacflow import InputError, Problem
from kacflow.estimators.solutions import validator
from kacflow.methods import METHODS
from kacflow.methods.collocation.problem import CollocationProblem

FREE = "dn(u) = 0"
SMALL = {"width": 8, "depth": 2}
BALL = {"x": [0, 1], "symmetry": "spherical"}


@pytest.fixture(autouse=True)
def no_classical_solve(monkeypatch):
    """As when none applies, or it is too dear."""
    monkeypatch.setattr(validator, "solve_classically", lambda problem, budget: None)


def stokes(boundary, **keys):
    equations = ["p_x = laplace(u)", "p_y = laplace(v)", "u_x + v_y = 0"]
    return Problem(
        fields=["u", "v", "p"], equations=equations, domain=SQUARE, boundary=boundary, **keys
    )


def duct(outflow):
    ends = {"x_min": ["u = y*(1 - y)", "v = 0"], "x_max": [outflow, "v = 0"]}
    return stokes(ends | {"rest": ["u = 0", "v = 0"]})


@pytest.mark.parametrize(
    "make",
    [
        lambda: walled("u_xx + pi^2*u = 1", "u = 0"),
        lambda: walled("u_xx + 4*pi^2*u = 1", "u = 0"),  # which has many solutions
        lambda: walled("u_xx + 1681*pi^2*u = x", FREE),
        lambda: walled("laplace(u) + 5*pi^2*u = x", "u = 0", domain=SQUARE),
        lambda: walled("laplace(u) + pi^2*u = 1", "u = 0", domain=BALL),
        lambda: walled("u_xx = 1", {"x_min": "u = 0", "x_max": "dn(u) = u"}),
        lambda: walled(
            "u_xxxx = 1", {"x_min": ["u = 0", "u_xx = 0"], "x_max": ["u_xx = 0", "u_xxx = 0"]}
        ),
        lambda: Problem(
            fields=["u"],
            equations=["u_xx + 4*pi^2*u = sin(2*pi*x)"],
            domain={"x": [0, 1], "periodic": ["x"]},
        ),
    ],
)
def test_a_singular_problem_is_refused(make):
    with pytest.raises(InputError, match=r"singular.*no solution or more than one"):
        kacflow.train(make(), steps=1)


def test_a_net_inflow_is_refused_and_an_outflow_takes_it_up():
    with pytest.raises(InputError, match=r"net inflow of 0\.0167"):
        kacflow.train(duct("u = 0.9*y*(1 - y)"), steps=1)
    for outflow in ("u = pi/12*sin(pi*y)", "u_x = p"):
        assert METHODS["pinn"].check(duct(outflow)) is None


@pytest.mark.parametrize(
    ("equation", "boundary", "message"),
    [
        ("u_xx + 5*exp(u) = 0", "u = 0", "Newton's method finds no solution"),
        ("diff((1 + u^2)*u_x, x) = cos(pi*x)", FREE, "no solution or more than one"),
    ],
)
def test_a_nonlinear_problem_with_no_single_solution_fails(equation, boundary, message):
    assert (
        message
        in kacflow.train(walled(equation, boundary, training=SMALL), steps=40).result["failure"]
    )


def test_a_problem_near_a_resonance_is_answered():
    k = np.sqrt(9.8)
    model = kacflow.train(walled("u_xx + 9.8*u = 1", "u = 0", training=SMALL), steps=100)
    error, spread = true_error(model, lambda x: (1 - np.cos(k * (x - 0.5)) / np.cos(k / 2)) / 9.8)
    assert error < 1e-3 * spread
    assert model.result["error"]["u"] == pytest.approx(error, rel=0.2)
    assert "failure" not in model.result


def test_growth_that_no_check_can_follow_is_unverified(tmp_path):
    problem = walled("u_t = 0.01*u_xx + 1e4*u*(1 - u)", FREE, 1e-6, training=SMALL | {"windows": 1})
    result = kacflow.train(problem, tmp_path / "run", steps=5).result
    assert result["error"]["u"] is None
    assert "can grow by a factor of exp(1e+04)" in result["failure"]


@pytest.mark.parametrize(
    ("make", "exact"),
    [
        (
            lambda: walled("u_t = 0.01*u_xx + 20*u", FREE, 1e-9, training=SMALL),
            lambda x, t: 1e-9 * np.exp(20 * t),
        ),
        (
            lambda: periodic("u_t = -u_xx - u_xxxx/(8*pi^2)", "1e-9*sin(2*pi*x)", training=SMALL),
            lambda x, t: 1e-9 * np.sin(2 * np.pi * x) * np.exp(2 * np.pi**2 * t),
        ),
        (
            lambda: walled("u_t = u_xx + exp(-((t - 0.37)/1e-5)^2)/1e-5", FREE, 0, training=SMALL),
            lambda x, t: np.sqrt(np.pi) * (1 + erf((t - 0.37) / 1e-5)) / 2,
        ),
        (
            lambda: walled("u_xx = -exp(-((x - 0.4)/1e-6)^2)/1e-6", "u = 0", training=SMALL),
            lambda x: np.sqrt(np.pi) * np.minimum(0.6 * x, 0.4 * (1 - x)),
        ),
    ],
    ids=["growth", "pattern", "pulse", "thin source"],
)
def test_what_a_network_misses_is_measured(make, exact):
    model = kacflow.train(make(), steps=10)
    error, spread = true_error(model, exact)
    assert error > 0.5 * spread
    assert model.result["error"]["u"] == pytest.approx(error, rel=0.25)
    assert model.result["error_share"]["u"] == pytest.approx(error / spread, rel=0.25)


def test_an_interface_is_found_however_small_its_patch():
    disc = {"outline": circle(1)}
    problem = walled("div(where(x^2 + y^2 < 2.5e-5, 9, 1)*grad(u)) = 1", "u = 0", domain=disc)
    (points,) = CollocationProblem(problem).interfaces.values()
    assert len(points["x"]) > 100
    np.testing.assert_allclose(np.hypot(points["x"], points["y"]), 5e-3)


@pytest.mark.slow
def test_a_thin_film_carries_its_share_of_the_resistance():
    problem = walled(
        "div(where(abs(x - 0.5) < 5e-5, 5e-3, 50)*grad(u)) = 0",
        {"x_min": "u = 100", "x_max": "u = 0"},
        outputs={"flux": "at(-50*u_x, x=0)"},
    )
    result = kacflow.train(problem, steps=150).result
    error = abs(result["outputs"]["flux"] - 100 / (0.9999 / 50 + 1e-4 / 5e-3))
    assert error < 2.5
    assert result["error"]["flux"] == pytest.approx(error, rel=0.5)


def test_what_is_rightly_zero_has_no_relative_error():
    outputs = {"lift": "mean(v)", "rate": "mean(u)"}
    problem = stokes({"rest": ["u = y", "v = 0"]}, outputs=outputs, training=SMALL)
    result = kacflow.train(problem, steps=25).result
    for key in ("error_share", "relative_l2"):
        assert [name for name, error in result[key].items() if error is None] == ["v", "p", "lift"]
    assert result["error_share"]["u"] < 1e-3
    assert result["error_share"]["rate"] == pytest.approx(result["error"]["rate"] / 0.5, rel=1e-3)


@pytest.mark.slow
def test_a_cavity_under_a_uniform_lid_has_its_vortex():
    """The reference is the Stokes flow's velocity at the centre of the square."""
    model = kacflow.train(
        stokes({"y_max": ["u = 1", "v = 0"], "rest": ["u = 0", "v = 0"]}), steps=50
    )
    assert model({"x": 0.5, "y": 0.5})["u"] == pytest.approx(-0.2052, abs=5e-3)
    assert max(model.result["error_share"].values()) < 0.05


def test_the_error_of_an_output_covers_a_switch():
    outputs = {"share": "mean(where(u > 0.7, 1, 0))", "hot": "where(u > 0.7, 1, 0)"}
    problem = walled("u_xx = -pi^2*sin(pi*x)", "u = 0", outputs=outputs, training=SMALL)
    model = kacflow.train(problem, steps=20)
    edge = np.arcsin(0.7) / np.pi
    assert (
        abs(model.result["outputs"]["share"] - 1 + 2 * edge)
        <= model.result["error"]["share"]
        < 0.02
    )
    gaps = model.predict({"x": np.array([edge, 1 - edge])})["u"] - 0.7
    flipped = np.sqrt(np.abs(gaps).sum() / (np.pi * np.cos(np.pi * edge)))
    assert model.result["error"]["hot"] == pytest.approx(flipped, rel=0.5)


def test_a_removable_singularity_has_its_limit_and_a_pole_has_none():
    outputs = {"curvature": "at(laplace(u), x=0)", "gap": "u - sin(x)/x", "pole": "at(u/x, x=0)"}
    problem = walled(
        "laplace(u) = -sin(x)/x", "u = sin(x)/x", domain=BALL, outputs=outputs, training=SMALL
    )
    model = kacflow.train(problem, steps=100)
    assert model.result["outputs"]["curvature"] == pytest.approx(-1, abs=2e-3)
    assert model.result["outputs"]["pole"] is None
    np.testing.assert_allclose(model.predict({"x": np.array([0, 0.5])})["gap"], 0, atol=1e-5)


def test_a_field_that_is_zero_on_the_axis_is_found():
    """The vector potential inside a uniform current: u = x/2 - x^2/3."""
    problem = walled(
        "laplace(u) - u/x^2 = -1",
        "dn(u) + u/x = 0",
        domain={"x": [0, 1], "symmetry": "cylindrical"},
        outputs={"B": "at(u_x + u/x, x=0)"},
        training=SMALL,
    )
    model = kacflow.train(problem, steps=40)
    assert true_error(model, lambda x: x / 2 - x**2 / 3)[0] < 1e-5
    assert model.result["outputs"]["B"] == pytest.approx(1, abs=1e-3)


def test_a_method_that_would_refuse_does_not_apply():
    methods = kacflow.check("helmholtz-3d")["methods"]
    assert "test functions, past the limit" in methods["variational"]
    assert methods["pinn"] is None


@pytest.mark.slow
def test_a_checkpoint_resumes_under_the_rules_that_it_began_with(tmp_path, monkeypatch):
    """The later rules give this film a feature, and so the network more weights."""
    film = walled("div(where(abs(x - 0.5) < 1e-3, 1, 9)*grad(u)) = 1", "u = 0", training=SMALL)
    with monkeypatch.context() as patch:
        patch.setattr(CollocationProblem, "revision", 1)
        first = kacflow.train(film, tmp_path / "run", steps=2).result
    resumed = kacflow.train(film, tmp_path / "run", steps=3, resume=True).result
    assert first["weights"] == resumed["weights"] < kacflow.train(film, steps=1).result["weights"]


def test_every_product_of_a_solution_asks_for_full_precision(tmp_path):
    model = kacflow.train(walled("u_xx = 1", "u = 0", training=SMALL), steps=1)
    kacflow.export(model, tmp_path / "u.mlir")
    slope = jax.jit(jax.grad(lambda x: model({"x": x})["u"])).lower(0.5).as_text()
    for text in (slope, (tmp_path / "u.mlir").read_text()):
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert len(products) >= 3
        assert all("HIGHEST" in line for line in products)
