"""What a page needs to evaluate a model as its sliders move: the program, and the controls."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.defaults import sliders as defaults
from kacflow.graphs.graph import Graph
from kacflow.graphs.loops import JavaScript, write_loops
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.problem import Problem
from kacflow.report.rounding import pack_tables
from kacflow.report.scene import Scene


class TooLargeError(Exception):
    """The model is past a limit for a page. The message is the end of a sentence."""


@dataclass(frozen=True)
class Control:
    """The slider of one input, or of time. It starts in the middle."""

    name: str
    low: float
    high: float
    logarithmic: bool = False

    def at(self, fraction: float) -> float:
        """Return the value at this fraction of its travel."""
        if self.logarithmic:
            return float(self.low * (self.high / self.low) ** fraction)
        return self.low + (self.high - self.low) * fraction


def encode_sliders(
    problem: Problem, result: dict[str, Any], scene: Scene, graph: Graph
) -> dict[str, Any]:
    """Return the `source` of the model in JavaScript, and the plain `data` and `scene` beside it.

    Args:
        problem: As the user stated it.
        result: The run's.
        scene: Where the graph gives the fields.
        graph: The stated function, of numbers alone.

    Raises:
        TooLargeError: If the page would be too slow, or too large to send.
    """
    program = write_loops(graph, JavaScript(), "model")
    if program.operations > limits.PAGE_MODEL_OPERATIONS:
        raise TooLargeError(
            f"one answer takes {program.operations / 1e9:.2g} billion operations, past the limit "
            f"of {limits.PAGE_MODEL_OPERATIONS / 1e9:g} billion for a browser."
        )
    controls = _controls(problem)
    rng = np.random.default_rng(0)
    trials = [
        {each.name: each.at(rng.uniform(0.1, 0.9)) for each in controls}
        for _ in range(defaults.ROUNDING_TRIALS)
    ]
    tables = pack_tables(program.tables, graph, trials)
    if (size := len(program.source) + len(json.dumps(tables))) > limits.PAGE_MODEL_BYTES:
        raise TooLargeError(
            f"the model would add {size / 1e6:.3g} MB to it, past the limit of "
            f"{limits.PAGE_MODEL_BYTES / 1e6:g} MB."
        )
    data = {
        "controls": list(map(asdict, controls)),
        "takes": list(graph.arguments),
        "gives": list(graph.results),
        "fields": [name for name in problem.result_names if graph.results[name].shape],
        "outputs": [name for name in problem.result_names if not graph.results[name].shape],
        "unbounded": list(result.get("unbounded", {})),
        "tables": tables,
    }
    return {"source": program.source, "data": data, "scene": scene.encode()}


def _controls(problem: Problem) -> list[Control]:
    controls = []
    for name, random in problem.random.items():
        family = random.family
        assert isinstance(family, Uniform | Normal)
        ends = family.bounds
        if isinstance(family, Normal):
            ends = family.mean + defaults.NORMAL_REACH * family.std * np.array([-1, 1])
            ends = np.exp(ends) if family.logarithmic else ends
        controls.append(Control(name, float(ends[0]), float(ends[1]), family.logarithmic))
    span = problem.domain.time
    return controls if problem.domain.steady else [*controls, Control("t", span.low, span.high)]
