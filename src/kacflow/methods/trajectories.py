"""Solved trajectories as training data, in numbers of order one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kacflow.model.scales import Scales
from kacflow.solvers.bulk import Solved
from kacflow.solvers.survey import Survey

_MOST_BYTES = 600 * 2**20


@dataclass(frozen=True, eq=False)
class TrainingSet:
    channels: np.ndarray  # (N, channels, *grid)
    numbers: np.ndarray  # (N, numbers)
    times: np.ndarray  # (N, frames), in [0, 1]
    values: np.ndarray  # (N, frames, fields, *grid)

    @classmethod
    def collect(cls, batches: Iterable[Solved], survey: Survey, scales: Scales) -> "TrainingSet":
        def encoded(batch: Solved) -> list[np.ndarray]:
            dimensions = len(survey.shape)
            parts = (
                scales.encode(batch.inputs.channels(survey.shape), dimensions),
                scales.encode_numbers(batch.inputs.numbers()),
                np.tile(scales.encode_times(batch.times), (batch.inputs.count, 1)),
                scales.encode(survey.space.sample(batch.values, survey.shape), dimensions),
            )
            return [part.astype(np.float32) for part in parts]

        return cls(*map(np.concatenate, zip(*map(encoded, batches), strict=True)))

    def __add__(self, other: "TrainingSet") -> "TrainingSet":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return TrainingSet(*map(np.concatenate, pairs))


def most_in_memory(survey: Survey, frames: int) -> int:
    return _MOST_BYTES // (4 * frames * len(survey.problem.fields) * math.prod(survey.shape))


def frame_sizes(values: np.ndarray) -> np.ndarray:
    """(N, frames). A frame that has all but vanished is not chased into the rounding."""
    rows = values.reshape(*values.shape[:2], -1)
    sizes = np.sqrt(np.einsum("nfv,nfv->nf", rows, rows))
    return np.asarray(sizes + 1e-4 * sizes.max(axis=1, keepdims=True) + 1e-12)
