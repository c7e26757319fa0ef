"""A network that is a sum of products of functions of one coordinate."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from kacflow.networks.jets import MultiIndexSet
from kacflow.networks.mlp import Initialiser, JetNetwork, Mlp


@dataclass(frozen=True)
class SeparableNetwork(JetNetwork):
    """A separable network (Cho et al., 2023): u(x₁, ..., x_d) = Σᵣ Πᵢ fᵢᵣ(xᵢ).

    Each fᵢ is a small dense network. On a tensor grid it is evaluated only along its own axis, so
    n^d points take d·n evaluations. It does badly on solutions of high rank, such as a diagonal
    front.
    """

    factors: tuple[Mlp, ...]  # each gives fields·rank outputs
    feature_indices: tuple[tuple[int, ...], ...]  # the features that each factor takes
    num_fields: int

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The shapes of each factor's matrices in turn."""
        return [shape for factor in self.factors for shape in factor.shapes]

    def init_weights(self, initialiser: Initialiser) -> np.ndarray:
        """Initialise each factor with outputs of order one."""

        def with_unit_outputs(factor: Mlp, features: list[int]) -> list[np.ndarray]:
            """Rescale the last layer, since a product of small factors has no gradient."""
            *others, last = initialiser(factor, features)
            return [*others, last / last.std() / np.sqrt(len(last))]

        pairs = zip(self.factors, self.feature_indices, strict=True)
        return np.concatenate(
            [factor.init_weights(with_unit_outputs, indices) for factor, indices in pairs]
        )

    def for_training(self, kink_width: float) -> "SeparableNetwork":
        """Average each factor's slopes."""
        return replace(self, factors=tuple(each.for_training(kink_width) for each in self.factors))

    def factor_jets(
        self, axis: int, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any
    ) -> Any:
        """Map the jets of one factor's own features to (orders, ..., fields, rank)."""
        size = len(self.factors[0].shapes)
        factor_matrices = matrices[axis * size : (axis + 1) * size]
        outputs = self.factors[axis].jets(factor_matrices, inputs, orders, xp)
        return outputs.reshape(*outputs.shape[:-1], self.num_fields, -1)

    def jets(self, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any) -> Any:
        """Multiply the factors' jets at scattered points, and sum over the rank."""
        factors = (
            list(self.factor_jets(axis, matrices, inputs[..., np.array(indices)], orders, xp))
            for axis, indices in enumerate(self.feature_indices)
        )
        return xp.stack(reduce(orders.product, factors)).sum(axis=-1)
