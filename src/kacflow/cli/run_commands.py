"""The commands that use a trained run: predict, evaluate, export and compare."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import kacflow
from kacflow.cli import display, options, progress
from kacflow.cli.exits import print_message
from kacflow.errors import InputError
from kacflow.report.words import counted

if TYPE_CHECKING:
    from kacflow import Hints, OneSolution
    from kacflow.api.prediction import Prediction

_LOADING = "loading the libraries and opening the run"


def predict(
    run: options.RunFolder,
    inputs: Annotated[
        Path,
        Argument(
            metavar="INPUT",
            help="A file of inputs with their coordinates. For one solution, a file of points.",
        ),
    ],
    output: options.ResultsOutput = None,
    table: options.CaseTable = None,
    times: options.TimeList = None,
    at: options.At = None,
    fallback: Annotated[
        bool, Option(help="Answer out-of-distribution inputs with a classical solver.")
    ] = True,
    native: Annotated[
        bool,
        Option(
            "--native", help="Run an fno or a deeponet at the answer's points, with no resampling."
        ),
    ] = False,
    summary: Annotated[
        bool,
        Option("--summary", help="Write statistics over the inputs, in place of every solution."),
    ] = False,
    verify: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Solve N of the inputs classically, and print the true error beside the stated "
            "one.",
        ),
    ] = None,
    experiment: options.Experiment = None,
    names: options.Names = None,
    axes: options.Axes = None,
    centring: options.Centring = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    time_origin: options.TimeOrigin = None,
    scale: options.Scale = None,
    at_scale: options.AtScale = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process: options.Process = None,
    as_json: options.Json = False,
) -> None:
    """Predict solutions, each with its stated error."""
    with progress.show_status(_LOADING, is_primary=not process) as status:
        status.is_primary = options.init_distributed(coordinator, processes, process)
        hints = options.read_hints(
            names, axes, centring, encoding, sheet, time_origin, scale, at_scale
        )
        model = options.load_model(run, experiment)
        options.check_output(output, model.problem, inputs, at, table=table)
        status.update("predicting")
        if isinstance(model, kacflow.OneSolution):
            if at or at_scale or table or summary or verify or native or coordinator:
                raise InputError(
                    "--at, --at-scale, --table, --summary, --verify, --native and --coordinator "
                    "are for operators. This run is one solution, so INPUT gives the points."
                )
            assert output
            notes = _save_point_values(model, inputs, output, options.read_times(times), hints)
            format_notes = display.format_point_values
        else:
            prediction = model.stream(
                inputs,
                times=options.read_times(times),
                at=at,
                fallback=fallback,
                native=native,
                hints=hints,
                progress=lambda done, count: status.update(
                    f"predicting: {done:,} of {counted(count, 'input')} done", done / count
                ),
            )
            if summary and table:
                raise InputError("--summary keeps no single input's answer, so it has no --table.")
            if summary and output:
                notes = _save_statistics(prediction, output, status.is_primary)
            else:
                notes = prediction.save(output, table=table)
            notes |= options.written(output, table)
            if verify:
                notes["verified"] = prediction.verify(verify)
            format_notes = display.format_prediction
    if not status.is_primary:
        return
    display.show(notes, format_notes(notes), as_json)
    if failure := model.result.get("failure"):
        print_message(f"The training of {run} failed. {failure}")


def _save_point_values(
    model: "OneSolution", points: Path, output: Path, times: list[float] | None, hints: "Hints"
) -> dict[str, Any]:
    """Write one solution's values at a file's points, and return the notes on them."""
    values = model.predict(points, times=times, hints=hints)
    values.save(output)
    shapes = {name: values[name].shape for name in model.problem.result_names}
    stated = {key: model.result[key] for key in ("error", "unbounded") if key in model.result}
    return {"output": str(output), "shapes": shapes} | stated


def _save_statistics(prediction: "Prediction", output: Path, is_primary: bool) -> dict[str, Any]:
    """Write the statistics over all the inputs, and return the notes on them."""
    statistics = prediction.summary()
    if is_primary:
        statistics.save(output)
    shapes = {name: values.shape for name, values in statistics.items() if name.endswith("_mean")}
    return {"shapes": shapes} | statistics.notes


def evaluate(
    run: options.RunFolder,
    reference: Annotated[Path, Argument(help="A file of your own solutions.")],
    inputs: Annotated[
        Path | None, Option(help="A file of their inputs, if REFERENCE does not hold them.")
    ] = None,
    times: Annotated[
        str | None,
        Option(metavar="T1,T2,...", help="The times of the snapshots, if REFERENCE has none."),
    ] = None,
    tolerance: Annotated[
        str, Option(help="Refuse solutions that are further than this from solving the equation.")
    ] = "1%",
    experiment: options.Experiment = None,
    names: options.Names = None,
    axes: options.Axes = None,
    centring: options.Centring = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    time_origin: options.TimeOrigin = None,
    scale: options.Scale = None,
    as_json: options.Json = False,
) -> None:
    """Score a run against your own solutions.

    It first checks that they solve the run's equation. Then it prints the true error beside the
    stated one.
    """
    with progress.show_status("scoring the run"):
        hints = options.read_hints(names, axes, centring, encoding, sheet, time_origin, scale)
        summary = kacflow.evaluate(
            options.load_model(run, experiment),
            reference,
            inputs=inputs,
            times=options.read_times(times),
            tolerance=tolerance,
            hints=hints,
        )
    display.show(summary, display.format_evaluation(summary), as_json)


def export(
    run: options.RunFolder,
    output: Annotated[
        Path,
        Option("-o", "--output", help="The file to write: .onnx, .fmu, .stablehlo or .mlir."),
    ],
    at: options.At = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A field or output for an ONNX file to give, in place of all."),
    ] = None,
    float64: Annotated[
        bool, Option("--float64", help="Make an ONNX file take and give float64.")
    ] = False,
    experiment: options.Experiment = None,
    as_json: options.Json = False,
) -> None:
    """Write ONNX, an FMU or StableHLO, to run without kacflow."""
    with progress.show_status("exporting the model"):
        model = options.load_model(run, experiment)
        names = only and [name.strip() for each in only for name in each.split(",")]
        summary = kacflow.export(model, output, at=at, only=names or None, float64=float64)
    display.show(summary, display.format_export(summary, output), as_json)
    if failure := model.result.get("failure"):
        print_message(f"The training of {run} failed. {failure}")


def compare(run: options.RunFolder, as_json: options.Json = False) -> None:
    """Time a surrogate against the classical solvers.

    Each solver is coarsened to the surrogate's error. The conclusion says after how many solves
    the training pays for itself, or that a solver is the better choice.
    """
    with progress.show_status("timing the surrogate and the solvers"):
        summary = kacflow.compare(run)
    display.show(summary, display.format_comparison(summary), as_json)
