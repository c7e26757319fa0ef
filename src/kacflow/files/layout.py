"""Finding a table's separator and header, from its first lines."""

import csv
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from kacflow.files.columns import match_names

SPACES = r"\s+"
GAPS = ("", "-", "--", "---", "?", "na", "n/a", "#n/a", "nan", "null", "none")
NUMBER = re.compile("[-+−]?(?:\\d[\\d.,'\u00a0\u202f]*|[.,]\\d+)(?:[eE][-+]?\\d+)?")
_SEPARATORS = ("\t", ";", ",", "|", SPACES)
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 2**17 - 1
# One name, with any unit in brackets, and COMSOL's "@ t=0.1".
_SPACED_NAME = re.compile(r'"[^"]*"|\S+(?: [(\[][^)\]]*[)\]])?(?: @ \S+(?: s(?!\S))?)?')


@dataclass(frozen=True, eq=False)
class Layout:
    separator: str
    rows: list[list[str]]
    wanted: Collection[str]

    @classmethod
    def of(cls, lines: list[str], wanted: Collection[str]) -> "Layout":
        """The reading that finds the most wanted names, and then the most numbers."""
        sample = [
            line.lstrip("#% ")[:_SAMPLE_CHARACTERS].replace("\0", "")
            for line in lines[:_SAMPLE_LINES]
        ]
        return max(
            (cls(s, [_split(line, s) for line in sample], wanted) for s in _SEPARATORS),
            key=cls._fitness,
        )

    @cached_property
    def _data(self) -> list[int]:
        """Rows that are mostly numbers."""
        return [i for i, row in enumerate(self.rows) if 0 < _numbers_in(row) >= _filled(row) / 2]

    @cached_property
    def _width(self) -> int:
        widths = sorted(len(self.rows[index]) for index in self._data)
        return widths[len(widths) // 2] if widths else 0

    @cached_property
    def _header(self) -> tuple[int, int | None]:
        """How many wanted names it has, and its row. With none, it is the last row of words."""
        numeric = [i for i, row in enumerate(self.rows) if _numbers_in(row)]
        words = [
            i
            for i in range(max(numeric, default=0))
            if _filled(self.rows[i]) and i not in self._data
        ]
        matches = {i: len(match_names(self.wanted, self.rows[i])) for i in words}
        if most := max(matches.values(), default=0):
            return most, max(
                (i for i in words if matches[i] == most), key=lambda i: _filled(self.rows[i])
            )
        first = next((i for i in self._data if len(self.rows[i]) >= self._width), 0)
        return 0, max(
            (i for i in words if i < first and len(self.rows[i]) >= self._width - 1), default=None
        )

    def _fitness(self) -> tuple[int, float, bool]:
        matches, header = self._header
        below = self.rows[(-1 if header is None else header) + 1 :]
        share = sum(map(_numbers_in, below)) / max(sum(map(_filled, below)), 1)
        return matches, round(share * (1 if self._width > 1 else 0.9), 1), header is not None

    @property
    def first(self) -> int | None:
        """The first line of data."""
        header = self._header[1]
        if header is None:
            return next((i for i in self._data if len(self.rows[i]) >= self._width), None)
        return header + 1

    @property
    def names(self) -> list[str]:
        """A table with no header has the names 1, 2, 3."""
        header = self._header[1]
        return [str(n + 1) for n in range(self._width)] if header is None else self.rows[header]


def _split(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return [cell.strip('"') for cell in _SPACED_NAME.findall(line)]
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    ]


def _numbers_in(row: list[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in row[:100])


def _filled(row: list[str]) -> int:
    return sum(cell.lower() not in GAPS for cell in row[:100])
