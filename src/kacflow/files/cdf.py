"""NetCDF's classic formats: CDF-1, CDF-2 and CDF-5. SciPy reads only the first two."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from kacflow import limits

SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_TYPES = dict(enumerate(("i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"), 1))


@dataclass(frozen=True, eq=False)
class NetCDFVariable:
    """One variable of a NetCDF or HDF5 file, with its values as they are stored."""

    name: str
    dimensions: tuple[str, ...]
    attributes: dict[str, Any]
    values: np.ndarray  # a view of the file


@dataclass(frozen=True)
class _HeaderReader:
    """Reads the parts of a header, each of which is big-endian and padded to four bytes."""

    stream: IO[bytes]
    count_bytes: int

    def read_padded(self, size: int) -> bytes:
        if (
            size > limits.PROBLEM_FILE_BYTES
            or len(part := self.stream.read(size + -size % 4)) < size
        ):
            raise ValueError("its header is broken")
        return part[:size]

    def read_int(self, size: int = 0) -> int:
        return int.from_bytes(self.read_padded(size or self.count_bytes), "big")

    def dtype(self) -> np.dtype:
        return np.dtype(">" + _TYPES[self.read_int(4)])

    def count(self) -> int:
        if (count := self.read_int()) > limits.ARRAYS:
            raise ValueError(f"it lists more entries than the limit of {limits.ARRAYS}")
        return count

    def names(self) -> Iterator[str]:
        """Yield the name of each entry of a list. The caller reads the rest of the entry."""
        self.read_padded(4)  # the kind of list
        return (self.read_padded(self.read_int()).decode() for _ in range(self.count()))

    def attributes(self) -> dict[str, Any]:
        result = {}
        for name in self.names():
            dtype = self.dtype()
            content = self.read_padded(self.read_int() * dtype.itemsize)
            result[name] = content if dtype.kind == "S" else np.frombuffer(content, dtype)
        return result


def read_variables(path: Path) -> list[NetCDFVariable]:
    """Return the variables that are not empty, as views of the memory-mapped file.

    Raises `ValueError` if the header is broken or the file is cut short.
    """
    with path.open("rb") as stream:
        version = stream.read(4)[3]
        header = _HeaderReader(stream, 8 if version == 5 else 4)
        records = header.read_int()
        dimensions = [(name, header.read_int()) for name in header.names()]
        header.attributes()
        entries = []
        for name in header.names():
            axes = [dimensions[header.read_int()] for _ in range(header.count())]
            attributes = header.attributes()
            dtype = header.dtype()
            header.read_int()  # its size, which follows from its shape
            start = header.read_int(4 if version == 1 else 8)
            entries.append((name, axes, attributes, dtype, start))
    # Variables along the unlimited dimension, whose length is written as 0, take turns by record.
    slabs = [
        dtype.itemsize * math.prod(size for _, size in axes[1:])
        for _, axes, _, dtype, _ in entries
        if axes and not axes[0][1]
    ]
    record_bytes = sum(slab + -slab % 4 * (len(slabs) > 1) for slab in slabs)
    content = np.memmap(path, mode="r")
    variables = []
    for name, axes, attributes, dtype, start in entries:
        shape = tuple(size or records for _, size in axes)
        strides = [dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape))]
        if axes and not axes[0][1]:
            strides[0] = record_bytes
        end = start + dtype.itemsize + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
        if not math.prod(shape):
            continue
        if end > len(content):
            raise ValueError(f"it is cut short within '{name}'")
        values = np.ndarray(shape, dtype, content, start, strides)
        variables.append(NetCDFVariable(name, tuple(axis for axis, _ in axes), attributes, values))
    return variables
