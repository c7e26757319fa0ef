"""Solved trajectories as training data, in numbers of order one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import numpy as np

from kacflow.data.generate import SolvedBatch
from kacflow.data.pilot import PilotStudy
from kacflow.methods.method import OperatorTask
from kacflow.models.scales import Scales
from kacflow.networks.layers import Weights
from kacflow.problem.problem import Problem

_REST_SNAPSHOTS = 2  # frames after the first
_MAX_BYTES = 600 * 2**20


@dataclass(frozen=True, eq=False)
class TrainingSet:
    channels: np.ndarray  # (N, channels, *grid)
    numbers: np.ndarray  # (N, numbers)
    times: np.ndarray  # (N, frames), in [0, 1]
    values: np.ndarray  # (N, frames, fields, *grid)

    @classmethod
    def from_batches(
        cls, batches: Iterable[SolvedBatch], survey: PilotStudy, scales: Scales
    ) -> "TrainingSet":
        def encoded(batch: SolvedBatch) -> list[np.ndarray]:
            dimensions = len(survey.shape)
            parts = (
                scales.encode(batch.inputs.channels(survey.shape), dimensions),
                scales.encode_parameters(scales.parameter_matrix(batch.inputs)),
                np.tile(scales.encode_times(batch.times), (batch.inputs.count, 1)),
                scales.encode(batch.solution.sample(survey.shape).coefficients, dimensions),
            )
            return [part.astype(np.float32) for part in parts]

        return cls(*map(np.concatenate, zip(*map(encoded, batches), strict=True)))

    def __add__(self, other: "TrainingSet") -> "TrainingSet":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return TrainingSet(*map(np.concatenate, pairs))


class InputPool(eqx.Module):
    """Encoded inputs with no solutions, for the methods that need none."""

    channels: Weights
    numbers: Weights
    unscaled: Weights  # the numbers, in physical units

    @classmethod
    def sample(cls, task: OperatorTask) -> "InputPool":
        survey = task.pilot
        inputs = survey.sample(int(np.clip(2**21 // math.prod(survey.shape), 256, 8192)), task.rng)
        channels = task.scales.encode(inputs.channels(survey.shape), len(survey.shape))
        return cls(
            *(
                part.astype(np.float32)
                for part in (
                    channels,
                    task.scales.encode_parameters(inputs.numbers()),
                    inputs.numbers(),
                )
            )
        )

    def physical_values(
        self, problem: Problem, scales: Scales, member: Any, channels: Any, time: Any
    ) -> dict[Any, Any]:
        """Values by name, that broadcast against (B, *points)."""
        column, names = (-1, *[1] * (channels.ndim - 2)), (*problem.fields, *problem.coefficients)
        values = {
            name: scales.shifts[i] + scales.magnitudes[i] * channels[:, i]
            for i, name in enumerate(names)
        }
        values |= {
            name: self.unscaled[member, i].reshape(column)
            for i, name in enumerate(problem.scalar_inputs)
        }
        return values | {"t": (scales.start_time + scales.duration * time).reshape(column)}


def max_trajectories_in_memory(survey: PilotStudy, frames: int) -> int:
    return _MAX_BYTES // (4 * frames * len(survey.problem.fields) * math.prod(survey.shape))


def snapshot_norms(values: np.ndarray) -> np.ndarray:
    """(N, frames). A frame that has all but vanished is not chased into the rounding."""
    rows = values.reshape(*values.shape[:2], -1)
    sizes = np.sqrt(np.einsum("nfv,nfv->nf", rows, rows))
    largest = sizes.max(axis=1, keepdims=True)
    # Nor are those of a field that rests at zero until a load is switched on.
    resting = np.maximum.accumulate(sizes, axis=1) < 1e-4 * largest
    resting &= resting[:, : 1 + _REST_SNAPSHOTS].sum(axis=1, keepdims=True) > _REST_SNAPSHOTS
    return np.asarray(np.where(resting, largest, sizes) + 1e-4 * largest + 1e-12)
