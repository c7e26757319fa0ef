"""Fixed vectors, each with a symbolic weight, and their sum for a batch of inputs."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from sympy import Expr

from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import ONE, uses_time


class WeightedSum(Mapping[Expr, np.ndarray]):
    """Vectors (size,) by their weights. A region's vector is mostly zero, and is kept sparse.

    Attributes:
        uses_time: Whether any weight changes with time.
    """

    def __init__(self, size: int, vectors: Iterable[tuple[Expr, np.ndarray]]) -> None:
        self.size = size
        self._parts: dict[Expr, tuple[np.ndarray | slice, np.ndarray]] = {}
        for weight, vector in vectors:
            if 2 * (count := np.count_nonzero(vector)) > size:
                self._parts[weight] = slice(None), vector
            elif count:
                slots = np.flatnonzero(vector).astype(np.min_scalar_type(-size))
                self._parts[weight] = slots, vector[slots]
        self.uses_time = any(map(uses_time, self._parts))

    def __getitem__(self, weight: Expr) -> np.ndarray:
        slots, values = self._parts[weight]
        vector = np.zeros(self.size)
        vector[slots] = values
        return vector

    def __iter__(self) -> Iterator[Expr]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __call__(self, evaluate: Evaluator) -> np.ndarray:
        """Return the sum (N, size), or (1, size) if the batch shares it. It must not be altered."""
        if self._parts.keys() == {ONE} and len(values := self._parts[ONE][1]) == self.size:
            return values[None]  # a large matrix is then held only once
        weights = [np.reshape(evaluate(weight), (-1, 1)) for weight in self._parts]
        total = np.zeros((max(map(len, weights), default=1), self.size))
        for weight, (slots, values) in zip(weights, self._parts.values(), strict=True):
            total[:, slots] += weight * values
        return total
