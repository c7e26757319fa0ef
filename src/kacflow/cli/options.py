"""The arguments and options that several commands share, and the functions that read them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import kacflow
from kacflow.errors import InputError

if TYPE_CHECKING:
    from kacflow import Hints, Model, OneSolution, Problem

ProblemName = Annotated[
    str, Argument(metavar="PROBLEM", help="A problem file, or the name of a bundled example.")
]
Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change the problem, as in parameters.nu=0.02."),
]
Experiment = Annotated[
    str | None, Option(metavar="NAME", help="One of the problem's experiments, taken alone.")
]
RunFolder = Annotated[Path, Argument(help="A run folder that `kacflow train` wrote.")]

# What to write.
ArrayOutput = Annotated[
    Path, Option("-o", "--output", help="The file to write: .npz, .csv, .nc or .pvd.")
]
ResultsOutput = Annotated[
    Path | None,
    Option(
        "-o", "--output", help="The file for the values at every point: .npz, .csv, .nc or .pvd."
    ),
]
CaseTable = Annotated[
    Path | None,
    Option(
        metavar="FILE.csv",
        help="A table with a row for each input and time: its numbers, outputs and errors.",
    ),
]
TimeList = Annotated[
    str | None,
    Option(
        metavar="T1,T2,...",
        help="The times of the snapshots. The default is 11 times across the problem's span.",
    ),
]
At = Annotated[
    Path | None,
    Option(help="A file of points to answer at: a table, or one vector for each axis."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, for scripts.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier run.")]

# What an input file leaves unsaid.
Names = Annotated[
    list[str] | None,
    Option(
        "--name",
        metavar="OURS=THEIRS",
        help="The problem's name for an array and the file's name for it, as in u=a.",
    ),
]
Axes = Annotated[str | None, Option(metavar="N,x,y,t", help="The order of a file's axes.")]
Centring = Annotated[
    str | None, Option(help="Where a file with no coordinates has its values: nodes or cells.")
]
Encoding = Annotated[
    str | None, Option(help="The encoding of tables that are not UTF-8, such as cp1252 or utf-16.")
]
Sheet = Annotated[str | None, Option(help="The sheet of a workbook that holds the table.")]
Scale = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=FACTOR", help="The factor from a file's unit to the problem's, as in t=60."
    ),
]
AtScale = Annotated[
    list[str] | None,
    Option(metavar="NAME=FACTOR", help="The same as --scale, but only for the file of --at."),
]
TimeOrigin = Annotated[
    str | None, Option(metavar="DATE", help="The timestamp at t = 0, as in 2024-03-01T12:00.")
]

# Distributed runs.
Coordinator = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="The address at which a distributed run's processes meet."),
]
Processes = Annotated[
    int | None, Option(help="The number of processes. Under Slurm, it may be left out.")
]
Process = Annotated[
    int | None, Option(help="The index of this process, from 0. Under Slurm, it may be left out.")
]


def read_problem(
    name: str, changes: list[str] | None, encoding: str | None, experiment: str | None = None
) -> "Problem":
    """Load a problem file or a bundled example with the changes of `--set`, or one experiment."""
    from kacflow.problem.documents import read_assignments

    problem = kacflow.Problem.load(name, read_assignments(changes or []), encoding=encoding)
    return problem if experiment is None else problem.experiment(experiment)


def load_model(run: Path, experiment: str | None) -> "Model | OneSolution":
    """Open a run, or the solution of one of its experiments."""
    model = kacflow.load(run)
    if isinstance(model, kacflow.JointFit):
        return model.experiment(experiment)
    if experiment is not None:
        raise InputError(f"{run} has no experiments. Leave out --experiment.")
    return model


def read_times(text: str | None) -> list[float] | None:
    """Parse `--times`, or raise `InputError`."""
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError as fault:
        raise InputError(f"--times must be numbers with commas between, not '{text}'.") from fault


def check_output(
    output: Path | None, problem: "Problem", *inputs: Path | None, table: Path | None = None
) -> None:
    """Raise `InputError` unless the files can be written without replacing one that is read.

    A command calls this before its work, so that none is wasted.
    """
    from kacflow.files.formats import check_destination, check_table_destination

    sources = [*problem.files, *filter(None, inputs)]
    if not (output or table):
        raise InputError("Say what to write: -o FILE, --table FILE.csv, or both.")
    if output:
        check_destination(output, sources)
    if table:
        check_table_destination(table, sources, output)


def written(output: Path | None, table: Path | None) -> dict[str, str]:
    """Return the keys of a summary that name the files which were written."""
    return {key: str(path) for key, path in (("output", output), ("table", table)) if path}


def read_hints(
    names: list[str] | None,
    axes: str | None,
    centring: str | None,
    encoding: str | None,
    sheet: str | None,
    time_origin: str | None,
    scale: list[str] | None,
    at_scale: list[str] | None = None,
) -> "Hints":
    """Gather the options that say how to read an input file, or raise `InputError`."""
    pairs = [text.partition("=") for text in names or []]
    if not all(all(pair) for pair in pairs):
        raise InputError("--name must read OURS=THEIRS, as in u=a.")
    file_names = {ours: theirs for ours, _, theirs in pairs}
    factors, at_factors = _parse_scales(scale), _parse_scales(at_scale)
    return kacflow.Hints(
        file_names, axes, centring, encoding, sheet, factors, at_factors, time_origin
    )


def _parse_scales(texts: list[str] | None) -> dict[str, float]:
    """Parse texts such as "x=0.001,t=1/60" into a factor for each name."""
    factors = {}
    for text in ",".join(texts).split(",") if texts else ():
        name, _, amount = text.partition("=")
        numerator, slash, denominator = amount.partition("/")
        try:
            factors[name.strip()] = float(numerator) / float(denominator if slash else 1)
        except (ValueError, ZeroDivisionError):
            raise InputError(
                f"A scale must read NAME=FACTOR, as in x=0.001 or t=1/60, and is '{text}'."
            ) from None
    return factors


def init_distributed(coordinator: str | None, processes: int | None, process: int | None) -> bool:
    """Join a distributed run, if there is one. Return whether this process writes and prints."""
    if coordinator is None:
        if (processes, process) != (None, None):
            raise InputError("Several processes need a --coordinator to meet at.")
        return True
    from kacflow import devices

    devices.join(coordinator, processes, process)
    return devices.is_main_process()
