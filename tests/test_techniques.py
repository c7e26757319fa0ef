"""The defining properties of each training technique, and that its setting switches it on."""

import jax
import numpy as np
import pytest
from problems import periodic, rms, walled

import kacflow
from kacflow.methods.collocation.problem import BOUNDARY, CollocationProblem
from kacflow.methods.collocation.resampling import mini_batch
from kacflow.methods.solutions.pinn import PINN
from kacflow.models.solution import TrialEvaluator
from kacflow.networks.initialisers import INITIALISERS, FeatureStatistics
from kacflow.networks.mlp import Mlp
from kacflow.training.batches import batch_indices
from kacflow.training.bfgs import bfgs
from kacflow.training.budget import Budget
from kacflow.training.schedules import SCHEDULES
from kacflow.training.trainer import StepRange

RNG = np.random.default_rng(0)
INPUTS = FeatureStatistics(np.ones(200), RNG.random((5, 200)))


@pytest.mark.parametrize("uniform", ["", "-uniform"])
@pytest.mark.parametrize(("name", "variance"), [("glorot", 2 / 700), ("kaiming", 2 / 200)])
def test_variances(name, variance, uniform):
    (matrix,) = INITIALISERS[name + uniform](Mlp((200, 500), False), INPUTS, RNG)
    assert matrix[:-1].var() == pytest.approx(variance, rel=0.02)
    assert not matrix[-1].any()
    assert (np.abs(matrix).max() <= np.sqrt(3 * variance)) == bool(uniform)


def test_data_dependent_neurons_are_centred_on_points():
    first, _ = INITIALISERS["data-dependent"](Mlp((200, 30, 1), False), INPUTS, RNG)
    assert np.abs(INPUTS.examples @ first[:-1] + first[-1]).min(axis=0).max() < 1e-12


def born_dead(name, widths=(4,) * 10, count=1500):
    """The fraction of narrow, deep ReLU networks that are constant."""
    rng = np.random.default_rng(1)
    network = Mlp((1, *widths, 1), False)
    dead = []
    for _ in range(count):
        values = np.linspace(-1, 1, 21)[:, None]
        for matrix in INITIALISERS[name](network, INPUTS, rng)[:-1]:
            values = np.maximum(values @ matrix[:-1] + matrix[-1], 0)
        dead.append(not np.ptp(values, axis=0).any())
    return np.mean(dead)


def test_the_bound_on_being_born_dead_and_the_asymmetric_remedy():
    symmetric = born_dead("kaiming")
    assert symmetric == pytest.approx(0.33, abs=0.04)
    assert symmetric <= 1 - (1 - 2.0**-4) ** 10
    assert born_dead("asymmetric") < symmetric / 3


@pytest.mark.parametrize("name", ["glorot", "glorot-uniform", "kaiming", "kaiming-uniform"])
def test_a_chain_of_single_neurons_is_born_dead_as_often_as_the_theorem_allows(name):
    """With no bias, the first is alive. Each later one dies if its weight is negative."""
    assert born_dead(name, (1, 1, 1), 1000) == pytest.approx(1 - 2.0**-2, abs=0.04)
    assert born_dead(name, (2, 2, 2), 300) <= 1 - (1 - 2.0**-2) ** 3


def test_mini_batches():
    def epoch(scheme, number):
        return np.concatenate(
            [batch_indices(scheme, 10, 4, 3 * number + step, 0) for step in range(3)]
        ).tolist()

    assert epoch("ordered", 0) == epoch("ordered", 1) == list(range(10))
    assert sorted(epoch("shuffled", 0)) == sorted(epoch("shuffled", 1)) == list(range(10))
    assert epoch("shuffled", 0) != epoch("shuffled", 1)
    batches = np.array([batch_indices("replacement", 10, 4, step, 0) for step in range(1000)])
    assert all(len(set(batch)) == 4 for batch in batches)
    np.testing.assert_allclose(np.bincount(batches.ravel()), 400, rtol=0.15)


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("constant", [1, 1, 1]),
        ("step", [1, 0.09, 0.3**5]),
        ("exponential", [1, 0.1, 0.01]),
        ("cosine", [1, 0.5, 0]),
    ],
)
def test_schedules(name, factors):
    np.testing.assert_allclose([SCHEDULES[name](99, p) for p in (0, 0.5, 1)], factors, atol=1e-6)


def test_bfgs_meets_the_secant_equation_and_skips_negative_curvature():
    with jax.enable_x64(True):
        method, moved, change = bfgs(), np.array([1.0, 2, 0]), np.array([3.0, 1, 1])
        state = method.init(np.zeros(3))
        np.testing.assert_allclose(
            method.update(change, state, moved)[1].inverse_hessian @ change, moved, atol=1e-14
        )
        np.testing.assert_array_equal(
            method.update(-change, state, moved)[1].inverse_hessian, np.eye(3)
        )


# Solved by exp(x), with a conductivity that varies, a Dirichlet condition and a Robin one.
ROD = walled(
    "-diff((1 + x)*u_x, x) + 2*u = -x*exp(x)", {"x_min": "u = 1", "x_max": "dn(u) + u = 2*exp(1)"}
)
LINE = np.linspace(0, 1, 201)


def planned(problem=ROD, **settings):
    problem = problem.with_changes({"training": {"width": 2, "depth": 1, "points": 64} | settings})
    PINN.check(problem)
    return PINN.plan(CollocationProblem(problem), Budget(0), np.random.default_rng(0))


def trained(plan, steps, progress=0.0):
    return plan.trainer.advance(plan.trainer.init(), StepRange(0, 0, steps, (0, progress, 0)))


def derivatives(plan, state):
    """u, u_x and so on, along the rod."""
    (window,), orders = plan.windows, plan.trainer.setup.formulation.context.orders
    evaluator = TrialEvaluator(window.trial, plan.network, {"x": LINE}, orders)
    return evaluator.jets(state.vectors[0])[..., 0].T


def test_conditions_are_built_in_unless_they_are_soft():
    for conditions, keys in [
        ("exact", []),
        ("exact-dirichlet", ["x_max"]),
        ("soft", ["x_min", "x_max"]),
    ]:
        plan = planned(conditions=conditions)
        terms = plan.windows[0].residual_terms
        assert {term.boundary_name for term in terms if term.kind == BOUNDARY} == set(keys)
        misfit = abs(derivatives(plan, plan.trainer.init())[0, 0] - 1)
        assert (misfit < 1e-12) == (conditions != "soft")


def test_an_augmented_lagrangian_meets_the_conditions_that_a_penalty_leaves_violated():
    wavy = ROD.with_changes({"equations": "0.003*u_xx = u + sin(9*x)"})  # too much for two neurons

    def violation(conditions):
        plan = planned(wavy, conditions=conditions)
        u, u_x, _ = derivatives(plan, trained(plan, 56))
        return np.hypot(u[0] - 1, u_x[-1] + u[-1] - 2 * np.e)

    assert violation("augmented-lagrangian") < violation("soft") / 10


def test_a_derivative_weight_adds_the_residuals_gradient_to_the_loss():
    def interior_rows(weight):
        plan = planned(derivative_weight=weight)
        state = trained(plan, 1)._replace(vectors=plan.trainer.init().vectors)
        objective = plan.trainer.least_squares(state)
        rows = objective.system.split(objective.residuals(state.vectors[0]))[0]
        x = state.points.point_sets[0]["x"]
        jets = objective.evaluator.jets(state.vectors[0])[: len(x), :, 0].T
        return x, jets, rows, objective.system.blocks[0].scale

    x, (_, u_x, u_xx, u_xxx), rows, scale = interior_rows(0.01)
    by_hand = -(1 + x) * u_xxx - 2 * u_xx + 2 * u_x + (1 + x) * np.exp(x)
    np.testing.assert_allclose(rows[1], scale[1] * by_hand, atol=1e-12)
    stronger = interior_rows(0.04)[3]
    ratios = [np.median(each[1] / each[0]) for each in (scale, stronger)]
    assert ratios[1] / ratios[0] == pytest.approx(2, rel=0.02)
    assert len(planned().windows[0].residual_terms[0].expressions) == 1


def test_an_adaptive_activation_has_a_slope_that_trains():
    fixed, adaptive = planned(), planned(activation="adaptive")
    assert adaptive.network.num_weights == fixed.network.num_weights + 1
    assert adaptive.trainer.init().vectors[0, -1] == 0
    assert abs(trained(adaptive, 4).vectors[0, -1]) > 1e-4


def test_the_initialisation_setting_chooses_the_first_weights():
    def first_layer(name):
        plan = planned(width=200, initialisation=name)
        return plan.network.unflatten(plan.trainer.init().vectors[0])[0]

    weights, biases = first_layer("data-dependent")
    assert np.abs(biases / weights).max() <= 1  # each neuron is centred on a point of the rod
    weights, biases = first_layer("glorot")
    assert not biases.any()
    assert weights.var() == pytest.approx(2 / 201, rel=0.3)
    assert np.abs(np.divide(*first_layer("frequencies")[::-1])).max() > 1


@pytest.mark.parametrize(
    ("settings", "progress", "step"),
    [
        ({"learning_rate": 0.01, "schedule": "constant"}, 0.5, 0.01),
        ({"learning_rate": 0.03, "schedule": "constant"}, 0.5, 0.03),
        ({"learning_rate": 0.01, "schedule": "exponential"}, 0.5, 0.001),
    ],
)
def test_adams_first_step_is_the_scheduled_learning_rate(settings, progress, step):
    plan = planned(optimiser="adam", **settings)
    warm_up = float(SCHEDULES["constant"](1, 0))
    moved = trained(plan, 1, progress).vectors - plan.trainer.init().vectors
    np.testing.assert_allclose(np.abs(moved), step * warm_up, rtol=1e-3)


@pytest.mark.parametrize("batches", ["shuffled", "fresh"])
def test_each_step_sees_one_batch(batches):
    plan = planned(optimiser="sgd", batches=batches, batch_size=16)
    state, rng = trained(plan, 1), np.random.default_rng(0)
    assert plan.trainer.setup.cache["objective"].system.blocks[0].shape == (1, 16)
    epoch = [mini_batch(plan.windows[0], state.points, step, rng) for step in range(4)]
    visited = np.sort(np.concatenate([batch.point_sets[0]["x"] for batch in epoch]))
    assert np.array_equal(visited, np.sort(state.points.point_sets[0]["x"])) == (batches != "fresh")
    assert epoch[0].weights[0].sum() == pytest.approx(1)


def test_the_sizes_are_those_that_are_set():
    plan = planned(periodic("u_t + u_x = 0"), width=5, depth=3, points=90, windows=3)
    assert plan.network.sizes[1:] == (5, 5, 5, 1)
    assert [window.span.high for window in plan.windows] == pytest.approx([1 / 3, 2 / 3, 1])
    assert len(trained(planned(points=90), 1).points.weights[0]) == 90


@pytest.mark.parametrize(
    "settings",
    [
        {"conditions": "augmented-lagrangian"},
        {"derivative_weight": 0.01, "activation": "adaptive", "initialisation": "data-dependent"},
    ],
)
def test_no_technique_changes_the_solution(settings):
    plan = planned(width=8, depth=2, points=300, **settings)
    assert rms(derivatives(plan, trained(plan, 30))[0] - np.exp(LINE)) < 1e-4


@pytest.mark.parametrize(
    ("regulariser", "ratio"), [({}, 2.5**2 / np.pi**2), ({"regulariser": "u_xx"}, 1)]
)
def test_a_regulariser_shrinks_a_sine_by_tikhonovs_factor(regulariser, ratio):
    """Each derivative is relative to that of a wave of 2.5 radians across the rod."""
    problem = walled("-u_xx = pi^2*sin(pi*x)", "u = 0")
    plan = planned(problem, width=6, points=300, regularisation=0.5, **regulariser)
    expected = np.sin(np.pi * LINE) / (1 + 0.5**2 * ratio)
    assert rms(derivatives(plan, trained(plan, 20))[0] - expected) < 2e-3


@pytest.mark.slow
def test_the_stated_error_of_a_continuation_includes_its_regularisers_bias():
    problem = kacflow.Problem.load("continuation", {"training.regularisation": 0.3})
    model = kacflow.train(problem, steps=80)
    x, y = np.random.default_rng(0).random((2, 2000))
    error = rms(model.predict({"x": x, "y": y})["u"] - np.sin(2 * x) * np.exp(y))
    assert error > 0.01  # ten times that with no regulariser
    assert error / 2 < model.result["error"]["u"] < 2 * error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regulariser": "u_x"}, "needs its ε"),
        ({"regularisation": 0.1, "regulariser": "x^2"}, "expressions in the fields"),
        ({"regularisation": 0.1, "method": "ritz"}, "no such setting"),
    ],
)
def test_a_regulariser_that_would_do_nothing_is_refused(settings, message):
    with pytest.raises(kacflow.InputError, match=message):
        kacflow.train(ROD.with_changes({"training": settings}), steps=1)
