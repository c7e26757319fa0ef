"""Writing the model function as StableHLO, which runs without kacflow."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np

from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.files.atomic import atomic_write
from kacflow.inputs.traced import input_shapes
from kacflow.problem.forms.lowering import lowered
from kacflow.problem.hidden import hidden_fields

_PLATFORMS = ("cpu", "cuda")


def export_stablehlo(model: Model | OneSolution, path: Path) -> dict[str, Any]:
    """Write the StableHLO file that `export` describes, and return its summary."""
    (count,) = jax.export.symbolic_shape("n")
    function: Callable[..., Any]
    if isinstance(model, OneSolution):
        dtype, function = "f8", lambda arrays: model(arrays)
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(model.problem.domain.coordinates, ())
        shapes = model.problem.domain.names.by_name(shapes)
    else:
        dtype, function = "f4", lambda arrays: _apply_batched(model, arrays)
        shapes = _operator_shapes(model)
    with jax.enable_x64(dtype == "f8"):
        takes = {n: jax.ShapeDtypeStruct((count, *shape), dtype) for n, shape in shapes.items()}
        exported = jax.export.export(jax.jit(function), platforms=_PLATFORMS)(takes)
    with atomic_write(path) as draft:
        as_text = path.suffix.lower() == ".mlir"
        draft.write_bytes(exported.mlir_module().encode() if as_text else exported.serialize())
    gives = jax.tree.unflatten(exported.out_tree, exported.out_avals)
    return {
        "output": str(path),
        "takes": {name: _format_array_type(array) for name, array in takes.items()},
        "gives": {name: _format_array_type(array) for name, array in gives.items()},
    }


def _format_array_type(array: Any) -> str:
    return f"{array.dtype}[{', '.join(map(str, array.shape))}]"


def _operator_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Return the shapes of one input and its time. An initial field is taken as its values."""
    if model.problem.domain.is_hypercube:
        return dict.fromkeys(
            [*model.problem.random, *["t"] * (not model.problem.domain.steady)], ()
        )
    problem, operator = lowered(model.problem), model.operator
    names = {*problem.coefficients, *problem.scalar_inputs, *problem.time_inputs}
    for field in filter(problem.initial_inputs, problem.fields):
        is_reversed = problem.is_backward and field in hidden_fields(problem)  # so no user has it
        names.update(problem.initial_inputs(field) if is_reversed else [field])
    shapes = input_shapes(problem, names, operator.shape, operator.scales.num_knots)
    return shapes | ({} if problem.domain.steady else {"t": ()})


def _apply_batched(model: Model, arrays: dict[str, jax.Array]) -> dict[str, Any]:
    def apply(sample: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return model({name: v for name, v in sample.items() if name != "t"}, sample.get("t"))

    lines = model.coordinates | model.result_coordinates
    coordinates = {name: np.asarray(line, "f4") for name, line in lines.items()}
    return coordinates | jax.vmap(apply)(arrays)
