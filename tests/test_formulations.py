"""Weak forms, subdomains and special networks, each against a closed form."""

import numpy as np
import pytest
from problems import L_SHAPE, SQUARE, circle, rms, walled
from test_pinn import true_error

import kacflow
from kacflow import InputError, Problem
from kacflow.spaces.sampling import sample_boundary

SMALL = {"width": 8, "depth": 2}
# Solved by exp(x), with a conductivity that varies, a Dirichlet end and a Robin one.
ROD = walled(
    "-diff((1 + x)*u_x, x) + 2*u = -x*exp(x)",
    {"x_min": "u = 1", "x_max": "dn(u) + u = 2*exp(1)"},
    training=SMALL,
)


@pytest.mark.parametrize("method", ["ritz", "variational", "galerkin", "adversarial", "xpinn"])
@pytest.mark.slow
def test_each_formulation_solves_a_rod_and_says_how_wrong_it_is(method, tmp_path):
    kacflow.train(ROD, tmp_path / "run", steps=20, method=method)
    kacflow.train(ROD, tmp_path / "run", steps=40, resume=True)
    error, spread = true_error(model := kacflow.load(tmp_path / "run"), lambda x: np.exp(x))
    assert error < 1e-3 * spread
    assert error / 3 <= model.result["error"]["u"] <= 10 * error + 1e-11


def test_galerkin_estimates_its_energy_error():
    model = kacflow.train(
        ROD.with_changes({"training.width": 2, "training.depth": 1}), steps=24, method="galerkin"
    )
    x = np.linspace(0, 1, 4001)
    gap = model.predict({"x": x})["u"] - np.exp(x)
    energy = np.trapezoid((1 + x) * np.gradient(gap, x) ** 2 + 2 * gap**2, x) + gap[-1] ** 2
    assert 0.3 < model.result["energy_error"] / np.sqrt(energy) < 1.05


@pytest.mark.slow
def test_polynomial_tests_on_a_curved_mesh_with_a_drift():
    disc = walled(
        "laplace(u) + u_x = 2*x + 4", "u = 1", domain={"outline": circle(1)}, training=SMALL
    )
    model = kacflow.train(disc, steps=25, method="variational")
    assert true_error(model, lambda x, y: x**2 + y**2)[0] < 1e-3


@pytest.mark.slow
def test_values_hold_exactly_on_a_polygon_with_a_hole():
    shape = {"outline": {"polygon": L_SHAPE}, "holes": {"bore": circle(0.2, 0.5, 0.5)}}
    dirichlet = {"outline": "u = sin(x*y)", "bore": "u = 2"}
    problem = walled(
        "laplace(u) = 1", dirichlet, domain=shape, training=SMALL | {"conditions": "exact"}
    )
    points = sample_boundary(problem.domain, 500, np.random.default_rng(0))
    x, y = points["x"], points["y"]
    values = kacflow.train(problem, steps=2).predict({"x": x, "y": y})["u"]
    assert (
        np.abs(values - np.where(np.hypot(x - 0.5, y - 0.5) < 0.3, 2, np.sin(x * y))).max() < 1e-10
    )


@pytest.mark.slow
def test_a_divergence_free_network_has_none():
    problem = Problem(
        fields=["p", "u", "v"],
        equations=["p_x = laplace(u)", "p_y = laplace(v)", "u_x + v_y = 0"],
        domain=SQUARE,
        boundary={"rest": ["u = y*(1 - y)", "v = 0"]},
        outputs={"divergence": "u_x + v_y"},
        training=SMALL,
    )
    model = kacflow.train(problem, steps=40, network="divergence-free")
    assert true_error(model, lambda x, y: y * (1 - y), "u")[0] < 1e-3
    assert true_error(model, lambda x, y: 0 * x, "divergence")[0] < 1e-13


@pytest.mark.slow
def test_a_separable_network_on_a_wall_that_is_not_built_in():
    problem = walled(
        "u_t = 0.1*u_xx", "dn(u) = 0", "cos(pi*x)", training={"width": 12, "points": 400}
    )
    model = kacflow.train(problem, steps=1000, network="separable")
    error, spread = true_error(model, lambda x, t: np.exp(-0.1 * np.pi**2 * t) * np.cos(np.pi * x))
    assert error < 0.02 * spread
    assert error / 3 <= model.result["error"]["u"] <= 10 * error


def cube(
    equation="laplace(u) = 16 + 100*(u - sum(x^2) - x[0]*x[-1])",
    dirichlet="u = sum(x^2) + x[0]*x[-1]",
):
    return walled(equation, dirichlet, domain={"dimensions": 8, "x": [0, 2]})


@pytest.mark.slow
def test_many_dimensions(tmp_path):
    kacflow.train(cube(), tmp_path / "run", steps=1200, method="sampled-dimensions")
    model = kacflow.load(tmp_path / "run")
    x = np.random.default_rng(0).uniform(0, 2, (2000, 8))
    exact = np.sum(x**2, axis=1) + x[:, 0] * x[:, -1]
    error = rms(model.predict({"x": x})["u"] - exact)
    assert error < 0.02 * exact.std()
    assert error / 3 <= model.result["error"]["u"] <= 3 * error


@pytest.mark.slow
@pytest.mark.parametrize(("optimiser", "batches"), [("sgd", "shuffled"), ("adam", "fresh")])
def test_mini_batches_train(optimiser, batches):
    settings = {
        "optimiser": optimiser,
        "batches": batches,
        "batch_size": 32,
        "schedule": "cosine",
        "learning_rate": 0.01,
    }
    error, spread = true_error(
        kacflow.train(ROD.with_changes({"training": SMALL | settings}), steps=600),
        lambda x: np.exp(x),
    )
    assert error < 0.1 * spread


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (
            lambda: walled("u_xx + u_x = 1", "u = 0"),
            {"method": "ritz"},
            "drift. Use --method variational",
        ),
        (lambda: walled("u_xx + 50*u = 1", "u = 0"), {"method": "ritz"}, "no minimum"),
        (lambda: walled("u_xx = u^3 - 1", "u = 0"), {"method": "galerkin"}, "linear problem"),
        (lambda: walled("u_xx + 2*u = 1", "u = 0"), {"method": "galerkin"}, "does not drive"),
        (lambda: walled("u_xx + 60*(x < 0.4)*u = 1", "u = 0"), {"method": "ritz"}, "no minimum"),
        (lambda: walled("div((2 + u)*grad(u)) = 0", "u = x"), {"method": "ritz"}, "has no energy"),
        (lambda: walled("u_xx + u_xx^3 = 1", "u = 0"), {"method": "ritz"}, "no weak form"),
        (
            lambda: ROD.with_changes({"training.conditions": "augmented-lagrangian"}),
            {"method": "variational"},
            "needs fixed points",
        ),
        (
            lambda: walled("u_xx = u - sin(2*pi*x)", {}, None, {"x": [0, 1], "periodic": ["x"]}),
            {"method": "xpinn"},
            "nowhere to cut",
        ),
        (
            lambda: ROD.with_changes({"training.cuts": [f"x = 0.{i}" for i in range(1, 10)]}),
            {"method": "xpinn"},
            "10 subdomains",
        ),
        (lambda: cube("laplace(u) = 1 - 15*u"), {}, "only weakly"),
        (lambda: Problem.load("wave"), {"method": "adversarial"}, "a steady problem"),
        (
            lambda: ROD.with_changes({"training.cuts": "x = 2"}),
            {"method": "xpinn"},
            "misses the domain",
        ),
        (lambda: ROD, {"network": "divergence-free"}, "u_x . v_y = 0"),
        (lambda: Problem.load("l-shape"), {"network": "separable"}, "needs a box"),
        (lambda: ROD.with_changes({"training.schedule": "cosine"}), {}, "would do nothing"),
        (
            lambda: cube("laplace(u) = diff(u, x[0])"),
            {"method": "sampled-dimensions"},
            r"takes k\*laplace",
        ),
        (lambda: cube(dirichlet="u = x[8]"), {}, "none of the 8 components"),
        (lambda: cube(dirichlet="u = sum(x*x[1:])"), {}, "differ in length"),
        (cube, {"method": "ritz"}, "Use --method paths"),
    ],
)
def test_what_does_not_apply_is_refused_with_the_reason(make, options, message):
    with pytest.raises(InputError, match=message):
        kacflow.train(make(), steps=1, **options)
