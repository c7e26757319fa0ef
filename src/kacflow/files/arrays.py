"""Named arrays in `.npz` files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.atomic import staged


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Every array in the file. Pickled objects are refused, never loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= limits.ARRAY_FILE_BYTES:
            with np.load(path, allow_pickle=False) as arrays:
                return {name: np.asarray(arrays[name]) for name in arrays}
    except OSError as fault:
        raise InputError(f"Cannot read {path}: {fault.strerror or fault}.") from fault
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as fault:
        raise InputError(f"{path} is not a readable .npz file of arrays: {fault}") from fault
    raise InputError(
        f"{path} holds {size / 2**30:.1f} GiB of arrays, past the limit of "
        f"{limits.ARRAY_FILE_BYTES // 2**30} GiB. Split it into several files."
    )


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # numpy.savez takes names as keywords, so it cannot write a field that is called "file".
    with staged(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)


def real_array(values: object, place: str) -> np.ndarray:
    """`values` in float64, provided that each is a finite real number."""
    try:
        array = np.asarray(values)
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
        raise InputError(f"{place} has {kind}" + (f" at index {index}." if index else "."))
    return array.astype(float, copy=False)
