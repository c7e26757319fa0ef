"""Reading `.npy` and `.npz` files, some rows at a time. Pickled objects are never loaded."""

import math
import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from kacflow.files.columns import Columns
from kacflow.files.lazy import Index, LazyArray, wrap_read_errors


def open_npz(path: Path) -> Columns:
    """Open an archive of arrays. Only their headers are read yet."""
    with wrap_read_errors(path, ".npz file of arrays"):
        archive = zipfile.ZipFile(path)
        entries = {entry.removesuffix(".npy"): entry for entry in archive.namelist()}
        arrays = {
            name: _lazy_npy(f"'{name}' in {path}", partial(archive.open, entry))
            for name, entry in entries.items()
        }
        return Columns(str(path), arrays)


def open_npy(path: Path) -> Columns:
    """Open a file of one array, which takes the file's name."""
    with wrap_read_errors(path, ".npy file"):
        return Columns(str(path), {path.stem: _lazy_npy(str(path), lambda: path.open("rb"))})


def _lazy_npy(location: str, open_stream: Callable[[], IO[bytes]]) -> LazyArray:
    """Return an array that seeks to the rows that are asked for, if it is stored by rows."""
    with open_stream() as stream:
        first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        (shape, fortran_order, dtype), start = read_header(stream), stream.tell()
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    kept_open = cache(
        open_stream
    )  # in an archive, a fresh stream would have to read up to each row

    def read_all(index: Index) -> np.ndarray:
        with open_stream() as stream:
            return npy.read_array(stream, allow_pickle=False)

    full_array = LazyArray(location, shape, read_all, dtype.itemsize).cached()

    def read(index: Index) -> np.ndarray:
        if fortran_order or not shape or len(rows := range(shape[0])[index[0]]) == shape[0]:
            return full_array[index]
        row_bytes = dtype.itemsize * math.prod(shape[1:])
        kept_open().seek(start + rows.start * row_bytes)
        values = np.frombuffer(kept_open().read(len(rows) * row_bytes), dtype)
        return values.reshape(len(rows), *shape[1:])[(slice(None), *index[1:])]

    return LazyArray(location, shape, read, dtype.itemsize)
