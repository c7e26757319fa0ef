"""The interface of networks for one solution, and the dense network that they are built from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from kacflow.defaults import networks as defaults
from kacflow.networks.activations import ACTIVATIONS, averaged_relu_slope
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

    def for_training(self, kink_width: float) -> "JetNetwork":
        """Return the network with the slope of any ReLU averaged over this width of its features.

        The values stay as they are. With the true slope, a loss on the gradient would jump as a
        kink passes a point, and its derivative would not say where to move the kinks.
        """
        return self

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
    """A multilayer perceptron, h ← σ(hW + b), whose last layer is affine.

    Each matrix has its bias as the last row. It learns low frequencies first, so it
    does badly at kinks, singularities and thin layers unless its features hold them.

    Attributes:
        sizes: The widths of the layers, from the features to the outputs.
        sinusoidal: Whether the first activation is a sine, which suits oscillatory solutions.
        adaptive: Whether each activation has a learnt slope a, as in tanh(a·z).
        activations: The name of σ. With several, each layer learns its own sum Σ aᵢ·σᵢ (Shin,
            Zhang and Karniadakis), which starts as their mean.
        kink_width: See `for_training`. It is zero in a trained model.
    """

    sizes: tuple[int, ...]
    sinusoidal: bool
    adaptive: bool = False
    activations: tuple[str, ...] = ("tanh",)
    kink_width: float = 0.0

    @property
    def layer_shapes(self) -> list[tuple[int, int]]:
        """The shape (inputs + 1, outputs) of each layer's matrix."""
        return [(inputs + 1, outputs) for inputs, outputs in pairwise(self.sizes)]

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The layers' shapes, then those of any learnt sums' coefficients, and of any slopes."""
        hidden, count = len(self.sizes) - 2, len(self.activations)
        return self.layer_shapes + [(count, hidden)] * (count > 1) + [(1, hidden)] * self.adaptive

    def init_weights(self, initialiser: Initialiser, features: Sequence[int] = ()) -> np.ndarray:
        """Return the initial weights. It takes the `features` with these indices, or else all."""
        matrices = initialiser(self, list(features or range(self.sizes[0])))
        weights = np.concatenate(list(map(np.ravel, matrices)))
        return np.pad(weights, (0, self.num_weights - len(weights)))

    def for_training(self, kink_width: float) -> "Mlp":
        """Average the slopes, if it has a ReLU."""
        return replace(self, kink_width=kink_width) if "relu" in self.activations else self

    def jets(self, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any) -> Any:
        """Propagate jets layer by layer. An affine map acts on each derivative alike."""
        # The jet of the constant 1, which the bias multiplies.
        one = np.zeros((len(inputs), *[1] * (inputs.ndim - 1)), inputs.dtype)
        one[0], features = 1, inputs
        for depth, matrix in enumerate(matrices[: len(self.layer_shapes)]):
            if depth:
                if self.adaptive:
                    slope = matrices[-1][0, depth - 1]
                    inputs = inputs * (1 + defaults.ACTIVATION_SLOPE_GAIN * slope)
                derivatives = self._activate(matrices, depth - 1, inputs, features, orders, xp)
                inputs = xp.stack(orders.compose(derivatives, list(inputs)))
            ones = xp.broadcast_to(one, (*inputs.shape[:-1], 1))
            inputs = xp.concatenate([inputs, ones], axis=-1) @ matrix
        return inputs

    def _activate(
        self,
        matrices: list[Any],
        layer: int,
        jets: Any,
        features: Any,
        orders: MultiIndexSet,
        xp: Any,
    ) -> list[Any]:
        """Return a hidden layer's activation and its derivatives, at the values in its `jets`."""
        names = ("sine",) if self.sinusoidal and layer == 0 else self.activations
        by_function = [ACTIVATIONS[name](jets[0], orders.degree, xp) for name in names]
        if self.kink_width and orders.degree:
            slope = averaged_relu_slope(jets, features, orders, self.kink_width, xp)
            by_function[names.index("relu")][1] = slope
        if len(names) == 1:
            return by_function[0]
        shares = 1 / len(names) + matrices[len(self.layer_shapes)][:, layer]
        return [
            sum(shares[index] * part for index, part in enumerate(parts))
            for parts in zip(*by_function, strict=True)
        ]
