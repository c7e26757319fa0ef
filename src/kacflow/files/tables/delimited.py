"""The cells of a table in a text file."""

import csv
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.tables.layout import SPACES, TableLayout
from kacflow.files.tables.rows import TableRows, check_size
from kacflow.files.text import read_text

_SPACED_CELL = re.compile(r'"[^"]*"|\S+')
_SPACED_TIMESTAMP = re.compile(r'"[^"]*"|[-/.\d]{8,10} \d\d?:\d\d\S*|\S+')


def read_delimited(path: Path, expected: Collection[str], encoding: str | None) -> TableRows:
    """Split a text file into cells, with whichever separator finds the `expected` names."""
    text = read_text(path, limits.TABLE_FILE_BYTES, encoding)
    count = text.count("\n")
    check_size(path, count, 1, count + max(map(text.count, ";\t|,")) // 2)
    lines = text.split("\n")
    if max(map(len, lines)) > limits.TABLE_LINE_CHARACTERS:
        raise InputError(
            f"{path} has a line past the limit of {limits.TABLE_LINE_CHARACTERS} characters."
        )
    layout = TableLayout.sniff(lines, expected)
    check_size(
        path, count, len(layout.names), (count - (layout.first_data_row or 0)) * len(layout.names)
    )
    rows = (
        _whitespace_rows(lines, layout)
        if layout.separator == SPACES
        else _csv_rows(path, lines, layout)
    )
    return TableRows.from_cells(str(path), layout, rows)


def _whitespace_rows(lines: list[str], layout: TableLayout) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number and cells. A date and its time are one cell, if they must be."""
    width = len(layout.names)
    for number, line in enumerate(lines[layout.first_data_row :], (layout.first_data_row or 0) + 1):
        cells = _SPACED_CELL.findall(line)
        if line.lstrip()[:1] not in ("%", "#") or line.lstrip()[1:2].isupper():  # as in #N/A
            cells = _SPACED_TIMESTAMP.findall(line) if len(cells) > width else cells
            yield number, [cell.strip('"') for cell in cells]


def _csv_rows(path: Path, lines: list[str], layout: TableLayout) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and its cells. A quoted cell may span lines."""

    def reader(chunk: list[str], strict: bool) -> "csv.Reader":  # type: ignore[name-defined]
        ended = (line + "\n" for line in chunk)
        return csv.reader(ended, delimiter=layout.separator, skipinitialspace=True, strict=strict)

    start = first = layout.first_data_row or 0
    rows = reader(lines[first:], strict=False)
    try:
        for row in rows:
            end = first + rows.line_num
            if end - start > 1:  # a stray quote would swallow the rows below it
                next(reader(lines[start:end], strict=True))
            yield start + 1, row
            start = end
    except csv.Error as fault:
        raise InputError(
            f"{path}, line {start + 1}: a quote is not closed, or a cell is too long ({fault})."
        ) from fault
