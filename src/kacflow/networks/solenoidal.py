"""A network whose velocity has no divergence, since it is the curl of a potential."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from kacflow.networks.jets import MultiIndex, MultiIndexSet
from kacflow.networks.mlp import Initialiser, JetNetwork, Mlp


@dataclass(frozen=True)
class DivergenceFreeNetwork(JetNetwork):
    """`inner` gives a potential for each pair of axes, and then the fields that are no velocity."""

    potential: Mlp
    velocity_fields: tuple[int, ...]  # the field along each axis
    gains: tuple[float, ...]  # from a potential's slope to each of those

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return self.potential.shapes

    def init_weights(self, first: Initialiser) -> np.ndarray:
        return self.potential.init_weights(first)

    def input_orders(self, orders: MultiIndexSet) -> MultiIndexSet:
        axes = range(len(self.velocity_fields))
        return MultiIndexSet.closure(
            _increment(index, axis) for index in orders.indices for axis in axes
        )

    def jets(self, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any) -> Any:
        needed = self.input_orders(orders)
        pairs = list(combinations(range(len(self.velocity_fields)), 2))
        outputs = self.potential.jets(matrices, inputs, needed, xp)

        def slope(output: int, axis: int | None) -> Any:
            return outputs[
                np.array([needed.indices.index(_increment(i, axis)) for i in orders.indices]),
                ...,
                output,
            ]

        along = [0] * len(self.velocity_fields)
        for output, (first, second) in enumerate(pairs):
            along[first] += slope(output, second)
            along[second] -= slope(output, first)
        fields = [slope(output, None) for output in range(len(pairs), outputs.shape[-1])]
        for field, gain, component in sorted(
            zip(self.velocity_fields, self.gains, along, strict=True)
        ):
            fields.insert(field, gain * component)
        return xp.stack(fields, axis=-1)


def _increment(index: MultiIndex, axis: int | None) -> MultiIndex:
    return tuple(count + (other == axis) for other, count in enumerate(index))
