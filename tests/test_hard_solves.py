"""Problems on which two coarse solves agree and are both wrong, or that have no solution."""

import numpy as np
import pytest
from problems import SQUARE, circle, holds, periodic, rms, viscous_wave, walled
from scipy import fftpack, integrate, optimize, special

import kacflow
from kacflow import InputError, Problem, SolveError
from kacflow.spaces.choice import discretise

INSULATED, MEAN = "dn(u) = 0", {"o": "mean(u)"}
WHEN = {"t0": {"random": "uniform", "low": 0.2, "high": 0.8}}
T0 = np.random.default_rng(0).uniform(0.2, 0.8, 5)


def pair(first, second, a, horizon=1):
    return Problem(
        fields=["a", "b"],
        equations=[f"a_t = 0.1*a_xx + {first}", f"b_t = 0.1*b_xx + {second}"],
        domain={"x": [0, 1], "t": [0, horizon]},
        boundary={"outline": ["dn(a) = 0", "dn(b) = 0"]},
        initial={"a": a, "b": 0},
        outputs={"o": "mean(a)"},
    )


@pytest.mark.parametrize(
    ("equation", "boundary", "initial", "exact"),
    [
        ("1e4*u*(1 - u)", INSULATED, 1e-6, 1),
        ("1e4*(u - 300)*(301 - u)", INSULATED, 300 + 1e-7, 301),
        ("where(t > 0.5, 1e4, 0)*u*(1 - u)", INSULATED, 1e-6, 1),
        ("1e5*t*u*(1 - u)", INSULATED, 1e-9, 1),
        ("0", {"x_min": INSULATED, "x_max": "dn(u) = 100*u*(1 - u)"}, 1e-6, 1),
    ],
)
def test_fast_growth_from_a_tiny_seed_is_not_damped(equation, boundary, initial, exact):
    holds(walled(f"u_t = 20*u_xx + {equation}", boundary, initial, outputs=MEAN), exact)


@pytest.mark.slow
def test_growth_that_only_the_coupling_has():
    holds(pair("1e4*b*(1 - a)", "1e4*(a - b/2)", 1e-8), 1)


@pytest.mark.slow
def test_growth_that_a_wall_feeds_in_a_system():
    boundary = {
        "x_min": ["dn(a) = 0", "dn(b) = 0"],
        "x_max": ["dn(a) = 300*(a - 1)*(2 - a)", "dn(b) = 0"],
    }
    holds(pair("20*a_xx", "a - b", 1 + 1e-9).with_changes({"boundary": boundary}), 2)


@pytest.mark.parametrize(
    ("source", "exact"),
    [
        pytest.param("where(0.502 < u < 0.504, -2, 0)", 0.502, marks=pytest.mark.slow),
        ("-2*exp(-((u - 0.503)/3e-4)^2)", 0.503 - 3e-4 * np.log(2) ** 0.5),
    ],
)
def test_a_step_does_not_skip_a_narrow_band_of_values(source, exact):
    problem = walled(f"u_t = 0.01*u_xx + 1 + {source}", INSULATED, 0, outputs=MEAN)
    assert kacflow.simulate(problem, times=1)["o"].item() == pytest.approx(exact, abs=1e-4)


def test_a_field_that_dies_out_is_not_refused():
    solution = kacflow.simulate(
        walled("u_t = u_xx - sqrt(u)", INSULATED, 0.1), times=[0.4, 1], tolerance="1%"
    )
    np.testing.assert_allclose(solution["u"][0, :, 0], [(0.1**0.5 - 0.2) ** 2, 0], atol=1e-3)


def test_a_reaction_too_stiff_for_fourier_modes_goes_to_elements():
    holds(periodic("u_t = 0.01*u_xx + 1e7*u*(1 - u)", 1e-6, outputs=MEAN), 1)


def test_growth_that_diffusion_outweighs_takes_no_short_steps():
    problem = walled("u_t = 1e7*(u_xx + 9*u + 1)", "u = 0", 0, outputs={"o": "at(u, x=0.5)"})
    holds(problem, (1 / np.cos(1.5) - 1) / 9)


@pytest.mark.slow
def test_a_fast_oscillation_is_not_damped():
    holds(pair("-300*b", "300*a", 1), np.cos(300), within=0.1, tolerance="1%")


def test_a_fast_carrier_does_not_average_the_nonlinear_term_away():
    wave = "0.2*pi*sin(2*pi*x)/(2 + cos(2*pi*x))"
    problem = periodic("u_t + 256*u_x + u*u_x = 0.05*u_xx", wave, outputs={"o": "at(u, x=0.3)"})
    holds(problem, viscous_wave(0.3, 1, 0.05))


@pytest.mark.parametrize(
    ("source", "total"),
    [
        ("where(t < t0, 1, 0)", T0),
        ("where(t > t0 and t < t0 + 0.002, 500, 0)", 1),
        ("where(abs(t - t0) < 1e-5, 1, 0)", 2e-5),
        ("max(0, 1 - abs(t - t0)/1e-6)", 1e-6),
        ("exp(-((t - t0)/2e-5)^2)", 2e-5 * np.pi**0.5),
        pytest.param(
            "exp(-((t - t0)/1e-4)^2 - x)",
            1e-4 * np.pi**0.5 * (1 - np.exp(-1)),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "1e-6/(1e-12 + (t - t0)^2)",
            np.arctan((1 - T0) * 1e6) + np.arctan(T0 * 1e6),
            marks=pytest.mark.slow,
        ),
        ("where(sin(4*pi*(t - t0)) > 0.9999, 1, 0)", np.arccos(0.9999) / np.pi),
    ],
)
def test_a_switch_or_a_pulse_at_each_inputs_own_time(source, total):
    problem = walled(f"u_t = u_xx + {source}", INSULATED, 0, parameters=WHEN, outputs=MEAN)
    holds(problem, total, {"t0": T0})


def test_a_switch_at_a_random_time_on_fourier_modes():
    holds(periodic("u_t = u_xx + (t < t0)", 0, parameters=WHEN, outputs=MEAN), T0, {"t0": T0})


@pytest.mark.slow
def test_particles_stop_at_a_pulse_too():
    problem = periodic("u_t = u_xx + where(t0 < t < t0 + 1e-4, 1e4, 0)", 0, parameters=WHEN)
    options = {"times": [0.1, 1], "at": {"x": [0.5]}, "solver": "particles"}
    solution = kacflow.simulate(problem, {"t0": T0[:2]}, **options)
    np.testing.assert_allclose(solution["u"][..., 0], [[0, 1], [0, 1]], atol=1e-9)


SPIKE = {"t": [0, 0.1, 0.3, 0.30001, 0.30002, 0.6, 1], "q": [0, 0, 0, 1e5, 0, 0, 0]}


@pytest.mark.parametrize(
    ("declared", "inputs"),
    [({"values": SPIKE}, None), ({"random": "gaussian", "std": 1, "length": 0.2}, SPIKE)],
)
def test_a_spike_between_crowded_samples(declared, inputs):
    parameters = {"q": declared | {"of": ["t"]}}
    problem = walled("u_t = u_xx + q", INSULATED, 0, parameters=parameters, outputs=MEAN)
    assert kacflow.simulate(problem, inputs, times=1)["o"].item() == pytest.approx(1, rel=1e-6)


@pytest.mark.slow
def test_a_viscous_shock_is_no_blow_up():
    nu, x, y = 0.002, 0.3, np.linspace(-3, 3, 200_001)
    potential = y / 2 - np.cos(2 * np.pi * y) / (2 * np.pi) + (x - y) ** 2 / 2
    weights = np.exp((potential.min() - potential) / (2 * nu))
    outputs = {"o": "at(u, x=0.3)"}
    problem = periodic(f"u_t + u*u_x = {nu}*u_xx", "0.5 + sin(2*pi*x)", outputs=outputs)
    holds(problem, np.average(x - y, weights=weights), tolerance="0.1%")


@pytest.mark.slow
def test_a_front_invades_an_unstable_state_before_rounding_does():
    def rates(t, u):
        return np.diff(u, 2, prepend=u[0], append=u[-1]) / 0.1**2 + u * (1 - u)

    start = np.exp(-((np.arange(1500) * 0.1 + 0.05) ** 2) / 4)
    exact = integrate.solve_ivp(
        rates, (0, 45), start, "LSODA", [45], lband=1, uband=1, rtol=1e-7, atol=1e-40
    )
    domain = {"x": [-150, 150], "t": [0, 45], "periodic": ["x"]}
    problem = walled("u_t = u_xx + u*(1 - u)", {}, "exp(-x^2/4)", domain, outputs=MEAN)
    solution = kacflow.simulate(problem, times=45, tolerance="3%")
    assert solution["o"].item() == pytest.approx(exact.y.mean(), rel=2e-3)


@pytest.mark.slow
def test_latent_heat_gives_stefans_solution():
    root = optimize.brentq(lambda s: s * np.exp(s**2) * special.erf(s) - 0.5 / np.pi**0.5, 0.1, 1)
    problem = walled(
        "(1 + where(u > -0.002 and u < 0.002, 2/0.004, 0))*u_t = u_xx",
        {"x_min": "u = 1", "x_max": INSULATED},
        -0.002,
        {"x": [0, 0.4], "t": [0, 0.05]},
    )
    solution = kacflow.simulate(problem, times=0.05, at={"x": [0.1]}, tolerance="3%")
    exact = 1 - special.erf(0.05**0.5) / special.erf(root)
    assert solution["u"].item() == pytest.approx(exact, abs=5e-3)


def case(output, exact, *problem):
    return walled(*problem, outputs={"o": output}), exact


BALL = {"x": [0, 1], "symmetry": "spherical"}
ROD = {"x": [0, 1], "symmetry": "cylindrical"}
AQUIFER = {"outline": circle(500), "holes": {"well": circle(0.15)}}
ORDINARY = {
    "porous medium": case(
        "at(u, x=0)",
        3 ** (-1 / 3),
        "u_t = div(u*grad(u))",
        INSULATED,
        "max(1 - x^2/3, 0)",
        {"x": [-5, 5]},
    ),
    "thermostat": case("mean(u)", 0.5, "u_t = u_xx - u + where(u < 0.5, 2, 0)", INSULATED, 0),
    "dead core": case("mean(u)", 0.1, "u_xx = 48*sqrt(u)", {"x_min": INSULATED, "x_max": "u = 1"}),
    "two phases": case("at(u, x=0.5)", 1 / 3, "div(where(u > 0.5, 1, 3)*grad(u)) = 0", "u = x"),
    "outflow layer": case("at(u_x, x=1)", 1e6, "u_x = 1e-6*u_xx", "u = x"),
    "reaction layer": case("at(u_x, x=0)", 1e6, "1e-12*u_xx = u - 1", "u = 0"),
    "turning point": case(
        "at(u_x, x=0.5)", (5e9 / np.pi) ** 0.5, "1e-10*u_xx + (x - 0.5)*u_x = 0", "u = x"
    ),
    "film": case(
        "at(u_x, x=0)",
        1 / (2 - 1e-6),
        "div(where(0.5 < x < 0.500001, 1e-6, 1)*grad(u)) = 0",
        "u = x",
    ),
    "x log x": case("mean(u)", -0.25, "u_t = u_xx", INSULATED, "x*log(x)"),
    "sinc": case(
        "at(u, x=0)",
        np.pi * np.exp(-0.1 * np.pi**2),
        "u_t = 0.1*laplace(u)",
        "u = 0",
        "sin(pi*x)/x",
        BALL,
    ),
    "sinc on Fourier modes": case(
        "mean(u)",
        1.5 * special.sici(np.pi)[0] / np.pi - 2 / np.pi**2,
        "u_t = u_xx + t*sin(x)/x",
        {},
        "(1 - cos(x))/x^2",
        {"x": [-np.pi, np.pi], "periodic": ["x"]},
    ),
    "coil": case(
        "at(u, x=0.5)",
        0.75,
        "laplace(u) - u/x^2 = 3",
        {"x_min": "u = 0", "x_max": "u = 2"},
        None,
        ROD,
    ),
    "thin bore": case(
        "at(u, x=0.01)",
        np.log(5e5),
        "laplace(u) = 0",
        {"x_min": "dn(u) = 100", "x_max": "u = 0"},
        None,
        ROD | {"x": [0.01, 5000]},
    ),
    "small well": case(
        "mean(u, well)",
        np.log(500 / 0.15),
        "laplace(u) = 0",
        {"well": "dn(u) = 1/0.15", "outline": "u = 0"},
        None,
        AQUIFER,
    ),
    "near resonance": case(
        "at(u, x=0.5)", (1 - 1 / np.cos(3.1415 / 2)) / 3.1415**2, "u_xx + 3.1415^2*u = 1", "u = 0"
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_problem_is_solved(name):
    holds(*ORDINARY[name], tolerance="0.3%", within=3e-3)


@pytest.mark.parametrize(
    ("equation", "boundary", "initial", "domain", "fault", "message"),
    [
        ("u_xx + pi^2*u = 1", "u = 0", None, None, SolveError, "resonance"),
        ("u_xx + 4*pi^2*u = 1", "u = 0", None, None, SolveError, "resonance"),
        ("laplace(u) + 2*pi^2*u = x", "u = 0", None, SQUARE, SolveError, "resonance"),
        ("u_xx = 1", {"x_min": "u = 0", "x_max": "dn(u) = u"}, None, None, InputError, "singular"),
        ("u_xx + 5*exp(u) = 0", "u = 0", None, None, SolveError, "no steady state"),
        ("u_t = u_xx + 5*exp(u)", "u = 0", 0, None, SolveError, "blows up at about t = 0.41"),
        (
            "u_t = laplace(u)",
            {"x_min": "dn(u) = 5", "rest": INSULATED},
            1,
            BALL,
            InputError,
            "axis",
        ),
        ("u_t = laplace(u)", {"x_min": "u = 0", "rest": INSULATED}, 1, BALL, InputError, "axis"),
        ("u_t = div(u*grad(u))", INSULATED, "x - 0.5", None, InputError, "negative diffusivity"),
    ],
)
def test_no_solution_gets_no_answer(equation, boundary, initial, domain, fault, message):
    with pytest.raises(fault, match=message):
        kacflow.simulate(walled(equation, boundary, initial, domain))


@pytest.mark.parametrize("wall", [0, 0.01])
def test_a_population_settles_to_its_positive_state(wall):
    outputs = {"o": "at(u_x, x=0)"}
    problem = walled("u_xx + 4000*u*(1 - u) = 0", f"u = {wall}", None, outputs=outputs)
    holds(problem, np.sqrt(8000 * (1 / 6 - wall**2 / 2 + wall**3 / 3)))


def test_a_mesh_too_coarse_for_a_steady_state_is_refined():
    ends = {"x_min": "u = 1", "x_max": "u = 1/(1 + sqrt(1e4/6))^2"}
    holds(walled("u_xx = 1e4*u^2", ends, None, outputs=MEAN), 1 / (1 + np.sqrt(1e4 / 6)))


@pytest.mark.parametrize(
    ("equation", "exact"),
    [
        pytest.param(
            "u_t = u_xx + 0.6 + where(u > 0.4, 15, 0)", 0.4 + 15.6 / 3, marks=pytest.mark.slow
        ),
        ("(1 + where(abs(u - 0.43) < 5e-5, 3000, 0))*u_t = u_xx + 1", 0.7),
    ],
)
def test_a_flat_field_crosses_a_switch_at_the_right_time(equation, exact):
    holds(walled(equation, INSULATED, 0, outputs=MEAN), exact, within=1e-2, tolerance="1%")


def test_a_narrow_barrier_stops_a_periodic_field():
    problem = periodic("u_t = u_xx + 1 - 2*exp(-((u - 0.43)/0.002)^2)", 0, outputs=MEAN)
    holds(problem, 0.43 - 0.002 * np.sqrt(np.log(2)))


def test_a_peak_in_conductivity_between_the_points_is_noticed():
    peak = "1 + 0.002*exp(-((u - 0.43)/0.0005)^2)/(0.0005*sqrt(pi))"
    ends, outputs = {"x_min": "u = 0", "x_max": "u = 1"}, {"o": "at(u_x, x=0)"}
    holds(walled(f"div(({peak})*grad(u)) = 0", ends, None, outputs=outputs), 1.002, within=1e-4)


@pytest.mark.parametrize(
    ("output", "exact"),
    [
        ("integral(where(x > 0.372 and x < 0.374, u, 0))", 0.002 * 0.373),
        ("integral(u*where((x - 0.37)^2 + (y - 0.61)^2 < 0.01^2, 1, 0))", 0.37e-4 * np.pi),
        ("integral(u*exp(-((x - 0.37)/0.002)^2))", 0.37 * 0.002 * np.sqrt(np.pi)),
        ("maximum(u*(1.03 - u))", 0.515**2),
    ],
)
def test_an_output_over_a_small_patch(output, exact):
    problem = Problem(
        fields=["u"],
        equations=["laplace(u) = 0"],
        domain={"x": [0, 1], "y": [0, 1]},
        boundary={"outline": "u = x"},
        outputs={"o": output},
    )
    holds(problem, exact)


@pytest.mark.parametrize(
    ("problem", "exact"),
    [
        (
            walled("u_xx = 0", "u = 1 - x", None, outputs={"o": "maximum(where(x > 0.5, u, 0))"}),
            0.5,
        ),
        (periodic("u_t = 0", "sin(2*pi*x)", outputs={"o": "maximum(where(u < 0.3, u, 0))"}), 0.3),
    ],
)
def test_a_maximum_does_not_overshoot_at_the_edge_of_a_patch(problem, exact):
    holds(problem, exact, within=5e-3)


def test_an_output_over_a_patch_that_no_mesh_would_see_is_refused():
    outputs = {"o": "integral(where((x - 0.37)^2 + (y - 0.61)^2 < 0.0002^2, u, 0))"}
    with pytest.raises(InputError, match="too narrow"):
        kacflow.simulate(walled("laplace(u) = 0", "u = x", None, SQUARE, outputs=outputs))


def test_an_outputs_error_includes_a_peak_that_no_mesh_resolves():
    peak = "1 + 0.002*exp(-((u - 0.43)/1e-7)^2)/(1e-7*sqrt(pi))"
    ends, outputs = {"x_min": "u = 0", "x_max": "u = 1"}, {"o": "at(u_x, x=0)"}
    holds(walled(f"div(({peak})*grad(u)) = 0", ends, None, outputs=outputs), 1.002, within=3e-3)


@pytest.mark.slow
def test_a_step_at_the_start_is_no_unresolved_band():
    problem = walled("u_t = 0.01*u_xx + exp(-((u - 0.5)/0.1)^2)", INSULATED, "where(x < 0.5, 1, 0)")
    both, last = (kacflow.simulate(problem, times=t, tolerance="0.1%") for t in ([0, 1], [1]))
    assert both["u_error"][0, -1] < 3 * last["u_error"][0, -1] < 1e-2
    # The reference is by finite volumes, with a face at the step.
    x = (np.arange(1000) + 0.5) / 1000

    def rates(t, u):
        curvature = np.diff(u, 2, prepend=u[0], append=u[-1]) * 1000**2
        return 0.01 * curvature + np.exp(-(((u - 0.5) / 0.1) ** 2))

    reference = integrate.solve_ivp(
        rates, (0, 1), 1.0 * (x < 0.5), "LSODA", [1], lband=1, uband=1, rtol=1e-8, atol=1e-10
    )
    error = rms(both["u"][0, -1] - np.interp(both["x"], x, reference.y[:, 0]))
    assert error <= both["u_error"][0, -1] < 1e-3


def test_a_band_beside_the_derivative_of_a_coefficient():
    drift, x = {"b": {"random": "sines", "modes": 2}}, np.linspace(0, 1, 33)
    equation = "u_t = u_xx - diff(b*u, x) + tanh(u)"
    problem = walled(equation, INSULATED, 1, parameters=drift, outputs=MEAN)
    holds(problem, np.arcsinh(np.sinh(1) * np.e), {"x": x, "b": 0 * x})


@pytest.mark.slow
@pytest.mark.parametrize("start", ["0.37", "t0"])
def test_a_brief_exponential_dose_is_not_stepped_over(start):
    equation = f"u_t = u_xx + where(t > {start}, 1e7*exp(-1e7*(t - {start})), 0)"
    parameters, inputs = (WHEN, {"t0": T0}) if start == "t0" else ({}, None)
    holds(walled(equation, INSULATED, 0, parameters=parameters, outputs=MEAN), 1, inputs)


def test_a_smooth_peak_of_latent_heat_is_integrated_within_the_stated_error():
    capacity = "1 + 0.3*exp(-((u - 0.43)/0.0005)^2)/(0.0005*sqrt(pi))"
    holds(walled(f"({capacity})*u_t = u_xx + 1", INSULATED, 0, outputs=MEAN), 0.7, within=1e-6)


def test_a_floor_is_no_narrow_band():
    problem = periodic("u_t = u_xx - u*log(max(u, 1e-12))", "2 + sin(2*pi*x)")
    assert discretise(problem).is_spectral
    x, times = np.arange(32) / 32, [0.02, 1]

    def rates(t, u):
        return fftpack.diff(u, 2, period=1) - u * np.log(u)

    reference = integrate.solve_ivp(
        rates, (0, 1), 2 + np.sin(2 * np.pi * x), "LSODA", times, rtol=1e-11, atol=1e-12
    )
    solution = kacflow.simulate(problem, times=times, at={"x": x})
    errors = rms(solution["u"][0] - reference.y.T, axis=1)
    assert (errors <= solution["u_error"][0] + 1e-9).all()
    assert errors.max() < 1e-4


def test_a_quantity_that_converges_slowly_or_never_says_so():
    ends = {"x_min": "u = 1", "x_max": "u = 0"}
    with pytest.warns(kacflow.FailureWarning):
        solution = kacflow.simulate(walled("div(x*grad(u)) = 0", ends, None, outputs=MEAN))
    assert abs(solution["o"]) < 1.5 * solution["o_error"]  # the limit is 0


def test_no_flux_crosses_a_wall_that_does_not_conduct():
    ends = {"x_min": "dn(u) = 5", "x_max": INSULATED}
    with pytest.raises(InputError, match="conductivity is zero"):
        kacflow.simulate(walled("x^2*u_t = diff(x^2*u_x, x)", ends, 1))
