"""The commands that start from a problem: examples, check, sample, train and simulate."""

import time
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import kacflow
from kacflow.cli import display, options, progress
from kacflow.cli.exits import EXIT_BAD_INPUT, exit_with_failure
from kacflow.errors import InputError, suggest, warn_input

_LOADING = "loading the libraries and reading the problem"


def examples(
    name: Annotated[
        str | None, Argument(help="The example to print. Leave it out to list them all.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the bundled problems, or print one."""
    texts = kacflow.examples()
    if name is None:
        summaries = {key: text.splitlines()[0].lstrip("# ") for key, text in texts.items()}
        display.show(summaries, display.format_table(summaries), as_json)
    elif name in texts:
        display.show({"name": name, "text": texts[name]}, texts[name].rstrip(), as_json)
    else:
        raise InputError(f"There is no example '{name}'. {suggest(name, texts)}")


def check(
    source: options.ProblemName,
    picture: Annotated[
        Path | None,
        Option(
            "-o",
            "--picture",
            help="The PNG file in which to draw the domain with its conditions. For a mesh or "
            "solids, the default is PROBLEM-check.png in the current folder.",
        ),
    ] = None,
    experiment: options.Experiment = None,
    changes: options.Changes = None,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Show how a problem was read, and what can solve it.

    Each method and solver either applies, or says why it does not. A pilot study of a few samples
    shows which network training would choose.
    """
    started = time.monotonic()
    with progress.show_status(_LOADING) as status:
        problem = options.read_problem(source, changes, encoding, experiment)
        check_problem = kacflow.check  # the first use loads the libraries
        status.update("checking the problem")
        if picture is None and problem.domain.mesh is not None:
            picture = _default_picture(source)
        summary = check_problem(problem, picture=picture, started=started)
    display.show(summary, display.format_check(summary), as_json)
    no_method, no_solver = (all(summary[kind].values()) for kind in ("methods", "solvers"))
    if no_method and (summary["inputs"] or no_solver):
        raise typer.Exit(EXIT_BAD_INPUT)


def _default_picture(source: str) -> Path | None:
    """Return where `check` draws unasked, or None if the current folder cannot be written."""
    from kacflow.files.atomic import check_writable

    try:
        check_writable(path := Path(f"{Path(source).stem}-check.png"))
    except InputError as fault:
        warn_input(f"{fault} Use --picture to draw the domain somewhere else.")
        return None
    return path


def sample(
    source: options.ProblemName,
    output: options.ArrayOutput,
    count: Annotated[int, Option("-n", "--count", help="The number of samples.")] = 1,
    seed: Annotated[int, Option(help="The seed of the random numbers.")] = 0,
    experiment: options.Experiment = None,
    changes: options.Changes = None,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Write samples of a problem's random inputs."""
    with progress.show_status(_LOADING) as status:
        from kacflow.api.sample import sample_batches
        from kacflow.files.formats import write

        problem = options.read_problem(source, changes, encoding, experiment)
        options.check_output(output, problem)
        status.update("sampling the inputs")
        batches = sample_batches(problem, count, seed)
        first = next(batches)
        write(output, chain([first], batches), count)
    shapes = {name: (count, *array.shape[1:]) for name, array in first.per_sample().items()}
    summary = {"output": str(output), "shapes": shapes}
    display.show(summary, display.format_output(summary), as_json)


def train(
    source: options.ProblemName,
    output: Annotated[Path, Option("-o", "--output", help="The run folder to write.")],
    seconds: Annotated[
        float | None, Option(help="The time allowed for the whole command. The default is 60.")
    ] = None,
    steps: Annotated[
        int | None,
        Option(
            help="A budget of optimiser steps, in place of --seconds. On one machine, the same "
            "steps and seed give the same weights."
        ),
    ] = None,
    tolerance: Annotated[
        str | None,
        Option(help="Stop at this error: relative, as in 1%, or in a field's units, as in T=0.5."),
    ] = None,
    method: Annotated[
        str | None, Option(help="The training method. `kacflow check` lists those that apply.")
    ] = None,
    network: Annotated[
        str | None,
        Option(help="The kind of network. The default depends on the method and the problem."),
    ] = None,
    seed: Annotated[
        int | None, Option(help="The seed of the random numbers. The default is 0.")
    ] = None,
    experiment: options.Experiment = None,
    changes: options.Changes = None,
    encoding: options.Encoding = None,
    overwrite: options.Overwrite = False,
    resume: Annotated[
        bool,
        Option("--resume", help="Carry on from the run's checkpoint, or train a run further."),
    ] = False,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process: options.Process = None,
    as_json: options.Json = False,
) -> None:
    """Train a network on a problem, and measure its error.

    A problem with random inputs gives a surrogate, and any other gives one solution. Ctrl-C stops
    the training, and keeps the best model so far.
    """
    started = time.monotonic()
    with progress.show_status(_LOADING, is_primary=not process) as status:
        problem = options.read_problem(source, changes, encoding, experiment)
        status.is_primary = options.init_distributed(coordinator, processes, process)
        result = kacflow.train(
            problem,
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
        ).result
    if status.is_primary:
        display.show(result, display.format_training(result, output), as_json)
    if failure := display.training_failure(result, output):
        exit_with_failure(failure, status.is_primary)


def simulate(
    source: options.ProblemName,
    inputs: Annotated[
        Path | None,
        Argument(metavar="[INPUT]", help="A file of inputs, if the problem has random ones."),
    ] = None,
    output: options.ResultsOutput = None,
    table: options.CaseTable = None,
    times: options.TimeList = None,
    at: options.At = None,
    solver: Annotated[
        str | None,
        Option(
            help="One of spectral, feynman-kac, fem and particles. The default is spectral where "
            "it applies, and otherwise fem."
        ),
    ] = None,
    tolerance: Annotated[
        str | None,
        Option(
            help="Refine to this error: relative, as in 1%, or in a field's units, as in T=0.5."
        ),
    ] = None,
    seed: Annotated[int, Option(help="The seed of the particles' random numbers.")] = 0,
    names: options.Names = None,
    axes: options.Axes = None,
    centring: options.Centring = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    time_origin: options.TimeOrigin = None,
    scale: options.Scale = None,
    at_scale: options.AtScale = None,
    experiment: options.Experiment = None,
    changes: options.Changes = None,
    as_json: options.Json = False,
) -> None:
    """Solve a problem with a classical solver.

    The solver refines itself until it meets the tolerance, and states its error.
    """
    with progress.show_status(_LOADING) as status:
        problem = options.read_problem(source, changes, encoding, experiment)
        options.check_output(output, problem, inputs, at, table=table)
        status.update("simulating")
        solution = kacflow.simulate(
            problem,
            inputs,
            times=options.read_times(times),
            at=at,
            solver=solver,
            tolerance=tolerance,
            seed=seed,
            hints=options.read_hints(
                names, axes, centring, encoding, sheet, time_origin, scale, at_scale
            ),
        )
        if output:
            solution.save(output)
        if table:
            solution.cases().save(table)
    shapes = {name: solution[name].shape for name in solution.notes["stated_error"]}
    summary = options.written(output, table) | {"shapes": shapes} | solution.notes
    kept = f"{output or table} holds the solution and its error."
    display.show(summary, display.format_simulation(summary), as_json)
    if failure := summary.get("failure"):
        exit_with_failure(f"{failure} {kept}")
    if tolerance is not None and not summary["tolerance_met"]:
        exit_with_failure(f"The tolerance was missed. {kept}")
