"""Writing a model as a file that runs without kacflow."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kacflow.api.arguments import ArraySource, paths_in
from kacflow.api.load import load
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.api.stablehlo import export_stablehlo
from kacflow.errors import InputError
from kacflow.files.atomic import check_not_inputs, check_writable
from kacflow.problem.wording import in_users_words

# The options that each kind of file takes.
_OPTIONS = {".onnx": ("at", "only", "float64"), ".fmu": ("at",), ".stablehlo": (), ".mlir": ()}


@in_users_words
def export(
    run: Model | OneSolution | str | Path,
    path: str | Path,
    *,
    at: ArraySource | None = None,
    only: Sequence[str] | None = None,
    float64: bool = False,
) -> dict[str, Any]:
    """Write a model as a file that runs without kacflow. The suffix chooses the format.

    ONNX and StableHLO take and give arrays by name, in physical units, with a leading axis of any
    length. An operator takes its inputs and a time for each, and one solution takes coordinates.

    - `.onnx` gives the fields and the outputs, a `NAME_error` for each, and `trusted`, as `predict`
      does with no fallback. An argument that is an initial field is named as in `u_initial`.
    - `.fmu` is for a model with histories. It is an FMI 2.0 co-simulation, which steps under them
      and gives the outputs, the fields at `at`, a `NAME_error` for each, and `trusted`.
    - `.stablehlo`, for `jax.export.deserialize`, gives the fields and the outputs, and states no
      error. It takes float32, or float64 for one solution. `.mlir` is the same as text.

    Args:
        run: A trained model, or the folder of a run.
        path: The file to write.
        at: Scattered points at which an operator gives its fields: a vector for each axis, by
            name, or a file of them. The default is `model.result_coordinates`.
        only: The fields and outputs that an ONNX file gives. The default is all.
        float64: Whether an ONNX file takes and gives float64, in place of float32.

    Returns:
        The path as `output`, and the type and shape of each array under `takes` and `gives`. An FMU
        also has the ranges of its `parameters`, and the `platforms` of its binaries.

    Raises:
        InputError: If the path has another suffix or is a file that is read, or if an option is
            invalid or is for another format.
    """
    path = Path(path)
    if (suffix := path.suffix.lower()) not in _OPTIONS or path.is_dir():
        patterns = ", ".join(f"*{each}" for each in _OPTIONS)
        raise InputError(f"Cannot write {path}: the output must be a file named one of {patterns}.")
    for name, is_given in {
        "at": at is not None,
        "only": only is not None,
        "float64": float64,
    }.items():
        if is_given and name not in _OPTIONS[suffix]:
            formats = " and ".join(each for each in _OPTIONS if name in _OPTIONS[each])
            raise InputError(f"--{name} is for {formats} files, and not for {path}.")
    model = load(run) if isinstance(run, str | Path) else run
    check_not_inputs([path], [*model.problem.files, *paths_in(at)])
    check_writable(path)
    if suffix == ".onnx":
        from kacflow.api.onnx_export import export_onnx

        return export_onnx(model, path, at, only, float64)
    if suffix == ".fmu":
        from kacflow.api.fmu import export_fmu

        return export_fmu(model, path, at)
    return export_stablehlo(model, path)
