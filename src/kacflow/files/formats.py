"""Which reader or writer a file needs, by its suffix."""

from collections.abc import Collection, Iterable
from pathlib import Path

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files import containers, writers
from kacflow.files.arrays import open_npy, open_npz
from kacflow.files.atomic import atomic_write, check_not_inputs, check_writable
from kacflow.files.columns import Columns
from kacflow.files.labelled import LabelledArrays
from kacflow.files.naming import Hints
from kacflow.files.tables.table import read_table
from kacflow.files.tables.workbooks import UNSUPPORTED_WORKBOOKS

_READERS = {
    ".npz": lambda path: Columns(str(path), open_npz(path)),
    ".npy": lambda path: Columns(str(path), open_npy(path)),
    ".mat": containers.open_matlab,
    **dict.fromkeys(
        (".h5", ".hdf5", ".hdf", *containers.NETCDF_SUFFIXES), containers.open_container
    ),
}
_WRITERS = {
    ".npz": writers.to_npz,
    ".csv": writers.to_csv,
    ".nc": writers.to_netcdf,
    ".pvd": writers.to_vtk,
}


def read_columns(path: Path, wanted: Collection[str] = (), hints: Hints | None = None) -> Columns:
    """A file with any other suffix is a table."""
    if path.suffix.lower() in UNSUPPORTED_WORKBOOKS:
        raise InputError(f"Cannot read {path}. Save it as .xlsx or .csv.")
    reader = _READERS.get(path.suffix.lower())
    columns = reader(path) if reader else read_table(path, wanted, hints)
    if reader and len(columns.arrays) > limits.ARRAYS:
        raise InputError(f"{path} has more arrays than the limit of {limits.ARRAYS}.")
    return columns


def check_destination(path: Path, sources: Iterable[Path]) -> None:
    """`sources` are the files that the result comes from, which must stay as they are."""
    check_not_inputs(writers.overwritten_paths(path), sources)
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        names = ", ".join(f"*{suffix}" for suffix in _WRITERS)
        raise InputError(f"Cannot write {path}: the output must be a file named one of {names}.")
    check_writable(path)


def write(path: Path, parts: Iterable[LabelledArrays], count: int) -> None:
    """`parts` are successive inputs' arrays, and there are `count` inputs in all."""
    later = iter(parts)
    first = next(later)
    check_destination(path, first.sources)
    with atomic_write(path) as draft:
        tidy = _WRITERS[path.suffix.lower()](writers.WriteJob(path, draft, first, later, count))
    if tidy:
        tidy()
