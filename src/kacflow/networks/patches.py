"""A network of its own for each subdomain."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow.networks.jets import Orders
from kacflow.networks.mlp import Mlp, Network, Start


@dataclass(frozen=True)
class Patches(Network):
    """The last features are masks: each is 1 in its own subdomain, and 0 elsewhere."""

    each: Mlp
    patches: int

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return self.each.shapes * self.patches

    def start(self, first: Start) -> np.ndarray:
        return np.concatenate([self.each.start(first) for _ in range(self.patches)])

    def jets(self, matrices: list[Any], inputs: Any, orders: Orders, xp: Any) -> Any:
        size, features = len(self.each.shapes), inputs[..., : -self.patches]
        return sum(
            inputs[0, ..., patch - self.patches, None]
            * self.each.jets(matrices[patch * size : (patch + 1) * size], features, orders, xp)
            for patch in range(self.patches)
        )
