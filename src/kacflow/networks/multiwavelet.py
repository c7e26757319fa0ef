"""The multiwavelet operator of Gupta, Xiao and Bogdan (2021), on one axis.

Each group of channels is read as Legendre coefficients on a cell. The kernel is applied in its
non-standard form: three small convolutions that every scale shares, and a matrix on the coarsest.
"""

import math
from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array
from numpy.polynomial import legendre

from kacflow.networks.layers import Embedding, Weights, init_matrix
from kacflow.networks.stencil import init_kernel, stencil_conv

_ORDER = 4
_COARSEST_CELLS = 4


@cache
def wavelet_filters(width: int) -> np.ndarray:
    """Orthogonal: from the coefficients of two cells, to the smooth and the detail of both."""
    nodes, weights = legendre.leggauss(_ORDER)
    norms = np.sqrt(np.arange(_ORDER) + 0.5)
    halves = [
        (legendre.legvander(nodes, _ORDER - 1) * norms).T
        * weights
        @ (legendre.legvander((nodes + side) / 2, _ORDER - 1) * norms)
        for side in (-1, 1)
    ]
    smooth = np.vstack(halves) / math.sqrt(2)
    both = np.hstack([smooth, scipy.linalg.null_space(smooth.T)])
    blocks = [
        [np.kron(np.eye(width // _ORDER), part) for part in np.hsplit(row, 2)]
        for row in np.vsplit(both, 2)
    ]
    return np.block(blocks).astype(np.float32)


class MultiwaveletBlock(eqx.Module):
    gate: Weights
    to_detail: Weights  # from the smooth part and the detail
    to_smooth: Weights  # from the detail
    coarsest: Weights
    output_weights: Weights

    def __call__(self, hidden: Array, context: Array, walled: tuple[bool, ...]) -> Array:
        scale, shift = jnp.split(context @ self.gate, 2, axis=1)
        size = _COARSEST_CELLS * 2 ** math.ceil(math.log2(max(len(hidden) / _COARSEST_CELLS, 1)))
        padded = jnp.pad(
            hidden, [(0, size - len(hidden)), (0, 0), (0, 0)], "edge" if walled[0] else "wrap"
        )
        return (
            hidden
            + jax.nn.silu(self._apply_kernel(padded, walled)[: len(hidden)] * (1 + scale) + shift)
            @ self.output_weights
        )

    def _apply_kernel(self, smooth: Array, walled: tuple[bool, ...]) -> Array:
        if len(smooth) == _COARSEST_CELLS:
            return stencil_conv(smooth, self.coarsest, walled)
        cells, batch, width = smooth.shape
        both = jnp.concatenate([smooth[::2], smooth[1::2]], axis=-1) @ wavelet_filters(width)
        coarser = self._apply_kernel(both[..., :width], walled) + stencil_conv(
            both[..., width:], self.to_smooth, walled
        )
        pairs = (
            jnp.concatenate([coarser, stencil_conv(both, self.to_detail, walled)], axis=-1)
            @ wavelet_filters(width).T
        )
        return pairs.reshape(cells // 2, batch, 2, width).swapaxes(1, 2).reshape(smooth.shape)


class Multiwavelet(eqx.Module):
    """It is called as the `Fno` is."""

    embedding: Embedding
    lift: Weights
    blocks: tuple[MultiwaveletBlock, ...]
    head: Weights
    rate_head: Weights
    nonperiodic: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        rng: np.random.Generator,
        sizes: tuple[int, int, int],
        embedding: Embedding,
        width: int,
        shape: tuple[int, ...],
        walled: tuple[bool, ...],
    ) -> "Multiwavelet":
        (inputs, outputs, rates), width = sizes, _ORDER * math.ceil(width / _ORDER)

        def block() -> MultiwaveletBlock:
            detail, smooth, coarsest = (
                init_kernel(rng, 1, count * width, width, 0.6) for count in (2, 1, 1)
            )
            return MultiwaveletBlock(
                init_matrix(rng, embedding.size, 2 * width, 0.3),
                detail,
                smooth,
                coarsest,
                init_matrix(rng, width, width, 0.3),
            )

        heads = (
            init_matrix(rng, width, outputs, 0.01),
            init_matrix(rng, embedding.size, rates, 0.01),
        )
        return cls(embedding, init_matrix(rng, inputs, width), (block(), block()), *heads, walled)

    def __call__(self, values: Array, time: Array, conditions: Array) -> tuple[Array, Array]:
        context, hidden = self.embedding(time, conditions), values @ self.lift
        for block in self.blocks:
            hidden = block(hidden, context, self.nonperiodic)
        return hidden @ self.head, context @ self.rate_head
