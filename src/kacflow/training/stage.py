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
from kacflow.training.soap import soap

_WARM_UP_STEPS = 30
_HELD_SHARE = 0.2  # of the budget, before the learning rate falls in a line to zero
_AVERAGED_STEPS = 50


@dataclass(frozen=True)
class Stretch:
    """Some steps, and the progress through the budget at each, which runs from 0 to 1."""

    seed: int
    first: int
    last: int
    line: tuple[float, float, float]  # a step, the progress there, and the slope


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

    def advance(self, state: Any, stretch: Stretch) -> Any:
        """In one compiled loop."""
        span = np.array([stretch.seed, stretch.first, stretch.last], np.int32)
        with serial_blas():
            return jax.block_until_ready(_advance(self, state, span, np.array(stretch.line, "f4")))


class HostStage(Stage):
    """One whose steps call NumPy between compiled parts, and take a generator for a key."""

    @abstractmethod
    def step(self, state: Any, key: Any, progress: Any) -> Any: ...

    def advance(self, state: Any, stretch: Stretch) -> Any:
        known_step, known_progress, slope = stretch.line
        for index in range(stretch.first, stretch.last):
            progress = known_progress + slope * (index - known_step)
            with serial_blas():
                state = self.step(state, np.random.default_rng([stretch.seed, index]), progress)
        return state


@jax.jit
def _advance(stage: Stage, state: Any, span: Array, line: Array) -> Any:
    seed, first, last = span
    known_step, known_progress, slope = line

    def one_step(index: Array, state: Any) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), index)
        return stage.step(state, key, known_progress + slope * (index - known_step))

    return jax.lax.fori_loop(first, last, one_step, state)


def schedule(count: Any, progress: Any) -> Array:
    """The share of the learning rate to use."""
    return jnp.clip((1 - progress) / (1 - _HELD_SHARE), 0, 1) * jnp.minimum(
        1, count / _WARM_UP_STEPS
    )


class Objective(Protocol):
    def loss(self, network: Any, key: Array) -> Array: ...


class _Descending(NamedTuple):
    network: Any
    average: Any
    optimiser: Any
    steps: Array


class Descent(Stage):
    """SOAP on a stochastic loss. The result is a running average, so stopping early costs less."""

    network: Any
    objective: Objective
    learning_rate: float = eqx.field(static=True)

    @eqx.filter_jit
    def init(self) -> _Descending:
        return _Descending(
            self.network, self.network, soap().init(self.network), jnp.zeros((), "int32")
        )

    def step(self, state: _Descending, key: Array, progress: Array) -> _Descending:
        count = state.steps + 1
        gradients = jax.grad(self.objective.loss)(state.network, key)
        directions, optimiser = soap().update(gradients, state.optimiser)
        rate = self.learning_rate * schedule(count, progress)
        network = jax.tree.map(lambda weight, way: weight - rate * way, state.network, directions)
        pull = jnp.maximum(1 / _AVERAGED_STEPS, 20 / (count + 19))
        average = jax.tree.map(lambda old, new: old + pull * (new - old), state.average, network)
        return _Descending(network, average, optimiser, count)

    def result(self, state: _Descending) -> Any:
        return state.average
