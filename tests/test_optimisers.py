"""The optimisers and schedules, against SciPy, Optax and known minima."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

from kacflow.training.bfgs import bfgs
from kacflow.training.block_jacobian import gram_matrix
from kacflow.training.least_squares import MINIMISERS, LevenbergMarquardt
from kacflow.training.schedules import linear
from kacflow.training.soap import soap

START = np.array([-1.2, 1])


@dataclass
class Rosenbrock:
    steepness: float = 10
    bounds: np.ndarray = field(default_factory=lambda: np.array([[-np.inf] * 2, [np.inf] * 2]))

    def residuals(self, weights):
        x, y = weights
        return np.array([self.steepness * (y - x**2), 1 - x])

    def jacobian(self, weights):
        rows = [[-2 * self.steepness * weights[0], self.steepness], [-1, 0]]
        return self.residuals(weights), np.array(rows, float)

    def gradient(self, weights):
        residuals, jacobian = self.jacobian(weights)
        return residuals, residuals @ jacobian


def minimise(name, problem, steps, weights=START):
    minimiser = MINIMISERS[name](((1, 2),))
    state, path = minimiser.init(weights), [weights]
    for step in range(steps):
        weights, state = minimiser.step(weights, state, problem, step / steps)
        path.append(weights)
    return np.array(path)


@pytest.mark.parametrize(
    ("name", "steps"), [("levenberg-marquardt", 25), ("bfgs", 50), ("l-bfgs", 60)]
)
def test_the_second_order_methods_descend_to_rosenbrocks_minimum(name, steps):
    path = minimise(name, Rosenbrock(), steps)
    np.testing.assert_allclose(path[-1], 1, atol=1e-9)
    assert (np.diff(np.sum(Rosenbrock().residuals(path.T) ** 2, axis=0)) <= 0).all()


@pytest.mark.parametrize("name", ["sgd", "adam", "soap"])
def test_the_first_order_methods_find_a_nearby_minimum(name):
    path = minimise(name, Rosenbrock(1), 400, np.array([0.9, 1.1]))
    np.testing.assert_allclose(path[-1], 1, atol=2e-3)


@pytest.mark.parametrize("bounds", [[[-2, -2], [0.5, 2]], [[-2, 1.5], [2, 2]]])
def test_levenberg_marquardt_finds_scipys_minimum_on_a_bound(bounds):
    problem, start = Rosenbrock(bounds=np.array(bounds, float)), np.array([0.3, 1.8])
    path = minimise("levenberg-marquardt", problem, 40, start)
    expected = scipy.optimize.least_squares(problem.residuals, start, bounds=bounds, ftol=1e-14).x
    np.testing.assert_allclose(path[-1], expected, atol=1e-6)
    assert ((path >= bounds[0]) & (path <= bounds[1])).all()


def test_geodesic_acceleration_solves_a_quadratic_residual_in_one_step():
    """Gauss-Newton alone would miss y by (1 - x)²."""
    start = np.array([0.8, 0.7])
    weights, _ = LevenbergMarquardt().step(start, np.array(1e-14), Rosenbrock(), 0)
    np.testing.assert_allclose(weights, 1, atol=1e-9)


def test_levenberg_marquardt_stays_at_a_minimum_and_marks_residuals_that_are_not_finite():
    method = LevenbergMarquardt()
    weights, damping = method.step(np.ones(2), np.array(1.0), Rosenbrock(), 0)
    assert weights.tolist() == [1, 1]
    assert damping > 1
    assert np.isnan(method.step(START, damping, Rosenbrock(np.nan), 0)[0]).all()


def test_the_gram_matrix_with_fewer_rows_than_threads_or_more():
    for rows in (1, 37):
        jacobian = np.random.default_rng(0).standard_normal((rows, 4))
        np.testing.assert_allclose(gram_matrix(jacobian), jacobian.T @ jacobian, atol=1e-13)


def test_bfgs_makes_scipys_updates():
    rng = np.random.default_rng(0)
    root = rng.standard_normal((3, 3))
    hessian, points = root @ root.T + np.eye(3), rng.standard_normal((4, 3))
    expected = scipy.optimize.BFGS(init_scale=1.0)
    expected.initialize(3, "inv_hess")
    for moved in np.diff(points, axis=0):
        expected.update(moved, hessian @ moved)
    with jax.enable_x64(True):
        state, update = bfgs().init(points[0]), jax.jit(bfgs().update)
        for point in points:
            direction, state = update(hessian @ point, state, point)
    np.testing.assert_allclose(direction, expected.dot(hessian @ points[-1]), atol=1e-12)


def test_soap_starts_as_adam_and_then_rotates_to_the_gradients_singular_vectors():
    gradients = np.random.default_rng(0).standard_normal((4, 3, 3)).astype("f4")
    adam = optax.scale_by_adam(0.95, 0.99, 1e-12)

    def run(optimiser):
        def step(state, gradient):
            return optimiser.update(gradient, state)[::-1]

        return jax.lax.scan(step, optimiser.init(gradients[0]), gradients)

    (state, directions), (_, expected) = run(soap()), run(adam)
    np.testing.assert_allclose(np.asarray(directions)[:3], np.asarray(expected)[:3], rtol=1e-4)
    weighted = gradients * np.sqrt(0.99 ** np.arange(4)[::-1, None, None])
    sides = np.hstack(weighted), np.vstack(weighted).T
    for basis, side in zip(state.moments[0].bases, sides, strict=True):
        overlaps = np.linalg.svd(side)[0].T @ np.asarray(basis)
        np.testing.assert_allclose(np.abs(overlaps), np.eye(3)[::-1], atol=1e-4)


def test_soap_beats_adam_where_ill_conditioning_is_rotated():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((12, 12)))[0]
    stretch = jnp.array(np.geomspace(1, 1e-2, 12)[:, None] * rotation)
    answer = jnp.array(rng.standard_normal((12, 12)))
    start = jnp.zeros((12, 12))

    def error_left_by(optimiser):
        def step(state, rate):
            weights, moments = state
            direction, moments = optimiser.update(stretch.T @ stretch @ (weights - answer), moments)
            return (weights - rate * direction, moments), None

        (weights, _), _ = jax.lax.scan(
            step, (start, optimiser.init(start)), jnp.linspace(0.05, 0, 2000)
        )
        return jnp.linalg.norm(weights - answer)

    assert error_left_by(soap()) < error_left_by(optax.scale_by_adam()) / 5


def test_the_linear_schedule_warms_up_holds_and_decays():
    counts, progress = np.array([3, 30, 99, 99, 99, 99]), np.array([0, 0, 0.2, 0.6, 1, 1.1])
    np.testing.assert_allclose(linear(counts, progress), [0.1, 1, 1, 0.5, 0, 0], atol=1e-6)
