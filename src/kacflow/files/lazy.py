"""An array that stays in its file until a part of it is asked for."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.errors import InputError

Index = tuple[slice, ...]


@contextmanager
def wrap_read_errors(source: object, kind: str) -> Iterator[None]:
    """Turn any failure within into an `InputError`: `source` is not a readable `kind` of file."""
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as fault:
        raise InputError(f"Cannot read {source}: {fault.strerror}.") from fault
    except Exception as fault:  # each library raises whatever its parsing happens to meet
        raise InputError(f"{source} is not a readable {kind}: {fault}") from fault


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array that is read from its file when it is indexed, with one slice for each axis.

    Attributes:
        location: Where it is, for messages.
        shape: Its shape.
        read: A function from such an index to the values.
        itemsize: The bytes of one stored value.
    """

    location: str
    shape: tuple[int, ...]
    read: Callable[[Index], Any]
    itemsize: int = 8

    def check_stream_size(self) -> None:
        """Raise `InputError` if the array is too large even to be read in parts."""
        self._check_size(self.shape, limits.STREAMED_BYTES)

    def _check_size(self, shape: tuple[int, ...], max_bytes: int) -> None:
        if (size := max(8, self.itemsize) * math.prod(shape)) > max_bytes:
            raise InputError(
                f"{self.location} has shape {self.shape}, and would take {size / 2**30:.1f} GiB, "
                f"past the limit of {max_bytes // 2**30} GiB."
            )

    def __getitem__(self, index: Index) -> np.ndarray:
        parts = zip(self.shape, index, strict=True)
        self._check_size(tuple(len(range(size)[part]) for size, part in parts), limits.ARRAY_BYTES)
        with wrap_read_errors(self.location, "array"):
            return np.asarray(self.read(index))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[(slice(None),) * len(self.shape)], dtype)

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "LazyArray":
        """Return a lazy array that applies `change` to each part as it is read."""
        return replace(self, read=lambda index: change(np.asarray(self.read(index))))

    def reshape(self, shape: tuple[int, ...]) -> "LazyArray":
        """Return a lazy array of this `shape`, which may differ only by axes of length one."""

        def read(index: Index) -> np.ndarray:
            parts = iter(part for part, size in zip(index, shape, strict=True) if size != 1)
            values = self[tuple(slice(None) if size == 1 else next(parts) for size in self.shape)]
            lengths = [len(range(size)[part]) for size, part in zip(shape, index, strict=True)]
            return values.reshape(lengths)

        return replace(self, shape=shape, read=read)

    def cached(self) -> "LazyArray":
        """Return a lazy array that reads all of this one once, for a format that has no parts."""
        loaded: list[np.ndarray] = []

        def read(index: Index) -> np.ndarray:
            loaded[:] = loaded or [np.asarray(self)]
            return loaded[0][index]

        return LazyArray(self.location, self.shape, read, self.itemsize)
