"""The one training loop. It owns the budget and the progress, and nothing else."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from kacflow.training.budget import Budget
from kacflow.training.stage import Stage, Stretch

_MEASUREMENTS = 25
_CHUNK_SECONDS = 0.25
_FEWEST_STEPS = 4
_CLEARLY_WORSE = 1.25  # a few held-out inputs cannot rank models that are closer than this


class Judge(Protocol):
    """Measures a model's true error, which the loop knows nothing about."""

    def measure(self, model: Any) -> float | None:
        """None where it would cost too much. The latest model then counts as the best."""

    def satisfied(self, model: Any) -> bool:
        """Whether the model that was just measured is good enough to stop at."""

    def seconds_to_finish(self) -> float:
        """How much of the budget to leave for what follows training."""


@dataclass(frozen=True)
class Outcome:
    model: Any
    status: str  # seconds, steps, tolerance, converged, interrupted or diverged
    steps: int


def run(
    stage: Stage,
    budget: Budget,
    seed: int,
    judge: Judge,
    report: Callable[[int, float | None], None],
    interrupted: threading.Event,
) -> Outcome:
    """Train until the budget, the judge or the user says stop, and return the best model."""
    pace = _Pace(budget)
    state = stage.init()
    best, least_error, status = stage.result(state), math.inf, ""
    while not status:
        state = pace.to_next_measurement(stage, state, seed, interrupted)
        model = stage.result(state)
        error = judge.measure(model)
        report(pace.steps, error)
        pace.leave(judge.seconds_to_finish())
        finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model))
        if finite and (error is None or error < _CLEARLY_WORSE * least_error):
            best, least_error = model, min(error or math.inf, least_error)
        if not finite:
            status = "diverged"
        elif judge.satisfied(model):
            best, status = model, "tolerance"
        elif stage.finished(state):
            status = "converged"
        elif interrupted.is_set():
            status = "interrupted"
        elif pace.progress >= 1:
            status = "seconds" if budget.steps is None else "steps"
    return Outcome(best, status, pace.steps)


class _Pace:
    """Cuts the budget into compiled chunks of steps. Their sizes never change the weights."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.steps = 0
        self.measurements = 0
        self.step_seconds = math.inf
        self.began = self.ends = math.inf

    def leave(self, seconds: float) -> None:
        self.began = min(self.began, time.monotonic())
        self.ends = self.budget.deadline() - seconds

    @property
    def progress(self) -> float:
        if self.budget.steps is not None:
            return self.steps / self.budget.steps
        if self.steps < _FEWEST_STEPS:
            return 0.0
        return (time.monotonic() - self.began) / max(self.ends - self.began, 1e-9)

    def to_next_measurement(
        self, stage: Stage, state: Any, seed: int, interrupted: threading.Event
    ) -> Any:
        if self.steps == 0:  # the first step compiles, and so does measuring it
            return self._chunk(stage, state, seed, 1)
        self.measurements += 1
        goal = min(1, self.measurements / _MEASUREMENTS)
        while self.progress < goal and not interrupted.is_set() and not stage.finished(state):
            count = max(1, int(min(_CHUNK_SECONDS / self.step_seconds, self.steps)))
            if self.budget.steps is not None:
                count = min(count, max(1, math.ceil(goal * self.budget.steps) - self.steps))
            state = self._chunk(stage, state, seed, count)
        return state

    def _chunk(self, stage: Stage, state: Any, seed: int, count: int) -> Any:
        if self.budget.steps is not None:
            line = (0.0, 0.0, 1 / self.budget.steps)
        elif self.steps < _FEWEST_STEPS:
            line = (0.0, 0.0, 0.0)
        else:
            line = (
                self.steps,
                self.progress,
                self.step_seconds / max(self.ends - self.began, 1e-9),
            )
        began = time.monotonic()
        state = stage.advance(state, Stretch(seed, self.steps, self.steps + count, line))
        self.step_seconds = (time.monotonic() - began) / count
        self.steps += count
        return state


@contextmanager
def deferring_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into an event, so that the work so far can be kept."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return

    def note(number: int, frame: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, previous)
