"""The largest value of a piecewise polynomial, between its nodes as well as at them."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import comb, factorial

from kacflow.defaults import prediction as defaults
from kacflow.numerics.reference_elements import ReferenceElement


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

    A cell's Bernstein coefficients bound it from above. So only the few cells with the highest
    bounds are searched, on a fine lattice that includes their nodes.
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
        highest = self._highest_cells(values, xp)
        on_lattice = (highest - highest[:, :1, :1]) @ self.lattice.T.astype(highest.dtype)
        return maximum(on_lattice.reshape(len(values), -1), 1, xp) + highest[:, 0, 0]

    def lattice_error(self, values: np.ndarray) -> np.ndarray:
        """Return (N,): how far a peak can lie above the lattice, from how its cell curves."""
        element, highest = self.element, self._highest_cells(values, np)
        best = (highest @ self.lattice.T).max(axis=2).argmax(axis=1)
        in_cell = highest[np.arange(len(values)), best]
        flat = element.linear.values(element.nodes)
        bulge = np.abs(in_cell - in_cell[:, : flat.shape[1]] @ flat.T).max(axis=1)
        # Along one edge, a parabola lies at most bulge/steps² above the nearest point.
        return np.asarray(element.dimension * bulge / _lattice(element)[0] ** 2)

    def _highest_cells(self, values: Any, xp: Any) -> Any:
        """Return the values (N, few cells, cell nodes) in the cells with the highest bounds."""
        count = min(defaults.PEAK_CELLS, len(self.nodes))
        if xp is np:
            bounds = [(self.to_bernstein @ row.take(self._by_node)).max(axis=0) for row in values]
            cells: Any = np.argpartition(bounds, -count, axis=1)[:, -count:]
        else:
            fixed = jax.lax.stop_gradient(values)[:, self._by_node]
            cells = jax.lax.top_k((self.to_bernstein.astype(fixed.dtype) @ fixed).max(1), count)[1]
        nodes = xp.asarray(self._by_node).T[cells]
        return xp.take_along_axis(values, nodes.reshape(len(values), -1), 1).reshape(nodes.shape)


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
