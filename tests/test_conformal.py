"""The conformal bound alone, on synthetic errors whose distribution is known."""

import numpy as np
import pytest
from scipy import stats

from kacflow.estimators.operators.conformal import ConformalBound

TIMES = 8
WEIGHTS = np.array([1.0, -0.5, 0.0])


def synthetic(count, noise, seed):
    """Features, errors and groups, with log(error) = features·WEIGHTS - 5 + noise."""
    rng = np.random.default_rng(seed)
    features = rng.uniform(-1, 1, (count, TIMES, 3))
    errors = np.exp(features @ WEIGHTS - 5 + noise.rvs((count, TIMES), random_state=rng))
    return features, errors, np.zeros((count, TIMES), int)


@pytest.mark.parametrize("noise", [stats.norm(0, 0.6), stats.t(3), stats.expon(-1)])
def test_the_coverage_is_the_nominal_one_whatever_the_distribution(noise):
    """With 200 samples, the finite-sample level is 0.975·201/200."""
    features, errors, groups = synthetic(4000, noise, 99)
    bounds = [ConformalBound.fit(*synthetic(200, noise, seed)) for seed in range(10)]
    coverages = [np.mean(errors <= bound(features, groups)) for bound in bounds]
    assert np.mean(coverages) == pytest.approx(0.98, abs=0.004)
    assert min(coverages) > 0.965


def test_the_regression_and_the_quantile_are_recovered():
    bound = ConformalBound.fit(*synthetic(4000, stats.norm(0, 0.6), 0))
    np.testing.assert_allclose(bound.weights, WEIGHTS / 1.02, atol=0.02)  # shrunk by the ridge
    # The sample quantile has a standard error of 0.01.
    assert bound.intercept == pytest.approx(-5 + 0.6 * stats.norm.ppf(0.975), abs=0.03)


def test_a_samples_own_times_do_not_flatter_it():
    """Its times share one error, and there are enough features to learn each by heart."""
    rng = np.random.default_rng(0)

    def correlated(count):
        features = rng.normal(size=(count, 1, 40)).repeat(TIMES, axis=1)
        errors = np.exp(rng.normal(size=(count, 1))).repeat(TIMES, axis=1)
        return features, errors, np.zeros((count, TIMES), int)

    features, errors, groups = correlated(500)
    bounds = [ConformalBound.fit(*correlated(50)) for _ in range(10)]
    assert np.mean([errors <= bound(features, groups) for bound in bounds]) > 0.96


@pytest.mark.parametrize("times", [1, TIMES])
def test_ten_samples_give_a_wider_bound_that_still_covers(times):
    def draw(count, seed):
        return [part[:, :times] for part in synthetic(count, stats.norm(0, 0.6), seed)]

    features, errors, groups = draw(2000, 99)
    bounds = [ConformalBound.fit(*draw(10, seed))(features, groups) for seed in range(40)]
    assert np.mean(errors <= bounds) > 0.975
    assert np.median(bounds / errors) < 15


def test_errors_that_do_not_vary_still_get_a_margin():
    features, errors, groups = synthetic(50, stats.norm(), 0)
    bound = ConformalBound.fit(features, np.full_like(errors, 1e-3), groups)
    np.testing.assert_allclose(bound(features, groups), 1.7e-3)


def test_a_rare_group_with_larger_errors_gets_its_own_quantile():
    def with_a_bad_group(count, seed):
        features, errors, groups = synthetic(count, stats.norm(0, 0.3), seed)
        groups[::10, 0] = 2
        return features, np.where(groups == 2, 30 * errors, errors), groups

    bound = ConformalBound.fit(*with_a_bad_group(1000, 0))
    features, errors, groups = with_a_bad_group(4000, 1)
    covered = errors <= bound(features, groups)
    assert covered[groups == 2].mean() > 0.94
    assert 0.97 < covered[groups == 0].mean() < 0.995
    for unseen in (1, 3, 40):
        np.testing.assert_array_equal(
            bound(features, 0 * groups + unseen), bound(features, 0 * groups)
        )


def test_beyond_the_calibration_range_the_bound_may_grow_and_may_not_shrink():
    bound = ConformalBound.fit(*synthetic(200, stats.norm(0, 0.3), 0))

    def log_bound(first, second):
        return np.log(bound(np.array([[[first, second, 0.0]]]), np.zeros((1, 1), int)).item())

    assert log_bound(5, 0) - log_bound(0, 0) == pytest.approx(5, rel=0.05)
    assert log_bound(0, -5) - log_bound(0, 0) == pytest.approx(2.5, rel=0.08)
    assert log_bound(-5, 5) == pytest.approx(log_bound(-1, 1), abs=1e-12)


def test_a_feature_that_varies_by_rounding_gets_no_weight():
    features, errors, groups = synthetic(100, stats.norm(0, 0.3), 0)
    features[..., 2] = 1 + 1e-7 * np.log(errors)
    assert abs(ConformalBound.fit(features, errors, groups).weights[2]) < 1e-3


def test_an_unverified_bound_is_nan():
    features, _, groups = synthetic(2, stats.norm(), 0)
    assert np.isnan(ConformalBound.unverified(3)(features, groups)).all()
