"""Dropping the nodes that no result needs, and putting each other one in its outermost scope."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from kacflow.graphs.graph import Graph, Loop, Node


@dataclass(frozen=True)
class Origin:
    """When a node was made, and the scopes whose variables it depends on.

    The graph's own scope is 0, and a loop's is greater than that of any loop around it.
    """

    serial: int
    scopes: frozenset[int]

    @property
    def scope(self) -> int:
        """The innermost of those scopes, which is where the node must be computed."""
        return max(self.scopes, default=0)


def schedule(
    arguments: dict[str, Node], results: dict[str, Node], origins: Mapping[Node, Origin]
) -> Graph:
    """Return the graph of these results. The loops among their nodes have no `steps` yet."""
    needed, places = _needed(results.values())
    steps: dict[int, list[Node]] = defaultdict(list)
    new: dict[Node, Node] = {}
    for node in sorted(needed, key=lambda node: origins[node].serial):
        if node.op == "variable":
            new[node] = node
            continue
        operands, parameter = node.operands, node.parameter
        if node.op == "loop":
            operands = tuple(each for i, each in enumerate(operands) if i in places[node])
            body = steps[origins[parameter.index].scope]
            parameter = _pruned(parameter, places[node], body, new)
        elif node.op == "result":
            parameter = sorted(places[operands[0]]).index(parameter)
        value = node.value if node.op == "constant" else None
        operands = tuple(new[each] for each in operands)
        new[node] = Node(node.op, operands, node.shape, node.dtype, parameter, value)
        steps[origins[node].scope].append(new[node])
    return Graph(arguments, tuple(steps[0]), {name: new[node] for name, node in results.items()})


def _needed(results: Iterable[Node]) -> tuple[set[Node], dict[Node, set[int]]]:
    """Return the nodes that the results depend on, and which of its results each loop must give."""
    needed: set[Node] = set()
    places: dict[Node, set[int]] = defaultdict(set)
    owners: dict[Node, tuple[Node, int]] = {}
    waiting = list(results)

    def keep(node: Node, place: int) -> None:
        loop: Loop = node.parameter
        needed.add(node)
        places[node].add(place)
        waiting.append((*loop.updated, *loop.stacked)[place])
        waiting.extend([*node.operands[place : place + 1], *loop.states[place : place + 1]])

    while waiting:
        if (node := waiting.pop()) in needed:
            continue
        needed.add(node)
        if node.op == "result":
            (owner,) = node.operands
            owners |= {state: (owner, i) for i, state in enumerate(owner.parameter.states)}
            keep(owner, node.parameter)
            if owner.parameter.length is None:
                keep(owner, 0)
        elif node in owners:
            keep(*owners[node])
        else:
            waiting.extend(node.operands)
    return needed, places


def _pruned(loop: Loop, places: set[int], steps: list[Node], new: dict[Node, Node]) -> Loop:
    count = len(loop.states)
    return replace(
        loop,
        steps=tuple(steps),
        states=tuple(each for i, each in enumerate(loop.states) if i in places),
        updated=tuple(new[each] for i, each in enumerate(loop.updated) if i in places),
        stacked=tuple(new[each] for i, each in enumerate(loop.stacked, count) if i in places),
    )
