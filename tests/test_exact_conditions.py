"""Neumann and Robin conditions that are built in, checked by differences of the answer itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import L_SHAPE, RING, SQUARE, circle, walled
from test_pinn import true_error
from test_techniques import ROD, planned

import kacflow
from kacflow import InputError, Problem
from kacflow.methods.collocation.problem import BOUNDARY, INITIAL, CollocationProblem
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.models.solution import TimeWindowedSolution
from kacflow.models.unknowns import UnknownsLayout
from kacflow.networks.mlp import Mlp

EXACT = {"conditions": "exact"}
PENTAGON = {"polygon": [[0, 0], [2, 0], [2.5, 1.2], [1, 2], [-0.3, 1.1]]}
STRIP = SQUARE | {"periodic": ["x"]}
HOLED_STRIP = STRIP | {"holes": {"bore": circle(0.15, 0.3, 0.5)}}
FOOTED_STRIP = STRIP | {"parts": {"foot": "y == 0 and x < 0.5"}}
# Each is its text, and what must then vanish, from u, ∂u/∂n and x.
VALUE = "u = 1 + x^2", lambda u, slope, x: u - 1 - x**2
FLUX = "2*dn(u) = sin(x) + 1", lambda u, slope, x: 2 * slope - np.sin(x) - 1
ROBIN = "dn(u) = (3 + x)*(2 - u)", lambda u, slope, x: slope - (3 + x) * (2 - u)
CLASH = walled(
    "laplace(u) = 0", {"y_min": "u = 0", "x_max": "dn(u) = 1", "rest": "dn(u) = 0"}, domain=SQUARE
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def untrained(problem):
    """The formulation, its window, and the fields for large random weights."""
    formulation = CollocationProblem(problem)
    (window,) = choose_windows(formulation)
    network = Mlp((len(window.frequencies), 5, len(problem.fields)), False)
    weights = np.random.default_rng(0).standard_normal((1, network.num_weights))
    model = TimeWindowedSolution((window.trial,), network, weights, UnknownsLayout({}), np.zeros(0))
    return formulation, window, model


def values_and_slopes(model, pool, axes, h=1e-7):
    """The fields on the boundary, and their outward derivatives by one-sided differences."""
    pool = {name: values[:200] for name, values in pool.items()}
    places = {name: values for name, values in pool.items() if "normal" not in name}
    u = [model(places | {a: pool[a] - k * h * pool[f"normal {a}"] for a in axes}) for k in range(3)]
    return u[0].T, (3 * u[0] - 4 * u[1] + u[2]).T / (2 * h), pool["x"]


@pytest.mark.parametrize(
    ("domain", "conditions"),
    [
        ({"x": [1, 3]}, {"x_min": FLUX, "x_max": ROBIN}),
        (SQUARE, {"y_min": VALUE, "x_max": FLUX, "rest": ROBIN}),
        (
            {"outline": PENTAGON, "holes": {"bore": circle(0.3, 1, 1)}},
            {"outline": ROBIN, "bore": VALUE},
        ),
        slow({"outline": circle(1)}, {"rest": ROBIN}),
        slow(RING, {"outline": VALUE, "bore": FLUX}),
        slow(RING, {"outline": FLUX, "bore": ROBIN}),
        slow(
            {"outline": {"polygon": L_SHAPE}, "parts": {"foot": "y == 0"}},
            {"foot": VALUE, "rest": FLUX},
        ),
        slow(SQUARE | {"parts": {"half": "y == 0 and x < 0.5"}}, {"half": VALUE, "rest": ROBIN}),
        slow(SQUARE | {"z": [0, 2]}, {"z_min": VALUE, "x_max": FLUX, "rest": ROBIN}),
        slow(SQUARE | {"periodic": ["y"]}, {"x_min": VALUE, "x_max": ROBIN}),
        slow({"x": [0, 2], "symmetry": "spherical"}, {"x_max": ROBIN}),
    ],
)
def test_every_condition_holds_whatever_the_weights_are(domain, conditions):
    texts = {key: text for key, (text, _) in conditions.items()}
    problem = walled("laplace(u) = 1", texts, domain=domain, training=EXACT)
    formulation, window, model = untrained(problem)
    assert len(window.residual_terms) == 1
    for key, (_, misfit) in conditions.items():
        (u,), (slope,), x = values_and_slopes(model, formulation.boundary[key], problem.domain.axes)
        assert np.abs(misfit(u, slope, x)).max() < 1e-4


@pytest.mark.parametrize(("flux", "is_start_built_in"), [(0, True), slow(1, False)])
def test_a_system_in_time_keeps_initial_values_that_agree_with_its_walls(flux, is_start_built_in):
    problem = Problem(
        fields=["u", "v"],
        equations=["u_t = u_xx - v", "v_t = v_xx + u"],
        domain={"x": [0, 1], "t": [0, 0.1]},
        boundary={"rest": [f"dn(u) = t + {flux}", "v = 0"]},
        initial={"u": "cos(pi*x)", "v": "sin(pi*x)"},
        training=EXACT,
    )
    formulation, window, model = untrained(problem)
    (_, v), (slope, _), _ = values_and_slopes(model, pool := formulation.boundary["rest"], "x")
    np.testing.assert_allclose([v, slope - pool["t"][:200] - flux], 0, atol=1e-6)
    assert all(term.kind != INITIAL for term in window.residual_terms) == is_start_built_in
    start = model({"x": np.array([0.3]), "t": np.zeros(1)})[0, 0]
    assert (abs(start - np.cos(0.3 * np.pi)) < 1e-12) == is_start_built_in


@pytest.mark.parametrize(
    ("top", "is_built_in"), [("u = x*(1 - x)", False), slow("u = sin(2*pi*x)", True)]
)
def test_a_value_is_built_in_only_if_it_keeps_the_answer_periodic(top, is_built_in):
    problem = walled("laplace(u) = 0", {"y_min": "u = 0", "y_max": top}, domain=STRIP)
    _, window, model = untrained(problem)
    assert all(term.boundary_name != "y_max" for term in window.residual_terms) == is_built_in
    x, h = np.array([0, 1e-4, 1 - 1e-4, 1]), 1e-4
    u = model({"x": x, "y": np.full(4, 0.7)})[:, 0]
    assert abs((u[1] - u[0]) / h - (u[3] - u[2]) / h) < 0.02


@pytest.mark.slow
def test_a_row_of_holes_is_solved_as_periodic():
    boundary, small = {"bore": "u = 1", "rest": "u = 0"}, {"width": 10, "depth": 2}
    problem = walled("laplace(u) = 0", boundary, domain=HOLED_STRIP, training=small)
    at = {"x": np.array([0, 0.7, 1]), "y": np.full(3, 0.5)}
    u = kacflow.train(problem, steps=40).predict(at)["u"]
    np.testing.assert_allclose(u, np.ravel(kacflow.simulate(problem, at=at)["u"]), atol=3e-3)
    assert u[0] == pytest.approx(u[-1], abs=1e-9)


@pytest.mark.slow
def test_a_rod_is_solved_and_saved_with_its_robin_end_built_in(tmp_path):
    problem = ROD.with_changes({"training": EXACT | {"width": 6, "depth": 2}})
    kacflow.train(problem, tmp_path, steps=25)
    error, spread = true_error(model := kacflow.load(tmp_path), lambda x: np.exp(x))
    assert error < 1e-5 * spread
    assert error / 3 <= model.result["error"]["u"] <= 10 * error


@pytest.mark.slow
def test_the_gradient_on_a_polygons_wall_is_right_in_float32():
    problem = walled("laplace(u) = 1", ROBIN[0], domain={"outline": PENTAGON}, training=EXACT)
    model = untrained(problem)[2]
    u, u_y = jax.value_and_grad(lambda y: model({"x": jnp.float32(1), "y": y}, jnp)[0])(0.0)
    assert abs(ROBIN[1](u, -u_y, 1)) < 1e-4


def heated_edge(x, y):
    """The series for CLASH."""
    k = np.pi * (np.arange(400)[:, None] + 0.5)
    growth = (np.exp(k * (x - 1)) + np.exp(-k * (x + 1))) / (1 - np.exp(-2 * k))
    return np.sum(2 / k**2 * growth * np.sin(k * y), axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [EXACT, {}])
def test_a_flux_that_disagrees_with_the_value_beside_it(settings):
    problem = CLASH.with_changes({"training": settings | {"width": 10, "depth": 2}})
    error, spread = true_error(kacflow.train(problem, steps=60), heated_edge)
    assert error < 3e-3 * spread


def test_by_default_a_value_is_a_penalty_only_if_it_clashes_with_a_flux():
    def penalties(flux):
        (window,) = choose_windows(CollocationProblem(CLASH.with_changes({"boundary.x_max": flux})))
        return {term.boundary_name for term in window.residual_terms if term.kind == BOUNDARY}

    assert penalties("dn(u) = 1 - u^4") == {"y_min", "x_max", "rest"}
    assert penalties("dn(u) = y - u^4") == {"x_max", "rest"}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pinn", "variational"])
def test_a_ring_with_a_flux_through_its_bore(method):
    boundary = {"outline": "u = 2.5*x/2", "bore": "dn(u) = 0"}
    problem = walled("laplace(u) = 0", boundary, domain=RING, training=EXACT | {"width": 10})
    model = kacflow.train(problem, steps=40, method=method)
    error, spread = true_error(model, lambda x, y: x + x / (x**2 + y**2))
    assert error < 5e-3 * spread


def test_a_run_that_began_with_only_its_values_built_in_carries_on_so():
    formulation = CollocationProblem(ROD.with_changes({"training": EXACT}))
    formulation.revision = 2
    (window,) = choose_windows(formulation)
    assert [term.boundary_name for term in window.residual_terms] == ["", "x_max"]
    assert len(window.trial.features) == 1


@pytest.mark.parametrize(
    ("boundary", "domain", "message"),
    [
        ({"x_min": "u = 1", "x_max": "dn(u) = -u^4"}, None, "linear in one field.*exact-dirichlet"),
        ({"x_min": "u = 1", "x_max": "dn(u) = 30*u"}, None, "without pinning u"),
        ({"x_min": ["u = 1", "dn(u) = 0"], "x_max": "none"}, None, "each field has one condition"),
        ({"y_min": "u = 0", "y_max": "dn(u) = x"}, STRIP, "smooth expressions"),
        slow({"bore": "dn(u) = 1", "rest": "u = 0"}, HOLED_STRIP, "not periodic"),
        slow({"bore": "u = 1", "rest": "u = 0"}, HOLED_STRIP, "not periodic"),
        slow({"foot": "u = 0", "rest": "dn(u) = 1"}, FOOTED_STRIP, "not periodic"),
        slow({"y_min": "u = abs(x - 0.5)", "rest": "u = 0.5"}, SQUARE, "smooth expression"),
        slow(
            {"rest": "dn(u) = -u"}, {"outline": {"polygon": L_SHAPE}}, "x = 1, y = 1.*variational"
        ),
    ],
)
def test_what_cannot_be_built_in_is_refused(boundary, domain, message):
    with pytest.raises(InputError, match=message):
        planned(walled("laplace(u) = 1", boundary, domain=domain), **EXACT)
