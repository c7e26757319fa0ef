"""The weights of a DeepONet, and the dense networks that it is made of."""

from itertools import pairwise

import equinox as eqx
import jax
import numpy as np
from jax import Array

from kacflow.networks.fno import Fno
from kacflow.networks.layers import Weights, init_matrix
from kacflow.networks.reduced import ReducedNetwork
from kacflow.networks.unet import Unet


class ResidualMlp(eqx.Module):
    """A dense network: an affine map, residual layers h ← h + silu(hW + b), and an affine map.

    Each matrix has its bias as the last row.
    """

    matrices: tuple[Weights, ...]

    @classmethod
    def create(
        cls, rng: np.random.Generator, sizes: tuple[int, ...], last_gain: float
    ) -> "ResidualMlp":
        """Initialise a network with these layer sizes, of which the hidden ones must be equal."""
        *hidden, last = (
            init_matrix(rng, inputs + 1, outputs) for inputs, outputs in pairwise(sizes)
        )
        return cls((*hidden, np.float32(last_gain) * last))

    def __call__(self, values: Array) -> Array:
        """Map (..., inputs) to (..., outputs)."""
        first, *hidden, last = self.matrices
        values = values @ first[:-1] + first[-1]
        for weights in hidden:
            values = values + jax.nn.silu(values @ weights[:-1] + weights[-1])
        return values @ last[:-1] + last[-1]


Trunk = ResidualMlp | ReducedNetwork


class DeepOnet(eqx.Module):
    """A deep operator network (Lu et al., 2021).

        G(u)(x, t) = Σₖ branchₖ(u at the sensors, parameters)·trunkₖ(x, t)

    `kacflow.models.deeponet.DeepOnetBackbone` holds the sensors, and evaluates the sum. The branch
    maps (B, features) to (B, rank), and the trunk (..., features) to (..., fields·rank).

    It works on any domain, and can be differentiated in x and t. Every answer lies in the span of
    `rank` functions, so it does badly where the solutions' singular values decay slowly, as for
    moving fronts. It cannot see detail between its sensors.

    Attributes:
        encoder: A network that transforms the input on its grid before the sensors read it.
        trunk: A dense network, or one whose channels time scales and shifts. It is None where
            the solutions' POD modes take its place.
    """

    encoder: Fno | Unet | None
    branch: ResidualMlp
    trunk: Trunk | None
