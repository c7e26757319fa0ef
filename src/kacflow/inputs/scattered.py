"""Interpolating values at scattered points, by local polyharmonic splines."""

import itertools

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from kacflow.spaces.lagrange.discretisation import stencil_matrix
from kacflow.spaces.points import Points

_CHUNK_SIZE = 4096


def scattered_matrix(given: Points, wanted: Points, degree: int) -> tuple[sparse.csr_array, float]:
    """From values at the given points to the wanted; and the widest gap, as a share of the box."""
    domain = given.domain
    lengths = np.array(domain.lengths)
    wraps = np.isin(domain.axes, domain.periodic)
    sides = np.maximum(lengths / lengths.max(), 0.25)  # a long, thin box has long, thin features
    source, target = (
        np.clip((p.to_array() - domain.origins) / lengths, 0, 1 - 1e-12) * sides
        for p in (given, wanted)
    )
    periods = np.where(wraps, sides, 4)
    powers = np.array(
        [p for p in itertools.product(range(degree + 1), repeat=len(sides)) if sum(p) <= degree]
    )
    count = min(len(source), 3 * len(powers))
    distances, near = KDTree(source, boxsize=periods).query(target, [*range(1, count + 1)])
    weights = np.empty(near.shape)
    for first in range(0, len(target), _CHUNK_SIZE):
        rows = slice(first, first + _CHUNK_SIZE)
        offsets = (source[near[rows]] - target[rows, None] + periods / 2) % periods - periods / 2
        weights[rows] = _rbf_weights(offsets / (distances[rows, -1, None, None] + 1e-300), powers)
    return stencil_matrix(near, weights, len(source)), 2 * float(distances[:, 0].max())


def _rbf_weights(offsets: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """(points, neighbours). A slight ridge allows for neighbours that coincide or line up."""
    count, terms = offsets.shape[1], len(powers)
    system = np.zeros((len(offsets), count + terms, count + terms))
    system[:, :count, :count] = np.linalg.norm(offsets[:, :, None] - offsets[:, None], axis=-1) ** 3
    system[:, :count, count:] = np.prod(offsets[:, :, None] ** powers, axis=-1)
    system[:, count:, :count] = system[:, :count, count:].mT
    system += np.diag(1e-10 * np.r_[np.ones(count), -1.0 * powers.any(axis=1)])
    wanted = np.c_[
        np.linalg.norm(offsets, axis=-1) ** 3, np.tile(~powers.any(axis=1), (len(offsets), 1))
    ]
    return np.linalg.solve(system, wanted[..., None])[:, :count, 0]
