"""The places at which a solution in many dimensions is asked for, and how they are sampled."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sympy import Expr

from kacflow.problem.domain import Domain
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.forms.parabolic import ELAPSED
from kacflow.problem.language.vectors import POSITION
from kacflow.problem.problem import Problem
from kacflow.spaces.distributions import sample_scalars
from kacflow.spaces.evaluate_vectors import VectorEvaluator


class Queries(NamedTuple):
    """B triples of a point, an elapsed time and the random parameters, in physical units."""

    points: Any  # (B, dimensions)
    elapsed: Any  # (B,): since the initial data, or before the final ones; 1 if steady
    parameters: Any  # (B, parameters), in the order of `Problem.random`

    def take(self, rows: Any) -> "Queries":
        """Return some of them."""
        return Queries(*(column[rows] for column in self))

    def astype(self, dtype: Any) -> "Queries":
        """Return them as NumPy arrays of this type."""
        return Queries(*(np.asarray(column, dtype) for column in self))


class QueryEvaluator(VectorEvaluator):
    """Evaluates expressions at queries. `known` holds further values, by name or by expression."""

    def __init__(
        self, names: tuple[str, ...], queries: Queries, xp: Any = jnp, known: Mapping | None = None
    ) -> None:
        values = {POSITION: queries.points, ELAPSED.name: queries.elapsed[:, None]}
        values |= {name: queries.parameters[:, i : i + 1] for i, name in enumerate(names)}
        super().__init__({**values, **(known or {})}, xp)
        self._points = queries.points

    def scalar(self, expression: Expr) -> Any:
        """Return a scalar's values, (B,)."""
        values = self.xp.asarray(self(expression), self._points.dtype)
        return self.xp.broadcast_to(values, (self._points.shape[0], 1))[:, 0]

    def vector(self, expression: Expr) -> Any:
        """Return the values of a vector with a component for each dimension, (B, dimensions)."""
        values = self.xp.asarray(self(expression), self._points.dtype)
        return self.xp.broadcast_to(values, self._points.shape)


def sample_parameters(problem: Problem, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (count, parameters). Even rows follow the families, and odd ones crowd their ends."""
    table = np.empty((count, len(problem.random)))
    for column, declared in zip(table.T, problem.random.values(), strict=True):
        family = declared.family
        assert isinstance(family, Uniform | Normal)
        low, high = family.bounds
        fractions = rng.uniform(-0.1, 1.1, count // 2).clip(0, 1)
        spread = (
            low * (high / low) ** fractions
            if family.logarithmic
            else low + (high - low) * fractions
        )
        column[:], column[1::2] = sample_scalars(family, count, rng).clip(low, high), spread
    return table


def sample_queries(domain: Domain, table: Any, count: int, key: Array) -> Queries:
    """Sample queries in float32. Even ones are uniform in space and time, and odd ones are not.

    In many dimensions, uniform points all have nearly the same mean and norm: none is near the
    centre, the diagonal or a corner, which is where users ask. So each odd point has a range and a
    shape of its own for its components. `table` holds the rows of parameters to draw from, and
    even queries draw from its even rows.
    """
    component_key, shape_key, row_key = jax.random.split(key, 3)
    uniform = jax.random.uniform(component_key, (count, len(domain.axes)), "f4", -1, 1)
    first, second, power, kind, time = jax.random.uniform(shape_key, (5, count, 1), "f4", -1, 1)
    ends = jnp.clip(1.2 * first, -1, 1), jnp.clip(1.2 * second, -1, 1)
    middle = jnp.where(kind > 0.5, 0, (ends[0] + ends[1]) / 2)
    radius = jnp.where(kind > 0.5, ends[0] * jnp.abs(ends[0]), (ends[0] - ends[1]) / 2)
    shaped = middle + radius * jnp.sign(uniform) * jnp.abs(uniform) ** jnp.exp(2.5 * power - 0.5)
    is_odd = np.arange(count) % 2
    # No point lies on the boundary itself, where a product's derivative is 0/0.
    unit = jnp.where(is_odd[:, None], shaped, uniform) * np.float32(1 - 1e-5)
    low, high = domain.side
    fraction = (1 - time[:, 0]) / 2
    at_the_ends = jnp.where(np.arange(count) % 8 == 1, fraction**3, jnp.minimum(1.2 * fraction, 1))
    fraction = jnp.where(is_odd, at_the_ends, fraction)
    elapsed = jnp.ones_like(fraction) if domain.steady else domain.time.length * fraction
    pairs = jax.random.randint(row_key, (count,), 0, (len(table) + 1) // 2)
    parameters = jnp.asarray(table, "f4")[(2 * pairs + is_odd) % len(table)]
    return Queries((low + high) / 2 + (high - low) / 2 * unit, elapsed, parameters)


_compiled_sample = jax.jit(sample_queries, static_argnums=(0, 2))


def fresh_queries(
    domain: Domain, table: np.ndarray, count: int, rng: np.random.Generator
) -> Queries:
    """Return queries as `sample_queries` draws them, in NumPy and float64."""
    return _compiled_sample(domain, table, count, jax.random.key(rng.integers(2**31))).astype(float)


def every_combination(parameters: np.ndarray, elapsed: np.ndarray, points: np.ndarray) -> Queries:
    """Return a query for each row of parameters, time and point, the points varying fastest."""
    rows, times, places = np.indices((len(parameters), len(elapsed), len(points))).reshape(3, -1)
    return Queries(points[places], elapsed[times], parameters[rows])


def elapsed_of(times: Any, problem: Problem) -> Any:
    """Return the time that has elapsed since the data, from the user's times."""
    return problem.domain.clock(times) - problem.domain.time.low


def times_of(elapsed: Any, problem: Problem) -> Any:
    """Return the user's times, from those that `elapsed_of` gives."""
    return problem.domain.clock(problem.domain.time.low + elapsed)
