"""A small dense network between the coefficients of two bases. No step touches a grid."""

from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
from jax import Array

from kacflow.networks.layers import Embedding, Weights, init_matrix

_RESIDUAL_INIT_SCALE = np.float32(0.03)


class ReducedBlock(eqx.Module):
    gates: Weights  # a scale, and a shift unless the network is linear
    input_weights: Weights
    output_weights: Weights


class ReducedNetwork(eqx.Module):
    """Residual blocks, scaled and shifted by time and the parameters.

    If `linear`, nothing but those scales acts on the coefficients' path.
    """

    embedding: Embedding
    lift: Weights
    blocks: tuple[ReducedBlock, ...]
    gate: Weights
    head: Weights
    linear: bool = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        rng: np.random.Generator,
        ranks: tuple[int, int],
        embedding: Embedding,
        width: int,
        depth: int,
        linear: bool,
    ) -> "ReducedNetwork":
        blocks = tuple(
            ReducedBlock(
                np.stack([init_matrix(rng, embedding.size, width, 0.3) for _ in range(2 - linear)]),
                init_matrix(rng, width, width),
                init_matrix(rng, width, width, 0.3),
            )
            for _ in range(depth)
        )
        gate = init_matrix(rng, embedding.size, width, 0.3)
        lift, head = init_matrix(rng, ranks[0], width), init_matrix(rng, width, ranks[1], 0.1)
        return cls(embedding, lift, blocks, gate, head, linear)

    def init_from_linear(self, linear_map: np.ndarray) -> "ReducedNetwork":
        """Nearly this map (input rank, output rank), with a channel for each of its directions."""
        left, sizes, right = np.linalg.svd(linear_map, full_matrices=False)
        lift, head = self.lift.copy(), _RESIDUAL_INIT_SCALE * self.head
        kept = min(len(head), len(sizes))
        roots = np.sqrt(sizes[:kept] + 1e-3 * sizes[0])
        lift[:, :kept] = left[:, :kept] * roots
        head[:kept] = right[:kept] * (sizes[:kept] / (roots + 1e-30))[:, None]
        blocks = tuple(
            replace(block, output_weights=_RESIDUAL_INIT_SCALE * block.output_weights)
            for block in self.blocks
        )
        return replace(
            self, lift=lift, blocks=blocks, gate=_RESIDUAL_INIT_SCALE * self.gate, head=head
        )

    def __call__(self, coefficients: Array, time: Array, conditions: Array) -> Array:
        """(B, input rank), (B,) and (B, conditions), to (B, output rank)."""
        context = self.embedding(time, conditions)
        hidden = coefficients @ self.lift
        for block in self.blocks:
            inner = hidden @ block.input_weights
            if self.linear:
                inner = inner * (context @ block.gates[0])
            else:
                scale, shift = (context @ gate for gate in block.gates)
                inner = jax.nn.silu(inner * (1 + scale) + shift)
            hidden = hidden + inner @ block.output_weights
        return (hidden * (1 + context @ self.gate)) @ self.head
