"""A network whose velocity has no divergence, since it is the curl of a potential."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from kacflow.networks.jets import MultiIndex, MultiIndexSet
from kacflow.networks.mlp import Initialiser, JetNetwork, Mlp


@dataclass(frozen=True)
class DivergenceFreeNetwork(JetNetwork):
    """A divergence-free network (Shin, Zhang and Karniadakis).

        uᵢ = gainᵢ·Σⱼ ∂ⱼψᵢⱼ,    ψᵢⱼ = -ψⱼᵢ

    `potential` gives ψᵢⱼ for each pair of axes i < j, and then the fields that are not velocities.
    In two dimensions ψ is the stream function. It needs one more order of derivatives than a plain
    network, and cannot represent a net flux out of a hole, which has no single-valued potential.
    """

    potential: Mlp
    velocity_fields: tuple[int, ...]  # the field along each axis
    gains: tuple[float, ...]  # from a potential's derivative to each of those

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The shapes of the potential's matrices."""
        return self.potential.shapes

    def init_weights(self, initialiser: Initialiser) -> np.ndarray:
        """Initialise the potential."""
        return self.potential.init_weights(initialiser)

    def input_orders(self, orders: MultiIndexSet) -> MultiIndexSet:
        """Add one derivative along each axis of space, for the curl."""
        axes = range(len(self.velocity_fields))
        return MultiIndexSet.closure(
            _increment(index, axis) for index in orders.indices for axis in axes
        )

    def jets(self, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any) -> Any:
        """Take the curl of the potential's jets, and put each component in its field's place."""
        needed = self.input_orders(orders)
        pairs = list(combinations(range(len(self.velocity_fields)), 2))
        outputs = self.potential.jets(matrices, inputs, needed, xp)

        def derivative(output: int, axis: int | None) -> Any:
            rows = [needed.indices.index(_increment(index, axis)) for index in orders.indices]
            return outputs[np.array(rows), ..., output]

        velocity = [0] * len(self.velocity_fields)
        for output, (i, j) in enumerate(pairs):
            velocity[i] += derivative(output, j)
            velocity[j] -= derivative(output, i)
        fields = [derivative(output, None) for output in range(len(pairs), outputs.shape[-1])]
        components = zip(self.velocity_fields, self.gains, velocity, strict=True)
        for field, gain, component in sorted(components):
            fields.insert(field, gain * component)
        return xp.stack(fields, axis=-1)


def _increment(index: MultiIndex, axis: int | None) -> MultiIndex:
    return tuple(count + (other == axis) for other, count in enumerate(index))
