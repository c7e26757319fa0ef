"""The training loop that every method uses: pacing, validation, checkpoints and interrupts."""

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

from kacflow.defaults import training as defaults
from kacflow.devices import broadcast_scalar
from kacflow.training.budget import Budget
from kacflow.training.trainer import StepRange, Trainer

# The longest call of `Trainer.advance`, and so the longest that an interrupt waits.
_CHUNK_SECONDS = 0.25
# The steps after which their duration is known well enough to pace a budget of seconds.
_MIN_TIMED_STEPS = 4
# Checkpoints are at least so far apart, and take at most this fraction of the time.
_CHECKPOINT_SECONDS = 10.0
_CHECKPOINT_FRACTION = 0.05


class Validator(Protocol):
    """Measures a model's true error, which the loop knows nothing about."""

    def validate(self, model: Any) -> float | None:
        """Return the model's error, or None if that costs too much. It then counts as the best."""

    def meets_tolerance(self, model: Any) -> bool:
        """Return whether the model that was just validated is good enough to stop at."""

    def seconds_to_finish(self) -> float:
        """Return how much of the budget to leave for what follows training."""


class TrainingState(NamedTuple):
    """All that the loop needs in order to resume.

    Attributes:
        state: The trainer's own state.
        best_model: The latest model whose validation error was near `best_error`, the least so far.
        progress: The fraction of the budget that is spent.
    """

    state: Any
    best_model: Any
    best_error: float = math.inf
    steps: int = 0
    progress: float = 0.0

    @classmethod
    def initial(cls, trainer: Trainer) -> "TrainingState":
        """Return the state before the first step."""
        state = trainer.init()
        return cls(state, trainer.result(state))


@dataclass(frozen=True)
class Callbacks:
    """How the loop reports progress, saves checkpoints and learns of an interrupt."""

    report: Callable[[int, float | None], None]  # takes the steps, and the validation error
    save: Callable[[TrainingState], None]
    interrupted: threading.Event


def run_training(
    trainer: Trainer,
    training: TrainingState,
    budget: Budget,
    seed: int,
    validator: Validator,
    callbacks: Callbacks,
) -> tuple[TrainingState, str]:
    """Train until the budget, the validator or the user says stop.

    It validates after the first step, at regular intervals and at the end. It saves a checkpoint
    now and then, and at the end unless training diverged.

    Returns:
        The last state, and why it stopped: "seconds", "steps", "tolerance", "converged",
        "interrupted" or "diverged".
    """
    scheduler = _StepScheduler(budget, training)
    checkpointer = _Checkpointer(callbacks.save)
    status = ""
    if budget.steps is not None and training.steps >= budget.steps:
        callbacks.save(training)
        return training, "steps"
    while not status:
        state, due = scheduler.advance(trainer, training.state, seed)
        training = training._replace(
            state=state, steps=scheduler.steps, progress=scheduler.progress
        )
        stopping = broadcast_scalar(callbacks.interrupted.is_set())
        if stopping or due or trainer.converged(state):
            training, status = _validate(trainer, training, validator, callbacks.report)
            scheduler.reserve(validator.seconds_to_finish())
            stopping = broadcast_scalar(callbacks.interrupted.is_set())
        if not status and (stopping or training.progress >= 1):
            status = "interrupted" if stopping else "seconds" if budget.steps is None else "steps"
        if status != "diverged":
            checkpointer.maybe_save(training, urgent=bool(status))
    return training, status


def _validate(
    trainer: Trainer,
    training: TrainingState,
    validator: Validator,
    report: Callable[[int, float | None], None],
) -> tuple[TrainingState, str]:
    """Validate the current model. Return the updated state, and a reason to stop or ""."""
    model = trainer.result(training.state)
    error = validator.validate(model)
    report(training.steps, error)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        return training, "diverged"
    if error is None or error < defaults.BEST_ERROR_MARGIN * training.best_error:
        training = training._replace(
            best_model=model, best_error=min(error or math.inf, training.best_error)
        )
    if validator.meets_tolerance(model):
        return training._replace(best_model=model), "tolerance"
    return training, "converged" if trainer.converged(training.state) else ""


class _Checkpointer:
    """Saves the state now and then, and less often where saving is slow."""

    def __init__(self, save: Callable[[TrainingState], None]) -> None:
        self.save = save
        self.next_save_time = time.monotonic() + _CHECKPOINT_SECONDS

    def maybe_save(self, training: TrainingState, urgent: bool) -> None:
        if urgent or time.monotonic() >= self.next_save_time:
            began = time.monotonic()
            self.save(training)
            duration = time.monotonic() - began
            self.next_save_time = began + max(_CHECKPOINT_SECONDS, duration / _CHECKPOINT_FRACTION)


class _StepScheduler:
    """Cuts the budget into chunks of steps, and tracks the progress through it.

    Under a budget of steps, the chunks' sizes never change the weights.
    """

    def __init__(self, budget: Budget, training: TrainingState) -> None:
        self.budget = budget
        self.steps = self.first_step = training.steps
        self.first_progress = training.progress
        self.step_seconds = self.start_time = self.end_time = math.inf
        self.progress = training.steps / budget.steps if budget.steps else training.progress

    def reserve(self, seconds: float) -> None:
        """Leave these seconds unspent. The first call, after compiling, starts the clock."""
        self.start_time = min(self.start_time, time.monotonic())
        self.end_time = self.budget.deadline() - seconds

    def advance(self, trainer: Trainer, state: Any, seed: int) -> tuple[Any, bool]:
        """Take one chunk of steps, and return the state and whether a validation is due.

        The first step compiles, so it is a chunk of its own.
        """
        taken = self.steps - self.first_step
        total, before = self.budget.steps, self.progress
        count = broadcast_scalar(max(1, int(min(_CHUNK_SECONDS / self.step_seconds, taken))))
        rate = 0.0  # progress a second
        if taken >= _MIN_TIMED_STEPS:
            rate = (1 - self.first_progress) / max(self.end_time - self.start_time, 1e-9)
        line = (self.steps, before, broadcast_scalar(self.step_seconds * rate if rate else 0.0))
        if total is not None:
            every = math.ceil(total / defaults.NUM_VALIDATIONS)
            count = min(count, every - self.steps % every, total - self.steps)
            line = (0, 0.0, 1 / total)
        began = time.monotonic()
        state = trainer.advance(state, StepRange(seed, self.steps, self.steps + count, line))
        self.step_seconds = (time.monotonic() - began) / count
        self.steps = self.steps + count
        if total is not None:
            self.progress = self.steps / total
            return state, self.steps % every == 0 or self.steps in (1, total)
        if rate:
            by_clock = self.first_progress + rate * (time.monotonic() - self.start_time)
            self.progress = broadcast_scalar(max(before, by_clock))
        validations = defaults.NUM_VALIDATIONS
        crossed = int(self.progress * validations) > int(before * validations)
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
