"""The out-of-distribution detector, the gains and the groups of times, on the heat equation."""

from types import SimpleNamespace

import numpy as np
import pytest
from problems import TAU, even, periodic, walled
from released_runs import RUNS, uniform

import kacflow
from kacflow.estimators.operators.amplification import ErrorAmplification
from kacflow.estimators.operators.features import time_groups
from kacflow.estimators.operators.membership import distance_to_family
from kacflow.estimators.operators.ood import EncodedInputs, OODDetector
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.spaces.choice import discretise

X = even(64)


@pytest.fixture(scope="module")
def model():
    """Its family is a·sin(2πx) + b·sin(4πx), with a and b uniform in [0, 1], on 16 points."""
    return kacflow.load(RUNS / "1-operator")


@pytest.fixture(scope="module")
def detector(model):
    problem, operator = model.problem, model.operator
    pilot = SimpleNamespace(problem=problem, shape=(16,), discretisation=discretise(problem))
    return OODDetector.fit(pilot, operator, np.random.default_rng(0))


def sines(a, b):
    return a * np.sin(TAU * X) + b * np.sin(2 * TAU * X)


def encode(model, *functions):
    inputs = Inputs(model.problem, len(functions), {"u": np.array(functions)})
    return EncodedInputs.from_inputs(model.operator, inputs)


def test_fresh_samples_of_the_family_are_accepted(model, detector):
    weights = np.random.default_rng(1).random((1000, 2))
    violations = detector.violations(encode(model, *(sines(a, b) for a, b in weights)))
    assert np.any(list(violations.values()), axis=0).mean() <= 0.002


@pytest.mark.parametrize(
    ("function", "statistic"),
    [
        (sines(0.5, 0.5) + 0.01, "mean"),
        (sines(1.6, 1.6), "amplitude"),
        (sines(0.5, 0.5) + 0.02 * np.sin(6 * TAU * X), "spectrum"),
        (sines(0.5, 0.5) + 0.02 * np.sin(20 * TAU * X), "finest detail"),
        (sines(-0.6, 0.5), "shape"),
        (sines(0.5, 0.5) + 0.02 * np.cos(TAU * X), "modes"),
        (np.nan * X, "mean"),
    ],
)
def test_each_departure_is_named(model, detector, function, statistic):
    violations = detector.violations(encode(model, sines(0.5, 0.5), function))
    assert violations[statistic].tolist() == [False, True]


def test_the_distance_is_in_standard_deviations_of_the_weights(model, detector):
    weights = np.array([[0.5, 0.5], [1, 0.5], [0, 1], [0.5, 3]])
    encoded = encode(model, *(sines(a, b) for a, b in weights))
    exact = np.sqrt(12) * np.linalg.norm(weights - 0.5, axis=1)
    np.testing.assert_allclose(detector.mahalanobis_distance(encoded), exact, 0.03, 0.05)
    np.testing.assert_allclose(detector.tail_scores(encoded)[:, 0], exact, 0.03, 0.05)


def test_what_the_grid_drops_is_measured(model):
    encoded = encode(model, sines(1, 1), sines(1, 1) + 0.1 * np.sin(20 * TAU * X))
    dropped = encoded.truncation_error * model.operator.scales.magnitudes[0]
    np.testing.assert_allclose(dropped, [0, 0.1 / np.sqrt(2)], atol=1e-12)


def test_the_statistics_keep_the_names_that_runs_store(detector):
    stored = ["mean", "amplitude", "spectrum", "finest detail", "shape", "modes"]
    assert list(detector.bounds) == stored


def test_a_history_is_measured_against_its_series_of_sines():
    family = {"random": "sines", "modes": 2, "of": ["t"]}
    problem = walled("u_t = u_xx + q", "u = 0", 0, parameters={"q": family})
    values = np.array([sines(0.2, 1), sines(1.1, 0.5), sines(0.5, 0.5) + 0.1])
    inputs = Inputs(problem, 3, {}, {"q": TimeSeries(X, values)})
    typical = np.sqrt(1 / 3)
    exact = np.array([0, 0.1 / np.sqrt(2), 0.1]) / typical
    np.testing.assert_allclose(distance_to_family(inputs, (16,)), exact, atol=1e-12)


def test_independent_input_errors_add_in_squares():
    gain = np.array([[1.0], [3.0]])
    amplification = ErrorAmplification(np.array([0, 1.0]), gain, 2 * gain, 6 * gain, 0 * gain)
    errors = amplification.propagate(np.array([0, 0.5]), *np.array([[2.0], [1.5], [1.0]]))
    np.testing.assert_allclose(errors.ravel(), [7, 14])


def test_times_are_grouped_by_stretch_and_by_the_side_of_a_switch():
    times = np.array([0.005, 0.1, 0.295, 0.305, 0.595, 0.605, 1])
    fixed = periodic("u_t = u_xx + where(0.3 < t < 0.6, 1, 0)")
    assert time_groups(Inputs(fixed, 1, {}), times).tolist() == [[2, 5, 15, 14, 17, 16, 13]]
    moving = periodic("u_t = u_xx + where(t < s, 1, 0)", parameters={"s": uniform(0.2, 0.8)})
    groups = time_groups(Inputs(moving, 2, {"s": np.array([0.3, 0.6])}), times)
    assert groups.tolist() == [[2, 5, 1, 0, 11, 11, 13], [2, 5, 8, 8, 1, 0, 13]]
