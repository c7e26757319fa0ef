"""Initial weights for a dense network: the default scheme, and the published ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from kacflow.defaults import networks as defaults
from kacflow.networks.mlp import Mlp

# It keeps the second moment from growing with depth (Lu et al., 2020).
_ASYMMETRIC_STD = 0.6007


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """What an initialiser may use of a network's inputs."""

    frequencies: np.ndarray  # (inputs,): how fast the solution varies with each, in radians
    examples: np.ndarray  # (points, inputs)


def frequency_init(
    network: Mlp, inputs: FeatureStatistics, rng: np.random.Generator
) -> list[np.ndarray]:
    """Spread the first layer's weights uniformly over the frequencies that the solution has."""
    first, *hidden, last = (rng.standard_normal(s) / np.sqrt(s[0]) for s in network.layer_shapes)
    first[:-1] = inputs.frequencies[:, None] * rng.uniform(-1, 1, first[:-1].shape)
    first[-1] = rng.uniform(-1, 1, first.shape[1]) * (np.pi if network.sinusoidal else 1)
    return [first, *hidden, defaults.DENSE_HEAD_GAIN * last]


def _variance_scaling_init(
    glorot: bool, uniform: bool, network: Mlp, inputs: FeatureStatistics, rng: np.random.Generator
) -> list[np.ndarray]:
    """Use Glorot's variance 2/(inputs + outputs), or Kaiming's 2/inputs, and zero biases."""
    matrices = []
    for rows, columns in network.layer_shapes:
        size = (rows - 1, columns)
        unit = rng.uniform(-(3**0.5), 3**0.5, size) if uniform else rng.standard_normal(size)
        matrices.append(np.pad(unit * np.sqrt(2 / (rows - 1 + glorot * columns)), [(0, 1), (0, 0)]))
    return matrices


def _asymmetric_init(
    network: Mlp, inputs: FeatureStatistics, rng: np.random.Generator
) -> list[np.ndarray]:
    """Use the randomised asymmetric initialisation (Lu et al., 2020).

    After the first layer, one positive entry for each neuron keeps a ReLU from being born dead.
    """
    matrices = _variance_scaling_init(False, False, network, inputs, rng)[:1]
    for rows, columns in network.layer_shapes[1:]:
        matrices.append(rng.normal(0, _ASYMMETRIC_STD / np.sqrt(rows - 1), (rows, columns)))
        matrices[-1][rng.integers(rows, size=columns), np.arange(columns)] = rng.beta(2, 1, columns)
    return matrices


def _data_dependent_init(
    network: Mlp, inputs: FeatureStatistics, rng: np.random.Generator
) -> list[np.ndarray]:
    """Use Kaiming's weights, and centre each neuron of the first layer on one of the points."""
    first, *rest = _variance_scaling_init(False, False, network, inputs, rng)
    first[-1] = -np.sum(rng.choice(inputs.examples, first.shape[1]).T * first[:-1], axis=0)
    return [first, *rest]


# Each scheme returns one matrix (inputs + 1, outputs) for each layer, with the bias as its last
# row.
_Scheme = Callable[[Mlp, FeatureStatistics, np.random.Generator], list[np.ndarray]]
INITIALISERS: dict[str, _Scheme] = {
    "frequencies": frequency_init,
    "glorot": partial(_variance_scaling_init, True, False),
    "glorot-uniform": partial(_variance_scaling_init, True, True),
    "kaiming": partial(_variance_scaling_init, False, False),
    "kaiming-uniform": partial(_variance_scaling_init, False, True),
    "asymmetric": _asymmetric_init,
    "data-dependent": _data_dependent_init,
}
