"""The cells below a table's header, and telling its data from its units, comments and footers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kacflow import limits
from kacflow.defaults import files as defaults
from kacflow.errors import InputError
from kacflow.files.columns import match_names
from kacflow.files.dimensions import SAMPLE_DIM
from kacflow.files.tables.comsol import rejoin_headings
from kacflow.files.tables.layout import SPACES, TableLayout
from kacflow.files.tables.numerals import CellKind, read_cells

_ERROR_CELL = re.compile(r"#[A-Z/0]+[!?]|[-+]?inf(?:inity)?|#?n/?a|-?nan|null", re.IGNORECASE)
_AMOUNT = re.compile(r"(?<![^\s(<>~≈$])[-+−]?\d+(?![/^\d])")  # as in "about 5", and not in "1/s"
_TOTAL = re.compile(r"(?:grand )?(?:totals?|sum):?", re.IGNORECASE)


def check_size(source: object, rows: int, columns: int, cells: int) -> None:
    """Raise `InputError` if a table has more rows, columns or cells than the limits allow."""
    if columns > limits.TABLE_COLUMNS or cells > limits.TABLE_CELLS or rows > limits.TABLE_ROWS:
        raise InputError(
            f"{source} is past the limit of {limits.TABLE_ROWS} rows, {limits.TABLE_COLUMNS} "
            f"columns or {limits.TABLE_CELLS} cells."
        )


@dataclass(frozen=True, eq=False)
class TableRows:
    """The rows below a table's header: each cell's text, its `CellKind` and its value."""

    source: str
    layout: TableLayout
    headings: list[str]
    line_numbers: np.ndarray  # (rows,): where each is in its file
    cells: np.ndarray  # (rows, columns), and so are the next two
    kinds: np.ndarray
    values: np.ndarray

    @classmethod
    def from_cells(
        cls, source: str, layout: TableLayout, rows: Iterable[tuple[int, list[str]]]
    ) -> "TableRows":
        """Parse each row's line number and cells, without empty rows or repeats of the header."""
        if layout.first_data_row is None:
            raise InputError(f"{source} has no rows of numbers.")
        headings = rejoin_headings(layout.names)
        width, lines, flat = len(headings), [], []
        for line, row in rows:
            if not "".join(row).strip() or row == layout.names:
                continue
            if beyond := "".join(row[width:]).strip():
                if _is_comment(row[0]):
                    continue
                raise InputError(
                    f"{source}, line {line}: there are more cells than in the header, as in "
                    f"'{beyond[:40]}'. Is the comma both the separator and the decimal mark?"
                )
            lines.append(line)
            flat += row[:width] + [""] * (width - len(row))
        cells = np.array(flat, object).reshape(len(lines), width)
        return cls(source, layout, headings, np.array(lines, int), cells, *read_cells(cells))

    def __getitem__(self, rows: np.ndarray) -> "TableRows":
        parts = (self.line_numbers[rows], self.cells[rows], self.kinds[rows], self.values[rows])
        return TableRows(self.source, self.layout, self.headings, *parts)

    def data_and_units(self) -> tuple["TableRows", list[str]]:
        """Return the rows of data, and each column's entry in any row of units above them."""
        rows = self[~self._comment_mask()]
        numbered = np.count_nonzero(rows.kinds > CellKind.TEXT, axis=1) > 0
        numbered[:1] &= not (has_units := rows._starts_with_units())
        if not numbered.any():
            raise InputError(f"{self.source} has no rows of numbers.")
        numeric = np.count_nonzero(rows.kinds[numbered] > CellKind.TEXT, axis=0) > 0
        first, last = np.flatnonzero(numbered)[[0, -1]]
        used = numbered.copy()
        for row in np.flatnonzero(~numbered)[has_units:]:
            footer = row > last and not (
                used[row - 1] and np.ptp(rows.line_numbers[row - 1 : row + 1]) == 1
            )
            used[row] = not footer and rows._is_failed_data_row(row, numeric, first < row < last)
        over = rows.cells[:first][~used[:first]]
        units = [cell.strip() for cell in over[0]] if len(over) else [""] * len(self.headings)
        rows = rows[used]
        rows._check_no_totals()
        rows._check_no_short_rows(numeric)
        return rows, units

    def _is_failed_data_row(self, row: int, numeric: np.ndarray, among_data: bool) -> bool:
        """Return whether a row with no number is data. Dropping it would hide a bad reading."""
        cells = [cell.strip() for cell in self.cells[row]]
        amounts = [cell for cell, is_number in zip(cells, numeric, strict=True) if is_number]
        labels = [cells[i] for i in np.flatnonzero(~numeric & (self.kinds[row] == CellKind.TEXT))]
        if any(_ERROR_CELL.fullmatch(c) or (_AMOUNT.search(c) and ":" not in c) for c in amounts):
            return True
        if among_data:
            return len(cells) == 1 or bool(labels) or any(cells[1:])  # or else it is a subtitle
        return any(label[0] not in "([" for label in labels)

    def _comment_mask(self) -> np.ndarray:
        """Mark the rows that are comments. In a column of labels, `# 3` by a number is not one."""
        marked = np.array([_is_comment(cell) for cell in self.cells[:, 0]], bool)
        labels = not (self.kinds[~marked, 0] > CellKind.TEXT).any()
        return marked & ~(labels & (self.kinds > CellKind.TEXT).any(axis=1))

    def _starts_with_units(self) -> bool:
        """Return whether the first row is units, although one of them is the number 1."""
        if len(self.line_numbers) < 2 or set(self.cells[0, self.kinds[0] > CellKind.TEXT]) != {"1"}:
            return False
        worded = self.kinds == CellKind.TEXT
        names = set(self.layout.expected) - {SAMPLE_DIM}
        alone = np.flatnonzero(worded[0] & ~worded[1:].any(axis=0))
        return any(
            match_names(names, [self.headings[i]]) and not _ERROR_CELL.fullmatch(self.cells[0, i])
            for i in alone
        )

    def _check_no_totals(self) -> None:
        if len(self.line_numbers) > 2 and any(
            _TOTAL.fullmatch(cell.strip()) for cell in self.cells[-1]
        ):
            with np.errstate(all="ignore"):
                sums = np.nansum(self.values[:-1], axis=0)
                are_totals = np.isclose(sums, self.values[-1], defaults.TOTALS_RTOL, 0)
            if are_totals.any():
                raise InputError(
                    f"{self.source}, line {self.line_numbers[-1]}: this row has totals. Delete it."
                )

    def _check_no_short_rows(self, numeric: np.ndarray) -> None:
        """Refuse a short row between spaces, where nothing shows which cell is empty."""
        short = (self.cells[:, numeric] == "").any(axis=1)
        if self.layout.separator == SPACES and short.any():
            raise InputError(
                f"{self.source}, line {self.line_numbers[short.argmax()]}: there are fewer cells "
                f"than in the header, {' '.join(self.headings[:8])}. Write NA for one that is "
                "missing."
            )


def _is_comment(cell: str) -> bool:
    return cell.lstrip().startswith(("%", "# ", "```"))
