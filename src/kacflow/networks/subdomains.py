"""A network of its own for each subdomain."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow.networks.jets import MultiIndexSet
from kacflow.networks.mlp import Initialiser, JetNetwork, Mlp


@dataclass(frozen=True)
class SubdomainNetwork(JetNetwork):
    """The last features are masks: each is 1 in its own subdomain, and 0 elsewhere."""

    subnetwork: Mlp
    num_subdomains: int

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return self.subnetwork.shapes * self.num_subdomains

    def init_weights(self, first: Initialiser) -> np.ndarray:
        return np.concatenate(
            [self.subnetwork.init_weights(first) for _ in range(self.num_subdomains)]
        )

    def jets(self, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any) -> Any:
        size, features = len(self.subnetwork.shapes), inputs[..., : -self.num_subdomains]
        return sum(
            inputs[0, ..., patch - self.num_subdomains, None]
            * self.subnetwork.jets(
                matrices[patch * size : (patch + 1) * size], features, orders, xp
            )
            for patch in range(self.num_subdomains)
        )
