"""Piecewise linear interpolation, which ReLU networks do exactly, and logarithms of sums."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from kacflow.constructive.network import (
    Network,
    affine,
    beside,
    chain,
    check_size,
    compose_with_relu,
    repeated,
    require,
    selection,
)


def interpolant(function: Callable[[np.ndarray], np.ndarray], knots: np.ndarray) -> Network:
    """Interpolate a function of one variable linearly. It is constant beyond the knots."""
    knots = np.asarray(knots, float)
    require(knots.ndim == 1 and knots.size > 1, "Give at least two knots.")
    require(np.all(np.diff(knots) > 0), "The knots must increase.")
    values = np.broadcast_to(function(knots), knots.shape)
    kinks = np.diff(np.diff(values) / np.diff(knots), prepend=0, append=0)
    return compose_with_relu(affine(np.ones((len(knots), 1)), -knots), affine(kinks, values[0]))


def hats(lows: Sequence[float], highs: Sequence[float], cells: int) -> Network:
    """Return the linear nodal basis on a box, with an output for each node of a grid, in C order.

    Each cell is cut into Kuhn's simplices. With z the offset from a node in cells, its hat is
    φ(1 - max(0, z₁, ...) - max(0, -z₁, ...)).
    """
    axes = len(lows)
    require(
        len(highs) == axes > 0 and np.all(np.less(lows, highs)) and cells >= 1,
        "A box needs a high above each low, and at least one cell.",
    )
    check_size(math.exp(min(axes * math.log(cells + 1), 700)) * 4 * (axes + 1) ** 2)
    nodes = np.indices((cells + 1,) * axes).reshape(axes, -1).T
    scales = cells / np.subtract(highs, lows)
    offsets = affine(
        sparse.vstack([sparse.diags_array(scales)] * len(nodes)), -(nodes + scales * lows).ravel()
    )
    # The running maximum m ← m + φ(z - m) takes one layer for each axis.
    largest = compose_with_relu(affine(1), affine(1))
    larger = compose_with_relu(affine([[1, 0], [-1, 1]]), affine([1, 1]))
    for _ in range(axes - 1):
        largest = beside([largest, affine(1)]).merged(larger)
    both_signs = affine(np.vstack([np.eye(axes), -np.eye(axes)])).merged(repeated(largest, 2))
    hat = compose_with_relu(both_signs.merged(affine([-1, -1], 1)), affine(1))
    return offsets.merged(repeated(hat, len(nodes)))


def exponential(low: float, high: float, accuracy: float) -> Network:
    """Approximate exp from `low` to `high`, to this relative accuracy."""
    count = math.ceil((high - low) / math.sqrt(8 * accuracy))
    check_size(3 * count)
    return interpolant(np.exp, np.linspace(low, high, count + 1))


def log_sums(groups: Sequence[Sequence[int]], inputs: int, accuracy: float) -> Network:
    """Return log Σ exp(z[i]) for each group of indices i, to about `accuracy`·log₂(its length).

    The terms are added in pairs, as a + log(1 + exp(b - a)), so nothing overflows or cancels.
    Groups that start alike share their pairs.
    """
    # log(1 + exp(d)) = φ(d) + log(1 + exp(-|d|)), and these knots even out the error in the last.
    count = math.ceil(1 / math.sqrt(2 * accuracy))
    check_size(10 * count * inputs)
    half = -2 * np.log(np.append(np.arange(count, 0, -1), [0.5, 0.25]) / count)
    bump = interpolant(lambda d: np.log1p(np.exp(-np.abs(d))), np.append(-half[:0:-1], half))
    parts = beside([affine(1), compose_with_relu(affine(1), affine(1)), bump])
    pair = affine([[1, 0], [-1, 1], [-1, 1]]).then(parts).merged(affine([1, 1, 1]))
    stages = []
    while max(map(len, groups)) > 1:
        chunks = [[tuple(g[a:b]) for a, b in pairwise(range(0, len(g) + 2, 2))] for g in groups]
        distinct = sorted({chunk for group in chunks for chunk in group}, key=len)
        singles = sum(len(chunk) == 1 for chunk in distinct)
        units = [repeated(affine(1), singles)] if singles else []
        added = beside([*units, repeated(pair, len(distinct) - singles)])
        stages.append(selection([i for chunk in distinct for i in chunk], inputs).merged(added))
        places = {chunk: place for place, chunk in enumerate(distinct)}
        groups, inputs = [[places[chunk] for chunk in group] for group in chunks], len(distinct)
    return chain([*stages, selection([group[0] for group in groups], inputs)])
