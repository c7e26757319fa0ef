"""Showing what a command is doing, on standard error."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kacflow.report import words

if TYPE_CHECKING:
    from kacflow.api.train import Progress

_FIRST_LOG_SECONDS, _LOG_INTERVAL_SECONDS = (
    1.5,
    5,
)  # before a log's first line, and between its lines


class Status(logging.Handler):
    """An activity, the share of it that is done, and the latest detail that kacflow has logged."""

    def __init__(self, activity: str, speaks: bool) -> None:
        super().__init__()
        self.is_primary = speaks  # of several processes, only the first does
        self.activity, self.detail, self.fraction_done = activity, "", 0.0

    def update(self, activity: str, done: float = 0.0) -> None:
        self.activity, self.detail, self.fraction_done = activity, "", done

    def emit(self, record: logging.LogRecord) -> None:
        self.detail = f": {record.getMessage()}"

    @property
    def text(self) -> str:
        return self.activity + self.detail


@contextmanager
def show_status(activity: str, speaks: bool = True) -> Iterator[Status]:
    """A terminal gets a bar, and a log gets a line now and then. A quick command gets neither."""
    from rich import progress as bars
    from rich.console import Console

    console, status = Console(stderr=True), Status(activity, speaks)
    bar = bars.Progress(
        bars.SpinnerColumn(),
        bars.BarColumn(24),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not (console.is_terminal and speaks),
    )
    task, began, ended = bar.add_task(activity, total=1), time.monotonic(), threading.Event()

    def keep_showing() -> None:
        pause = 0.25 if console.is_terminal else _FIRST_LOG_SECONDS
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

    logger, thread = (
        logging.getLogger("kacflow"),
        threading.Thread(target=keep_showing, daemon=True),
    )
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
    budget, text = progress.budget, progress.activity
    text += f", step {progress.steps}" if text == "training" else ""
    text += "" if progress.error is None else f": measured error {words.percent(progress.error)}"
    if budget.steps is None:
        return text, (time.monotonic() - budget.start_time) / budget.seconds
    return text, progress.steps / budget.steps
