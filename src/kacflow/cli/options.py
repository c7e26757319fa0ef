"""The options that several commands share, and reading them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import kacflow
from kacflow.errors import InputError

if TYPE_CHECKING:
    from kacflow import Hints, Problem

ProblemName = Annotated[str, Argument(metavar="PROBLEM", help="A file, or an example's name.")]
Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change the problem, as in parameters.nu=0.02."),
]
ArrayOutput = Annotated[
    Path, Option("-o", "--output", help="A .npz, .csv, .nc or .pvd file to write.")
]
TimeList = Annotated[
    str | None, Option(metavar="T1,T2,...", help="By default, 11 times across the problem's span.")
]
At = Annotated[Path | None, Option(help="Points to answer at: a table, or a vector an axis.")]
Tolerance = Annotated[str | None, Option(help="A share such as 1%, or an error such as T=0.5.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, for scripts.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier run.")]
RunFolder = Annotated[Path, Argument(help="A run folder.")]
Names = Annotated[
    list[str] | None,
    Option("--name", metavar="OURS=THEIRS", help="What a file calls an array, as in u=a."),
]
Axes = Annotated[str | None, Option(metavar="N,x,y,t", help="The order of a file's axes.")]
Centring = Annotated[
    str | None, Option(help="Where a file with no coordinates has its values: nodes or cells.")
]
Coordinator = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Where several processes meet.")
]
Processes = Annotated[int | None, Option(help="How many there are. Slurm says so itself.")]
Process = Annotated[int | None, Option(help="Which this is, from 0.")]


def read_problem(name: str, changes: list[str] | None) -> "Problem":
    from kacflow.problem.documents import read_assignments

    return kacflow.Problem.load(name, read_assignments(changes or []))


def read_times(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError as fault:
        raise InputError(f"--times must be numbers with commas between, not '{text}'.") from fault


def check_output(output: Path, *inputs: Path | None) -> None:
    from kacflow.files.formats import check_destination

    if output.exists() and any(path and path.exists() and path.samefile(output) for path in inputs):
        raise InputError(f"The output {output} is also an input, which it would destroy.")
    check_destination(output)


def read_hints(names: list[str] | None, axes: str | None, centring: str | None) -> "Hints":
    pairs = [text.partition("=") for text in names or []]
    if not all(all(pair) for pair in pairs):
        raise InputError("--name must read OURS=THEIRS, as in u=a.")
    return kacflow.Hints({ours: theirs for ours, _, theirs in pairs}, axes, centring)


def join(coordinator: str | None, processes: int | None, process: int | None) -> bool:
    """Whether this is the process that writes and speaks."""
    if coordinator is None:
        if (processes, process) != (None, None):
            raise InputError("Several processes need a --coordinator to meet at.")
        return True
    from kacflow import devices

    devices.join(coordinator, processes, process)
    return devices.is_first()
