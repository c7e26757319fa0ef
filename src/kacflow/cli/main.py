"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import gc
import sys
import time
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import kacflow
from kacflow.cli import display, progress
from kacflow.cli.exits import EXIT_BAD_INPUT, exit_with_failure, handle_errors
from kacflow.cli.options import (
    ArrayOutput,
    At,
    AtScale,
    Axes,
    Centring,
    Changes,
    Coordinator,
    Encoding,
    Json,
    Names,
    Overwrite,
    ProblemName,
    Process,
    Processes,
    RunFolder,
    Scale,
    Sheet,
    TimeList,
    TimeOrigin,
    Tolerance,
    check_output,
    init_distributed,
    print_input_warnings,
    read_hints,
    read_problem,
    read_times,
)
from kacflow.errors import InputError, suggest

if TYPE_CHECKING:
    from kacflow.api.prediction import Prediction

_LOADING_PROBLEM = "loading the libraries, and reading the problem"
_LOADING_RUN = "loading the libraries, and opening the run"

app = typer.Typer(
    help=kacflow.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def examples(name: Annotated[str | None, Argument()] = None, as_json: Json = False) -> None:
    """List the bundled problems, or print one."""
    texts = kacflow.examples()
    if name is None:
        summaries = {key: text.splitlines()[0].lstrip("# ") for key, text in texts.items()}
        display.show(summaries, display.format_table(summaries), as_json)
    elif name in texts:
        display.show({"name": name, "text": texts[name]}, texts[name].rstrip(), as_json)
    else:
        raise InputError(f"There is no example '{name}'. {suggest(name, texts)}")


@app.command()
def check(
    problem: ProblemName, changes: Changes = None, encoding: Encoding = None, as_json: Json = False
) -> None:
    """Say what was understood, and which methods apply or why not."""
    started = time.monotonic()
    with progress.show_status(_LOADING_PROBLEM) as status:
        stated, examine = read_problem(problem, changes, encoding), kacflow.check
        status.update("checking the problem")
        summary = examine(stated, started=started)
    display.show(summary, display.format_check(summary), as_json)
    if all(summary["methods"].values()) and (summary["inputs"] or all(summary["solvers"].values())):
        raise typer.Exit(EXIT_BAD_INPUT)


@app.command()
def sample(
    problem: ProblemName,
    output: ArrayOutput,
    count: Annotated[int, Option("-n", "--count", help="How many to draw.")] = 1,
    seed: int = 0,
    changes: Changes = None,
    encoding: Encoding = None,
    as_json: Json = False,
) -> None:
    """Draw inputs from the problem's own family."""
    with progress.show_status(_LOADING_PROBLEM) as status:
        from kacflow.api.sample import sample_batches
        from kacflow.files.formats import write

        stated = read_problem(problem, changes, encoding)
        check_output(output, stated)
        status.update("drawing inputs")
        batches = sample_batches(stated, count, seed)
        first = next(batches)
        write(output, chain([first], batches), count)
    shapes = {name: (count, *a.shape[1:]) for name, a in first.per_sample().items()}
    summary = {"output": str(output), "shapes": shapes}
    display.show(summary, display.format_output(summary), as_json)


@app.command()
def train(
    problem: ProblemName,
    output: Annotated[Path, Option("-o", "--output", help="The run folder to write.")],
    seconds: Annotated[float | None, Option(help="For the whole command. By default, 60.")] = None,
    steps: Annotated[int | None, Option(help="In place of seconds; a seed then repeats.")] = None,
    tolerance: Tolerance = None,
    method: Annotated[str | None, Option(help="By default, by what the problem has.")] = None,
    network: Annotated[str | None, Option(help="By default, by the method and the rank.")] = None,
    seed: int | None = None,
    changes: Changes = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    resume: Annotated[bool, Option("--resume", help="Carry on from the run's checkpoint.")] = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process: Process = None,
    as_json: Json = False,
) -> None:
    """Train a neural solver, and calibrate its error. Ctrl-C keeps the best model so far."""
    started = time.monotonic()
    with progress.show_status(_LOADING_PROBLEM, not process) as status:
        stated = read_problem(problem, changes, encoding)
        status.is_primary = speaks = init_distributed(coordinator, processes, process)
        model = kacflow.train(
            stated,
            output,
            seconds=seconds,
            steps=steps,
            tolerance=tolerance,
            method=method,
            network=network,
            seed=seed,
            overwrite=overwrite,
            resume=resume,
            progress=lambda now: status.update(*progress.training_status(now)),
            started=started,
        )
    if speaks:
        display.show(model.result, display.format_training(model.result, output), as_json)
    if model.result["status"] == "diverged":
        exit_with_failure(f"Training diverged. {output} holds the best model before that.", speaks)
    if failure := model.result.get("failure"):
        exit_with_failure(f"{failure} {output} holds the model.", speaks)
    if model.result["tolerance_met"] is False:
        exit_with_failure(
            f"The tolerance was missed. {output} holds the model; try more --seconds.", speaks
        )


@app.command()
def predict(
    run: RunFolder,
    inputs: Annotated[Path, Argument(metavar="INPUT", help="Coordinates, and any inputs.")],
    output: ArrayOutput,
    times: TimeList = None,
    at: At = None,
    fallback: Annotated[bool, Option(help="Solve inputs unlike the family classically.")] = True,
    summary: Annotated[
        bool, Option("--summary", help="Write statistics, not each solution.")
    ] = False,
    verify: Annotated[
        int | None, Option(metavar="N", min=1, help="Solve N classically, as a check.")
    ] = None,
    names: Names = None,
    axes: Axes = None,
    centring: Centring = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    time_origin: TimeOrigin = None,
    scale: Scale = None,
    at_scale: AtScale = None,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process: Process = None,
    as_json: Json = False,
) -> None:
    """Predict solutions, each with its error."""
    with progress.show_status(_LOADING_RUN, not process) as status:
        status.is_primary = speaks = init_distributed(coordinator, processes, process)
        hints = read_hints(names, axes, centring, encoding, sheet, time_origin, scale, at_scale)
        model = kacflow.load(run)
        check_output(output, model.problem, inputs, at)
        status.update("predicting")
        if isinstance(model, kacflow.OneSolution):
            if at or at_scale or summary or verify or coordinator:
                raise InputError(
                    "--at, --summary, --verify and --coordinator are for operators. For one "
                    "solution, INPUT gives the points."
                )
            readings = model.predict(inputs, times=read_times(times), hints=hints)
            readings.save(output)
            shapes = {name: readings[name].shape for name in model.problem.result_names}
            notes = {"output": str(output), "shapes": shapes, "error": model.result["error"]}
        else:
            prediction = model.stream(
                inputs,
                times=read_times(times),
                at=at,
                fallback=fallback,
                hints=hints,
                progress=lambda done, count: status.update(
                    f"{done:,} of {count:,} inputs", done / count
                ),
            )
            notes = (
                _save_statistics(prediction, output, speaks) if summary else prediction.save(output)
            )
            notes |= {"output": str(output)}
            notes |= {"verified": prediction.verify(verify)} if verify else {}
    if not speaks:
        return
    in_words = (
        display.format_point_values
        if isinstance(model, kacflow.OneSolution)
        else display.format_prediction
    )
    display.show(notes, in_words(notes), as_json)
    if failure := model.result.get("failure"):
        print(f"kacflow: The training of {run} failed. {failure}", file=sys.stderr)


def _save_statistics(prediction: "Prediction", output: Path, writes: bool) -> dict[str, Any]:
    statistics = prediction.summary()
    if writes:
        statistics.save(output)
    shapes = {name: values.shape for name, values in statistics.items() if name.endswith("_mean")}
    return {"shapes": shapes} | statistics.notes


@app.command()
def simulate(
    problem: ProblemName,
    output: ArrayOutput,
    inputs: Annotated[Path | None, Argument(metavar="[INPUT]", help="If any is random.")] = None,
    times: TimeList = None,
    at: At = None,
    solver: Annotated[str | None, Option(help="spectral, feynman-kac, fem or particles.")] = None,
    tolerance: Tolerance = None,
    seed: Annotated[int, Option(help="For the particles.")] = 0,
    names: Names = None,
    axes: Axes = None,
    centring: Centring = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    time_origin: TimeOrigin = None,
    scale: Scale = None,
    at_scale: AtScale = None,
    changes: Changes = None,
    as_json: Json = False,
) -> None:
    """Solve with a classical solver, which refines itself and states its error."""
    with progress.show_status(_LOADING_PROBLEM) as status:
        stated = read_problem(problem, changes, encoding)
        check_output(output, stated, inputs, at)
        status.update("simulating")
        solution = kacflow.simulate(
            stated,
            inputs,
            times=read_times(times),
            at=at,
            solver=solver,
            tolerance=tolerance,
            seed=seed,
            hints=read_hints(names, axes, centring, encoding, sheet, time_origin, scale, at_scale),
        )
        solution.save(output)
    shapes = {name: solution[name].shape for name in solution.notes["stated_error"]}
    summary = {"output": str(output), "shapes": shapes} | solution.notes
    display.show(summary, display.format_simulation(summary), as_json)
    if failure := summary.get("failure"):
        exit_with_failure(f"{failure} {output} holds the solution and its error.")
    if tolerance is not None and not summary["tolerance_met"]:
        exit_with_failure(f"The tolerance was missed. {output} holds the solution and its error.")


@app.command()
def evaluate(
    run: RunFolder,
    reference: Annotated[Path, Argument(help="Your own solutions.")],
    inputs: Annotated[
        Path | None, Option(help="Their inputs, if those are in another file.")
    ] = None,
    times: Annotated[str | None, Option(metavar="T1,T2,...", help="If the file has none.")] = None,
    tolerance: Annotated[str, Option(help="How closely they must solve the equation.")] = "1%",
    names: Names = None,
    axes: Axes = None,
    centring: Centring = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    time_origin: TimeOrigin = None,
    scale: Scale = None,
    as_json: Json = False,
) -> None:
    """Score a run against your own solutions, after checking that they solve its equation."""
    with progress.show_status("scoring the run"):
        hints = read_hints(names, axes, centring, encoding, sheet, time_origin, scale)
        summary = kacflow.evaluate(
            run, reference, inputs=inputs, times=read_times(times), tolerance=tolerance, hints=hints
        )
    display.show(summary, display.format_evaluation(summary), as_json)


@app.command()
def export(
    run: RunFolder,
    output: Annotated[Path, Option("-o", "--output", help="A .stablehlo or .mlir file to write.")],
    as_json: Json = False,
) -> None:
    """Write the network as StableHLO, which runs without kacflow."""
    with progress.show_status("exporting the network"):
        summary = kacflow.export(run, output)
    rows = {
        side.title(): ", ".join(map(" ".join, summary[side].items())) for side in ("takes", "gives")
    }
    display.show(summary, display.format_table({"Wrote": str(output)} | rows), as_json)


@app.command()
def compare(run: RunFolder, as_json: Json = False) -> None:
    """Time the network against each classical solver, at the same error."""
    with progress.show_status("timing the network and the solvers"):
        summary = kacflow.compare(run)
    display.show(summary, display.format_comparison(summary), as_json)


@app.command()
def demo(
    output: Annotated[Path, Option("-o", "--output", help="The folder to fill.")] = Path("demo"),
    seconds: float = 40,
    overwrite: Overwrite = False,
) -> None:
    """Train on Burgers' equation, predict a thousand solutions, and leave a picture."""
    run, inputs = output / "run", output / "inputs.npz"
    train("burgers", run, seconds=seconds, overwrite=overwrite)
    sample("burgers", inputs, count=1000)
    predict(run, inputs, output / "solutions.npz")


def main() -> None:
    gc.set_threshold(100_000)  # by default, it would keep scanning the libraries as they load
    with handle_errors(), print_input_warnings():
        app(prog_name="kacflow")
