"""Which of a fixed set of points a step takes."""

import math

import numpy as np

BATCH_SCHEMES = ("ordered", "shuffled", "replacement", "fresh")  # the last has no fixed set


def batch_indices(scheme: str, count: int, size: int, step: int, seed: int) -> np.ndarray:
    """An epoch's last batch is what is left over."""
    if scheme == "replacement":
        return np.random.default_rng([seed, step]).permutation(count)[:size]
    epoch, batch = divmod(step, math.ceil(count / size))
    order = (
        np.random.default_rng([seed, epoch]).permutation(count)
        if scheme == "shuffled"
        else np.arange(count)
    )
    return order[batch * size : (batch + 1) * size]
