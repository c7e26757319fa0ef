"""Writing so that a reader finds the old file or the new one, and never a part of either."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kacflow.errors import InputError

TEMP_PREFIX = ".kacflow-"


@contextmanager
def wrap_write_errors(destination: Path) -> Iterator[None]:
    """Turn an `OSError` within into an `InputError` that names `destination`."""
    try:
        yield
    except OSError as fault:
        raise InputError(f"Cannot write {destination}: {fault.strerror or fault}.") from fault


@contextmanager
def _sibling_temp_dir(destination: Path) -> Iterator[Path]:
    """Yield a temporary folder beside `destination`, from which a rename is atomic."""
    with wrap_write_errors(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=TEMP_PREFIX, dir=destination.parent) as scratch:
            yield Path(scratch)


def check_not_inputs(written: Iterable[Path], read: Iterable[Path]) -> None:
    """Refuse to replace a file that is read, under any link or other spelling of its path."""
    inputs = {_file_id(path): path for path in read}
    for path in written:
        if (identity := _file_id(path)) and identity in inputs:
            raise InputError(
                f"The output {path} is also an input, {inputs[identity]}, which it would destroy. "
                "Choose another name."
            )


def _file_id(path: Path) -> tuple[int, int] | None:
    """Return a file's device and inode, or None if there is no such file."""
    try:
        # Resolved first, since `new/../a.csv` leads to a.csv once the folder has been made.
        status = path.resolve().stat()
    except (OSError, RuntimeError, ValueError):
        return None
    return status.st_dev, status.st_ino


def check_writable(destination: Path) -> None:
    """Fail now, rather than after the work, if nothing can be written at `destination`."""
    with _sibling_temp_dir(destination):
        pass


@contextmanager
def atomic_write(destination: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or a folder, and then move it to `destination`."""
    with _sibling_temp_dir(destination) as scratch:
        draft = scratch / f"new{destination.suffix}"
        yield draft
        for path in [draft, *draft.rglob("*")]:
            if path.is_file():
                with path.open("rb+") as stream:
                    os.fsync(stream.fileno())
        draft.replace(destination)
