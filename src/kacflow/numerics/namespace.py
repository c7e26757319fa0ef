"""Letting the same lines run in NumPy, and on arrays that JAX is tracing.

Such code asks `namespace_of` its arguments. Whatever depends on no traced array stays in NumPy, so
it is computed once, in float64, and is a constant of the traced function.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def is_traced(*arrays: Any) -> bool:
    """Return whether JAX is tracing any of them. It does not import JAX."""
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", ())
    return any(isinstance(array, tracer) for array in arrays)


def namespace_of(*arrays: Any) -> Any:
    """Return `jax.numpy` if any of them is traced, and otherwise `numpy`."""
    return sys.modules["jax.numpy"] if is_traced(*arrays) else np


def as_array(values: Any) -> np.ndarray:
    """Return a NumPy array, or a traced array as it is."""
    array: np.ndarray = values if is_traced(values) else np.asarray(values)
    return array


def tiny(values: Any) -> float:
    """Return a number to add to a divisor like these values, so that 0/0 is 0 in its precision."""
    return 1e-35 if is_traced(values) and values.dtype == np.float32 else 1e-300


def searchsorted(rising: Any, values: Any) -> np.ndarray:
    """Return how many of the `rising` numbers lie below each value. Traced, it has no loop."""
    if is_traced(rising, values):
        return as_array((rising < values[..., None]).sum(axis=-1))
    return np.asarray(np.searchsorted(rising, values))


def repeat(step: Callable[[int, Any], Any], count: int, state: tuple[Any, ...]) -> tuple[Any, ...]:
    """Apply `step(index, state)` so many times. On traced arrays, the step is traced once."""
    if is_traced(*state):
        return tuple(sys.modules["jax.lax"].fori_loop(0, count, step, state))
    for index in range(count):
        state = step(index, state)
    return state


def take(table: Any, index: Any) -> np.ndarray:
    """Return `table[index]`, where the table may be a constant and the index traced."""
    if is_traced(index) and not is_traced(table):
        table = namespace_of(index).array(table)
    return as_array(table[index])
