"""Expressions and equations of a domain with dimensions, against NumPy and JAX on full matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import in_space, uniform, walled

from kacflow import InputError, Problem
from kacflow.methods import select_method
from kacflow.problem.forms.parabolic import parabolic_form
from kacflow.problem.language import vector_calculus as calculus
from kacflow.problem.language.symbolic import tree_size
from kacflow.problem.language.syntax import Source
from kacflow.problem.language.vector_expressions import VectorScope
from kacflow.problem.language.vectors import FIELD, GRADIENT, OPERAND
from kacflow.spaces.evaluate_vectors import VectorEvaluator

D = 4
RNG = np.random.default_rng(0)
X, P, U = RNG.uniform(0.5, 1.5, D), RNG.standard_normal(D), 0.7
H = np.cov(RNG.standard_normal((D, 9)))
W = np.array([1, -2, 0.5, 3])
M = np.array([[2, 1, 0, 0], [0, 3, 1, 0], [0.5, 0, 1, 0], [0, 0, 1, 4]])


def value_of(text):
    """Where the field has the value U, the gradient P and the Hessian H."""
    scope = VectorScope.of(tuple(f"x[{i}]" for i in range(D)), ("u",), steady=True)
    for name, array in {"w": W, "M": M}.items():
        scope.names[name] = scope.value(Source(str(array.tolist()), name))
    second_order, rest = calculus.split_second_order(scope.scalar(Source(text, "text")))
    evaluate = VectorEvaluator({"x": X, GRADIENT: P, FIELD.name: U, OPERAND: np.eye(D)})
    matrix = evaluate(calculus.matrix_of(second_order, D))
    return np.sum(matrix * H) + np.sum(evaluate(rest))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sum(x^2) + x[-1] + sum(x[:-1]*x[1:])", X @ X + X[-1] + X[:-1] @ X[1:]),
        ("sum(x[::2]*x[::-2])", X[::2] @ X[::-2]),
        ("prod(x)^0.25 + norm(x - 1)", X.prod() ** 0.25 + np.linalg.norm(X - 1)),
        ("max(w*x) - min(x) + sum(max(x, 1))", max(W * X) - min(X) + np.maximum(X, 1).sum()),
        ("sum((x - sum(x)/4)^2) + sum(x - x + 2)", 4 * X.var() + 8),
        ("sum(where(x > 1, w, 0))", W[X > 1].sum()),
        ("dot(w, grad(u)) + u_x[1] + sum(u_x^2)", W @ P + P[1] + P @ P),
        ("laplace(u) + u_xx[2] + diff(u, x[0], x[3])", np.trace(H) + H[2, 2] + H[0, 3]),
        ("sum(x^2*u_xx) + dot(x, dot(grad(grad(u)), w))", X**2 @ np.diag(H) + X @ H @ W),
        ("sum(diff(u, x[1:], x[:-1]))", np.trace(H, 1)),
        ("sum(grad(sum(x[1:]^2/[1, 2, 4])))", 2 * X[1:] @ [1, 1 / 2, 1 / 4]),
        (
            "sum(grad(sum(1/(x[1:] - x[:-1])))^2)",
            np.sum(np.diff(np.diff(X) ** -2, prepend=0, append=0) ** 2),
        ),
        ("sum(grad(sum(u_x)))", H.sum()),
        ("inner(M, grad(grad(u))) + tr(dot(M, diag(x)))", np.sum(M * H) + np.diag(M) @ X),
        ("div(dot(M, grad(u)))", np.sum(M * H)),
        ("dot(dot(x, M), w) + dot(x, dot(transpose(M), w))", X @ M @ W + W @ M @ X),
        ("inner(2*eye - outer(x, w), grad(grad(u)))", 2 * np.trace(H) - X @ H @ W),
        ("div(sum(x^2)*grad(u))", X @ X * np.trace(H) + 2 * X @ P),
        ("div(u*x) + laplace(u^2)", D * U + X @ P + 2 * P @ P + 2 * U * np.trace(H)),
        ("dot(w, dot(grad(x^2*x[0]), x))", 3 * X[0] * W @ X**2),
    ],
)
def test_an_expression_has_numpys_value(text, expected):
    assert value_of(text) == pytest.approx(expected)


VECTORS = st.recursive(
    st.sampled_from(
        [("x[1:]", lambda x: x[1:]), ("x[:-1]", lambda x: x[:-1]), ("x[:0:-1]", lambda x: x[:0:-1])]
    ),
    lambda inner: st.one_of(
        inner.map(lambda a: (f"sin({a[0]})", lambda x: jnp.sin(a[1](x)))),
        st.tuples(inner, inner).flatmap(
            lambda pair: st.sampled_from(
                [
                    (
                        f"({pair[0][0]})*({pair[1][0]} + x[2])",
                        lambda x: pair[0][1](x) * (pair[1][1](x) + x[2]),
                    ),
                    (
                        f"({pair[0][0]} - sum({pair[1][0]})/3)",
                        lambda x: pair[0][1](x) - pair[1][1](x).mean(),
                    ),
                    (
                        f"({pair[0][0]})*prod(1 + ({pair[1][0]})^2/9)",
                        lambda x: pair[0][1](x) * jnp.prod(1 + pair[1][1](x) ** 2 / 9),
                    ),
                ]
            )
        ),
    ),
    max_leaves=3,
)


@settings(max_examples=12)
@given(VECTORS)
@pytest.mark.slow
def test_derivatives_of_any_sum_are_those_of_automatic_differentiation(vector):
    text, function = vector
    with jax.enable_x64(True):
        hessian = np.asarray(jax.jit(jax.hessian(lambda x: function(x).sum()))(X))
    assert value_of(f"inner(M, grad(grad(sum({text}))))") == pytest.approx(np.sum(M * hessian))


def test_an_equation_is_no_larger_in_more_dimensions():
    forms = [parabolic_form(Problem.load("basket", {"domain.dimensions": d})) for d in (3, 250)]
    assert tree_size(forms[0].diffusion) == tree_size(forms[1].diffusion)
    assert len(forms[1].factors[1]) == 1


HEAT, ONE = "u_t = laplace(u)", {"u": "sum(x^2)"}
CUBE = {"dimensions": 3, "x": [0, 1]}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: in_space("u_t = u_xx", 3, initial=ONE), "a scalar is needed"),
        (lambda: in_space("u_t = sum(x*x[1:])", 3, initial=ONE), "2 and 3 components"),
        (lambda: in_space("u_t = u_xx[0]*u_xx[1]", 3, initial=ONE), "only be a factor"),
        (lambda: in_space("u_t = max(laplace(u), 0)", 3, initial=ONE), "only be a factor"),
        (lambda: in_space("u_t = laplace(laplace(u))", 3, initial=ONE), "of second order"),
        (lambda: in_space("u_tt = laplace(u)", 3, initial=ONE), "of first order in t"),
        (lambda: in_space("u_t = sum(u_xt)", 3, initial=ONE), "of first order in t"),
        (lambda: in_space("u_t = div((1 + (x[0] > 0))*grad(u))", 3, initial=ONE), "a jump"),
        (lambda: in_space("u_t = tr(eye + 1)", 3, initial=ONE), "can only be scaled"),
        (lambda: in_space("u_t = sum(eye)", 3, initial=ONE), "sum takes a vector"),
        (lambda: in_space("u_t = -frac_laplace(u, 1)", 3, initial=ONE), "cannot be used"),
        (lambda: in_space("u_t = u*laplace(u)", 3, initial=ONE), "cannot depend on u"),
        (lambda: in_space("u_t^2 = laplace(u)", 3, initial=ONE), "needs u_t as a term"),
        (lambda: in_space("u_t = sum(u_x)", 3, initial=ONE), "a term such as laplace"),
        (lambda: in_space(HEAT, 3), r"under \[initial\] or \[final\]"),
        (lambda: in_space(HEAT, 3, initial=ONE, final=ONE), "not both"),
        (lambda: in_space(HEAT, 3, final=ONE), r"give the value under \[initial\]"),
        (lambda: in_space(HEAT, 3, initial={"u": "sum(log(x))"}), "not a finite real"),
        (lambda: in_space(HEAT, 3, initial={"u": "atan2(x[0], x[1])"}), "no atan2"),
        (lambda: in_space(HEAT, 3, initial=ONE, boundary={"outline": "u = 0"}), "unbounded"),
        (lambda: in_space(HEAT, 3, initial=ONE, outputs={"m": "mean(u)"}), "cannot be used"),
        (lambda: in_space(HEAT, 3, initial=ONE, outputs={"n": "sum(u_x > 0)"}), "inside a sum"),
        (lambda: in_space(HEAT, 3, initial={"u": {"random": "sines", "modes": 2}}), "only numbers"),
        (
            lambda: in_space(
                f"{HEAT} + c*sum(grad(sum(u_x)))",
                3,
                initial=ONE,
                parameters={"c": uniform(-0.4, 1)},
            ),
            "negative eigenvalue, as at c = -0.[34]",
        ),
        (lambda: in_space(HEAT, 3, (1e6, 1e6 + 1), initial=ONE), "Measure x from"),
        (lambda: walled(HEAT, {}, 1, CUBE), "write unbounded"),
        (lambda: walled("laplace(u) + 25*u = 1", "u = 0", domain=CUBE), "only weakly"),
        (lambda: walled("laplace(u) = 1", {}, domain=CUBE | {"unbounded": ["x"]}), "span of time"),
    ],
)
def test_what_cannot_be_solved_is_refused_with_its_cause(make, cause):
    with pytest.raises(InputError, match=cause):
        select_method(make())
