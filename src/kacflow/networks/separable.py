"""A sum of products of one small network for each coordinate (Cho et al., 2023).

On a tensor grid, each of those is evaluated only along its own line.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from kacflow.networks.jets import MultiIndexSet
from kacflow.networks.mlp import Initialiser, JetNetwork, Mlp


@dataclass(frozen=True)
class SeparableNetwork(JetNetwork):
    factors: tuple[Mlp, ...]  # each gives fields·rank outputs
    feature_indices: tuple[tuple[int, ...], ...]  # that each takes
    num_fields: int

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [shape for factor in self.factors for shape in factor.shapes]

    def init_weights(self, first: Initialiser) -> np.ndarray:
        def lively(factor: Mlp, features: list[int]) -> list[np.ndarray]:
            """A product of small factors would have no gradient."""
            *others, last = first(factor, features)
            return [*others, last / last.std() / np.sqrt(len(last))]

        pairs = zip(self.factors, self.feature_indices, strict=True)
        return np.concatenate([factor.init_weights(lively, own) for factor, own in pairs])

    def factor_jets(
        self, axis: int, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any
    ) -> Any:
        """From the jets of one factor's own features, to (orders, ..., fields, rank)."""
        size = len(self.factors[0].shapes)
        outputs = self.factors[axis].jets(
            matrices[axis * size : (axis + 1) * size], inputs, orders, xp
        )
        return outputs.reshape(*outputs.shape[:-1], self.num_fields, -1)

    def jets(self, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any) -> Any:
        factors = (
            list(self.factor_jets(axis, matrices, inputs[..., np.array(own)], orders, xp))
            for axis, own in enumerate(self.feature_indices)
        )
        return xp.stack(reduce(orders.product, factors)).sum(axis=-1)
