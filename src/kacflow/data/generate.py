"""Solving many samples of a family at one tuned resolution."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from kacflow.data.dataset import Batch, Dataset, SolvedBatch
from kacflow.data.pilot import PilotStudy, TunedSolver
from kacflow.defaults import pilot as defaults
from kacflow.devices import broadcast_scalar, distributed_map
from kacflow.inputs.batch import Inputs
from kacflow.solvers.refine import refine
from kacflow.spaces.field import Field, Space

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleQuota:
    """How many samples to solve: `count`, or as few as `min_count` once the deadline has passed."""

    count: int
    min_count: int
    deadline: float  # on the monotonic clock


def solve_family(
    pilot: PilotStudy,
    tuned: TunedSolver,
    sample_times: Callable[[Inputs, np.random.Generator], np.ndarray],
    quota: SampleQuota,
    rng: np.random.Generator,
) -> Iterator[SolvedBatch]:
    """Sample the family and solve it, in whole batches, on every core and process.

    Args:
        pilot: It gives the grid of the samples.
        tuned: The solver and its resolution.
        sample_times: Returns the snapshot times of a batch.
        quota: The count is rounded up to whole batches.
        rng: It spawns a generator for each batch, and its own stream is left as it was.
    """
    size = tuned.group_size
    if size == 1:
        size = tuned.solver.batch_size(tuned.resolution.shape)

    def batches() -> Iterator[tuple[Inputs, np.ndarray]]:
        for index in range(math.ceil(quota.count / size)):
            has_enough = index * size >= quota.min_count
            if has_enough and broadcast_scalar(time.monotonic() > quota.deadline):
                return
            _LOG.info("%d of %d solved", index * size, quota.count)
            (batch_rng,) = rng.spawn(1)
            inputs = pilot.sample(size, batch_rng, tuned.group_size)
            yield inputs, sample_times(inputs, batch_rng)

    solved = distributed_map(lambda batch: [solve_stably(pilot, tuned, *batch)], batches())
    space = Space(pilot.discretisation, tuned.resolution.shape)
    return (SolvedBatch(*batch, Field(space, values)) for batch, (values,) in solved)


def collect_dataset(batches: Iterable[Batch], tuned: TunedSolver) -> Dataset[Batch]:
    """Return the dataset of batches that this solver makes."""
    return Dataset(list(batches), tuned.error, tuned.summary(), tuned.typical_variation)


def solve_stably(
    pilot: PilotStudy, tuned: TunedSolver, inputs: Inputs, times: np.ndarray
) -> np.ndarray:
    """Return a batch's solutions, as (N, times, fields, *shape) at the tuned shape.

    A batch that is harder than the pilot's gets more steps, and then refinement of its own.
    Instability shows as roughness long before it overflows, and more steps then smooth it away.
    """
    solver, resolution = tuned.solver, tuned.resolution
    max_roughness = defaults.MAX_ROUGHNESS_RATIO * pilot.roughness(resolution.shape, times)
    previous = np.array(np.nan)
    for _ in range(defaults.STABILITY_ATTEMPTS):
        solution = solver.march(inputs, times, resolution).solution
        with np.errstate(all="ignore"):
            roughness = solution.second_differences().rms()
            unchanged = np.abs(roughness / previous - 1) < defaults.ROUGHNESS_RTOL
            stable = (roughness <= max_roughness) | unchanged
        if stable.all() or (not solver.scheme.is_spectral and np.isfinite(roughness).all()):
            return solution.coefficients
        resolution = replace(resolution, steps=2 * resolution.steps)
        previous = roughness
    refined = refine(solver, inputs, times, resolution, lambda values: np.array(np.inf), 0)
    return refined.solution.resize(resolution.shape).coefficients
