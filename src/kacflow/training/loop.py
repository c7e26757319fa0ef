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

from kacflow.devices import broadcast_scalar
from kacflow.training.budget import Budget
from kacflow.training.trainer import StepRange, Trainer

_NUM_VALIDATIONS = 25
_CHUNK_SECONDS = 0.25
_MIN_TIMED_STEPS = 4
_CHECKPOINT_SECONDS, _CHECKPOINT_FRACTION = 10.0, 0.05
_BEST_ERROR_MARGIN = 1.25  # a few held-out inputs cannot rank models that are closer than this


class Validator(Protocol):
    """Measures a model's true error, which the loop knows nothing about."""

    def validate(self, model: Any) -> float | None:
        """None where it would cost too much. The latest model then counts as the best."""

    def meets_tolerance(self, model: Any) -> bool:
        """Whether the model that was just measured is good enough to stop at."""

    def seconds_to_finish(self) -> float:
        """How much of the budget to leave for what follows training."""


class TrainingState(NamedTuple):
    """All that a resumed run needs."""

    state: Any
    best_model: Any
    best_error: float = math.inf
    steps: int = 0
    progress: float = 0.0

    @classmethod
    def initial(cls, stage: Trainer) -> "TrainingState":
        state = stage.init()
        return cls(state, stage.result(state))


@dataclass(frozen=True)
class Callbacks:
    report: Callable[[int, float | None], None]  # the steps, and the measured error
    save: Callable[[TrainingState], None]
    interrupted: threading.Event


def run_training(
    stage: Trainer,
    record: TrainingState,
    budget: Budget,
    seed: int,
    judge: Validator,
    listeners: Callbacks,
) -> tuple[TrainingState, str]:
    """Train until the budget, the judge or the user says stop; and say which did.

    That is seconds, steps, tolerance, converged, interrupted or diverged.
    """
    pace, saving, status = _StepScheduler(budget, record), _Checkpointer(listeners.save), ""
    if budget.steps is not None and record.steps >= budget.steps:
        listeners.save(record)
        return record, "steps"
    while not status:
        state, due = pace.advance(stage, record.state, seed)
        record = record._replace(state=state, steps=pace.steps, progress=pace.progress)
        if (
            stopping := broadcast_scalar(listeners.interrupted.is_set())
            or due
            or stage.converged(state)
        ):
            record, status = _validate(stage, record, judge, listeners.report)
            pace.reserve(judge.seconds_to_finish())
            stopping = broadcast_scalar(listeners.interrupted.is_set())
        if not status and (stopping or record.progress >= 1):
            status = "interrupted" if stopping else "seconds" if budget.steps is None else "steps"
        if status != "diverged":
            saving.maybe_save(record, urgent=bool(status))
    return record, status


def _validate(
    stage: Trainer,
    record: TrainingState,
    judge: Validator,
    report: Callable[[int, float | None], None],
) -> tuple[TrainingState, str]:
    model = stage.result(record.state)
    error = judge.validate(model)
    report(record.steps, error)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        return record, "diverged"
    if error is None or error < _BEST_ERROR_MARGIN * record.best_error:
        record = record._replace(
            best_model=model, best_error=min(error or math.inf, record.best_error)
        )
    if judge.meets_tolerance(model):
        return record._replace(best_model=model), "tolerance"
    return record, "converged" if stage.converged(record.state) else ""


class _Checkpointer:
    def __init__(self, save: Callable[[TrainingState], None]) -> None:
        self.save, self.next_save_time = save, time.monotonic() + _CHECKPOINT_SECONDS

    def maybe_save(self, record: TrainingState, urgent: bool) -> None:
        if urgent or time.monotonic() >= self.next_save_time:
            began = time.monotonic()
            self.save(record)
            self.next_save_time = began + max(
                _CHECKPOINT_SECONDS, (time.monotonic() - began) / _CHECKPOINT_FRACTION
            )


class _StepScheduler:
    """Cuts the budget into compiled chunks of steps. Their sizes never change the weights."""

    def __init__(self, budget: Budget, record: TrainingState) -> None:
        self.budget = budget
        self.steps = self.first_step = record.steps
        self.first_progress = record.progress
        self.step_seconds = self.start_time = self.end_time = math.inf
        self.progress = record.steps / budget.steps if budget.steps else record.progress

    def reserve(self, seconds: float) -> None:
        self.start_time = min(self.start_time, time.monotonic())
        self.end_time = self.budget.deadline() - seconds

    def advance(self, stage: Trainer, state: Any, seed: int) -> tuple[Any, bool]:
        """One chunk; and whether a measurement is due. The first step compiles, so it is alone."""
        taken, total, before = self.steps - self.first_step, self.budget.steps, self.progress
        count = broadcast_scalar(max(1, int(min(_CHUNK_SECONDS / self.step_seconds, taken))))
        rate = (
            (1 - self.first_progress) / max(self.end_time - self.start_time, 1e-9)
            if taken >= _MIN_TIMED_STEPS
            else 0
        )
        line = (self.steps, before, broadcast_scalar(self.step_seconds * rate if rate else 0.0))
        if total is not None:
            every = math.ceil(total / _NUM_VALIDATIONS)
            count = min(count, every - self.steps % every, total - self.steps)
            line = (0, 0.0, 1 / total)
        began = time.monotonic()
        state = stage.advance(state, StepRange(seed, self.steps, self.steps + count, line))
        self.step_seconds = (time.monotonic() - began) / count
        self.steps = self.steps + count
        if total is not None:
            self.progress = self.steps / total
            return state, self.steps % every == 0 or self.steps in (1, total)
        if rate:
            self.progress = broadcast_scalar(
                max(before, self.first_progress + rate * (time.monotonic() - self.start_time))
            )
        crossed = int(self.progress * _NUM_VALIDATIONS) > int(before * _NUM_VALIDATIONS)
        return state, crossed or not taken


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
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
