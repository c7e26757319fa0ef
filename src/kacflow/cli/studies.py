"""What the commands `fit`, `optimize` and `sensitivity` share."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from kacflow.cli import display, progress
from kacflow.cli.exits import exit_with_failure

if TYPE_CHECKING:
    from kacflow import Model, Study

Fixed = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Hold an input at a value, as in P=15."),
]
Page = Annotated[
    Path | None,
    Option(
        "-o",
        "--output",
        metavar="NAME.html",
        help="The page to write, with the table NAME.csv beside it. The default is a new file, "
        "RUN-COMMAND.html, in the current folder.",
    ),
]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same result.")]


def run_study(
    command: str,
    doing: str,
    verb: Callable[["Model", dict[str, Any]], "Study"],
    run: Path,
    fixed: list[str] | None,
    page: Path | None,
    as_json: bool,
    *sources: Path,
) -> None:
    """Call `verb` on a run's operator and the inputs of `--set`, and save and print its study.

    `doing` is shown meanwhile, and `sources` are other files that the study reads.
    """
    with progress.show_status("loading the libraries and opening the run") as status:
        from kacflow.problem.documents import read_assignments
        from kacflow.studies.arguments import as_operator
        from kacflow.studies.study import check_destination, table_beside

        model = as_operator(run)
        page = page or _unused_page(f"{run.resolve().name}-{command}")
        check_destination(page, [*model.problem.files, *sources])
        status.update(doing)
        study = verb(model, read_assignments(fixed or []))
        status.update("drawing the page")
        study.save(page)
    written = {"page": str(page), "table": str(table_beside(page))}
    display.show(study | written, f"{study}\nWrote {' and '.join(written.values())}.", as_json)
    if failure := study.get("failure"):
        exit_with_failure(failure)


def _unused_page(stem: str) -> Path:
    """Return a name that replaces no earlier study, and no table of the user's."""
    stems = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    free = (each for each in stems if not any(Path(each + s).exists() for s in (".html", ".csv")))
    return Path(f"{next(free)}.html")
