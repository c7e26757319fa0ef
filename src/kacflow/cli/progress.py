"""The progress bars. They go to standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kacflow.report import words

if TYPE_CHECKING:
    from kacflow.api.train import Progress

_LOG_SECONDS = 5


@contextmanager
def bar(shown: bool = True) -> Iterator[Callable[[float, str], None]]:
    """It takes the share that is done, and a description. A log gets a line now and then."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, quiet=not shown)
    drawn = bars.Progress(
        bars.SpinnerColumn(),
        bars.BarColumn(24),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    task, began = drawn.add_task("starting", total=1), time.monotonic()
    logged = began

    def update(done: float, text: str) -> None:
        nonlocal logged
        drawn.update(task, completed=min(done, 0.999), description=text)
        if not console.is_terminal and done and time.monotonic() > logged + _LOG_SECONDS:
            logged = time.monotonic()
            console.out(f"{logged - began:.0f} s: {text}", highlight=False)

    with drawn:
        yield update


def of_training(progress: "Progress") -> tuple[float, str]:
    budget, text = progress.budget, progress.activity
    text += f", step {progress.steps}" if text == "training" else ""
    text += "" if progress.error is None else f": measured error {words.percent(progress.error)}"
    if budget.steps is None:
        return bool(progress.steps) * (time.monotonic() - budget.started) / budget.seconds, text
    return progress.steps / budget.steps, text
