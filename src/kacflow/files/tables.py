"""Tables of numbers, as loggers and spreadsheets save them."""

import io
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.columns import Columns
from kacflow.files.layout import GAPS, NUMBER, SPACES, Layout
from kacflow.files.text import decoded, read_bytes

_MAYBE_THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"
_AT_A_TIME = re.compile(r"(.*?) @ t=([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?: s)?")
_SPARE_COLUMNS = 4  # for separators at the ends of lines


def read_table(path: Path, wanted: Collection[str] = ()) -> Columns:
    """Titles, units, empty rows and gaps are allowed. `wanted` names help to find the header."""
    import pandas as pd  # slow to import, and seldom needed

    content = read_bytes(path, limits.TABLE_FILE_BYTES)
    rows = max(content.count(b"\n"), content.count(b"\r"))
    _check_size(path, 1, rows + max(map(content.count, (b";", b"\t", b"|", b","))) // 2, rows)
    lines = decoded(content, path).split("\n")
    layout = Layout.of(lines, wanted)
    if layout.first is None:
        raise InputError(f"{path} has no rows of numbers.")
    kept = [
        i
        for i in range(layout.first, len(lines))
        if lines[i].strip()[:1] not in ("", "%") and not lines[i].startswith("# ")
    ]
    width = len(layout.names) + _SPARE_COLUMNS
    _check_size(path, len(layout.names), len(kept) * len(layout.names), len(kept))
    numbered = (" " if layout.separator == SPACES else layout.separator).join(
        map(str, range(width))
    )
    stream = io.StringIO("\n".join([numbered, *(lines[i] for i in kept)]))
    try:
        cells = pd.read_csv(
            stream,
            sep=layout.separator,
            header=None,
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as fault:
        raise InputError(f"{path} has rows with more cells than its header: {fault}") from fault
    if len(cells) != len(kept) + 1:
        raise InputError(f"{path} has a quoted cell that runs over the end of its line.")
    used = [i for i in range(width) if i < len(layout.names) or cells[i][1:].fillna("").any()]
    width = len(used)
    flat = pd.Series(cells[used].to_numpy()[1:].ravel(), dtype=object).fillna("").str.strip()
    flat = flat.mask(flat.str.lower().isin(GAPS), "")
    plain = _with_decimal_points(flat.str.replace("−", "-"), path)
    # NumPy converts them, since it rounds correctly.
    values = np.where(pd.to_numeric(plain, errors="coerce").notna(), plain, "nan").astype(float)
    return _columns(
        path,
        layout.names,
        flat.to_numpy().reshape(-1, width),
        values.reshape(-1, width),
        np.array(kept) + 1,
    )


def _check_size(path: Path, columns: int, cells: int, rows: int) -> None:
    if columns > limits.TABLE_COLUMNS or cells > limits.TABLE_CELLS or rows > limits.TABLE_ROWS:
        raise InputError(
            f"{path} is past the limit of {limits.TABLE_ROWS} rows, {limits.TABLE_COLUMNS} columns "
            f"or {limits.TABLE_CELLS} cells."
        )


def _columns(
    path: Path, names: list[str], texts: np.ndarray, values: np.ndarray, lines: np.ndarray
) -> Columns:
    used = ~np.isnan(values).all(axis=1)  # the rest are units, footers, or empty
    worded = np.isnan(values) & (texts != "")
    if (
        len(used) > 2
        and (worded[0] & ~worded[1:].any(axis=0)).any()
        and set(texts[0][~worded[0]]) <= {"1", ""}
    ):
        used[0] = False  # units, of which one is "1"
    if len(names) == 1 or any(text[:1] == "#" for text in texts[~used, 0] if text.endswith("!")):
        # Here such a row is a missing value, and dropping it would shift the rest.
        used |= np.maximum.accumulate(used) & np.maximum.accumulate(used[::-1])[::-1]
    texts, values, lines = texts[used], values[used], lines[used]
    if (beyond := (texts[:, len(names) :] != "").any(axis=1)).any():
        raise InputError(
            f"{path}, line {lines[beyond.argmax()]}: there are more cells than in the header. Is "
            "the comma both the separator and the decimal mark?"
        )
    arrays, words = dict[str, np.ndarray](), dict[str, np.ndarray]()
    for name, own, text in zip(names, values.T, texts.T, strict=False):
        if name in arrays:
            raise InputError(f"{path} has two columns named '{name}'.")
        if name:
            arrays[name] = own
            words |= {name: text} if (np.isnan(own) & (text != "")).any() else {}
    return _one_time_a_row(Columns(str(path), arrays, lines, words))


def _one_time_a_row(table: Columns) -> Columns:
    """COMSOL gives each time a column of its own."""
    timed: dict[str, dict[float, np.ndarray]] = {}
    plain = {}
    for name, values in table.arrays.items():
        if (match := _AT_A_TIME.fullmatch(name)) and name not in table.words:
            timed.setdefault(match[1], {})[float(match[2])] = values
        else:
            plain[name] = values
    if not timed or table.lines is None:
        return table
    times, count = sorted(set().union(*timed.values())), len(table.lines)
    if len(times) * count * (len(plain) + len(timed)) > 4 * limits.TABLE_CELLS:
        raise InputError(f"{table.origin} is past the limit of {limits.TABLE_CELLS} cells.")
    arrays = {name: np.tile(values, len(times)) for name, values in plain.items()}
    arrays["t"], gap = np.repeat(times, count), np.full(count, np.nan)
    arrays |= {n: np.concatenate([at.get(t, gap) for t in times]) for n, at in timed.items()}
    words = {name: np.tile(text, len(times)) for name, text in table.words.items()}
    return Columns(table.origin, arrays, np.tile(table.lines, len(times)), words)


def _with_decimal_points(cells: Any, path: Path) -> Any:
    """The cells with no marks between thousands, and a point for the decimal mark."""
    marked = cells[cells.str.contains("[,'\u00a0\u202f]")]
    marked = marked[marked.str.fullmatch(NUMBER.pattern)]
    if marked.empty:
        return cells
    commas = marked[marked.str.contains(",", regex=False)]
    points = cells[cells.str.fullmatch(r"[-+]?[\d,]*\.\d+(?:[eE][-+]?\d+)?")]
    thousands = commas.str.fullmatch(_MAYBE_THOUSANDS).all()
    if thousands and points.empty and not commas.empty:
        raise InputError(
            f"In {path}, the comma in '{commas.iloc[0]}' may mark thousands or decimals. Save the "
            "table with decimal points."
        )
    grouped = commas.str.contains(".", regex=False).any()
    if not thousands and not points.empty and not grouped:
        raise InputError(
            f"{path} has both decimal commas and decimal points, as in '{commas.iloc[0]}' and "
            f"'{points.iloc[0]}'."
        )
    marks = str.maketrans(",", ".", "'\u00a0\u202f" + ("," if thousands else "." * int(grouped)))
    return cells.mask(cells.str.fullmatch(NUMBER.pattern), cells.str.translate(marks))


def append_rows(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """A new file gets a header."""
    import pandas as pd

    def as_text(cell: str) -> str:
        """A spreadsheet would run a cell that starts like a formula."""
        return f"'{cell}" if cell[:1] in tuple("=+-@\t\r") and not NUMBER.fullmatch(cell) else cell

    frame = {
        as_text(name): list(map(as_text, values)) if values.dtype == object else 1 * values
        for name, values in columns.items()
    }
    pd.DataFrame(frame).to_csv(path, mode="a", header=not path.exists(), index=False, na_rep="NaN")
