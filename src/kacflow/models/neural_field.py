"""The `neural-field` backbone: a network that is evaluated at each node, with no basis."""

import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import networks as defaults
from kacflow.models.galerkin.formulas import Formula
from kacflow.models.operator import OperatorBackbone
from kacflow.networks.layers import Weights
from kacflow.networks.neural_field import NeuralField
from kacflow.numerics.moments import Moments, moments, standardised
from kacflow.numerics.namespace import as_array, namespace_of
from kacflow.spaces.grid import Shape


class Standardiser(eqx.Module):
    """The affine map from numbers (..., n) to ones of order one."""

    shifts: Weights
    scales: Weights

    @classmethod
    def fit(cls, rows: np.ndarray, min_scale: float) -> "Standardiser":
        """Take the mean and the standard deviation of rows (N, n). Noise below a floor stays so."""
        scales = np.maximum(rows.std(axis=0), min_scale)
        return cls(rows.mean(axis=0).astype(np.float32), scales.astype(np.float32))

    def encode(self, values: Any) -> Any:
        """Return (value - shift)/scale."""
        return (values - self.shifts) / self.scales

    def decode(self, encoded: Any) -> Any:
        """Undo `encode`."""
        return self.shifts + self.scales * encoded


def as_vector(summary: Moments, xp: Any = np) -> Any:
    """Join moments along their last axis, with the logarithm of the sizes."""
    return xp.concatenate(summary._replace(sizes=xp.log(summary.sizes)), axis=-1)


class NodeSet(eqx.Module):
    """The nodes of a mesh or a grid, as a neural field reads them.

    Attributes:
        positions: (nodes, axes), in the unit box.
        weights: (nodes,): those of quadrature, which sum to 1.
        features: (nodes, features): functions of position that are the same for every input.
        bounded: The axes that are not periodic. A peak has a centre only along those.
    """

    positions: Weights
    weights: Weights
    features: Weights
    bounded: tuple[int, ...] = eqx.field(static=True)

    def moments(self, values: Any, xp: Any = np) -> Moments:
        """Return the moments of values (..., components, nodes)."""
        return moments(values, self.positions[:, list(self.bounded)], self.weights, xp)


class ChannelEncoder(eqx.Module):
    """A few numbers that describe the input fields: their moments, and their leading modes.

    Attributes:
        summarised: The channels that are formulas of random numbers, such as a puff at a random
            place. Their moments stand for those numbers.
        projected: The channels that hold random functions.
        mean: The latter's mean, (projected, nodes).
        modes: Their POD modes (rank, values), orthonormal where values are weighted for quadrature.
    """

    mean: Weights
    modes: Weights
    standardiser: Standardiser | None
    summarised: tuple[int, ...] = eqx.field(static=True)
    projected: tuple[int, ...] = eqx.field(static=True)

    def weighted(self, channels: Any, nodes: NodeSet, xp: Any) -> Any:
        """Return (B, values): the projected channels less their mean, with an L2 norm."""
        centred = (channels[:, list(self.projected)] - self.mean) * xp.sqrt(nodes.weights)
        return centred.reshape(len(channels), -1)

    def __call__(self, channels: Any, nodes: NodeSet, xp: Any = jnp) -> Any:
        """Map channels (B, channels, nodes) to numbers (B, n) of order one."""
        parts = [self.weighted(channels, nodes, xp) @ self.modes.T]
        for index in self.summarised:
            channel = channels[:, index, None]
            parts += [as_vector(nodes.moments(channel, xp), xp), channel @ nodes.weights]
        numbers = xp.hstack(parts)
        return self.standardiser.encode(numbers) if self.standardiser else numbers


class NeuralFieldBackbone(OperatorBackbone):
    """A `NeuralField` at the nodes. A field is its predicted level, plus its size times that.

    A point's features are those of its node, the input fields there, the moving formulas, and its
    position in the predicted frame.

    Attributes:
        encoder: None if every input has the same channels.
        frame_standardiser: It decodes the network's frame to the like of a solution's moments.
        formulas: The parts of the equations that move. Each is a function of the position in the
            unit box, of encoded time and of encoded numbers, and is of order one near a peak.
        names: In those formulas: of the axes, and then of the numbers.
    """

    network: NeuralField
    nodes: NodeSet
    encoder: ChannelEncoder | None
    frame_standardiser: Standardiser
    formulas: tuple[Formula, ...] = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    takes_shared_channels: ClassVar[bool] = True

    @property
    def read_channels(self) -> list[int]:
        """The channels whose value at a point is one of its features."""
        return [*self.encoder.summarised, *self.encoder.projected] if self.encoder else []

    def conditions(self, channels: Any, numbers: Any, xp: Any = jnp) -> Any:
        """Return (B, conditions): the numbers, and then those of channels (B, channels, nodes)."""
        if self.encoder is None:
            return numbers
        encoded = self.encoder(channels, self.nodes, xp)
        return xp.hstack([numbers, xp.broadcast_to(encoded, (len(numbers), encoded.shape[1]))])

    def at_nodes(self, conditions: Array, time: Array, nodes: Any, local: Array) -> Array:
        """Return the encoded fields (B, P, fields).

        Args:
            conditions: (B, conditions).
            time: (B,), encoded.
            nodes: (B or 1, P): indices.
            local: (B or 1, P, read channels): the input fields at those nodes.
        """
        context, frame = self.network.context(time, conditions)
        fields, axes = self.network.decoder.head.shape[1], len(self.nodes.bounded)
        ends = np.cumsum([fields, fields, axes, axes]).tolist()
        decoded = self.frame_standardiser.decode(frame)[:, None]
        level, log_size, centre, log_widths, shears = jnp.split(decoded, ends, -1)
        positions = self.nodes.positions[nodes]
        bounded = positions[..., list(self.nodes.bounded)]
        offsets = standardised(bounded, centre, log_widths, shears, jnp)
        squared = jnp.sum(offsets**2, axis=-1, keepdims=True)
        variables = [*jnp.moveaxis(positions, -1, 0), *conditions.T[..., None]]
        values = dict(zip(self.names, variables, strict=False)) | {"t": time[:, None]}
        parts = [
            self.nodes.features[nodes],
            local,
            jnp.arcsinh(offsets),
            2 * jnp.exp(-squared / 4),
            jnp.log1p(squared) / 2 - 1,
            *(jnp.nan_to_num(formula(values, jnp))[..., None] for formula in self.formulas),
        ]
        shape = len(time), nodes.shape[1]
        features = jnp.concatenate([jnp.broadcast_to(p, (*shape, p.shape[-1])) for p in parts], -1)
        gain = defaults.NEURAL_FIELD_GAIN * jnp.exp(log_size)
        return level + gain * self.network(features.astype(time.dtype), context)

    def __call__(self, channels: Array, numbers: Array, times: Array) -> Array:
        """Return the encoded fields (B, T, fields, *shape)."""
        flat = channels.reshape(*channels.shape[:2], -1)
        conditions, local = self.conditions(flat, numbers), flat[:, self.read_channels].mT
        count = flat.shape[-1]
        # Blocks of nodes keep the hidden channels in the cache.
        blocks = math.ceil(count / defaults.NEURAL_FIELD_BLOCK)
        indices = np.minimum(np.arange(blocks * math.ceil(count / blocks)), count - 1)

        def snapshot(time: Array) -> Array:
            def block(nodes: Array) -> Array:
                each = jnp.broadcast_to(time, len(numbers))
                return self.at_nodes(conditions, each, nodes[None], local[:, nodes])

            values = jax.lax.map(block, indices.reshape(blocks, -1)).transpose(1, 3, 0, 2)
            return values.reshape(*values.shape[:2], -1)[..., :count]

        values = jax.lax.map(snapshot, times).swapaxes(0, 1)
        return values.reshape(*values.shape[:3], *channels.shape[2:])

    def output_modes(self, shape: Shape) -> None:
        """Return None, since the latent is the fields."""

    def projection_error(self, channels: np.ndarray) -> np.ndarray:
        """Return (B,): the RMS norm of the part of the random functions outside their modes."""
        if self.encoder is None:
            return np.zeros(len(channels))
        flat, modes = channels.reshape(*channels.shape[:2], -1), np.asarray(self.encoder.modes)
        encoder, nodes = jax.tree.map(np.asarray, (self.encoder, self.nodes))
        weighted = encoder.weighted(flat, nodes, np)
        return as_array(
            namespace_of(channels).linalg.norm(weighted - weighted @ modes.T @ modes, axis=1)
        )

    def batch_size(self, shape: Shape) -> int:
        """Return the inputs whose nodes fill one block."""
        return max(1, defaults.NEURAL_FIELD_BLOCK // math.prod(shape))
