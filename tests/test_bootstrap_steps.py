"""The steps that give `mcnp` and `pino` their targets."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from problems import L_SHAPE, RING, TAU, circle, periodic, rms, viscous_wave, walled
from scipy import optimize, special

import kacflow
from kacflow import InputError, InputWarning, SolveError
from kacflow.api.setup import TrainingSetup
from kacflow.methods.literature.pino import SpectralStep
from kacflow.methods.operators import bootstrap, mcnp
from kacflow.methods.operators.particles.pilot import ParticlePilot
from kacflow.spaces.choice import discretise
from kacflow.spaces.grid import Grid

SINES = {"random": "sines", "modes": 2}


def step(stepper, start, dt):
    values = {"u": start[None], "t": np.zeros([1] * (start.ndim + 1))}
    return jax.jit(type(stepper).__call__)(stepper, values, dt, jax.random.key(0))[0, 0]


def ring_mode(condition, kappa):
    """The slowest radial mode of heat on 1 < r < 2, as a function of the time and the position."""
    j, y = (special.j0, special.y0) if condition == "u = 0" else (special.j1, special.y1)
    k = optimize.brentq(lambda k: j(k) * y(2 * k) - j(2 * k) * y(k), 2.5, 4)

    def mode(t, first, second=0):
        kr = k * np.hypot(first, second)
        return np.exp(-kappa * k**2 * t) * (special.j0(kr) * y(k) - special.y0(kr) * j(k))

    return mode


def test_pinos_step_has_a_local_error_of_second_order():
    problem = periodic("u_t = 0.1*u_xx + u*(1 - u)", SINES)
    stepper = SpectralStep(problem, Grid.from_domain(problem.domain, (8,)))
    coarse, fine = (
        rms(step(stepper, np.full(8, 0.2), dt) - 1 / (1 + 4 * np.exp(-dt))) for dt in (0.1, 0.05)
    )
    assert np.log2(coarse / fine) == pytest.approx(2, abs=0.1)
    assert fine < 1e-3


def test_mcnps_drift_moves_each_axis_by_its_own_velocity():
    problem = periodic("u_t = u_x - 2*u_y + 3", SINES, "xy", training={"upsampling": 1})
    start = np.random.default_rng(0).random((8, 16))
    stepper = mcnp.euler_step(problem, (8, 16), lattice=False)
    expected = np.roll(start, (-1, 4), (0, 1)) + 3 / 8
    np.testing.assert_allclose(step(stepper, start, 1 / 8), expected, rtol=1e-6)


@pytest.mark.slow
def test_mcnp_keeps_a_steady_state_between_a_prescribed_value_and_a_flux_condition():
    problem = walled("u_t = u_xx", {"x_min": "u = 2", "x_max": "dn(u) = (7 - u)^2 - 1"}, SINES)
    x = np.linspace(0, 1, 17)
    stepper = mcnp.midpoint_step(problem, (17,))
    np.testing.assert_allclose(step(stepper, 2 + 3 * x, 0.01), 2 + 3 * x, atol=1e-4)


@pytest.mark.parametrize(
    ("symmetry", "dimensions", "lattice"), [("cylindrical", 2, False), ("spherical", 3, True)]
)
@pytest.mark.slow
def test_mcnp_diffuses_in_the_full_space_under_a_symmetry(symmetry, dimensions, lattice):
    domain = {"x": [0, 1], "symmetry": symmetry}
    training = {} if lattice else {"particles": 4000}
    problem = walled("u_t = laplace(u)", {"x_max": "dn(u) = 2"}, SINES, domain, training=training)
    x, dt = np.linspace(0, 1, 65), 0.004
    rates = (step(mcnp.euler_step(problem, (65,), lattice), x**2, dt) - x**2)[:32] / dt
    assert rates.mean() == pytest.approx(2 * dimensions, rel=0.03)


def march(problem, size, exact, counts):
    """The relative errors at t = 1, of marches from `exact(t, x, ...)` with so many steps."""
    discretisation = discretise(problem)
    shape = discretisation.fit_shape(size)
    nodes = discretisation.points(shape).meshgrid().values()
    stepper, end = mcnp.midpoint_step(problem, shape), exact(1, *nodes)
    values = {"u": exact(0, *nodes)[None].astype("f4"), "t": np.zeros([1] * (len(shape) + 1), "f4")}
    run = jax.jit(type(stepper).march)
    return [rms(run(stepper, values, 1.0, n, jax.random.key(0)) - end) / rms(end) for n in counts]


@pytest.mark.slow
def test_the_midpoint_step_has_second_order_in_burgers_equation():
    problem = periodic("u_t + u*u_x = 0.03*u_xx", SINES)
    coarse, fine = march(problem, (64,), lambda t, x: viscous_wave(x, t, 0.03), (8, 16))
    assert np.log2(coarse / fine) == pytest.approx(2, abs=0.15)
    assert fine < 1e-3


@pytest.mark.parametrize(
    ("axes", "alpha"), [pytest.param("x", 0.5, marks=pytest.mark.slow), ("xy", 1.5)]
)
@pytest.mark.slow
def test_a_lattice_of_jumps_damps_a_wave_at_its_isotropic_rate(axes, alpha):
    def exact(t, x, y=0):
        k = TAU * np.linalg.norm([3, 4][: len(axes)])
        return np.exp(-0.01 * k**alpha * t) * np.sin(TAU * (3 * x + 4 * y))

    problem = periodic(f"u_t = -0.01*frac_laplace(u, {alpha})", SINES, axes)
    assert march(problem, (16,) * len(axes), exact, [1])[0] < 2e-4


@pytest.mark.parametrize("condition", ["u = 0", pytest.param("dn(u) = 0", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("domain", "size", "rtol"),
    [
        ({"x": [1, 2], "symmetry": "cylindrical"}, 65, 0.001),
        pytest.param(RING, 1500, 0.003, marks=pytest.mark.slow),
    ],
    ids=["radial", "annulus"],
)
@pytest.mark.slow
def test_particles_in_the_plane_damp_the_rings_first_mode(domain, size, rtol, condition):
    problem = walled("u_t = 0.1*laplace(u)", condition, SINES if "x" in domain else "0", domain)
    coarsest, coarse, fine = march(problem, (size,), ring_mode(condition, 0.1), (4, 8, 32))
    assert fine < rtol
    assert np.log2(coarsest / coarse) > 1.5  # a flat mirror would give first order


@pytest.mark.slow
def test_particles_meet_each_kind_of_condition_on_a_polygon_with_a_hole():
    exact = "exp(0.1*t + x - y)"
    domain = {
        "outline": {"polygon": L_SHAPE},
        "holes": {"bore": circle(0.25, 0.5, 0.5)},
        "parts": {"floor": "y == 0"},
    }
    boundary = {
        "floor": f"dn(u) = {exact}",
        "bore": f"dn(u) + 3*u = (3 + 4*(y - x))*{exact}",
        "rest": f"u = {exact}",
    }
    problem = walled("u_t = 0.05*laplace(u)", boundary, "0", domain)
    coarse, fine = march(problem, (500,), lambda t, x, y: np.exp(0.1 * t + x - y), (4, 16))
    assert np.log2(coarse / fine) / 2 == pytest.approx(1, abs=0.15)
    assert fine < 4e-3


@pytest.mark.slow
def test_targets_that_are_too_wrong_get_more_steps_than_are_affordable_or_are_refused():
    problem = periodic("u_t = 0.01*u_xx + 8*u", SINES, training={"method": "mcnp", "grid": 16})
    pilot = TrainingSetup.of(problem, 0).pilot
    particles = ParticlePilot(mcnp.midpoint_step(problem, pilot.shape), pilot)
    with pytest.raises(SolveError, match="% wrong even with 16 steps"):
        particles.choose_steps(pilot.inputs, 1e-4, affordable=2)
    steps, stated = particles.choose_steps(pilot.inputs, 1e-4, affordable=16)
    assert steps > 16
    # The midpoint rule multiplies by 1 + z + z²/2 in a step, where the equation has exp(z).
    z, times = 8 / steps, np.linspace(0, 1, 101)
    errors = 1 - ((1 + z + z**2 / 2) / np.exp(z)) ** (steps * times)
    scales = np.clip(np.exp(8 * times), None, rms(np.exp(8 * times)))
    assert stated == pytest.approx(np.mean(errors * np.exp(8 * times) / scales), rel=0.5)


@pytest.mark.slow
def test_the_long_steps_that_give_a_basis_are_stable_in_a_stiff_equation():
    problem = periodic("u_t = 0.01*u_xx - 100*u", SINES, training={"method": "mcnp", "grid": 16})
    pilot = TrainingSetup.of(problem, 0).pilot
    particles = ParticlePilot(mcnp.midpoint_step(problem, pilot.shape), pilot)
    rough = particles.rough_steps(pilot.inputs, particles.march(pilot.inputs, 512), 512, 8)
    assert 100 / 2 < rough < 512  # the midpoint rule is stable while rate·Δt < 2


@pytest.mark.slow
def test_mcnp_states_the_error_of_its_targets_around_small_holes():
    problem = kacflow.Problem.load("plate").with_changes({"training.method": "mcnp"})
    setup = TrainingSetup.of(problem, 0)
    with pytest.warns(InputWarning, match="leave the targets about"):
        targets = setup.method.make_plan(setup).choices["targets"]
    pilot = setup.pilot
    particles = ParticlePilot(mcnp.midpoint_step(problem, pilot.shape), pilot)
    marched = particles.march(pilot.inputs, targets["steps"])
    by_elements = pilot._relative_error(marched.distance(pilot.reference.solution))
    assert by_elements < targets["error_share"] < 2 * by_elements < 0.05


@pytest.mark.parametrize(
    ("training", "message"),
    [({"trunk": "pod"}, "POD trunk needs solutions"), ({"hops": 2}, "whole span at once")],
)
def test_deeponet_settings_that_cannot_work_are_refused(training, message):
    problem = periodic("u_t = u_xx", SINES, training={"network": "deeponet"} | training)
    with pytest.raises(InputError, match=message):
        bootstrap.check(problem)


def test_mcnp_refuses_a_jump_in_the_diffusivity():
    problem = walled("u_t = div(where(x < 0.5, 1, 2)*grad(u))", "u = 0", SINES)
    with pytest.raises(InputError, match="takes no jump"):
        mcnp.MCNP.check(problem)


def test_a_stiff_robin_condition_does_not_amplify_the_field():
    problem = walled("u_t = u_xx", "dn(u) = -1000*u", SINES)
    assert np.abs(step(mcnp.euler_step(problem, (17,), True), np.ones(17), 0.01)).max() < 1 + 1e-3


@pytest.mark.parametrize(
    ("training", "domain", "message"),
    [
        ({"sampling": "latice"}, None, "no sampling 'latice'"),
        ({"upsampling": 2}, RING, "no grid to upsample"),
        ({"network": "fno"}, RING, "Use --network deeponet"),
        ({"network": "reduced", "hops": 2}, None, "no reduced network"),
    ],
)
def test_mcnp_refuses_settings_that_cannot_work(training, domain, message):
    initial = {"random": "gaussian", "std": 1, "length": 1}
    problem = walled("u_t = laplace(u)", "u = 0", initial, domain, training=training)
    with pytest.raises(InputError, match=message):
        mcnp.MCNP.check(problem)


@pytest.mark.parametrize(
    "name",
    [
        "pino_against_dt",
        "independent_against_dt",
        pytest.param("independent_against_particles", marks=pytest.mark.slow),
        pytest.param("lattice_against_grid", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_the_steps_have_the_rates_of_the_theorem(name):
    rate = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/theorem.py"))[name]()
    assert rate.slope == pytest.approx(rate.theory, abs=0.1)
    assert min(rate.errors) < 0.025


@pytest.mark.slow
def test_mcnp_learns_heat_on_an_annulus_and_its_stated_error_covers():
    bump = "(x^2 + y^2 - 1)*(4 - x^2 - y^2)"
    equation = f"u_t = 0.05*laplace(u) - a*exp(-t)*({bump} + 1 - 0.8*(x^2 + y^2))"
    height = {"a": {"random": "uniform", "low": 1, "high": 2}}
    problem = walled(equation, "u = 0", f"a*{bump}", RING, parameters=height)
    model = kacflow.train(problem, steps=400, method="mcnp")
    heights = np.linspace(1.1, 1.9, 5)
    answer = model.predict({"a": heights}, times=[0.3, 1], fallback=False)
    squared = answer["x"] ** 2 + answer["y"] ** 2
    exact = heights[:, None, None] * np.exp([[-0.3], [-1]]) * (squared - 1) * (4 - squared)
    gaps = rms(answer["u"] - exact, -1)
    assert rms(gaps) < 0.02 * rms(exact)
    assert (gaps <= answer["u_error"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("sampling", mcnp.SAMPLINGS)
def test_the_papers_ablations_learn_a_flow_with_either_sampling(sampling):
    training = {"grid": 16, "width": 8, "hops": 1, "upsampling": 1, "sampling": sampling}
    problem = kacflow.Problem.load("navier-stokes").with_changes(
        {"domain.t": [0, 2], "training": training}
    )
    result = kacflow.train(problem, steps=300, method="mcnp").result
    assert result["relative_l2"]["w"] < 0.3


@pytest.mark.slow
def test_a_rollout_that_trains_on_its_own_trajectories_resumes_where_it_stopped(tmp_path):
    problem = periodic("u_t + u*u_x = 0.03*u_xx", SINES, training={"grid": 32, "width": 8})
    first = kacflow.train(problem, tmp_path / "run", steps=100, method="mcnp").result
    then = kacflow.train(problem, tmp_path / "run", steps=500, method="mcnp", resume=True).result
    assert then["resumed_from_step"] == 100
    assert then["error"]["u"] < first["error"]["u"] / 2
