"""Mini-batches from a fixed set of points."""

import math

import numpy as np

# "fresh" samples new points at each step, so it needs no indices.
BATCH_SCHEMES = ("ordered", "shuffled", "replacement", "fresh")


def batch_indices(scheme: str, count: int, size: int, step: int, seed: int) -> np.ndarray:
    """Return the indices, out of `count`, of the batch of this `size` that a step takes.

    "ordered" and "shuffled" visit each point once in an epoch, whose last batch is what is left
    over. "replacement" chooses each batch independently, with no point twice in one batch.
    """
    if scheme == "replacement":
        return np.random.default_rng([seed, step]).permutation(count)[:size]
    epoch, batch = divmod(step, math.ceil(count / size))
    order = (
        np.random.default_rng([seed, epoch]).permutation(count)
        if scheme == "shuffled"
        else np.arange(count)
    )
    return order[batch * size : (batch + 1) * size]
