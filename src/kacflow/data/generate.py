"""Solving many members of a family at one tuned resolution."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from kacflow.data.pilot import PilotStudy, TunedSolver
from kacflow.devices import broadcast_scalar, distributed_map
from kacflow.inputs.batch import Inputs
from kacflow.solvers.refine import refine
from kacflow.spaces.field import Field, Space

_LOG = logging.getLogger(__name__)
_MAX_ROUGHNESS_RATIO = 4.0  # than any of the survey's members


@dataclass(frozen=True, eq=False)
class SolvedBatch:
    """A batch that shares its times."""

    inputs: Inputs
    times: np.ndarray
    solution: Field  # (N, times, fields)

    def __getitem__(self, rows: slice) -> "SolvedBatch":
        return SolvedBatch(self.inputs[rows], self.times, self.solution[rows])


@dataclass(frozen=True)
class SampleQuota:
    """How many to solve. On a machine slower than nominal, the deadline cuts it to `fewest`."""

    count: int
    min_count: int
    deadline: float


def solve_family(
    survey: PilotStudy,
    tuned: TunedSolver,
    draw_times: Callable[[Inputs, np.random.Generator], np.ndarray],
    quota: SampleQuota,
    rng: np.random.Generator,
) -> Iterator[SolvedBatch]:
    size = (
        tuned.group_size
        if tuned.group_size > 1
        else tuned.solver.batch_size(tuned.resolution.shape)
    )

    def batches() -> Iterator[tuple[Inputs, np.ndarray]]:
        for index in range(math.ceil(quota.count / size)):
            if index * size >= quota.min_count and broadcast_scalar(
                time.monotonic() > quota.deadline
            ):
                return
            _LOG.info("%d of %d solved", index * size, quota.count)
            own = rng.spawn(1)[0]
            inputs = survey.sample(size, own, tuned.group_size)
            yield inputs, draw_times(inputs, own)

    solved = distributed_map(lambda batch: [solve_stably(survey, tuned, *batch)], batches())
    space = Space(survey.discretisation, tuned.resolution.shape)
    return (SolvedBatch(*batch, Field(space, values)) for batch, (values,) in solved)


def solve_stably(
    survey: PilotStudy, tuned: TunedSolver, inputs: Inputs, times: np.ndarray
) -> np.ndarray:
    """A member that is harder than the survey's gets more steps, and then refining of its own.

    Instability shows as roughness long before it overflows, and more steps then smooth it away.
    """
    solver, resolution = tuned.solver, tuned.resolution
    usual, before = survey.roughness(resolution.shape, times), np.array(np.nan)
    for _ in range(3):
        solution = solver.march(inputs, times, resolution).solution
        with np.errstate(all="ignore"):
            roughness = solution.second_differences().rms()
            settled = (roughness <= _MAX_ROUGHNESS_RATIO * usual) | (
                np.abs(roughness / before - 1) < 0.1
            )
        if settled.all() or (not solver.scheme.compiles and np.isfinite(roughness).all()):
            return solution.coefficients
        resolution = replace(resolution, steps=2 * resolution.steps)
        before = roughness
    refined = refine(solver, inputs, times, resolution, lambda values: np.array(np.inf), 0)
    return refined.solution.resize(resolution.shape).coefficients
