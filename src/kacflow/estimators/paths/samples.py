"""Samples of an approximation's error, and of the solution itself, each from one path.

The error e = u - N solves the equation linearised about N, with N's residual as its source. So it
is the mean of N's misfit where a path ends, plus its residual integrated along the path. With no
approximation, that is the plain Feynman-Kac formula.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.cores import thread_map
from kacflow.defaults import paths as defaults
from kacflow.errors import SolveError
from kacflow.models.feature_solution import Approximation, value_and_gradient
from kacflow.spaces.queries import Queries
from kacflow.stochastic.diffusion import Diffusion
from kacflow.stochastic.paths import Paths, PathSampler

_BATCH_COORDINATES = 2**16
_STEPS_PER_ROUND = 8
_TYPICAL_EXIT_STEPS = 40
_RESIDUAL_COST = 50  # of a typical network, in the units of `path_cost`


def path_cost(diffusion: Diffusion) -> int:
    """Return the nominal work of one path at the coarsest, in coordinates times steps."""
    dimensions = diffusion.form.dimensions
    steps = diffusion.steps if diffusion.form.domain.unbounded else _TYPICAL_EXIT_STEPS
    per_step = dimensions * (1 + diffusion.is_factorised_at_each_step * dimensions**2 // 16) + 8
    return (steps + 1) * per_step * (1 if diffusion.form.is_linear else 2) + _RESIDUAL_COST


def sample_paths(
    diffusion: Diffusion,
    approximation: Approximation | None,
    stencil: Sequence[Queries],
    fineness: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Follow one path from each query.

    Args:
        diffusion: The equation.
        approximation: What to measure, or None for zero. A nonlinear equation needs one.
        stencil: S sets of B queries. The same row of each gets the same noise, so that their
            differences have little. In all of space, rows 2i and 2i + 1 get opposite noise.
        fineness: The factor on the number of steps.
        rng: The source of the seeds.

    Returns:
        (2, S, B): samples of the error, and samples of the solution that do not use the
        approximation's residual. Some may not be finite.

    Raises:
        SolveError: If too many paths never leave the hypercube.
    """
    size, count = _batch_size(diffusion), len(stencil[0].elapsed)
    stencil = [queries.astype("f4") for queries in stencil]
    finish: Any = _follow_and_finish
    starts: list[Any] = stencil
    if not diffusion.form.domain.unbounded:
        finish, starts = (
            _finish,
            _follow_to_boundary(diffusion, approximation, stencil, fineness, rng),
        )

    def run(job: tuple[np.ndarray, np.uint32]) -> np.ndarray:
        rows, seed = job
        with jax.enable_x64(False):
            batches = (_take(each, np.resize(rows, size)) for each in starts)
            samples = [finish(diffusion, approximation, b, fineness, seed) for b in batches]
        return np.stack(samples, axis=1)[..., : len(rows)]

    return np.concatenate(
        list(thread_map(run, _jobs(np.arange(count), size, rng))), -1, dtype=float
    )


def _batch_size(diffusion: Diffusion) -> int:
    dimensions = diffusion.form.dimensions
    coordinates = dimensions * (1 + diffusion.is_factorised_at_each_step * dimensions // 8) + 32
    return int(2 ** np.clip(np.floor(np.log2(_BATCH_COORDINATES / coordinates)), 4, 10))


def _jobs(rows: np.ndarray, size: int, rng: np.random.Generator) -> list[tuple[np.ndarray, Any]]:
    firsts = range(0, len(rows), size)
    return [(rows[first : first + size], rng.integers(2**32, dtype=np.uint32)) for first in firsts]


def _take(tree: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda column: column[rows], tree)


def _follow_to_boundary(
    diffusion: Diffusion,
    approximation: Approximation | None,
    stencil: list[Queries],
    fineness: int,
    rng: np.random.Generator,
) -> list[Paths]:
    """A few paths take many times the mean number of steps. So those that are left are repacked."""
    sampler, size = PathSampler(diffusion, fineness=fineness), max(16, _batch_size(diffusion) // 4)
    paths = [jax.tree.map(np.array, sampler.start(queries)) for queries in stencil]
    guide = None if diffusion.form.is_linear else approximation

    def run(job: tuple[np.ndarray, np.uint32]) -> None:
        rows, seed = job
        for each in paths:
            with jax.enable_x64(False):
                moved = _advance(
                    diffusion, guide, _take(each, np.resize(rows, size)), fineness, seed
                )
            for column, values in zip(*map(jax.tree.leaves, (each, moved)), strict=True):
                column[rows] = np.asarray(values)[: len(rows)]

    for _ in range(fineness * defaults.MAX_EXIT_STEPS // _STEPS_PER_ROUND):
        running = np.flatnonzero(np.any([each.is_running for each in paths], axis=0))
        if not len(running):
            break
        list(thread_map(run, _jobs(running, size, rng)))
    if np.mean(paths[0].weight * paths[0].is_running) > defaults.MAX_SURVIVING_WEIGHT:
        raise SolveError(
            "Too few paths reach the boundary, so they cannot give the solution or its error. "
            "The drift may hold them inside."
        )
    # Weights with a finite variance stay within a few times the root of their number.
    weights = paths[0].exit_weight
    if diffusion.form.domain.steady and weights.max() > defaults.MAX_WEIGHT * np.sqrt(len(weights)):
        raise SolveError(
            "The field drives its own source faster than paths leave the hypercube, so they "
            "cannot give the solution or its error."
        )
    return paths


def _sampler(
    diffusion: Diffusion, approximation: Approximation | None, fineness: Any
) -> PathSampler:
    guide = None if approximation is None else partial(value_and_gradient, approximation)
    return PathSampler(diffusion, guide, fineness, antithetic=diffusion.form.domain.unbounded)


@partial(jax.jit, static_argnums=0)
def _advance(
    diffusion: Diffusion,
    approximation: Approximation | None,
    paths: Paths,
    fineness: Any,
    seed: Any,
) -> Paths:
    sampler = _sampler(diffusion, approximation, fineness)
    return sampler.advance(paths, _STEPS_PER_ROUND, jax.random.key(seed))


@partial(jax.jit, static_argnums=0)
def _follow_and_finish(
    diffusion: Diffusion,
    approximation: Approximation | None,
    starts: Queries,
    fineness: Any,
    seed: Any,
) -> Array:
    sampler = _sampler(diffusion, approximation, fineness)
    paths = sampler.advance(
        sampler.start(starts), diffusion.steps * fineness, jax.random.key(~seed)
    )
    return jnp.asarray(_finish(diffusion, approximation, paths, fineness, seed))


@partial(jax.jit, static_argnums=0)
def _finish(
    diffusion: Diffusion,
    approximation: Approximation | None,
    paths: Paths,
    fineness: Any,
    seed: Any,
) -> Array:
    """Return (2, B), as `sample_paths` does, from paths that have ended."""
    form, sampler = diffusion.form, _sampler(diffusion, approximation, fineness)
    inner, weight = sampler.inner_points(paths, jax.random.key(seed))
    end = paths.now
    if form.boundary is not None:
        end = end._replace(points=jnp.clip(end.points, *form.domain.side))
    end_weights = {"boundary": paths.exit_weight, "initial": paths.weight * (end.elapsed <= 0)}
    data = sum(
        _weighted(end_weight, diffusion.evaluator(end).scalar(getattr(form, name)))
        for name, end_weight in end_weights.items()
        if getattr(form, name) is not None
    )
    if approximation is None:
        plain = data + _weighted(weight, diffusion.evaluator(inner).scalar(form.lower_order))
        return jnp.stack([plain, plain])
    with jax.default_matmul_precision("highest"):  # a GPU would round products to ten bits
        value, gradient, operator = approximation.derivatives(diffusion, inner)
    evaluate = diffusion.evaluator(inner, value, gradient)
    terms = evaluate.scalar(form.lower_order)
    linear = evaluate.scalar(form.reaction) * value + jnp.sum(
        evaluate.vector(form.drift) * gradient, 1
    )
    misfit = data - _weighted(sum(end_weights.values()), approximation(end))
    return jnp.stack(
        [misfit + _weighted(weight, operator + terms), data + _weighted(weight, terms - linear)]
    )


def _weighted(weight: Any, values: Array) -> Array:
    return jnp.where(weight == 0, 0, weight * values)
