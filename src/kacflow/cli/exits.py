"""How a command ends: with a status and one message, and never a traceback."""

import os
import re
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from kacflow.errors import FailureWarning, InputError, SolveError

EXIT_INTERNAL_ERROR = 1
EXIT_BAD_INPUT = 2
EXIT_FAILURE = 3  # there is no solution, the fit failed, or a tolerance was missed


@contextmanager
def handle_errors() -> Iterator[None]:
    """Turn any exception inside into one message and an exit status.

    SIGTERM, which a scheduler sends, stops a command as Ctrl-C does. A `FailureWarning` is
    silenced, since the commands report a failure themselves.
    """
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        with warnings.catch_warnings(action="ignore", category=FailureWarning):
            yield
    except Exception as fault:
        if os.environ.get("KACFLOW_TRACEBACK"):
            traceback.print_exc()
        status, message = _status_and_message(fault)
        print_message(message)
        if devices := sys.modules.get("kacflow.devices"):
            devices.exit_if_distributed(status)
        sys.exit(status)
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def printable(text: str) -> str:
    """Spell out the control characters, with which a name from a file could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def print_message(message: str) -> None:
    """Print a warning or an error on standard error, after the program's name."""
    print(f"kacflow: {printable(message)}", file=sys.stderr)


def exit_with_failure(message: str, is_primary: bool = True) -> NoReturn:
    """End a command whose result was written, but falls short.

    Every process of a distributed run calls this, and only the primary one prints the message.
    """
    if is_primary:
        print_message(message)
    sys.exit(EXIT_FAILURE)


def _status_and_message(fault: Exception) -> tuple[int, str]:
    if isinstance(fault, InputError | OSError):
        return EXIT_BAD_INPUT, str(fault)
    if isinstance(fault, SolveError):
        return EXIT_FAILURE, str(fault)
    if isinstance(fault, MemoryError) or "RESOURCE_EXHAUSTED" in str(fault):
        return EXIT_FAILURE, "There is not enough memory. Ask for fewer inputs, times or points."
    frame = traceback.extract_tb(fault.__traceback__)[-1]
    first_line = str(fault).strip().partition("\n")[0]
    return EXIT_INTERNAL_ERROR, (
        f"This is a fault in kacflow: {type(fault).__name__} in {Path(frame.filename).name}, line "
        f"{frame.lineno}: {first_line}. KACFLOW_TRACEBACK=1 shows the details, for a report."
    )
