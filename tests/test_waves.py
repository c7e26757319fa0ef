"""Waves and fourth derivatives, which the solvers and operators take through hidden fields."""

import jax
import numpy as np
import pytest
from numpy import cos, exp, pi, sin
from problems import SQUARE, circle, rms, uniform
from scipy.special import j0, jn_zeros

import kacflow
from kacflow import InputError, Problem
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.problem.forms.lowering import lowered
from kacflow.solvers import FEM
from kacflow.solvers.solver import Resolution, Solver

slow = pytest.mark.slow
PINNED = ["u = 0", "u_xx = 0"]
CANTILEVER = {"x_min": ["u = 0", "u_x = 0"], "x_max": ["u_xx = 0", "u_xxx = 0"]}
ROOT = 1.8751040687  # of cos·cosh = -1, for a cantilever's first mode
MODE = f"cosh({ROOT}*x) - cos({ROOT}*x) - 0.7340955138*(sinh({ROOT}*x) - sin({ROOT}*x))"


def wave(equation, boundary, start=0, rate=0, end=1, domain=None, **keys):
    """On the unit interval, unless the domain says. With no `end` it is steady."""
    domain = ({} if "outline" in (domain or {}) else {"x": [0, 1]}) | (domain or {})
    if end:
        domain, keys["initial"] = domain | {"t": [0, end]}, {"u": start, "u_t": rate}
    if boundary:
        keys["boundary"] = boundary if isinstance(boundary, dict) else {"rest": boundary}
    return Problem(fields=["u"], equations=[equation], domain=domain, **keys)


def ringing(t, frequency, decay):
    """An oscillator that is let go from 1."""
    damped = np.sqrt(frequency**2 - decay**2)
    return exp(-decay * t) * (cos(damped * t) + decay / damped * sin(damped * t))


def first_mode(x):
    z = ROOT * x
    return np.cosh(z) - cos(z) - 0.7340955138 * (np.sinh(z) - sin(z))


def pulse(x):
    return exp(-((x / 0.1) ** 2))


def crossing(equation):
    """A pulse that runs into a medium of half the speed."""
    start = "exp(-((x + 0.5)/0.1)^2)"
    rate, speed = f"200*(x + 0.5)*{start}", {"c": "where(x < 0, 1, 0.5)"}
    return wave(equation, "u_t + c*dn(u) = 0", start, rate, 1, {"x": [-1, 1]}, parameters=speed)


def acoustic(boundary, start, equations=("u_t = -v_x", "v_t = -u_x"), fields="uv", **domain):
    return Problem(
        fields=list(fields),
        equations=list(equations),
        domain={"x": [0, 1], "t": [0, 1]} | domain,
        boundary=boundary,
        initial=dict.fromkeys(fields, 0) | {"u": start},
    )


QUICK = {
    "an absorbing end": (
        lambda: wave("u_tt = u_xx", {"x_min": "u = sin(3*t)^3", "x_max": "u_t = -u_x"}, end=1.5),
        lambda x, t: sin(3 * np.maximum(t - x, 0)) ** 3,
    ),
    "damping in the flux, with free ends": (
        lambda: wave("u_tt = u_xx + 0.02*u_xxt", "dn(u) = 0", "cos(pi*x)"),
        lambda x, t: cos(pi * x) * ringing(t, pi, 0.01 * pi**2),
    ),
    "a cantilever": (
        lambda: wave("u_tt = -u_xxxx", CANTILEVER, MODE),
        lambda x, t: first_mode(x) * cos(ROOT**2 * t),
    ),
    "a steady beam with a step in its stiffness": (
        lambda: wave(
            "diff(EI*u_xx, x, x) = 0",
            CANTILEVER | {"x_max": ["EI*u_xx = 1", "diff(EI*u_xx, x) = 0"]},
            end=0,
            parameters={"EI": "where(x < 0.5, 2, 1)"},
        ),
        lambda x: x**2 / 4 + np.maximum(x - 0.5, 0) ** 2 / 4,
    ),
}
SLOW = {
    "periodic": (
        lambda: wave(
            "u_tt = u_xx", None, "sin(2*pi*x)", "-2*pi*cos(2*pi*x)", 1, {"periodic": ["x"]}
        ),
        lambda x, t: sin(2 * pi * (x - t)),
    ),
    "a stiffness that jumps": (
        lambda: crossing("u_tt = div(c^2*grad(u))"),
        lambda x, t: np.where(
            x < 0, pulse(x + 0.5 - t) + pulse(0.5 - x - t) / 3, 4 / 3 * pulse(2 * x + 0.5 - t)
        ),
    ),
    "a speed that jumps": (
        lambda: crossing("u_tt = c^2*u_xx"),
        lambda x, t: np.where(
            x < 0, pulse(x + 0.5 - t) - pulse(0.5 - x - t) / 3, 2 / 3 * pulse(2 * x + 0.5 - t)
        ),
    ),
    "a fast wave that only the rate shows": (
        lambda: wave("u_tt = u_xx", "u = 0", "sin(pi*x)", "0.5*sin(20*pi*x)", 0.53),
        lambda x, t: sin(pi * x) * cos(pi * t) + sin(20 * pi * x) * sin(20 * pi * t) / (40 * pi),
    ),
    "a breather": (
        lambda: wave(
            "u_tt = u_xx - sin(u)", "dn(u) = 0", 0, "3.2*sech(0.8*x)", 5, {"x": [-20, 20]}
        ),
        lambda x, t: 4 * np.arctan(4 / 3 * sin(0.6 * t) / np.cosh(0.8 * x)),
    ),
    "a damped beam": (
        lambda: wave("u_tt = -u_xxxx - 0.002*u_xxxxt", PINNED, "sin(pi*x)"),
        lambda x, t: sin(pi * x) * ringing(t, pi**2, 0.001 * pi**4),
    ),
    "a steady plate": (
        lambda: wave(
            "u_xxxx + 2*u_xxyy + u_yyyy = 4*pi^4*sin(pi*x)*sin(pi*y)",
            {"x_min": ["u = 0", "u_xx + 0.3*u_yy = 0"], "rest": ["u = 0", "laplace(u) = 0"]},
            end=0,
            domain=SQUARE,
        ),
        lambda x, y: sin(pi * x) * sin(pi * y),
    ),
    "a clamped disc": (
        lambda: wave(
            "laplace(laplace(u)) = 64",
            {"x_max": ["u = 0", "dn(u) = 0"]},
            end=0,
            domain={"symmetry": "cylindrical"},
        ),
        lambda x: (1 - x**2) ** 2,
    ),
    "a room": (
        lambda: wave(
            "u_tt = laplace(u)", "dn(u) = 0", "cos(pi*x)*cos(pi*z)", 0, 0.5, SQUARE | {"z": [0, 1]}
        ),
        lambda x, y, z, t: cos(pi * x) * cos(pi * z) * cos(np.sqrt(2) * pi * t),
    ),
    "an elastic block on rollers": (
        lambda: Problem(
            fields=["u", "v"],
            equations=["d_tt = div(2*sym(grad(d)) + div(d)*eye)"],
            domain=SQUARE | {"t": [0, 0.5]},
            parameters={"d": "[u, v]"},
            boundary={"rest": "dot(d, normal) = 0"},
            initial={"u": "sin(pi*x)", "v": 0, "u_t": 0, "v_t": 0},
        ),
        lambda x, y, t: sin(pi * x) * cos(np.sqrt(3) * pi * t),
    ),
    "pressure and velocity, with an impedance": (
        lambda: acoustic({"x_min": "u = sin(3*t)^3", "x_max": "u = v"}, 0, t=[0, 1.5]),
        lambda x, t: sin(3 * np.maximum(t - x, 0)) ** 3,
    ),
    "pressure and velocity, within rigid walls": (
        lambda: acoustic(
            {"rest": "dot([v, w], normal) = 0"},
            "cos(pi*x)*cos(pi*y)",
            ("u_t = -div([v, w])", "[v_t, w_t] = -grad(u)"),
            "uvw",
            y=[0, 1],
            t=[0, 0.5],
        ),
        lambda x, y, t: cos(pi * x) * cos(pi * y) * cos(np.sqrt(2) * pi * t),
    ),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=slow) for name in SLOW)])
def test_simulate_is_right_within_its_stated_error(name):
    make, exact = (QUICK | SLOW)[name]
    problem = make()
    solution = kacflow.simulate(problem, tolerance="0.3%")
    names = [axis for axis in "txyz" if axis in solution]
    truth = exact(
        **dict(zip(names, np.meshgrid(*map(solution.get, names), indexing="ij"), strict=True))
    )
    gaps = rms(solution["u"][0] - truth, axis=tuple(range("t" in names, truth.ndim)))
    assert (gaps <= solution["u_error"][0] + 1e-7).all()
    assert gaps.max() < 3e-3 * rms(truth)
    results = {name for field in problem.fields for name in (field, f"{field}_error")}
    assert set(solution) == {*names, *results, "trusted"}
    assert set(solution.notes["stated_error"]) == set(problem.fields)


def test_steps_with_the_rate_eliminated_are_of_fourth_order():
    problem = lowered(wave("u_tt = u_xx", "u = 0", "sin(pi*x)", end=1.3))
    inputs = Inputs(problem, 1, {})
    solver, errors = Solver(FEM, problem, find_feature_scales(inputs)), []
    for steps in (16, 32):
        solution = solver.march(inputs, np.array([1.3]), Resolution((401,), steps)).solution
        errors.append(abs(solution.coefficients[0, 0, 0, 200] - cos(1.3 * pi)))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(4, abs=0.15)
    assert errors[1] < 1e-6


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (lambda: wave("u_tt = -u_xx", "u = 0"), "negative stiffness"),
        (lambda: wave("u_tt = u_xxxx", PINNED), "negative stiffness"),
        (lambda: wave("u_tt = -u_xxxx", "u = 0"), "needs two conditions for u"),
        (lambda: wave("u_tt = u_xx", "u_t = sin(t)"), "Give its integral"),
        (
            lambda: wave("u_xxxx + u_yyyy = 1", ["u = 0", "dn(u) = 0"], end=0, domain=SQUARE),
            r"up to laplace\(laplace\(u\)\)",
        ),
    ],
)
def test_what_has_no_solution_or_no_form_is_refused(problem, message):
    with pytest.raises(InputError, match=message):
        kacflow.simulate(problem())


def test_an_operator_rings_as_its_modes_do_and_shows_no_hidden_field(tmp_path):
    problem = wave(
        "u_tt + 0.4*u_t = c^2*u_xx",
        "u = 0",
        rate={"random": "sines", "modes": 1},
        parameters={"c": uniform(0.8, 1.2)},
        outputs={"energy": "integral(u_t^2 + c^2*u_x^2)/2"},
    )
    kacflow.train(problem, tmp_path / "run", steps=300)
    model, x, t = kacflow.load(tmp_path / "run"), np.linspace(0, 1, 101), np.array([0, 0.3, 0.9])
    assert (model.result["method"], model.problem.fields) == ("reduced-basis", ("u",))
    assert set(model.result["error"]) == {"u", "energy"}
    answer = model.predict({"x": x, "u_t": 0.6 * sin(2 * pi * x), "c": 1.1}, times=t)
    frequency = np.sqrt((2.2 * pi) ** 2 - 0.04)
    height = 0.6 * exp(-0.2 * t) * sin(frequency * t) / frequency
    speed = 0.6 * exp(-0.2 * t) * cos(frequency * t) - 0.2 * height
    assert set(answer) == {"x", "t", "u", "u_error", "energy", "energy_error", "trusted"}
    assert answer["trusted"].all()
    gaps = rms(answer["u"][0] - height[:, None] * sin(2 * pi * x), axis=1)
    assert (gaps <= answer["u_error"][0]).all()
    assert gaps.max() < 1e-4
    np.testing.assert_allclose(answer["energy"][0], (speed**2 + (2.2 * pi * height) ** 2) / 4, 3e-3)

    def displacement(time):
        rate = 0.6 * sin(2 * pi * model.coordinates["x"])
        results = model({"u_t": rate, "c": 1.1}, time, at={"x": np.array([0.25])})
        assert set(results) == {"u", "energy"}
        return results["u"][0]

    assert jax.grad(displacement)(0.3) == pytest.approx(speed[1], rel=1e-2)


@slow
def test_the_hammer_sends_the_piles_impedance_down_and_gets_the_toes_echo_back():
    """With no soil on the shaft, d'Alembert's solution holds."""
    model = kacflow.train(Problem.load("hammer", {"parameters.shaft": 0}), steps=1500)
    t, speed = np.linspace(0, 0.02, 41), np.sqrt(35e9 / 2400)
    answer = model.predict({"E": 35e9, "toe": 1e6, "peak": 3e6}, times=t)
    impedance = 2400 * 0.16 * speed
    echo = (impedance - 1e6) / (impedance + 1e6)
    first, second = (exp(-(((t - 0.004 - delay) / 0.001) ** 2)) for delay in (0, 40 / speed))
    gaps = np.abs(answer["head_velocity"][0] - 3e6 / impedance * (first + 2 * echo * second))
    assert gaps.max() < 5e-3 * 3e6 / impedance
    assert np.mean(gaps <= answer["head_velocity_error"][0] + 1e-6) > 0.9


@slow
def test_a_drum_rings_at_bessels_frequency():
    root, r = jn_zeros(0, 1)[0], np.linspace(0, 1.5, 151)
    table = {"values": {"x": r.tolist(), "J": j0(root * r).tolist()}, "interpolate": "cubic"}
    parameters = {"c": uniform(0.8, 1.2), "J": table | {"of": ["x"]}}
    domain = {"outline": circle(1)}
    problem = wave(
        "u_tt = c^2*laplace(u)", "u = 0", "J(sqrt(x^2 + y^2))", 0, 3, domain, parameters=parameters
    )
    x, t = np.linspace(0, 0.9, 10), np.array([1.0, 3.0])
    answer = kacflow.train(problem, steps=2000).predict(
        {"c": 1.1}, times=t, at={"x": x, "y": 0 * x}
    )
    gaps = rms(answer["u"][0] - cos(1.1 * root * t)[:, None] * j0(root * x), axis=1)
    assert (gaps <= 2 * answer["u_error"][0]).all()  # these points crowd the middle
    assert gaps.max() < 3e-3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"initial": {"u": "delta(x - 0.5)", "u_t": 0}}, "initial.u has delta"),
        ({"initial": {"u": 0, "u_t": "delta(x - 0.5)"}}, "initial.u_t has delta"),
        ({"equations": ["u_tt = (1 + u_x^2)*u_xx"]}, r"divergence of a flux, as diff\("),
        ({"equations": ["u_tt = u_xx + delta(x - 2)"]}, r"outside the domain\.$"),
        ({"domain": {"s": [0, 1], "t": [0, 1]}}, "'u_xx' is not declared"),
    ],
)
def test_a_mistake_in_a_string_is_named(changes, message):
    string = {
        "fields": ["u"],
        "equations": ["u_tt = u_xx"],
        "domain": {"x": [0, 1], "t": [0, 1]},
        "boundary": {"rest": "u = 0"},
        "initial": {"u": 0, "u_t": 1},
    }
    with pytest.raises(InputError, match=message):
        kacflow.simulate(Problem(**string | changes))


@pytest.mark.parametrize(
    "equations",
    [
        ["p_t = -w_x + delta(x - 0.3)", "w_t = -p_x"],
        ["p_t + p_x = delta(x - 0.3)", "w_t = w_xx"],
        ["p_t + diff(p^2, x) = delta(x - t)", "w_t = w_xx"],
        ["p_t = delta(x - 0.3)", "w_t = w_xx"],
    ],
)
def test_a_point_source_in_an_equation_of_first_order_is_refused(equations):
    problem = Problem(
        fields=["p", "w"],
        equations=equations,
        domain={"x": [0, 1], "t": [0, 1], "periodic": ["x"]},
        initial={"p": 0, "w": 0},
    )
    with pytest.raises(InputError, match="would jump there"):
        kacflow.simulate(problem)
