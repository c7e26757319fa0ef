"""The one training loop. It owns the budget and the progress, and nothing else."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from kacflow.devices import agreed
from kacflow.training.budget import Budget
from kacflow.training.stage import Stage, Stretch

_MEASUREMENTS = 25
_CHUNK_SECONDS = 0.25
_FEWEST_STEPS = 4
_CHECKPOINT_SECONDS, _SAVING_SHARE = 10.0, 0.05
_CLEARLY_WORSE = 1.25  # a few held-out inputs cannot rank models that are closer than this


class Judge(Protocol):
    """Measures a model's true error, which the loop knows nothing about."""

    def measure(self, model: Any) -> float | None:
        """None where it would cost too much. The latest model then counts as the best."""

    def satisfied(self, model: Any) -> bool:
        """Whether the model that was just measured is good enough to stop at."""

    def seconds_to_finish(self) -> float:
        """How much of the budget to leave for what follows training."""


class Record(NamedTuple):
    """All that a resumed run needs."""

    state: Any
    best: Any
    least_error: float = math.inf
    steps: int = 0
    progress: float = 0.0

    @classmethod
    def first(cls, stage: Stage) -> "Record":
        state = stage.init()
        return cls(state, stage.result(state))


@dataclass(frozen=True)
class Listeners:
    report: Callable[[int, float | None], None]  # the steps, and the measured error
    save: Callable[[Record], None]
    interrupted: threading.Event


def run(
    stage: Stage, record: Record, budget: Budget, seed: int, judge: Judge, listeners: Listeners
) -> tuple[Record, str]:
    """Train until the budget, the judge or the user says stop; and say which did.

    That is seconds, steps, tolerance, converged, interrupted or diverged.
    """
    pace, saving, status = _Pace(budget, record), _Saving(listeners.save), ""
    if budget.steps is not None and record.steps >= budget.steps:
        listeners.save(record)
        return record, "steps"
    while not status:
        state, due = pace.advance(stage, record.state, seed)
        record = record._replace(state=state, steps=pace.steps, progress=pace.progress)
        if stopping := agreed(listeners.interrupted.is_set()) or due or stage.finished(state):
            record, status = _judged(stage, record, judge, listeners.report)
            pace.leave(judge.seconds_to_finish())
            stopping = agreed(listeners.interrupted.is_set())
        if not status and (stopping or record.progress >= 1):
            status = "interrupted" if stopping else "seconds" if budget.steps is None else "steps"
        if status != "diverged":
            saving.offer(record, urgent=bool(status))
    return record, status


def _judged(
    stage: Stage, record: Record, judge: Judge, report: Callable[[int, float | None], None]
) -> tuple[Record, str]:
    model = stage.result(record.state)
    error = judge.measure(model)
    report(record.steps, error)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        return record, "diverged"
    if error is None or error < _CLEARLY_WORSE * record.least_error:
        record = record._replace(best=model, least_error=min(error or math.inf, record.least_error))
    if judge.satisfied(model):
        return record._replace(best=model), "tolerance"
    return record, "converged" if stage.finished(record.state) else ""


class _Saving:
    def __init__(self, save: Callable[[Record], None]) -> None:
        self.save, self.due = save, time.monotonic() + _CHECKPOINT_SECONDS

    def offer(self, record: Record, urgent: bool) -> None:
        if urgent or time.monotonic() >= self.due:
            began = time.monotonic()
            self.save(record)
            self.due = began + max(_CHECKPOINT_SECONDS, (time.monotonic() - began) / _SAVING_SHARE)


class _Pace:
    """Cuts the budget into compiled chunks of steps. Their sizes never change the weights."""

    def __init__(self, budget: Budget, record: Record) -> None:
        self.budget = budget
        self.steps = self.first_step = record.steps
        self.first_progress = record.progress
        self.step_seconds = self.began = self.ends = math.inf
        self.progress = record.steps / budget.steps if budget.steps else record.progress

    def leave(self, seconds: float) -> None:
        self.began = min(self.began, time.monotonic())
        self.ends = self.budget.deadline() - seconds

    def advance(self, stage: Stage, state: Any, seed: int) -> tuple[Any, bool]:
        """One chunk; and whether a measurement is due. The first step compiles, so it is alone."""
        taken, total, before = self.steps - self.first_step, self.budget.steps, self.progress
        count = agreed(max(1, int(min(_CHUNK_SECONDS / self.step_seconds, taken))))
        rate = (
            (1 - self.first_progress) / max(self.ends - self.began, 1e-9)
            if taken >= _FEWEST_STEPS
            else 0
        )
        line = (self.steps, before, agreed(self.step_seconds * rate if rate else 0.0))
        if total is not None:
            every = math.ceil(total / _MEASUREMENTS)
            count = min(count, every - self.steps % every, total - self.steps)
            line = (0, 0.0, 1 / total)
        began = time.monotonic()
        state = stage.advance(state, Stretch(seed, self.steps, self.steps + count, line))
        self.step_seconds = (time.monotonic() - began) / count
        self.steps = self.steps + count
        if total is not None:
            self.progress = self.steps / total
            return state, self.steps % every == 0 or self.steps in (1, total)
        if rate:
            self.progress = agreed(
                max(before, self.first_progress + rate * (time.monotonic() - self.began))
            )
        crossed = int(self.progress * _MEASUREMENTS) > int(before * _MEASUREMENTS)
        return state, crossed or not taken


@contextmanager
def deferring_interrupt() -> Iterator[threading.Event]:
    """Turn SIGTERM and the first Ctrl-C into an event, so that the work so far can be kept."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return

    def note(number: int, frame: object) -> None:
        event.set()
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield event
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
