"""Bounds and conserved integrals: which are proved, and that surrogates keep them."""

import jax
import numpy as np
import pytest
from problems_with_sources import SQUARE, in_square, stated
from test_final_values import call_price

import kacflow
from kacflow import Problem
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.comparison import FieldBounds
from kacflow.problem.forms.ranges import Range, Ranges, is_finite
from kacflow.problem.language.expressions import Scope
from kacflow.problem.language.symbolic import symbol
from kacflow.problem.language.syntax import Source
from kacflow.problem.physical_limits import limit_notes

BUMP = "exp(-100*(x - 0.3)^2)"
UNIT = {"random": "uniform", "low": 1, "high": 2}


def line(equation, wall=None, initial=BUMP, **keys):
    """A problem from x = 0 to 1, which is periodic unless it has a condition on its walls."""
    domain = {"x": [0, 1], "periodic": [] if wall else ["x"]} | ({"t": [0, 0.1]} if initial else {})
    return Problem(
        fields=["u"],
        equations=[equation],
        domain=domain | keys.pop("domain", {}),
        boundary={"rest": wall} if wall else {},
        initial={"u": initial} if initial else {},
        **keys,
    )


@pytest.mark.parametrize(
    "text",
    [
        "sin(3*a) - cos(b)*a",
        "a^3/(1 + b^2) + abs(b)^1.5",
        "exp(-a^2)*tanh(b) + sech(a)",
        "where(a > b, log(1 + a^2), min(a, -b)) + erf(a)",
        "1e-35*tan(a) + 1/b - 2^a*sign(b)",
    ],
)
def test_a_range_holds_every_value(text):
    expression = Scope((), {n: symbol(n) for n in "ab"}).scalar(Source(text, "test"))
    rng = np.random.default_rng(0)
    ends = {name: Range(*np.sort(rng.uniform(-3, 3, (2, 300)), axis=0)) for name in "ab"}
    values = Evaluator({name: rng.uniform(*each, (200, 300)) for name, each in ends.items()})(
        expression
    )
    low, high = Ranges(ends)(expression)
    assert ((low <= values) & (values <= high)).all()
    assert is_finite(high - low).all() == ("tan(" not in text)


@pytest.mark.parametrize(
    ("problem", "low", "high"),
    [
        (lambda: line("u_t = u_xx - u", "u = 0"), 0, 1),
        (lambda: line("u_t = u_xx + 1", "u = 0"), 0, None),
        (lambda: line("u_t = u_xx - 1", "u = 0"), None, 1),
        (lambda: line("-u_t + u_xx = 1", "u = 0"), None, 1),
        (lambda: line("u_t = u_xx + 9*u*(1 - u)", initial=f"{BUMP}/2"), 0, 1),
        (lambda: line("u_t = u_xx", "-2*dn(u) = 3*(u - 20)", "50"), 20, 50),
        (lambda: line("u_t = u_xx", "u_x = 1", "0"), None, None),
        (lambda: line("u_t = u_xx", "dn(u) = 1", "0"), 0, None),
        (lambda: line("u_t = u_xx", "u = sin(40*t)", "0"), np.sin(4), 1),
        (lambda: line("u_t + diff(x*u, x) = u_xx", "dn(u) = 0", "1"), 0, 1),
        (lambda: line("u_t = diff(x*u, x) + u_xx", "dn(u) = 0", "1"), 1, None),
        (lambda: line("u_t = u_xx - (1 - exp(-u))/u", "dn(u) = 0", "0.01"), None, 0.01),
        (lambda: line("u_t + u*u_x + u_xxx = 0"), None, None),
        (lambda: line("u_t + u_xxxx = 0"), None, None),
        (lambda: line("-u_xx + u = 1", "u = 0", None), 0, 1),
        (lambda: line("-u_xx - 20*u = 1", "u = 0", None), None, None),
        (lambda: line("-u_xx = 1", "dn(u) = 5*u", None), None, None),
    ],
)
def test_only_true_bounds_are_proved(problem, low, high):
    note = limit_notes(problem()).get("u", {})
    assert [note.get("low"), note.get("high")] == pytest.approx([low, high], abs=1e-12)


def test_species_keep_one_another_positive_only_if_each_stops_at_zero():
    def notes(second):
        problem = Problem(
            fields=["a", "b"],
            equations=["a_t = a_xx + b - a*b", f"b_t = b_xx + {second}"],
            domain={"x": [0, 1], "t": [0, 1], "periodic": ["x"]},
            initial={"a": BUMP, "b": "0"},
        )
        return [limit_notes(problem).get(name, {}).get("low") for name in "ab"]

    assert notes("a - b") == [0, 0]
    assert notes("b - a") == [None, None]


def test_each_input_has_its_own_bound():
    rate = {"random": "uniform", "low": -1, "high": 1}
    problem = line("u_t = u_xx + q", "u = 0", parameters={"q": rate})
    assert limit_notes(problem) == {"u": {"low": "input", "high": "input"}}
    low, high = FieldBounds(problem, {"q": Range(*[np.array([0.5, -0.5])] * 2)})("u")
    assert is_finite(low).tolist() == [True, False]
    assert is_finite(high).tolist() == [False, True]
    assert (low[0], high[1]) == (0, 1)


@pytest.mark.parametrize(
    ("equation", "wall", "domain", "is_conserved"),
    [
        ("u_t + u*u_x = 0.1*u_xx", None, {}, True),
        ("u_t + u*u_x + 0.01*u_xxx = 0", None, {}, True),
        ("u_t = diff((2 + sin(2*pi*x))*u_x, x)", None, {}, True),
        ("u_t = (2 + sin(2*pi*x))*u_xx", None, {}, False),
        ("u_t + (2 + sin(2*pi*x))*u_x = u_xx", None, {}, False),
        ("u_t = diff((1 + u^2)*u_x, x)", "dn(u) = 0", {}, True),
        ("u_t + 3*u_x = u_xx", "u_x = 3*u", {}, True),
        ("u_t + 3*u_x = u_xx", "u_x = 0", {}, False),
        ("u_t + diff(sin(pi*x)*u, x) = u_xx", "u_x = 0", {}, True),
        ("u_t = laplace(u)", "dn(u) = 0", {"symmetry": "spherical"}, True),
        ("u_t = u_xx - u", "dn(u) = 0", {}, False),
        ("(1 + 5*x)*u_t = u_xx", "dn(u) = 0", {}, False),
        ("u_t = u_xx", "u = 0", {}, False),
    ],
)
def test_an_integral_is_called_conserved_if_a_solver_finds_it_so(
    equation, wall, domain, is_conserved
):
    initial = "2 + sin(2*pi*x) + cos(2*pi*x)"
    problem = line(equation, wall, initial, domain=domain, outputs={"total": "integral(u)"})
    assert limit_notes(problem).get("u", {}).get("conserved", False) == is_conserved
    first, last = kacflow.simulate(problem, times=[0, 0.02], tolerance="0.1%")["total"][0]
    assert (abs(last / first - 1) < 1e-4) == is_conserved


def test_a_coefficient_that_is_not_periodic_conserves_nothing():
    assert "conserved" not in limit_notes(line("u_t + diff(x*u, x) = u_xx"))["u"]


def test_check_names_the_limits():
    assert kacflow.check(line("u_t = u_xx"))["limits"] == {
        "u": {"conserved": True, "low": 0, "high": 1}
    }


@pytest.fixture(scope="module")
def spreading():
    """A barely trained surrogate of a pulse that stays positive and keeps its mass."""
    outputs = {"mass": "mean(u)", "least": "minimum(u)"}
    problem = line("u_t = 0.05*u_xx", None, f"A*{BUMP}", parameters={"A": UNIT}, outputs=outputs)
    return kacflow.train(problem, steps=10, method="supervised", network="reduced")


@pytest.mark.slow
def test_an_operator_keeps_a_sign_and_an_integral_together(spreading):
    heights = np.array([1.1, 1.9])
    answer = spreading.predict({"A": heights}, fallback=False)
    assert answer["u"].min() >= 0
    assert answer["least"].min() >= 0
    assert np.ptp(answer["u"].mean(axis=-1), axis=1).max() < 1e-14
    assert answer["mass"] == pytest.approx(np.outer(heights, [np.pi**0.5 / 10] * 11), rel=1e-4)
    assert np.ptp(answer["mass"], axis=1).max() < 1e-14
    traced = spreading({"A": 1.9}, answer["t"])
    assert np.asarray(traced["u"]) == pytest.approx(answer["u"][1], abs=1e-5)
    slope = jax.grad(lambda height: spreading({"A": height}, 0.05)["mass"])(1.5)
    assert float(slope) == pytest.approx(np.pi**0.5 / 10, rel=1e-3)


@pytest.mark.slow
def test_a_field_that_is_given_negative_is_not_clipped(spreading):
    places = spreading.coordinates["x"]
    pulse = np.exp(-100 * (places - 0.3) ** 2)
    answer = spreading.predict({"x": places, "u": -pulse}, times=[0.01])
    assert answer["u"].min() == pytest.approx(-(1.2**-0.5), abs=0.02)
    assert spreading({"u": -pulse}, 0.01)["u"].min() < -0.1


@pytest.mark.slow
def test_an_operator_of_random_fields_conserves_each_ones_integral():
    initial = {"random": "gaussian", "mean": 0.2, "std": 1, "length": 0.2}
    problem = line("u_t + u*u_x = 0.05*u_xx", None, initial, outputs={"start": "at(u, x=0)"})
    model, inputs = kacflow.train(problem, steps=20), kacflow.sample(problem, 40)
    answer = model.predict(inputs, fallback=False)
    assert answer["u"].mean(axis=-1) - inputs["u"].mean(axis=-1)[:, None] == pytest.approx(
        0, abs=1e-12
    )
    assert answer["start"] == pytest.approx(answer["u"][..., 0], abs=1e-9)
    assert answer["u"].min() < -1


@pytest.mark.slow
def test_the_bundled_option_is_never_worth_less_than_nothing(tmp_path):
    model, inputs = kacflow.train("call-option", steps=300), kacflow.sample("call-option", 64)
    answer = model.predict(inputs, times=[0, 0.5, 0.99])
    strike, rate, volatility = (inputs[n][:, None, None] for n in ("K", "r", "sigma"))
    exact = call_price(answer["S"] + 1e-9, strike, rate, volatility, 1 - answer["t"][:, None])
    assert answer["V"].min() == 0
    errors = np.sqrt(np.mean((answer["V"] - exact) ** 2, axis=-1))
    assert np.mean(errors <= answer["V_error"]) > 0.85
    assert errors.mean() < 0.2
    kacflow.export(model, tmp_path / "call.stablehlo")
    exported = jax.export.deserialize((tmp_path / "call.stablehlo").read_bytes())
    takes = {n: inputs[n].astype("f4") for n in ("K", "r", "sigma")} | {
        "t": np.full(64, 0.99, "f4")
    }
    assert exported.call(takes)["V"].min() == 0
    slopes = jax.grad(lambda numbers: model(numbers, 0.0)["V"].sum())(
        {"K": 100.0, "r": 0.03, "sigma": 0.2}
    )
    assert slopes["K"] < 0 < slopes["sigma"]


@pytest.mark.slow
def test_one_solution_keeps_a_sign_and_an_integral(tmp_path):
    problem = line("u_t = 0.05*u_xx", "dn(u) = 0", outputs={"mass": "mean(u)", "root": "sqrt(u)"})
    kacflow.train(problem, tmp_path / "run", steps=8)
    model = kacflow.load(tmp_path / "run")
    answer = model.predict({"x": np.linspace(0, 1, 401)}, times=[0, 0.03, 0.1])
    assert answer["u"].min() >= 0
    assert np.isfinite(answer["root"]).all()
    assert np.ptp(answer["mass"]) < 1e-5  # the network alone drifts by 2e-4
    assert np.asarray(model({"x": answer["x"], "t": 0.03})["u"]) == pytest.approx(
        answer["u"][1], abs=1e-5
    )


@pytest.mark.slow
def test_one_solutions_bound_is_on_its_singular_part_and_its_network_together():
    problem = stated("-laplace(u) = delta(x - 0.3)*delta(y - 0.4)", SQUARE, outputs={"own": "u"})
    model = kacflow.train(problem, steps=15)
    assert model.result["limits"] == {"u": {"low": 0}}
    answer = model.predict({"x": [0.4], "y": [0.6]})
    assert answer["own"].item() == pytest.approx(in_square(0.4, 0.6, 0.3, 0.4), rel=0.02)


@pytest.mark.slow
def test_a_basket_is_never_worth_less_than_nothing():
    model = kacflow.train(Problem.load("basket"), steps=100)
    answer = model.predict(kacflow.sample("basket", 50))
    assert answer["V"].min() == 0
    numbers = {"K": 90.0, "sigma": 0.1, "rho": 0.1, "r": 0.05}
    assert model(numbers, np.linspace(0, 1, 11))["V"].min() == 0


@pytest.mark.slow
def test_a_reduced_basis_conserves_and_a_history_bounds_only_what_follows():
    closed = line(
        "u_t = D*u_xx",
        "dn(u) = 0",
        f"A*{BUMP}",
        parameters={"A": UNIT, "D": UNIT},
        outputs={"mass": "integral(u)"},
    )
    model = kacflow.train(closed, steps=10)
    answer = model.predict({"A": 1.5, "D": 1.2}, times=[1e-4, 0.01, 0.1])
    assert model.result["method"] == "reduced-basis"
    assert answer["u"].min() >= 0
    assert answer["mass"][0] == pytest.approx(1.5 * np.pi**0.5 / 10, rel=1e-4)
    assert np.ptp(answer["mass"]) < 1e-14

    inflow = {"random": "gaussian", "mean": 5, "std": 1, "length": 0.03, "of": ["t"]}
    model = kacflow.train(line("u_t = 0.1*u_xx", "u = g", "0", parameters={"g": inflow}), steps=10)
    knots = model.coordinates["t"]
    history = np.where(knots < 0.07, 5.0, -5.0)
    early, late = model({"g": history}, np.array([0.01, 0.1]))["u"]
    assert early.min() == 0
    assert late.min() == pytest.approx(-5, abs=0.01)
