"""What the loop advances, and the most common kind: gradient descent on a loss."""

from abc import abstractmethod
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kacflow.training.soap import soap

_WARM_UP_STEPS = 30
_HELD_SHARE = 0.2  # of the budget, before the learning rate falls in a line to zero
_AVERAGED_STEPS = 50


class Stage(eqx.Module):
    """A piece of training. Its state holds all that changes, and its own arrays are its data."""

    @abstractmethod
    def init(self) -> Any: ...

    @abstractmethod
    def step(self, state: Any, key: Array, progress: Array) -> Any:
        """A pure function. `progress` runs from 0 to 1 over the budget."""

    @abstractmethod
    def result(self, state: Any) -> Any:
        """The model to use if training stops now."""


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

    def init(self) -> _Descending:
        return _Descending(
            self.network, self.network, soap().init(self.network), jnp.zeros((), "int32")
        )

    def step(self, state: _Descending, key: Array, progress: Array) -> _Descending:
        count = state.steps + 1
        gradients = jax.grad(self.objective.loss)(state.network, key)
        directions, optimiser = soap().update(gradients, state.optimiser)
        schedule = jnp.clip((1 - progress) / (1 - _HELD_SHARE), 0, 1)
        rate = self.learning_rate * schedule * jnp.minimum(1, count / _WARM_UP_STEPS)
        network = jax.tree.map(lambda weight, way: weight - rate * way, state.network, directions)
        pull = jnp.maximum(1 / _AVERAGED_STEPS, 20 / (count + 19))
        average = jax.tree.map(lambda old, new: old + pull * (new - old), state.average, network)
        return _Descending(network, average, optimiser, count)

    def result(self, state: _Descending) -> Any:
        return state.average
