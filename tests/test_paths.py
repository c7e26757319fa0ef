"""Paths in many dimensions, and the errors that they measure, against closed forms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import in_space, rms, uniform, walled
from scipy.stats import norm

import kacflow
from kacflow import Problem
from kacflow.estimators.paths.measurement import Means, Measurement
from kacflow.estimators.paths.samples import sample_paths
from kacflow.estimators.paths.stencils import Differences
from kacflow.methods.paths.ansatz import Ansatz
from kacflow.methods.paths.method import plan_paths
from kacflow.models.feature_solution import (
    Derivatives,
    features_in,
    second_derivatives,
    value_and_gradient,
)
from kacflow.models.point_outputs import point_outputs
from kacflow.problem.language.vectors import GRADIENT
from kacflow.spaces.queries import Queries, fresh_queries, sample_parameters
from kacflow.stochastic.analysis import family_diffusion
from kacflow.stochastic.diffusion import DiffusionProcess
from kacflow.stochastic.noise import independent_normals


def rng():
    return np.random.default_rng(0)


def queries_of(problem, count):
    return fresh_queries(problem.domain, sample_parameters(problem, 64, rng()), count, rng())


def plain_mean(problem, points, fineness=1):
    """The mean of one path from each of the points at the end of time, and its standard error."""
    queries = Queries(points, np.ones(len(points)), points[:, :0])
    values = sample_paths(family_diffusion(problem), None, [queries], fineness, rng())[1, 0]
    pairs = values.reshape(-1, 2).mean(axis=1)
    return pairs.mean(), pairs.std() / np.sqrt(len(pairs))


class Formula(eqx.Module):
    """An approximation that is differentiated automatically."""

    function: object = eqx.field(static=True)

    def __call__(self, queries):
        return self.function(queries)

    def derivatives(self, diffusion, queries):
        rows = np.arange(queries.points.shape[1])
        second = second_derivatives(self, queries, lambda v: diffusion.times(queries, v), rows)
        ones = jnp.ones_like(queries.elapsed)
        rate = jax.jvp(lambda t: self(queries._replace(elapsed=t)), (queries.elapsed,), (ones,))[1]
        return Derivatives(*value_and_gradient(self, queries), second - rate)


BAND = np.eye(3) + 0.4 * (np.eye(3, k=1) + np.eye(3, k=-1))


@pytest.mark.parametrize(
    ("terms", "matrix", "is_factored"),
    [
        ("sum([1, 2, 0]*u_xx) + sum(grad(sum(u_x)))", np.diag([1, 2, 0]) + 1, True),
        ("laplace(u) - sum(grad(sum(u_x)))/3", np.eye(3) - 1 / 3, False),
        ("laplace(u) + 0.8*sum(diff(u, x[1:], x[:-1]))", BAND, False),
    ],
)
def test_a_step_has_the_covariance_of_the_diffusion_matrix(terms, matrix, is_factored):
    diffusion = family_diffusion(in_space(f"u_t = {terms}", 3, initial={"u": 0}))
    points, times = jnp.zeros((40_000, 3)), jnp.full(40_000, 0.5)

    @jax.jit
    def step(key):
        coefficients = DiffusionProcess(diffusion, points[:, :0]).coefficients(times, points)
        return coefficients.sample_increment(times, points.shape, independent_normals, key)[0]

    assert (diffusion.is_factored, diffusion.is_exact) == (is_factored, True)
    np.testing.assert_allclose(np.cov(step(jax.random.key(0)).T), matrix, atol=0.06)


@pytest.mark.slow
def test_a_potential_along_the_path_converges_at_second_order():
    problem = in_space("u_t = 0.5*laplace(u) - 2*sum(x^2)*u", 2, (-0.1, 0.1), initial={"u": 1})
    assert family_diffusion(problem).steps == 4
    (coarse, _), (fine, noise) = (plain_mean(problem, np.zeros((2**19, 2)), k) for k in (1, 2))
    exact = 1 / np.cosh(2)  # by Mehler's formula
    assert abs(fine - exact) < 1.5e-3 + 3 * noise
    assert abs(coarse - exact) > 2.5 * (abs(fine - exact) - 2 * noise)
    assert abs(coarse - exact) > 5 * noise


@pytest.mark.slow
def test_a_short_pulse_in_a_coefficient_is_not_stepped_over():
    problem = in_space("u_t = laplace(u) + 100*(0.3 < t < 0.31)*u_x[0]", 2, initial={"u": "x[0]"})
    mean, noise = plain_mean(problem, np.zeros((2**16, 2)))
    assert abs(mean - 1) < 4 * noise < 0.1


def mean_exit_time(dimensions):
    """From a uniform start in [-1, 1]^d: the integral of the chance that every axis survives."""
    times, odd = np.geomspace(1e-9, 20, 1000), np.arange(1, 4001, 2)[:, None] * np.pi
    survival = np.sum(8 / odd**2 * np.exp(-((odd / 2) ** 2) * times), axis=0)
    return np.trapezoid(survival**dimensions, times)


@pytest.mark.parametrize(
    ("dimensions", "count"), [(4, 20_000), pytest.param(100, 10_000, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_paths_leave_a_hypercube_at_the_exact_mean_time(dimensions, count):
    problem = walled("-laplace(u) = 1", "u = 0", domain={"dimensions": dimensions, "x": [-1, 1]})
    mean, noise = plain_mean(problem, rng().uniform(-1, 1, (count, dimensions)), fineness=2)
    assert abs(mean - mean_exit_time(dimensions)) < 4 * noise


@pytest.mark.slow
def test_paths_recover_a_known_error_in_a_hypercube():
    exact = "cos(2*x[0]) + cos(2*x[1]) + x[2]*x[3]"
    equation = "laplace(u) = -4*(cos(2*x[0]) + cos(2*x[1]))"
    problem = walled(equation, f"u = {exact}", domain={"dimensions": 4, "x": [0, 2]})
    queries, wrong = queries_of(problem, 200), Formula(lambda q: jnp.sin(q.points.sum(1)))
    measurement = Measurement(family_diffusion(problem), point_outputs(problem), wrong, queries)
    measurement.add(64, rng())
    x = queries.points.T
    errors = np.cos(2 * x[0]) + np.cos(2 * x[1]) + x[2] * x[3] - np.sin(x.sum(axis=0))
    assert measurement.errors.rms[0] == pytest.approx(rms(errors), rel=0.06)
    assert rms(measurement.errors.mean[0] - errors) < 0.15 * rms(errors)
    assert not measurement.is_contradicted


@pytest.mark.slow
def test_paths_recover_the_known_errors_of_derivatives_of_a_nonlinear_equation():
    """The solution is sum(x²)/(1 + 4t) + 1.5·log(1 + 4t), and the error is small."""
    outputs = {"slope": "u_x[1]", "bend": "diff(u, x[0], x[1])", "rate": "u_t"}
    problem = in_space(
        "u_t = laplace(u) - sum(u_x^2)", 3, initial={"u": "sum(x^2)"}, outputs=outputs
    )

    def function(queries):
        x, t = queries.points, queries.elapsed
        exact = jnp.sum(x**2, axis=1) / (1 + 4 * t) + 1.5 * jnp.log1p(4 * t)
        return exact - 0.01 * t * (1 + x[:, 0]) * x[:, 1]

    queries = queries_of(problem, 64)
    paths = Measurement(
        family_diffusion(problem), point_outputs(problem), Formula(function), queries, 4
    )
    paths.add(256, rng())
    (x, y, _), t = queries.points.T, queries.elapsed
    errors = 0.01 * np.array([t * (1 + x) * y, t * (1 + x), t, (1 + x) * y])
    assert (rms(paths.errors.mean - errors, axis=1) < 0.2 * rms(errors, axis=1)).all()


def test_plain_paths_expose_a_kink_that_the_residual_misses():
    problem = in_space("u_t = laplace(u)", 2, initial={"u": "abs(x[0])"})
    queries, kinked = queries_of(problem, 128), Formula(lambda q: jnp.abs(q.points[:, 0]))
    measurement = Measurement(family_diffusion(problem), point_outputs(problem), kinked, queries)
    measurement.add(32, rng())
    assert measurement.is_contradicted
    assert measurement.errors.rms[0] > 0.3


@pytest.mark.parametrize("noise", [0.3, 3])
def test_noise_is_taken_out_of_an_error_and_a_steps_bias_is_added(noise):
    true, first, second = rng().standard_normal((3, 20_000))
    coarse, fine = 0.8 * true + noise * first, 0.9 * true + noise * second
    means = Means((coarse + fine) / 2, np.full(20_000, noise**2 / 2), fine - coarse)
    assert means.noise == pytest.approx(noise / np.sqrt(2))
    assert (0.98 if noise < 1 else 0.8) < means.rms < 1.2


@pytest.mark.parametrize(
    ("make", "count", "suffice"),
    [
        (lambda: Problem.load("basket"), 1, True),
        (lambda: Problem.load("control"), 1, True),
        (lambda: in_space("u_t = laplace(u) + sum(u_x)", 9, initial={"u": "sum(x^2)"}), 2, True),
        (lambda: in_space("u_t = sum(x^2*u_xx)", 9, (1, 2), initial={"u": "sum(x)^2"}), 3, False),
    ],
)
def test_the_features_are_those_that_the_equation_generates(make, count, suffice):
    queries = queries_of(problem := make(), 512)
    ansatz = Ansatz(family_diffusion(problem).form, queries, queries.take(slice(None, None, -1)))
    assert (len(features_in(ansatz.inputs)), ansatz.is_closed) == (count, suffice)


@pytest.mark.slow
@pytest.mark.parametrize("unbounded", [True, False])
def test_the_forward_operator_is_that_of_automatic_differentiation(unbounded):
    equation = "u_t = k*sum((1 + x^2)*u_xx) + 0.4*sum(diff(u, x[1:], x[:-1]))"
    keys = {
        "initial": {"u": "max(x) + sum(abs(x)) + (x[0] > k)"},
        "parameters": {"k": uniform(0.5, 1)},
    }
    problem = in_space(equation, 7, **keys)
    if not unbounded:
        problem = problem.with_changes(
            {"domain.unbounded": [], "boundary.outline": "u = t*abs(x[1])"}
        )
    diffusion = family_diffusion(problem)
    untrained = plan_paths(diffusion, sample_parameters(problem, 64, rng()), rng()).untrained
    solution = untrained.approximation(
        [0.2 * rng().standard_normal(m.shape) for m in untrained.solution.matrices]
    )
    with jax.enable_x64(True):
        ours, theirs = (
            jax.jit(lambda q, f=f: f.derivatives(diffusion, q))(queries_of(problem, 16))
            for f in (solution, Formula(lambda q: solution(q)))
        )
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, 1e-6, 1e-8 * np.abs(expected).max())


@pytest.mark.slow
def test_simulate_meets_a_tolerance_on_an_ornstein_uhlenbeck_process_with_a_source():
    equation = "u_t = laplace(u) - k*dot(x, grad(u)) - u + t"
    problem = in_space(equation, 6, initial={"u": "sum(x^2)"}, parameters={"k": uniform(1, 2)})
    x, k, t = rng().uniform(-1, 1, (5, 6)), np.array([1.0, 5.0]), np.array([0, 0.3, 1])
    found = kacflow.simulate(problem, {"k": k}, times=t, at={"x": x}, tolerance="u=0.03")
    k, t = k[:, None, None], t[:, None]
    decay = np.exp(-2 * k * t)
    exact = np.exp(-t) * (decay * np.sum(x**2, axis=1) + 6 * (1 - decay) / k + 1) + t - 1
    assert found.notes["tolerance_met"]
    assert (rms(found["u"] - exact, axis=2) <= found["u_error"]).all()
    assert found["u_error"].max() <= 0.03
    assert 0.5 < rms(((found["u"] - exact) / (found["u_standard_error"] + 1e-30))[:, 1:]) < 1.6


def test_every_path_reaches_the_initial_time_however_many_steps_it_takes():
    problem = in_space("u_t = laplace(u) + x[1]*u_x[0]", 2, initial={"u": 1})
    assert plain_mean(problem, np.zeros((16, 2)), fineness=448) == (1, 0)


@pytest.mark.slow
def test_simulate_states_the_bias_of_its_step():
    """The second component integrates the first, so it is normal, with a third of its variance."""
    problem = in_space("u_t = u_xx[0]/2 + x[0]*u_x[1]", 2, initial={"u": "max(x[1], 0)"})
    x = rng().uniform(-0.5, 0.5, (4, 2))
    found = kacflow.simulate(problem, times=1, at={"x": x})
    mean, spread = x.sum(axis=1), np.sqrt(1 / 3)
    exact = mean * norm.cdf(mean / spread) + spread * norm.pdf(mean / spread)
    assert rms(found["u"] - exact) <= found["u_error"].item() < 0.01


@pytest.mark.parametrize(
    ("terms", "is_geometric"),
    [
        ("x[0]*u_x[0]", True),
        ("sum(x*log(x)*u_x)", True),
        ("x[0]*u_x[1]", False),
        ("sum(u_x)", False),
    ],
)
def test_paths_are_stepped_in_logarithms_only_if_they_keep_their_sign(terms, is_geometric):
    problem = in_space(f"u_t = sum(x^2*u_xx) - {terms}", 2, (0.1, 2), initial={"u": "x[1]"})
    assert family_diffusion(problem).is_geometric == is_geometric


def test_a_geometric_path_stays_at_zero():
    problem = in_space("u_t = x[0]^2*u_xx[0] - u", 1, (0, 2), initial={"u": "max(1 - x[0], 0)"})
    assert plain_mean(problem, np.zeros((16, 1)))[0] == pytest.approx(np.exp(-1))


def test_a_stencil_stays_inside_at_the_boundary_and_at_both_ends_of_time():
    outputs = {"slope": "u_x[0]", "rate": "u_t"}
    problem = walled(
        "u_t = laplace(u)", "u = 0", 0, {"dimensions": 2, "x": [0, 1]}, outputs=outputs
    )
    x, t = np.array([[0, 0], [1, 0.5], [0.5, 1.0]]), np.array([0, 1, 0.5])
    known = {GRADIENT: np.ones((3, 2))}
    differences = Differences(family_diffusion(problem), Queries(x, t, x[:, :0]), known)
    for primary, exact in zip(point_outputs(problem).primaries[1:], (2, 3), strict=True):
        with np.errstate(all="ignore"):
            stencil = differences.stencil(primary, np.arange(2), rng())
        assert all(0 <= part.min() <= part.max() <= 1 for _, at in stencil for part in at[:2])
        found = sum(weight * (2 * at.points[:, 0] + 3 * at.elapsed) for weight, at in stencil)
        np.testing.assert_allclose(found, exact)


@pytest.mark.slow
def test_a_drift_that_holds_growing_paths_in_is_refused():
    equation = "laplace(u) - 6*sum(x*u_x) + 0.9*u = -1"
    with pytest.raises(kacflow.SolveError, match="faster than paths leave"):
        kacflow.simulate(walled(equation, "u = 0", domain={"dimensions": 1, "x": [-1, 1]}))


def test_a_weight_may_fall_far_and_rise_again():
    problem = in_space("u_t = laplace(u) + 200*sign(0.5 - t)*u/4", 2, initial={"u": 1})
    assert plain_mean(problem, np.zeros((16, 2)))[0] == pytest.approx(1, rel=1e-4)


def test_correlated_shares_from_a_matrix_have_their_exact_moment():
    R, s = [[1, -0.5, 0.2], [-0.5, 1, 0], [0.2, 0, 1]], [0.2, 0.4, 0.3]
    equation = "u_t = inner(dot(diag(s*x), dot(R, diag(s*x))), grad(grad(u)))/2"
    problem = in_space(equation, 3, (1, 2), initial={"u": "prod(x)"}, parameters={"R": R, "s": s})
    diffusion = family_diffusion(problem)
    np.testing.assert_allclose(diffusion.fixed_correlation, R)
    assert diffusion.is_exact
    mean, noise = plain_mean(problem, np.ones((2**16, 3)))
    assert abs(mean - np.exp(-0.5 * 0.2 * 0.4 + 0.2 * 0.2 * 0.3)) < 4 * noise < 0.005


@pytest.mark.slow
def test_simulate_looks_further_for_an_event_that_no_path_has_met():
    problem = in_space("u_t = laplace(u)", 1, initial={"u": "x[0] > 6.5"})
    found = kacflow.simulate(problem, times=1, at={"x": [[0.5]]}, tolerance="u=1e-6")
    assert abs(found["u"].item() - norm.sf(6 / np.sqrt(2))) <= found["u_error"].item() <= 1e-6


def test_a_varying_singular_matrix_is_compiled_rightly_in_a_large_batch():
    equation = "u_t = sum(x^2*u_xx) + c*dot(x, dot(grad(grad(u)), x))"
    problem = in_space(equation, 5, initial={"u": 0}, parameters={"c": uniform(-0.2, 1)})
    diffusion, x = family_diffusion(problem), np.float32([1, 2, -1, 3, 0.5])
    queries = Queries(
        np.tile(x, (2**14, 1)), np.full(2**14, 0.5, "f4"), np.full((2**14, 1), -0.2, "f4")
    )

    @jax.jit
    def noise(queries, key):
        step = DiffusionProcess(diffusion, queries.parameters).coefficients(*queries[1::-1])
        return step.sample_increment(
            queries.elapsed, queries.points.shape, independent_normals, key
        )[0]

    found = np.cov((noise(queries, jax.random.key(0)) / x).T)
    np.testing.assert_allclose(found, np.eye(5) - 0.2, atol=0.03)


@pytest.mark.slow
def test_the_residual_is_the_same_in_single_precision_and_in_a_large_batch():
    changes = {"final.V": "max(K - sum(x)/20, 0)"}
    diffusion = family_diffusion(problem := Problem.load("basket", changes))
    untrained = plan_paths(diffusion, sample_parameters(problem, 64, rng()), rng()).untrained
    weights = [0.2 * rng().standard_normal(m.shape, "f4") for m in untrained.solution.matrices]
    evaluate = jax.jit(
        lambda queries: untrained.approximation(weights).derivatives(diffusion, queries)
    )
    for count in (256, 1024):
        queries = queries_of(problem, count)
        queries = queries._replace(elapsed=queries.elapsed.clip(0.01))
        single = evaluate(queries.astype("f4"))
        with jax.enable_x64(True):
            for found, expected in zip(single, jax.device_get(evaluate(queries)), strict=True):
                assert rms(np.asarray(found) - expected) < 1e-3 * rms(expected)
