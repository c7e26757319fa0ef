"""Writing results a few inputs at a time, so that memory does not grow with their number."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from kacflow.files.arrays import write_npz
from kacflow.files.dimensions import SAMPLE_DIM, DimensionedArrays
from kacflow.files.tables.table import append_rows

_CHUNK_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class WriteJob:
    destination: Path
    temp_path: Path
    first: DimensionedArrays
    rest: Iterator[DimensionedArrays]
    count: int

    def parts(self) -> Iterator[tuple[int, DimensionedArrays]]:
        """Each with the index of its first input."""
        done = 0
        for part in chain([self.first], self.rest):
            yield done, part
            done += part.sizes.get(SAMPLE_DIM, 1)


def to_npz(job: WriteJob) -> None:
    rows = (part.per_sample() for _, part in job.parts())
    write_npz(job.temp_path, job.first.per_sample(False), rows, job.count)


def to_csv(job: WriteJob) -> None:
    """A row for each input, time and point."""
    for done, part in job.parts():
        written = {name: part.verbatim.get(name, (name, part[name])) for name in part}
        columns = {name: part.broadcast(name, own[1]) for name, own in written.items() if own}
        shape = tuple(part.sizes.values())
        if SAMPLE_DIM in part.sizes:
            numbers = done + np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1))
            columns = {SAMPLE_DIM: np.broadcast_to(numbers, shape)} | columns
        headings = [(written.get(name) or (name,))[0] for name in columns]
        for first in range(0, math.prod(shape), _CHUNK_ROWS):
            rows = slice(first, first + _CHUNK_ROWS)
            some = {name: values.flat[rows] for name, values in columns.items()}
            append_rows(job.temp_path, some, headings)


def to_netcdf(job: WriteJob) -> None:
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
        for done, part in job.parts():
            for name, values in part.per_sample().items():
                file[name][done : done + len(values)] = values
