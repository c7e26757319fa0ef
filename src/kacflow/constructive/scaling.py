"""Trading the size of the weights for depth and width."""

import math

import numpy as np
from scipy import sparse

from kacflow.constructive.network import Layer, Network, affine, check_size, require

_GROWTH = 4.0  # in each layer of an amplifier, unless the bound allows more


def amplifier(gain: float, bound: float = 1.0, inputs: int = 1) -> Network:
    """Return x ↦ gain·x, with no weight above the bound.

    Copies of φ(x) and of φ(-x) add up to what a single weight may not be.
    """
    require(
        0 < bound < math.inf and math.isfinite(gain),
        "The bound must be positive, and the gain finite.",
    )
    copies = math.ceil(_GROWTH / bound)
    growth = copies * bound
    depth = max(1, math.ceil(math.log(max(abs(gain) / bound, 1), growth)))
    check_size(2 * inputs * (depth - 1) * copies**2 + 4 * inputs * copies)
    signs = np.repeat([bound, -bound], copies)
    identity = sparse.eye_array(inputs)
    layers = affine(sparse.kron(identity, signs[:, None])).layers
    if depth > 1:
        spread = sparse.kron(sparse.eye_array(2 * inputs), np.full((copies, copies), bound))
        layers += affine(spread).layers * (depth - 1)
    remainder = np.clip(gain / bound / growth**depth, -1, 1)
    return Network(layers + affine(sparse.kron(identity, remainder * signs[None])).layers)


def rescaled(network: Network, bound: float = 1.0) -> Network:
    """Return the same function, with no weight above the bound.

    Each layer shrinks by a power of two, which rounds nothing. An amplifier then undoes them all.
    """
    require(0 < bound < math.inf, f"The bound on the weights must be positive, and is {bound}.")
    layers, halvings = [], 0
    for weights, biases in network.layers:
        biases = np.ldexp(biases, -halvings)
        largest = np.abs(np.append(weights.data, biases)).max()
        more = math.ceil(math.log2(largest / bound) + 1e-12) if largest > bound else 0
        layers.append(Layer(weights * 2.0**-more, np.ldexp(biases, -more)))
        halvings += more
    require(halvings < 900, f"Rescaling needs a gain of 2^{halvings}, which float64 cannot hold.")
    if not halvings:
        return network
    return Network(tuple(layers)).then(amplifier(2.0**halvings, bound, network.outputs))
