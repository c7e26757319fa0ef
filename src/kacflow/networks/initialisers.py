"""First weights for a dense network: our own, and the published schemes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from kacflow.networks.mlp import Mlp

_ASYMMETRIC_STD = 0.6007  # it keeps the second moment from growing (Lu et al., 2020)


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """What is known of a network's inputs."""

    frequencies: np.ndarray  # at which the solution varies in each
    examples: np.ndarray  # (points, inputs)


def frequency_init(
    network: Mlp, inputs: FeatureStatistics, rng: np.random.Generator
) -> list[np.ndarray]:
    first, *hidden, last = (rng.standard_normal(s) / np.sqrt(s[0]) for s in network.layer_shapes)
    first[:-1] = inputs.frequencies[:, None] * rng.uniform(-1, 1, first[:-1].shape)
    first[-1] = rng.uniform(-1, 1, first.shape[1]) * (np.pi if network.sinusoidal else 1)
    return [first, *hidden, 0.1 * last]


def _variance_scaling_init(
    glorot: bool, uniform: bool, network: Mlp, inputs: FeatureStatistics, rng: np.random.Generator
) -> list[np.ndarray]:
    """With no biases. Kaiming's variance goes by the inputs alone."""
    matrices = []
    for rows, columns in network.layer_shapes:
        size = (rows - 1, columns)
        unit = rng.uniform(-(3**0.5), 3**0.5, size) if uniform else rng.standard_normal(size)
        matrices.append(np.pad(unit * np.sqrt(2 / (rows - 1 + glorot * columns)), [(0, 1), (0, 0)]))
    return matrices


def _asymmetric_init(
    network: Mlp, inputs: FeatureStatistics, rng: np.random.Generator
) -> list[np.ndarray]:
    """After the first layer, one positive entry for each neuron keeps it from being born dead."""
    matrices = _variance_scaling_init(False, False, network, inputs, rng)[:1]
    for rows, columns in network.layer_shapes[1:]:
        matrices.append(rng.normal(0, _ASYMMETRIC_STD / np.sqrt(rows - 1), (rows, columns)))
        matrices[-1][rng.integers(rows, size=columns), np.arange(columns)] = rng.beta(2, 1, columns)
    return matrices


def _data_dependent_init(
    network: Mlp, inputs: FeatureStatistics, rng: np.random.Generator
) -> list[np.ndarray]:
    """Each neuron of the first layer is centred on one of the points."""
    first, *rest = _variance_scaling_init(False, False, network, inputs, rng)
    first[-1] = -np.sum(rng.choice(inputs.examples, first.shape[1]).T * first[:-1], axis=0)
    return [first, *rest]


INITIALISERS: dict[
    str, Callable[[Mlp, FeatureStatistics, np.random.Generator], list[np.ndarray]]
] = {
    "frequencies": frequency_init,
    "glorot": partial(_variance_scaling_init, True, False),
    "glorot-uniform": partial(_variance_scaling_init, True, True),
    "kaiming": partial(_variance_scaling_init, False, False),
    "kaiming-uniform": partial(_variance_scaling_init, False, True),
    "asymmetric": _asymmetric_init,
    "data-dependent": _data_dependent_init,
}
