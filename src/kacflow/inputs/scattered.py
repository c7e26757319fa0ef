"""Interpolating values at scattered points, by local polyharmonic splines."""

import itertools

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from kacflow.defaults import inputs as defaults
from kacflow.spaces.elements import stencil_matrix
from kacflow.spaces.points import Points

_CHUNK_SIZE = 4096


def scattered_matrix(
    source_points: Points, target_points: Points, degree: int
) -> tuple[sparse.csr_array, float]:
    """Return the interpolation matrix (targets, sources), and the widest gap in the sources.

    Each row is a spline in r³ through the target's nearest neighbours, with a polynomial of this
    degree. The gap is twice the furthest that a target lies from a source, as a fraction of the
    box.
    """
    domain = source_points.domain
    lengths = np.array(domain.lengths)
    wraps = np.isin(domain.axes, domain.periodic)
    sides = np.maximum(lengths / lengths.max(), defaults.MIN_ASPECT_RATIO)
    source, target = (
        np.clip((p.to_array() - domain.origins) / lengths, 0, 1 - 1e-12) * sides
        for p in (source_points, target_points)
    )
    periods = np.where(wraps, sides, 4)  # too long to wrap, if the axis is not periodic
    powers = np.array(
        [p for p in itertools.product(range(degree + 1), repeat=len(sides)) if sum(p) <= degree]
    )
    count = min(len(source), defaults.NEIGHBOURS_PER_TERM * len(powers))
    distances, near = KDTree(source, boxsize=periods).query(target, [*range(1, count + 1)])
    weights = np.empty(near.shape)
    for first in range(0, len(target), _CHUNK_SIZE):
        rows = slice(first, first + _CHUNK_SIZE)
        offsets = (source[near[rows]] - target[rows, None] + periods / 2) % periods - periods / 2
        weights[rows] = _rbf_weights(offsets / (distances[rows, -1, None, None] + 1e-300), powers)
    return stencil_matrix(near, weights, len(source)), 2 * float(distances[:, 0].max())


def _rbf_weights(offsets: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """Return the weights (points, neighbours), from offsets (points, neighbours, axes).

    A slight ridge allows for neighbours that coincide or line up.
    """
    count, terms = offsets.shape[1], len(powers)
    system = np.zeros((len(offsets), count + terms, count + terms))
    system[:, :count, :count] = np.linalg.norm(offsets[:, :, None] - offsets[:, None], axis=-1) ** 3
    system[:, :count, count:] = np.prod(offsets[:, :, None] ** powers, axis=-1)
    system[:, count:, :count] = system[:, :count, count:].mT
    system += np.diag(1e-10 * np.r_[np.ones(count), -1.0 * powers.any(axis=1)])
    monomials_at_zero = np.tile(~powers.any(axis=1), (len(offsets), 1))
    rhs = np.c_[np.linalg.norm(offsets, axis=-1) ** 3, monomials_at_zero]
    return np.linalg.solve(system, rhs[..., None])[:, :count, 0]
