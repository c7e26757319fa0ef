"""Making a graph's nodes, while folding constants and sharing whatever is computed twice.

A broadcast is put off for as long as possible, so that the work before it is done on less.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kacflow.graphs.evaluate import compute, evaluate
from kacflow.graphs.graph import BOOL, COMPARISONS, INTEGER, Graph, Loop, Node, Shape
from kacflow.graphs.schedule import Origin, schedule

# A constant of more entries than this, and than this many times those of the constants that it is
# made of, is left to be computed: an outer product, say.
_SMALL_CONSTANT, _MAX_GROWTH = 1024, 4
_NEUTRAL = {"add": 0, "multiply": 1, "logical_or": False, "logical_and": True}
_NEUTRAL |= {"maximum": -math.inf, "minimum": math.inf}  # type: ignore[dict-item]
_RIGHT_NEUTRAL = _NEUTRAL | {"subtract": 0, "divide": 1, "power": 1}

# From a loop's index and states to the next states, and what is stacked.
Body = Callable[[Node, list[Node]], tuple[Sequence[Node], Sequence[Node]]]


def graph_dtype(dtype: Any) -> np.dtype:
    """Return the dtype in which a graph holds real values of this one."""
    return INTEGER if np.dtype(dtype).kind in "iu" else np.dtype(dtype)


class Builder:
    """Makes nodes. While it works, any node that depends on no variable has its `value`."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}
        self._origins: dict[Node, Origin] = {}
        self._stored: dict[Node, int] = {}  # the entries that a known node adds to a file
        self._scopes = itertools.count(1)

    def variable(self, shape: Shape, dtype: Any, scope: int = 0) -> Node:
        """Return a new argument of the graph, or a variable of a loop's scope."""
        return self._record(Node("variable", (), shape, graph_dtype(dtype)), frozenset([scope]))

    def finish(self, arguments: dict[str, Node], results: dict[str, Node]) -> Graph:
        """Return the graph from these variables to these nodes."""
        return schedule(arguments, results, self._origins)

    def constant(self, value: Any, dtype: Any = None) -> Node:
        """Return an array. Along an axis on which it does not vary, it is stored once."""
        array = np.asarray(value, dtype)
        least = np.array(_without_repeats(array), graph_dtype(array.dtype), order="C", copy=None)
        key = least.shape, least.dtype, hashlib.sha1(least.data, usedforsecurity=False).digest()
        if key not in self._nodes:
            node = self._nodes[key] = Node("constant", (), least.shape, least.dtype, value=least)
            self._record(node, frozenset())
            self._stored[node] = node.size
        return self.broadcast(self._nodes[key], array.shape)

    def apply(self, op: str, *operands: Any, dtype: Any = None) -> Node:
        """Apply an elementwise operation to nodes or numbers, which broadcast as in NumPy."""
        given = next(each.dtype for each in operands[op == "where" :] if isinstance(each, Node))
        nodes = [
            each if isinstance(each, Node) else self.constant(each, given) for each in operands
        ]
        shape = np.broadcast_shapes(*(node.shape for node in nodes))
        dtype = graph_dtype(dtype or (BOOL if op in COMPARISONS else given))
        nodes = [self._with_rank(_unbroadcast(node), len(shape)) for node in nodes]
        result = _unchanged_operand(op, nodes, dtype)
        if result is None:
            least = np.broadcast_shapes(*(node.shape for node in nodes))
            result = self._make(op, nodes, least, dtype)
        return self.broadcast(result, shape)

    def convert(self, node: Node, dtype: Any) -> Node:
        """Change the dtype, as the operation `convert` does."""
        return self.apply("convert", node, dtype=dtype)

    def where(self, condition: Node, chosen: Any, other: Any) -> Node:
        """Choose between two nodes of any one dtype, or a node and a number."""
        if next(each for each in (chosen, other) if isinstance(each, Node)).dtype != BOOL:
            return self.apply("where", condition, chosen, other)
        rest = self.apply("logical_and", self.apply("logical_not", condition), other)
        return self.apply("logical_or", self.apply("logical_and", condition, chosen), rest)

    def clip(self, node: Node, low: Any, high: Any) -> Node:
        """Keep values between two bounds."""
        return self.apply("minimum", self.apply("maximum", node, low), high)

    def broadcast(self, node: Node, shape: Sequence[int]) -> Node:
        """Repeat a node up to this shape, as NumPy would."""
        if node.shape == (shape := tuple(shape)):
            return node
        node = self._with_rank(_unbroadcast(node), len(shape))
        return node if node.shape == shape else self._make("broadcast", [node], shape, node.dtype)

    def reshape(self, node: Node, shape: Sequence[int]) -> Node:
        """Give the same entries another shape."""
        if node.op == "reshape":
            node = node.operands[0]
        if node.shape == (shape := tuple(map(int, shape))):
            return node
        if node.op == "broadcast" and (least := _reshaped_source(node, shape)) is not None:
            return self.broadcast(self.reshape(node.operands[0], least), shape)
        return self._make("reshape", [node], shape, node.dtype)

    def transpose(self, node: Node, order: Sequence[int]) -> Node:
        """Put the axes in this order."""
        shape = tuple(node.shape[axis] for axis in order)
        moved = [axis for axis in order if node.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(node, shape)
        if node.op == "transpose":
            return self.transpose(node.operands[0], [node.parameter[axis] for axis in order])
        if node.op == "broadcast":
            return self.broadcast(self.transpose(node.operands[0], order), shape)
        return self._make("transpose", [node], shape, node.dtype, tuple(map(int, order)))

    def concatenate(self, nodes: Sequence[Node], axis: int) -> Node:
        """Join nodes along an axis."""
        pieces = [node for node in nodes if node.shape[axis]] or nodes[:1]
        if len(pieces) == 1:
            return pieces[0]
        shape = list(pieces[0].shape)
        shape[axis] = sum(piece.shape[axis] for piece in pieces)
        return self._make("concatenate", pieces, tuple(shape), pieces[0].dtype, int(axis))

    def take(self, node: Node, indices: Any, axis: int) -> Node:
        """Pick along an axis, by indices that are in range: a node, or integers."""
        indices = indices if isinstance(indices, Node) else self.constant(indices, INTEGER)
        before, after = node.shape[:axis], node.shape[axis + 1 :]
        shape, source = (*before, *indices.shape, *after), _unbroadcast(node)
        if not math.prod(shape):
            return self.constant(np.zeros(shape, node.dtype))
        if source.shape[axis] == 1:
            least = (*source.shape[:axis], *[1] * len(indices.shape), *source.shape[axis + 1 :])
            return self.broadcast(self.reshape(source, least), shape)
        if source is not node or indices.op == "broadcast":
            return self.broadcast(self.take(source, _unbroadcast(indices), axis), shape)
        if indices.value is not None and (taken := self._take_known(node, indices.value, axis)):
            return self.reshape(taken, shape)
        return self._make("take", [node, indices], shape, node.dtype, int(axis))

    def scatter(self, node: Node, indices: Node, rows: Node, combine: str) -> Node:
        """Put rows (k, m) into a node (n, m) at indices (k,), as the operation `scatter` does."""
        if not rows.size:
            return node
        if combine == "set" and indices.value is not None:
            sources = np.arange(node.shape[0])
            sources[indices.value] = len(sources) + np.arange(indices.size)
            return self.take(self.concatenate([node, rows], 0), sources, 0)
        return self._make("scatter", [node, indices, rows], node.shape, node.dtype, combine)

    def reduce(self, node: Node, axes: Sequence[int], combine: str) -> Node:
        """Combine the entries along these axes, by `add`, `multiply`, `maximum` or `minimum`."""
        shape = [size for axis, size in enumerate(node.shape) if axis not in axes]
        if not node.size:
            return self.constant(np.full(shape, _NEUTRAL[combine], node.dtype))
        sizes = list(node.shape)
        for axis in reversed(range(len(sizes))):
            if axis in axes and axis - 1 in axes:  # adjacent axes are reduced as one
                sizes[axis - 1] *= sizes.pop(axis)
            elif axis in axes and (length := sizes.pop(axis)) > 1:
                before, after = math.prod(sizes[:axis]), math.prod(sizes[axis:])
                lines = self.reshape(node, (before, length, after))
                node = self._make("reduce", [lines], (before, after), node.dtype, combine)
        return self.reshape(node, shape)

    def top_k(self, node: Node, count: int) -> Node:
        """Return where the `count` largest are along the last axis. There must be no NaN."""
        *others, length = node.shape
        lines = self.reshape(node, (math.prod(others), length))
        places = self._make("top_k", [lines], (lines.shape[0], count), INTEGER, int(count))
        return self.reshape(places, (*others, count))

    def matmul(self, left: Node, right: Node) -> Node:
        """Multiply stacks of matrices, (b, m, k) and (b, k, n)."""
        (count, rows, inner), columns = left.shape, right.shape[2]
        if inner == 1:
            return self.apply("multiply", left, right)
        if not inner:
            return self.constant(np.zeros((count, rows, columns), left.dtype))
        if count > 1 and _unbroadcast(right).shape[0] == 1:  # one large product is quicker
            tall = self.reshape(left, (1, count * rows, inner))
            return self.reshape(self.matmul(tall, self.take(right, [0], 0)), (count, rows, columns))
        return self._make("matmul", [left, right], (count, rows, columns), left.dtype)

    def loop(self, length: int | None, initial: Sequence[Node], body: Body) -> list[Node]:
        """Return the last states and then the stacks of a loop, as `Loop` describes it."""
        if length == 1:
            updated, stacked = body(self.constant(0), list(initial))
            return [*updated, *(self.reshape(each, (1, *each.shape)) for each in stacked)]
        scope = next(self._scopes)
        index = self.variable((), INTEGER, scope)
        states = [self.variable(each.shape, each.dtype, scope) for each in initial]
        updated, stacked = body(index, states)
        types = [(each.shape, each.dtype) for each in initial]
        types += [((length or 0, *each.shape), each.dtype) for each in stacked]
        if length == 0:
            return [*initial, *(self.constant(np.zeros(*each)) for each in types[len(initial) :])]
        loop = Loop(length, index, tuple(states), (), tuple(updated), tuple(stacked))
        scopes = self._scopes_of([*initial, *updated, *stacked]) - {scope}
        node = self._record(Node("loop", tuple(initial), (), BOOL, loop), scopes)
        results = [
            self._record(Node("result", (node,), shape, dtype, place), scopes)
            if math.prod(shape)
            else self.constant(np.zeros(shape, dtype))
            for place, (shape, dtype) in enumerate(types)
        ]
        if scopes:
            return results
        graph = self.finish({}, {str(place): each for place, each in enumerate(results)})
        return list(map(self.constant, evaluate(graph, {}).values()))

    def _take_known(self, node: Node, places: np.ndarray, axis: int) -> Node | None:
        """Take from what the node was itself made of, where that saves a step."""
        if np.array_equal(places.ravel(), np.arange(node.shape[axis])):
            return node
        if node.op == "concatenate" and node.parameter == axis:
            start, low, high = 0, places.min(), places.max()
            for piece in node.operands:
                if start <= low and high < start + piece.shape[axis]:
                    return self.take(piece, places - start, axis)
                start += piece.shape[axis]
        if node.op == "take" and node.parameter == axis:
            source, earlier = node.operands
            if earlier.value is not None and len(earlier.shape) == 1:
                return self.take(source, earlier.value[places], axis)
        return None

    def _with_rank(self, node: Node, rank: int) -> Node:
        return self.reshape(node, (1,) * (rank - len(node.shape)) + node.shape)

    def _make(
        self, op: str, operands: Sequence[Node], shape: Shape, dtype: Any, parameter: Any = None
    ) -> Node:
        if not math.prod(shape):
            return self.constant(np.zeros(shape, dtype))
        key = op, *operands, shape, dtype, parameter
        if key not in self._nodes:
            node = Node(op, tuple(operands), shape, dtype, parameter)
            scopes = self._scopes_of(operands)
            self._nodes[key] = self._record(node, scopes) if scopes else self._folded(node)
        return self._nodes[key]

    def _folded(self, node: Node) -> Node:
        value = compute(node, [operand.value for operand in node.operands])
        stored = sum(self._stored[operand] for operand in set(node.operands))
        grows = node.size > max(_SMALL_CONSTANT, _MAX_GROWTH * stored) and node.op != "matmul"
        if not grows and node.op != "broadcast":
            return self.constant(value)
        node = self._record(replace(node, value=value), frozenset())
        self._stored[node] = stored
        return node

    def _scopes_of(self, nodes: Sequence[Node]) -> frozenset[int]:
        return frozenset().union(*(self._origins[node].scopes for node in nodes))

    def _record(self, node: Node, scopes: frozenset[int]) -> Node:
        self._origins[node] = Origin(len(self._origins), scopes)
        return node


def _unbroadcast(node: Node) -> Node:
    return node.operands[0] if node.op == "broadcast" else node


def _without_repeats(array: np.ndarray) -> np.ndarray:
    for axis in range(array.ndim if array.size else 0):
        lines = np.moveaxis(array, axis, 0)
        if len(lines) > 1 and np.array_equal(lines[0], lines[-1]) and (lines == lines[0]).all():
            array = np.moveaxis(lines[:1], 0, axis)
    return array


def _unchanged_operand(op: str, operands: list[Node], dtype: np.dtype) -> Node | None:
    """Return the operand that an elementwise operation would merely give back, if there is one."""
    numbers = [n.value.item() if n.op == "constant" and n.size == 1 else None for n in operands]
    if op == "convert":
        return operands[0] if operands[0].dtype == dtype else None
    if op == "where" and (numbers[0] is not None or operands[1] is operands[2]):
        return operands[1 if numbers[0] else 2]
    if op in _RIGHT_NEUTRAL and numbers[1] == _RIGHT_NEUTRAL[op]:
        return operands[0]
    return operands[1] if op in _NEUTRAL and numbers[0] == _NEUTRAL[op] else None


def _reshaped_source(node: Node, shape: Shape) -> Shape | None:
    """Return the shape that a broadcast's operand can take instead, to broadcast to `shape`.

    There is one unless a new axis would mix a repeated axis with another.
    """
    runs: list[tuple[bool, int]] = []  # each run of axes: whether it is repeated, and its entries
    for size, given in zip(node.shape, node.operands[0].shape, strict=True):
        if size > 1 and runs and runs[-1][0] == (given == 1):
            runs[-1] = given == 1, runs[-1][1] * size
        elif size > 1:
            runs.append((given == 1, size))
    least, is_repeated, left = [], False, 1
    for size in shape:
        if size > 1 and left == 1:
            is_repeated, left = runs.pop(0)
        if left % size:
            return None
        left //= size
        least.append(1 if is_repeated else size)
    return tuple(least)
