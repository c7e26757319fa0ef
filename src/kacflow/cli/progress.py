"""What a command shows on standard error as it works: its status, and warnings about files."""

import logging
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from kacflow.cli.exits import print_message
from kacflow.errors import InputWarning
from kacflow.report import words

if TYPE_CHECKING:
    from kacflow.api.train import Progress

_FIRST_LOG_SECONDS = 1.5  # before a log's first line
_LOG_INTERVAL_SECONDS = 5  # between a log's lines
_REFRESH_SECONDS = 0.25  # between a terminal's redraws


class Status(logging.Handler):
    """The current activity, the fraction of it that is done, and the latest detail logged."""

    def __init__(self, activity: str, is_primary: bool) -> None:
        super().__init__()
        # Of several processes, only the primary one shows anything.
        self.is_primary = is_primary
        self.update(activity)

    def update(self, activity: str, fraction_done: float = 0.0) -> None:
        """Set the activity, and drop the detail of the last one."""
        self.activity = activity
        self.detail = ""
        self.fraction_done = fraction_done

    def emit(self, record: logging.LogRecord) -> None:
        """Take a message of the `kacflow` logger as the activity's detail."""
        self.detail = f": {record.getMessage()}"

    @property
    def text(self) -> str:
        """The line to show."""
        return self.activity + self.detail


@contextmanager
def show_status(activity: str, is_primary: bool = True) -> Iterator[Status]:
    """Show a `Status` from another thread, until the block ends.

    A terminal gets a bar, and a log gets a line now and then. A quick command gets neither.
    """
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    status = Status(activity, is_primary)
    bar = bars.Progress(
        bars.SpinnerColumn(),
        bars.BarColumn(24),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not (console.is_terminal and is_primary),
    )
    task = bar.add_task(activity, total=1)
    began = time.monotonic()
    ended = threading.Event()

    def keep_showing() -> None:
        pause = _REFRESH_SECONDS if console.is_terminal else _FIRST_LOG_SECONDS
        while not ended.wait(pause) and status.is_primary:
            bar.update(
                task,
                completed=min(status.fraction_done, 0.999),
                description=status.text,
                refresh=True,
            )
            if not console.is_terminal:
                console.out(f"{time.monotonic() - began:.0f} s: {status.text}", highlight=False)
                pause = _LOG_INTERVAL_SECONDS

    thread = threading.Thread(target=keep_showing, daemon=True)
    logger = logging.getLogger("kacflow")
    logger.setLevel(logging.INFO)
    logger.addHandler(status)
    with bar:
        thread.start()
        try:
            yield status
        finally:
            ended.set()
            thread.join()
            logger.removeHandler(status)
            logger.setLevel(logging.NOTSET)


def training_status(progress: "Progress") -> tuple[str, float]:
    """Return the line to show during `train`, and the fraction of the budget that is spent."""
    budget, text = progress.budget, progress.activity
    if text == "training":
        text += f", step {progress.steps:,}"
    text += words.with_percent(progress.error, ": relative error {}")
    if budget.steps is None:
        return text, (time.monotonic() - budget.start_time) / budget.seconds
    return text, progress.steps / budget.steps


@contextmanager
def print_input_warnings() -> Iterator[None]:
    """Print each distinct `InputWarning`, which says what was assumed of a file, once."""
    shown = set[str]()
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if category is not InputWarning:
            show_other(message, category, *args, **kwargs)
        elif str(message) not in shown:
            shown.add(str(message))
            print_message(str(message))

    with warnings.catch_warnings(action="always", category=InputWarning):
        warnings.showwarning = show
        yield
