"""Reading a batch of functions at points that are only known inside a compiled step.

Functions are (N, *shape). Points are (M, N or 1, ..., axes), so a batch may share them.
"""

import itertools
import math
from typing import Any, Protocol

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import spaces as defaults
from kacflow.problem.domain import Domain
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.fourier import interpolation
from kacflow.spaces.grid import Shape
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.lagrange.triangles import TriangleDiscretisation


class Lookup(Protocol):
    """A way to read functions on one grid or mesh."""

    def weighted_sum(self, functions: Array, points: Array, weights: Array) -> Array:
        """Return (N, ...): the sum over the first axis of `weights` times the values there."""


def take_by_sample(table: Array, index: Array) -> Array:
    """Return each sample's entries of a table (N or 1, entries), at indices (M, N or 1, ...)."""
    samples = np.arange(len(table)).reshape(-1, *[1] * (index.ndim - 2))
    return table.ravel().take(samples * table.shape[1] + index, mode="clip")


def _stencil_sum(functions: Array, stencil: list[tuple[Array, Array]], weights: Array) -> Array:
    """Sum `weights` times the functions, given the flat nodes and the factors of their stencils."""
    table = functions.reshape(len(functions), -1)
    if len(table) > 1 and stencil[0][0].shape[1] == 1 and weights.shape[1] == 1:
        # One gather then reads a node for the whole batch.
        terms = (
            (weights * factor)[:, 0, ..., None] * table.T.take(nodes[:, 0], axis=0, mode="clip")
            for nodes, factor in stencil
        )
        return jnp.moveaxis(_sum_first_axis(sum(terms)), -1, 0)
    return _sum_first_axis(weights * sum(f * take_by_sample(table, n) for n, f in stencil))


def _sum_first_axis(terms: Any) -> Array:
    """Unlike `sum`, a product lets XLA compute the terms in one pass on a CPU."""
    return jnp.tensordot(jnp.ones(len(terms), terms.dtype), terms, 1, precision="highest")


def _fractions(domain: Domain, points: Array) -> list[Array]:
    """Return the coordinates in the unit box. One that is not finite becomes 0."""
    fractions = (
        (points[..., axis] - span.low) / span.length
        for axis, span in enumerate(domain.intervals.values())
    )
    return [jnp.clip(jnp.where(jnp.isfinite(f), f, 0), 0, 1) for f in fractions]


class NearestLookup(eqx.Module):
    """Upsamples onto an even grid, and reads its nearest point, which is first-order accurate."""

    upsampling: tuple[Any, ...]  # a matrix (fine points, points) for each axis
    domain: Domain = eqx.field(static=True)

    @classmethod
    def create(
        cls, discretisation: Discretisation, shape: Shape, factors: Shape
    ) -> "NearestLookup":
        """Upsample each axis by its factor, with Fourier's interpolation or the elements'."""
        domain, matrices = discretisation.domain, []
        for axis, (name, size, factor) in enumerate(zip(domain.axes, shape, factors, strict=True)):
            if isinstance(discretisation, TensorProductDiscretisation):
                bounded = name not in domain.periodic
                fine = np.linspace(0, 1, factor * (size - bounded) + bounded, endpoint=bounded)
                matrix = discretisation.lines[axis].interpolation_matrix(size, fine).toarray()
            else:
                matrix = interpolation.resize(np.eye(size), (factor * size,)).T
            matrices.append(matrix.astype(np.float32))
        return cls(tuple(matrices), domain)

    def weighted_sum(self, functions: Array, points: Array, weights: Array) -> Array:
        """See `Lookup`."""
        index = jnp.zeros((), int)
        for axis, fraction in enumerate(_fractions(self.domain, points)):
            matrix = self.upsampling[axis]
            functions = jnp.moveaxis(jnp.tensordot(matrix, functions, (1, axis + 1)), 0, axis + 1)
            cells = len(matrix) - (self.domain.axes[axis] not in self.domain.periodic)
            nearest = jnp.round(fraction * cells).astype(int)
            index = index * len(matrix) + jnp.where(nearest == len(matrix), 0, nearest)
        return _stencil_sum(functions, [(index, jnp.ones((), functions.dtype))], weights)


class TensorLookup(eqx.Module):
    """Reads the quadratic elements of a tensor-product mesh."""

    edges: tuple[Any, ...]  # of the cells along each axis, as fractions of it
    is_even: tuple[bool, ...] = eqx.field(static=True)
    domain: Domain = eqx.field(static=True)

    @classmethod
    def create(cls, discretisation: TensorProductDiscretisation, shape: Shape) -> "TensorLookup":
        """Return the lookup for one level."""
        edges = [line.cell_edges(n) for line, n in zip(discretisation.lines, shape, strict=True)]
        is_even = tuple(bool(np.ptp(np.diff(along)) < 1e-9) for along in edges)
        return cls(tuple(along.astype("f4") for along in edges), is_even, discretisation.domain)

    def weighted_sum(self, functions: Array, points: Array, weights: Array) -> Array:
        """See `Lookup`."""
        shape, lines = functions.shape[1:], []
        for axis, fraction in enumerate(_fractions(self.domain, points)):
            edges = self.edges[axis]
            cells = len(edges) - 1
            if self.is_even[axis]:
                in_cells = fraction * cells
            else:
                in_cells = jnp.interp(fraction, edges, np.arange(cells + 1, dtype="f4"))
            cell = jnp.minimum(in_cells.astype(int), cells - 1)
            s = in_cells - cell
            last = jnp.where(2 * cell + 2 == shape[axis], 0, 2 * cell + 2)
            nodes = (math.prod(shape[axis + 1 :]) * n for n in (2 * cell, 2 * cell + 1, last))
            factors = (1 - s) * (1 - 2 * s), 4 * s * (1 - s), s * (2 * s - 1)
            lines.append(list(zip(nodes, factors, strict=True)))
        stencil: list[tuple[Any, Any]] = [
            (sum(node for node, _ in parts), math.prod(factor for _, factor in parts))
            for parts in itertools.product(*lines)
        ]
        return _stencil_sum(functions, stencil, weights)


class Raster(eqx.Module):
    """An integer for each pixel of a rectangle. It replaces a search in a compiled step."""

    values: Any  # (rows, columns)
    corner: tuple[float, ...] = eqx.field(static=True)
    pixel: float = eqx.field(static=True)

    @classmethod
    def create(cls, bounds: np.ndarray, pixel: float, value_at: Any) -> "Raster":
        """Cover `bounds` (2, 2), and call `value_at` on the pixels' centres, (pixels, 2)."""
        lines = [np.arange(low + pixel / 2, high + pixel / 2, pixel) for low, high in bounds]
        centres = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1)
        values = value_at(centres.reshape(-1, 2)).reshape(centres.shape[:2])
        return cls(values.astype(np.int32), tuple(bounds[:, 0].tolist()), pixel)

    def __call__(self, points: Array) -> Array:
        """Return the values at (..., 2). A point beyond the rectangle takes the nearest pixel's."""
        row, column = (
            jnp.clip((points[..., axis] - self.corner[axis]) / self.pixel, 0, size - 1).astype(int)
            for axis, size in enumerate(self.values.shape)
        )
        return jnp.take(self.values.ravel(), row * self.values.shape[1] + column, mode="clip")


class TriangleLookup(eqx.Module):
    """Reads the quadratic through the six nodes of a point's cell, which suits curved cells too."""

    cell_at: Raster
    nodes: Any  # (cells, 6)
    frames: Any  # (3, cells): the centre, and the inverse of the radius
    fits: Any  # (cells, 6, 6): from the nodal values to the coefficients of the monomials

    @classmethod
    def create(cls, discretisation: TriangleDiscretisation, shape: Shape) -> "TriangleLookup":
        """Return the lookup for one level."""
        domain, (nodes, positions) = discretisation.domain, discretisation.cells(shape)
        centres = positions.mean(axis=1, keepdims=True)
        radii = np.linalg.norm(positions - centres, axis=-1, keepdims=True).max(1, keepdims=True)
        monomials = _monomials(*np.moveaxis((positions - centres) / radii, -1, 0))
        fits = np.linalg.inv(np.stack(np.broadcast_arrays(*monomials), axis=-1))
        finest, coarsest = max(domain.lengths) / np.array(defaults.LOOKUP_PIXELS)
        pixel = float(np.clip(radii.min() / defaults.LOOKUP_PIXELS_PER_RADIUS, finest, coarsest))
        cell_at = Raster.create(domain.bounds, pixel, lambda at: discretisation.locate(shape, at))
        frames = np.vstack([centres[:, 0].T, 1 / radii.ravel()])
        return cls(cell_at, nodes.astype(np.int32), frames.astype("f4"), fits.astype("f4"))

    def weighted_sum(self, functions: Array, points: Array, weights: Array) -> Array:
        """See `Lookup`."""
        cell = self.cell_at(points)
        *centre, scale = (jnp.take(row, cell, mode="clip") for row in self.frames)
        # A pixel may be wider than the smallest cells, whose quadratics must not be followed far.
        x, y = (jnp.clip((points[..., a] - centre[a]) * scale, -1.1, 1.1) for a in range(2))
        at_nodes = jnp.take(functions, self.nodes, axis=1)
        coefficients = jnp.einsum("cmk,nck->ncm", self.fits, at_nodes, precision="highest")
        stencil = [(6 * cell + index, factor) for index, factor in enumerate(_monomials(x, y))]
        return _stencil_sum(coefficients, stencil, weights)


def _monomials(x: Any, y: Any) -> tuple[Any, ...]:
    return 1.0, x, y, x * x, x * y, y * y


def element_lookup(discretisation: Discretisation, shape: Shape) -> Lookup:
    """Return the lookup that reads a level's finite elements themselves."""
    if isinstance(discretisation, TriangleDiscretisation):
        return TriangleLookup.create(discretisation, shape)
    assert isinstance(discretisation, TensorProductDiscretisation)
    return TensorLookup.create(discretisation, shape)
