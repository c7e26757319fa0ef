"""The posterior's draws, against quadrature on a fine grid and against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.special import erf

from kacflow.studies.fit.compiled import Compiled
from kacflow.studies.fit.likelihood import Likelihood
from kacflow.studies.fit.posterior import sample
from kacflow.studies.fit.search import descend


def uniform(normal):
    return erf(normal / 2**0.5)


def posterior_of(function, likelihood, size, count=500, starts=10):
    model, rng = Compiled(function, size), np.random.default_rng(0)
    fits = [descend(model, likelihood, z, z) for z in rng.standard_normal((starts, size))]
    fits.sort(key=lambda fit: -fit.log_evidence)
    return sample(model, [descend(model, likelihood, fits[0].vector), *fits], count, rng)


SHAPES = {
    "curved ridge": (lambda a, b: (1.2 + a) * (1.5 + b), 1.0, 0.003),
    "ring": (lambda a, b: (a - 0.1) ** 2 + b**2, 0.4, 0.005),
    "unequal modes": (lambda a, b: jnp.where(a > 0, a, -3 * a) + 0 * b, 0.5, 0.02),
    "against a bound": (lambda a, b: a + 0.02 * b, 1.01, 0.05),
    "one-sided": (lambda a, b: jnp.exp(8 * a) + 0 * b, 0.0, 1.0),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_draws_have_the_distribution_that_quadrature_gives(shape):
    function, reading, noise = SHAPES[shape]
    likelihood = Likelihood(np.array([reading]), np.array([noise]))
    found = posterior_of(lambda z: function(*uniform(z))[None], likelihood, 2)
    line = np.linspace(-1, 1, 2001)[1::2]
    density = np.exp(-(((np.array(function(line[:, None], line)) - reading) / noise) ** 2) / 2)
    assert found.is_exact
    assert found.effective > 150
    for axis, draws in enumerate(np.array(uniform(found.vectors)).T):
        exact = np.cumsum(density.sum(axis=1 - axis)) / density.sum()
        distance = np.abs(np.searchsorted(np.sort(draws), line) / len(draws) - exact).max()
        assert distance < 1.7 / np.sqrt(found.effective)  # Kolmogorov's test, at 1%


def test_a_linear_model_with_correlated_errors_has_the_gaussian_posterior():
    rng = np.random.default_rng(1)
    matrix, factor, values = rng.normal(size=(9, 30)), rng.normal(size=(9, 2)), rng.normal(size=9)
    likelihood = Likelihood(values, np.full(9, 0.05), factor)
    found = posterior_of(lambda z: matrix @ z, likelihood, 30, count=2000, starts=1)
    precision = np.linalg.inv(factor @ factor.T + 0.05**2 * np.eye(9))
    covariance = np.linalg.inv(np.eye(30) + matrix.T @ precision @ matrix)
    mean = covariance @ matrix.T @ precision @ values
    standard = np.linalg.solve(np.linalg.cholesky(covariance), (found.vectors - mean).T)
    assert np.abs(standard.mean(axis=1)).max() < 0.05
    assert np.abs(standard.std(axis=1) - 1).max() < 0.1


@settings(max_examples=20)
@given(st.integers(1, 12), st.integers(0, 15), st.integers(0, 100))
def test_whitening_inverts_the_covariance(count, rank, seed):
    rng = np.random.default_rng(seed)
    factor, std = rng.normal(size=(count, rank)), rng.uniform(0.01, 1, count)
    likelihood = Likelihood(np.zeros(count), std, factor)
    root = likelihood.whiten(np.eye(count))
    covariance = factor @ factor.T + np.diag(std**2)
    np.testing.assert_allclose(root @ covariance @ root.T, np.eye(count), atol=2e-3)
    np.testing.assert_allclose(likelihood.projector(np.eye(count)), root, atol=1e-9)
