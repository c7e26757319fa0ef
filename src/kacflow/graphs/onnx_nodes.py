"""A graph's operations as ONNX's standard ones, applied to many rows at once.

The graph is a function of one row. A node that depends on an argument gains a leading axis of rows,
and any other is computed once. No row's result depends on another row.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from kacflow.graphs.graph import BOOL, ELEMENTWISE, INTEGER, Graph, Loop, Node

_RENAMED = {"divide": "Div", "power": "Pow", "negative": "Neg", "absolute": "Abs"}
_RENAMED |= {"subtract": "Sub", "multiply": "Mul", "maximum": "Max", "minimum": "Min"}
_RENAMED |= {"less_equal": "LessOrEqual", "logical_not": "Not"}
_RENAMED |= {"logical_and": "And", "logical_or": "Or"}
_REDUCTIONS = {"add": "Sum", "multiply": "Prod", "maximum": "Max", "minimum": "Min"}
_SCATTERS = {"set": "none", "add": "add", "maximum": "max", "minimum": "min"}
_NARROWER = {"f": (np.float32,), "i": (np.uint8, np.uint16, np.int32), "b": ()}
_SMALL_TENSOR = 256  # a larger one is stored in a narrower type, if one holds it exactly
_TINY_PRODUCT = 64  # multiplications, which take less time than MatMul does to start on a matrix


def describe(name: str, dtype: Any, shape: Sequence[Any], doc: str = "") -> ValueInfoProto:
    """Return the declaration of a tensor. A length may be a name, or None if it is unknown."""
    return helper.make_tensor_value_info(name, _tensor_type(dtype), shape, doc)


def _tensor_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Program:
    """Collects ONNX's nodes. A tensor is known by its name, and no name of a user's is like these.

    Attributes:
        nodes: Those of the graph that is being written, which may be the body of a loop.
        tensors: The constants.
    """

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.tensors: list[TensorProto] = []
        self._outermost = self.nodes
        self._names = (f"/{number}" for number in itertools.count())
        self._constants: dict[Any, str] = {}

    def new_name(self) -> str:
        """Return a name that is not yet used."""
        return next(self._names)

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operation, and return its result. An input that is no name is a constant."""
        return self.several(1, op, *inputs, **attributes)[0]

    def several(self, count: int, op: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add an operation that has this many results."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        results = [self.new_name() for _ in range(count)]
        self.nodes.append(helper.make_node(op, names, results, **attributes))
        return results

    def cast(self, name: str, dtype: Any) -> str:
        """Change a tensor's type."""
        return self("Cast", name, to=_tensor_type(dtype))

    def constant(self, value: Any) -> str:
        """Store an array, or a list of integers."""
        array = np.asarray(value, INTEGER if isinstance(value, list) else None)
        key = array.shape, array.dtype, array.tobytes()
        if key not in self._constants:
            stored, name = _narrowed(array), self.new_name()
            self.tensors.append(numpy_helper.from_array(stored, name))
            if stored.dtype != array.dtype:  # a runtime widens it once, as it loads the file
                name = self.cast(name, array.dtype)
                self._outermost.append(self.nodes.pop())
            self._constants[key] = name
        return self._constants[key]

    @contextmanager
    def body(self) -> Iterator[list[NodeProto]]:
        """Collect the nodes that are added meanwhile in a list of their own."""
        outer, self.nodes = self.nodes, []
        yield self.nodes
        self.nodes = outer


def _narrowed(array: np.ndarray) -> np.ndarray:
    for dtype in _NARROWER[array.dtype.kind] if array.size > _SMALL_TENSOR else ():
        with np.errstate(over="ignore"):
            if np.array_equal(narrow := array.astype(dtype), array, equal_nan=True):
                return narrow
    return array


def varying_nodes(graph: Graph) -> set[Node]:
    """Return the nodes whose arrays differ between rows."""
    varying = set(graph.arguments.values())

    def spread(steps: Iterable[Node]) -> None:
        for node in steps:
            if node.op == "loop":
                spread_round(node.parameter, node.operands)
            elif node.op == "result":
                loop = node.operands[0].parameter
                if (*loop.states, *loop.stacked)[node.parameter] in varying:
                    varying.add(node)
            elif not varying.isdisjoint(node.operands):
                varying.add(node)

    def spread_round(loop: Loop, initial: Sequence[Node]) -> None:
        count = -1
        while count < (count := len(varying)):
            stops_apart = loop.length is None and loop.states[0] in varying
            for state, *sources in zip(loop.states, initial, loop.updated, strict=True):
                if stops_apart or not varying.isdisjoint(sources):
                    varying.add(state)
            spread(loop.steps)

    spread(graph.steps)
    return varying


class RowWriter:
    """Writes a graph into a program, given the tensors that hold the rows of its arguments."""

    def __init__(self, program: Program, graph: Graph, arguments: Sequence[str]) -> None:
        self._add, self._varying = program, varying_nodes(graph)
        self._names: dict[Node, Any] = dict(zip(graph.arguments.values(), arguments, strict=True))
        self._count = program("Shape", arguments[0], end=1)
        self._write(graph.steps)

    def rows(self, node: Node) -> str:
        """Return the node's tensor with an axis of rows, whether or not they differ."""
        if node in self._varying:
            return self._tensor(node)
        shape = self._add("Concat", self._count, list(node.shape), axis=0)
        return self._add("Expand", self._tensor(node), shape)

    def _tensor(self, node: Node) -> str:
        return self._add.constant(node.value) if node.op == "constant" else self._names[node]

    def _write(self, steps: Iterable[Node]) -> None:
        for node in steps:
            if node.op != "constant":  # it is stored when it is read, in the form that is wanted
                rule = "elementwise" if node.op in ELEMENTWISE else node.op
                self._names[node] = getattr(self, f"_{rule}")(node, *node.operands)

    def _leading(self, node: Node) -> int:
        """Return how many axes come before the node's own."""
        return int(node in self._varying)

    def _shaped(self, node: Node, *shape: int) -> str:
        if shape == node.shape:
            return self._tensor(node)
        if node.op == "constant":
            return self._add.constant(node.value.reshape(shape))
        return self._add("Reshape", self._tensor(node), [-1] * self._leading(node) + list(shape))

    def _finish(self, node: Node, rows: str) -> str:
        return self._add("Reshape", rows, [-1, *node.shape])

    def _elementwise(self, node: Node, *operands: Node) -> str:
        add, names = self._add, list(map(self._tensor, operands))
        if node.op == "convert":
            return add.cast(names[0], node.dtype)
        if node.op == "cos" and node.dtype == np.float64:  # many runtimes have only its sine
            return add("Sin", add("Sub", np.float64(math.pi / 2), *names))
        return add(_RENAMED.get(node.op, node.op.capitalize()), *names)

    def _reshape(self, node: Node, x: Node) -> str:
        return self._shaped(x, *node.shape)

    def _broadcast(self, node: Node, x: Node) -> str:
        return self._add("Expand", self._tensor(x), list(node.shape))

    def _transpose(self, node: Node, x: Node) -> str:
        order = [0, *(axis + 1 for axis in node.parameter)] if self._leading(x) else node.parameter
        return self._add("Transpose", self._tensor(x), perm=order)

    def _concatenate(self, node: Node, *pieces: Node) -> str:
        names = map(self.rows if node in self._varying else self._tensor, pieces)
        return self._add("Concat", *names, axis=node.parameter + self._leading(node))

    def _take(self, node: Node, x: Node, indices: Node) -> str:
        add, axis = self._add, node.parameter
        if indices.op == "constant" and (bounds := _as_slice(indices.value)):
            start, end, step = ([each] for each in bounds)
            return add("Slice", self._tensor(x), start, end, [axis + self._leading(x)], step)
        before, length = math.prod(x.shape[:axis]), x.shape[axis]
        after = x.size // (before * length)
        if after == 1 and x in self._varying and node.size > _SMALL_TENSOR:  # Gather is slower
            shape = add("Concat", self._count, [before, indices.size], axis=0)
            places = add("Expand", self._shaped(indices, 1, indices.size), shape)
            lines = self._shaped(x, before, length)
            return self._finish(node, add("GatherElements", lines, places, axis=2))
        if indices not in self._varying:
            return add("Gather", *map(self._tensor, (x, indices)), axis=axis + self._leading(x))
        places = self._shaped(indices, 1, indices.size)
        if x in self._varying:
            total = add("Squeeze", add("Mul", self._count, [before * length]))
            starts = add(
                "Reshape", add("Range", np.int64(0), total, np.int64(length)), [-1, before, 1]
            )
        else:
            starts = add.constant(np.arange(before, dtype=INTEGER)[:, None] * length)
        table = add("Reshape", self._tensor(x), [-1, after])
        return self._finish(node, add("Gather", table, add("Add", places, starts)))

    def _scatter(self, node: Node, x: Node, indices: Node, rows: Node) -> str:
        add, read = self._add, self.rows if node in self._varying else self._tensor
        updates = read(rows)
        places = add("Expand", self._shaped(indices, indices.size, 1), add("Shape", updates))
        scatter = partial(add, "ScatterElements", axis=self._leading(node))
        result = scatter(read(x), places, updates, reduction=_SCATTERS[node.parameter])
        if node.parameter in ("set", "add") or node.dtype == INTEGER:
            return result
        old, new = (  # its maximum may pass over a NaN
            add("Where", add("Equal", each, each), node.dtype.type(0), each)
            for each in (read(x), updates)
        )
        return add("Add", result, scatter(old, places, new, reduction="add"))

    def _reduce(self, node: Node, x: Node) -> str:
        add, is_last = self._add, x.shape[2] == 1  # a last axis is reduced ten times as fast
        lines = self._shaped(x, *x.shape[: 2 if is_last else 3])
        inputs, keep = (lines, [1 + self._leading(x)]), int(is_last)
        result = add(f"Reduce{_REDUCTIONS[node.parameter]}", *inputs, keepdims=keep)
        if node.parameter in ("add", "multiply") or node.dtype == INTEGER:
            return result
        total = add("ReduceL1", *inputs, keepdims=keep)  # ReduceMax may pass over a NaN
        return add("Where", add("Equal", total, total), result, total)

    def _top_k(self, node: Node, x: Node) -> str:
        if node.parameter == 1:
            return self._add("ArgMax", self._tensor(x), axis=-1)
        return self._add.several(2, "TopK", self._tensor(x), [node.parameter])[1]

    def _matmul(self, node: Node, left: Node, right: Node) -> str:
        """Where every row shares a matrix, multiply them all by it at once."""
        add, (count, rows, inner), columns = self._add, left.shape, right.shape[2]
        if count == 1 and left in self._varying and right not in self._varying:
            tall = add("Reshape", self._tensor(left), [-1, inner])
            return self._finish(node, add("MatMul", tall, self._shaped(right, inner, columns)))
        if count == 1 == columns and right in self._varying and left not in self._varying:
            inputs = self._shaped(right, inner), self._shaped(left, rows, inner)
            return self._finish(node, add("Gemm", *inputs, transB=1))
        if count > 1 and columns == 1 and rows * inner <= _TINY_PRODUCT:
            factors = self._tensor(left), self._shaped(right, count, 1, inner)
            return add("ReduceSum", add("Mul", *factors), [-1])
        return add("MatMul", self._tensor(left), self._tensor(right))

    def _loop(self, node: Node, *initial: Node) -> list[str]:
        add, loop = self._add, node.parameter
        first = list(map(self._as_state, loop.states, initial))
        self._names |= {each: add.new_name() for each in (loop.index, *loop.states)}
        going = add.new_name()
        with add.body() as nodes:
            self._write(loop.steps)
            updated = list(map(self._as_state, loop.states, loop.updated))
            if loop.length is None and loop.states[0] in self._varying:
                updated = [
                    self._unless_stopped(loop, *pair)
                    for pair in zip(loop.states, updated, strict=True)
                ]
            goes_on = self._any(updated[0]) if loop.length is None else going
            given = [goes_on, *updated, *map(self._tensor, loop.stacked)]
            goes_on, *results = (add("Identity", name) for name in given)
        takes = [self._declared(state, self._names[state]) for state in loop.states]
        gives = list(map(self._declared, (*loop.states, *loop.stacked), results))
        takes = [describe(self._names[loop.index], INTEGER, []), describe(going, BOOL, []), *takes]
        body = helper.make_graph(nodes, going, takes, [describe(goes_on, BOOL, []), *gives])
        limits = (
            ("", self._any(first[0])) if loop.length is None else (np.int64(loop.length), np.True_)
        )
        return add.several(len(results), "Loop", *limits, *first, body=body)

    def _as_state(self, state: Node, node: Node) -> str:
        return self.rows(node) if state in self._varying else self._tensor(node)

    def _declared(self, node: Node, name: str) -> ValueInfoProto:
        return describe(name, node.dtype, [None] * self._leading(node) + list(node.shape))

    def _any(self, conditions: str) -> str:
        count = self._add("ReduceSum", self._add.cast(conditions, np.float32), keepdims=0)
        return self._add("Less", np.float32(0), count)

    def _unless_stopped(self, loop: Loop, state: Node, updated: str) -> str:
        """Keep the state of a row that has stopped, while others go on."""
        add, going = self._add, self._shaped(loop.states[0], *[1] * len(state.shape))
        if state.dtype != BOOL:
            return add("Where", going, updated, self._names[state])
        return add(
            "Or", add("And", going, updated), add("And", add("Not", going), self._names[state])
        )

    def _result(self, node: Node, owner: Node) -> str:
        name: str = self._names[owner][node.parameter]
        if node.parameter < len(owner.operands) or node not in self._varying:
            return name
        return self._add("Transpose", name, perm=[1, 0, *range(2, len(node.shape) + 1)])


def _as_slice(places: np.ndarray) -> tuple[int, int, int] | None:
    """Return the start, end and step of a slice that picks these places, if there is one."""
    if places.ndim != 1:
        return None
    steps = set(np.diff(places).tolist()) or {1}
    if len(steps) > 1 or not (step := steps.pop()):
        return None
    end = int(places[-1]) + step
    return int(places[0]), end if end >= 0 else np.iinfo(np.int32).min, step
