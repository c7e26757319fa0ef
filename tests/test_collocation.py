"""What collocation chooses before it trains: scales, features, constraints, points and weights."""

import numpy as np
import pytest
from problems import L_SHAPE, RING, SQUARE, TAU, circle, periodic, walled

from kacflow import InputError, Problem
from kacflow.methods.collocation import plan
from kacflow.methods.collocation.evidence import Hyperparameters, Readings
from kacflow.methods.collocation.narrow_features import narrow_features
from kacflow.methods.collocation.null_space import with_response_scales
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.resampling import resample_points
from kacflow.methods.collocation.trial.corners import corner_features, velocity_jump_features
from kacflow.methods.collocation.trial.distances import approximate_distance
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.methods.solutions.pinn import PINN
from kacflow.models.solution import TimeWindowedSolution, TrialFunction
from kacflow.models.taylor import expression_jets
from kacflow.models.unknowns import UnknownsLayout
from kacflow.networks.jets import MultiIndexSet
from kacflow.networks.mlp import Mlp
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.strong import residual
from kacflow.problem.language.symbolic import ONE, ZERO, symbol
from kacflow.training.budget import Budget

PLANE = MultiIndexSet.closure([(2, 0), (0, 2)])


def windows_of(problem):
    return choose_windows(CollocationProblem(problem))


def laplacians(features, x, y):
    jets = expression_jets(features, {"x": x, "y": y}, ("x", "y"), PLANE)
    return jets[:, PLANE.indices.index((2, 0))] + jets[:, PLANE.indices.index((0, 2))]


def test_scales_follow_the_data():
    scales = CollocationProblem(walled("u_xx = -7*400*sin(20*x)", "u = 300")).scales
    assert scales.shifts == pytest.approx([300])
    assert scales.amplitudes == pytest.approx([7], rel=0.7)
    assert scales.wavenumbers == pytest.approx([20], rel=0.4)


def test_scales_follow_the_equations_own_waves():
    helmholtz = CollocationProblem(walled("u_xx + 900*u = 1", "u = 0"))
    assert helmholtz.scales.wavenumbers == pytest.approx([30])
    k, frequency = CollocationProblem(periodic("u_t + 40*u_x = 0")).scales.wavenumbers
    assert frequency == pytest.approx(40 * k)


def test_a_radiating_body_is_shifted_to_its_equilibrium():
    problem = walled("u_xx = 0", "dn(u) = 1e-8*(500^4 - u^4)")
    assert CollocationProblem(problem).scales.shifts == pytest.approx([500], rel=0.3)


def test_near_resonance_the_scales_are_those_of_the_response():
    formulation = CollocationProblem(walled("u_xx + (pi^2 - 1e-3)*u = 1e-3*sin(pi*x)", "u = 0"))
    assert formulation.scales.amplitudes < 1e-3
    deviation = np.sqrt(1 / 2 - 4 / np.pi**2)  # of sin(πx)
    assert with_response_scales(formulation).scales.amplitudes == pytest.approx(3 * deviation, 0.02)


@pytest.mark.parametrize(
    ("source", "width", "is_peak"),
    [
        ("exp(-((x - 0.3137)/1e-5)^2)", 1e-5, True),
        ("tanh((x - 0.3137)/1e-3)", 1e-3, False),
        ("1/(1e-8 + (x - 0.3137)^2)", 1e-4, True),
        ("exp(-((x - 0.3137)/0.1)^2)", None, None),
    ],
)
def test_a_narrow_feature_is_found_and_measured(source, width, is_peak):
    problem = walled(f"u_xx = {source}", "u = 0")
    found = narrow_features(residual(problem.equations[0]), problem)
    assert len(found) == bool(width)
    for feature in found:
        assert feature.centre["x"] == pytest.approx(0.3137, abs=width / 100)
        assert feature.widths["x"] == pytest.approx(width, rel=0.15)
        assert feature.is_peak == is_peak


def test_a_re_entrant_corner_gets_harmonic_features_with_its_exponent():
    domain = {"outline": {"polygon": L_SHAPE}}
    features = corner_features(walled("laplace(u) = 1", "u = 0", domain=domain))
    near = Evaluator({"x": 1 - np.array([1e-3, 8e-3]), "y": 1 - np.array([1e-3, 8e-3])})
    magnitudes = np.hypot(*map(near, features))
    assert magnitudes[1] / magnitudes[0] == pytest.approx(8 ** (2 / 3), rel=0.01)
    x, y = np.random.default_rng(0).uniform(0, 0.9, (2, 20))
    np.testing.assert_allclose(laplacians(features, x, y), 0, atol=1e-9)


def test_a_small_hole_gets_a_logarithm():
    domain = {"outline": circle(2), "holes": {"bore": circle(0.1, 0.5)}}
    (feature,) = corner_features(walled("laplace(u) = 1", "u = 0", domain=domain))
    assert Evaluator({"x": 0.5, "y": 0.1 * np.e})(feature) == pytest.approx(0.5)


def test_a_sliding_lid_gets_angles_and_a_pressure_that_peaks_at_its_ends():
    problem = Problem(
        fields=["u", "v", "p"],
        equations=["p_x = laplace(u)", "p_y = laplace(v)", "u_x + v_y = 0"],
        domain=SQUARE,
        boundary={"y_max": ["u = 1", "v = 0"], "rest": ["u = 0", "v = 0"]},
    )
    angles, factor = velocity_jump_features(problem)
    on_lid_and_side = Evaluator({"x": np.array([1e-5, 0]), "y": np.array([1, 1 - 1e-5])})
    turns = sorted(abs(np.diff(on_lid_and_side(angle))[0]) for angle in angles)
    assert turns == pytest.approx([0, np.pi / 2], abs=1e-3)
    assert on_lid_and_side(factor) == pytest.approx([0.25 / 1e-5] * 2, rel=1e-3)


def test_a_boundary_layer_gets_its_own_decay():
    (window,) = windows_of(walled("u_x - 0.001*u_xx = 1", "u = 0"))
    decays = list(map(Evaluator({"x": 0.998}), window.steep_features))
    assert np.isclose(decays, np.exp(-2)).any()
    near_an_end = np.minimum(window.steep_points["x"], 1 - window.steep_points["x"]) < 0.01
    assert near_an_end.mean() > 0.3


def test_a_jump_at_a_periodic_seam_gets_a_solution_of_the_heat_equation():
    (window,) = windows_of(periodic("u_t = 0.01*u_xx", "x"))
    orders = MultiIndexSet.closure([(2, 0), (0, 1)])
    points = {"x": np.linspace(-2e-4, 2e-4, 9), "t": np.full(9, 1e-6)}
    front = expression_jets(window.steep_features, points, ("x", "t"), orders)[..., 1]
    rate, second = (front[:, orders.indices.index(index)] for index in [(0, 1), (2, 0)])
    assert np.ptp(front[:, 0]) > 1.5
    np.testing.assert_allclose(rate, 0.01 * second, atol=0.05 * np.abs(rate).max())


def test_a_thin_film_gets_a_ramp_and_points():
    conductivity = "where(x > 0.5, where(x < 0.501, 1e-3, 1), 1)"
    (window,) = windows_of(walled(f"diff({conductivity}*u_x, x) = 1", "u = 0"))
    ramp = Evaluator({"x": np.array([0.2, 0.50025, 0.9])})(window.steep_features[0])
    np.testing.assert_allclose(ramp, [0, 0.25, 1], atol=1e-6)
    assert np.mean(np.abs(window.steep_points["x"] - 0.5005) < 5e-4) > 0.25


def test_windows_end_at_switches_and_shorten_with_growth():
    heater = walled("u_t = u_xx", {"x_min": "u = where(t > 0.3, 1, 0)", "x_max": "u = 0"}, 0)
    assert [window.span.high for window in windows_of(heater)] == pytest.approx([0.3, 1])
    assert len(windows_of(periodic("u_t = 1e-4*u_xx + 13*(u - u^3)"))) == np.ceil(13 / 1.4)


def test_built_in_conditions_hold_whatever_the_network_is():
    sides = {"x_min": "u = sin(t)", "x_max": "u = t^3 + 2"}
    problem = Problem(
        fields=["u"],
        equations=["u_tt = u_xx"],
        domain={"x": [0, 1], "t": [0, 1]},
        boundary=sides,
        initial={"u": "2*x^3", "u_t": "1 - x"},
    )
    (window,) = windows_of(problem)
    u = window.trial.lifts[0] + window.trial.factors[0] * (3 + symbol("x") * symbol("t"))
    s = np.linspace(0, 1, 9)
    np.testing.assert_allclose(Evaluator({"x": 0, "t": s})(u), np.sin(s), atol=1e-12)
    np.testing.assert_allclose(Evaluator({"x": 1, "t": s})(u), s**3 + 2, atol=1e-12)
    at_start = Evaluator({"x": s, "t": 0})
    np.testing.assert_allclose(at_start(u), 2 * s**3, atol=1e-12)
    np.testing.assert_allclose(at_start(u.diff(symbol("t"))), 1 - s, atol=1e-12)
    assert len(window.residual_terms) == 1


@pytest.mark.parametrize(("domain", "key"), [(SQUARE, "x_min"), (RING, "bore")])
@pytest.mark.slow
def test_a_distance_vanishes_on_its_own_part_of_the_boundary_alone(domain, key):
    problem = walled("laplace(u) = 1", {key: "u = 0", "rest": "dn(u) = 0"}, domain=domain)
    formulation = CollocationProblem(problem)
    distance = approximate_distance(problem, formulation.boundary, [key])
    assert np.abs(Evaluator(formulation.boundary[key])(distance)).max() < 1e-9
    for points in (formulation.interior, formulation.boundary["rest"]):
        assert 0 < Evaluator(points)(distance).min() <= Evaluator(points)(distance).max() < 1.1


def test_points_follow_the_residual_and_still_integrate():
    (window,) = windows_of(walled("laplace(u) = 1", "dn(u) + u = 0", domain=SQUARE))

    def norms(point_sets):
        return [np.where(points["x"] < 0.2, 1.0, 0.0) for points in point_sets]

    points, _ = resample_points(window, None, 1000, norms, np.random.default_rng(0))
    x, weights = points.point_sets[0]["x"], points.weights[0]
    assert np.mean(x < 0.2) == pytest.approx(0.6 + 0.4 * 0.2, abs=0.06)
    assert weights @ np.cos(TAU * x / 4) == pytest.approx(2 / np.pi, rel=0.01)
    assert np.mean(points.point_sets[1]["x"] < 0.2) > 0.65


def test_a_network_grows_as_the_cube_root_of_the_budget():
    windows = windows_of(walled("laplace(u) = 1", "u = 0", domain=SQUARE))
    small, large = (plan.dense_network(windows, Budget(0, steps=n)) for n in (5000, 135_000))
    assert large.num_weights / small.num_weights == pytest.approx(3, rel=0.12)


def test_noise_is_pooled_over_series_of_one_kind_and_is_at_least_what_is_stated():
    values = {"x": [0.2, 0.6], "a": [0, 0], "b": [0, 0], "c": [0, 0]}
    columns = {"a": "u", "b": "u", "c": {"field": "u", "noise": 9}}
    readings = {"values": values, "columns": columns}
    problem = walled("u_xx = 1", "u = 0", observations=readings)
    misfits = [np.array([1.0, -1]), np.array([7.0, 7]), np.array([2.0, 2])]
    formulation = CollocationProblem(problem)
    estimates = Hyperparameters.initial(formulation)
    estimates = estimates.update_noise(Readings.of([formulation]), misfits)
    np.testing.assert_allclose(estimates.noise, [5, 5, 9])


def test_each_time_is_answered_by_its_own_window():
    x, t = symbol("x"), symbol("t")
    trials = tuple(
        TrialFunction(("x", "t"), (x,), (lift,), (factor,), end)
        for lift, factor, end in [(x * t, ZERO, 0.5), (t**2, ONE, 1.0)]
    )
    weights = np.array([[0.0, 0.0], [3.0, 1.0]])
    solution = TimeWindowedSolution(trials, Mlp((1, 1), False), weights, UnknownsLayout({}), None)
    points = {"x": np.array([2.0, 2, 2]), "t": np.array([0.25, 0.5, 0.75])}
    np.testing.assert_allclose(solution(points)[:, 0], [0.5, 1, 7.5625])
    jets = solution.jets(points, MultiIndexSet.closure([(0, 1)]))
    np.testing.assert_allclose(jets[..., 0], [[0.5, 2], [1, 2], [7.5625, 1.5]])


def rod(**training):
    return walled("u_xx = 1", "u = 0", training=training)


def box(**training):
    return walled("laplace(u) = 1", "u = 0", domain=SQUARE, training=training)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rod(optimiser="adam", batch_size=8), "batch_size needs training.batches"),
        (
            lambda: rod(optimiser="adam", batches="fresh", conditions="augmented-lagrangian"),
            "cannot take observations or multipliers",
        ),
        (lambda: rod(width=500, depth=3), "past the limit for a second-order optimiser"),
        (lambda: box(network="separable", optimiser="adam"), "would do nothing for a separable"),
        (lambda: box(network="separable", conditions="augmented-lagrangian"), "needs fixed points"),
        (lambda: walled("u_xx = u", "u_xx = 0"), "must be of lower order"),
        (lambda: walled("u_xx = u", {"x_min": "u = 0", "x_max": "x = 1"}), "no field"),
        (lambda: walled("u_xx = log(x - 0.5)", "u = 0"), "not a finite real number"),
        (lambda: Problem.load("burgers"), "is random"),
        (
            lambda: walled(
                "laplace(u) = 1", "u = abs(x)", domain=RING, training={"conditions": "exact"}
            ),
            "only if its value is a smooth expression",
        ),
    ],
)
@pytest.mark.slow
def test_what_cannot_work_is_refused(make, message):
    problem = make()
    with pytest.raises(InputError, match=message):
        PINN.check(problem)
        PINN.plan(CollocationProblem(problem), Budget(0), np.random.default_rng(0))
