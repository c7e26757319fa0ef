"""Replacing several files in a folder so that a reader finds all the old or all the new.

The new files go in a folder inside it, which appears in one rename. They then move up one by one,
and until they have, a reader takes them from there.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from kacflow.errors import InputError
from kacflow.files.atomic import TEMP_PREFIX, atomic_write, wrap_write_errors

_NEXT, _LOCK = ".next", ".lock"


def is_bookkeeping(path: Path) -> bool:
    """Return whether this is the lock, or what an unfinished write has left."""
    return path.name in (_NEXT, _LOCK) or path.name.startswith(TEMP_PREFIX)


def current(folder: Path, name: str) -> Path:
    """Return where the latest file of this name is."""
    waiting = folder / _NEXT / name
    return waiting if waiting.exists() else folder / name


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and hold its lock, after completing any commit that was cut short.

    The system lifts the lock if the process dies. A folder that stays empty is removed again.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder / _LOCK, timeout=0)
    if any(is_bookkeeping(path) for path in folder.glob(".*") if path.is_symlink()):
        raise InputError(f"{folder} holds a link where kacflow keeps its own files. Remove it.")
    with wrap_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another command is writing {folder}. Wait for it, or choose another name."
            ) from None
    try:
        with wrap_write_errors(folder):
            _move_up(folder)
            for leftover in folder.glob(f"{TEMP_PREFIX}*"):
                shutil.rmtree(leftover)
        yield
    finally:
        unused = all(map(is_bookkeeping, folder.iterdir())) and not (folder / _NEXT).exists()
        lock.release()
        with suppress(OSError):
            if unused:
                (folder / _LOCK).unlink(missing_ok=True)
                for path in made:
                    path.rmdir()


@contextmanager
def committed(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, whose files then move into `folder`. The caller holds the lock."""
    with atomic_write(folder / _NEXT) as draft:
        draft.mkdir()
        yield draft
    with wrap_write_errors(folder):
        _move_up(folder)


def _move_up(folder: Path) -> None:
    if (folder / _NEXT).is_dir():
        for path in list((folder / _NEXT).iterdir()):
            path.replace(folder / path.name)
        (folder / _NEXT).rmdir()
