"""A multiwavelet neural operator on one axis."""

import math
from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array
from numpy.polynomial import legendre

from kacflow.defaults import networks as defaults
from kacflow.networks.layers import Embedding, Weights, init_matrix, modulate
from kacflow.networks.stencil import init_kernel, stencil_conv

# Saved weights depend on both.
_ORDER = 4  # Legendre polynomials on a cell
_COARSEST_CELLS = 4


@cache
def wavelet_filters(width: int) -> np.ndarray:
    """Return the orthogonal matrix (2·width, 2·width) of one level of the multiwavelet transform.

    It maps the Legendre coefficients of two cells to the smooth part and the detail of their union.
    """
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


def _count_halvings(cells: int) -> int:
    return math.ceil(math.log2(max(cells / _COARSEST_CELLS, 1)))


class MultiwaveletBlock(eqx.Module):
    """A residual block, h ← h + silu(K(h)·(1 + scale) + shift)·W, with a multiwavelet kernel K.

    A linear one has no `gate`, and is h ← h + K(h)·W.
    """

    gate: Weights | None
    level_gates: Weights | None  # (levels, embedding, width), from the coarsest
    to_detail: Weights  # from the smooth part and the detail
    to_smooth: Weights  # from the detail
    coarsest: Weights
    output_weights: Weights

    def __call__(self, hidden: Array, context: Array, nonperiodic: tuple[bool, ...]) -> Array:
        """Update `hidden` (cells, B, width), given the embedding `context` (B, size)."""
        size = _COARSEST_CELLS * 2 ** _count_halvings(len(hidden))
        padding = [(0, size - len(hidden)), (0, 0), (0, 0)]
        padded = jnp.pad(hidden, padding, "edge" if nonperiodic[0] else "wrap")
        mixed = self._apply_kernel(padded, context, nonperiodic)[: len(hidden)]
        if self.gate is not None:
            scale, shift = jnp.split(context @ self.gate, 2, axis=1)
            mixed = jax.nn.silu(mixed * (1 + scale) + shift)
        return hidden + mixed @ self.output_weights

    def _apply_kernel(self, smooth: Array, context: Array, nonperiodic: tuple[bool, ...]) -> Array:
        """Decompose by one level, recurse on the smooth part, and reconstruct."""
        level = _count_halvings(len(smooth))
        gate = None if self.level_gates is None else self.level_gates[level]
        if level == 0:
            return modulate(stencil_conv(smooth, self.coarsest, nonperiodic), context, gate)
        cells, batch, width = smooth.shape
        both = jnp.concatenate([smooth[::2], smooth[1::2]], axis=-1) @ wavelet_filters(width)
        coarser = self._apply_kernel(both[..., :width], context, nonperiodic)
        from_detail = stencil_conv(both[..., width:], self.to_smooth, nonperiodic)
        coarser = coarser + modulate(from_detail, context, gate)
        detail = modulate(stencil_conv(both, self.to_detail, nonperiodic), context, gate)
        pairs = jnp.concatenate([coarser, detail], axis=-1) @ wavelet_filters(width).T
        return pairs.reshape(cells // 2, batch, 2, width).swapaxes(1, 2).reshape(smooth.shape)


class Multiwavelet(eqx.Module):
    """The multiwavelet operator of Gupta, Xiao and Bogdan (2021).

    Each group of four channels is read as Legendre coefficients on a cell, and split level by level
    into a smooth part s and a detail d. The kernel is applied in its non-standard form,

        d ← A·d + B·s,    s ← C·d + (the result from the next coarser level)

    where A, B and C are three-point convolutions that all levels share. The coarsest has its own.
    Time and the parameters scale each level's channels, since each length scale has its own rate.

    Arrays are (cells, B, channels), on one uniform axis. The cells are padded to a power of two,
    which breaks the periodicity of other grids.
    """

    embedding: Embedding
    lift: Weights
    blocks: tuple[MultiwaveletBlock, ...]
    gate: Weights | None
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
        nonperiodic: tuple[bool, ...],
        linear: bool = False,
    ) -> "Multiwavelet":
        """Initialise two blocks, or one if `linear`, as `Unet.create` does.

        `width` is rounded up to whole groups.
        """
        inputs, outputs, rates = sizes
        width = _ORDER * math.ceil(width / _ORDER)

        def gate(channels: int) -> Weights:
            return init_matrix(rng, embedding.size, channels, defaults.GATE_GAIN)

        def block() -> MultiwaveletBlock:
            detail, smooth, coarsest = (
                init_kernel(rng, 1, count * width, width, defaults.MULTIWAVELET_KERNEL_GAIN)
                for count in (2, 1, 1)
            )
            return MultiwaveletBlock(
                None if linear else gate(2 * width),
                np.stack([gate(width) for _ in range(1 + _count_halvings(shape[0]))]),
                detail,
                smooth,
                coarsest,
                init_matrix(rng, width, width, defaults.RESIDUAL_GAIN),
            )

        heads = (
            init_matrix(rng, width, outputs, defaults.GRID_HEAD_GAIN),
            init_matrix(rng, embedding.size, rates, defaults.GRID_HEAD_GAIN),
        )
        lift = init_matrix(rng, inputs, width)
        blocks = tuple(block() for _ in range(1 if linear else 2))
        return cls(embedding, lift, blocks, gate(width), *heads, nonperiodic)

    def __call__(self, values: Array, time: Array, conditions: Array) -> tuple[Array, Array]:
        """Return outputs and rates, with the shapes of `Fno.__call__`."""
        context = self.embedding(time, conditions)
        hidden = values @ self.lift
        for block in self.blocks:
            hidden = block(hidden, context, self.nonperiodic)
        return modulate(hidden, context, self.gate) @ self.head, context @ self.rate_head
