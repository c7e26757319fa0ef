"""A network whose velocity has no divergence, since it is the curl of a potential."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from kacflow.networks.jets import Index, Orders
from kacflow.networks.mlp import Mlp, Network, Start


@dataclass(frozen=True)
class Solenoidal(Network):
    """`inner` gives a potential for each pair of axes, and then the fields that are no velocity."""

    inner: Mlp
    velocity: tuple[int, ...]  # the field along each axis
    gains: tuple[float, ...]  # from a potential's slope to each of those

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return self.inner.shapes

    def start(self, first: Start) -> np.ndarray:
        return self.inner.start(first)

    def needs(self, orders: Orders) -> Orders:
        axes = range(len(self.velocity))
        return Orders.including(_raised(index, axis) for index in orders.indices for axis in axes)

    def jets(self, matrices: list[Any], inputs: Any, orders: Orders, xp: Any) -> Any:
        needed = self.needs(orders)
        pairs = list(combinations(range(len(self.velocity)), 2))
        outputs = self.inner.jets(matrices, inputs, needed, xp)

        def slope(output: int, axis: int | None) -> Any:
            return outputs[
                np.array([needed.indices.index(_raised(i, axis)) for i in orders.indices]),
                ...,
                output,
            ]

        along = [0] * len(self.velocity)
        for output, (first, second) in enumerate(pairs):
            along[first] += slope(output, second)
            along[second] -= slope(output, first)
        fields = [slope(output, None) for output in range(len(pairs), outputs.shape[-1])]
        for field, gain, component in sorted(zip(self.velocity, self.gains, along, strict=True)):
            fields.insert(field, gain * component)
        return xp.stack(fields, axis=-1)


def _raised(index: Index, axis: int | None) -> Index:
    return tuple(count + (other == axis) for other, count in enumerate(index))
