"""Solved samples: what passes from a solver, or the user's files, to a method or an estimator."""

from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from kacflow.inputs.batch import Inputs
from kacflow.spaces.field import Field
from kacflow.spaces.grid import Shape


@dataclass(frozen=True, eq=False)
class SolvedBatch:
    """Samples of the family, and their solutions at times that they share, in physical units."""

    inputs: Inputs
    times: np.ndarray  # (times,)
    solution: Field  # (N, times, fields)

    def __getitem__(self, rows: slice | np.ndarray) -> "SolvedBatch":
        return SolvedBatch(self.inputs[rows], self.times, self.solution[rows])

    def pack(
        self, shape: Shape, shifts: tuple[float, ...], magnitudes: tuple[float, ...]
    ) -> "PackedBatch":
        """Return the solutions at the nodes of `shape`, normalised for each field, in float32."""
        sampled, column = self.solution.sample(shape), (-1, *[1] * len(shape))
        values = sampled.coefficients - np.reshape(shifts, column)
        values = (values / np.reshape(magnitudes, column)).astype(np.float32)
        normalised = sampled.with_coefficients(values)
        return PackedBatch(self.inputs, self.times, normalised, shifts, magnitudes)


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """A solved batch in half the memory: u = shift + magnitude·normalised, for each field.

    Without the shift, float32 would lose a millikelvin beside 300 K.
    """

    inputs: Inputs
    times: np.ndarray  # (times,)
    normalised: Field  # (N, times, fields), in float32
    shifts: tuple[float, ...]
    magnitudes: tuple[float, ...]

    def unpack(self) -> SolvedBatch:
        """Return the batch in physical units."""
        column = (-1, *[1] * len(self.normalised.shape))
        values = self.normalised.coefficients * np.reshape(self.magnitudes, column)
        solution = self.normalised.with_coefficients(values + np.reshape(self.shifts, column))
        return SolvedBatch(self.inputs, self.times, solution)

    def pack(
        self, shape: Shape, shifts: tuple[float, ...], magnitudes: tuple[float, ...]
    ) -> "PackedBatch":
        """Return the batch packed in this way, which is itself if it already is."""
        if (shape, shifts, magnitudes) == (self.normalised.shape, self.shifts, self.magnitudes):
            return self
        return self.unpack().pack(shape, shifts, magnitudes)


Batch = TypeVar("Batch", SolvedBatch, PackedBatch)


@dataclass(frozen=True, eq=False)
class Dataset(Generic[Batch]):
    """Solved samples, and where they came from.

    A training set is packed. Sets that measure an error keep the solver's own mesh and precision.

    Attributes:
        batches: Each has its own times, and all have equally many.
        discretisation_error: The solver's estimated RMS error at the pilot study's times, as
            (times, fields). A calibration set has the outputs' too, as further fields. The user's
            own solutions are taken as exact.
        provenance: The solver and its resolution, as `result.json` has them. `solver` is None for
            the user's own solutions.
        typical_variation: If it is given, (times, fields), the error is that in a solution which
            varies by so much, and `variation_factor` scales it to any other.
    """

    batches: list[Batch]
    discretisation_error: np.ndarray
    provenance: dict[str, Any]
    typical_variation: np.ndarray | None = None

    @property
    def count(self) -> int:
        """The number of samples."""
        return sum(batch.inputs.count for batch in self.batches)

    @property
    def snapshot_count(self) -> int:
        """The number of snapshots of all the samples together."""
        return sum(batch.inputs.count * len(batch.times) for batch in self.batches)

    def __add__(self, other: "Dataset[Batch]") -> "Dataset[Batch]":
        """Join two sets from the same source."""
        return replace(self, batches=self.batches + other.batches)
