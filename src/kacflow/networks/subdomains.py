"""A dense network for each subdomain."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kacflow.networks.jets import MultiIndexSet
from kacflow.networks.mlp import Initialiser, JetNetwork, Mlp


@dataclass(frozen=True)
class SubdomainNetwork(JetNetwork):
    """The network of an XPINN (Jagtap and Karniadakis, 2020): u = Σₖ maskₖ·fₖ(features).

    The last `num_subdomains` features are the masks: each is 1 in its subdomain, and 0 elsewhere.
    The result jumps at the interfaces, unless the loss joins the pieces. Every network is evaluated
    at every point, so the cost grows with the number of subdomains.
    """

    subnetwork: Mlp
    num_subdomains: int

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The shapes of each subdomain's matrices in turn."""
        return self.subnetwork.shapes * self.num_subdomains

    def init_weights(self, initialiser: Initialiser) -> np.ndarray:
        """Initialise each subdomain's network independently."""
        return np.concatenate(
            [self.subnetwork.init_weights(initialiser) for _ in range(self.num_subdomains)]
        )

    def for_training(self, kink_width: float) -> "SubdomainNetwork":
        """Average each subdomain's slopes."""
        return replace(self, subnetwork=self.subnetwork.for_training(kink_width))

    def jets(self, matrices: list[Any], inputs: Any, orders: MultiIndexSet, xp: Any) -> Any:
        """Sum the masked jets. A mask counts as constant."""
        size = len(self.subnetwork.shapes)
        features = inputs[..., : -self.num_subdomains]
        return sum(
            inputs[0, ..., index - self.num_subdomains, None]
            * self.subnetwork.jets(
                matrices[index * size : (index + 1) * size], features, orders, xp
            )
            for index in range(self.num_subdomains)
        )
