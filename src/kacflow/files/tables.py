"""Tables of numbers, as loggers and spreadsheets save them."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from kacflow.errors import InputError
from kacflow.files import comsol
from kacflow.files.columns import Columns, Metadata, split_unit, unused_name
from kacflow.files.delimited import read_delimited
from kacflow.files.naming import Hints, spellings
from kacflow.files.numerals import GAPS, Kind, Numerals, read_cell
from kacflow.files.rows import Rows
from kacflow.files.workbooks import WORKBOOKS, read_sheet


def read_table(path: Path, wanted: Collection[str] = (), hints: Hints | None = None) -> Columns:
    """Titles, units, empty rows and gaps are allowed. `wanted` names help to find the header."""
    hints = hints or Hints()
    wanted = [*(spelt for name in wanted for spelt in spellings(name)), *hints.names.values()]
    if path.suffix.lower() in WORKBOOKS:
        rows = read_sheet(path, wanted, hints.sheet)
    else:
        rows = read_delimited(path, wanted, hints.encoding)
    titles = rows.layout.rows[: rows.layout.first]
    return comsol.stacked(comsol.with_length_unit(_columns(*rows.data()), titles))


def _columns(rows: Rows, units: list[str]) -> Columns:
    worded = (rows.kinds == Kind.WORD).any(axis=0)
    in_table = frozenset(np.unique(rows.kinds[:, ~worded]).tolist())
    arrays, metadata = dict[str, np.ndarray](), dict[str, Metadata]()
    for index, (heading, below) in enumerate(zip(rows.headings, units, strict=True)):
        cells, kinds = rows.cells[:, index], rows.kinds[:, index]
        if not heading and not any(map(str.strip, cells)):
            continue
        name = heading or unused_name(f"column {index + 1}", rows.headings)
        if name in arrays:
            raise InputError(f"{rows.origin} has two columns named '{name}'.")
        unit = split_unit(heading)[1]
        if not unit and below.lower() not in GAPS:
            unit = split_unit(below)[1] if below[0] in "([" else below
            heading = f"{heading} ({unit})"
        numerals, fault = Numerals(cells, kinds, rows.values[:, index], in_table), ""
        if doubt := numerals.fault():
            row, why = doubt
            cell = cells[row].strip()[:60]
            fault = f"{rows.origin}, line {rows.lines[row]}: '{cell}' under '{name}' {why}"
        arrays[name] = numerals.numbers()
        optional = not heading or bool(np.isnan(arrays[name]).all())
        metadata[name] = Metadata(heading, unit, numerals.written(), fault, optional)
    return Columns(rows.origin, arrays, rows.lines, metadata)


def append_rows(
    path: Path, columns: Mapping[str, np.ndarray], headings: list[str] | None = None
) -> None:
    """A new file gets a header: `headings`, or else the columns' names."""
    import pandas as pd  # slow to import, and seldom needed

    frame = {
        name: list(map(_as_text, values)) if values.dtype.kind in "OU" else 1 * values
        for name, values in columns.items()
    }
    header = not path.exists() and list(map(_as_text, headings or columns))
    pd.DataFrame(frame).to_csv(path, mode="a", header=header, index=False, na_rep="NaN")


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    risky = cell[:1] in ("\t", "\r") or cell.lstrip()[:1] in tuple("=+-@")
    return f"'{cell}" if risky and read_cell(cell)[0] == Kind.WORD else cell
