"""Where a function's peak lies, how wide it is and how high, from the moments of its square."""

from typing import Any, NamedTuple

import numpy as np

# The variance along each axis of the unit box, and the size, that stand in for zero.
_MIN_VARIANCE = 1e-8
_MIN_SIZE = 1e-6


class Moments(NamedTuple):
    """A summary of functions with several components, in d dimensions.

    Attributes:
        levels: Each component's median, (..., components).
        sizes: The root mean square of what is left of each, (..., components).
        centre: The centroid of the squares of what is left, (..., d).
        log_widths: The logarithm of the standard deviation of those squares along each axis, given
            the axes before it, (..., d).
        shears: The slope of each axis on each earlier one, (..., d(d - 1)/2).
    """

    levels: Any
    sizes: Any
    centre: Any
    log_widths: Any
    shears: Any


def moments(values: Any, points: Any, weights: Any, xp: Any = np) -> Moments:
    """Summarise values (..., components, P) at points (P, d) whose weights (P,) sum to 1."""
    levels = xp.median(values, axis=-1)
    squares = (values - levels[..., None]) ** 2 + _MIN_SIZE**2
    density = squares.sum(axis=-2) * weights
    density = density / density.sum(axis=-1, keepdims=True)
    centre = density @ points
    residuals, variances, shears = list[Any](), list[Any](), list[Any]()
    for axis in range(points.shape[1]):  # Gram and Schmidt's process, under that density
        offset = points[:, axis] - centre[..., axis, None]
        for earlier, variance in zip(residuals, variances, strict=True):
            shears.append(xp.sum(density * offset * earlier, axis=-1) / variance)
            offset = offset - shears[-1][..., None] * earlier
        residuals.append(offset)
        variances.append(xp.sum(density * offset**2, axis=-1) + _MIN_VARIANCE)

    def stacked(parts: list[Any]) -> Any:
        return xp.stack(parts, axis=-1) if parts else centre[..., :0]

    sizes = xp.sqrt(squares @ weights)
    return Moments(levels, sizes, centre, xp.log(stacked(variances)) / 2, stacked(shears))


def standardised(points: Any, centre: Any, log_widths: Any, shears: Any, xp: Any = np) -> Any:
    """Return points (..., d) in the frame where that density has zero mean and unit covariance."""
    residuals, column = list[Any](), 0
    for axis in range(points.shape[-1]):
        offset = points[..., axis] - centre[..., axis]
        for earlier in residuals:
            offset, column = offset - shears[..., column] * earlier, column + 1
        residuals.append(offset)
    return xp.stack(residuals, axis=-1) * xp.exp(-log_widths) if residuals else points
