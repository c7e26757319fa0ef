"""A ReLU network as sparse float64 layers, and the ways to combine such networks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from kacflow import limits
from kacflow.errors import InputError

_CHUNK_VALUES = 2**21


class Layer(NamedTuple):
    """The affine map x ↦ weights·x + biases."""

    weights: sparse.csr_array  # (outputs, inputs)
    biases: np.ndarray


def check_size(weights: float) -> None:
    """Raise an `InputError` if a network with so many nonzero weights is too large to build."""
    if weights > limits.CONSTRUCTED_WEIGHTS:
        raise InputError(
            f"The network would have about {weights:.2g} nonzero weights, past the limit of "
            f"{limits.CONSTRUCTED_WEIGHTS:.2g}."
        )


def require(condition: Any, message: str) -> None:
    """Raise an `InputError` with this message unless the condition holds."""
    if not condition:
        raise InputError(message)


@dataclass(frozen=True, eq=False)
class Network:
    """Affine layers, with a ReLU φ between each and the next."""

    layers: tuple[Layer, ...]

    def __post_init__(self) -> None:
        for first, second in pairwise(self.layers):
            outputs, inputs = first.weights.shape[0], second.weights.shape[1]
            require(
                outputs == inputs,
                f"A layer with {outputs} outputs cannot feed one with {inputs} inputs.",
            )
        require(np.isfinite(self.largest_weight), "A weight is not a finite number.")

    @property
    def inputs(self) -> int:
        """The number of inputs."""
        return int(self.layers[0].weights.shape[1])

    @property
    def outputs(self) -> int:
        """The number of outputs."""
        return len(self.layers[-1].biases)

    @property
    def depth(self) -> int:
        """The number of affine layers."""
        return len(self.layers)

    @property
    def width(self) -> int:
        """The number of neurons in the widest hidden layer."""
        return max((len(layer.biases) for layer in self.layers[:-1]), default=0)

    @property
    def size(self) -> int:
        """The number of nonzero weights and biases."""
        return sum(
            layer.weights.count_nonzero() + np.count_nonzero(layer.biases) for layer in self.layers
        )

    @property
    def largest_weight(self) -> float:
        """The largest magnitude of a weight or a bias."""
        return float(np.max([np.abs(np.append(w.data, b)).max() for w, b in self.layers]))

    def __call__(self, points: Any) -> np.ndarray:
        """Map points (..., inputs) to (..., outputs)."""
        points = np.asarray(points, float)
        require(
            points.shape[-1:] == (self.inputs,),
            f"Points need the shape (..., {self.inputs}), and have {points.shape}.",
        )
        rows = points.reshape(-1, self.inputs)
        parts = np.array_split(rows, 1 + len(rows) * self.width // _CHUNK_VALUES)
        return np.vstack(list(map(self._forward, parts))).reshape(*points.shape[:-1], self.outputs)

    def _forward(self, rows: np.ndarray) -> np.ndarray:
        values = rows.T
        for index, (weights, biases) in enumerate(self.layers):
            values = weights @ (np.maximum(values, 0) if index else values) + biases[:, None]
        return values.T

    def then(self, other: "Network") -> "Network":
        """Return other ∘ self. The outputs pass as φ(z) - φ(-z), so no weight grows."""
        (weights, biases), (following, offsets) = self.layers[-1], other.layers[0]
        both = Layer(sparse.vstack([weights, -weights], "csr"), np.append(biases, -biases))
        joined = Layer(sparse.hstack([following, -following], "csr"), offsets)
        require(
            self.outputs == other.inputs,
            f"{self.outputs} outputs cannot feed {other.inputs} inputs.",
        )
        return Network((*self.layers[:-1], both, joined, *other.layers[1:]))

    def merged(self, other: "Network") -> "Network":
        """Return other ∘ self in one layer fewer than `then`, at the price of larger weights."""
        (weights, biases), (following, offsets) = self.layers[-1], other.layers[0]
        require(
            self.outputs == other.inputs,
            f"{self.outputs} outputs cannot feed {other.inputs} inputs.",
        )
        product = Layer(following @ weights, following @ biases + offsets)
        return Network((*self.layers[:-1], product, *other.layers[1:]))


def affine(weights: Any, biases: Any = 0.0) -> Network:
    """Return the network of one layer. A vector of weights gives one output."""
    matrix = sparse.csr_array(
        weights if sparse.issparse(weights) else np.atleast_2d(weights), dtype=float
    )
    require(
        np.shape(biases) in ((), matrix.shape[:1]),
        f"{matrix.shape[0]} rows need as many biases, or one.",
    )
    return Network((Layer(matrix, np.zeros(matrix.shape[0]) + biases),))


def selection(indices: Sequence[int], inputs: int) -> Network:
    """Return the layer whose outputs are these of its inputs."""
    return affine(sparse.eye_array(inputs, format="csr")[np.asarray(indices)])


def chain(networks: Sequence[Network]) -> Network:
    """Feed each network to the next, as `then` does."""
    check_size(sum(network.size for network in networks))
    if len(networks) == 1:
        return networks[0]
    half = len(networks) // 2
    return chain(networks[:half]).then(chain(networks[half:]))


def repeated(network: Network, count: int) -> Network:
    """Run so many copies of a network, each on inputs of its own."""
    check_size(count * network.size)
    identity = sparse.eye_array(count)
    return Network(
        tuple(
            Layer(sparse.kron(identity, weights, "csr"), np.tile(biases, count))
            for weights, biases in network.layers
        )
    )


def compose_with_relu(first: Network, second: Network) -> Network:
    """Return second ∘ φ ∘ first."""
    return Network(first.layers + second.layers)


def beside(networks: Sequence[Network]) -> Network:
    """Run the networks in parallel, each on inputs of its own.

    A shallower one is extended by weights of 1.
    """
    require(networks, "Give at least one network.")
    check_size(sum(network.size for network in networks))
    depth = max(network.depth for network in networks)
    layers = zip(*(_pad_depth(network, depth).layers for network in networks), strict=True)
    return Network(
        tuple(
            Layer(
                sparse.block_diag([layer.weights for layer in same], "csr"),
                np.concatenate([layer.biases for layer in same]),
            )
            for same in layers
        )
    )


def together(networks: Sequence[Network]) -> Network:
    """Run the networks in parallel, all on the same inputs."""
    require(
        len({network.inputs for network in networks}) == 1,
        "The networks must have as many inputs each.",
    )
    copies = sparse.vstack([sparse.eye_array(networks[0].inputs)] * len(networks))
    return affine(copies).merged(beside(networks))


def _pad_depth(network: Network, depth: int) -> Network:
    """Return the same function, in so many layers."""
    if network.depth == depth:
        return network
    split = network.then(affine(sparse.eye_array(network.outputs)))
    carried = affine(sparse.eye_array(2 * network.outputs)).layers * (depth - split.depth)
    return Network((*split.layers[:-1], *carried, split.layers[-1]))
