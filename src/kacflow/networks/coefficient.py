"""A small network for an unknown coefficient, with its derivatives in closed form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow.defaults import collocation as defaults
from kacflow.networks.activations import tanh_derivatives


@dataclass(frozen=True, eq=False)
class CoefficientNetwork:
    """z(x) = gain·(c + Σⱼ aⱼ·tanh(wⱼ·x̂ + bⱼ)), clipped to `limits`, with x̂ scaled to [-1, 1].

    Its weights are changes from `start`: the rows of w, then b, then a, and last c. At zero, so is
    z. Outside the spans it keeps the value at their ends, as a spline does.
    """

    spans: np.ndarray  # (coordinates, 2): the ends of each
    start: np.ndarray  # (coordinates + 1, neurons): w, and then b
    limits: np.ndarray  # (2,): the least and the greatest z

    @classmethod
    def create(cls, spans: np.ndarray, limits: np.ndarray) -> "CoefficientNetwork":
        """Spread the neurons' centres, slopes and directions evenly. Nothing in it is random."""
        axes = len(spans)
        count = defaults.COEFFICIENT_NEURONS[axes]
        even = np.outer([1 / count, *np.sqrt([2, 3, 5])][: axes + 2], np.arange(count) + 0.5) % 1
        low, high = defaults.COEFFICIENT_SLOPES[axes]
        angles = np.pi * even[-1] * (axes - 1)
        slopes = low * (high / low) ** even[-2] * np.array([np.cos(angles), np.sin(angles)])[:axes]
        centres = 2 * even[:axes] - 1
        return cls(spans, np.vstack([slopes, -np.sum(slopes * centres, axis=0)]), limits)

    @property
    def num_weights(self) -> int:
        """The length of the vector of weights."""
        return self.start.size + self.start.shape[1] + 1

    @property
    def gain(self) -> float:
        """A factor that makes a damped step move z as slowly as it moves a spline of this size.

        If z moved before the solution had formed, it would shrink the equation's terms instead.
        """
        return float(self.start.shape[1] ** -0.5)

    def __call__(
        self, weights: np.ndarray, arguments: Sequence[Any], orders: Sequence[int], xp: Any = np
    ) -> Any:
        """Return the derivative of these orders, at coordinates that broadcast."""
        return self._forward(weights, arguments, orders, xp)[0]

    def linearise(
        self, weights: np.ndarray, arguments: Sequence[np.ndarray], orders: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return that derivative (points,), and its Jacobian (points, weights)."""
        values, is_free, scaled, (*_, own, higher) = self._forward(weights, arguments, orders, np)
        slopes, _, heights = self._split(weights)
        factors = self._chain_factors(slopes, orders)
        by_bias = heights * factors * higher
        by_slope = [by_bias * x[:, None] for x in scaled]
        for axis, order in enumerate(orders):
            if order:
                lower = self._chain_factors(
                    slopes, np.subtract(orders, np.eye(len(orders), dtype=int)[axis])
                )
                by_slope[axis] += order * 2 / np.ptp(self.spans[axis]) * heights * lower * own
        by_level = np.full((len(values), 1), not sum(orders))
        by_output = self.gain * np.hstack([factors * own, by_level])
        return values, is_free[:, None] * np.hstack([*by_slope, by_bias, by_output])

    def _split(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return w (coordinates, neurons), b and gain·a."""
        rows = weights[:-1].reshape(len(self.start) + 1, -1)
        return self.start[:-1] + rows[:-2], self.start[-1] + rows[-2], self.gain * rows[-1]

    def _chain_factors(self, slopes: np.ndarray, orders: Any) -> Any:
        """Return each neuron's factor from the chain rule, for the derivative of these orders."""
        return math.prod(
            (2 * slopes / np.ptp(self.spans, axis=1)[:, None]) ** np.reshape(orders, (-1, 1))
        )

    def _forward(
        self, weights: np.ndarray, arguments: Sequence[Any], orders: Sequence[int], xp: Any
    ) -> tuple[Any, Any, list[Any], list[Any]]:
        """Return the derivative, where z is not clipped, x̂, and tanh's derivatives to one more."""
        slopes, biases, heights = self._split(weights)
        scaled = [
            xp.clip(2 * (xp.asarray(x) - low) / (high - low) - 1, -1, 1)
            for x, (low, high) in zip(arguments, self.spans, strict=True)
        ]
        inner = biases + sum(x[..., None] * row for x, row in zip(scaled, slopes, strict=True))
        derivatives = tanh_derivatives(inner, sum(orders) + 1, xp)
        z = derivatives[0] @ heights + self.gain * weights[-1]
        is_free = (self.limits[0] <= z) & (z <= self.limits[1])
        if sum(orders):
            values = is_free * (derivatives[-2] @ (heights * self._chain_factors(slopes, orders)))
        else:
            values = xp.clip(z, *self.limits)
        return values, is_free, scaled, derivatives
