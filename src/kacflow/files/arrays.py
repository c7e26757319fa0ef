"""NumPy's own files. Pickled objects are refused, never loaded."""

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
