"""Snapshot times, the pilot study, datasets and the bases that are fitted to them."""

from dataclasses import replace

import numpy as np
import pytest
from problems import TAU, decaying_sines, even, periodic, rms, walled

from kacflow.data.dataset import SolvedBatch
from kacflow.data.generate import SampleQuota, collect_dataset, solve_family, solve_stably
from kacflow.data.pilot import Deadlines, run_pilot_study
from kacflow.data.times import graded_times, time_weights
from kacflow.inputs.batch import Inputs
from kacflow.methods.operators.fit_reduced import PODBasis
from kacflow.methods.operators.training_set import snapshot_norms
from kacflow.problem.domain import Interval
from kacflow.solvers.solver import Resolution, Solver

SINES = {"random": "sines", "modes": 2}


@pytest.fixture(scope="module")
def pilot():
    problem = walled("u_t = 0.01*u_xx", "u = 0", SINES)
    return run_pilot_study(problem, 10, None, np.random.default_rng(0), Deadlines())


def true_error(batch):
    """(N, times), against the closed form."""
    solution, start = batch.solution.oversample(), batch.inputs.values["u"]
    x = solution.space.points.coordinates["x"]
    nodes = batch.inputs.discretisation.points(start.shape[1:]).coordinates["x"]
    heights = np.linalg.lstsq(np.sin(TAU * np.outer(nodes, [1, 2])), start.T)[0].T
    return rms(solution.coefficients[:, :, 0] - decaying_sines(heights, x, batch.times), -1)


def test_snapshots_crowd_each_switch_and_end_on_the_horizon():
    times = graded_times(periodic("u_t = u_xx + where(t > 0.5, 1, 0)"), 12, 0.5)
    assert (np.diff(times) > 0).all()
    assert times[-1] == 1
    before, after = times[times < 0.5], times[times > 0.5]
    assert 0.5 - before[-1] < 1e-5
    np.testing.assert_allclose(after[:-1] - 0.5, before[:-1])
    assert (np.diff(before[:-1], 2) > 0).all()


def test_time_weights_integrate_to_second_order():
    def error(count):
        times = 1 + 2 * ((np.arange(count) + 0.5) / count) ** 2
        return abs(time_weights(Interval(1, 3), times) @ np.exp(times) - (np.e**3 - np.e) / 2)

    assert np.log2(error(40) / error(80)) == pytest.approx(2, abs=0.1)


def test_a_tuned_solver_has_the_error_that_it_states_on_fresh_samples(pilot):
    coarse = replace(pilot, shape=pilot.discretisation.fit_shape((17,)))
    rough, fine = (coarse.tune(pilot.solver.scheme, rtol, np.inf) for rtol in (0.1, 1e-4))
    assert fine.cost > rough.cost
    assert fine.relative_error <= 1e-4 < rough.relative_error <= 0.1
    for tuned in (rough, fine):
        quota, rng = SampleQuota(20, 20, np.inf), np.random.default_rng(1)
        batches = solve_family(pilot, tuned, lambda *_: pilot.times, quota, rng)
        dataset = collect_dataset(batches, tuned)
        worst = np.concatenate([true_error(batch) for batch in dataset.batches]).max()
        assert 0.5 < worst / dataset.discretisation_error.max() < 2
        assert dataset.provenance["solver"] == "fem"
        assert dataset.snapshot_count == dataset.count * len(pilot.times)


def test_a_deadline_cuts_a_dataset_to_its_minimum(pilot):
    tuned = replace(pilot.tune(pilot.solver.scheme, 0.1, np.inf), group_size=4)
    quota, rng = SampleQuota(1000, 6, -np.inf), np.random.default_rng(0)
    batches = solve_family(pilot, tuned, lambda *_: pilot.times, quota, rng)
    assert collect_dataset(batches, tuned).count == 8


@pytest.mark.slow
def test_a_sample_that_is_unstable_at_the_tuned_steps_gets_more(monkeypatch):
    """Cole and Hopf: u = -2·nu·phi_x/phi, where phi solves the heat equation."""
    nu, sine = 0.1, "a*sin(2*pi*x)"
    parameters = {"a": {"random": "uniform", "low": 0.01, "high": 0.02}}
    problem = periodic(f"u_t + u*u_x = {nu}*u_xx", sine, parameters=parameters)
    pilot = run_pilot_study(problem, 10, None, np.random.default_rng(0), Deadlines())
    tuned = replace(pilot.tune(pilot.solver.scheme, 0.1, np.inf), resolution=Resolution((64,), 2))
    marches, march = [], Solver.march
    monkeypatch.setattr(Solver, "march", lambda *words: marches.append(1) or march(*words))
    inputs = Inputs(problem, 1, {"a": np.array([4.0])})
    values = solve_stably(pilot, tuned, inputs, np.array([0.25]))
    spectrum, k = (
        np.fft.rfft(np.exp(4 * np.cos(TAU * even(64)) / (2 * nu * TAU))),
        TAU * np.arange(33),
    )
    spectrum *= np.exp(-nu * k**2 * 0.25)
    exact = -2 * nu * np.fft.irfft(1j * k * spectrum) / np.fft.irfft(spectrum)
    assert len(marches) > 1
    assert rms(values[0, 0, 0] - exact) < 0.05 * rms(exact)


@pytest.mark.slow
def test_a_late_pilot_still_tunes_a_solver_as_far_as_that_is_cheap():
    parameters = {"a": {"random": "uniform", "low": 1, "high": 2}}
    problem = walled("u_t = u_xx + a*cos(40*t)", "dn(u) = 0", "0", parameters=parameters)
    pilot = run_pilot_study(problem, 60, None, np.random.default_rng(0), Deadlines())
    late, scheme = replace(pilot, deadlines=Deadlines(soft=0)), pilot.solver.scheme
    exact = np.outer(pilot.inputs.values["a"], np.sin(40 * pilot.times) / 40)
    tuned = late.tune(scheme, 0.03, np.inf), late.tune(scheme, 0, np.inf)
    rough, refined = (rms(each.solution.mean()[..., 0] - exact) for each in tuned)
    assert refined < rough / 3
    assert tuned[1].cost < pilot.tune(scheme, 0, np.inf).cost


def test_packing_keeps_a_microkelvin_beside_300_kelvin(pilot):
    solution = pilot.reference.solution.sample(pilot.shape)
    kelvin = solution.with_coefficients(300 + 1e-3 * solution.coefficients)
    packed = SolvedBatch(pilot.inputs, pilot.times, kelvin).pack(pilot.shape, (300.0,), (1e-3,))
    assert packed.normalised.coefficients.dtype == np.float32
    assert packed.pack(pilot.shape, (300.0,), (1e-3,)) is packed
    repacked = packed.pack(pilot.shape, (300.001,), (2e-3,))
    for batch in (packed, repacked):
        assert np.abs(batch.unpack().solution.coefficients - kelvin.coefficients).max() < 1e-9


def test_a_pod_finds_the_rank_and_measures_what_fewer_modes_lose():
    waves = np.sqrt(2) * np.sin(TAU * np.outer([1, 2, 3], even(32)))
    snapshots = np.random.default_rng(0).normal(0, [1, 0.1, 0.01], (2000, 2, 3)) @ waves
    assert len(PODBasis.fit(snapshots, 1e-4, 10).modes) == 3
    truncated = PODBasis.fit(snapshots, 0.05, 10)
    assert len(truncated.modes) == 2
    assert truncated.truncation_error == pytest.approx(0.01, rel=0.1)


def test_a_vanished_snapshot_has_a_floor_and_one_at_rest_has_the_largest_norm():
    values = np.array([[5, 1, 0, 0, 0], [0, 0, 0, 1, 5], [0, 1, 2, 3, 5]], float)[..., None]
    expected = np.array([[5, 1, 0, 0, 0], [5, 5, 5, 1, 5], [0, 1, 2, 3, 5]]) + 5e-4
    np.testing.assert_allclose(snapshot_norms(values), expected)
