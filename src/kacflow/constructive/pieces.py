"""Piecewise functions: smooth on each cell of a grid, or cut off by a curved boundary."""

import itertools
import math
from collections.abc import Callable

import numpy as np
from scipy import sparse

from kacflow.constructive.arithmetic import monomials
from kacflow.constructive.network import Network, affine, beside, check_size, require, together
from kacflow.constructive.scaling import rescaled
from kacflow.constructive.steps import gated_sum, unscaled_interval, unscaled_step

_DEFAULT_RAMP = 2.0**-32


def on_cells(
    pieces: Network, cells: int, size: float, ramp: float = _DEFAULT_RAMP, bound: float = 1.0
) -> Network:
    """Select another output of `pieces` on each cell of the cube, in C order.

    There are `cells` cells along each axis. The outputs must stay within `size` on the cube. The
    L^p error is at most size·(8·d·cells·ramp)^(1/p).
    """
    axes, count = pieces.inputs, cells**pieces.inputs
    require(
        pieces.outputs == count,
        f"{count} cells need as many outputs, and there are {pieces.outputs}.",
    )
    # The answer is 0 on the cells' faces, so those are moved off the round numbers.
    ends = np.linspace(-0.5, 0.5, cells + 1) + 2 * ramp * np.sign(np.arange(cells + 1) - 0.5)
    line = together([unscaled_interval(low, high, ramp) for low, high in itertools.pairwise(ends)])
    columns = (np.indices((cells,) * axes).reshape(axes, -1).T + cells * np.arange(axes)).ravel()
    sides = sparse.csr_array((np.ones(len(columns)), columns, axes * np.arange(count + 1)))
    switches = beside([line] * axes).then(affine(sides, 1 - axes))
    return rescaled(together([switches, pieces]).then(gated_sum(count, size)), bound)


def smooth(
    function: Callable[..., np.ndarray],
    axes: int,
    cells: int,
    degree: int = 1,
    levels: int = 12,
    ramp: float = _DEFAULT_RAMP,
    bound: float = 1.0,
) -> Network:
    """Approximate `function(*coordinates)` by a least-squares polynomial on each cell of the cube.

    For a smooth function the error falls as cells^-(degree + 1), down to that of `monomial` with
    these `levels` and of `on_cells` with this `ramp`.
    """
    require(
        axes >= 1 and cells >= 1 and degree >= 0,
        "Give at least one axis and one cell, and a degree from 0.",
    )
    nodes = 2 * (degree + 2)
    weights_per_cell = 4 * math.comb(axes + degree, axes) + 6 * axes + 10
    check_size(math.exp(min(axes * math.log(cells), 700)) * weights_per_cell)
    check_size(math.exp(min(axes * math.log(cells * nodes), 700)))
    powers = [p for p in itertools.product(range(degree + 1), repeat=axes) if sum(p) <= degree]
    gauss_points = np.polynomial.legendre.leggauss(nodes)[0] / 2
    within = np.array(list(itertools.product(gauss_points, repeat=axes)))
    centres = np.indices((cells,) * axes).reshape(axes, -1).T + 0.5
    coefficients = np.empty((len(centres), len(powers)))
    for row, centre in zip(coefficients, centres, strict=True):
        points = (centre + within) / cells - 0.5
        values = np.broadcast_to(function(*points.T), len(points))
        require(np.isfinite(values).all(), "The function is not finite everywhere on the cube.")
        row[:] = np.linalg.lstsq(np.prod(points[:, None] ** powers, axis=2), values)[0]
    monomial_bounds = 0.5 ** np.sum(powers, axis=1) + 4.0**-levels * degree
    size = 1.01 * np.max(np.abs(coefficients) @ monomial_bounds) or 1
    return on_cells(monomials(powers, levels).then(affine(coefficients)), cells, size, ramp, bound)


def horizon(
    boundary: Network, axis: int = 0, ramp: float = _DEFAULT_RAMP, bound: float = 1.0
) -> Network:
    """Approximate the indicator of x[axis] + boundary(the other coordinates) ≥ 0."""
    require(
        boundary.outputs == 1 and 0 <= axis <= boundary.inputs,
        "The boundary needs one output, and the axis must exist.",
    )
    unit = np.eye(boundary.inputs + 1)
    parts = together([affine(unit[axis]), affine(np.delete(unit, axis, 0)).merged(boundary)])
    return rescaled(parts.merged(affine([1, 1])).then(unscaled_step(ramp)), bound)


def cut_off(function: Network, indicator: Network, size: float, bound: float = 1.0) -> Network:
    """Return `function` where the indicator is 1, and 0 where it is 0.

    The function must stay within `size`.
    """
    require(function.outputs == indicator.outputs == 1, "Each network must have one output.")
    return rescaled(together([indicator, function]).then(gated_sum(1, size)), bound)
