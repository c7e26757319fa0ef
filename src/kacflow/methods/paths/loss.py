"""The loss in many dimensions, from the Feynman-Kac formula for the network's own error.

The error e of a network N is the mean, over paths, of N's residual integrated along the path. So
N + e is an unbiased target from one path, whose noise vanishes as N converges: it is the plain
formula with the network as a control variate. The target is right at convergence however coarse
the path's steps are. For a nonlinear equation the paths follow its linearisation about N, which
makes the iteration Newton's.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kacflow.defaults import paths as defaults
from kacflow.devices import device_batch_size, shard_batch
from kacflow.models.feature_solution import Derivatives, FeatureSolution, value_and_gradient
from kacflow.spaces.queries import (
    Queries,
    sample_queries,
)
from kacflow.stochastic.diffusion import Diffusion, Guide
from kacflow.stochastic.leaps import leap
from kacflow.stochastic.paths import PathSampler


class PathLoss(eqx.Module):
    """Its gradient is that of ‖N - target‖², plus a multiple of the paths' second moment."""

    solution: FeatureSolution
    parameters: Any
    scale: Any  # of the untrained solution's error
    diffusion: Diffusion = eqx.field(static=True)

    def loss(self, network: list[Array], key: Array) -> Array:
        """Return it on fresh queries. Its value has no meaning."""
        domain, (query_key, path_key) = self.diffusion.form.domain, jax.random.split(key)
        solution = replace(self.solution, matrices=network)
        count = device_batch_size(defaults.BATCH_SIZE)
        starts = jax.tree.map(
            shard_batch, sample_queries(domain, self.parameters, count, query_key)
        )
        guide = partial(value_and_gradient, jax.lax.stop_gradient(solution))
        inner, weight = inner_points(self.diffusion, guide, starts, path_key)
        fixed = (solution.fixed_jets(self.diffusion, inner), weight, inner)
        jets, weight, inner = jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, 0), fixed)
        errors = weight * linearised_residual(self.diffusion, inner, solution.with_weights(*jets))
        errors /= self.scale
        moment = defaults.VARIANCE_WEIGHT * jnp.mean(errors**2)
        return moment - 2 * jnp.mean(jax.lax.stop_gradient(errors) * solution(starts) / self.scale)


def inner_points(
    diffusion: Diffusion, guide: Guide | None, starts: Queries, key: Array
) -> tuple[Queries, Array]:
    """Return where to take the residual, and its weight (B,) in the error at the start."""
    domain, (path_key, inner_key) = diffusion.form.domain, jax.random.split(key)
    if not domain.unbounded:
        return leap(diffusion, guide, starts, key)
    sampler = PathSampler(diffusion, guide)
    paths = sampler.advance(sampler.start(starts), diffusion.steps, path_key)
    return sampler.inner_points(paths, inner_key)


def linearised_residual(diffusion: Diffusion, queries: Queries, field: Derivatives) -> Array:
    """Return the residual (B,). It and its gradient are zero where a term is not finite."""
    form, (value, gradient, _) = diffusion.form, jax.lax.stop_gradient(field)
    evaluate = diffusion.evaluator(queries, value, gradient)
    terms = evaluate.scalar(form.lower_order)
    reaction, drift = (
        jnp.where(jnp.isfinite(slope), slope, 0)
        for slope in (evaluate.scalar(form.reaction), evaluate.vector(form.drift))
    )
    change = reaction * (field.value - value) + jnp.sum(drift * (field.gradient - gradient), axis=1)
    return jnp.where(jnp.isfinite(terms), field.operator + terms + change, 0)
