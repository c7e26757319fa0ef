"""What the loop advances, and the most common kind: gradient descent on a loss."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.cores import serial_blas
from kacflow.devices import run_sharded
from kacflow.training import schedules
from kacflow.training.soap import soap

_AVERAGED_STEPS = 50


@dataclass(frozen=True)
class StepRange:
    """Some steps, and the progress through the budget at each, which runs from 0 to 1."""

    seed: int
    start: int
    stop: int
    progress_line: tuple[float, float, float]  # a step, the progress there, and the slope

    def progress_at(self, step: int) -> float:
        known_step, known_progress, slope = self.progress_line
        return known_progress + slope * (step - known_step)


class Trainer(eqx.Module):
    """A piece of training. Its state holds all that changes, and its own arrays are its data."""

    @abstractmethod
    def init(self) -> Any: ...

    @abstractmethod
    def step(self, state: Any, key: Array, progress: Array) -> Any:
        """A pure function."""

    @abstractmethod
    def result(self, state: Any) -> Any:
        """The model to use if training stops now."""

    def converged(self, state: Any) -> bool:
        """Whether more steps would gain nothing."""
        return False

    def resume_state(self, state: Any) -> Any:
        """The state from which to train a finished run further."""
        return state

    def advance(self, state: Any, stretch: StepRange) -> Any:
        """In one compiled loop, which divides each batch among the devices."""
        span = np.array([stretch.seed, stretch.start, stretch.stop], np.int32)
        with serial_blas():
            return run_sharded(_advance, self, state, span, np.array(stretch.progress_line, "f4"))


class HostTrainer(Trainer):
    """One whose steps call NumPy between compiled parts, and take a generator for a key."""

    @abstractmethod
    def step(self, state: Any, key: Any, progress: Any) -> Any: ...

    def advance(self, state: Any, stretch: StepRange) -> Any:
        for index in range(stretch.start, stretch.stop):
            rng = np.random.default_rng([stretch.seed, index])
            with serial_blas():
                state = (
                    state
                    if self.converged(state)
                    else self.step(state, rng, stretch.progress_at(index))
                )
        return state


@jax.jit
def _advance(stage: Trainer, state: Any, span: Array, line: Array) -> Any:
    seed, first, last = span
    known_step, known_progress, slope = line

    def one_step(index: Array, state: Any) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), index)
        return stage.step(state, key, known_progress + slope * (index - known_step))

    # With a GPU's own rounding, to ten bits, a loss could not fall below a thousandth.
    with jax.default_matmul_precision("highest"):
        return jax.lax.fori_loop(first, last, one_step, state)


class Objective(Protocol):
    def loss(self, network: Any, key: Array) -> Array: ...


class GradientTrainerState(NamedTuple):
    network: Any
    average: Any
    opt_state: Any
    steps: Any


class GradientTrainer(Trainer):
    """SOAP on a stochastic loss. The result is a running average, so stopping early costs less."""

    network: Any
    objective: Objective
    learning_rate: float = eqx.field(static=True)

    def init(self) -> GradientTrainerState:
        network = self.network
        return jax.device_put(
            GradientTrainerState(network, network, soap().init(network), np.zeros((), "int32"))
        )

    def step(
        self, state: GradientTrainerState, key: Array, progress: Array
    ) -> GradientTrainerState:
        count = state.steps + 1
        gradients = jax.grad(self.objective.loss)(state.network, key)
        directions, optimiser = soap().update(gradients, state.opt_state)
        rate = self.learning_rate * schedules.linear(count, progress)
        network = jax.tree.map(lambda weight, way: weight - rate * way, state.network, directions)
        pull = jnp.maximum(1 / _AVERAGED_STEPS, 20 / (count + 19))
        average = jax.tree.map(lambda old, new: old + pull * (new - old), state.average, network)
        return GradientTrainerState(network, average, optimiser, count)

    def result(self, state: GradientTrainerState) -> Any:
        return state.average
