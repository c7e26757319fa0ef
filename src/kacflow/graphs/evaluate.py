"""What each operation of a graph means, in NumPy. Folding constants uses it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kacflow.graphs.graph import Graph, Loop, Node


def evaluate(graph: Graph, arguments: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return a graph's results for these arguments, by name."""
    values = {node: np.asarray(arguments[n], node.dtype) for n, node in graph.arguments.items()}
    _run(graph.steps, values)
    return {name: values[node] for name, node in graph.results.items()}


def compute(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    """Return the array of a node that is no variable, loop or result, from its operands' arrays."""
    with np.errstate(all="ignore"):
        return np.asarray(_operation(node, *operands), node.dtype)


def _operation(node: Node, *operands: np.ndarray) -> Any:
    parameter = node.parameter
    match node.op:
        case "constant":
            return node.value
        case "convert":
            return operands[0]
        case "reshape":
            return operands[0].reshape(node.shape)
        case "broadcast":
            return np.broadcast_to(operands[0], node.shape)
        case "transpose":
            return operands[0].transpose(parameter)
        case "concatenate":
            return np.concatenate(operands, parameter)
        case "take":
            return operands[0].take(operands[1], parameter)
        case "scatter":
            result = operands[0].copy()
            if parameter == "set":
                result[operands[1]] = operands[2]
            else:
                getattr(np, parameter).at(result, *operands[1:])
            return result
        case "reduce":
            return getattr(np, parameter).reduce(operands[0], axis=1)
        case "top_k":
            return np.argsort(-operands[0], axis=1, kind="stable")[:, :parameter]
    return getattr(np, node.op)(*operands)


def _run(steps: Iterable[Node], values: dict[Node, Any]) -> None:
    for node in steps:
        operands = [values[operand] for operand in node.operands]
        if node.op == "loop":
            values[node] = _repeat(node.parameter, operands, values)
        elif node.op == "result":
            values[node] = operands[0][node.parameter]
        else:
            values[node] = compute(node, operands)


def _repeat(loop: Loop, states: list[Any], values: dict[Node, Any]) -> list[Any]:
    passes: list[list[Any]] = []
    while states[0] if loop.length is None else len(passes) < loop.length:
        values[loop.index] = np.asarray(len(passes), loop.index.dtype)
        values.update(zip(loop.states, states, strict=True))
        _run(loop.steps, values)
        states = [values[node] for node in loop.updated]
        passes.append([values[node] for node in loop.stacked])
    return [*states, *map(np.stack, zip(*passes, strict=True))]
