"""The interface that the training loop advances, and its most common kind: gradient descent."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.cores import serial_blas
from kacflow.defaults import training as defaults
from kacflow.devices import run_sharded
from kacflow.training import schedules
from kacflow.training.soap import soap


@dataclass(frozen=True)
class StepRange:
    """The steps from `start` to before `stop`, with the progress through the budget at each."""

    seed: int
    start: int
    stop: int
    progress_line: tuple[float, float, float]  # a step, the progress there, and the slope

    def progress_at(self, step: int) -> float:
        """Return the fraction of the budget, from 0 to 1, that is spent before this step."""
        known_step, known_progress, slope = self.progress_line
        return known_progress + slope * (step - known_step)


class Trainer(eqx.Module):
    """One way to train a model. Its own arrays are its data, and its state holds all that changes.

    A step's randomness depends only on the seed and its index, so the way in which the steps are
    divided into calls of `advance` never changes the result.
    """

    @abstractmethod
    def init(self) -> Any:
        """Return the initial state, a pytree."""

    @abstractmethod
    def step(self, state: Any, key: Array, progress: Array) -> Any:
        """Return the state after one step. It must be a pure function that JAX can trace."""

    @abstractmethod
    def result(self, state: Any) -> Any:
        """Return the model to use if training stops now."""

    def converged(self, state: Any) -> bool:
        """Return whether more steps would gain nothing."""
        return False

    def resume_state(self, state: Any) -> Any:
        """Return the state from which to train a finished run further."""
        return state

    def advance(self, state: Any, steps: StepRange) -> Any:
        """Take the steps in one compiled loop, which divides each batch among the devices."""
        span = np.array([steps.seed, steps.start, steps.stop], np.int32)
        with serial_blas():
            return run_sharded(_advance, self, state, span, np.array(steps.progress_line, "f4"))


class HostTrainer(Trainer):
    """A trainer whose steps run in Python, and so may call NumPy between compiled parts."""

    @abstractmethod
    def step(self, state: Any, key: Any, progress: Any) -> Any:
        """Return the state after one step. `key` is a NumPy generator."""

    def advance(self, state: Any, steps: StepRange) -> Any:
        """Take the steps one by one, and skip those after convergence."""
        for index in range(steps.start, steps.stop):
            rng = np.random.default_rng([steps.seed, index])
            with serial_blas():
                if not self.converged(state):
                    state = self.step(state, rng, steps.progress_at(index))
        return state


@jax.jit
def _advance(trainer: Trainer, state: Any, span: Array, line: Array) -> Any:
    seed, first, last = span
    known_step, known_progress, slope = line

    def one_step(index: Array, state: Any) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), index)
        return trainer.step(state, key, known_progress + slope * (index - known_step))

    # With a GPU's own rounding, to ten bits, a loss could not fall below a thousandth.
    with jax.default_matmul_precision("highest"):
        return jax.lax.fori_loop(first, last, one_step, state)


class Objective(Protocol):
    """A stochastic loss. It is a pytree that holds the data."""

    def loss(self, network: Any, key: Array) -> Array:
        """Return the scalar loss on the batch that `key` selects."""


class GradientTrainerState(NamedTuple):
    """The current network, its moving average, SOAP's state and the step count."""

    network: Any
    average: Any
    opt_state: Any
    steps: Any


class GradientTrainer(Trainer):
    """SOAP on a stochastic loss, with the linear schedule.

    The result is a moving average of the weights, so that stopping early costs less.
    """

    network: Any
    objective: Objective
    learning_rate: float = eqx.field(static=True)

    def init(self) -> GradientTrainerState:
        """Start from the given network."""
        network = self.network
        return jax.device_put(
            GradientTrainerState(network, network, soap().init(network), np.zeros((), "int32"))
        )

    def step(
        self, state: GradientTrainerState, key: Array, progress: Array
    ) -> GradientTrainerState:
        """Take one step of SOAP, and update the average."""
        count = state.steps + 1
        gradients = jax.grad(self.objective.loss)(state.network, key)
        directions, opt_state = soap().update(gradients, state.opt_state)
        rate = self.learning_rate * schedules.linear(count, progress)
        network = jax.tree.map(lambda w, d: w - rate * d, state.network, directions)
        ramp = defaults.AVERAGING_RAMP
        pull = jnp.maximum(1 / defaults.AVERAGED_STEPS, ramp / (count + (ramp - 1)))
        average = jax.tree.map(lambda old, new: old + pull * (new - old), state.average, network)
        return GradientTrainerState(network, average, opt_state, count)

    def result(self, state: GradientTrainerState) -> Any:
        """Return the averaged network."""
        return state.average
