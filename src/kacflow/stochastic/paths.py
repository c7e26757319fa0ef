"""Whole paths in many dimensions: from a query to the initial time, or to a hypercube's boundary.

By the Feynman-Kac formula, a solution is the mean of the weighted data where a path ends, plus
the weighted source integrated along it. One point of the path, at a random time, gives an unbiased
sample of that integral. So a costly source, such as a network's residual, is evaluated only once.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import paths as defaults
from kacflow.problem.domain import Domain
from kacflow.spaces.queries import Queries
from kacflow.stochastic.boundaries import Absorb, BrownianBridge
from kacflow.stochastic.diffusion import Diffusion, DiffusionProcess, Guide
from kacflow.stochastic.distance import box_distance
from kacflow.stochastic.noise import independent_normals
from kacflow.stochastic.particles import ParticleState
from kacflow.stochastic.sampler import Sampler


class Paths(NamedTuple):
    """B paths under way, each with the one step from which its inner point will be taken.

    That step is chosen by reservoir sampling, in proportion to the path's weight times the step's
    length. The length is measured in √τ, since the data's kinks make a residual grow as 1/√τ.
    """

    now: Queries
    weight: Any  # (B,): zero once the path has left the hypercube
    exit_weight: Any  # (B,): its weight as it left, and until then zero
    max_step: Any  # (B,)
    chosen: Queries  # where that step starts
    chosen_length: Any  # (B,)
    total_length: Any  # (B,): the sum of the weighted lengths so far

    @property
    def is_running(self) -> Any:
        """Whether each has further to go, (B,)."""
        return (self.weight > 0) & (self.now.elapsed > 0)


@dataclass(frozen=True, eq=False)
class PathSampler:
    """Follows paths of one equation. A caller builds it inside its own `jax.jit`.

    Attributes:
        diffusion: The equation.
        guide: What a nonlinear equation is linearised about.
        fineness: The factor on the number of steps.
        antithetic: Whether paths 2i and 2i + 1 have opposite noise.
    """

    diffusion: Diffusion
    guide: Guide | None = None
    fineness: Any = 1
    antithetic: bool = False

    def start(self, queries: Queries) -> Paths:
        """Return paths that have taken no step."""
        zeros = 0 * queries.elapsed
        max_step = queries.elapsed / (self.diffusion.steps * self.fineness)
        max_step += np.inf if self._domain.steady else 0
        return Paths(queries, zeros + 1, zeros, max_step, queries, zeros, zeros)

    def advance(self, paths: Paths, count: Any, key: Array) -> Paths:
        """Take `count` steps. In all of space, they reach the initial time."""

        def step(index: Any, paths: Paths) -> Paths:
            if self._domain.unbounded:  # equal lengths would not add up exactly
                paths = paths._replace(max_step=paths.now.elapsed / (count - index))
            return self._step(paths, jax.random.fold_in(key, index))

        if self.diffusion.is_exact:
            return step(count - 1, paths)
        return jax.lax.fori_loop(0, count, step, paths)

    def inner_points(self, paths: Paths, key: Array) -> tuple[Queries, Array]:
        """Return a point of each path and a weight w, so that w·f there estimates ∫ weight·f dτ."""
        fraction_key, step_key = jax.random.split(key)
        length = paths.chosen_length * self._uniform(fraction_key, len(paths.weight))
        if self._domain.steady:
            dt, elapsed, density = length, paths.chosen.elapsed, jnp.ones(())
        else:
            root = jnp.sqrt(paths.chosen.elapsed)
            remaining = jnp.maximum(root - length, 0)
            dt, elapsed, density = length * (root + remaining), remaining**2, 2 * remaining
        moved = self._move(paths.chosen, dt, step_key)
        points = jnp.where(moved.weight[:, None] > 0, moved.position, paths.chosen.points)
        queries = Queries(points, elapsed, paths.chosen.parameters)
        return queries, paths.total_length * density * moved.weight

    @property
    def _domain(self) -> Domain:
        return self.diffusion.form.domain

    def _step(self, paths: Paths, key: Array) -> Paths:
        now, (choice_key, step_key) = paths.now, jax.random.split(key)
        dt = paths.max_step
        if not self._domain.unbounded:
            dt = jnp.minimum(dt, self._step_to_boundary(now))
        if not self._domain.steady:
            dt = jnp.where(now.elapsed < 1.01 * dt, now.elapsed, dt)
        dt = jnp.where(paths.is_running, dt, 0)
        moved = self._move(now, dt, step_key)
        elapsed, length = now.elapsed, dt
        if not self._domain.steady:
            elapsed = now.elapsed - jnp.where(moved.accumulated > 0, dt / 2, dt)
            length = dt / (jnp.sqrt(now.elapsed) + jnp.sqrt(now.elapsed - dt) + 1e-30)
        weight = jnp.where(dt > 0, paths.weight * moved.weight, paths.weight)
        if self._domain.steady:  # nothing else need end a path
            weight = jnp.where(weight > defaults.WEIGHT_CUTOFF, weight, 0)
        total = paths.total_length + paths.weight * length
        is_chosen = self._uniform(choice_key, len(dt)) * total < paths.weight * length
        return Paths(
            Queries(
                jnp.where(dt[:, None] > 0, moved.position, now.points), elapsed, now.parameters
            ),
            weight,
            paths.exit_weight + jnp.where(dt > 0, paths.weight * moved.accumulated, 0),
            paths.max_step,
            Queries(
                jnp.where(is_chosen[:, None], now.points, paths.chosen.points),
                jnp.where(is_chosen, now.elapsed, paths.chosen.elapsed),
                now.parameters,
            ),
            jnp.where(is_chosen, length, paths.chosen_length),
            total,
        )

    def _move(self, start: Queries, dt: Array, key: Array) -> ParticleState:
        """Take one step from unit weight. A particle that leaves accumulates its weight."""
        time_key, step_key = jax.random.split(key)
        process: Any = DiffusionProcess(self.diffusion, start.parameters, self.guide)
        rules = () if self._domain.unbounded else (_absorbing_boundary(self._domain),)
        # At a random time in the step, a coefficient's short pulse cannot be stepped over.
        time = start.elapsed - (not self._domain.steady) * dt * self._uniform(time_key, len(dt))
        sampler = Sampler(process, rules, self._normals)
        return sampler.step(ParticleState.at(start.points), time, dt, step_key)

    def _step_to_boundary(self, now: Queries) -> Array:
        """Return (B,): a time in which no component is likely to reach the boundary."""
        process = DiffusionProcess(self.diffusion, now.parameters, self.guide)
        coefficients = process.coefficients(now.elapsed, now.points)
        low, high = self._domain.side
        fraction = defaults.MIN_SIGMA_TIMES_DIMENSIONS / now.points.shape[1]
        least = (high - low) * min(fraction, defaults.MAX_MIN_SIGMA)
        distance = jnp.minimum(now.points - low, high - now.points)
        sigma = jnp.maximum(distance / defaults.SIGMAS_TO_BOUNDARY, least)
        rates = coefficients.variance_rate / sigma**2 + jnp.abs(coefficients.drift) / sigma
        reaction = 0 if coefficients.reaction is None else 4 * jnp.abs(coefficients.reaction)
        return 1 / (self.fineness * (rates.max(axis=1) + reaction) + 1e-30)

    def _normals(self, key: Array, shape: tuple[int, ...]) -> Array:
        if not self.antithetic:
            return independent_normals(key, shape)
        half = independent_normals(key, (shape[0] // 2, *shape[1:]))
        return jnp.stack([half, -half], axis=1).reshape(shape)

    @staticmethod
    def _uniform(key: Array, count: int) -> Array:
        return jax.random.uniform(key, (count,), jnp.float32)


@lru_cache(maxsize=4)
def _absorbing_boundary(domain: Domain) -> BrownianBridge:
    # Steps are short beside the distance to the nearest side, so they seldom meet a second one.
    return BrownianBridge(box_distance(domain.geometry), lambda _: [(True, Absorb(1.0))], 1)
