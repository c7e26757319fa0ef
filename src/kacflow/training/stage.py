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
from kacflow.devices import on_every_device
from kacflow.training import schedules
from kacflow.training.soap import soap

_AVERAGED_STEPS = 50


@dataclass(frozen=True)
class Stretch:
    """Some steps, and the progress through the budget at each, which runs from 0 to 1."""

    seed: int
    first: int
    last: int
    line: tuple[float, float, float]  # a step, the progress there, and the slope

    def progress_at(self, step: int) -> float:
        known_step, known_progress, slope = self.line
        return known_progress + slope * (step - known_step)


class Stage(eqx.Module):
    """A piece of training. Its state holds all that changes, and its own arrays are its data."""

    @abstractmethod
    def init(self) -> Any: ...

    @abstractmethod
    def step(self, state: Any, key: Array, progress: Array) -> Any:
        """A pure function."""

    @abstractmethod
    def result(self, state: Any) -> Any:
        """The model to use if training stops now."""

    def finished(self, state: Any) -> bool:
        """Whether more steps would gain nothing."""
        return False

    def reopened(self, state: Any) -> Any:
        """The state from which to train a finished run further."""
        return state

    def advance(self, state: Any, stretch: Stretch) -> Any:
        """In one compiled loop, which divides each batch among the devices."""
        span = np.array([stretch.seed, stretch.first, stretch.last], np.int32)
        with serial_blas():
            return on_every_device(_advance, self, state, span, np.array(stretch.line, "f4"))


class HostStage(Stage):
    """One whose steps call NumPy between compiled parts, and take a generator for a key."""

    @abstractmethod
    def step(self, state: Any, key: Any, progress: Any) -> Any: ...

    def advance(self, state: Any, stretch: Stretch) -> Any:
        for index in range(stretch.first, stretch.last):
            rng = np.random.default_rng([stretch.seed, index])
            with serial_blas():
                state = (
                    state
                    if self.finished(state)
                    else self.step(state, rng, stretch.progress_at(index))
                )
        return state


@jax.jit
def _advance(stage: Stage, state: Any, span: Array, line: Array) -> Any:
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


class Descending(NamedTuple):
    network: Any
    average: Any
    optimiser: Any
    steps: Any


class Descent(Stage):
    """SOAP on a stochastic loss. The result is a running average, so stopping early costs less."""

    network: Any
    objective: Objective
    learning_rate: float = eqx.field(static=True)

    def init(self) -> Descending:
        network = self.network
        return jax.device_put(
            Descending(network, network, soap().init(network), np.zeros((), "int32"))
        )

    def step(self, state: Descending, key: Array, progress: Array) -> Descending:
        count = state.steps + 1
        gradients = jax.grad(self.objective.loss)(state.network, key)
        directions, optimiser = soap().update(gradients, state.optimiser)
        rate = self.learning_rate * schedules.linear(count, progress)
        network = jax.tree.map(lambda weight, way: weight - rate * way, state.network, directions)
        pull = jnp.maximum(1 / _AVERAGED_STEPS, 20 / (count + 19))
        average = jax.tree.map(lambda old, new: old + pull * (new - old), state.average, network)
        return Descending(network, average, optimiser, count)

    def result(self, state: Descending) -> Any:
        return state.average
