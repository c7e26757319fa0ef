"""Outputs and initial values in JAX, against closed forms, with no network in the way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import RING, SQUARE, TAU, periodic, walled
from scipy import sparse
from scipy.signal import resample

from kacflow.inputs.batch import Inputs
from kacflow.inputs.traced import TracedInputs
from kacflow.numerics.jax_sparse import EllMatrix, chebyshev_solve
from kacflow.outputs import compute
from kacflow.outputs.compute import evaluate_outputs
from kacflow.spaces.backends import JAX
from kacflow.spaces.choice import discretise
from kacflow.spaces.field import Field
from kacflow.spaces.fourier import interpolation
from kacflow.spaces.points import Points

TIMES = np.array([1.0])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def check_outputs(make_problem, shape, function, cases, tolerance):
    """Each case is an output, its value for u = function, and its degree in u."""
    problem = make_problem({f"o{index}": case[0] for index, case in enumerate(cases)})
    discretisation, expressions = discretise(problem), list(problem.outputs.values())
    shape = discretisation.fit_shape(shape)
    nodes = discretisation.points(shape).meshgrid()
    u = np.broadcast_to(function(**nodes), (1, 1, 1, *shape))

    def outputs(height):
        inputs = TracedInputs(problem, 1, {})
        field = Field.from_array(discretisation, height * u)
        return evaluate_outputs(inputs, field, TIMES, expressions, backend=JAX).coefficients[0, 0]

    values, slopes = jax.jit(lambda height: jax.jvp(outputs, (height,), (1.0,)))(1.0)
    field = Field.from_array(discretisation, u)
    in_numpy = evaluate_outputs(Inputs(problem, 1, {}), field, TIMES, expressions)
    np.testing.assert_allclose(values, in_numpy.coefficients[0, 0], atol=1e-10)
    for (text, exact, degree), value, slope in zip(cases, values, slopes, strict=True):
        exact = np.broadcast_to(exact(**nodes) if callable(exact) else exact, shape)
        np.testing.assert_allclose(value, exact, atol=tolerance, err_msg=text)
        np.testing.assert_allclose(slope, degree * exact, atol=2 * tolerance, err_msg=text)


@pytest.mark.slow
def test_outputs_on_a_periodic_square():
    cases = [
        ("integral(u^2)", 1 / 4, 2),
        ("maximum(u)", 1, 1),
        ("at(u, x=0.1, y=0.3)", np.sin(0.1 * TAU) * np.cos(0.3 * TAU), 1),
        ("t*u_x", lambda x, y: TAU * np.cos(TAU * x) * np.cos(TAU * y), 1),
        ("at(where(u > 0, u, 0), x=0.1, y=0)", np.sin(0.1 * TAU), 1),
    ]
    check_outputs(
        lambda outputs: periodic("u_t = laplace(u)", axes="xy", outputs=outputs),
        (8, 8),
        lambda x, y: np.sin(TAU * x) * np.cos(TAU * y),
        cases,
        1e-12,
    )


@pytest.mark.slow
def test_outputs_of_a_quadratic_are_exact_on_a_square():
    cases = [
        ("mean(u)", 1 / 6, 1),
        ("integral(dn(u), x_max)", 1, 1),
        ("integral(where(x < 0.3, u, 0))", 0.3**3 / 6, 1),
        ("at(dn(u), x=1, y=0.3)", 0.6, 1),
        ("u_xx - mean(u)", lambda x, y: 2 * y - 1 / 6, 1),
        ("u*sin(x)/x", lambda x, y: x * y * np.sin(x), 1),
    ]
    check_outputs(
        lambda outputs: walled("laplace(u) = u_x/x", "u = x^2*y", None, SQUARE, outputs=outputs),
        (5, 5),
        lambda x, y: x**2 * y,
        cases,
        1e-11,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("domain", "shape", "function", "cases", "tolerance"),
    [
        (
            {"x": [0, 1], "symmetry": "spherical"},
            (9,),
            lambda x: x**2,
            [("integral(dn(u), x_max)", 8 * np.pi, 1), ("u_x", lambda x: 2 * x, 1)],
            1e-10,
        ),
        (
            RING,
            (600,),
            lambda x, y: x + 2 * y,
            [
                ("integral(u^2)", 5 * 15 * np.pi / 4, 2),
                ("u_y", 2, 1),
                ("at(u, x=1.2, y=0.9)", 3, 1),
                ("mean(where(u > 0, 1, 0))", 0.5, 0),
            ],
            5e-3,
        ),
        (
            SQUARE | {"z": [0, 2]},
            (5, 5, 5),
            lambda x, y, z: x * y * z**2,
            [("u_z", lambda x, y, z: 2 * x * y * z, 1), ("at(u, x=0.3, y=0.4, z=0.6)", 0.0432, 1)],
            1e-10,
        ),
    ],
    ids=["sphere", "ring", "box"],
)
def test_outputs_on_other_domains(domain, shape, function, cases, tolerance):
    boundary = {"x_max": "u = 0"} if "symmetry" in domain else "u = 0"
    check_outputs(
        lambda outputs: walled("laplace(u) = 6*u/x^2", boundary, None, domain, outputs=outputs),
        shape,
        function,
        cases,
        tolerance,
    )


def test_a_large_batch_is_evaluated_in_chunks(monkeypatch):
    a = {"random": "uniform", "low": 1, "high": 2}
    problem = periodic("u_t = a*u_xx", parameters={"a": a}, outputs={"q": "a*t*mean(u)"})
    heights, times = np.arange(5.0), np.array([0.5, 1])
    field = Field.from_array(discretise(problem), np.ones((5, 2, 1, 8)))
    monkeypatch.setattr(compute, "_CHUNK_VALUES", 32)
    results = compute.with_outputs(Inputs(problem, 5, {"a": heights}), field, times)
    np.testing.assert_allclose(results.coefficients[:, :, 1, 3], np.outer(heights, times))


NUMBER = {"a": {"random": "uniform", "low": 1, "high": 2}}
FUNCTION = {"a": {"random": "sines", "modes": 2}}


@pytest.mark.parametrize(
    "problem",
    [
        periodic("u_t = u_xx", "exp(3*a)", parameters=FUNCTION),
        periodic("u_t = u_xx", "where(x < 0.3, a, 0)", parameters=NUMBER),
        periodic("u_t = u_xx", "a(sin(pi*x)^2)", parameters=FUNCTION),
        walled("u_t = u_xx", "u = 0", "where(x < 0.3, a, 0)", parameters=NUMBER),
        walled("u_t = u_xx", "u = 0", "a_x + sin(x)/x", parameters=FUNCTION),
    ],
    ids=["aliasing", "periodic jump", "call", "jump", "derivative"],
)
def test_a_traced_initial_value_is_the_one_that_training_saw(problem):
    shape = discretise(problem).fit_shape((16,))
    inputs = Inputs.sample(problem, shape, 1, np.random.default_rng(0))
    traced = jax.jit(
        lambda a: TracedInputs.from_arrays(problem, {"a": a}, shape, np.zeros(0)).channels(shape)
    )(inputs.values["a"][0])
    np.testing.assert_allclose(traced, inputs.channels(shape), atol=1e-10)


def test_a_function_of_one_axis_is_spread_over_the_others():
    k = {"random": "gaussian", "mean": 1, "std": 0.1, "length": 0.5, "of": ["y"]}
    problem = walled("div(k*grad(u)) = 1", "u = 0", None, SQUARE, parameters={"k": k})
    inputs = TracedInputs.from_arrays(problem, {"k": np.arange(7)}, (5, 7), np.zeros(0))
    np.testing.assert_array_equal(inputs.values["k"], np.tile(np.arange(7), (1, 5, 1)))


def test_interpolation_on_a_grid_of_other_lines():
    problem = periodic("u_t = laplace(u)", axes="xy")
    nodes = discretise(problem).points((8, 8)).meshgrid()
    points = Points(problem.domain, {"x": np.array([0.1, 0.7]), "y": np.array([0.2, 0.3, 0.9])})

    def wave(x, y):
        return np.sin(TAU * (x + 2 * y))

    found = jax.jit(lambda u: JAX.interpolate(discretise(problem), u, points))(wave(**nodes))
    np.testing.assert_allclose(found, wave(**points.meshgrid()), atol=1e-12)


def test_fourier_resizing_agrees_with_scipy():
    values = np.random.default_rng(0).standard_normal((8, 9, 8, 9))
    shape = (12, 12, 6, 8)
    expected = values
    for axis, size in enumerate(shape):
        expected = resample(expected, size, axis=axis)
    found = jax.jit(interpolation.resize, static_argnums=1)(values, shape)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_chebyshev_iteration_reaches_rounding_in_each_column_alone():
    diagonal = np.random.default_rng(0).uniform(4, 5, 30)
    matrix = sparse.diags_array([np.ones(29), diagonal, np.ones(29)], offsets=[-1, 0, 1]).tocsr()
    loads = np.random.default_rng(1).standard_normal((30, 3)) * [1e-20, 1, np.nan]
    found = chebyshev_solve(EllMatrix.from_csr(matrix), diagonal, (0.5, 1.5), jnp.asarray(loads))
    exact = np.linalg.solve(matrix.toarray(), loads[:, :2])
    np.testing.assert_allclose(found[:, :2], exact, rtol=1e-12)
