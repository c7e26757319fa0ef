"""Which reader a file needs."""

from collections.abc import Collection
from pathlib import Path

from kacflow.errors import InputError
from kacflow.files.arrays import read_arrays
from kacflow.files.atomic import check_writable
from kacflow.files.columns import Columns
from kacflow.files.tables import read_table


def read_columns(path: Path, wanted: Collection[str] = ()) -> Columns:
    if path.suffix.lower() == ".npz":
        return Columns(str(path), read_arrays(path))
    return read_table(path, wanted)


def check_destination(path: Path, suffixes: Collection[str]) -> None:
    if path.suffix.lower() not in suffixes or path.is_dir():
        names = " or ".join(f"*{suffix}" for suffix in suffixes)
        raise InputError(f"Cannot write {path}: the output must be a file named {names}.")
    check_writable(path)
