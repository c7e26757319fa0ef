"""A dense network that takes the point as an input, in a frame that follows the solution."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import networks as defaults
from kacflow.networks.layers import Embedding, Weights, init_matrix
from kacflow.networks.reduced import ReducedNetwork


class NeuralField(eqx.Module):
    """A conditional neural field: the value at a point, from its features and from a context.

    The context is an embedding of time and the inputs. It scales and shifts the hidden channels of
    `decoder`, and a head predicts from it where the solution's peak lies, how wide and how high.

    It needs no basis, so a source or a front that moves costs it no more than one that rests. Its
    cost is proportional to the points, and it does badly with more than about ten inputs.
    """

    decoder: ReducedNetwork
    context_weights: Weights  # (2, size, size): a residual block after the decoder's embedding
    frame_head: Weights

    @classmethod
    def create(
        cls,
        rng: np.random.Generator,
        sizes: tuple[int, int, int],
        embedding: Embedding,
        width: int,
        depth: int,
    ) -> "NeuralField":
        """Initialise it. `sizes` counts a point's features, the fields, and the frame's numbers."""
        features, fields, frame = sizes
        size = embedding.size
        gains = 1.0, defaults.RESIDUAL_GAIN
        return cls(
            ReducedNetwork.create(rng, (features, fields), embedding, width, depth, linear=False),
            np.stack([init_matrix(rng, size, size, gain) for gain in gains]),
            init_matrix(rng, size, frame, defaults.DENSE_HEAD_GAIN),
        )

    def context(self, time: Array, conditions: Array) -> tuple[Array, Array]:
        """Map times (B,) in [0, 1] and conditions (B, n) to a context, and a frame (B, frame)."""
        context = self.decoder.embedding(time, conditions)
        context += jax.nn.silu(context @ self.context_weights[0]) @ self.context_weights[1]
        return context, context @ self.frame_head

    def __call__(self, features: Array, context: Array) -> Array:
        """Map features (B, points, features) to values (B, points, fields) under a context."""
        return self.decoder.conditioned(features, jnp.expand_dims(context, 1))
