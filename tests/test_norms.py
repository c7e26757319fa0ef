"""The norms and the scores, against closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import TAU, even, periodic, walled

from kacflow.data.dataset import SolvedBatch
from kacflow.estimators.operators.metrics import ErrorMetrics
from kacflow.estimators.scores import MetricAccumulator
from kacflow.estimators.solutions.normalisation import Normalisation
from kacflow.inputs.batch import Inputs
from kacflow.problem.settings import Tolerance
from kacflow.spaces import norms
from kacflow.spaces.choice import discretise
from kacflow.spaces.field import Field

HEAT = periodic("u_t = u_xx")
X = even(16)
WAVE = np.sqrt(2) * np.sin(TAU * X)  # of norm one
NODES, WEIGHTS = np.polynomial.legendre.leggauss(8)
TIMES = (NODES + 1) / 2


def field(values):
    return Field.from_array(discretise(HEAT), values)


def history(level=0.0, drift=0.0, start=1.0, growth=0.0, times=TIMES):
    """(1, times, 1, x): level + drift·t + (start + growth·t)·WAVE."""
    t = np.asarray(times, float)[None, :, None, None]
    return level + drift * t + (start + growth * t) * WAVE


def closed_form_variation(drift, start, growth):
    std = np.sqrt(drift**2 / 12 + start**2 + start * growth + growth**2 / 3)
    return min(std, np.sqrt((drift**2 + growth**2) / 3))


def test_weights_may_lie_along_an_axis_or_broadcast_and_need_not_sum_to_one():
    powers = TIMES[:, None] ** np.arange(4)
    means, sizes = 1 / np.arange(1, 5), np.arange(1, 8, 2) ** -0.5
    np.testing.assert_allclose(norms.mean(powers, WEIGHTS, 0), means)
    np.testing.assert_allclose(norms.rms(powers, WEIGHTS, 0), sizes)
    np.testing.assert_allclose(norms.rms(powers.T, WEIGHTS, -1), sizes)
    stacked = np.stack([powers, 7 * powers])
    np.testing.assert_allclose(norms.rms(stacked, WEIGHTS[:, None], (0, 1)), 5 * sizes)
    assert norms.rms(np.array([[1, -7], [7, 1]])) == 5


def test_the_pooled_deviation_is_that_of_all_the_values():
    values = np.random.default_rng(0).normal(np.arange(5)[:, None], 2, (3, 5, 40))
    pooled = norms.pooled_std(values.mean(axis=2), values.std(axis=2), axis=1)
    np.testing.assert_allclose(pooled, values.std(axis=(1, 2)))


@given(st.floats(-300, 300), st.floats(-2, 2), st.floats(0, 2), st.floats(0.1, 2))
def test_fields_and_scattered_points_have_the_closed_form_variation(level, drift, start, growth):
    exact = closed_form_variation(drift, start, growth)
    values = history(level, drift, start, growth)
    initial = history(level, drift, start, growth, times=[0])
    on_a_grid = norms.variation(field(values), field(initial[:, 0]), WEIGHTS[None])
    assert on_a_grid.item() == pytest.approx(exact, rel=1e-7)
    scattered = Normalisation.from_fields(
        values.reshape(-1, 1),
        np.broadcast_to(initial, values.shape).reshape(-1, 1),
        WEIGHTS.repeat(len(X)),
        np.array([1e-9]),
        np.ones(1),
    )
    assert scattered.variations.item() == pytest.approx(exact, rel=1e-7)


def test_a_snapshot_that_has_flattened_out_keeps_a_hundredth_of_the_variation():
    sizes = np.array([1, 0.2, 0, 0])
    solution = field(sizes[None, 1:, None, None] * WAVE)
    scales = norms.snapshot_scales(solution, field(WAVE[None, None]))
    overall = np.sqrt(np.mean(sizes**2))
    np.testing.assert_allclose(scales.ravel(), [0.2, overall / 100, overall / 100])


def test_a_field_is_zero_only_if_it_is_both_tiny_and_lost_in_its_error():
    sizes, errors = np.array([1, 1e-12, 1e-12, 1e-3]), np.array([1e-3, 1e-12, 1e-15, 1e-3])
    assert norms.is_zero(sizes, errors).tolist() == [False, True, False, False]


def test_no_relative_error_is_given_for_what_is_zero_constant_or_noise():
    errors, variations, sizes = np.transpose(
        [
            (0.1, 2, 5),
            (1e-16, 1e-16, 1e-16),  # a field that is rightly zero
            (1e-9, 1e-13, 5),  # a constant field
            (0.3, 0.1, 1),  # an output that is really wrong
            (0.3, 0.01, 1),  # one that is noise far below its error
            (1e-15, 1e-14, 1e-14),  # one that is rounding
            (1e-17, 1e-14, 1e-14),  # one that is small through its units
        ]
    )
    relative = norms.to_relative_errors(errors, variations, sizes, np.array([False, True, False]))
    np.testing.assert_allclose(relative, [0.05, np.nan, np.nan, 3, np.nan, np.nan, 1e-3])


def test_relative_l2_averages_a_fields_ratios_and_pools_an_outputs():
    sizes = np.array([0.0, 1, 4])[None, :, None].repeat(2, axis=2)
    errors, zero = np.full_like(sizes, 0.1), np.array([False])
    evenly = norms.relative_l2(errors, sizes, zero)
    np.testing.assert_allclose(evenly, [(0.1 + 0.025) / 2, 0.1 / np.sqrt(17 / 3)])
    weighted = norms.relative_l2(errors, sizes, zero, np.array([0.2, 0.6, 0.2])[None, :, None])
    np.testing.assert_allclose(weighted, [0.75 * 0.1 + 0.25 * 0.025, 0.1 / np.sqrt(3.8)])


def test_an_absolute_tolerance_overrides_the_relative_one():
    scales, fields = np.array([2.0, 3.0]), ("u", "v")
    assert norms.allowed_error(Tolerance(0.5, {"v": 7}), fields, scales).tolist() == [1, 7]
    assert norms.allowed_error(Tolerance(None, {"v": 7}), fields, scales).tolist() == [np.inf, 7]


@pytest.mark.parametrize(("error", "met"), [(0.019, True), (0.021, False), (np.nan, False)])
def test_a_tolerance_is_met_by_the_fields_whatever_the_outputs(error, met):
    problem = walled("u_xx = 1", "u = 0", training={"tolerance": 0.01})
    assert norms.is_within_tolerance(problem, np.array([error, 9]), np.array([2, 1])) is met
    assert not norms.is_within_tolerance(HEAT, np.zeros(1), np.ones(1))


def test_streamed_scores_and_an_operators_metrics_agree_with_the_closed_form():
    times, growths = (np.arange(10) + 0.5) / 10, np.array([0.1, 0.2, 0.4])
    truth = np.concatenate([history(20, growth=growth, times=times) for growth in growths])
    start = np.tile(20 + WAVE, (3, 1, 1, 1))
    answers, stated = truth + 0.01 * np.roll(WAVE, 3), np.full((3, 10, 1), 0.02)
    stated[0], stated[1] = np.nan, 0.005
    relative = 0.01 / np.sqrt(np.mean(np.outer(growths, times) ** 2))
    l2 = np.mean(0.01 / np.hypot(20, 1 + np.outer(growths, times)))

    scores = MetricAccumulator(("u",), 1)
    for rows in (slice(1), slice(1, 3)):
        scores.add(answers[rows], truth[rows], stated[rows], np.full(16, 1 / 16), start[rows])
    expected = {"error": 0.01, "error_share": relative, "relative_l2": l2, "covered": 0.5}
    expected["stated"] = np.hypot(0.02, 0.005) / np.sqrt(2)
    assert scores.by_name()["u"] == pytest.approx(expected)

    solved = SolvedBatch(Inputs(HEAT, 3, {"u": start[:, 0, 0]}), times, field(truth))
    metrics, zero = ErrorMetrics._measure(solved, field(answers), [], (16,)), np.array([False])
    assert metrics.relative_error(zero).item() == pytest.approx(relative)
    assert metrics.relative_l2(zero).item() == pytest.approx(l2)


def test_scores_fall_back_on_the_deviation_in_space_and_then_between_solutions():
    truth = np.array([[[3 * WAVE, level + 0 * X]] for level in (1, 5)])
    scores = MetricAccumulator(("u", "total"), 1)
    scores.add(truth, truth, np.full((2, 1, 2), np.nan), np.full(16, 1 / 16), truth)
    np.testing.assert_allclose(scores.variations(), [3, 2])
    assert scores.by_name()["u"]["stated"] is scores.by_name()["u"]["covered"] is None


def test_one_solutions_constant_field_has_no_variation_unless_it_is_far_off():
    values = np.column_stack([WAVE, 1e-6 * WAVE, 2 + 0 * X, 2 + 0 * X])
    errors, amplitudes = np.array([1e-3, 1e-6, 1e-6, 1]), np.full(4, 3.0)
    scales = Normalisation.from_fields(values, None, np.ones(16), errors, amplitudes)
    np.testing.assert_allclose(scales.variations, [1, np.nan, np.nan, 3])
    np.testing.assert_allclose(scales.magnitudes, [1, np.nan, 2, 2])
    np.testing.assert_allclose(scales.scales, [1, 3, 3, 3])
    outputs = [(5 + WAVE, 0.1), (np.array([5.0]), 0.1), (np.array([0.1]), 0.1)]
    np.testing.assert_allclose(scales.with_outputs(outputs).variations[4:], [1, 5, np.nan])
