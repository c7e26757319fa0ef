"""Tables of numbers, as loggers and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.atomic import staged
from kacflow.files.columns import Columns, match_name
from kacflow.files.text import read_text

_SPACES = r"\s+"
_SEPARATORS = ("\t", ";", ",", "|", _SPACES)
_GAPS = ("", "-", "--", "---", "?", "na", "n/a", "#n/a", "nan", "null", "none")
_NUMBER = re.compile(r"[-+−]?(\d[\d.,'\u00a0\u202f]*|[.,]\d+)([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"
_SAMPLE_LINES = 300


def read_table(path: Path, wanted: Collection[str] = ()) -> Columns:
    """Titles, units, empty rows and gaps are allowed. `wanted` names help to find the header.

    A table with no header has the names 1, 2, 3.
    """
    import pandas as pd  # slow to import, and seldom needed

    lines = read_text(path, limits.TABLE_FILE_BYTES).split("\n")
    separator = max(
        _SEPARATORS, key=lambda s: _fitness([_split(line, s) for line in lines[:_SAMPLE_LINES]])
    )
    rows = [_split(line, separator) for line in lines[:_SAMPLE_LINES]]
    header, first = _header(rows, wanted, path)
    if len(header) > limits.TABLE_COLUMNS:
        raise InputError(f"{path} has more columns than the limit of {limits.TABLE_COLUMNS}.")
    kept = [i for i in range(first, len(lines)) if lines[i].strip()[:1] not in ("", "#", "%")]
    try:
        cells = pd.read_csv(
            io.StringIO(
                "\n".join([_padding(len(header) + 4, separator), *(lines[i] for i in kept)])
            ),
            sep=separator,
            dtype=str,
            keep_default_na=False,
            skipinitialspace=separator != _SPACES,
            index_col=False,
        )
    except pd.errors.ParserError as fault:
        raise InputError(f"{path} has rows with more cells than its header: {fault}") from fault
    if len(cells) != len(kept):
        raise InputError(f"{path} has a quoted cell that runs over the end of its line.")
    cells = cells.fillna("").apply(lambda column: column.str.strip().str.replace("−", "-"))
    cells = cells.mask(cells.apply(lambda column: column.str.lower().isin(_GAPS)), "")
    return _columns(path, header, cells, np.array(kept) + 1)


def _padding(width: int, separator: str) -> str:
    return (" " if separator == _SPACES else separator).join(map(str, range(width)))


def _split(line: str, separator: str) -> list[str]:
    line = line.lstrip("#%")[: 2**17 - 1].replace("\0", "")
    cells = (
        line.split()
        if separator == _SPACES
        else next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    )
    return [cell.strip() for cell in cells]


def _numbers_in(row: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in row)


def _is_data(row: list[str]) -> bool:
    return 0 < _numbers_in(row) >= sum(cell.lower() not in _GAPS for cell in row) / 2


def _fitness(rows: list[list[str]]) -> tuple[bool, float]:
    """Whether some row of words is as wide as the data, and the share of numbers in the data."""
    data = [row for row in rows[len(rows) // 2 :] if any(row)]
    width = max(map(len, data), default=0)
    filled = sum(cell.lower() not in _GAPS for row in data for cell in row)
    share = sum(map(_numbers_in, data)) / max(filled, 1)
    headed = any(width - 1 <= len(row) > 1 and not _is_data(row) for row in rows)
    return width > 1 and headed and share >= 0.5, share * (1 if width > 1 else 0.9)


def _header(rows: list[list[str]], wanted: Collection[str], path: Path) -> tuple[list[str], int]:
    """The names, and the first row of data."""

    def matches(index: int) -> int:
        return sum(match_name(name, set(rows[index])) is not None for name in wanted)

    data = [index for index, row in enumerate(rows) if _numbers_in(row)]
    if not data:
        raise InputError(f"{path} has no rows of numbers.")
    titles = [index for index in range(data[-1]) if any(rows[index]) and not _is_data(rows[index])]
    width = int(np.median([len(np.trim_zeros(np.array(rows[i], object) != "", "b")) for i in data]))
    wide = [index for index in titles if len(rows[index]) >= width]
    if not wide:
        first = next(index for index in data if len(rows[index]) >= width)
        return [str(number + 1) for number in range(len(rows[first]))], first
    fullest = max(map(matches, wide))
    candidates = [index for index in wide if matches(index) == fullest]
    start = next(
        (
            index
            for index in data
            if index > candidates[0] and _is_data(rows[index]) and len(rows[index]) >= width
        ),
        data[-1],
    )
    header = max(index for index in candidates if index < start) if not fullest else candidates[0]
    return rows[header], next(index for index in data if index > header)


def _columns(path: Path, header: list[str], cells: Any, lines: np.ndarray) -> Columns:
    import pandas as pd

    plain = _with_decimal_points(cells, path)
    numbers = plain.apply(pd.to_numeric, errors="coerce").notna().to_numpy()
    values = np.where(numbers, plain.to_numpy(object), "nan").astype(float)  # correctly rounded
    texts, used = cells.to_numpy(object), numbers.any(axis=1)  # the rest are footers, or empty
    if (beyond := (texts[used, len(header) :] != "").any(axis=1)).any():
        raise InputError(
            f"{path}, line {lines[used][beyond.argmax()]}: there are more cells than in the header. Is the comma both the separator and the decimal mark?"
        )
    arrays, words = {}, {}
    for index, name in enumerate(header):
        if name and name in arrays:
            raise InputError(f"{path} has two columns named '{name}'.")
        if name:
            arrays[name] = values[used, index]
            if (~numbers[used, index] & (texts[used, index] != "")).any():
                words[name] = texts[used, index]
    return Columns(str(path), arrays, lines[used], words)


def _with_decimal_points(cells: Any, path: Path) -> Any:
    """The cells with no marks between thousands, and a point for the decimal mark."""
    flat = cells.stack()
    numeric = flat[flat.str.contains("[,'\u00a0\u202f]", regex=True)]
    numeric = numeric[numeric.str.fullmatch(_NUMBER.pattern)]
    if numeric.empty:
        return cells
    commas = numeric[numeric.str.contains(",", regex=False)]
    points = flat[flat.str.fullmatch(r"[-+]?[\d,]*\.\d+(?:[eE][-+]?\d+)?")]
    thousands = commas.str.fullmatch(_MAYBE_THOUSANDS).all()
    if thousands and points.empty and not commas.empty:
        raise InputError(
            f"In {path}, the comma in '{commas.iloc[0]}' may mark thousands or decimals. Save the table with decimal points."
        )
    if not thousands and not points.str.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}").all():
        raise InputError(
            f"{path} has both decimal commas and decimal points, as in '{commas.iloc[0]}' and '{points.iloc[0]}'."
        )
    dropped = "," if thousands else "." if commas.str.contains(".", regex=False).any() else ""
    marks = str.maketrans(",", ".", f"'\u00a0\u202f{dropped}")
    return cells.apply(
        lambda column: column.mask(
            column.str.fullmatch(_NUMBER.pattern), column.str.translate(marks)
        )
    )


def write_table(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    import pandas as pd

    def as_text(cell: str) -> str:
        """A spreadsheet would run a cell that starts like a formula."""
        return f"'{cell}" if cell[:1] in tuple("=+-@\t\r") and not _NUMBER.fullmatch(cell) else cell

    frame = {
        as_text(name): list(map(as_text, values)) if values.dtype == object else values
        for name, values in columns.items()
    }
    with staged(path) as draft:
        pd.DataFrame(frame).to_csv(draft, index=False)
