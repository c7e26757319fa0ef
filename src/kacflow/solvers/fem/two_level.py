"""A preconditioner for elements of a higher order: smoothing, and a factorised level of order 1."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from kacflow.defaults import fem as defaults
from kacflow.engine.linear import Factoriser, LinearMap, diagonal_scales
from kacflow.engine.linear_smoother import BlockSmoother
from kacflow.solvers.fem.sparse import SparsityPattern
from kacflow.spaces.elements import FiniteElements


class CoarseLevel:
    """The functions of order 1 among those of one mesh, for matrices on one pattern.

    Args:
        elements: The finer level.
        pattern: That of its matrices.
        is_dirichlet: Which unknowns are prescribed. Their rows and columns are diagonal.
    """

    def __init__(
        self, elements: FiniteElements, pattern: SparsityPattern, is_dirichlet: np.ndarray
    ) -> None:
        self.elements, self.pattern, self._is_dirichlet = elements, pattern, is_dirichlet
        self.field_count = fields = pattern.size // elements.node_count
        self.corners = (fields * elements.corner_nodes[:, None] + np.arange(fields)).ravel()
        self._factoriser = pattern.factoriser if elements.order == 1 else Factoriser()

    @cached_property
    def _prolongation(self) -> sparse.csr_array:
        """The map from corner values to all, which keeps the prescribed unknowns apart."""
        identity = sparse.eye_array(self.field_count)
        matrix = sparse.kron(self.elements.prolongation, identity, format="coo")
        rows, corners = matrix.row, self.corners[matrix.col]
        kept = (rows == corners) | ~(self._is_dirichlet[rows] | self._is_dirichlet[corners])
        indices = rows[kept].astype(np.int32), matrix.col[kept].astype(np.int32)
        return sparse.csr_array((matrix.data[kept], indices), matrix.shape)

    @cached_property
    def _restriction(self) -> sparse.csr_array:
        return self._prolongation.T.tocsr()

    @cached_property
    def _graph(self) -> sparse.coo_array:
        """The pattern of the coarse matrices, in the order of rows."""
        fine = self.pattern.matrix(np.ones((1, self.pattern.count), bool))
        return fine[self.corners][:, self.corners].tocoo()

    def _on_graph(self, entries: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((entries, self._graph.coords), self._graph.shape)

    @cached_property
    def fine_fill(self) -> float:
        """An estimate of the entries in the finer level's Cholesky factor.

        They lie mostly in the dense blocks of the surfaces that separate the mesh. Order p has p²
        times as many nodes on those.
        """
        rows, columns = self._graph.coords
        dominant = self._on_graph(np.where(rows == columns, float(len(self.corners)), -1.0))
        return float(self._factoriser.fill(dominant) * self.elements.order**4)

    def preconditioner(self, matrix: sparse.csr_array, blocks: list[list[int]]) -> LinearMap:
        """Return an approximate inverse: a sweep over the blocks, a coarse solve, a sweep back."""
        smoother = BlockSmoother(matrix, blocks)
        up, down = self._prolongation, self._restriction
        coarse = down @ (matrix @ up)
        if len(self.corners) > defaults.MAX_UNSYMMETRIC_CORNERS:
            coarse = (coarse + coarse.T) / 2
        solve = self._factoriser(self._on_graph(coarse[self._graph.coords]))

        def correct(residual: np.ndarray) -> np.ndarray:
            return np.asarray(up @ solve((down @ residual)[None])[0])

        return lambda vectors: np.array([smoother.cycle(vector, correct) for vector in vectors])


def strong_clusters(matrix: sparse.csr_array) -> list[list[int]]:
    """Divide the unknowns into blocks that are strongly coupled within.

    Across a thin cell or a contact, neighbours hold each other so firmly that relaxing one at a
    time moves neither. A block is a connected part of the graph of such couplings. One that is too
    large is divided by asking for stronger ones.
    """
    size, threshold = matrix.shape[0], defaults.STRONG_COUPLING
    rows, columns, strengths = _couplings(matrix, threshold)
    labels, is_open, used = np.zeros(size, int), np.ones(size, bool), 0
    while is_open.any():
        kept = (strengths > threshold) & is_open[rows]
        rows, columns, strengths = rows[kept], columns[kept], strengths[kept]
        graph = sparse.csr_array((strengths, (rows, columns)), matrix.shape)
        count, parts = connected_components(graph, directed=False)
        labels[is_open] = used + parts[is_open]
        is_open &= np.bincount(parts)[parts] > defaults.MAX_BLOCK_SIZE
        used, threshold = used + count, threshold * defaults.STRONG_COUPLING_GROWTH
    return _as_blocks(labels)


def _as_blocks(labels: np.ndarray) -> list[list[int]]:
    """List the clusters in the order of the unknowns, with small ones joined to save overhead."""
    _, firsts, clusters = np.unique(labels, return_index=True, return_inverse=True)
    order = np.argsort(firsts[clusters], kind="stable")
    starts = np.flatnonzero(np.diff(labels[order], prepend=-1))
    starts = starts[np.diff(starts // defaults.MIN_BLOCK_SIZE, prepend=-1) > 0]
    unknowns = order.tolist()
    return [unknowns[first:last] for first, last in pairwise([*starts.tolist(), len(unknowns)])]


def _couplings(matrix: sparse.csr_array, threshold: float) -> list[np.ndarray]:
    """Return the rows, columns and strengths |aᵢⱼ|/√|aᵢᵢ·aⱼⱼ| of those above the threshold."""
    scales, found = diagonal_scales(matrix), []
    for first in range(0, len(scales), defaults.COUPLING_CHUNK_ROWS):
        part = matrix[first : first + defaults.COUPLING_CHUNK_ROWS].tocoo()
        rows = part.row + first
        strengths = np.abs(part.data) * scales[rows] * scales[part.col]
        strong = (strengths > threshold) & (rows != part.col)
        found.append((rows[strong], part.col[strong], strengths[strong]))
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]
