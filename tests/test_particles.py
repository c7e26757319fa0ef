import numpy as np
import pytest
from problems import L_SHAPE, RING, TAU, even, periodic, rms, walled

import kacflow
from kacflow import InputError
from kacflow.inputs.batch import Inputs
from kacflow.spaces.points import Points
from kacflow.stochastic.monte_carlo import estimate, simulate_backward


def sampled(problem, x, walkers, steps, seed=0):
    points = Points(problem.domain, {"x": np.array(x, float)})
    return estimate(Inputs(problem, 1, {}), np.array([1.0]), points, walkers, steps, seed)


def test_weak_order_one():
    problem = walled("u_t = 0.001*u_xx - x*u_x", "dn(u) = 0", "x^2", {"x": [-3, 3]})
    exact = 4 * np.exp(-2) + 0.001 * (1 - np.exp(-2))
    coarse, fine = (abs(sampled(problem, [2], 200_000, n).values.item() - exact) for n in (8, 16))
    assert np.log2(coarse / fine) == pytest.approx(1, abs=0.1)
    assert fine < 0.04


def test_the_error_falls_as_the_root_of_the_walkers_and_the_standard_error_says_so():
    problem = walled("u_t = 0.02*u_xx", "u = 0", "sin(pi*x)")
    x = np.linspace(0.05, 0.95, 400)
    estimates = [sampled(problem, x, walkers, 2) for walkers in (32, 2048)]
    errors = [rms(e.values - np.exp(-0.02 * np.pi**2) * np.sin(np.pi * x)) for e in estimates]
    assert np.log(errors[0] / errors[1]) / np.log(64) == pytest.approx(0.5, abs=0.05)
    assert errors == pytest.approx([e.rms_standard_error.item() for e in estimates], rel=0.15)


@pytest.mark.parametrize(
    ("wall", "mode", "wavenumber"),
    [
        ("u = 0", "sin(k*x)", np.pi),
        ("dn(u) = 0", "cos(k*x)", np.pi),
        ("dn(u) = -2*u", "cos(k*(x - 0.5))", 1.720667),
    ],
)
def test_the_exit_correction_leaves_no_bias_at_a_flat_wall(wall, mode, wavenumber):
    problem = walled("u_t = 0.02*u_xx", wall, mode, parameters={"k": wavenumber})
    exact = kacflow.simulate(problem, times=0, at={"x": [0.05]})["u"] * np.exp(
        -0.02 * wavenumber**2
    )
    result = sampled(problem, [0.05], 400_000, 2)
    assert abs(result.values - exact) < 4 * result.standard_errors + 1e-5 < 3e-3


def test_the_bound_on_a_sampled_label():
    """Theorem 0.1 of the Monte Carlo Neural PDE Solver, with half a cell of 2π/H for its 1/(2H)."""
    beta, kappa, step, cells, walkers, margin = 1.0, 0.01, 0.2, 64, 64, 0.06
    problem = periodic(f"u_t = {beta}*u_x + {kappa}*u_xx").with_changes({"domain.x": [0, TAU]})
    x, lipschitz, network_error = TAU * even(4096), 2.0, 0.01
    ends = simulate_backward(
        problem, [], x.repeat(walkers)[:, None], np.full(len(x) * walkers, step), 1, (0,)
    ).position
    nearest = TAU / cells * np.rint(ends * cells / TAU).reshape(len(x), walkers)
    labels = np.mean(np.sin(2 * nearest) + network_error * np.sin(3 * nearest), axis=1)
    gaps = np.abs(labels - np.exp(-4 * kappa * step) * np.sin(2 * (x + beta * step)))
    failures = np.mean(gaps > network_error + lipschitz * np.pi / cells + margin)
    assert failures <= 2 * lipschitz**2 * kappa * step / (walkers * margin**2) < 0.1


@pytest.mark.parametrize("alpha", [0.5, 1, 2])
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
    "drift, decay, source and a warming wall": (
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


@pytest.mark.parametrize("name", AGAINST_ELEMENTS)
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
