"""A constructed DeepONet, and the construction for any Hölder continuous operator."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow.constructive.interpolation import hats
from kacflow.constructive.network import Network, affine, check_size, require


@dataclass(frozen=True, eq=False)
class DeepONet:
    """G(u)(y) = Σₖ branch(u at the sensors)ₖ·trunk(y)ₖ, where both are ReLU networks.

    Attributes:
        sensors: The points (sensors, axes) at which it reads its input.
        low: The least value at a sensor that it was built for.
        high: The greatest.
    """

    branch: Network
    trunk: Network
    sensors: np.ndarray
    low: float
    high: float

    def __call__(self, function: Any, points: Any) -> np.ndarray:
        """Return the output (..., points) at points (points, axes), or (points,) on a line.

        The input is a function of the coordinates, or its values (..., sensors).
        """
        if callable(function):
            function = np.broadcast_to(function(*self.sensors.T), len(self.sensors))
        values, points = np.asarray(function, float), np.asarray(points, float)
        slack = 1e-9 * (self.high - self.low)
        require(
            np.all((self.low - slack <= values) & (values <= self.high + slack)),
            f"The input must stay from {self.low:g} to {self.high:g}, which the network is for.",
        )
        points = points[:, None] if points.ndim == 1 and self.trunk.inputs == 1 else points
        trunk = self.trunk(points)
        require(np.allclose(trunk.sum(axis=-1), 1), "A point is outside the output's domain.")
        return np.asarray(np.inner(self.branch(values), trunk))


def grid_nodes(lows: Sequence[float], highs: Sequence[float], cells: int) -> np.ndarray:
    """Return the nodes (nodes, axes) of `hats`, in the same order."""
    lines = np.linspace(lows, highs, cells + 1).T
    return np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, len(lines))


def holder_deeponet(
    operator: Callable[[np.ndarray, np.ndarray], np.ndarray],
    sensors: Any,
    size: float,
    divisions: int,
    cells: int,
    axes: int = 1,
) -> DeepONet:
    """Approximate any operator whose output is on the unit cube (Theorem 8.3).

    The branch interpolates it between inputs on a grid, so its size grows as (divisions + 1) to the
    power of the sensors. For an operator with the Hölder exponent α, the error falls as
    divisions^-α, and as cells^-2 if the output is smooth.

    Args:
        operator: From one input's values (sensors,) and points (points, axes) to (points,).
        sensors: Where an input is read, (sensors,) or (sensors, its axes).
        size: The bound on the input's magnitude.
        divisions: Into how many parts the range of each sensor's value is cut.
        cells: The trunk's cells along each axis.
        axes: The output's number of coordinates.
    """
    require(np.size(sensors) and size > 0, "Give at least one sensor, and a positive size.")
    sensors = np.asarray(sensors, float).reshape(len(sensors), -1)
    inputs, cube = ([-size] * len(sensors), [size] * len(sensors)), ([0.0] * axes, [1.0] * axes)
    basis, trunk = hats(*inputs, divisions), hats(*cube, cells)
    check_size(math.prod([basis.outputs, trunk.outputs]))
    nodes = grid_nodes(*cube, cells)
    table = [
        np.broadcast_to(np.ravel(operator(values, nodes)), len(nodes))
        for values in grid_nodes(*inputs, divisions)
    ]
    require(np.isfinite(table).all(), "The operator is not finite for every input of that size.")
    return DeepONet(basis.merged(affine(np.transpose(table))), trunk, sensors, -size, size)
