"""Problems with `[final]`, which are solved backwards while times keep the user's meaning."""

import jax
import numpy as np
import pytest
from scipy.stats import norm

import kacflow
from kacflow import InputError, Problem


def call_price(spot, strike, rate, volatility, left):
    spread = volatility * np.sqrt(left)
    upper = (np.log(spot / strike) + rate * left) / spread + spread / 2
    return spot * norm.cdf(upper) - strike * np.exp(-rate * left) * norm.cdf(upper - spread)


def ring(equation="u_t + 0.1*u_xx = 0", **keys):
    keys = {"domain": {"x": [0, "2*pi"], "t": [1, 3], "periodic": ["x"]}} | keys
    return Problem(fields=["u"], equations=[equation], **{"final": {"u": "sin(x)"}} | keys)


def paid(**keys):
    """A uniform field that gathers a rate q: u(t) is the integral of q from t to the end."""
    return ring("u_t + 0.1*u_xx + q = 0", final={"u": "0*x"}, **keys)


def test_the_bundled_call_option_has_the_price_of_black_and_scholes():
    numbers = {"K": 105.0, "r": 0.03, "sigma": 0.25}
    solved = kacflow.simulate("call-option", numbers, times=[0, 0.1, 0.6], at={"S": [80, 120]})
    assert solved["t"].tolist() == [0, 0.1, 0.6]
    left = 1 - solved["t"]
    assert solved["price"][0] == pytest.approx(call_price(100, 105, 0.03, 0.25, left), abs=2e-3)
    expected = call_price(solved["S"], 105, 0.03, 0.25, left[:, None])
    assert solved["V"][0] == pytest.approx(expected, abs=2e-3)
    assert solved["hedge"][0, 0] == pytest.approx(norm.cdf(np.log(100 / 105) * 4 + 0.245), abs=1e-3)


def test_coefficients_and_outputs_have_the_users_time():
    problem = ring("u_t + 0.1*t*u_xx = 0", outputs={"scaled": "t*at(u, x=pi/2)"})
    solved = kacflow.simulate(problem, times=[1, 1.5, 3, 0.5], at={"x": [1.0]})
    decay = np.exp(-0.05 * (9 - solved["t"] ** 2))
    assert solved["u"][0, :, 0] == pytest.approx(np.sin(1) * decay, abs=1e-5)
    assert solved["scaled"][0] == pytest.approx(solved["t"] * decay, abs=1e-5)


@pytest.mark.parametrize(
    ("rate", "gathered"),
    [
        ("where(t < 1.5, 2, 0)", [1, 0, 0]),
        ({"values": {"t": [1, 3], "q": [0, 4]}}, [4, 3, 0]),
        ({"values": {"t": [1, 1.5, 3], "q": [2, 1, 1]}, "interpolate": "previous"}, [2.5, 1, 0]),
    ],
)
def test_switches_and_tables_have_the_users_time(rate, gathered):
    solved = kacflow.simulate(paid(parameters={"q": rate}), times=[1, 2, 3], at={"x": [0.0]})
    assert solved["u"][0, :, 0] == pytest.approx(gathered, abs=1e-4)


def test_a_history_has_the_users_time():
    problem = paid(parameters={"q": {"random": "sines", "modes": 1, "of": ["t"]}})
    drawn = kacflow.sample(problem, 2)
    assert (np.diff(drawn["t"]) > 0).all()
    assert (drawn["q"] * np.sin(np.pi * (drawn["t"] - 1)) > -1e-12).all()
    times = np.linspace(1, 3, 9)
    solved = kacflow.simulate(problem, {"t": times, "q": times**2}, times=[1, 2], at={"x": [0.0]})
    assert solved["u"][0, :, 0] == pytest.approx([26 / 3, 19 / 3], abs=1e-4)
    with pytest.raises(InputError, match="'q' ends at t = 2, and is needed up to 3"):
        kacflow.simulate(problem, {"t": times[:5], "q": times[:5]})
    with pytest.raises(InputError, match="'q' starts at t = 1, and is needed back to 0"):
        kacflow.simulate(problem, {"t": times, "q": times}, times=[0])


def test_a_waves_random_final_rate_has_the_users_sign():
    final = {"u": 0, "u_t": {"random": "sines", "modes": 1}}
    x = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    problem, inputs = ring("u_tt = u_xx", final=final), {"x": x, "u_t": np.sin(x)}
    solved = kacflow.simulate(problem, inputs, times=[2], at={"x": [1.0]}, tolerance="1%")
    assert solved["u"].item() == pytest.approx(np.sin(1) * np.sin(2 - 3), rel=1e-2)


def test_messages_speak_of_the_final_value_and_the_users_time():
    with pytest.raises(InputError, match="The time 4 is after the final value, t = 3"):
        kacflow.simulate(ring(), times=[4])
    with pytest.raises(InputError, match=r"tabulated for t from 1 to 2, and is needed from 1 to 3"):
        paid(parameters={"q": {"values": {"t": [1, 2], "q": [0, 4]}}})
    with pytest.raises(InputError, match=r"final\.u is not a finite"):
        kacflow.simulate(ring(final={"u": "sqrt(sin(x))"}))
    with pytest.raises(kacflow.SolveError, match=r"at about t = 2\.[45]"):
        kacflow.simulate(ring("u_t + 0.1*u_xx + u^2 = 0", final={"u": "2"}))


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize(
    ("sign", "given", "other"), [("+", "initial", "final"), ("-", "final", "initial")]
)
def test_a_value_at_the_wrong_end_is_told_to_move(periodic, sign, given, other):
    problem = Problem(
        fields=["u"],
        equations=[f"u_t {sign} u_xx = 0"],
        domain={"x": [0, "2*pi"], "t": [0, 1], "periodic": ["x"] * periodic},
        boundary={} if periodic else {"rest": "u = 0"},
        **{given: {"u": "sin(x)"}},
    )
    with pytest.raises(InputError, match=rf"negative diffusivity.*give it under \[{other}\]"):
        kacflow.simulate(problem)


@pytest.mark.slow
def test_two_correlated_assets_give_margrabes_price():
    problem = Problem(
        fields=["V"],
        equations=["V_t + 0.02*A^2*V_AA + 0.03*A*B*V_AB + 0.045*B^2*V_BB = 0"],
        domain={"A": [20, 400], "B": [20, 400], "t": [0, 0.5]},
        boundary={"rest": "V = max(A - B, 0)"},
        final={"V": "max(A - B, 0)"},
    )
    solved = kacflow.simulate(problem, times=[0], at={"A": [100, 110], "B": [100, 95]})
    expected = call_price(solved["A"], solved["B"], 0, np.sqrt(0.04 + 0.09 - 0.06), 0.5)
    assert solved["V"][0, 0] == pytest.approx(expected, abs=0.05)


@pytest.mark.slow
def test_an_operator_keeps_the_users_time_in_every_use(tmp_path):
    rate = {"random": "gaussian", "mean": 1, "std": 0.5, "length": 1, "of": ["t"]}
    problem = Problem(
        fields=["u"],
        equations=["u_t + 0.1*u_xx + q = 0"],
        domain={"x": [0, 1], "t": [1, 3]},
        parameters={"q": rate},
        boundary={"rest": "dn(u) = 0"},
        final={"u": "cos(pi*x)"},
    )
    kacflow.train(problem, tmp_path / "run", steps=200)
    model = kacflow.load(tmp_path / "run")
    knots, places, times = model.coordinates["t"], model.coordinates["x"], np.array([1, 1.3, 2.5])
    inputs = {"q": 0.5 * knots}
    expected = np.outer(np.exp(-0.1 * np.pi**2 * (3 - times)), np.cos(np.pi * places))
    expected += (9 - times[:, None] ** 2) / 4
    predicted = model.predict(inputs | {"t": knots}, times=times, at={"x": places}, fallback=False)
    assert predicted["t"].tolist() == times.tolist()
    assert predicted["u"][0] == pytest.approx(expected, abs=0.01)
    assert np.asarray(model(inputs, times)["u"]) == pytest.approx(expected, abs=0.01)
    with pytest.raises(InputError, match="'q' ends at t = 2, and is needed up to 3"):
        model({"t": np.linspace(1, 2, 9), "q": np.ones(9)}, 1.5)
    kacflow.export(model, tmp_path / "model.stablehlo")
    exported = jax.export.deserialize((tmp_path / "model.stablehlo").read_bytes())
    gives = exported.call({"q": np.tile(inputs["q"], (3, 1)).astype("f4"), "t": times.astype("f4")})
    assert np.asarray(gives["u"]) == pytest.approx(expected, abs=0.01)
    outside = model.predict({"q": 40 * knots, "t": knots}, times=[2], at={"x": [0.5]})
    assert not outside["trusted"][0]
    assert outside["u"].item() == pytest.approx(100, abs=0.05)


@pytest.mark.slow
def test_a_waves_export_takes_the_users_final_rate(tmp_path):
    problem = ring("u_tt = u_xx", final={"u": 0, "u_t": {"random": "sines", "modes": 1}})
    model, path = kacflow.train(problem, steps=50), tmp_path / "model.stablehlo"
    kacflow.export(model, path)
    rate = np.sin(model.coordinates["x"])[None].astype("f4") / 2
    gives = jax.export.deserialize(path.read_bytes()).call({"u_t": rate, "t": np.float32([2])})
    assert np.asarray(gives["u"]) == pytest.approx(rate * np.sin(2 - 3), abs=1e-3)


@pytest.mark.slow
def test_one_solution_fits_a_function_of_the_users_time():
    times = np.linspace(1, 3, 21)
    readings = {"t": times, "x": np.full(21, 1.0), "u": (9 - times**2) / 2}
    problem = paid(
        parameters={"q": {"unknown": 2, "of": ["t"]}},
        observations={"values": readings, "noise": 1e-3},
    )
    model = kacflow.train(problem, steps=40)
    fit = model.result["unknowns"]["q"]
    assert (np.diff(fit["at"]["t"]) > 0).all()
    assert fit["value"] == pytest.approx(fit["at"]["t"], abs=0.1)
    assert model.predict({"x": [2.0], "t": [1.5]})["u"].item() == pytest.approx(3.375, abs=0.01)
    assert float(model({"x": 2.0, "t": 1.5})["u"]) == pytest.approx(3.375, abs=0.01)
