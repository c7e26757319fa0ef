"""Checking arrays of numbers, and writing `.npz` archives a batch at a time."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from kacflow import limits
from kacflow.errors import InputError


def write_npz(
    path: Path,
    fixed: Mapping[str, np.ndarray],
    batches: Iterable[Mapping[str, np.ndarray]] = (),
    count: int = 0,
) -> None:
    """Write an archive of arrays, without holding all their rows in memory.

    Args:
        path: The file to write.
        fixed: Arrays that are complete.
        batches: Successive rows of further arrays.
        count: The number of rows in all the batches together.
    """
    # numpy.savez takes names as keywords, so it cannot write a field that is called "file".
    with zipfile.ZipFile(path, "w") as archive, ExitStack() as spools:

        def entry(name: str) -> IO[bytes]:
            return archive.open(f"{name}.npy", "w", force_zip64=True)

        def save(name: str, values: np.ndarray) -> None:
            stored = _as_strings(name, values) if values.dtype == object else values
            with entry(name) as stream:
                np.save(stream, stored, allow_pickle=False)

        for name, values in fixed.items():
            save(name, values)
        texts: dict[str, list[np.ndarray]] = {}  # their width is known only at the end
        # An archive takes one entry at a time. The largest goes straight in, and the others wait.
        streams: dict[str, IO[bytes]] = {}
        for batch in batches:
            for name in sorted(batch, key=lambda name: -batch[name].nbytes):
                if batch[name].dtype == object:
                    texts.setdefault(name, []).append(batch[name])
                    continue
                if name not in streams:
                    streams[name] = spools.enter_context(
                        tempfile.TemporaryFile(dir=path.parent) if streams else entry(name)  # noqa: SIM115
                    )
                    header = {
                        "descr": npy.dtype_to_descr(batch[name].dtype),
                        "fortran_order": False,
                    }
                    npy.write_array_header_1_0(
                        streams[name], header | {"shape": (count, *batch[name].shape[1:])}
                    )
                content = np.ascontiguousarray(batch[name]).view(np.uint8)
                streams[name].write(content.ravel().data)
        for index, (name, spool) in enumerate(streams.items()):
            if index:
                spool.seek(0)
                with entry(name) as stream:
                    shutil.copyfileobj(spool, stream)
            spool.close()
        for name, pieces in texts.items():
            save(name, np.concatenate(pieces))


def _as_strings(name: str, texts: np.ndarray) -> np.ndarray:
    """Convert text to NumPy's strings, which each take as much room as the longest."""
    if 4 * texts.size * max(map(len, texts.flat), default=0) > limits.ARRAY_BYTES:
        raise InputError(
            f"The text in '{name}' is past the limit of {limits.ARRAY_BYTES // 2**30} GiB for an "
            "array. Write a .csv file."
        )
    return texts.astype(str)


def real_array(values: object, location: str, first_row: int = 0) -> np.ndarray:
    """Return `values` in float64, or raise `InputError` unless all are finite and real.

    The message names `location`, and counts rows from `first_row`.
    """
    try:
        array = np.asarray(values)
    except InputError:
        raise
    except ValueError as fault:
        raise InputError(f"{location} is not a rectangular array of numbers.") from fault
    if array.dtype.kind not in "biuf":
        raise InputError(f"{location} must hold real numbers, and holds {array.dtype.name}.")
    if array.size == 0:
        raise InputError(f"{location} is empty.")
    finite = np.isfinite(array)
    if not finite.all():
        index = [int(i) for i in np.unravel_index(np.argmin(finite), array.shape)]
        kind = "NaN" if np.isnan(array[tuple(index)]) else "an infinite value"
        index[:1] = [first_row + row for row in index[:1]]
        cause = " That is a gap, or the file's fill value." * (kind == "NaN")
        where = f" at index {index}" if index else ""
        raise InputError(f"{location} has {kind}{where}.{cause}")
    return array.astype(float, copy=False)
