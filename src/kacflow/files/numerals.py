"""The numbers in a table's cells, with a decimal point or a decimal comma."""

import math
import re
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from kacflow.files.timestamps import TIMESTAMP

GAPS = frozenset(("", "-", "--", "---", "?", "na", "n/a", "#n/a", "nan", "-nan", "null", "none"))
_SPACERS = "'’ \u00a0\u202f\u2009"  # between thousands
_WITH_POINT, _WITH_COMMA = (
    re.compile(
        rf"[-+−]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{_SPACERS}{other}]\d{{3}})+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][-+−]?\d+|[dD][-+]\d+)?"
    )
    for mark, other in (".,", ",.")
)
_FROM_POINT, _FROM_COMMA = (
    str.maketrans(f"{mark}−dD", ".-ee", _SPACERS + other) for mark, other in (".,", ",.")
)
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，＋－", "0123456789.,+-")
_ONE_GROUP = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


class Kind(IntEnum):
    GAP = 0
    WORD = 1
    TIMESTAMP = 2
    WHOLE = 3
    POINT = 4  # 0.5, or 1,234.5
    COMMA = 5  # 0,5
    GROUPED = 6  # 1.234,5
    MAYBE_POINT = 7  # 1.234
    MAYBE_COMMA = 8  # 1,234


def read_cell(cell: str) -> tuple[Kind, float]:
    """A mark that may be either kind is read as the decimal mark."""
    cell = cell.strip() if cell.isascii() else cell.strip().translate(_FULL_WIDTH)
    if _WITH_POINT.fullmatch(cell):
        if _ONE_GROUP.fullmatch(cell):
            kind = Kind.MAYBE_POINT if "." in cell else Kind.MAYBE_COMMA
            return kind, float(cell.replace(",", ".").replace("−", "-"))
        kind = Kind.POINT if "." in cell or "," in cell else Kind.WHOLE
        value = float(cell.translate(_FROM_POINT))
    elif _WITH_COMMA.fullmatch(cell):
        kind = Kind.GROUPED if "." in cell else Kind.COMMA
        value = float(cell.translate(_FROM_COMMA))
    elif cell.lower() in GAPS:
        return Kind.GAP, math.nan
    else:
        return Kind.TIMESTAMP if TIMESTAMP.fullmatch(cell) else Kind.WORD, math.nan
    return (kind, value) if math.isfinite(value) else (Kind.WORD, math.nan)


def read_cells(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The kinds and the values, in the shape of `cells`."""
    pairs = np.fromiter(map(read_cell, cells.flat), [("kind", "i1"), ("value", float)], cells.size)
    return pairs["kind"].reshape(cells.shape), pairs["value"].reshape(cells.shape)


@dataclass(frozen=True, eq=False)
class Numerals:
    """One column, and the kinds of cell in all the table's columns of numbers."""

    cells: np.ndarray
    kinds: np.ndarray
    values: np.ndarray
    in_table: frozenset[int]

    def _marks(self) -> tuple[bool, bool]:
        """Whether decimals have points, and commas: by its own cells, or else by the table's."""
        own = set(self.kinds.tolist())
        seen = own if own & {Kind.POINT, Kind.COMMA, Kind.GROUPED} else self.in_table
        return Kind.POINT in seen, Kind.COMMA in seen or Kind.GROUPED in seen

    def numbers(self) -> np.ndarray:
        grouped = self.kinds == (Kind.MAYBE_POINT if self._marks()[1] else Kind.MAYBE_COMMA)
        return np.where(grouped, np.round(self.values * np.where(grouped, 1000, 1)), self.values)

    def fault(self) -> tuple[int, str] | None:
        """The first row that cannot be read for sure, and why."""
        point, comma = self._marks()
        either = f"may mark thousands or decimals. {_WRITE_POINTS}"
        doubts = {Kind.WORD: "is not a number.", Kind.TIMESTAMP: "is not a number."}
        if point and comma:
            mixed = f"is in a table with both decimal commas and decimal points. {_WRITE_POINTS}"
            doubts |= dict.fromkeys((Kind.COMMA, Kind.GROUPED), mixed)
        if point == comma:
            doubts[Kind.MAYBE_COMMA] = f"has a comma that {either}"
        if comma and (point or Kind.GROUPED not in self.in_table):
            doubts[Kind.MAYBE_POINT] = f"has a point that {either}"
        rows = np.flatnonzero(np.isin(self.kinds, list(doubts)))
        return (int(rows[0]), doubts[self.kinds[rows[0]]]) if len(rows) else None

    def written(self) -> np.ndarray:
        """The cells. Results have decimal points, so a table of decimal commas gets them too."""
        if Kind.POINT in self.in_table or not self._marks()[1] or self.fault():
            return self.cells
        marks = str.maketrans(",", ".", ".")
        return np.array([cell.translate(marks) for cell in self.cells], object)


_WRITE_POINTS = "Write the numbers with decimal points, and no marks between thousands."
