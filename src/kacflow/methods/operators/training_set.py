"""A dataset as the arrays that a loss reads: normalised, in float32, on the surrogate's grid."""

import math
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import numpy as np

from kacflow.data.dataset import Dataset, PackedBatch, SolvedBatch
from kacflow.defaults import regression as defaults
from kacflow.methods.operators.method import OperatorTask
from kacflow.models.scales import Scales
from kacflow.networks.layers import Weights
from kacflow.problem.problem import Problem


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Samples and their solutions, in numbers of order one."""

    channels: np.ndarray  # (N, channels, *grid)
    numbers: np.ndarray  # (N, numbers): the scalar parameters, and then the histories
    times: np.ndarray  # (N, snapshots), in [0, 1]
    values: np.ndarray  # (N, snapshots, fields, *grid)

    @classmethod
    def from_dataset(cls, dataset: Dataset[PackedBatch], task: OperatorTask) -> "TrainingSet":
        """Encode a dataset with the task's scales, on its grid."""
        scales, shape = task.scales, task.pilot.shape

        def encode(batch: PackedBatch) -> list[np.ndarray]:
            parts = (
                scales.encode(batch.inputs.channels(shape), len(shape)),
                scales.encode_parameters(scales.parameter_matrix(batch.inputs)),
                np.tile(scales.encode_times(batch.times), (batch.inputs.count, 1)),
                pack_batch(batch, task).normalised.coefficients,
            )
            return [part.astype(np.float32, copy=False) for part in parts]

        return cls(*map(np.concatenate, zip(*map(encode, dataset.batches), strict=True)))


def pack_batch(batch: SolvedBatch | PackedBatch, task: OperatorTask) -> PackedBatch:
    """Pack a batch on the task's grid with its scales, so that training reads it as it is."""
    scales, fields = task.scales, slice(task.scales.num_fields)
    return batch.pack(task.pilot.shape, scales.shifts[fields], scales.magnitudes[fields])


class InputPool(eqx.Module):
    """Encoded inputs with no solutions, for the methods that need none."""

    channels: Weights  # (N, channels, *grid)
    numbers: Weights  # (N, numbers)
    unscaled: Weights  # the numbers, in physical units

    @classmethod
    def sample(cls, task: OperatorTask, group_size: int = 1) -> "InputPool":
        """Sample the family on the task's grid. A group shares its scalar parameters."""
        shape = task.pilot.shape
        count = int(np.clip(defaults.POOL_VALUES // math.prod(shape), *defaults.POOL_SAMPLES))
        inputs = task.pilot.sample(max(count, group_size), task.rng, group_size)
        channels = task.scales.encode(inputs.channels(shape), len(shape))
        parts = (
            channels,
            task.scales.encode_parameters(inputs.scalar_parameters()),
            inputs.scalar_parameters(),
        )
        return cls(*(part.astype(np.float32) for part in parts))

    def physical_values(
        self, problem: Problem, scales: Scales, samples: Any, channels: Any, time: Any
    ) -> dict[Any, Any]:
        """Return the values that the equations name, which broadcast against (B, *points).

        Args:
            problem: It gives the names.
            scales: Those that encoded the pool.
            samples: The B rows of the pool whose scalar parameters to take.
            channels: Encoded fields and coefficients, as (B, channels, *points).
            time: Encoded, as (B,) or (1,).
        """
        column = (-1, *[1] * (channels.ndim - 2))
        values = {
            name: scales.shifts[i] + scales.magnitudes[i] * channels[:, i]
            for i, name in enumerate((*problem.fields, *problem.coefficients))
        }
        values |= {
            name: self.unscaled[samples, i].reshape(column)
            for i, name in enumerate(problem.scalar_inputs)
        }
        return values | {"t": (scales.start_time + scales.duration * time).reshape(column)}


def snapshot_norms(values: np.ndarray) -> np.ndarray:
    """Return the norms (N, snapshots) that divide the errors of (N, snapshots, ...) in a loss.

    They have a floor, so that a snapshot that has all but vanished is not chased into the rounding.
    A field that rests at zero until a load is switched on takes its largest norm meanwhile.
    """
    rows = values.reshape(*values.shape[:2], -1)
    norms = np.sqrt(np.einsum("nfv,nfv->nf", rows, rows))
    largest = norms.max(axis=1, keepdims=True)
    floor = defaults.NORM_FLOOR * largest
    resting = np.maximum.accumulate(norms, axis=1) < floor
    early = resting[:, : 1 + defaults.REST_SNAPSHOTS]
    resting &= early.sum(axis=1, keepdims=True) > defaults.REST_SNAPSHOTS
    return np.asarray(np.where(resting, largest, norms) + floor + 1e-12)
