"""A solution in many dimensions, as a network of a few functions of position."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from sympy import Expr

from kacflow.networks.forward_laplacian import (
    Jet,
    inner_product,
    push_forward,
    swish_mlp,
    swish_mlp_jet,
)
from kacflow.problem.evaluate import key_of
from kacflow.problem.forms.parabolic import ELAPSED, ParabolicForm
from kacflow.problem.language import vector_calculus as calculus
from kacflow.problem.language.vectors import POSITION, parts_of, quantities_in
from kacflow.spaces.queries import Queries, QueryEvaluator
from kacflow.stochastic.diffusion import Diffusion


class Derivatives(NamedTuple):
    """What an equation needs of a function u at B queries."""

    value: Array  # (B,)
    gradient: Array  # (B, dimensions)
    operator: Array  # (B,): tr(A·∇∇u) - u_τ


class Approximation(Protocol):
    """A smooth function whose error paths can measure. It is a pytree."""

    def __call__(self, queries: Queries) -> Array:
        """Return the values (B,), in the field's units."""

    def derivatives(self, diffusion: Diffusion, queries: Queries) -> Derivatives:
        """Return what the equation's residual is made of."""


class FeatureSolution(eqx.Module):
    """u = base + Σⱼ gainⱼ·basisⱼ·networkⱼ(inputs), for any position, time and parameters.

    `base` takes the initial and the boundary values, and each function of the `basis` vanishes
    where those are given. So they hold whatever the weights are.

    Attributes:
        parameters: The names of the random numbers.
        centres, scales: An input is encoded as asinh((input - centre)/scale), and the encoded
            inputs are then multiplied by `whitening`.
        gains: They make the network's outputs of order one.
    """

    parameters: tuple[str, ...] = eqx.field(static=True)
    base: Expr = eqx.field(static=True)
    basis: tuple[Expr, ...] = eqx.field(static=True)
    inputs: tuple[Expr, ...] = eqx.field(static=True)
    centres: Any
    scales: Any
    whitening: Any
    gains: Any
    matrices: list[Any]

    def __call__(self, queries: Queries) -> Array:
        """Return the values (B,), in the queries' own precision."""
        with jax.default_matmul_precision("highest"):  # a GPU would round products to ten bits
            base, basis, inputs = self.functions(queries)
            return base + jnp.sum(basis * swish_mlp(self.matrices, inputs), axis=1)

    def functions(self, queries: Queries) -> tuple[Array, Array, Array]:
        """Return the base (B,), the basis times its gains, and the encoded inputs, (B, n)."""
        columns = self._columns(QueryEvaluator(self.parameters, queries))
        return columns[:, 0], *(columns[:, part] for part in self._slices[1:])  # type: ignore[return-value]

    @property
    def features(self) -> tuple[Expr, ...]:
        """The functions of position through which alone the solution depends on it."""
        return features_in((*self.inputs, self.base, *self.basis))

    def derivatives(self, diffusion: Diffusion, queries: Queries) -> Derivatives:
        """Return what the equation's residual is made of, exactly, at a cost linear in d."""
        return self.with_weights(*self.fixed_jets(diffusion, queries))

    def fixed_jets(self, diffusion: Diffusion, queries: Queries) -> tuple[Jet, Array, Array]:
        """Return all that `with_weights` needs, which does not depend on the weights.

        That is the jet of the base, the basis and the inputs in the k features; its metric,
        (k, k, B); and the features' gradients, (k, B, dimensions).
        """
        evaluate, features = QueryEvaluator(self.parameters, queries), self.features
        formulae = [_derivative_formulae(diffusion.form, feature) for feature in features]
        gradients = jnp.stack([evaluate.vector(gradient) for gradient, _ in formulae])
        operator = jnp.stack([evaluate.scalar(operator) for _, operator in formulae], axis=1)
        metric = jnp.sum(gradients[:, None] * diffusion.times(queries, gradients), axis=-1)

        def columns(values: Array, elapsed: Array = queries.elapsed) -> Array:
            known = {key_of(feature): values[:, i : i + 1] for i, feature in enumerate(features)}
            moved = queries._replace(elapsed=elapsed)
            return self._columns(QueryEvaluator(self.parameters, moved, known=known))

        values = jnp.stack(list(map(evaluate.scalar, features)), axis=1)
        jet = push_forward(columns, values, operator, metric)
        ones = jnp.ones_like(queries.elapsed)
        rate = jax.jvp(lambda elapsed: columns(values, elapsed), (queries.elapsed,), (ones,))[1]
        return jet._replace(operator=jet.operator - rate), metric, gradients

    def with_weights(self, fixed: Jet, metric: Array, gradients: Array) -> Derivatives:
        """Finish `derivatives`, from the result of `fixed_jets`."""
        base, basis, inputs = map(fixed.columns, self._slices)
        # The inputs' features come first, and the network needs no pass for the others.
        used = len(features_in(self.inputs))
        inputs = inputs._replace(tangents=inputs.tangents[:used])
        network = swish_mlp_jet(self.matrices, inputs, metric[:used, :used])
        padded = jnp.pad(network.tangents, ((0, len(metric) - used), (0, 0), (0, 0)))
        correction = inner_product(basis, network._replace(tangents=padded), metric)
        value, tangents, operator = (
            a[..., 0] + b[..., 0] for a, b in zip(base, correction, strict=True)
        )
        return Derivatives(value, jnp.sum(tangents[..., None] * gradients, axis=0), operator)

    @property
    def _slices(self) -> tuple[slice, slice, slice]:
        end = 1 + len(self.basis)
        return slice(1), slice(1, end), slice(end, None)

    def _columns(self, evaluate: QueryEvaluator) -> Array:
        """Return (B, n): the base, the basis and the inputs, side by side."""
        base, basis, inputs = (
            jnp.stack(list(map(evaluate.scalar, expressions)), axis=1)
            for expressions in ((self.base,), self.basis, self.inputs)
        )
        encoded = jnp.arcsinh((inputs - self.centres) / self.scales) @ self.whitening
        return jnp.concatenate([base, basis * self.gains, encoded], axis=1)


@lru_cache(maxsize=64)
def features_in(expressions: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Return the coordinates and the contractions through which scalars depend on position."""
    found = (
        part
        for expression in expressions
        for part in parts_of(expression)
        if POSITION in quantities_in(part)
    )
    return tuple(dict.fromkeys(found))


@lru_cache(maxsize=256)
def _derivative_formulae(form: ParabolicForm, feature: Expr) -> tuple[Expr, Expr]:
    """Return a feature's gradient, and tr(A·∇∇) less the derivative in time."""
    operator = form.diffuse(feature) - calculus.derivative_by(feature, ELAPSED)
    return calculus.gradient(feature, form.dimensions), operator


def value_and_gradient(
    function: Callable[[Queries], Array], queries: Queries
) -> tuple[Array, Array]:
    """Return a function's values (B,) and gradients (B, dimensions)."""
    value, pull_back = jax.vjp(lambda x: function(queries._replace(points=x)), queries.points)
    return value, pull_back(jnp.ones_like(value))[0]


def second_derivatives(
    function: Callable[[Queries], Array],
    queries: Queries,
    times: Callable[[Array], Array],
    rows: Any,
) -> Array:
    """Return tr(M·∇∇u), (B,), by automatic differentiation along each of the `rows` of M in turn.

    `times` multiplies vectors (B, dimensions) by M, whose other rows must be zero.
    """

    def term(row: Array) -> Array:
        unit = (jnp.arange(queries.points.shape[1]) == row) + 0 * queries.points

        def slope(points: Array) -> Array:
            return jax.jvp(lambda x: function(queries._replace(points=x)), (points,), (unit,))[1]

        return jax.jvp(slope, (queries.points,), (times(unit) + 0 * unit,))[1]

    return jax.lax.map(term, jnp.asarray(rows)).sum(axis=0)
