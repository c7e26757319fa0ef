"""A sum of products of one small network for each coordinate (Cho et al., 2023).

On a tensor grid, each of those is evaluated only along its own line.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from kacflow.networks.jets import Orders
from kacflow.networks.mlp import Mlp, Network, Start


@dataclass(frozen=True)
class Separable(Network):
    factors: tuple[Mlp, ...]  # each gives fields·rank outputs
    features: tuple[tuple[int, ...], ...]  # that each takes
    fields: int

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [shape for factor in self.factors for shape in factor.shapes]

    def start(self, first: Start) -> np.ndarray:
        def lively(factor: Mlp, features: list[int]) -> list[np.ndarray]:
            """A product of small factors would have no gradient."""
            *others, last = first(factor, features)
            return [*others, last / last.std() / np.sqrt(len(last))]

        pairs = zip(self.factors, self.features, strict=True)
        return np.concatenate([factor.start(lively, own) for factor, own in pairs])

    def along(self, axis: int, matrices: list[Any], inputs: Any, orders: Orders, xp: Any) -> Any:
        """From the jets of one factor's own features, to (orders, ..., fields, rank)."""
        size = len(self.factors[0].shapes)
        outputs = self.factors[axis].jets(
            matrices[axis * size : (axis + 1) * size], inputs, orders, xp
        )
        return outputs.reshape(*outputs.shape[:-1], self.fields, -1)

    def jets(self, matrices: list[Any], inputs: Any, orders: Orders, xp: Any) -> Any:
        factors = (
            list(self.along(axis, matrices, inputs[..., np.array(own)], orders, xp))
            for axis, own in enumerate(self.features)
        )
        return xp.stack(reduce(orders.product, factors)).sum(axis=-1)
