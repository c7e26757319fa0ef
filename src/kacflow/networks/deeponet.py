"""A DeepONet: the sum of branch(input at sensors)·trunk(place and time)."""

from itertools import pairwise

import equinox as eqx
import jax
import numpy as np
from jax import Array

from kacflow.networks.fno import Fno
from kacflow.networks.layers import Weights, init_matrix
from kacflow.networks.unet import Unet


class ResidualMlp(eqx.Module):
    """Each matrix has its bias as the last row. Layers of equal width are residual."""

    matrices: tuple[Weights, ...]

    @classmethod
    def create(
        cls, rng: np.random.Generator, sizes: tuple[int, ...], last_gain: float
    ) -> "ResidualMlp":
        *hidden, last = (
            init_matrix(rng, inputs + 1, outputs) for inputs, outputs in pairwise(sizes)
        )
        return cls((*hidden, np.float32(last_gain) * last))

    def __call__(self, values: Array) -> Array:
        first, *hidden, last = self.matrices
        values = values @ first[:-1] + first[-1]
        for weights in hidden:
            values = values + jax.nn.silu(values @ weights[:-1] + weights[-1])
        return values @ last[:-1] + last[-1]


class DeepOnet(eqx.Module):
    encoder: Fno | Unet | None  # the convolutional or FNO part of the branch
    branch: ResidualMlp
    trunk: ResidualMlp | None  # None where the trunk is the solutions' leading modes
