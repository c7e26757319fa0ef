"""Tables of numbers, as loggers and spreadsheets save them."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from kacflow.errors import InputError
from kacflow.files.columns import Columns, Metadata, split_unit, unused_name
from kacflow.files.naming import Hints, aliases_of
from kacflow.files.tables import comsol
from kacflow.files.tables.delimited import read_delimited
from kacflow.files.tables.numerals import NA_VALUES, CellKind, NumericColumn, read_cell
from kacflow.files.tables.rows import TableRows
from kacflow.files.tables.workbooks import read_sheet


def read_table(path: Path, expected: Collection[str] = (), hints: Hints | None = None) -> Columns:
    """Read a table in a text file, which may have titles, units, empty rows and gaps.

    The `expected` names help to find the header.
    """
    hints = hints or Hints()
    return _to_columns(read_delimited(path, _spellings(expected, hints), hints.encoding))


def read_workbook(path: Path, expected: Collection[str], hints: Hints) -> Columns:
    """Read a table in an Excel workbook, as `read_table` reads one in text."""
    return _to_columns(read_sheet(path, _spellings(expected, hints), hints.sheet))


def _spellings(expected: Collection[str], hints: Hints) -> list[str]:
    """Return every heading that could stand for one of the `expected` names."""
    return [*(alias for name in expected for alias in aliases_of(name)), *hints.names.values()]


def _to_columns(rows: TableRows) -> Columns:
    titles = rows.layout.rows[: rows.layout.first_data_row]
    columns = _parse_columns(*rows.data_and_units())
    return comsol.stack_cases(comsol.with_length_unit(columns, titles))


def _parse_columns(rows: TableRows, units: list[str]) -> Columns:
    """Parse each column. One that is not numeric keeps its error until it is used."""
    worded = (rows.kinds == CellKind.TEXT).any(axis=0)
    in_table = frozenset(np.unique(rows.kinds[:, ~worded]).tolist())
    arrays, metadata = dict[str, np.ndarray](), dict[str, Metadata]()
    for index, (heading, below) in enumerate(zip(rows.headings, units, strict=True)):
        cells, kinds = rows.cells[:, index], rows.kinds[:, index]
        if not heading and not any(map(str.strip, cells)):
            continue
        name = heading or unused_name(f"column {index + 1}", rows.headings)
        if name in arrays:
            raise InputError(f"{rows.source} has two columns named '{name}'.")
        unit = split_unit(heading)[1]
        if not unit and below.lower() not in NA_VALUES:
            unit = split_unit(below)[1] if below[0] in "([" else below
            heading = f"{heading} ({unit})"
        numerals = NumericColumn(cells, kinds, rows.values[:, index], in_table)
        fault = ""
        if error := numerals.first_error():
            row, why = error
            cell = cells[row].strip()[:60]
            fault = f"{rows.source}, line {rows.line_numbers[row]}: '{cell}' under '{name}' {why}"
        arrays[name] = numerals.numbers()
        optional = not heading or bool(np.isnan(arrays[name]).all())
        metadata[name] = Metadata(heading, unit, numerals.output_cells(), fault, optional)
    return Columns(rows.source, arrays, rows.line_numbers, metadata)


def append_rows(
    path: Path, columns: Mapping[str, np.ndarray], headings: list[str] | None = None
) -> None:
    """Append rows to a CSV file. A new file gets a header: `headings`, or the columns' names."""
    import pandas as pd  # slow to import, and seldom needed

    data = {
        name: list(map(_escape_formula, values)) if values.dtype.kind in "OU" else 1 * values
        for name, values in columns.items()
    }
    header = not path.exists() and list(map(_escape_formula, headings or columns))
    pd.DataFrame(data).to_csv(path, mode="a", header=header, index=False, na_rep="NaN")


def _escape_formula(cell: str) -> str:
    """Put a quote before text that a spreadsheet would run as a formula."""
    risky = cell[:1] in ("\t", "\r") or cell.lstrip()[:1] in tuple("=+-@")
    return f"'{cell}" if risky and read_cell(cell)[0] == CellKind.TEXT else cell
