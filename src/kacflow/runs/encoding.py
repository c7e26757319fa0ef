"""Values as plain data: a JSON tree, and arrays by name. Only listed components can be built."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import safetensors.numpy
import sympy

from kacflow.problem.evaluate import NUMPY_FUNCTIONS
from kacflow.problem.language import vectors
from kacflow.problem.language.symbolic import Exp, KernelIntegral, Larger, Step, Where, symbol
from kacflow.runs.components import Component

# The names are part of the run format.
_OPERATIONS = {"Exp": Exp, "Larger": Larger, "Step": Step, "Where": Where} | {
    name: getattr(sympy, name) for name in ("Add", "Mul", "Pow", "erf", *NUMPY_FUNCTIONS)
}
_OPERATIONS |= {
    "KernelIntegral": KernelIntegral,
    "ComponentSum": vectors.ComponentSum,
    "ComponentProduct": vectors.ComponentProduct,
    "ComponentMax": vectors.ComponentMax,
    "SmoothMax": vectors.SmoothMax,
    "SmoothRamp": vectors.SmoothRamp,
}
_OPERATION_NAMES = {kind: name for name, kind in _OPERATIONS.items()}


def encode(
    value: Any, path: str, arrays: dict[str, np.ndarray], components: Sequence[Component]
) -> Any:
    """Return the JSON tree for `value`. Its arrays go in `arrays`, under names from `path`."""
    by_kind = {component.kind: component for component in components}

    def visit_items(items: dict[str, Any], path: str) -> dict[str, Any]:
        return {key: visit(item, f"{path}.{key}") for key, item in items.items()}

    def visit(value: Any, path: str) -> Any:
        if component := by_kind.get(type(value)):
            state = visit_items(component.to_state(value), path)
            return {"component": component.name, "version": component.version, "state": state}
        if isinstance(value, np.ndarray | jax.Array):
            arrays[path] = np.asarray(value)
            return {"array": path}
        if isinstance(value, sympy.Expr):
            return {"expression": _from_expression(value)}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, list):
            return {"list": visit(tuple(value), path)}
        if type(value) is tuple:
            return [visit(item, f"{path}.{index}") for index, item in enumerate(value)]
        if isinstance(value, dict):
            return {"items": visit_items(value, path)}
        if value is None or isinstance(value, str | int | float):
            return value
        raise TypeError(f"{type(value).__name__} has no entry in kacflow.runs.schema.")

    return visit(value, path)


def decode(tree: Any, arrays: dict[str, np.ndarray], components: Sequence[Component]) -> Any:
    """Return the value that `encode` made this tree and these arrays from."""
    by_name = {component.name: component for component in components}

    def visit_items(items: dict[str, Any]) -> dict[str, Any]:
        return {key: visit(item) for key, item in items.items()}

    def visit(tree: Any) -> Any:
        match tree:
            case list():
                return tuple(map(visit, tree))
            case {"component": name}:
                return by_name[name].from_state(visit_items(tree["state"]), tree["version"])
            case {"expression": expression}:
                return _to_expression(expression)
            case {"list": items}:
                return list(visit(items))
            case {"array": path}:
                return arrays[path]
            case dict():
                return visit_items(tree["items"])
        return tree

    return visit(tree)


def to_safetensors(arrays: dict[str, np.ndarray]) -> bytes:
    """Serialise the arrays that `encode` gathered. safetensors scrambles all but C order."""
    return safetensors.numpy.save({name: np.asarray(a, order="C") for name, a in arrays.items()})


def _from_expression(value: sympy.Expr) -> Any:
    """Return a number, a coordinate's name, or a list of an operation and its arguments."""
    if value.is_number:
        return int(value) if value.is_Integer else float(value)
    if value.is_Symbol:
        return value.name
    return [_OPERATION_NAMES[type(value)], *map(_from_expression, value.args)]


def _to_expression(tree: Any) -> sympy.Expr:
    if isinstance(tree, str):
        return symbol(tree)
    if not isinstance(tree, list):
        return sympy.Integer(tree) if isinstance(tree, int) else sympy.Float(float(tree))
    return _OPERATIONS[tree[0]](*map(_to_expression, tree[1:]), evaluate=False)
