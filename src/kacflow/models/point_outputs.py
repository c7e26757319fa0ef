"""The `[outputs]` of a problem in many dimensions: functions of the field at one point."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy
from jax import Array
from sympy import Expr

from kacflow.errors import InputError
from kacflow.models.feature_solution import second_derivatives, value_and_gradient
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.problem.evaluate import key_of
from kacflow.problem.forms.parabolic import in_elapsed_time
from kacflow.problem.forms.ranges import Range
from kacflow.problem.language import vector_calculus as calculus
from kacflow.problem.language.symbolic import ZERO, Piecewise
from kacflow.problem.language.vectors import (
    FIELD,
    GRADIENT,
    NOWHERE,
    OPERAND,
    PARTIAL,
    RATE,
    parts_of,
    quantities_in,
    read_leaf,
    uses_field,
)
from kacflow.problem.physical_limits import LimitNotes, clipped, result_ranges
from kacflow.problem.problem import Problem
from kacflow.spaces.queries import Queries, QueryEvaluator

Function = Callable[[Queries], Array]


@dataclass(frozen=True, eq=False)
class PointOutputs:
    """The field and the outputs, as functions of a few *primaries*, each with an error of its own.

    The first primary is the field. The others are its rate, a component or a contraction of its
    gradient, or all of an output's terms in second derivatives.
    """

    problem: Problem
    primaries: tuple[Expr, ...]
    # For each result, its terms in second derivatives, which may be zero, and the other terms.
    results: tuple[tuple[Expr, Expr], ...]

    @property
    def _names(self) -> tuple[str, ...]:
        return tuple(self.problem.random)

    @property
    def have_jumps(self) -> np.ndarray:
        """Whether each result jumps as the field changes, (results,)."""
        return np.array([any(map(uses_field, rest.atoms(Piecewise))) for _, rest in self.results])

    @property
    def stencil_size(self) -> int:
        """About how many values of the field's error those of all the primaries take."""
        return 2 * len(self.primaries) - 1

    def local_values(self, function: Function, queries: Queries) -> dict[str, Array]:
        """Return the field, its gradient and its rate, as an evaluator takes them."""
        value, gradient = value_and_gradient(function, queries)
        rate = jax.jvp(
            lambda elapsed: function(queries._replace(elapsed=elapsed)),
            (queries.elapsed,),
            (jnp.ones_like(queries.elapsed),),
        )[1]
        return {FIELD.name: value[:, None], GRADIENT: gradient, RATE.name: rate[:, None]}

    def matrix_times(self, primary: Expr, queries: Queries, known: dict, vectors: Any) -> Any:
        """Multiply vectors (B, dimensions) by the matrix of a primary's second derivatives."""
        evaluate = QueryEvaluator(self._names, queries, known=known | {OPERAND: vectors})
        return evaluate.vector(self._matrices[primary])

    def evaluate_primaries(self, function: Function, queries: Queries) -> Array:
        """Return (B, primaries). Under `jax.jit`, only the derivatives that they use are taken."""
        if self.primaries == (FIELD,):
            return function(queries)[:, None]
        known = self.local_values(function, queries)
        evaluate = QueryEvaluator(self._names, queries, known=known)

        def of_second_order(primary: Expr) -> Array:
            def times(vectors: Array) -> Array:
                return self.matrix_times(primary, queries, known, vectors)

            return second_derivatives(function, queries, times, self.rows_of(primary))

        columns = [
            of_second_order(primary) if primary in self._matrices else evaluate.scalar(primary)
            for primary in self.primaries
        ]
        return jnp.stack(columns, axis=1)

    def within_limits(
        self, primaries: Any, queries: Queries, notes: LimitNotes, xp: Any = jnp
    ) -> Any:
        """Return the primaries (B, primaries), with the field clipped to each query's bounds."""
        if not notes:
            return primaries
        given = {n: Range(v, v) for n, v in zip(self._names, queries.parameters.T, strict=True)}
        limits = result_ranges(self.problem, notes, given, xp).get(self.problem.fields[0])
        return xp.hstack([clipped(primaries[:, :1], limits, xp), primaries[:, 1:]])

    def combine(self, primaries: Any, queries: Queries, xp: Any = jnp) -> Any:
        """Return the field and the outputs, (B, results), from the primaries (B, primaries)."""
        known = {key_of(each): primaries[:, i : i + 1] for i, each in enumerate(self.primaries)}
        evaluate = QueryEvaluator(self._names, queries, xp, known)
        return xp.stack([sum(map(evaluate.scalar, parts)) for parts in self.results], axis=1)

    def propagate(self, primaries: np.ndarray, bounds: np.ndarray, queries: Queries) -> np.ndarray:
        """Return how far each result can move, (B, results), if the primaries move by `bounds`.

        Each is moved both ways in turn, so a threshold that lies within reach counts in full.
        """
        xp = namespace_of(primaries)
        centre = self.combine(primaries, queries, xp)
        moves = xp.zeros_like(centre)
        for unit in np.eye(len(self.primaries)):
            moved = (
                self.combine(primaries + sign * unit * bounds, queries, xp) for sign in (1, -1)
            )
            moves += xp.fmax(*(abs(each - centre) for each in moved))
        return as_array(moves)

    def rows_of(self, primary: Expr) -> np.ndarray:
        """Return the components along which a primary takes second derivatives."""
        used = np.zeros(len(self.problem.domain.axes), bool)
        for part in sympy.preorder_traversal(primary):
            if (found := read_leaf(part)) and found.quantity == PARTIAL:
                used[[i for i in np.atleast_1d(found.components) if i != NOWHERE]] = True
        return np.flatnonzero(used)

    @cached_property
    def _matrices(self) -> dict[Expr, Expr]:
        count = len(self.problem.domain.axes)
        return {
            primary: calculus.matrix_of(primary, count)
            for primary in self.primaries
            if PARTIAL in quantities_in(primary)
        }


@lru_cache(maxsize=8)
def point_outputs(problem: Problem) -> PointOutputs:
    """Return a problem's outputs. Raise `InputError` for one whose error could not be stated."""
    results, primaries = [(ZERO, FIELD)], {FIELD: None}
    for name, output in problem.outputs.items():
        second_order, rest = calculus.split_second_order(in_elapsed_time(output, problem))
        results.append((second_order, rest))
        for primary in filter(uses_field, (second_order, *parts_of(rest))):
            if any(map(uses_field, primary.atoms(Piecewise))):
                raise InputError(
                    f"outputs.{name}: with domain.dimensions, a condition on the field cannot "
                    "stand inside a sum, or beside a second derivative."
                )
            primaries[primary] = None
    return PointOutputs(problem, tuple(primaries), tuple(results))


@lru_cache(maxsize=8)
def field_alone(problem: Problem) -> PointOutputs:
    """Return the outputs of the same problem without its `[outputs]`."""
    # Without any, it is the same object, so that nothing is compiled twice.
    alone = PointOutputs(problem, (FIELD,), ((ZERO, FIELD),))
    return alone if problem.outputs else point_outputs(problem)
