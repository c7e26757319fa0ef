"""Packing a model's tables in fewer bits, where that is seen to change no answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kacflow.defaults import sliders as defaults
from kacflow.graphs.evaluate import evaluate
from kacflow.graphs.graph import Graph, Node
from kacflow.report.packing import Packed, can_be_coarse, pack, pack_coarsely

Results = Mapping[str, np.ndarray]


def pack_tables(
    tables: Sequence[np.ndarray], graph: Graph, trials: Sequence[Mapping[str, float]]
) -> list[Packed]:
    """Pack the tables of a stated function. Each of the largest is tried coarsely, in turn.

    It is kept so if, at each of the `trials` of the arguments, all the rounding so far is lost in
    the stated error.
    """
    large = [k for k, table in enumerate(tables) if can_be_coarse(table)]
    large = sorted(large, key=lambda k: -len(tables[k]))[: defaults.MAX_COARSE_TABLES]
    packed: dict[int, Packed] = {}
    if sum(len(tables[k]) for k in large) >= defaults.MIN_COARSE_TOTAL:
        exact = [evaluate(graph, trial) for trial in trials]
        rounded: dict[Node, np.ndarray] = {}
        for k, bits in [(large[0], 8), *((k, 16) for k in large)]:
            if k in packed:
                continue
            coarse, values = pack_coarsely(tables[k], bits)
            added = dict.fromkeys(_holders(graph, tables[k]), values)
            found = (_evaluate_with(graph, trial, rounded | added) for trial in trials)
            if added and all(map(_agree, exact, found)):
                packed[k], rounded = coarse, rounded | added
    return [packed.get(k) or pack(table) for k, table in enumerate(tables)]


def _holders(graph: Graph, table: np.ndarray) -> list[Node]:
    same_size = (n for n in graph.steps if n.op == "constant" and n.size == table.size)
    return [node for node in same_size if np.array_equal(node.value.ravel(), table)]


def _evaluate_with(
    graph: Graph, arguments: Mapping[str, float], constants: Mapping[Node, np.ndarray]
) -> Results:
    """Evaluate the graph with other values for some constants, by making arguments of them."""
    nodes = {f"table {k}": node for k, node in enumerate(constants)}
    steps = tuple(node for node in graph.steps if node not in constants)
    values = {name: constants[node].reshape(node.shape) for name, node in nodes.items()}
    opened = replace(graph, arguments=graph.arguments | nodes, steps=steps)
    return evaluate(opened, {**arguments, **values})


def _agree(exact: Results, found: Results) -> bool:
    """Return whether no result moves by much of its error, or of its own size if it has none."""
    if not (exact["trusted"] and found["trusted"]):
        return False
    for name, values in exact.items():
        if not np.array_equal(values, found[name], equal_nan=True):
            error = exact.get(f"{name}_error", defaults.UNSTATED_RTOL * _rms(values))
            if not _rms(found[name] - values) <= defaults.ROUNDING_SHARE * error:
                return False
    return True


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
