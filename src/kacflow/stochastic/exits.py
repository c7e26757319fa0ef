"""Following Brownian motion, whose generator is the Laplacian, until it leaves [-1, 1]^d."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import particles as defaults
from kacflow.geometry.box import Box
from kacflow.stochastic.boundaries import Absorb, BrownianBridge
from kacflow.stochastic.distance import BoxDistance, box_distance
from kacflow.stochastic.particles import ParticleState
from kacflow.stochastic.process import Coefficients, ConstantProcess
from kacflow.stochastic.sampler import Sampler

_BATCH_COORDINATES = 2**13
_STEPS_PER_ROUND = 8


class ExitPaths(NamedTuple):
    """M paths: where and when each left, and one point on it, at a uniformly random time.

    So exit_time·f(interior_point) estimates the integral of f along a path.
    """

    exit_points: np.ndarray  # (M, d)
    exit_times: np.ndarray  # (M,)
    interior_points: np.ndarray  # (M, d)
    interior_times: np.ndarray  # (M,)


class _Progress(NamedTuple):
    """Paths under way. The source is one, so a particle accumulates its own age."""

    particles: ParticleState
    interior_points: Array
    interior_times: Array


def sample_exit_paths(starts: np.ndarray, seed: int) -> ExitPaths:
    """Follow one path from each of `starts` (M, d), with steps that shorten near the boundary.

    A few paths take many times the mean number of steps. So they advance in rounds, and those that
    are left are packed into batches of one size, which is compiled once.
    """
    count, dimensions = starts.shape
    size = max(1, _BATCH_COORDINATES // dimensions)
    points, zeros = starts.astype(np.float32), np.zeros(count, np.float32)
    columns = [points, zeros + 1, zeros, points.copy(), zeros.copy()]
    rng = np.random.default_rng(seed)
    with jax.enable_x64(False):
        while len(alive := np.flatnonzero(columns[1])):
            for first in range(0, len(alive), size):
                rows = alive[first : first + size]
                batch: list[Any] = [column[np.resize(rows, size)] for column in columns]
                progress = _Progress(ParticleState(*batch[:3]), *batch[3:])
                advanced = _advance(progress, rng.integers(2**32, dtype=np.uint32))
                for column, values in zip(columns, jax.tree.leaves(advanced), strict=True):
                    column[rows] = np.asarray(values)[: len(rows)]
    ends, _, ages, interior_points, interior_times = (column.astype(float) for column in columns)
    return ExitPaths(ends.clip(-1, 1), ages, interior_points, interior_times)


@lru_cache(maxsize=4)
def _cube(dimensions: int) -> BoxDistance:
    axes = tuple(f"x[{index}]" for index in range(dimensions))
    return box_distance(Box(axes, np.tile([-1.0, 1.0], (dimensions, 1))))


@jax.jit
def _advance(progress: _Progress, seed: Array) -> _Progress:
    """Take one round of steps."""
    cube = _cube(progress.interior_points.shape[1])
    # Steps are short beside the distance to the nearest side, so they seldom meet a second one.
    boundary = BrownianBridge(cube, lambda contact: [(True, Absorb())], max_contacts=1)
    sampler = Sampler(ConstantProcess(Coefficients(diffusivity=1.0, source=1.0)), (boundary,))
    keys = jax.random.split(jax.random.key(seed), (_STEPS_PER_ROUND, 2))
    return jax.lax.scan(partial(_step, sampler, cube), progress, keys)[0]


def _step(
    sampler: Sampler, cube: BoxDistance, progress: _Progress, keys: Array
) -> tuple[_Progress, None]:
    before = progress.particles
    min_sigma = defaults.MIN_SIGMA_TIMES_DIMENSIONS / before.position.shape[1]
    distance = cube.distances(before.position).min(axis=1)
    sigma = jnp.maximum(distance / defaults.SIGMAS_TO_BOUNDARY, min_sigma)
    after = sampler.step(before, before.accumulated, sigma**2 / 2, keys[0])
    # Reservoir sampling: a uniform time so far replaces the kept one if it falls in this step.
    time = after.accumulated * (1 - jax.random.uniform(keys[1], distance.shape))
    in_step = time > before.accumulated
    interior_points = jnp.where(in_step[:, None], before.position, progress.interior_points)
    return _Progress(
        after, interior_points, jnp.where(in_step, time, progress.interior_times)
    ), None
