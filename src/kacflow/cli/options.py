"""The options that several commands share, and reading them."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import kacflow
from kacflow.errors import InputError, InputWarning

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
Encoding = Annotated[
    str | None, Option(help="Of tables that are not UTF-8, such as cp1252 or utf-16.")
]
Sheet = Annotated[str | None, Option(help="Which sheet of a workbook has the table.")]
Scale = Annotated[
    list[str] | None,
    Option(metavar="NAME=FACTOR", help="From a file's unit to the problem's, as in t=60."),
]
AtScale = Annotated[
    list[str] | None, Option(metavar="NAME=FACTOR", help="The same, for the file of --at alone.")
]
TimeOrigin = Annotated[
    str | None, Option(metavar="DATE", help="The timestamp at t = 0, as in 2024-03-01T12:00.")
]
Coordinator = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Where several processes meet.")
]
Processes = Annotated[int | None, Option(help="How many there are. Slurm says so itself.")]
Process = Annotated[int | None, Option(help="Which this is, from 0.")]


def read_problem(name: str, changes: list[str] | None, encoding: str | None) -> "Problem":
    from kacflow.problem.documents import read_assignments

    return kacflow.Problem.load(name, read_assignments(changes or []), encoding=encoding)


def read_times(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError as fault:
        raise InputError(f"--times must be numbers with commas between, not '{text}'.") from fault


def check_output(output: Path, problem: "Problem", *inputs: Path | None) -> None:
    """Before the work, so that none is wasted."""
    from kacflow.files.formats import check_destination

    check_destination(output, [*problem.files, *filter(None, inputs)])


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
    pairs = [text.partition("=") for text in names or []]
    if not all(all(pair) for pair in pairs):
        raise InputError("--name must read OURS=THEIRS, as in u=a.")
    theirs, factors = (
        {ours: theirs for ours, _, theirs in pairs},
        map(_parse_scales, (scale, at_scale)),
    )
    return kacflow.Hints(
        theirs, axes, centring, encoding, sheet, next(factors), next(factors), time_origin
    )


def _parse_scales(texts: list[str] | None) -> dict[str, float]:
    factors = {}
    for text in ",".join(texts).split(",") if texts else ():
        name, _, amount = text.partition("=")
        above, slash, below = amount.partition("/")
        try:
            factors[name.strip()] = float(above) / float(below if slash else 1)
        except (ValueError, ZeroDivisionError):
            raise InputError(
                f"A scale must read NAME=FACTOR, as in x=0.001 or t=1/60, and is '{text}'."
            ) from None
    return factors


@contextmanager
def print_input_warnings() -> Iterator[None]:
    """What was assumed of a file goes to standard error, once."""
    shown, usual = set[str](), warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if category is not InputWarning:
            usual(message, category, *rest, **named)
        elif str(message) not in shown:
            shown.add(str(message))
            print(f"kacflow: {message}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=InputWarning):
        warnings.showwarning = show
        yield


def init_distributed(coordinator: str | None, processes: int | None, process: int | None) -> bool:
    """Whether this is the process that writes and speaks."""
    if coordinator is None:
        if (processes, process) != (None, None):
            raise InputError("Several processes need a --coordinator to meet at.")
        return True
    from kacflow import devices

    devices.join(coordinator, processes, process)
    return devices.is_main_process()
