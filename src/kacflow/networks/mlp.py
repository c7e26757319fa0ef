"""A small dense network that carries jets. Its activation is tanh, or first a sine for waves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from kacflow.networks.jets import MultiIndexSet

_SLOPE_GAIN = 5.0  # so that a slope learns faster than a weight


class JetNetwork(ABC):
    """A function of features, for one solution. Its weights are one vector."""

    @property
    @abstractmethod
    def shapes(self) -> list[tuple[int, int]]:
        """Of the matrices that the weights make up."""

    @abstractmethod
    def init_weights(self, first: "Initialiser") -> np.ndarray:
        """Its first weights, given those of each dense network in it."""

    @abstractmethod
    def jets(self, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any) -> Any:
        """(`needs(orders)`, ..., features) to (orders, ..., fields)."""

    def input_orders(self, orders: MultiIndexSet) -> MultiIndexSet:
        return orders

    @property
    def num_weights(self) -> int:
        return sum(rows * columns for rows, columns in self.shapes)

    def unflatten(self, weights: Any) -> list[Any]:
        ends = np.cumsum([0, *(rows * columns for rows, columns in self.shapes)])
        return [
            weights[a:b].reshape(s) for (a, b), s in zip(pairwise(ends), self.shapes, strict=True)
        ]


Initialiser = Callable[["Mlp", list[int]], list[np.ndarray]]  # from which features it takes


@dataclass(frozen=True)
class Mlp(JetNetwork):
    """Each layer's matrix has its bias as the last row. If `adaptive`, each has a slope too."""

    sizes: tuple[int, ...]
    sinusoidal: bool
    adaptive: bool = False

    @property
    def layer_shapes(self) -> list[tuple[int, int]]:
        return [(inputs + 1, outputs) for inputs, outputs in pairwise(self.sizes)]

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return self.layer_shapes + [(1, len(self.sizes) - 2)] * self.adaptive

    def init_weights(self, first: Initialiser, features: Sequence[int] = ()) -> np.ndarray:
        matrices = first(self, list(features or range(self.sizes[0])))
        return np.concatenate(
            [*map(np.ravel, matrices), np.zeros(self.adaptive * (len(matrices) - 1))]
        )

    def jets(self, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any) -> Any:
        one = np.zeros((len(inputs), *[1] * (inputs.ndim - 1)), inputs.dtype)
        one[0] = 1
        for depth, matrix in enumerate(matrices[: len(self.layer_shapes)]):
            if depth:
                if self.adaptive:
                    inputs = inputs * (1 + _SLOPE_GAIN * matrices[-1][0, depth - 1])
                activation = (
                    _sine_derivatives if self.sinusoidal and depth == 1 else _tanh_derivatives
                )
                inputs = xp.stack(
                    orders.compose(activation(inputs[0], orders.degree, xp), list(inputs))
                )
            ones = xp.broadcast_to(one, (*inputs.shape[:-1], 1))
            inputs = xp.concatenate([inputs, ones], axis=-1) @ matrix
        return inputs


def _sine_derivatives(value: Any, degree: int, xp: Any) -> list[Any]:
    sine, cosine = xp.sin(value), xp.cos(value) if degree else 0
    return [(sine, cosine, -sine, -cosine)[k % 4] for k in range(degree + 1)]


def _tanh_derivatives(value: Any, degree: int, xp: Any) -> list[Any]:
    """Each derivative is a polynomial in the function itself."""
    derivatives, polynomial = [xp.tanh(value)], Polynomial([0, 1])
    for _ in range(degree):
        polynomial = polynomial.deriv() * Polynomial([1, 0, -1])
        derivatives.append(
            sum(float(c) * derivatives[0] ** n for n, c in enumerate(polynomial.coef) if c)
        )
    return derivatives
