"""The `legendre` backbone: the coefficients of a POD basis, as polynomials of the inputs."""

import math
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults.chaos import TAIL_TERMS
from kacflow.models.operator import OperatorBackbone
from kacflow.networks.layers import Weights
from kacflow.numerics.legendre import products
from kacflow.spaces.grid import Shape

_BATCH_SIZE = 512


class ChaosExpansion(eqx.Module):
    """Steady fields as Σ coefficient·polynomial·mode.

    Attributes:
        half_widths: Those of the encoded inputs' ranges, (inputs,).
        degrees: Each term's degree in each input, (terms, inputs).
        coefficients: (terms, rank).
        modes: Encoded, as (rank, fields, nodes).
        max_degree: The largest of the degrees.
    """

    half_widths: Weights
    degrees: Weights
    coefficients: Weights
    modes: Weights
    max_degree: int = eqx.field(static=True)

    def __call__(self, numbers: Any, xp: Any) -> Any:
        """Return the modes' weights (B, rank), for encoded inputs (B, inputs)."""
        terms = products(self.degrees, numbers / self.half_widths, self.max_degree, xp)
        return terms.T @ self.coefficients

    def tail_size(self, numbers: Any, xp: Any) -> Any:
        """Return (B,): the size of the least terms, which are like those that were left out.

        Polynomials of high degree peak at the corners of the ranges, and so does the error.
        """
        degrees, coefficients, widths = map(
            np.asarray, (self.degrees, self.coefficients, self.half_widths)
        )
        tail = np.arange(len(degrees) // 2, len(degrees))
        tail = tail[:: math.ceil(len(tail) / TAIL_TERMS)]
        terms = products(degrees[tail], numbers / widths, self.max_degree, xp)
        return xp.sqrt(np.square(coefficients[tail], dtype=float).sum(axis=1) @ terms**2)


class ChaosBackbone(OperatorBackbone):
    """A `ChaosExpansion` as an operator's backbone."""

    network: ChaosExpansion
    takes_shared_channels: ClassVar[bool] = True

    @property
    def reads_channels(self) -> bool:
        """False, since every input is a number."""
        return False

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        """Return the coefficients (B, T, rank) of `output_modes`."""
        return jnp.repeat(self.network(numbers, jnp)[:, None], len(times), axis=1)

    def output_modes(self, shape: Shape) -> Any:
        """Return the modes, (rank, fields, *shape)."""
        return self.network.modes.reshape(*self.network.modes.shape[:2], *shape)

    def projection_error(self, channels: np.ndarray) -> np.ndarray:
        """Return zeros, (B,)."""
        return np.zeros(len(channels))

    def batch_size(self, shape: Shape) -> int:
        """Return the inputs whose terms stay in the cache."""
        return _BATCH_SIZE
