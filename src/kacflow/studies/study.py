"""What every study returns, and how it is saved as a page and a table."""

import base64
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kacflow.errors import InputError
from kacflow.files.atomic import atomic_write, check_not_inputs, check_writable
from kacflow.files.tables.table import append_rows
from kacflow.problem.language.expressions import stated_texts
from kacflow.problem.problem import Problem
from kacflow.studies.findings import Findings

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# Yields each plot after its caption. It runs only for a page, so it may import Matplotlib late.
DrawPlots = Callable[[], Iterable[tuple[str, "Figure"]]]


class Study(dict[str, Any]):
    """The result of `fit`, `optimize` or `sensitivity`: a dictionary of what `--json` prints.

    Printing it gives the command's text. If the study has no answer, `failure` says why.
    """

    def __init__(
        self,
        summary: dict[str, Any],
        problem: Problem,
        findings: Findings,
        cases: Mapping[str, np.ndarray],
        draw: DrawPlots,
        sources: Iterable[Path] = (),
    ) -> None:
        """Take the keys, the table's columns (cases,), and the files that saving must spare."""
        super().__init__(as_plain(summary))
        self._problem, self._findings, self._cases, self._draw = problem, findings, cases, draw
        self._sources = (*problem.files, *sources)

    def __str__(self) -> str:
        return str(self._findings)

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each case, with its inputs, its outputs and their errors, in physical units."""
        import pandas as pd  # slow to import, and seldom needed

        return pd.DataFrame(self._cases)

    def save(self, page: str | Path) -> None:
        """Write the page, which needs no other file, and beside it the table as CSV.

        Args:
            page: A file named `NAME.html`. The table is `NAME.csv`.

        Raises:
            InputError: If the suffix is another, either file is one that the study read, or the
                table exists without its page.
        """
        check_destination(page := Path(page), self._sources)
        with atomic_write(page) as page_draft, atomic_write(table_beside(page)) as table_draft:
            page_draft.write_bytes(self._render())
            append_rows(table_draft, self._cases)

    def _render(self) -> bytes:
        from kacflow.report.panels import as_png
        from kacflow.report.templates import problem_entries, render

        problem = self._problem
        texts = enumerate(stated_texts(problem.equations), 1)
        equations = {f"equation {number}": text for number, text in texts}
        return render(
            "study.html",
            findings=self._findings,
            sentences=[*filter(None, [self.get("failure")]), *self._findings.sentences],
            plots=[(text, base64.b64encode(as_png(plot)).decode()) for text, plot in self._draw()],
            entries=equations | problem_entries(problem, with_boundary=True),
        )


def as_plain(value: Any) -> Any:
    """Return data as JSON holds it. A number that is not finite is None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table_beside(page: Path) -> Path:
    """Return the path of the table that goes with a page."""
    return page.with_suffix(".csv")


def check_destination(page: Path, sources: Iterable[Path]) -> None:
    """Raise `InputError` unless a study can be saved at `page`, and leave `sources` intact."""
    if page.suffix.lower() != ".html" or page.is_dir() or table_beside(page).is_dir():
        raise InputError(f"Cannot write {page}: a study's output must be a file named *.html.")
    check_not_inputs([page, table_beside(page)], sources)
    if (table := table_beside(page)).exists() and not page.exists():
        raise InputError(
            f"Cannot write {page}: its table would replace {table}, which has no page and so is no "
            "earlier study's. Choose another name, or remove that file."
        )
    check_writable(page)
