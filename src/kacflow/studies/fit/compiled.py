"""A function that a fit calls many thousands of times, one vector at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from kacflow.defaults import fit as defaults

_STEP = 1e-5  # of a finite difference, in float64


class Compiled:
    """A pure function of one vector, compiled in float64, which keeps account of its work.

    The work is estimated from counts of operations, so that a seed reproduces a fit.
    """

    def __init__(self, function: Callable[[Array], Array], size: int) -> None:
        """Trace it now, and compile it on another thread."""
        with jax.enable_x64(True):
            lowered = jax.jit(function).lower(np.zeros(size))
        pool = ThreadPoolExecutor(1)
        self._compiling, self.calls = pool.submit(lowered.compile), 0
        pool.shutdown(wait=False)

    @cached_property
    def _call(self) -> Any:
        return self._compiling.result()

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        """Return the function's value."""
        return np.asarray(self.each(vector[None])[0])

    def each(self, vectors: np.ndarray) -> np.ndarray:
        """Return its value at each of the vectors (N, size)."""
        self.calls += len(vectors)
        with jax.enable_x64(True):
            return np.array([np.asarray(value) for value in [*map(self._call, vectors)]])

    def slopes(self, vector: np.ndarray, value: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return (values, directions), by differences, which need no second compilation."""
        lengths = np.linalg.norm(directions, axis=1, keepdims=True) / _STEP
        moved = self.each(vector + directions / lengths).reshape(-1, len(value))
        slopes = (moved - value) * lengths
        return np.where(np.isfinite(slopes), slopes, 0).T

    @cached_property
    def seconds_each(self) -> float:
        """The work of one call."""
        counts = self._call.cost_analysis() or {}
        work = (rate * counts.get(key, 0) for key, rate in defaults.SECONDS_FOR_EACH.items())
        return float(defaults.SECONDS_FOR_A_CALL + sum(work))

    @property
    def seconds(self) -> float:
        """The work that it has done."""
        return self.calls * self.seconds_each
