"""A graph as an ONNX model whose arguments and results have a leading axis of any length."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, helper

from kacflow.defaults import export as defaults
from kacflow.errors import InputError
from kacflow.graphs.graph import BOOL, INTEGER, Graph, Node
from kacflow.graphs.onnx_nodes import Program, RowWriter, describe, varying_nodes

BATCH = "n"
_MAX_BYTES = 2**31 - 1  # of any message of Protocol Buffers


def onnx_model(
    graph: Graph,
    tables: Mapping[str, np.ndarray] | None = None,
    descriptions: Mapping[str, str] | None = None,
) -> ModelProto:
    """Return the model that applies a graph to each row of its arguments.

    Args:
        graph: The function of one row. No result may have the name of an argument.
        tables: Further results that are constants, and have no axis of rows.
        descriptions: A sentence on any argument or result, by name.

    Raises:
        InputError: If the model is too large for an ONNX file.
    """
    add, tables, descriptions = Program(), tables or {}, descriptions or {}
    arguments = _with_equal_rows(add, graph)
    if (largest := max(node.size for node in varying_nodes(graph))) > defaults.SMALL_ROW:
        results = _in_passes(add, graph, arguments, _rows_per_pass(graph, largest))
    else:
        results = list(map(RowWriter(add, graph, arguments).rows, graph.results.values()))
    results += map(add.constant, tables.values())
    for name, result in zip([*graph.results, *tables], results, strict=True):
        add.nodes.append(helper.make_node("Identity", [result], [name]))
    size = sum(each.ByteSize() for each in add.tensors) + sum(n.ByteSize() for n in add.nodes)
    if size > _MAX_BYTES - defaults.ROOM_FOR_METADATA:
        raise InputError(
            f"The model needs {size / 2**30:.1f} GB, and an ONNX file holds at most 2 GB. Give "
            "fewer points with --at, or fewer results with --only."
        )
    takes, gives = (
        [describe(n, x.dtype, [BATCH, *x.shape], descriptions.get(n, "")) for n, x in nodes.items()]
        for nodes in (graph.arguments, graph.results)
    )
    gives += [describe(n, x.dtype, x.shape, descriptions.get(n, "")) for n, x in tables.items()]
    return helper.make_model(
        helper.make_graph(add.nodes, "model", takes, gives, add.tensors),
        ir_version=defaults.ONNX_IR_VERSION,
        opset_imports=[helper.make_opsetid("", defaults.ONNX_OPSET)],
    )


def _with_equal_rows(add: Program, graph: Graph) -> list[str]:
    """Repeat an argument of one row for all. Other unequal lengths then fail as the model runs."""
    count = add("Max", *(add("Shape", name, end=1) for name in graph.arguments))
    return [
        add("Expand", name, add("Concat", count, list(node.shape), axis=0))
        for name, node in graph.arguments.items()
    ]


def _rows_per_pass(graph: Graph, largest: int) -> int:
    """Take few enough rows for the cache, unless starting the operations would then cost more."""
    count, entries = _work(graph.steps)
    busy = min(defaults.STEP_ENTRIES * count // entries, defaults.MAX_PASS_ENTRIES // largest)
    return max(1, defaults.PASS_ENTRIES // largest, busy)


def _work(steps: Sequence[Node]) -> tuple[int, int]:
    """Return about how many operations are run for one row, and how many entries they give."""
    count = entries = 1
    for node in steps:
        if node.op == "loop":
            passes, (each, given) = node.parameter.length or 1, _work(node.parameter.steps)
            count, entries = count + passes * each, entries + passes * given
        elif node.op != "constant":
            count, entries = count + 1, entries + node.size * (node.op != "reshape")
    return count, entries


def _in_passes(add: Program, graph: Graph, arguments: list[str], most: int) -> list[str]:
    """Loop over equal parts of at most this many rows, so that their arrays stay in the cache."""
    zero, one = np.int64(0), np.int64(1)

    def quotient(total: str, divisor: str | np.int64) -> str:
        return add("Div", add("Add", total, add("Sub", divisor, one)), divisor)  # rounded up

    count = add("Shape", arguments[0], end=1)
    total = add("Squeeze", count)
    passes = add("Max", quotient(total, np.int64(most)), one)
    size = quotient(total, passes)
    index, going = add.new_name(), add.new_name()
    with add.body() as nodes:
        rows = add("Add", add("Range", zero, size, one), add("Mul", index, size))
        rows = add("Min", rows, add("Sub", total, one))  # the last row fills the last part
        writer = RowWriter(add, graph, [add("Gather", name, rows) for name in arguments])
        results = [add("Identity", writer.rows(node)) for node in graph.results.values()]
        goes_on = add("Identity", going)
    takes = [describe(index, INTEGER, []), describe(going, BOOL, [])]
    pairs = list(zip(results, graph.results.values(), strict=True))
    gives = [describe(name, node.dtype, [None, *node.shape]) for name, node in pairs]
    body = helper.make_graph(nodes, "rows", takes, [describe(goes_on, BOOL, []), *gives])
    stacks = add.several(len(results), "Loop", passes, np.True_, body=body)
    return [
        add("Slice", add("Reshape", stack, [-1, *node.shape]), [0], count)
        for stack, node in zip(stacks, graph.results.values(), strict=True)
    ]
