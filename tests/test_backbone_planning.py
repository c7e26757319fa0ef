"""How a backbone is chosen and sized from the equation and the pilot study."""

import numpy as np
import pytest
from problems import RING, SQUARE, TAU, even, periodic, walled

from kacflow import InputError
from kacflow.data.pilot import Deadlines, run_pilot_study
from kacflow.methods.operators import shocks
from kacflow.methods.operators.backbones import check_network
from kacflow.methods.operators.rollout import (
    RolloutSchedule,
    choose_auxiliary_inputs,
    choose_displacements,
    choose_parities,
    choose_schedule,
)
from kacflow.methods.operators.time_scales import count_net_turnovers, count_time_harmonics
from kacflow.problem.domain import Interval

SINE = {"random": "sines", "modes": 1}


def pilot_of(problem):
    return run_pilot_study(problem, 10, None, np.random.default_rng(0), Deadlines())


def test_a_travelling_sine_turns_over_once_for_each_radian_that_it_moves():
    pilot = pilot_of(periodic("u_t + 0.5*u_x = 0", SINE))
    assert count_net_turnovers(pilot) == pytest.approx(0.5 * TAU, rel=0.03)
    divisions = pilot.solver.features.effective_divisions
    assert count_time_harmonics(pilot) == np.ceil(0.5 * TAU + 2 * divisions)
    assert choose_schedule(pilot).rollout_steps == 1  # one Fourier multiplier is exact
    assert not shocks.is_applicable(pilot)


@pytest.mark.slow
def test_a_drift_that_varies_in_space_sets_the_displacement_and_becomes_a_channel():
    pilot = pilot_of(periodic("u_t + 0.2*cos(2*pi*x)*u_x = 0.02*u_xx", SINE, training={"hops": 5}))
    assert choose_schedule(pilot).rollout_steps == 5
    assert choose_schedule(pilot, asked=False).rollout_steps < 5
    np.testing.assert_allclose(choose_displacements(pilot, 5), 0.2 / np.sqrt(2) / 5, rtol=1e-6)
    ones, drift = choose_auxiliary_inputs(pilot, None, np.random.default_rng(0)).static_fields
    np.testing.assert_array_equal(ones, 1)
    expected = np.sqrt(2) * np.cos(TAU * even(len(drift)))
    np.testing.assert_allclose(drift * np.sign(drift[0]), expected, atol=1e-5)


@pytest.mark.slow
def test_hopf_lax_refuses_a_flux_with_an_inflection():
    pilot = pilot_of(periodic("u_t + u^2*u_x = 0.1*u_xx", SINE, horizon=0.1))
    with pytest.raises(InputError, match="curves both ways"):
        shocks.rollout_schedule(pilot)


@pytest.mark.parametrize(
    ("equation", "needed"),
    [
        ("u_t + u*u_x = 0.1*u_xx", False),
        ("u_t + exp(u)*u_x = 0.1*u_xx", True),
        ("u_t + u*u_x = 0.1*u_xx - u^3", True),
        ("u_t + u*u_x = 0.1*u_xx - u", True),
        ("u_t + diff(u^2/2, x) = 0.1*u_xx", False),
        ("u_t + u*u_x = -0.1*frac_laplace(u, 1.5)", True),
    ],
)
def test_hopf_lax_needs_a_correction_for_all_but_burgers_equation(equation, needed):
    problem = periodic(equation, SINE)
    shocks.check(problem)
    assert shocks.needs_correction(problem) == needed


@pytest.mark.parametrize("steps", [1, 4, 20])
def test_every_rollout_step_has_its_snapshots_at_the_same_offsets(steps):
    schedule = RolloutSchedule(Interval(2, 5), steps)
    times = schedule.sample_times(np.random.default_rng(0))
    assert len(times) == schedule.snapshot_count > 16
    np.testing.assert_allclose(times[:: schedule.snapshots_per_step], np.linspace(2, 5, steps + 1))
    gaps = np.diff(times).reshape(steps, -1)
    assert gaps.min() > 0
    np.testing.assert_allclose(gaps - gaps[0], 0, atol=1e-14)


def test_only_an_axis_with_dirichlet_conditions_at_both_ends_is_odd():
    boundary = {"y_max": "dn(u) = 0", "rest": "u = 0"}
    assert choose_parities(walled("u_t = laplace(u)", boundary, 0, SQUARE)) == ((-1, 1),)
    assert choose_parities(periodic("u_t = u_xx")) == ((0,),)


@pytest.mark.parametrize(
    ("domain", "training", "network", "message"),
    [
        (RING, {}, "fno", "needs a box with no holes. Use another"),
        (RING, {"branch": "convolutional"}, "deeponet", "convolutional branch needs a box"),
        (SQUARE, {}, "multiwavelet", "at most 1 axes"),
        (SQUARE, {"trunk": "pod"}, "fno", "training.trunk would do nothing"),
    ],
)
def test_a_network_that_does_not_suit_the_problem_is_refused(domain, training, network, message):
    problem = walled("u_t = laplace(u)", "u = 0", 0, domain, training=training)
    with pytest.raises(InputError, match=message):
        check_network(problem, network, "another")
