"""NumPy's own files. Pickled objects are refused, never loaded."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.lazy import Index, LazyArray, wrap_read_errors


def open_npz(path: Path) -> dict[str, LazyArray]:
    with wrap_read_errors(path, ".npz file of arrays"):
        archive = zipfile.ZipFile(path)
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        return {
            name: _lazy_npy(f"'{name}' in {path}", partial(archive.open, member))
            for name, member in members.items()
        }


def open_npy(path: Path) -> dict[str, LazyArray]:
    with wrap_read_errors(path, ".npy file"):
        return {path.stem: _lazy_npy(str(path), lambda: path.open("rb"))}


def _lazy_npy(place: str, opened: Callable[[], IO[bytes]]) -> LazyArray:
    with opened() as stream:
        first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        (shape, by_columns, dtype), start = read_header(stream), stream.tell()
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    kept_open = cache(opened)  # in an archive, a fresh stream would have to read up to each row

    def read_whole(index: Index) -> np.ndarray:
        with opened() as stream:
            return npy.read_array(stream, allow_pickle=False)

    whole = LazyArray(place, shape, read_whole, dtype.itemsize).cached()

    def read(index: Index) -> np.ndarray:
        if by_columns or not shape or len(rows := range(shape[0])[index[0]]) == shape[0]:
            return whole[index]
        row_bytes = dtype.itemsize * math.prod(shape[1:])
        kept_open().seek(start + rows.start * row_bytes)
        values = np.frombuffer(kept_open().read(len(rows) * row_bytes), dtype)
        return values.reshape(len(rows), *shape[1:])[(slice(None), *index[1:])]

    return LazyArray(place, shape, read, dtype.itemsize)


def write_npz(
    path: Path,
    fixed: Mapping[str, np.ndarray],
    parts: Iterable[Mapping[str, np.ndarray]] = (),
    count: int = 0,
) -> None:
    """`parts` hold successive rows of further arrays, which have `count` rows in the end."""
    # numpy.savez takes names as keywords, so it cannot write a field that is called "file".
    with zipfile.ZipFile(path, "w") as archive, ExitStack() as spools:

        def member(name: str) -> IO[bytes]:
            return archive.open(f"{name}.npy", "w", force_zip64=True)

        def save(name: str, values: np.ndarray) -> None:
            with member(name) as stream:
                np.save(
                    stream, _as_strings(name, values) if values.dtype == object else values, False
                )

        for name, values in fixed.items():
            save(name, values)
        texts: dict[str, list[np.ndarray]] = {}  # their width is known only at the end
        # An archive takes one member at a time. The largest goes straight in, and the others wait.
        streams: dict[str, IO[bytes]] = {}
        for part in parts:
            for name in sorted(part, key=lambda name: -part[name].nbytes):
                if part[name].dtype == object:
                    texts.setdefault(name, []).append(part[name])
                    continue
                if name not in streams:
                    streams[name] = spools.enter_context(
                        tempfile.TemporaryFile(dir=path.parent) if streams else member(name)  # noqa: SIM115
                    )
                    header = {"descr": npy.dtype_to_descr(part[name].dtype), "fortran_order": False}
                    npy.write_array_header_1_0(
                        streams[name], header | {"shape": (count, *part[name].shape[1:])}
                    )
                streams[name].write(np.ascontiguousarray(part[name]).view(np.uint8).ravel().data)
        for index, (name, spool) in enumerate(streams.items()):
            if index:
                spool.seek(0)
                with member(name) as stream:
                    shutil.copyfileobj(spool, stream)
            spool.close()
        for name, pieces in texts.items():
            save(name, np.concatenate(pieces))


def _as_strings(name: str, texts: np.ndarray) -> np.ndarray:
    """NumPy gives each as much room as the longest."""
    if 4 * texts.size * max(map(len, texts.flat), default=0) > limits.ARRAY_BYTES:
        raise InputError(
            f"The text in '{name}' is past the limit of {limits.ARRAY_BYTES // 2**30} GiB for an "
            "array. Write a .csv file."
        )
    return texts.astype(str)


def real_array(values: object, place: str, first: int = 0) -> np.ndarray:
    """`values` in float64, provided that each is a finite real number. Rows count from `first`."""
    try:
        array = np.asarray(values)
    except InputError:
        raise
    except ValueError as fault:
        raise InputError(f"{place} is not a rectangular array of numbers.") from fault
    if array.dtype.kind not in "biuf":
        raise InputError(f"{place} must hold real numbers, and holds {array.dtype.name}.")
    if array.size == 0:
        raise InputError(f"{place} is empty.")
    finite = np.isfinite(array)
    if not finite.all():
        index = [int(i) for i in np.unravel_index(np.argmin(finite), array.shape)]
        kind = "NaN" if np.isnan(array[tuple(index)]) else "an infinite value"
        index[:1] = [first + row for row in index[:1]]
        cause = " That is a gap, or the file's fill value." * (kind == "NaN")
        raise InputError(f"{place} has {kind}" + (f" at index {index}." if index else ".") + cause)
    return array.astype(float, copy=False)
