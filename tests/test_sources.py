"""Point, line and plane sources in the classical solver, against Green's functions."""

import math

import numpy as np
import pytest
from problems_with_sources import (
    CUBE,
    DISC,
    HELD,
    INSULATED,
    KELVIN,
    LINE,
    SQUARE,
    ball_of,
    in_cube,
    in_square,
    stated,
)
from scipy.integrate import quad
from scipy.special import exp1, k0

import kacflow
from kacflow import InputError, Problem
from kacflow.geometry.bricks import box_mesh, box_tetrahedra
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.problem.language.symbolic import symbol
from kacflow.problem.sources import Support
from kacflow.solvers import FEM
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.elements import FiniteElements
from kacflow.spaces.points import Points
from kacflow.spaces.sources import PlacedSupport

X, Y, Z = map(symbol, "xyz")
POINT = "delta(x - 0.3)*delta(y - 0.4)"
START = {"initial": {"u": 0}}
slow = pytest.mark.slow


def assert_right(result, expected, rtol):
    """Each output is near its value at the last time, and within an error that is not vast."""
    for name, value in expected.items():
        found, error = (np.ravel(result[key])[-1] for key in (name, f"{name}_error"))
        assert abs(found - value) <= error + 1e-9 * abs(value) <= rtol * abs(value), name


def solved(problem, inputs=None):
    times = None if problem.domain.steady else [problem.domain.time.high]
    return kacflow.simulate(problem, inputs, times=times)


@pytest.mark.parametrize(
    ("levels", "integral"),
    [
        ([X - 0.5], 0.5),  # on facets
        ([2 * X], 0.25),  # on the boundary
        ([X - 0.5, 4 * Y - 1], 0.125),  # along edges
        ([X + Y - 0.7], 0.35),
        ([X - Z, Y - Z], 0.5),  # through vertices
        ([(X - 0.5) ** 2 + (Y - 0.5) ** 2 + (Z - 0.4) ** 2 - 0.09], 0.4 * 2 * math.pi * 0.3),
        ([(X - 0.5) ** 2 + (Y - 0.5) ** 2 - 0.09, Z - 0.2], 0.2 * math.pi),
    ],
)
@pytest.mark.parametrize("cells", [box_mesh, box_tetrahedra])
def test_a_rule_integrates_the_deltas_of_any_levels(cells, levels, integral):
    domain, mesh = stated("laplace(u) = 0", CUBE).domain, cells([np.linspace(0, 1, 3)] * 3)
    elements = FiniteElements(domain, mesh, 2, mesh.number_nodes(2))
    rule = PlacedSupport(Support(tuple(levels)), domain, mesh).rule(elements)
    load = rule.integrals[0] @ np.ones((rule.weights.size, 1))
    assert elements.nodes[:, 2] @ load[:, 0] == pytest.approx(integral, rel=1e-4)


@pytest.mark.parametrize(
    ("equation", "domain", "boundary", "place", "value"),
    [
        ("-u_xx = delta(2*x - 0.6)", LINE, HELD, "x=0.3", 0.105),
        ("-u_xx = delta(x^2 - 0.25)", LINE, HELD, "x=0.5", 0.25),
        ("u_xx = 4*u^2*delta(x - 0.5)", LINE, {"outline": "u = 1"}, "x=0.5", (5**0.5 - 1) / 2),
        ("-u_xx = delta(x)", LINE, {"x_min": "dn(u) = 0", "x_max": "u = 0"}, "x=0", 1),
        ("u - u_xx = delta(x - 1.3)", LINE | {"periodic": ["x"]}, {}, "x=0.3", 0.5 / np.tanh(0.5)),
        ("-laplace(u) = delta(x - 0.5)", ball_of(LINE), {"x_max": "u = 0"}, "x=0.2", 0.25),
        ("-laplace(u) = delta(x)/x^2", ball_of(LINE), {"x_max": "u = 0"}, "x=0.5", 1),
        (f"-laplace(u) = {POINT}", SQUARE, HELD, "x=0.6, y=0.7", in_square(0.6, 0.7, 0.3, 0.4)),
        pytest.param(
            "-laplace(u) = delta(sqrt(x^2 + y^2) - 0.4)",
            DISC,
            HELD,
            "x=0, y=0",
            -0.4 * math.log(0.4),
            marks=slow,
        ),
        pytest.param(
            "-laplace(u) = where(0.2 < y < 0.5, delta(x - 0.3), 0)",
            SQUARE,
            HELD,
            "x=0.6, y=0.7",
            quad(lambda y: in_square(0.6, 0.7, 0.3, y), 0.2, 0.5)[0],
            marks=slow,
        ),
        pytest.param(
            "u - laplace(u) = delta(x)*delta(y - 0.3)",
            SQUARE | {"periodic": ["x", "y"]},
            {},
            "x=0.3, y=0.7",
            k0(np.hypot(*np.ogrid[-24.7:25, -24.6:25])).sum() / (2 * math.pi),
            marks=slow,
        ),
        pytest.param(
            f"-laplace(u) = {POINT}*delta(z - 0.5)",
            CUBE,
            HELD,
            "x=0.6, y=0.7, z=0.4",
            in_cube((0.6, 0.7, 0.4), (0.3, 0.4, 0.5)),
            marks=slow,
        ),
        pytest.param(
            f"-laplace(u) = {POINT}*sin(pi*z)",
            CUBE,
            HELD,
            "x=0.6, y=0.7, z=0.5",
            in_square(0.6, 0.7, 0.3, 0.4, math.pi**2),
            marks=slow,
        ),
    ],
)
def test_a_steady_source_gives_its_greens_function(equation, domain, boundary, place, value):
    problem = stated(equation, domain, boundary, {"probe": f"at(u, {place})"})
    assert_right(solved(problem), {"probe": value}, 1e-2 if "z" in domain else 1e-3)


def test_away_from_a_point_source_the_error_falls_at_the_elements_order():
    problem = stated(f"-laplace(u) = {POINT}", SQUARE, training={"grid": {"x": 8, "y": 8}})
    inputs, errors = Inputs(problem, 1, {}), []
    solver = Solver(FEM, problem, find_feature_scales(inputs))
    coarse = solver.discretisation.coarsest_shape
    far = np.random.default_rng(0).uniform([0, 0.65], 1, (400, 2))
    exact = [in_square(*place, 0.3, 0.4) for place in far]
    for factor in (2, 4):
        resolution = Resolution(solver.discretisation.scaled_shape(coarse, factor), 1)
        field = solver.march(inputs, np.array([problem.domain.time.high]), resolution).solution
        errors.append(np.std(field.at(Points.from_array(problem.domain, far)).ravel() - exact))
    assert errors[1] < 1e-6
    assert 2.7 < math.log2(errors[0] / errors[1]) < 3.7


def test_a_well_spoils_only_the_outputs_that_reach_it_and_the_fields_error_holds():
    outputs = {
        "on": "at(u, x=0, y=0)",
        "lowest": "minimum(u)",
        "energy": "integral(dot(grad(u), grad(u)))",
        "highest": "maximum(u + 1)",
        "beside": "at(u, x=0.01, y=0)",
        "outside": "minimum(where(x > 0.5, u, 0))",
        "mean": "mean(u)",
        "inflow": "integral(dn(u), outline)",
    }
    problem = stated("laplace(u) = 2*pi*delta(x)*delta(y)", DISC, outputs=outputs)
    x, y = np.random.default_rng(0).uniform(-0.7, 0.7, (2, 4000))
    result = kacflow.simulate(problem, at={"x": np.c_[x, y]})
    limits = {name: note["value"] for name, note in result.notes["unbounded"].items()}
    assert limits == {"on": "-inf", "lowest": "-inf", "energy": "inf"}
    finite = {"highest": 1, "beside": math.log(0.01), "mean": -0.5, "inflow": 2 * math.pi}
    assert_right(result, finite, 1e-3)
    error = np.sqrt(np.mean((result["u"].ravel() - np.log(np.hypot(x, y))) ** 2))
    assert error < result["u_error"].item() < 1e-3


def test_a_source_in_a_flux_is_the_same_as_one_on_the_wall():
    outputs = {"probe": "at(u, x=0.6, y=0.5)", "heat": "integral(dn(u), y_min)"}
    outputs |= {"on": "at(u, x=0.3, y=0)", "opposite": "at(u + 1, x=0.3, y=1)"}
    n = np.arange(1, 40) * math.pi
    exact = 2 * np.sum(np.sin(0.3 * n) * np.sin(0.6 * n) * np.sinh(n / 2) / np.cosh(n) / n)
    boundary = {"y_min": "dn(u) = delta(x - 0.3)", "rest": "u = 0"}
    result = solved(stated("laplace(u) = 0", SQUARE, boundary, outputs))
    assert_right(result, {"probe": exact, "heat": 1, "opposite": 1}, 1e-3)
    assert list(result.notes["unbounded"]) == ["on"]


def test_a_pump_on_the_axis_that_stops_gives_theis_recovery():
    domain = {"x": [0, 20], "t": [0, 2], "symmetry": "cylindrical"}
    equation = "u_t = laplace(u) + where(t < 1, rate, 0)*delta(x)/(2*pi*x)"
    rate = {"rate": {"random": "uniform", "low": 1, "high": 5}}
    outputs = {"probe": "at(u, x=0.5)", "peak": "maximum(u)"}
    problem = stated(equation, domain, {"x_max": "u = 0"}, outputs, parameters=rate, **START)
    result = kacflow.simulate(problem, {"rate": [3]}, times=[0, 0.5, 2])
    assert_right(result, {"probe": 3 * (exp1(1 / 32) - exp1(1 / 16)) / (4 * math.pi)}, 1e-3)
    assert np.isinf(result["peak"]).ravel().tolist() == [False, True, False]


@slow
def test_a_point_force_gives_kelvins_solution():
    result = solved(KELVIN)
    assert_right(result, {"along": (2 * math.log(2) + 0.64) / (6 * math.pi)}, 1e-4)
    assert result.notes["unbounded"]["peak"]["exponent"] == 1


def test_each_input_puts_its_source_where_it_says():
    place = {"a": {"random": "uniform", "low": 0.2, "high": 0.8}}
    for equation, domain, where, exact in (
        ("-u_xx = delta(x - a)", LINE, "x=0.9", lambda a: 0.1 * a),
        (
            "-laplace(u) = delta(x - a)*delta(y - 0.4)",
            SQUARE,
            "x=0.6, y=0.7",
            lambda a: in_square(0.6, 0.7, a, 0.4),
        ),
    ):
        problem = stated(equation, domain, HELD, {"probe": f"at(u, {where})"}, parameters=place)
        result = solved(problem, {"a": [0.31, 0.77]})
        np.testing.assert_allclose(result["probe"].ravel(), [exact(0.31), exact(0.77)], rtol=1e-4)


def test_a_source_at_a_random_place_follows_its_history():
    place = {"random": "uniform", "low": 0.2, "high": 0.8}
    inputs = {"a": place, "q": {"random": "gaussian", "of": ["t"], "std": 1, "length": 1}}
    equation, outputs = "u_t = u_xx + q*delta(x - a)", {"heat": "integral(u)"}
    problem = stated(equation, LINE | {"t": [0, 1]}, INSULATED, outputs, parameters=inputs, **START)
    given = {"a": 0.3, "t": [0, 1], "q": [1, 3]}
    result = kacflow.simulate(problem, given, times=[1], tolerance="5%")
    assert result["heat"].item() == pytest.approx(2, rel=1e-6)


@slow
def test_a_moving_source_leaves_the_heat_kernels_trail():
    outputs = {"probe": "at(u, x=0.5)", "heat": "integral(u)"}
    equation = "u_t = 0.005*u_xx + delta(x - 0.3 - 0.4*t)"
    problem = stated(equation, LINE | {"t": [0, 1]}, INSULATED, outputs, **START)
    trail = quad(lambda s: np.exp(-((0.4 * s - 0.2) ** 2) / (0.02 * s)) / s**0.5, 0, 1)[0]
    result = kacflow.simulate(problem, times=[1], tolerance=1e-3)
    assert_right(result, {"probe": trail / math.sqrt(0.02 * math.pi), "heat": 1}, 1e-3)


def test_a_declared_delta_is_an_ordinary_name():
    problem = stated("-u_xx = delta", LINE, HELD, {"peak": "at(u, x=0.5)"}, parameters={"delta": 8})
    assert not problem.sources
    assert_right(solved(problem), {"peak": 1}, 1e-6)
    keys = {"domain": LINE, "boundary": {"outline": "delta = 0"}}
    assert not Problem(fields=["delta"], equations=["delta_xx = 1"], **keys).sources


@pytest.mark.parametrize(
    ("term", "cause"),
    [
        ("delta(t - 0.5)", "An impulse at one time"),
        ("delta(x - 0.5)^2", "in a power"),
        ("delta(x - 0.5)*delta(2*x - 1)", "more deltas than directions"),
        ("exp(delta(x - 0.5))", "a function"),
        ("diff(delta(x - 0.5), x)", "differentiates delta"),
        ("div(delta(x - 0.5)*grad(u))", "differentiates delta|by a derivative"),
        ("delta(u - 0.5)", "has a field"),
        ("u_t*delta(x - 0.5)", "by a derivative"),
        (f"u*{POINT}", "which is infinite there"),
        ("u*delta(x - t)", "must be fixed"),
        ("delta(x - 2)", "outside the domain"),
        ("delta((x - 0.5)^2)", "touches zero|acts nowhere|must cross zero"),
        ("delta(abs(x - 0.5))", "touches zero|acts nowhere|must cross zero"),
    ],
)
def test_a_delta_with_no_meaning_is_refused_with_the_cause(term, cause):
    with pytest.raises(InputError, match=cause):
        solved(stated(f"u_t = laplace(u) + {term}", SQUARE | {"t": [0, 1]}, **START))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"initial.u": "delta(x - 0.5)"}, "narrow Gaussian"),
        ({"outputs.total": "integral(u*delta(x - 0.5))"}, r"write at\(e"),
        ({"boundary.outline": "u = delta(x - 0.5)"}, "prescribed value"),
        ({"domain.symmetry": "cylindrical", "equations": ["u_t = delta(x)"]}, r"\(2\*pi\*x\)"),
    ],
)
def test_a_delta_out_of_place_is_refused_with_the_cause(changes, cause):
    with pytest.raises(InputError, match=cause):
        stated("u_t = laplace(u)", SQUARE | {"t": [0, 1]}, **START).with_changes(changes)


def test_no_method_or_solver_ignores_a_source():
    from kacflow.api.check import solver_rejections
    from kacflow.methods import METHODS, check_method

    domain = LINE | {"t": [0, 1], "periodic": ["x"]}
    initial = {"u": {"random": "sines", "modes": 2}}
    problem = stated("u_t = u_xx + delta(x - 0.3)", domain, {}, initial=initial)
    reasons = solver_rejections(problem)
    assert reasons.pop("fem") is None
    assert all("delta" in reason for reason in reasons.values())
    for name in set(METHODS) - {"supervised", "reduced-basis", "polynomial-chaos", "pinn"}:
        with pytest.raises(InputError, match="These do: supervised"):
            check_method(METHODS[name], problem)
