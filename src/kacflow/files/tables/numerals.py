"""The numbers in a table's cells, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from kacflow.files.timestamps import TIMESTAMP

NA_VALUES = frozenset(
    ("", "-", "--", "---", "?", "na", "n/a", "#n/a", "nan", "-nan", "null", "none")
)
_THOUSANDS_SEPARATORS = "'’ \u00a0\u202f\u2009"
_WITH_POINT, _WITH_COMMA = (
    re.compile(
        rf"[-+−]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{_THOUSANDS_SEPARATORS}{other}]\d{{3}})+)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+−]?\d+|[dD][-+]\d+)?"
    )
    for mark, other in (".,", ",.")
)
_FROM_POINT, _FROM_COMMA = (
    str.maketrans(f"{mark}−dD", ".-ee", _THOUSANDS_SEPARATORS + other)
    for mark, other in (".,", ",.")
)
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，＋－", "0123456789.,+-")
_DECIMAL_POINT_ADVICE = "Write the numbers with decimal points, and no marks between thousands."
_ONE_GROUP = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


class CellKind(IntEnum):
    """What a cell holds. The order matters: every kind above `TEXT` counts as data."""

    MISSING = 0
    TEXT = 1
    TIMESTAMP = 2
    INTEGER = 3
    POINT = 4  # 0.5, or 1,234.5
    COMMA = 5  # 0,5
    GROUPED = 6  # 1.234,5
    MAYBE_POINT = 7  # 1.234
    MAYBE_COMMA = 8  # 1,234


def read_cell(cell: str) -> tuple[CellKind, float]:
    """Return a cell's kind and value. A mark that may be either kind is read as a decimal one."""
    cell = cell.strip() if cell.isascii() else cell.strip().translate(_FULL_WIDTH)
    if _WITH_POINT.fullmatch(cell):
        if _ONE_GROUP.fullmatch(cell):
            kind = CellKind.MAYBE_POINT if "." in cell else CellKind.MAYBE_COMMA
            return kind, float(cell.replace(",", ".").replace("−", "-"))
        kind = CellKind.POINT if "." in cell or "," in cell else CellKind.INTEGER
        value = float(cell.translate(_FROM_POINT))
    elif _WITH_COMMA.fullmatch(cell):
        kind = CellKind.GROUPED if "." in cell else CellKind.COMMA
        value = float(cell.translate(_FROM_COMMA))
    elif cell.lower() in NA_VALUES:
        return CellKind.MISSING, math.nan
    else:
        return CellKind.TIMESTAMP if TIMESTAMP.fullmatch(cell) else CellKind.TEXT, math.nan
    return (kind, value) if math.isfinite(value) else (CellKind.TEXT, math.nan)


def read_cells(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the kinds and the values, in the shape of `cells`."""
    pairs = np.fromiter(map(read_cell, cells.flat), [("kind", "i1"), ("value", float)], cells.size)
    return pairs["kind"].reshape(cells.shape), pairs["value"].reshape(cells.shape)


@dataclass(frozen=True, eq=False)
class NumericColumn:
    """One column, and the kinds of cell in all the table's columns of numbers."""

    cells: np.ndarray
    kinds: np.ndarray
    values: np.ndarray
    table_kinds: frozenset[int]

    def _decimal_marks(self) -> tuple[bool, bool]:
        """Return if decimals have points, and commas: by this column, or else by the table."""
        kinds: Collection[int] = set(self.kinds.tolist())
        if not {CellKind.POINT, CellKind.COMMA, CellKind.GROUPED}.intersection(kinds):
            kinds = self.table_kinds
        return CellKind.POINT in kinds, CellKind.COMMA in kinds or CellKind.GROUPED in kinds

    def numbers(self) -> np.ndarray:
        """Return the values, with any ambiguous mark that is not the decimal one as thousands."""
        grouped = self.kinds == (
            CellKind.MAYBE_POINT if self._decimal_marks()[1] else CellKind.MAYBE_COMMA
        )
        return np.where(grouped, np.round(self.values * np.where(grouped, 1000, 1)), self.values)

    def first_error(self) -> tuple[int, str] | None:
        """Return the first row that cannot be read for sure, and why, or else None."""
        point, comma = self._decimal_marks()
        either = f"may mark thousands or decimals. {_DECIMAL_POINT_ADVICE}"
        reasons = {CellKind.TEXT: "is not a number.", CellKind.TIMESTAMP: "is not a number."}
        if point and comma:
            mixed = "is in a table with both decimal commas and decimal points. "
            mixed += _DECIMAL_POINT_ADVICE
            reasons |= dict.fromkeys((CellKind.COMMA, CellKind.GROUPED), mixed)
        if point == comma:
            reasons[CellKind.MAYBE_COMMA] = f"has a comma that {either}"
        if comma and (point or CellKind.GROUPED not in self.table_kinds):
            reasons[CellKind.MAYBE_POINT] = f"has a point that {either}"
        rows = np.flatnonzero(np.isin(self.kinds, list(reasons)))
        return (int(rows[0]), reasons[self.kinds[rows[0]]]) if len(rows) else None

    def output_cells(self) -> np.ndarray:
        """Return the cells to write back, with decimal points, since results have those."""
        if CellKind.POINT in self.table_kinds or not self._decimal_marks()[1] or self.first_error():
            return self.cells
        marks = str.maketrans(",", ".", ".")
        return np.array([cell.translate(marks) for cell in self.cells], object)
