"""The largest value of a piecewise polynomial, between its nodes as well as at them."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import comb, factorial

from kacflow.defaults import prediction as defaults
from kacflow.numerics.reference_elements import ReferenceElement

_CHUNK_CELLS = 512


def maximum(values: Any, axis: int, xp: Any) -> Any:
    """Return the largest value along an axis, with a gradient that is right under `jit`.

    That of `max` finds the largest by testing for equality, on values that XLA may have computed
    again with other rounding.
    """
    if xp is np:
        return values.max(axis=axis)
    index = jnp.argmax(values, axis=axis, keepdims=True)
    return jnp.take_along_axis(values, index, axis).squeeze(axis)


@dataclass(frozen=True, eq=False)
class PolynomialCells:
    """Cells on each of which a function is the polynomial through some of its values.

    A cell's Bernstein coefficients bound it from above. So cells are searched from the highest
    bound down, on a fine lattice that includes their nodes, until none is left that can be higher.
    """

    element: ReferenceElement
    nodes: np.ndarray  # (cells, cell nodes), as indices into the values

    @property
    def lattice(self) -> np.ndarray:
        """The shape functions on the lattice, (lattice points, cell nodes)."""
        return _lattice(self.element)[1]

    @property
    def to_bernstein(self) -> np.ndarray:
        """The matrix from a cell's values to its Bernstein coefficients, one for each node."""
        return _to_bernstein(self.element)

    def among(self, cells: np.ndarray | slice) -> tuple[np.ndarray, "PolynomialCells"]:
        """Return the values that some of the cells use, and those cells in terms of them."""
        used, renumbered = np.unique(self.nodes[cells], return_inverse=True)
        return used, PolynomialCells(self.element, renumbered.reshape(-1, self.nodes.shape[1]))

    def bounds_outside(self, chosen: np.ndarray) -> np.ndarray:
        """Return (values,): the Bernstein coefficients that bound the cells which are not chosen.

        With the chosen cells' own largest value, they bound the whole function. A simplex that
        meets those in one face, edge or corner needs only its other coefficients.
        """
        is_shared = np.zeros(self.nodes.max() + 1, bool)
        is_shared[self.nodes[chosen]] = True
        others = self.nodes[~chosen]
        shared, spanned_by = (
            is_shared[others],
            self.element.linear.values(self.element.nodes) > 1e-9,
        )
        in_span = ~(~(shared @ spanned_by) @ spanned_by.T)
        is_one_side = (
            (in_span == shared).all(axis=1) & ~shared.all(axis=1) & self.element.is_simplex
        )
        needed = np.zeros_like(is_shared)
        needed[others[~(shared & is_one_side[:, None])]] = True
        return needed

    @cached_property
    def apart(self) -> "PolynomialCells":
        """The same cells, for a function that has values of its own in each in turn."""
        return PolynomialCells(self.element, np.arange(self.nodes.size).reshape(self.nodes.shape))

    @cached_property
    def _by_node(self) -> np.ndarray:
        return np.ascontiguousarray(self.nodes.T, np.int32)

    def maximum(self, values: Any, xp: Any = np) -> Any:
        """Return the largest value (N,) of each function, from its values (N, nodes)."""
        in_cell = self._in_peak_cell(values, xp)
        on_lattice = (in_cell - in_cell[:, :1]) @ self.lattice.T.astype(in_cell.dtype)
        return maximum(on_lattice, 1, xp) + in_cell[:, 0]

    def lattice_error(self, values: np.ndarray) -> np.ndarray:
        """Return (N,): how far a peak can lie above the lattice, from how its cell curves."""
        element, in_cell = self.element, self._in_peak_cell(values, np)
        flat = element.linear.values(element.nodes)
        bulge = np.abs(in_cell - in_cell[:, : flat.shape[1]] @ flat.T).max(axis=1)
        # Along one edge, a parabola lies at most bulge/steps² above the nearest point.
        return np.asarray(element.dimension * bulge / _lattice(element)[0] ** 2)

    def _in_peak_cell(self, values: Any, xp: Any) -> Any:
        """Return the values (N, cell nodes) in the cell that holds each function's peak."""
        if xp is np:
            cells: Any = np.array([self._peak_cell(row) for row in values], int)
        else:
            cells = jax.vmap(self._traced_peak_cell)(jax.lax.stop_gradient(values))
        return xp.take_along_axis(values, xp.asarray(self._by_node).T[cells], 1)

    def _peak_cell(self, values: np.ndarray) -> int:
        """Search the cells with the highest bounds, and then all whose bound is still higher."""
        local, best, height = (values - values.max()).take(self._by_node), 0, -np.inf
        bounds, count = (self.to_bernstein @ local).max(axis=0), defaults.PEAK_CELLS
        rounding, left = _rounding(values, np), np.arange(len(bounds))
        while len(left):
            count = min(count, len(left))
            left = left[np.argpartition(-bounds[left], count - 1)]
            cells, left = left[:count], left[count:]
            heights = (self.lattice @ local[:, cells]).max(axis=0)
            if not heights.max() <= height:  # a NaN is kept too
                best, height = cells[heights.argmax()], heights.max()
            left, count = left[bounds[left] > height + rounding], min(4 * count, _CHUNK_CELLS)
        return int(best)

    def _traced_peak_cell(self, values: Array) -> Array:
        """Return `_peak_cell`, by a loop over equally many cells at a time."""
        local, rounding = (values - values.max())[self._by_node], _rounding(values, jnp)

        def search(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            bounds, best, height = state
            cells = jax.lax.top_k(bounds, min(defaults.PEAK_CELLS, len(self.nodes)))[1]
            heights = (self.lattice.astype(local.dtype) @ local[:, cells]).max(axis=0)
            best = jnp.where(heights.max() <= height, best, cells[heights.argmax()])
            return bounds.at[cells].set(-jnp.inf), best, jnp.maximum(height, heights.max())

        bounds = (self.to_bernstein.astype(local.dtype) @ local).max(axis=0)
        first = search((bounds, jnp.int32(0), jnp.array(-jnp.inf, local.dtype)))
        return jax.lax.while_loop(lambda s: s[0].max() > s[2] + rounding, search, first)[1]


def _rounding(values: Any, xp: Any) -> Any:
    """Return how far a bound may exceed a peak and be put down to rounding, as on a flat top."""
    return 4 * xp.finfo(values.dtype).eps * xp.abs(values).max()


def largest(values: Any, cells: PolynomialCells | None, xp: Any = np) -> Any:
    """Return the largest (N,) of values (N, places), or of the polynomials that they define."""
    return maximum(values, 1, xp) if cells is None else cells.maximum(values, xp)


@cache
def _lattice(element: ReferenceElement) -> tuple[int, np.ndarray]:
    """Return the steps along a cell's edge, and the shape functions at each point."""
    steps = element.order * math.ceil(defaults.PEAK_LATTICE_STEPS / element.order)
    steps = 1 if element.order == 1 else steps  # such a function peaks at a corner
    points = np.array(list(product(range(steps + 1), repeat=element.dimension))) / steps
    return steps, element.values(points[element.depth(points) > -1e-9])


@cache
def _to_bernstein(element: ReferenceElement) -> np.ndarray:
    order, points = element.order, element.nodes
    if element.is_simplex:
        points = np.c_[points, 1 - points.sum(axis=1)]
    powers, at = np.rint(order * points), points[:, None]
    if element.is_simplex:
        basis = factorial(order) * np.prod(at**powers / factorial(powers), axis=-1)
    else:
        basis = np.prod(comb(order, powers) * at**powers * (1 - at) ** (order - powers), axis=-1)
    return np.linalg.inv(basis)
