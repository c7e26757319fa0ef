"""The table of file formats, and reading and writing a file by its suffix.

To add a format, write one new module in this package, and give it one line in `FORMATS`. The
module has a `Reader`, a `Writer` or both:

- A reader returns the file's arrays as `Columns`, under the file's own names. Matching names,
  converting units and ordering axes come afterwards, and are the same for every format.
- A writer puts a `WriteJob`'s arrays in `job.temp_path`, which then replaces the destination
  atomically.

Import any library that it needs inside the function, so that other files do not wait for it.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files import containers, numpy_files, vtk, writers
from kacflow.files.atomic import atomic_write, check_not_inputs, check_writable
from kacflow.files.columns import Columns
from kacflow.files.dimensions import DimensionedArrays
from kacflow.files.naming import Hints
from kacflow.files.tables import table

# It takes the path, the names that the caller expects, and the user's hints.
Reader = Callable[[Path, Collection[str], Hints], Columns]
# It may return a function, to be called once the file is in place.
Writer = Callable[[writers.WriteJob], Callable[[], None] | None]


@dataclass(frozen=True)
class Format:
    """How one kind of file is read and written.

    Attributes:
        read: The reader. By default the file is read as a table in text.
        write: The writer, if there is one.
        companions: A function that lists the other paths that writing may replace or delete.
    """

    read: Reader = table.read_table
    write: Writer | None = None
    companions: Callable[[Path], list[Path]] = lambda path: []


def _of_arrays(open_file: Callable[[Path], Columns]) -> Reader:
    """Make a reader of a function that needs only the path, since the file names its arrays."""
    return lambda path, expected, hints: open_file(path)


def _refuse_workbook(path: Path, expected: Collection[str], hints: Hints) -> Columns:
    raise InputError(f"Cannot read {path}. Save it as .xlsx or .csv.")


# By suffixes in lower case. Messages name the first of each.
FORMATS: dict[tuple[str, ...], Format] = {
    (".npz",): Format(_of_arrays(numpy_files.open_npz), writers.to_npz),
    (".npy",): Format(_of_arrays(numpy_files.open_npy)),
    (".csv",): Format(table.read_table, writers.to_csv),
    (".xlsx", ".xlsm"): Format(table.read_workbook),
    (".xls", ".xlsb", ".ods", ".numbers"): Format(_refuse_workbook),
    (".mat",): Format(_of_arrays(containers.open_matlab)),
    (".h5", ".hdf5", ".hdf"): Format(_of_arrays(containers.open_hdf5)),
    (".nc",): Format(_of_arrays(containers.open_netcdf), writers.to_netcdf),
    (".nc4", ".cdf"): Format(_of_arrays(containers.open_netcdf)),
    (".vtu",): Format(write=vtk.to_vtu),
    (".pvd",): Format(write=vtk.to_vtk, companions=vtk.companion_paths),
}


def format_of(path: Path) -> Format:
    """Return the format that a path's suffix names. Any other suffix means a table in text."""
    suffix = path.suffix.lower()
    return next((FORMATS[suffixes] for suffixes in FORMATS if suffix in suffixes), Format())


def read_columns(path: Path, expected: Collection[str] = (), hints: Hints | None = None) -> Columns:
    """Open a file of any format. The `expected` names help to find a table's header."""
    columns = format_of(path).read(path, expected, hints or Hints())
    is_table = columns.line_numbers is not None  # it has limits of its own
    if not is_table and len(columns.arrays) > limits.ARRAYS:
        raise InputError(f"{path} has more arrays than the limit of {limits.ARRAYS}.")
    return columns


def check_destination(path: Path, sources: Iterable[Path]) -> None:
    """Raise `InputError` unless a result can be written at `path`, and leave `sources` intact."""
    file_format = format_of(path)
    check_not_inputs([path, *file_format.companions(path)], sources)
    if file_format.write is None or path.is_dir():
        names = ", ".join(f"*{suffixes[0]}" for suffixes in FORMATS if FORMATS[suffixes].write)
        raise InputError(f"Cannot write {path}: the output must be a file named one of {names}.")
    check_writable(path)


def check_table_destination(path: Path, sources: Iterable[Path], output: Path | None) -> None:
    """Raise `InputError` unless a table can be written at `path`, as well as any other `output`."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"Cannot write {path}: the table must be a file named *.csv.")
    if output and output.resolve() == path.resolve():
        raise InputError(f"The table and the output are both {path}. Give them two names.")
    check_destination(path, sources)


def write(path: Path, batches: Iterable[DimensionedArrays], count: int) -> None:
    """Write successive `batches` of samples, `count` samples in all, to one file atomically."""
    remaining = iter(batches)
    first = next(remaining)
    check_destination(path, first.sources)
    writer = format_of(path).write
    assert writer is not None
    with atomic_write(path) as draft:
        clean_up = writer(writers.WriteJob(path, draft, first, remaining, count))
    if clean_up:
        clean_up()
