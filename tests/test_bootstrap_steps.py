"""The steps that give `mcnp` and `pino` their targets."""

import jax
import numpy as np
import pytest
from problems import periodic, rms, walled

from kacflow import InputError
from kacflow.methods.literature.pino import _SpectralStep
from kacflow.methods.operators import bootstrap, mcnp
from kacflow.spaces.grid import Grid

SINES = {"random": "sines", "modes": 2}


def step(stepper, start, dt):
    values = {"u": start[None], "t": np.zeros([1] * (start.ndim + 1))}
    return jax.jit(type(stepper).__call__)(stepper, values, dt, jax.random.key(0))[0, 0]


def test_pinos_step_has_a_local_error_of_second_order():
    problem = periodic("u_t = 0.1*u_xx + u*(1 - u)", SINES)
    stepper = _SpectralStep(problem, Grid.from_domain(problem.domain, (8,)))
    coarse, fine = (
        rms(step(stepper, np.full(8, 0.2), dt) - 1 / (1 + 4 * np.exp(-dt))) for dt in (0.1, 0.05)
    )
    assert np.log2(coarse / fine) == pytest.approx(2, abs=0.1)
    assert fine < 1e-3


def test_mcnps_drift_moves_each_axis_by_its_own_velocity():
    problem = periodic("u_t = u_x - 2*u_y + 3", SINES, "xy")
    start = np.random.default_rng(0).random((8, 16))
    stepper = mcnp._ParticleStep((np.eye(8), np.eye(16)), problem, (8, 16), 2)
    expected = np.roll(start, (-1, 4), (0, 1)) + 3 / 8
    np.testing.assert_allclose(step(stepper, start, 1 / 8), expected, rtol=1e-6)


def test_mcnp_keeps_a_steady_state_between_a_prescribed_value_and_a_robin_condition():
    problem = walled("u_t = u_xx", {"x_min": "u = 2", "x_max": "dn(u) = 8 - u"}, SINES)
    x = np.linspace(0, 1, 17)
    upsampling = np.array([np.interp(np.linspace(0, 1, 257), x, row) for row in np.eye(17)]).T
    stepper = mcnp._ParticleStep((upsampling,), problem, (17,), 4000)
    np.testing.assert_allclose(step(stepper, 2 + 3 * x, 0.01), 2 + 3 * x, atol=0.03)


@pytest.mark.parametrize(("symmetry", "dimensions"), [("cylindrical", 2), ("spherical", 3)])
def test_mcnp_diffuses_in_the_full_space_under_a_symmetry(symmetry, dimensions):
    domain = {"x": [0, 1], "symmetry": symmetry}
    problem = walled("u_t = laplace(u)", {"x_max": "dn(u) = 2"}, SINES, domain)
    x, dt = np.linspace(0, 1, 65), 0.004
    stepper = mcnp._ParticleStep((np.eye(65),), problem, (65,), 4000)
    rates = (step(stepper, x**2, dt) - x**2)[:32] / dt
    assert rates.mean() == pytest.approx(2 * dimensions, rel=0.03)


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
