"""The network alone, as StableHLO that runs without kacflow."""

from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np

from kacflow.api.load import load
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.errors import InputError
from kacflow.files.atomic import atomic_write, check_not_inputs
from kacflow.inputs.user_arrays import required_inputs

_SUFFIXES = (".stablehlo", ".mlir")
_PLATFORMS = ("cpu", "cuda")


def export(run: Model | OneSolution | str | Path, path: str | Path) -> dict[str, Any]:
    """A `.stablehlo` file is for `jax.export.deserialize`, and a `.mlir` file is text.

    The function takes and gives arrays by name, in physical units. Their shapes are returned.
    """
    model, path = load(run) if isinstance(run, str | Path) else run, Path(path)
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise InputError(
            f"Cannot write {path}: the output must be a file named *.stablehlo or *.mlir."
        )
    check_not_inputs([path], model.problem.files)
    (count,) = jax.export.symbolic_shape("n")
    with jax.enable_x64(isinstance(model, OneSolution)):
        if isinstance(model, OneSolution):
            takes = {
                n: jax.ShapeDtypeStruct((count,), "f8") for n in model.problem.domain.coordinates
            }
        else:
            takes = {
                n: jax.ShapeDtypeStruct((count, *s), "f4") for n, s in _input_shapes(model).items()
            }
        function = jax.jit(
            lambda arrays: (
                model(arrays) if isinstance(model, OneSolution) else _apply_batched(model, arrays)
            )
        )
        exported = jax.export.export(function, platforms=_PLATFORMS)(takes)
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


def _input_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """An initial field is given as its values. `t` is a time for each input."""
    problem, lines = model.problem, model.coordinates
    wanted = required_inputs(
        problem,
        {
            *problem.coefficients,
            *problem.scalar_inputs,
            *problem.time_inputs,
            *filter(problem.initial_inputs, problem.fields),
        },
    )
    on_a_mesh = len(model.operator.shape) < len(problem.domain.axes)
    shapes = {
        name: model.operator.shape
        if on_a_mesh and of and of != ("t",)
        else tuple(len(lines[a]) for a in of)
        for name, of in wanted.items()
    }
    return shapes | ({} if problem.domain.steady else {"t": ()})


def _apply_batched(model: Model, arrays: dict[str, jax.Array]) -> dict[str, Any]:
    def one(own: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return model({name: values for name, values in own.items() if name != "t"}, own.get("t"))

    return jax.vmap(one)(arrays) | {
        n: np.asarray(line, "f4") for n, line in model.coordinates.items()
    }
