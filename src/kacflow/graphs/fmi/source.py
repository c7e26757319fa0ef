"""The header model.h: a `Stepper` as three C functions of flat arrays, and its names."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kacflow.graphs.fmi.interface import ORDERS, CoSimulation
from kacflow.graphs.loops import C, write_loops
from kacflow.graphs.lowering import lower

_PER_LINE = 8


def model_header(model: CoSimulation) -> str:
    """Return all of model.h but its GUID. The names and messages are only ever string literals."""
    stepper, count = model.stepper, len(model.inputs)

    def read(fixed: Any, state: Any) -> Any:
        return [jnp.concatenate(stepper.read(fixed, state), dtype=float)]

    with jax.enable_x64(True):
        given = {"parameters": _reals(len(model.parameters)), "inputs": _reals(count)}
        held = dict(zip(("fixed", "state"), jax.eval_shape(stepper.begin, **given), strict=True))
        stepping = held | {"inputs": _reals(ORDERS, count), "times": _reals(3)}
        functions = [
            _function("begin", stepper.begin, given, ["fixed", "state"]),
            _function("step", stepper.step, stepping, ["next", "reached"]),
            _function("read", read, held, ["results"]),
        ]
    sizes = {
        "PARAMETERS": len(model.parameters),
        "INPUTS": count,
        "OUTPUTS": len(model.outputs),
        "DOUBTS": len(model.doubts),
        "FIXED": max(1, _offsets(held["fixed"])[-1]),
        "STATE": _offsets(held["state"])[-1],
        "WORK": max(1, *(workspace for _, workspace in functions)),
    }
    variables = [
        f"{{{_string(each.name)}, {', '.join(map(_number, (each.start, each.low, each.high)))}}},"
        for each in model.parameters + model.inputs
    ]
    lines = [
        f"enum {{ {', '.join(f'{name} = {size}' for name, size in sizes.items())} }};",
        f"static const double START_TIME = {_number(model.start)};",
        f"static const double DURATION = {_number(model.stop - model.start)};",
        f"static const char FAILURE[] = {_string(model.failure)};",
        "static const char *const DOUBT[] = {",
        *(f"{_string(each)}," for each in model.doubts),
        "};",
        "static const struct { const char *name; double start, low, high; } VARIABLE[] = {",
        *variables,
        "};",
    ]
    return "\n".join([*lines, *(source for source, _ in functions)])


def _function(
    name: str, function: Callable[..., Any], takes: dict[str, Any], gives: list[str]
) -> tuple[str, int]:
    """Return the source of `model_NAME(TAKES..., GIVES..., work)`, and its workspace's size.

    Each argument and result is a tree of arrays, which lie end to end behind one pointer.
    """
    leaves, structure = jax.tree.flatten(list(takes.values()))
    results: list[Any] = []

    def flat(arrays: dict[str, Any]) -> dict[str, Any]:
        results[:] = function(*jax.tree.unflatten(structure, list(arrays.values())))
        return {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(results))}

    graph = lower(flat, {str(index): leaf for index, leaf in enumerate(leaves)})
    program = write_loops(graph, C(), f"{name}_loops")
    trees = takes | dict(zip(gives, results, strict=True))
    pointers = [f"{key} + {at}" for key, tree in trees.items() for at in _offsets(tree)[:-1]]
    declared = [*(f"const double *{key}" for key in takes), *(f"double *{key}" for key in gives)]
    numbers = list(map(_number, np.append(program.constants, 0)))  # C has no empty arrays
    rows = (",".join(numbers[i : i + _PER_LINE]) + "," for i in range(0, len(numbers), _PER_LINE))
    lines = [
        program.source,
        f"static const double {name}_constants[] = {{",
        *rows,
        "};",
        f"static void model_{name}({', '.join(declared)}, double *work) {{",
        f"    {name}_loops({name}_constants, work, {', '.join(pointers)});",
        "}",
        "",
    ]
    return "\n".join(lines), program.workspace


def _reals(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float64)


def _offsets(tree: Any) -> list[int]:
    return list(accumulate((math.prod(leaf.shape) for leaf in jax.tree.leaves(tree)), initial=0))


def _number(value: float) -> str:
    return repr(float(value)).replace("inf", "INFINITY").replace("nan", "NAN")


def _string(text: str) -> str:
    """Return a literal of the text in UTF-8, with all but the plainest characters escaped."""
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(plain)}"'
