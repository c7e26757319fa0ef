"""The cells of a table in an Excel workbook. A formula gives its saved value, and is not run."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Collection
from datetime import timedelta
from pathlib import Path
from typing import Any

from kacflow import limits
from kacflow.defaults import files as defaults
from kacflow.errors import InputError, suggest
from kacflow.files.lazy import wrap_read_errors
from kacflow.files.tables.layout import TableLayout
from kacflow.files.tables.rows import TableRows, check_size
from kacflow.files.text import read_bytes

_CELL = re.compile(rb"""<(?:\w+:)?c\s(?:[^<>]*?\s)?r=["']([A-Za-z]+)(\d+)["'][^<>]*(?<!/)>""")
_ROW = re.compile(rb"""<(?:\w+:)?row\s(?:[^<>]*?\s)?r=["'](\d+)["'][^<>]*(?<!/)>""")
_SHARED_STRING = re.compile(rb"""t=["']s["'][^<>]*>\s*<(?:\w+:)?v>(\d{1,9})<""")


def read_sheet(path: Path, expected: Collection[str], sheet: str | None) -> TableRows:
    """Read the `sheet` of that name, or else the one whose header has most `expected` names."""
    content = read_bytes(path, limits.TABLE_FILE_BYTES)
    with wrap_read_errors(path, "Excel workbook"):
        _check_unpacked_size(path, content)
        sheets = _sheets(path, content, sheet)
    layouts = {
        name: TableLayout([_texts(row) for row in rows[: defaults.LAYOUT_ROWS]], expected)
        for name, (_, rows) in sheets.items()
    }
    ranks = {
        name: (layout.matches, layout.first_data_row is not None)
        for name, layout in layouts.items()
    }
    best = [name for name in ranks if ranks[name] == max(ranks.values())]
    if not best or layouts[best[0]].first_data_row is None:
        raise InputError(f"{path} has no rows of numbers.")
    if len(best) > 1:
        raise InputError(
            f"{path} has a table in each of the sheets {', '.join(best)}. Name one with --sheet, "
            "or with `sheet` in a problem file and in Hints."
        )
    layout, (top, rows) = layouts[best[0]], sheets[best[0]]
    numbered = list(enumerate(rows, top + 1))[layout.first_data_row :]
    source = f"{path}, sheet {best[0]}" if len(sheets) > 1 or sheet else str(path)
    return TableRows.from_cells(source, layout, ((line, _texts(row)) for line, row in numbered))


def _sheets(path: Path, content: bytes, asked: str | None) -> dict[str, tuple[int, list[Any]]]:
    """Return each sheet's first row index and its rows. A hidden sheet must be asked for."""
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        if asked is not None and asked not in book.sheet_names:
            raise InputError(f"{path} has no sheet '{asked}'. {suggest(asked, book.sheet_names)}")
        shown = [
            one.name
            for one in book.sheets_metadata
            if one.visible == calamine.SheetVisibleEnum.Visible
            and one.typ == calamine.SheetTypeEnum.WorkSheet
        ]
        names = shown if asked is None else [asked]
        sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        return {s.name: (s.start[0], s.to_python(preserve_errors=True)) for s in sheets if s.start}
    except (Exception, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as panic:  # Rust's own, which is no Exception
        raise ValueError(panic) from panic


def _check_unpacked_size(path: Path, content: bytes) -> None:
    """Refuse a workbook that would take too much memory, before the library opens it.

    The library fills a sheet's whole rectangle, and copies a shared text for each use.
    """
    archive = zipfile.ZipFile(io.BytesIO(content))
    too_large = InputError(
        f"{path} is past the limit of {limits.WORKBOOK_BYTES // 2**20} MiB when it is unpacked."
    )
    if sum(entry.file_size for entry in archive.infolist()) > limits.WORKBOOK_BYTES:
        raise too_large
    if not any(name.endswith("workbook.xml") for name in archive.namelist()):
        raise ValueError("it has no sheets")
    cells, lengths, uses = 0, list[int](), Counter[bytes]()
    for entry in archive.infolist():
        xml = archive.read(entry)
        if b"sheetData" in xml:
            check_size(path, 0, 0, xml.count(b"c>"))
            rows, columns = _extent(xml)
            check_size(path, rows, columns, cells := cells + rows * columns)
            uses.update(_SHARED_STRING.findall(xml))
        if entry.filename.lower().endswith("sharedstrings.xml"):
            lengths = list(map(len, re.split(rb"</(?:\w+:)?si>", xml)))
    copied = sum(n * lengths[int(i)] for i, n in uses.items() if int(i) < len(lengths))
    if copied > limits.WORKBOOK_BYTES:
        raise too_large


def _extent(xml: bytes) -> tuple[int, int]:
    """Return the last row and the last column of a sheet that have a value."""
    rows, columns, count = 0, 0, 0
    letters = set[bytes]()
    for cell in _CELL.finditer(xml):
        letters.add(cell[1])
        rows, count = max(rows, int(cell[2])), count + 1
    for name in letters:
        digits = reversed(name.upper())
        columns = max(columns, sum((digit - 64) * 26**i for i, digit in enumerate(digits)))
    if count < len(re.findall(rb"</(?:\w+:)?c>", xml)):  # a cell need not say where it is
        parts = re.split(rb"</(?:\w+:)?row>", xml)
        rows = max(rows, len(parts), *map(int, _ROW.findall(xml)))
        columns += max(len(re.findall(rb"<(?:\w+:)?c[\s>/]", part)) for part in parts)
    return rows, columns


def _texts(row: list[Any]) -> list[str]:
    """Return a row's cells as a text file would have them, without the empty ones at the end."""
    cells = list(map(_text, row))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e21 else repr(value)
    if isinstance(value, timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".removesuffix(".000000")
    return str(getattr(value, "value", value))  # an error, such as #DIV/0!, has a `value`
