"""The diffusion process of an equation in many dimensions, read from its parabolic form.

A step costs as much as the diffusion matrix's own formula where that is a diagonal plus a few
squares, and a Cholesky factorisation otherwise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sympy import Expr

from kacflow.problem.forms.parabolic import ParabolicForm
from kacflow.problem.language import vector_calculus as calculus
from kacflow.problem.language.symbolic import ZERO
from kacflow.problem.language.vectors import FIELD, GRADIENT, OPERAND, POSITION
from kacflow.spaces.queries import Queries, QueryEvaluator
from kacflow.stochastic.noise import NormalSource

# The value (B,) and the gradient (B, dimensions) about which a nonlinear equation is linearised.
Guide = Callable[[Queries], tuple[Array, Array]]


@dataclass(frozen=True)
class Diffusion:
    """An equation, with the way in which its paths are stepped. `analyse` chooses that.

    Attributes:
        form: The equation, with a diffusion matrix that is not negative.
        is_factored: Whether that matrix is a diagonal plus squares, none of them negative.
        fixed_correlation: Otherwise the rows of its correlations, if every query has the same.
        is_geometric: Whether the coefficients vanish at zero in proportion to x, so that the paths
            keep their sign and are stepped in their logarithms.
        is_exact: Whether one step of any length has no error.
        steps: The steps on a path to the initial time, at the coarsest.
    """

    form: ParabolicForm
    is_factored: bool = False
    fixed_correlation: tuple[tuple[float, ...], ...] | None = None
    is_geometric: bool = False
    is_exact: bool = False
    steps: int = 1

    def evaluator(
        self, queries: Queries, value: Any = None, gradient: Any = None, xp: Any = jnp
    ) -> QueryEvaluator:
        """Return an evaluator at queries, with the field's value and gradient, or else zeros."""
        field = {
            FIELD.name: 0 * queries.elapsed[:, None] if value is None else value[:, None],
            GRADIENT: 0 * queries.points if gradient is None else gradient,
        }
        return QueryEvaluator(tuple(self.form.problem.random), queries, xp, field)

    def times(self, queries: Queries, vectors: Any, xp: Any = jnp) -> Any:
        """Return the diffusion matrix times vectors (B, dimensions), or a stack of such."""
        if vectors.ndim == 3 and xp is jnp:
            # XLA 0.10's CPU fusions miscompute a sum times a broadcast in arrays of three axes.
            return jax.lax.map(lambda each: self.times(queries, each), vectors)
        names = tuple(self.form.problem.random)
        return QueryEvaluator(names, queries, xp, {OPERAND: vectors})(self.form.diffusion)

    def matrices(self, queries: Queries, xp: Any = jnp) -> Any:
        """Return the diffusion matrix in full: (B, d, d), or (1, d, d) if it is constant."""
        units = xp.eye(self.form.dimensions, dtype=queries.points.dtype)[:, None]
        return xp.swapaxes(self.times(queries, units, xp), 0, 1)

    def correlations(self, queries: Queries, xp: Any = jnp) -> Any:
        """Return those matrices, scaled to a unit diagonal. A row of zeros gets a one there."""
        matrices = self.matrices(queries, xp)
        sizes = xp.sqrt(xp.maximum(xp.diagonal(matrices, axis1=1, axis2=2), 1e-30))
        scaled = matrices / sizes[:, None] / sizes[..., None]
        return xp.where(np.eye(self.form.dimensions, dtype=bool), 1, scaled)

    @property
    def is_factorised_at_each_step(self) -> bool:
        """Whether a step costs d³."""
        return not self.is_factored and self.fixed_correlation is None

    def describe(self) -> str:
        """Say in words how the paths are stepped, for `check`."""
        steps = "one exact step" if self.is_exact else f"{self.steps} steps or more"
        text = steps if self.form.domain.unbounded else "steps that shorten near the boundary"
        text += ", in the logarithm of x" * self.is_geometric
        text += ", linearised about the network" * (not self.form.is_linear)
        return (
            text
            + ", with a factorisation of the diffusion matrix at each point"
            * self.is_factorised_at_each_step
        )

    @cached_property
    def drift_slope(self) -> Expr:
        """The derivative of each component of the drift by its own coordinate."""
        by_position = calculus.jacobian_by(self.form.drift, POSITION)
        return calculus.entries(by_position, tuple(range(self.form.dimensions)))


@dataclass(frozen=True, eq=False)
class DiffusionProcess:
    """The `Process` of B paths, each with its own parameters. Its time is the elapsed time."""

    diffusion: Diffusion
    parameters: Array
    guide: Guide | None = None

    def coefficients(self, time: Array, points: Array) -> "DiffusionStep":
        """Return the coefficients at `time` (B,) and `points` (B, dimensions)."""
        queries = Queries(points, time, self.parameters)
        about = self.guide(queries) if self.guide and not self.diffusion.form.is_linear else ()
        return DiffusionStep(self.diffusion, queries, self.diffusion.evaluator(queries, *about))


@dataclass(frozen=True, eq=False)
class DiffusionStep:
    """A process's coefficients at B places. The source is left to the caller."""

    diffusion: Diffusion
    queries: Queries
    evaluate: QueryEvaluator
    source: None = None

    @property
    def reaction(self) -> Array | None:
        """The rate (B,) at which a path's weight grows."""
        reaction = self.diffusion.form.reaction
        return None if reaction == ZERO else self._finite(self.evaluate.scalar(reaction))

    @property
    def drift(self) -> Array:
        """The velocity (B, dimensions)."""
        return self._finite(self.evaluate.vector(self.diffusion.form.drift))

    @property
    def variance_rate(self) -> Array:
        """The variance (B, dimensions) that each component gains in unit time."""
        return 2 * jnp.maximum(self.evaluate.vector(self.diffusion.form.diffusivity), 0)

    def sample_increment(
        self, dt: Array, shape: tuple[int, ...], normals: NormalSource, key: Array
    ) -> tuple[Array, Array]:
        """Return an increment over `dt` (B,), and its components' variances.

        It is exact for constant coefficients, for geometric Brownian motion, and for independent
        Ornstein-Uhlenbeck processes. Otherwise it has weak order one, and is stable at any step
        where each component's own drift restores it.
        """
        diffusion, points, dt = self.diffusion, self.queries.points, dt[:, None]
        shift, variance = dt * self.drift, dt * self.variance_rate
        noise = jnp.sqrt(2 * dt) * self._correlate(normals, key)
        if not diffusion.form.is_linear:
            shift = self._tamed(shift, variance)
        if diffusion.is_geometric:
            relative = (shift + noise - variance / (2 * points)) / points
            return jnp.where(points == 0, 0, points * jnp.expm1(relative)), variance
        if diffusion.drift_slope == ZERO:
            return shift + noise, variance
        growth = dt * jnp.nan_to_num(self.evaluate.vector(diffusion.drift_slope))
        growth = growth if diffusion.is_exact else jnp.minimum(growth, 1)
        damping = _relative_growth(2 * growth)
        return shift * _relative_growth(growth) + noise * jnp.sqrt(damping), variance * damping

    def _correlate(self, normals: NormalSource, key: Array) -> Array:
        """Return normal vectors (B, dimensions) whose covariance is the diffusion matrix."""
        form, (count, dimensions) = self.diffusion.form, self.queries.points.shape
        if not self.diffusion.is_factored:
            return self._correlate_in_full(normals(key, (count, dimensions)))
        assert form.factors is not None
        diagonal, pairs = form.factors
        normal = normals(key, (count, dimensions + len(pairs)))
        noise = jnp.sqrt(jnp.maximum(self.evaluate.vector(diagonal), 0)) * normal[:, :dimensions]
        for index, pair in enumerate(pairs):
            column, row = map(self.evaluate.vector, pair)
            root = jnp.sign(row) * jnp.sqrt(jnp.maximum(column * row, 0))
            noise += root * normal[:, dimensions + index, None]
        return noise

    def _correlate_in_full(self, normal: Array) -> Array:
        if (fixed := self.diffusion.fixed_correlation) is None:
            correlated = _cholesky_times(self.diffusion.correlations(self.queries), normal)
        else:
            values, vectors = np.linalg.eigh(fixed)
            correlated = normal @ (vectors * np.sqrt(values.clip(0))).T.astype("f4")
        return jnp.sqrt(self.variance_rate / 2) * correlated

    def _tamed(self, shift: Array, variance: Array) -> Array:
        """Shorten a step that would overshoot the whole region, as an untrained guide's can."""
        low, high = self.diffusion.form.domain.side
        reach = (jnp.abs(self.queries.points - (low + high) / 2) + (high - low)) ** 2 + variance
        excess = jnp.sum(shift**2, axis=1, keepdims=True) / jnp.sum(reach, axis=1, keepdims=True)
        return shift * jax.lax.rsqrt(jnp.maximum(excess, 1))

    def _finite(self, values: Array) -> Array:
        """A nonlinear term may have no derivative at the guide's value. It then counts as zero."""
        return (
            values if self.diffusion.form.is_linear else jnp.where(jnp.isfinite(values), values, 0)
        )


def _relative_growth(exponent: Array) -> Array:
    """Return (exp(a) - 1)/a."""
    return jnp.where(exponent == 0, 1, jnp.expm1(exponent) / exponent)


def _cholesky_times(correlations: Array, vectors: Array) -> Array:
    """Multiply vectors (B, d) by the Cholesky factors of matrices (B, d, d), which may be singular.

    LAPACK's takes no singular matrix, and a batch of its calls can deadlock XLA's threads.
    """

    def eliminate(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, product = state
        pivot = rest[:, index, index, None]
        column = jnp.where(pivot > 1e-5, rest[:, index] * jax.lax.rsqrt(pivot), 0)
        return rest - column[:, None] * column[..., None], product + column * vectors[
            :, index, None
        ]

    start = correlations, jnp.zeros_like(vectors, correlations.dtype)
    return jnp.asarray(jax.lax.fori_loop(0, vectors.shape[1], eliminate, start)[1])
