"""First weights for a dense network: our own, and the published schemes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from kacflow.networks.mlp import Mlp

_ASYMMETRIC_SPREAD = 0.6007  # it keeps the second moment from growing (Lu et al., 2020)


@dataclass(frozen=True, eq=False)
class Inputs:
    """What is known of a network's inputs."""

    frequencies: np.ndarray  # at which the solution varies in each
    examples: np.ndarray  # (points, inputs)


def by_frequency(network: Mlp, inputs: Inputs, rng: np.random.Generator) -> list[np.ndarray]:
    first, *hidden, last = (rng.standard_normal(s) / np.sqrt(s[0]) for s in network.layers)
    first[:-1] = inputs.frequencies[:, None] * rng.uniform(-1, 1, first[:-1].shape)
    first[-1] = rng.uniform(-1, 1, first.shape[1]) * (np.pi if network.wavy else 1)
    return [first, *hidden, 0.1 * last]


def _by_variance(
    glorot: bool, uniform: bool, network: Mlp, inputs: Inputs, rng: np.random.Generator
) -> list[np.ndarray]:
    """With no biases. Kaiming's variance goes by the inputs alone."""
    matrices = []
    for rows, columns in network.layers:
        size = (rows - 1, columns)
        unit = rng.uniform(-(3**0.5), 3**0.5, size) if uniform else rng.standard_normal(size)
        matrices.append(np.pad(unit * np.sqrt(2 / (rows - 1 + glorot * columns)), [(0, 1), (0, 0)]))
    return matrices


def _asymmetric(network: Mlp, inputs: Inputs, rng: np.random.Generator) -> list[np.ndarray]:
    """After the first layer, one positive entry for each neuron keeps it from being born dead."""
    matrices = _by_variance(False, False, network, inputs, rng)[:1]
    for rows, columns in network.layers[1:]:
        matrices.append(rng.normal(0, _ASYMMETRIC_SPREAD / np.sqrt(rows - 1), (rows, columns)))
        matrices[-1][rng.integers(rows, size=columns), np.arange(columns)] = rng.beta(2, 1, columns)
    return matrices


def _data_dependent(network: Mlp, inputs: Inputs, rng: np.random.Generator) -> list[np.ndarray]:
    """Each neuron of the first layer is centred on one of the points."""
    first, *rest = _by_variance(False, False, network, inputs, rng)
    first[-1] = -np.sum(rng.choice(inputs.examples, first.shape[1]).T * first[:-1], axis=0)
    return [first, *rest]


STARTS: dict[str, Callable[[Mlp, Inputs, np.random.Generator], list[np.ndarray]]] = {
    "frequencies": by_frequency,
    "glorot": partial(_by_variance, True, False),
    "glorot-uniform": partial(_by_variance, True, True),
    "kaiming": partial(_by_variance, False, False),
    "kaiming-uniform": partial(_by_variance, False, True),
    "asymmetric": _asymmetric,
    "data-dependent": _data_dependent,
}
