"""Writing results a batch of samples at a time, so that memory does not grow with their number."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from kacflow.files.arrays import write_npz
from kacflow.files.dimensions import SAMPLE_DIM, DimensionedArrays
from kacflow.files.tables.table import append_rows

_CHUNK_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class WriteJob:
    """What a writer is given.

    Attributes:
        destination: Where the file will end up.
        temp_path: Where to write it.
        first: The first batch, which shows the names, dimensions and types of all.
        rest: The other batches, which can be iterated once.
        count: The number of samples in all the batches together.
    """

    destination: Path
    temp_path: Path
    first: DimensionedArrays
    rest: Iterator[DimensionedArrays]
    count: int

    def batches(self) -> Iterator[tuple[int, DimensionedArrays]]:
        """Yield each batch after the index of its first sample."""
        start = 0
        for batch in chain([self.first], self.rest):
            yield start, batch
            start += batch.sizes.get(SAMPLE_DIM, 1)


def to_npz(job: WriteJob) -> None:
    """Write a NumPy archive, with one entry for each array."""
    rows = (batch.per_sample() for _, batch in job.batches())
    write_npz(job.temp_path, job.first.per_sample(False), rows, job.count)


def to_csv(job: WriteJob) -> None:
    """Write a table, with a row for each sample, time and point."""
    for start, batch in job.batches():
        append_csv(job.temp_path, _without_idle_points(batch), start)


def _without_idle_points(batch: DimensionedArrays) -> DimensionedArrays:
    """Drop the points if no sample varies over them, since each would only repeat its rows."""
    used = {key for name in batch.per_sample() for key in batch.dimensions[name]}
    if not used or not used <= {SAMPLE_DIM, "t"}:
        return batch
    names = (name for name in batch if set(batch.dimensions[name]) <= used)
    kept = DimensionedArrays({name: (batch.dimensions[name], batch[name]) for name in names})
    kept.verbatim = batch.verbatim
    return kept


def append_csv(path: Path, batch: DimensionedArrays, start: int) -> None:
    """Append the rows of a batch, whose first sample has the number `start`."""
    written = {name: batch.verbatim.get(name, (name, batch[name])) for name in batch}
    columns = {name: batch.broadcast(name, column[1]) for name, column in written.items() if column}
    if SAMPLE_DIM in batch.sizes:
        columns = {SAMPLE_DIM: batch.sample_numbers(start)} | columns
    headings = [(written.get(name) or (name,))[0] for name in columns]
    for first in range(0, math.prod(batch.sizes.values()), _CHUNK_ROWS):
        rows = slice(first, first + _CHUNK_ROWS)
        append_rows(path, {name: values.flat[rows] for name, values in columns.items()}, headings)


def to_netcdf(job: WriteJob) -> None:
    """Write a NetCDF 4 file, with named dimensions. Booleans become bytes."""
    import h5netcdf
    import h5py

    first, sizes = job.first, job.first.sizes
    # Through a Python file, a full disk is an error that can be caught. HDF5's own can crash.
    with job.temp_path.open("w+b") as stream, h5netcdf.File(stream, "w") as file:
        file.dimensions = sizes | ({SAMPLE_DIM: job.count} if SAMPLE_DIM in sizes else {})
        for name, values in first.items():
            kind = {"b": "i1", "O": h5py.string_dtype()}.get(values.dtype.kind, values.dtype)
            variable = file.create_variable(
                name.replace("/", " per "), first.dimensions[name], kind
            )
            if SAMPLE_DIM not in first.dimensions[name]:
                variable[...] = values
        for start, batch in job.batches():
            for name, values in batch.per_sample().items():
                file[name][start : start + len(values)] = values
