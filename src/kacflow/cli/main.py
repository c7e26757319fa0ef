"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import kacflow
from kacflow.cli import display
from kacflow.errors import InputError, SolveError, suggest

if TYPE_CHECKING:
    from kacflow import Problem

STARTED = time.monotonic()
BAD_INPUT, FELL_SHORT = 2, 3

app = typer.Typer(
    help=kacflow.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ProblemName = Annotated[str, Argument(metavar="PROBLEM", help="A file, or an example's name.")]
Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change the problem, as in parameters.nu=0.02."),
]
ArrayOutput = Annotated[Path, Option("-o", "--output", help="The file to write.")]
TimeList = Annotated[
    str | None, Option(metavar="T1,T2,...", help="By default, 11 times across the problem's span.")
]
At = Annotated[Path | None, Option(help="Points to answer at: a table, or a vector an axis.")]
Tolerance = Annotated[str | None, Option(help="A share such as 1%, or an error such as T=0.5.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, for scripts.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier run.")]


@app.command()
def examples(name: Annotated[str | None, Argument()] = None, as_json: Json = False) -> None:
    """List the bundled problems, or print one."""
    texts = kacflow.examples()
    if name is None:
        summaries = {key: text.splitlines()[0].lstrip("# ") for key, text in texts.items()}
        display.show(summaries, display.columns(summaries), as_json)
    elif name in texts:
        display.show({"name": name, "text": texts[name]}, texts[name].rstrip(), as_json)
    else:
        raise InputError(f"There is no example '{name}'. {suggest(name, texts)}")


@app.command()
def check(problem: ProblemName, changes: Changes = None, as_json: Json = False) -> None:
    """Say what was understood, and which methods apply or why not."""
    summary = kacflow.check(_problem(problem, changes))
    display.show(summary, display.check(summary), as_json)
    if all(summary["methods"].values()) and (summary["inputs"] or all(summary["solvers"].values())):
        raise typer.Exit(BAD_INPUT)


@app.command()
def sample(
    problem: ProblemName,
    output: ArrayOutput,
    count: Annotated[int, Option("-n", "--count", help="How many to draw.")] = 1,
    seed: int = 0,
    changes: Changes = None,
    as_json: Json = False,
) -> None:
    """Draw inputs from the problem's own family."""
    from kacflow.files.arrays import write_arrays

    _check_output(output)
    arrays = kacflow.sample(_problem(problem, changes), count, seed=seed)
    write_arrays(output, arrays)
    summary = {"output": str(output), "shapes": {name: a.shape for name, a in arrays.items()}}
    display.show(summary, display.written(summary), as_json)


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
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train a neural solver, and calibrate its error. Ctrl-C keeps the best model so far."""
    stated = _problem(problem, changes)
    with display.progress_bar() as progress:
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
            progress=progress,
            started=STARTED,
        )
    display.show(model.result, display.training(model.result, output), as_json)
    if model.result["status"] == "diverged":
        raise SolveError(f"Training diverged. {output} holds the best model before that.")
    if model.result["tolerance_met"] is False:
        raise SolveError(f"The tolerance was missed. {output} holds the model; try more --seconds.")


@app.command()
def predict(
    run: Annotated[Path, Argument(help="A run folder.")],
    inputs: Annotated[Path, Argument(metavar="INPUT", help="Coordinates, and any inputs.")],
    output: ArrayOutput,
    times: TimeList = None,
    at: At = None,
    fallback: Annotated[bool, Option(help="Solve inputs unlike the family classically.")] = True,
    as_json: Json = False,
) -> None:
    """Predict solutions, each with its error."""
    model = kacflow.load(run)
    if isinstance(model, kacflow.OneSolution):
        if at is not None:
            raise InputError("For one solution, INPUT gives the points. Leave out --at.")
        _check_output(output, inputs, suffixes=(".csv", ".npz"))
        readings = model.predict(inputs, times=_times(times))
        readings.save(output)
        shapes = {name: readings[name].shape for name in model.problem.answers}
        summary = {"output": str(output), "shapes": shapes, "error": model.result["error"]}
        display.show(summary, display.readings(summary), as_json)
        return
    _check_output(output, inputs, at)
    solution = model.predict(inputs, times=_times(times), at=at, fallback=fallback)
    solution.save(output)
    summary = display.summarise(solution, output)
    display.show(summary, display.prediction(summary), as_json)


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
    changes: Changes = None,
    as_json: Json = False,
) -> None:
    """Solve with a classical solver, which refines itself and states its error."""
    _check_output(output, inputs, at)
    stated = _problem(problem, changes)
    solution = kacflow.simulate(
        stated, inputs, times=_times(times), at=at, solver=solver, tolerance=tolerance, seed=seed
    )
    solution.save(output)
    summary = display.summarise(solution, output)
    display.show(summary, display.simulation(summary), as_json)
    if tolerance is not None and not summary["tolerance_met"]:
        raise SolveError(f"The tolerance was missed. {output} holds the solution and its error.")


@app.command()
def compare(run: Annotated[Path, Argument(help="A run folder.")], as_json: Json = False) -> None:
    """Time the network against each classical solver, at the same error."""
    summary = kacflow.compare(run)
    display.show(summary, display.comparison(summary), as_json)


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


def _problem(name: str, changes: list[str] | None) -> "Problem":
    from kacflow.problem.documents import read_assignments

    return kacflow.Problem.load(name, read_assignments(changes or []))


def _times(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError as fault:
        raise InputError(f"--times must be numbers with commas between, not '{text}'.") from fault


def _check_output(
    output: Path, *inputs: Path | None, suffixes: tuple[str, ...] = (".npz",)
) -> None:
    from kacflow.files.formats import check_destination

    if output.exists() and any(path and path.exists() and path.samefile(output) for path in inputs):
        raise InputError(f"The output {output} is also an input, which it would destroy.")
    check_destination(output, suffixes)


def main() -> None:
    try:
        app(prog_name="kacflow")
    except (InputError, SolveError) as fault:
        print(f"kacflow: {fault}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(fault, InputError) else FELL_SHORT)
