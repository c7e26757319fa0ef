"""A model with its stated error and `trusted`, as an ONNX file."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array
from sympy import Derivative

from kacflow.api.arguments import ArraySource
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.api.stated import StatedFunction, stated_function
from kacflow.errors import InputError, suggest
from kacflow.files.atomic import atomic_write
from kacflow.files.columns import unused_name
from kacflow.graphs.lowering import lower
from kacflow.graphs.onnx_model import onnx_model
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.language.expressions import stated_texts
from kacflow.problem.problem import Problem

_DECIMAL_DIGITS = 7  # the most that float32 can usually tell apart


def export_onnx(
    model: Model | OneSolution,
    path: Path,
    at: ArraySource | None,
    only: Sequence[str] | None,
    float64: bool,
) -> dict[str, Any]:
    """Write the ONNX file that `export` describes, and return its summary."""
    problem, dtype = model.problem, np.dtype("f8" if float64 else "f4")
    wanted = _wanted(problem, only)
    # A network is over twice as quick in float32, but a derivative would magnify its rounding.
    has_slopes = any(problem.outputs[n].has(Derivative) for n in wanted if n in problem.outputs)
    stated = stated_function(model, at, float32_network=not (float64 or has_slopes))
    names = _argument_names(stated, problem)

    def function(arrays: dict[str, Array]) -> dict[str, Array]:
        found = stated({own: _as_written(arrays[name]) for name, own in names.items()})
        return _results(found, wanted, stated.points, dtype)

    with jax.enable_x64(True):
        takes = {n: jax.ShapeDtypeStruct(stated.arguments[own], dtype) for n, own in names.items()}
        graph = lower(function, takes, vectorise=True)
    has_points = any(graph.results[name].shape for name in wanted)
    tables = {
        axis: np.asarray(line, dtype)
        for axis, line in stated.points.items()
        if has_points and axis not in graph.results
    }
    ranges = _ranges(problem, names)
    written = onnx_model(graph, tables, _descriptions(problem, names, ranges, stated.points))
    written.producer_name, written.producer_version = "kacflow", version("kacflow")
    written.doc_string = "A surrogate for: " + "; ".join(stated_texts(problem.equations))
    takes_functions = any(stated.arguments.values())
    metadata = {
        "problem": problem.document,
        "ranges": ranges,
        "coordinates": {n: v.tolist() for n, v in stated.coordinates.items() if takes_functions},
    }
    onnx.helper.set_model_props(written, {key: json.dumps(each) for key, each in metadata.items()})
    with atomic_write(path) as draft:
        draft.write_bytes(written.SerializeToString())
    return {
        "output": str(path),
        "takes": dict(map(_name_and_type, written.graph.input)),
        "gives": dict(map(_name_and_type, written.graph.output)),
    }


def _wanted(problem: Problem, only: Sequence[str] | None) -> list[str]:
    known = problem.result_names
    if only is None:
        return list(known)
    only = [only] if isinstance(only, str) else only
    for name in only or [""]:
        if name not in known:
            raise InputError(f"'{name}' is not a field or an output. {suggest(name, known)}")
    return [name for name in known if name in only]


def _argument_names(stated: StatedFunction, problem: Problem) -> dict[str, str]:
    """Return the model's name for each of the file's arguments, none of which may be a result's."""
    results = {
        *problem.result_names,
        *(f"{name}_error" for name in problem.result_names),
        "trusted",
    }
    suffix = "_final" if problem.is_backward else "_initial"
    names: dict[str, str] = {}
    for own in stated.arguments:
        name = own + suffix if own in problem.fields else own
        names[unused_name(name, {*results, *names, *stated.arguments.keys() - {own}})] = own
    return names


def _as_written(given: Array) -> Array:
    """Widen an argument to float64. A number becomes the short decimal that it stands for, if any.

    Otherwise t = 0.3 in float32 would lie just after a load that switches at 0.3.
    """
    wide = given.astype(float)
    if given.dtype == wide.dtype or given.ndim:
        return wide
    places = _DECIMAL_DIGITS - 1 - jnp.floor(jnp.log10(abs(wide)))
    scale = 10.0 ** abs(places)  # a whole power is exact, and its reciprocal is not
    decimal = jnp.where(
        places > 0, jnp.round(wide * scale) / scale, jnp.round(wide / scale) * scale
    )
    return jnp.where(decimal.astype(given.dtype) == given, decimal, wide)


def _results(
    found: dict[str, Array], wanted: list[str], axes: dict[str, Any], dtype: np.dtype
) -> dict[str, Array]:
    """Return the file's results in order. In float32, an error includes its value's rounding."""
    values, errors = {name: found[name] for name in wanted}, {}
    for name, value in values.items():
        error = found[f"{name}_error"]
        if dtype == np.float32:
            squares = jnp.where(jnp.isfinite(value), value * value, 0)
            error = jnp.sqrt(error**2 + float(np.finfo(dtype).eps) ** 2 * squares.mean())
        errors[f"{name}_error"] = error
    has_points = any(value.ndim for value in values.values())
    moved = {axis: found[axis] for axis in axes if has_points and axis in found}
    numbers = {name: each.astype(dtype) for name, each in (values | errors | moved).items()}
    return numbers | {"trusted": found["trusted"]}


def _ranges(problem: Problem, names: dict[str, str]) -> dict[str, tuple[float, float]]:
    """Return the lowest and highest value of each argument that is a number."""
    domain = problem.domain
    known = domain.names.by_name(domain.ranges) | {
        name: declared.family.bounds
        for name, declared in problem.random.items()
        if isinstance(declared.family, Uniform | Normal)
    }
    return {name: known[own] for name, own in names.items() if own in known}


def _descriptions(
    problem: Problem, names: dict[str, str], ranges: dict[str, Any], axes: dict[str, Any]
) -> dict[str, str]:
    texts = dict.fromkeys(names, "A function's values, at the metadata's `coordinates`.")
    texts |= {name: f"From {low:g} to {high:g}." for name, (low, high) in ranges.items()}
    texts |= dict.fromkeys(axes, "Where the fields are given.")
    texts |= dict.fromkeys(problem.fields, "A field.")
    texts |= {name: str(text) for name, text in problem.document.get("outputs", {}).items()}
    for name in problem.result_names:
        texts[f"{name}_error"] = f"The stated error of {name}, in its units. NaN unless trusted."
    return texts | {"trusted": "Whether this row is like those that the model was trained for."}


def _name_and_type(declared: onnx.ValueInfoProto) -> tuple[str, str]:
    tensor = declared.type.tensor_type
    shape = ", ".join(each.dim_param or str(each.dim_value) for each in tensor.shape.dim)
    return declared.name, f"{onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)}[{shape}]"
