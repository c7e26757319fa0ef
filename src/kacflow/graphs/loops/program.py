"""A whole graph as source, and the data that go with it."""

import re
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from kacflow.graphs.graph import Graph
from kacflow.graphs.loops.arrays import Buffer, View, whole
from kacflow.graphs.loops.dialects import Dialect, Kernel, Layout
from kacflow.graphs.loops.kernels import write_kernel
from kacflow.graphs.loops.operations import Operations
from kacflow.graphs.loops.schedule import Nest, Schedule


@dataclass(frozen=True, eq=False)
class Program:
    """A function of the graph's arguments and results, in their order, as flat arrays of doubles.

    It computes in float64, whatever the graph's types. A truth is 1 or 0.

    Attributes:
        source: What the dialect says that it defines.
        tables: The constant arrays, flat. The function takes them as one: see `constants`.
        workspace: How many doubles it needs for what it computes on the way.
        operations: About how many loads and arithmetic operations a call takes.
    """

    source: str
    tables: list[np.ndarray]
    workspace: int
    operations: float

    @property
    def constants(self) -> np.ndarray:
        """The tables, end to end."""
        return np.concatenate([np.zeros(0), *self.tables])


def write_loops(graph: Graph, dialect: Dialect, name: str) -> Program:
    """Write a graph as plain loops, in a function of this name. The graph's names are not used."""
    if not re.fullmatch("[a-z][a-z_]*", name):
        raise ValueError(f"{name!r} cannot name a function.")
    nodes, count = [*graph.arguments.values(), *graph.results.values()], len(graph.arguments)
    sizes = [max(node.size, 1) for node in nodes]  # so that no two have one offset
    offsets = accumulate(sizes, initial=0)
    given = [Buffer("given", size, offset) for size, offset in zip(sizes, offsets, strict=False)]
    views = [whole(buffer, node.shape) for buffer, node in zip(given, nodes, strict=True)]
    schedule = Schedule()
    values = Operations(graph, schedule, views[:count]).values
    for view, node in zip(views[count:], nodes[count:], strict=True):
        schedule.assign(view, values[node])
    tables, workspace = schedule.allocate()
    layout = Layout(name, given[:count], given[count:], sum(map(len, tables)), workspace)
    return Program(_source(schedule, dialect, layout), tables, workspace, schedule.operations)


def _source(schedule: Schedule, dialect: Dialect, layout: Layout) -> str:
    kernels: dict[Kernel, int] = {}
    lines = []
    for step in schedule.steps:
        if isinstance(step, Nest):
            kernel, origins = write_kernel(step, dialect)
            pointers = ",".join(dialect.pointer(layout, *each) for each in origins.items())
            lines.append(f"{layout.name}_{kernels.setdefault(kernel, len(kernels))}({pointers});")
        elif isinstance(step.test, View):
            test = dialect.pointer(layout, step.test.buffer, step.test.start)
            lines.append(f"if({dialect.element.format(test, 0)}==0)break;")
        else:
            lines.append("for(;;){" if step.kind == "repeat" else "}")
    return dialect.function(layout, list(kernels), "\n".join(lines))
