"""Writing so that a reader finds the old file or the new one, and never a part of either."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kacflow.errors import InputError

SCRATCH = ".kacflow-"


@contextmanager
def writing(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as fault:
        raise InputError(f"Cannot write {destination}: {fault.strerror or fault}.") from fault


@contextmanager
def _scratch_beside(destination: Path) -> Iterator[Path]:
    with writing(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=destination.parent) as scratch:
            yield Path(scratch)


def check_writable(destination: Path) -> None:
    """Fail now, rather than after the work, if nothing can be written at `destination`."""
    with _scratch_beside(destination):
        pass


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or a folder, and then move it to `destination`."""
    with _scratch_beside(destination) as scratch:
        draft = scratch / f"new{destination.suffix}"
        yield draft
        for path in [draft, *draft.rglob("*")]:
            if path.is_file():
                with path.open("rb+") as stream:
                    os.fsync(stream.fileno())
        draft.replace(destination)
