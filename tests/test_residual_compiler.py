"""The residual compiler and its providers, against hand-derived residuals and JAX's autodiff.

Training and the spline check of its error share this code, so neither would reveal a fault in it.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from problems import SQUARE, walled

from kacflow import Problem
from kacflow.methods.collocation.compiler import ResidualEvaluator, compile_residual
from kacflow.methods.collocation.least_squares import NetworkLeastSquares
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.quadrature import reduction_rule
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualContext, ResidualRows
from kacflow.methods.literature.physics_informed import _derivative
from kacflow.methods.solutions import separable
from kacflow.methods.solutions.sampled_dimensions import HypercubeProblem
from kacflow.models.solution import TrialEvaluator, TrialFunction
from kacflow.models.unknowns import UnknownsLayout
from kacflow.networks.mlp import Mlp
from kacflow.problem.forms.strong import interface_terms, residual
from kacflow.problem.language.symbolic import symbol

X, Y, T = np.random.default_rng(0).uniform(0.1, 0.9, (3, 20))
E = np.exp(X - 2 * Y + 3 * T)
NONE = np.zeros(0)


def exponential(field, index):
    """Field n is (n + 1)·exp(x - 2y + 3t), so each derivative only multiplies it."""
    return (field + 1) * np.prod(np.power([1.0, -2.0, 3.0], index)) * E


def compile_text(text):
    problem = Problem(
        fields=["u", "v"],
        equations=[f"u_t + {text} = 0", "v_t = 0"],
        domain=SQUARE | {"t": [0, 1]},
        boundary={"rest": ["u = 0", "v = 0"]},
        initial={"u": 0, "v": 0},
    )
    return compile_residual(residual(problem.equations[0]), problem)


@pytest.mark.parametrize(
    ("text", "by_hand", "indices"),
    [
        ("u*u_x - v*u_y", 5 * E**2, {(0, 0, 0), (1, 0, 0), (0, 1, 0)}),
        ("u_xxy + v_xt", 4 * E, {(2, 1, 0), (1, 0, 1)}),
        ("diff((1 + x^2)*u_x, x)", (1 + X) ** 2 * E, {(1, 0, 0), (2, 0, 0)}),
        ("diff(u^2*v, y)", -12 * E**3, {(0, 0, 0), (0, 1, 0)}),
        ("laplace(sin(u))", 5 * (E * np.cos(E) - E**2 * np.sin(E)), None),
        ("diff(where(x < 0.5, x, 3)*v_x, x)", 2 * E * np.where(X < 0.5, 1 + X, 3), None),
        ("max(u, 3)*abs(u_y) - t*y", 2 * np.maximum(E, 3) * E - T * Y, {(0, 0, 0), (0, 1, 0)}),
    ],
)
def test_a_manufactured_solution_leaves_the_residual_derived_by_hand(text, by_hand, indices):
    compiled = compile_text(text)
    evaluate = ResidualEvaluator([compiled], exponential, {"x": X, "y": Y, "t": T})
    np.testing.assert_allclose(evaluate(compiled), 3 * E + by_hand, rtol=1e-12)
    assert indices is None or compiled.multi_indices == indices | {(0, 0, 1)}


def test_the_linearisation_is_the_gradient_of_a_residual_written_by_hand():
    compiled = compile_text("diff(exp(u)*v_x, x) - sqrt(1 + u_y^2)/v + x*t")
    names = {"u_t": (0, (0, 0, 1)), "u": (0, (0, 0, 0)), "u_x": (0, (1, 0, 0))}
    names |= {"u_y": (0, (0, 1, 0)), "v": (1, (0, 0, 0)), "v_x": (1, (1, 0, 0))}
    names |= {"v_xx": (1, (2, 0, 0))}
    jets = dict(zip(names.values(), np.random.default_rng(1).uniform(1, 2, (7, 20)), strict=True))

    def by_hand(jets):
        u_t, u, u_x, u_y, v, v_x, v_xx = map(jets.get, names.values())
        return jnp.sum(u_t + jnp.exp(u) * (u_x * v_x + v_xx) - jnp.sqrt(1 + u_y**2) / v + X * T)

    def evaluator(jets, xp):
        return ResidualEvaluator([compiled], lambda *key: jets[key], {"x": X, "t": T}, xp)

    with jax.enable_x64(True):
        expected = jax.jit(jax.grad(by_hand))(jets)
        traced = jax.jit(jax.grad(lambda jets: evaluator(jets, jnp)(compiled).sum()))(jets)
    partials = evaluator(jets, np).linearise(compiled)
    assert set(compiled.derivatives.values()) == set(jets)
    for quantity, key in compiled.derivatives.items():
        np.testing.assert_allclose(partials[quantity], expected[key], rtol=1e-12)
        np.testing.assert_allclose(traced[key], expected[key], rtol=1e-12)


def test_a_substitution_comes_before_the_derivatives_and_the_provider_before_known_values():
    problem, x = walled("u_xx = 0", "u = 0"), symbol("x")
    u = problem.field_function("u")
    compiled = compile_residual(residual(problem.equations[0]), problem, {u: x**3 + x**2 * u})
    evaluate = ResidualEvaluator([compiled], lambda _, index: np.exp(X), {"x": X, "u": np.nan})
    np.testing.assert_allclose(evaluate(compiled), 6 * X + (2 + 4 * X + X**2) * np.exp(X))
    assert compiled is compile_residual(u.diff(x, 2), problem, {u: x**3 + x**2 * u})


def rows_of(problem, terms, *sides, **keys):
    latents, rule = UnknownsLayout.from_problem(problem, {}), reduction_rule(problem, 60)
    context = ResidualContext.of(problem, latents, terms, rule)
    return CollocationSystem(context, [ResidualRows(tuple(terms), list(sides), **keys)])


def polynomial_jets(system, coefficients):
    polynomial = np.polynomial.Polynomial(coefficients)
    columns = [polynomial.deriv(n)(system.points["x"]) for (n,) in system.context.orders.indices]
    return np.stack(columns, axis=1)[..., None]


def outputs(*texts, equation="u_xx = 0", **keys):
    named = {f"o{i}": text for i, text in enumerate(texts)}
    problem = walled(equation, "u = 0", outputs=named, **keys)
    return problem, list(problem.outputs.values())


@pytest.mark.parametrize(
    ("text", "coefficients", "limit"),
    [
        ("u_x/x", [5, 0, 3, 1], 6),
        ("u_x/x - u/x^2", [0, 0, 3, 1], 3),
        ("at(u/(2*x), x=0)", [0, 7, 1], 3.5),
        ("u_x/x", [5, 1, 3], np.inf),
    ],
)
def test_a_removable_singularity_takes_its_limit(text, coefficients, limit):
    system = rows_of(*outputs(text), {"x": np.array([0.0, 1e-7])})
    on_pole, beside = system.values(polynomial_jets(system, coefficients), NONE)
    assert on_pole == pytest.approx(limit)
    assert np.isinf(limit) or beside == pytest.approx(limit, rel=1e-5)


def assert_linearisation_matches_differences(system, jets, latent):
    rng, linear = np.random.default_rng(2), system.linearise(jets, latent)
    d_jets, d_latent = rng.standard_normal(jets.shape), rng.standard_normal(latent.shape)
    above, below = (system.values(jets + h * d_jets, latent + h * d_latent) for h in (1e-6, -1e-6))
    by_pair = np.sum(linear.d_jets * d_jets[linear.points], axis=(1, 2))
    change = linear.sum_by_row(by_pair) + linear.d_unknowns @ d_latent
    np.testing.assert_allclose(change, (above - below) / 2e-6, rtol=1e-6, atol=1e-7)


def test_reductions_and_their_derivatives():
    texts = ["integral(u^2)", "u*mean((u - mean(u))^2)", "at(u_x, x=0.25)^2", "maximum(x*u)"]
    system = rows_of(*outputs(*texts), {"x": X}, scale=2.0, target=1.0)
    jets = polynomial_jets(system, [0, 0, 1])
    by_hand = np.array([1 / 5 + 0 * X, X**2 * 4 / 45, 1 / 4 + 0 * X, 1 + 0 * X])
    (values,) = system.split(system.values(jets, NONE))
    np.testing.assert_allclose(values, 2 * (by_hand - 1), atol=1e-7)
    assert_linearisation_matches_differences(system, jets, NONE)


def test_an_interface_row_is_the_jump_in_the_flux():
    problem = walled("diff(where(x < 0.5, 2, 5)*u_x, x) = 0", "u = 0")
    sides = [{"x": np.array([0.5 + h]), "normal x": np.ones(1)} for h in (1e-9, -1e-9)]
    system = rows_of(problem, interface_terms(problem), *sides)
    jets = polynomial_jets(system, [1, 0, 1])
    np.testing.assert_allclose(system.values(jets, NONE), [5 - 2], atol=1e-7)
    assert_linearisation_matches_differences(system, jets, NONE)


def test_unknown_numbers_and_functions():
    problem = Problem.load(
        "wave-speed",
        {"equations": "u_tt = diff(p*u_x, x) - k*u", "parameters.k": {"unknown": 2, "low": 0.1}},
    )
    system = rows_of(problem, [residual(problem.equations[0])], {"x": X, "t": T})
    p, k = map(system.context.latents.by_name.get, "pk")
    latent, grid = np.zeros(system.context.latents.size), np.linspace(0, 1, 200)
    latent[k.offset] = np.log(3)
    encoded = list(map(p.encode, np.exp(grid) if p.logarithmic else 1 + grid))
    latent[p.indices] = np.linalg.lstsq(p.basis([grid], (0,)), encoded)[0]
    u = np.exp(2 * X + 3 * T)
    jets = np.stack([2**a * 3**b * u for a, b in system.context.orders.indices], 1)[..., None]
    flux_x = 6 * np.exp(X) if p.logarithmic else 6 + 4 * X
    np.testing.assert_allclose(system.values(jets, latent), (9 - flux_x + 6) * u, atol=1e-8)
    assert_linearisation_matches_differences(system, jets, latent)


def test_an_infinite_derivative_is_dropped():
    system = rows_of(*outputs("sqrt(u) + 2*u_x"), {"x": np.array([0.0, 0.25])})
    linear = system.linearise(polynomial_jets(system, [0, 1]), NONE)
    np.testing.assert_allclose(linear.d_jets[..., 0], [[0, 2], [1, 2]])


def dense(matrices, inputs, first=jnp.tanh):
    """A network of one hidden layer, written without jets."""
    a, b = matrices
    return first(inputs @ a[:-1] + a[-1]) @ b[:-1] + b[-1]


@pytest.mark.slow
def test_the_gauss_newton_jacobian_is_that_of_autodiff():
    problem, terms = outputs("diff((1 + u^2)*u_x, x) - sin(x)", "u*at(u_x, x=0.5)")
    system, network, x = rows_of(problem, terms, {"x": X}), Mlp((1, 3, 1), False), symbol("x")
    trial = TrialFunction(("x",), (2 * x - 1,), (sympy.cos(x),), (x * (1 - x),), 0.0)
    evaluator = TrialEvaluator(trial, network, system.points, system.context.orders)
    weights, prior = np.split(np.random.default_rng(3).standard_normal((3, 10)), [1])
    objective = NetworkLeastSquares(system, evaluator, prior, NONE)

    def by_autodiff(weights):
        def u(x):
            return jnp.cos(x) + x * (1 - x) * dense(network.unflatten(weights), 2 * x[None] - 1)[0]

        divergence = jax.vmap(jax.grad(lambda x: (1 + u(x) ** 2) * jax.grad(u)(x)))(X)
        product = jax.vmap(u)(X) * jax.grad(u)(jnp.array(0.5))
        rows = jnp.concatenate([divergence - np.sin(X), product, prior @ weights])
        return rows, rows

    with jax.enable_x64(True):
        jacobian, rows = map(np.asarray, jax.jit(jax.jacfwd(by_autodiff, has_aux=True))(weights[0]))
    np.testing.assert_allclose(objective.residuals(weights[0]), rows, atol=1e-11)
    np.testing.assert_allclose(objective.jacobian(weights[0])[1], jacobian, atol=1e-10)
    np.testing.assert_allclose(objective.gradient(weights[0])[1], rows @ jacobian, atol=1e-9)


def test_the_sampled_laplacian_averages_to_the_whole():
    domain = {"dimensions": 5, "x": [1, 5]}
    problem = walled("3*laplace(u) = u^3 + x[2]", "u = 0", domain=domain)
    cube = HypercubeProblem(problem, Mlp((5, 3, 1), True), shift=0.5, amplitude=2.0)
    rng = np.random.default_rng(4)
    (a, b), points = cube.network.unflatten(rng.standard_normal(22)), rng.uniform(-1, 1, (6, 5))
    hidden = np.sin(points @ a[:-1] + a[-1])
    u = 0.5 + 2 * (hidden @ b[:-1] + b[-1])[:, 0]
    laplacian = -(hidden * np.sum(a[:-1] ** 2, axis=0)) @ b[:-1, 0]
    # On the unit cube and for the scaled field, the source is multiplied by 2²/2.
    source = -2 * (u**3 + 3 + 2 * points[:, 2]) / 3
    with jax.enable_x64(True):
        _, second = cube.second_derivatives([a, b], points, np.tile(np.arange(5), (6, 1)))
    np.testing.assert_allclose(np.sum(np.asarray(second), axis=1), laplacian)
    np.testing.assert_allclose(cube.source(points, (u - 0.5) / 2), source)


def test_separable_factors_give_the_derivatives_of_their_product():
    settings = {"width": 3, "depth": 1}
    problem = walled("u_xx + 2*u_yy = 1", "u = 0", domain=SQUARE, training=settings)
    plan = separable.plan(CollocationProblem(problem), np.random.default_rng(0))
    loss, matrices = plan.trainer.objective, plan.trainer.network
    lines = {"x": X[:4].astype("f4"), "y": Y[:3].astype("f4")}

    def network(x, y):
        along_x = dense(matrices[:2], 2 * x[None] - 1, jnp.sin)
        return along_x @ dense(matrices[2:], 2 * y[None] - 1, jnp.sin)

    @jax.jit
    def both():
        mixed = jax.grad(jax.grad(jax.grad(network, 0), 0), 1)
        grid = jax.vmap(jax.vmap(mixed, (None, 0)), (0, None))(*lines.values())
        return loss.derivatives(matrices, lines, [(2, 1)])[0][0], grid

    np.testing.assert_allclose(*both(), rtol=1e-3, atol=1e-3)


def test_a_trunk_is_differentiated_along_each_coordinate():
    points = np.column_stack([X, Y, T]).astype("f4")
    derivative = _derivative(lambda p: jnp.exp(p @ np.array([1, -2, 3], "f4")), (2, 1, 1))
    np.testing.assert_allclose(jax.jit(derivative)(points), -6 * E, rtol=1e-5)
