"""Operators and single solutions with point, line and plane sources, against Green's functions."""

import math

import jax
import numpy as np
import pytest
import sympy
from problems_with_sources import CUBE, DISC, HELD, KELVIN, LINE, SQUARE, in_square, stated
from scipy.special import erfc, exp1, k0

import kacflow
from kacflow import InputError, Problem
from kacflow.methods import default_method
from kacflow.methods.collocation.sources import singular_parts
from kacflow.numerics.heat_kernel import kernel_integral
from kacflow.problem.evaluate import Evaluator

POINT = "delta(x - 0.3)*delta(y - 0.4)"
BEAM = {"outline": ["u = 0", "u_xx = 0"]}
START = {"initial": {"u": 0}}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_kernels_integral_is_theis_bessels_and_the_error_function():
    r = np.geomspace(1e-3, 8, 30)
    np.testing.assert_allclose(kernel_integral(1, r**2 / 4, 0, 2), exp1(r**2 / 8), 1e-9)
    np.testing.assert_allclose(kernel_integral(1, r**2 / 4, 9, 1e12), 2 * k0(3 * r), 1e-9)
    solid = kernel_integral(1.5, r**2 / 4, 0, 1) / math.sqrt(4 * math.pi)
    np.testing.assert_allclose(solid, erfc(r / 2) / r, 1e-9)


def test_an_anisotropic_plumes_singular_part_is_its_field_in_open_space():
    equation = "4*u_xx + u_yy - 6*u_x + 3*delta(2*x - 0.6)*delta(y - 0.4) = 0"
    (part,) = singular_parts(stated(equation, SQUARE)).by_field
    x, y = np.array([0.5, -0.1]), np.array([0.2, 0.3])
    plume = 1.5 / 2 * np.exp(0.75 * x) * k0(1.5 * np.hypot(x / 2, y)) / (2 * math.pi)
    np.testing.assert_allclose(Evaluator({"x": x + 0.3, "y": y + 0.4})(part), plume, 1e-9)


def test_a_forces_singular_part_is_kelvins_solution():
    parts = sympy.Matrix(singular_parts(KELVIN).by_field)
    inner, rim = ([Evaluator({"x": 0.6 * r, "y": 0.8 * r})(p) for p in parts] for r in (0.5, 1))
    expected = np.array([[0.48, 0.64 + 2 * math.log(2)], [0.48, 0.64]]) / (6 * math.pi)
    assert inner[0] == pytest.approx(expected[0, 0])
    np.testing.assert_allclose(np.subtract(inner, rim), expected[0] - expected[1], atol=1e-12)


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (stated(f"(1 + u^2)*laplace(u) = {POINT}", SQUARE), "the conductivity depends on a field"),
        (stated(f"laplace(u) = where(z > 0.5, {POINT}, 0)", CUBE), "jumps along the source"),
        (stated("laplace(u) = delta(x^2 + y^2 - 0.2)*delta(z - 0.5)", CUBE), "curved"),
        (stated("u_x = delta(x - 0.5)", LINE, {"x_min": "u = 0", "x_max": "none"}), "first order"),
        (stated("u_xx = delta(x - 1.5)", LINE), "outside the domain"),
    ],
)
def test_one_solution_refuses_a_source_whose_singular_part_is_not_known(problem, cause):
    with pytest.raises(InputError, match=cause):
        kacflow.train(problem, "run", steps=1)


@slow
@pytest.mark.parametrize(
    ("problem", "value"),
    [
        (stated("u_xxxx = delta(x - 0.3)", LINE, BEAM, {"p": "at(u, x=0.3)"}), 0.0147),
        (
            stated("u_xx = 4*u^2*delta(x - 0.5)", LINE, {"outline": "u = 1"}, {"p": "minimum(u)"}),
            (5**0.5 - 1) / 2,
        ),
        (
            stated(
                "-u_xx = delta(x)", LINE, {"x_min": "dn(u) = 0", "x_max": "u = 0"}, {"p": "mean(u)"}
            ),
            0.5,
        ),
        (
            stated(
                "-laplace(u) = delta(sqrt(x^2 + y^2) - 0.4)", DISC, HELD, {"p": "at(u, x=0, y=0)"}
            ),
            -0.4 * math.log(0.4),
        ),
        (
            stated(
                "laplace(laplace(u)) = delta(x)*delta(y)",
                DISC,
                {"outline": ["u = 0", "dn(u) = 0"]},
                {"p": "at(u, x=0, y=0)"},
            ),
            1 / (16 * math.pi),
        ),
        (KELVIN.with_changes({"outputs": {"p": "at(u, x=0.3, y=0.4)"}}), 0.08 / math.pi),
    ],
)
def test_one_solution_has_the_greens_functions_value(problem, value):
    result = kacflow.train(problem, "run", steps=25).result
    assert result["outputs"]["p"] == pytest.approx(value, rel=1e-3)
    assert abs(result["outputs"]["p"] - value) < 5 * result["error"]["p"] + 1e-6 * value


@slow
def test_a_saved_solution_keeps_its_singular_part_in_numpy_and_in_jax():
    outputs = {"slope": "u_y", "peak": "maximum(u)"}
    kacflow.train(stated(f"-laplace(u) = {POINT}", SQUARE, HELD, outputs), "run", steps=25)
    model, (x, y) = kacflow.load("run"), np.array([[0.3, 0.6], [0.42, 0.7]])
    exact, above = (
        np.array([in_square(a, b + step, 0.3, 0.4) for a, b in zip(x, y, strict=True)])
        for step in (0, 1e-7)
    )
    answer = model.predict({"x": np.c_[x, y]})
    np.testing.assert_allclose(answer["u"].ravel(), exact, atol=3e-5)
    np.testing.assert_allclose(answer["slope"].ravel(), (above - exact) / 1e-7, rtol=2e-3)
    assert np.isinf(answer["peak"]).all()
    traced = jax.jit(model)({"x": x, "y": y})
    np.testing.assert_allclose(traced["u"], exact, atol=3e-5)


@slow
def test_a_leak_is_located_from_readings():
    rng = np.random.default_rng(0)
    x, y = (each.ravel() for each in np.meshgrid([0.1, 0.35, 0.6, 0.9], [0.15, 0.55, 0.85]))
    readings = [2 * in_square(a, b, 0.7, 0.35) for a, b in zip(x, y, strict=True)]
    unknowns = {name: {"unknown": 0.5, "low": 0.05, "high": 0.95} for name in "ab"}
    problem = stated(
        "-laplace(u) = q*delta(x - a)*delta(y - b)",
        SQUARE,
        parameters=unknowns | {"q": {"unknown": 1}},
        observations={
            "values": {"x": x, "y": y, "u": readings + 1e-3 * rng.normal(size=12)},
            "noise": 1e-3,
        },
    )
    found = kacflow.train(problem, "run", steps=60).result["unknowns"]
    for name, truth in {"a": 0.7, "b": 0.35, "q": 2}.items():
        assert found[name]["low"] < truth < found[name]["high"] < found[name]["low"] + 0.05 * truth


def test_the_well_field_has_the_drawdown_of_image_wells():
    problem = Problem.load("well-field")
    assert default_method(problem).name == "reduced-basis"
    result = kacflow.simulate(problem, {name: [value] for name, value in WELL_INPUTS.items()})
    for name, value in drawdowns().items():
        assert abs(result[name].item() - value) <= result[f"{name}_error"].item() < 1e-3 * value


@slow
def test_the_well_fields_surrogate_has_errors_that_hold():
    model = kacflow.train("well-field", "run", steps=300)
    result = model.predict({name: [value] for name, value in WELL_INPUTS.items()})
    assert result["trusted"].all()
    for name, value in drawdowns().items():
        assert abs(result[name].item() - value) <= result[f"{name}_error"].item() < 1e-2 * value


WELL_INPUTS = {"T": 300, "north": 1000, "east": 500, "south": 250}


def drawdowns():
    wells, rates = np.array([-100 + 300j, 350 + 50j, -150 - 400j]), np.array([1000, 500, 250])

    def at(z):
        images = np.abs(800**2 - z * wells.conj()) / 800
        return rates @ np.log(images / np.abs(z - wells)) / (2 * math.pi * 300)

    return {"village": at(0), "north_well": at(-98 + 300j), "from_lake": 1750}
