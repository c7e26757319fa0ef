"""A small dense network that carries jets. Its activation is tanh, or first a sine for waves."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from kacflow.networks.jets import Orders


@dataclass(frozen=True)
class Mlp:
    """The weights are one vector. Each layer's matrix has its bias as the last row."""

    sizes: tuple[int, ...]
    wavy: bool

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(inputs + 1, outputs) for inputs, outputs in pairwise(self.sizes)]

    @property
    def count(self) -> int:
        return sum(rows * columns for rows, columns in self.shapes)

    def matrices(self, weights: Any) -> list[Any]:
        ends = np.cumsum([0, *(rows * columns for rows, columns in self.shapes)])
        return [
            weights[a:b].reshape(s) for (a, b), s in zip(pairwise(ends), self.shapes, strict=True)
        ]

    def start(self, frequencies: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Weights whose first layer has about these frequencies in each input."""
        first, *hidden, last = (rng.standard_normal(s) / np.sqrt(s[0]) for s in self.shapes)
        first[:-1] = frequencies[:, None] * rng.uniform(-1, 1, first[:-1].shape)
        first[-1] = rng.uniform(-1, 1, first.shape[1]) * (np.pi if self.wavy else 1)
        return np.concatenate([matrix.ravel() for matrix in (first, *hidden, 0.1 * last)])

    def jets(self, matrices: list[Any], inputs: Any, orders: Orders, xp: Any) -> Any:
        """(orders, ..., inputs) to (orders, ..., outputs)."""
        one = np.zeros((*inputs.shape[:-1], 1), inputs.dtype)
        one[0] = 1
        for depth, matrix in enumerate(matrices):
            if depth:
                derivatives = (_sine if self.wavy and depth == 1 else _tanh)(
                    inputs[0], orders.degree, xp
                )
                inputs = xp.stack(orders.compose(derivatives, list(inputs)))
            inputs = xp.concatenate([inputs, one], axis=-1) @ matrix
        return inputs


def _sine(value: Any, degree: int, xp: Any) -> list[Any]:
    sine, cosine = xp.sin(value), xp.cos(value) if degree else 0
    return [(sine, cosine, -sine, -cosine)[k % 4] for k in range(degree + 1)]


def _tanh(value: Any, degree: int, xp: Any) -> list[Any]:
    """Each derivative is a polynomial in the function itself."""
    derivatives, polynomial = [xp.tanh(value)], Polynomial([0, 1])
    for _ in range(degree):
        polynomial = polynomial.deriv() * Polynomial([1, 0, -1])
        derivatives.append(
            sum(float(c) * derivatives[0] ** n for n, c in enumerate(polynomial.coef) if c)
        )
    return derivatives
