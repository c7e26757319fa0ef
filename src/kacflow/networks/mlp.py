"""The interface of networks for one solution, and the dense network that they are built from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from kacflow.defaults import networks as defaults
from kacflow.networks.jets import MultiIndexSet


class JetNetwork(ABC):
    """A network for one solution, which maps jets of its features to jets of the fields.

    It describes an architecture only. Its weights are one flat vector, which a minimiser owns.
    """

    @property
    @abstractmethod
    def shapes(self) -> list[tuple[int, int]]:
        """The shapes of the matrices that the weights make up."""

    @abstractmethod
    def init_weights(self, initialiser: "Initialiser") -> np.ndarray:
        """Return the initial weights, calling `initialiser` for each dense network in it."""

    @abstractmethod
    def jets(self, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any) -> Any:
        """Map jets (input_orders(orders), ..., features) to jets (orders, ..., fields).

        `matrices` comes from `unflatten`, and `xp` is `numpy` or `jax.numpy`.
        """

    def input_orders(self, orders: MultiIndexSet) -> MultiIndexSet:
        """Return the derivatives of the features that these derivatives of the fields need."""
        return orders

    @property
    def num_weights(self) -> int:
        """The length of the vector of weights."""
        return sum(rows * columns for rows, columns in self.shapes)

    def unflatten(self, weights: Any) -> list[Any]:
        """Split the vector of weights into matrices."""
        ends = np.cumsum([0, *(rows * columns for rows, columns in self.shapes)])
        return [
            weights[a:b].reshape(s) for (a, b), s in zip(pairwise(ends), self.shapes, strict=True)
        ]


# Gives the initial matrices of a dense network, which takes the features with these indices.
Initialiser = Callable[["Mlp", list[int]], list[np.ndarray]]


@dataclass(frozen=True)
class Mlp(JetNetwork):
    """A multilayer perceptron, h ← tanh(hW + b), whose last layer is affine.

    Each matrix has its bias as the last row. It is smooth and learns low frequencies first, so it
    does badly at kinks, singularities and thin layers unless its features hold them.

    Attributes:
        sizes: The widths of the layers, from the features to the outputs.
        sinusoidal: Whether the first activation is a sine, which suits oscillatory solutions.
        adaptive: Whether each activation has a learnt slope a, as in tanh(a·z) (Shin, Zhang and
            Karniadakis).
    """

    sizes: tuple[int, ...]
    sinusoidal: bool
    adaptive: bool = False

    @property
    def layer_shapes(self) -> list[tuple[int, int]]:
        """The shape (inputs + 1, outputs) of each layer's matrix."""
        return [(inputs + 1, outputs) for inputs, outputs in pairwise(self.sizes)]

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The layers' shapes, and then that of one row of slopes if it is adaptive."""
        return self.layer_shapes + [(1, len(self.sizes) - 2)] * self.adaptive

    def init_weights(self, initialiser: Initialiser, features: Sequence[int] = ()) -> np.ndarray:
        """Return the initial weights. It takes the `features` with these indices, or else all."""
        matrices = initialiser(self, list(features or range(self.sizes[0])))
        slopes = np.zeros(self.adaptive * (len(matrices) - 1))
        return np.concatenate([*map(np.ravel, matrices), slopes])

    def jets(self, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any) -> Any:
        """Propagate jets layer by layer. An affine map acts on each derivative alike."""
        # The jet of the constant 1, which the bias multiplies.
        one = np.zeros((len(inputs), *[1] * (inputs.ndim - 1)), inputs.dtype)
        one[0] = 1
        for depth, matrix in enumerate(matrices[: len(self.layer_shapes)]):
            if depth:
                if self.adaptive:
                    slope = matrices[-1][0, depth - 1]
                    inputs = inputs * (1 + defaults.ACTIVATION_SLOPE_GAIN * slope)
                is_sine = self.sinusoidal and depth == 1
                activation = _sine_derivatives if is_sine else _tanh_derivatives
                derivatives = activation(inputs[0], orders.degree, xp)
                inputs = xp.stack(orders.compose(derivatives, list(inputs)))
            ones = xp.broadcast_to(one, (*inputs.shape[:-1], 1))
            inputs = xp.concatenate([inputs, ones], axis=-1) @ matrix
        return inputs


def _sine_derivatives(value: Any, degree: int, xp: Any) -> list[Any]:
    """Return sin and its derivatives up to `degree`."""
    sine, cosine = xp.sin(value), xp.cos(value) if degree else 0
    return [(sine, cosine, -sine, -cosine)[k % 4] for k in range(degree + 1)]


def _tanh_derivatives(value: Any, degree: int, xp: Any) -> list[Any]:
    """Return tanh and its derivatives up to `degree`, each as a polynomial in tanh."""
    derivatives, polynomial = [xp.tanh(value)], Polynomial([0, 1])
    for _ in range(degree):
        polynomial = polynomial.deriv() * Polynomial([1, 0, -1])
        derivatives.append(
            sum(float(c) * derivatives[0] ** n for n, c in enumerate(polynomial.coef) if c)
        )
    return derivatives
