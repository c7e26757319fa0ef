"""A small dense network between the coefficients of two reduced bases. It touches no grid."""

from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
from jax import Array

from kacflow.defaults import networks as defaults
from kacflow.networks.layers import Embedding, Weights, init_matrix


class ReducedBlock(eqx.Module):
    """The weights of one block of a `ReducedNetwork`."""

    gates: Weights  # a scale, and a shift unless the network is linear
    input_weights: Weights
    output_weights: Weights


class ReducedNetwork(eqx.Module):
    """A residual network from an input's POD coefficients to a solution's.

    With c the embedding of time and the parameters, and h the lifted input, each block is

        h ← h + silu(h·W_input·(1 + c·W_scale) + c·W_shift)·W_output

    If `linear`, it is h ← h + (h·W_input·(c·W_scale))·W_output, so the output is linear in the
    input.

    Its cost does not depend on the grid, and it works on any domain. It is no better than its
    bases, so it does badly where singular values decay slowly: moving fronts, shocks and rough
    inputs.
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
        """Initialise `depth` blocks. `ranks` are those of the input basis and the output basis."""

        def init_gate() -> Weights:
            return init_matrix(rng, embedding.size, width, defaults.GATE_GAIN)

        blocks = tuple(
            ReducedBlock(
                np.stack([init_gate() for _ in range(1 if linear else 2)]),
                init_matrix(rng, width, width),
                init_matrix(rng, width, width, defaults.RESIDUAL_GAIN),
            )
            for _ in range(depth)
        )
        gate = init_gate()
        lift = init_matrix(rng, ranks[0], width)
        head = init_matrix(rng, width, ranks[1], defaults.DENSE_HEAD_GAIN)
        return cls(embedding, lift, blocks, gate, head, linear)

    def init_from_linear(self, linear_map: np.ndarray) -> "ReducedNetwork":
        """Return a network that nearly computes `linear_map` (input rank, output rank).

        Each of the map's leading singular directions takes one hidden channel.
        """
        left, singular_values, right = np.linalg.svd(linear_map, full_matrices=False)
        shrink = np.float32(defaults.LINEAR_INIT_PERTURBATION)
        lift, head = self.lift.copy(), shrink * self.head
        kept = min(len(head), len(singular_values))
        roots = np.sqrt(singular_values[:kept] + 1e-3 * singular_values[0])
        lift[:, :kept] = left[:, :kept] * roots
        head[:kept] = right[:kept] * (singular_values[:kept] / (roots + 1e-30))[:, None]
        blocks = tuple(
            replace(block, output_weights=shrink * block.output_weights) for block in self.blocks
        )
        return replace(self, lift=lift, blocks=blocks, gate=shrink * self.gate, head=head)

    def __call__(self, coefficients: Array, time: Array, conditions: Array) -> Array:
        """Map coefficients (B, input rank) to (B, output rank), at times (B,) in [0, 1]."""
        return self.conditioned(coefficients, self.embedding(time, conditions))

    def conditioned(self, features: Array, context: Array) -> Array:
        """Map features (..., input rank) under an embedding (..., size) that broadcasts to them."""
        hidden = features @ self.lift
        for block in self.blocks:
            inner = hidden @ block.input_weights
            if self.linear:
                inner = inner * (context @ block.gates[0])
            else:
                scale, shift = (context @ gate for gate in block.gates)
                inner = jax.nn.silu(inner * (1 + scale) + shift)
            hidden = hidden + inner @ block.output_weights
        return (hidden * (1 + context @ self.gate)) @ self.head
