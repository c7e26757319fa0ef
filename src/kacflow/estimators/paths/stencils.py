"""The errors of derivatives, as finite differences of the field's error.

Only the error is differenced, so the differences' own bias is a small part of a small quantity.
"""

from dataclasses import dataclass

import numpy as np
from sympy import Expr

from kacflow.defaults import paths as defaults
from kacflow.problem.language import vector_calculus as calculus
from kacflow.problem.language.symbolic import ZERO
from kacflow.problem.language.vectors import FIELD, GRADIENT, OPERAND, PARTIAL, RATE, quantities_in
from kacflow.spaces.queries import Queries, QueryEvaluator
from kacflow.stochastic.diffusion import Diffusion

# Weights (B,), each with the queries at which it takes the error.
Stencil = list[tuple[np.ndarray, Queries]]


@dataclass(frozen=True, eq=False)
class Differences:
    """Stencils about B queries. `known` has the approximation's value, gradient and rate there."""

    diffusion: Diffusion
    queries: Queries
    known: dict[str, np.ndarray]

    def stencil(self, primary: Expr, rows: np.ndarray, rng: np.random.Generator) -> Stencil:
        """Return a stencil for a primary's error, to first order.

        Second derivatives along `rows` are taken in a random direction, which adds noise and no
        bias. The error in their coefficients is left out, as it is far the smaller.
        """
        queries, dimensions = self.queries, self.diffusion.form.dimensions
        if PARTIAL in quantities_in(primary):
            signs = rng.choice([-1.0, 1.0], queries.points.shape) * np.isin(
                np.arange(dimensions), rows
            )
            product = self._evaluator({OPERAND: signs}).vector(
                calculus.matrix_of(primary, dimensions)
            )
            return [
                (first * second, queries._replace(points=queries.points + one + other))
                for first, one in self._central(signs, order=2)
                for second, other in self._central(product, order=2)
            ]
        evaluate, stencil = self._evaluator({}), []
        if (slope := calculus.derivative_by(primary, FIELD)) != ZERO:
            stencil.append((evaluate.scalar(slope), queries))
        if (slope := calculus.derivative_by(primary, RATE)) != ZERO:
            span = self.diffusion.form.domain.time.length
            step = np.maximum(defaults.DIFFERENCE_STEP / 2 * queries.elapsed, 1e-3 * span)
            later, earlier = (np.clip(queries.elapsed + sign * step, 0, span) for sign in (1, -1))
            weight = evaluate.scalar(slope) / (later - earlier)
            stencil += [
                (weight, queries._replace(elapsed=later)),
                (-weight, queries._replace(elapsed=earlier)),
            ]
        if (row := calculus.jacobian_by(primary, GRADIENT)) != ZERO:
            direction = evaluate.vector(calculus.entries(row, tuple(range(dimensions))))
            stencil += [
                (weight, queries._replace(points=queries.points + shift))
                for weight, shift in self._central(direction)
            ]
        return stencil

    def _central(
        self, direction: np.ndarray, order: int = 1
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the two weights and shifts of the derivative along vectors (B, dimensions)."""
        form, points = self.diffusion.form, self.queries.points
        low, high = form.domain.side
        length = np.linalg.norm(direction, axis=1)
        unit = direction / (length[:, None] + 1e-300)
        duration = (high - low) ** 2 if form.domain.steady else self.queries.elapsed
        diffusivity = np.sum(self._evaluator({}).vector(form.diffusivity) * unit**2, axis=1)
        spread = np.clip(np.sqrt(2 * diffusivity * duration), 1e-2 * (high - low), (high - low) / 2)
        # The error varies as slowly along a direction as the solution does, so the step can grow.
        gradient = self.known[GRADIENT]
        steepest = np.sum(gradient * self.diffusion.times(self.queries, gradient, np), axis=1)
        along = np.abs(np.sum(gradient * unit, axis=1)) * np.sqrt(diffusivity / (steepest + 1e-300))
        step = (
            spread * defaults.DIFFERENCE_STEP / np.clip(along, defaults.DIFFERENCE_STEP * order, 1)
        )
        if not form.domain.unbounded:  # near a side, the error varies over the distance to it
            nearest = np.minimum(points - low, high - points).min(axis=1)
            step = np.minimum(step, np.maximum(nearest, 0.05 * (high - low) / form.dimensions))
        ahead, behind = (np.fmin(step, self._room(sign * unit) / order) for sign in (1, -1))
        weight = np.where(ahead + behind > 0, length / (ahead + behind), 0)
        return [(weight, ahead[:, None] * unit), (-weight, -behind[:, None] * unit)]

    def _room(self, unit: np.ndarray) -> np.ndarray:
        """Return (B,): how far the points can move along unit vectors, and still start a path."""
        domain, points = self.diffusion.form.domain, self.queries.points
        up, down = domain.side[1] - points, points - domain.side[0]
        if domain.unbounded:
            up, down = np.inf, points / 2 if self.diffusion.is_geometric else np.inf
        room = np.maximum(np.where(unit > 0, up, down), 0) / np.abs(unit)
        return np.asarray(np.fmin.reduce(room, axis=1))

    def _evaluator(self, more: dict[str, np.ndarray]) -> QueryEvaluator:
        names = tuple(self.diffusion.form.problem.random)
        return QueryEvaluator(names, self.queries, np, self.known | more)
