"""A lowered graph computes what JAX does, in fewer and simpler steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graph_cases import CASES, SEEDS, assert_as_in_jax, draw, graph_of
from hypothesis import given, settings
from scipy import special

from kacflow import InputError
from kacflow.graphs.evaluate import evaluate
from kacflow.graphs.lowering import lower


def lowered(function, *shape, **options):
    with jax.enable_x64(True):
        return lower(
            lambda a: {"y": function(a["x"])}, {"x": jax.ShapeDtypeStruct(shape, float)}, **options
        )


def ops(steps):
    return [node.op for node in steps if node.op not in ("constant", "reshape")]


@pytest.mark.slow  # test_onnx_graphs.py checks the same graphs against JAX
@pytest.mark.parametrize("case", CASES)
@settings(max_examples=40)
@given(seed=SEEDS)
def test_a_graph_gives_what_jax_does(case, seed):
    assert_as_in_jax(case, draw(seed), evaluate(graph_of(case), draw(seed)))


@pytest.mark.parametrize(
    "name",
    ["log1p", "expm1", "atan", "asin", "acos", "sinh", "asinh", "acosh", "atanh", "erf", "erfc"],
)
def test_a_special_function_keeps_its_digits_at_every_scale(name):
    sizes = np.concatenate([np.geomspace(1e-300, 1e300, 601), np.linspace(0, 26, 521), [np.inf]])
    x = np.concatenate([sizes, -sizes, 1 + sizes, sizes - 1, [np.nan]])
    with np.errstate(all="ignore"):
        expected = (getattr(np, name, None) or getattr(special, name))(x)
    found = evaluate(lowered(getattr(jax.lax, name), len(x)), {"x": x})["y"]
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-300)


def test_jacobi_rotations_find_equal_and_graded_eigenvalues():
    values = np.sort([1, 1, 1, 0, -2, *np.geomspace(1e-9, 1e3, 26)])
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(31, 31)))[0]
    found = evaluate(lowered(jnp.linalg.eigvalsh, 31, 31), {"x": turn * values @ turn.T})["y"]
    np.testing.assert_allclose(found, values, rtol=0, atol=1e-11)


def test_constants_are_folded_and_repeated_or_unused_work_is_dropped():
    def function(x):
        unused = jnp.stack([jnp.cos(x), jnp.sin(x)])
        return unused[1] * jnp.linalg.inv(jnp.eye(3) + 1).sum(0) + jnp.sin(x)

    assert ops(lowered(function, 3).steps) == ["sin", "multiply", "add"]


def test_a_broadcast_or_an_outer_product_is_not_stored():
    line = jnp.arange(300.0)
    graph = lowered(lambda x: x * jnp.ones((300, 300)) + jnp.outer(line, line), 1)
    assert sum(node.size for node in graph.steps if node.op == "constant") <= 600
    np.testing.assert_equal(evaluate(graph, {"x": [2]})["y"], 2 + np.outer(line, line))


def test_a_loop_keeps_only_what_changes_and_is_needed():
    def function(x):
        return jax.lax.fori_loop(0, 5, lambda i, s: (s[0] * jnp.exp(x), jnp.sin(s[1])), (x, x))[0]

    steps = lowered(function).steps
    assert ops(steps) == ["exp", "loop", "result"]
    assert ops(steps[-2].parameter.steps) == ["multiply"]


@pytest.mark.parametrize("case", ["loops", "solves", "eigenvalues", "ordering"])
def test_vectorising_changes_no_result(case):
    assert_as_in_jax(case, draw(0), evaluate(graph_of(case, vectorise=True), draw(0)))


def test_vectorising_leaves_a_loop_only_what_needs_its_state():
    def function(x):
        return jax.lax.scan(lambda state, row: (state * jnp.exp(-row * x[0]), None), 1.0, x)[0]

    steps = lowered(function, 5, vectorise=True).steps
    assert ops(steps[-2].parameter.steps) == ["take", "multiply"]


def test_an_unknown_primitive_is_named():
    with pytest.raises(InputError, match=r"'lgamma'.*stablehlo"):
        lowered(jax.lax.lgamma, 3)
