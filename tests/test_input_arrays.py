"""Resampling users' arrays, sampling time series, and finding events and narrow features."""

import numpy as np
import pytest
from problems import RING, SQUARE, TAU, even, periodic, rms, walled

import kacflow
from kacflow import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import fixed_events, input_events
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.kriging import gp_regression
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.inputs.scattered import scattered_matrix
from kacflow.inputs.user_arrays import are_scattered, resample_inputs
from kacflow.problem.domain import Interval
from kacflow.spaces.field import Field
from kacflow.spaces.points import Points, check_times, delaunay_triangles, read_points

GAUSSIAN = {"random": "gaussian", "std": 1, "length": 0.3}
UNIFORM = {"random": "uniform", "low": 0.2, "high": 0.4}
UNIT = Interval(0, 1)
HEAT = "u_t = laplace(u)"


def sample(problem, count=2):
    return Inputs.sample(problem, (16,), count, np.random.default_rng(0))


def test_time_series_interpolate_at_fourth_order_and_know_their_error():
    times, errors = np.linspace(0, 1, 2001), []
    for knots in (np.linspace(0, 1, 41), np.linspace(0, 1, 81)):
        series = TimeSeries(knots, np.sin(5 * knots)[None])
        errors.append(rms(series.at(times) - np.sin(5 * times)))
        assert series.interpolation_error(UNIT) == pytest.approx(errors[-1], rel=0.15)
    assert np.log2(errors[0] / errors[1]) == pytest.approx(4, abs=0.1)


def test_a_time_series_ignores_knots_beyond_the_next():
    knots, times = np.linspace(0, 1, 11), np.linspace(0, 0.5, 33)
    values = TimeSeries(knots, np.array([knots**3, np.where(knots > 0.55, 9, knots**3)])).at(times)
    np.testing.assert_allclose(values, [times**3] * 2, atol=1e-14)


def test_a_step_among_uneven_knots_does_not_overshoot():
    knots, heights = np.array([0, 0.49, 0.5, 0.51, 1]), np.array([0, 0, 0.5, 1, 1])
    times = np.linspace(0, 1, 101)
    np.testing.assert_allclose(
        TimeSeries(knots, heights[None]).at(times)[0], np.interp(times, knots, heights), atol=1e-14
    )


@pytest.mark.parametrize(
    ("times", "message"),
    [([0], "from 2 to"), ([0, 0, 1], "each different"), ([0.5, 0.6, 1], "starts at t = 0.5")],
)
def test_a_bad_time_series_is_refused(times, message):
    with pytest.raises(InputError, match=message):
        TimeSeries.read(np.array(times), np.ones((1, len(times))), "f", UNIT)


def test_a_random_sine_series_in_time_has_uniform_amplitudes():
    family = {"random": "sines", "modes": 2, "of": ["t"]}
    series = sample(periodic("u_t = u_xx + f", parameters={"f": family}), 2000).histories["f"]
    sines = np.sin(TAU * np.outer(series.times, [1, 2]))
    amplitudes = np.linalg.lstsq(sines, series.values.T)[0]
    np.testing.assert_allclose(sines @ amplitudes, series.values.T, atol=1e-12)
    np.testing.assert_allclose(np.quantile(amplitudes, [0, 0.5, 1]), [0, 0.5, 1], atol=0.03)


def test_time_series_like_examples_keep_their_mean_and_spread(tmp_path):
    times, rates = np.linspace(0, 1, 9), np.random.default_rng(0).uniform(1, 2, (100, 1))
    np.savez(tmp_path / "f.npz", t=times, f=rates * times)
    family = {"random": "samples", "file": str(tmp_path / "f.npz"), "of": ["t"]}
    series = sample(periodic("u_t = u_xx + f", parameters={"f": family}), 4000).histories["f"]
    last = series.at(np.ones(1))
    assert (last.mean(), last.std()) == pytest.approx((rates.mean(), rates.std()), rel=0.04)


def test_events_are_where_the_terms_switch():
    source = "where(t < a, 1, 0) + where(sin(10*t) > 0, 1, 0) + abs(t - 0.5)"
    problem = periodic(f"u_t = u_xx + {source}", parameters={"a": UNIFORM})
    jumps = np.pi / 10 * np.arange(1, 4)
    found = fixed_events(problem, Interval(0.01, 1), kinks=False)
    np.testing.assert_allclose(found, jumps, atol=1e-12)
    np.testing.assert_allclose(fixed_events(problem, Interval(0.01, 1)), sorted([*jumps, 0.5]))
    inputs = sample(problem, 3)
    np.testing.assert_allclose(np.ravel(input_events(inputs, UNIT)), inputs.values["a"])


@pytest.mark.parametrize(("rate", "is_brief"), [(1e6, True), (10, False)])
def test_only_a_brief_pulse_gets_events(rate, is_brief):
    events = fixed_events(periodic(f"u_t = u_xx + exp(-{rate}*(t - 0.3)^2)"), UNIT)
    offsets = np.sqrt(np.array([0.4, 1.5, 4, 9, 20]) / rate)
    np.testing.assert_allclose(events, sorted([*0.3 - offsets, *0.3 + offsets]) * is_brief)


def test_the_first_grid_notices_a_small_fast_term():
    scales = find_feature_scales(sample(periodic("u_t = u_xx + sin(2*pi*x) + 1e-6*sin(80*pi*x)")))
    assert scales.shape == (82,)


@pytest.mark.parametrize("source", ["exp(-1e10*(x - 0.5)^2)", "exp(-1e4*(x - 5)^2)"])
def test_a_feature_that_no_grid_can_see_is_refused(source):
    with pytest.raises(InputError, match="too narrow"):
        find_feature_scales(sample(periodic(f"u_t = u_xx + {source}")))


def test_kriging_bridges_a_gap_with_the_familys_modes():
    rng, modes = np.random.default_rng(0), np.sin(TAU * np.outer(np.arange(1, 5), even(64)))
    exact = 2 + rng.standard_normal((3, 4)) @ modes
    examples = rng.standard_normal((50, 4)) @ modes
    mean, residual, variance = gp_regression(exact[:, :40], examples, lambda m: m[:, :40])
    np.testing.assert_allclose(mean, exact, atol=1e-8)
    assert np.abs(residual).max() < 1e-8
    assert variance.max() < 1e-12


@pytest.mark.parametrize("degree", [1, 2])
def test_scattered_interpolation_reproduces_polynomials(degree):
    domain, rng = walled(HEAT, "u = 0", 0, SQUARE).domain, np.random.default_rng(0)
    source, target = rng.random((200, 2)), rng.random((50, 2))
    matrix, _ = scattered_matrix(*(Points.from_array(domain, p) for p in (source, target)), degree)
    before, after = ((1 + p @ [2, -1]) ** degree for p in (source, target))
    np.testing.assert_allclose(matrix @ before, after, atol=1e-7)


@pytest.mark.parametrize("scattered", [False, True])
def test_resampling_is_accurate_and_estimates_its_error_within_a_factor_of_three(scattered):
    rng, problem = np.random.default_rng(0), walled(HEAT, "dn(u) = 0", GAUSSIAN, SQUARE)
    x, y = rng.random((2, 300)) if scattered else (np.linspace(0, 1, 11), np.linspace(0, 1, 9))
    u = np.sin(3 * (x if scattered else x[:, None]) + 2 * y)
    resampled = resample_inputs(problem, {"x": x, "y": y, "u": u}, fine_enough=(17, 17))
    field = Field.from_array(resampled.inputs.discretisation, resampled.inputs.values["u"])
    x, y = field.space.points.meshgrid().values()
    error = field.distance(field.with_coefficients(np.sin(3 * x + 2 * y))) / field.std()
    assert error < 1e-3
    assert 1 / 3 < error / resampled.interpolation_error < 3


def test_rows_pick_samples_and_a_lone_input_serves_them_all():
    problem = periodic("u_t = a*u_xx", GAUSSIAN, parameters={"a": UNIFORM})
    arrays = {"x": even(16), "u": np.sin(TAU * even(16)), "a": [0.2, 0.3, 0.4]}
    inputs = resample_inputs(problem, arrays, rows=np.array([2, 0])).inputs
    np.testing.assert_array_equal(inputs.scalar_parameters(), [[0.4], [0.2]])
    np.testing.assert_array_equal(inputs.values["u"], [arrays["u"]] * 2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"u": np.ones(8)}, "lacks the coordinate 'x'"),
        ({"x": even(8), "u": np.ones((2, 7))}, r"needs \(N, 8\), from the lengths of x"),
        ({"x": np.ones((2, 2)), "u": np.ones(4)}, "must be a vector"),
        ({"x": even(8), "u": np.ones(8), "t": [1]}, "Ask for times with --times"),
        ({"x": even(8), "u": np.ones(8), "k": 1}, "not random in this problem"),
        ({"x": even(8) / 2, "u": np.ones(8)}, "leave 56% of the domain"),
        ({"x": np.append(even(8), 0.5), "u": np.ones(9)}, "the same point twice"),
        ({"x": np.linspace(0, 1, 9), "u": np.arange(9)}, "differs by 8 between the two ends"),
    ],
)
def test_bad_arrays_are_refused_with_the_reason(arrays, message):
    with pytest.raises(InputError, match=message):
        resample_inputs(periodic("u_t = k*u_xx", GAUSSIAN, parameters={"k": 1}), arrays)


def test_an_initial_value_is_given_or_shaped_but_not_both():
    shaped, x = periodic(HEAT, "a*sin(2*pi*x)", parameters={"a": UNIFORM}), even(8)
    with pytest.raises(InputError, match="Give one or the other"):
        resample_inputs(shaped, {"x": x, "u": x, "a": 0.3})
    with pytest.raises(InputError, match="already fixes it"):
        resample_inputs(periodic(HEAT), {"x": x, "u": x})


def test_an_initial_value_that_is_not_finite_is_refused():
    with pytest.raises(InputError, match="not a finite real number"):
        kacflow.simulate(periodic(HEAT, "log(x - 0.5)"))


def test_square_arrays_are_a_grid_only_if_the_coordinates_are_monotonic():
    rising, mixed, square = np.arange(3), np.array([1, 0, 2]), [np.ones((3, 3))]
    assert not are_scattered({"x": rising, "y": rising[::-1]}, square)
    assert are_scattered({"x": rising, "y": mixed}, square)
    assert are_scattered({"x": rising, "y": rising}, [np.ones(3)])


def test_bad_points_and_times_are_refused():
    domain = walled(HEAT, "u = 0", 0, SQUARE).domain
    with pytest.raises(InputError, match="'y' is missing"):
        read_points({"x": [0]}, domain, scattered=False)
    with pytest.raises(InputError, match="as many values in each"):
        read_points({"x": [0], "y": [0, 1]}, domain, scattered=True)
    with pytest.raises(InputError, match=r"t = 2 \(index 1\)"):
        check_times(np.array([1.0, 2.0]), domain)


def test_triangles_for_plotting_leave_out_a_hole():
    domain, angles = walled(HEAT, "u = 0", 0, RING).domain, TAU * even(24)
    rows = np.vstack([radius * np.c_[np.cos(angles), np.sin(angles)] for radius in (1, 2)])
    corners = rows[delaunay_triangles(Points.from_array(domain, rows))]
    area = np.abs(np.linalg.det(corners[:, 1:] - corners[:, :1])).sum() / 2
    assert area == pytest.approx(3 * 12 * np.sin(TAU / 24))
    assert delaunay_triangles(Points.from_array(domain, rows[:2])) is None
