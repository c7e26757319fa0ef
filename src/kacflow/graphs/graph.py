"""A computation on real arrays of fixed shapes, in the few operations that a back end must write.

An array is `float32`, `float64`, `int64` or `bool`, in C order. Its integers fit 32 bits, and it is
never empty unless it is a constant or an argument.

| `op` | `operands` | `parameter` | Result |
|---|---|---|---|
| `variable` | | | An argument of the graph, or the index or a state of a loop |
| `constant` | | | `value` |
| One of `ELEMENTWISE` | Of the result's rank. An axis of length 1 broadcasts. | | As in NumPy |
| `reshape` | x | | The same entries, in the same order |
| `broadcast` | x, of the result's rank | | x, repeated along its axes of length 1 |
| `transpose` | x | The order of axes | `np.transpose` |
| `concatenate` | Two or more | The axis | `np.concatenate` |
| `take` | x, indices of any shape | The axis | `np.take`. Indices are always in range. |
| `scatter` | x (n, m), indices (k,), rows (k, m) | `set`, `add`, `maximum` or `minimum` | x, with
  each row in turn put into `x[index]`, or combined with it. Indices are always in range. |
| `reduce` | x (a, b, c) | `add`, `multiply`, `maximum` or `minimum` | (a, c). A NaN spreads. |
| `top_k` | x (a, b), with no NaN | k | (a, k): where the largest are, largest first and then by
  place |
| `matmul` | (b, m, k) and (b, k, n), of floats | | (b, m, n) |
| `loop` | The first value of each state | A `Loop` | None. Its `result` nodes have them. |
| `result` | A `loop` | A place in `(*states, *stacked)` | That state's last value, or that stack |
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

# Each has its name in NumPy. `maximum` and `minimum` spread a NaN.
FLOAT_FUNCTIONS = ("floor", "sqrt", "exp", "log", "sin", "cos", "tanh", "divide", "power")
ARITHMETIC = ("negative", "absolute", "add", "subtract", "multiply", "maximum", "minimum")
COMPARISONS = ("less", "less_equal", "equal")  # of floats or integers
LOGIC = ("logical_not", "logical_and", "logical_or")
# `where` chooses between floats or integers. `convert` gives its operand the node's dtype: a float
# that becomes an integer is whole and in range, and only a bool becomes a bool.
ELEMENTWISE = (*FLOAT_FUNCTIONS, *ARITHMETIC, *COMPARISONS, *LOGIC, "where", "convert")

INTEGER, BOOL = np.dtype(np.int64), np.dtype(bool)
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation, and the array that it gives. Nodes are equal only if they are one object."""

    op: str
    operands: tuple["Node", ...]
    shape: Shape
    dtype: np.dtype
    parameter: Any = None
    value: Any = None

    @property
    def size(self) -> int:
        """How many entries it has."""
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.op} {self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Loop:
    """The body of a `loop`. Its nodes may also read any earlier node of an enclosing scope.

    Attributes:
        length: The number of passes. If None, it runs while `states[0]`, one bool, is true.
        index: The variable that counts passes from 0.
        states: The variables that one pass hands to the next.
        steps: What a pass computes, in order.
        updated: Each state's next value. They are assigned at once, since one may be another state.
        stacked: What is kept from every pass, along a new first axis. Only with a `length`.
    """

    length: int | None
    index: Node
    states: tuple[Node, ...]
    steps: tuple[Node, ...]
    updated: tuple[Node, ...]
    stacked: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from arrays by name to arrays by name.

    Attributes:
        arguments: Its variables.
        steps: Every other node outside a loop, each after its operands. All constants are here.
        results: Any nodes of those. Two names may have the same one.
    """

    arguments: dict[str, Node]
    steps: tuple[Node, ...]
    results: dict[str, Node]
