"""Finding a table's separator and header, from its first lines."""

import csv
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from kacflow.defaults import files as defaults
from kacflow.files.columns import UNIT_PATTERN, match_names
from kacflow.files.tables.comsol import SETTINGS_PATTERN
from kacflow.files.tables.numerals import CellKind, read_cell

SPACES = " "
_SEPARATORS = ("\t", ";", ",", "|", SPACES)
_SAMPLE_CHARACTERS = 2**17 - 1
_COMMENT_MARK = re.compile(r" *(?:[#%]+(?![#%,;|\t]) *)?")
# One name, with any unit in brackets, and COMSOL's "@ t=0.1".
_SPACED_NAME = re.compile(rf'"[^"]*"|\S+(?: (?:{UNIT_PATTERN}))?(?: @ {SETTINGS_PATTERN})?')


@dataclass(frozen=True, eq=False)
class TableLayout:
    """One way to split a table's first rows into cells, and the header that it gives."""

    rows: list[list[str]]  # the first few
    expected: Collection[str]
    separator: str = ""

    @classmethod
    def sniff(cls, lines: list[str], expected: Collection[str]) -> "TableLayout":
        """Return the layout that finds the most expected names, and then the most numbers."""
        sample = [
            _COMMENT_MARK.sub("", line[:_SAMPLE_CHARACTERS], 1)
            for line in lines[: defaults.LAYOUT_ROWS]
        ]
        return max(
            (cls([_split(line, s) for line in sample], expected, s) for s in _SEPARATORS),
            key=cls._score,
        )

    @cached_property
    def _counts(self) -> list[tuple[int, int]]:
        """For each row, how many cells are numbers or timestamps, and how many are not gaps."""
        kinds = ([read_cell(cell)[0] for cell in row[:100]] for row in self.rows)
        return [
            (sum(k > CellKind.TEXT for k in row), sum(k > CellKind.MISSING for k in row))
            for row in kinds
        ]

    @cached_property
    def _data_rows(self) -> list[int]:
        """The indices of the rows that are mostly numbers."""
        return [i for i, (numbers, filled) in enumerate(self._counts) if 0 < numbers >= filled / 2]

    @cached_property
    def _width(self) -> int:
        """The median number of cells in a row of data."""
        widths = sorted(len(self.rows[index]) for index in self._data_rows)
        return widths[len(widths) // 2] if widths else 0

    @cached_property
    def _header(self) -> tuple[int, int | None]:
        """The header's count of expected names, and its row: with none, the last of words."""
        counts = self._counts
        last = max((i for i, (numbers, _) in enumerate(counts) if numbers), default=0)
        words = [i for i in range(last) if counts[i][1] and i not in self._data_rows]
        matches = {i: len(match_names(self.expected, self.rows[i])) for i in words or range(last)}
        if max_matches := max(matches.values(), default=0):
            best = (i for i in matches if matches[i] == max_matches)
            return max_matches, max(best, key=lambda i: counts[i][1] - counts[i][0])
        first = next((i for i in self._data_rows if len(self.rows[i]) >= self._width), last)
        return 0, max(
            (i for i in words if i < first and len(self.rows[i]) >= self._width - 1),
            key=lambda i: (not counts[i][0], i),
            default=None,
        )

    def _score(self) -> tuple[int, bool, float, bool]:
        """Rank by expected names, rows that fit the header, numbers, and having a header."""
        matches, header = self._header
        below = self._counts[(-1 if header is None else header) + 1 :]
        filled_cells = sum(filled for _, filled in below)
        numeric_fraction = sum(numbers for numbers, _ in below) / max(filled_cells, 1)
        numeric_fraction *= 1 if self._width > 1 else 0.9  # any separator gives one column
        rows = self.rows[self.first_data_row :] if matches else []
        fitting = sum(len(row) <= len(self.names) for row in rows) > len(rows) / 2
        return matches, fitting, round(numeric_fraction, 1), header is not None

    @property
    def matches(self) -> int:
        """How many of the expected names the header has."""
        return self._header[0]

    @property
    def first_data_row(self) -> int | None:
        """The index of the first row below the header, or None if there are no data."""
        header = self._header[1]
        if header is None:
            return next((i for i in self._data_rows if len(self.rows[i]) >= self._width), None)
        return header + 1

    @cached_property
    def names(self) -> list[str]:
        """The headings. A table with no header has the names 1, 2, 3 and so on."""
        if (header := self._header[1]) is None:
            return [str(n + 1) for n in range(self._width)]
        return [name.strip() for name in self.rows[header]]


def _split(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return [cell.strip('"') for cell in _SPACED_NAME.findall(line)]
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
