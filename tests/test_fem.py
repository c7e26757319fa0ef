import numpy as np
import pytest
from problems import L_SHAPE, RING, SQUARE, TAU, circle, periodic, rms, walled
from scipy import optimize, special

import kacflow
from kacflow import InputError, Problem, SolveError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.solvers import FEM
from kacflow.solvers.solver import Resolution, Solver


def error_of(problem, exact, shape, steps):
    inputs = Inputs(problem, 1, {})
    discretisation, solver = (
        inputs.discretisation,
        Solver(FEM, problem, find_feature_scales(inputs)),
    )
    shape = discretisation.fit_shape(shape)
    values = solver.march(inputs, np.array([1.0]), Resolution(shape, steps)).solution.coefficients[
        0, 0, 0
    ]
    cells = discretisation.elements(shape).interior
    gaps = cells.operators[0] @ values.ravel() - exact(
        *(cells.points[a].ravel() for a in cells.axes)
    )
    return np.sqrt(np.average(gaps**2, weights=cells.weights.ravel())), values.size


def manufactured(exact, domain, **boundary):
    parameters = {"exact": exact, "k": "2 + x", "f": "-div(k*grad(exact)) + exact_x"}
    return walled(
        "-div(k*grad(u)) + u_x = f",
        {"rest": "u = exact"} | boundary,
        None,
        domain,
        parameters=parameters,
    )


ROBIN = "dn(u) + 2*u = dn(exact) + 2*exact"


@pytest.mark.parametrize(
    ("problem", "exact", "shapes", "within"),
    [
        (manufactured("sin(3*x)", None, x_max=ROBIN), lambda x: np.sin(3 * x), [(33,), (65,)], 0.1),
        (
            manufactured("exp(x)*sin(2*pi*y)", SQUARE | {"periodic": ["y"]}, x_min=ROBIN),
            lambda x, y: np.exp(x) * np.sin(TAU * y),
            [(33, 32), (65, 64)],
            0.1,
        ),
        (
            manufactured("sin(x + y*z)", SQUARE | {"z": [0, 2]}, z_max=ROBIN),
            lambda x, y, z: np.sin(x + y * z),
            [(11, 11, 11), (21, 21, 21)],
            0.2,
        ),
        (
            manufactured("sin(x + 2*y)", RING, bore=ROBIN),
            lambda x, y: np.sin(x + 2 * y),
            [(2000,), (20000,)],
            0.3,
        ),
    ],
    ids=["interval", "channel", "box", "ring"],
)
def test_third_order_in_space(problem, exact, shapes, within):
    (coarse, few), (fine, many) = (error_of(problem, exact, shape, 1) for shape in shapes)
    ratio = 2 if problem.domain.region is None else (many / few) ** 0.5
    assert np.log(coarse / fine) / np.log(ratio) == pytest.approx(3, abs=within)
    assert fine < 1e-3


def test_fourth_order_in_time():
    problem = walled("u_t = 0.1*u_xx", "u = 0", "sin(pi*x)")
    coarse, fine = (
        error_of(problem, lambda x: np.exp(-0.1 * np.pi**2) * np.sin(np.pi * x), (4097,), n)[0]
        for n in (4, 8)
    )
    assert np.log2(coarse / fine) == pytest.approx(4, abs=0.1)
    assert fine < 1e-7


def quenched_slab(x, t):
    k = np.pi * np.arange(1, 400, 2)[:, None]
    return np.sum(4 / k * np.sin(k * x) * np.exp(-0.1 * k**2 * t), axis=0)


def inclusion(x, y):
    return np.where(
        np.hypot(x, y) < 0.5, 2 / 11 * x, x - 9 / 11 * 0.25 * x / (x**2 + y**2 + 1e-300)
    )


GLOWING = optimize.brentq(lambda T: 10 * (1000 - T) - 5.67e-8 * (T**4 - 300**4), 300, 1000)
CASES = {
    "initial value against the wall": (
        walled("u_t = 0.1*u_xx", "u = 0", 1),
        lambda x: quenched_slab(x, 1),
    ),
    "cylinder": (
        walled("u_t = 0.1*laplace(u)", "u = 0", 1, {"x": [0, 1], "symmetry": "cylindrical"}),
        lambda x: sum(
            2 * special.j0(z * x) * np.exp(-0.1 * z**2) / (z * special.j1(z))
            for z in special.jn_zeros(0, 30)
        ),
    ),
    "sphere": (
        walled("laplace(u) = -6", "dn(u) = -u", None, {"x": [0, 1], "symmetry": "spherical"}),
        lambda x: 3 - x**2,
    ),
    "rod, with its axis": (
        walled("laplace(u) = 0", "u = x^2 - 2*y^2", None, SQUARE | {"symmetry": "cylindrical"}),
        lambda x, y: x**2 - 2 * y**2,
    ),
    "two layers": (
        walled(
            "div(where(x < 0.37, 1, 300)*grad(u)) = 0",
            {"x_min": "u = 293", "x_max": "300*dn(u) = 200"},
        ),
        lambda x: 293 + 200 * (np.minimum(x, 0.37) + np.maximum(x - 0.37, 0) / 300),
    ),
    "layers, with the capacity as a divisor": (
        walled(
            "u_t = div(k*grad(u))/k",
            {"x_min": "u = 0", "x_max": "u = 0"},
            "sin(2*pi*x)/k",
            {"x": [0, 1], "t": [0, 0.02]},
            parameters={"k": "where(x < 0.5, 1, 5)"},
        ),
        lambda x: np.exp(-0.02 * TAU**2) * np.sin(TAU * x) / np.where(x < 0.5, 1, 5),
    ),
    "round inclusion": (
        walled(
            "div(where(x^2 + y^2 < 0.25, 10, 1)*grad(u)) = 0",
            "u = x - 9/44*x/(x^2 + y^2)",
            None,
            {"x": [-1, 1], "y": [-1, 1]},
        ),
        inclusion,
    ),
    "conductivity that depends on the field": (
        walled("div((1 + u)*grad(u)) = 0", {"x_min": "u = 0", "x_max": "u = 2"}),
        lambda x: np.sqrt(1 + 8 * x) - 1,
    ),
    "radiating wall": (
        walled("10*u_xx = 0", {"x_min": "u = 1000", "x_max": "10*dn(u) = 5.67e-8*(300^4 - u^4)"}),
        lambda x: 1000 + (GLOWING - 1000) * x,
    ),
    "travelling front": (
        walled(
            "u_t = u_xx + 6*u*(1 - u)",
            "u = front",
            "front",
            parameters={"front": "(1 + exp(x - 5*t + 3))^-2"},
        ),
        lambda x: (1 + np.exp(x - 2)) ** -2,
    ),
    "corner that points inward": (
        walled(
            "laplace(u) = 0",
            "u = ((x - 1)^2 + (y - 1)^2)^(1/3)*cos(2/3*atan2(x - y, 2 - x - y))",
            None,
            {"outline": {"polygon": L_SHAPE}},
        ),
        lambda x, y: (
            np.hypot(x - 1, y - 1) ** (2 / 3) * np.cos(2 / 3 * np.arctan2(x - y, 2 - x - y))
        ),
    ),
    "part of a wall": (
        walled(
            "laplace(u) = 0",
            {"inlet": "dn(u) = -y", "rest": "u = x*y"},
            None,
            SQUARE | {"parts": {"inlet": "x == 0 and y < 0.3"}},
        ),
        lambda x, y: x * y,
    ),
    "periodic cell with a hole": (
        walled(
            "laplace(u) = -8*pi^2*wave",
            "u = wave",
            None,
            SQUARE | {"periodic": ["x", "y"], "holes": {"pore": circle(0.2, 0.3, 0.5)}},
            parameters={"wave": "sin(2*pi*(x + y))"},
        ),
        lambda x, y: np.sin(TAU * (x + y)),
    ),
    "periodic, with a diffusivity that varies": (
        periodic("u_t = (2 + sin(2*pi*x))/(4*pi^2)*u_xx + u*sin(2*pi*x)"),
        lambda x: np.exp(-2) * np.sin(TAU * x),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_stated_error_holds_against_a_closed_form(name):
    problem, exact = CASES[name]
    solution = kacflow.simulate(
        problem, times=None if problem.domain.steady else problem.domain.time.high
    )
    lines = [solution[axis] for axis in problem.domain.axes]
    truth = exact(*(lines if problem.domain.region else np.ix_(*lines)))
    assert solution.notes["tolerance_met"]
    assert (
        rms(solution["u"].squeeze() - truth)
        <= solution["u_error"].item() + 1e-9 * rms(truth)
        <= 2e-3 * truth.std()
    )


def test_coupled_fields_exchange_through_a_reaction():
    problem = Problem(
        fields=["a", "b"],
        equations=["b_t = 0.1*b_xx + a", "a_t = 0.1*a_xx - b"],
        domain={"x": [0, 1], "t": [0, 1]},
        boundary={"outline": ["dn(a) = 0", "dn(b) = 0"]},
        initial={"a": "cos(pi*x)", "b": 0},
    )
    solution = kacflow.simulate(problem, times=1)
    mode = np.exp(-0.1 * np.pi**2) * np.cos(np.pi * solution["x"])
    np.testing.assert_allclose(
        [solution["a"][0, 0], solution["b"][0, 0]],
        np.outer([np.cos(1), np.sin(1)], mode),
        atol=1e-5,
    )


@pytest.mark.slow
def test_a_blow_up_says_when():
    with pytest.raises(SolveError, match=r"blows up at about t = 0\.(5|49)"):
        kacflow.simulate(walled("u_t = u_xx + u^2", "dn(u) = 0", 2))


def test_a_steady_state_that_nothing_fixes_is_refused():
    with pytest.raises(InputError, match="only up to a constant"):
        kacflow.simulate(walled("u_xx = 0", "dn(u) = 0"))


@pytest.mark.parametrize(
    ("equation", "initial", "domain", "message"),
    [
        ("laplace(u) = where((x-0.37)^2 + (y-0.41)^2 < 1e-8, 1, 0)", None, SQUARE, "too narrow"),
        ("div(where(abs(x - 0.4137) < 1e-12, 2e-12, 1)*grad(u)) = 1", None, None, "too narrow"),
        ("u_t + u_x = 0", "sin(5*x)", None, "flows in there"),
    ],
)
def test_what_would_be_solved_wrongly_is_refused(equation, initial, domain, message):
    with pytest.raises(kacflow.InputError, match=message):
        kacflow.simulate(walled(equation, "u = 0" if initial is None else "none", initial, domain))


def test_a_brief_pulse_is_not_missed():
    problem = walled("u_t = u_xx + where(abs(t - 0.4137) < 1e-6, 5e5, 0)", "dn(u) = 0", 0)
    np.testing.assert_allclose(kacflow.simulate(problem, times=1)["u"], 1, rtol=1e-6)


def test_a_steep_exponential_does_not_overflow():
    problem = walled("u_xx = 1e6*exp((x - 1)/0.001)", "u = x")
    assert kacflow.simulate(problem, at={"x": [0.999]})["u"][0, 0] == pytest.approx(
        np.exp(-1), abs=1e-3
    )


@pytest.mark.slow
def test_the_error_around_a_small_hole_is_stated():
    domain = {"outline": circle(1), "holes": {"wire": circle(0.001)}}
    problem = walled("laplace(u) = 0", {"wire": "u = 1", "outline": "u = 0"}, None, domain)
    radii = np.sqrt(np.linspace(0.002, 0.998, 200))
    solution = kacflow.simulate(problem, at={"x": radii, "y": 0 * radii})
    assert rms(solution["u"][0] - np.log(radii) / np.log(0.001)) <= solution["u_error"][0]
