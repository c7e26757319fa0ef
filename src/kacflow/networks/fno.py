"""A Fourier neural operator, conditioned on time and the parameters.

Each block filters every channel, and then mixes the channels at each point. That has far fewer
weights than a dense matrix for each mode, and learns more in a second.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.networks.layers import Embedding, Weights, init_matrix
from kacflow.networks.spectral import spectral_conv


class FnoBlock(eqx.Module):
    kernels: Weights
    gate: Weights
    local_weights: Weights
    spectral_weights: Weights
    output_weights: Weights


class Fno(eqx.Module):
    """Maps functions to functions, and gives a few `rates` that are the same at every point.

    If `linear`, nothing but scales from time and the parameters acts on the functions' path.
    """

    embedding: Embedding
    lift: Weights
    blocks: tuple[FnoBlock, ...]
    gate: Weights
    head: Weights
    rate_head: Weights
    linear: bool = eqx.field(static=True)
    nonperiodic: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        rng: np.random.Generator,
        sizes: tuple[int, int, int],
        embedding: Embedding,
        widths: tuple[int, ...],
        modes: tuple[int, ...],
        linear: bool,
        walled: tuple[bool, ...],
    ) -> "Fno":
        """`sizes` counts the input channels, the output channels and the rates."""
        inputs, outputs, rates = sizes
        width = widths[0]

        def block(inner: int) -> FnoBlock:
            return FnoBlock(
                _smooth_kernels(rng, modes, walled, width),
                init_matrix(rng, embedding.size, (1 if linear else 3) * inner, 0.3),
                init_matrix(rng, width, inner if linear else 2 * inner, 0.7),
                init_matrix(rng, width, inner if linear else 2 * inner, 0.7),
                init_matrix(rng, inner, width, 0.3),
            )

        return cls(
            embedding,
            init_matrix(rng, inputs, width),
            tuple(map(block, widths)),
            init_matrix(rng, embedding.size, width, 0.1),
            init_matrix(rng, width, outputs, 0.01),
            init_matrix(rng, embedding.size, rates, 0.01),
            linear,
            walled,
        )

    def __call__(self, values: Array, time: Array, conditions: Array) -> tuple[Array, Array]:
        """(*grid, B, inputs), (B,) and (B, conditions), to (*grid, B, outputs) and (B, rates)."""
        context = self.embedding(time, conditions)
        hidden = values @ self.lift
        for block in self.blocks:
            mixed = (
                hidden @ block.local_weights
                + spectral_conv(hidden, block.kernels, self.nonperiodic) @ block.spectral_weights
            )
            if self.linear:
                inner = mixed * (context @ block.gate)
            else:  # a product of two channels, as in advection and in most reactions
                scale, shift, offset = jnp.split(context @ block.gate, 3, axis=1)
                first, second = jnp.split(mixed, 2, axis=-1)
                inner = jax.nn.silu(first * (1 + scale) + shift) * (second + offset)
            hidden = hidden + inner @ block.output_weights
        return (hidden * (1 + context @ self.gate)) @ self.head, context @ self.rate_head


def _smooth_kernels(
    rng: np.random.Generator, modes: tuple[int, ...], walled: tuple[bool, ...], width: int
) -> Weights:
    """Random blurs and their derivatives, so that training need not first undo noise."""
    numbers = np.ix_(
        *(np.tile(np.arange(m), 1 + wall) for m, wall in zip(modes, walled, strict=True))
    )
    cutoffs = np.geomspace(1.5, max(modes), width)
    parts = [np.exp(-sum((n[..., None] / cutoffs) ** 2 for n in numbers) / 2)]
    for number in numbers:
        parts += [part * number[..., None] / cutoffs for part in parts]
    heights = rng.standard_normal((len(parts), *[1] * len(modes), width))
    return (heights * np.stack(parts)).astype(np.float32)
