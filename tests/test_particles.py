import numpy as np
import pytest
from problems import L_SHAPE, RING, TAU, even, periodic, rms, walled

import kacflow
from kacflow import InputError
from kacflow.inputs.batch import Inputs
from kacflow.problem.settings import Tolerance
from kacflow.spaces.points import Points
from kacflow.stochastic.monte_carlo import adaptive_estimate, check, estimate, simulate_backward


def sampled(problem, x, particles, steps, seed=0):
    points = Points(problem.domain, {"x": np.array(x, float)})
    return estimate(Inputs(problem, 1, {}), np.array([1.0]), points, particles, steps, seed)


def test_weak_order_one():
    problem = walled("u_t = 0.001*u_xx - x*u_x", "dn(u) = 0", "x^2", {"x": [-3, 3]})
    exact = 4 * np.exp(-2) + 0.001 * (1 - np.exp(-2))
    coarse, fine = (abs(sampled(problem, [2], 200_000, n).values.item() - exact) for n in (8, 16))
    assert np.log2(coarse / fine) == pytest.approx(1, abs=0.1)
    assert fine < 0.04


def test_the_error_falls_as_the_root_of_the_particles_and_the_standard_error_says_so():
    problem = walled("u_t = 0.02*u_xx", "u = 0", "sin(pi*x)")
    x = np.linspace(0.05, 0.95, 400)
    estimates = [sampled(problem, x, particles, 2) for particles in (32, 2048)]
    errors = [rms(e.values - np.exp(-0.02 * np.pi**2) * np.sin(np.pi * x)) for e in estimates]
    assert np.log(errors[0] / errors[1]) / np.log(64) == pytest.approx(0.5, abs=0.05)
    assert errors == pytest.approx([e.rms_standard_error.item() for e in estimates], rel=0.15)


@pytest.mark.parametrize(
    ("boundary", "mode", "wavenumber"),
    [
        ("u = 0", "sin(k*x)", np.pi),
        ("dn(u) = 0", "cos(k*x)", np.pi),
        ("dn(u) = -2*u", "cos(k*(x - 0.5))", 1.720667),
    ],
)
def test_the_exit_correction_leaves_no_bias_at_a_flat_boundary(boundary, mode, wavenumber):
    problem = walled("u_t = 0.02*u_xx", boundary, mode, parameters={"k": wavenumber})
    exact = kacflow.simulate(problem, times=0, at={"x": [0.05]})["u"] * np.exp(
        -0.02 * wavenumber**2
    )
    result = sampled(problem, [0.05], 400_000, 2)
    assert abs(result.values - exact) < 4 * result.standard_errors + 1e-5 < 3e-3


def test_the_bound_on_a_sampled_label():
    """Theorem 0.1 of the Monte Carlo Neural PDE Solver, with half a cell of 2π/H for its 1/(2H)."""
    beta, kappa, step, cells, particles, margin = 1.0, 0.01, 0.2, 64, 64, 0.06
    problem = periodic(f"u_t = {beta}*u_x + {kappa}*u_xx").with_changes({"domain.x": [0, TAU]})
    x, lipschitz, network_error = TAU * even(4096), 2.0, 0.01
    ends = simulate_backward(
        problem, [], x.repeat(particles)[:, None], np.full(len(x) * particles, step), 1, (0,)
    ).position
    nearest = TAU / cells * np.rint(ends * cells / TAU).reshape(len(x), particles)
    labels = np.mean(np.sin(2 * nearest) + network_error * np.sin(3 * nearest), axis=1)
    gaps = np.abs(labels - np.exp(-4 * kappa * step) * np.sin(2 * (x + beta * step)))
    failures = np.mean(gaps > network_error + lipschitz * np.pi / cells + margin)
    assert failures <= 2 * lipschitz**2 * kappa * step / (particles * margin**2) < 0.1


@pytest.mark.parametrize("alpha", [0.5, 1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_levy_flights_are_isotropic_and_stable(alpha):
    problem = periodic(f"u_t = -0.02*frac_laplace(u, {alpha})", "cos(2*pi*(x + y))", "xy")
    solution = kacflow.simulate(
        problem, times=1, at={"x": [0], "y": [0]}, solver="particles", tolerance="u=0.01"
    )
    assert (
        abs(solution["u"] - np.exp(-0.02 * (TAU * 2**0.5) ** alpha))
        < 4 * solution["u_standard_error"]
        < 0.02
    )


LAYERS = {"k": "where(x < 0.4, 0.02, 0.2)", "c": "where(x < 0.4, 1, 2)"}
AGAINST_ELEMENTS = {
    "layers": (
        walled(
            "c*u_t = div(k*grad(u))", {"x_min": "u = 1", "x_max": "u = 0"}, 0.5, parameters=LAYERS
        ),
        {"x": [0.2, 0.39, 0.5]},
    ),
    "drift, decay, source and a warming boundary": (
        walled(
            "u_t + u_x/2 = div(0.05*(1 + x)*grad(u)) - u + x*t",
            {"x_min": "u = t", "x_max": "dn(u) = 1 - u"},
            "x",
        ),
        {"x": [0.1, 0.5, 1]},
    ),
    "sphere": (
        walled("u_t = 0.1*laplace(u)", "dn(u) = -3*u", 1, {"x": [0, 1], "symmetry": "spherical"}),
        {"x": [0, 0.5, 1]},
    ),
    "ring": (
        walled(
            "u_t = 0.1*laplace(u)", {"bore": "dn(u) = 2*(1 - u)", "outline": "u = 0"}, "x/2", RING
        ),
        {"x": [1, 0, -1.2], "y": [0, 1.8, 0.5]},
    ),
    "steady, with a corner and a part": (
        walled(
            "laplace(u) = -1",
            {"top": "u = 1", "right": "u = 0", "rest": "dn(u) = 0"},
            None,
            {"outline": {"polygon": L_SHAPE}, "parts": {"top": "y == 2", "right": "x == 2"}},
        ),
        {"x": [0.1, 0.9, 1.5], "y": [0.1, 1.1, 0.9]},
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n != "ring")) for n in AGAINST_ELEMENTS],
)
@pytest.mark.slow
def test_particles_agree_with_finite_elements(name):
    problem, at = AGAINST_ELEMENTS[name]
    times = None if problem.domain.steady else 1
    elements = kacflow.simulate(problem, times=times, at=at, tolerance="1%")
    particles = kacflow.simulate(
        problem, times=times, at=at, solver="particles", tolerance="u=0.026"
    )
    assert rms(particles["u"] - elements["u"]) < 1.5 * particles["u_error"] < 0.04


def test_a_nonlinear_equation_is_refused_with_a_solver_that_works():
    with pytest.raises(InputError, match=r"need a linear equation.* --solver fem"):
        kacflow.simulate(walled("u_t = u_xx - u^2", "u = 0", 1), solver="particles")


@pytest.mark.parametrize(
    ("problem", "need"),
    [
        (lambda: periodic("u_t = u_xx + u_xy + u_yy", axes="xy"), "no mixed derivatives"),
        (lambda: periodic("u_t = -frac_laplace(u, 3)"), "a fractional power from 0 to 2"),
        (
            lambda: periodic("u_t = u_xx + f", parameters={"f": {"random": "sines", "modes": 2}}),
            "not random functions",
        ),
        (lambda: periodic("u_t = u_xx", outputs={"o": "mean(u)"}), r"no \[outputs\]"),
    ],
)
def test_what_particles_cannot_solve_is_refused(problem, need):
    with pytest.raises(InputError, match=need):
        check(problem())


def test_a_pulse_between_the_steps_is_integrated_exactly_for_each_parameter():
    problem = periodic(
        "u_t = where(0.31 < t < 0.32, a, 0)",
        1,
        parameters={"a": {"random": "uniform", "low": 1, "high": 5}},
    )
    inputs = Inputs(problem, 3, {"a": np.array([2.0, 4.0, 2.0])})
    points = Points(problem.domain, {"x": np.array([0.5])})
    values = estimate(inputs, np.array([0.2, 1.0]), points, 2, 8, 0).values
    np.testing.assert_allclose(values[..., 0], [[1, 1.02], [1, 1.04], [1, 1.02]], rtol=1e-12)


def test_refinement_halves_a_biased_step_and_states_the_bias():
    problem = periodic("u_t = -sin(2*pi*x)*u_x/4", "x")
    points, times = Points(problem.domain, {"x": np.array([0.2, 0.4])}), np.array([1.0])
    exact = np.arctan(np.tan(np.pi * np.array([0.2, 0.4])) * np.exp(-np.pi / 2)) / np.pi
    for max_work, expected in ((1e9, True), (1, False)):
        result, error, converged = adaptive_estimate(
            Inputs(problem, 1, {}), times, points, Tolerance(0.01, {}), max_work, 0
        )
        assert converged is expected
        assert (result.steps > 16) is expected
        assert error.item() / 2 < rms(result.values - exact) < error.item()
