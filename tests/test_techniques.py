"""The defining properties of the initialisations, mini-batches, schedules and BFGS."""

import jax
import numpy as np
import pytest

from kacflow.networks.initialisers import INITIALISERS, FeatureStatistics
from kacflow.networks.mlp import Mlp
from kacflow.training.batches import batch_indices
from kacflow.training.bfgs import bfgs
from kacflow.training.schedules import SCHEDULES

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


def born_dead(name):
    """The share of narrow, deep ReLU networks that are constant."""
    rng = np.random.default_rng(1)
    network = Mlp((1, *[4] * 10, 1), False)
    dead = []
    for _ in range(1500):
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


def test_mini_batches():
    def epoch(scheme, number):
        return np.concatenate(
            [batch_indices(scheme, 10, 4, 3 * number + step, 0) for step in range(3)]
        ).tolist()

    assert epoch("ordered", 0) == epoch("ordered", 1) == list(range(10))
    assert sorted(epoch("shuffled", 0)) == sorted(epoch("shuffled", 1)) == list(range(10))
    assert epoch("shuffled", 0) != epoch("shuffled", 1)
    draws = np.array([batch_indices("replacement", 10, 4, step, 0) for step in range(1000)])
    assert all(len(set(draw)) == 4 for draw in draws)
    np.testing.assert_allclose(np.bincount(draws.ravel()), 400, rtol=0.15)


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("constant", [1, 1, 1]),
        ("step", [1, 0.09, 0.3**5]),
        ("exponential", [1, 0.1, 0.01]),
        ("cosine", [1, 0.5, 0]),
    ],
)
def test_schedules(name, shares):
    np.testing.assert_allclose([SCHEDULES[name](99, p) for p in (0, 0.5, 1)], shares, atol=1e-6)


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
