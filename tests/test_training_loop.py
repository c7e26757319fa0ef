"""The training loop and its trainers, on problems whose every step is known."""

import math
import signal
import threading
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kacflow.training import loop
from kacflow.training.budget import Budget
from kacflow.training.loop import Callbacks, TrainingState, defer_interrupts, run_training
from kacflow.training.trainer import GradientTrainer, HostTrainer, StepRange


class Clock:
    """It moves only when a step is taken, so that a budget of seconds is deterministic."""

    now = 0.0

    def __call__(self):
        return self.now


class Counter(HostTrainer):
    """Its model is the number of steps taken. Its state lists their progress and randomness."""

    clock: Clock
    converges_at: float = math.inf
    diverges_at: float = math.inf

    def init(self):
        return ()

    def step(self, state, key, progress):
        self.clock.now += 0.05
        return (*state, (progress, key.random()))

    def result(self, state):
        return len(state) if len(state) < self.diverges_at else np.nan

    def converged(self, state):
        return len(state) >= self.converges_at


@pytest.fixture
def train(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=clock))

    def run(
        *,
        error=lambda steps: None,
        stop_at=math.inf,
        interrupt_at=math.inf,
        start=None,
        seconds=60,
        steps=None,
        **counter,
    ):
        trainer, interrupted = Counter(clock, **counter), threading.Event()
        reported, saved, began = [], [], clock.now

        def report(steps, error):
            reported.append(steps)
            if steps >= interrupt_at:
                interrupted.set()

        validator = SimpleNamespace(
            validate=error,
            meets_tolerance=lambda model: model >= stop_at,
            seconds_to_finish=lambda: 5,
        )
        final, status = run_training(
            trainer,
            start or TrainingState.initial(trainer),
            Budget(began, seconds, steps),
            7,
            validator,
            Callbacks(report, saved.append, interrupted),
        )
        return SimpleNamespace(
            final=final, status=status, reported=reported, saved=saved, seconds=clock.now - began
        )

    return run


def test_a_budget_of_steps_is_spent_evenly_with_regular_validations(train):
    run = train(steps=100)
    progress, randomness = np.transpose(run.final.state)
    assert (run.status, run.final.steps, run.final.best_model) == ("steps", 100, 100)
    assert run.reported == [1, *range(4, 101, 4)]
    np.testing.assert_allclose(progress, np.arange(100) / 100)
    assert len(set(randomness)) == 100
    assert run.saved == [run.final]


def test_a_budget_of_seconds_leaves_time_to_finish_and_saves_now_and_then(train):
    run = train(seconds=40)
    progress = np.array(run.final.state)[:, 0]
    assert run.status == "seconds"
    assert 35 <= run.seconds <= 35.3
    np.testing.assert_allclose(progress, np.arange(len(progress)) * 0.05 / 35, atol=0.01)
    assert len(run.reported) == 26
    assert [round(state.steps * 0.05 / 5) * 5 for state in run.saved] == [10, 20, 30, 35]


def test_a_budget_that_is_already_spent_ends_after_a_few_steps(train):
    run = train(seconds=1)
    assert run.status == "seconds"
    assert run.final.steps < 10


def test_an_interrupted_run_resumes_as_if_it_had_never_stopped(train):
    first = train(steps=100, interrupt_at=40)
    assert (first.status, first.saved[-1].steps) == ("interrupted", 40)
    finished = train(steps=100, start=first.saved[-1]).final
    assert finished == train(steps=100).final
    again = train(steps=100, start=finished)
    assert (again.status, again.reported, again.saved) == ("steps", [], [finished])


def test_the_best_model_is_the_latest_whose_error_is_near_the_least(train):
    final = train(steps=100, error=lambda steps: 1 + abs(steps - 40) / 50).final
    assert (final.best_model, final.best_error) == (52, 1)


def test_a_model_that_meets_the_tolerance_is_kept_though_an_earlier_one_measured_better(train):
    run = train(steps=100, error=float, stop_at=20)
    assert (run.status, run.final.steps, run.final.best_model) == ("tolerance", 20, 20)


def test_convergence_stops_training(train):
    run = train(steps=1000, converges_at=13)
    assert (run.status, run.final.best_model) == ("converged", 13)
    assert run.final.steps < 20


def test_divergence_keeps_the_last_finite_model_and_saves_nothing(train):
    run = train(steps=100, diverges_at=30)
    assert (run.status, run.final.best_model, run.saved) == ("diverged", 28, [])


def test_the_work_budget_and_the_deadline():
    assert [Budget(0, seconds).work_budget for seconds in (60, 3)] == [54, 1]
    assert [Budget(0, steps=steps).work_budget for steps in (5000, 5)] == [50, 10]
    assert Budget(0, 600, saved_work_budget=54).work_budget == 54
    assert (Budget(100, 60).deadline(0.5), Budget(100, steps=5).deadline()) == (130, math.inf)


def test_only_the_first_ctrl_c_is_deferred():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with defer_interrupts() as interrupted:
        signal.raise_signal(signal.SIGINT)
        assert interrupted.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


class Regression(eqx.Module):
    inputs: np.ndarray
    targets: np.ndarray

    def loss(self, network, key):
        rows = jax.random.randint(key, (32,), 0, len(self.inputs))
        return jnp.mean((self.inputs[rows] @ network - self.targets[rows]) ** 2)


def test_gradient_descent_finds_the_least_squares_fit_however_its_steps_are_divided():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((64, 3))
    targets = inputs @ rng.standard_normal((3, 2)) + 0.02 * rng.standard_normal((64, 2))
    trainer = GradientTrainer(np.zeros((3, 2), "f4"), Regression(inputs, targets), 0.05)

    def trained(*stops):
        state = trainer.init()
        for start, stop in zip((0, *stops), stops, strict=False):
            state = trainer.advance(state, StepRange(1, start, stop, (0, 0.0, 1 / 1000)))
        return np.asarray(trainer.result(state))

    np.testing.assert_allclose(trained(1000), np.linalg.lstsq(inputs, targets)[0], atol=3e-3)
    np.testing.assert_array_equal(trained(1, 77, 1000), trained(1000))
